//! tonic over each of rdma-io's three byte-stream transports.

use clap::value_parser;
use rdma_io::credit_ring_transport::CreditRingConfig;
use rdma_io::read_ring_transport::ReadRingConfig;
use rdma_io::send_recv_transport::SendRecvConfig;
use rdma_io::transport::TransportBuilder;
use rdma_io_tonic::{RdmaConnector, RdmaIncoming};

use crate::Result;
use crate::grpc::{self, Http2Settings};
use crate::load::{Load, Report};

#[derive(Clone, clap::ValueEnum)]
enum Transport {
    SendRecv,
    CreditRing,
    ReadRing,
}

#[derive(clap::Args)]
pub struct Settings {
    #[arg(long, value_enum, default_value = "send-recv")]
    transport: Transport,
    /// Size of one buffer, for send-recv
    #[arg(long, value_name = "BYTES", default_value_t = 64 << 10)]
    #[arg(value_parser = value_parser!(u32).range(1024..=16 << 20))]
    buffer_size: u32,
    /// Receive buffers, for send-recv
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u16).range(2..))]
    buffers: u16,
    /// Send buffers, for send-recv
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    send_buffers: u16,
    /// Largest message in a ring, whose capacity rdma-io limits to 64 KiB
    #[arg(long, value_name = "BYTES", default_value_t = 16 << 10)]
    #[arg(value_parser = value_parser!(u16).range(64..))]
    ring_message: u16,
    /// Largest inline send
    #[arg(long, value_name = "BYTES", default_value_t = 0)]
    inline: u32,
    #[command(flatten)]
    http2: Http2Settings,
}

pub async fn run(load: &Load, settings: Settings) -> Result<Report> {
    match settings.transport {
        Transport::SendRecv => {
            let config = SendRecvConfig {
                buf_size: settings.buffer_size as usize,
                num_recv_bufs: settings.buffers.into(),
                num_send_bufs: settings.send_buffers.into(),
                max_inline_data: settings.inline,
                ..SendRecvConfig::stream()
            };
            run_on(config, load, &settings.http2).await
        }
        Transport::CreditRing => {
            let config = CreditRingConfig {
                max_message_size: settings.ring_message.into(),
                max_inline_data: settings.inline,
                ..CreditRingConfig::default()
            };
            run_on(config, load, &settings.http2).await
        }
        Transport::ReadRing => {
            let config = ReadRingConfig {
                max_message_size: settings.ring_message.into(),
                max_inline_data: settings.inline,
                ..ReadRingConfig::default()
            };
            run_on(config, load, &settings.http2).await
        }
    }
}

async fn run_on(
    transport: impl TransportBuilder,
    load: &Load,
    http2: &Http2Settings,
) -> Result<Report> {
    if load.listen_address().ip().is_loopback() {
        return Err("RDMA cannot use loopback; give --host an address on the device".into());
    }
    let incoming = RdmaIncoming::bind(&load.listen_address(), transport.clone())?;
    let endpoint = http2.endpoint(incoming.local_addr().ok_or("the listener has no address")?)?;
    tokio::spawn(http2.server().serve_with_incoming(incoming));
    let channel = endpoint
        .connect_with_connector(RdmaConnector::new(transport))
        .await?;
    load.measure(grpc::client(channel)).await
}
