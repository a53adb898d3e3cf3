//! What transfers have to say to the link's owner, and to the peer.

use std::collections::VecDeque;

use crate::{
    Error,
    memory::{Filled, copy_reason::CopyReason},
    wire::transfer::{Offer, TransferFrame},
};

/// What has happened to a [transfer](crate::link#transfers).
#[derive(Debug)]
#[non_exhaustive]
pub enum TransferEvent {
    /// One of ours can be offered to the peer.
    #[non_exhaustive]
    Prepared {
        /// What to tell the peer.
        offer: Offer,
        /// How many of its bytes are copied on this side, if any, and the reason for most of them.
        copied: Option<(usize, CopyReason)>,
    },
    /// One of ours is copied after all, as when the peer has asked for it in frames. It is said once.
    #[non_exhaustive]
    SendCopied {
        /// The transfer.
        id: u32,
        /// Why.
        reason: CopyReason,
    },
    /// The last event of one of ours. Unless it was taken, the peer may yet speak of it, so count ids upward and do not use one again.
    #[non_exhaustive]
    Sent {
        /// The transfer.
        id: u32,
        /// How it ended.
        outcome: SendOutcome,
    },
    /// One of the peer's is copied, as when it comes in frames. It is said once.
    #[non_exhaustive]
    ReceiveCopied {
        /// The transfer.
        id: u32,
        /// Why.
        reason: CopyReason,
    },
    /// The last event of one of the peer's that was accepted.
    #[non_exhaustive]
    Received {
        /// The transfer.
        id: u32,
        /// Its memory. Or else it was wanted [in place](Accept::InPlace) and has been declined, for this
        /// reason.
        outcome: Result<Filled, CopyReason>,
    },
    /// The device memory of one of ours could not be read. Answer with [`withdraw`](crate::link::Link::withdraw).
    #[non_exhaustive]
    SourceFailed {
        /// The transfer.
        id: u32,
        /// Why.
        error: Error,
    },
    /// The device memory for one of the peer's could not be written. Answer with
    /// [`decline`](crate::link::Link::decline).
    #[non_exhaustive]
    TargetFailed {
        /// The transfer.
        id: u32,
        /// Why.
        error: Error,
    },
    /// The peer wants to drop one of its own. If you have had its offer and no
    /// [`Received`](Self::Received), answer with [`decline`](crate::link::Link::decline).
    #[non_exhaustive]
    Withdrawn {
        /// The transfer.
        id: u32,
        /// What the peer gave to [`withdraw`](crate::link::Link::withdraw).
        reason: u8,
    },
}

/// How a transfer ended for its sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendOutcome {
    /// All of it arrived.
    Taken,
    /// The receiver did not want it, or no more of it.
    Declined,
    /// This side gave it up.
    Withdrawn,
}

/// By which ways a receiver takes a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Accept {
    /// In place if it can, and otherwise in frames.
    Anyhow,
    /// Not if it would have to begin by being copied. One that has begun may still end so.
    InPlace,
}

#[derive(Default)]
pub(super) struct Output {
    pub(super) events: VecDeque<TransferEvent>,
    /// Written in order, ahead of any transfer's bytes.
    pub(super) frames: VecDeque<TransferFrame>,
}

impl Output {
    pub(super) fn event(&mut self, event: TransferEvent) {
        self.events.push_back(event);
    }

    pub(super) fn send(&mut self, frame: TransferFrame) {
        self.frames.push_back(frame);
    }
}
