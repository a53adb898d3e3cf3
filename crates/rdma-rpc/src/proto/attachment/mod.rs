//! The rendezvous by which a large attachment moves, and a large message as if it were one.
//!
//! Its record carries only an offer. The data stays with the sender until the receiver has memory
//! for it and answers in one of three ways:
//!
//! - READY, once for each piece whose receive it has posted. The piece then moves in place.
//! - PULL, if it cannot receive in place. The data comes in CHUNK frames.
//! - DECLINE, at any point, if it wants no more.
//!
//! A sender that wants a receipt offers an attachment of any size, and says so in the offer. The
//! receiver then sends TAKEN once all of it has arrived, so the offer always ends in TAKEN or DECLINE.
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
/// Attachments that one side may have on offer.
pub(super) const MAX_OFFERS: usize = 1 << 16;
/// Segments that one offer may list; data in more is copied. The link may cut a user's 65,536 into
/// half as many again.
const MAX_SEGMENTS: usize = 1 << 17;
/// Segments that one side may have listed in all its unanswered offers.
const MAX_LISTED: usize = 1 << 20;
