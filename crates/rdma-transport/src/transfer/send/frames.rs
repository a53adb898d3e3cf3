//! Sending transfers in frames.

use std::{
    collections::VecDeque,
    mem,
    task::{Poll, Waker},
};

use super::{
    Sends,
    fetch::Fetch,
    outgoing::{Outgoing, Phase, Route},
    unlawful,
};
use crate::{
    Error,
    memory::{Cursor, Source, copier::chunk_for, copy_reason::CopyReason},
    transfer::{FrameSink, TransferEvent, event::Output},
    wire::packet::kind,
};

/// A BYTES frame is not squeezed into less.
const MIN_BYTES_FRAME: usize = 256;
/// The most chunks of device memory that a link keeps on the host for frames.
const MAX_CHUNKS: usize = 8;

#[derive(Default)]
pub(super) struct InFrames {
    /// Those in host memory that have bytes to write. They take turns, a frame each.
    writing: VecDeque<u32>,
    /// Those in device memory that have bytes to fetch. They take turns, a chunk each.
    fetching: VecDeque<u32>,
    /// Each with its transfer and its offset. They are written in this order.
    chunks: VecDeque<(u32, usize, Fetch)>,
    /// The two kinds take turns too.
    is_chunks_turn: bool,
}

impl InFrames {
    #[inline]
    pub(super) fn forget(&mut self, id: u32) {
        if !self.chunks.is_empty() {
            self.chunks.retain(|(own, ..)| *own != id);
        }
    }

    fn has_chunk(&self) -> bool {
        self.chunks.front().is_some_and(|it| it.2.here().is_some())
    }

    #[inline]
    pub(super) fn has_fetches(&self) -> bool {
        !self.fetching.is_empty() || !self.chunks.is_empty()
    }
}

fn has_bytes(transfer: &&mut Outgoing) -> bool {
    transfer.phase == Phase::Offered && transfer.is_writing()
}

impl Sends {
    pub(in crate::transfer) fn on_ask(
        &mut self,
        id: u32,
        offset: u64,
        len: usize,
        out: &mut Output,
    ) -> Result<(), Error> {
        let Some(transfer) = self.transfers.get_mut(&id) else {
            let is_known = self.unanswered.contains(&id);
            return is_known
                .then_some(())
                .ok_or_else(|| unlawful(id, offset, len));
        };
        let (before, was_writing) = (transfer.route, transfer.is_writing());
        let range = transfer.ask(offset, len, Route::Frames);
        let start = range.ok_or_else(|| unlawful(id, offset, len))?.start;
        if !was_writing {
            (transfer.written, transfer.fetched) = (start, start);
        }
        match transfer.is_on_device() {
            true => self
                .frames
                .fetching
                .extend((transfer.fetched == start).then_some(id)),
            false => self.frames.writing.extend((!was_writing).then_some(id)),
        }
        let reason = match before {
            Route::Lanes => CopyReason::Resumed,
            _ => CopyReason::Peer,
        };
        transfer.on_copied(id, reason, out);
        Ok(())
    }

    #[inline]
    pub(in crate::transfer) fn has_bytes_to_write(&self) -> bool {
        !self.frames.writing.is_empty() || self.frames.has_chunk()
    }

    /// Fetches as many chunks as there is room for, and has each wake the link when it is here.
    #[inline(never)]
    pub(super) fn fetch_chunks(&mut self, waker: &Waker, out: &mut Output) {
        let frames = &mut self.frames;
        while frames.chunks.len() < MAX_CHUNKS
            && let Some(id) = frames.fetching.pop_front()
        {
            let transfer = self.transfers.get_mut(&id).filter(has_bytes);
            if let Some(transfer) = transfer.filter(|it| it.is_on_device() && it.fetched < it.asked)
            {
                let end = (transfer.asked).min(transfer.fetched + chunk_for(transfer.source.len()));
                let start = mem::replace(&mut transfer.fetched, end);
                (frames.chunks).push_back((id, start, Fetch::begin(&transfer.source, start..end)));
                frames.fetching.extend((end < transfer.asked).then_some(id));
            }
        }
        let failure = frames
            .chunks
            .iter_mut()
            .find_map(|(id, _, fetch)| match fetch.poll(waker) {
                Poll::Ready(Err(error)) => Some((*id, error)),
                _ => None,
            });
        if let Some((id, error)) = failure {
            frames.forget(id);
            frames.fetching.retain(|other| *other != id);
            // Nothing more of it is fetched, whatever is asked for.
            self.transfers
                .get_mut(&id)
                .into_iter()
                .for_each(|it| it.fetched = usize::MAX);
            out.event(TransferEvent::SourceFailed { id, error });
            waker.wake_by_ref();
        }
    }

    /// Writes one BYTES frame. Returns false if there is none to write, or no room.
    pub(in crate::transfer) fn write_bytes(
        &mut self,
        sink: &mut impl FrameSink,
        waker: &Waker,
        out: &mut Output,
    ) -> bool {
        if self.frames.has_chunk() {
            self.frames.is_chunks_turn ^= true;
            if self.frames.is_chunks_turn {
                return self.write_from_chunk(sink, waker, out);
            }
        }
        while let Some(&id) = self.frames.writing.front() {
            let transfer = self.transfers.get_mut(&id).filter(has_bytes);
            let Some(transfer) = transfer.filter(|it| !it.is_on_device()) else {
                self.frames.writing.pop_front();
                continue;
            };
            let (source, rest) = (&transfer.source, transfer.written..transfer.asked);
            let Some(len) = write_frame(sink, id, source, &mut transfer.cursor, rest) else {
                return false;
            };
            (transfer.written, transfer.has_moved) = (transfer.written + len, true);
            self.frames.writing.pop_front();
            self.frames
                .writing
                .extend(transfer.is_writing().then_some(id));
            return true;
        }
        self.write_from_chunk(sink, waker, out)
    }

    #[inline(never)]
    fn write_from_chunk(
        &mut self,
        sink: &mut impl FrameSink,
        waker: &Waker,
        out: &mut Output,
    ) -> bool {
        let Some((id, start, Fetch::Here(chunk))) = self.frames.chunks.front() else {
            return false;
        };
        let transfer = self
            .transfers
            .get_mut(id)
            .expect("a transfer outlasts its chunks");
        let rest = transfer.written - start..chunk.len();
        let Some(len) = write_frame(sink, *id, chunk, &mut Cursor::default(), rest.clone()) else {
            return false;
        };
        (transfer.written, transfer.has_moved) = (transfer.written + len, true);
        if len == rest.len() {
            self.frames.chunks.pop_front();
            self.fetch_chunks(waker, out);
        }
        true
    }
}

/// Writes as much of `range` as fits, and returns how much that was.
#[inline]
fn write_frame(
    sink: &mut impl FrameSink,
    id: u32,
    source: &Source,
    cursor: &mut Cursor,
    range: std::ops::Range<usize>,
) -> Option<usize> {
    let space = sink.reserve(4 + range.len().min(MIN_BYTES_FRAME))?;
    let len = range.len().min(space.len() - 4);
    space[..4].copy_from_slice(&id.to_le_bytes());
    source.read(cursor, range.start, &mut space[4..4 + len]);
    sink.commit(kind::BYTES, 4 + len);
    Some(len)
}
