//! After its runtime has stood still, a channel writes no call to a connection that has ended.

use std::{thread, time::Duration};

use rdma_rpc::Server;
use rdma_rpc_tests::{Client, Rig, echoed};
use rdma_transport::testing::{Fabric, Incident, Side, Sim, eventually};
use tokio::runtime::{Builder, Runtime};

fn ends_unseen(fabric: &Fabric, keepalive: Duration, meanwhile: impl AsyncFnOnce(Rig) -> Rig) {
    let (elsewhere, own) = (
        Runtime::new().unwrap(),
        Builder::new_current_thread().enable_all().build().unwrap(),
    );
    let server = Server::builder().keepalive(keepalive, Duration::from_secs(3));
    let rig = elsewhere.block_on(Rig::start_with(&fabric.address(), server));
    let channel = own.block_on(rig.builder().silent_in_standstill().connect());
    let (channel, client) = (channel.clone().unwrap(), Client::new(channel.unwrap()));
    own.block_on(echoed(&client, 1, 10));
    let rig = elsewhere.block_on(meanwhile(rig));
    thread::sleep(Duration::from_millis(800));
    own.block_on(echoed(&client, 2, 10));
    assert_eq!(
        (rig.record.runs(2), channel.stats().connections_made),
        (1, 2)
    );
}

fn the_server_gives_up_or_restarts(fabric: &Fabric) {
    ends_unseen(fabric, Duration::from_millis(500), async |rig| {
        eventually("it gives the client up", || {
            rig.handle.stats().connections.is_empty()
        })
        .await;
        rig
    });
    ends_unseen(fabric, Duration::from_secs(5), async |rig| {
        let address = rig.address.clone();
        Rig::start_probe(&address, Server::builder(), rig.kill().await).await
    });
}

fn by_default_the_connection_is_kept_alive(fabric: &Fabric) {
    let elsewhere = Runtime::new().unwrap();
    let own = Builder::new_current_thread().enable_all().build().unwrap();
    let second = Duration::from_secs(1);
    let server = Server::builder().keepalive(second, 2 * second);
    let rig = elsewhere.block_on(Rig::start_with(&fabric.address(), server));
    let (client, channel) = own.block_on(rig.connect());
    own.block_on(async {
        echoed(&client, 1, 10).await;
        thread::sleep(5 * second);
        echoed(&client, 2, 10).await;
    });
    assert_eq!(channel.stats().connections_made, 1);
}

#[test]
fn on_tcp() {
    by_default_the_connection_is_kept_alive(&Fabric::Tcp);
    the_server_gives_up_or_restarts(&Fabric::Tcp);
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn on_a_device() {
    by_default_the_connection_is_kept_alive(&Fabric::Device);
    the_server_gives_up_or_restarts(&Fabric::Device);
}

#[tokio::test(start_paused = true)]
async fn after_a_long_pause_a_silent_peer_has_to_answer_first() {
    let sim = Sim::new();
    let rig = Rig::start(&sim.address()).await;
    let (client, channel) = rig.connect().await;
    for (id, connections) in [(1, 1), (2, 2)] {
        if connections == 2 {
            sim.inflict(Side::Passive, Incident::Crash);
        }
        // Unlike a sleep, this lets no timer fire on time.
        tokio::time::advance(Duration::from_secs(17)).await;
        echoed(&client, id, 10).await;
        assert_eq!(channel.stats().connections_made, connections);
    }
}
