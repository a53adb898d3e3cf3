//! What the listeners of one server share: their addresses, and the tokens that tie each lane to its connection.

use std::{
    collections::HashMap,
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex, Weak},
};

use tokio::sync::{mpsc, oneshot};

use super::listener::reject;
use crate::{
    Address, Error, ErrorKind, Peer, RejectReason, Scheme, fabric::Endpoint, sync::lock,
    wire::Token,
};

/// The listeners of one server. A connection that any of them has accepted can have [rails](crate::Rails) through
/// all. Clones share it.
#[derive(Clone, Default)]
pub struct ListenerGroup(Arc<Group>);

#[derive(Default)]
struct Group {
    state: Mutex<State>,
    /// Where rails go to be judged, if anywhere. Each has used up a token, which bounds their number.
    screen: Option<mpsc::UnboundedSender<RailRequest>>,
}

#[derive(Default)]
struct State {
    addresses: Vec<Address>,
    claims: HashMap<Token, Claimant>,
    issued: u64,
}

struct Claimant {
    serial: u64,
    /// Where the request has to come from. A further rail comes from another address.
    host: Option<IpAddr>,
    connection: oneshot::Sender<Box<dyn Endpoint>>,
}

/// A connection's way to get tokens. It does not keep the group alive.
#[derive(Clone)]
pub(super) struct Issuer(Weak<Group>);

/// A token that works once, and only while this lives.
pub(super) struct Claim {
    group: Weak<Group>,
    pub(super) token: Token,
    request: oneshot::Receiver<Box<dyn Endpoint>>,
}

/// A further rail that has shown its connection's token. Dropping it rejects the rail.
#[must_use = "the rail waits until this is admitted or rejected"]
pub struct RailRequest {
    peer: Peer,
    endpoint: Box<dyn Endpoint>,
    connection: oneshot::Sender<Box<dyn Endpoint>>,
}

impl ListenerGroup {
    /// A group that admits every rail with a valid token.
    pub fn new() -> Self {
        Self::default()
    }

    /// A group whose rails wait until you have judged them, as by the addresses that they come from.
    pub fn screened() -> (
        Self,
        impl futures::Stream<Item = RailRequest> + Send + 'static,
    ) {
        let (screen, mut requests) = mpsc::unbounded_channel();
        let group = Self(Arc::new(Group {
            state: Mutex::default(),
            screen: Some(screen),
        }));
        (
            group,
            futures::stream::poll_fn(move |cx| requests.poll_recv(cx)),
        )
    }

    pub(super) fn add(&self, address: &Address) {
        lock(&self.0.state).addresses.push(address.clone());
    }

    pub(super) fn remove(&self, address: &Address) {
        lock(&self.0.state).addresses.retain(|it| it != address);
    }

    pub(super) fn issuer(&self) -> Issuer {
        Issuer(Arc::downgrade(&self.0))
    }

    /// Hands a request to the connection whose token it shows.
    pub(super) fn redeem(&self, token: Token, peer: Peer, endpoint: Box<dyn Endpoint>) {
        let mut state = lock(&self.0.state);
        let is_from_there = |it: &Claimant| it.host.is_none_or(|host| host == peer.socket.ip());
        let is_valid = state.claims.get(&token).is_some_and(is_from_there);
        let claimant = is_valid.then(|| state.claims.remove(&token)).flatten();
        drop(state);
        let Some(Claimant {
            host, connection, ..
        }) = claimant
        else {
            tracing::debug!(from = %peer.socket, "rejected a second queue pair with an unknown token");
            return reject(endpoint, RejectReason::NotAllowed);
        };
        let request = RailRequest {
            peer,
            endpoint,
            connection,
        };
        match self.0.screen.as_ref().filter(|_| host.is_none()) {
            Some(screen) => drop(screen.send(request)),
            None => request.admit(),
        }
    }
}

impl Drop for Group {
    /// Wakes the connections in an order that owes nothing to chance, so a simulation replays.
    fn drop(&mut self) {
        let mut unused =
            Vec::from_iter(std::mem::take(&mut lock(&self.state).claims).into_values());
        unused.sort_by_key(|it| it.serial);
    }
}

impl Issuer {
    /// `None` once the listeners have closed.
    pub(super) fn claim(&self, host: Option<IpAddr>) -> Option<Claim> {
        let mut token = Token::default();
        getrandom::fill(&mut token).ok()?;
        let ((connection, request), group) = (oneshot::channel(), self.0.upgrade()?);
        let state = &mut *lock(&group.state);
        state.issued += 1;
        let serial = state.issued;
        state.claims.insert(
            token,
            Claimant {
                serial,
                host,
                connection,
            },
        );
        let group = self.0.clone();
        Some(Claim {
            group,
            token,
            request,
        })
    }

    /// Where the group listens on the fabric of `address`. A name on `mem://` is a wildcard.
    pub(super) fn listeners_beside(&self, address: &Address) -> Vec<SocketAddr> {
        if address.scheme() == Scheme::Mem {
            return vec![(Ipv4Addr::UNSPECIFIED, 0).into()];
        }
        let Some(group) = self.0.upgrade() else {
            return Vec::new();
        };
        let state = lock(&group.state);
        let alike = state
            .addresses
            .iter()
            .filter(|it| it.scheme() == address.scheme());
        alike.filter_map(Address::socket).collect()
    }
}

impl Claim {
    pub(super) async fn request(mut self) -> Result<Box<dyn Endpoint>, Error> {
        let text = "the listener has closed, or has refused it";
        (&mut self.request)
            .await
            .map_err(|_| Error::new(ErrorKind::NotListening, text))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(group) = self.group.upgrade() {
            lock(&group.state).claims.remove(&self.token);
        }
    }
}

impl RailRequest {
    /// Where it comes from.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Lets it join its connection.
    pub fn admit(self) {
        if let Err(endpoint) = self.connection.send(self.endpoint) {
            reject(endpoint, RejectReason::NotAllowed);
        }
    }

    /// Refuses it, and tells its client why. The connection goes on without it.
    pub fn reject(self, reason: RejectReason) {
        tracing::debug!(peer = %self.peer.address, ?reason, "rejected a rail");
        reject(self.endpoint, reason);
    }
}

impl fmt::Debug for ListenerGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ListenerGroup")
            .field(&lock(&self.0.state).addresses)
            .finish()
    }
}

impl fmt::Debug for RailRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RailRequest").field(&self.peer).finish()
    }
}
