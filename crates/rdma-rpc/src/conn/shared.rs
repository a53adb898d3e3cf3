//! What a connection's turns and handles share.
//!
//! No wake-up is lost, because a task stores its waker under the same hold of the lock in which it
//! found that it has to wait. Whoever later changes the state takes that waker under the lock, and has
//! it woken after letting go.
//!
//! No frame is left unposted, because whoever writes one [makes sure](State::on_written) of a post under
//! the same hold: it posts, or asks for a turn, or finds that somebody else is bound to.

use std::{
    collections::BTreeMap,
    fmt, mem,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Waker},
    time::Instant,
};

use rdma_transport::{
    link::{Counters, IdMap, Link},
    session::{Session, SessionState},
};
use tokio::sync::oneshot;
use tracing::Span;

use super::{driver::Timer, lifetime::CLOSE_TIMEOUT, permit::CallPermits, queue::CallQueue};
use crate::{
    Address, ConnectionStats, Copies, Error, Peer,
    admission::{Account, Accounts, CallQuota, MethodTag},
    copies::can_move_in_place,
    proto::{self, Key, Options, Terms, Ticket, TransferCommand, Unusable},
    remote::Remote,
    sync::lock,
    telemetry::{CallMeters, ConnectionMeter},
    wire::limits::Limits,
};

pub(crate) struct Connection {
    state: Mutex<State>,
    pub(crate) terms: Terms,
    pub(super) largest_brief: usize,
    pub(super) silent_in_standstill: bool,
    /// A server's accounts in its memory budget. A client has none.
    pub(super) memory: Option<Accounts>,
    /// A client's server.
    pub(crate) remote: Option<Arc<Remote>>,
    /// The calls in flight, for balancing without the lock. Whoever unlocks brings it up to date.
    load: AtomicUsize,
    pub(super) span: Span,
    /// The other end of its first link.
    pub(crate) peer: Box<Peer>,
    pub(crate) session: Option<Session>,
    pub(super) counters: Arc<Counters>,
}

/// Which side a connection is, with what only that side has.
pub(crate) enum Party {
    Client(Arc<Remote>),
    /// With its share of the server's budgets.
    Server((CallQuota, Accounts)),
}

pub(super) struct State {
    pub(super) proto: proto::Protocol,
    /// `None` before the connection's [`Lifetime`](super::Lifetime), and once that takes it to close it.
    pub(super) link: Option<Link>,
    pub(super) posting: Posting,
    /// By the index of the call.
    pub(super) waiters: Vec<Waiters>,
    pub(super) queue: CallQueue,
    pub(super) timer: Option<Box<Timer>>,
    /// Why the next turn has to end the connection.
    pub(super) ending: Option<Error>,
    pub(super) meter: ConnectionMeter,
    pub(super) rare: Box<Rare>,
}

/// What a small call does not touch.
#[derive(Default)]
pub(super) struct Rare {
    pub(super) attachment_waiters: IdMap<Ticket, Option<Waker>>,
    pub(super) permits: BTreeMap<Key, CallPermits>,
    pub(super) commands: Vec<TransferCommand>,
    pub(super) meters: CallMeters,
    pub(super) copies: Copies,
    pub(super) on_unusable: Option<oneshot::Sender<Unusable>>,
    /// Tells the connection's lifetime why it has ended.
    pub(super) on_end: Option<oneshot::Sender<Error>>,
}

/// Who posts the frames that are written between turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Posting {
    /// Their writer has to see to it.
    Nobody,
    NextTurn,
    /// The reactor's task is running handlers, and posts when it has finished. If one blocks, the task
    /// that takes over gives the connection a turn.
    Dispatcher {
        has_frames: bool,
    },
}

#[derive(Default)]
pub(super) struct Waiters {
    pub(super) reader: Option<Waker>,
    pub(super) writer: Option<Waker>,
}

/// The time on tokio's clock, which tests can pause.
pub(super) fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

impl Connection {
    pub(crate) async fn open(
        link: &mut Link,
        own: Options,
        party: Party,
    ) -> Result<Arc<Self>, Error> {
        let limits = match Limits::decode(link.peer_greeting()) {
            Ok(limits) => limits,
            Err(error) => {
                let _ = link.close(&error.to_string(), CLOSE_TIMEOUT).await;
                return Err(error);
            }
        };
        link.require_reading();
        // A message that fits a frame is never put together, and over TCP it can be large.
        crate::heap::keep_room_for(link.max_frame_size());
        let (remote, quota, memory) = match party {
            Party::Client(remote) => (Some(remote), None, None),
            Party::Server((quota, memory)) => (None, Some(quota), Some(memory)),
        };
        let terms = Terms {
            limits,
            max_frame: link.max_frame_size(),
            in_place: can_move_in_place(link.peer()),
        };
        let state = State {
            proto: proto::Protocol::new(own, &terms, quota, cfg!(feature = "metrics")),
            link: None,
            posting: Posting::Nobody,
            waiters: Vec::new(),
            queue: CallQueue::default(),
            timer: None,
            ending: None,
            meter: ConnectionMeter::default(),
            rare: Box::default(),
        };
        let connection = Arc::new(Self {
            state: Mutex::new(state),
            silent_in_standstill: own.silent_in_standstill,
            largest_brief: terms.largest_brief(),
            terms,
            peer: Box::new(link.peer().clone()),
            session: link.session().cloned(),
            memory,
            remote,
            span: link.span().clone(),
            load: AtomicUsize::new(0),
            counters: link.counters().clone(),
        });
        if let Some(accounts) = &connection.memory {
            accounts.belong_to(Arc::<Self>::downgrade(&connection));
        }
        Ok(connection)
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub(super) fn publish_load(&self, state: &State) {
        self.load.store(state.proto.in_flight(), Relaxed);
    }

    /// Works on the state, and then does what that left to be done outside the lock.
    #[inline(always)]
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let result = work(&mut state);
        self.unlock(state);
        result
    }

    #[inline(always)]
    pub(super) fn unlock(&self, mut state: MutexGuard<'_, State>) {
        self.publish_load(&state);
        if state.proto.take_wants_driver() {
            state.ask_for_turn();
        }
        if state.proto.has_events() {
            self.unlock_and_act(state);
        }
    }

    /// The other end of the link that it has now, or last had.
    pub(crate) fn current_peer(&self) -> Peer {
        self.session
            .as_ref()
            .map_or_else(|| (*self.peer).clone(), Session::peer)
    }

    /// On a client, the address that its channel knows the server by.
    pub(crate) fn server(&self) -> Option<&Address> {
        self.remote.as_ref().map(|it| &it.address)
    }

    pub(crate) fn is_ejected(&self) -> bool {
        self.remote.as_ref().is_some_and(|it| it.is_ejected())
    }

    pub(crate) fn side(&self) -> proto::Side {
        match self.memory {
            Some(_) => proto::Side::Server,
            None => proto::Side::Client,
        }
    }

    pub(crate) fn load(&self) -> usize {
        self.load.load(Relaxed)
    }

    pub(crate) fn replies(&self) -> Option<&Arc<Account>> {
        self.memory.as_ref().map(|memory| &memory.replies)
    }

    pub(crate) fn method_of(&self, call: Key) -> MethodTag {
        self.with(|state| state.method_of(call))
    }

    pub(crate) fn is_in_use(&self) -> bool {
        self.lock().proto.is_in_use()
    }

    pub(crate) fn is_suspended(&self) -> bool {
        let state = self.session.as_ref().map(Session::state);
        matches!(state, Some(SessionState::Suspended(_)))
    }

    /// On a client: resolves when the connection takes no more calls.
    pub(crate) fn unusable(&self) -> oneshot::Receiver<Unusable> {
        let (sender, receiver) = oneshot::channel();
        self.with(|state| state.rare.on_unusable = Some(sender));
        receiver
    }

    /// Takes no more calls, and closes when those that it has are over.
    pub(crate) fn drain(&self) {
        self.with(|state| state.proto.drain());
    }

    /// Closes now, telling the peer why.
    pub(crate) fn terminate(&self, reason: Error) {
        self.with(|state| {
            state.ending.get_or_insert(reason);
            state.ask_for_turn();
        });
    }

    /// The same, but only if it has no call and is not ending already. Returns whether it did.
    pub(crate) fn terminate_if_idle(&self, reason: impl FnOnce() -> Error) -> bool {
        self.with(|state| {
            let is_idle =
                !state.proto.is_in_use() && state.ending.is_none() && state.rare.on_end.is_some();
            if is_idle {
                state.ending = Some(reason());
                state.ask_for_turn();
            }
            is_idle
        })
    }

    /// On a client: drains, and sends the calls that have not left to another connection.
    pub(crate) fn step_aside(&self, cause: Error) {
        self.with(|state| state.proto.step_aside(cause));
    }

    pub(crate) fn tighten_deadline(&self, call: Key, deadline: Instant) {
        self.with(|state| state.proto.tighten_deadline(call, deadline, now()));
    }

    pub(crate) fn stats(&self) -> ConnectionStats {
        let state = self.lock();
        let (counts, copies) = (state.proto.counts(), state.rare.copies);
        drop(state);
        let session = self.session.as_ref();
        ConnectionStats {
            peer: self.current_peer(),
            is_suspended: self.is_suspended(),
            is_ejected: self.is_ejected(),
            kept_bytes: session.map_or(0, Session::kept_bytes),
            calls: counts.calls_begun,
            active_calls: counts.calls,
            active_attachments: counts.attachments,
            unread_bytes: counts.unread_bytes,
            request_bytes: self.memory.as_ref().map_or(0, |it| it.requests.bytes()),
            reply_bytes: self.replies().map_or(0, |replies| replies.bytes()),
            copies,
            transport: self.counters.snapshot(),
            // Read first, since it vouches for the list.
            are_rails_listed: self.counters.are_rails_listed(),
            rails: self.counters.rails(),
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.peer.fmt(f)
    }
}

impl State {
    pub(super) fn method_of(&mut self, call: Key) -> MethodTag {
        self.proto
            .method(call)
            .map(MethodTag::of)
            .unwrap_or_default()
    }

    pub(super) fn ask_for_turn(&self) {
        self.link.iter().for_each(Link::wake_driver);
    }

    /// A frame has been written between turns. Under load, frames gather until the next turn and share
    /// a SEND. One that `is_alone` has nothing to wait for.
    #[inline(always)]
    pub(super) fn on_written(&mut self, is_alone: bool) {
        match (&mut self.posting, &mut self.link) {
            (Posting::Dispatcher { has_frames }, _) => *has_frames = true,
            (_, Some(link)) if is_alone => link.post(),
            (Posting::Nobody, Some(link)) => {
                self.posting = Posting::NextTurn;
                link.wake_driver();
            }
            _ => {}
        }
    }

    /// The dispatcher has finished.
    pub(super) fn post_replies(&mut self) {
        let posting = mem::replace(&mut self.posting, Posting::Nobody);
        if let (Posting::Dispatcher { has_frames: true }, Some(link)) = (posting, &mut self.link) {
            link.post();
        }
    }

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
        let waiter = self.rare.attachment_waiters.entry(ticket).or_default();
        register(waiter, cx, &mut self.proto);
    }
}

fn waiters_of(waiters: &mut Vec<Waiters>, key: Key) -> &mut Waiters {
    if key.index() >= waiters.len() {
        waiters.resize_with(key.index() + 1, Waiters::default);
    }
    &mut waiters[key.index()]
}

fn register(place: &mut Option<Waker>, cx: &Context<'_>, proto: &mut proto::Protocol) {
    match place {
        None => *place = Some(cx.waker().clone()),
        Some(known) if known.will_wake(cx.waker()) => {}
        Some(known) if known.will_wake(Waker::noop()) => *known = cx.waker().clone(),
        // The last waker of a task may own that task, and with it handles to this connection.
        Some(known) => proto.discard(mem::replace(known, cx.waker().clone())),
    }
}
