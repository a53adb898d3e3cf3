//! Whether to spin or to sleep.

use std::time::{Duration, Instant};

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
    /// `since` is set once the spin has lasted long enough to be worth timing.
    Spinning {
        since: Option<Instant>,
    },
    Sleeping,
}

impl Spinner {
    pub(super) fn new(wait: Wait, limit: Duration) -> Self {
        Self {
            wait,
            limit,
            state: State::Sleeping,
            waits_to_skip: 0,
            penalty: 0,
        }
    }

    pub(super) fn on_traffic(&mut self) {
        if let State::Spinning { .. } = self.state {
            self.penalty = 0;
        }
        self.state = State::Busy;
    }

    pub(super) fn is_spinning(&self) -> bool {
        self.wait == Wait::Spin || matches!(self.state, State::Spinning { .. })
    }

    /// It reads the clock only if `is_timed`.
    pub(super) fn should_spin(&mut self, is_timed: bool) -> bool {
        if self.wait != Wait::SpinThenSleep {
            return self.wait == Wait::Spin;
        }
        match &mut self.state {
            State::Busy if self.waits_to_skip > 0 => {
                self.waits_to_skip -= 1;
                self.state = State::Sleeping;
            }
            State::Busy => self.state = State::Spinning { since: None },
            State::Spinning { since } if is_timed => {
                let now = Instant::now();
                if now - *since.get_or_insert(now) > self.limit {
                    self.waits_to_skip = self.penalty;
                    self.penalty = (self.penalty * 2 + 1).min(MAX_PENALTY);
                    self.state = State::Sleeping;
                }
            }
            State::Spinning { .. } | State::Sleeping => {}
        }
        matches!(self.state, State::Spinning { .. })
    }
}
