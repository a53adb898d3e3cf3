//! The servers of a balancing channel, and the calls that only some of them may take.

use std::{
    mem,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use tokio::sync::{Notify, futures::OwnedNotified};

use super::{Health, Inner, Picker, Prospect, Subchannel, Tier, Up, ejection::Reviews, less_busy};
use crate::{
    Address, Error, ErrorKind, Status,
    channel::{Ring, Route, resolve::ListVersion, route::Aim},
    conn::Connection,
    remote::Remote,
    sync::lock,
};

/// One server in the list.
pub(in crate::channel) struct Member {
    pub(in crate::channel) remote: Arc<Remote>,
    subchannels: Range<u64>,
    /// Where its connections were last found among those that are up.
    last_place: AtomicUsize,
    /// Until it has connected, failed or taken too long, no call passes it over for a replica. Changed
    /// only under the picker's lock.
    is_new: AtomicBool,
    /// Its standing has changed, or it has left the list.
    news: Arc<Notify>,
}

#[derive(Default)]
pub(super) struct Members {
    ring: Ring,
    /// In the ring's order.
    pub(super) list: Vec<Arc<Member>>,
    version: Option<ListVersion>,
    pub(super) reviews: Reviews,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Up,
    New,
    Suspended,
    Down,
    /// And the next attempt will most likely fail too.
    Refusing,
}

impl Member {
    pub(super) fn end_head_start(&self) {
        self.is_new.store(false, Relaxed);
    }
}

impl Members {
    /// Whether the program has set a list that has yet to come here. A key may have another owner in it.
    #[inline]
    fn is_outdated(&self) -> bool {
        self.version.as_ref().is_some_and(ListVersion::is_outdated)
    }

    /// Gives `visit` the servers that `route` allows, in order, until it finds something.
    #[inline(always)]
    fn find<'a, T>(
        &'a self,
        route: &Route,
        mut visit: impl FnMut(&'a Member) -> Option<T>,
    ) -> Option<T> {
        match &route.aim {
            Aim::Key(hash) => {
                let mut visit = |place: usize| visit(&self.list[place]);
                let (mut first, mut count) = (route.replica, route.alternatives.saturating_add(1));
                // Most calls end at the owner, which is found without a walk's record of the servers seen.
                if first == 0 {
                    if let found @ Some(_) = visit(self.ring.owner(*hash)?) {
                        return found;
                    }
                    (first, count) = (1, route.alternatives);
                }
                self.ring
                    .walk(*hash)
                    .skip(first)
                    .take(count)
                    .find_map(visit)
            }
            Aim::Server(address) => {
                let place = (self.list).binary_search_by(|it| it.remote.address.cmp(address));
                visit(&self.list[place.ok()?])
            }
        }
    }

    fn allowed_by(&self, route: &Route) -> Vec<&Member> {
        let mut allowed = Vec::new();
        self.find(route, |member| {
            allowed.push(member);
            None::<()>
        });
        allowed
    }
}

impl Picker {
    /// A server, to be put in [the list](Self::set_members), and the subchannels of its `count` connections.
    pub(in crate::channel) fn join_member(
        self: &Arc<Self>,
        remote: Remote,
        count: usize,
    ) -> (Arc<Member>, Vec<Subchannel>) {
        let mut subchannels = self.join(Tier::Main, count);
        let member = Arc::new(Member {
            remote: Arc::new(remote),
            subchannels: subchannels[0].number..subchannels[0].number + count as u64,
            last_place: AtomicUsize::new(0),
            is_new: AtomicBool::new(true),
            news: Arc::default(),
        });
        (subchannels.iter_mut()).for_each(|it| it.member = Some(member.clone()));
        (member, subchannels)
    }

    /// `list` is in the order of its addresses.
    pub(in crate::channel) fn set_members(
        &self,
        list: Vec<Arc<Member>>,
        version: Option<ListVersion>,
    ) {
        let ring = lock(&self.inner).members.ring.clone();
        let ring = ring.renewed(list.iter().map(|it| it.remote.address.clone()).collect());
        let old = self.update(|Inner { members, .. }| {
            (members.ring, members.version) = (ring, version);
            mem::replace(&mut members.list, list)
        });
        old.iter().for_each(|it| it.news.notify_waiters());
        self.news_for_routes.notify_waiters();
    }

    /// A new server has taken too long to connect.
    pub(in crate::channel) fn end_head_start(&self, member: &Member) {
        self.update_member(member, |_| member.end_head_start());
    }

    pub(super) fn update_member<T>(
        &self,
        member: &Member,
        change: impl FnOnce(&mut Inner) -> T,
    ) -> T {
        let (result, is_news) = self.update(|inner| {
            let before = inner.standing(member);
            (change(inner), inner.standing(member) != before)
        });
        if is_news {
            member.news.notify_waiters();
            self.news_for_routes.notify_waiters();
        }
        result
    }

    /// With an `avoided` server, it is for a hedge, which does not wait for a new one.
    #[inline(never)]
    pub(super) fn pick_by(
        &self,
        route: &Route,
        avoided: Option<&Address>,
    ) -> Option<Arc<Connection>> {
        let inner = lock(&self.inner);
        if inner.usable().is_empty() || inner.members.is_outdated() {
            return None;
        }
        let mut ejected = None;
        let found = (inner.members).find(route, |member| match inner.connections_of(member) {
            _ if avoided == Some(&member.remote.address) => None,
            [] => (avoided.is_none() && member.is_new.load(Relaxed)).then_some(&[][..]),
            connections if member.remote.is_ejected() => {
                ejected.get_or_insert(connections);
                None
            }
            connections => Some(connections),
        });
        less_busy(found.or(ejected)?)
    }

    /// Ends at the first change after this call that concerns `route` and not the whole channel.
    pub(in crate::channel) fn next_news_for(&self, route: &Route) -> OwnedNotified {
        match lock(&self.inner).members.allowed_by(route)[..] {
            [only] => only.news.clone().notified_owned(),
            _ => self.news_for_routes.clone().notified_owned(),
        }
    }

    /// `None` if it is that of any call, since the channel is closed or knows of no server.
    pub(super) fn prospect_of(
        &self,
        route: &Route,
        fails_fast: bool,
    ) -> Result<Option<Prospect>, Status> {
        let inner = lock(&self.inner);
        let members = &inner.members;
        if inner.closure().is_some() {
            return Ok(None);
        } else if !self.balances {
            return Err(Status::failed_precondition(
                "a call with a key or a route needs a channel that balances: use Channel::balance, or balance() on its builder",
            ));
        } else if members.is_outdated() {
            return Ok(Some(Prospect::default()));
        } else if members.list.is_empty() {
            return Ok(None);
        }
        let allowed = members.allowed_by(route);
        let Some(first) = allowed.first() else {
            return Err(match &route.aim {
                Aim::Key(_) => Status::failed_precondition(format!(
                    "the call asks for replica {}, counted from 0, and the channel has {} servers",
                    route.replica,
                    members.list.len()
                )),
                Aim::Server(address) => {
                    Status::unavailable(format!("{address} is not among the channel's servers"))
                }
            });
        };
        let standings = Vec::from_iter(allowed.iter().map(|it| inner.standing(it)));
        let is_hopeless = standings.iter().all(|standing| match standing {
            Standing::Up | Standing::New => false,
            Standing::Suspended | Standing::Down => fails_fast || route.fails_fast,
            Standing::Refusing => true,
        });
        let server = first.remote.address.clone();
        let unexplained = || {
            let text = format!("an attempt to connect to {server} is under way");
            Error::new(ErrorKind::Disconnected, text)
        };
        let cause = (inner.health_of(first)).find_map(|it| it.suspension().or(it.error.clone()));
        Ok(Some(Prospect {
            cause: Some(cause.unwrap_or_else(unexplained)),
            server: Some(server),
            is_hopeless,
            is_suspended: standings.contains(&Standing::Suspended),
        }))
    }
}

impl Inner {
    #[inline]
    pub(super) fn connections_of(&self, member: &Member) -> &[Up] {
        let (up, own) = (&self.up[Tier::Main as usize], &member.subchannels);
        let mut place = member.last_place.load(Relaxed);
        if up.get(place).is_none_or(|(number, _)| *number != own.start) {
            place = up.partition_point(|(number, _)| *number < own.start);
            member.last_place.store(place, Relaxed);
        }
        let rest = &up[place..];
        let most = rest.len().min((own.end - own.start) as usize);
        &rest[..rest[..most].partition_point(|(number, _)| *number < own.end)]
    }

    fn health_of(&self, member: &Member) -> impl Iterator<Item = &Health> {
        let subchannels = self.subchannels.range(member.subchannels.clone());
        subchannels.map(|(_, health)| health)
    }

    fn standing(&self, member: &Member) -> Standing {
        if !self.connections_of(member).is_empty() {
            Standing::Up
        } else if member.is_new.load(Relaxed) {
            Standing::New
        } else if self.counts.suspended > 0
            && self.health_of(member).any(|it| it.suspended.is_some())
        {
            Standing::Suspended
        } else if self
            .health_of(member)
            .all(|it| it.error.is_some() && it.lasting)
        {
            Standing::Refusing
        } else {
            Standing::Down
        }
    }
}
