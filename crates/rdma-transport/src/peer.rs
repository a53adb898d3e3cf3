//! Who is at the other end.

use std::{net::SocketAddr, sync::Arc};

use crate::Address;

/// The other end of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub(crate) address: Address,
    pub(crate) socket: SocketAddr,
    pub(crate) device: Arc<str>,
}

impl Peer {
    /// Its numeric address, whose scheme shows the fabric in use.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Its IP address and queue. A GID reads as an IPv6 address, and `mem://` as loopback.
    pub fn socket_addr(&self) -> SocketAddr {
        self.socket
    }

    /// The local device that reaches it, such as `mlx5_0`; or `tcp`, or `sim`.
    pub fn device(&self) -> &str {
        &self.device
    }
}
