//! The registered memory through which a link copies segments that cannot be sent as they are.
//!
//! A transfer is offered in pieces only once this memory is in hand.

use std::{
    sync::Arc,
    task::{Poll, Waker, ready},
};

use crate::memory::{Buffer, BufferPool, Device, Slot, copy_reason::CopyReason};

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
        waker: &Waker,
        device: &Arc<Device>,
    ) -> Poll<Result<(), CopyReason>> {
        if let Self::None = self {
            let block = BufferPool::global().take(SLOTS * SLOT_SIZE);
            *self = Self::Registering(block.map_err(|_| CopyReason::RegistrationRefused)?.0);
        }
        if let Self::Registering(block) = self {
            let key = ready!(device.poll_key_of(waker, block));
            let block = block.split_to(usize::MAX);
            *self = Self::None;
            *self = Self::Ready(Slot::cut(block, &key?, SLOT_SIZE));
        }
        Poll::Ready(Ok(()))
    }

    /// A slot, unless every one is being sent.
    pub(super) fn take(&mut self) -> Option<Slot> {
        match self {
            Self::Ready(free) => free.pop(),
            _ => None,
        }
    }

    pub(super) fn put_back(&mut self, slot: Slot) {
        if let Self::Ready(free) = self {
            free.push(slot);
        }
    }
}
