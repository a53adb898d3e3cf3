//! How each of a channel's connections is doing, and which one takes the next call.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, atomic::AtomicUsize},
    task::{Context, Poll, Waker},
};

use rdma_transport::internal::lock;

use super::ChannelState;
use crate::{Error, Peer, session::Session, stats::Ledger};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tier {
    Main,
    Fallback,
}

pub(super) struct Pool {
    inner: Mutex<Inner>,
    pub(super) ledger: Arc<Ledger>,
    pub(super) waiting_calls: AtomicUsize,
    has_fallback: bool,
}

#[derive(Default)]
struct Inner {
    members: BTreeMap<u64, Standing>,
    last_member: u64,
    /// The sessions of the best tier that has any.
    usable: Vec<Arc<Session>>,
    /// Counts the failures of the main tier.
    failures: u64,
    closed: Option<Error>,
    version: u64,
    watchers: Vec<Waker>,
}

struct Standing {
    tier: Tier,
    session: Option<Arc<Session>>,
    /// Why the last attempt failed, until one succeeds.
    error: Option<Error>,
    /// Whether the next attempt will most likely fail in the same way.
    lasting: bool,
    backing_off: bool,
}

/// A place in the pool for one connection after another. Dropping it drains the last.
pub(super) struct Member {
    pub(super) pool: Arc<Pool>,
    pub(super) tier: Tier,
    number: u64,
}

impl Pool {
    pub(super) fn new(has_fallback: bool) -> Self {
        Self {
            inner: Mutex::default(),
            ledger: Arc::default(),
            waiting_calls: AtomicUsize::new(0),
            has_fallback,
        }
    }

    /// The less busy of two sessions drawn at random.
    #[inline]
    pub(super) fn pick(&self) -> Option<Arc<Session>> {
        match &lock(&self.inner).usable[..] {
            [] => None,
            [only] => Some(only.clone()),
            many => {
                let first = fastrand::usize(..many.len());
                let second = (first + fastrand::usize(1..many.len())) % many.len();
                let drawn = [&many[first], &many[second]];
                drawn
                    .into_iter()
                    .min_by_key(|session| session.load())
                    .cloned()
            }
        }
    }

    fn update(&self, change: impl FnOnce(&mut Inner)) {
        let mut inner = lock(&self.inner);
        change(&mut inner);
        let tier = if inner.is_up(Tier::Main) {
            Tier::Main
        } else {
            Tier::Fallback
        };
        let usable = inner.of(tier).filter(|_| inner.closed.is_none());
        inner.usable = usable.filter_map(|member| member.session.clone()).collect();
        inner.version += 1;
        let watchers = std::mem::take(&mut inner.watchers);
        drop(inner);
        watchers.into_iter().for_each(Waker::wake);
    }

    pub(super) fn join(self: &Arc<Self>, tier: Tier) -> Member {
        let mut number = 0;
        self.update(|inner| {
            inner.last_member += 1;
            number = inner.last_member;
            let standing = Standing {
                tier,
                session: None,
                error: None,
                lasting: false,
                backing_off: false,
            };
            inner.members.insert(number, standing);
        });
        let pool = self.clone();
        Member { pool, tier, number }
    }

    /// Takes out a session that has turned a call away, ahead of its keeper.
    pub(super) fn discard(&self, session: &Arc<Session>) {
        self.update(|inner| {
            for member in inner.members.values_mut() {
                member.session.take_if(|own| Arc::ptr_eq(own, session));
            }
        });
    }

    pub(super) fn close(&self, cause: Error) {
        self.update(|inner| _ = inner.closed.get_or_insert(cause));
    }

    pub(super) fn state(&self) -> ChannelState {
        self.versioned_state().1
    }

    pub(super) fn versioned_state(&self) -> (u64, ChannelState) {
        let inner = lock(&self.inner);
        let all_back_off = inner.members.values().all(|member| member.backing_off);
        let state = match (&inner.closed, inner.usable.first(), inner.last_error()) {
            (Some(cause), ..) => ChannelState::Closed(cause.clone()),
            (_, Some(session), _) => ChannelState::Ready(Peer::clone(&session.peer)),
            (.., Some(error)) if all_back_off => ChannelState::BackingOff(error),
            _ => ChannelState::Connecting,
        };
        (inner.version, state)
    }

    /// Ready once anything has changed since `version`.
    pub(super) fn poll_changed(&self, cx: &Context<'_>, version: u64) -> Poll<()> {
        let mut inner = lock(&self.inner);
        if inner.version != version {
            return Poll::Ready(());
        }
        if !inner
            .watchers
            .last()
            .is_some_and(|last| last.will_wake(cx.waker()))
        {
            inner.watchers.push(cx.waker().clone());
        }
        Poll::Pending
    }

    /// The errors of the last attempts, if any has failed.
    pub(super) fn last_error(&self) -> Option<Error> {
        lock(&self.inner).last_error()
    }

    /// Why there is no connection, if the channel is closed or every address has failed.
    pub(super) fn failure(&self) -> Option<Error> {
        self.failure_where(|_| true)
    }

    /// The same, if waiting is unlikely to help.
    pub(super) fn lasting_failure(&self) -> Option<Error> {
        self.failure_where(|member| member.lasting)
    }

    fn failure_where(&self, counts: fn(&Standing) -> bool) -> Option<Error> {
        let inner = lock(&self.inner);
        let untried_fallback = self.has_fallback && inner.of(Tier::Fallback).next().is_none();
        let failed = |member: &Standing| member.error.is_some() && counts(member);
        let all_failed = !untried_fallback && inner.members.values().all(failed);
        inner
            .closed
            .clone()
            .or_else(|| inner.last_error().filter(|_| all_failed))
    }

    /// Waits until `wanted` accepts whether the main tier is up, and its count of failures.
    pub(super) async fn main_tier(&self, wanted: impl Fn(bool, u64) -> bool) -> u64 {
        loop {
            let (version, up, failures) = {
                let inner = lock(&self.inner);
                (inner.version, inner.is_up(Tier::Main), inner.failures)
            };
            if wanted(up, failures) {
                return failures;
            }
            std::future::poll_fn(|cx| self.poll_changed(cx, version)).await;
        }
    }
}

impl Inner {
    fn of(&self, tier: Tier) -> impl Iterator<Item = &Standing> {
        self.members
            .values()
            .filter(move |member| member.tier == tier)
    }

    fn is_up(&self, tier: Tier) -> bool {
        self.of(tier).any(|member| member.session.is_some())
    }

    fn last_error(&self) -> Option<Error> {
        let of = |tier| self.of(tier).find_map(|member| member.error.clone());
        match (of(Tier::Main), of(Tier::Fallback)) {
            (Some(main), Some(fallback)) => Some(Error::new(
                main.kind(),
                format!("{main}; and the fallback: {fallback}"),
            )),
            (main, fallback) => main.or(fallback),
        }
    }
}

impl Member {
    fn set(&self, change: impl FnOnce(&mut Standing)) {
        self.pool
            .update(|inner| _ = inner.members.get_mut(&self.number).map(change));
    }

    pub(super) fn connecting(&self) {
        self.set(|standing| (standing.session, standing.backing_off) = (None, false));
    }

    pub(super) fn ready(&self, session: Arc<Session>) {
        self.set(|standing| (standing.session, standing.error) = (Some(session), None));
    }

    pub(super) fn failed(&self, error: Error, lasting: bool) {
        self.pool.update(|inner| {
            if let Some(standing) = inner.members.get_mut(&self.number) {
                (standing.session, standing.error, standing.backing_off) =
                    (None, Some(error), true);
                standing.lasting = lasting;
                inner.failures += u64::from(standing.tier == Tier::Main);
            }
        });
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let mut last = None;
        self.pool
            .update(|inner| last = inner.members.remove(&self.number));
        if let Some(session) = last.and_then(|standing| standing.session) {
            session.drain();
        }
    }
}
