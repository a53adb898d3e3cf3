//! What has to happen when.

use std::{collections::BTreeSet, time::Instant};

use super::Key;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    Deadline(Key),
    /// An attachment can outlive its call, so it keeps the call's deadline for itself.
    OutgoingAttachment(u32),
    IncomingAttachment(u32),
    /// Time to look for calls whose first record has stopped arriving.
    StalledCalls,
}

#[derive(Default)]
pub(crate) struct Timers(BTreeSet<(Instant, Timer)>);

impl Timers {
    #[inline]
    pub(crate) fn set(&mut self, at: Option<Instant>, timer: Timer) {
        if let Some(at) = at {
            self.0.insert((at, timer));
        }
    }

    /// `at` is the time that it was set for.
    #[inline]
    pub(crate) fn cancel(&mut self, at: Option<Instant>, timer: Timer) {
        if let Some(at) = at {
            self.0.remove(&(at, timer));
        }
    }

    #[inline]
    pub(crate) fn next(&self) -> Option<Instant> {
        self.0.first().map(|(at, _)| *at)
    }

    pub(crate) fn pop_due(&mut self, now: Instant) -> Option<Timer> {
        self.next().filter(|at| *at <= now)?;
        self.0.pop_first().map(|(_, timer)| timer)
    }
}
