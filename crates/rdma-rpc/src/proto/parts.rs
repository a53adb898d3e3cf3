//! A list of a user's `Bytes`, read from front to back.

use bytes::Bytes;

use crate::user_code;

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

    /// Gives `each` the next bytes, up to `room` of them, and counts them as read.
    pub(super) fn read<'a>(&'a mut self, mut room: usize, mut each: impl FnMut(&'a [u8])) {
        while let Some(part) = self.parts.get(self.index) {
            let rest = &part[self.offset..];
            let len = rest.len().min(room);
            each(&rest[..len]);
            (self.offset, room) = (self.offset + len, room - len);
            if self.offset < part.len() {
                break;
            }
            (self.index, self.offset) = (self.index + 1, 0);
        }
    }
}

impl Drop for Parts {
    /// One by one, since a second panic while a `Vec` unwinds would abort the process.
    fn drop(&mut self) {
        self.parts.drain(..).for_each(user_code::discard);
    }
}
