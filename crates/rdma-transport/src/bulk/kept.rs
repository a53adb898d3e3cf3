//! The pieces that a session has sent, kept until the peer has counted them.
//!
//! They are references to the user's memory, not copies. When the link is lost, those that did not
//! arrive go again as PIECE frames, which any link can carry. So does each piece that is asked for
//! later, until the peer says PLACE.

use std::collections::VecDeque;

use bytes::Bytes;

use super::{
    BulkEvent,
    queue_pair::{MAX_DEPTH, Piece},
};
use crate::Error;

#[derive(Default)]
pub(super) struct Kept {
    pieces: VecDeque<KeptPiece>,
    /// The number of the first of those.
    first: u64,
    /// How many the peer has. Dropping them runs users' code, so that waits for `release`.
    pub(super) confirmed: u64,
    bytes: usize,
    route: Route,
}

struct KeptPiece {
    parts: Vec<Bytes>,
    /// The transfer, if this is its last piece.
    ends: Option<u64>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Route {
    #[default]
    InPlace,
    /// Until the peer has said which pieces it has.
    Held,
    /// With where the next frame begins.
    Frames {
        piece: u64,
        part: usize,
        offset: usize,
    },
}

impl Route {
    fn frames_from(piece: u64) -> Self {
        let (part, offset) = (0, 0);
        Self::Frames {
            piece,
            part,
            offset,
        }
    }
}

impl Kept {
    fn asked(&self) -> u64 {
        self.first + self.pieces.len() as u64
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn is_empty(&self) -> bool {
        self.confirmed == self.asked()
    }

    /// Gives the piece back if it goes on the second queue pair.
    pub(super) fn keep(&mut self, piece: Piece, ends: Option<u64>) -> Result<Option<Piece>, Error> {
        // The peer counts a filled receive ahead of asking for the piece that takes its place.
        if self.asked() - self.confirmed >= MAX_DEPTH as u64 {
            return Err(Error::protocol("it asks for pieces and confirms none"));
        }
        let parts = match &piece {
            Piece::InPlace(bytes, _) => vec![bytes.clone()],
            Piece::Staged(parts, _) => parts.clone(),
        };
        self.bytes += parts.iter().map(Bytes::len).sum::<usize>();
        self.pieces.push_back(KeptPiece { parts, ends });
        Ok((self.route == Route::InPlace).then_some(piece))
    }

    pub(super) fn confirm(&mut self, count: u64) -> Result<(), Error> {
        let sent = match self.route {
            Route::Frames { piece, .. } => piece,
            Route::InPlace | Route::Held => self.asked(),
        };
        if !(self.confirmed..=sent).contains(&count) {
            return Err(Error::protocol(format_args!(
                "it counts {count} pieces, of {sent} sent and {} confirmed",
                self.confirmed
            )));
        }
        self.confirmed = count;
        Ok(())
    }

    #[inline]
    pub(super) fn release(&mut self) {
        while self.first < self.confirmed
            && let Some(piece) = self.pieces.pop_front()
        {
            self.first += 1;
            self.bytes -= piece.parts.iter().map(Bytes::len).sum::<usize>();
        }
    }

    pub(super) fn hold(&mut self) {
        self.route = Route::Held;
    }

    /// The peer has confirmed all that it has.
    pub(super) fn rewind(&mut self) {
        self.route = Route::frames_from(self.confirmed);
    }

    /// Returns false if pieces have yet to go in frames.
    pub(super) fn go_in_place(&mut self) -> bool {
        let is_drained = self.route == Route::frames_from(self.asked());
        if is_drained {
            self.route = Route::InPlace;
        }
        is_drained
    }

    pub(super) fn has_frames(&self) -> bool {
        matches!(self.route, Route::Frames { piece, .. } if piece < self.asked())
    }

    /// Copies the next bytes into `space`, and returns how many.
    pub(super) fn fill(&mut self, space: &mut [u8], events: &mut VecDeque<BulkEvent>) -> usize {
        let mut len = 0;
        while len < space.len()
            && let Route::Frames {
                piece,
                part,
                offset,
            } = &mut self.route
            && let Some(kept) = self.pieces.get((*piece - self.first) as usize)
        {
            let rest = &kept.parts[*part][*offset..];
            let more = rest.len().min(space.len() - len);
            space[len..len + more].copy_from_slice(&rest[..more]);
            len += more;
            if more < rest.len() {
                *offset += more;
            } else if *part + 1 < kept.parts.len() {
                (*part, *offset) = (*part + 1, 0);
            } else {
                events.extend(kept.ends.map(|id| BulkEvent::EndedInFrames { id }));
                self.route = Route::frames_from(*piece + 1);
            }
        }
        len
    }
}
