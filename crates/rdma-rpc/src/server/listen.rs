//! Accepting connections, and shutting down.

use std::{fmt, future::pending, pin::pin, sync::Arc};

use futures::{FutureExt, StreamExt, stream};
use rdma_transport::{self as native, link::Link, session::Sessions};
use tokio::{sync::Semaphore, task::JoinSet};

use super::{
    Policy,
    cores::Workers,
    dispatch::Dispatcher,
    listener::{Incoming, Listener},
};
use crate::{
    Address, Error, ErrorKind, RejectReason, RpcService, Stats,
    admission::Budget,
    conn::{Connection, Driver},
    proto::Options,
    stats::ConnectionRegistry,
    user_code,
};

/// Something that happens once. Those who wait for it are woken in order, unlike with `watch`,
/// so a simulation replays.
struct Latch(Semaphore);

impl Latch {
    fn new() -> Arc<Self> {
        Arc::new(Self(Semaphore::new(0)))
    }

    fn open(&self) {
        self.0.close();
    }

    async fn opened(&self) {
        let _ = self.0.acquire().await;
    }
}

/// A server that has its addresses, and is ready to [`serve`](Self::serve).
#[must_use = "clients wait until this serves"]
pub struct Listening<S> {
    listeners: Vec<Listener>,
    addresses: Vec<Address>,
    service: S,
    options: Options,
    policy: Policy,
    workers: Workers,
    handle: ServerHandle,
}

/// Watches and stops a server from elsewhere.
#[derive(Clone)]
pub struct ServerHandle {
    pub(crate) registry: Arc<ConnectionRegistry>,
    draining: Arc<Latch>,
    out_of_time: Arc<Latch>,
}

impl ServerHandle {
    /// What the server has done, and its open connections.
    pub fn stats(&self) -> Stats {
        self.registry.snapshot()
    }

    /// Begins a graceful shutdown; see [`Listening::serve_with_shutdown`].
    pub fn shutdown(&self) {
        self.draining.open();
    }

    pub(crate) async fn draining(&self) {
        self.draining.opened().await;
    }

    pub(crate) async fn out_of_time(&self) {
        self.out_of_time.opened().await;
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

impl<S: RpcService + Clone> Listening<S> {
    pub(super) fn new(
        listeners: Vec<Listener>,
        service: S,
        options: Options,
        policy: Policy,
        workers: Workers,
    ) -> Self {
        Self {
            addresses: listeners
                .iter()
                .map(|listener| listener.local_address().clone())
                .collect(),
            listeners,
            service,
            options,
            policy,
            workers,
            handle: ServerHandle {
                registry: Arc::default(),
                draining: Latch::new(),
                out_of_time: Latch::new(),
            },
        }
    }

    /// The first address, with the port that was picked.
    pub fn local_address(&self) -> &Address {
        &self.addresses[0]
    }

    /// Every address, in the order given.
    pub fn local_addresses(&self) -> &[Address] {
        &self.addresses
    }

    /// A handle that outlives the call to `serve`.
    pub fn handle(&self) -> ServerHandle {
        self.handle.clone()
    }

    /// Serves until [`ServerHandle::shutdown`]. Dropping the future cuts every connection.
    pub async fn serve(self) -> Result<(), Error> {
        self.serve_with_shutdown(pending()).await
    }

    /// Serves until `signal`, and then shuts down gracefully.
    ///
    /// The addresses are freed at once, so that a new server can take them. Clients move the
    /// calls that have not started to that server. Running calls have until the end of
    /// [`shutdown_grace`](super::Server::shutdown_grace).
    pub async fn serve_with_shutdown(self, signal: impl Future<Output = ()>) -> Result<(), Error> {
        let Self {
            listeners,
            service,
            options,
            policy,
            workers,
            handle,
            addresses,
        } = self;
        tracing::info!(?addresses, "serving");
        let budget = Budget::new(policy.max_total_calls, policy.memory_budget);
        let mut requests = stream::select_all(listeners.into_iter().map(|listener| {
            let next = async |mut listener: Listener| Some((listener.accept().await, listener));
            stream::unfold(listener, next).boxed()
        }));
        let sessions = Sessions::new(
            policy.max_resume_time,
            policy.max_suspended_sessions,
            policy.max_suspended_bytes,
        );
        // A client that resumes has its place already, so those have a limit of their own.
        let (mut connections, mut resuming) = (JoinSet::new(), JoinSet::new());
        let (mut signal, mut draining) = (pin!(signal), pin!(handle.draining()));
        loop {
            tokio::select! {
                biased;
                () = &mut signal => break,
                () = &mut draining => break,
                Some(_) = connections.join_next() => {}
                Some(_) = resuming.join_next() => {}
                Some(incoming) = requests.next() => {
                    let tasks = if incoming.is_resuming() { &mut resuming } else { &mut connections };
                    let (sessions, handle) = (sessions.clone(), handle.clone());
                    let task = match (policy.admit(&incoming, tasks.len(), &service), incoming) {
                        (Ok(None), Incoming::Native(incoming)) => async move { drop(accept(incoming, &sessions, &handle).await) }.boxed(),
                        (Ok(Some(service)), Incoming::Native(incoming)) => serve_connection(incoming, service, options, budget.clone(), sessions, handle).boxed(),
                        #[cfg(feature = "grpc")]
                        (Ok(Some(service)), Incoming::Grpc(incoming)) => crate::grpc::serve_connection(incoming, service, options.limits, budget.clone(), handle).boxed(),
                        (refused, incoming) => {
                            handle.registry.note(|stats| stats.connections_failed += 1);
                            incoming.reject(refused.err().unwrap_or(RejectReason::Unspecified));
                            continue;
                        }
                    };
                    let (runtime, place) = workers.choose();
                    tasks.spawn_on(task.map(|()| drop(place)), &runtime);
                }
            }
        }

        tracing::info!(connections = connections.len(), "shutting down");
        handle.shutdown();
        while let Some(Some(incoming)) = requests.next().now_or_never() {
            incoming.reject(RejectReason::Draining);
        }
        drop((requests, resuming));
        let drained = async { while connections.join_next().await.is_some() {} };
        if tokio::time::timeout(policy.shutdown_grace, drained)
            .await
            .is_err()
        {
            handle.out_of_time.open();
            while connections.join_next().await.is_some() {}
        }
        Ok(())
    }
}

impl Policy {
    /// The service for a new connection, unless it resumes one; or the reason to reject it.
    fn admit<S: Clone>(
        &self,
        incoming: &Incoming,
        connections: usize,
        service: &S,
    ) -> Result<Option<S>, RejectReason> {
        let allows = || {
            self.filter
                .as_ref()
                .is_none_or(|allow| allow(incoming.peer()))
        };
        if user_code::run("the accept filter", allows) != Ok(true) {
            return Err(RejectReason::NotAllowed);
        } else if connections >= self.max_connections {
            return Err(RejectReason::Busy);
        }
        let clone = || (!incoming.is_resuming()).then(|| service.clone());
        user_code::run("a layer", clone).map_err(|_| RejectReason::Unspecified)
    }
}

/// Gives no link if the peer has resumed a session, or has failed.
async fn accept(
    incoming: native::Incoming,
    sessions: &Sessions,
    handle: &ServerHandle,
) -> Option<Link> {
    let peer = incoming.peer().address().clone();
    let accepted = sessions.accept(incoming).await;
    accepted
        .inspect_err(|error| handle.on_failure(&peer, error))
        .ok()?
}

async fn serve_connection(
    incoming: native::Incoming,
    service: impl RpcService + Clone,
    options: Options,
    budget: Arc<Budget>,
    sessions: Sessions,
    handle: ServerHandle,
) {
    let open = Box::pin(async {
        let mut link = accept(incoming, &sessions, &handle).await?;
        let share = budget.share(link.session());
        let opened = Connection::open(&mut link, options, Some(share)).await;
        let connection =
            opened.inspect_err(|error| handle.on_failure(link.peer().address(), error));
        Some((link, connection.ok()?))
    });
    let (link, connection) = tokio::select! {
        biased;
        () = handle.out_of_time() => return,
        opened = open => match opened {
            Some(opened) => opened,
            None => return,
        },
    };
    let dispatcher = Dispatcher::new(service, connection.clone());
    let driver = Driver::new(
        link,
        connection.clone(),
        dispatcher,
        handle.registry.register(&connection),
    );
    // The driver is a task of its own, so that its every wake-up does not poll the rest.
    let mut running = JoinSet::new();
    running.spawn(driver.run());
    let shut_down = async {
        handle.draining().await;
        connection.drain();
        if let Some(session) = &connection.session {
            let kind = ErrorKind::Rejected(RejectReason::Draining);
            session.stop(Error::new(kind, "the server is shutting down"));
        }
        handle.out_of_time().await;
        let text = "the server shut down, and its time of grace is over";
        connection.terminate(Error::new(ErrorKind::Disconnected, text));
        pending().await
    };
    tokio::select! {
        biased;
        () = shut_down => {}
        _ = running.join_next() => {}
    }
}

impl<S> fmt::Debug for Listening<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listening").field(&self.addresses).finish()
    }
}

impl fmt::Debug for ServerHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerHandle").finish_non_exhaustive()
    }
}
