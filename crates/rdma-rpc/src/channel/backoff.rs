//! How long to wait before the next attempt.

use std::time::Duration;

/// Gentle, so that a short outage is not followed by a long wait.
const GROWTH: f64 = 1.5;
const JITTER: f64 = 0.2;

#[derive(Clone, Copy, Debug)]
pub(super) struct Backoff {
    pub(super) min: Duration,
    pub(super) max: Duration,
    next: Duration,
}

impl Backoff {
    pub(super) fn new(min: Duration, max: Duration) -> Self {
        Self {
            min,
            max,
            next: min,
        }
    }

    pub(super) fn reset(&mut self) {
        self.next = self.min;
    }

    /// For a failure that the next attempt is unlikely to cure.
    pub(super) fn slow_down(&mut self) {
        self.next = self.max;
    }

    pub(super) fn next_delay(&mut self) -> Duration {
        let delay = self.next.mul_f64(1.0 - JITTER * fastrand::f64());
        self.next = self.next.mul_f64(GROWTH).min(self.max);
        delay
    }
}
