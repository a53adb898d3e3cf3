//! Memory that peers may READ and WRITE.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;

use super::ProtectionDomain;
use super::chunk::Pages;
use super::region::Registration;
use crate::Result;
use crate::sys::ibv_access_flags as Flags;

/// What peers may do with a [`RemoteRegion`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RemoteAccess {
    /// READ from it.
    Read,
    /// WRITE to it.
    Write,
    /// Both.
    ReadWrite,
}

/// A place in a peer's memory: the target of a READ or WRITE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteAddress {
    /// The address of the first byte, in the peer's process.
    pub address: u64,
    /// The key of the peer's region.
    pub key: u32,
}

/// Memory open to the peer of **every** queue pair in its protection domain, until it is dropped.
///
/// A peer acts at any time and without notice, so the bytes are atomics and never a `[u8]`:
///
/// ```compile_fail,E0308
/// fn peek(region: &rdma_core_rs::RemoteRegion) -> &[u8] {
///     region.bytes()
/// }
/// ```
pub struct RemoteRegion {
    registration: Registration,
    pages: Arc<Pages>,
}

impl ProtectionDomain {
    /// Allocates `len` zeroed bytes and opens them to peers.
    pub fn allocate_remote(&self, len: usize, access: RemoteAccess) -> Result<RemoteRegion> {
        let write = Flags::IBV_ACCESS_REMOTE_WRITE | Flags::IBV_ACCESS_LOCAL_WRITE;
        let flags = match access {
            RemoteAccess::Read => Flags::IBV_ACCESS_REMOTE_READ,
            RemoteAccess::Write => write,
            RemoteAccess::ReadWrite => write | Flags::IBV_ACCESS_REMOTE_READ,
        };
        let pages = Pages::new(len)?;
        // A page never written is the shared zero page, which a read-only registration on an older
        // kernel would pin in place of ours.
        // SAFETY: the mapping is `len` bytes long, and nothing else has it yet.
        unsafe { pages.start.write_bytes(0, len) };
        // SAFETY: from here on the memory is reached only through `bytes`.
        let registration =
            unsafe { Registration::new(self, Box::new(pages.clone()), flags, None) }?;
        Ok(RemoteRegion {
            registration,
            pages,
        })
    }
}

impl RemoteRegion {
    /// What a peer needs to reach the first byte.
    pub fn address(&self) -> RemoteAddress {
        RemoteAddress {
            address: self.registration.start as u64,
            key: self.registration.remote_key,
        }
    }

    /// The memory. A peer's WRITE is complete here once a SEND that followed it has been received.
    pub fn bytes(&self) -> &[AtomicU8] {
        // SAFETY: the mapping is initialised and lives as long as `self`, and atomics may change
        // under a shared reference.
        unsafe { std::slice::from_raw_parts(self.pages.start.cast(), self.pages.len) }
    }
}

impl fmt::Debug for RemoteRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RemoteRegion")
            .field(&self.registration)
            .finish()
    }
}
