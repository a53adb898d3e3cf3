//! Running servers.

use std::convert::Infallible;

use http_body_util::BodyExt;
use rdma_rpc::{Channel, RpcService, Server, server::ServerHandle};
use rdma_transport::testing::{Fabric, eventually};
use tokio::task::JoinSet;
use tonic::body::Body;
use tower::{ServiceExt, service_fn, util::BoxCloneSyncService};

use crate::{
    grpc,
    handlers::{Handlers, INITIAL, TRAILING},
    pb::{self, Ask},
};

pub(crate) type TonicClient = grpc::interop_client::InteropClient<rdma_rpc_tonic::Channel>;

/// A server that runs until this is dropped, and a channel to it.
pub(crate) struct Rig {
    pub(crate) channel: Channel,
    pub(crate) handle: ServerHandle,
    pub(crate) handlers: Handlers,
    _task: JoinSet<Result<(), rdma_rpc::Error>>,
}

impl Rig {
    pub(crate) async fn start(fabric: &Fabric, server: impl FnOnce(Handlers) -> Server) -> Self {
        let handlers = Handlers::default();
        let server = server(handlers.clone());
        let server = server.bind(fabric.address()).await.unwrap();
        let (address, handle) = (server.local_address().clone(), server.handle());
        let mut task = JoinSet::new();
        task.spawn(server.serve());
        Self {
            channel: Channel::connect(address).await.unwrap(),
            handle,
            handlers,
            _task: task,
        }
    }

    /// Serves every method with `service`.
    pub(crate) async fn of(fabric: &Fabric, service: impl RpcService + Clone) -> Self {
        Self::start(fabric, |_| Server::builder().fallback_service(service)).await
    }

    pub(crate) async fn assert_idle_on_first_connection(&self) {
        eventually("no call is left on either side", || {
            let both = [self.handle.stats(), self.channel.stats()];
            both.iter()
                .all(|side| side.connections[0].active_calls == 0)
        })
        .await;
        assert_eq!(self.channel.stats().connections_made, 1);
    }

    pub(crate) fn bridge(&self) -> rdma_rpc_tonic::Channel {
        rdma_rpc_tonic::Channel::new(self.channel.clone())
    }

    pub(crate) fn tonic_client(&self) -> TonicClient {
        TonicClient::new(self.bridge())
    }

    pub(crate) fn native_client(&self) -> pb::interop_client::InteropClient {
        pb::interop_client::InteropClient::new(self.channel.clone())
    }
}

/// Makes the tests that run `cases` against each kind of server, on every fabric.
macro_rules! with_either_server {
    () => {
        use rdma_transport::testing::Fabric;

        rdma_transport::on_every_fabric!(with_a_native_server, with_a_tonic_server);

        async fn with_a_native_server(fabric: Fabric) {
            every_case_on(Rig::start(&fabric, crate::rig::native_server).await).await;
        }

        async fn with_a_tonic_server(fabric: Fabric) {
            every_case_on(Rig::start(&fabric, crate::rig::tonic_server).await).await;
        }

        async fn every_case_on(rig: Rig) {
            cases::every_case(&rig).await;
            rig.assert_idle_on_first_connection().await;
        }
    };
}

pub(crate) use with_either_server;

pub(crate) fn native_server(handlers: Handlers) -> Server {
    Server::builder().add_service(pb::interop_server::InteropServer::new(handlers))
}

pub(crate) fn tonic_server(handlers: Handlers) -> Server {
    let service = rdma_rpc_tonic::service(tonic_service(handlers));
    Server::builder().add_named_service("interop.v1.Interop", service)
}

/// tonic's generated server, inside an HTTP layer that echoes metadata.
pub(crate) fn tonic_service(
    handlers: Handlers,
) -> BoxCloneSyncService<http::Request<Body>, http::Response<Body>, Infallible> {
    let server = grpc::interop_server::InteropServer::new(handlers);
    BoxCloneSyncService::new(service_fn(move |request: http::Request<Body>| {
        let [initial, trailing] =
            [INITIAL, TRAILING].map(|key| request.headers().get(key).cloned());
        let response = server.clone().oneshot(request);
        async move {
            let mut response = response.await?;
            if let Some(value) = initial {
                response.headers_mut().insert(INITIAL, value);
            }
            Ok::<_, Infallible>(response.map(|body| {
                Body::new(body.map_frame(move |mut frame| {
                    if let (Some(trailers), Some(value)) = (frame.trailers_mut(), &trailing) {
                        trailers.insert(TRAILING, value.clone());
                    }
                    frame
                }))
            }))
        }
    }))
}

/// Sends `len` bytes, and asks for answers of `sizes`.
pub(crate) fn ask(len: usize, sizes: &[u32]) -> Ask {
    Ask {
        payload: vec![0; len].into(),
        sizes: sizes.to_vec(),
        ..Ask::default()
    }
}
