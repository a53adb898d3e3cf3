//! What a fabric provides for registering memory.

use std::{any::Any, ptr::NonNull, sync::Arc};

use super::{DmaBuf, budget::Charge, stable::Memory};
use crate::Error;

/// A fabric's proof that some memory is registered. Dropping the last clone deregisters it.
pub(crate) type Key = Arc<dyn Any + Send + Sync>;

pub(crate) type Job = Box<dyn FnOnce() + Send>;

/// Keeps memory allocated, and charged to the budget, for as long as it is registered.
pub(crate) struct Pinned {
    pub(super) memory: Arc<Memory>,
    pub(super) _charge: Charge,
}

impl Pinned {
    /// The range to register. It is stable while `self` lives, but not ours to read or write.
    pub(crate) fn range(&self) -> NonNull<[u8]> {
        self.memory.bytes()
    }

    /// For device memory: what to register, under the addresses of [`range`](Self::range).
    pub(crate) fn dma_buf(&self) -> Option<&DmaBuf> {
        self.memory.copier.as_ref()?.dma_buf.as_ref().ok()
    }

    /// Whether the card may receive into it.
    pub(crate) fn is_writable(&self) -> bool {
        self.memory.is_writable
    }
}

/// A fabric's way to register memory: its protection domain.
///
/// A fabric with no call that blocks runs jobs at once, which keeps a simulation repeatable.
pub(crate) trait Registrar: Send + Sync {
    /// Registers for local access only. The key must hold `pinned` until it has deregistered.
    ///
    /// Within a job, dropping a key deregisters at once, because eviction needs the budget back.
    fn register(&self, pinned: Pinned) -> Result<Key, Error>;

    /// Runs a registration of any size off the async runtime.
    fn offload(&self, job: Job) {
        job();
    }

    /// Runs a step of making a connection off the async runtime, and not behind registrations.
    fn offload_setup(&self, job: Job) {
        job();
    }
}

/// For a fabric that can use any memory.
pub(crate) struct Unregistered;

impl Registrar for Unregistered {
    fn register(&self, pinned: Pinned) -> Result<Key, Error> {
        Ok(Arc::new(pinned))
    }
}
