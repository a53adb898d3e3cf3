//! The protocol of one connection's calls, as a state machine.
//!
//! It has no lock, waker, clock or task, and does no I/O; only a large message's buffer and the name of a
//! new method come from the whole process. Its owner, [`conn`](crate::conn), gives a
//! [`Protocol`] frames, news of transfers, what callers and handlers do, and the time. In
//! return it writes frames into a [`FrameSink`], and gives [`Event`]s, [`TransferCommand`]s and its next
//! timeout.
//!
//! It never runs a user's code, since its owner holds a lock. Messages come to it encoded, and a value
//! that has to be dropped is handed out as [`Event::Discard`].
//!
//! Each module here is one part that owns its fields and knows nothing of the whole. Only
//! [`connection`] ties them together.

mod batch;
mod call_state;
mod calls;
mod connection;
mod flow;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzzing;
mod methods;
mod offers;
mod output;
mod parts;
mod record;
mod recv;
mod role;
mod scheduler;
mod send;
#[cfg(any(test, feature = "fuzzing"))]
mod stepped;
#[cfg(test)]
mod tests;
mod timers;

pub(crate) use calls::{Key, Retry};
pub(crate) use connection::{
    Answer, Failure, FrameSink, IncomingCall, Options, Plain, Protocol, Read, Wanted,
};
pub(crate) use offers::Ticket;
pub(crate) use output::{Ending, Event, Report, Transfer, TransferCommand, Unusable};
pub(crate) use record::{INLINE_ATTACHMENT, Purpose, Record, Terms};
pub(crate) use recv::{Message, ReceivedAttachment};
pub(crate) use role::Side;

use crate::Status;

pub(crate) fn deadline_passed() -> Status {
    Status::deadline_exceeded("the deadline passed")
}
