//! Buffers that are filled by copying, from front to back.

use crate::memory::Buffer;

/// Filling drops no buffer, so that it can be done under a lock.
pub(crate) struct Destination {
    buffers: Vec<Buffer>,
    /// Where the next byte goes.
    index: usize,
    offset: usize,
}

impl Destination {
    pub(crate) fn new(buffers: Vec<Buffer>) -> Self {
        let (index, offset) = (0, 0);
        Self {
            buffers,
            index,
            offset,
        }
    }

    pub(crate) fn fill(&mut self, mut data: &[u8]) {
        while let Some(buffer) = self.buffers.get_mut(self.index) {
            let space = &mut buffer[self.offset..];
            let (front, rest) = data.split_at(data.len().min(space.len()));
            space[..front.len()].copy_from_slice(front);
            if rest.is_empty() {
                self.offset += front.len();
                return;
            }
            (data, self.index, self.offset) = (rest, self.index + 1, 0);
        }
    }
}
