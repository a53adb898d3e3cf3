//! Whether to spin or to sleep.

use std::{
    pin::pin,
    task::Context,
    time::{Duration, Instant},
};

use crate::Wait;

/// The most waits that are slept through after spinning has failed.
const MAX_PENALTY: u8 = 63;

#[derive(Debug)]
pub(super) struct Spinner {
    wait: Wait,
    limit: Duration,
    state: State,
    waits_to_skip: u8,
    penalty: u8,
}

#[derive(Clone, Copy, Debug)]
enum State {
    Busy,
    Spinning { since: Instant },
    Sleeping,
}

impl Spinner {
    pub(super) fn new(wait: Wait, limit: Option<Duration>) -> Self {
        Self {
            wait: limit.map_or(Wait::Sleep, |_| wait),
            limit: limit.unwrap_or_default(),
            state: State::Sleeping,
            waits_to_skip: 0,
            penalty: 0,
        }
    }

    #[inline]
    pub(super) fn on_traffic(&mut self) {
        if let State::Spinning { .. } = self.state {
            self.penalty = 0;
        }
        self.state = State::Busy;
    }

    #[inline]
    pub(super) fn should_spin(&mut self) -> bool {
        if self.wait != Wait::SpinThenSleep {
            return self.wait == Wait::Spin;
        }
        self.state = match self.state {
            State::Busy if self.waits_to_skip > 0 => {
                self.waits_to_skip -= 1;
                State::Sleeping
            }
            State::Busy => State::Spinning {
                since: Instant::now(),
            },
            State::Spinning { since } if since.elapsed() > self.limit => {
                self.waits_to_skip = self.penalty;
                self.penalty = (self.penalty * 2 + 1).min(MAX_PENALTY);
                State::Sleeping
            }
            unchanged => unchanged,
        };
        matches!(self.state, State::Spinning { .. })
    }
}

/// Has the task polled again after the other ready tasks, without waking another worker thread.
pub(super) fn defer(cx: &mut Context<'_>) {
    let _ = pin!(tokio::task::yield_now()).poll(cx);
}
