//! What all of a server's connections may use together, and each one's share of it.

mod account;
mod replies;

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use rdma_transport::session::Session;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use self::replies::ReplyBudget;
pub(crate) use self::{
    account::ReplyAccount,
    replies::{CallReplies, ReplyShare},
};
use crate::Status;

/// A reply's message counts against the budget if it is over this size.
pub(crate) const COUNTED_MESSAGE: usize = 32 << 10;
/// Memory is counted in these units, so that any size fits a semaphore.
const UNIT: usize = 4096;
/// Handlers may wait on each other while they hold memory, so a wait for it has to end.
const MEMORY_WAIT: Duration = Duration::from_secs(30);

pub(crate) struct Budget {
    max_calls: usize,
    calls: AtomicUsize,
    units: usize,
    memory: Arc<Semaphore>,
    replies: Arc<ReplyBudget>,
}

/// One connection's count of calls against the budget.
///
/// A call that is answered in place ends microseconds after it begins, and to count it for all
/// connections would have the server's cores fight over one cache line. So a connection may have a
/// 256th of the limit unpublished, until it has handed its new calls to the service.
pub(crate) struct CallQuota {
    budget: Arc<Budget>,
    calls: usize,
    published: usize,
}

/// One connection's share of the budget's memory.
pub(crate) struct MemoryShare {
    budget: Arc<Budget>,
    units: usize,
    memory: Arc<Semaphore>,
    pub(crate) replies: Arc<ReplyShare>,
}

/// Memory set aside until this is dropped.
pub(crate) struct Reservation {
    _permits: [OwnedSemaphorePermit; 2],
}

/// Bytes, and what keeps them counted until they are dropped.
pub(crate) struct Guarded<B, G>(pub(crate) B, pub(crate) G);

impl<B: AsRef<[u8]>, G> AsRef<[u8]> for Guarded<B, G> {
    fn as_ref(&self) -> &[u8] {
        self.0.as_ref()
    }
}

#[cfg(feature = "grpc")]
impl Reservation {
    pub(crate) fn shrink_to(&mut self, bytes: usize) {
        for permit in &mut self._permits {
            drop(permit.split(permit.num_permits().saturating_sub(bytes.div_ceil(UNIT))));
        }
    }
}

impl Budget {
    pub(crate) fn new(max_calls: usize, bytes: usize) -> Arc<Self> {
        let units = bytes.div_ceil(UNIT).min(u32::MAX as usize);
        Arc::new(Self {
            max_calls,
            calls: AtomicUsize::new(0),
            units,
            memory: Arc::new(Semaphore::new(units)),
            replies: ReplyBudget::new(bytes),
        })
    }

    /// A connection gets a quarter of the memory, or one larger thing at a time.
    pub(crate) fn share(
        self: &Arc<Self>,
        session: Option<&Session>,
    ) -> (CallQuota, Arc<MemoryShare>) {
        let (budget, units) = (self.clone(), self.units.div_ceil(4));
        let memory = MemoryShare {
            budget: self.clone(),
            units,
            memory: Arc::new(Semaphore::new(units)),
            replies: self.replies.share(session.cloned()),
        };
        (
            CallQuota {
                budget,
                calls: 0,
                published: 0,
            },
            Arc::new(memory),
        )
    }
}

impl CallQuota {
    /// A connection may have four times as many calls as are still free, so that however greedy
    /// some are, a newcomer finds room.
    #[inline(always)]
    pub(crate) fn begin_call(&mut self) -> Result<(), Status> {
        let (limit, own) = (self.budget.max_calls, self.calls);
        let running = self.budget.calls.load(Relaxed) + own - self.published;
        if own >= 4 * limit.saturating_sub(running) {
            return Err(overloaded(running, own, limit));
        }
        self.calls += 1;
        if self.calls - self.published > limit / 256 {
            self.publish();
        }
        Ok(())
    }

    pub(crate) fn publish(&mut self) {
        if self.calls > self.published {
            self.budget
                .calls
                .fetch_add(self.calls - self.published, Relaxed);
            self.published = self.calls;
        }
    }

    pub(crate) fn end_call(&mut self) {
        self.calls -= 1;
        if self.calls < self.published {
            self.published -= 1;
            self.budget.calls.fetch_sub(1, Relaxed);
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

impl MemoryShare {
    /// Waits in line for `bytes`. More than the whole budget takes all of it.
    pub(crate) async fn reserve(self: Arc<Self>, bytes: usize) -> Result<Reservation, Status> {
        let take = |memory: &Arc<Semaphore>, most: usize| {
            memory
                .clone()
                .acquire_many_owned(bytes.div_ceil(UNIT).min(most) as u32)
        };
        let both = async {
            let own = take(&self.memory, self.units).await.ok()?;
            let shared = take(&self.budget.memory, self.budget.units).await.ok()?;
            Some(Reservation {
                _permits: [own, shared],
            })
        };
        let reservation = within_memory_wait(self.replies.session.as_ref(), both).await;
        reservation.flatten().ok_or_else(|| {
            Status::resource_exhausted(format!(
                "the server found no room for {bytes} B within {MEMORY_WAIT:?}: its memory_budget \
                 limit of {} B is in use",
                self.budget.units * UNIT
            ))
        })
    }
}

/// Gives up after [`MEMORY_WAIT`] in which the connection had a link, since nothing frees its memory
/// while it has none.
async fn within_memory_wait<T>(
    session: Option<&Session>,
    wait: impl Future<Output = T>,
) -> Option<T> {
    let downtime = || session.map_or(Duration::ZERO, Session::downtime);
    let (mut wait, mut left, mut excused) = (pin!(wait), MEMORY_WAIT, downtime());
    loop {
        match tokio::time::timeout(left, &mut wait).await {
            Ok(outcome) => return Some(outcome),
            Err(_) => left = excuse(&mut excused, downtime())?,
        }
    }
}

/// How much longer a wait gets, for a session's `downtime` beyond what is `excused` already.
///
/// Under a second earns nothing, or a client that kept changing links could make a wait endless.
pub(crate) fn excuse(excused: &mut Duration, downtime: Duration) -> Option<Duration> {
    let missed = downtime.saturating_sub(std::mem::replace(excused, downtime));
    (missed >= Duration::from_secs(1)).then_some(missed.min(MEMORY_WAIT))
}
