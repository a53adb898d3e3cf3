//! Owners of the driver's objects.
//!
//! cudarc's own make their context current on whichever thread touches them, and leave it so. These run on threads that
//! belong to the user's runtime, so they put back the context that they found.

use std::{
    io,
    marker::PhantomData,
    ptr::{self, NonNull},
    sync::{Arc, OnceLock},
};

use cudarc::driver::sys::{self, CUevent_flags::*, CUstream_flags::CU_STREAM_NON_BLOCKING};
use libloading::Library;

/// Calls one of the driver's functions. An error names it.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        $crate::driver::check(stringify!($name), sys::$name($($argument),*))
    };
}
pub(crate) use call;

pub(crate) fn check(name: &str, result: sys::CUresult) -> io::Result<()> {
    let kind = match result {
        sys::CUresult::CUDA_SUCCESS => return Ok(()),
        sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => io::ErrorKind::OutOfMemory,
        _ => io::ErrorKind::Other,
    };
    Err(io::Error::new(kind, format!("{name} gave {result:?}")))
}

/// It comes before any other call, since cudarc panics where there is no driver.
pub(crate) fn load() -> io::Result<&'static Library> {
    static LIBRARY: OnceLock<Result<Library, libloading::Error>> = OnceLock::new();
    // SAFETY: this is NVIDIA's driver, which is made to be loaded so.
    let library = LIBRARY.get_or_init(|| unsafe { Library::new("libcuda.so.1") });
    let library = library.as_ref().map_err(|error| {
        let text = format!("NVIDIA's driver is not installed: {error}");
        io::Error::new(io::ErrorKind::NotFound, text)
    })?;
    // SAFETY: it takes no pointer, and may be called any number of times.
    unsafe { call!(cuInit(0)) }.map(|()| library)
}

/// For an attribute that is a number. The driver is loaded.
pub(crate) fn pointer_attribute(
    attribute: sys::CUpointer_attribute,
    address: u64,
) -> io::Result<u64> {
    // CUDA's hosts are little-endian, so a narrower value lands in the low bytes.
    let mut value = 0u64;
    // SAFETY: no such attribute is wider than `value`.
    unsafe {
        call!(cuPointerGetAttribute(
            (&raw mut value).cast(),
            attribute,
            address
        ))
    }
    .map(|()| value)
}

/// A hold on a GPU's primary context.
pub(crate) struct Gpu {
    device: sys::CUdevice,
    context: sys::CUcontext,
}

// SAFETY: any number of threads may use a context at once.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

/// While it lives, its GPU's context is this thread's.
pub(crate) struct Current<'a>(PhantomData<*const &'a Gpu>);

impl Gpu {
    pub(crate) fn open(ordinal: usize) -> io::Result<Arc<Self>> {
        load()?;
        let (mut device, mut context) = (0, ptr::null_mut());
        // SAFETY: both pointers are to locals of the right types.
        unsafe {
            let found = call!(cuDeviceGet(&mut device, ordinal.try_into().unwrap_or(-1)));
            let missing = |error| format!("there is no GPU {ordinal}: {error}");
            found.map_err(|it| io::Error::new(io::ErrorKind::NotFound, missing(it)))?;
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        Ok(Arc::new(Self { device, context }))
    }

    pub(crate) fn enter(&self) -> io::Result<Current<'_>> {
        // SAFETY: the context is retained for as long as the result borrows it.
        unsafe { call!(cuCtxPushCurrent_v2(self.context)) }.map(|()| Current(PhantomData))
    }

    pub(crate) fn attribute(&self, attribute: sys::CUdevice_attribute) -> io::Result<i32> {
        let mut value = 0;
        // SAFETY: the pointer is to a local of the right type.
        unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, self.device)) }.map(|()| value)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: `open` retained it, and all that was made in it holds this.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        // SAFETY: `enter` pushed one on this thread, and the pointer is to a temporary.
        unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
    }
}

pub(crate) struct Allocation {
    gpu: Arc<Gpu>,
    pub(crate) address: u64,
}

impl Allocation {
    /// Of whole pages of the host, which is what a dma-buf takes.
    pub(crate) fn zeroed(gpu: Arc<Gpu>, len: usize) -> io::Result<Self> {
        let size = len
            .max(1)
            .checked_next_multiple_of(rustix::param::page_size());
        let (size, mut address) = (size.unwrap_or(len), 0);
        let _current = gpu.enter()?;
        // SAFETY: the pointer is to a local of the right type.
        let allocated = unsafe { call!(cuMemAlloc_v2(&mut address, size)) };
        allocated.map_err(|it| io::Error::new(it.kind(), format!("allocating {len} B: {it}")))?;
        let gpu = gpu.clone();
        let allocation = Self { gpu, address };
        // SAFETY: those bytes have just been allocated. The null stream is the one that fills them.
        unsafe {
            call!(cuMemsetD8_v2(address, 0, size))?;
            call!(cuStreamSynchronize(ptr::null_mut()))?;
        }
        Ok(allocation)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let _current = self.gpu.enter();
        // SAFETY: it came from cuMemAlloc, and is freed only here.
        unsafe { sys::cuMemFree_v2(self.address) };
    }
}

/// A stream that waits for no other.
pub(crate) struct Stream {
    gpu: Arc<Gpu>,
    pub(crate) handle: sys::CUstream,
    /// A thread sleeps on this, and would spin on the stream.
    done: sys::CUevent,
}

// SAFETY: streams and events may be used from any thread.
unsafe impl Send for Stream {}

impl Stream {
    /// The GPU's context is current, here and in [`wait`](Self::wait).
    pub(crate) fn new(gpu: Arc<Gpu>) -> io::Result<Self> {
        let (handle, done) = (ptr::null_mut(), ptr::null_mut());
        let mut stream = Self { gpu, handle, done };
        let flags = CU_EVENT_BLOCKING_SYNC as u32 | CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: both pointers are to fields of the right types.
        unsafe {
            call!(cuStreamCreate(
                &mut stream.handle,
                CU_STREAM_NON_BLOCKING as u32
            ))?;
            call!(cuEventCreate(&mut stream.done, flags))?;
        }
        Ok(stream)
    }

    /// Returns when nothing that was queued runs any more, even if it fails.
    pub(crate) fn wait(&self) -> io::Result<()> {
        // SAFETY: both handles are alive.
        unsafe {
            let recorded = call!(cuEventRecord(self.done, self.handle));
            let waited = recorded.and_then(|()| call!(cuEventSynchronize(self.done)));
            waited.inspect_err(|_| _ = sys::cuStreamSynchronize(self.handle))
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _current = self.gpu.enter();
        // SAFETY: each is destroyed only here, and only if it was made.
        unsafe {
            (!self.done.is_null()).then(|| sys::cuEventDestroy_v2(self.done));
            (!self.handle.is_null()).then(|| sys::cuStreamDestroy_v2(self.handle));
        }
    }
}

/// Host memory that the GPU's copy engines reach directly.
pub(crate) struct Pinned {
    gpu: Arc<Gpu>,
    address: usize,
}

impl Pinned {
    /// # Safety
    ///
    /// `host` stays allocated until the result is dropped.
    pub(crate) unsafe fn new(gpu: Arc<Gpu>, host: NonNull<[u8]>) -> io::Result<Self> {
        let _current = gpu.enter()?;
        // SAFETY: the caller's promise.
        unsafe { call!(cuMemHostRegister_v2(host.as_ptr().cast(), host.len(), 0)) }?;
        let (gpu, address) = (gpu.clone(), host.addr().get());
        Ok(Self { gpu, address })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _current = self.gpu.enter();
        // SAFETY: `new` registered this address, which the driver only looks up.
        unsafe { sys::cuMemHostUnregister(ptr::without_provenance_mut(self.address)) };
    }
}
