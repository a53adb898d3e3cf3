//! The functions that the libraries export, and loading them.
//!
//! libibverbs has two versions of most symbols, and IBVERBS_1.0 lays its structs out differently.
//! `dlsym` gives a symbol's default version, as linking does, and a test checks that this is the
//! version named here. `dlvsym` would not do: musl lacks it, and glibc's passes over the
//! unversioned symbols of a preloaded library.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use libc::sockaddr;
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::{constants::*, structs::*};
use crate::{Error, Result};

const SONAMES: [&str; 2] = ["libibverbs.so.1", "librdmacm.so.1"];

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();

/// Loads the libraries. This must succeed before any function here is called.
///
/// A failure is not remembered, since the libraries may be installed while a channel keeps trying.
pub(crate) fn load() -> Result<()> {
    if FUNCTIONS.get().is_some() {
        return Ok(());
    }
    for soname in SONAMES {
        // SAFETY: their initialisers only set up their own state.
        let library = unsafe { Library::open(Some(soname), RTLD_NOW | RTLD_GLOBAL) };
        let library = library.map_err(|error| {
            tracing::info!(%error, "cannot load an RDMA library");
            Error::LibraryMissing
        })?;
        // Our function pointers, and the monitor thread, last as long as the process.
        std::mem::forget(library);
    }
    // The global scope puts a preloaded library first, as it is for a linked program.
    let functions = Functions::find(&Library::this())?;
    FUNCTIONS.get_or_init(|| functions);
    Ok(())
}

fn functions() -> &'static Functions {
    let loaded = FUNCTIONS.get();
    loaded.expect("every verbs object descends from a call that follows `load`")
}

macro_rules! functions {
    ($($version:literal {$(
        fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;
    )*})*) => {
        struct Functions {
            $($($name: unsafe extern "C" fn($($type),*) $(-> $result)?,)*)*
        }

        impl Functions {
            fn find(scope: &Library) -> Result<Self> {
                Ok(Self {$($(
                    // SAFETY: the field has the function's type in the header, which is tested.
                    $name: *unsafe { scope.get(stringify!($name).as_bytes()) }
                        .map_err(|_| Error::LibraryTooOld(stringify!($name)))?,
                )*)*})
            }
        }

        $($(
            pub(crate) unsafe fn $name($($argument: $type),*) $(-> $result)? {
                // SAFETY: the caller keeps the C function's contract.
                unsafe { (functions().$name)($($argument),*) }
            }
        )*)*

        #[cfg(all(test, feature = "verbs"))]
        pub(super) const EXPORTED: &[super::header_tests::Function] = &[$($(
            super::header_tests::Function {
                name: stringify!($name),
                version: $version,
                arguments: &[$(stringify!($type)),*],
                result: super::header_tests::last(&["c_void" $(, stringify!($result))?]),
            },
        )*)*];
    };
}

functions! {
    "IBVERBS_1.0" {
        fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel;
        fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int;
    }
    "IBVERBS_1.1" {
        fn ibv_fork_init() -> c_int;
        fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device;
        fn ibv_free_device_list(list: *mut *mut ibv_device);
        fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context;
        fn ibv_close_device(context: *mut ibv_context) -> c_int;
        fn ibv_query_device(context: *mut ibv_context, attr: *mut ibv_device_attr) -> c_int;
        fn ibv_query_port(context: *mut ibv_context, port: u8, attr: *mut _compat_ibv_port_attr) -> c_int;
        fn ibv_query_gid(context: *mut ibv_context, port: u8, index: c_int, gid: *mut ibv_gid) -> c_int;
        fn ibv_get_async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> c_int;
        fn ibv_ack_async_event(event: *mut ibv_async_event);
        fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd;
        fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int;
        fn ibv_reg_mr(pd: *mut ibv_pd, start: *mut c_void, len: usize, access: c_int) -> *mut ibv_mr;
        fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int;
        fn ibv_create_cq(context: *mut ibv_context, entries: c_int, user: *mut c_void, channel: *mut ibv_comp_channel, vector: c_int) -> *mut ibv_cq;
        fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int;
        fn ibv_get_cq_event(channel: *mut ibv_comp_channel, cq: *mut *mut ibv_cq, user: *mut *mut c_void) -> c_int;
        fn ibv_ack_cq_events(cq: *mut ibv_cq, count: c_uint);
        fn ibv_create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp;
        fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int;
        fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int;
    }
    "RDMACM_1.0" {
        fn rdma_get_devices(count: *mut c_int) -> *mut *mut ibv_context;
        fn rdma_free_devices(list: *mut *mut ibv_context);
        fn rdma_create_event_channel() -> *mut rdma_event_channel;
        fn rdma_destroy_event_channel(channel: *mut rdma_event_channel);
        fn rdma_get_cm_event(channel: *mut rdma_event_channel, event: *mut *mut rdma_cm_event) -> c_int;
        fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int;
        fn rdma_event_str(kind: rdma_cm_event_type::Type) -> *const c_char;
        fn rdma_create_id(channel: *mut rdma_event_channel, id: *mut *mut rdma_cm_id, user: *mut c_void, space: rdma_port_space::Type) -> c_int;
        fn rdma_destroy_id(id: *mut rdma_cm_id) -> c_int;
        fn rdma_migrate_id(id: *mut rdma_cm_id, channel: *mut rdma_event_channel) -> c_int;
        fn rdma_set_option(id: *mut rdma_cm_id, level: c_int, name: c_int, value: *mut c_void, len: usize) -> c_int;
        fn rdma_bind_addr(id: *mut rdma_cm_id, address: *mut sockaddr) -> c_int;
        fn rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> c_int;
        fn rdma_resolve_addr(id: *mut rdma_cm_id, from: *mut sockaddr, to: *mut sockaddr, timeout_ms: c_int) -> c_int;
        fn rdma_resolve_route(id: *mut rdma_cm_id, timeout_ms: c_int) -> c_int;
        fn rdma_connect(id: *mut rdma_cm_id, params: *mut rdma_conn_param) -> c_int;
        fn rdma_accept(id: *mut rdma_cm_id, params: *mut rdma_conn_param) -> c_int;
        fn rdma_reject(id: *mut rdma_cm_id, data: *const c_void, len: u8) -> c_int;
        fn rdma_notify(id: *mut rdma_cm_id, event: ibv_event_type) -> c_int;
        fn rdma_disconnect(id: *mut rdma_cm_id) -> c_int;
    }
    "RDMACM_1.2" {
        fn rdma_init_qp_attr(id: *mut rdma_cm_id, attr: *mut ibv_qp_attr, mask: *mut c_int) -> c_int;
        fn rdma_establish(id: *mut rdma_cm_id) -> c_int;
    }
}
