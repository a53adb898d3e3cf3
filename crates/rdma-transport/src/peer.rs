//! Who is at the other end.

use std::{fmt, net::SocketAddr, sync::Arc};

use crate::{Address, fabric::Endpoint, tls::Chain};

/// The other end of a connection.
#[derive(Clone, Eq)]
pub struct Peer {
    pub(crate) address: Address,
    pub(crate) socket: SocketAddr,
    pub(crate) local: SocketAddr,
    pub(crate) device: Arc<str>,
    /// Set by a TLS handshake. Empty for a client that showed no certificate.
    pub(crate) chain: Option<Chain>,
}

impl Peer {
    pub(crate) fn of(endpoint: &dyn Endpoint, address: Address) -> Self {
        Self {
            address,
            socket: endpoint.peer_addr(),
            local: endpoint.local_addr(),
            device: endpoint.device().name.clone(),
            chain: None,
        }
    }

    /// Its numeric address, whose scheme shows the fabric in use.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Its IP address and port. A GID reads as an IPv6 address, and `mem://` as loopback.
    pub fn socket_addr(&self) -> SocketAddr {
        self.socket
    }

    /// This side's IP address and port, in the same form.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// The local device that reaches it, such as `mlx5_0`; or `tcp`, or `sim`.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// Whether the connection has TLS. It is false until the handshake is over.
    pub fn is_encrypted(&self) -> bool {
        self.chain.is_some()
    }

    /// The verified certificates that it showed, if any. Its own is the first.
    #[cfg(feature = "tls")]
    pub fn certs(&self) -> Option<Arc<Vec<rustls::pki_types::CertificateDer<'static>>>> {
        self.chain.clone().filter(|chain| !chain.is_empty())
    }
}

/// Two connections to one peer differ in this side's port, which therefore does not count.
impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        (&self.address, self.socket, &self.device, &self.chain)
            == (&other.address, other.socket, &other.device, &other.chain)
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Peer")
            .field("address", &self.address)
            .field("socket", &self.socket)
            .field("device", &self.device)
            .finish()
    }
}
