//! Attachments under the faults and limits that only the simulation can arrange.

use std::time::Duration;

use futures::future::{join_all, poll_immediate};
use rdma_rpc::{Channel, Code, Request, Server, memory::BufferPool};
use rdma_rpc_tests::{Client, Probe, Rig, assert_fails, echoed, order, pb::Order, settle};
use rdma_transport::testing::{Fabric, Incident, Side, Sim, Step, pattern};

use crate::attachments::{carrying, collector, echo_attachment, filled};

#[tokio::test(start_paused = true)]
async fn a_posted_receive_keeps_its_buffer_until_it_lands_or_is_flushed() {
    const LEN: usize = 100_000;
    for lands in [true, false] {
        let sim = Sim::new();
        let rig = Rig::start(&sim.address()).await;
        let (client, _) = rig.connect().await;
        let request = Request::new(Order {
            attachment_size: LEN as u32,
            ..order(1, 0)
        });
        let mut response = client
            .run(request.with_timeout(Duration::from_millis(100)))
            .await
            .unwrap();
        sim.faults(|faults| faults.hold_pieces = true);
        let pool = BufferPool::new(10 * LEN);
        let outcome = response
            .take_attachment()
            .unwrap()
            .receive_into([pool.get(LEN).unwrap()])
            .await;
        assert_fails(outcome, Code::DeadlineExceeded, "");
        assert_eq!(pool.stats().buffers_in_use, 1);

        let others: Vec<_> = (0..4).map(|seed| filled(&pool, seed, LEN)).collect();
        match lands {
            true => sim.faults(|faults| faults.hold_pieces = false),
            false => sim.inflict(Side::Active, Incident::FailedCompletion),
        }
        settle().await;
        assert!(
            (0..)
                .zip(&others)
                .all(|(seed, buffer)| buffer[..] == pattern(seed, LEN))
        );
        assert_eq!(pool.stats().buffers_in_use, 4);
        sim.assert_lawful();
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_times_out_in_mid_transfer_never_shows_the_next_calls_bytes() {
    let sim = Sim::new();
    let rig = Rig::start(&sim.address()).await;
    let (client, channel) = rig.connect().await;
    let pool = BufferPool::new(1 << 20);
    let mut only = filled(&pool, 1, 1 << 20);
    let mut back = only.on_return();
    sim.faults(|faults| faults.hold_pieces = true);
    let outcome = client
        .run(carrying(1, only).with_timeout(Duration::from_millis(100)))
        .await;
    assert_fails(outcome, Code::DeadlineExceeded, "");
    settle().await;
    assert!(
        poll_immediate(&mut back).await.is_none(),
        "the card still has it"
    );
    sim.faults(|faults| faults.hold_pieces = false);
    let mut only = back.await;
    only.copy_from_slice(&pattern(2, 1 << 20));
    let mut response = client.run(carrying(2, only)).await.unwrap();
    assert!(
        response.take_attachment().unwrap().receive().await.unwrap()[..] == pattern(2, 1 << 20)
    );
    assert_eq!(
        (rig.record.runs(2), channel.stats().connections_made),
        (1, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn frames_stand_in_when_there_is_no_second_queue_pair_or_no_locked_memory() {
    let hindrances: [fn(&Sim); 4] = [
        |sim| sim.faults(|faults| faults.fail = Some((Step::QueuePair, 1))),
        |sim| sim.faults(|faults| faults.fail = Some((Step::Accept, 1))),
        |sim| sim.faults(|faults| faults.ignore_requests = true),
        |sim| sim.limit_locked_memory(1 << 20),
    ];
    for hinder in hindrances {
        let sim = Sim::new();
        let rig = Rig::start(&sim.address()).await;
        let (client, channel) = rig.connect().await;
        hinder(&sim);
        let calls = (0..4).map(async |seed| {
            let attachment =
                echo_attachment(&client, filled(BufferPool::global(), seed, 3 << 20)).await;
            assert!(attachment.receive().await.unwrap()[..] == pattern(seed, 3 << 20));
        });
        join_all(calls).await;
        assert_eq!(
            (
                channel.stats().transport.direct_bytes,
                channel.stats().connections_made
            ),
            (0, 1)
        );
        sim.assert_lawful();
    }
}

#[tokio::test(start_paused = true)]
async fn a_tiny_device_moves_more_pieces_than_any_queue_holds() {
    let sim = Sim::new();
    sim.hardware(|hardware| {
        (
            hardware.max_queue_depth,
            hardware.max_completions,
            hardware.inline,
        ) = (4, 64, 0)
    });
    let rig = Rig::start(&sim.address()).await;
    let (client, channel) = rig.connect().await;
    let data = filled(BufferPool::global(), 1, 1000 * 4096).freeze();
    let segments: Vec<_> = (0..1000)
        .map(|index| data.slice(index * 4096..(index + 1) * 4096))
        .collect();
    assert!(
        echo_attachment(&client, segments)
            .await
            .receive()
            .await
            .unwrap()[..]
            == data
    );
    assert_eq!(channel.stats().transport.direct_bytes, 2 * 1000 * 4096);
    echoed(&client, 1, 4 << 20).await;
    sim.assert_lawful();
}

#[tokio::test(start_paused = true)]
async fn a_second_queue_pair_that_fails_is_replaced() {
    let sim = Sim::new();
    let rig = Rig::start(&sim.address()).await;
    let (client, channel) = rig.connect().await;
    let data = filled(BufferPool::global(), 1, 100_000).freeze();
    echo_attachment(&client, data.clone())
        .await
        .receive()
        .await
        .unwrap();
    sim.inflict_on(sim.ids(Side::Active)[1], Incident::Disconnected);
    settle().await;
    assert!(
        echo_attachment(&client, data.clone())
            .await
            .receive()
            .await
            .unwrap()[..]
            == data
    );
    assert_eq!(
        (
            channel.stats().connections_made,
            sim.resources().queue_pairs
        ),
        (1, 4)
    );
    assert_eq!(channel.stats().transport.direct_bytes, 400_000);
}

/// The larger sizes are beyond the proxy's share of its budget, for requests and for replies.
#[tokio::test(start_paused = true)]
async fn a_proxy_can_pass_one_on_without_receiving_it_first() {
    let backend = Rig::start(&Sim::new().address()).await;
    let proxy = Server::builder().memory_budget(1 << 20);
    let proxy = proxy.fallback_service(Channel::builder(&backend.address).lazy());
    let proxy = Rig::serve(
        proxy.bind(Sim::new().address()).await.unwrap(),
        &Probe::default(),
    );
    let (client, _) = proxy.connect().await;
    for (message, len) in [(0, 100), (0, 100_000), (0, 300_000), (200_000, 200_000)] {
        let call = async |id| {
            let request = Request::new(order(id, message)).with_attachment(pattern(id, len));
            let attachment = client.run(request).await.unwrap().take_attachment();
            assert!(attachment.unwrap().receive().await.unwrap()[..] == pattern(id, len));
        };
        call(1).await;
        join_all((2..8).map(call)).await;
    }
    echoed(&client, 1, 1 << 20).await;
}

#[tokio::test(start_paused = true)]
async fn one_that_is_declined_or_taken_late_spoils_nothing_for_the_next() {
    let rig = Rig::start(&Sim::new().address()).await;
    let (client, channel) = rig.connect().await;
    let download = async || {
        let reply = client
            .run(Order {
                attachment_size: 100_000,
                ..order(1, 0)
            })
            .await;
        reply.unwrap().take_attachment().unwrap()
    };
    drop(download().await);
    let held = download().await;
    tokio::time::sleep(Duration::from_secs(600)).await;
    for attachment in [download().await, held] {
        assert!(attachment.receive().await.unwrap()[..] == pattern(1, 100_000));
    }
    assert_eq!(
        (
            channel.stats().transport.direct_bytes,
            channel.stats().connections_made
        ),
        (200_000, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn one_that_has_landed_survives_the_close_that_follows() {
    let sim = Sim::new();
    let (_rig, mut collected) = collector(&Fabric::Sim(sim.clone())).await;
    let client = Client::connect(sim.address()).await.unwrap();
    client
        .run(carrying(1, filled(BufferPool::global(), 1, 100_000)))
        .await
        .unwrap();
    drop(client);
    assert!(collected.try_recv().unwrap().receive().await.unwrap()[..] == pattern(1, 100_000));
}

#[tokio::test(start_paused = true)]
async fn passing_one_on_keeps_the_new_calls_deadline() {
    let sim = Sim::new();
    let (rig, mut collected) = collector(&Fabric::Sim(sim.clone())).await;
    let (client, _) = rig.connect().await;
    client
        .run(carrying(1, filled(BufferPool::global(), 1, 100_000)))
        .await
        .unwrap();
    sim.faults(|faults| faults.hold_pieces = true);
    let onward =
        carrying(2, collected.try_recv().unwrap()).with_timeout(Duration::from_millis(100));
    let status = assert_fails(
        client.run(onward).await,
        Code::DeadlineExceeded,
        "attachment",
    );
    assert!(!status.may_have_run());
}
