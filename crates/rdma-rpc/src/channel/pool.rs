//! How each of a channel's connections is doing, and which one takes the next call.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, atomic::AtomicUsize},
};

use rdma_transport::internal::lock;
use tokio::sync::{Notify, futures::OwnedNotified};

use super::ChannelState;
use crate::{Error, Peer, session::Session, stats::Ledger};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tier {
    Main,
    Fallback,
}

pub(super) struct Pool {
    inner: Mutex<Inner>,
    changes: Arc<Notify>,
    pub(super) ledger: Arc<Ledger>,
    pub(super) waiting_calls: AtomicUsize,
    has_fallback: bool,
}

#[derive(Default)]
struct Inner {
    members: BTreeMap<u64, Standing>,
    last_member: u64,
    /// For each tier, the sessions that take calls, in the order of their members' numbers.
    up: [Vec<(u64, Arc<Session>)>; 2],
    /// Counts the failures of the main tier.
    failures: u64,
    closed: Option<Error>,
}

struct Standing {
    tier: Tier,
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
            changes: Arc::default(),
            ledger: Arc::default(),
            waiting_calls: AtomicUsize::new(0),
            has_fallback,
        }
    }

    /// The less busy of two sessions drawn at random.
    #[inline]
    pub(super) fn pick(&self) -> Option<Arc<Session>> {
        match lock(&self.inner).usable() {
            [] => None,
            [(_, only)] => Some(only.clone()),
            many => {
                let first = fastrand::usize(..many.len());
                let second = (first + fastrand::usize(1..many.len())) % many.len();
                let drawn = [&many[first].1, &many[second].1];
                drawn
                    .into_iter()
                    .min_by_key(|session| session.load())
                    .cloned()
            }
        }
    }

    fn update<T>(&self, change: impl FnOnce(&mut Inner) -> T) -> T {
        let result = change(&mut lock(&self.inner));
        self.changes.notify_waiters();
        result
    }

    pub(super) fn join(self: &Arc<Self>, tier: Tier) -> Member {
        let number = self.update(|inner| {
            inner.last_member += 1;
            let standing = Standing {
                tier,
                error: None,
                lasting: false,
                backing_off: false,
            };
            inner.members.insert(inner.last_member, standing);
            inner.last_member
        });
        let pool = self.clone();
        Member { pool, tier, number }
    }

    /// Takes out a session that has turned a call away, ahead of its keeper.
    pub(super) fn discard(&self, session: &Arc<Session>) {
        self.update(|inner| {
            for tier in &mut inner.up {
                tier.retain(|(_, own)| !Arc::ptr_eq(own, session));
            }
        });
    }

    pub(super) fn close(&self, cause: Error) {
        self.update(|inner| _ = inner.closed.get_or_insert(cause));
    }

    pub(super) fn state(&self) -> ChannelState {
        let inner = lock(&self.inner);
        if let Some(cause) = &inner.closed {
            return ChannelState::Closed(cause.clone());
        } else if let Some((_, session)) = inner.usable().first() {
            return ChannelState::Ready(Peer::clone(&session.peer));
        }
        let all_back_off = inner.members.values().all(|member| member.backing_off);
        let error = all_back_off.then(|| inner.last_error()).flatten();
        error.map_or(ChannelState::Connecting, ChannelState::BackingOff)
    }

    /// Ends at the first change after this call, so call it before looking.
    pub(super) fn next_change(&self) -> OwnedNotified {
        self.changes.clone().notified_owned()
    }

    /// Waits until `look` finds something, asking it after each change.
    pub(super) async fn until<T>(&self, mut look: impl FnMut() -> Option<T>) -> T {
        loop {
            let change = self.next_change();
            if let Some(found) = look() {
                return found;
            }
            change.await;
        }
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
        let failed = |member: &Standing| member.error.is_some() && counts(member);
        let all_failed = inner.members.values().all(failed)
            && (!self.has_fallback || inner.of(Tier::Fallback).next().is_some());
        let closed = inner.closed.clone();
        closed.or_else(|| all_failed.then(|| inner.last_error()).flatten())
    }

    /// Waits until `wanted` accepts whether the main tier is up, and its count of failures.
    pub(super) async fn main_tier(&self, wanted: impl Fn(bool, u64) -> bool) -> u64 {
        self.until(|| {
            let inner = lock(&self.inner);
            let up = !inner.up[Tier::Main as usize].is_empty();
            wanted(up, inner.failures).then_some(inner.failures)
        })
        .await
    }
}

impl Inner {
    /// The sessions of the best tier that has any.
    #[inline]
    fn usable(&self) -> &[(u64, Arc<Session>)] {
        match &self.up {
            _ if self.closed.is_some() => &[],
            [main, fallback] if main.is_empty() => fallback,
            [main, _] => main,
        }
    }

    /// Returns the session that the member had.
    fn replace_session(
        &mut self,
        member: &Member,
        session: Option<Arc<Session>>,
    ) -> Option<Arc<Session>> {
        let up = &mut self.up[member.tier as usize];
        let place = up.partition_point(|(number, _)| *number < member.number);
        let had_one = up.get(place).is_some_and(|(own, _)| *own == member.number);
        let old = had_one.then(|| up.remove(place).1);
        if let Some(session) = session {
            up.insert(place, (member.number, session));
        }
        old
    }

    fn of(&self, tier: Tier) -> impl Iterator<Item = &Standing> {
        self.members
            .values()
            .filter(move |member| member.tier == tier)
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
    fn set(&self, session: Option<Arc<Session>>, change: impl FnOnce(&mut Standing, &mut u64)) {
        self.pool.update(|inner| {
            if let Some(standing) = inner.members.get_mut(&self.number) {
                change(standing, &mut inner.failures);
            }
            inner.replace_session(self, session)
        });
    }

    pub(super) fn connecting(&self) {
        self.set(None, |standing, _| standing.backing_off = false);
    }

    pub(super) fn ready(&self, session: Arc<Session>) {
        self.set(Some(session), |standing, _| standing.error = None);
    }

    pub(super) fn failed(&self, error: Error, lasting: bool) {
        self.set(None, |standing, failures| {
            (standing.error, standing.lasting) = (Some(error), lasting);
            standing.backing_off = true;
            *failures += u64::from(self.tier == Tier::Main);
        });
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let last = self.pool.update(|inner| {
            inner.members.remove(&self.number);
            inner.replace_session(self, None)
        });
        if let Some(session) = last {
            session.drain();
        }
    }
}
