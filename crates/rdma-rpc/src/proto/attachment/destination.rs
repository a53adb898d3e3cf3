//! Where an attachment goes, and filling that by copying, from front to back.

use bytes::BufMut;

use crate::memory::{Buffer, BufferWriter};

/// It has room for the whole attachment. Filling drops no buffer, so it can be done under a lock.
pub(crate) enum Destination {
    /// A user's, with the index and the offset at which the next byte goes.
    Buffers(Vec<Buffer>, usize, usize),
    /// From the pool, and not zeroed.
    Writer(BufferWriter),
}

impl Destination {
    pub(crate) fn new(buffers: Vec<Buffer>) -> Self {
        Self::Buffers(buffers, 0, 0)
    }

    /// What has been written, if this is a writer.
    pub(crate) fn into_written(self) -> Option<Buffer> {
        match self {
            Self::Buffers(..) => None,
            Self::Writer(writer) => Some(writer.finish()),
        }
    }

    pub(crate) fn fill(&mut self, mut data: &[u8]) {
        let (buffers, index, offset) = match self {
            Self::Buffers(buffers, index, offset) => (buffers, index, offset),
            Self::Writer(writer) => return writer.put_slice(data),
        };
        while let Some(buffer) = buffers.get_mut(*index) {
            let space = &mut buffer[*offset..];
            let (front, rest) = data.split_at(data.len().min(space.len()));
            space[..front.len()].copy_from_slice(front);
            if rest.is_empty() {
                *offset += front.len();
                return;
            }
            (data, *index, *offset) = (rest, *index + 1, 0);
        }
    }
}
