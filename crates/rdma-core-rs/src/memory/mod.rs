//! Protection domains, memory regions and the buffers that queue pairs hold.

mod chunk;
mod region;
mod remote;

use std::sync::Arc;

pub use chunk::Chunk;
pub use region::{LocalAccess, MemoryRegion};
pub use remote::{RemoteAccess, RemoteAddress, RemoteRegion};

use crate::error::created;
use crate::{Device, Result, sys};

/// A value that keeps a range of memory allocated, so that it can be registered.
///
/// Registering grants no right to use the memory: that comes with each [`SendBuffer`] and
/// [`RecvBuffer`] that lies within it.
///
/// # Safety
///
/// The range stays mapped to the same pages until the value is dropped, even if the value moves.
pub unsafe trait StableMemory: Send + Sync + 'static {
    /// The memory.
    fn range(&self) -> *const [u8];
}

// SAFETY: the inner value lives for at least as long as this handle.
unsafe impl<T: StableMemory> StableMemory for Arc<T> {
    fn range(&self) -> *const [u8] {
        T::range(self)
    }
}

/// An owned buffer that the card reads, for a SEND or WRITE.
///
/// # Safety
///
/// The bytes stay at the same address, unchanged, until the value is next used or dropped, even if
/// the value moves.
pub unsafe trait SendBuffer: Send + 'static {
    /// The bytes to send.
    fn bytes(&self) -> &[u8];
}

/// An owned buffer that the card writes, for a receive or READ.
///
/// # Safety
///
/// The range stays valid for writing any bytes, and nothing else reads or writes it, until the
/// value is next used or dropped, even if the value moves.
pub unsafe trait RecvBuffer: Send + 'static {
    /// The memory to fill. It need not be initialised.
    fn space(&mut self) -> *mut [u8];
}

/// A group of queue pairs and the memory that they may use. Clones are cheap and equal.
#[derive(Clone, Debug)]
pub struct ProtectionDomain(Arc<Domain>);

#[derive(Debug)]
struct Domain {
    raw: *mut sys::ibv_pd,
    device: Device,
}

// SAFETY: verbs on a protection domain are thread-safe.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl ProtectionDomain {
    /// Allocates a domain on `device`.
    pub fn new(device: &Device) -> Result<Self> {
        device.present()?;
        // SAFETY: the context is open.
        let raw = created("ibv_alloc_pd", || unsafe {
            sys::ibv_alloc_pd(device.raw())
        })?;
        Ok(Self(Arc::new(Domain {
            raw,
            device: device.clone(),
        })))
    }

    /// The device that the domain is on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn raw(&self) -> *mut sys::ibv_pd {
        self.0.raw
    }
}

impl PartialEq for ProtectionDomain {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for ProtectionDomain {}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: regions and queue pairs hold the domain alive, so none is left.
        unsafe { sys::ibv_dealloc_pd(self.raw) };
    }
}
