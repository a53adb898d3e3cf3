//! Transfers that move between users' own buffers, on a second queue pair.
//!
//! That queue pair has no credits and its pieces have no header. Receives are filled in the order
//! in which they were posted, so a piece finds its buffer by order alone: the receiver reports each
//! receive as it posts it, and the sender queues its pieces in the order of those reports.

pub(crate) mod queue_pair;
mod recv;
mod send;
mod staging;

use std::{collections::VecDeque, sync::Arc, task::Context};

use bytes::Bytes;

use self::{queue_pair::BulkQueuePair, recv::Receives, send::Sends};
use crate::{
    Error, ErrorKind,
    foreign::Contained,
    memory::{Buffer, Device},
    stats::Counters,
};

/// The largest piece.
const MAX_PIECE: usize = 1 << 20;

/// Why bytes of a [bulk transfer](crate::link#bulk-transfers) are copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum CopyReason {
    /// Neighbouring segments are under 4 KiB each, and are quicker to gather.
    SmallSegments,
    /// The memory is not a [`Buffer`]'s or an [`Arena`](crate::memory::Arena)'s.
    Unregistered,
    /// The locked-memory limit, or the device, did not allow the memory to be registered.
    RegistrationRefused,
    /// The connection has no second queue pair, as on `tcp://`.
    NoQueuePair,
}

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
    },
    /// The link has dropped the transfer without posting a receive. Its data has to come in frames.
    #[non_exhaustive]
    NotInPlace {
        /// The transfer.
        id: u64,
        /// Its buffers, cut to its size.
        buffers: Vec<Buffer>,
        /// Why.
        reason: CopyReason,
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
    sends: Sends,
    receives: Receives,
    /// False only while there is nothing to advance, reap or post, so frames pay for one test.
    busy: bool,
    /// Something has changed since the last `advance`, and no wake-up will come for it.
    has_news: bool,
}

impl Bulk {
    pub(crate) fn new(device: Arc<Device>, counters: Arc<Counters>) -> Self {
        Self {
            queue_pair: BulkQueuePair::new(device, counters),
            sends: Sends::default(),
            receives: Receives::default(),
            busy: false,
            has_news: false,
        }
    }

    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        self.busy
    }

    #[inline]
    pub(crate) fn has_news(&self) -> bool {
        self.has_news
    }

    fn note_change(&mut self) {
        (self.busy, self.has_news) = (true, true);
    }

    pub(crate) fn prepare_send(&mut self, id: u64, segments: VecDeque<Bytes>) -> Result<(), Error> {
        self.note_change();
        self.sends.prepare(id, segments)
    }

    pub(crate) fn send_piece(&mut self, id: u64, len: usize) -> Result<(), Error> {
        self.busy = true;
        self.queue_pair.send(self.sends.next_piece(id, len)?)
    }

    pub(crate) fn cancel_send(&mut self, id: u64) {
        self.sends.cancel(id);
        self.release_staging();
    }

    pub(crate) fn receive_into(
        &mut self,
        id: u64,
        sizes: Vec<usize>,
        buffers: Vec<Buffer>,
    ) -> Result<(), Error> {
        self.note_change();
        self.receives.begin(id, sizes, buffers)
    }

    pub(crate) fn cancel_receive(&mut self, id: u64) {
        self.receives.cancel(id);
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
        self.sends.advance(cx, &mut self.queue_pair, events);
        self.receives.advance(cx, &mut self.queue_pair, events);
        self.release_staging();
        self.has_news = false;
        self.busy =
            !self.queue_pair.is_idle() || self.sends.is_preparing() || self.receives.is_posting();
        Ok(())
    }

    fn release_staging(&mut self) {
        if !self.sends.may_need_staging() {
            self.queue_pair.release_staging();
        }
    }

    pub(crate) fn reap(&mut self, events: &mut VecDeque<BulkEvent>) -> Result<(), Error> {
        self.queue_pair.reap(|| self.receives.on_filled(events))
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
