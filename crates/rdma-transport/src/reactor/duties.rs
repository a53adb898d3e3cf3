//! What the holder of a reactor's role has, and does.

use std::{
    collections::VecDeque,
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Weak},
    time::Duration,
};

use super::{
    Reactor, handle,
    member::{InStandstill, Member, driver_panicked},
    prefetch::{self, Prefetch},
    role,
    turn::{Backlog, Errand, Job, Turn},
};
use crate::{
    Error,
    fabric::{Routed, SharedCompletions},
    foreign,
    memory::slot_pool::SlotPool,
};

/// The most links in line that get their turns between two polls of the card.
const LINE_BATCH: usize = 32;

pub(super) enum Notice {
    Ready(u32),
    Join(Arc<Member>),
    Leave(u32),
    EarlierTick,
    /// The last handle has gone, and with it the need for the device.
    Vacated,
    Stop,
}

/// What a reactor has of its device.
#[derive(Default)]
pub(super) struct Source {
    pub(super) completions: Option<Arc<dyn SharedCompletions>>,
    pub(super) slots: Weak<SlotPool>,
}

#[derive(Default)]
pub(super) struct Duties {
    pub(super) source: Source,
    pub(super) backlog: Backlog,
    /// By their places.
    members: Vec<Option<Arc<Member>>>,
    prefetches: Vec<Prefetch>,
    pub(super) member_count: usize,
    /// The places of those that are due a turn.
    pub(super) line: VecDeque<u32>,
    /// The place of the member that the task is serving, with the role released.
    pub(super) serving: Option<u32>,
    pub(super) has_earlier_tick: bool,
    pub(super) is_stopped: bool,
    notices: Vec<Notice>,
    routed: Vec<Routed>,
}

/// What one round has found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Found {
    Nothing,
    /// Links in line, and no completion.
    Line,
    Routed,
    /// A completion went to a queue pair's mailbox, and so woke its owner.
    Mailed,
}

impl role::Duties for Duties {
    fn are_left(&self) -> bool {
        !self.line.is_empty()
            || !self.backlog.jobs.is_empty()
            || self.has_tasks_to_start()
            || self.has_earlier_tick
            || self.is_stopped
    }
}

impl Duties {
    pub(super) fn new(source: Source) -> Self {
        Self {
            source,
            ..Self::default()
        }
    }

    pub(super) fn has_tasks_to_start(&self) -> bool {
        !self.backlog.wakers.is_empty() || !self.backlog.spawns.is_empty()
    }

    /// Gives turns to the links in line, polls the card up to `attempts` times, and gives turns to the
    /// links that it has completions for.
    #[inline]
    pub(super) fn round(&mut self, reactor: &Reactor, mut attempts: u32) -> Found {
        let mut found = Found::Nothing;
        if reactor.role.has_notices() || !self.line.is_empty() {
            self.serve_line(reactor);
            (found, attempts) = (Found::Line, 1);
        }
        let Some(completions) = &self.source.completions else {
            return found;
        };
        let count = match completions.poll(attempts, Some(&mut self.routed)) {
            Ok(0) => return found,
            Ok(count) => count,
            Err(error) => {
                self.on_failure(reactor, &error);
                usize::MAX
            }
        };
        found = match count == self.routed.len() {
            true => Found::Routed,
            false => Found::Mailed,
        };
        match &self.routed[..] {
            [only] => {
                if let Some(Some(member)) = self.members.get(only.owner() as usize) {
                    drive(member, &mut self.backlog, &mut self.routed, None);
                }
            }
            _ => self.serve_routed(),
        }
        self.routed.clear();
        found
    }

    #[inline(never)]
    fn serve_routed(&mut self) {
        // A link gets all of its completions at once, since it may leave in its turn.
        self.routed.sort_by_key(Routed::owner);
        let is_crowded = self.member_count >= prefetch::CROWD;
        if is_crowded {
            let places = self.routed.iter().map(|it| it.owner() as usize);
            places
                .filter_map(|it| self.prefetches.get(it))
                .for_each(Prefetch::prepare);
        }
        let member_of = |own: &[Routed]| self.members.get(own[0].owner() as usize)?.as_ref();
        let mut links = self
            .routed
            .chunk_by_mut(|a, b| a.owner() == b.owner())
            .peekable();
        while let Some(own) = links.next() {
            if is_crowded
                && let Some(next) = links.peek()
                && let Some(member) = member_of(next)
            {
                self.prefetches[next[0].owner() as usize].fetch(member);
            }
            if let Some(member) = member_of(own) {
                drive(member, &mut self.backlog, own, None);
            }
        }
    }

    #[inline(never)]
    fn serve_line(&mut self, reactor: &Reactor) {
        self.read_notices(reactor);
        for _ in 0..LINE_BATCH {
            let Some(place) = self.line.pop_front() else {
                break;
            };
            if let Some(Some(member)) = self.members.get(place as usize) {
                member.signal.scheduled.clear();
                drive(member, &mut self.backlog, &mut [], None);
            }
        }
    }

    /// A round in place of the task's, for the links that allow it. During a standstill each of those
    /// gets a turn, since no socket or timer wakes it. Returns whether any is awaited.
    pub(super) fn stand_in(&mut self, reactor: &Reactor, standstill: Option<Duration>) -> bool {
        // The other links' completions wait in their mailboxes.
        let polled = self.source.completions.as_ref().map(|it| it.poll(1, None));
        if let Some(Err(error)) = polled {
            self.on_failure(reactor, &error);
        }
        self.read_notices(reactor);
        let allows = |member: &&Arc<Member>| member.in_standstill == InStandstill::KeepAlive;
        let mut is_awaited = false;
        let mut give_turn =
            |member| is_awaited |= drive(member, &mut self.backlog, &mut [], standstill);
        match standstill {
            Some(_) => self
                .members
                .iter()
                .flatten()
                .filter(allows)
                .for_each(give_turn),
            None => self.line.retain(|&place| {
                let member = self.members.get(place as usize).and_then(Option::as_ref);
                let member = member
                    .filter(allows)
                    .inspect(|it| it.signal.scheduled.clear());
                member.map(&mut give_turn).is_none()
            }),
        }
        is_awaited
    }

    fn read_notices(&mut self, reactor: &Reactor) {
        reactor.role.take_notices(&mut self.notices);
        if self.notices.is_empty() {
            return;
        }
        let mut notices = mem::take(&mut self.notices);
        for notice in notices.drain(..) {
            match notice {
                Notice::Ready(place) => self.line.push_back(place),
                Notice::Join(member) => self.add(member),
                Notice::Leave(place) => self.remove(place),
                Notice::EarlierTick => self.has_earlier_tick = true,
                Notice::Vacated => self.source = Source::default(),
                Notice::Stop => self.is_stopped = true,
            }
        }
        self.notices = notices;
    }

    fn add(&mut self, member: Arc<Member>) {
        let place = member.signal.place;
        let len = self.members.len().max(place as usize + 1);
        self.members.resize(len, None);
        self.members[place as usize] = Some(member);
        self.prefetches.resize_with(len, Prefetch::default);
        self.prefetches[place as usize] = Prefetch::default();
        self.member_count += 1;
        self.line.push_back(place);
    }

    fn remove(&mut self, place: u32) {
        if let Some(member) = self.members.get_mut(place as usize).and_then(Option::take) {
            self.member_count -= 1;
            let job = Job::Run(Errand::Drop(Box::new(member)));
            self.backlog.jobs.push_back(job);
        }
    }

    /// Each link hears of it from its own queue pair's mailbox.
    #[cold]
    pub(super) fn on_failure(&mut self, reactor: &Reactor, error: &Error) {
        tracing::debug!(%error, "a reactor's completion queues failed");
        self.source.completions = None;
        handle::withdraw(reactor);
    }

    /// Fails the queue pairs that are left. Returns the members, and what was still to be done.
    pub(super) fn stop(&mut self, reactor: &Reactor) -> (Vec<Arc<Member>>, Backlog) {
        reactor.role.close();
        self.read_notices(reactor);
        let all = mem::take(self);
        self.is_stopped = true;
        all.source.completions.inspect(|it| it.close());
        (all.members.into_iter().flatten().collect(), all.backlog)
    }
}

/// Returns whether the link is awaited.
#[inline(always)]
fn drive(
    member: &Arc<Member>,
    backlog: &mut Backlog,
    routed: &mut [Routed],
    standstill: Option<Duration>,
) -> bool {
    backlog.work += 1;
    let mut turn = Turn {
        member,
        backlog,
        routed,
        standstill,
        is_awaited: false,
    };
    let deferral = foreign::Deferral::begin();
    if catch_unwind(AssertUnwindSafe(|| member.driver.drive(&mut turn))).is_err() {
        let driver = member.driver.clone();
        turn.defer(move || driver.stop(driver_panicked()));
    }
    deferral.end(|value| turn.discard(value));
    turn.is_awaited
}
