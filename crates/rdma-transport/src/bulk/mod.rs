//! Transfers that move between users' own buffers, on a second queue pair.
//!
//! That queue pair has no credits and its pieces have no header. Receives are filled in the order
//! in which they were posted, so a piece finds its buffer by order alone: the receiver reports each
//! receive as it posts it, and the sender queues its pieces in the order of those reports.

mod kept;
mod posted;
pub(crate) mod queue_pair;
mod recv;
mod send;
mod staging;
mod transfers;

use std::{collections::VecDeque, sync::Arc, task::Context};

use bytes::Bytes;

use self::queue_pair::BulkQueuePair;
pub(crate) use self::transfers::Transfers;
pub use crate::memory::copy_reason::CopyReason;
use crate::{
    Error, ErrorKind,
    foreign::Contained,
    memory::{Buffer, BufferWriter, Device},
    stats::Counters,
};

/// The largest piece.
const MAX_PIECE: usize = 1 << 20;

/// What has happened to a [bulk transfer](crate::link#bulk-transfers).
#[derive(Debug)]
#[non_exhaustive]
pub enum BulkEvent {
    /// The transfer can be offered to the peer.
    #[non_exhaustive]
    SendPrepared {
        /// The transfer.
        id: u64,
        /// What to tell the receiver. With none, the link has dropped the transfer, and its data
        /// has to go in frames.
        sizes: Vec<usize>,
        /// How many of its bytes are copied on this side, if any, and the reason for most of them.
        copied: Option<(usize, CopyReason)>,
    },
    /// A receive will be posted ahead of any frame that is committed from now on. Tell the sender.
    #[non_exhaustive]
    Posted {
        /// The transfer.
        id: u64,
        /// The size of the piece.
        len: usize,
    },
    /// Every piece has arrived.
    #[non_exhaustive]
    Received {
        /// The transfer.
        id: u64,
        /// Its bytes, if it was received with a writer.
        buffer: Option<Buffer>,
    },
    /// The link has dropped the transfer without posting a receive. Its data has to come in frames.
    #[non_exhaustive]
    NotInPlace {
        /// The transfer.
        id: u64,
        /// Its buffers, cut to its size.
        buffers: Vec<Buffer>,
        /// Or else its writer, still empty.
        writer: Option<BufferWriter>,
        /// Why.
        reason: CopyReason,
    },
    /// A transfer in either direction was cut off by the loss of its session's link, and the link
    /// has copied the end of it.
    #[non_exhaustive]
    EndedInFrames {
        /// The transfer.
        id: u64,
    },
    /// This is the last event of a transfer that was cancelled.
    #[non_exhaustive]
    ReceiveCancelled {
        /// The transfer.
        id: u64,
    },
}

/// One link's transfers in both directions.
pub(crate) struct Bulk {
    pub(crate) queue_pair: BulkQueuePair,
    pub(crate) transfers: Transfers,
    /// False only while there is nothing to advance, reap or post, so frames pay for one test.
    busy: bool,
    /// Something has changed since the last `advance`, and no wake-up will come for it.
    has_news: bool,
}

impl Bulk {
    pub(crate) fn new(device: Arc<Device>, counters: Arc<Counters>) -> Self {
        Self {
            queue_pair: BulkQueuePair::new(device, counters),
            transfers: Transfers::default(),
            busy: false,
            has_news: false,
        }
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.busy
    }

    pub(crate) fn has_news(&self) -> bool {
        self.has_news
    }

    pub(crate) fn note_change(&mut self) {
        (self.busy, self.has_news) = (true, true);
    }

    /// Whether no piece is on its way in either direction, by either route.
    pub(crate) fn is_idle(&self) -> bool {
        self.queue_pair.is_idle()
            && self.transfers.are_all_confirmed()
            && self.transfers.receives.posted.len() == 0
    }

    pub(crate) fn send(&mut self, piece: queue_pair::Piece) -> Result<(), Error> {
        self.busy = true;
        self.queue_pair.send(piece)
    }

    /// The peer could not open the queue pair.
    pub(crate) fn on_peer_failure(&mut self) {
        self.note_change();
        self.queue_pair.on_peer_failure();
    }

    /// Takes in completed pieces, and moves every transfer on as far as it can go.
    pub(crate) fn advance(
        &mut self,
        cx: &Context<'_>,
        events: &mut VecDeque<BulkEvent>,
    ) -> Result<(), Error> {
        if !self.queue_pair.is_idle() {
            self.reap(events)?;
        }
        self.transfers.advance(cx, &mut self.queue_pair, events);
        self.release_staging();
        self.has_news = false;
        self.busy = !self.queue_pair.is_idle() || self.transfers.is_advancing();
        Ok(())
    }

    pub(crate) fn release_staging(&mut self) {
        if !self.transfers.sends.may_need_staging() {
            self.queue_pair.release_staging();
        }
    }

    pub(crate) fn reap(&mut self, events: &mut VecDeque<BulkEvent>) -> Result<(), Error> {
        self.queue_pair
            .reap(|| self.transfers.receives.on_filled(events))
    }
}

/// Makes a user's segments safe to drop at any point of a transfer.
pub(crate) fn contain(segments: Vec<Bytes>) -> VecDeque<Bytes> {
    let contain = |segment| Bytes::from_owner(Contained(segment));
    segments.into_iter().map(contain).collect()
}

fn invalid(id: u64, why: &str) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("the transfer {id} {why}"))
}
