//! A call's room in the server's memory budget.
//!
//! A call keeps the room of the last large thing that it took, and never while it waits for
//! more, when it could be waiting for itself.

use std::sync::Arc;

use super::{Session, call::Key};
use crate::{Status, server::budget::Reservation};

pub(crate) struct Room {
    session: Arc<Session>,
    call: Key,
    pub(super) reservation: Arc<Reservation>,
}

struct Waiting<'a>(&'a Session, Key);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0
            .with(|state| state.calls.get(self.1).map(|call| call.waits_for_room -= 1));
    }
}

impl Room {
    /// A client has no budget, and gets `None` at once.
    pub(super) async fn reserve(
        session: Arc<Session>,
        key: Key,
        len: usize,
    ) -> Result<Option<Self>, Status> {
        let Some(share) = session.share.clone() else {
            return Ok(None);
        };
        session.with(|state| {
            let call = state.calls.get(key)?;
            call.waits_for_room += 1;
            call.reservation.take()
        });
        let waiting = Waiting(&session, key);
        let reservation = Arc::new(share.reserve(len).await?);
        drop(waiting);
        Ok(Some(Self {
            session,
            call: key,
            reservation,
        }))
    }

    /// Keeps the room until the call takes its next large thing, or ends.
    pub(crate) fn keep(self) {
        self.session.with(|state| {
            if let Some(call) = state
                .calls
                .get(self.call)
                .filter(|call| call.waits_for_room == 0)
            {
                call.reservation = Some(self.reservation);
            }
        });
    }
}
