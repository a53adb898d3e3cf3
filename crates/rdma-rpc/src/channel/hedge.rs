//! Asking a second server when the first is slow.

use std::{
    collections::BTreeMap,
    future::{pending, poll_fn},
    pin::pin,
    sync::Mutex,
    task::Poll,
    time::Duration,
};

use tokio::time::Instant;

use super::{attempt::Attempt, call::Outgoing};
use crate::{
    Body, Code, Error, Method, Response,
    proto::{Failure, Retry},
    settings::check_range,
    sync::lock,
    telemetry,
};

/// The hedges that a channel starts with, and the most that it saves up. One pause of a server delays all the
/// calls that it has, so they come in bursts.
const FIRST_TOKENS: f64 = 2.0;
const MOST_TOKENS: f64 = 100.0;
/// A percentile is of a method's last so many calls, and is worked out again after each few: fewer at first.
const RECENT_CALLS: usize = 1000;
const FEW_CALLS: [usize; 2] = [25, 200];
/// A proxy's clients choose the names.
const MOST_METHODS: usize = 256;

/// When a channel asks a second server too. Give it to [`ChannelBuilder::hedge`](super::ChannelBuilder::hedge).
///
/// It is for calls of idempotent methods whose request is one message, with no attachment. The first
/// response wins, and the other attempt is cancelled before its bulk data moves. A hedge that fails is ignored
/// while the first attempt goes on. A call with a key is hedged only if its route
/// [allows another replica](super::Route::or_next).
///
/// ```
/// use std::time::Duration;
/// use rdma_rpc::channel::Hedge;
///
/// let fixed = Hedge::after(Duration::from_millis(2));
/// let adaptive = Hedge::at_percentile(99.0).budget(0.02);
/// ```
///
/// tokio's timers have steps of 1 ms, so a delay can be up to that much longer.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Hedge {
    delay: Delay,
    budget: f64,
}

#[derive(Clone, Copy, Debug)]
enum Delay {
    Fixed(Duration),
    Percentile(f64),
}

impl Hedge {
    fn new(delay: Delay) -> Self {
        Self { delay, budget: 0.1 }
    }

    /// When a call has had no response for this long: at most 24 h.
    pub fn after(delay: Duration) -> Self {
        Self::new(Delay::Fixed(delay))
    }

    /// When a call has taken longer than this percentage of its method's last 1,000: from 50 to 99.9.
    /// A method's first 25 calls are not hedged.
    pub fn at_percentile(percent: f64) -> Self {
        Self::new(Delay::Percentile(percent))
    }

    /// The most hedges for each call that could have one: from 0.001 to 1, default 0.1. A channel saves up
    /// for at most 100, so when all its servers are slow their load grows by no more than this share.
    pub fn budget(mut self, share: f64) -> Self {
        self.budget = share;
        self
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        check_range("the hedge's budget", self.budget, 0.001..=1.0)?;
        match self.delay {
            Delay::Fixed(delay) => {
                let day = Duration::from_secs(86_400);
                check_range("the hedge's delay", delay, Duration::ZERO..=day)
            }
            Delay::Percentile(percent) => {
                check_range("the hedge's percentile", percent, 50.0..=99.9)
            }
        }
    }
}

/// One channel's.
pub(super) struct Hedging {
    settings: Hedge,
    state: Mutex<State>,
}

struct State {
    tokens: f64,
    methods: BTreeMap<Box<str>, RecentTimes>,
}

#[derive(Default)]
struct RecentTimes {
    /// A ring, in microseconds.
    times: Vec<u32>,
    count: usize,
    percentile: Option<Duration>,
}

impl RecentTimes {
    fn add(&mut self, time: Duration, percent: f64) {
        let micros = time.as_micros().try_into().unwrap_or(u32::MAX);
        match self.times.get_mut(self.count % RECENT_CALLS) {
            Some(oldest) => *oldest = micros,
            None => self.times.push(micros),
        }
        self.count += 1;
        if self
            .count
            .is_multiple_of(FEW_CALLS[usize::from(self.count > RECENT_CALLS)])
        {
            let mut times = self.times.clone();
            let rank = (times.len() as f64 * percent / 100.0) as usize;
            let (_, micros, _) = times.select_nth_unstable(rank);
            // Rounded up, or calls that take just that long would be hedged.
            self.percentile = Some(Duration::from_micros(u64::from(*micros) + 1));
        }
    }
}

impl Hedging {
    pub(super) fn new(settings: Hedge) -> Self {
        let (tokens, methods) = (FIRST_TOKENS, BTreeMap::new());
        let state = Mutex::new(State { tokens, methods });
        Self { settings, state }
    }

    /// Pays a call's share into the budget, and says when its hedge is due.
    fn on_call(&self, method: &Method) -> Option<Duration> {
        let mut state = lock(&self.state);
        state.tokens = (state.tokens + self.settings.budget).min(MOST_TOKENS);
        match self.settings.delay {
            Delay::Fixed(delay) => Some(delay),
            Delay::Percentile(_) => state.methods.get(method.path())?.percentile,
        }
    }

    fn on_response(&self, method: &Method, began: Instant) {
        let Delay::Percentile(percent) = self.settings.delay else {
            return;
        };
        let (time, methods) = (began.elapsed(), &mut lock(&self.state).methods);
        if let Some(recent) = methods.get_mut(method.path()) {
            recent.add(time, percent);
        } else if methods.len() < MOST_METHODS {
            (methods.entry(method.path().into()).or_default()).add(time, percent);
        }
    }

    fn start_second(&self, call: &Outgoing, first: &Attempt) -> Option<Attempt> {
        let avoided = first.reader.connection().server()?;
        {
            let tokens = &mut lock(&self.state).tokens;
            *tokens = Some(*tokens - 1.0).filter(|left| *left >= 0.0)?;
        }
        let second = call.send_elsewhere(avoided);
        match &second {
            Some(second) => {
                first.reader.contest();
                second.reader.contest();
                call.channel.picker.registry.note(|stats| stats.hedges += 1);
                telemetry::hedge();
            }
            None => lock(&self.state).tokens += 1.0,
        }
        second
    }

    /// The outcome of `first`, or of a second attempt beside it.
    ///
    /// An attachment stays with its sender until the caller asks for it, and the loser's is declined as that
    /// attempt is dropped. But a large message has to be fetched before there is a response. So the
    /// first attempt that is offered one has won, and no bulk data moves twice.
    pub(super) async fn race(
        &self,
        call: &Outgoing,
        first: Attempt,
    ) -> Result<Response<Body>, Failure> {
        let (method, began) = (call.request.method(), Instant::now());
        let delay = self.on_call(method);
        let mut timer = pin!(async {
            match delay {
                Some(delay) => call.channel.runner.sleep_until(began + delay).await,
                None => pending().await,
            }
        });
        let (mut first, mut second) = (Some(first), None::<Attempt>);
        let (mut may_hedge, mut is_hedged) = (true, false);
        let outcome = poll_fn(|cx| {
            loop {
                if let Some(attempt) = &mut first {
                    match call.poll_response(attempt, cx) {
                        Poll::Ready(Err(failure)) if second.is_some() && is_no_answer(&failure) => {
                            first = None
                        }
                        Poll::Pending if attempt.reader.is_answering() => {
                            (second, may_hedge) = (None, false)
                        }
                        Poll::Pending => {}
                        ended => return ended,
                    }
                }
                if let Some(attempt) = &mut second {
                    match call.poll_response(attempt, cx) {
                        Poll::Ready(Err(_)) if first.is_some() => second = None,
                        Poll::Pending if attempt.reader.is_answering() => first = None,
                        Poll::Pending => {}
                        ended => return ended,
                    }
                }
                if !may_hedge || timer.as_mut().poll(cx).is_pending() {
                    return Poll::Pending;
                }
                second = first.as_ref().and_then(|it| self.start_second(call, it));
                (may_hedge, is_hedged) = (false, second.is_some());
            }
        });
        match outcome.await {
            Ok(response) => {
                self.on_response(method, began);
                Ok(response)
            }
            // Whatever became of this attempt, the other may have run.
            Err(Failure { status, retry }) if is_hedged => Err(Failure {
                status: status.ran(true),
                retry: if retry == Retry::Safe {
                    Retry::IfIdempotent
                } else {
                    retry
                },
            }),
            failed => failed,
        }
    }
}

/// Whether another server might do better.
fn is_no_answer(Failure { status, .. }: &Failure) -> bool {
    matches!(status.code(), Code::Unavailable | Code::ResourceExhausted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_follows_the_last_thousand_calls() {
        let mut recent = RecentTimes::default();
        let mut add = |millis: std::ops::Range<u64>| {
            millis.for_each(|it| recent.add(Duration::from_millis(it), 99.9));
            recent.percentile.map(|it| it.as_millis())
        };
        assert_eq!(add(5000..5024), None);
        assert_eq!(add(5024..5025), Some(5024));
        assert_eq!(add(0..975), Some(5024));
        assert_eq!(add(0..200), Some(974));
    }
}
