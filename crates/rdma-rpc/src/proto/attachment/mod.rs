//! The rendezvous by which a large attachment moves, and a large message as if it were one.
//!
//! Its record carries only an offer. The data stays with the sender until the receiver has memory
//! for it and answers in one of three ways:
//!
//! - READY, once for each piece whose receive it has posted. The piece then moves in place.
//! - PULL, if it cannot receive in place. The data comes in CHUNK frames.
//! - DECLINE, at any point, if it wants no more.
//!
//! A posted receive cannot be taken back, and the next piece on the connection fills it, whichever
//! attachment that belongs to. Two rules keep each piece in its own buffer:
//!
//! 1. The sender answers every READY. One may be on its way at any time, so the sender never just
//!    drops an offer: it sends WITHDRAW, and keeps the data until DECLINE comes.
//! 2. The receiver sends a READY for every receive that it posts, and DECLINE only after the last
//!    of them. So it waits for the link to confirm a cancel before it declines.

mod destination;
mod recv;
mod send;

pub(crate) use destination::Destination;
pub(super) use recv::IncomingAttachments;
pub(crate) use recv::Ticket;
pub(super) use send::OutgoingAttachments;

/// Attachments that one call may have on offer. Its sender then waits.
pub(super) const MAX_OFFERS_PER_CALL: u8 = 16;
/// Segments that one side may have listed in all its unanswered offers.
const MAX_LISTED: usize = 1 << 20;

/// What one side may offer the other.
#[derive(Clone, Copy)]
pub(super) struct OfferLimits {
    /// Attachments that are unanswered.
    pub(super) offers: usize,
    /// In one offer. Data in more is copied.
    pub(super) segments: usize,
    pub(super) messages: bool,
}

impl OfferLimits {
    pub(super) const VERSION_1: Self = Self {
        offers: 1024,
        segments: 1024,
        messages: false,
    };
    /// The link may cut 65,536 segments into half as many again.
    pub(super) const BULK: Self = Self {
        offers: 1 << 16,
        segments: 1 << 17,
        messages: true,
    };
}
