//! The count of posted receives in both directions. No I/O.
//!
//! A SEND that finds no receive posted would stall or end the connection. So each side starts with
//! one credit for each of the peer's receives, and pays one for every SEND. The peer owes it back
//! once it has consumed the packet and posted the receive again, and says so in the header of its
//! next packet.
//!
//! Returning credits takes a SEND too. If both sides spent their last credit on data, neither
//! could ever return one. So the last is spent only on a SEND that returns some, which leaves the
//! peer able to answer.

use crate::Error;

#[derive(Debug)]
pub(crate) struct Credits {
    /// SENDs that we may post.
    available: usize,
    peer_slots: usize,
    /// SENDs that the peer may post, as far as we have told it.
    granted: usize,
    /// Receives posted again, which the peer has not been told of.
    owed: usize,
    update_at: usize,
}

impl Credits {
    pub(crate) fn new(own_slots: usize, peer_slots: usize) -> Self {
        Self {
            available: peer_slots,
            peer_slots,
            granted: own_slots,
            owed: 0,
            // With a threshold of one, updates would answer each other for ever.
            update_at: (own_slots / 2).max(2),
        }
    }

    #[inline]
    pub(crate) fn allows_data(&self) -> bool {
        self.available > 1
    }

    pub(crate) fn allows_control(&self) -> bool {
        self.allows_data() || self.available == 1 && self.owed > 0
    }

    /// Nothing follows a close, so it may take the last credit.
    pub(crate) fn allows_close(&self) -> bool {
        self.available > 0
    }

    #[inline]
    pub(crate) fn update_due(&self) -> bool {
        self.owed >= self.update_at
    }

    pub(crate) fn peer_is_starved(&self) -> bool {
        self.granted + self.owed <= 1
    }

    /// Pays for one SEND, and returns the credits to put in its header.
    #[inline]
    pub(crate) fn spend(&mut self) -> u16 {
        self.available -= 1;
        self.granted += self.owed;
        std::mem::take(&mut self.owed) as u16
    }

    #[inline]
    pub(crate) fn on_packet(&mut self, returned: u16) -> Result<(), Error> {
        if self.granted == 0 {
            return Err(Error::protocol("it sent without a credit"));
        }
        self.granted -= 1;
        self.available += usize::from(returned);
        if self.available > self.peer_slots {
            return Err(Error::protocol(format_args!(
                "it granted {} credits for {} slots",
                self.available, self.peer_slots
            )));
        }
        Ok(())
    }

    /// A packet has been consumed, and its receive is posted again.
    #[inline]
    pub(crate) fn release(&mut self) {
        self.owed += 1;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    struct Side {
        credits: Credits,
        slots: usize,
        to_send: usize,
        /// Packets on the way here: the credits they carry, and whether they hold data.
        wire: VecDeque<(u16, bool)>,
        unread: usize,
    }

    /// One action of `me`, if it is possible now.
    fn act(me: &mut Side, peer: &mut Side, action: u8) -> bool {
        match action {
            0 if me.to_send > 0 && me.credits.allows_data() => {
                me.to_send -= 1;
                peer.wire.push_back((me.credits.spend(), true));
            }
            1 if me.credits.update_due() && me.credits.allows_control() => {
                peer.wire.push_back((me.credits.spend(), false));
            }
            2 if !me.wire.is_empty() => {
                let (returned, data) = me.wire.pop_front().unwrap();
                me.credits.on_packet(returned).unwrap();
                if data {
                    me.unread += 1;
                } else {
                    me.credits.release();
                }
            }
            3 if me.unread > 0 => {
                me.unread -= 1;
                me.credits.release();
            }
            // A ping, which can come at any time.
            4 if me.credits.allows_control() => peer.wire.push_back((me.credits.spend(), false)),
            _ => return false,
        }
        assert!(
            peer.wire.len() + peer.unread <= peer.slots,
            "receiver not ready"
        );
        true
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(512))]

        #[test]
        fn any_order_of_events_delivers_everything_and_falls_quiet(
            slots in (3..20usize, 3..20usize),
            load in (0..60usize, 0..60usize),
            script in prop::collection::vec((any::<bool>(), 0..5u8), 0..400),
        ) {
            let side = |slots, peer_slots, to_send| Side {
                credits: Credits::new(slots, peer_slots),
                slots,
                to_send,
                wire: VecDeque::new(),
                unread: 0,
            };
            let (mut a, mut b) = (side(slots.0, slots.1, load.0), side(slots.1, slots.0, load.1));
            for (first, action) in script {
                let (me, peer) = if first { (&mut a, &mut b) } else { (&mut b, &mut a) };
                act(me, peer, action);
            }
            let mut rounds = 0;
            while (0..4).any(|action| act(&mut a, &mut b, action) || act(&mut b, &mut a, action)) {
                rounds += 1;
                prop_assert!(rounds < 5000, "updates never end");
            }
            prop_assert_eq!((a.to_send, b.to_send), (0, 0));
        }
    }

    #[test]
    fn false_credits_and_unpaid_sends_are_caught() {
        assert!(Credits::new(3, 3).on_packet(1).is_err());
        let mut credits = Credits::new(3, 3);
        (0..3).for_each(|_| credits.on_packet(0).unwrap());
        assert!(credits.on_packet(0).is_err());
    }
}
