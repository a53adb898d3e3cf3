//! Where a link's frames go: into its outbox, and in a session into its log too.

use super::active::ActiveLink;
use crate::{
    packet::send::Outbox,
    session::{resumable::Resumable, stream::Stream},
    transfer::FrameSink,
    wire::packet::{FRAME_HEADER, kind},
};

pub(super) struct Writer<'a> {
    outbox: &'a mut Outbox,
    stream: Option<&'a mut Stream>,
    max_frame: usize,
}

impl<'a> Writer<'a> {
    #[inline]
    pub(super) fn of(
        active: &'a mut Option<Box<ActiveLink>>,
        session: &'a mut Option<Box<Resumable>>,
        max_frame: usize,
    ) -> Option<Self> {
        Some(Self {
            outbox: &mut active.as_mut()?.outbox,
            stream: session.as_mut().map(|it| &mut it.stream),
            max_frame,
        })
    }

    /// Room for a frame, with the leftovers of any connection's.
    #[inline]
    pub(super) fn into_room(self, min: usize) -> Option<&'a mut [u8]> {
        if self.stream.is_some_and(|it| !it.make_way(self.outbox)) {
            return None;
        }
        let space = self.outbox.reserve_frame(min.min(self.max_frame))?;
        let len = space.len().min(self.max_frame);
        Some(&mut space[..len])
    }

    /// Returns false if fewer bytes were reserved.
    #[inline]
    pub(super) fn try_commit(&mut self, kind: u8, len: usize) -> bool {
        let was_reserved =
            len <= self.max_frame && self.stream.as_ref().is_none_or(|it| !it.is_replaying());
        let is_committed = was_reserved && self.outbox.commit_frame(kind, len);
        if let Some(stream) = self
            .stream
            .as_mut()
            .filter(|_| is_committed && kind::outlives_link(kind))
        {
            stream.on_written(self.outbox.last_committed(FRAME_HEADER + len));
        }
        is_committed
    }
}

impl FrameSink for Writer<'_> {
    #[inline]
    fn reserve(&mut self, min: usize) -> Option<&mut [u8]> {
        let again = Writer {
            outbox: self.outbox,
            stream: self.stream.as_deref_mut(),
            max_frame: self.max_frame,
        };
        again.into_room(min)
    }

    #[inline]
    fn commit(&mut self, kind: u8, len: usize) {
        let is_committed = self.try_commit(kind, len);
        debug_assert!(is_committed);
    }
}
