//! ruapc on TCP and on RDMA.

use std::sync::Arc;

use bytes::Bytes;
use clap::ArgAction;
use ruapc::rdma::RdmaSocketPoolConfig;
use ruapc::{Context, Endpoint, Router, Server, SocketPoolConfig, Transport};

use crate::Result;
use crate::load::{Client, Load, Report, TIMEOUT};

// MessagePack copies `Bytes` as one block, where it would encode a `Vec<u8>` byte by byte.
// The schema is only for ruapc's OpenAPI page, which rejects the one that `Bytes` has.
#[derive(Clone, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
struct Payload(#[schemars(with = "String")] Bytes);

#[ruapc::service]
trait Echo {
    async fn echo(&self, context: &Context, request: &Payload) -> ruapc::Result<Payload>;
}

struct Mirror;

impl Echo for Mirror {
    async fn echo(&self, _: &Context, request: &Payload) -> ruapc::Result<Payload> {
        Ok(request.clone())
    }
}

#[derive(Clone)]
struct Caller {
    client: ruapc::Client,
    context: Context,
}

impl Client for Caller {
    async fn echo(&mut self, payload: Bytes) -> Result<Bytes> {
        Ok(self.client.echo(&self.context, &Payload(payload)).await?.0)
    }
}

#[derive(clap::Args)]
pub struct RdmaSettings {
    /// How long a poll thread spins after a completion; 0 always sleeps
    #[arg(long, value_name = "MICROSECONDS", default_value_t = 50)]
    spin: u64,
    /// Tasks that decode and dispatch received messages
    #[arg(long, value_name = "N", default_value_t = 32)]
    dispatch_workers: u32,
    /// Posted receives; half as many sends may be outstanding
    #[arg(long, value_name = "N", default_value_t = 8)]
    receives: u32,
    /// Size of a receive buffer; longer messages go by RDMA READ
    #[arg(long, value_name = "BYTES", default_value_t = 256 << 10)]
    buffer_size: u32,
    /// Ask for a completion on one send in this many
    #[arg(long, value_name = "N", default_value_t = 8)]
    signal_every: u32,
    /// Pack waiting messages into one send
    #[arg(long, default_value_t = true, action = ArgAction::Set)]
    aggregate: bool,
    /// Use only this device; ruapc chooses devices itself, whatever --host is
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
}

impl RdmaSettings {
    fn into_config(self) -> RdmaSocketPoolConfig {
        let mut config = RdmaSocketPoolConfig::default();
        config.polling.poll_spin_us = self.spin;
        config.polling.dispatch_workers = self.dispatch_workers;
        config.path.device_filter.extend(self.device);
        // The limiter paces READs by the port's nominal speed, which a software device makes up.
        config.remote_memory.bandwidth_limit_ratio = 0.0;

        let connection = &mut config.connection;
        connection.recv_queue_len = self.receives;
        connection.qp.max_recv_wr = connection.qp.max_recv_wr.max(self.receives);
        connection.qp.max_send_wr = connection.qp.max_send_wr.max(self.receives);
        connection.max_msg_size = self.buffer_size;
        connection.send_signal_interval = self.signal_every;
        connection.msg_aggregation = self.aggregate;
        config
    }
}

pub async fn run(load: &Load, rdma: Option<RdmaSettings>) -> Result<Report> {
    let config = SocketPoolConfig {
        rdma: rdma.map(RdmaSettings::into_config),
        // A ceiling, which the pool grows towards on demand.
        buffer_pool_memory: 1 << 30,
        ..SocketPoolConfig::default()
    };
    let mut router = Router::default();
    Arc::new(Mirror).ruapc_export(&mut router);
    let server = Server::create(router, &config)?;
    let address = server.listen(load.listen_address()).await?;

    // An RDMA connection is set up over the TCP listener.
    let endpoint = match config.rdma {
        Some(_) => Endpoint::rdma(Transport::TCP, [address])?,
        None => Endpoint::new(Transport::TCP, [address])?,
    };
    let client = ruapc::Client {
        timeout: TIMEOUT,
        connect_timeout: TIMEOUT,
        ..ruapc::Client::default()
    };
    let context = Context::create(&config)?.with_endpoint(endpoint);
    load.measure(Caller { client, context }).await
}
