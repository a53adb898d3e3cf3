//! The handles to an attachment that is still with its sender, and to the receives that expect one.

use std::{future::poll_fn, sync::Arc, task::Poll, time::Instant};

use rdma_transport::link::Offer;

use super::{Connection, permit::MemoryPermit, shared::now};
use crate::{
    Attachment, Status,
    body::Payload,
    memory::{Filled, Target},
    proto::{Key, Message, ReceivedAttachment, Ticket},
};

/// Dropping it refuses whatever has not arrived.
pub(crate) struct Offered {
    connection: Arc<Connection>,
    call: Key,
    ticket: Ticket,
    offer: Offer,
    deadline: Option<Instant>,
}

/// A target that a link may have posted for a response's attachment. Dropping this has the link drop that.
pub(crate) struct Expectation {
    pub(super) connection: Arc<Connection>,
    /// Until an offer has been taken into it.
    pub(super) tag: Option<u32>,
}

impl Drop for Expectation {
    fn drop(&mut self) {
        if let Some(tag) = self.tag {
            self.connection
                .with(|state| state.proto.forget_expected(tag));
        }
    }
}

impl Offered {
    pub(crate) fn len(&self) -> usize {
        self.offer.size()
    }

    /// On a server, waits for room in the memory budget.
    pub(crate) async fn reserve(&self) -> Result<Option<MemoryPermit>, Status> {
        tokio::select! {
            biased;
            permit = MemoryPermit::acquire(self.connection.clone(), self.call, self.len()) => permit,
            Err(lapsed) = self.outcome() => Err(lapsed),
        }
    }

    /// Fills the front of `target`, which has room.
    pub(crate) async fn fetch(&self, target: Target) -> Result<Filled, Status> {
        self.connection
            .with(|state| state.proto.take_attachment(self.ticket, Some(target)));
        self.outcome().await
    }

    /// Whether it has begun to fill the target of `expectation`.
    pub(crate) fn meets(&self, expectation: &Expectation) -> bool {
        Arc::ptr_eq(&self.connection, &expectation.connection)
            && self.offer.expected_as() == expectation.tag
    }

    /// Fills the rest of the target that it [meets](Self::meets).
    pub(crate) async fn fetch_expected(
        &self,
        mut expectation: Expectation,
    ) -> Result<Filled, Status> {
        if (self.connection).with(|state| state.proto.take_attachment(self.ticket, None)) {
            expectation.tag = None;
        }
        self.outcome().await
    }

    async fn outcome(&self) -> Result<Filled, Status> {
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
        .map_err(|status| status.at_server(self.connection.server()))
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
            offer,
            deadline,
        } => Attachment::offered(Offered {
            connection: connection.clone(),
            call,
            ticket,
            offer,
            deadline,
        }),
    }
}
