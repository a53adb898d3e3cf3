//! The values of C's enums and flags.

/// Enums that the libraries give us are plain numbers, since a newer one may know more values.
/// Flags are a type of their own, and `ibv_event_type` is only ever made by us.
macro_rules! constants {
    ($($kind:ident $name:ident: $type:ty { $($member:ident = $value:expr,)* })*) => {
        $(constants!(@$kind $name $type { $($member = $value,)* });)*

        #[cfg(all(test, feature = "verbs"))]
        pub(super) const CONSTANTS: &[(&str, i64)] = &[$($((stringify!($member), $value),)*)*];
    };
    (@numbers $name:ident $type:ty { $($member:ident = $value:expr,)* }) => {
        pub(crate) mod $name {
            pub(crate) type Type = $type;
            $(pub(crate) const $member: Type = $value;)*
        }
    };
    (@flags $name:ident $type:ty { $($member:ident = $value:expr,)* }) => {
        #[derive(Clone, Copy)]
        pub(crate) struct $name(pub(crate) $type);

        impl $name {
            $(pub(crate) const $member: Self = Self($value);)*
        }

        impl std::ops::BitOr for $name {
            type Output = Self;

            fn bitor(self, other: Self) -> Self {
                Self(self.0 | other.0)
            }
        }
    };
    (@closed $name:ident $type:ty { $($member:ident = $value:expr,)* }) => {
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub(crate) enum $name {
            $($member = $value,)*
        }
    };
}

constants! {
    numbers ibv_transport_type: i32 {
        IBV_TRANSPORT_IB = 0,
        IBV_TRANSPORT_IWARP = 1,
    }
    numbers ibv_port_state: u32 {
        IBV_PORT_INIT = 2,
        IBV_PORT_ARMED = 3,
        IBV_PORT_ACTIVE = 4,
        IBV_PORT_ACTIVE_DEFER = 5,
    }
    numbers ibv_qp_type: u32 {
        IBV_QPT_RC = 2,
    }
    numbers ibv_qp_state: u32 {
        IBV_QPS_INIT = 1,
        IBV_QPS_RTR = 2,
        IBV_QPS_RTS = 3,
        IBV_QPS_ERR = 6,
    }
    numbers ibv_wr_opcode: u32 {
        IBV_WR_RDMA_WRITE = 0,
        IBV_WR_SEND = 2,
        IBV_WR_RDMA_READ = 4,
    }
    numbers ibv_wc_status: u32 {
        IBV_WC_SUCCESS = 0,
        IBV_WC_LOC_LEN_ERR = 1,
        IBV_WC_LOC_QP_OP_ERR = 2,
        IBV_WC_LOC_PROT_ERR = 4,
        IBV_WC_WR_FLUSH_ERR = 5,
        IBV_WC_BAD_RESP_ERR = 7,
        IBV_WC_LOC_ACCESS_ERR = 8,
        IBV_WC_REM_INV_REQ_ERR = 9,
        IBV_WC_REM_ACCESS_ERR = 10,
        IBV_WC_REM_OP_ERR = 11,
        IBV_WC_RETRY_EXC_ERR = 12,
        IBV_WC_RNR_RETRY_EXC_ERR = 13,
        IBV_WC_FATAL_ERR = 19,
        IBV_WC_RESP_TIMEOUT_ERR = 20,
    }
    numbers rdma_port_space: u32 {
        RDMA_PS_TCP = 0x0106,
        RDMA_PS_IB = 0x013F,
    }
    numbers rdma_cm_event_type: u32 {
        RDMA_CM_EVENT_ADDR_RESOLVED = 0,
        RDMA_CM_EVENT_ADDR_ERROR = 1,
        RDMA_CM_EVENT_ROUTE_RESOLVED = 2,
        RDMA_CM_EVENT_ROUTE_ERROR = 3,
        RDMA_CM_EVENT_CONNECT_REQUEST = 4,
        RDMA_CM_EVENT_CONNECT_RESPONSE = 5,
        RDMA_CM_EVENT_CONNECT_ERROR = 6,
        RDMA_CM_EVENT_UNREACHABLE = 7,
        RDMA_CM_EVENT_REJECTED = 8,
        RDMA_CM_EVENT_ESTABLISHED = 9,
        RDMA_CM_EVENT_DISCONNECTED = 10,
        RDMA_CM_EVENT_DEVICE_REMOVAL = 11,
        RDMA_CM_EVENT_ADDR_CHANGE = 14,
    }
    flags ibv_access_flags: u32 {
        IBV_ACCESS_LOCAL_WRITE = 1 << 0,
        IBV_ACCESS_REMOTE_WRITE = 1 << 1,
        IBV_ACCESS_REMOTE_READ = 1 << 2,
    }
    flags ibv_send_flags: u32 {
        IBV_SEND_SIGNALED = 1 << 1,
        IBV_SEND_INLINE = 1 << 3,
    }
    flags ibv_qp_attr_mask: u32 {
        IBV_QP_STATE = 1 << 0,
    }
    closed ibv_event_type: u32 {
        IBV_EVENT_CQ_ERR = 0,
        IBV_EVENT_QP_FATAL = 1,
        IBV_EVENT_QP_REQ_ERR = 2,
        IBV_EVENT_QP_ACCESS_ERR = 3,
        IBV_EVENT_COMM_EST = 4,
        IBV_EVENT_DEVICE_FATAL = 8,
        IBV_EVENT_PORT_ACTIVE = 9,
        IBV_EVENT_PORT_ERR = 10,
        IBV_EVENT_LID_CHANGE = 11,
        IBV_EVENT_PKEY_CHANGE = 12,
        IBV_EVENT_SM_CHANGE = 13,
        IBV_EVENT_CLIENT_REREGISTER = 17,
        IBV_EVENT_GID_CHANGE = 18,
    }
}
