//! Accepting connections, and shutting down.

use std::{
    fmt,
    future::{pending, poll_fn},
    pin::pin,
    sync::Arc,
};

use futures::{FutureExt, StreamExt, future::BoxFuture};
use rdma_transport::session::Sessions;
use sync_wrapper::SyncWrapper;
use tokio::task::JoinSet;

use super::{
    Policy, ServerHandle,
    cores::Workers,
    listener::{Incoming, Port, Requests},
    native::{accept, serve_connection},
    screening::{Counts, Screening},
    states::ListenerStates,
};
use crate::{
    Address, Error, ErrorKind, RejectReason, RpcService, admission::Budget, erased::BoxService,
    proto::Options, sync::lock,
};

/// A server that has its addresses, and is ready to [`serve`](Self::serve).
#[must_use = "clients wait until this serves"]
pub struct Listening<S> {
    service: S,
    acceptor: Acceptor,
    /// The port for health in the clear, and its service.
    health: Option<Box<(Acceptor, SyncWrapper<BoxService>)>>,
}

pub(super) struct Acceptor {
    requests: Arc<Requests>,
    addresses: Vec<Address>,
    options: Options,
    policy: Policy,
    workers: Workers,
    handle: ServerHandle,
}

impl<S: RpcService + Clone> Listening<S> {
    pub(super) fn new(
        service: S,
        acceptor: Acceptor,
        health: Option<(Acceptor, BoxService)>,
    ) -> Self {
        let health = health.map(|(own, service)| Box::new((own, SyncWrapper::new(service))));
        Self {
            service,
            acceptor,
            health,
        }
    }

    /// The first address, with the port that was picked.
    pub fn local_address(&self) -> &Address {
        &self.acceptor.addresses[0]
    }

    /// One address for each that was given, in that order, and then the further addresses of any names. An
    /// optional one follows those that are required, and is here only if it could be listened on at the start.
    pub fn local_addresses(&self) -> &[Address] {
        &self.acceptor.addresses
    }

    /// That of [`health_in_the_clear`](super::Server::health_in_the_clear), with the port that was picked.
    #[cfg(feature = "grpc")]
    pub fn health_address(&self) -> Option<&Address> {
        self.health.as_ref().map(|it| &it.0.addresses[0])
    }

    /// A handle that outlives the call to `serve`.
    pub fn handle(&self) -> ServerHandle {
        self.acceptor.handle.clone()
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
        let handle = self.handle();
        let mut serving = self.acceptor.boxed(Box::new(self.service), self.health);
        tokio::select! {
            biased;
            () = signal => handle.shutdown(),
            () = &mut serving => return Ok(()),
        }
        serving.await;
        Ok(())
    }
}

impl Acceptor {
    /// It fails if all the ports are optional, and none listens.
    pub(super) fn new(
        ports: Vec<Port>,
        states: ListenerStates,
        options: Options,
        policy: Policy,
        workers: Workers,
    ) -> Result<Self, Error> {
        let mut all = Vec::from_iter(ports.iter().flat_map(Port::local_addresses));
        if all.is_empty() {
            let none = || Error::new(ErrorKind::InvalidAddress, "a server needs an address");
            return Err(
                (ports.iter().find_map(|it| it.local_addresses().err())).unwrap_or_else(none)
            );
        }
        let mut addresses = Vec::from_iter(all.iter_mut().map(|it| it.remove(0)));
        addresses.extend(all.concat());
        let requests = Arc::new(Port::all_requests(ports));
        Ok(Self {
            addresses,
            options,
            policy,
            workers,
            handle: ServerHandle::new(states, &requests),
            requests,
        })
    }

    /// So that it is [compiled once](crate::erased).
    #[inline(never)]
    fn boxed(
        self,
        service: BoxService,
        health: Option<Box<(Self, SyncWrapper<BoxService>)>>,
    ) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            // Probes are answered for as long as calls are drained.
            let _health = JoinSet::from_iter(health.map(|it| it.0.run(it.1.into_inner())));
            self.run(service).await;
        })
    }

    async fn run(self, service: BoxService) {
        let Self {
            requests,
            options,
            policy,
            workers,
            handle,
            addresses,
        } = self;
        tracing::info!(?addresses, "serving");
        let budget = Budget::new(policy.max_total_calls, policy.memory_budget);
        let _enforcement = JoinSet::from_iter([budget.clone().enforce()]);
        let sessions = Sessions::new(
            policy.max_resume_time,
            policy.max_suspended_sessions,
            policy.max_suspended_bytes,
        );
        let (mut connections, mut resuming) = (JoinSet::new(), JoinSet::new());
        let shutdown_grace = policy.shutdown_grace;
        let mut screening = Screening::new(policy, service, handle.registry.clone());
        let reject = |incoming: Incoming, reason| {
            let is_connection = !matches!(incoming, Incoming::Rail(_));
            (handle.registry).note(|stats| stats.connections_failed += u64::from(is_connection));
            incoming.reject(reason);
        };
        let task_of = |incoming, service| {
            let (budget, sessions, handle) = (budget.clone(), sessions.clone(), handle.clone());
            Some(match (incoming, service) {
                (Incoming::Rail(rail), _) => {
                    rail.admit();
                    return None;
                }
                (Incoming::Native(incoming), None) => {
                    async move { drop(accept(incoming, &sessions, &handle).await) }.boxed()
                }
                (Incoming::Native(incoming), Some(service)) => {
                    serve_connection(incoming, service, options, budget, sessions, handle).boxed()
                }
                #[cfg(feature = "grpc")]
                (Incoming::Grpc(incoming), service) => {
                    let service = service.expect("a gRPC client does not resume");
                    crate::grpc::serve_connection(incoming, service, options, budget, handle)
                        .boxed()
                }
            })
        };
        let mut draining = pin!(handle.draining());
        loop {
            tokio::select! {
                biased;
                () = &mut draining => break,
                Some(_) = connections.join_next() => {}
                Some(_) = resuming.join_next() => {}
                Some(verdicts) = screening.verdicts() => for (incoming, verdict) in verdicts {
                    let tasks = if incoming.is_resuming() { &mut resuming } else { &mut connections };
                    match verdict {
                        Ok(service) => if let Some(task) = task_of(incoming, service) {
                            let (runtime, place) = workers.choose();
                            tasks.spawn_on(task.map(|()| drop(place)), &runtime);
                        }
                        Err(reason) => reject(incoming, reason),
                    }
                },
                Some(incoming) = poll_fn(|cx| lock(&requests).poll_next_unpin(cx)) => if let Some(incoming) = screening.push(incoming) {
                    reject(incoming, RejectReason::Busy);
                },
            }
            screening.start(Counts {
                connections: connections.len(),
                resuming: resuming.len(),
            });
        }

        tracing::info!(connections = connections.len(), "shutting down");
        drop(resuming);
        let drained = async {
            screening.reject_all(RejectReason::Draining).await;
            while connections.join_next().await.is_some() {}
        };
        if tokio::time::timeout(shutdown_grace, drained).await.is_err() {
            handle.end_grace();
            while connections.join_next().await.is_some() {}
        }
    }
}

impl<S> fmt::Debug for Listening<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listening")
            .field(&self.acceptor.addresses)
            .finish()
    }
}
