//! A queue pair that can be slept on without missing a completion.
//!
//! Arming a completion queue asks for one notification, at the next completion, and says nothing
//! of those that are already queued. So the order is always to arm, to poll once more, and only
//! then to sleep.

use std::task::{Context, Poll, ready};

use super::{Completion, Endpoint, lifecycle};
use crate::Error;

pub(crate) struct ArmedQueue {
    pub(crate) endpoint: Box<dyn Endpoint>,
    /// Reaped and not yet handled.
    pub(crate) completions: Vec<Completion>,
    /// Notifications not yet counted in the statistics.
    pub(crate) wakeups: usize,
    armed: bool,
}

impl ArmedQueue {
    pub(crate) fn new(endpoint: Box<dyn Endpoint>) -> Self {
        Self {
            endpoint,
            completions: Vec::new(),
            wakeups: 0,
            armed: false,
        }
    }

    pub(crate) fn reap(&mut self) -> Result<(), Error> {
        self.endpoint.reap(&mut self.completions)
    }

    /// Ready when there are more completions than before.
    pub(crate) fn poll_completions(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let before = self.completions.len();
        loop {
            if !self.armed {
                self.endpoint.arm()?;
                self.armed = true;
            }
            self.reap()?;
            if self.completions.len() > before {
                return Poll::Ready(Ok(()));
            }
            ready!(self.endpoint.poll_notified(cx))?;
            self.armed = false;
            self.wakeups += 1;
        }
    }

    /// Ready when an event has ended the established connection.
    pub(crate) fn poll_ended(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        loop {
            if let Err(error) = lifecycle::once_established(ready!(self.endpoint.poll_event(cx))) {
                return Poll::Ready(error);
            }
        }
    }
}
