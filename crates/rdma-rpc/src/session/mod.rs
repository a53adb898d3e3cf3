//! The calls of one connection, on either side.
//!
//! [`State`] is a state machine behind one mutex. The connection's [`Driver`] feeds it frames and
//! the time, and has it write into send slots; callers, handlers and streams reach it through the
//! handles. Posting, wake-ups, handlers and streams all run outside the lock; messages are encoded
//! and dropped inside it, and so are attachments' buffers.

mod attachments;
mod call;
mod driver;
mod intake;
mod offer;
mod reader;
mod receive;
mod record;
mod room;
mod send;
mod state;
mod writer;

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

pub(crate) use attachments::{Offered, scatter};
pub(crate) use driver::{Dispatch, Driver, is_single_threaded};
use rdma_transport::internal::{Counters, Link, lock};
pub(crate) use reader::{Failure, Reader, Retry};
pub(crate) use receive::Arrival;
pub(crate) use record::Record;
use state::State;
pub(crate) use state::Unusable;
pub(crate) use writer::Writer;

use crate::{ConnectionStats, Error, Peer, server::budget::Share, wire::limits::Limits};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Client,
    Server,
}

/// What the peer will take, for preparing records outside the lock.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub(crate) limits: Limits,
    pub(crate) max_frame: usize,
}

pub(crate) struct Session {
    state: Mutex<State>,
    pub(crate) terms: Terms,
    pub(crate) peer: Arc<Peer>,
    /// A server's share of its budgets.
    share: Option<Arc<Share>>,
    /// The number of calls, for balancing without the lock.
    load: AtomicUsize,
    counters: Arc<Counters>,
}

impl Session {
    /// A server's session if it has a `share`, and otherwise a client's.
    pub(crate) async fn open(
        link: &mut Link,
        own: Limits,
        share: Option<Arc<Share>>,
    ) -> Result<Arc<Self>, Error> {
        let limits = match Limits::decode(link.greeting()) {
            Ok(limits) => limits,
            Err(error) => {
                let _ = link.close(&error.to_string(), driver::CLOSE_TIMEOUT).await;
                return Err(error);
            }
        };
        link.require_reading();
        Ok(Arc::new(Self {
            state: Mutex::new(State::new(own, limits, share.clone())),
            terms: Terms {
                limits,
                max_frame: link.max_frame(),
            },
            peer: Arc::new(link.peer().clone()),
            share,
            load: AtomicUsize::new(0),
            counters: link.counters().clone(),
        }))
    }

    /// Works on the state, and wakes the driver if that left it something to do.
    #[inline]
    fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let result = work(&mut state);
        self.load.store(state.calls.len(), Relaxed);
        let driver = std::mem::take(&mut state.needs_driver).then(|| state.driver.take());
        drop(state);
        if let Some(Some(driver)) = driver {
            driver.wake();
        }
        result
    }

    pub(crate) fn load(&self) -> usize {
        self.load.load(Relaxed)
    }

    /// On a client: resolves when the session takes no more calls.
    pub(crate) fn unusable(&self) -> tokio::sync::oneshot::Receiver<Unusable> {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        self.with(|state| state.on_unusable = Some(sender));
        receiver
    }

    /// Takes no more calls, and closes when those that it has are over.
    pub(crate) fn drain(&self) {
        self.with(State::drain);
    }

    /// Closes now, telling the peer why.
    pub(crate) fn terminate(&self, reason: Error) {
        self.with(|state| {
            state.ending.get_or_insert(reason);
            state.needs_driver = true;
        });
    }

    pub(crate) fn stats(&self) -> ConnectionStats {
        let state = lock(&self.state);
        ConnectionStats {
            peer: Peer::clone(&self.peer),
            calls: state.calls_begun,
            active_calls: state.calls.len(),
            active_attachments: state.offers.len() + state.intakes.len(),
            unread_bytes: state
                .calls
                .iter()
                .map(|(_, call)| call.unread_bytes())
                .sum(),
            transport: self.counters.snapshot(),
        }
    }
}
