//! Offers, by which large attachments and large messages move.
//!
//! A record carries only the offer. The data stays with the sender until the receiver has memory for it and
//! accepts, or else declines. The link does all the rest, and says how it ended. This side only keeps which
//! call each offer is for, and gives it up at that call's deadline.

mod incoming;
mod outgoing;

pub(super) use incoming::IncomingOffers;
pub(crate) use incoming::Ticket;
pub(super) use outgoing::{AGES, OutgoingOffers};

/// Attachments that one call may have on offer. Its sender then waits.
pub(super) const MAX_OFFERS_PER_CALL: usize = 16;
/// Attachments that one side may have on offer.
pub(super) const MAX_OFFERS: usize = 1 << 16;
/// The reason in WITHDRAW from a server that is out of memory.
pub(super) const EVICTED: u8 = 1;
/// That from a sender whose device memory cannot be read. Any other means that it gave up.
pub(super) const UNREADABLE: u8 = 2;
