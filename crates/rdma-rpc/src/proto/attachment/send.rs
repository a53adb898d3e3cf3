//! The sender's side of the rendezvous.

use std::{collections::BTreeMap, mem, time::Instant};

use super::{MAX_LISTED, MAX_OFFERS, MAX_SEGMENTS};
use crate::{
    Error,
    proto::{
        BulkCommand, Event, Key, Record, Report,
        output::Output,
        parts::Parts,
        record::INLINE_ATTACHMENT,
        timers::{Timer, Timers},
    },
    receipt::{Delivery, Reporter},
    wire::{frame::ControlFrame, violation},
};

/// Whose an offer is, and of what.
#[derive(Clone, Copy)]
pub(crate) struct Owner {
    pub(crate) call: Key,
    pub(crate) is_message: bool,
}

struct OutgoingAttachment {
    owner: Owner,
    /// How many segments its offer lists.
    listed: usize,
    phase: Phase,
    /// Empty once the link alone needs it.
    data: Parts,
    /// Whether the link has it too.
    in_place: bool,
    deadline: Option<Instant>,
    withdrawn: bool,
    /// With what its receipt would say if the offer ended now.
    receipt: Option<(Reporter, Delivery)>,
}

/// ```text
/// Preparing ─ its record is written ─▶ Offered ─┬─ READY ─▶ InPlace ─ the last READY ─▶ gone
///                                               └─ PULL ──▶ Pulled ── the last CHUNK ─▶ gone
/// ```
///
/// One with a receipt is `Sent` before it is gone, and waits there for TAKEN.
///
/// DECLINE ends it in any phase but the first, and the failure of its call in the first alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Preparing,
    Offered,
    InPlace { remaining: usize },
    Pulled,
    Sent,
}

/// By the id of the offer, which is also the id of the link's transfer.
#[derive(Default)]
pub(crate) struct OutgoingAttachments {
    by_id: BTreeMap<u32, OutgoingAttachment>,
    last_id: u32,
    /// Offers of messages are not among these. Each call has at most one.
    attachments: usize,
    listed: usize,
    /// An offer has been resolved since this was last cleared.
    pub(crate) has_moved: bool,
}

impl OutgoingAttachments {
    pub(crate) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.attachments >= MAX_OFFERS
    }

    /// Takes the attachment out of `record`, and returns its id. The record has its offer after
    /// [`on_prepared`](Self::on_prepared).
    pub(crate) fn add(&mut self, call: Key, record: &mut Record, output: &mut Output) -> u32 {
        let mut id = self.last_id.wrapping_add(1);
        while id == 0 || self.by_id.contains_key(&id) {
            id = id.wrapping_add(1);
        }
        self.last_id = id;
        let header = record.header();
        let (is_message, in_place) = (
            header.offers_message(),
            header.attachment as usize > INLINE_ATTACHMENT,
        );
        let (data, reporter) = record.take_attachment();
        if in_place {
            output.command(BulkCommand::PrepareSend(id.into(), data.clone()));
        }
        let attachment = OutgoingAttachment {
            owner: Owner { call, is_message },
            listed: 0,
            phase: Phase::Preparing,
            data,
            in_place,
            deadline: None,
            withdrawn: false,
            receipt: reporter.map(|reporter| (reporter, Delivery::Lost)),
        };
        self.by_id.insert(id, attachment);
        self.attachments += usize::from(!is_message);
        id
    }

    pub(crate) fn owner_of(&self, id: u32) -> Option<Owner> {
        self.by_id.get(&id).map(|attachment| attachment.owner)
    }

    pub(crate) fn is_in_place(&self, id: u32) -> bool {
        self.by_id.get(&id).is_some_and(|it| it.in_place)
    }

    /// Returns false if the peer does not take so many `sizes`. The data can then only be pulled.
    pub(crate) fn on_prepared(
        &mut self,
        id: u32,
        sizes: &[usize],
        record: &mut Record,
        output: &mut Output,
    ) -> bool {
        let fit = sizes.len() <= MAX_SEGMENTS.min(MAX_LISTED - self.listed);
        if let Some(attachment) = self.by_id.get_mut(&id) {
            let sizes = if fit { sizes } else { &[] };
            (attachment.in_place, attachment.listed) = (!sizes.is_empty(), sizes.len());
            self.listed += sizes.len();
            record.set_offer(id, sizes);
        }
        if !fit {
            output.command(BulkCommand::CancelSend(id.into()));
        }
        fit
    }

    /// The first frame of its record has been written.
    pub(crate) fn on_offered(&mut self, id: u32, deadline: Option<Instant>, timers: &mut Timers) {
        if let Some(attachment) = self.by_id.get_mut(&id) {
            (attachment.phase, attachment.deadline) = (Phase::Offered, deadline);
            timers.set(deadline, Timer::OutgoingAttachment(id));
        }
    }

    /// Returns whether that was the last piece.
    pub(crate) fn on_ready(
        &mut self,
        id: u32,
        len: usize,
        output: &mut Output,
    ) -> Result<bool, Error> {
        let unlawful = || {
            violation(format_args!(
                "it asked for {len} B that offer {id} does not have"
            ))
        };
        let attachment = self.by_id.get_mut(&id).filter(|it| it.in_place);
        let attachment = attachment.ok_or_else(unlawful)?;
        let before = match attachment.phase {
            Phase::Offered => attachment.data.len(),
            Phase::InPlace { remaining } => remaining,
            Phase::Preparing | Phase::Pulled | Phase::Sent => 0,
        };
        let remaining = before.checked_sub(len).filter(|_| len > 0);
        let remaining = remaining.ok_or_else(unlawful)?;
        if attachment.phase == Phase::Offered {
            // The link releases each segment as it is sent, which this copy would prevent.
            output.discard(mem::take(&mut attachment.data));
        }
        attachment.phase = Phase::InPlace { remaining };
        attachment.in_place = remaining > 0;
        output.command(BulkCommand::SendPiece(id.into(), len));
        Ok(remaining == 0)
    }

    /// Returns whether to write its chunks.
    pub(crate) fn on_pull(&mut self, id: u32, output: &mut Output) -> Result<bool, Error> {
        let offered = self.by_id.get_mut(&id);
        let Some(attachment) = offered.filter(|it| it.phase == Phase::Offered) else {
            return Err(violation(format_args!("it pulled the unknown offer {id}")));
        };
        attachment.phase = Phase::Pulled;
        if mem::take(&mut attachment.in_place) {
            output.command(BulkCommand::CancelSend(id.into()));
        }
        if !attachment.owner.is_message && attachment.data.len() > INLINE_ATTACHMENT {
            output.report(|| Report::AttachmentCopied);
        }
        Ok(!attachment.withdrawn)
    }

    /// What is left to write in chunks.
    pub(crate) fn pulled(&mut self, id: u32) -> Option<&mut Parts> {
        let attachment = self.by_id.get_mut(&id)?;
        (attachment.phase == Phase::Pulled && !attachment.withdrawn).then_some(&mut attachment.data)
    }

    /// Returns false if it has no receipt, and so is resolved now that all of it has been sent.
    pub(crate) fn await_receipt(&mut self, id: u32, output: &mut Output) -> bool {
        let Some(attachment) = self.by_id.get_mut(&id).filter(|it| it.receipt.is_some()) else {
            return false;
        };
        attachment.phase = Phase::Sent;
        output.discard(mem::take(&mut attachment.data));
        true
    }

    pub(crate) fn on_taken(&mut self, id: u32) -> Result<(), Error> {
        let sent = self.by_id.get_mut(&id).filter(|it| it.phase == Phase::Sent);
        let Some((_, delivery)) = sent.and_then(|it| it.receipt.as_mut()) else {
            return Err(violation(format_args!(
                "it confirmed offer {id}, which awaits no receipt"
            )));
        };
        *delivery = Delivery::Taken;
        Ok(())
    }

    /// One that answers our own WITHDRAW is no refusal.
    pub(crate) fn on_decline(&mut self, id: u32) {
        let standing = self.by_id.get_mut(&id).filter(|it| !it.withdrawn);
        if let Some((_, delivery)) = standing.and_then(|it| it.receipt.as_mut()) {
            *delivery = Delivery::Refused;
        }
    }

    /// Whether the peer knows of it, and so may decline it.
    pub(crate) fn is_offered(&self, id: u32) -> bool {
        let attachment = self.by_id.get(&id);
        attachment.is_some_and(|it| it.phase != Phase::Preparing)
    }

    pub(crate) fn withdraw(&mut self, id: u32, output: &mut Output) {
        if let Some(attachment) = self.by_id.get_mut(&id).filter(|it| !it.withdrawn) {
            attachment.withdrawn = true;
            output.send(ControlFrame::Withdraw { offer: id });
        }
    }

    pub(crate) fn ids_where(&self, chosen: impl Fn(Key) -> bool) -> Vec<u32> {
        let chosen = self.by_id.iter().filter(|(_, it)| chosen(it.owner.call));
        chosen.map(|(id, _)| *id).collect()
    }

    pub(crate) fn remove(
        &mut self,
        id: u32,
        timers: &mut Timers,
        output: &mut Output,
    ) -> Option<Owner> {
        let attachment = self.by_id.remove(&id)?;
        self.attachments -= usize::from(!attachment.owner.is_message);
        self.listed -= attachment.listed;
        self.has_moved |= !attachment.owner.is_message;
        timers.cancel(attachment.deadline, Timer::OutgoingAttachment(id));
        if attachment.in_place {
            output.command(BulkCommand::CancelSend(id.into()));
        }
        output.discard(attachment.data);
        if let Some((reporter, delivery)) = attachment.receipt {
            output.event(Event::Delivered(reporter, delivery));
        }
        Some(attachment.owner)
    }
}
