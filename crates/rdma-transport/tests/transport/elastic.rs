//! An idle connection is small, and a busy one is deep.

use std::time::Duration;

use futures::{SinkExt, TryStreamExt};
use rdma_transport::{
    Config,
    testing::{Sim, pattern},
};
use tokio::time::{sleep, timeout};

use crate::{broken_peers::greeted, support::*};

const SLOT: usize = 8192;

/// Blocks that are out of the device's pool: the reactor's, and one for each end.
fn blocks(sim: &Sim) -> usize {
    sim.resources().slot_blocks
}

#[tokio::test(start_paused = true)]
async fn receives_deepen_under_load_and_go_back_afterwards() {
    let sim = Sim::new();
    let mut listener = listen(sim.address(), Config::new()).await;
    let mut pairs = Vec::new();
    for _ in 0..50 {
        pairs.push(connect(&mut listener, Config::new()).await);
    }
    assert!(sim.registered_bytes() <= 100 * 26 * 1024);
    let idle = blocks(&sim);

    for _ in 0..2 {
        for ends in &mut pairs {
            exchange_both_ways(ends, &[8000; 100]).await;
        }
        assert!(sim.registered_bytes() >= 100 * 16 * SLOT);
        sleep(Duration::from_secs(10)).await;
        assert!(blocks(&sim) <= idle);
    }
    sim.assert_lawful();
}

/// How many frames leave before the sender has to hear from its peer.
async fn depth(sim: &Sim, sender: &mut rdma_transport::Connection) -> u64 {
    sim.faults(|faults| faults.partition = true);
    let mut sent = 0;
    while timeout(Duration::from_millis(1), sender.send(pattern(sent, 8000)))
        .await
        .is_ok()
    {
        sent += 1;
    }
    sent
}

#[tokio::test(start_paused = true)]
async fn the_sender_is_given_the_depth() {
    // One credit is kept for giving credits.
    for (frames, rest, expected) in [(0, 0, 2), (100, 0, 15), (100, 10, 2)] {
        let sim = Sim::new();
        let mut ends = pair(sim.address(), Config::new()).await;
        exchange_both_ways(&mut ends, &vec![8000; frames]).await;
        sleep(Duration::from_secs(rest)).await;
        // The reply gives every credit that is owed.
        ends.0.send(pattern(0, 1)).await.unwrap();
        let frame = ends.1.try_next().await.unwrap().unwrap();
        ends.1.send(frame).await.unwrap();
        ends.0.try_next().await.unwrap();
        assert_eq!(depth(&sim, &mut ends.0).await, expected, "{frames} frames");
    }
}

#[tokio::test(start_paused = true)]
async fn the_deepest_ring_shrinks_without_flooding_its_peer() {
    let sim = Sim::new();
    let millis = Duration::from_millis;
    let config = Config::new()
        .slots(4096)
        .slot_size(512)
        .keepalive(millis(10), millis(1000));
    let mut ends = pair(sim.address(), config).await;
    let idle = blocks(&sim);
    for number in 0..20_000 {
        ends.0.send(pattern(number, 500)).await.unwrap();
        ends.1.try_next().await.unwrap().unwrap();
    }
    assert!(sim.registered_bytes() > 4096 * 512);
    sleep(Duration::from_secs(30)).await;
    assert_eq!(blocks(&sim), idle);
    exchange_both_ways(&mut ends, &[500; 10]).await;
    sim.assert_lawful();
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_falls_idle_is_pinged_out_of_its_credits() {
    let sim = Sim::new();
    let mut listener = listen(sim.address(), Config::new()).await;
    let (mut peer, mut server, _) = greeted(&mut listener).await;
    let (mut credits, mut owed) = (3, 1);
    // Each packet says that its sender is short of credits, so the server posts more receives.
    while credits < 15 {
        let short = [std::mem::take(&mut owed), 0, 4, 0, 1, 0, 0, 0, b'x'];
        peer.send(&short).await.unwrap();
        server.try_next().await.unwrap().unwrap();
        credits -= 1;
        while let Ok(packet) = timeout(Duration::from_millis(10), peer.receive()).await {
            (credits, owed) = (credits + packet.unwrap()[0], owed + 1);
        }
    }
    while let Ok(packet) = timeout(Duration::from_secs(4), peer.receive()).await {
        let [given, _, flags, _] = packet.unwrap()[..].try_into().unwrap();
        (credits, owed) = (credits + given, owed + 1);
        if flags == 1 {
            peer.send(&[std::mem::take(&mut owed), 0, 0, 0])
                .await
                .unwrap();
            credits -= 1;
        }
    }
    assert!((2..=3).contains(&credits), "{credits} credits");
    sim.assert_lawful();
}
