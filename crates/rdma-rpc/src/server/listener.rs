//! One address of a server, and its listener of either kind: native, or for ordinary gRPC.

use std::{sync::Mutex, time::Duration};

use futures::{
    StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
#[cfg(feature = "grpc")]
use rdma_transport::grpc;
use rdma_transport::{self as native, Config, ListenerGroup};

use super::states::{Entries, ListenerState};
use crate::{Address, Error, ErrorKind, Peer, RejectReason};

/// Between the tries on an optional address.
const RETRY: Duration = Duration::from_secs(2);

/// An address that a server was given.
pub(super) struct Port {
    address: Address,
    config: Config,
    /// For an optional address, why there is none yet.
    listener: Result<Listener, Error>,
    /// Last, so that an address is free by the time that it shows as closed.
    entries: Entries,
}

/// What comes to any of a server's ports. Clearing or dropping it frees their addresses.
pub(super) type Requests = Mutex<stream::SelectAll<BoxStream<'static, Incoming>>>;

enum Listener {
    Native(native::Listener),
    #[cfg(feature = "grpc")]
    Grpc(grpc::Listener),
}

pub(super) enum Incoming {
    Native(native::Incoming),
    Rail(native::RailRequest),
    #[cfg(feature = "grpc")]
    Grpc(grpc::Incoming),
}

impl Port {
    /// Boxed, so that it is [compiled once](crate::erased).
    #[inline(never)]
    pub(super) fn bind(
        address: Address,
        config: Config,
        entries: Entries,
    ) -> BoxFuture<'static, Result<Self, Error>> {
        Box::pin(async move {
            let listener = match Listener::bind(&address, config.clone()).await {
                Err(error) if entries.is_optional && is_lack_of_this_host(&error) => {
                    tracing::warn!(%address, %error, "not listening on an optional address for now");
                    Err(error)
                }
                listener => Ok(listener?),
            };
            Ok(Self::new(address, config, entries, listener))
        })
    }

    #[cfg(feature = "grpc")]
    pub(super) async fn bind_in_the_clear(
        address: Address,
        config: Config,
        entries: Entries,
    ) -> Result<Self, Error> {
        let listener = grpc::Listener::bind_in_the_clear(&address, config.clone()).await?;
        Ok(Self::new(
            address,
            config,
            entries,
            Ok(Listener::Grpc(listener)),
        ))
    }

    fn new(
        address: Address,
        config: Config,
        entries: Entries,
        listener: Result<Listener, Error>,
    ) -> Self {
        let mut port = Self {
            address,
            config,
            entries,
            listener,
        };
        port.show();
        port
    }

    fn show(&mut self) {
        match &mut self.listener {
            Ok(listener) => {
                (self.entries).replace(&listener.local_addresses(), &ListenerState::Listening);
                listener.on_outage(&self.entries);
            }
            Err(error) => {
                let down = ListenerState::Down(error.clone());
                self.entries
                    .replace(std::slice::from_ref(&self.address), &down);
            }
        }
    }

    /// What it listens on, or why it does not.
    pub(super) fn local_addresses(&self) -> Result<Vec<Address>, Error> {
        self.listener
            .as_ref()
            .map(Listener::local_addresses)
            .map_err(Error::clone)
    }

    fn join(&mut self, group: &ListenerGroup) {
        if let Ok(Listener::Native(listener)) = &mut self.listener {
            listener.join(group);
        }
    }

    /// A connection to one of `ports` can have rails to all.
    pub(super) fn all_requests(ports: Vec<Self>) -> Requests {
        let (group, rails) = ListenerGroup::screened();
        let ports = ports.into_iter().map(|it| it.requests(group.clone()));
        stream::select_all(ports.chain([rails.map(Incoming::Rail).boxed()])).into()
    }

    fn requests(mut self, group: ListenerGroup) -> BoxStream<'static, Incoming> {
        self.join(&group);
        let next = |(mut port, group): (Self, _)| async move {
            Some((port.accept(&group).await, (port, group)))
        };
        stream::unfold((self, group), next).boxed()
    }

    async fn accept(&mut self, group: &ListenerGroup) -> Incoming {
        loop {
            if let Ok(listener) = &mut self.listener {
                return listener.accept().await;
            }
            tokio::time::sleep(RETRY).await;
            self.listener = Box::pin(Listener::bind(&self.address, self.config.clone())).await;
            if self.listener.is_ok() {
                tracing::info!(address = %self.address, "listening on an optional address");
            }
            self.join(group);
            self.show();
        }
    }
}

/// As against a fault that any host would have, such as a port that is taken.
fn is_lack_of_this_host(error: &Error) -> bool {
    use ErrorKind::{DeviceRemoved, InvalidAddress, NoDevice, Unreachable};
    matches!(
        error.kind(),
        NoDevice | DeviceRemoved | InvalidAddress | Unreachable
    )
}

impl Listener {
    async fn bind(address: &Address, config: Config) -> Result<Self, Error> {
        #[cfg(feature = "grpc")]
        if address.scheme() == crate::Scheme::Grpc {
            return grpc::Listener::bind(address, config).await.map(Self::Grpc);
        }
        native::Listener::bind(address, config)
            .await
            .map(Self::Native)
    }

    fn on_outage(&mut self, entries: &Entries) {
        match self {
            Self::Native(listener) => listener.on_outage(entries.on_outage()),
            #[cfg(feature = "grpc")]
            Self::Grpc(_) => {}
        }
    }

    fn local_addresses(&self) -> Vec<Address> {
        match self {
            Self::Native(listener) => listener.local_addresses().cloned().collect(),
            #[cfg(feature = "grpc")]
            Self::Grpc(listener) => listener.local_addresses().cloned().collect(),
        }
    }

    async fn accept(&mut self) -> Incoming {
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
            Self::Rail(rail) => rail.peer(),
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
            Self::Rail(rail) => rail.reject(reason),
            #[cfg(feature = "grpc")]
            Self::Grpc(incoming) => {
                tracing::debug!(peer = %incoming.peer().address(), ?reason, "rejected a connection");
            }
        }
    }
}
