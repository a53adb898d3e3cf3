//! The connections that a channel or a server has open, and the totals of those that have ended.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use crate::stats::{ConnectionStats, Stats};
use crate::{Error, ErrorKind, conn::Connection, sync::lock};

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
