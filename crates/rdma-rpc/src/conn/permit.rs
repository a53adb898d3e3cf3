//! A call's part of the server's memory budget.
//!
//! A call keeps the memory of the last large thing that it took, and never while it waits for
//! more, when it could be waiting for itself.

use std::sync::Arc;

use super::{Connection, shared::State};
use crate::{Status, admission::Reservation, proto::Key};

/// What one call holds. It is dropped when the call is forgotten.
#[derive(Default)]
pub(super) struct CallPermits {
    kept: Option<Arc<Reservation>>,
    waits: u32,
}

/// Memory set aside for one large message or attachment of a call.
pub(crate) struct MemoryPermit {
    connection: Arc<Connection>,
    call: Key,
    reservation: Arc<Reservation>,
}

struct Waiting<'a>(&'a Connection, Key);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0
            .with(|state| state.rare.permits.get_mut(&self.1).map(|it| it.waits -= 1));
    }
}

impl MemoryPermit {
    /// A client has no budget, and gets `None` at once.
    pub(super) async fn acquire(
        connection: Arc<Connection>,
        call: Key,
        len: usize,
    ) -> Result<Option<Self>, Status> {
        let Some(memory) = connection.memory.clone() else {
            return Ok(None);
        };
        drop(connection.with(|state| {
            let permits = state.permits_of(call)?;
            permits.waits += 1;
            permits.kept.take()
        }));
        let waiting = Waiting(&connection, call);
        let reservation = Arc::new(memory.reserve(len).await?);
        drop(waiting);
        Ok(Some(Self {
            connection,
            call,
            reservation,
        }))
    }

    /// Keeps the memory until the call takes its next large thing, or ends.
    pub(crate) fn keep(self) {
        drop(self.connection.with(|state| {
            let permits = state.permits_of(self.call).filter(|it| it.waits == 0)?;
            permits.kept.replace(self.reservation.clone())
        }));
    }

    /// Lets the next message come, and keeps the memory for it.
    pub(super) fn grant(self) {
        drop(self.connection.with(|state| {
            let granted = state.proto.grant(self.call);
            let permits = state.permits_of(self.call).filter(|_| granted)?;
            permits.kept.replace(self.reservation.clone())
        }));
    }
}

impl State {
    fn permits_of(&mut self, call: Key) -> Option<&mut CallPermits> {
        let is_remembered = self.proto.watch(call);
        is_remembered.then(|| self.rare.permits.entry(call).or_default())
    }

    /// The memory that the call's granted message came in.
    pub(super) fn reservation(&self, call: Key) -> Option<Arc<Reservation>> {
        self.rare.permits.get(&call)?.kept.clone()
    }

    /// A stream that waits for its next message is done with the last. A unary call, which waits
    /// for its end, still has the payload, and so shares the reservation.
    pub(super) fn release_unshared_reservation(&mut self, call: Key) {
        if let Some(permits) = self.rare.permits.get_mut(&call)
            && let Some(kept) = permits.kept.take_if(|kept| Arc::strong_count(kept) == 1)
        {
            self.proto.discard(kept);
        }
    }
}
