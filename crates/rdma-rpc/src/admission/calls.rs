//! The count of calls against `max_total_calls`.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::Status;

/// Those of all connections.
pub(super) struct CallCount {
    limit: usize,
    calls: AtomicUsize,
}

/// One connection's count of calls against the budget.
///
/// A call that is answered in place ends microseconds after it begins, and to count it for all
/// connections would have the server's cores fight over one cache line. So a connection may have a
/// 256th of the limit unpublished, until it has handed its new calls to the service.
pub(crate) struct CallQuota {
    all: Arc<CallCount>,
    calls: usize,
    published: usize,
}

impl CallCount {
    pub(super) fn new(limit: usize) -> Arc<Self> {
        let calls = AtomicUsize::new(0);
        Arc::new(Self { limit, calls })
    }

    pub(super) fn quota(self: &Arc<Self>) -> CallQuota {
        CallQuota {
            all: self.clone(),
            calls: 0,
            published: 0,
        }
    }
}

impl CallQuota {
    /// A connection may have four times as many calls as are still free, so that however greedy
    /// some are, a newcomer finds room.
    #[inline(always)]
    pub(crate) fn begin_call(&mut self) -> Result<(), Status> {
        let (limit, own) = (self.all.limit, self.calls);
        let running = self.all.calls.load(Relaxed) + own - self.published;
        if own >= 4 * limit.saturating_sub(running) {
            return Err(overloaded(running, own, limit));
        }
        self.calls += 1;
        if self.calls - self.published > limit / 256 {
            self.publish();
        }
        Ok(())
    }

    #[cfg(feature = "grpc")]
    pub(crate) fn calls(&self) -> usize {
        self.calls
    }

    pub(crate) fn publish(&mut self) {
        if self.calls > self.published {
            self.all
                .calls
                .fetch_add(self.calls - self.published, Relaxed);
            self.published = self.calls;
        }
    }

    pub(crate) fn end_call(&mut self) {
        self.calls -= 1;
        if self.calls < self.published {
            self.published -= 1;
            self.all.calls.fetch_sub(1, Relaxed);
        }
    }
}

#[cold]
fn overloaded(running: usize, own: usize, limit: usize) -> Status {
    Status::resource_exhausted(format!(
        "the server is overloaded: it has {running} calls, {own} of them this connection's, and a \
         max_total_calls limit of {limit}"
    ))
}
