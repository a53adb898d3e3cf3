//! Which of this host's IP addresses RDMA can use.

use std::net::{IpAddr, SocketAddr};
use std::ptr::null_mut;

use super::Address;
use super::id::Id;
use crate::error::check;
use crate::{Device, Error, Result};

/// The IP addresses that a listener can bind to, each with its device.
///
/// Loopback and IPv6 link-local addresses are left out. So are those of a device with no GUID, which
/// is an error if there are no others.
pub fn local_addresses() -> Result<Vec<(IpAddr, Device)>> {
    let (mut usable, mut lacks_guid) = (Vec::new(), false);
    for ip in interface_addresses()? {
        // Binding is the one test that holds for RoCE, iWARP and IPoIB alike.
        let address = SocketAddr::new(ip, 0).into();
        let mut id = match Id::new(address) {
            Err(Error::NoDevice) => break,
            id => id?,
        };
        match id.bind(address) {
            Ok(()) => usable.extend(id.device()?.map(|device| (ip, device))),
            Err(error) => lacks_guid |= matches!(error, Error::NoGuid),
        }
    }
    match usable.is_empty() && lacks_guid {
        true => Err(Error::NoGuid),
        false => Ok(usable),
    }
}

fn interface_addresses() -> Result<Vec<IpAddr>> {
    let mut list = null_mut();
    // SAFETY: `list` is writable.
    check("getifaddrs", unsafe { libc::getifaddrs(&mut list) })?;
    let mut addresses = Vec::new();
    // SAFETY: the list and its addresses are valid until it is freed, after the walk.
    unsafe {
        let mut next = list;
        while let Some(entry) = next.as_ref() {
            if !entry.ifa_addr.is_null()
                && let Some(Address::Ip(address)) = Address::from_c(entry.ifa_addr)
            {
                addresses.push(address.ip());
            }
            next = entry.ifa_next;
        }
        libc::freeifaddrs(list);
    }
    addresses.retain(|ip| {
        !ip.is_loopback() && !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
    });
    Ok(addresses)
}
