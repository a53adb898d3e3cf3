//! Letting a card reach a GPU's memory.

use std::{
    ffi::c_uint,
    io,
    os::fd::{FromRawFd, OwnedFd},
};

use cudarc::driver::sys::{
    self, CUGPUDirectRDMAWritesOrdering::*, CUdevice_attribute::*,
    CUflushGPUDirectRDMAWritesOptions::*, CUflushGPUDirectRDMAWritesScope::*,
    CUflushGPUDirectRDMAWritesTarget::*, CUmemRangeHandleType::*, CUpointer_attribute::*,
};
use rdma_rpc::memory::DmaBuf;

use crate::driver::{Gpu, call, check, load};

/// It and its function came with CUDA 12.1, so older bindings have neither.
const CU_CTX_SYNC_MEMOPS: c_uint = 0x80;

pub(crate) fn dma_buf(gpu: &Gpu, address: u64, len: usize) -> io::Result<DmaBuf> {
    let _current = gpu.enter()?;
    // A driver that does not know the attribute lacks the function too.
    if gpu
        .attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)
        .unwrap_or(0)
        == 0
    {
        let text =
            "that takes CUDA 11.7, NVIDIA's open kernel module and a GPU with GPUDirect RDMA";
        return Err(io::Error::other(text));
    }
    let ordering = gpu.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)?;
    let needs_flush = ordering < CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER as i32;
    let flushes = gpu.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS)?;
    if needs_flush && flushes & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST as i32 == 0 {
        return Err(io::Error::other(
            "this GPU cannot make a card's writes visible to its kernels",
        ));
    }
    make_copies_synchronous(address)?;

    let page = rustix::param::page_size();
    let (offset, mut descriptor) = (address % page as u64, -1);
    let (start, size) = (
        address - offset,
        (offset as usize + len).next_multiple_of(page),
    );
    // SAFETY: this kind of handle is an int, and on success a new descriptor that nothing else owns.
    let descriptor = unsafe {
        let (handle, kind) = (
            (&raw mut descriptor).cast(),
            CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD,
        );
        call!(cuMemGetHandleForAddressRange(handle, start, size, kind, 0))?;
        OwnedFd::from_raw_fd(descriptor)
    };
    let dma_buf = DmaBuf::new(descriptor, offset);
    Ok(if needs_flush {
        dma_buf.needs_flush()
    } else {
        dma_buf
    })
}

/// Otherwise the user's cuMemcpy may return before its bytes are where a card reads them.
fn make_copies_synchronous(address: u64) -> io::Result<()> {
    let (on, mut flags): (c_uint, c_uint) = (1, 0);
    // SAFETY: the attribute is a boolean of this size.
    let set = unsafe {
        call!(cuPointerSetAttribute(
            (&raw const on).cast(),
            CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
            address
        ))
    };
    let Err(refusal) = set else { return Ok(()) };
    // Memory from cuMemCreate has no such attribute, so its context takes the flag.
    // SAFETY: that is the function's type, and the pointer is to a local of the right type.
    unsafe {
        let set_flags =
            load()?.get::<unsafe extern "C" fn(c_uint) -> sys::CUresult>(b"cuCtxSetFlags");
        let set_flags = set_flags.map_err(|_| refusal)?;
        call!(cuCtxGetFlags(&mut flags))?;
        check("cuCtxSetFlags", set_flags(flags | CU_CTX_SYNC_MEMOPS))
    }
}

pub(crate) fn flush(gpu: &Gpu) -> io::Result<()> {
    let _current = gpu.enter()?;
    let (target, scope) = (
        CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
        CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER,
    );
    // SAFETY: it takes no pointer.
    unsafe { call!(cuFlushGPUDirectRDMAWrites(target, scope)) }
}
