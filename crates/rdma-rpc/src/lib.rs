//! gRPC's call model over RDMA: tower services and protobuf RPCs, on connections that heal
//! themselves.
//!
//! `rdma-rpc-build` turns `.proto` files into typed clients and servers, which
//! [`include_proto!`] brings in. A [`Server`] serves them, and a [`Channel`] reaches them and
//! reconnects by itself. Both are tower services of [`Request<Body>`], so any layer fits.
//!
//! This example needs no `.proto` file and no card. With `rdma://node1:7471` for the address,
//! it runs on a queue pair.
//!
//! ```
//! use bytes::Bytes;
//! use rdma_rpc::{Channel, Request, Response, Server, Status, raw};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let echo = tower::service_fn(async |request: Request<Bytes>| {
//!     Ok::<_, Status>(Response::new(request.into_inner()))
//! });
//! let server = Server::builder()
//!     .add_named_service("demo.Echo", raw::Unary::new(echo))
//!     .bind("mem://demo")
//!     .await?;
//! tokio::spawn(server.serve());
//!
//! let client = raw::Client::new(Channel::connect("mem://demo").await?);
//! let reply = client.unary("/demo.Echo/Say", Bytes::from("hello")).await?;
//! assert_eq!(reply.into_inner(), "hello");
//! # Ok(()) }
//! ```
//!
//! A call runs at most once unless its method is idempotent, and [`Status::may_have_run`] tells
//! whether a failed one may have. Dropping any future or stream cancels its call, and is safe.
//!
//! The feature `tls` adds `tls_config` to both builders. With `grpc`, a server can also listen on
//! `grpc://host:port` for ordinary gRPC clients.

#![forbid(unsafe_code)]

// The generated code of the standard services names this crate as any other would.
extern crate self as rdma_rpc;

mod admission;
mod attachment;
pub mod body;
pub mod channel;
mod clock;
#[doc(hidden)]
pub mod codegen;
mod conn;
mod copies;
mod destination;
mod erased;
#[cfg(feature = "grpc")]
mod grpc;
pub mod health;
pub mod heap;
#[cfg(feature = "_http-mapping")]
pub mod http_mapping;
pub mod interceptor;
pub mod metadata;
mod method;
mod origin;
mod proto;
pub mod raw;
mod receipt;
pub mod reflection;
mod registry;
mod remote;
mod request;
mod response;
pub mod server;
mod settings;
mod stats;
mod status;
mod streaming;
mod sync;
mod telemetry;
pub mod trace;
mod user_code;
mod wire;

pub use attachment::{Attached, Attachment};
pub use body::Body;
pub use channel::Channel;
pub use copies::Copies;
pub use destination::Destination;
pub use http::Extensions;
pub use method::Method;
#[cfg(feature = "test-util")]
pub use rdma_transport::test_util;
#[cfg(feature = "tls")]
pub use rdma_transport::tls;
pub use rdma_transport::{
    Address, Error, ErrorKind, Peer, RailStats, Rails, RejectReason, Scheme, ToAddress, Wait,
    memory,
};
pub use receipt::{Delivery, Receipt};
pub use request::{IntoRequest, Request};
pub use response::Response;
pub use server::Server;
pub use stats::{ConnectionStats, Stats, TransportStats};
pub use status::is_unsafe_to_show;
pub use status::{Code, Status};
pub use streaming::{AttachedStream, IntoStreamingRequest, MessageStream, StreamItem, Streaming};
#[cfg(feature = "metrics")]
pub use telemetry::gauges::refresh_gauges;
#[cfg(feature = "fuzzing")]
pub use wire::fuzzing;

/// A tower service that takes calls: a [`Channel`], a generated server, or layers around either.
pub trait RpcService:
    tower::Service<
        Request<Body>,
        Response = Response<Body>,
        Error: Into<tower::BoxError>,
        Future: Send,
    > + Send
    + 'static
{
}

impl<S> RpcService for S where
    S: tower::Service<
            Request<Body>,
            Response = Response<Body>,
            Error: Into<tower::BoxError>,
            Future: Send,
        > + Send
        + 'static
{
}

/// Includes the code that `rdma-rpc-build` made for a protobuf package.
///
/// A file with no `package` line has the name `"_"`.
#[macro_export]
macro_rules! include_proto {
    ($package:literal) => {
        include!(concat!(env!("OUT_DIR"), "/", $package, ".rs"));
    };
}
