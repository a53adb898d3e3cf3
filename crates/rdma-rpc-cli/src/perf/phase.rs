//! Running every caller for a time or a number of calls, and timing the calls.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Error, Result, ensure};
use hdrhistogram::Histogram;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::task::JoinSet;

use super::{caller::Caller, stamps::Coverage};

/// How long no call at all may be answered. A deadline on each call would be measured too.
const PATIENCE: Duration = Duration::from_secs(30);
/// A caller takes the shared lock once for this many calls, or once a tick if that is sooner.
const BATCH: usize = 256;
const TICK: Duration = Duration::from_millis(250);

pub(super) struct Phase {
    name: &'static str,
    time: Option<Duration>,
    calls: Option<u64>,
    /// What each caller makes even if the time or the count is used up.
    least_calls: u64,
    coverage: Coverage,
}

pub(super) struct Outcome {
    /// The latency of each good call.
    pub(super) nanos: Histogram<u64>,
    pub(super) elapsed: Duration,
    pub(super) errors: u64,
    pub(super) first_error: Option<Error>,
}

/// One caller's part of a phase.
struct Share {
    end: Option<Instant>,
    calls: u64,
    coverage: Coverage,
    nanos: Arc<Mutex<Histogram<u64>>>,
}

impl Phase {
    pub(super) fn warm_up(time: Duration, calls: Option<u64>) -> Self {
        Self {
            name: "warming up",
            time: Some(time),
            calls,
            least_calls: 1,
            coverage: Coverage::EveryByte,
        }
    }

    pub(super) fn measure(time: Duration, calls: Option<u64>) -> Self {
        Self {
            name: "measuring",
            time: calls.is_none().then_some(time),
            calls,
            least_calls: 0,
            coverage: Coverage::EveryPage,
        }
    }

    /// Leaves in `callers` those that had no error.
    pub(super) async fn run(&self, callers: &mut Vec<Caller>) -> Result<Outcome> {
        let nanos = Arc::new(Mutex::new(Histogram::new(3)?));
        let (bar, count) = (self.progress_bar()?, callers.len() as u64);
        let start = Instant::now();
        let mut tasks = JoinSet::new();
        for (index, mut caller) in (0..).zip(callers.drain(..)) {
            let part = |calls| calls / count + u64::from(index < calls % count);
            let share = Share {
                end: self.time.map(|time| start + time),
                calls: self.calls.map_or(u64::MAX, part).max(self.least_calls),
                coverage: self.coverage,
                nanos: nanos.clone(),
            };
            tasks.spawn(async move {
                let outcome = share.run(&mut caller).await;
                outcome.map(|()| caller)
            });
        }

        let (mut errors, mut first_error) = (0, None);
        let (mut ticks, mut progress) = (tokio::time::interval(TICK), (0, start));
        loop {
            tokio::select! {
                biased;
                ended = tasks.join_next() => match ended.transpose()? {
                    None => break,
                    Some(Ok(caller)) => callers.push(caller),
                    Some(Err(error)) => {
                        errors += 1;
                        first_error.get_or_insert(error);
                    }
                },
                _ = ticks.tick() => {
                    let calls = lock(&nanos).len();
                    if calls != progress.0 {
                        progress = (calls, Instant::now());
                    }
                    ensure!(
                        progress.1.elapsed() < PATIENCE,
                        "the server has answered no call for {PATIENCE:?}"
                    );
                    let millis = start.elapsed().as_millis() as u64;
                    bar.set_position(if self.calls.is_some() { calls } else { millis });
                    bar.set_message(format!("{calls} calls"));
                }
            }
        }
        let elapsed = start.elapsed();
        let nanos = lock(&nanos).clone();
        Ok(Outcome {
            nanos,
            elapsed,
            errors,
            first_error,
        })
    }

    /// It is hidden unless stderr is a terminal.
    fn progress_bar(&self) -> Result<ProgressBar> {
        let millis = self.time.unwrap_or_default().as_millis() as u64;
        let style = ProgressStyle::with_template("{prefix:10} {bar:40} {msg}")?;
        Ok(ProgressBar::new(self.calls.unwrap_or(millis))
            .with_style(style)
            .with_prefix(self.name)
            .with_finish(ProgressFinish::AndClear))
    }
}

impl Share {
    /// Stops at the first error: the run is void, and a dead server would fail in a tight loop.
    async fn run(self, caller: &mut Caller) -> Result<()> {
        let mut batch = Vec::with_capacity(BATCH);
        let mut sent = Instant::now();
        let (mut due, mut outcome) = (sent + TICK, Ok(()));
        for _ in 0..self.calls {
            outcome = caller.call(self.coverage).await;
            if outcome.is_err() {
                break;
            }
            let answered = Instant::now();
            batch.push((answered - sent).as_nanos() as u64);
            sent = answered;
            if self.end.is_some_and(|end| answered >= end) {
                break;
            }
            if batch.len() == BATCH || answered >= due {
                self.record(&mut batch)?;
                // The next call's latency leaves this pause out; the rate does not.
                sent = Instant::now();
                due = sent + TICK;
            }
        }
        self.record(&mut batch)?;
        outcome
    }

    fn record(&self, batch: &mut Vec<u64>) -> Result<()> {
        let mut nanos = lock(&self.nanos);
        Ok(batch.drain(..).try_for_each(|value| nanos.record(value))?)
    }
}

impl Outcome {
    pub(super) fn without_calls(mut self) -> Self {
        self.nanos.reset();
        self
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
