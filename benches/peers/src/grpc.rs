//! The tonic echo service, its HTTP/2 settings, and tonic on TCP.

use std::net::SocketAddr;

use bytes::Bytes;
use clap::{ArgAction, value_parser};
use tonic::body::Body;
use tonic::client::GrpcService;
use tonic::transport::server::{Router, TcpIncoming};
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status};

use self::echo_client::EchoClient;
use self::echo_server::EchoServer;
use crate::Result;
use crate::load::{Client, Load, Report, TIMEOUT};

include!(concat!(env!("OUT_DIR"), "/peers.Echo.rs"));

#[derive(Clone, prost::Message)]
pub struct Payload {
    #[prost(bytes = "bytes", tag = "1")]
    data: Bytes,
}

pub struct Mirror;

#[tonic::async_trait]
impl echo_server::Echo for Mirror {
    async fn echo(
        &self,
        request: Request<Payload>,
    ) -> std::result::Result<Response<Payload>, Status> {
        Ok(Response::new(request.into_inner()))
    }
}

/// What the generated client calls through: tonic's channel, or the bridge's.
pub trait Transport:
    GrpcService<Body, ResponseBody = Body, Future: Send, Error: Send> + Clone + Send + 'static
{
}

impl Transport for Channel {}
impl Transport for rdma_rpc_tonic::Channel {}

impl<T: Transport> Client for EchoClient<T> {
    async fn echo(&mut self, data: Bytes) -> Result<Bytes> {
        let reply = EchoClient::echo(self, Payload { data }).await?;
        Ok(reply.into_inner().data)
    }
}

pub fn service() -> EchoServer<Mirror> {
    EchoServer::new(Mirror).max_decoding_message_size(usize::MAX)
}

pub fn client(channel: impl Transport) -> impl Client {
    EchoClient::new(channel).max_decoding_message_size(usize::MAX)
}

#[derive(clap::Args)]
#[command(next_help_heading = "HTTP/2")]
pub struct Http2Settings {
    /// Flow-control window of each stream and of the connection
    #[arg(long, value_name = "BYTES", default_value_t = 64 << 20)]
    #[arg(value_parser = value_parser!(u32).range(65_535..1 << 31))]
    window: u32,
    /// Size the windows from measured bandwidth and delay instead
    #[arg(long, conflicts_with = "window")]
    adaptive_window: bool,
    /// Largest frame
    #[arg(long, value_name = "BYTES", default_value_t = 1 << 20)]
    #[arg(value_parser = value_parser!(u32).range(16_384..1 << 24))]
    max_frame: u32,
}

impl Http2Settings {
    pub fn server(&self) -> Router {
        Server::builder()
            .initial_stream_window_size(self.window)
            .initial_connection_window_size(self.window)
            .http2_adaptive_window(Some(self.adaptive_window))
            .max_frame_size(self.max_frame)
            .max_concurrent_streams(u32::from(u16::MAX))
            .add_service(service())
    }

    pub fn endpoint(&self, server: SocketAddr) -> Result<Endpoint> {
        Ok(Endpoint::from_shared(format!("http://{server}"))?
            .connect_timeout(TIMEOUT)
            .initial_stream_window_size(self.window)
            .initial_connection_window_size(self.window)
            .http2_adaptive_window(self.adaptive_window)
            .max_frame_size(self.max_frame))
    }
}

#[derive(clap::Args)]
pub struct TcpSettings {
    /// Set TCP_NODELAY on both ends
    #[arg(long, default_value_t = true, action = ArgAction::Set)]
    nodelay: bool,
    #[command(flatten)]
    http2: Http2Settings,
}

pub async fn run_tcp(load: &Load, TcpSettings { nodelay, http2 }: TcpSettings) -> Result<Report> {
    // The server builder's own nodelay setting does not reach a listener that is handed to it.
    let incoming = TcpIncoming::bind(load.listen_address())?.with_nodelay(Some(nodelay));
    let endpoint = http2.endpoint(incoming.local_addr()?)?.tcp_nodelay(nodelay);
    tokio::spawn(http2.server().serve_with_incoming(incoming));
    load.measure(client(endpoint.connect().await?)).await
}
