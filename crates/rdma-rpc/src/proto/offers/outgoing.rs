//! This side's offers.

use std::time::Instant;

use rdma_transport::link::IdMap;

use super::{EVICTED, MAX_OFFERS, UNREADABLE};
use crate::{
    admission::Held,
    proto::{
        Ending, Event, Key, Report, Transfer, TransferCommand,
        output::Output,
        record::{Cargo, Purpose},
        timers::{Timer, Timers},
    },
    receipt::{Delivery, Reporter},
};

/// How often in each `offer_timeout` the ages of attachments are counted.
pub(in crate::proto) const AGES: u32 = 8;

pub(in crate::proto) struct OutgoingOffer {
    pub(in crate::proto) call: Key,
    pub(in crate::proto) purpose: Purpose,
    pub(in crate::proto) len: usize,
    /// Its record has been written, so the peer knows of it.
    pub(in crate::proto) is_offered: bool,
    /// It has been counted among the copies.
    pub(in crate::proto) is_copied: bool,
    deadline: Option<Instant>,
    age: u32,
    /// Why this side has withdrawn it. There is no reason if the link did that, at the `offer_timeout`.
    withdrawn: Option<Ending>,
    reporter: Option<Reporter>,
    guard: Option<Held>,
}

/// By the id of the offer, which is also the id of the link's transfer.
#[derive(Default)]
pub(in crate::proto) struct OutgoingOffers {
    by_id: IdMap<u32, OutgoingOffer>,
    last_id: u32,
    /// Offers of messages are not among these, since windows bound their number.
    pub(in crate::proto) attachments: usize,
    /// An attachment has ended since this was last cleared.
    pub(in crate::proto) has_moved: bool,
}

impl OutgoingOffers {
    pub(in crate::proto) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(in crate::proto) fn is_full(&self) -> bool {
        self.attachments >= MAX_OFFERS
    }

    pub(in crate::proto) fn get(&mut self, id: u32) -> Option<&mut OutgoingOffer> {
        self.by_id.get_mut(&id)
    }

    pub(in crate::proto) fn ids(&self) -> Vec<u32> {
        self.by_id.keys().copied().collect()
    }

    pub(in crate::proto) fn counted(&self) -> impl Iterator<Item = (u32, Key)> {
        let counted = self.by_id.iter().filter(|(_, it)| it.guard.is_some());
        counted.map(|(id, it)| (*id, it.call))
    }

    /// Has the link prepare `cargo`, perhaps for the receives with this `tag`. Returns its id.
    pub(in crate::proto) fn add(
        &mut self,
        call: Key,
        purpose: Purpose,
        Cargo {
            source,
            reporter,
            guard,
        }: Cargo,
        tag: Option<u32>,
        output: &mut Output,
    ) -> u32 {
        let mut id = self.last_id.wrapping_add(1);
        while id == 0 || self.by_id.contains_key(&id) {
            id = id.wrapping_add(1);
        }
        self.last_id = id;
        let offer = OutgoingOffer {
            call,
            purpose,
            len: source.len(),
            is_offered: false,
            is_copied: false,
            deadline: None,
            age: 0,
            withdrawn: None,
            reporter,
            guard,
        };
        output.command(TransferCommand::Prepare(id, source, tag));
        self.by_id.insert(id, offer);
        self.attachments += usize::from(purpose == Purpose::Attachment);
        id
    }

    /// The first frame of its record has been written.
    pub(in crate::proto) fn on_offered(
        &mut self,
        id: u32,
        deadline: Option<Instant>,
        timers: &mut Timers,
        output: &mut Output,
    ) {
        if let Some(offer) = self.get(id) {
            (offer.is_offered, offer.deadline) = (true, deadline);
            timers.set(deadline, Timer::OutgoingOffer(id));
            output.report(|| {
                Report::Offered(Transfer::Sent(id), offer.call, offer.purpose, offer.len)
            });
        }
    }

    pub(in crate::proto) fn withdraw(&mut self, id: u32, why: Ending, output: &mut Output) {
        if let Some(offer) = self.get(id).filter(|it| it.is_offered) {
            offer.withdrawn.get_or_insert(why);
            let reason = match why {
                Ending::Evicted => EVICTED,
                Ending::Failed => UNREADABLE,
                _ => 0,
            };
            output.command(TransferCommand::Withdraw(id, reason));
        }
    }

    /// One more part of the `offer_timeout` has passed. An attachment that has lain for all of them lapses.
    pub(in crate::proto) fn grow_older(&mut self, output: &mut Output) {
        for (id, offer) in self.by_id.iter_mut() {
            offer.age += u32::from(offer.is_offered && offer.purpose == Purpose::Attachment);
            // It may have been made just before the first.
            if offer.age > AGES {
                offer.age = 1;
                output.command(TransferCommand::WithdrawIfIdle(*id));
            }
        }
    }

    /// The link has no more to say of it.
    pub(in crate::proto) fn remove(
        &mut self,
        id: u32,
        ending: Ending,
        timers: &mut Timers,
        output: &mut Output,
    ) -> Option<OutgoingOffer> {
        let mut offer = self.by_id.remove(&id)?;
        if offer.purpose == Purpose::Attachment {
            (self.attachments, self.has_moved) = (self.attachments - 1, true);
        }
        timers.cancel(offer.deadline, Timer::OutgoingOffer(id));
        let (ending, delivery) = match ending {
            Ending::Completed => (ending, Delivery::Taken),
            Ending::Declined => (ending, Delivery::Refused),
            Ending::Withdrawn => (offer.withdrawn.unwrap_or(Ending::TimedOut), Delivery::Lost),
            Ending::TimedOut | Ending::Evicted | Ending::Failed | Ending::Lost => {
                (ending, Delivery::Lost)
            }
        };
        output.report(|| Report::Resolved(Transfer::Sent(id), ending));
        if let Some(guard) = offer.guard.take() {
            output.discard(guard);
        }
        if let Some(reporter) = offer.reporter.take() {
            output.event(Event::Delivered(reporter, delivery));
        }
        Some(offer)
    }
}
