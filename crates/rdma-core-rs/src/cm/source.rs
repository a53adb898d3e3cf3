//! Where a connection leaves from, when that cannot be left to the kernel.
//!
//! librdmacm attaches no device to an id whose device has the node GUID 0. Before versions 56, 50.4
//! and 44.9 it then follows a null pointer as it hands over ADDR_RESOLVED. Binding shows the same lack
//! harmlessly, so no address is resolved before its source has been bound once.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use super::id::Id;
use super::{Address, IbAddress};
use crate::{Device, Error, Fabric, Gid, PortState, Result, device};

/// What to bind to before `peer` is resolved, if anything. This blocks.
pub(super) fn choose(given: Option<Address>, peer: Address) -> Result<Option<Address>> {
    match (given, peer) {
        (Some(source), _) if source.to_c().ss_family != peer.to_c().ss_family => Err(
            Error::Invalid("the source and the destination are of different address families"),
        ),
        (Some(source), _) if source.is_specific() => Ok(given),
        // The kernel may then take any device.
        _ if !peer.is_specific() => device::need_guids().map(|()| given),
        (_, Address::Ip(peer)) => check_route(peer).map(|()| given),
        (_, Address::Ib(peer)) => {
            let gid = port_towards(peer.gid, &active_infiniband_ports()?)?;
            let port = given.map_or(0, |source| source.port());
            Ok(Some(IbAddress { gid, port, ..peer }.into()))
        }
    }
}

/// Fails if the route to `peer` leaves by a device with no GUID. Resolving reports any other fault.
fn check_route(peer: SocketAddr) -> Result<()> {
    let socket = match peer {
        SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)),
        SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)),
    };
    let Ok(socket) = socket else {
        // Without a spare descriptor the route is not known, but connecting needs none.
        return device::need_guids();
    };
    // Connecting it only looks the route up, and sends nothing.
    let source = socket.connect(peer).and_then(|()| socket.local_addr());
    match source.map(|source| Id::owner_of(source.into())) {
        Ok(Err(Error::NoGuid)) => Err(Error::NoGuid),
        _ => Ok(()),
    }
}

/// Each one's GID, and its name for a message.
fn active_infiniband_ports() -> Result<Vec<(Gid, String)>> {
    let mut found = Vec::new();
    for device in Device::all()? {
        for port in device.ports()? {
            if (port.fabric, port.state) == (Fabric::InfiniBand, PortState::Active) {
                let name = format!("{} port {}", device.name(), port.number);
                found.extend(device.gid(port.number, 0)?.map(|gid| (gid, name)));
            }
        }
    }
    Ok(found)
}

/// The kernel would take the first port with the peer's subnet prefix. Most fabrics keep the default
/// prefix, which RoCE ports have too, so that may be a port on another fabric.
fn port_towards(peer: Gid, ports: &[(Gid, String)]) -> Result<Gid> {
    let same_subnet = |(gid, _): &&(Gid, String)| gid.octets()[..8] == peer.octets()[..8];
    match Vec::from_iter(ports.iter().filter(same_subnet))[..] {
        [] => Err(Error::Invalid(
            "no active InfiniBand port has the destination's subnet prefix: see `ibv_devinfo -v`",
        )),
        [(only, _)] => Ok(*only),
        ref several if several.iter().any(|(gid, _)| *gid == peer) => Ok(peer),
        ref several => {
            let names = several.iter().map(|(gid, name)| format!("{gid} ({name})"));
            Err(Error::SeveralPorts(Vec::from_iter(names).join(", ")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_chosen_only_where_there_is_no_doubt() {
        let ports = [("fe80::1", "a"), ("fe80::2", "b"), ("fec0::3", "c")]
            .map(|(gid, name)| (gid.parse().unwrap(), name.to_owned()));
        let towards = |peer: &str| match port_towards(peer.parse().unwrap(), &ports) {
            Ok(gid) => gid.to_string(),
            Err(error) => error.to_string(),
        };
        assert_eq!(
            [towards("fec0::9"), towards("fe80::2")],
            ["fec0::3", "fe80::2"]
        );
        assert!(towards("fe80::9").ends_with("one of: fe80::1 (a), fe80::2 (b)"));
        assert!(towards("fd00::9").starts_with("no active InfiniBand port"));
    }
}
