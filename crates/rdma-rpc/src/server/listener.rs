//! A listener of either kind: native, or for ordinary gRPC.

use futures::future::BoxFuture;
#[cfg(feature = "grpc")]
use rdma_transport::grpc;
use rdma_transport::{self as native, Config};

use crate::{Address, Error, Peer, RejectReason};

pub(super) enum Listener {
    Native(native::Listener),
    #[cfg(feature = "grpc")]
    Grpc(grpc::Listener),
}

pub(super) enum Incoming {
    Native(native::Incoming),
    #[cfg(feature = "grpc")]
    Grpc(grpc::Incoming),
}

impl Listener {
    /// Boxed, so that it is [compiled once](crate::erased).
    #[inline(never)]
    pub(super) fn bind(
        address: Address,
        config: Config,
    ) -> BoxFuture<'static, Result<Self, Error>> {
        Box::pin(async move {
            #[cfg(feature = "grpc")]
            if address.scheme() == crate::Scheme::Grpc {
                return grpc::Listener::bind(&address, config).await.map(Self::Grpc);
            }
            native::Listener::bind(address, config)
                .await
                .map(Self::Native)
        })
    }

    pub(super) fn local_addresses(&self) -> Vec<Address> {
        match self {
            Self::Native(listener) => listener.local_addresses().cloned().collect(),
            #[cfg(feature = "grpc")]
            Self::Grpc(listener) => listener.local_addresses().cloned().collect(),
        }
    }

    pub(super) async fn accept(&mut self) -> Incoming {
        match self {
            Self::Native(listener) => Incoming::Native(listener.accept().await),
            #[cfg(feature = "grpc")]
            Self::Grpc(listener) => Incoming::Grpc(listener.accept().await),
        }
    }
}

impl Incoming {
    pub(super) fn peer(&self) -> &Peer {
        match self {
            Self::Native(incoming) => incoming.peer(),
            #[cfg(feature = "grpc")]
            Self::Grpc(incoming) => incoming.peer(),
        }
    }

    pub(super) fn is_resuming(&self) -> bool {
        matches!(self, Self::Native(incoming) if incoming.is_resuming())
    }

    /// A gRPC client is only hung up on, since telling it why would take a whole handshake.
    pub(super) fn reject(self, reason: RejectReason) {
        match self {
            Self::Native(incoming) => incoming.reject(reason),
            #[cfg(feature = "grpc")]
            Self::Grpc(incoming) => {
                tracing::debug!(peer = %incoming.peer().address(), ?reason, "rejected a connection");
            }
        }
    }
}
