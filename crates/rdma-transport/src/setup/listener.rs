//! Listening on addresses, and following them when they move.

use std::{
    fmt,
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures::future::BoxFuture;
use tokio::time::sleep;

use super::{
    Incoming,
    every_address::{listen_on_all, poll_in_turn},
    group::ListenerGroup,
};
use crate::{
    Address, Config, Error, ErrorKind, Peer, RejectReason, ToAddress,
    fabric::{self, Acceptor, Endpoint, Request},
    wire::{Side, private_data::PrivateData},
};

const REBIND_PAUSE: Duration = Duration::from_millis(250);

/// Listens on one address, or on those of one name. Dropping it frees them and leaves its connections open.
pub struct Listener {
    ports: Vec<Port>,
    turn: usize,
    config: Arc<Config>,
    group: ListenerGroup,
    on_outage: Option<Box<OnOutage>>,
}

type OnOutage = dyn Fn(&Address, Option<&Error>) + Send + Sync;

struct Port {
    address: Address,
    /// While the device is away, the attempts to listen again. They outlive a cancelled `accept`.
    acceptor: Result<Box<dyn Acceptor>, BoxFuture<'static, Box<dyn Acceptor>>>,
    is_down: bool,
}

impl Port {
    fn poll_request(
        &mut self,
        cx: &mut Context<'_>,
        config: &Arc<Config>,
        on_outage: Option<&OnOutage>,
    ) -> Poll<Request> {
        loop {
            let outage = match &mut self.acceptor {
                Err(again) => {
                    self.acceptor = Ok(ready!(again.as_mut().poll(cx)));
                    None
                }
                Ok(acceptor) => match acceptor.poll_request(cx) {
                    Poll::Ready(Ok(request)) => return Poll::Ready(request),
                    Poll::Ready(Err(error)) => {
                        let again = listen_again(self.address.clone(), config.clone());
                        self.acceptor = Err(Box::pin(again));
                        Some(error)
                    }
                    Poll::Pending => ready!(acceptor.poll_outage(cx)),
                },
            };
            if std::mem::replace(&mut self.is_down, outage.is_some()) != self.is_down {
                let address = &self.address;
                match &outage {
                    Some(error) => tracing::warn!(%address, %error, "not listening for now"),
                    None => tracing::info!(%address, "listening again"),
                }
                on_outage.inspect(|tell| tell(address, outage.as_ref()));
            }
        }
    }
}

impl Listener {
    /// Listens on `address`. Port 0 picks a free port.
    ///
    /// For a name, it listens on each of its addresses that this host has. It fails if there is none, or
    /// if another listener has one of them.
    pub async fn bind(address: impl ToAddress, config: Config) -> Result<Self, Error> {
        config.validate_for(Side::Passive)?;
        let wanted = address.to_address()?;
        Self::bind_found(&wanted, &wanted.lookup().await?, config).await
    }

    pub(super) async fn bind_found(
        wanted: &Address,
        found: &[Address],
        config: Config,
    ) -> Result<Self, Error> {
        let config = Arc::new(config);
        let listen = |address: Address| {
            let config = config.clone();
            async move {
                let acceptor = fabric::listen(&address, &config).await?;
                Ok((acceptor.local_addr(), Ok(acceptor)))
            }
        };
        let ports = listen_on_all(wanted, found, listen).await?.into_iter();
        let listener = Self {
            ports: Vec::from_iter(ports.map(|(address, acceptor)| Port {
                address,
                acceptor,
                is_down: false,
            })),
            turn: 0,
            config,
            group: ListenerGroup::new(),
            on_outage: None,
        };
        (listener.local_addresses()).for_each(|it| listener.group.add(it));
        Ok(listener)
    }

    /// Makes it one of `group`, which it leaves when it is dropped. Call it before the first [`accept`](Self::accept).
    pub fn join(&mut self, group: &ListenerGroup) {
        self.leave();
        self.group = group.clone();
        self.local_addresses().for_each(|it| group.add(it));
    }

    fn leave(&self) {
        self.local_addresses().for_each(|it| self.group.remove(it));
    }

    /// The address listened on, with the port that was picked. For a name, the first of them.
    pub fn local_address(&self) -> &Address {
        &self.ports[0].address
    }

    /// Every address listened on.
    pub fn local_addresses(&self) -> impl Iterator<Item = &Address> {
        self.ports.iter().map(|port| &port.address)
    }

    /// Has [`accept`](Self::accept) call `tell` when one of its addresses can no longer be reached, with the reason,
    /// and with `None` when it can again. That is so when its card is gone or its port is down; for a wildcard,
    /// when that holds of every card.
    pub fn on_outage(&mut self, tell: impl Fn(&Address, Option<&Error>) + Send + Sync + 'static) {
        self.on_outage = Some(Box::new(tell));
    }

    /// Waits for a peer that speaks this protocol; others are rejected with a reason.
    ///
    /// If the device is removed, this logs a warning and listens again when it returns. If the
    /// address moves to another device, the listener follows. Cancelling it loses no request.
    ///
    /// Keep calling it while its connections live, since their second queue pairs, for transfers, come through it too.
    pub async fn accept(&mut self) -> Incoming {
        loop {
            let request = poll_fn(|cx| {
                poll_in_turn(&mut self.ports, &mut self.turn, |port| {
                    port.poll_request(cx, &self.config, self.on_outage.as_deref())
                })
            });
            let request = request.await;
            match self.examine(request) {
                Some(incoming) => return incoming,
                None => tokio::task::coop::consume_budget().await,
            }
        }
    }

    fn examine(&self, request: Request) -> Option<Incoming> {
        let endpoint = request.endpoint;
        let socket = endpoint.peer_addr();
        let error = match PrivateData::decode(&request.private_data) {
            Ok(PrivateData::Queue(receives) | PrivateData::Join(receives))
                if self.config.has_tls() && !receives.tls =>
            {
                tracing::info!(peer = %socket, "rejected a connection without TLS");
                reject(endpoint, RejectReason::TlsRequired);
                return None;
            }
            Ok(data @ (PrivateData::Queue(receives) | PrivateData::Join(receives))) => {
                let peer = Peer::of(&*endpoint, self.local_address().at(socket));
                return Some(Incoming {
                    endpoint,
                    peer,
                    receives,
                    is_resuming: matches!(data, PrivateData::Join(_)),
                    config: self.config.clone(),
                    issuer: self.group.issuer(),
                });
            }
            Ok(PrivateData::Bulk(token)) => {
                let peer = Peer::of(&*endpoint, self.local_address().at(socket));
                self.group.redeem(token, peer, endpoint);
                return None;
            }
            Ok(PrivateData::Reject(_)) => Error::protocol("it connected with a reject"),
            Err(error) => error,
        };
        match error.kind() {
            // Unlike a stranger on the port, another version is for an operator to mend.
            ErrorKind::Rejected(_) => {
                tracing::warn!(peer = %socket, %error, "rejected a connection")
            }
            _ => tracing::info!(peer = %socket, %error, "rejected a connection"),
        }
        reject(endpoint, RejectReason::Version);
        None
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.leave();
    }
}

async fn listen_again(address: Address, config: Arc<Config>) -> Box<dyn Acceptor> {
    loop {
        sleep(REBIND_PAUSE).await;
        if let Ok(acceptor) = fabric::listen(&address, &config).await {
            return acceptor;
        }
    }
}

pub(super) fn reject(endpoint: Box<dyn Endpoint>, reason: RejectReason) {
    endpoint.reject(&PrivateData::Reject(reason).encode());
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener")
            .field(self.local_address())
            .finish()
    }
}
