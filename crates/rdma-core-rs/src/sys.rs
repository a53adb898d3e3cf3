//! The only module that names the C bindings, and what they lack.

use std::ffi::c_int;
use std::mem::MaybeUninit;

#[cfg(feature = "dlopen")]
pub(crate) use rdma_mummy_sys::*;
#[cfg(not(feature = "dlopen"))]
pub(crate) use rdma_sys::*;

/// Whether the libraries are loaded at run time. If they are absent, calls give `EOPNOTSUPP`.
pub(crate) const LOADED_AT_RUN_TIME: bool = cfg!(feature = "dlopen");

pub(crate) const OPTION_LEVEL_ID: c_int = 0;
pub(crate) const OPTION_TOS: c_int = 0;
pub(crate) const OPTION_REUSEADDR: c_int = 1;
pub(crate) const OPTION_AFONLY: c_int = 2;
pub(crate) const OPTION_ACK_TIMEOUT: c_int = 3;
pub(crate) const LINK_LAYER_ETHERNET: u8 = 2;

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
    libc::sockaddr_in6,
    libc::sockaddr_nl
);

/// The calling thread's `errno`.
pub(crate) fn errno() -> c_int {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

/// The errno behind a verb's non-zero result: providers return it positive, negative, or as -1.
pub(crate) fn verb_errno(result: c_int) -> c_int {
    if result == -1 {
        errno()
    } else {
        result.saturating_abs()
    }
}

/// # Safety
///
/// `context` is open.
pub(crate) unsafe fn query_port(
    context: *mut ibv_context,
    port: u8,
    attr: &mut ibv_port_attr,
) -> c_int {
    #[cfg(feature = "dlopen")]
    use ibv_query_port as query;
    // In rdma-sys the plain name takes a zero-sized type.
    #[cfg(not(feature = "dlopen"))]
    use ___ibv_query_port as query;
    // SAFETY: the caller's promise, and `attr` is a whole struct.
    unsafe { query(context, port, attr) }
}

/// Tells the connection manager that data has arrived. `false` if the binding cannot.
///
/// # Safety
///
/// `id` is live.
pub(crate) unsafe fn notify_established(id: *mut rdma_cm_id) -> bool {
    #[cfg(feature = "dlopen")]
    {
        let _ = id;
        false
    }
    #[cfg(not(feature = "dlopen"))]
    {
        // SAFETY: the caller's promise.
        let result = unsafe { rdma_notify(id, ibv_event_type::IBV_EVENT_COMM_EST) };
        result == 0 || errno() == libc::EISCONN
    }
}
