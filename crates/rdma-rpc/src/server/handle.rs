//! What a server shares with its connections and its owner: its statistics and its shutdown.

use std::{
    fmt,
    sync::{Arc, Weak},
};

use tokio_util::sync::CancellationToken;

use super::{
    listener::Requests,
    states::{ListenerStates, ListenerStatus},
};
use crate::{Address, Error, ErrorKind, Stats, registry::ConnectionRegistry, sync::lock};

/// Watches and stops a server from elsewhere.
#[derive(Clone)]
pub struct ServerHandle {
    pub(crate) registry: Arc<ConnectionRegistry>,
    listeners: ListenerStates,
    requests: Weak<Requests>,
    draining: CancellationToken,
    out_of_time: CancellationToken,
}

impl ServerHandle {
    pub(super) fn new(listeners: ListenerStates, requests: &Arc<Requests>) -> Self {
        Self {
            listeners,
            requests: Arc::downgrade(requests),
            registry: Arc::default(),
            draining: CancellationToken::new(),
            out_of_time: CancellationToken::new(),
        }
    }

    /// What the server has done, and its open connections.
    pub fn stats(&self) -> Stats {
        self.registry.snapshot()
    }

    /// Each of its addresses, and whether clients can reach it now.
    pub fn listeners(&self) -> Vec<ListenerStatus> {
        self.listeners.0.borrow().clone()
    }

    /// Waits until `wanted` accepts its [`listeners`](Self::listeners), or until they have closed.
    pub async fn wait_for_listeners(
        &self,
        mut wanted: impl FnMut(&[ListenerStatus]) -> bool,
    ) -> Vec<ListenerStatus> {
        let mut changes = self.listeners.subscribe();
        loop {
            let listeners = changes.borrow_and_update().clone();
            if wanted(&listeners) || super::states::are_closed(&listeners) {
                return listeners;
            }
            let _ = changes.changed().await;
        }
    }

    /// Frees the server's addresses before it returns, and begins a graceful shutdown; see
    /// [`Listening::serve_with_shutdown`](super::Listening::serve_with_shutdown).
    pub fn shutdown(&self) {
        if let Some(requests) = self.requests.upgrade() {
            lock(&requests).clear();
        }
        self.draining.cancel();
    }

    pub(super) fn end_grace(&self) {
        self.out_of_time.cancel();
    }

    pub(crate) async fn draining(&self) {
        self.draining.cancelled().await;
    }

    pub(crate) async fn out_of_time(&self) {
        self.out_of_time.cancelled().await;
    }

    pub(crate) fn on_failure(&self, peer: &Address, error: &Error) {
        match error.kind() {
            ErrorKind::OutOfMemory | ErrorKind::Io => {
                tracing::warn!(%peer, %error, "cannot accept")
            }
            _ => tracing::info!(%peer, %error, "a connection failed to open"),
        }
        self.registry.note(|stats| stats.connections_failed += 1);
    }
}

impl fmt::Debug for ServerHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerHandle").finish_non_exhaustive()
    }
}
