//! Received packets, copied out of their slots and waiting to be read.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};

/// Small packets share an allocation of this size, which is reused once they are all dropped.
const ARENA: usize = 4096;

#[derive(Default)]
pub(crate) struct Inbox {
    arena: BytesMut,
    /// Each holds a credit, which bounds their number.
    pub(crate) packets: VecDeque<Bytes>,
    /// The frames left in the packet being read.
    pub(crate) current: Bytes,
}

impl Inbox {
    #[inline]
    pub(crate) fn push(&mut self, frames: &[u8]) {
        if !self.arena.try_reclaim(frames.len()) {
            self.arena = BytesMut::with_capacity(frames.len().max(ARENA));
        }
        self.arena.extend_from_slice(frames);
        self.packets.push_back(self.arena.split().freeze());
    }
}
