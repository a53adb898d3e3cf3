//! Runs unmodified tonic clients and servers over RDMA.
//!
//! Their headers, messages and trailers travel as `rdma-rpc` frames, with no HTTP/2, so tonic
//! stubs and native stubs can call each other. A client takes a [`Channel`] in place of tonic's,
//! and a server goes through [`service`]:
//!
//! ```no_run
//! # use std::{convert::Infallible, future::Ready, task::{Context, Poll}};
//! # #[derive(Clone)] struct GreeterServer;
//! # struct Hello;
//! # impl GreeterServer { fn new(_: Hello) -> Self { Self } }
//! # impl tonic::server::NamedService for GreeterServer { const NAME: &str = "Greeter"; }
//! # impl<R> tower::Service<R> for GreeterServer {
//! #     type Response = http::Response<tonic::body::Body>;
//! #     type Error = Infallible;
//! #     type Future = Ready<Result<Self::Response, Infallible>>;
//! #     fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> { Ok(()).into() }
//! #     fn call(&mut self, _: R) -> Self::Future { std::future::ready(Ok(Default::default())) }
//! # }
//! # use tonic::client::Grpc as GreeterClient;
//! # async fn run() -> Result<(), rdma_rpc_tonic::Error> {
//! rdma_rpc_tonic::Server::builder()
//!     .add_service(rdma_rpc_tonic::service(GreeterServer::new(Hello)))
//!     .serve("rdma://0.0.0.0:7471")
//!     .await?;
//!
//! let client = GreeterClient::new(rdma_rpc_tonic::Channel::connect("rdma://node1:7471").await?);
//! # Ok(()) }
//! ```
//!
//! Interceptors and HTTP layers keep working on both sides, and `grpc-timeout` is enforced as
//! the call's deadline. Messages travel uncompressed, whatever the stubs' settings. A call with an
//! attachment fails with `Unimplemented`, since tonic has no way to take one.
//!
//! In the other direction, [`GrpcChannel`] lets native stubs call an ordinary gRPC server.

#![forbid(unsafe_code)]

mod channel;
mod exchange;
mod frames;
mod grpc_channel;
mod messages;
mod service;
mod status;

pub use channel::Channel;
pub use grpc_channel::GrpcChannel;
pub use rdma_rpc::{self, Error, Server};
#[cfg(feature = "tls")]
pub use service::peer_certs;
pub use service::{TonicService, service};
pub use status::{may_have_run, server_of};

/// Whether an HTTP body is a request's or a response's, which differ in how they end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Direction {
    Request,
    Response,
}
