//! The count of posted receives in both directions. No I/O.
//!
//! A SEND that finds no receive posted would stall or end the connection. So each side starts with
//! one credit for each of the peer's receives, and pays one for every SEND. The peer gives credits
//! in the header of its next packet, up to its *window*: the receives that it has posted, but never
//! so many that its unread packets could outnumber its slots.
//!
//! Giving credits takes a SEND too. If both sides spent their last credit on data, neither could
//! ever give one. So the last is spent only on a SEND that gives some, which leaves the peer able to
//! answer.
//!
//! A side may post more receives at any time, or fewer by not posting a consumed one again. The peer
//! needs no telling, since it only counts credits. What keeps it from stalling is that an update is
//! due at half of the *present* window. `model.rs` searches these rules for stalls.

use crate::Error;

/// The fewest receives with which data can flow: two for it, and one to give credits with. Each side
/// starts with these.
pub(crate) const MIN_RECEIVES: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Credits {
    /// SENDs that we may post.
    available: usize,
    peer_slots: usize,
    /// SENDs that the peer may post, as far as we have told it.
    granted: usize,
    /// Receives that are posted, or will be before the next SEND.
    posted: usize,
    /// Our slots, less the packets that have yet to be read.
    room: usize,
}

impl Credits {
    pub(crate) fn new(own_slots: usize, peer_slots: usize) -> Self {
        Self {
            available: MIN_RECEIVES,
            peer_slots,
            granted: MIN_RECEIVES,
            posted: MIN_RECEIVES,
            room: own_slots,
        }
    }

    #[inline]
    fn window(&self) -> usize {
        self.posted.min(self.room)
    }

    /// Credits that the peer has not been told of.
    #[inline]
    fn owed(&self) -> usize {
        self.window() - self.granted
    }

    pub(crate) fn posted(&self) -> usize {
        self.posted
    }

    pub(crate) fn allows_data(&self) -> bool {
        self.available > 1
    }

    pub(crate) fn allows_control(&self) -> bool {
        self.allows_data() || self.available == 1 && self.owed() > 0
    }

    /// Nothing follows a close, so it may take the last credit.
    pub(crate) fn allows_close(&self) -> bool {
        self.available > 0
    }

    #[inline]
    pub(crate) fn update_due(&self) -> bool {
        // With a threshold of one, updates would answer each other for ever.
        self.owed() >= (self.window() / 2).max(2)
    }

    pub(crate) fn peer_is_starved(&self) -> bool {
        self.window() <= 1
    }

    /// Pays for one SEND, and returns the credits to put in its header.
    pub(crate) fn spend(&mut self) -> u16 {
        let owed = self.owed();
        self.available -= 1;
        self.granted += owed;
        owed as u16
    }

    /// A packet has come. It counts as unread until it is [`release`](Self::release)d.
    #[inline]
    pub(crate) fn on_packet(&mut self, given: u16) -> Result<(), Error> {
        if self.granted == 0 {
            return Err(Error::protocol("it sent without a credit"));
        }
        self.granted -= 1;
        self.room -= 1;
        self.available += usize::from(given);
        if self.available > self.peer_slots {
            return Err(Error::protocol(format_args!(
                "it granted {} credits for {} slots",
                self.available, self.peer_slots
            )));
        }
        Ok(())
    }

    /// A packet has been read.
    pub(crate) fn release(&mut self) {
        self.room += 1;
    }

    /// The receive that the last packet consumed is not posted again.
    pub(crate) fn shrink(&mut self) {
        self.posted -= 1;
        debug_assert!(self.posted >= self.granted.max(MIN_RECEIVES));
    }

    /// One more receive is posted.
    pub(crate) fn grow(&mut self) {
        self.posted += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn false_credits_and_unpaid_sends_are_caught() {
        assert!(Credits::new(4, 4).on_packet(1).is_ok());
        assert!(Credits::new(4, 4).on_packet(2).is_err());
        let mut credits = Credits::new(4, 4);
        (0..3).for_each(|_| credits.on_packet(0).unwrap());
        assert!(credits.on_packet(0).is_err());
    }
}
