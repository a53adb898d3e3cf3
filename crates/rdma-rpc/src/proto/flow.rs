//! Flow control of one direction of one call.
//!
//! The receiver allows a window of unread bytes, and gives it back with WINDOW once half of it has
//! been read. So up to half of it always comes free, and no more can be waited for: a larger
//! message is announced instead, and sent only when its reader asks for it with GRANT. A granted
//! message takes nothing from the window.
//!
//! A large message may instead be *offered* in its announcement, like an attachment. Taking the
//! offer then stands for the GRANT. If it is within half the window, the announcement is charged for
//! it, and the receiver takes it at once.

use crate::{
    Error,
    wire::{
        frame::{RecordHeader, flag},
        violation,
    },
};

/// What each message takes from the window beside its bytes, so that empty ones count too.
const MESSAGE_OVERHEAD: usize = 64;

/// Where a message above half the window stands, with its size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Large {
    #[default]
    None,
    Announced(u32),
    Offered(u32),
    /// With the size that its record has to give, which is 0 for one that was offered.
    Granted(u32),
}

/// What a record takes from the window, unless it was granted.
pub(super) fn cost(header: &RecordHeader) -> usize {
    let inline = match header.offer {
        0 => header.attachment as usize,
        _ => 0,
    };
    match header.has(flag::MESSAGE) {
        true => MESSAGE_OVERHEAD + header.message as usize + inline,
        false => 0,
    }
}

/// What an announcement that offers its message takes from the window.
fn cost_of_offered(header: &RecordHeader, window: usize) -> usize {
    let cost = MESSAGE_OVERHEAD + header.message as usize;
    if cost <= window / 2 { cost } else { 0 }
}

pub(super) fn must_be_announced(header: &RecordHeader, window: usize) -> bool {
    cost(header) > window / 2
}

pub(super) fn largest_unannounced(window: usize) -> usize {
    window / 2 - MESSAGE_OVERHEAD
}

#[derive(Default)]
pub(super) struct SendWindow {
    /// Bytes that have been sent and not given back.
    used: usize,
    large: Large,
}

/// What sending one record does to the window.
#[derive(Clone, Copy)]
pub(super) enum Charge {
    Bytes(u32),
    Announces(u32),
    /// With the bytes that it takes.
    Offers(u32),
}

impl SendWindow {
    /// `None` if the record has to wait.
    pub(super) fn charge_for(&self, header: &RecordHeader, window: usize) -> Option<Charge> {
        let cost = cost(header);
        match self.large {
            Large::None if header.offers_message() => {
                let cost = cost_of_offered(header, window);
                (self.used + cost <= window).then_some(Charge::Offers(cost as u32))
            }
            Large::None if header.has(flag::ANNOUNCE) => Some(Charge::Announces(header.message)),
            Large::None => (self.used + cost <= window).then_some(Charge::Bytes(cost as u32)),
            Large::Announced(_) | Large::Offered(_) => None,
            Large::Granted(_) => Some(Charge::Bytes(0)),
        }
    }

    pub(super) fn spend(&mut self, charge: Charge) {
        match charge {
            Charge::Bytes(bytes) => {
                (self.used, self.large) = (self.used + bytes as usize, Large::None)
            }
            Charge::Announces(len) => self.large = Large::Announced(len),
            Charge::Offers(bytes) => {
                (self.used, self.large) = (self.used + bytes as usize, Large::Offered(0))
            }
        }
    }

    pub(super) fn has_offered(&self) -> bool {
        matches!(self.large, Large::Offered(_))
    }

    /// The peer has asked for all of the offered message, or for no more of it.
    pub(super) fn on_offer_resolved(&mut self) {
        if self.has_offered() {
            self.large = Large::Granted(0);
        }
    }

    pub(super) fn on_window(&mut self, bytes: usize) -> Result<(), Error> {
        let used = self.used.checked_sub(bytes);
        self.used = used.ok_or_else(|| violation("it gave back more window than was used"))?;
        Ok(())
    }

    pub(super) fn on_grant(&mut self) -> Result<(), Error> {
        let Large::Announced(len) = self.large else {
            return Err(violation("it granted a message that was not announced"));
        };
        self.large = Large::Granted(len);
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct RecvWindow {
    /// Bytes that the peer has used and not been given back, and the part of them already read.
    used: usize,
    read: usize,
    large: Large,
}

impl RecvWindow {
    /// Checks that the peer may send this record, and returns what it takes from the window.
    #[inline(always)]
    pub(super) fn admit(&mut self, header: &RecordHeader, window: usize) -> Result<usize, Error> {
        let cost = match header.offers_message() {
            true => cost_of_offered(header, window),
            false => cost(header),
        };
        match self.large {
            Large::None if self.used + cost <= window => {
                self.used += cost;
                Ok(cost)
            }
            Large::Granted(len) if header.has(flag::MESSAGE) && header.message == len => {
                self.large = Large::None;
                Ok(0)
            }
            // A response may fail instead of sending the message that it announced.
            _ if header.flags == flag::END | flag::STATUS => Ok(0),
            _ => Err(violation(
                "it sent a message beyond its window, or not as announced",
            )),
        }
    }

    /// Returns how many bytes to give back, if it is time to.
    pub(super) fn on_read(&mut self, cost: usize, window: usize) -> Option<usize> {
        self.read += cost;
        (self.read >= window / 2).then(|| {
            self.used -= self.read;
            std::mem::take(&mut self.read)
        })
    }

    pub(super) fn on_announce(&mut self, header: &RecordHeader) {
        self.large = match header.offers_message() {
            true => Large::Offered(header.message),
            false => Large::Announced(header.message),
        };
    }

    /// The size of the message that waits for a grant.
    pub(super) fn announced(&self) -> Option<usize> {
        match self.large {
            Large::Announced(len) | Large::Offered(len) => Some(len as usize),
            _ => None,
        }
    }

    pub(super) fn expects_large(&self) -> bool {
        self.large != Large::None
    }

    /// Returns false if no message waits for a grant.
    pub(super) fn grant(&mut self) -> bool {
        self.large = match self.large {
            Large::Announced(len) => Large::Granted(len),
            Large::Offered(_) => Large::Granted(0),
            _ => return false,
        };
        true
    }
}
