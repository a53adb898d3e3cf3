//! Taking frames out of the packets that have arrived, and giving each to whoever it is for.

use bytes::Bytes;

use super::Link;
use crate::{
    Error,
    transfer::TransferEvent,
    wire::packet::{self, FRAME_HEADER, kind, out_of_turn},
};

/// Takes what a link has received: see [`Link::read_all`].
pub trait Reader {
    /// As from [`Link::next_frame`].
    fn on_frame(&mut self, frame: Bytes) -> Result<(), Error>;

    /// As from [`Link::next_transfer_event`].
    fn on_transfer_event(&mut self, event: TransferEvent);
}

impl Link {
    /// The next frame that has arrived. While frames are left unread, the peer is held up.
    ///
    /// The link's failure is reported here, after the frames that arrived before it. An orderly
    /// close has the kind [`Closed`](crate::ErrorKind::Closed).
    #[inline(always)]
    pub fn next_frame(&mut self) -> Result<Option<Bytes>, Error> {
        match self.begin_frame() {
            Some(len) => Ok(Some(packet::take_content(&mut self.inbox.current, len))),
            None if self.is_read_out() => Ok(None),
            None => self.find_frame(),
        }
    }

    /// Gives `reader` every frame and event that there is, in their order. It ends early with the reader's
    /// error, or after them all with the link's failure.
    #[inline(always)]
    pub fn read_all(&mut self, reader: &mut impl Reader) -> Result<(), Error> {
        #[inline(never)]
        fn read_one(link: &mut Link, reader: &mut impl Reader) -> Result<(), Error> {
            let frame = link.find_frame();
            while let Some(event) = link.next_transfer_event() {
                reader.on_transfer_event(event);
            }
            frame?.map_or(Ok(()), |frame| reader.on_frame(frame))
        }
        loop {
            match self.begin_frame() {
                Some(len) => reader.on_frame(packet::take_content(&mut self.inbox.current, len))?,
                None if self.is_read_out() && !self.transfers.has_events() => return Ok(()),
                None => read_one(self, reader)?,
            }
        }
    }

    /// The short way, for a frame of the owner's that is at hand: its length. It then has to be taken.
    #[inline(always)]
    fn begin_frame(&mut self) -> Option<usize> {
        let (kind::DATA, len) = packet::peek_frame(&self.inbox.current)? else {
            return None;
        };
        let is_sound = FRAME_HEADER + len <= self.inbox.current.len()
            && (self.session.as_mut()).is_none_or(|it| it.stream.on_read(kind::DATA, len).is_ok());
        is_sound.then_some(len)
    }

    #[inline(always)]
    fn is_read_out(&self) -> bool {
        !self.inbox.has_frames() && self.failure.is_none()
    }

    #[inline(never)]
    fn find_frame(&mut self) -> Result<Option<Bytes>, Error> {
        loop {
            let next = self.next_of_any_kind();
            let Some((kind, content)) = next.inspect_err(|_| self.transfers.stir().clear())? else {
                return Ok(None);
            };
            let has_link = self.active.is_some();
            let outcome = match (kind, self.session.as_mut().map(|it| &mut it.stream)) {
                (kind::DATA | kind::RAILS..=kind::BYTES, stream) => {
                    match stream.map_or(Ok(()), |it| it.on_read(kind, content.len())) {
                        Ok(()) if kind == kind::DATA => return Ok(Some(content)),
                        Ok(()) => self.transfers.stir().on_frame(kind, &content),
                        unlawful => unlawful,
                    }
                }
                (kind::BEGIN..=kind::ACK, Some(stream)) => {
                    stream.on_frame(kind, &content, has_link)
                }
                (kind::FIRST_OPTIONAL.., _) => Ok(()),
                _ => Err(out_of_turn(kind)),
            };
            outcome.unwrap_or_else(|error| self.abort(error));
        }
    }

    #[inline(always)]
    pub(crate) fn next_of_any_kind(&mut self) -> Result<Option<(u8, Bytes)>, Error> {
        if self.inbox.current.is_empty() {
            let Some(run) = self.inbox.runs.pop_front() else {
                return self.failure.clone().map_or(Ok(None), Err);
            };
            self.inbox.current = run.frames;
            if let Some(active) = self.active.as_mut().filter(|_| run.has_credit) {
                active.outbox.credits.release();
            }
        }
        let frame = packet::split_frame(&mut self.inbox.current);
        frame
            .map(Some)
            .inspect_err(|error| self.abort(error.clone()))
    }
}
