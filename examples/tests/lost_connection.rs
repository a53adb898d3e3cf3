//! Testing a service through a failing network, with the `test-util` feature:
//!
//! ```toml
//! [dev-dependencies]
//! rdma-rpc = { path = "../rdma-rpc/crates/rdma-rpc", features = ["test-util"] }
//! tokio = { version = "1", features = ["macros", "test-util"] }
//! ```
//!
//! tokio's clock is paused, so the timeouts here take no real time.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use rdma_rpc::{Channel, Code, Request, Response, Server, Status, test_util::Network};
use rdma_rpc_examples::{
    hello,
    pb::{
        HelloReply, HelloRequest,
        greeter_client::GreeterClient,
        greeter_server::{Greeter, GreeterServer},
    },
};
use tokio::time::{Instant, sleep};

const SECOND: Duration = Duration::from_secs(1);

/// Takes a second over each greeting, and counts those that it finishes.
struct Slow(Arc<AtomicUsize>);

impl Greeter for Slow {
    async fn say_hello(&self, _: Request<HelloRequest>) -> Result<Response<HelloReply>, Status> {
        sleep(SECOND).await;
        self.0.fetch_add(1, Relaxed);
        Ok(Response::new(HelloReply::default()))
    }
}

async fn start(network: &Network) -> (GreeterClient<Channel>, Arc<AtomicUsize>) {
    let finished = Arc::new(AtomicUsize::new(0));
    let server = Server::builder().add_service(GreeterServer::new(Slow(finished.clone())));
    tokio::spawn(server.bind(network.address()).await.unwrap().serve());
    // The greeting is idempotent, so by default the channel would hide a loss by sending it again.
    let channel = Channel::builder(network.address()).max_retries(0);
    let client = GreeterClient::new(channel.connect().await.unwrap());
    (client, finished)
}

#[tokio::test(start_paused = true)]
async fn a_call_that_loses_its_connection_may_have_run_and_the_next_one_works() {
    // Only in a partition does the server go on, unaware, and finish the greeting.
    let faults = [
        (Network::disconnect as fn(&Network), 0),
        (Network::crash, 0),
        (Network::remove_device, 0),
        (Network::partition, 1),
    ];
    for (fault, expected) in faults {
        let network = Network::new();
        let (client, finished) = start(&network).await;
        let (outcome, ()) = tokio::join!(client.say_hello(hello("Ada")), async {
            sleep(SECOND / 2).await;
            fault(&network);
        });
        let status = outcome.unwrap_err();
        assert!(status.code() == Code::Unavailable && status.may_have_run());

        network.heal();
        network.restore_device();
        client.say_hello(hello("Ada")).await.unwrap();
        assert_eq!(finished.load(Relaxed), expected + 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_while_its_channel_is_rejected() {
    let network = Network::new();
    let (_, finished) = start(&network).await;
    network.reject(3);
    let channel = Channel::builder(network.address()).lazy();
    let client = GreeterClient::new(channel.clone());
    client.say_hello(hello("Ada")).await.unwrap();
    assert_eq!(
        (channel.stats().connections_failed, finished.load(Relaxed)),
        (3, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_call_that_begins_in_a_partition_goes_through_when_that_heals() {
    let network = Network::new();
    let _server = start(&network).await;
    network.partition();
    let client = GreeterClient::new(Channel::builder(network.address()).lazy());
    let (outcome, ()) = tokio::join!(client.say_hello(hello("Ada")), async {
        sleep(SECOND).await;
        network.heal();
    });
    outcome.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_slow_network_adds_its_round_trip() {
    let network = Network::new();
    let (client, _) = start(&network).await;
    network.delay(SECOND / 4);
    let started = Instant::now();
    client.say_hello(hello("Ada")).await.unwrap();
    assert_eq!(started.elapsed(), SECOND * 3 / 2);
}
