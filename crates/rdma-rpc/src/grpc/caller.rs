//! What a request, and the server's memory budget, know of a call on HTTP/2.

use std::{
    collections::BTreeSet,
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Poll, Waker},
};

use tokio::time::{Instant, Sleep, sleep_until};

use super::GrpcConnection;
use crate::{
    Method, Peer, Status,
    admission::{Account, Claim, Direction, Holder, MethodTag, Need, Sample},
    proto::Key,
    sync::lock,
};

pub(crate) struct Caller {
    pub(super) connection: Arc<GrpcConnection>,
    key: Key,
    method: MethodTag,
    fate: Mutex<Fate>,
    /// A message that has room in the budget has yet to arrive.
    pub(super) is_fetching: AtomicBool,
    /// HTTP/2 has taken more of its response since the last sample.
    has_sent: AtomicBool,
}

struct Fate {
    deadline: Option<Instant>,
    eviction: Option<Status>,
    /// That of the call's task.
    waker: Option<Waker>,
}

impl Caller {
    pub(super) fn new(
        connection: &Arc<GrpcConnection>,
        method: &Method,
        deadline: Option<Instant>,
    ) -> Arc<Self> {
        let (eviction, waker) = (None, None);
        Arc::new_cyclic(|own| Self {
            key: lock(&connection.calls).insert(own.clone()),
            connection: connection.clone(),
            method: MethodTag::of(method),
            fate: Mutex::new(Fate {
                deadline,
                eviction,
                waker,
            }),
            is_fetching: AtomicBool::new(false),
            has_sent: AtomicBool::new(false),
        })
    }

    pub(crate) fn peer(&self) -> &Peer {
        &self.connection.peer
    }

    pub(crate) fn tighten_deadline(&self, at: Instant) {
        self.change_fate(|it| it.deadline = Some(it.deadline.map_or(at, |it| it.min(at))));
    }

    fn change_fate(&self, change: impl FnOnce(&mut Fate)) {
        let mut fate = lock(&self.fate);
        change(&mut fate);
        let waker = fate.waker.take();
        drop(fate);
        waker.into_iter().for_each(Waker::wake);
    }

    /// Ends at its deadline, or when it is evicted. Only the call's task may wait for it.
    pub(super) fn cut_short(&self) -> impl Future<Output = Status> {
        let mut timer: Option<Pin<Box<Sleep>>> = None;
        poll_fn(move |cx| {
            let mut fate = lock(&self.fate);
            if let Some(why) = fate.eviction.take() {
                return Poll::Ready(why);
            }
            fate.waker.get_or_insert_with(|| cx.waker().clone());
            let Some(at) = fate.deadline else {
                return Poll::Pending;
            };
            drop(fate);
            timer.take_if(|it| it.deadline() != at);
            let passed = timer
                .get_or_insert_with(|| Box::pin(sleep_until(at)))
                .as_mut()
                .poll(cx);
            passed.map(|()| Status::deadline_exceeded("the deadline passed on the server"))
        })
    }

    pub(crate) fn reply_account(&self) -> (Arc<Account>, Key, MethodTag) {
        (
            self.connection.memory.replies.clone(),
            self.key,
            self.method,
        )
    }

    pub(super) fn claim(&self, len: usize, need: Need) -> Claim {
        Claim::new(self.key, self.method, len, need)
    }

    /// For what a message comes to, while its compressed form holds room. It counts as a method of its own,
    /// so that it never waits behind messages that wait for the same.
    pub(super) fn claim_to_unpack(&self, len: usize) -> Claim {
        Claim::new(self.key, self.method.unpacked(), len, Need::Fetch)
    }

    pub(super) fn on_moved(&self, direction: Direction, len: usize) {
        self.connection.on_moved(len);
        (self.has_sent).fetch_or(direction == Direction::Replies, Relaxed);
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        lock(&self.connection.calls).remove(self.key);
    }
}

impl GrpcConnection {
    pub(super) fn on_moved(&self, len: usize) {
        self.bytes_moved.fetch_add(len as u64, Relaxed);
    }

    fn callers(&self) -> Vec<Arc<Caller>> {
        lock(&self.calls)
            .values()
            .filter_map(Weak::upgrade)
            .collect()
    }
}

impl Holder for GrpcConnection {
    fn sample(&self, direction: Direction) -> Sample {
        let is_under_way = |caller: &Arc<Caller>| match direction {
            Direction::Requests => caller.is_fetching.load(Relaxed),
            Direction::Replies => caller.has_sent.swap(false, Relaxed),
        };
        let under_way = self.callers().into_iter().filter(is_under_way);
        Sample {
            is_suspended: false,
            bytes_moved: self.bytes_moved.load(Relaxed),
            under_way: under_way.map(|it| it.key).collect(),
        }
    }

    fn evict(&self, direction: Direction, calls: &BTreeSet<Key>, why: &Status) {
        let (peer, count) = (self.peer.address(), calls.len());
        tracing::warn!(%peer, ?direction, count, "evicting calls, since memory_budget is used up");
        for caller in self.callers().iter().filter(|it| calls.contains(&it.key)) {
            caller.change_fate(|it| it.eviction = Some(why.clone()));
        }
    }
}
