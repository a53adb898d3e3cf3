//! What a request, and the server's memory budget, know of a call on HTTP/2.

use std::{
    collections::BTreeSet,
    future::pending,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use futures::future::Either;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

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
    fate: watch::Sender<Fate>,
    /// A message that has room in the budget has yet to arrive.
    pub(super) is_fetching: AtomicBool,
    /// HTTP/2 has taken more of its response since the last sample.
    has_sent: AtomicBool,
}

struct Fate {
    deadline: Option<Instant>,
    eviction: Option<Status>,
}

impl Caller {
    pub(super) fn new(
        connection: &Arc<GrpcConnection>,
        method: &Method,
        deadline: Option<Instant>,
    ) -> Arc<Self> {
        let eviction = None;
        Arc::new_cyclic(|own| Self {
            key: lock(&connection.calls).insert(own.clone()),
            connection: connection.clone(),
            method: MethodTag::of(method),
            fate: watch::Sender::new(Fate { deadline, eviction }),
            is_fetching: AtomicBool::new(false),
            has_sent: AtomicBool::new(false),
        })
    }

    pub(crate) fn peer(&self) -> &Peer {
        &self.connection.peer
    }

    pub(crate) fn tighten_deadline(&self, at: Instant) {
        (self.fate).send_modify(|it| it.deadline = Some(it.deadline.map_or(at, |it| it.min(at))));
    }

    /// Ends at its deadline, or when it is evicted.
    pub(super) async fn cut_short(&self) -> Status {
        let mut fates = self.fate.subscribe();
        loop {
            let passed = match &*fates.borrow_and_update() {
                Fate {
                    eviction: Some(why),
                    ..
                } => return why.clone(),
                Fate {
                    deadline: Some(at), ..
                } => Either::Left(sleep_until(*at)),
                Fate { .. } => Either::Right(pending()),
            };
            tokio::select! {
                biased;
                () = passed => return Status::deadline_exceeded("the deadline passed on the server"),
                _ = fates.changed() => {}
            }
        }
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

    pub(super) fn on_moved(&self, direction: Direction, len: usize) {
        self.connection.bytes_moved.fetch_add(len as u64, Relaxed);
        (self.has_sent).fetch_or(direction == Direction::Replies, Relaxed);
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        lock(&self.connection.calls).remove(self.key);
    }
}

impl GrpcConnection {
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
            (caller.fate).send_modify(|it| it.eviction = Some(why.clone()));
        }
    }
}
