//! Memory on a GPU or another accelerator, as its driver offers it.

use std::{fs::File, io, ops::Range, ptr::NonNull};

/// Memory on a GPU or another accelerator, which a [`DeviceArena`](super::DeviceArena) takes over.
/// `rdma-rpc-cuda` implements it for CUDA.
///
/// The library knows no address of it. It names bytes by their offsets, and reaches them only through the
/// [dma-buf](Self::dma_buf) and the two copies.
///
/// The copies, [`pin`](Self::pin) and [`flush`](Self::flush) may block. They run on tokio's blocking threads, up to four
/// in each direction at once, but never so that one writes bytes that another uses, unless that is a read which has been
/// given up. An error or a panic fails only the transfer that it served. The other methods are called once, by the task that registers it.
pub trait DeviceMemory: Send + Sync + 'static {
    /// The size in bytes. It is asked once.
    fn size(&self) -> usize;

    /// Fills `host` with these ranges, in order. Together they are just as long.
    fn copy_to_host(&self, ranges: &[Range<usize>], host: &mut [u8]) -> io::Result<()>;

    /// Fills these ranges from `host`, and returns when the device's kernels can see the bytes.
    fn copy_from_host(&self, host: &[u8], ranges: &[Range<usize>]) -> io::Result<()>;

    /// A dma-buf of it, through which a card can move it with no copy. It is asked once. An error says why
    /// there is none, and the memory is then copied through the host.
    fn dma_buf(&self) -> io::Result<DmaBuf> {
        Err(io::Error::other("its driver exports no dma-buf"))
    }

    /// Makes what cards have written visible to the device's kernels, if its dma-buf
    /// [needs that](DmaBuf::needs_flush).
    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    /// Readies a host buffer for fast copies, before its first.
    ///
    /// # Safety
    ///
    /// The caller drops the result before it frees the buffer.
    #[allow(unsafe_code)]
    unsafe fn pin(&self, _host: NonNull<[u8]>) -> Option<Box<dyn Send + Sync>> {
        None
    }

    /// The NUMA node that the device is attached to, so that [rails](crate::Rails) on that node come first.
    fn numa_node(&self) -> Option<u32> {
        None
    }
}

/// A dma-buf that holds some [`DeviceMemory`].
#[derive(Debug)]
pub struct DmaBuf {
    pub(crate) file: File,
    pub(crate) offset: u64,
    pub(super) needs_flush: bool,
}

impl DmaBuf {
    /// The memory begins at `offset` in this descriptor.
    pub fn new(descriptor: impl Into<File>, offset: u64) -> Self {
        Self {
            file: descriptor.into(),
            offset,
            needs_flush: false,
        }
    }

    /// Says that a card's completion does not make its writes visible to kernels. Each transfer that has landed
    /// in place then ends with a [`flush`](DeviceMemory::flush).
    #[must_use]
    pub fn needs_flush(mut self) -> Self {
        self.needs_flush = true;
        self
    }
}
