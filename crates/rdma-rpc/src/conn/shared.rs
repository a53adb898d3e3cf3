//! What a connection's driver and handles share.
//!
//! No wake-up is lost, because a task stores its waker under the same hold of the lock in which it
//! found that it has to wait. Whoever later changes the state takes that waker under the lock, and
//! wakes it after letting go.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Waker},
    time::Instant,
};

use rdma_transport::{
    link::{Counters, Link},
    session::{Session, SessionState},
};
use tokio::{
    runtime::{self, Handle},
    sync::oneshot,
};

use super::{chores::Chores, driver::CLOSE_TIMEOUT, permit::CallPermits};
use crate::{
    ConnectionStats, Copies, Error, Peer,
    admission::{CallQuota, MemoryShare, ReplyShare},
    copies::can_move_in_place,
    proto::{self, Key, Options, Terms, Ticket, Unusable},
    sync::lock,
    telemetry::CallMeters,
    wire::limits::Limits,
};

/// The most handlers whose tasks have yet to run. Their replies are not counted before they do.
const MAX_STARTING: usize = 16;

pub(crate) struct Connection {
    state: Mutex<State>,
    pub(crate) terms: Terms,
    /// The other end of its first link.
    pub(crate) peer: Peer,
    pub(crate) session: Option<Session>,
    /// A server's share of its memory budget. A client has none.
    pub(super) memory: Option<Arc<MemoryShare>>,
    /// The runtime that the driver is on.
    pub(super) runtime: runtime::Id,
    /// The calls in flight, for balancing without the lock. Whoever unlocks brings it up to date.
    load: AtomicUsize,
    starting: AtomicUsize,
    counters: Arc<Counters>,
}

pub(super) struct State {
    pub(super) proto: proto::Connection,
    /// By the index of the call.
    pub(super) waiters: Vec<Waiters>,
    pub(super) attachment_waiters: BTreeMap<Ticket, Option<Waker>>,
    pub(super) permits: BTreeMap<Key, CallPermits>,
    pub(super) meters: CallMeters,
    pub(super) copies: Copies,
    pub(super) on_unusable: Option<oneshot::Sender<Unusable>>,
    /// `None` while the driver is sure to take another turn.
    pub(super) driver: Option<Waker>,
    /// Why the driver has to close the connection.
    pub(super) ending: Option<Error>,
    /// When a watchdog woke the driver, if the driver has not run since.
    pub(super) probed_at: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Waiters {
    pub(super) reader: Option<Waker>,
    pub(super) writer: Option<Waker>,
}

/// The time on tokio's clock, which tests can pause.
#[inline]
pub(super) fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

impl Connection {
    /// A server's side if it has a share of the server's budgets, and otherwise a client's. The
    /// driver has to be started on this runtime.
    pub(crate) async fn open(
        link: &mut Link,
        own: Options,
        share: Option<(CallQuota, Arc<MemoryShare>)>,
    ) -> Result<Arc<Self>, Error> {
        let limits = match Limits::decode(link.peer_greeting()) {
            Ok(limits) => limits,
            Err(error) => {
                let _ = link.close(&error.to_string(), CLOSE_TIMEOUT).await;
                return Err(error);
            }
        };
        link.require_reading();
        let (quota, memory) = share.unzip();
        let terms = Terms {
            limits,
            max_frame: link.max_frame_size(),
            in_place: can_move_in_place(link.peer()),
        };
        let state = State {
            proto: proto::Connection::new(own, &terms, quota, cfg!(feature = "metrics")),
            waiters: Vec::new(),
            attachment_waiters: BTreeMap::new(),
            permits: BTreeMap::new(),
            meters: CallMeters::default(),
            copies: Copies::default(),
            on_unusable: None,
            driver: None,
            ending: None,
            probed_at: None,
        };
        Ok(Arc::new(Self {
            state: Mutex::new(state),
            terms,
            peer: link.peer().clone(),
            session: link.session().cloned(),
            memory,
            runtime: Handle::current().id(),
            load: AtomicUsize::new(0),
            starting: AtomicUsize::new(0),
            counters: link.counters().clone(),
        }))
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    #[inline]
    pub(super) fn publish_load(&self, state: &State) {
        self.load.store(state.proto.in_flight(), Relaxed);
    }

    /// Works on the state, and then does what that left to be done outside the lock.
    #[inline]
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let result = work(&mut state);
        self.publish_load(&state);
        let wants_driver = state.proto.take_wants_driver();
        let driver = state.driver.take_if(|_| wants_driver);
        if state.proto.has_events() {
            self.unlock_and_do_chores(state, driver);
        } else {
            drop(state);
            driver.into_iter().for_each(Waker::wake);
        }
        result
    }

    #[inline(never)]
    fn unlock_and_do_chores(&self, mut state: MutexGuard<'_, State>, driver: Option<Waker>) {
        let mut chores = Chores::default();
        chores.collect(&mut state);
        drop(state);
        driver.into_iter().for_each(Waker::wake);
        chores.run(self);
    }

    /// The other end of the link that it has now, or last had.
    pub(crate) fn current_peer(&self) -> Peer {
        self.session
            .as_ref()
            .map_or_else(|| self.peer.clone(), Session::peer)
    }

    #[inline]
    pub(crate) fn side(&self) -> proto::Side {
        match self.memory {
            Some(_) => proto::Side::Server,
            None => proto::Side::Client,
        }
    }

    pub(crate) fn load(&self) -> usize {
        self.load.load(Relaxed)
    }

    #[inline]
    pub(crate) fn replies(&self) -> Option<&Arc<ReplyShare>> {
        self.memory.as_ref().map(|memory| &memory.replies)
    }

    /// If not, the driver is woken when it may.
    #[inline]
    pub(crate) fn may_spawn_handler(&self) -> bool {
        self.starting.load(Relaxed) < MAX_STARTING
    }

    #[inline]
    pub(crate) fn on_handler_spawned(&self) {
        self.starting.fetch_add(1, Relaxed);
    }

    #[inline]
    pub(super) fn on_handler_started(&self) {
        if self.starting.fetch_sub(1, Relaxed) == MAX_STARTING / 2 {
            let driver = self.lock().driver.take();
            driver.into_iter().for_each(Waker::wake);
        }
    }

    /// On a client: resolves when the connection takes no more calls.
    pub(crate) fn unusable(&self) -> oneshot::Receiver<Unusable> {
        let (sender, receiver) = oneshot::channel();
        self.with(|state| state.on_unusable = Some(sender));
        receiver
    }

    /// Takes no more calls, and closes when those that it has are over.
    pub(crate) fn drain(&self) {
        self.with(|state| state.proto.drain());
    }

    /// Closes now, telling the peer why.
    pub(crate) fn terminate(&self, reason: Error) {
        let driver = self.with(|state| {
            state.ending.get_or_insert(reason);
            state.driver.take()
        });
        driver.into_iter().for_each(Waker::wake);
    }

    pub(crate) fn tighten_deadline(&self, call: Key, deadline: Instant) {
        self.with(|state| state.proto.tighten_deadline(call, deadline, now()));
    }

    pub(crate) fn stats(&self) -> ConnectionStats {
        let state = self.lock();
        let (counts, copies) = (state.proto.counts(), state.copies);
        drop(state);
        let session = self.session.as_ref();
        ConnectionStats {
            peer: self.current_peer(),
            is_suspended: session
                .is_some_and(|it| matches!(it.state(), SessionState::Suspended(_))),
            kept_bytes: session.map_or(0, Session::kept_bytes),
            calls: counts.calls_begun,
            active_calls: counts.calls,
            active_attachments: counts.attachments,
            unread_bytes: counts.unread_bytes,
            reply_bytes: self.replies().map_or(0, |replies| replies.bytes()),
            copies,
            transport: self.counters.snapshot(),
        }
    }
}

impl State {
    #[inline]
    pub(super) fn wait_to_read(&mut self, key: Key, cx: &Context<'_>) {
        let waiters = waiters_of(&mut self.waiters, key);
        register(&mut waiters.reader, cx, &mut self.proto);
    }

    pub(super) fn wait_to_write(&mut self, key: Key, cx: &Context<'_>) {
        let waiters = waiters_of(&mut self.waiters, key);
        register(&mut waiters.writer, cx, &mut self.proto);
    }

    pub(super) fn wait_for_attachment(&mut self, ticket: Ticket, cx: &Context<'_>) {
        let waiter = self.attachment_waiters.entry(ticket).or_default();
        register(waiter, cx, &mut self.proto);
    }
}

#[inline]
fn waiters_of(waiters: &mut Vec<Waiters>, key: Key) -> &mut Waiters {
    if key.index() >= waiters.len() {
        waiters.resize_with(key.index() + 1, Waiters::default);
    }
    &mut waiters[key.index()]
}

#[inline]
fn register(place: &mut Option<Waker>, cx: &Context<'_>, proto: &mut proto::Connection) {
    match place {
        None => *place = Some(cx.waker().clone()),
        Some(known) if known.will_wake(cx.waker()) => {}
        // The last waker of a task may own that task, and with it handles to this connection.
        Some(known) => proto.discard(std::mem::replace(known, cx.waker().clone())),
    }
}
