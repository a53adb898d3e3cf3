//! The ways in which a link's owner writes a frame.

use super::{Link, writer::Writer};
use crate::{Error, ErrorKind, transfer::FrameSink, wire::packet::kind};

impl Link {
    /// Space to write one frame into: at least `min` bytes, or the largest frame if that is less.
    ///
    /// `None` means that the link has failed or is suspended, or that it has no room until after a
    /// flush and a wait. Until the next commit or flush, the same `min` gives the same bytes again.
    ///
    /// The memory is shared with other connections, so it is zeroed for each packet.
    pub fn reserve_frame(&mut self, min: usize) -> Option<&mut [u8]> {
        let len = self.reserve(min)?.len();
        Some(&mut self.working()?.outbox.zero_room()[..len])
    }

    /// The same with the leftovers of any connection's frames.
    fn reserve(&mut self, min: usize) -> Option<&mut [u8]> {
        self.writer()?.into_room(min)
    }

    #[inline]
    fn writer(&mut self) -> Option<Writer<'_>> {
        Writer::of(&mut self.active, &mut self.session, self.max_frame)
            .filter(|_| self.failure.is_none())
    }

    /// Makes a frame of the first `len` reserved bytes. Committing more than was reserved fails
    /// the link.
    pub fn commit_frame(&mut self, len: usize) {
        // A packet may be open although nothing was reserved.
        if let Some(active) = self.working() {
            active.outbox.zero_room();
        }
        self.commit_as(kind::DATA, len);
    }

    /// How large a frame can be written now, if that is at least `min`. It is for cutting long data to
    /// fit, and `None` means what it does for [`reserve_frame`](Self::reserve_frame).
    pub fn frame_room(&mut self, min: usize) -> Option<usize> {
        self.reserve(min).map(|space| space.len())
    }

    /// Copies `parts` into one frame, which needs no zeroing first. Returns false if there is no room,
    /// as there never is for more than the largest frame.
    #[inline(always)]
    pub fn write_frame(&mut self, parts: &[&[u8]]) -> bool {
        let len = parts.iter().map(|part| part.len()).sum();
        if len > self.max_frame {
            return false;
        } else if self.session.is_some() {
            return self.write_in_session(parts, len);
        }
        if let Some(active) = self.working()
            && let Some(space) = active.outbox.append_frame(kind::DATA, len)
        {
            gather(parts, space);
            return true;
        }
        false
    }

    #[inline(never)]
    fn write_in_session(&mut self, parts: &[&[u8]], len: usize) -> bool {
        self.writer().is_some_and(|mut writer| {
            let is_reserved = writer
                .reserve(len)
                .map(|space| gather(parts, space))
                .is_some();
            is_reserved && writer.try_commit(kind::DATA, len)
        })
    }

    fn commit_as(&mut self, kind: u8, len: usize) {
        if self
            .writer()
            .is_some_and(|mut it| !it.try_commit(kind, len))
        {
            self.fail_overcommitted(len);
        }
    }

    #[cold]
    fn fail_overcommitted(&mut self, len: usize) {
        let text = format!("a frame of {len} B was committed, and less was reserved");
        self.fail(Error::new(ErrorKind::InvalidInput, text));
    }

    /// Copies a whole frame in. Returns false if it has to wait.
    pub(crate) fn write(&mut self, kind: u8, content: &[u8]) -> bool {
        let Some(space) = self.reserve(content.len()) else {
            return false;
        };
        space[..content.len()].copy_from_slice(content);
        self.commit_as(kind, content.len());
        true
    }
}

#[inline(always)]
fn gather(parts: &[&[u8]], mut space: &mut [u8]) {
    for part in parts {
        let (front, back) = space.split_at_mut(part.len());
        front.copy_from_slice(part);
        space = back;
    }
}
