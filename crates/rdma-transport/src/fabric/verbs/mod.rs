//! The fabric of `rdma://` and `ib://`: real queue pairs, through `rdma-core-rs`.

mod by_name;
mod cards;
mod completions;
mod domain;
mod endpoint;
mod errors;
mod outage;

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures::{FutureExt, future::BoxFuture};
use rdma_core_rs as rdma;

pub(super) use self::cards::cards;
use self::{endpoint::VerbsEndpoint, outage::OutageWatch};
use super::{Acceptor, Endpoint, Request};
use crate::{Config, Error, ErrorKind, Scheme, memory::Device, sync::offloaded};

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
        return Err(offloaded(rdma::offload_setup, move || unusable(peer, why)).await);
    }
    // The caller's own timeout is what ends the attempt.
    let mut options = rdma::ResolveOptions::new().timeout(config.connect_timeout);
    let mut source = config.source_for(peer);
    if let (None, Some(name)) = (source, config.device.clone()) {
        let find = move || by_name::source(&name, scheme, peer.ip());
        source = offloaded(rdma::offload_setup, find).await?;
    }
    if let Some(source) = source {
        options = options.source(to_rdma(scheme, source, config)?);
    }
    if let Some(class) = config.traffic_class {
        options = options.tos(class);
    }
    if let Some(exponent) = config.ack_exponent() {
        options = options.ack_timeout(rdma::AckTimeout::new(exponent).map_err(errors::convert)?);
    }
    let route = rdma::Route::resolve(to_rdma(scheme, peer, config)?, &options).await;
    let route = route.map_err(errors::convert)?;
    if let Some(name) = &config.device {
        by_name::check(name, route.device())?;
    }
    Ok(Box::new(VerbsEndpoint::active(route).await?))
}

pub(super) async fn listen(
    scheme: Scheme,
    local: SocketAddr,
    config: &Config,
) -> Result<Box<dyn Acceptor>, Error> {
    domain::retire_removed();
    let mut options = rdma::ListenOptions::new();
    if let Some(class) = config.traffic_class {
        options = options.tos(class);
    }
    if let Some(exponent) = config.ack_exponent() {
        options = options.ack_timeout(rdma::AckTimeout::new(exponent).map_err(errors::convert)?);
    }
    let address = to_rdma(scheme, local, config)?;
    let bind = move || {
        if local.ip().to_canonical().is_loopback() {
            let why = "an RDMA listener on loopback would be reachable from the whole fabric";
            return Err(unusable(local, why));
        }
        rdma::Listener::bind(address, &options).map_err(|error| match error {
            rdma::Error::AddressNotAvailable(_) if scheme == Scheme::Rdma => {
                unusable(local, &error.to_string())
            }
            error => errors::convert(error),
        })
    };
    Ok(Box::new(VerbsAcceptor {
        listener: offloaded(rdma::offload_setup, bind).await?,
        arriving: None,
        outage: OutageWatch::new(),
    }))
}

pub(super) async fn devices() -> Result<Vec<Arc<Device>>, Error> {
    let cards = offloaded(rdma::offload_setup, rdma::Device::all).await;
    let cards = match cards.map_err(errors::convert) {
        Err(error) if error.kind() == ErrorKind::NoDevice => Vec::new(),
        cards => cards?,
    };
    domains_of(&cards).await
}

pub(super) async fn devices_named(names: Vec<String>) -> Result<Vec<Arc<Device>>, Error> {
    let open = move || names.iter().map(|it| rdma::Device::open(it)).collect();
    let cards: rdma::Result<Vec<_>> = offloaded(rdma::offload_setup, open).await;
    domains_of(&cards.map_err(errors::convert)?).await
}

async fn domains_of(cards: &[rdma::Device]) -> Result<Vec<Arc<Device>>, Error> {
    let mut devices = Vec::new();
    for card in cards {
        devices.push(domain::Domain::of(card).await?.device);
    }
    Ok(devices)
}

/// Refuses an address, and names those that would work. This blocks.
fn unusable(address: SocketAddr, why: &str) -> Error {
    let usable = rdma::Device::need_one().and_then(|()| rdma::local_addresses());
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

fn to_rdma(scheme: Scheme, socket: SocketAddr, config: &Config) -> Result<rdma::Address, Error> {
    match (scheme, socket.ip()) {
        (Scheme::Ib, IpAddr::V6(gid)) => {
            let mut address = rdma::IbAddress::new(gid.octets().into(), socket.port());
            address.pkey = config.partition_key.unwrap_or(address.pkey);
            Ok(address.into())
        }
        (Scheme::Ib, ip) => {
            let text = format!("ib:// needs a GID, and {ip} is not one");
            Err(Error::new(ErrorKind::InvalidAddress, text))
        }
        _ if config.partition_key.is_some() => {
            let text = "partition_key is for ib://; with rdma://, use the IP address of the \
                        partition's IPoIB interface, such as ib0.8001";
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

struct VerbsAcceptor {
    listener: rdma::Listener,
    /// A request that waits for its device's protection domain to be made.
    arriving: Option<BoxFuture<'static, Result<Request, Error>>>,
    outage: OutageWatch,
}

impl Acceptor for VerbsAcceptor {
    fn local_addr(&self) -> SocketAddr {
        to_socket(self.listener.local_address())
    }

    fn poll_outage(&mut self, cx: &mut Context<'_>) -> Poll<Option<Error>> {
        self.outage.poll(cx, &self.listener)
    }

    fn poll_request(&mut self, cx: &mut Context<'_>) -> Poll<Result<Request, Error>> {
        loop {
            if let Some(arriving) = &mut self.arriving {
                let request = ready!(arriving.poll_unpin(cx));
                self.arriving = None;
                match request {
                    Ok(request) => return Poll::Ready(Ok(request)),
                    Err(error) => tracing::warn!(%error, "rejected a connection"),
                }
            }
            let request = ready!(self.listener.poll_request(cx)).map_err(errors::convert)?;
            self.arriving = Some(Box::pin(async move {
                Ok(Request {
                    private_data: request.private_data().to_vec(),
                    endpoint: Box::new(VerbsEndpoint::passive(request).await?),
                })
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gid_reads_as_an_ipv6_address_and_back() {
        let (socket, config) = ("[fe80::2:c903:0:1]:7471".parse().unwrap(), Config::new());
        let address = to_rdma(Scheme::Ib, socket, &config).unwrap();
        assert_eq!(address.to_string(), "GID [fe80::2:c903:0:1]:7471");
        assert_eq!(to_socket(address), socket);
        assert_eq!(
            to_rdma(Scheme::Rdma, socket, &config).unwrap(),
            socket.into()
        );
        assert!(to_rdma(Scheme::Ib, "192.0.2.1:0".parse().unwrap(), &config).is_err());
    }

    #[test]
    fn a_partition_key_reaches_ib_addresses_and_is_never_dropped_silently() {
        let socket = "[fe80::2:c903:0:1]:7471".parse().unwrap();
        let key = |config| match to_rdma(Scheme::Ib, socket, &config) {
            Ok(rdma::Address::Ib(address)) => address.pkey,
            other => panic!("{other:?}"),
        };
        let partitioned = Config::new().partition_key(0x8001);
        assert_eq!(
            [key(Config::new()), key(partitioned.clone())],
            [0xffff, 0x8001]
        );
        let error = to_rdma(Scheme::Rdma, socket, &partitioned).unwrap_err();
        assert!(error.to_string().contains("IPoIB"), "{error}");
    }
}
