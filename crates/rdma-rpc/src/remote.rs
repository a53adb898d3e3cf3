//! The server behind a client's connections: its address, and how its recent calls have gone.

use std::{
    error::Error as _,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::Instant;

use crate::{Address, Code, Status, sync::lock};

/// A call that takes less is timed as this. Below it, servers differ by how their threads wait.
const QUICK: Duration = Duration::from_micros(20);
/// The time between two comparisons of a channel's servers, while calls end.
const REVIEW_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) struct Remote {
    pub(crate) address: Address,
    /// If its channel ejects servers.
    pub(crate) record: Option<Mutex<Record>>,
    pub(crate) is_ejected: AtomicBool,
}

#[derive(Default)]
pub(crate) struct Record {
    pub(crate) tally: Tally,
    /// A review is due at this time, or after so many more failures.
    review_at: Option<Instant>,
    review_after: usize,
}

/// Recent calls, of which the older count for less.
///
/// Times are kept as logarithms, so that a few very long calls do not outweigh all the others.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) calls: f64,
    pub(crate) failures: f64,
    pub(crate) timed: f64,
    sum: f64,
    sum_of_squares: f64,
}

/// What the end of an attempt shows of its server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Evidence {
    /// It gave a response in this time.
    Served(Duration),
    /// It works, but the time says nothing: the caller was streaming, or the application gave an error.
    Answered,
    /// It had not answered by this time, when the call was given up.
    Late(Duration),
    /// It was unavailable, or too full to take the call.
    Failed,
}

impl Evidence {
    /// `None` for a lost connection, which fails many calls at once and has a backoff of its own.
    pub(crate) fn of_failure(status: &Status, time: Option<Duration>) -> Option<Self> {
        match status.code() {
            _ if status.source().is_some() => None,
            Code::Unavailable => Some(Self::Failed),
            Code::ResourceExhausted if !status.may_have_run() => Some(Self::Failed),
            Code::DeadlineExceeded => time.map(Self::Late),
            _ => Some(Self::Answered),
        }
    }
}

impl Remote {
    pub(crate) fn new(address: Address, is_judged: bool) -> Self {
        Self {
            address,
            record: is_judged.then(Mutex::default),
            is_ejected: AtomicBool::new(false),
        }
    }

    #[inline]
    pub(crate) fn is_ejected(&self) -> bool {
        self.is_ejected.load(Relaxed)
    }

    /// Returns whether the channel's servers are due for a review.
    pub(crate) fn note(&self, evidence: Evidence, now: Instant) -> bool {
        let Some(record) = &self.record else {
            return false;
        };
        let record = &mut *lock(record);
        record.tally.add(evidence);
        let is_failure = evidence == Evidence::Failed;
        record.review_after = record.review_after.saturating_sub(is_failure.into());
        let is_due =
            is_failure && record.review_after == 0 || record.review_at.is_none_or(|at| at <= now);
        if is_due && !matches!(evidence, Evidence::Late(_)) {
            record.on_review(now, usize::MAX);
            return true;
        }
        false
    }

    /// A stream whose beginning has been counted as a call has ended with `status`.
    pub(crate) fn on_broken_stream(&self, status: &Status) {
        if let (Some(record), Some(Evidence::Failed)) =
            (&self.record, Evidence::of_failure(status, None))
        {
            lock(record).tally.failures += 1.0;
        }
    }
}

impl Record {
    /// The next review is due soon, or after `failures`.
    pub(crate) fn on_review(&mut self, now: Instant, failures: usize) {
        (self.review_at, self.review_after) = (Some(now + REVIEW_INTERVAL), failures);
    }
}

impl Tally {
    pub(crate) fn add(&mut self, evidence: Evidence) {
        let log = |time: Duration| f64::from(time.max(QUICK).as_secs_f32().log2());
        let log = match evidence {
            Evidence::Served(time) => Some(log(time)),
            // The true time is longer, so this can only show that the server is slower than was thought.
            Evidence::Late(time) => Some(log(time)).filter(|it| *it * self.timed >= self.sum),
            Evidence::Answered | Evidence::Failed => None,
        };
        self.calls += f64::from(!matches!(evidence, Evidence::Late(_)));
        self.failures += f64::from(evidence == Evidence::Failed);
        if let Some(log) = log {
            self.timed += 1.0;
            self.sum += log;
            self.sum_of_squares += log * log;
        }
    }

    /// Has all that it holds count for less. `factor` says by how much, for so many calls.
    pub(crate) fn fade(&mut self, factor: impl Fn(f64) -> f64) {
        let (of_calls, of_times) = (factor(self.calls), factor(self.timed));
        self.calls *= of_calls;
        self.failures *= of_calls;
        self.timed *= of_times;
        self.sum *= of_times;
        self.sum_of_squares *= of_times;
    }

    pub(crate) fn failure_rate(&self) -> f64 {
        (self.failures / self.calls).min(1.0)
    }

    /// Of the logarithms to base 2 of the times.
    pub(crate) fn mean(&self) -> f64 {
        self.sum / self.timed
    }

    pub(crate) fn variance(&self) -> f64 {
        (self.sum_of_squares / self.timed - self.mean().powi(2)).max(0.0)
    }
}
