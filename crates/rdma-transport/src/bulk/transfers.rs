//! The transfers of both directions, which in a session outlive each link.
//!
//! On a new link each direction starts in PIECE frames, since those need nothing of it. The sender
//! says with SENDER whether all that it has prepared can go on the new second queue pair. If so, the
//! receiver lets the pieces that it has asked for come, registers its own buffers, and says PLACE
//! ahead of asking for the next. No piece is then on its way, so the two routes never cross.

use std::{
    collections::VecDeque,
    task::{Context, Poll},
};

use super::{
    BulkEvent,
    kept::Kept,
    queue_pair::{BulkQueuePair, Piece},
    recv::{Receives, Route},
    send::Sends,
};
use crate::{
    Error,
    wire::session::{SessionFrame, out_of_turn},
};

#[derive(Default)]
pub(crate) struct Transfers {
    pub(crate) sends: Sends,
    pub(crate) receives: Receives,
    /// Only a session keeps any.
    kept: Kept,
    verdict: Verdict,
    /// The peer has yet to hear PLACE on this link.
    owes_place: bool,
}

/// This side's SENDER frame.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Verdict {
    /// Nothing more is to be said or heard of it.
    #[default]
    Closed,
    Pending,
    Untold(bool),
    AwaitsPlace,
}

impl Transfers {
    /// Gives the piece if it goes on the second queue pair.
    pub(crate) fn next_piece(&mut self, id: u64, len: usize) -> Result<Option<Piece>, Error> {
        let (piece, is_last) = self.sends.next_piece(id, len)?;
        match self.receives.lends {
            true => self.kept.keep(piece, is_last.then_some(id)),
            false => Ok(Some(piece)),
        }
    }

    pub(super) fn advance(
        &mut self,
        cx: &Context<'_>,
        queue_pair: &mut BulkQueuePair,
        events: &mut VecDeque<BulkEvent>,
    ) {
        if self.verdict == Verdict::Pending
            && let Poll::Ready(outcome) = self.sends.poll_attach(cx, queue_pair)
        {
            self.verdict = Verdict::Untold(outcome.is_ok());
        }
        self.sends.advance(cx, queue_pair, events);
        self.receives.advance(cx, queue_pair, events);
    }

    pub(super) fn is_advancing(&self) -> bool {
        self.sends.is_preparing() || self.receives.is_posting() || self.verdict == Verdict::Pending
    }

    /// From now on they can go on over another link.
    pub(crate) fn begin_session(&mut self) {
        self.receives.lends = true;
    }

    /// Lets go of all that belongs to a link that is lost.
    pub(crate) fn detach(&mut self, events: &mut VecDeque<BulkEvent>) {
        self.settle(events);
        self.sends.detach();
        self.receives.detach();
        self.kept.hold();
        (self.verdict, self.owes_place) = (Verdict::Pending, true);
    }

    pub(crate) fn poll_buffers_returned(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.receives.posted.poll_returned(cx)
    }

    pub(crate) fn pieces_filled(&self) -> u64 {
        self.receives.posted.filled
    }

    pub(crate) fn kept_bytes(&self) -> usize {
        self.kept.bytes()
    }

    pub(crate) fn pieces_confirmed(&self) -> u64 {
        self.kept.confirmed
    }

    pub(super) fn are_all_confirmed(&self) -> bool {
        self.kept.is_empty()
    }

    /// Drops the pieces that are done with, in both directions. Returns whether any had come.
    #[inline]
    pub(crate) fn settle(&mut self, events: &mut VecDeque<BulkEvent>) -> bool {
        self.kept.release();
        let has_landed = self.receives.posted.has_landed();
        while self.receives.posted.has_landed() {
            self.receives.on_filled(events);
        }
        has_landed
    }

    /// Takes in what a session's frame says of pieces. It drops nothing of a user's.
    pub(crate) fn on_frame(&mut self, frame: SessionFrame) -> Result<(), Error> {
        match frame {
            SessionFrame::Ack(counts) => self.kept.confirm(counts.pieces)?,
            SessionFrame::Resume(counts) => {
                self.kept.confirm(counts.pieces)?;
                self.kept.rewind();
            }
            SessionFrame::Sender { in_place } if self.receives.route == Route::Unknown => {
                self.receives.route = if in_place {
                    Route::Switching
                } else {
                    Route::Frames
                };
            }
            SessionFrame::Place
                if self.verdict == Verdict::AwaitsPlace && self.kept.go_in_place() =>
            {
                self.verdict = Verdict::Closed;
            }
            _ => return Err(out_of_turn(frame.kind())),
        }
        Ok(())
    }

    pub(crate) fn on_piece(&mut self, data: &[u8]) -> Result<(), Error> {
        self.receives.posted.fill(data)
    }

    /// What the peer has to hear ahead of any further DATA frame.
    pub(crate) fn untold(&self) -> Option<SessionFrame> {
        match self.verdict {
            Verdict::Untold(in_place) => Some(SessionFrame::Sender { in_place }),
            _ if self.owes_place && self.receives.route == Route::InPlace => {
                Some(SessionFrame::Place)
            }
            _ => None,
        }
    }

    pub(crate) fn on_told(&mut self) {
        match self.verdict {
            Verdict::Untold(true) => self.verdict = Verdict::AwaitsPlace,
            Verdict::Untold(false) => self.verdict = Verdict::Closed,
            _ => self.owes_place = false,
        }
    }

    pub(crate) fn has_piece_frames(&self) -> bool {
        self.kept.has_frames()
    }

    /// Writes the content of a PIECE frame, and returns its length.
    pub(crate) fn fill_piece_frame(
        &mut self,
        space: &mut [u8],
        events: &mut VecDeque<BulkEvent>,
    ) -> usize {
        self.kept.fill(space, events)
    }
}
