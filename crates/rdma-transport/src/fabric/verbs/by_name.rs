//! Connecting from a card that is known by its name. The CM knows cards only by their addresses.

use std::net::{IpAddr, SocketAddr};

use rdma_core_rs::{self as rdma, Fabric, PortState};

use super::errors::convert;
use crate::{Error, ErrorKind, Scheme, wire::transfer::mapped};

/// The address of the card `name` from which to reach `peer`. There is none to give for a link-local
/// peer, whose own address names the interface. This blocks.
pub(super) fn source(
    name: &str,
    scheme: Scheme,
    peer: IpAddr,
) -> Result<Option<SocketAddr>, Error> {
    let card = rdma::Device::open(name).map_err(convert)?;
    let (own, lacking) = match (scheme, peer) {
        (Scheme::Ib, _) => (gids(&card).map_err(convert)?, "active InfiniBand port"),
        (_, IpAddr::V6(peer)) if peer.is_unicast_link_local() => return Ok(None),
        _ => {
            let all = rdma::local_addresses().map_err(convert)?.into_iter();
            let own = all.filter(|(_, device)| *device == card).map(|(ip, _)| ip);
            (
                own.collect(),
                if peer.is_ipv4() {
                    "IPv4 address"
                } else {
                    "IPv6 address"
                },
            )
        }
    };
    let none = || {
        Error::new(
            ErrorKind::Unreachable,
            format!("the card {name} has no {lacking}"),
        )
    };
    Ok(Some(SocketAddr::new(
        nearest(&own, peer).ok_or_else(none)?,
        0,
    )))
}

/// A bond, or a `source` that is set, can lead to another card.
pub(super) fn check(name: &str, used: &rdma::Device) -> Result<(), Error> {
    if used.name() == name {
        return Ok(());
    }
    let text = format!(
        "the route leaves by the card {}, and `device` is {name}",
        used.name()
    );
    Err(Error::new(ErrorKind::Unreachable, text))
}

pub(super) fn gids(card: &rdma::Device) -> rdma::Result<Vec<IpAddr>> {
    let mut gids = Vec::new();
    for port in card.ports()? {
        if (port.fabric, port.state) == (Fabric::InfiniBand, PortState::Active) {
            gids.extend(
                card.gid(port.number, 0)?
                    .map(|gid| IpAddr::from(gid.octets())),
            );
        }
    }
    Ok(gids)
}

/// The one that shares the longest prefix with `peer`, as a card with several VLANs needs.
fn nearest(own: &[IpAddr], peer: IpAddr) -> Option<IpAddr> {
    let bits = |ip| mapped(ip).to_bits();
    let of_its_family = own.iter().filter(|it| it.is_ipv4() == peer.is_ipv4());
    of_its_family
        .min_by_key(|it| bits(**it) ^ bits(peer))
        .copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_source_is_in_the_peers_subnet_and_family() {
        let own = ["10.1.0.5", "10.2.0.5", "fd00::5"].map(|it| it.parse().unwrap());
        let towards = |peer: &str| nearest(&own, peer.parse().unwrap());
        assert_eq!(
            ["10.1.7.7", "10.2.0.9", "fd01::1"].map(towards),
            own.map(Some)
        );
        assert_eq!(nearest(&own[2..], own[0]), None);
    }
}
