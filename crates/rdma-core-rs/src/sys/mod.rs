//! The only module that names a C binding.
//!
//! There are two: our own in `loaded`, for `dlopen`, and rdma-sys, which `verbs` links. They give
//! the same names to the same things, so the rest of the crate compiles against either.

// Its tests need the C headers, so they run with `verbs`, which needs those too.
#[cfg(any(not(feature = "verbs"), test))]
#[cfg_attr(feature = "verbs", allow(dead_code, unused_imports))]
mod loaded;

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::OnceLock;

#[cfg(not(feature = "verbs"))]
pub(crate) use loaded::*;
#[cfg(feature = "verbs")]
pub(crate) use rdma_sys::*;

pub(crate) const OPTION_LEVEL_ID: c_int = 0;
pub(crate) const OPTION_TOS: c_int = 0;
pub(crate) const OPTION_REUSEADDR: c_int = 1;
pub(crate) const OPTION_AFONLY: c_int = 2;
pub(crate) const OPTION_ACK_TIMEOUT: c_int = 3;
pub(crate) const LINK_LAYER_ETHERNET: u8 = 2;
pub(crate) const ACCESS_RELAXED_ORDERING: u32 = 1 << 20;
const FORK_UNNEEDED: u32 = 2;

type ForkStatus = unsafe extern "C" fn() -> u32;

/// Readies the libraries. It comes before any call that needs no object from another.
pub(crate) fn start() -> crate::Result<()> {
    #[cfg(not(feature = "verbs"))]
    load()?;
    OWNER.get_or_init(|| {
        make_fork_safe();
        std::process::id()
    });
    check_process()
}

/// The process that first used the libraries.
static OWNER: OnceLock<u32> = OnceLock::new();

/// librdmacm keeps the devices that it has opened for good, and the kernel lets only their opener
/// use them. A child also lacks the threads that read their events.
pub(crate) fn check_process() -> crate::Result<()> {
    match OWNER.get() {
        Some(owner) if *owner != std::process::id() => Err(crate::Error::Forked),
        _ => Ok(()),
    }
}

/// Before Linux 5.12, writing to a pinned page after a `fork` can move it away from the card.
/// libibverbs can keep registered pages out of children, if asked before the first registration.
/// That costs a system call for each, and trips over huge pages, so it is asked only where needed.
fn make_fork_safe() {
    // Looked up, since rdma-core before 35 lacks it, and must still link.
    // SAFETY: the name is terminated, and the result is null or a function of this type.
    let status: Option<ForkStatus> = unsafe {
        std::mem::transmute(libc::dlsym(
            libc::RTLD_DEFAULT,
            c"ibv_is_fork_initialized".as_ptr(),
        ))
    };
    // SAFETY: the function has no arguments.
    if status.is_some_and(|status| unsafe { status() } == FORK_UNNEEDED) {
        return;
    }
    // SAFETY: the function has no arguments.
    if let Err(error) = crate::error::check("ibv_fork_init", unsafe { ibv_fork_init() }) {
        tracing::warn!(%error, "a fork may corrupt registered memory: set RDMAV_FORK_SAFE=1");
    }
}

type RegDmabufMr = unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;

/// `ibv_reg_dmabuf_mr`, which rdma-core before 34 lacks. It takes the offset, length, iova, descriptor and access.
pub(crate) fn reg_dmabuf_mr() -> Option<RegDmabufMr> {
    // SAFETY: the name is terminated, and the result is null or a function of this type.
    unsafe {
        std::mem::transmute(libc::dlsym(
            libc::RTLD_DEFAULT,
            c"ibv_reg_dmabuf_mr".as_ptr(),
        ))
    }
}

/// `struct ibv_async_event` with its type as a number. The bindings use a closed enum, for which
/// an event from a newer kernel would be undefined behaviour.
#[repr(C)]
pub(crate) struct AsyncEvent {
    pub(crate) element: ibv_async_event_element_t,
    pub(crate) kind: u32,
}

const _: () = assert!(size_of::<AsyncEvent>() == size_of::<ibv_async_event>());

/// C structs for which all zero bytes are a valid value.
///
/// # Safety
///
/// The type holds only integers, raw pointers and unions of them.
pub(crate) unsafe trait Plain: Sized {
    fn zeroed() -> Self {
        // SAFETY: the trait's contract.
        unsafe { MaybeUninit::zeroed().assume_init() }
    }
}

macro_rules! plain {
    ($($name:ty),*) => {$(
        // SAFETY: a C struct with no references and no Rust enums.
        unsafe impl Plain for $name {}
    )*};
}

plain!(
    AsyncEvent,
    ibv_device_attr,
    ibv_gid,
    ibv_port_attr,
    ibv_qp_attr,
    ibv_qp_init_attr
);
plain!(ibv_recv_wr, ibv_send_wr, ibv_wc, rdma_conn_param);
plain!(
    libc::sockaddr_storage,
    libc::sockaddr_in,
    libc::sockaddr_in6
);

/// The calling thread's `errno`.
pub(crate) fn errno() -> c_int {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

/// Zeroes `errno`, ahead of a call that may fail without setting it.
pub(crate) fn clear_errno() {
    // SAFETY: the pointer is to this thread's own `errno`.
    unsafe { *libc::__errno_location() = 0 };
}

/// The errno behind a verb's non-zero result: providers return it positive, negative, or as -1.
pub(crate) fn verb_errno(result: c_int) -> c_int {
    if result == -1 {
        errno()
    } else {
        result.saturating_abs()
    }
}

/// Fills the fields of `attr` up to `link_layer`, which every version of libibverbs has.
///
/// # Safety
///
/// `context` is open.
pub(crate) unsafe fn query_port(
    context: *mut ibv_context,
    port: u8,
    attr: &mut ibv_port_attr,
) -> c_int {
    // SAFETY: the caller's promise. The header's `_compat_ibv_port_attr` is an opaque name for the
    // first fields of `ibv_port_attr`.
    unsafe { ibv_query_port(context, port, std::ptr::from_mut(attr).cast()) }
}
