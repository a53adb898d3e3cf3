//! gRPC's standard health service, `grpc.health.v1.Health`.
//!
//! It follows the [listeners](crate::server::ServerHandle::listeners) of the server that it is on. While an address
//! that is not optional is down, and once a shutdown has begun, whatever was set to serving reads as not serving.
//!
//! ```
//! use rdma_rpc::Server;
//! use rdma_rpc::health::{self, ServingStatus, pb};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let (reporter, service) = health::health_reporter();
//! let server = Server::builder().add_service(service).bind("mem://health").await?;
//! tokio::spawn(server.serve());
//! reporter.set_service_status("store.v1.Store", ServingStatus::NotServing);
//!
//! let client = pb::health_client::HealthClient::connect("mem://health").await?;
//! let service = "store.v1.Store".into();
//! let reply = client.check(pb::HealthCheckRequest { service }).await?.into_inner();
//! assert_eq!(reply.status(), pb::health_check_response::ServingStatus::NotServing);
//! # Ok(()) }
//! ```

use std::collections::BTreeMap;

use futures::{
    StreamExt,
    future::OptionFuture,
    stream::{self, BoxStream},
};
use tokio::sync::watch;

use self::pb::{
    HealthCheckRequest, HealthCheckResponse, HealthListRequest, HealthListResponse,
    health_check_response::ServingStatus as WireStatus,
    health_server::{Health, HealthServer},
};
use crate::{
    Request, Response, Status,
    server::{
        ListenerStatus, NamedService,
        states::{ListenerStates, are_closed, are_healthy},
    },
};

pub(crate) const NAME: &str = <HealthServer<HealthService> as NamedService>::NAME;

/// The protocol's messages, client and server.
pub mod pb {
    include!("generated/grpc.health.v1.rs");
}

/// Whether a service can take calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ServingStatus {
    /// The server cannot tell.
    Unknown,
    /// It can.
    Serving,
    /// It cannot.
    NotServing,
}

/// A health service to add to a server, and the handle that sets what it says.
///
/// The empty name stands for the whole server, and starts as serving.
pub fn health_reporter() -> (HealthReporter, HealthServer<HealthService>) {
    let board = watch::Sender::new(Board {
        statuses: BTreeMap::from([(String::new(), WireStatus::Serving)]),
        shut_down: false,
    });
    let service = HealthServer::new(HealthService(board.clone()));
    (HealthReporter(board), service)
}

#[derive(Debug)]
struct Board {
    statuses: BTreeMap<String, WireStatus>,
    shut_down: bool,
}

/// Sets the statuses that a health service gives out. Clones share them.
#[derive(Clone, Debug)]
pub struct HealthReporter(watch::Sender<Board>);

impl HealthReporter {
    /// Marks the generated server `S` as serving.
    pub fn set_serving<S: NamedService>(&self) {
        self.set_service_status(S::NAME, ServingStatus::Serving);
    }

    /// Marks the generated server `S` as not serving.
    pub fn set_not_serving<S: NamedService>(&self) {
        self.set_service_status(S::NAME, ServingStatus::NotServing);
    }

    /// Sets the status of `package.Service`, or with an empty name that of the whole server.
    pub fn set_service_status(&self, name: impl AsRef<str>, status: ServingStatus) {
        let status = match status {
            ServingStatus::Unknown => WireStatus::Unknown,
            ServingStatus::Serving => WireStatus::Serving,
            ServingStatus::NotServing => WireStatus::NotServing,
        };
        let name = name.as_ref().to_owned();
        self.0.send_if_modified(|board| {
            !board.shut_down && board.statuses.insert(name, status) != Some(status)
        });
    }

    /// Forgets a name: `Check` then fails with `NotFound`, and `Watch` says `SERVICE_UNKNOWN`.
    pub fn clear_service_status(&self, name: impl AsRef<str>) {
        let name = name.as_ref();
        self.0
            .send_if_modified(|board| !board.shut_down && board.statuses.remove(name).is_some());
    }

    /// Marks every name as not serving for good, and ends each `Watch` once it has said so.
    ///
    /// A server's own shutdown has the same effect there. Call this earlier, to have clients leave first.
    pub fn shutdown(&self) {
        self.0.send_modify(|board| {
            board.shut_down = true;
            for status in board.statuses.values_mut() {
                *status = WireStatus::NotServing;
            }
        });
    }
}

/// The handlers behind [`health_reporter`].
#[derive(Debug)]
pub struct HealthService(watch::Sender<Board>);

impl Health for HealthService {
    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        let mut listeners = Listeners::of(&request);
        match self.0.borrow().statuses.get(&request.get_ref().service) {
            Some(status) => Ok(Response::new(reply(listeners.apply_to(*status)))),
            None => Err(Status::not_found("that service has no health status")),
        }
    }

    async fn list(
        &self,
        request: Request<HealthListRequest>,
    ) -> Result<Response<HealthListResponse>, Status> {
        let (board, mut listeners) = (self.0.borrow(), Listeners::of(&request));
        let statuses = (board.statuses.iter())
            .map(|(name, status)| (name.clone(), reply(listeners.apply_to(*status))))
            .collect();
        Ok(Response::new(HealthListResponse { statuses }))
    }

    type WatchStream = BoxStream<'static, HealthCheckResponse>;

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let watcher = Watcher {
            board: self.0.subscribe(),
            listeners: Listeners::of(&request),
            name: request.into_inner().service,
            told: None,
        };
        Ok(Response::new(
            stream::unfold(watcher, Watcher::next).boxed(),
        ))
    }
}

/// Those of the server that a request came to, unless health ignores them.
struct Listeners(Option<watch::Receiver<Vec<ListenerStatus>>>);

impl Listeners {
    fn of<T>(request: &Request<T>) -> Self {
        Self(request.extensions().get().map(ListenerStates::subscribe))
    }

    fn apply_to(&mut self, status: WireStatus) -> WireStatus {
        let is_down = (self.0.as_mut()).is_some_and(|it| !are_healthy(&it.borrow_and_update()));
        match status {
            WireStatus::Serving if is_down => WireStatus::NotServing,
            other => other,
        }
    }

    fn are_closed(&self) -> bool {
        self.0.as_ref().is_some_and(|it| are_closed(&it.borrow()))
    }
}

struct Watcher {
    board: watch::Receiver<Board>,
    listeners: Listeners,
    name: String,
    told: Option<WireStatus>,
}

impl Watcher {
    /// A slow reader gets the latest status, and no backlog.
    async fn next(mut self) -> Option<(HealthCheckResponse, Self)> {
        loop {
            let (status, shut_down) = {
                let board = self.board.borrow_and_update();
                (board.statuses.get(&self.name).copied(), board.shut_down)
            };
            let shut_down = shut_down || self.listeners.are_closed();
            let status = (self.listeners).apply_to(status.unwrap_or(WireStatus::ServiceUnknown));
            if self.told.replace(status) != Some(status) {
                return Some((reply(status), self));
            }
            if shut_down {
                return None;
            }
            let listeners = OptionFuture::from(self.listeners.0.as_mut().map(|it| it.changed()));
            tokio::select! {
                biased;
                change = self.board.changed() => change.ok()?,
                Some(change) = listeners => change.ok()?,
            }
        }
    }
}

fn reply(status: WireStatus) -> HealthCheckResponse {
    let status = status.into();
    HealthCheckResponse { status }
}
