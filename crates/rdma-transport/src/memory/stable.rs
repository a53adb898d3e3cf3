//! Memory at a stable address.

#![allow(unsafe_code)]

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom, Write},
    ops::Range,
    ptr::NonNull,
    sync::{Arc, Mutex, OnceLock},
};

use super::{copier::Copier, numa, system};
use crate::{Error, foreign::drop_contained, sync::lock};

type Writable = dyn AsMut<[u8]> + Send;

/// Keeps a seek together with its read or write.
static SIMULATED_DMA: Mutex<()> = Mutex::new(());

/// Bytes that stay where they are until this value is dropped.
///
/// It gives no access to them: [`Buffer`](super::Buffer)s and arenas share that right out.
pub(super) struct Memory {
    bytes: NonNull<[u8]>,
    /// Kept raw, because moving a `Box` would assert that nothing points into it.
    owner: NonNull<dyn Send>,
    pub(super) is_writable: bool,
    /// Whether a card can pin it, once somebody has asked.
    verdict: OnceLock<Result<(), Error>>,
    /// For device memory, whose addresses here are only reserved, and fault.
    pub(super) copier: Option<Arc<Copier>>,
    /// What keeps it pinned for a device's copies.
    pin: OnceLock<Option<Box<dyn Send + Sync>>>,
    numa_node: OnceLock<Option<u32>>,
}

// SAFETY: the owner is `Send`, and nothing touches it until `drop`.
unsafe impl Send for Memory {}
// SAFETY: a shared reference gives out only an address and a length.
unsafe impl Sync for Memory {}

impl Memory {
    fn at(bytes: NonNull<[u8]>, owner: NonNull<dyn Send>, is_writable: bool) -> Self {
        Self {
            bytes,
            owner,
            is_writable,
            verdict: OnceLock::new(),
            copier: None,
            pin: OnceLock::new(),
            numa_node: OnceLock::new(),
        }
    }

    /// Addresses that stand for `len` bytes of device memory. A card is told them with the dma-buf, and wants
    /// the two to agree in their offsets within a page.
    pub(super) fn on_device(len: usize, copier: Arc<Copier>) -> Result<Self, Error> {
        let offset = copier.dma_buf.as_ref().map_or(0, |it| it.offset);
        let (bytes, owner) = system::reserve(len, offset)?;
        let mut memory = Self::at(bytes, NonNull::from(Box::leak(owner)), true);
        (memory.verdict, memory.numa_node) = (Ok(()).into(), copier.numa_node.into());
        memory.copier = Some(copier);
        Ok(memory)
    }

    /// A user's, which may be any kind of mapping.
    pub(super) fn new(owner: Box<Writable>) -> Self {
        let mut owner = NonNull::from(Box::leak(owner));
        // SAFETY: the pointer is fresh from a box, and this borrow is the only one until `drop`.
        let bytes = NonNull::from(unsafe { owner.as_mut() }.as_mut());
        Self::at(bytes, owner, true)
    }

    /// Anonymous memory of ours.
    pub(super) fn own(owner: Box<Writable>) -> Self {
        let memory = Self::new(owner);
        let _ = memory.verdict.set(Ok(()));
        memory
    }

    pub(super) fn read_only(owner: Box<dyn AsRef<[u8]> + Send>) -> Self {
        let owner = NonNull::from(Box::leak(owner));
        // SAFETY: the pointer is fresh from a box, and this borrow is the only one until `drop`.
        let bytes = NonNull::from(unsafe { owner.as_ref() }.as_ref());
        Self::at(bytes, owner, false)
    }

    pub(super) fn addresses(&self) -> Range<usize> {
        self.bytes.addr().get()..self.bytes.addr().get() + self.bytes.len()
    }

    /// Fails if it is a kind of mapping that a card cannot use as it is.
    pub(super) fn check_mapping(&self) -> Result<(), Error> {
        #[cfg(all(target_os = "linux", not(miri)))]
        let check = || super::mapping::check(self.addresses(), self.is_writable);
        #[cfg(not(all(target_os = "linux", not(miri))))]
        let check = || Ok(());
        self.verdict.get_or_init(check).clone()
    }

    pub(super) fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }

    pub(super) fn pin_once(&self, device: &dyn super::DeviceMemory) {
        // SAFETY: `drop` lets the pin go before the bytes.
        self.pin.get_or_init(|| unsafe { device.pin(self.bytes) });
    }

    /// The node that all of it lies on, if there is one. That is settled once its pages are in place.
    pub(super) fn numa_node(&self) -> Option<u32> {
        match self.numa_node.get() {
            Some(known) => *known,
            None => {
                numa::node_of(self.addresses()).and_then(|it| *self.numa_node.get_or_init(|| it))
            }
        }
    }

    /// The dma-buf of device memory, and where `bytes` begin in it.
    fn in_dma_buf(&self, bytes: *const [u8]) -> (&File, u64) {
        let dma_buf = self.copier.as_ref().and_then(|it| it.dma_buf.as_ref().ok());
        let dma_buf = dma_buf.expect("only a dma-buf is registered");
        let offset = bytes.addr() - self.addresses().start;
        (&dma_buf.file, dma_buf.offset + offset as u64)
    }

    /// A simulated card reaches a stand-in's dma-buf as the file that it is.
    pub(super) fn read_dma_buf(&self, bytes: *const [u8]) -> Vec<u8> {
        let ((mut file, offset), mut data) = (self.in_dma_buf(bytes), vec![0; bytes.len()]);
        let _alone = lock(&SIMULATED_DMA);
        let read = (file.seek(SeekFrom::Start(offset))).and_then(|_| file.read_exact(&mut data));
        read.expect("a simulated dma-buf is a file");
        data
    }

    pub(super) fn write_dma_buf(&self, bytes: *const [u8], data: &[u8]) {
        let (mut file, offset) = self.in_dma_buf(bytes);
        let _alone = lock(&SIMULATED_DMA);
        let written = (file.seek(SeekFrom::Start(offset))).and_then(|_| file.write_all(data));
        written.expect("a simulated dma-buf is a file");
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: its constructor leaked this box, and every buffer that borrowed from it is gone.
        let owner = unsafe { Box::from_raw(self.owner.as_ptr()) };
        // As one value, since a reactor could otherwise drop the two on different threads.
        drop_contained((self.pin.take().flatten(), owner));
    }
}
