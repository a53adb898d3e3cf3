//! A server's rails: telling a client where they can reach it.

use std::task::{Context, Poll};

use super::CardWatch;
use crate::{
    Peer,
    fabric::Card,
    setup::{group::Issuer, lane::Inviter},
    stats::Counters,
    transfer::{lane::Opener, lanes::RailSetup},
    wire::transfer::{MAX_PORTS, Port, TransferFrame},
};

pub(in crate::setup) struct Server {
    peer: Peer,
    issuer: Issuer,
    inviter: Inviter,
    watch: CardWatch,
    announced: Option<Vec<Port>>,
}

impl Server {
    pub(in crate::setup) fn new(peer: &Peer, issuer: Issuer, inviter: Inviter) -> Self {
        Self {
            watch: CardWatch::new(peer.address.clone()),
            peer: peer.clone(),
            issuer,
            inviter,
            announced: None,
        }
    }

    /// Where its listeners are on `cards`. Every card gets a place before any gets a second.
    fn ports(&self, cards: &[Card]) -> Vec<Port> {
        let listeners = self.issuer.listeners_beside(&self.peer.address);
        let mut ranked = Vec::new();
        for (card, addresses) in (0..=u8::MAX).zip(cards.chunk_by(|a, b| a.name == b.name)) {
            let mut sockets = Vec::from_iter(addresses.iter().filter_map(|Card { ip, .. }| {
                let is_like_own = ip.is_ipv4() == self.peer.local.ip().to_canonical().is_ipv4();
                let serves = |it: &&std::net::SocketAddr| match it.ip().to_canonical() {
                    any if any.is_unspecified() => is_like_own && (any.is_ipv6() || ip.is_ipv4()),
                    own => own == *ip,
                };
                let own = listeners.iter().filter(serves);
                let port = own
                    .min_by_key(|it| it.port() != self.peer.local.port())?
                    .port();
                Some((*ip, port).into())
            }));
            sockets.sort_by_key(|it| *it != self.peer.local);
            ranked.extend(
                (0..)
                    .zip(sockets)
                    .map(|(rank, socket)| (rank, Port { socket, card })),
            );
        }
        ranked.sort();
        Vec::from_iter(
            ranked
                .into_iter()
                .take(MAX_PORTS)
                .map(|(_, port): (usize, _)| port),
        )
    }
}

impl RailSetup for Server {
    fn poll_news(&mut self, cx: &mut Context<'_>, _: &Counters) -> Poll<TransferFrame> {
        if self.watch.refresh(cx) {
            let ports = self.ports(self.watch.cards.as_deref().unwrap_or_default());
            if self.announced.as_ref() != Some(&ports) {
                self.announced = Some(ports.clone());
                return Poll::Ready(TransferFrame::Addresses(ports));
            }
        }
        Poll::Pending
    }

    fn opener(&self) -> Opener {
        self.inviter.clone().opener()
    }
}
