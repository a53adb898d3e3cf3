//! The C structs.
//!
//! Each says how much of its C type it covers:
//!
//! - `Whole`: all of it.
//! - `Prefix`: the first fields of something that only the libraries allocate. These stop short of
//!   any `pthread_mutex_t`, whose size differs between architectures.
//! - `Padded`: at least all of it. We allocate it, and the C type has grown before or ends in
//!   unions that we leave zeroed.
//!
//! A field whose name begins with `_` stands for C fields that are never named here. A string gives
//! C's spelling of a type or field where that differs.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::sockaddr_storage;

use super::constants::*;

macro_rules! structs {
    ($($extent:ident $keyword:ident $name:ident $($c_type:literal)? {
        $($field:ident $($c_field:literal)?: $type:ty,)*
    })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub(crate) $keyword $name {
                $(pub(crate) $field: $type,)*
            }
        )*

        #[cfg(all(test, feature = "verbs"))]
        pub(super) const STRUCTS: &[super::header_tests::Struct] = {
            use super::header_tests::{Extent, Field, Struct, last};
            &[$(Struct {
                name: stringify!($name),
                c_type: last(&[concat!(stringify!($keyword), " ", stringify!($name)) $(, $c_type)?]),
                extent: Extent::$extent,
                size: size_of::<$name>(),
                align: align_of::<$name>(),
                fields: &[$(Field {
                    name: last(&[stringify!($field) $(, $c_field)?]),
                    offset: std::mem::offset_of!($name, $field),
                    size: size_of::<$type>(),
                },)*],
            },)*]
        };
    };
}

pub(crate) type _compat_ibv_port_attr = ibv_port_attr;

structs! {
    Prefix struct ibv_device {
        _ops: [*mut c_void; 2],
        node_type: c_int,
        transport_type: ibv_transport_type::Type,
        name: [c_char; 64],
    }
    Whole struct ibv_context_ops {
        _before_poll_cq: [*mut c_void; 11],
        poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
        _before_post_send: [*mut c_void; 12],
        post_send: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int>,
        post_recv: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int>,
        _rest: [*mut c_void; 5],
    }
    Prefix struct ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
    }
    Whole struct ibv_device_attr {
        fw_ver: [c_char; 64],
        node_guid: u64,
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: c_int,
        max_qp_wr: c_int,
        device_cap_flags: c_uint,
        max_sge: c_int,
        max_sge_rd: c_int,
        max_cq: c_int,
        max_cqe: c_int,
        max_mr: c_int,
        max_pd: c_int,
        max_qp_rd_atom: c_int,
        _other_reads: [c_int; 2],
        max_qp_init_rd_atom: c_int,
        _other_limits: [c_int; 16],
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }
    Padded struct ibv_port_attr {
        state: ibv_port_state::Type,
        max_mtu: c_uint,
        active_mtu: c_uint,
        gid_tbl_len: c_int,
        port_cap_flags: u32,
        max_msg_sz: u32,
        _counters: [u32; 2],
        pkey_tbl_len: u16,
        lid: u16,
        _link: [u8; 10],
        link_layer: u8,
        _later: [u8; 33],
    }
    Whole union ibv_gid {
        raw: [u8; 16],
        global: [u64; 2],
    }
    Whole union ibv_async_event_element_t "MEMBER(struct ibv_async_event, element)" {
        qp: *mut ibv_qp,
        port_num: c_int,
    }
    Whole struct ibv_async_event {
        element: ibv_async_event_element_t,
        event_type: c_uint,
    }
    Prefix struct ibv_pd {
        context: *mut ibv_context,
    }
    Whole struct ibv_mr {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }
    Whole struct ibv_comp_channel {
        context: *mut ibv_context,
        fd: c_int,
        refcnt: c_int,
    }
    Prefix struct ibv_cq {
        context: *mut ibv_context,
    }
    Whole struct ibv_wc {
        wr_id: u64,
        status: ibv_wc_status::Type,
        opcode: c_uint,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        _rest: [u32; 4],
    }
    Prefix struct ibv_qp {
        context: *mut ibv_context,
        _parts: [*mut c_void; 5],
        handle: u32,
        qp_num: u32,
    }
    Whole struct ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }
    Whole struct ibv_qp_init_attr {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut c_void,
        cap: ibv_qp_cap,
        qp_type: ibv_qp_type::Type,
        sq_sig_all: c_int,
    }
    Whole struct ibv_global_route {
        dgid: ibv_gid,
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }
    Whole struct ibv_ah_attr {
        grh: ibv_global_route,
        _rest: [u8; 7],
    }
    Whole struct ibv_qp_attr {
        qp_state: ibv_qp_state::Type,
        _path: [u32; 8],
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        _partitions_and_draining: [u8; 6],
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        _timers: [u8; 7],
        rate_limit: u32,
    }
    Whole struct ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }
    Whole struct rdma_t "MEMBER(struct ibv_send_wr, wr.rdma)" {
        remote_addr: u64,
        rkey: u32,
    }
    Prefix union wr_t "MEMBER(struct ibv_send_wr, wr)" {
        rdma: rdma_t,
    }
    Padded struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: ibv_wr_opcode::Type,
        send_flags: c_uint,
        imm_data: u32,
        wr "wr.rdma": wr_t,
        _other_opcodes: [u64; 9],
    }
    Whole struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }
    Whole struct rdma_event_channel {
        fd: c_int,
    }
    Whole struct rdma_addr {
        src_addr_union "src_storage": sockaddr_storage,
        dst_addr_union "dst_storage": sockaddr_storage,
        _gids: [ibv_gid; 2],
        pkey "addr.ibaddr.pkey": u16,
    }
    Prefix struct ibv_sa_path_rec {
        _gids: [ibv_gid; 2],
        _route: [u32; 5],
        numb_path: u8,
        pkey: u16,
    }
    Whole struct rdma_route {
        addr: rdma_addr,
        path_rec: *mut ibv_sa_path_rec,
        num_paths: c_int,
    }
    Prefix struct rdma_cm_id {
        verbs: *mut ibv_context,
        channel: *mut rdma_event_channel,
        context: *mut c_void,
        qp: *mut ibv_qp,
        route: rdma_route,
        ps: rdma_port_space::Type,
        port_num: u8,
    }
    Whole struct rdma_conn_param {
        private_data: *const c_void,
        private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        srq: u8,
        qp_num: u32,
    }
    Prefix struct param_t "MEMBER(struct rdma_cm_event, param)" {
        conn: rdma_conn_param,
    }
    Prefix struct rdma_cm_event {
        id: *mut rdma_cm_id,
        listen_id: *mut rdma_cm_id,
        event: rdma_cm_event_type::Type,
        status: c_int,
        param "param.conn": param_t,
    }
}
