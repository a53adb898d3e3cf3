//! An endpoint with the discipline for sleeping on its completion queue.

use std::task::{Context, Poll, ready};

use super::lifecycle;
use crate::{
    Error,
    fabric::{Completion, Endpoint},
};

pub(crate) struct Port {
    pub(crate) endpoint: Box<dyn Endpoint>,
    /// Reaped and not yet handled.
    pub(crate) completions: Vec<Completion>,
    /// Notifications not yet counted in the statistics.
    pub(super) wakeups: usize,
    armed: bool,
}

impl Port {
    pub(crate) fn new(endpoint: Box<dyn Endpoint>) -> Self {
        Self {
            endpoint,
            completions: Vec::new(),
            wakeups: 0,
            armed: false,
        }
    }

    #[inline]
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
            // Arming says nothing about completions that are already queued.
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
