//! A running probe server, and checks on calls to it.

use std::{fmt::Debug, sync::Arc, time::Duration};

use rdma_rpc::{
    Address, Channel, Code, ConnectionStats, Error, RpcService, Server, Stats, Status,
    channel::ChannelBuilder,
    server::{Listening, ServerHandle},
};
use rdma_transport::testing::{eventually, is_with_tls, pattern};
use tokio::task::JoinHandle;

use crate::{
    Probe, Record,
    pb::{Order, probe_client::ProbeClient, probe_server::ProbeServer},
};

/// The probe's client.
pub type Client = ProbeClient<Channel>;

/// A server in a task. Dropping it cuts its connections, as the death of its process would.
#[derive(Debug)]
pub struct Rig {
    /// Where it listens.
    pub address: Address,
    /// Its statistics and its shutdown.
    pub handle: ServerHandle,
    /// What its handlers have done.
    pub record: Arc<Record>,
    task: JoinHandle<Result<(), Error>>,
}

impl Rig {
    /// A probe with default settings.
    pub async fn start(address: &Address) -> Self {
        Self::start_with(address, Server::builder()).await
    }

    /// A probe with the settings of `server`.
    pub async fn start_with(address: &Address, server: Server) -> Self {
        Self::start_probe(address, server, Probe::default()).await
    }

    /// A probe that may already have a record.
    pub async fn start_probe(address: &Address, server: Server, probe: Probe) -> Self {
        let server = as_run(server).add_service(ProbeServer::new(probe.clone()));
        Self::serve(server.bind(address).await.unwrap(), &probe)
    }

    /// Any server, which `probe` may be a part of.
    pub fn serve(server: Listening<impl RpcService + Clone>, probe: &Probe) -> Self {
        Self {
            address: server.local_address().clone(),
            handle: server.handle(),
            record: probe.0.clone(),
            task: tokio::spawn(server.serve()),
        }
    }

    /// Settings for a channel to this server.
    pub fn builder(&self) -> ChannelBuilder {
        let builder = Channel::builder(&self.address);
        #[cfg(feature = "tls")]
        if is_with_tls() {
            return builder.tls_config(crate::tls::client("client")).unwrap();
        }
        builder
    }

    /// A connected client with default settings, and its channel.
    pub async fn connect(&self) -> (Client, Channel) {
        let channel = self.builder().connect().await.unwrap();
        let is_encrypted = |it: &ConnectionStats| it.peer.is_encrypted() == is_with_tls();
        assert!(channel.stats().connections.iter().all(is_encrypted));
        (Client::new(channel.clone()), channel)
    }

    /// Stops it dead, and returns a probe with its record.
    pub async fn kill(mut self) -> Probe {
        self.task.abort();
        let _ = (&mut self.task).await;
        Probe(self.record.clone())
    }

    /// Shuts it down gracefully, and waits for the end.
    pub async fn shut_down(mut self) {
        self.handle.shutdown();
        (&mut self.task).await.unwrap().unwrap();
    }

    /// Waits until neither side keeps anything of any call.
    pub async fn assert_idle(&self, channel: &Channel) {
        let idle = |stats: Stats| {
            let mut connections = stats.connections.iter();
            connections.all(|each| each.active_calls == 0 && each.active_attachments == 0)
        };
        let both =
            || idle(self.handle.stats()) && idle(channel.stats()) && self.record.running() == 0;
        eventually("no call is left on either side", both).await;
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// With mutual TLS, if the test is being run so.
pub fn as_run(server: Server) -> Server {
    #[cfg(feature = "tls")]
    if is_with_tls() {
        return server.tls_config(crate::tls::server("server")).unwrap();
    }
    server
}

/// An order with `len` bytes of data that only this id has.
pub fn order(id: u64, len: usize) -> Order {
    Order {
        id,
        data: pattern(id, len),
        ..Order::default()
    }
}

/// Checks that an order comes back as it went.
pub async fn echoed<T: RpcService>(client: &ProbeClient<T>, id: u64, len: usize) {
    let sent = order(id, len);
    let reply = client.run(sent.clone()).await;
    assert!(
        reply.unwrap().into_inner() == sent,
        "order {id} of {len} B changed"
    );
}

/// Checks a failure's code and a part of its text, and returns it.
#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T, Status>, code: Code, part: &str) -> Status {
    let status = outcome.expect_err("the call should have failed");
    assert!(
        status.code() == code && status.message().contains(part),
        "{status:?} is not {code} {part:?}"
    );
    status
}

/// On paused time, returns when every task is idle.
pub async fn settle() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}
