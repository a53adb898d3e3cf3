//! Plain descriptions of devices and ports.

use std::fmt;
use std::net::{AddrParseError, Ipv6Addr};
use std::str::FromStr;

use crate::sys;

/// The kind of network behind a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fabric {
    /// Native InfiniBand.
    InfiniBand,
    /// InfiniBand's transport over Ethernet, including Soft-RoCE (rxe).
    Roce,
    /// RDMA over TCP, including software iWARP (siw).
    Iwarp,
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Roce => "RoCE",
            Self::Iwarp => "iWARP",
        })
    }
}

/// A port's 128-bit global identifier, written like an IPv6 address.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Gid(Ipv6Addr);

impl Gid {
    /// The bytes, in network order.
    pub fn octets(self) -> [u8; 16] {
        self.0.octets()
    }
}

impl From<[u8; 16]> for Gid {
    fn from(octets: [u8; 16]) -> Self {
        Self(octets.into())
    }
}

impl FromStr for Gid {
    type Err = AddrParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gid({self})")
    }
}

/// What a device is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Identity {
    /// Its provider in rdma-core, such as `mlx5`, as told by the vendor; or `unknown`.
    pub provider: &'static str,
    /// The vendor's PCI number or IEEE identifier.
    pub vendor_id: u32,
    /// The vendor's number for the model.
    pub part_id: u32,
    /// The firmware's version.
    pub firmware: String,
}

impl Identity {
    pub(super) fn new(attr: &sys::ibv_device_attr, provider: &'static str) -> Self {
        let text = attr.fw_ver.map(|letter| letter.to_ne_bytes()[0]);
        let text = text.split(|&byte| byte == 0).next().unwrap_or_default();
        Self {
            provider,
            vendor_id: attr.vendor_id,
            part_id: attr.vendor_part_id,
            firmware: String::from_utf8_lossy(text).into(),
        }
    }
}

/// The most that a device supports.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// Ports, numbered from 1.
    pub ports: u8,
    /// Queue pairs.
    pub max_queue_pairs: usize,
    /// Requests in one send or receive queue.
    pub max_queue_depth: usize,
    /// Entries in one completion queue.
    pub max_completions: usize,
    /// Buffers in one SEND, WRITE or receive.
    pub max_segments: usize,
    /// Buffers in one READ.
    pub max_read_segments: usize,
    /// READs in flight on one queue pair, in each direction.
    pub max_reads: u8,
    /// Memory regions.
    pub max_regions: usize,
    /// Bytes in one memory region.
    pub max_region_len: u64,
}

impl Limits {
    pub(super) fn new(attr: &sys::ibv_device_attr) -> Self {
        let count = |value: i32| usize::try_from(value).unwrap_or(0);
        Self {
            ports: attr.phys_port_cnt,
            max_queue_pairs: count(attr.max_qp),
            max_queue_depth: count(attr.max_qp_wr),
            max_completions: count(attr.max_cqe),
            max_segments: count(attr.max_sge),
            max_read_segments: count(attr.max_sge_rd),
            // 255 means "automatic" to librdmacm.
            max_reads: attr
                .max_qp_rd_atom
                .min(attr.max_qp_init_rd_atom)
                .clamp(0, 254) as u8,
            max_regions: count(attr.max_mr),
            max_region_len: attr.max_mr_size,
        }
    }
}

/// Whether a port can carry traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PortState {
    /// There is no link.
    Down,
    /// There is a link, but no subnet manager has activated it.
    Initializing,
    /// The port works.
    Active,
}

/// A port, as it was when asked.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Port {
    /// The port's number, from 1.
    pub number: u8,
    /// Whether it can carry traffic.
    pub state: PortState,
    /// The kind of network.
    pub fabric: Fabric,
    /// The active MTU in bytes.
    pub mtu: usize,
    /// The longest message in bytes.
    pub max_message_len: u32,
    /// The local identifier, on InfiniBand.
    pub lid: u16,
    /// Entries in the GID table.
    pub gid_table_len: usize,
}

impl Port {
    pub(super) fn new(number: u8, attr: &sys::ibv_port_attr, iwarp: bool) -> Self {
        use sys::ibv_port_state::*;
        Self {
            number,
            state: match attr.state {
                IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => PortState::Active,
                IBV_PORT_INIT | IBV_PORT_ARMED => PortState::Initializing,
                _ => PortState::Down,
            },
            fabric: match attr.link_layer {
                _ if iwarp => Fabric::Iwarp,
                sys::LINK_LAYER_ETHERNET => Fabric::Roce,
                _ => Fabric::InfiniBand,
            },
            mtu: 128 << attr.active_mtu.min(5),
            max_message_len: attr.max_msg_sz,
            lid: attr.lid,
            gid_table_len: usize::try_from(attr.gid_tbl_len).unwrap_or(0),
        }
    }
}
