//! What has to happen when.
//!
//! Nearly every call ends long before its deadline, so sorting it among the timers would be wasted.
//! A new call is only listed, and the earliest deadline in the list is remembered. When that time
//! comes, the listed calls that are still running are sorted in.

use std::{
    collections::{BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use super::{Key, calls::Calls};

/// How long something may stand still before a check for stalls ends it.
pub(super) const STALL_TIME: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    Deadline(Key),
    /// An offer can outlive its call, so it keeps the call's deadline for itself.
    OutgoingOffer(u32),
    IncomingOffer(u32),
    /// Time to look for attachments of ours that have been on offer for too long.
    OldOffers,
    /// Time to look for calls whose first record has stopped arriving.
    StalledCalls,
    /// Time to look for calls that wait for attachments which nobody takes.
    StalledOffers,
    /// Time to look for calls that wait for an id which no call gives back.
    StalledIds,
}

#[derive(Default)]
pub(crate) struct Timers {
    sorted: BTreeSet<(Instant, Timer)>,
    listed: VecDeque<Key>,
    /// No later than any deadline of a listed call.
    sort_at: Option<Instant>,
    /// The link's downtime that each of the checks for stalls has made up for.
    excused: [Duration; 3],
}

impl Timers {
    pub(crate) fn set(&mut self, at: Option<Instant>, timer: Timer) {
        if let Some(at) = at {
            self.sorted.insert((at, timer));
        }
    }

    /// Sets the deadline of a call that has just begun. Returns whether it is the earliest listed.
    #[inline(always)]
    pub(super) fn list(&mut self, at: Instant, key: Key, calls: &Calls) -> bool {
        calls.prune(&mut self.listed);
        self.listed.push_back(key);
        let is_earliest = self.sort_at.is_none_or(|earliest| at < earliest);
        if is_earliest {
            self.sort_at = Some(at);
        }
        is_earliest
    }

    /// `at` is the time that it was set for.
    pub(crate) fn cancel(&mut self, at: Option<Instant>, timer: Timer) {
        if let Some(at) = at
            && !self.sorted.is_empty()
        {
            self.sorted.remove(&(at, timer));
        }
    }

    /// Nothing need be due by then.
    pub(crate) fn next(&self) -> Option<Instant> {
        match (self.sorted.first(), self.sort_at) {
            (Some(&(at, _)), sort_at) => Some(sort_at.map_or(at, |sort_at| sort_at.min(at))),
            (None, sort_at) => sort_at,
        }
    }

    /// Sets a check for stalls again if the link has been down, which is not the peer's fault.
    pub(super) fn postpone_stall(
        &mut self,
        timer: Timer,
        now: Instant,
        downtime: Duration,
    ) -> bool {
        let excused = match timer {
            Timer::StalledCalls => &mut self.excused[0],
            Timer::StalledOffers => &mut self.excused[1],
            Timer::StalledIds => &mut self.excused[2],
            _ => return false,
        };
        let missed = downtime.saturating_sub(std::mem::replace(excused, downtime));
        // Under a second earns nothing, or a client that kept changing links could make a wait endless.
        let delay = (missed >= Duration::from_secs(1)).then_some(missed.min(STALL_TIME));
        self.set(delay.map(|delay| now + delay), timer);
        delay.is_some()
    }

    pub(super) fn pop_due(&mut self, now: Instant, calls: &Calls) -> Option<Timer> {
        if self.sort_at.take_if(|at| *at <= now).is_some() {
            while let Some(key) = self.listed.pop_front() {
                let deadline = calls.deadline(key).filter(|_| calls.is_live(key));
                self.set(deadline, Timer::Deadline(key));
            }
        }
        self.sorted.first().filter(|(at, _)| *at <= now)?;
        self.sorted.pop_first().map(|(_, timer)| timer)
    }
}
