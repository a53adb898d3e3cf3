//! Accepting connections, and shutting down.

use std::{fmt, future::pending, pin::pin};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream};
use rdma_transport::session::Sessions;
use tokio::task::JoinSet;

use super::{
    Policy, ServerHandle,
    cores::Workers,
    listener::{Incoming, Listener},
    native::{accept, serve_connection},
    screening::{Counts, Screening},
};
use crate::{
    Address, Error, RejectReason, RpcService, admission::Budget, erased::BoxService, proto::Options,
};

/// A server that has its addresses, and is ready to [`serve`](Self::serve).
#[must_use = "clients wait until this serves"]
pub struct Listening<S> {
    service: S,
    acceptor: Acceptor,
}

struct Acceptor {
    listeners: Vec<Listener>,
    addresses: Vec<Address>,
    options: Options,
    policy: Policy,
    workers: Workers,
    handle: ServerHandle,
}

impl<S: RpcService + Clone> Listening<S> {
    pub(super) fn new(
        listeners: Vec<Listener>,
        service: S,
        options: Options,
        policy: Policy,
        workers: Workers,
    ) -> Self {
        let acceptor = Acceptor {
            addresses: listeners
                .iter()
                .map(|listener| listener.local_address().clone())
                .collect(),
            listeners,
            options,
            policy,
            workers,
            handle: ServerHandle::new(),
        };
        Self { service, acceptor }
    }

    /// The first address, with the port that was picked.
    pub fn local_address(&self) -> &Address {
        &self.acceptor.addresses[0]
    }

    /// Every address, in the order given.
    pub fn local_addresses(&self) -> &[Address] {
        &self.acceptor.addresses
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
        let mut serving = self.acceptor.boxed(Box::new(self.service));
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
    /// So that it is [compiled once](crate::erased).
    #[inline(never)]
    fn boxed(self, service: BoxService) -> BoxFuture<'static, ()> {
        Box::pin(self.run(service))
    }

    async fn run(self, service: BoxService) {
        let Self {
            listeners,
            options,
            policy,
            workers,
            handle,
            addresses,
        } = self;
        tracing::info!(?addresses, "serving");
        let budget = Budget::new(policy.max_total_calls, policy.memory_budget);
        let _enforcement = JoinSet::from_iter([budget.clone().enforce()]);
        let mut requests = stream::select_all(listeners.into_iter().map(|listener| {
            let next = async |mut listener: Listener| Some((listener.accept().await, listener));
            stream::unfold(listener, next).boxed()
        }));
        let sessions = Sessions::new(
            policy.max_resume_time,
            policy.max_suspended_sessions,
            policy.max_suspended_bytes,
        );
        let (mut connections, mut resuming) = (JoinSet::new(), JoinSet::new());
        let shutdown_grace = policy.shutdown_grace;
        let mut screening = Screening::new(policy, service, handle.registry.clone());
        let reject = |incoming: Incoming, reason| {
            handle.registry.note(|stats| stats.connections_failed += 1);
            incoming.reject(reason);
        };
        let task_of = |incoming, service| {
            let (budget, sessions, handle) = (budget.clone(), sessions.clone(), handle.clone());
            match (incoming, service) {
                (Incoming::Native(incoming), None) => {
                    async move { drop(accept(incoming, &sessions, &handle).await) }.boxed()
                }
                (Incoming::Native(incoming), Some(service)) => {
                    serve_connection(incoming, service, options, budget, sessions, handle).boxed()
                }
                #[cfg(feature = "grpc")]
                (Incoming::Grpc(incoming), service) => {
                    let service = service.expect("a gRPC client does not resume");
                    crate::grpc::serve_connection(incoming, service, options.limits, budget, handle)
                        .boxed()
                }
            }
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
                        Ok(service) => {
                            let (runtime, place) = workers.choose();
                            tasks.spawn_on(task_of(incoming, service).map(|()| drop(place)), &runtime);
                        }
                        Err(reason) => reject(incoming, reason),
                    }
                },
                Some(incoming) = requests.next() => if let Some(incoming) = screening.push(incoming) {
                    reject(incoming, RejectReason::Busy);
                },
            }
            screening.start(Counts {
                connections: connections.len(),
                resuming: resuming.len(),
            });
        }

        tracing::info!(connections = connections.len(), "shutting down");
        while let Some(Some(incoming)) = requests.next().now_or_never() {
            incoming.reject(RejectReason::Draining);
        }
        drop((requests, resuming));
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
