//! Registered memory.

use std::fmt;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use super::{ProtectionDomain, StableMemory};
use crate::blocking::{self, BlockingPool, Deferred};
use crate::error::{check, created, in_range};
use crate::{Error, Result, sys};

/// Unpinning more than this takes long enough to be kept off the caller's thread.
const LARGE: usize = 16 << 20;

/// `RLIMIT_MEMLOCK` in bytes, or `None` if there is no limit.
fn locked_memory_limit() -> Option<u64> {
    rustix::process::getrlimit(rustix::process::Resource::Memlock).current
}

/// What this host's card may do with a [`MemoryRegion`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LocalAccess {
    /// Send from it.
    Read,
    /// Send from it and receive into it.
    ReadWrite,
}

/// An `ibv_mr` and what it depends on.
pub(super) struct Registration {
    raw: *mut sys::ibv_mr,
    pub(super) start: usize,
    len: usize,
    local_key: u32,
    pub(super) remote_key: u32,
    writable: bool,
    owner: Option<Box<dyn StableMemory>>,
    domain: ProtectionDomain,
}

// SAFETY: the pointer is used only to deregister, which any thread may do.
unsafe impl Send for Registration {}
// SAFETY: shared references reach only plain fields.
unsafe impl Sync for Registration {}

impl Registration {
    /// # Safety
    ///
    /// If `access` lets peers in, the memory is only ever used through atomics.
    pub(super) unsafe fn new(
        domain: &ProtectionDomain,
        owner: Box<dyn StableMemory>,
        access: sys::ibv_access_flags,
        dma_buf: Option<(BorrowedFd<'_>, u64)>,
    ) -> Result<Self> {
        let device = domain.device();
        device.present()?;
        let range = owner.range();
        let (start, len) = (range.cast::<u8>().cast_mut(), range.len());
        let max = usize::try_from(device.limits().max_region_len).unwrap_or(usize::MAX);
        in_range("the length of a memory region", len, 1..=max)?;
        let register = |flags: u32| match dma_buf {
            // SAFETY: the domain is live, and `owner` keeps the range mapped until deregistration.
            None => created("ibv_reg_mr", || unsafe {
                sys::ibv_reg_mr(domain.raw(), start.cast(), len, flags as _)
            }),
            Some((descriptor, offset)) => {
                let name = "ibv_reg_dmabuf_mr";
                let register = sys::reg_dmabuf_mr().ok_or(Error::LibraryTooOld(name))?;
                let (iova, descriptor) = (start.addr() as u64, descriptor.as_raw_fd());
                // SAFETY: the domain and the descriptor are live. The kernel keeps the dma-buf from here on.
                created(name, || unsafe {
                    register(domain.raw(), offset, len, iova, descriptor, flags as _)
                })
            }
        };
        let raw = register(access.0).or_else(|error| match error {
            // An old libibverbs passes the flag on to a kernel that may not know it.
            Error::Os {
                errno: libc::EINVAL,
                ..
            } if access.0 & sys::ACCESS_RELAXED_ORDERING != 0 => {
                register(access.0 & !sys::ACCESS_RELAXED_ORDERING)
            }
            error => Err(error),
        });
        let raw = raw.map_err(|error| match (error, locked_memory_limit()) {
            _ if device.is_removed() => device.removed(),
            (
                Error::Os {
                    errno: libc::ENOMEM | libc::EPERM,
                    ..
                },
                Some(limit),
            ) if dma_buf.is_none() => Error::LockedMemory { wanted: len, limit },
            (error, _) => error,
        })?;
        // SAFETY: the region has just been created.
        let (local_key, remote_key) = unsafe { ((*raw).lkey, (*raw).rkey) };
        Ok(Self {
            raw,
            start: start.expose_provenance(),
            len,
            local_key,
            remote_key,
            writable: access.0 & sys::ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0 != 0,
            owner: Some(owner),
            domain: domain.clone(),
        })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: posted requests hold the region alive, so none is left.
        let result = check("ibv_dereg_mr", unsafe { sys::ibv_dereg_mr(self.raw) });
        // A removed device refuses the call, and cannot reach the memory either.
        if let Err(error) = result
            && !self.domain.device().is_removed()
        {
            tracing::warn!(%error, len = self.len, "leaking memory that the card may still reach");
            std::mem::forget((self.owner.take(), self.domain.clone()));
        }
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} bytes at {:#x} on {}",
            self.len,
            self.start,
            self.domain.device().name()
        )
    }
}

/// Memory that this host's card may use and no peer can name. Clones are cheap.
///
/// A region keeps its memory allocated but gives no access to it. It is deregistered, and then its
/// owner dropped, once the last clone and the last request that uses it are gone.
#[derive(Clone)]
pub struct MemoryRegion(Arc<Deferred<Registration>>);

impl ProtectionDomain {
    /// Registers the memory that `owner` keeps alive. This pins every page, which takes time: for
    /// megabytes, prefer [`register_async`](Self::register_async).
    ///
    /// Borrowed memory cannot be registered:
    ///
    /// ```compile_fail,E0277
    /// # use rdma_core_rs::{LocalAccess, ProtectionDomain};
    /// fn register(domain: &ProtectionDomain, bytes: &[u8]) {
    ///     domain.register(bytes, LocalAccess::Read);
    /// }
    /// ```
    pub fn register(&self, owner: impl StableMemory, access: LocalAccess) -> Result<MemoryRegion> {
        self.register_local(Box::new(owner), access, None)
    }

    /// Registers a dma-buf, such as a GPU's memory, from `offset` on. Requests name its bytes by the addresses
    /// that `owner` keeps, which are never followed, and must begin as far into a page as `offset` does.
    ///
    /// It needs Linux 5.12 and a provider that has it, as mlx5, irdma and bnxt_re do. rxe and siw give `EOPNOTSUPP`.
    ///
    /// # Safety
    ///
    /// The CPU copies inline sends, and on mlx5 any message of up to 64 B that is received. So the region is used for
    /// no inline send, and for none of the first 64 B of a receive.
    pub unsafe fn register_dma_buf(
        &self,
        owner: impl StableMemory,
        descriptor: BorrowedFd<'_>,
        offset: u64,
        access: LocalAccess,
    ) -> Result<MemoryRegion> {
        self.register_local(Box::new(owner), access, Some((descriptor, offset)))
    }

    fn register_local(
        &self,
        owner: Box<dyn StableMemory>,
        access: LocalAccess,
        dma_buf: Option<(BorrowedFd<'_>, u64)>,
    ) -> Result<MemoryRegion> {
        let flags = match access {
            LocalAccess::Read => sys::ibv_access_flags(0),
            LocalAccess::ReadWrite => sys::ibv_access_flags::IBV_ACCESS_LOCAL_WRITE,
        };
        // The card may then write a message's bytes in any order, which is faster on some hosts. A
        // completion still means that all have landed, and nothing sees a buffer before that.
        let flags = flags | sys::ibv_access_flags(sys::ACCESS_RELAXED_ORDERING);
        // SAFETY: these flags let no peer in.
        let registration = unsafe { Registration::new(self, owner, flags, dma_buf) }?;
        let pool = (registration.len > LARGE).then_some(BlockingPool::Memory);
        Ok(MemoryRegion(Arc::new(Deferred::new(registration, pool))))
    }

    /// Like [`register`](Self::register), on one of this crate's threads.
    ///
    /// If the future is dropped, the registration is undone and `owner` is dropped.
    pub async fn register_async(
        &self,
        owner: impl StableMemory,
        access: LocalAccess,
    ) -> Result<MemoryRegion> {
        let domain = self.clone();
        blocking::run(BlockingPool::Memory, move || domain.register(owner, access)).await
    }
}

impl MemoryRegion {
    /// The domain that the region is registered in.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.0.domain
    }

    /// The registered addresses.
    pub fn range(&self) -> *const [u8] {
        std::ptr::slice_from_raw_parts(std::ptr::with_exposed_provenance(self.0.start), self.0.len)
    }

    /// What [`segment`](Self::segment) reads.
    pub(crate) fn registration(&self) -> &impl Sized {
        &**self.0
    }

    /// Describes `range` to the card, if a queue pair in `domain` may use it.
    #[inline]
    pub(crate) fn segment(
        &self,
        domain: &ProtectionDomain,
        range: *const [u8],
        write: bool,
    ) -> Result<sys::ibv_sge> {
        let start = range.cast::<u8>().expose_provenance();
        let lkey = self.key_for(domain, start, range.len(), write)?;
        in_range("the length of a buffer", range.len(), 0..=i32::MAX as usize)?;
        Ok(sys::ibv_sge {
            addr: start as u64,
            length: range.len() as u32,
            lkey,
        })
    }

    #[inline(always)]
    pub(crate) fn local_key(&self) -> u32 {
        self.0.local_key
    }

    /// The local key, if the card may use these bytes so.
    #[inline(always)]
    pub(crate) fn key_for(
        &self,
        domain: &ProtectionDomain,
        start: usize,
        len: usize,
        write: bool,
    ) -> Result<u32> {
        let region: &Registration = &self.0;
        if region.domain != *domain {
            return Err(Error::Invalid(
                "the memory region belongs to another protection domain",
            ));
        }
        if !contains(region.start, region.len, start, len) {
            return Err(Error::Invalid(
                "the buffer does not lie within the memory region",
            ));
        }
        if write && !region.writable {
            return Err(Error::Invalid(
                "the memory region was registered for reading only",
            ));
        }
        Ok(region.local_key)
    }
}

#[inline(always)]
fn contains(start: usize, len: usize, inner_start: usize, inner_len: usize) -> bool {
    let room = inner_start
        .checked_sub(start)
        .and_then(|offset| len.checked_sub(offset));
    room.is_some_and(|room| inner_len <= room)
}

impl fmt::Debug for MemoryRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MemoryRegion").field(&**self.0).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::contains;

    #[test]
    fn containment_is_exact_and_does_not_overflow() {
        assert!(contains(100, 10, 100, 10));
        assert!(contains(100, 10, 109, 1));
        assert!(!contains(100, 10, 99, 2));
        assert!(!contains(100, 10, 109, 2));
        assert!(!contains(100, 10, 111, 0));
        assert!(!contains(100, 10, 105, usize::MAX));
    }
}
