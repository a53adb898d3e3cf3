//! Device memory without a device.

use std::{
    fs::File,
    io,
    ops::Range,
    os::unix::fs::FileExt,
    sync::{
        Arc, Condvar, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use rustix::fs::{MemfdFlags, memfd_create};

use crate::{
    memory::{DeviceMemory, DmaBuf},
    sync::lock,
};

/// Stands in for a GPU's memory. Clones share it.
///
/// Its bytes are in a file that nothing maps, and its arena's addresses fault, as all device memory's do. That file is
/// also its dma-buf, which only the simulation and the models of cards take.
#[derive(Clone, Debug)]
pub struct StandIn(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    file: File,
    len: usize,
    traits: Mutex<Traits>,
    has_changed: Condvar,
    copies: AtomicUsize,
    flushes: AtomicUsize,
}

/// How a [`StandIn`] behaves. The first three are read when it is registered.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Traits {
    /// It exports a dma-buf.
    pub has_dma_buf: bool,
    /// That needs a flush.
    pub needs_flush: bool,
    /// Its NUMA node.
    pub node: Option<u32>,
    /// Copies that have begun do not end meanwhile.
    pub is_stuck: bool,
    /// Copies fail, once this many have begun.
    pub fails_after: Option<usize>,
}

impl StandIn {
    /// `len` zeros.
    pub fn new(len: usize) -> Self {
        let file = memfd_create("stand-in", MemfdFlags::CLOEXEC);
        let file = File::from(file.expect("there is a descriptor to spare"));
        file.set_len(len as u64).expect("a file can be that long");
        Self(Arc::new(Inner {
            file,
            len,
            traits: Mutex::default(),
            has_changed: Condvar::new(),
            copies: AtomicUsize::new(0),
            flushes: AtomicUsize::new(0),
        }))
    }

    /// Changes how it behaves.
    pub fn with(&self, change: impl FnOnce(&mut Traits)) -> Self {
        change(&mut lock(&self.0.traits));
        self.0.has_changed.notify_all();
        self.clone()
    }

    /// Writes as a kernel would.
    pub fn write(&self, ranges: &[Range<usize>], mut bytes: &[u8]) {
        for range in ranges {
            let front = bytes
                .split_off(..range.len().min(bytes.len()))
                .unwrap_or_default();
            (self.0.file.write_all_at(front, range.start as u64)).expect("the file has room");
        }
    }

    /// Reads as a kernel would.
    pub fn read(&self, ranges: &[Range<usize>]) -> Vec<u8> {
        let mut bytes = vec![0; ranges.iter().map(Range::len).sum()];
        self.read_into(ranges, &mut bytes);
        bytes
    }

    fn read_into(&self, ranges: &[Range<usize>], mut space: &mut [u8]) {
        for range in ranges {
            let front = space.split_off_mut(..range.len()).expect("there is room");
            (self.0.file.read_exact_at(front, range.start as u64))
                .expect("the range is in the file");
        }
    }

    /// How many copies have begun.
    pub fn copies(&self) -> usize {
        self.0.copies.load(Relaxed)
    }

    /// How many flushes there have been.
    pub fn flushes(&self) -> usize {
        self.0.flushes.load(Relaxed)
    }

    fn copy(&self, ranges: &[Range<usize>], len: usize, copy: impl FnOnce()) -> io::Result<()> {
        assert!(ranges.iter().all(|it| it.end <= self.0.len));
        assert_eq!(ranges.iter().map(Range::len).sum::<usize>(), len);
        let earlier = self.0.copies.fetch_add(1, Relaxed);
        let traits = *(self
            .0
            .has_changed
            .wait_while(lock(&self.0.traits), |it| it.is_stuck))
        .expect("no change panics");
        if traits.fails_after.is_some_and(|it| earlier >= it) {
            return Err(io::Error::other("the stand-in has fallen off the bus"));
        }
        copy();
        Ok(())
    }
}

impl DeviceMemory for StandIn {
    fn size(&self) -> usize {
        self.0.len
    }

    fn copy_to_host(&self, ranges: &[Range<usize>], host: &mut [u8]) -> io::Result<()> {
        self.copy(ranges, host.len(), || self.read_into(ranges, host))
    }

    fn copy_from_host(&self, host: &[u8], ranges: &[Range<usize>]) -> io::Result<()> {
        self.copy(ranges, host.len(), || self.write(ranges, host))
    }

    fn dma_buf(&self) -> io::Result<DmaBuf> {
        let (traits, whole) = (
            *lock(&self.0.traits),
            DmaBuf::new(self.0.file.try_clone()?, 0),
        );
        match (traits.has_dma_buf, traits.needs_flush) {
            (false, _) => Err(io::Error::other("the stand-in exports none")),
            (true, false) => Ok(whole),
            (true, true) => Ok(whole.needs_flush()),
        }
    }

    fn flush(&self) -> io::Result<()> {
        self.0.flushes.fetch_add(1, Relaxed);
        Ok(())
    }

    fn numa_node(&self) -> Option<u32> {
        lock(&self.0.traits).node
    }
}
