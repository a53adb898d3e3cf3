//! The receiver's side of the rendezvous.

use std::{collections::BTreeMap, mem, time::Instant};

use bytes::{Buf, Bytes};

use super::{Destination, MAX_LISTED, MAX_OFFERS, MAX_OFFERS_PER_CALL, MAX_SEGMENTS};
use crate::{
    Error,
    copies::Copied,
    memory::{Buffer, BufferPool},
    proto::{
        BulkCommand, Event, Key, ReceivedAttachment,
        output::Output,
        record::{INLINE_ATTACHMENT, LARGE_MESSAGE},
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
    pub(in crate::proto) fn offer(self) -> u32 {
        self.0 as u32
    }
}

struct IncomingAttachment {
    ticket: Ticket,
    call: Key,
    kind: Kind,
    phase: Phase,
    /// Bytes that have yet to come in chunks.
    remaining: usize,
    deadline: Option<Instant>,
}

enum Kind {
    Attachment {
        /// A check for stalls has found it untaken.
        is_old: bool,
        wants_receipt: bool,
    },
    Message,
}

/// ```text
/// Untaken ─ buffers ─┬─▶ InPlace ─ the last piece ──────────────┬─▶ Settled
///                    │      │ the link cannot                   │
///                    └──────┴─▶ Pulling ─ the last CHUNK ───────┘
/// ```
///
/// Giving it up before it is settled removes it, and declines the offer.
enum Phase {
    /// With the sizes of the sender's segments, or none if the sender cannot send in place.
    Untaken(Vec<usize>),
    /// The link has the buffers.
    InPlace,
    Pulling(Destination),
    /// All here, with its buffer if that was a writer's; or declined since it would have been copied.
    Settled(Result<Option<Buffer>, Copied>),
}

/// By the id of the offer.
pub(crate) struct IncomingAttachments {
    by_offer: BTreeMap<u32, IncomingAttachment>,
    serial: u32,
    require_zero_copy: bool,
    /// Why an offer that lists no segments is copied.
    unlisted: Copied,
    /// Untaken attachments, and the segments of all untaken offers.
    untaken: usize,
    listed: usize,
}

impl IncomingAttachment {
    fn is_message(&self) -> bool {
        matches!(self.kind, Kind::Message)
    }

    fn is_settled(&self) -> bool {
        matches!(self.phase, Phase::Settled(_))
    }
}

impl IncomingAttachments {
    pub(in crate::proto) fn new(require_zero_copy: bool, unlisted: Copied) -> Self {
        Self {
            by_offer: BTreeMap::new(),
            serial: 0,
            require_zero_copy,
            unlisted,
            untaken: 0,
            listed: 0,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.by_offer.len()
    }

    pub(crate) fn are_all_settled(&self) -> bool {
        self.by_offer.values().all(IncomingAttachment::is_settled)
    }

    fn find(&mut self, ticket: Ticket) -> Option<&mut IncomingAttachment> {
        let attachment = self.by_offer.get_mut(&ticket.offer());
        attachment.filter(|it| it.ticket == ticket)
    }

    /// `None` if it has been given up, and `Some(None)` until it is settled.
    pub(crate) fn outcome(
        &mut self,
        ticket: Ticket,
    ) -> Option<Option<Result<Option<Buffer>, Copied>>> {
        Some(match &mut self.find(ticket)?.phase {
            Phase::Settled(outcome) => Some(outcome.as_mut().map(Option::take).map_err(|it| *it)),
            _ => None,
        })
    }

    /// Checks that an offer may list `segments`, beside those in records that are still `arriving`.
    pub(crate) fn check_list(&self, segments: u32, arriving: usize) -> Result<(), Error> {
        let segments = segments as usize;
        match segments <= MAX_SEGMENTS && self.listed + arriving + segments <= MAX_LISTED {
            true => Ok(()),
            false => Err(violation("its offers list too many segments")),
        }
    }

    pub(crate) fn on_offer(
        &mut self,
        call: Key,
        header: &RecordHeader,
        mut sizes: Bytes,
        deadline: Option<Instant>,
        timers: &mut Timers,
    ) -> Result<ReceivedAttachment, Error> {
        let (id, len) = (header.offer, header.attachment as usize);
        let is_message = header.offers_message();
        self.check_list(header.segments, 0)?;
        let sizes: Vec<_> = (0..header.segments)
            .map(|_| sizes.get_u32_le() as usize)
            .collect();
        let adds_up = sizes.is_empty() || sizes.iter().sum::<usize>() == len;
        if len == 0 && !header.receipt || !adds_up || sizes.contains(&0) {
            return Err(violation("an attachment whose segments do not add up"));
        } else if is_message && len < LARGE_MESSAGE {
            return Err(violation("it offered a message that it had to send"));
        } else if !is_message && self.untaken >= MAX_OFFERS || self.by_offer.contains_key(&id) {
            return Err(violation("too many attachments on offer, or one id twice"));
        }
        timers.set(deadline, Timer::IncomingAttachment(id));
        self.untaken += usize::from(!is_message);
        self.listed += sizes.len();
        self.serial = self.serial.wrapping_add(1);
        let ticket = Ticket(u64::from(self.serial) << 32 | u64::from(id));
        let attachment = IncomingAttachment {
            ticket,
            call,
            kind: match is_message {
                true => Kind::Message,
                false => Kind::Attachment {
                    is_old: false,
                    wants_receipt: header.receipt,
                },
            },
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

    /// Gives an attachment somewhere to go.
    pub(crate) fn take(&mut self, ticket: Ticket, into: Destination, output: &mut Output) {
        let Some(attachment) = self.find(ticket) else {
            return output.discard(into);
        };
        let Phase::Untaken(sizes) = &mut attachment.phase else {
            return output.discard(into);
        };
        let sizes = mem::take(sizes);
        attachment.phase = Phase::InPlace;
        self.untaken -= usize::from(!attachment.is_message());
        self.listed -= sizes.len();
        match sizes.is_empty() {
            true => self.pull(ticket, into, self.unlisted, output),
            false => output.command(BulkCommand::ReceiveInto(ticket.0, sizes, into)),
        }
    }

    /// Asks for the data in chunks, if copying is allowed.
    pub(crate) fn pull(
        &mut self,
        ticket: Ticket,
        into: Destination,
        reason: Copied,
        output: &mut Output,
    ) {
        let (offer, require_zero_copy) = (ticket.offer(), self.require_zero_copy);
        let Some(attachment) = self.find(ticket) else {
            return output.discard(into);
        };
        // A small one is offered only for its receipt, and would have been copied in any case.
        let is_large = attachment.remaining > INLINE_ATTACHMENT;
        if require_zero_copy && is_large && !attachment.is_message() {
            attachment.phase = Phase::Settled(Err(reason));
            output.discard(into);
            output.event(Event::AttachmentSettled(ticket));
            return output.send(ControlFrame::Decline { offer });
        }
        attachment.phase = Phase::Pulling(into);
        if is_large {
            output.event(Event::Copied(reason));
        }
        output.send(ControlFrame::Pull { offer });
    }

    /// Asks for an offered message, into a buffer from the pool.
    pub(crate) fn fetch_message(&mut self, offer: u32, output: &mut Output) -> Result<(), Error> {
        if let Some(message) = self.by_offer.get_mut(&offer) {
            let (ticket, writer) = (
                message.ticket,
                BufferPool::global().writer(message.remaining)?,
            );
            self.take(ticket, Destination::Writer(writer), output);
        }
        Ok(())
    }

    /// Removes an offered message that is all here, and returns it with its call.
    pub(crate) fn take_message(&mut self, offer: u32, timers: &mut Timers) -> Option<(Key, Bytes)> {
        let ticket = self
            .by_offer
            .get(&offer)
            .filter(|it| it.is_message())?
            .ticket;
        let buffer = self.outcome(ticket)??.ok()??;
        let message = self.by_offer.remove(&offer)?;
        timers.cancel(message.deadline, Timer::IncomingAttachment(offer));
        Some((message.call, buffer.freeze()))
    }

    /// The call, if this is the offer of a message.
    pub(crate) fn call_of_message(&self, offer: u32) -> Option<Key> {
        let message = self.by_offer.get(&offer).filter(|it| it.is_message())?;
        Some(message.call)
    }

    pub(crate) fn calls_with_messages(&self) -> Vec<Key> {
        let messages = self.by_offer.values().filter(|it| it.is_message());
        messages.map(|it| it.call).collect()
    }

    /// The calls that have left all their offers untaken since this was last asked.
    pub(crate) fn held_up_calls(&mut self) -> Vec<Key> {
        let mut counts = BTreeMap::<_, usize>::new();
        for attachment in self.by_offer.values_mut() {
            if let (Kind::Attachment { is_old, .. }, Phase::Untaken(_)) =
                (&mut attachment.kind, &attachment.phase)
            {
                *counts.entry(attachment.call).or_default() +=
                    usize::from(mem::replace(is_old, true));
            }
        }
        counts.retain(|_, count| *count >= MAX_OFFERS_PER_CALL.into());
        counts.into_keys().collect()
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

    /// `buffer` is what a writer that the link has filled has become.
    pub(crate) fn on_received(
        &mut self,
        ticket: Ticket,
        buffer: Option<Buffer>,
        output: &mut Output,
    ) {
        let Some(attachment) = self.find(ticket) else {
            return;
        };
        match mem::replace(&mut attachment.phase, Phase::Settled(Ok(buffer))) {
            Phase::Pulling(Destination::Writer(writer)) => {
                attachment.phase = Phase::Settled(Ok(Some(writer.finish())));
            }
            Phase::Pulling(buffers) => output.discard(buffers),
            _ => {}
        }
        if let Kind::Attachment { wants_receipt, .. } = attachment.kind {
            output.event(Event::AttachmentSettled(ticket));
            if wants_receipt {
                output.send(ControlFrame::Taken {
                    offer: ticket.offer(),
                });
            }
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
            self.on_received(ticket, None, output);
        }
        Ok(())
    }

    /// Gives an attachment up, unless its data is all here.
    pub(crate) fn abandon(&mut self, offer: u32, timers: &mut Timers, output: &mut Output) {
        let attachment = self.by_offer.get(&offer);
        if let Some(attachment) = attachment.filter(|it| !it.is_settled()) {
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
        let is_message = attachment.is_message();
        match attachment.phase {
            Phase::Untaken(sizes) => {
                self.untaken -= usize::from(!is_message);
                self.listed -= sizes.len();
                output.send(ControlFrame::Decline { offer });
            }
            Phase::InPlace => output.command(BulkCommand::CancelReceive(ticket.0)),
            Phase::Pulling(destination) => {
                output.discard(destination);
                output.send(ControlFrame::Decline { offer });
            }
            Phase::Settled(_) => {}
        }
        output.event(Event::AttachmentSettled(ticket));
    }
}
