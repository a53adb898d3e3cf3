//! Orders of events and faults that only the simulation can arrange.

use std::{pin::pin, time::Duration};

use futures::{FutureExt, SinkExt, StreamExt, TryStreamExt, future::poll_immediate};
use rdma_transport::{
    Config, Connector, ErrorKind, RejectReason,
    testing::{Incident, Order, Resources, Side, Sim, Step, eventually, pattern},
};
use tokio::time::{Instant, sleep, timeout};

use crate::support::*;

/// On paused time, a sleep ends only when every task is idle.
async fn settle() {
    sleep(Duration::from_millis(1)).await;
}

const ONLY_THE_LISTENER: Resources = Resources {
    ids: 1,
    queue_pairs: 0,
    slot_blocks: 0,
};

#[tokio::test(start_paused = true)]
async fn established_may_reach_either_side_first_or_come_after_the_data() {
    for order in [Order::ActiveFirst, Order::PassiveFirst, Order::DataFirst] {
        for exact in [false, true] {
            let sim = Sim::new();
            sim.faults(|faults| (faults.order, faults.exact_private_data) = (order, exact));
            let started = Instant::now();
            let mut ends = pair(sim.address(), Config::new()).await;
            exchange_both_ways(&mut ends, &[0, 64, 8000]).await;
            assert_eq!(
                started.elapsed(),
                Duration::ZERO,
                "{order:?} needed a timer"
            );
            sim.assert_lawful();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn each_failed_setup_step_is_named_and_leaks_nothing() {
    for step in Step::SETUP {
        let sim = Sim::new();
        let mut listener = listen(sim.address(), Config::new()).await;
        sim.faults(|faults| faults.fail = Some((step, 1)));
        let error = try_connect(&mut listener, Config::new()).await.unwrap_err();
        assert_says(&error, &format!("{step:?}"));
        assert_eq!(sim.resources(), ONLY_THE_LISTENER, "{step:?}");
        exchange_both_ways(&mut connect(&mut listener, Config::new()).await, &[1]).await;
        sim.assert_lawful();
    }
}

#[tokio::test(start_paused = true)]
async fn a_listener_that_cannot_set_up_rejects_as_busy() {
    for step in [
        Step::Register,
        Step::CompletionQueue,
        Step::QueuePair,
        Step::PostReceive,
    ] {
        let sim = Sim::new();
        let mut listener = listen(sim.address(), Config::new()).await;
        let client = tokio::spawn(Connector::new(Config::new()).connect(sim.address()));
        let incoming = listener.accept().await;
        sim.faults(|faults| faults.fail = Some((step, 1)));
        assert_says(&incoming.accept().await.unwrap_err(), &format!("{step:?}"));
        let kind = client.await.unwrap().unwrap_err().kind();
        assert_eq!(kind, ErrorKind::Rejected(RejectReason::Busy));
        assert_eq!(sim.resources(), ONLY_THE_LISTENER);
    }
}

#[tokio::test(start_paused = true)]
async fn a_connect_can_be_dropped_at_each_await() {
    let sim = Sim::new();
    let mut listener = listen(sim.address(), Config::new()).await;
    tokio::spawn(async move {
        loop {
            tokio::spawn(listener.accept().await.accept());
        }
    });
    for polls in 0.. {
        let mut connecting = Connector::new(Config::new()).connect(sim.address());
        let mut done = false;
        for _ in 0..polls {
            settle().await;
            done = poll_immediate(&mut connecting).await.is_some();
        }
        drop(connecting);
        settle().await;
        assert_eq!(sim.resources(), ONLY_THE_LISTENER, "after {polls} polls");
        if done {
            assert!(polls >= 4);
            break;
        }
    }
    sim.assert_lawful();
}

#[tokio::test(start_paused = true)]
async fn every_event_ends_a_connection_on_either_side_in_either_state() {
    let incidents = [
        Incident::FailedCompletion,
        Incident::Disconnected,
        Incident::Unreachable,
        Incident::Rejected(28),
    ];
    for (incident, side) in incidents
        .into_iter()
        .flat_map(|i| [(i, Side::Active), (i, Side::Passive)])
    {
        let sim = Sim::new();
        let mut listener = listen(sim.address(), Config::new()).await;
        let (mut client, mut server) = connect(&mut listener, Config::new()).await;
        sim.inflict(side, incident);
        for end in [&mut client, &mut server] {
            assert!(end.next().await.unwrap().is_err(), "{incident:?} {side:?}");
            assert!(end.next().await.is_none());
            assert!(end.send(pattern(0, 1)).await.is_err());
        }
        assert_eq!(
            sim.resources(),
            ONLY_THE_LISTENER,
            "the handles hold nothing"
        );

        let client = tokio::spawn(Connector::new(Config::new()).connect(sim.address()));
        let incoming = listener.accept().await;
        sim.inflict(side, incident);
        let started = Instant::now();
        assert!(incoming.accept().await.is_err(), "{incident:?} {side:?}");
        assert!(client.await.unwrap().is_err());
        assert_eq!(
            (started.elapsed(), sim.resources()),
            (Duration::ZERO, ONLY_THE_LISTENER)
        );
        sim.assert_lawful();
    }
}

#[tokio::test(start_paused = true)]
async fn a_stale_reject_is_retried_at_once_with_a_new_id() {
    let sim = Sim::new();
    sim.faults(|faults| faults.reject = Some((10, 1)));
    let started = Instant::now();
    pair(sim.address(), Config::new()).await;
    assert_eq!((sim.attempts(), started.elapsed()), (2, Duration::ZERO));
}

#[tokio::test(start_paused = true)]
async fn silence_ends_the_connect_and_the_handshake_on_time() {
    let config = Config::new()
        .connect_timeout(Duration::from_secs(3))
        .handshake_timeout(Duration::from_secs(2));
    let sim = Sim::new();
    let mut listener = listen(sim.address(), Config::new()).await;
    for (seconds, complaint) in [(3, "no answer"), (2, "did not answer our greeting")] {
        sim.faults(|faults| {
            faults.ignore_requests = seconds == 3;
            faults.hold_towards = Some(Side::Passive);
        });
        let started = Instant::now();
        let error = try_connect(&mut listener, config.clone())
            .await
            .unwrap_err();
        assert_eq!(
            (error.kind(), started.elapsed().as_secs()),
            (ErrorKind::TimedOut, seconds)
        );
        assert_says(&error, complaint);
    }
    assert_eq!(sim.resources(), ONLY_THE_LISTENER);
}

#[tokio::test(start_paused = true)]
async fn a_crashed_or_cut_off_peer_is_found_within_the_keepalive_time() {
    let sim = Sim::new();
    let mut ends = pair(sim.address(), Config::new()).await;
    sleep(Duration::from_secs(3600)).await;
    sim.faults(|faults| faults.partition = true);
    sleep(Duration::from_secs(8)).await;
    sim.faults(|faults| faults.partition = false);
    exchange_both_ways(&mut ends, &[1]).await;
    sim.faults(|faults| faults.partition = true);
    let started = Instant::now();
    for mut end in [ends.0, ends.1] {
        assert_eq!(
            end.try_next().await.unwrap_err().kind(),
            ErrorKind::PeerDead
        );
        assert!((13..=15).contains(&started.elapsed().as_secs()));
    }
    assert_eq!(sim.resources(), Resources::default());
}

#[tokio::test(start_paused = true)]
async fn two_readers_that_both_pause_stay_connected() {
    let sim = Sim::new();
    let (client, server) = pair(sim.address(), Config::new()).await;
    let readers = [client, server].map(|end| {
        let (sink, stream) = end.split();
        let frames = futures::stream::iter(0..100).map(|seed| Ok(pattern(seed, 8000)));
        tokio::spawn(async move { sink.sink_map_err(drop).send_all(&mut pin!(frames)).await });
        stream
    });
    sleep(Duration::from_secs(600)).await;
    for reader in readers {
        assert_eq!(reader.take(100).map(Result::unwrap).count().await, 100);
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_send_queue_makes_the_next_send_wait() {
    for inline in [0, 256] {
        let sim = Sim::new();
        sim.hardware(|hardware| (hardware.max_queue_depth, hardware.inline) = (8, inline));
        let (mut client, mut server) = pair(sim.address(), Config::new()).await;
        sim.faults(|faults| faults.hold_send_completions = true);
        // An inline greeting is unsignalled, and holds the first of the eight places.
        let places = if inline > 0 { 7 } else { 8 };
        for seed in 0..places {
            client.send(pattern(seed, 64)).await.unwrap();
            assert_eq!(server.try_next().await.unwrap().unwrap(), pattern(seed, 64));
        }
        let ninth = timeout(Duration::from_secs(1), client.send(pattern(9, 64))).await;
        assert!(ninth.is_err() && client.stats().sends == 1 + places);
        sim.faults(|faults| faults.hold_send_completions = false);
        assert_eq!(server.try_next().await.unwrap().unwrap(), pattern(9, 64));
        sim.assert_lawful();
    }
}

#[tokio::test(start_paused = true)]
async fn a_completion_at_any_point_of_going_to_sleep_is_handled_without_a_timer() {
    // 17 is one more than a batch of completions.
    for (frames, step) in [1, 17]
        .into_iter()
        .flat_map(|n| (0..12).map(move |step| (n, step)))
    {
        let sim = Sim::new();
        let config = Config::new().no_keepalive().slots(32);
        let mut ends = pair(sim.address(), config).await;
        // This deepens the receives, and has the server give all its credits.
        exchange_both_ways(&mut ends, &[8000; 200]).await;
        exchange_both_ways(&mut ends, &[1]).await;
        let (mut client, mut server) = ends;
        sim.faults(|faults| faults.hold_towards = Some(Side::Passive));
        for seed in 0..frames {
            client.send(pattern(seed, 64)).await.unwrap();
        }
        settle().await;
        sim.faults(|faults| faults.release_after = Some(step));
        server.send(pattern(0, 1)).await.unwrap();
        settle().await;
        // The late steps are past the point where the server fell asleep.
        sim.faults(|faults| faults.hold_towards = None);
        settle().await;
        for seed in 0..frames {
            let frame = server.try_next().now_or_never();
            assert_eq!(
                frame.expect("a lost wake-up").unwrap(),
                Some(pattern(seed, 64))
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn queues_shrink_to_a_small_device() {
    let sim = Sim::new();
    sim.hardware(|hardware| (hardware.max_completions, hardware.inline) = (6, 0));
    exchange_both_ways(&mut pair(sim.address(), Config::new()).await, &[8000; 200]).await;
    sim.assert_lawful();

    let sim = Sim::new();
    sim.hardware(|hardware| hardware.max_queue_depth = 2);
    let error = Connector::new(Config::new()).connect(sim.address()).await;
    assert_says(&error.unwrap_err(), "hold only 2 receives");
}

#[tokio::test(start_paused = true)]
async fn limit_too_little_locked_memory_is_explained_and_spares_existing_connections() {
    let sim = Sim::new();
    let mut listener = listen(sim.address(), Config::new()).await;
    sim.limit_locked_memory(32 << 10);
    let error = try_connect(&mut listener, Config::new()).await.unwrap_err();
    for part in ["wanted 24576 B", "the limit is 32768 B", "ulimit -l"] {
        assert_says(&error, part);
    }
    // Three slots for each end, and three for their reactor.
    sim.limit_locked_memory(9 * 8192);
    let mut ends = connect(&mut listener, Config::new()).await;
    let error = try_connect(&mut listener, Config::new()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    exchange_both_ways(&mut ends, &[8000; 200]).await;
    assert_eq!(sim.registered_bytes(), 9 * 8192);
}

#[tokio::test(start_paused = true)]
async fn a_removed_device_is_let_go_and_used_afresh_when_it_returns() {
    let sim = Sim::new();
    let mut listener = listen(sim.address(), Config::new()).await;
    let (mut client, mut server) = connect(&mut listener, Config::new()).await;
    client.send(pattern(1, 100)).await.unwrap();
    let held = server.try_next().await.unwrap().unwrap();
    let accepted = tokio::spawn(async move { listener.accept().await.accept().await });
    sim.unplug();
    assert_eq!(
        client.try_next().await.unwrap_err().kind(),
        ErrorKind::DeviceRemoved
    );
    eventually("nothing is registered", || sim.registered_bytes() == 0).await;
    assert_eq!(
        (sim.resources(), held),
        (Resources::default(), pattern(1, 100))
    );
    sim.plug_in();
    eventually("the listener is back", || sim.resources().ids == 1).await;
    let client = Connector::new(Config::new()).connect(sim.address()).await;
    let mut ends = (client.unwrap(), accepted.await.unwrap().unwrap());
    exchange_both_ways(&mut ends, &[8000; 20]).await;
    sim.assert_lawful();
}

#[tokio::test]
async fn limit_a_setting_out_of_range_is_named_with_its_range() {
    for (config, text) in [
        (
            Config::new().slots(2),
            "slots is 2, but must be from 3 to 4096",
        ),
        (Config::new().slot_size(100), "from 512 to 1048576"),
        (
            Config::new().greeting(vec![0; 257].into()),
            "the greeting's size is 257",
        ),
        (
            Config::new().connect_timeout(Duration::MAX),
            "connect_timeout is",
        ),
    ] {
        assert_says(
            &Connector::new(config).connect("mem://x").await.unwrap_err(),
            text,
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_listener_returns_with_its_device_though_every_accept_is_cancelled() {
    let sim = Sim::new();
    let mut listener = listen(sim.address(), Config::new()).await;
    sim.unplug();
    sim.plug_in();
    for _ in 0..10 {
        let accept = tokio::time::timeout(Duration::from_millis(100), listener.accept());
        accept.await.unwrap_err();
    }
    assert_eq!(sim.resources().ids, 1);
    connect(&mut listener, Config::new()).await;
}

#[tokio::test(start_paused = true)]
async fn an_overlooked_hello_is_nudged_even_without_keepalive() {
    let sim = Sim::new();
    sim.faults(|faults| faults.overlook_hello = true);
    let started = tokio::time::Instant::now();
    let mut ends = pair(sim.address(), Config::new().no_keepalive()).await;
    assert_eq!(started.elapsed().as_millis(), 500);
    exchange_both_ways(&mut ends, &[100]).await;
    sim.assert_lawful();
}
