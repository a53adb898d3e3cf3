//! Memory at a stable address, and the directory that finds it from any slice of it.

#![allow(unsafe_code)]

use std::{
    alloc::{Layout, alloc_zeroed},
    collections::BTreeMap,
    ptr::NonNull,
    sync::{Arc, Mutex, Weak, atomic::AtomicUsize},
};

use super::{ALIGNMENT, Device};
use crate::{Error, ErrorKind, foreign::drop_contained, sync::lock};

type Owner = dyn AsMut<[u8]> + Send;

/// Bytes that stay where they are until this value is dropped.
///
/// It gives no access to them: [`Buffer`](super::Buffer)s share that right out.
pub(super) struct Memory {
    bytes: NonNull<[u8]>,
    /// Kept raw, because moving a `Box` would assert that nothing points into it.
    owner: NonNull<Owner>,
}

// SAFETY: the owner is `Send`, and nothing touches it between `new` and `drop`.
unsafe impl Send for Memory {}
// SAFETY: a shared reference gives out only an address and a length.
unsafe impl Sync for Memory {}

impl Memory {
    pub(super) fn new(owner: Box<Owner>) -> Self {
        let mut owner = NonNull::from(Box::leak(owner));
        // SAFETY: the pointer is fresh from a box, and this borrow is the only one until `drop`.
        let bytes = NonNull::from(unsafe { owner.as_mut() }.as_mut());
        Self { bytes, owner }
    }

    /// Zeroed, aligned pages, which the system supplies only as they are touched.
    pub(super) fn pages(len: usize) -> Result<Self, Error> {
        let refused = || Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {len} B"));
        let size = len.checked_add(ALIGNMENT).ok_or_else(refused)?;
        // Asking the allocator for the alignment would make it write every page.
        let layout = Layout::array::<u8>(size).map_err(|_| refused())?;
        // SAFETY: the layout's size is at least ALIGNMENT, so not zero.
        let start = NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or_else(refused)?;
        // SAFETY: the global allocator returned `size` initialised bytes with this layout.
        let vec = unsafe { Vec::from_raw_parts(start.as_ptr(), size, size) };
        let memory = Self::new(Box::new(Aligned { vec, len }));
        #[cfg(all(target_os = "linux", not(miri)))]
        memory.advise_huge_pages();
        Ok(memory)
    }

    /// Huge pages are quicker to pin, and a card needs fewer translations for them. The advice has
    /// to come before the pages are touched, and a kernel that does not take it loses nothing.
    #[cfg(all(target_os = "linux", not(miri)))]
    fn advise_huge_pages(&self) {
        const HUGE_PAGE: usize = 2 << 20;
        let skip = self.bytes.addr().get().wrapping_neg() % HUGE_PAGE;
        let len = self.bytes.len().saturating_sub(skip) / HUGE_PAGE * HUGE_PAGE;
        if len > 0 {
            // SAFETY: the range lies within our bytes, and the advice changes none of them.
            unsafe {
                libc::madvise(
                    self.bytes.byte_add(skip).as_ptr().cast(),
                    len,
                    libc::MADV_HUGEPAGE,
                )
            };
        }
    }

    pub(super) fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: `new` leaked this box, and every buffer that borrowed from it is gone.
        drop_contained(unsafe { Box::from_raw(self.owner.as_ptr()) });
    }
}

struct Aligned {
    vec: Vec<u8>,
    len: usize,
}

impl AsMut<[u8]> for Aligned {
    fn as_mut(&mut self) -> &mut [u8] {
        let skip = self.vec.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        &mut self.vec[skip..skip + self.len]
    }
}

/// The unit of registration. Dropping it withdraws it from every device.
pub(super) struct Region {
    pub(super) memory: Arc<Memory>,
    devices: Mutex<Vec<Weak<Device>>>,
    listed: bool,
    /// The arenas in it. While there is any, its registrations, which share this, are not evicted.
    pub(super) arenas: Arc<AtomicUsize>,
}

/// Every live region, by its first address.
static DIRECTORY: Mutex<BTreeMap<usize, Weak<Region>>> = Mutex::new(BTreeMap::new());

impl Region {
    pub(super) fn new(memory: Memory) -> Arc<Self> {
        let (start, len) = (memory.bytes.addr().get(), memory.bytes.len());
        let region = Arc::new(Self {
            memory: Arc::new(memory),
            devices: Mutex::default(),
            arenas: Arc::default(),
            // Memory that wraps a buffer is served by that buffer's region.
            listed: len > 0 && Self::covering(start, len).is_none(),
        });
        if region.listed {
            lock(&DIRECTORY).insert(region.address(), Arc::downgrade(&region));
        }
        region
    }

    /// The region that holds all of `bytes`, if any does.
    pub(super) fn containing(bytes: &[u8]) -> Option<Arc<Self>> {
        Self::covering(bytes.as_ptr().addr(), bytes.len())
    }

    fn covering(start: usize, len: usize) -> Option<Arc<Self>> {
        let nearest = lock(&DIRECTORY).range(..=start).next_back()?.1.clone();
        nearest
            .upgrade()
            .filter(|region| start + len <= region.address() + region.len())
    }

    pub(super) fn address(&self) -> usize {
        self.memory.bytes.addr().get()
    }

    pub(super) fn len(&self) -> usize {
        self.memory.bytes.len()
    }

    pub(super) fn note_device(&self, device: &Arc<Device>) {
        let mut devices = lock(&self.devices);
        devices.retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(device));
        devices.push(Arc::downgrade(device));
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.listed {
            lock(&DIRECTORY).remove(&self.address());
        }
        for device in lock(&self.devices).iter().filter_map(Weak::upgrade) {
            device.forget(self.address());
        }
    }
}
