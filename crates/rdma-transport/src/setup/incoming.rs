//! A peer's request to connect, and the server's half of the handshake.

use std::{fmt, sync::Arc};

use tracing::Instrument;

use super::{
    Connecting, exchange,
    group::Issuer,
    handshake::{Prepared, established},
    lane::{Inviter, Site},
    listener::reject,
    within,
};
use crate::{
    Config, Error, Peer, RejectReason,
    fabric::Endpoint,
    link::Link,
    reactor::ReactorHandle,
    wire::{
        Side,
        greeting::Greeting,
        private_data::{PrivateData, Receives},
    },
};

/// A peer that asks to connect. Dropping it rejects the peer with no reason.
#[must_use = "the peer waits until this is accepted or rejected"]
pub struct Incoming {
    pub(super) endpoint: Box<dyn Endpoint>,
    pub(super) peer: Peer,
    pub(super) receives: Receives,
    pub(super) is_resuming: bool,
    pub(super) config: Arc<Config>,
    pub(super) issuer: Issuer,
}

impl Incoming {
    /// Who is asking.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Whether it says that it has come to resume a [session](crate::session).
    /// [`Sessions::accept`](crate::session::Sessions::accept) gives such a peer no link of its own, so
    /// it need not count against a limit of connections.
    pub fn is_resuming(&self) -> bool {
        self.is_resuming
    }

    pub(crate) fn config(&self) -> &Arc<Config> {
        &self.config
    }

    /// Refuses the peer, and tells it why.
    pub fn reject(self, reason: RejectReason) {
        tracing::debug!(peer = %self.peer.address, ?reason, "rejected a connection");
        reject(self.endpoint, reason);
    }

    /// Accepts the peer, or rejects it as busy if its queues and slots cannot be had.
    ///
    /// Await the result in a task of its own, so that a slow peer holds up no other. The connection
    /// belongs to the runtime of that task, which need not be the listener's.
    pub fn accept(self) -> Connecting {
        Connecting {
            close_timeout: self.config.handshake_timeout,
            link: Box::pin(self.accept_then(false, |link, _| std::future::ready(Ok(link)))),
        }
    }

    /// `then` finishes the handshake, and is told whether both sides want a session.
    pub(crate) fn accept_then<T, F: Future<Output = Result<T, Error>>>(
        self,
        allows_session: bool,
        then: impl FnOnce(Link, bool) -> F,
    ) -> impl Future<Output = Result<T, Error>> {
        let span = tracing::info_span!("connection", side = "server", peer = %self.peer.address);
        let limit = self.config.handshake_timeout;
        let handshake = async move {
            let (link, has_session) = self.establish(allows_session).await?;
            then(link, has_session).await
        };
        within(limit, "the client did not finish the handshake", handshake).instrument(span)
    }

    async fn establish(self, allows_session: bool) -> Result<(Link, bool), Error> {
        let (mut endpoint, config) = (self.endpoint, self.config.clone());
        let (device, peer) = (endpoint.device().clone(), self.receives);
        let reactor = endpoint
            .join_runtime()
            .and_then(|()| ReactorHandle::new(&*endpoint, &config));
        let ack_exponent = config.ack_exponent().or(peer.ack_exponent);
        let prepare = move |endpoint: &mut dyn Endpoint| {
            ack_exponent.map_or(Ok(()), |it| endpoint.set_ack_timeout(it))?;
            Prepared::new(endpoint, reactor?, &config)
        };
        let answer = move || match prepare(&mut *endpoint) {
            Ok(prepared) => {
                endpoint.accept(&PrivateData::Queue(prepared.receives).encode())?;
                Ok((endpoint, prepared))
            }
            Err(error) => {
                reject(endpoint, RejectReason::Busy);
                Err(error)
            }
        };
        let (endpoint, prepared) = device.set_up(answer).await??;
        let (queue, _) = established(endpoint, Side::Passive).await?;
        let parts = prepared.establish(queue, peer);
        let (socket, site) = (self.peer.socket, Site::of(&parts));
        let mut link = Link::new(parts, self.peer, &self.config);
        if let Some(tls) = &self.config.tls_server {
            Box::pin(tls.handshake(&mut link)).await?;
        }
        let bulk = device.limits.segments.is_some() && !self.config.has_tls();
        let inviter = Inviter {
            issuer: self.issuer,
            config: self.config.clone(),
            ack_exponent,
            site,
            client: socket,
        };
        let first = bulk.then(|| inviter.claim()).flatten();
        let mut own = Greeting {
            bulk: first.is_some(),
            rails: false,
            probe: false,
            resume: allows_session,
            token: first.as_ref().map(|it| it.token).unwrap_or_default(),
            application: self.config.greeting.clone(),
        };
        let theirs = exchange::greet(&mut link, Side::Passive, &mut own).await?;
        if theirs.probe {
            exchange::send_probe(&mut link).await?;
        }
        if let Some(first) = first.filter(|_| theirs.bulk) {
            let supply = inviter.supply(device, first, theirs.rails.then(|| link.peer()));
            link.allow_lanes(supply, own.resume);
        }
        Ok((link, own.resume))
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Incoming").field(&self.peer).finish()
    }
}
