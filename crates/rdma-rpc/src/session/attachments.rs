//! The handle to an attachment that is still with its sender.

use std::{collections::VecDeque, future::poll_fn, sync::Arc, task::Poll};

use tokio::time::Instant;

use super::{
    Session,
    call::{Key, Message, Received},
    intake::Ticket,
    room::Room,
    state::deadline_passed,
};
use crate::{Attachment, Status, body::Payload, memory::Buffer};

/// Dropping it refuses whatever has not arrived.
pub(crate) struct Offered {
    session: Arc<Session>,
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
    pub(crate) async fn reserve(&self) -> Result<Option<Room>, Status> {
        tokio::select! {
            biased;
            room = Room::reserve(self.session.clone(), self.call, self.len) => room,
            Err(lapsed) = self.outcome() => Err(lapsed),
        }
    }

    /// Fills the front of `destination`, and drops every buffer of it.
    pub(crate) async fn fetch(self, destination: VecDeque<Buffer>) -> Result<(), Status> {
        self.session
            .with(|state| state.fetch(self.ticket, destination));
        self.outcome().await
    }

    async fn outcome(&self) -> Result<(), Status> {
        poll_fn(|cx| {
            self.session
                .with(|state| match self.ticket.find(&mut state.intakes) {
                    Some(intake) if intake.is_complete() => Poll::Ready(Ok(())),
                    Some(intake) => {
                        intake.waker = Some(cx.waker().clone());
                        Poll::Pending
                    }
                    None if self.deadline.is_some_and(|at| at <= Instant::now()) => {
                        Poll::Ready(Err(deadline_passed()))
                    }
                    None => Poll::Ready(Err(state.closed.clone().unwrap_or_else(|| {
                        Status::cancelled("the sender withdrew the attachment")
                    }))),
                })
        })
        .await
    }
}

impl Drop for Offered {
    fn drop(&mut self) {
        self.session.with(|state| state.release_intake(self.ticket));
    }
}

impl Message {
    /// Makes the handles. Never call it with the lock held, since dropping them takes it.
    #[inline]
    pub(super) fn open(self, session: &Arc<Session>, call: Key) -> (Payload, Option<Attachment>) {
        let attachment = self.attachment.map(|received| match *received {
            Received::Data(bytes) => bytes.into(),
            Received::Offer {
                ticket,
                len,
                deadline,
            } => Attachment::offered(Offered {
                session: session.clone(),
                call,
                ticket,
                len,
                deadline,
            }),
        });
        (self.bytes.into(), attachment)
    }
}

/// Copies `data` into the front of `destination`, and drops the part that it fills.
pub(crate) fn scatter(mut data: &[u8], destination: &mut VecDeque<Buffer>) {
    while let Some(buffer) = destination.front_mut().filter(|_| !data.is_empty()) {
        let mut filled = buffer.split_to(data.len());
        let (front, rest) = data.split_at(filled.len());
        filled.copy_from_slice(front);
        data = rest;
        destination.pop_front_if(|buffer| buffer.is_empty());
    }
}
