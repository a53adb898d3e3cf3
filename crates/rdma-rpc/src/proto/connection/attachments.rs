//! Where attachments meet calls, their handles and the link's transfers.

use std::time::Instant;

use rdma_transport::link::CopyReason;

use super::{Protocol, timeouts::STALL_TIME};
use crate::{
    Error, Status,
    copies::Copied,
    memory::Buffer,
    proto::{
        Destination, Event, Key, Side, Ticket,
        attachment::{IncomingAttachments, MAX_OFFERS, MAX_OFFERS_PER_CALL},
        deadline_passed,
        record::INLINE_ATTACHMENT,
        scheduler::Chunked,
        timers::Timer,
    },
    wire::frame::ControlFrame,
};

/// What the holder of an offer does.
impl Protocol {
    /// Asks for an attachment's data.
    pub(crate) fn take_attachment(&mut self, ticket: Ticket, into: Destination) {
        self.incoming.take(ticket, into, &mut self.output);
    }

    /// `None` until [`Event::AttachmentSettled`](crate::proto::Event::AttachmentSettled). If it went
    /// to a writer, it then has the buffer.
    pub(crate) fn attachment_outcome(
        &mut self,
        ticket: Ticket,
        deadline: Option<Instant>,
        now: impl Fn() -> Instant,
    ) -> Option<Result<Option<Buffer>, Status>> {
        let withdrawn = || Status::cancelled("the sender withdrew the attachment");
        match self.incoming.outcome(ticket) {
            Some(outcome) => outcome.map(|outcome| outcome.map_err(Copied::refusal)),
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
impl Protocol {
    pub(crate) fn on_send_prepared(
        &mut self,
        id: u64,
        sizes: &[usize],
        copied: Option<(usize, CopyReason)>,
    ) {
        let id = id as u32;
        let Some(owner) = self.outgoing.owner_of(id) else {
            return;
        };
        let Some(record) = self.calls.get(owner.call).and_then(|it| it.send.front()) else {
            return;
        };
        let fit = self
            .outgoing
            .on_prepared(id, sizes, record, &mut self.output);
        self.schedule(owner.call);
        match copied {
            _ if !fit => self.on_copy(id, Copied::TooManySegments),
            // A message is copied once in any case, whether by its encoder or by the link.
            Some((_, CopyReason::Unregistered)) if owner.is_message => {}
            Some((bytes, reason)) if bytes > INLINE_ATTACHMENT => self.on_copy(id, reason.into()),
            _ => {}
        }
    }

    pub(crate) fn on_posted(&mut self, id: u64, len: usize) {
        IncomingAttachments::on_posted(Ticket(id), len, &mut self.output);
    }

    pub(crate) fn on_received(&mut self, id: u64, buffer: Option<Buffer>) {
        self.incoming
            .on_received(Ticket(id), buffer, &mut self.output);
        self.land_message(Ticket(id).offer());
    }

    pub(crate) fn on_not_in_place(&mut self, id: u64, into: Destination, reason: CopyReason) {
        self.incoming
            .pull(Ticket(id), into, reason.into(), &mut self.output);
    }

    /// Even `require_zero_copy` allows it, since the alternative is to lose the call.
    pub(crate) fn on_ended_in_frames(&mut self) {
        self.output.event(Event::Copied(Copied::Resumed));
    }

    pub(crate) fn on_receive_cancelled(&mut self, id: u64) {
        IncomingAttachments::on_cancelled(Ticket(id), &mut self.output);
    }
}

impl Protocol {
    /// Starts preparing the attachment of a call's next record, or has the call wait for room.
    #[cold]
    pub(super) fn prepare_attachment(&mut self, key: Key, now: impl Fn() -> Instant) {
        let Some(send) = self.calls.get(key).map(|call| &mut call.send) else {
            return;
        };
        let is_message = send.front().is_some_and(|it| it.header().offers_message());
        if send.is_preparing_attachment() {
            return send.unschedule();
        } else if !is_message && send.attachments() >= MAX_OFFERS_PER_CALL {
            return self.scheduler.park(key, &self.calls);
        } else if !is_message && self.outgoing.is_full() {
            self.check_offers(now);
            return self.scheduler.park(key, &self.calls);
        }
        if let Some(record) = send.front() {
            let id = self.outgoing.add(key, record, &mut self.output);
            send.on_attachment_added(id, is_message);
            send.unschedule();
            if !self.outgoing.is_in_place(id) {
                self.on_send_prepared(id.into(), &[], None);
            }
        }
    }

    /// An offer of ours has to be copied. That is counted, or else forbidden.
    fn on_copy(&mut self, id: u32, reason: Copied) {
        match self.outgoing.owner_of(id) {
            Some(owner) if self.require_zero_copy && !owner.is_message => {
                if self.outgoing.is_offered(id) {
                    self.outgoing.withdraw(id, &mut self.output);
                }
                self.abort(owner.call, reason.refusal());
            }
            _ => self.output.event(Event::Copied(reason)),
        }
    }

    pub(super) fn check_offers(&mut self, now: impl Fn() -> Instant) {
        if !std::mem::replace(&mut self.checks_offers, true) {
            self.outgoing.has_moved = false;
            self.timers
                .set(Some(now() + STALL_TIME), Timer::StalledOffers);
        }
    }

    /// A reader may mean to take attachments only after more have come, which then never can.
    pub(super) fn fail_stalled_offers(&mut self, now: Instant) {
        let stalled = |count: usize, whose| {
            Status::resource_exhausted(format!(
                "{whose} limit of {count} attachments on offer was reached, and none was taken \
                 for {STALL_TIME:?}: receive or drop some before waiting for more"
            ))
        };
        self.checks_offers = false;
        if self.outgoing.is_full() && !self.outgoing.has_moved {
            for key in self.scheduler.parked() {
                let call = self.calls.live(key);
                if call.is_some_and(|call| call.send.attachments() < MAX_OFFERS_PER_CALL) {
                    self.abort(key, stalled(MAX_OFFERS, "the connection's"));
                }
            }
        }
        for key in self.incoming.held_up_calls() {
            if self.calls.live(key).is_some_and(|it| it.recv.is_starved()) {
                self.abort(key, stalled(MAX_OFFERS_PER_CALL.into(), "the call's"));
            }
        }
        if self.outgoing.is_full() || self.incoming.len() > 0 {
            self.check_offers(|| now);
        }
    }

    pub(super) fn on_ready(&mut self, id: u32, len: usize) -> Result<(), Error> {
        if self.outgoing.on_ready(id, len, &mut self.output)? {
            self.on_all_sent(id);
        }
        Ok(())
    }

    /// Its last piece has been asked for, or its last chunk written.
    pub(super) fn on_all_sent(&mut self, id: u32) {
        if !self.outgoing.await_receipt(id, &mut self.output) {
            self.remove_outgoing(id);
        }
    }

    pub(super) fn on_taken(&mut self, id: u32) -> Result<(), Error> {
        self.outgoing.on_taken(id)?;
        self.remove_outgoing(id);
        Ok(())
    }

    pub(super) fn on_pull(&mut self, id: u32) -> Result<(), Error> {
        let was_in_place = self.outgoing.is_in_place(id);
        if self.outgoing.on_pull(id, &mut self.output)? {
            self.scheduler.add_chunked(Chunked::Attachment(id));
            if was_in_place {
                self.on_copy(id, Copied::Peer);
            }
        }
        Ok(())
    }

    pub(super) fn on_withdraw(&mut self, id: u32) {
        let status = match self.role.side() {
            // A server withdraws a message only at its deadline.
            Side::Client => deadline_passed(),
            Side::Server => Status::cancelled("the client gave the call up"),
        };
        self.on_offer_lapsed(id, status);
    }

    /// A DECLINE may cross the last piece, so one for an unknown offer is no fault.
    pub(super) fn on_decline(&mut self, id: u32) {
        if self.outgoing.is_offered(id) {
            self.outgoing.on_decline(id);
            self.remove_outgoing(id);
        }
    }

    pub(super) fn withdraw_attachments_of(&mut self, key: Key) {
        if self
            .calls
            .get(key)
            .is_some_and(|it| it.send.attachments() > 0 || it.send.window.has_offered())
        {
            for id in self.outgoing.ids_where(|call| call == key) {
                self.outgoing.withdraw(id, &mut self.output);
            }
        }
    }

    pub(super) fn remove_outgoing(&mut self, id: u32) {
        let owner = self.outgoing.remove(id, &mut self.timers, &mut self.output);
        if let Some(owner) = owner
            && let Some(call) = self.calls.get(owner.call)
        {
            match owner.is_message {
                true => call.send.window.on_offer_resolved(),
                false => call.send.on_attachment_removed(),
            }
            self.schedule(owner.call);
        }
        self.scheduler.unpark_all();
        self.output.want_driver();
    }

    /// Refuses the offer in a record that is being skipped. The id 0 is no offer.
    pub(super) fn decline_unseen(&mut self, offer: u32) {
        if offer != 0 {
            self.output.send(ControlFrame::Decline { offer });
        }
    }
}
