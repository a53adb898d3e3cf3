//! Memory at a stable address, and the directory that finds it from any slice of it.

#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    ptr::NonNull,
    sync::{Arc, Mutex, Weak, atomic::AtomicUsize},
};

use super::Device;
use crate::{foreign::drop_contained, sync::lock};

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
