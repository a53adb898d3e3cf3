//! What each CM event means in each state, on either side. No I/O.
//!
//! ```text
//! Connecting ── ESTABLISHED ──▶ Established
//!      │                             │
//!      └──── any other event, ───────┴──▶ ended, with its cause
//!            failed call or completion
//! ```
//!
//! An ended connection drops its CM id and its mailbox, so a late event has nowhere to go.

use crate::{
    Error, ErrorKind, RejectReason,
    fabric::Event,
    wire::{Side, private_data::PrivateData},
};

/// The first event decides: the peer's private data, or why there is no connection.
pub(crate) fn while_connecting(side: Side, event: Event) -> Result<Vec<u8>, Error> {
    match (event, side) {
        (Event::Established { private_data }, _) => Ok(private_data),
        (Event::Rejected { error, .. }, Side::Passive) => {
            Err(error.context("the client gave up connecting"))
        }
        (
            Event::Rejected {
                private_data,
                error,
            },
            Side::Active,
        ) => match PrivateData::decode(&private_data) {
            Ok(PrivateData::Reject(reason)) => Err(Error::rejected(reason)),
            Err(versions) if versions.kind() == ErrorKind::Rejected(RejectReason::Version) => {
                Err(versions.context("the server rejected the connection"))
            }
            _ => Err(error),
        },
        (Event::Disconnected, _) => Err(Error::new(
            ErrorKind::Disconnected,
            "the peer disconnected before the connection was established",
        )),
        (Event::Failed(error), _) => Err(error),
    }
}

/// Everything but a repeated ESTABLISHED ends an established connection.
pub(crate) fn once_established(event: Event) -> Result<(), Error> {
    match event {
        Event::Established { .. } => Ok(()),
        Event::Rejected { error, .. } => Err(Error::new(
            ErrorKind::Disconnected,
            format!("the peer withdrew from the established connection: {error}"),
        )),
        Event::Disconnected => Err(Error::disconnected()),
        Event::Failed(error) => Err(error),
    }
}
