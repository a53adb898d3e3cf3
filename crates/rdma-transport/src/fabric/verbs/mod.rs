//! The fabric of `rdma://` and `ib://`: real queue pairs, through `rdma-core-rs`.

mod domain;
mod endpoint;
mod errors;

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    task::{Context, Poll, ready},
};

use rdma_core_rs as rdma;

use self::endpoint::VerbsEndpoint;
use super::{Acceptor, Endpoint, Request};
use crate::{Config, Error, ErrorKind, Scheme};

/// For `Scheme::Ib` the IPv6 address is a GID.
pub(super) async fn resolve(
    scheme: Scheme,
    peer: SocketAddr,
    config: &Config,
) -> Result<Box<dyn Endpoint>, Error> {
    domain::retire_removed();
    let ip = peer.ip().to_canonical();
    if ip.is_loopback() || ip.is_unspecified() {
        let why = "RDMA reaches this host only through the address of a device";
        return Err(unusable(peer, why));
    }
    // The caller's own timeout is what ends the attempt.
    let mut options = rdma::ResolveOptions::new().timeout(config.connect_timeout);
    if let Some(source) = config.source {
        options = options.source(to_rdma(scheme, SocketAddr::new(source, 0))?);
    }
    if let Some(class) = config.traffic_class {
        options = options.tos(class);
    }
    let route = rdma::Route::resolve(to_rdma(scheme, peer)?, &options).await;
    Ok(Box::new(VerbsEndpoint::active(
        route.map_err(errors::convert)?,
    )?))
}

pub(super) fn listen(
    scheme: Scheme,
    local: SocketAddr,
    config: &Config,
) -> Result<Box<dyn Acceptor>, Error> {
    domain::retire_removed();
    if local.ip().to_canonical().is_loopback() {
        let why = "an RDMA listener on loopback would be reachable from the whole fabric";
        return Err(unusable(local, why));
    }
    let mut options = rdma::ListenOptions::new();
    if let Some(class) = config.traffic_class {
        options = options.tos(class);
    }
    match rdma::Listener::bind(to_rdma(scheme, local)?, &options) {
        Ok(listener) => Ok(Box::new(VerbsAcceptor(listener))),
        Err(error @ rdma::Error::AddressNotAvailable(_)) if scheme == Scheme::Rdma => {
            Err(unusable(local, &error.to_string()))
        }
        Err(error) => Err(errors::convert(error)),
    }
}

/// Refuses an address, and names those that would work.
fn unusable(address: SocketAddr, why: &str) -> Error {
    let usable = match rdma::Device::all() {
        Ok(devices) if devices.is_empty() => Err(rdma::Error::NoDevice),
        Ok(_) => rdma::local_addresses(),
        Err(error) => Err(error),
    };
    let name = |(ip, device): &(IpAddr, rdma::Device)| {
        format!(
            "rdma://{} ({})",
            SocketAddr::new(*ip, address.port()),
            device.name()
        )
    };
    let advice = match usable {
        Ok(usable) if usable.is_empty() => "no RDMA interface has an IP address yet".to_owned(),
        Ok(usable) => format!(
            "use {}",
            usable.iter().map(name).collect::<Vec<_>>().join(" or ")
        ),
        Err(error) => return errors::convert(error),
    };
    Error::new(ErrorKind::InvalidAddress, format!("{why}; {advice}"))
}

fn to_rdma(scheme: Scheme, socket: SocketAddr) -> Result<rdma::Address, Error> {
    match (scheme, socket.ip()) {
        (Scheme::Ib, IpAddr::V6(gid)) => {
            Ok(rdma::IbAddress::new(gid.octets().into(), socket.port()).into())
        }
        (Scheme::Ib, ip) => {
            let text = format!("ib:// needs a GID, and {ip} is not one");
            Err(Error::new(ErrorKind::InvalidAddress, text))
        }
        _ => Ok(socket.into()),
    }
}

fn to_socket(address: rdma::Address) -> SocketAddr {
    match address {
        rdma::Address::Ip(socket) => socket,
        rdma::Address::Ib(ib) => (ib.gid.octets(), ib.port).into(),
        other => (Ipv6Addr::UNSPECIFIED, other.port()).into(),
    }
}

struct VerbsAcceptor(rdma::Listener);

impl Acceptor for VerbsAcceptor {
    fn local_addr(&self) -> SocketAddr {
        to_socket(self.0.local_address())
    }

    fn poll_request(&mut self, cx: &mut Context<'_>) -> Poll<Result<Request, Error>> {
        loop {
            let request = ready!(self.0.poll_request(cx)).map_err(errors::convert)?;
            let private_data = request.private_data().to_vec();
            match VerbsEndpoint::passive(request) {
                Ok(endpoint) => {
                    let endpoint = Box::new(endpoint);
                    return Poll::Ready(Ok(Request {
                        endpoint,
                        private_data,
                    }));
                }
                Err(error) => tracing::warn!(%error, "rejected a connection"),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gid_reads_as_an_ipv6_address_and_back() {
        let socket = "[fe80::2:c903:0:1]:7471".parse().unwrap();
        let address = to_rdma(Scheme::Ib, socket).unwrap();
        assert_eq!(address.to_string(), "GID [fe80::2:c903:0:1]:7471");
        assert_eq!(to_socket(address), socket);
        assert_eq!(to_rdma(Scheme::Rdma, socket).unwrap(), socket.into());
        assert!(to_rdma(Scheme::Ib, "192.0.2.1:0".parse().unwrap()).is_err());
    }
}
