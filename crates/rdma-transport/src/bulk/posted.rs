//! The pieces that have been asked for, in the order in which they will come.
//!
//! A posted buffer belongs to its queue pair. So a session only lends it, and has it back when that
//! queue pair is gone. The piece then comes again from its start, in PIECE frames.

use std::{
    collections::VecDeque,
    pin::Pin,
    task::{Context, Poll, ready},
};

use crate::{
    Error,
    memory::{Buffer, Returned},
};

#[derive(Default)]
pub(super) struct Posted {
    pieces: VecDeque<Piece>,
    pub(super) bytes: usize,
    /// How many pieces have ever been filled.
    pub(super) filled: u64,
    /// How many of the first pieces frames have filled, and how much of the next. Dropping their
    /// buffers runs users' code, so they stay until `pop`.
    landed: usize,
    offset: usize,
}

pub(super) struct Piece {
    pub(super) len: usize,
    /// The transfer that this piece completes, unless that has been cancelled.
    pub(super) completes: Option<u64>,
    pub(super) buffer: Whereabouts,
}

pub(super) enum Whereabouts {
    QueuePair,
    Lent(Returned),
    Here(Buffer),
}

impl Posted {
    pub(super) fn len(&self) -> usize {
        self.pieces.len()
    }

    pub(super) fn has_landed(&self) -> bool {
        self.landed > 0
    }

    pub(super) fn push(&mut self, piece: Piece) {
        self.bytes += piece.len;
        self.pieces.push_back(piece);
    }

    /// Removes the oldest piece, which has been filled. Returns the transfer that it completes.
    pub(super) fn pop(&mut self) -> Option<u64> {
        let piece = self.pieces.pop_front()?;
        self.bytes -= piece.len;
        self.filled += 1;
        self.landed = self.landed.saturating_sub(1);
        piece.completes
    }

    pub(super) fn cancel(&mut self, id: u64) {
        for piece in &mut self.pieces {
            piece.completes.take_if(|completes| *completes == id);
        }
    }

    /// The sender begins a piece again that was cut off.
    pub(super) fn rewind(&mut self) {
        self.offset = 0;
    }

    /// Ready when no old queue pair can write to a buffer any more.
    pub(super) fn poll_returned(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        for piece in &mut self.pieces {
            if let Whereabouts::Lent(returned) = &mut piece.buffer {
                piece.buffer = Whereabouts::Here(ready!(Pin::new(returned).poll(cx)));
            }
        }
        Poll::Ready(())
    }

    /// Takes in the content of a PIECE frame.
    pub(super) fn fill(&mut self, mut data: &[u8]) -> Result<(), Error> {
        while !data.is_empty() {
            let next = self.pieces.get_mut(self.landed).map(|it| &mut it.buffer);
            let Some(Whereabouts::Here(buffer)) = next else {
                return Err(Error::protocol("it sent a piece that was not asked for"));
            };
            let space = &mut buffer[self.offset..];
            let front;
            (front, data) = data.split_at(data.len().min(space.len()));
            space[..front.len()].copy_from_slice(front);
            self.offset += front.len();
            if front.len() == space.len() {
                (self.landed, self.offset) = (self.landed + 1, 0);
            }
        }
        Ok(())
    }
}
