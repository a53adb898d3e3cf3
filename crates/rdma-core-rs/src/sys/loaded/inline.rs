//! The verbs of the data path. libibverbs does not export them: its header defines each as a call
//! through the context's table of operations, and so do we.
//!
//! # Safety
//!
//! As in C: the queue is live, and the other pointers are valid for what the verb does with them.

use std::ffi::c_int;

use super::structs::*;

macro_rules! inline_verbs {
    ($(fn $name:ident = $operation:ident($queue:ident: $queue_type:ty $(, $argument:ident: $type:ty)*);)*) => {
        $(
            pub(crate) unsafe fn $name($queue: $queue_type $(, $argument: $type)*) -> c_int {
                // SAFETY: the caller's promise, and a live queue keeps its context open.
                unsafe {
                    match (*(*$queue).context).ops.$operation {
                        Some(operation) => operation($queue $(, $argument)*),
                        None => -libc::EOPNOTSUPP,
                    }
                }
            }
        )*

        #[cfg(all(test, feature = "verbs"))]
        pub(super) const OPERATIONS: &[super::header_tests::Function] = &[$(
            super::header_tests::Function {
                name: stringify!($operation),
                version: "",
                arguments: &[stringify!($queue_type) $(, stringify!($type))*],
                result: "c_int",
            },
        )*];
    };
}

inline_verbs! {
    fn ibv_poll_cq = poll_cq(cq: *mut ibv_cq, entries: c_int, completions: *mut ibv_wc);
    fn ibv_req_notify_cq = req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int);
    fn ibv_post_send = post_send(qp: *mut ibv_qp, first: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr);
    fn ibv_post_recv = post_recv(qp: *mut ibv_qp, first: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr);
}
