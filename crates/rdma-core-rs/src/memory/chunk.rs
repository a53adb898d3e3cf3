//! Ready-made buffers, for users who have no allocator of their own.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::{null_mut, slice_from_raw_parts, slice_from_raw_parts_mut};
use std::sync::Arc;

use super::{LocalAccess, MemoryRegion, ProtectionDomain, RecvBuffer, SendBuffer, StableMemory};
use crate::error::in_range;
use crate::{Error, Result};

/// Zeroed, page-aligned memory.
pub(super) struct Pages {
    pub(super) start: *mut u8,
    pub(super) len: usize,
}

// SAFETY: the type only owns the mapping; its users arrange access.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    pub(super) fn new(len: usize) -> Result<Arc<Self>> {
        in_range(
            "the length of a memory region",
            len,
            1..=isize::MAX as usize,
        )?;
        let (access, kind) = (
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
        );
        // SAFETY: a new anonymous mapping overlaps nothing.
        let start = unsafe { libc::mmap(null_mut(), len, access, kind, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(Error::last("mmap"));
        }
        Ok(Arc::new(Self {
            start: start.cast(),
            len,
        }))
    }
}

// SAFETY: the mapping lasts until the value is dropped.
unsafe impl StableMemory for Pages {
    fn range(&self) -> *const [u8] {
        slice_from_raw_parts(self.start, self.len)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and every user of it holds this value alive.
        unsafe { libc::munmap(self.start.cast(), self.len) };
    }
}

/// An exclusive part of a region made by [`ProtectionDomain::allocate`].
///
/// It derefs to its first [`set_len`](Self::set_len) bytes, at first all of them. Those are what
/// is sent, and what a receive may fill.
pub struct Chunk {
    pages: Arc<Pages>,
    offset: usize,
    len: usize,
    capacity: usize,
}

impl ProtectionDomain {
    /// Allocates and registers `count` zeroed buffers of `size` bytes, as one region.
    pub fn allocate(&self, count: usize, size: usize) -> Result<(MemoryRegion, Vec<Chunk>)> {
        let pages = Pages::new(count.saturating_mul(size))?;
        let region = self.register(pages.clone(), LocalAccess::ReadWrite)?;
        let chunk = |index| Chunk {
            pages: pages.clone(),
            offset: index * size,
            len: size,
            capacity: size,
        };
        Ok((region, (0..count).map(chunk).collect()))
    }
}

impl Chunk {
    /// The size that the chunk was allocated with.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Sets how many bytes are in use, without changing any.
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        in_range("the length of a chunk", len, 0..=self.capacity)?;
        self.len = len;
        Ok(())
    }

    fn raw(&self) -> *mut [u8] {
        slice_from_raw_parts_mut(self.pages.start.wrapping_add(self.offset), self.len)
    }
}

impl Deref for Chunk {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is initialised, and belongs to this chunk alone.
        unsafe { &*self.raw() }
    }
}

impl DerefMut for Chunk {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the range is initialised, and belongs to this chunk alone.
        unsafe { &mut *self.raw() }
    }
}

// SAFETY: the bytes are in the mapping, not the value, and only this chunk reaches them.
unsafe impl SendBuffer for Chunk {
    fn bytes(&self) -> &[u8] {
        self
    }
}

// SAFETY: as above.
unsafe impl RecvBuffer for Chunk {
    fn space(&mut self) -> *mut [u8] {
        self.raw()
    }
}

impl fmt::Debug for Chunk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chunk")
            .field("len", &self.len)
            .field("capacity", &self.capacity)
            .finish()
    }
}
