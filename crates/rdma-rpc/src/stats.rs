//! Snapshots of what a channel or a server has done.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

pub use rdma_transport::Stats as TransportStats;

use crate::{Copies, Error, ErrorKind, Peer, RailStats, conn::Connection, sync::lock};

/// What a channel or a server has done since it was made.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Connections made, those that have ended included.
    pub connections_made: u64,
    /// Connections that could not be made, or were refused.
    pub connections_failed: u64,
    /// Times that a channel has turned to its fallback.
    pub fallbacks: u64,
    /// Times that a balancing channel has left a server out, since it was failing or slow.
    pub ejections: u64,
    /// Second attempts that a channel has begun as [hedges](crate::channel::Hedge).
    pub hedges: u64,
    /// Calls begun on any connection. A call that is sent again counts again.
    pub calls: u64,
    /// The counters of every connection, added up.
    pub transport: TransportStats,
    /// The copies of every connection, added up.
    pub copies: Copies,
    /// The connections that are open now.
    pub connections: Vec<ConnectionStats>,
}

/// What one open connection has done and holds. On `grpc://`, only its calls and its part of the budget are counted.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConnectionStats {
    /// The other end.
    pub peer: Peer,
    /// Whether it has lost its link, and waits to be [resumed](crate::channel::ChannelBuilder::resume).
    pub is_suspended: bool,
    /// Whether a balancing channel is leaving its server out.
    pub is_ejected: bool,
    /// With resumption, the bytes that have been sent and are kept until the peer confirms them.
    pub kept_bytes: usize,
    /// Calls begun.
    pub calls: u64,
    /// Calls that it still keeps a record of.
    pub active_calls: usize,
    /// Attachments and large messages that are offered or on their way, in either direction.
    pub active_attachments: usize,
    /// Bytes of messages that have arrived and wait to be read.
    pub unread_bytes: usize,
    /// On a server, the bytes of large requests that count against its
    /// [`memory_budget`](crate::Server::memory_budget).
    pub request_bytes: usize,
    /// The same for large replies that have yet to leave. An arena's memory does not count.
    pub reply_bytes: usize,
    /// Attachments and large messages that did not move in place.
    pub copies: Copies,
    /// SENDs, doorbells, completions, wake-ups, credit stalls, copied bytes and suspensions.
    pub transport: TransportStats,
    /// With [rails](crate::channel::ChannelBuilder::rails), each pair of cards that it has used or tried.
    pub rails: Vec<RailStats>,
}

/// The open connections of one channel or server, and the totals of those that have ended.
#[derive(Default)]
pub(crate) struct ConnectionRegistry(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    past: Stats,
    open: BTreeMap<u64, Open>,
}

pub(crate) enum Open {
    Native(Arc<Connection>),
    #[cfg(feature = "grpc")]
    Grpc(Arc<crate::grpc::GrpcConnection>),
}

impl From<&Arc<Connection>> for Open {
    fn from(connection: &Arc<Connection>) -> Self {
        Self::Native(connection.clone())
    }
}

impl Open {
    fn stats(&self) -> ConnectionStats {
        match self {
            Self::Native(connection) => connection.stats(),
            #[cfg(feature = "grpc")]
            Self::Grpc(connection) => connection.stats(),
        }
    }

    fn native(&self) -> Option<Arc<Connection>> {
        match self {
            Self::Native(connection) => Some(connection.clone()),
            #[cfg(feature = "grpc")]
            Self::Grpc(_) => None,
        }
    }
}

/// Keeps a connection in its registry until dropped.
pub(crate) struct Registration {
    registry: Arc<ConnectionRegistry>,
    number: u64,
    #[cfg(feature = "metrics")]
    _counted: crate::telemetry::gauges::Counted,
}

impl ConnectionRegistry {
    pub(crate) fn register(self: &Arc<Self>, connection: impl Into<Open>) -> Registration {
        let connection = connection.into();
        #[cfg(feature = "metrics")]
        let _counted = crate::telemetry::gauges::Counted::connection(
            connection
                .native()
                .map_or(crate::proto::Side::Server, |it| it.side()),
        );
        let mut inner = lock(&self.0);
        inner.past.connections_made += 1;
        let number = inner.past.connections_made;
        inner.open.insert(number, connection);
        Registration {
            registry: self.clone(),
            number,
            #[cfg(feature = "metrics")]
            _counted,
        }
    }

    pub(crate) fn note(&self, change: impl FnOnce(&mut Stats)) {
        change(&mut lock(&self.0).past);
    }

    /// Ends the oldest suspended session that has no call, if there is one. One whose last reply may not have
    /// arrived goes only if no other can.
    pub(crate) fn end_an_idle_session(&self) -> bool {
        let reason = || {
            let text = "it was suspended and idle, and another client needed its place";
            Error::new(ErrorKind::Disconnected, text)
        };
        let open = Vec::from_iter(lock(&self.0).open.values().filter_map(Open::native));
        let suspended = || open.iter().filter(|it| it.is_suspended());
        let is_confirmed =
            |it: &&Arc<Connection>| it.session.as_ref().is_some_and(|it| it.kept_bytes() == 0);
        (suspended().filter(is_confirmed).chain(suspended())).any(|it| it.terminate_if_idle(reason))
    }

    pub(crate) fn snapshot(&self) -> Stats {
        let inner = lock(&self.0);
        let mut stats = inner.past.clone();
        for connection in inner.open.values().map(Open::stats) {
            stats.add(&connection);
            stats.connections.push(connection);
        }
        stats
    }
}

impl Stats {
    fn add(&mut self, connection: &ConnectionStats) {
        self.calls += connection.calls;
        self.transport += connection.transport;
        self.copies += connection.copies;
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut inner = lock(&self.registry.0);
        if let Some(connection) = inner.open.remove(&self.number) {
            inner.past.add(&connection.stats());
        }
    }
}
