//! The handle to an attachment that is still with its sender.

use std::{future::poll_fn, sync::Arc, task::Poll, time::Instant};

use super::{Connection, permit::MemoryPermit, shared::now};
use crate::{
    Attachment, Status,
    body::Payload,
    memory::Buffer,
    proto::{Destination, Key, Message, ReceivedAttachment, Ticket},
};

/// Dropping it refuses whatever has not arrived.
pub(crate) struct Offered {
    connection: Arc<Connection>,
    call: Key,
    ticket: Ticket,
    len: usize,
    deadline: Option<Instant>,
}

impl Offered {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// On a server, waits for room in the memory budget.
    pub(crate) async fn reserve(&self) -> Result<Option<MemoryPermit>, Status> {
        tokio::select! {
            biased;
            permit = MemoryPermit::acquire(self.connection.clone(), self.call, self.len) => permit,
            Err(lapsed) = self.outcome() => Err(lapsed),
        }
    }

    /// Fills the front of `into`. A writer comes back as a buffer, and a user's buffers are dropped.
    pub(crate) async fn fetch(self, into: Destination) -> Result<Option<Buffer>, Status> {
        self.connection
            .with(|state| state.proto.take_attachment(self.ticket, into));
        self.outcome().await
    }

    async fn outcome(&self) -> Result<Option<Buffer>, Status> {
        poll_fn(|cx| {
            let outcome = self.connection.with(|state| {
                let outcome = state
                    .proto
                    .attachment_outcome(self.ticket, self.deadline, now);
                if outcome.is_none() {
                    state.wait_for_attachment(self.ticket, cx);
                }
                outcome
            });
            outcome.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

impl Drop for Offered {
    fn drop(&mut self) {
        self.connection
            .with(|state| state.proto.release_attachment(self.ticket));
    }
}

/// Makes a message's handles. Never call it with the lock held, since dropping them takes it.
#[inline(always)]
pub(super) fn open(
    message: Message,
    connection: &Arc<Connection>,
    call: Key,
) -> (Payload, Option<Attachment>) {
    let attachment = message
        .attachment
        .map(|it| attachment(*it, connection, call));
    (message.bytes.into(), attachment)
}

#[inline(never)]
fn attachment(received: ReceivedAttachment, connection: &Arc<Connection>, call: Key) -> Attachment {
    match received {
        ReceivedAttachment::Data(bytes) => bytes.into(),
        ReceivedAttachment::Offer {
            ticket,
            len,
            deadline,
        } => Attachment::offered(Offered {
            connection: connection.clone(),
            call,
            ticket,
            len,
            deadline,
        }),
    }
}
