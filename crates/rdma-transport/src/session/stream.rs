//! The one stream of frames that a session's links carry in turn. No I/O, clock or lock.
//!
//! Each side counts the DATA frames that it has *read* and the pieces that it has filled, and keeps
//! what it has sent until the peer's count covers it. A new link begins with both counts, and then
//! each side sends what the other lacks, ahead of anything new. What had arrived on the old link and
//! was not read is discarded, so that it comes only once.
//!
//! The link's owner may hold a lock while it reads and writes frames, so only [`Stream::flush`]
//! drops a user's buffer.

use std::collections::VecDeque;

use super::log::Log;
use crate::{
    Error,
    bulk::{Bulk, BulkEvent, Transfers},
    packet::send::Outbox,
    wire::{
        packet::{FRAME_HEADER, kind},
        session::{Counts, SessionFrame, out_of_turn},
    },
};

/// Once this much has been read, an ACK rides on the next packet.
const ACK_WITH_FRAMES: usize = 1 << 10;
/// Once this much has, it leaves by itself.
const ACK_ALONE: usize = 32 << 10;
/// No side stops sending with less than this kept, so that the peer's ACK is sure to be due.
pub(super) const MIN_LOG: usize = 256 << 10;
/// A PIECE frame is not squeezed into less.
const MIN_PIECE_FRAME: usize = 256;

pub(crate) struct Stream {
    log: Log,
    max_log: usize,
    frames_read: u64,
    /// Since the last count that was sent.
    bytes_read: usize,
    pieces_told: u64,
    /// Which of the two RESUMEs have yet to pass on this link.
    must_tell: bool,
    must_hear: bool,
    /// Something has to be written ahead of any new frame.
    is_behind: bool,
    /// The last flush had PIECE frames to write, and no room for one.
    piece_is_overdue: bool,
}

impl Stream {
    pub(super) fn new(max_log: usize) -> Self {
        Self {
            log: Log::default(),
            max_log,
            frames_read: 0,
            bytes_read: 0,
            pieces_told: 0,
            must_tell: false,
            must_hear: false,
            is_behind: false,
            piece_is_overdue: false,
        }
    }

    pub(super) fn kept_bytes(&self) -> usize {
        self.log.len()
    }

    /// Grows whenever anything is known to have arrived, in either direction.
    pub(super) fn progress(&self, transfers: &Transfers) -> u64 {
        self.frames_read
            + self.log.acknowledged()
            + transfers.pieces_filled()
            + transfers.pieces_confirmed()
    }

    pub(super) fn is_joined(&self) -> bool {
        !self.must_tell && !self.must_hear
    }

    pub(crate) fn is_behind(&self) -> bool {
        self.is_behind
    }

    /// Whether frames that were committed have yet to be written to this link.
    pub(crate) fn is_replaying(&self) -> bool {
        self.is_behind && (!self.is_joined() || self.log.unsent().is_some())
    }

    pub(crate) fn awaits_resume(&self) -> bool {
        self.must_hear
    }

    pub(super) fn on_new_link(&mut self) {
        (self.must_tell, self.must_hear, self.is_behind) = (true, true, true);
    }

    /// A DATA frame is about to be handed to the link's owner.
    pub(crate) fn on_data(&mut self, len: usize) -> Result<(), Error> {
        if self.must_hear {
            return Err(out_of_turn(kind::DATA));
        }
        self.frames_read += 1;
        self.bytes_read += FRAME_HEADER + len;
        Ok(())
    }

    pub(crate) fn on_frame(
        &mut self,
        kind: u8,
        content: &[u8],
        bulk: &mut Bulk,
    ) -> Result<(), Error> {
        if kind == kind::PIECE && self.is_joined() {
            return bulk.transfers.on_piece(content);
        }
        match SessionFrame::decode(kind, content)? {
            SessionFrame::Resume(counts) if self.must_hear => {
                self.on_resume(counts, &mut bulk.transfers)
            }
            _ if !self.is_joined() => Err(out_of_turn(kind)),
            SessionFrame::Resume(_) => Err(out_of_turn(kind)),
            SessionFrame::Ack(counts) => self.on_ack(counts, &mut bulk.transfers),
            frame => {
                bulk.note_change();
                bulk.transfers.on_frame(frame)
            }
        }
    }

    /// For a frame that a lost link left behind. Only an ACK still holds, and it has to be taken,
    /// since the DATA frames behind it may ask for pieces in place of those that it counts.
    pub(crate) fn on_leftover(
        &mut self,
        kind: u8,
        content: &[u8],
        transfers: &mut Transfers,
    ) -> Result<(), Error> {
        match SessionFrame::decode(kind, content) {
            Ok(SessionFrame::Ack(counts)) => self.on_ack(counts, transfers),
            _ => Ok(()),
        }
    }

    fn on_ack(&mut self, counts: Counts, transfers: &mut Transfers) -> Result<(), Error> {
        self.log.acknowledge(counts.frames)?;
        transfers.on_frame(SessionFrame::Ack(counts))
    }

    pub(super) fn on_resume(
        &mut self,
        counts: Counts,
        transfers: &mut Transfers,
    ) -> Result<(), Error> {
        self.must_hear = false;
        self.log.acknowledge(counts.frames)?;
        self.log.rewind();
        transfers.on_frame(SessionFrame::Resume(counts))
    }

    /// The link has taken in its completions, and the owner is about to write.
    pub(crate) fn on_received(
        &mut self,
        outbox: &mut Outbox,
        transfers: &mut Transfers,
        events: &mut VecDeque<BulkEvent>,
    ) {
        self.is_behind |=
            transfers.pieces_filled() != self.pieces_told || transfers.untold().is_some();
        // The owner's frames go first, and must not keep pieces waiting for ever.
        if self.piece_is_overdue && self.is_joined() {
            self.piece_is_overdue =
                transfers.has_piece_frames() && !write_piece(outbox, transfers, events);
        }
    }

    /// Whether a new frame may be written. It writes what has to go first.
    pub(crate) fn make_way(&mut self, outbox: &mut Outbox, transfers: &mut Transfers) -> bool {
        (!self.is_behind || self.catch_up(outbox, transfers)) && self.log.len() < self.max_log
    }

    /// A DATA frame of `len` bytes is the last in the outbox.
    #[inline]
    pub(crate) fn on_committed(&mut self, len: usize, outbox: &mut Outbox) {
        self.log.push(outbox.last_committed(FRAME_HEADER + len));
    }

    #[cold]
    fn catch_up(&mut self, outbox: &mut Outbox, transfers: &mut Transfers) -> bool {
        if !self.is_joined() {
            return false;
        }
        let has_filled = transfers.pieces_filled() != self.pieces_told;
        if has_filled && !self.tell(SessionFrame::Ack, outbox, transfers) {
            return false;
        }
        while let Some(frame) = transfers.untold() {
            if !write(frame, outbox) {
                return false;
            }
            transfers.on_told();
        }
        while let Some(content) = self.log.unsent() {
            let Some(space) = outbox.reserve_frame(content.len()) else {
                return false;
            };
            space[..content.len()].copy_from_slice(content);
            outbox.commit_frame(kind::DATA, content.len());
            self.log.on_sent_again();
        }
        self.is_behind = false;
        true
    }

    /// Writes this side's counts, if there is room.
    #[inline(never)]
    fn tell(
        &mut self,
        frame: fn(Counts) -> SessionFrame,
        outbox: &mut Outbox,
        transfers: &Transfers,
    ) -> bool {
        let (frames, pieces) = (self.frames_read, transfers.pieces_filled());
        let is_written = write(frame(Counts { frames, pieces }), outbox);
        if is_written {
            (self.bytes_read, self.pieces_told) = (0, pieces);
        }
        is_written
    }

    /// Writes RESUME, if that is still to do.
    pub(super) fn tell_of_resumption(&mut self, outbox: &mut Outbox, transfers: &Transfers) {
        self.must_tell = self.must_tell && !self.tell(SessionFrame::Resume, outbox, transfers);
    }

    /// Writes all that is due besides the owner's frames.
    pub(super) fn flush(
        &mut self,
        outbox: &mut Outbox,
        bulk: &mut Bulk,
        events: &mut VecDeque<BulkEvent>,
    ) {
        if bulk.transfers.settle(events) {
            bulk.note_change();
            self.is_behind = true;
        }
        let transfers = &mut bulk.transfers;
        // Ahead of frames that are sent again, which may themselves have to wait.
        if self.bytes_read >= ACK_WITH_FRAMES
            && (self.bytes_read >= ACK_ALONE || outbox.has_frames())
        {
            self.tell(SessionFrame::Ack, outbox, transfers);
        }
        if self.is_behind {
            self.catch_up(outbox, transfers);
        }
        if transfers.has_piece_frames() {
            self.piece_is_overdue = !write_piece(outbox, transfers, events);
            while write_piece(outbox, transfers, events) {}
        }
        outbox.awaits_ack = self.log.len() >= self.max_log;
    }

    pub(super) fn shrink(&mut self) {
        self.log.shrink();
    }
}

/// Returns false if it has to wait for room.
fn write(frame: SessionFrame, outbox: &mut Outbox) -> bool {
    let written = outbox
        .reserve_frame(SessionFrame::LONGEST)
        .map(|space| frame.encode(space));
    written.is_some_and(|(kind, len)| outbox.commit_frame(kind, len))
}

/// Returns false if there is none, or no room.
#[cold]
fn write_piece(
    outbox: &mut Outbox,
    transfers: &mut Transfers,
    events: &mut VecDeque<BulkEvent>,
) -> bool {
    let space = transfers
        .has_piece_frames()
        .then(|| outbox.reserve_frame(MIN_PIECE_FRAME));
    let len = space
        .flatten()
        .map(|space| transfers.fill_piece_frame(space, events));
    len.is_some_and(|len| outbox.commit_frame(kind::PIECE, len))
}
