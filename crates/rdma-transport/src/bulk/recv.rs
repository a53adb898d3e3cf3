//! Incoming transfers: posting their receives in turns, and knowing whose piece has arrived.

use std::{
    collections::{BTreeMap, VecDeque},
    task::{Context, Poll, ready},
};

use super::{
    BulkEvent, CopyReason, MAX_PIECE, invalid,
    posted::{Piece, Posted, Whereabouts},
    queue_pair::{BulkQueuePair, State},
};
use crate::{
    Error,
    memory::{Buffer, BufferWriter, Key, Returned},
};

/// Each posted receive commits the sender, so this much may have to land after a cancel, and ahead
/// of the next transfer.
const MAX_POSTED_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(crate) struct Receives {
    transfers: BTreeMap<u64, Transfer>,
    /// Those that have receives still to post. They take turns, a piece each.
    posting: VecDeque<u64>,
    pub(super) posted: Posted,
    /// Set in a session.
    pub(super) lends: bool,
    pub(super) route: Route,
}

/// How the pieces that are asked for from now on will come. Only a session leaves `InPlace`.
///
/// ```text
///            ┌─ the link is lost ◀── any
///            ▼
///         Unknown ── SENDER says yes ──▶ Switching ── all posted have come ──▶ InPlace
///            │                             │   ▲
///            │ no           no key for one │   │ none that has begun is left
///            ▼                             ▼   │
///          Frames                    FramesForNow
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Route {
    #[default]
    InPlace,
    Unknown,
    Switching,
    Frames,
    FramesForNow,
}

struct Transfer {
    /// What is left of each of the sender's segments, which no piece may cross.
    sizes: VecDeque<usize>,
    buffers: VecDeque<Buffer>,
    /// One for each buffer, once they are registered and the queue pair is open.
    keys: Option<VecDeque<Key>>,
    /// A piece has been asked for, so the rest has to come in pieces too.
    has_begun: bool,
    /// Its one buffer is a writer's, whose old bytes nobody may see. It is handed over only when
    /// every piece has arrived, and otherwise goes back as a writer or to its pool.
    is_unwritten: bool,
    /// The way back for that buffer, once pieces have been cut from it.
    whole: Option<Returned>,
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

    fn next_piece(&mut self) -> Option<(Buffer, Option<Key>)> {
        let (size, buffer) = self.sizes.front_mut().zip(self.buffers.front_mut())?;
        if self.is_unwritten && !self.has_begun {
            self.whole = Some(buffer.on_return());
        }
        let piece = buffer.split_to(MAX_PIECE.min(*size));
        let key = self.keys.as_ref().and_then(|keys| keys.front().cloned());
        self.has_begun = true;
        *size -= piece.len();
        if buffer.is_empty() {
            self.buffers.pop_front();
            self.keys.as_mut().and_then(VecDeque::pop_front);
        }
        self.sizes.pop_front_if(|size| *size == 0);
        Some((piece, key))
    }
}

impl Receives {
    pub(super) fn is_posting(&self) -> bool {
        !self.posting.is_empty()
    }

    pub(crate) fn begin(
        &mut self,
        id: u64,
        sizes: Vec<usize>,
        mut buffers: Vec<Buffer>,
        is_unwritten: bool,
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
            has_begun: false,
            is_unwritten,
            whole: None,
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
        if self.route != Route::InPlace {
            self.choose_route(cx, queue_pair);
        }
        let mut stuck = 0;
        while stuck < self.posting.len()
            && !matches!(self.route, Route::Unknown | Route::Switching)
            && self.posted.len() < queue_pair.depth()
            && self.posted.bytes < MAX_POSTED_BYTES
            && let Some(id) = self.posting.pop_front()
        {
            let step = self.post_piece(id, cx, queue_pair, events);
            stuck = if step.is_ready() { 0 } else { stuck + 1 };
            if step != Poll::Ready(false) {
                self.posting.push_back(id);
            }
        }
    }

    #[cold]
    fn choose_route(&mut self, cx: &Context<'_>, queue_pair: &mut BulkQueuePair) {
        let mut begun = (self.transfers.values_mut())
            .filter(|it| it.has_begun && it.keys.is_none() && !it.sizes.is_empty())
            .peekable();
        match self.route {
            Route::Switching => {}
            Route::FramesForNow if begun.peek().is_none() => self.route = Route::Switching,
            _ => return,
        }
        let mut is_ready = self.posted.len() == 0;
        for transfer in begun {
            match transfer.poll_keys(cx, queue_pair) {
                Poll::Ready(Ok(keys)) => transfer.keys = Some(keys),
                Poll::Ready(Err(_)) => self.route = Route::FramesForNow,
                Poll::Pending => is_ready = false,
            }
        }
        if is_ready && self.route == Route::Switching {
            self.route = Route::InPlace;
        }
    }

    /// Lets go of all that belongs to a link that is lost.
    pub(super) fn detach(&mut self) {
        self.route = Route::Unknown;
        self.posted.rewind();
        self.transfers.values_mut().for_each(|it| it.keys = None);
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
        let is_in_place = self.route == Route::InPlace;
        if transfer.keys.is_none() && !transfer.has_begun {
            let keys = match queue_pair.state() {
                State::Pending | State::Open if !is_in_place => Err(CopyReason::Resumed),
                _ => ready!(transfer.poll_keys(cx, queue_pair)),
            };
            match keys {
                Ok(keys) => transfer.keys = Some(keys),
                Err(reason) => {
                    let mut buffers = Vec::from(std::mem::take(&mut transfer.buffers));
                    let writer = buffers
                        .pop_if(|_| transfer.is_unwritten)
                        .map(BufferWriter::new);
                    self.transfers.remove(&id);
                    events.push_back(BulkEvent::NotInPlace {
                        id,
                        buffers,
                        writer,
                        reason,
                    });
                    return Poll::Ready(false);
                }
            }
        }
        let Some((mut buffer, key)) = transfer.next_piece() else {
            return Poll::Ready(false);
        };
        let (len, is_last) = (buffer.len(), transfer.sizes.is_empty());
        let buffer = match key.filter(|_| is_in_place) {
            Some(key) => {
                let loan = self.lends.then(|| buffer.on_return());
                queue_pair.receive(buffer, key);
                loan.map_or(Whereabouts::QueuePair, Whereabouts::Lent)
            }
            None => Whereabouts::Here(buffer),
        };
        let completes = is_last.then_some(id);
        self.posted.push(Piece {
            len,
            completes,
            buffer,
        });
        events.push_back(BulkEvent::Posted { id, len });
        Poll::Ready(!is_last)
    }

    /// The oldest posted receive has been filled.
    pub(super) fn on_filled(&mut self, events: &mut VecDeque<BulkEvent>) {
        let came_in_frames = self.posted.has_landed();
        if let Some(id) = self.posted.pop() {
            let whole = self.transfers.remove(&id).and_then(|it| it.whole);
            let buffer = whole.and_then(Returned::now);
            events.extend(came_in_frames.then_some(BulkEvent::EndedInFrames { id }));
            events.push_back(BulkEvent::Received { id, buffer });
        }
    }

    /// Receives that are already posted keep their buffers, and the sender fills them all the same.
    pub(crate) fn cancel(&mut self, id: u64) {
        self.transfers.remove(&id);
        self.posting.retain(|&other| other != id);
        self.posted.cancel(id);
    }
}
