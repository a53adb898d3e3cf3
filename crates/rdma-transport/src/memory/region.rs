//! Regions, and the directory that finds one from any slice of it.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use super::{Device, stable::Memory};
use crate::{Error, ErrorKind, sync::lock};

/// The unit of registration. Dropping it withdraws it from every device.
pub(super) struct Region {
    pub(super) memory: Arc<Memory>,
    devices: Mutex<Vec<Weak<Device>>>,
    listed: bool,
    /// The arenas in it. While there is any, its registrations, which share this, are not evicted.
    pub(super) arenas: Arc<AtomicUsize>,
}

/// Every live region by its first address, with its end. None overlaps another.
static DIRECTORY: Mutex<BTreeMap<usize, (usize, Weak<Region>)>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// The entries of the last two arenas that this thread has found there. Every transfer looks its memory up, and
    /// all threads share that lock.
    static RECENT: RefCell<[(Range<usize>, Weak<Region>); 2]> = RefCell::default();
}

impl Region {
    /// Memory that wraps a buffer is served by that buffer's region, and is not listed itself.
    pub(super) fn new(memory: Memory) -> Arc<Self> {
        let Range { start, end } = memory.addresses();
        loop {
            let mut directory = lock(&DIRECTORY);
            let nearest = directory.range(..end).next_back();
            let other = nearest.filter(|(_, (other_end, _))| *other_end > start);
            // Read-only bytes can be shared with a region that is just being dropped.
            if other.is_some_and(|(_, (_, region))| region.strong_count() == 0) {
                drop(directory);
                std::thread::yield_now();
                continue;
            }
            let region = Arc::new(Self {
                memory: Arc::new(memory),
                devices: Mutex::default(),
                arenas: Arc::default(),
                listed: start < end && other.is_none(),
            });
            if region.listed {
                directory.insert(start, (end, Arc::downgrade(&region)));
            }
            return region;
        }
    }

    /// The region under which this one's memory is registered: itself, or the one that it lies in.
    pub(super) fn registered_as(&self) -> Result<Arc<Self>, Error> {
        Self::containing(self.memory.bytes().as_ptr()).ok_or_else(|| {
            let text = "the memory overlaps another arena's, and does not lie within it: \
                        register the whole once, and take slices of that";
            Error::new(ErrorKind::InvalidInput, text)
        })
    }

    /// The region that holds all of `bytes`, if any does.
    pub(super) fn containing(bytes: *const [u8]) -> Option<Arc<Self>> {
        let (start, end) = (bytes.addr(), bytes.addr() + bytes.len());
        let recent = RECENT.try_with(|recent| {
            let holds = |it: &&(Range<usize>, _)| it.0.contains(&start) && end <= it.0.end;
            recent.borrow().iter().find(holds)?.1.upgrade()
        });
        if let Ok(found @ Some(_)) = recent {
            return found;
        }
        let directory = lock(&DIRECTORY);
        let (_, (own_end, region)) = directory.range(..=start).next_back()?;
        let region = (end <= *own_end).then(|| region.upgrade())??;
        drop(directory);
        if region.has_arena() {
            let _ = RECENT.try_with(|recent| {
                let recent = &mut *recent.borrow_mut();
                recent.swap(0, 1);
                recent[0] = (region.memory.addresses(), Arc::downgrade(&region));
            });
        }
        Some(region)
    }

    pub(super) fn has_arena(&self) -> bool {
        self.arenas.load(Relaxed) > 0
    }

    pub(super) fn address(&self) -> usize {
        self.memory.bytes().addr().get()
    }

    pub(super) fn len(&self) -> usize {
        self.memory.bytes().len()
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
            for device in lock(&self.devices).iter().filter_map(Weak::upgrade) {
                device.forget(self.address());
            }
            // Last, since a new region at this address must not find the old registrations.
            lock(&DIRECTORY).remove(&self.address());
        }
    }
}
