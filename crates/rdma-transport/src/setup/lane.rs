//! Making second queue pairs, and tying each to its connection by a token that works once.

use std::{
    collections::HashMap,
    future::poll_fn,
    net::SocketAddr,
    sync::{Arc, Mutex, Weak},
    task::Poll,
    time::Duration,
};

use tokio::sync::oneshot;

use super::{handshake::established, within};
use crate::{
    Address, Config, Error, ErrorKind, RejectReason,
    fabric::{self, Completion, Endpoint, Payload, SharedCompletions, armed_queue::ArmedQueue},
    link::Established,
    memory::{Device, Slot},
    sync::lock,
    transfer::lane::{Opener, Opening, Role, depths},
    wire::{Side, Token, private_data::PrivateData},
};

/// Each side's first SEND on the second queue pair.
const HELLO: &[u8] = b"RRPCLANE";
const COMPLAINT: &str = "the second queue pair did not open";

type Claims = Mutex<HashMap<Token, (SocketAddr, oneshot::Sender<Box<dyn Endpoint>>)>>;

/// Where a connection's first queue pair is, and so its second has to be.
#[derive(Clone)]
pub(super) struct Site {
    device: Arc<Device>,
    completions: Option<Arc<dyn SharedCompletions>>,
}

impl Site {
    pub(super) fn of(first: &Established) -> Self {
        Self {
            device: first.queue.endpoint.device().clone(),
            completions: first.reactor.completions().cloned(),
        }
    }
}

/// The tokens that one listener has given out and that are still unused.
#[derive(Default)]
pub(super) struct Tokens(Arc<Claims>);

/// A connection's way to get tokens. It does not keep the listener's tokens alive.
pub(super) struct Issuer(Weak<Claims>);

struct Claim {
    claims: Weak<Claims>,
    token: Token,
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(claims) = self.claims.upgrade() {
            lock(&claims).remove(&self.token);
        }
    }
}

impl Drop for Tokens {
    /// Wakes the connections in an order that owes nothing to chance, so a simulation replays.
    fn drop(&mut self) {
        let mut unused: Vec<_> = lock(&self.0).drain().map(|(_, claim)| claim).collect();
        unused.sort_by_key(|(peer, _)| *peer);
    }
}

impl Tokens {
    pub(super) fn issuer(&self) -> Issuer {
        Issuer(Arc::downgrade(&self.0))
    }

    /// Hands a request to the connection whose token it shows, if it comes from the same host.
    pub(super) fn redeem(&self, token: Token, endpoint: Box<dyn Endpoint>) {
        let mut claims = lock(&self.0);
        let from = endpoint.peer_addr().ip();
        let valid = claims
            .get(&token)
            .is_some_and(|(peer, _)| peer.ip() == from);
        let claim = valid.then(|| claims.remove(&token)).flatten();
        drop(claims);
        let refused = match claim {
            Some((_, connection)) => connection.send(endpoint).err(),
            None => Some(endpoint),
        };
        if let Some(endpoint) = refused {
            tracing::debug!(%from, "rejected a second queue pair with an unknown token");
            endpoint.reject(&PrivateData::Reject(RejectReason::NotAllowed).encode());
        }
    }
}

impl Issuer {
    /// The first token for `peer`, how it comes by second queue pairs, and the one that this token brings.
    pub(super) fn inviter(
        self,
        peer: SocketAddr,
        site: Site,
        ack_exponent: Option<u8>,
        config: &Config,
    ) -> Option<(Token, (Opener, Opening))> {
        let (device, limit) = (site.device.clone(), config.handshake_timeout);
        let invite = move || self.issue(peer, site.clone(), ack_exponent, limit);
        let (token, first) = invite()?;
        Some((
            token,
            (
                opener(device, Role::Invite(Box::new(invite)), config),
                first,
            ),
        ))
    }

    /// A fresh token for `peer`, and the queue pair that it will bring.
    fn issue(
        &self,
        peer: SocketAddr,
        site: Site,
        ack_exponent: Option<u8>,
        limit: Duration,
    ) -> Option<(Token, Opening)> {
        let mut token = Token::default();
        getrandom::fill(&mut token).ok()?;
        let (sender, request) = oneshot::channel();
        lock(&*self.0.upgrade()?).insert(token, (peer, sender));
        let claim = Claim {
            claims: self.0.clone(),
            token,
        };
        let queue = async move {
            let closed = |_| Error::new(ErrorKind::NotListening, "the listener has closed");
            let endpoint = request.await.map_err(closed)?;
            drop(claim);
            let (mut endpoint, hello) = prepare(endpoint, site).await?;
            ack_exponent.map_or(Ok(()), |it| endpoint.set_ack_timeout(it))?;
            // Not offloaded: this HELLO cannot be nudged, so on siw it must not race the accept.
            endpoint.accept(&PrivateData::Bulk(token).encode())?;
            within(
                limit,
                COMPLAINT,
                exchange_hellos(endpoint, Side::Passive, hello),
            )
            .await
        };
        Some((token, Box::pin(queue)))
    }
}

/// How a connection to `address` comes by second queue pairs, and the one that `token` brings.
pub(super) fn dialler(
    address: Address,
    config: Arc<Config>,
    site: Site,
    token: Token,
) -> (Opener, Opening) {
    let (device, settings) = (site.device.clone(), config.clone());
    let dial = move |token| {
        Box::pin(connect(
            address.clone(),
            config.clone(),
            site.clone(),
            token,
        )) as Opening
    };
    let first = dial(token);
    (opener(device, Role::Dial(Box::new(dial)), &settings), first)
}

async fn connect(
    address: Address,
    config: Arc<Config>,
    site: Site,
    token: Token,
) -> Result<ArmedQueue, Error> {
    let open = async {
        let endpoint = fabric::resolve(&address, &config).await?;
        let (endpoint, hello) = prepare(endpoint, site).await?;
        let endpoint = endpoint.connect(PrivateData::Bulk(token).encode()).await?;
        exchange_hellos(endpoint, Side::Active, hello).await
    };
    // Boxed, so that a connection which never needs it stays small.
    Box::pin(within(config.connect_timeout, COMPLAINT, open)).await
}

fn opener(device: Arc<Device>, role: Role, config: &Config) -> Opener {
    Opener {
        device,
        role,
        patience: config.connect_timeout + config.handshake_timeout,
    }
}

/// Posts the receive for the peer's HELLO, and returns ours.
async fn prepare(
    mut endpoint: Box<dyn Endpoint>,
    Site {
        device,
        completions,
    }: Site,
) -> Result<(Box<dyn Endpoint>, Slot), Error> {
    // Keys belong to one device, and the route may have changed since the first queue pair.
    if !Arc::ptr_eq(endpoint.device(), &device) {
        let text = "the second queue pair would be on another device";
        return Err(Error::new(ErrorKind::Unreachable, text));
    }
    let depths = depths(&device);
    let step = move || {
        let mut slots = endpoint.device().slots(2, HELLO.len())?;
        let mut hello = slots.swap_remove(0);
        hello.buffer.copy_from_slice(HELLO);
        endpoint.create_queue_pair(depths, completions.as_deref())?;
        endpoint.post_receives(&mut slots)?;
        Ok((endpoint, hello))
    };
    device.set_up(step).await?
}

async fn exchange_hellos(
    endpoint: Box<dyn Endpoint>,
    side: Side,
    slot: Slot,
) -> Result<ArmedQueue, Error> {
    let (mut queue, _) = established(endpoint, side).await?;
    if side == Side::Passive {
        completions(&mut queue, 1).await?;
    }
    let len = HELLO.len();
    queue
        .endpoint
        .post_sends(&mut vec![Payload::Slot { slot, len }], true)?;
    completions(&mut queue, 2).await?;
    let greeted = queue.completions.drain(..).any(|done| match done {
        Completion::Received { slot, len } => &slot.buffer[..len] == HELLO,
        Completion::Sent(_) | Completion::SentInline(_) | Completion::Landed(_) => false,
    });
    match greeted {
        true => Ok(queue),
        false => Err(Error::protocol("a wrong HELLO on the second queue pair")),
    }
}

async fn completions(queue: &mut ArmedQueue, count: usize) -> Result<(), Error> {
    poll_fn(|cx| {
        while queue.completions.len() < count {
            if queue.poll_completions(cx)?.is_pending() {
                return queue.poll_ended(cx).map(Err);
            }
        }
        Poll::Ready(Ok(()))
    })
    .await
}
