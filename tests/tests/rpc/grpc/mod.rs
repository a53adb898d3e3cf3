//! A native server's `grpc://` address. `scripts/test grpc` tries it with other people's clients.

mod calls;
mod client;
mod compression;
mod frames;
mod headers;
#[cfg(feature = "tls")]
mod health;
mod limits;

use std::time::Duration;

use rdma_rpc::Server;
use rdma_rpc_tests::{
    Rig, order,
    pb::{Fate, Order},
};

use self::client::Client;

const ADDRESS: &str = "grpc://127.0.0.1:0";

async fn start(server: Server) -> (Rig, Client) {
    let rig = Rig::start_with(&ADDRESS.parse().unwrap(), server).await;
    let client = Client::connect(&rig.address).await;
    (rig, client)
}

fn fated(fate: Fate) -> Order {
    Order {
        fate: fate.into(),
        ..order(1, 0)
    }
}

fn download(count: u32, reply_size: u32) -> Order {
    Order {
        count,
        reply_size,
        ..order(1, 0)
    }
}

/// Long enough for whatever the server is going to do at once.
async fn pause() {
    tokio::time::sleep(Duration::from_millis(300)).await;
}
