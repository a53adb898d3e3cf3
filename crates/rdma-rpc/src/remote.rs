//! The server behind a client's connections: its address, and how its recent calls have gone.

use std::{
    error::Error as _,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use tokio::time::Instant;

use crate::{Address, Code, Status, sync::lock};

/// A call that takes less is timed as this. Below it, servers differ by how their threads wait.
const QUICK_MICROS: u32 = 20;
/// The time between two comparisons of a channel's servers, while calls end.
const REVIEW_INTERVAL_MICROS: u64 = 50_000;

pub(crate) struct Remote {
    pub(crate) address: Address,
    /// If its channel ejects servers.
    pub(crate) record: Option<Mutex<Record>>,
    pub(crate) is_ejected: AtomicBool,
    epoch: Instant,
}

/// An attempt's beginning, in a form that fits the spare bytes of its reader. Its microseconds wrap after 71 minutes, so
/// a longer call is taken for a shorter one.
#[derive(Clone, Copy, Default)]
#[repr(Rust, packed(2))]
pub(crate) struct Stopwatch {
    began: u32,
    /// `Some(false)` if the request is a stream, whose sender decides how long the call takes.
    is_timed: Option<bool>,
}

impl Stopwatch {
    #[inline(always)]
    pub(crate) fn is_running(self) -> bool {
        self.is_timed.is_some()
    }
}

#[derive(Default)]
pub(crate) struct Record {
    pub(crate) tally: Tally,
    /// A review is due at this time on its server's clock, or after so many more failures.
    review_at: u64,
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
    /// It gave a response in so many microseconds.
    Served(u32),
    /// It works, but the time says nothing: the caller was streaming, or the application gave an error.
    Answered,
    /// It had not answered by this time, when the call was given up.
    Late(u32),
    /// It was unavailable, or too full to take the call.
    Failed,
}

impl Evidence {
    /// `None` for a lost connection, which fails many calls at once and has a backoff of its own.
    pub(crate) fn of_failure(status: &Status, time: Option<u32>) -> Option<Self> {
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
            epoch: Instant::now(),
        }
    }

    #[inline]
    pub(crate) fn is_ejected(&self) -> bool {
        self.is_ejected.load(Relaxed)
    }

    fn micros_at(&self, time: Instant) -> u64 {
        let since = time - self.epoch;
        since.as_secs() * 1_000_000 + u64::from(since.subsec_micros())
    }

    pub(crate) fn start_stopwatch(&self, is_timed: bool) -> Stopwatch {
        Stopwatch {
            began: self.micros_at(Instant::now()) as u32,
            is_timed: Some(is_timed),
        }
    }

    /// An attempt has ended, and `evidence` says what that shows, given its time. Returns whether the channel's servers
    /// are due for a review, which the caller must then make.
    #[inline(always)]
    pub(crate) fn on_end(
        &self,
        watch: Stopwatch,
        evidence: impl FnOnce(Option<u32>) -> Option<Evidence>,
    ) -> bool {
        let now = self.micros_at(Instant::now());
        let time = (watch.is_timed == Some(true)).then(|| (now as u32).wrapping_sub(watch.began));
        let (Some(record), Some(evidence)) = (&self.record, evidence(time)) else {
            return false;
        };
        let record = &mut *lock(record);
        record.tally.add(evidence);
        let is_failure = evidence == Evidence::Failed;
        record.review_after = record.review_after.saturating_sub(is_failure.into());
        let is_due = is_failure && record.review_after == 0 || record.review_at <= now;
        if is_due {
            (record.review_at, record.review_after) = (now + REVIEW_INTERVAL_MICROS, usize::MAX);
        }
        is_due
    }

    /// An attempt has been dropped. Others' calls will bring the next review.
    #[cold]
    pub(crate) fn on_given_up(&self, watch: Stopwatch) {
        if let (Some(record), Some(true)) = (&self.record, watch.is_timed) {
            let time = (self.micros_at(Instant::now()) as u32).wrapping_sub(watch.began);
            lock(record).tally.add(Evidence::Late(time));
        }
    }

    /// The next review is due soon, or after `failures`. `record` is its own.
    pub(crate) fn on_review(&self, record: &mut Record, now: Instant, failures: usize) {
        (record.review_at, record.review_after) =
            (self.micros_at(now) + REVIEW_INTERVAL_MICROS, failures);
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

/// A float's bits, read as a number, are its logarithm to within 0.09, and rise by exactly 1 when it doubles.
#[inline]
fn rough_log2(value: u32) -> f64 {
    f64::from((value as f32).to_bits()) / f64::from(1 << 23) - 127.0
}

impl Tally {
    #[inline]
    pub(crate) fn add(&mut self, evidence: Evidence) {
        let log = |micros: u32| rough_log2(micros.max(QUICK_MICROS));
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
