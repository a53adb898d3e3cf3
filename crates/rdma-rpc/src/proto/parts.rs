//! A list of a user's `Bytes`, read from front to back.

use bytes::Bytes;

use crate::{user_code, wire::frame::claim};

/// Reading drops nothing, so that it can be done under a lock.
#[derive(Clone, Default)]
pub(crate) struct Parts {
    parts: Vec<Bytes>,
    /// Where the next byte is.
    index: usize,
    offset: usize,
}

impl Parts {
    pub(super) fn new(parts: Vec<Bytes>) -> Self {
        let (index, offset) = (0, 0);
        Self {
            parts,
            index,
            offset,
        }
    }

    /// Every part, read or not.
    pub(super) fn all(&self) -> &[Bytes] {
        &self.parts
    }

    /// The bytes of every part, read or not.
    pub(super) fn len(&self) -> usize {
        self.parts.iter().map(Bytes::len).sum()
    }

    pub(crate) fn into_vec(mut self) -> Vec<Bytes> {
        std::mem::take(&mut self.parts)
    }

    pub(super) fn is_read(&self) -> bool {
        self.index == self.parts.len()
    }

    /// Copies as much as fits, and returns how much that was.
    pub(super) fn read_into(&mut self, mut space: &mut [u8]) -> usize {
        let room = space.len();
        while let Some(part) = self.parts.get(self.index) {
            let rest = &part[self.offset..];
            let len = rest.len().min(space.len());
            claim(&mut space, len).copy_from_slice(&rest[..len]);
            self.offset += len;
            if self.offset < part.len() {
                break;
            }
            (self.index, self.offset) = (self.index + 1, 0);
        }
        room - space.len()
    }
}

impl Drop for Parts {
    /// One by one, since a second panic while a `Vec` unwinds would abort the process.
    fn drop(&mut self) {
        self.parts.drain(..).for_each(user_code::discard);
    }
}
