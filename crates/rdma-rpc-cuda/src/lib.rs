#![doc = include_str!("../README.md")]
#![cfg(target_os = "linux")]

mod driver;
mod export;

use std::{
    any::Any,
    fmt, fs, io,
    ops::Range,
    ptr::NonNull,
    sync::{Arc, Mutex, PoisonError},
};

pub use cudarc;
use cudarc::driver::{
    CudaSlice, DevicePtr,
    sys::{self, CUdevice_attribute::*, CUpointer_attribute::*},
};
use rdma_rpc::memory::{DeviceMemory, DmaBuf};

use self::driver::{Allocation, Gpu, Pinned, Stream, call, pointer_attribute};

/// Memory on an NVIDIA GPU, for [`DeviceArena::register`](rdma_rpc::memory::DeviceArena::register).
///
/// Its copies use streams of their own in the GPU's primary context, and wait for none of yours. So let the kernels that
/// write a range finish before you send it.
pub struct CudaMemory {
    address: u64,
    len: usize,
    /// Those that no copy is using.
    streams: Mutex<Vec<Stream>>,
    _owner: Box<dyn Any + Send + Sync>,
    /// Last, so that the context outlasts the owner.
    gpu: Arc<Gpu>,
}

impl CudaMemory {
    /// Allocates `len` zeroed bytes on the GPU with this ordinal.
    pub fn allocate(ordinal: usize, len: usize) -> io::Result<Self> {
        let gpu = Gpu::open(ordinal)?;
        let allocation = Allocation::zeroed(gpu.clone(), len)?;
        Ok(Self::new(gpu, allocation.address, len, allocation))
    }

    /// Takes over an allocation of cudarc's, once the work that was queued on it has ended.
    ///
    /// cudarc allocates from a memory pool, which the driver may not export as a dma-buf. The data is then copied.
    pub fn from_slice<T: 'static>(slice: CudaSlice<T>) -> io::Result<Self> {
        let (gpu, address) = (
            Gpu::open(slice.ordinal())?,
            slice.device_ptr(slice.stream()).0,
        );
        slice.context().synchronize().map_err(io::Error::other)?;
        Ok(Self::new(gpu, address, slice.num_bytes(), slice))
    }

    /// Takes `len` bytes at `address` of an allocation from anywhere, such as a PyTorch tensor's. `owner` is dropped
    /// when no card and no copy uses them any more.
    ///
    /// It fails unless they lie in one allocation on a GPU.
    ///
    /// # Safety
    ///
    /// The bytes stay allocated and mapped until `owner` is dropped, and any bytes at all may be written to them.
    pub unsafe fn from_raw(
        address: u64,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> io::Result<Self> {
        let invalid = |why: &dyn fmt::Display| {
            let text = format!("{len} B at {address:#x} are not a GPU's memory: {why}");
            io::Error::new(io::ErrorKind::InvalidInput, text)
        };
        driver::load()?;
        let ordinal = pointer_attribute(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address);
        let gpu = Gpu::open(ordinal.map_err(|it| invalid(&it))? as usize)?;
        let _current = gpu.enter()?;
        let read = |attribute| pointer_attribute(attribute, address).map_err(|it| invalid(&it));
        if read(CU_POINTER_ATTRIBUTE_MEMORY_TYPE)? != sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u64
        {
            return Err(invalid(&"they are the host's"));
        }
        let end =
            read(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)? + read(CU_POINTER_ATTRIBUTE_RANGE_SIZE)?;
        match end.saturating_sub(address) {
            left if left < len as u64 => {
                Err(invalid(&format_args!("the allocation ends after {left} B")))
            }
            _ => Ok(Self::new(gpu.clone(), address, len, owner)),
        }
    }

    fn new(gpu: Arc<Gpu>, address: u64, len: usize, owner: impl Any + Send + Sync) -> Self {
        Self {
            gpu,
            address,
            len,
            streams: Mutex::default(),
            _owner: Box::new(owner),
        }
    }

    /// The device pointer of its first byte, for your kernels. It is valid for as long as its arena is.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Has `enqueue` copy each range, given its offset on the host, its address and its length. No copy outlasts this.
    fn copy(
        &self,
        ranges: &[Range<usize>],
        host_len: usize,
        enqueue: impl Fn(usize, u64, usize, sys::CUstream) -> io::Result<()>,
    ) -> io::Result<()> {
        let add = |sum: usize, it: &Range<usize>| {
            sum.checked_add(it.len()).filter(|_| it.end <= self.len)
        };
        if ranges.iter().try_fold(0, add) != Some(host_len) {
            let text = "the ranges of a copy do not fit its memory";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, text));
        }
        let _current = self.gpu.enter()?;
        let streams = || self.streams.lock().unwrap_or_else(PoisonError::into_inner);
        let idle = streams().pop();
        let stream = idle.map_or_else(|| Stream::new(self.gpu.clone()), Ok)?;
        let mut offset = 0;
        let enqueued = ranges
            .iter()
            .filter(|it| !it.is_empty())
            .try_for_each(|range| {
                let address = self.address + range.start as u64;
                offset += range.len();
                enqueue(offset - range.len(), address, range.len(), stream.handle)
            });
        let waited = stream.wait();
        streams().push(stream);
        enqueued.and(waited)
    }
}

impl DeviceMemory for CudaMemory {
    fn size(&self) -> usize {
        self.len
    }

    fn copy_to_host(&self, ranges: &[Range<usize>], host: &mut [u8]) -> io::Result<()> {
        let start = host.as_mut_ptr();
        self.copy(ranges, host.len(), |offset, address, len, stream| {
            // SAFETY: `copy` has checked both ranges, and waits for the stream while `host` is borrowed.
            unsafe {
                call!(cuMemcpyDtoHAsync_v2(
                    start.add(offset).cast(),
                    address,
                    len,
                    stream
                ))
            }
        })
    }

    fn copy_from_host(&self, host: &[u8], ranges: &[Range<usize>]) -> io::Result<()> {
        self.copy(ranges, host.len(), |offset, address, len, stream| {
            // SAFETY: `copy` has checked both ranges, and waits for the stream while `host` is borrowed.
            unsafe {
                call!(cuMemcpyHtoDAsync_v2(
                    address,
                    host[offset..].as_ptr().cast(),
                    len,
                    stream
                ))
            }
        })
    }

    fn dma_buf(&self) -> io::Result<DmaBuf> {
        export::dma_buf(&self.gpu, self.address, self.len)
    }

    fn flush(&self) -> io::Result<()> {
        export::flush(&self.gpu)
    }

    unsafe fn pin(&self, host: NonNull<[u8]>) -> Option<Box<dyn Send + Sync>> {
        // SAFETY: the caller drops the result before it frees `host`.
        let pinned = unsafe { Pinned::new(self.gpu.clone(), host) };
        Some(Box::new(pinned.ok()?))
    }

    fn numa_node(&self) -> Option<u32> {
        let read = |attribute| self.gpu.attribute(attribute).ok();
        let domain = read(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?;
        let (bus, device) = (
            read(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
            read(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?,
        );
        let path = format!("/sys/bus/pci/devices/{domain:04x}:{bus:02x}:{device:02x}.0/numa_node");
        fs::read_to_string(path).ok()?.trim().parse().ok()
    }
}

impl fmt::Debug for CudaMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaMemory({} B at {:#x})", self.len, self.address)
    }
}
