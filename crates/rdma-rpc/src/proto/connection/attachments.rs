//! Where attachments meet calls, their handles and the link's transfers.

use std::time::Instant;

use super::Connection;
use crate::{
    Error, Status,
    memory::Buffer,
    proto::{Key, Ticket, attachment::IncomingAttachments, deadline_passed, scheduler::Chunked},
    wire::frame::ControlFrame,
};

/// What the holder of an offer does.
impl Connection {
    /// Asks for an attachment's data. `buffers` have room for all of it.
    pub(crate) fn take_attachment(&mut self, ticket: Ticket, buffers: Vec<Buffer>) {
        self.incoming.take(ticket, buffers, &mut self.output);
    }

    /// `None` until [`Event::AttachmentSettled`](crate::proto::Event::AttachmentSettled).
    pub(crate) fn attachment_outcome(
        &mut self,
        ticket: Ticket,
        deadline: Option<Instant>,
        now: impl Fn() -> Instant,
    ) -> Option<Result<(), Status>> {
        let withdrawn = || Status::cancelled("the sender withdrew the attachment");
        match self.incoming.is_complete(ticket) {
            Some(complete) => complete.then_some(Ok(())),
            None if deadline.is_some_and(|at| at <= now()) => Some(Err(deadline_passed())),
            None => Some(Err(self.loss().unwrap_or_else(withdrawn))),
        }
    }

    /// Whoever could have taken an attachment's data is gone.
    pub(crate) fn release_attachment(&mut self, ticket: Ticket) {
        self.incoming
            .remove(ticket, &mut self.timers, &mut self.output);
    }
}

/// What the link reports, under the names of its events.
impl Connection {
    pub(crate) fn on_send_prepared(&mut self, id: u64, in_place: bool) {
        let id = id as u32;
        if let Some(key) = self.outgoing.call_of(id)
            && let Some(record) = self.calls.get(key).and_then(|call| call.send.front())
        {
            self.outgoing.on_prepared(id, in_place, record);
            self.schedule(key);
        }
    }

    pub(crate) fn on_posted(&mut self, id: u64, len: usize) {
        IncomingAttachments::on_posted(Ticket(id), len, &mut self.output);
    }

    pub(crate) fn on_received(&mut self, id: u64) {
        self.incoming.on_received(Ticket(id), &mut self.output);
    }

    pub(crate) fn on_not_in_place(&mut self, id: u64, buffers: Vec<Buffer>) {
        self.incoming.pull(Ticket(id), buffers, &mut self.output);
    }

    pub(crate) fn on_receive_cancelled(&mut self, id: u64) {
        IncomingAttachments::on_cancelled(Ticket(id), &mut self.output);
    }
}

impl Connection {
    /// Starts preparing the attachment of a call's next record, or has the call wait for room.
    #[cold]
    pub(super) fn prepare_attachment(&mut self, key: Key) {
        let Some(send) = self.calls.get(key).map(|call| &mut call.send) else {
            return;
        };
        if send.is_preparing_attachment() {
            return send.unschedule();
        } else if !self.outgoing.has_room(send.attachments()) {
            return self.scheduler.park(key, &mut self.calls);
        }
        if let Some(record) = send.front() {
            let id = self.outgoing.add(key, record, &mut self.output);
            send.on_attachment_added(id);
            // Its next turn finds either the offer, or that it has to wait for the link.
            self.scheduler.add_record(key);
        }
    }

    pub(super) fn on_ready(&mut self, id: u32, len: usize) -> Result<(), Error> {
        if self.outgoing.on_ready(id, len, &mut self.output)? {
            self.remove_outgoing(id);
        }
        Ok(())
    }

    pub(super) fn on_pull(&mut self, id: u32) -> Result<(), Error> {
        if self.outgoing.on_pull(id, &mut self.output)? {
            self.scheduler.add_chunked(Chunked::Attachment(id));
        }
        Ok(())
    }

    /// A DECLINE may cross the last piece, so one for an unknown offer is no fault.
    pub(super) fn on_decline(&mut self, id: u32) {
        if self.outgoing.is_offered(id) {
            self.remove_outgoing(id);
        }
    }

    pub(super) fn withdraw_attachments_of(&mut self, key: Key) {
        if self
            .calls
            .get(key)
            .is_some_and(|it| it.send.attachments() > 0)
        {
            for id in self.outgoing.ids_where(|call| call == key) {
                self.outgoing.withdraw(id, &mut self.output);
            }
        }
    }

    pub(super) fn remove_outgoing(&mut self, id: u32) {
        let key = self.outgoing.remove(id, &mut self.timers, &mut self.output);
        if let Some(call) = key.and_then(|key| self.calls.get(key)) {
            call.send.on_attachment_removed();
        }
        self.scheduler.unpark_all();
        self.output.want_driver();
    }

    /// Refuses the offer in a record that is being skipped. The id 0 is no offer.
    #[inline]
    pub(super) fn decline_unseen(&mut self, offer: u32) {
        if offer != 0 {
            self.output.send(ControlFrame::Decline { offer });
        }
    }
}
