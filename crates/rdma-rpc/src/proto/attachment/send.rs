//! The sender's side of the rendezvous.

use std::{collections::BTreeMap, mem, time::Instant};

use super::{MAX_OFFERS, MAX_SEGMENTS};
use crate::{
    Error,
    proto::{
        BulkCommand, Key, Record, Report,
        output::Output,
        parts::Parts,
        timers::{Timer, Timers},
    },
    wire::{frame::ControlFrame, violation},
};

const MAX_OFFERS_PER_CALL: u8 = 16;

struct OutgoingAttachment {
    call: Key,
    phase: Phase,
    /// Empty once the link alone needs it.
    data: Parts,
    /// Whether the link has it too.
    in_place: bool,
    deadline: Option<Instant>,
    withdrawn: bool,
}

/// ```text
/// Preparing ─ its record is written ─▶ Offered ─┬─ READY ─▶ InPlace ─ the last READY ─▶ gone
///                                               └─ PULL ──▶ Pulled ── the last CHUNK ─▶ gone
/// ```
///
/// DECLINE ends it in any phase but the first, and the failure of its call in the first alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Preparing,
    Offered,
    InPlace { remaining: usize },
    Pulled,
}

/// By the id of the offer, which is also the id of the link's transfer.
#[derive(Default)]
pub(crate) struct OutgoingAttachments {
    by_id: BTreeMap<u32, OutgoingAttachment>,
    last_id: u32,
}

impl OutgoingAttachments {
    pub(crate) fn len(&self) -> usize {
        self.by_id.len()
    }

    /// Whether a call that already has `of_call` may have another.
    pub(crate) fn has_room(&self, of_call: u8) -> bool {
        of_call < MAX_OFFERS_PER_CALL && self.len() < MAX_OFFERS
    }

    /// Takes the attachment out of `record`, and returns its id. The record has its offer at once
    /// if the data can only be copied, and otherwise after [`on_prepared`](Self::on_prepared).
    pub(crate) fn add(&mut self, call: Key, record: &mut Record, output: &mut Output) -> u32 {
        let mut id = self.last_id.wrapping_add(1);
        while id == 0 || self.by_id.contains_key(&id) {
            id = id.wrapping_add(1);
        }
        self.last_id = id;
        let data = record.take_attachment();
        let in_place = data.all().len() <= MAX_SEGMENTS;
        match in_place {
            true => output.command(BulkCommand::PrepareSend(id.into(), data.clone())),
            false => record.set_offer(id, &[]),
        }
        let attachment = OutgoingAttachment {
            call,
            phase: Phase::Preparing,
            data,
            in_place,
            deadline: None,
            withdrawn: false,
        };
        self.by_id.insert(id, attachment);
        id
    }

    pub(crate) fn call_of(&self, id: u32) -> Option<Key> {
        self.by_id.get(&id).map(|attachment| attachment.call)
    }

    pub(crate) fn on_prepared(&mut self, id: u32, in_place: bool, record: &mut Record) {
        if let Some(attachment) = self.by_id.get_mut(&id) {
            attachment.in_place = in_place;
            record.set_offer(id, if in_place { attachment.data.all() } else { &[] });
        }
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
            Phase::Offered => attachment.data.all().iter().map(|part| part.len()).sum(),
            Phase::InPlace { remaining } => remaining,
            Phase::Preparing | Phase::Pulled => 0,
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
        output.report(|| Report::AttachmentCopied);
        Ok(!attachment.withdrawn)
    }

    /// What is left to write in chunks.
    pub(crate) fn pulled(&mut self, id: u32) -> Option<&mut Parts> {
        let attachment = self.by_id.get_mut(&id)?;
        (attachment.phase == Phase::Pulled && !attachment.withdrawn).then_some(&mut attachment.data)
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
        let chosen = self.by_id.iter().filter(|(_, it)| chosen(it.call));
        chosen.map(|(id, _)| *id).collect()
    }

    /// Returns the call that it belonged to.
    pub(crate) fn remove(
        &mut self,
        id: u32,
        timers: &mut Timers,
        output: &mut Output,
    ) -> Option<Key> {
        let attachment = self.by_id.remove(&id)?;
        timers.cancel(attachment.deadline, Timer::OutgoingAttachment(id));
        if attachment.in_place {
            output.command(BulkCommand::CancelSend(id.into()));
        }
        output.discard(attachment.data);
        Some(attachment.call)
    }
}
