//! The cases of `rdma-rpc check`, built on the released library, which had no such command.
// The copied modules also hold the server's side.
#![allow(dead_code, unused_imports)]

mod calls;
mod echo;
mod pb;

use anyhow::{Context, Result, ensure};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let address = std::env::args().nth(1).context("give an address")?;
    let channel = rdma_rpc::Channel::connect(address).await?;
    println!("unary: {}", calls::unary(&channel).await?);
    println!("client stream: {}", calls::client_stream(&channel).await?);
    println!("server stream: {}", calls::server_stream(&channel).await?);
    println!("both streams: {}", calls::both_streams(&channel).await?);
    println!("attachments: {}", calls::attachments(&channel).await?);
    println!("cancels: {}", calls::cancels(&channel).await?);
    let stats = channel.stats();
    ensure!(stats.connections_made == 1, "the connection broke");
    if stats.transport.direct_bytes > 0 {
        println!("attachments moved with no copy");
    }
    Ok(())
}
