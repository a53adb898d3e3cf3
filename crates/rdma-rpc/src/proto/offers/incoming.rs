//! The peer's offers.

use std::{collections::BTreeMap, mem, time::Instant};

use bytes::Bytes;
use rdma_transport::link::{Accept, IdMap, Offer};

use super::{MAX_OFFERS, MAX_OFFERS_PER_CALL};
use crate::{
    Error, Status,
    copies::Copied,
    memory::{BufferPool, Filled, Target},
    proto::{
        Ending, Event, Key, Report, Transfer, TransferCommand, batch,
        output::Output,
        record::{INLINE_ATTACHMENT, NEVER_OFFERED, Purpose},
        timers::{Timer, Timers},
    },
    wire::violation,
};

/// Names an incoming attachment, and never a later one for which the peer uses the same offer id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ticket {
    id: u32,
    serial: u32,
}

struct IncomingOffer {
    offer: Offer,
    serial: u32,
    call: Key,
    purpose: Purpose,
    phase: Phase,
    deadline: Option<Instant>,
    /// A check for stalls has found this attachment untaken.
    is_old: bool,
    /// This message was fetched because its reader asked, and not ahead of that.
    is_granted: bool,
    /// If it is a batch, how many of its bytes have been read.
    batch: Option<usize>,
}

/// Giving an offer up before it is settled removes it, and declines it.
enum Phase {
    Untaken,
    Moving,
    /// All here, until that is taken out; or declined since it would have been copied.
    Settled(Option<Result<Filled, Copied>>),
}

/// By the id of the offer.
pub(in crate::proto) struct IncomingOffers {
    by_id: IdMap<u32, IncomingOffer>,
    /// Why these are gone, until their holders let go.
    failed: IdMap<Ticket, Status>,
    serial: u32,
    require_zero_copy: bool,
    /// Attachments only, since windows bound the number of messages.
    untaken: usize,
}

impl IncomingOffer {
    fn is_settled(&self) -> bool {
        matches!(self.phase, Phase::Settled(_))
    }

    fn is_untaken_attachment(&self) -> bool {
        matches!(
            (self.purpose, &self.phase),
            (Purpose::Attachment, Phase::Untaken)
        )
    }

    /// Tells whoever waits for it, if it is an attachment.
    fn notify(&self, output: &mut Output) {
        if self.purpose == Purpose::Attachment {
            output.event(Event::AttachmentSettled(self.ticket()));
        }
    }

    fn ticket(&self) -> Ticket {
        let (id, serial) = (self.offer.id(), self.serial);
        Ticket { id, serial }
    }
}

impl IncomingOffers {
    pub(in crate::proto) fn new(require_zero_copy: bool) -> Self {
        Self {
            by_id: IdMap::default(),
            failed: IdMap::default(),
            serial: 0,
            require_zero_copy,
            untaken: 0,
        }
    }

    pub(in crate::proto) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(in crate::proto) fn are_all_settled(&self) -> bool {
        self.by_id.values().all(|it| it.is_settled())
    }

    pub(in crate::proto) fn has_landed(&self, id: u32) -> bool {
        self.by_id.get(&id).is_some_and(|it| it.is_settled())
    }

    pub(in crate::proto) fn is_granted(&self, id: u32) -> bool {
        self.by_id.get(&id).is_some_and(|it| it.is_granted)
    }

    pub(in crate::proto) fn size_of(&self, id: u32) -> usize {
        self.by_id.get(&id).map_or(0, |it| it.offer.size())
    }

    /// The bytes of messages that have landed and are unread.
    pub(in crate::proto) fn unread_bytes(&self) -> usize {
        let is_here = |it: &&IncomingOffer| it.purpose == Purpose::Message && it.is_settled();
        self.by_id
            .values()
            .filter(is_here)
            .map(|it| it.offer.size() - it.batch.unwrap_or(0))
            .sum()
    }

    fn find(&mut self, ticket: Ticket) -> Option<&mut IncomingOffer> {
        let offer = self.by_id.get_mut(&ticket.id)?;
        (offer.serial == ticket.serial).then_some(offer)
    }

    pub(in crate::proto) fn moving(&self) -> impl Iterator<Item = (u32, Key)> {
        let moving = (self.by_id.iter()).filter(|(_, it)| matches!(it.phase, Phase::Moving));
        moving.map(|(id, it)| (*id, it.call))
    }

    /// `None` if it has been given up, and `Some(None)` until it is settled.
    pub(in crate::proto) fn outcome(
        &mut self,
        ticket: Ticket,
    ) -> Option<Option<Result<Filled, Status>>> {
        let Some(own) = self.find(ticket) else {
            return self.failed.remove(&ticket).map(|why| Some(Err(why)));
        };
        match &mut own.phase {
            Phase::Settled(outcome) => outcome.take().map(|it| Some(it.map_err(Copied::refusal))),
            _ => Some(None),
        }
    }

    pub(in crate::proto) fn add(
        &mut self,
        offer: Offer,
        (call, deadline): (Key, Option<Instant>),
        purpose: Purpose,
        timers: &mut Timers,
        output: &mut Output,
    ) -> Result<Ticket, Error> {
        let (id, is_attachment) = (offer.id(), purpose == Purpose::Attachment);
        if !is_attachment && offer.size() <= NEVER_OFFERED {
            return Err(violation("it offered a message that it had to send"));
        } else if is_attachment && self.untaken >= MAX_OFFERS || self.by_id.contains_key(&id) {
            return Err(violation("too many attachments on offer, or one id twice"));
        }
        timers.set(deadline, Timer::IncomingOffer(id));
        output.report(|| Report::Offered(Transfer::Received(id), call, purpose, offer.size()));
        self.untaken += usize::from(is_attachment);
        self.serial = self.serial.wrapping_add(1);
        let serial = self.serial;
        let offer = IncomingOffer {
            offer,
            serial,
            call,
            purpose,
            phase: Phase::Untaken,
            deadline,
            is_old: false,
            is_granted: false,
            batch: None,
        };
        self.by_id.insert(id, offer);
        Ok(Ticket { id, serial })
    }

    /// Has an attachment received into `target`, or with none into the one that is expecting it. Returns
    /// false if it is no longer on offer.
    pub(in crate::proto) fn take(
        &mut self,
        ticket: Ticket,
        target: Option<Target>,
        output: &mut Output,
    ) -> bool {
        let require_zero_copy = self.require_zero_copy;
        let Some(own) = self.find(ticket).filter(|it| it.is_untaken_attachment()) else {
            output.discard(target);
            return false;
        };
        // A small one is offered only for its receipt, and would have been copied in any case.
        let how = match require_zero_copy && own.offer.size() > INLINE_ATTACHMENT {
            true => Accept::InPlace,
            false => Accept::Anyhow,
        };
        own.phase = Phase::Moving;
        output.command(match target {
            Some(target) => TransferCommand::Accept(own.offer, target, how),
            None => TransferCommand::AcceptExpected(own.offer),
        });
        self.untaken -= 1;
        true
    }

    /// Has a message received into a buffer from the pool.
    pub(in crate::proto) fn fetch_message(
        &mut self,
        id: u32,
        is_granted: bool,
        output: &mut Output,
    ) -> Result<(), Error> {
        if let Some(own) = self.by_id.get_mut(&id) {
            let target = BufferPool::global().writer(own.offer.size())?.into();
            (own.phase, own.is_granted) = (Phase::Moving, is_granted);
            output.command(TransferCommand::Accept(own.offer, target, Accept::Anyhow));
        }
        Ok(())
    }

    pub(in crate::proto) fn mark_as_batch(&mut self, id: u32) {
        self.by_id
            .get_mut(&id)
            .into_iter()
            .for_each(|it| it.batch = Some(0));
    }

    pub(in crate::proto) fn is_batch(&self, id: u32) -> bool {
        self.by_id.get(&id).is_some_and(|it| it.batch.is_some())
    }

    /// The next message of a batch that is all here, unless it is the last.
    #[inline(never)]
    pub(in crate::proto) fn read_within_batch(&mut self, id: u32) -> Option<Bytes> {
        let own = self.by_id.get_mut(&id)?;
        let (Phase::Settled(Some(Ok(Filled::Written(buffer)))), Some(position)) =
            (&own.phase, &mut own.batch)
        else {
            return None;
        };
        let (message, rest) =
            batch::split(&buffer[*position..]).filter(|(_, rest)| !rest.is_empty())?;
        *position = buffer.len() - rest.len();
        Some(Bytes::copy_from_slice(message))
    }

    /// Removes a message that is all here, or a batch's last. Also returns whether it was granted.
    pub(in crate::proto) fn take_message(&mut self, id: u32) -> Option<(Bytes, bool)> {
        let own = self.has_landed(id).then(|| self.by_id.remove(&id))??;
        let Phase::Settled(Some(Ok(Filled::Written(buffer)))) = own.phase else {
            return None;
        };
        let message = match own.batch {
            Some(position) => Bytes::copy_from_slice(batch::split(&buffer[position..])?.0),
            None => buffer.freeze(),
        };
        Some((message, own.is_granted))
    }

    /// The call, if this is the offer of a message that has yet to land.
    pub(in crate::proto) fn call_that_awaits(&self, id: u32) -> Option<Key> {
        let own = self.by_id.get(&id)?;
        (own.purpose == Purpose::Message && !own.is_settled()).then_some(own.call)
    }

    pub(in crate::proto) fn ids(&self) -> Vec<u32> {
        self.by_id.keys().copied().collect()
    }

    /// The calls that have left all their attachments untaken since this was last asked.
    pub(in crate::proto) fn held_up_calls(&mut self) -> Vec<Key> {
        let mut counts = BTreeMap::<_, usize>::new();
        for own in self
            .by_id
            .values_mut()
            .filter(|it| it.is_untaken_attachment())
        {
            *counts.entry(own.call).or_default() +=
                usize::from(mem::replace(&mut own.is_old, true));
        }
        counts.retain(|_, count| *count >= MAX_OFFERS_PER_CALL);
        counts.into_keys().collect()
    }

    /// Returns the call, if it is a message.
    pub(in crate::proto) fn on_received(
        &mut self,
        id: u32,
        outcome: Result<Filled, Copied>,
        timers: &mut Timers,
        output: &mut Output,
    ) -> Option<Key> {
        let Some(own) = self
            .by_id
            .get_mut(&id)
            .filter(|it| matches!(it.phase, Phase::Moving))
        else {
            output.discard(outcome);
            return None;
        };
        let ending = outcome
            .as_ref()
            .map_or(Ending::Declined, |_| Ending::Completed);
        output.report(|| Report::Resolved(Transfer::Received(id), ending));
        timers.cancel(own.deadline, Timer::IncomingOffer(id));
        own.phase = Phase::Settled(Some(outcome));
        own.notify(output);
        (own.purpose == Purpose::Message).then_some(own.call)
    }

    /// Gives an offer up, unless its data is all here.
    pub(in crate::proto) fn abandon(
        &mut self,
        id: u32,
        why: Ending,
        timers: &mut Timers,
        output: &mut Output,
    ) {
        if !self.has_landed(id) {
            self.remove(id, why, timers, output);
        }
    }

    pub(in crate::proto) fn release(
        &mut self,
        ticket: Ticket,
        timers: &mut Timers,
        output: &mut Output,
    ) {
        match self.find(ticket) {
            Some(_) => self.remove(ticket.id, Ending::Declined, timers, output),
            None => drop(self.failed.remove(&ticket)),
        }
    }

    /// Forgets an offer, and declines whatever of it has not arrived.
    pub(in crate::proto) fn remove(
        &mut self,
        id: u32,
        why: Ending,
        timers: &mut Timers,
        output: &mut Output,
    ) {
        let Some(own) = self.by_id.remove(&id) else {
            return;
        };
        match own.phase {
            Phase::Settled(None) => {}
            Phase::Settled(Some(unused)) => output.discard(unused),
            Phase::Untaken | Phase::Moving => self.decline(&own, why, timers, output),
        }
    }

    /// Declines an attachment that has yet to land, and keeps the reason for its holder.
    pub(in crate::proto) fn fail(
        &mut self,
        id: u32,
        (ending, why): (Ending, Status),
        timers: &mut Timers,
        output: &mut Output,
    ) {
        if !self.has_landed(id)
            && let Some(own) = self.by_id.remove(&id)
        {
            self.decline(&own, ending, timers, output);
            self.failed.insert(own.ticket(), why);
        }
    }

    fn decline(
        &mut self,
        own: &IncomingOffer,
        why: Ending,
        timers: &mut Timers,
        output: &mut Output,
    ) {
        let id = own.offer.id();
        self.untaken -= usize::from(own.is_untaken_attachment());
        timers.cancel(own.deadline, Timer::IncomingOffer(id));
        output.report(|| Report::Resolved(Transfer::Received(id), why));
        output.command(TransferCommand::Decline(id));
        own.notify(output);
    }
}
