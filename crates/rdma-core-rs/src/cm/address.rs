//! IP and InfiniBand addresses, and their C forms.

use std::fmt;
use std::net::{SocketAddr, SocketAddrV6};
use std::path::Path;

use crate::sys::{self, Plain};
use crate::{Device, Error, Gid, Result};

pub(super) const AF_IB: libc::sa_family_t = 27;

/// A service id is the port space followed by the port.
const SERVICE_PREFIX: u64 = (sys::rdma_port_space::RDMA_PS_IB as u64) << 16;

/// Where a listener or a connection's end is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Address {
    /// An IPv4 or IPv6 address of an RDMA interface: RoCE, iWARP or IPoIB.
    Ip(SocketAddr),
    /// A GID, for InfiniBand without IPoIB.
    Ib(IbAddress),
}

/// An `AF_IB` address. It works on native InfiniBand only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct IbAddress {
    /// The InfiniBand port's GID. All zeros listens on every port.
    pub gid: Gid,
    /// The service's port number.
    pub port: u16,
    /// The partition key.
    pub pkey: u16,
}

impl IbAddress {
    /// An address in the default partition.
    pub fn new(gid: Gid, port: u16) -> Self {
        Self {
            gid,
            port,
            pkey: 0xffff,
        }
    }

    /// ibacm is asked for a path without the partition key, and answers from the port's first
    /// partition. The top bit of a key is only the kind of membership.
    pub(super) fn check_partition(&self, of_path: u16) -> Result<()> {
        match (self.pkey ^ of_path) & 0x7fff {
            0 => Ok(()),
            _ => Err(Error::Invalid(
                "the path that was found lies in another partition, since ibacm ignores the \
                 partition key: stop ibacm, or use the address of the partition's IPoIB interface",
            )),
        }
    }
}

/// `struct sockaddr_ib`, which the bindings lack. All but `family` and `scope_id` is big-endian.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct SockaddrIb {
    family: libc::sa_family_t,
    pkey: u16,
    flow_info: u32,
    gid: [u8; 16],
    service_id: u64,
    service_id_mask: u64,
    scope_id: u64,
}

impl Address {
    /// The port number.
    pub fn port(&self) -> u16 {
        match self {
            Self::Ip(address) => address.port(),
            Self::Ib(address) => address.port,
        }
    }

    pub(super) fn any_port(mut self) -> Self {
        match &mut self {
            Self::Ip(address) => address.set_port(0),
            Self::Ib(address) => address.port = 0,
        }
        self
    }

    pub(super) fn is_ib(&self) -> bool {
        matches!(self, Self::Ib(_))
    }

    /// An `AF_IB` listener matches every request for its port, even one that was meant for an IP
    /// address. So the two families keep to different port spaces.
    pub(super) fn port_space(&self) -> sys::rdma_port_space::Type {
        match self {
            Self::Ip(_) => sys::rdma_port_space::RDMA_PS_TCP,
            Self::Ib(_) => sys::rdma_port_space::RDMA_PS_IB,
        }
    }

    /// Whether it belongs to one device. The kernel takes loopback for a wildcard.
    pub(super) fn is_specific(&self) -> bool {
        let ip = match self {
            Self::Ip(address) => address.ip(),
            Self::Ib(address) => address.gid.octets().into(),
        };
        !ip.is_unspecified() && !ip.is_loopback()
    }

    /// The kernel's answers to `AF_IB` on other fabrics vary, and none names the cause.
    pub(super) fn check_fabric(&self) -> Result<()> {
        if self.is_ib() && !Device::all()?.iter().any(Device::has_infiniband) {
            return Err(Error::NoInfiniBand);
        }
        Ok(())
    }

    /// The kernel lets an `AF_IB` id listen in any network namespace, but looks for it only in the first.
    pub(super) fn check_namespace(&self) -> Result<()> {
        // Every namespace has the first of these, and only the first namespace has the second.
        let has = |setting| Path::new("/proc/sys/net").join(setting).exists();
        if self.is_ib() && has("core/somaxconn") && !has("rdma_ucm") {
            return Err(Error::Invalid(
                "a listener on a GID gets no request outside the host's own network namespace: give \
                 the container the host's network, or listen on an IPoIB address",
            ));
        }
        Ok(())
    }

    /// The kernel's answer to a link-local address with no scope is a bare EINVAL.
    pub(super) fn check_scope(&self) -> Result<()> {
        match self {
            Self::Ip(SocketAddr::V6(v6))
                if v6.ip().is_unicast_link_local() && v6.scope_id() == 0 =>
            {
                Err(Error::Invalid(
                    "a link-local address needs its interface as a scope, as in [fe80::1%eth0]",
                ))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn to_c(self) -> libc::sockaddr_storage {
        match self {
            Self::Ip(SocketAddr::V4(address)) => {
                let mut c = libc::sockaddr_in::zeroed();
                c.sin_family = libc::AF_INET as _;
                c.sin_port = address.port().to_be();
                c.sin_addr.s_addr = address.ip().to_bits().to_be();
                store(c)
            }
            Self::Ip(SocketAddr::V6(address)) => {
                let mut c = libc::sockaddr_in6::zeroed();
                c.sin6_family = libc::AF_INET6 as _;
                c.sin6_port = address.port().to_be();
                c.sin6_flowinfo = address.flowinfo();
                c.sin6_addr.s6_addr = address.ip().octets();
                c.sin6_scope_id = address.scope_id();
                store(c)
            }
            Self::Ib(address) => store(SockaddrIb {
                family: AF_IB,
                pkey: address.pkey.to_be(),
                flow_info: 0,
                gid: address.gid.octets(),
                service_id: (SERVICE_PREFIX | u64::from(address.port)).to_be(),
                // Leaving the port out of the mask lets the kernel choose one.
                service_id_mask: if address.port == 0 { !0xffff } else { u64::MAX }.to_be(),
                scope_id: 0,
            }),
        }
    }

    /// # Safety
    ///
    /// `c` points to a whole socket address of the family that it states.
    pub(super) unsafe fn from_c(c: *const libc::sockaddr) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            Some(match (*c).sa_family {
                AF_IB => {
                    let c = c.cast::<SockaddrIb>().read_unaligned();
                    let port = u64::from_be(c.service_id) as u16;
                    Self::Ib(IbAddress {
                        gid: c.gid.into(),
                        port,
                        pkey: u16::from_be(c.pkey),
                    })
                }
                family if i32::from(family) == libc::AF_INET => {
                    let c = c.cast::<libc::sockaddr_in>().read_unaligned();
                    Self::Ip((c.sin_addr.s_addr.to_ne_bytes(), u16::from_be(c.sin_port)).into())
                }
                family if i32::from(family) == libc::AF_INET6 => {
                    let c = c.cast::<libc::sockaddr_in6>().read_unaligned();
                    let (ip, port) = (c.sin6_addr.s6_addr.into(), u16::from_be(c.sin6_port));
                    Self::Ip(SocketAddrV6::new(ip, port, c.sin6_flowinfo, c.sin6_scope_id).into())
                }
                _ => return None,
            })
        }
    }
}

fn store<T: Copy>(address: T) -> libc::sockaddr_storage {
    const { assert!(size_of::<T>() <= size_of::<libc::sockaddr_storage>()) };
    let mut storage = libc::sockaddr_storage::zeroed();
    // SAFETY: it fits, and socket addresses have no padding to leave undefined.
    unsafe { (&raw mut storage).cast::<T>().write_unaligned(address) };
    storage
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self::Ip(address)
    }
}

impl From<IbAddress> for Address {
    fn from(address: IbAddress) -> Self {
        Self::Ib(address)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Ib(address) => write!(f, "GID [{}]:{}", address.gid, address.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_must_be_in_the_partition_with_either_membership() {
        let mut address = IbAddress::new([1; 16].into(), 7471);
        address.pkey = 0x8001;
        assert!(address.check_partition(0x8001).is_ok() && address.check_partition(1).is_ok());
        let error = address.check_partition(0xffff).unwrap_err();
        assert!(error.to_string().contains("ibacm"), "{error}");
    }
}
