//! The receiver's side of the rendezvous.

use std::{collections::BTreeMap, mem, time::Instant};

use bytes::{Buf, Bytes};

use super::{Destination, MAX_OFFERS, MAX_SEGMENTS};
use crate::{
    Error,
    memory::Buffer,
    proto::{
        BulkCommand, Event, ReceivedAttachment,
        output::Output,
        timers::{Timer, Timers},
    },
    wire::{
        frame::{ControlFrame, RecordHeader},
        violation,
    },
};

/// Names an incoming attachment, and never a later one for which the peer uses the same offer id.
/// It is also the id of the link's transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(pub(crate) u64);

impl Ticket {
    fn offer(self) -> u32 {
        self.0 as u32
    }
}

struct IncomingAttachment {
    ticket: Ticket,
    phase: Phase,
    /// Bytes that have yet to come in chunks.
    remaining: usize,
    deadline: Option<Instant>,
}

/// ```text
/// Untaken ─ buffers ─┬─▶ InPlace ─ the last piece ──────────────┬─▶ Complete
///                    │      │ the link cannot                   │
///                    └──────┴─▶ Pulling ─ the last CHUNK ───────┘
/// ```
///
/// Giving it up before it is complete removes it, and declines the offer.
enum Phase {
    /// With the sizes of the sender's segments, or none if the sender cannot send in place.
    Untaken(Vec<usize>),
    /// The link has the buffers.
    InPlace,
    Pulling(Destination),
    Complete,
}

/// By the id of the offer.
#[derive(Default)]
pub(crate) struct IncomingAttachments {
    by_offer: BTreeMap<u32, IncomingAttachment>,
    serial: u32,
    untaken: usize,
}

impl IncomingAttachments {
    pub(crate) fn len(&self) -> usize {
        self.by_offer.len()
    }

    pub(crate) fn are_all_complete(&self) -> bool {
        let mut all = self.by_offer.values();
        all.all(|it| matches!(it.phase, Phase::Complete))
    }

    fn find(&mut self, ticket: Ticket) -> Option<&mut IncomingAttachment> {
        let attachment = self.by_offer.get_mut(&ticket.offer());
        attachment.filter(|it| it.ticket == ticket)
    }

    /// `None` if it has been given up.
    pub(crate) fn is_complete(&mut self, ticket: Ticket) -> Option<bool> {
        Some(matches!(self.find(ticket)?.phase, Phase::Complete))
    }

    pub(crate) fn on_offer(
        &mut self,
        header: &RecordHeader,
        mut sizes: Bytes,
        deadline: Option<Instant>,
        timers: &mut Timers,
    ) -> Result<ReceivedAttachment, Error> {
        let (id, len) = (header.offer, header.attachment as usize);
        let sizes: Vec<_> = (0..header.segments)
            .map(|_| sizes.get_u32_le() as usize)
            .collect();
        let adds_up = sizes.is_empty() || sizes.iter().sum::<usize>() == len;
        if len == 0 || !adds_up || sizes.contains(&0) || sizes.len() > MAX_SEGMENTS {
            return Err(violation("an attachment whose segments do not add up"));
        } else if self.untaken >= MAX_OFFERS || self.by_offer.contains_key(&id) {
            return Err(violation("too many attachments on offer, or one id twice"));
        }
        timers.set(deadline, Timer::IncomingAttachment(id));
        self.untaken += 1;
        self.serial = self.serial.wrapping_add(1);
        let ticket = Ticket(u64::from(self.serial) << 32 | u64::from(id));
        let attachment = IncomingAttachment {
            ticket,
            phase: Phase::Untaken(sizes),
            remaining: len,
            deadline,
        };
        self.by_offer.insert(id, attachment);
        Ok(ReceivedAttachment::Offer {
            ticket,
            len,
            deadline,
        })
    }

    /// Gives an attachment somewhere to go. `buffers` have room for all of it.
    pub(crate) fn take(&mut self, ticket: Ticket, buffers: Vec<Buffer>, output: &mut Output) {
        let Some(IncomingAttachment { phase, .. }) = self.find(ticket) else {
            return output.discard(buffers);
        };
        let Phase::Untaken(sizes) = phase else {
            return output.discard(buffers);
        };
        let sizes = mem::take(sizes);
        *phase = Phase::InPlace;
        self.untaken -= 1;
        match sizes.is_empty() {
            true => self.pull(ticket, buffers, output),
            false => output.command(BulkCommand::ReceiveInto(ticket.0, sizes, buffers)),
        }
    }

    /// Asks for the data in chunks.
    pub(crate) fn pull(&mut self, ticket: Ticket, buffers: Vec<Buffer>, output: &mut Output) {
        let Some(attachment) = self.find(ticket) else {
            return output.discard(buffers);
        };
        attachment.phase = Phase::Pulling(Destination::new(buffers));
        let offer = ticket.offer();
        output.send(ControlFrame::Pull { offer });
    }

    /// The sender hears of every posted receive, even if the attachment has been given up.
    pub(crate) fn on_posted(ticket: Ticket, len: usize, output: &mut Output) {
        let (offer, bytes) = (ticket.offer(), len as u32);
        output.send(ControlFrame::Ready { offer, bytes });
    }

    pub(crate) fn on_cancelled(ticket: Ticket, output: &mut Output) {
        let offer = ticket.offer();
        output.send(ControlFrame::Decline { offer });
    }

    pub(crate) fn on_received(&mut self, ticket: Ticket, output: &mut Output) {
        if let Some(attachment) = self.find(ticket) {
            output.discard(mem::replace(&mut attachment.phase, Phase::Complete));
            output.event(Event::AttachmentSettled(ticket));
        }
    }

    /// Chunks of an attachment that was given up may still be arriving, and are ignored.
    pub(crate) fn on_chunk(
        &mut self,
        offer: u32,
        data: &[u8],
        output: &mut Output,
    ) -> Result<(), Error> {
        let Some(attachment) = self.by_offer.get_mut(&offer) else {
            return Ok(());
        };
        let remaining = attachment.remaining.checked_sub(data.len());
        let (Phase::Pulling(destination), Some(remaining)) = (&mut attachment.phase, remaining)
        else {
            return Err(violation("a chunk that was not asked for"));
        };
        destination.fill(data);
        attachment.remaining = remaining;
        if remaining == 0 {
            let ticket = attachment.ticket;
            self.on_received(ticket, output);
        }
        Ok(())
    }

    /// Gives an attachment up, unless its data is all here.
    pub(crate) fn abandon(&mut self, offer: u32, timers: &mut Timers, output: &mut Output) {
        let attachment = self.by_offer.get(&offer);
        if let Some(attachment) = attachment.filter(|it| !matches!(it.phase, Phase::Complete)) {
            self.remove(attachment.ticket, timers, output);
        }
    }

    pub(crate) fn abandon_all(&mut self, timers: &mut Timers, output: &mut Output) {
        for offer in self.by_offer.keys().copied().collect::<Vec<_>>() {
            self.abandon(offer, timers, output);
        }
    }

    /// Forgets an attachment, and refuses whatever of it has not arrived.
    pub(crate) fn remove(&mut self, ticket: Ticket, timers: &mut Timers, output: &mut Output) {
        let offer = ticket.offer();
        let known = self.find(ticket).is_some();
        let Some(attachment) = known.then(|| self.by_offer.remove(&offer)).flatten() else {
            return;
        };
        timers.cancel(attachment.deadline, Timer::IncomingAttachment(offer));
        match attachment.phase {
            Phase::Untaken(_) => {
                self.untaken -= 1;
                output.send(ControlFrame::Decline { offer });
            }
            Phase::InPlace => output.command(BulkCommand::CancelReceive(ticket.0)),
            Phase::Pulling(destination) => {
                output.discard(destination);
                output.send(ControlFrame::Decline { offer });
            }
            Phase::Complete => {}
        }
        output.event(Event::AttachmentSettled(ticket));
    }
}
