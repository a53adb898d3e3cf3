//! The same tonic stubs over rdma-rpc's frames.

use rdma_rpc_tonic::{Channel, Server, rdma_rpc};

use crate::Result;
use crate::grpc;
use crate::load::{Load, Report};

/// Room for the largest `--size`. Every other setting is the default.
const MAX_MESSAGE: usize = 33 << 20;

pub async fn run(load: &Load) -> Result<Report> {
    let server = Server::builder()
        .max_message(MAX_MESSAGE)
        .add_service(rdma_rpc_tonic::service(grpc::service()))
        .bind(format!("rdma://{}", load.listen_address()))
        .await?;
    let channel = rdma_rpc::Channel::builder(server.local_address()).max_message(MAX_MESSAGE);
    tokio::spawn(server.serve());
    let channel = Channel::new(channel.connect().await?);
    load.measure(grpc::client(channel)).await
}
