//! The registered memory through which a link copies segments that cannot be sent as they are.
//!
//! A transfer is offered only once this memory is in hand, because a piece that the peer has asked
//! for has to be sent.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;

use super::{CopyReason, queue_pair::poll_key};
use crate::memory::{Buffer, BufferPool, Device, Slot};

/// The largest staged piece. A few fit a core's cache, and one is copied while others are on the wire.
pub(super) const SLOT_SIZE: usize = 128 << 10;
const SLOTS: usize = 4;

#[derive(Default)]
pub(super) enum Staging {
    #[default]
    None,
    Registering(Buffer),
    /// With the slots that are not being sent.
    Ready(Vec<Slot>),
}

impl Staging {
    pub(super) fn poll_ready(
        &mut self,
        cx: &Context<'_>,
        device: &Arc<Device>,
    ) -> Poll<Result<(), CopyReason>> {
        if let Self::None = self {
            let block = BufferPool::global().take(SLOTS * SLOT_SIZE);
            *self = Self::Registering(block.map_err(|_| CopyReason::RegistrationRefused)?.0);
        }
        if let Self::Registering(block) = self {
            let key = ready!(poll_key(device, cx, block));
            let block = block.split_to(usize::MAX);
            *self = Self::None;
            *self = Self::Ready(Slot::cut(block, &key?, SLOT_SIZE));
        }
        Poll::Ready(Ok(()))
    }

    /// A slot that begins with all of `parts`, unless every slot is being sent.
    pub(super) fn fill(&mut self, parts: &[Bytes]) -> Option<Slot> {
        let Self::Ready(free) = self else {
            return None;
        };
        let (mut slot, mut len) = (free.pop()?, 0);
        for part in parts {
            slot.buffer[len..len + part.len()].copy_from_slice(part);
            len += part.len();
        }
        Some(slot)
    }

    pub(super) fn put_back(&mut self, slot: Slot) {
        if let Self::Ready(free) = self {
            free.push(slot);
        }
    }
}
