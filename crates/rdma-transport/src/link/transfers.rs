//! A link's methods for bulk transfers.

use bytes::Bytes;

use super::{BulkEvent, Link};
use crate::{
    Error,
    bulk::Transfers,
    memory::{Buffer, BufferWriter},
};

/// [Bulk transfers](super#bulk-transfers). Sends and receives have separate ids. Once the link has
/// failed, these drop what they are given.
impl Link {
    /// Gets `segments` ready to be sent, and answers with [`BulkEvent::SendPrepared`].
    ///
    /// It fails if a segment is empty, or if `id` is in use.
    pub fn prepare_send(&mut self, id: u64, segments: Vec<Bytes>) -> Result<(), Error> {
        let segments = crate::bulk::contain(segments);
        self.note_change();
        self.transfers()
            .map_or(Ok(()), |it| it.sends.prepare(id, segments))
    }

    /// Sends the next `len` bytes of a prepared transfer, for which the peer has posted a receive.
    /// With its last piece the transfer ends, and its id is free.
    ///
    /// It fails with [`Protocol`](crate::ErrorKind::Protocol) if no lawful peer could have asked for it.
    pub fn send_piece(&mut self, id: u64, len: usize) -> Result<(), Error> {
        let piece = self
            .transfers()
            .map_or(Ok(None), |it| it.next_piece(id, len))?;
        let in_place = piece.zip(self.working());
        in_place.map_or(Ok(()), |(piece, active)| active.bulk.send(piece))
    }

    /// Drops what is left of a transfer for which the peer will post no more receives.
    pub fn cancel_send(&mut self, id: u64) {
        if let Some(transfers) = self.transfers() {
            transfers.sends.cancel(id);
        }
        if let Some(active) = self.working() {
            active.bulk.release_staging();
        }
    }

    /// Receives a transfer that was prepared with these `sizes` into the front of `buffers`. Each
    /// buffer is dropped when the card has finished with it: see [`Buffer::on_return`].
    ///
    /// It fails if the buffers are too small, if there is no segment or an empty one, or if `id` is
    /// in use.
    pub fn receive_into(
        &mut self,
        id: u64,
        sizes: Vec<usize>,
        buffers: Vec<Buffer>,
    ) -> Result<(), Error> {
        self.note_change();
        self.transfers()
            .map_or(Ok(()), |it| it.receives.begin(id, sizes, buffers, false))
    }

    /// The same into the front of a writer, whatever that holds. Once every piece has arrived,
    /// [`BulkEvent::Received`] has them as a buffer.
    pub fn receive_with(
        &mut self,
        id: u64,
        sizes: Vec<usize>,
        writer: BufferWriter,
    ) -> Result<(), Error> {
        self.note_change();
        let buffers = vec![writer.into_unwritten()];
        self.transfers()
            .map_or(Ok(()), |it| it.receives.begin(id, sizes, buffers, true))
    }

    /// Posts no more receives for a transfer, and answers with [`BulkEvent::ReceiveCancelled`].
    pub fn cancel_receive(&mut self, id: u64) {
        if let Some(transfers) = self.transfers() {
            transfers.receives.cancel(id);
            self.bulk_events
                .push_back(BulkEvent::ReceiveCancelled { id });
        }
    }

    /// The next thing that has happened to a transfer. Read these ahead of frames: a transfer may
    /// have been completed before the link failed.
    #[inline]
    pub fn next_bulk_event(&mut self) -> Option<BulkEvent> {
        self.bulk_events.pop_front()
    }

    /// Whether no piece is on its way and no event is unread, so that closing would cut none off.
    pub fn is_bulk_idle(&self) -> bool {
        let active = self.active.as_ref().filter(|_| self.failure.is_none());
        let is_replaying = self
            .session
            .as_ref()
            .is_some_and(|it| it.stream.is_replaying());
        self.bulk_events.is_empty()
            && active.is_none_or(|active| active.bulk.is_idle() && !is_replaying)
    }

    fn note_change(&mut self) {
        if let Some(active) = self.working() {
            active.bulk.note_change();
        }
    }

    fn transfers(&mut self) -> Option<&mut Transfers> {
        match &mut self.active {
            _ if self.failure.is_some() => None,
            Some(active) => Some(&mut active.bulk.transfers),
            None => self.session.as_mut()?.parked.as_mut(),
        }
    }
}
