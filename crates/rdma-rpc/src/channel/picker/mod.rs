//! Which of a channel's connections takes the next call, and what a call can expect if none does.

mod ejection;
mod members;
mod subchannel;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, atomic::AtomicUsize},
};

use rdma_transport::Process;
use tokio::sync::{Notify, futures::OwnedNotified};

pub(super) use self::{members::Member, subchannel::Subchannel};
use self::{
    members::Members,
    subchannel::{Counts, Health},
};
use super::{ChannelState, Route};
use crate::{
    Address, Error, ErrorKind, Status, conn::Connection, registry::ConnectionRegistry, sync::lock,
};

/// A connection that takes calls, with its subchannel's number.
type Up = (u64, Arc<Connection>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tier {
    Main,
    Fallback,
}

pub(super) struct Picker {
    inner: Mutex<Inner>,
    changes: Arc<Notify>,
    /// Only the changes that could end a wait for a connection. In an outage every connection keeps
    /// failing, and to wake each waiting call for that would multiply their costs.
    news_for_calls: Arc<Notify>,
    /// The same for calls with a route that more than one server may take. Others have their server's own.
    news_for_routes: Arc<Notify>,
    pub(super) registry: Arc<ConnectionRegistry>,
    pub(super) waiting_calls: AtomicUsize,
    has_fallback: bool,
    pub(super) balances: bool,
}

#[derive(Default)]
struct Inner {
    subchannels: BTreeMap<u64, Health>,
    last_number: u64,
    /// For each tier, the connections that take calls, in the order of their subchannels' numbers.
    up: [Vec<Up>; 2],
    /// While some servers are ejected, those of the main tier that are to others.
    in_service: Vec<Up>,
    members: Members,
    /// Counts the failures of the main tier.
    failures: u64,
    /// What ended the last connection whose replacement was begun at once.
    last_loss: Option<Error>,
    closed: Option<Error>,
    counts: Counts,
    is_supervised: bool,
    /// Where its supervisor was started.
    process: Option<Process>,
}

/// The supervisor's hold on a picker. It is dropped if the supervisor's runtime ends.
pub(super) struct Supervision(pub(super) Arc<Picker>);

/// What a call that has found no connection can expect.
#[derive(Default)]
pub(super) struct Prospect {
    /// Why there is none, if an attempt has failed or one has been lost.
    pub(super) cause: Option<Error>,
    /// The first server that its route allows.
    pub(super) server: Option<Address>,
    pub(super) is_hopeless: bool,
    pub(super) is_suspended: bool,
}

#[inline(always)]
fn less_busy(connections: &[Up]) -> Option<Arc<Connection>> {
    match connections {
        [(_, only)] => Some(only.clone()),
        others => less_busy_of_two(others),
    }
}

/// They are drawn at random.
#[inline(never)]
fn less_busy_of_two(connections: &[Up]) -> Option<Arc<Connection>> {
    let others = connections.len().checked_sub(1)?;
    let first = fastrand::usize(..=others);
    let second = (first + fastrand::usize(1..=others)) % connections.len();
    let drawn = [&connections[first].1, &connections[second].1];
    drawn.into_iter().min_by_key(|it| it.load()).cloned()
}

impl Picker {
    pub(super) fn new(has_fallback: bool, balances: bool) -> Self {
        Self {
            inner: Mutex::default(),
            changes: Arc::default(),
            news_for_calls: Arc::default(),
            news_for_routes: Arc::default(),
            registry: Arc::default(),
            waiting_calls: AtomicUsize::new(0),
            has_fallback,
            balances,
        }
    }

    #[inline]
    pub(super) fn pick(&self, route: Option<&Route>) -> Option<Arc<Connection>> {
        match route {
            None => less_busy(lock(&self.inner).usable()),
            Some(route) => self.pick_by(route, None),
        }
    }

    /// A connection to another server than the one at `avoided`.
    pub(super) fn pick_other(
        &self,
        route: Option<&Route>,
        avoided: &Address,
    ) -> Option<Arc<Connection>> {
        if let Some(route) = route {
            return self.pick_by(route, Some(avoided));
        }
        let inner = lock(&self.inner);
        let others = (inner.usable().iter()).filter(|(_, it)| it.server() != Some(avoided));
        less_busy(&Vec::from_iter(others.cloned()))
    }

    /// An error if the channel has no server that `route` allows.
    pub(super) fn prospect(
        &self,
        route: Option<&Route>,
        fails_fast: bool,
    ) -> Result<Prospect, Status> {
        if let Some(route) = route
            && let Some(prospect) = self.prospect_of(route, fails_fast)?
        {
            return Ok(prospect);
        }
        let failure = match fails_fast || route.is_some_and(|it| it.fails_fast) {
            true => self.failure(),
            false => self.failure_where(|counts| counts.failed_lastingly),
        };
        let inner = lock(&self.inner);
        let loss = || {
            let loss = inner.last_loss.as_ref()?;
            let text = format!("an attempt is under way, since the last connection ended: {loss}");
            Some(Error::new(loss.kind(), text))
        };
        Ok(Prospect {
            is_hopeless: failure.is_some(),
            cause: failure.or_else(|| inner.last_error()).or_else(loss),
            server: None,
            is_suspended: inner.counts.suspended > 0,
        })
    }

    fn update<T>(&self, change: impl FnOnce(&mut Inner) -> T) -> T {
        let mut inner = lock(&self.inner);
        let before = inner.outlook(self.has_fallback);
        let result = change(&mut inner);
        inner.find_those_in_service();
        let is_news = inner.outlook(self.has_fallback) != before;
        drop(inner);
        self.changes.notify_waiters();
        if is_news {
            self.news_for_calls.notify_waiters();
        }
        result
    }

    pub(super) fn is_supervised(&self) -> bool {
        lock(&self.inner).is_supervised
    }

    /// `None` if it has a supervisor.
    pub(super) fn supervise(self: &Arc<Self>) -> Option<Supervision> {
        let mut inner = lock(&self.inner);
        inner.process.get_or_insert_with(Process::current);
        let had_one = std::mem::replace(&mut inner.is_supervised, true);
        (!had_one).then(|| Supervision(self.clone()))
    }

    /// Why it is closed, if it is.
    pub(super) fn closure(&self) -> Option<Error> {
        lock(&self.inner).closure()
    }

    /// Takes out a connection that has turned a call away, ahead of its subchannel.
    pub(super) fn discard(&self, connection: &Arc<Connection>) {
        // The caller's reference outlives the lock, so this drops no connection.
        self.update(|inner| {
            for tier in &mut inner.up {
                tier.retain(|(_, own)| !Arc::ptr_eq(own, connection));
            }
        });
    }

    pub(super) fn close(&self, cause: Error) {
        self.update(|inner| _ = inner.closed.get_or_insert(cause));
    }

    pub(super) fn state(&self) -> ChannelState {
        let inner = lock(&self.inner);
        let suspension = || inner.subchannels.values().find_map(Health::suspension);
        if let Some(cause) = inner.closure() {
            return ChannelState::Closed(cause);
        } else if let Some((_, connection)) = inner.usable().first() {
            return ChannelState::Ready(connection.current_peer());
        } else if let Some(cause) = (inner.counts.suspended > 0).then(suspension).flatten() {
            return ChannelState::Suspended(cause);
        }
        let all_back_off = inner.counts.backing_off == inner.subchannels.len();
        let error = all_back_off.then(|| inner.last_error()).flatten();
        error.map_or(ChannelState::Connecting, ChannelState::BackingOff)
    }

    /// Ends at the first change after this call, so call it before looking.
    pub(super) fn next_change(&self) -> OwnedNotified {
        self.changes.clone().notified_owned()
    }

    /// The same for what a waiting call looks at.
    pub(super) fn next_news_for_calls(&self) -> OwnedNotified {
        self.news_for_calls.clone().notified_owned()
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

    /// Why there is no connection, if the channel is closed or every address has failed.
    pub(super) fn failure(&self) -> Option<Error> {
        self.failure_where(|counts| counts.failed)
    }

    fn failure_where(&self, count: fn(&Counts) -> usize) -> Option<Error> {
        let inner = lock(&self.inner);
        let are_all = inner.are_all(count(&inner.counts), self.has_fallback);
        inner
            .closure()
            .or_else(|| are_all.then(|| inner.last_error()).flatten())
    }

    pub(super) async fn fallback_has_failed(&self) {
        self.until(|| {
            let inner = lock(&self.inner);
            let has_failed = inner
                .of(Tier::Fallback)
                .any(|it| it.error.is_some() || it.suspended.is_some());
            has_failed.then_some(())
        })
        .await;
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
    /// The connections of the best tier that has any. Ejected servers take calls only if no other is up.
    #[inline]
    fn usable(&self) -> &[Up] {
        match &self.up {
            _ if self.closed.is_some() || self.is_inherited() => &[],
            _ if !self.in_service.is_empty() => &self.in_service,
            [main, fallback] if main.is_empty() => fallback,
            [main, _] => main,
        }
    }

    fn is_inherited(&self) -> bool {
        self.process.is_some_and(|it| !it.is_current())
    }

    fn closure(&self) -> Option<Error> {
        let text = "the channel connected before this process was forked, and its connections are the \
                    parent's: make a new one";
        let inherited = || {
            self.is_inherited()
                .then(|| Error::new(ErrorKind::Closed, text))
        };
        self.closed.clone().or_else(inherited)
    }

    /// Whether `count` is that of all the subchannels that there are, or soon will be.
    fn are_all(&self, count: usize, has_fallback: bool) -> bool {
        count > 0 && count == self.subchannels.len() && (!has_fallback || self.counts.fallbacks > 0)
    }

    /// All that decides whether a call goes on waiting.
    fn outlook(&self, has_fallback: bool) -> [bool; 6] {
        [
            self.usable().is_empty(),
            self.closed.is_some(),
            self.is_supervised,
            self.counts.suspended > 0,
            self.are_all(self.counts.failed, has_fallback),
            self.are_all(self.counts.failed_lastingly, has_fallback),
        ]
    }

    fn of(&self, tier: Tier) -> impl Iterator<Item = &Health> {
        self.subchannels
            .values()
            .filter(move |subchannel| subchannel.tier == tier)
    }

    fn last_error(&self) -> Option<Error> {
        // Each waiting call asks, so this must seldom look at every subchannel.
        let counts = &self.counts;
        let of = |tier| {
            if counts.failed + counts.suspended == 0
                || tier == Tier::Fallback && counts.fallbacks == 0
            {
                return None;
            }
            self.of(tier)
                .find_map(|subchannel| subchannel.error.clone().or_else(|| subchannel.suspension()))
        };
        match (of(Tier::Main), of(Tier::Fallback)) {
            (Some(main), Some(fallback)) => Some(Error::new(
                main.kind(),
                format!("{main}; and the fallback: {fallback}"),
            )),
            (main, fallback) => main.or(fallback),
        }
    }
}

impl Drop for Supervision {
    fn drop(&mut self) {
        self.0.update(|inner| {
            (inner.is_supervised, inner.process) = (false, None);
            inner.members = Members::default();
        });
    }
}
