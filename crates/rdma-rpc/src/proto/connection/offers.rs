//! Where offers meet calls, their handles and the link's transfers.

use std::time::Instant;

use rdma_transport::link::{CopyReason, Offer, SendOutcome, TransferEvent};

use super::Protocol;
use crate::{
    Status,
    copies::Copied,
    memory::{Filled, Target},
    proto::{
        Ending, Event, Key, Report, Side, Ticket, TransferCommand, batch, deadline_passed,
        offers::{AGES, EVICTED, MAX_OFFERS, MAX_OFFERS_PER_CALL, UNREADABLE},
        record::{INLINE_ATTACHMENT, Purpose},
        timers::{STALL_TIME, Timer},
    },
    wire::frame::RecordHeader,
};

/// What the holder of an attachment's offer does.
impl Protocol {
    /// Asks for its data, into `target` or else into the one that [expects](Self::expect) it. Returns false if
    /// it is too late.
    pub(crate) fn take_attachment(&mut self, ticket: Ticket, target: Option<Target>) -> bool {
        self.incoming.take(ticket, target, &mut self.output)
    }

    /// `None` until [`Event::AttachmentSettled`].
    pub(crate) fn attachment_outcome(
        &mut self,
        ticket: Ticket,
        deadline: Option<Instant>,
        now: impl Fn() -> Instant,
    ) -> Option<Result<Filled, Status>> {
        let withdrawn = || {
            Status::cancelled(
                "the sender withdrew the attachment: it gave the call up, or its offer_timeout passed",
            )
        };
        match self.incoming.outcome(ticket) {
            Some(outcome) => outcome,
            None if deadline.is_some_and(|at| at <= now()) => Some(Err(deadline_passed())),
            None => Some(Err(self.loss().unwrap_or_else(withdrawn))),
        }
    }

    /// Whoever could have taken its data is gone.
    pub(crate) fn release_attachment(&mut self, ticket: Ticket) {
        (self.incoming).release(ticket, &mut self.timers, &mut self.output);
    }

    /// Readies `target` for the first attachment of the response to a call that has just been started.
    /// Returns the tag that such an offer will be expected as.
    pub(crate) fn expect(&mut self, key: Option<Key>, target: Target) -> u32 {
        self.last_tag = self.last_tag.wrapping_add(1);
        match key.and_then(|key| self.calls.get(key)) {
            Some(call) => {
                call.destination = Some(self.last_tag);
                (self.output).command(TransferCommand::Expect(self.last_tag, target));
            }
            None => self.output.discard(target),
        }
        self.last_tag
    }

    /// No offer will be taken into the target with this tag.
    pub(crate) fn forget_expected(&mut self, tag: u32) {
        self.output.command(TransferCommand::Forget(tag));
    }
}

/// What the link reports.
impl Protocol {
    #[inline(never)]
    pub(crate) fn on_transfer_event(&mut self, event: TransferEvent) {
        match event {
            TransferEvent::Prepared { offer, copied, .. } => self.on_prepared(offer, copied),
            TransferEvent::SendCopied { id, reason, .. } => self.on_send_copied(id, reason),
            TransferEvent::Sent { id, outcome, .. } => self.on_sent(id, outcome),
            TransferEvent::ReceiveCopied { id, reason, .. } => self.on_receive_copied(id, reason),
            TransferEvent::Received { id, outcome, .. } => self.on_received(id, outcome),
            TransferEvent::Withdrawn { id, reason, .. } => self.on_withdrawn(id, reason),
            TransferEvent::SourceFailed { id, error, .. } => self.on_source_failed(id, &error),
            TransferEvent::TargetFailed { id, error, .. } => {
                self.fail_offer(id, Ending::Failed, Status::internal(error.to_string()))
            }
            _ => {}
        }
    }

    pub(in crate::proto) fn on_prepared(
        &mut self,
        offer: Offer,
        copied: Option<(usize, CopyReason)>,
    ) {
        let Some((key, purpose)) = self
            .outgoing
            .get(offer.id())
            .map(|it| (it.call, it.purpose))
        else {
            return;
        };
        if let Some(record) = self.calls.get(key).and_then(|it| it.send.front()) {
            record.set_offer(purpose, offer);
        }
        self.schedule(key);
        match copied {
            // A message is copied once in any case, whether by its encoder or by the link.
            Some((_, CopyReason::Unregistered)) if purpose == Purpose::Message => {}
            Some((bytes, reason)) if bytes > INLINE_ATTACHMENT => self.on_copy(offer.id(), reason),
            _ => {}
        }
    }

    pub(in crate::proto) fn on_send_copied(&mut self, id: u32, reason: CopyReason) {
        if let Some(offer) = self
            .outgoing
            .get(id)
            .filter(|it| it.len > INLINE_ATTACHMENT)
        {
            if offer.purpose == Purpose::Attachment {
                self.output.report(|| Report::AttachmentCopied);
            }
            self.on_copy(id, reason);
        }
    }

    /// An offer of ours has to be copied. That is counted once, or else forbidden.
    fn on_copy(&mut self, id: u32, reason: CopyReason) {
        let Some(offer) = self.outgoing.get(id).filter(|it| !it.is_copied) else {
            return;
        };
        offer.is_copied = true;
        // One that has begun may finish, since the alternative is to lose the call.
        if self.require_zero_copy
            && offer.purpose == Purpose::Attachment
            && reason != CopyReason::Resumed
        {
            let key = offer.call;
            self.outgoing
                .withdraw(id, Ending::Withdrawn, &mut self.output);
            return self.abort_if_live(key, Copied::from(reason).refusal());
        }
        self.output.event(Event::Copied(reason.into()));
    }

    #[cold]
    fn on_source_failed(&mut self, id: u32, error: &crate::Error) {
        if let Some(key) = self.outgoing.get(id).map(|it| it.call) {
            tracing::warn!(%error, "an attachment cannot be sent");
            self.outgoing.withdraw(id, Ending::Failed, &mut self.output);
            self.abort_if_live(key, Status::internal(error.to_string()));
        }
    }

    /// Declines one of the peer's offers, and tells whoever waits for it why.
    pub(super) fn fail_offer(&mut self, id: u32, ending: Ending, why: Status) {
        match self.incoming.call_that_awaits(id) {
            Some(_) => self.on_offer_lapsed(id, ending, why),
            None => (self.incoming).fail(id, (ending, why), &mut self.timers, &mut self.output),
        }
    }

    pub(in crate::proto) fn on_sent(&mut self, id: u32, outcome: SendOutcome) {
        self.remove_outgoing(
            id,
            match outcome {
                SendOutcome::Taken => Ending::Completed,
                SendOutcome::Declined => Ending::Declined,
                _ => Ending::Withdrawn,
            },
        );
    }

    pub(in crate::proto) fn on_receive_copied(&mut self, id: u32, reason: CopyReason) {
        if self.incoming.size_of(id) > INLINE_ATTACHMENT {
            self.output.event(Event::Copied(reason.into()));
        }
    }

    pub(in crate::proto) fn on_received(&mut self, id: u32, outcome: Result<Filled, CopyReason>) {
        if let (Ok(Filled::Written(bytes)), true) = (&outcome, self.incoming.is_batch(id))
            && let Err(status) = batch::check(bytes, self.own.max_message)
        {
            return self.on_offer_lapsed(id, Ending::Declined, status);
        }
        let outcome = outcome.map_err(Copied::from);
        if let Some(key) =
            (self.incoming).on_received(id, outcome, &mut self.timers, &mut self.output)
        {
            self.on_message_landed(key, id);
        }
    }

    pub(in crate::proto) fn on_withdrawn(&mut self, id: u32, reason: u8) {
        let status = match self.role.side() {
            _ if reason == UNREADABLE => {
                let text =
                    "the sender could not read the attachment from its device memory; see its log";
                return self.fail_offer(id, Ending::Withdrawn, Status::internal(text));
            }
            Side::Client if reason == EVICTED => {
                let text = "the server's memory_budget limit was reached, so it dropped this reply, which \
                            had lain unread";
                return self.fail_offer(
                    id,
                    Ending::Evicted,
                    Status::resource_exhausted(text).ran(true),
                );
            }
            // Otherwise a server withdraws a message only at its deadline.
            Side::Client => deadline_passed(),
            Side::Server => Status::cancelled("the client gave the call up"),
        };
        self.on_offer_lapsed(id, Ending::Withdrawn, status);
    }
}

impl Protocol {
    /// Has the link prepare what a call's next record offers, as far as there is room. The call is put in
    /// line again when one of its offers is prepared or has ended.
    #[inline(never)]
    pub(super) fn prepare_offers(&mut self, key: Key, now: impl Fn() -> Instant) {
        for purpose in [Purpose::Message, Purpose::Attachment] {
            let Some(call) = self.calls.get(key) else {
                return;
            };
            if !call.send.front().is_some_and(|it| it.has_cargo(purpose))
                || !call.send.may_offer(purpose)
            {
                continue;
            }
            let is_attachment = purpose == Purpose::Attachment;
            if is_attachment && self.outgoing.is_full() {
                self.check_offers(now);
                return self.scheduler.park(key, &self.calls);
            }
            let tag = call
                .destination
                .take_if(|_| is_attachment && self.role.side() == Side::Server);
            if let Some(cargo) = call.send.front().and_then(|it| it.take_cargo(purpose)) {
                let id = self
                    .outgoing
                    .add(key, purpose, cargo, tag, &mut self.output);
                call.send.on_offer_added(id, purpose);
            }
            if is_attachment {
                self.watch_ages(&now);
            }
        }
        if let Some(call) = self.calls.get(key) {
            call.send.unschedule();
        }
    }

    /// One timer serves all of a connection's attachments, so that none pays for its own.
    fn watch_ages(&mut self, now: impl Fn() -> Instant) {
        if !std::mem::replace(&mut self.watches_ages, true) {
            let at = now() + self.offer_timeout / AGES;
            self.timers.set(Some(at), Timer::OldOffers);
        }
    }

    pub(super) fn expire_old_offers(&mut self, now: Instant) {
        self.watches_ages = false;
        self.outgoing.grow_older(&mut self.output);
        if self.outgoing.attachments > 0 {
            self.watch_ages(|| now);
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
        for key in self.scheduler.parked() {
            match self.outgoing.is_full() {
                true if self.outgoing.has_moved => {}
                true => self.abort(key, stalled(MAX_OFFERS, "the connection's")),
                // A call that was given the room has failed before it could use it.
                false => self.scheduler.unpark(&self.calls),
            }
        }
        for key in self.incoming.held_up_calls() {
            if self.calls.live(key).is_some_and(|it| it.recv.is_starved()) {
                self.abort(key, stalled(MAX_OFFERS_PER_CALL, "the call's"));
            }
        }
        if self.outgoing.is_full() || !self.scheduler.parked().is_empty() || self.incoming.len() > 0
        {
            self.check_offers(|| now);
        }
    }

    pub(super) fn withdraw_offers_of(&mut self, key: Key, why: Ending) {
        for id in self
            .calls
            .get(key)
            .iter()
            .flat_map(|call| call.send.offers())
        {
            self.outgoing.withdraw(id, why, &mut self.output);
        }
    }

    pub(super) fn remove_outgoing(&mut self, id: u32, ending: Ending) {
        let Some(offer) = (self.outgoing).remove(id, ending, &mut self.timers, &mut self.output)
        else {
            return;
        };
        if let Some(call) = self.calls.get(offer.call) {
            call.send.on_offer_removed(id, offer.purpose);
            self.schedule(offer.call);
        }
        if offer.purpose == Purpose::Attachment {
            self.scheduler.unpark(&self.calls);
        }
        self.output.want_driver();
    }

    /// Declines the offers in a record that is being skipped.
    pub(super) fn decline_unseen(&mut self, header: &RecordHeader) {
        for id in header.offers() {
            self.output.command(TransferCommand::Decline(id));
        }
    }
}
