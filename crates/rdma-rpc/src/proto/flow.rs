//! Flow control of one direction of one call.
//!
//! The receiver allows a window of unread bytes, and gives it back with WINDOW once half of it has
//! been read. So up to half of it always comes free, and no more can be waited for.
//!
//! A larger message is offered as a transfer, and its bytes stay with the sender until the receiver has room. It
//! counts as its size, up to half the wide window. A record that brings nothing but an offer may go while any of
//! the window is left. Every other has to fit, so the receiver can fetch up to a window of unread bytes and be
//! sure that no more will come.
//!
//! A window that hides a round trip at full speed is too much to give every stream. So the receiver *widens*
//! it, once, for a stream whose reader has shown that it can keep up.

use rdma_transport::link::Offer;

use crate::{
    Error,
    wire::{
        frame::{RecordHeader, flag},
        limits::Limits,
        violation,
    },
};

/// What each message takes from the window beside its bytes, so that empty ones count too.
const MESSAGE_OVERHEAD: usize = 64;

/// What a record takes from the window, apart from an offered message.
#[inline(always)]
pub(super) fn cost(header: &RecordHeader) -> usize {
    match header.has(flag::MESSAGE | flag::OFFERED) {
        true => MESSAGE_OVERHEAD + header.message as usize + header.attachment as usize,
        false => 0,
    }
}

/// What a message takes beside that, if it is offered.
pub(super) fn offered_cost(offer: &Offer, receiver: &Limits) -> usize {
    offer.size().min(receiver.wide_window / 2)
}

/// The most bytes of message and attachment that a record can be sure to find room for.
pub(super) fn largest_in_record(window: usize) -> usize {
    window / 2 - MESSAGE_OVERHEAD
}

/// One side's view. The limits that its methods take are the receiver's.
#[derive(Default)]
pub(super) struct Window {
    /// Bytes that the sender has used and not been given back.
    used: usize,
    /// On the receiver, the part of them that has been read, and whether it has given any back.
    read: usize,
    has_turned: bool,
    is_wide: bool,
}

impl Window {
    #[inline(always)]
    pub(super) fn size(&self, limits: &Limits) -> usize {
        match self.is_wide {
            true => limits.wide_window,
            false => limits.window,
        }
    }

    /// What the record would take, or `None` if it has to wait.
    #[inline(always)]
    pub(super) fn charge_for(&self, header: &RecordHeader, limits: &Limits) -> Option<usize> {
        let cost = cost(header);
        let fits = match header.has(flag::OFFERED) && header.attachment == 0 {
            true => self.used < self.size(limits),
            false => cost == 0 || self.used + cost <= self.size(limits),
        };
        let offered = (header.message_offer.as_ref()).map_or(0, |it| offered_cost(it, limits));
        fits.then_some(cost + offered)
    }

    pub(super) fn spend(&mut self, charge: usize) {
        self.used += charge;
    }

    pub(super) fn on_window(&mut self, bytes: usize) -> Result<(), Error> {
        let used = self.used.checked_sub(bytes);
        self.used = used.ok_or_else(|| violation("it gave back more window than was used"))?;
        Ok(())
    }

    /// Checks that the peer may send this record, and returns what it takes from the window.
    #[inline(always)]
    pub(super) fn admit(&mut self, header: &RecordHeader, limits: &Limits) -> Result<usize, Error> {
        let cost = self.charge_for(header, limits);
        let cost = cost.ok_or_else(|| violation("it sent a message beyond its window"))?;
        self.used += cost;
        Ok(cost)
    }

    /// What its unread records have taken.
    pub(super) fn unread(&self) -> usize {
        self.used - self.read
    }

    /// Whether the sender's next record could have to wait until some are read.
    pub(super) fn may_block(&self, limits: &Limits) -> bool {
        self.used > self.size(limits) / 2
    }

    /// Returns how many bytes to give back, if it is time to.
    #[inline(always)]
    pub(super) fn on_read(&mut self, cost: usize, limits: &Limits) -> Option<usize> {
        self.read += cost;
        (self.read >= self.size(limits) / 2).then(|| {
            (self.used, self.has_turned) = (self.used - self.read, true);
            std::mem::take(&mut self.read)
        })
    }

    /// Whether a reader that has to wait now has earned the wide window.
    pub(super) fn may_widen(&self, limits: &Limits) -> bool {
        self.has_turned && self.size(limits) < limits.wide_window
    }

    pub(super) fn widen(&mut self) {
        self.is_wide = true;
    }
}
