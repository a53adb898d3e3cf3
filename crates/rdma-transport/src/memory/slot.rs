//! A buffer that is ready to be posted.

use std::sync::Weak;

use super::{Buffer, Key};
use crate::memory::slot_pool::SlotPool;

/// A buffer with the key that covers it.
pub(crate) struct Slot {
    pub(crate) buffer: Buffer,
    pub(crate) key: Key,
    /// The pool that it returns to when it is dropped, as with a queue pair that is destroyed.
    pub(crate) home: Weak<SlotPool>,
}

impl Slot {
    pub(crate) fn new(buffer: Buffer, key: Key) -> Self {
        let home = Weak::new();
        Self { buffer, key, home }
    }

    /// Cuts a block into slots of `size`. It returns to its pool with the last of them.
    pub(crate) fn cut(mut block: Buffer, key: &Key, size: usize) -> Vec<Self> {
        let count = block.len() / size;
        let next = |_| Self::new(block.split_to(size), key.clone());
        (0..count).map(next).collect()
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(pool) = self.home.upgrade() {
            pool.put(Self {
                buffer: self.buffer.split_to(usize::MAX),
                key: self.key.clone(),
                home: self.home.clone(),
            });
        }
    }
}
