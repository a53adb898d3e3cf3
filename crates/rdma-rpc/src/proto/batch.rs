//! Messages of a stream that share one transfer, each after its size.
//!
//! A transfer costs as much as copying some 100 KiB. So a message too large for a frame, and too small to pay for
//! a transfer, joins a batch if it comes close behind another. A batch never waits to be filled: it is the last
//! record in its call's queue, and takes messages only until the connection gets round to it.
//!
//! Its reader gets a copy of each, so that a message which is kept does not keep the others.

use bytes::BufMut;

use crate::{
    Status,
    body::Payload,
    memory::{Buffer, BufferPool, BufferWriter},
};

/// The bytes of each message's size.
pub(super) const PREFIX: usize = 4;
const LARGEST: usize = 256 << 10;

/// One that is being filled.
pub(super) struct Batch {
    writer: BufferWriter,
    /// It has no room for another message like its last.
    is_full: bool,
}

impl Batch {
    /// For messages of about `len` bytes, and up to `most` in all.
    pub(super) fn new(len: usize, most: usize) -> Result<Self, Status> {
        let writer = BufferPool::global().writer(most.min(LARGEST).max(PREFIX + len))?;
        let is_full = false;
        Ok(Self { writer, is_full })
    }

    pub(super) fn capacity(&self) -> usize {
        self.writer.capacity()
    }

    pub(super) fn is_full(&self) -> bool {
        self.is_full
    }

    pub(super) fn has_room_for(&self, len: usize) -> bool {
        PREFIX + len <= self.writer.remaining_mut()
    }

    /// It has room. After an error it is as it was.
    pub(super) fn append(&mut self, payload: Payload) -> Result<(), Status> {
        let (before, len) = (self.writer.len(), payload.len());
        self.writer.put_u32_le(len as u32);
        let appended = payload.append_to(&mut self.writer);
        appended.inspect_err(|_| self.writer.truncate(before))?;
        self.is_full = !self.has_room_for(len);
        Ok(())
    }

    pub(super) fn finish(self) -> Buffer {
        self.writer.finish()
    }
}

/// The first message, and the others.
pub(super) fn split(batch: &[u8]) -> Option<(&[u8], &[u8])> {
    let (size, rest) = batch.split_first_chunk::<PREFIX>()?;
    rest.split_at_checked(u32::from_le_bytes(*size) as usize)
}

/// Fails unless `batch` is whole messages, of which none is over `limit`.
pub(super) fn check(mut batch: &[u8], limit: usize) -> Result<(), Status> {
    while !batch.is_empty() {
        let message;
        (message, batch) =
            split(batch).ok_or_else(|| Status::internal("a batch of messages is cut short"))?;
        let len = message.len();
        if len > limit {
            return Err(Status::over_limit("a message", len, "max_message", limit));
        }
    }
    Ok(())
}
