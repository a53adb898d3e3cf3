//! Incoming transfers: posting their receives in turns, and knowing whose piece has arrived.

use std::{
    collections::{BTreeMap, VecDeque},
    task::{Context, Poll, ready},
};

use super::{
    BulkEvent, CopyReason, MAX_PIECE, invalid,
    queue_pair::{BulkQueuePair, State},
};
use crate::{
    Error,
    memory::{Buffer, Key},
};

/// Each posted receive commits the sender, so this much may have to land after a cancel, and ahead
/// of the next transfer.
const MAX_POSTED_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Receives {
    transfers: BTreeMap<u64, Transfer>,
    /// Those that have receives still to post. They take turns, a piece each.
    posting: VecDeque<u64>,
    /// In the order in which they will be filled.
    posted: VecDeque<Piece>,
    posted_bytes: usize,
}

struct Transfer {
    /// What is left of each of the sender's segments, which no piece may cross.
    sizes: VecDeque<usize>,
    buffers: VecDeque<Buffer>,
    /// One for each buffer, once they are registered and the queue pair is open.
    keys: Option<VecDeque<Key>>,
}

struct Piece {
    len: usize,
    /// The transfer that this piece completes, unless that has been cancelled.
    completes: Option<u64>,
}

impl Transfer {
    /// A key for each buffer, unless it cannot be received in place. Starts every registration.
    fn poll_keys(
        &self,
        cx: &Context<'_>,
        queue_pair: &mut BulkQueuePair,
    ) -> Poll<Result<VecDeque<Key>, CopyReason>> {
        if queue_pair.state() == State::Unavailable {
            return Poll::Ready(Err(CopyReason::NoQueuePair));
        }
        queue_pair.open();
        let mut keys = VecDeque::with_capacity(self.buffers.len());
        for buffer in &self.buffers {
            if let Poll::Ready(key) = queue_pair.poll_key(cx, buffer)? {
                keys.push_back(key);
            }
        }
        match keys.len() == self.buffers.len() && queue_pair.state() == State::Open {
            true => Poll::Ready(Ok(keys)),
            false => Poll::Pending,
        }
    }

    fn next_piece(&mut self) -> Option<(Buffer, Key)> {
        let keys = self.keys.as_mut()?;
        let (size, buffer) = self.sizes.front_mut().zip(self.buffers.front_mut())?;
        let piece = buffer.split_to(MAX_PIECE.min(*size));
        let key = keys.front()?.clone();
        *size -= piece.len();
        if buffer.is_empty() {
            self.buffers.pop_front();
            keys.pop_front();
        }
        self.sizes.pop_front_if(|size| *size == 0);
        Some((piece, key))
    }
}

impl Receives {
    pub(super) fn is_posting(&self) -> bool {
        !self.posting.is_empty()
    }

    pub(super) fn begin(
        &mut self,
        id: u64,
        sizes: Vec<usize>,
        mut buffers: Vec<Buffer>,
    ) -> Result<(), Error> {
        let mut needed = sizes.iter().copied().fold(0, usize::saturating_add);
        buffers.retain_mut(|buffer| {
            buffer.truncate(needed);
            needed -= buffer.len();
            !buffer.is_empty()
        });
        if sizes.is_empty() || sizes.contains(&0) {
            return Err(invalid(id, "has no segment, or an empty one"));
        } else if needed > 0 {
            return Err(invalid(id, "does not fit its buffers"));
        } else if self.transfers.contains_key(&id) {
            return Err(invalid(id, "is already being received"));
        }
        let transfer = Transfer {
            sizes: sizes.into(),
            buffers: buffers.into(),
            keys: None,
        };
        self.transfers.insert(id, transfer);
        self.posting.push_back(id);
        Ok(())
    }

    pub(super) fn advance(
        &mut self,
        cx: &Context<'_>,
        queue_pair: &mut BulkQueuePair,
        events: &mut VecDeque<BulkEvent>,
    ) {
        let mut stuck = 0;
        while stuck < self.posting.len()
            && self.posted.len() < queue_pair.depth()
            && self.posted_bytes < MAX_POSTED_BYTES
            && let Some(id) = self.posting.pop_front()
        {
            let step = self.post_piece(id, cx, queue_pair, events);
            stuck = if step.is_ready() { 0 } else { stuck + 1 };
            if step != Poll::Ready(false) {
                self.posting.push_back(id);
            }
        }
    }

    /// Returns whether the transfer has more receives to post.
    fn post_piece(
        &mut self,
        id: u64,
        cx: &Context<'_>,
        queue_pair: &mut BulkQueuePair,
        events: &mut VecDeque<BulkEvent>,
    ) -> Poll<bool> {
        let Some(transfer) = self.transfers.get_mut(&id) else {
            return Poll::Ready(false);
        };
        if transfer.keys.is_none() {
            match ready!(transfer.poll_keys(cx, queue_pair)) {
                Ok(keys) => transfer.keys = Some(keys),
                Err(reason) => {
                    let buffers = std::mem::take(&mut transfer.buffers).into();
                    self.transfers.remove(&id);
                    events.push_back(BulkEvent::NotInPlace {
                        id,
                        buffers,
                        reason,
                    });
                    return Poll::Ready(false);
                }
            }
        }
        let Some((buffer, key)) = transfer.next_piece() else {
            return Poll::Ready(false);
        };
        let (len, is_last) = (buffer.len(), transfer.sizes.is_empty());
        queue_pair.receive(buffer, key);
        let completes = is_last.then_some(id);
        self.posted.push_back(Piece { len, completes });
        self.posted_bytes += len;
        events.push_back(BulkEvent::Posted { id, len });
        Poll::Ready(!is_last)
    }

    /// The oldest posted receive has been filled.
    pub(super) fn on_filled(&mut self, events: &mut VecDeque<BulkEvent>) {
        let Some(piece) = self.posted.pop_front() else {
            return;
        };
        self.posted_bytes -= piece.len;
        if let Some(id) = piece.completes {
            self.transfers.remove(&id);
            events.push_back(BulkEvent::Received { id });
        }
    }

    /// Receives that are already posted keep their buffers, and the sender fills them all the same.
    pub(super) fn cancel(&mut self, id: u64) {
        self.transfers.remove(&id);
        self.posting.retain(|&other| other != id);
        for piece in &mut self.posted {
            piece.completes.take_if(|completes| *completes == id);
        }
    }
}
