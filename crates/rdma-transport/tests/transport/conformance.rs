//! What every fabric must do alike.

use std::time::Duration;

use bytes::Bytes;
use futures::{SinkExt, StreamExt, TryStreamExt};
use rdma_transport::{
    Config, Connection, Connector, ErrorKind, Listener, RejectReason, Wait, on_every_fabric,
    testing::{Fabric, RawPeer, eventually, is_with_tls, open_sockets, pattern},
};

use crate::support::*;

on_every_fabric!(foreign_private_data_is_rejected_and_the_listener_stays_up);
on_every_fabric!(also with_tls:
    frames_of_every_size_near_a_boundary_arrive_intact,
    both_directions_saturated_at_the_smallest_and_at_unequal_depths,
    every_way_of_waiting_works,
    serial_traffic_needs_no_extra_sends,
    limit_an_oversized_frame_is_refused_and_the_connection_goes_on,
    greetings_and_peers_are_known_at_once,
    a_close_delivers_everything_and_then_ends_cleanly,
    a_reject_carries_its_reason,
    nothing_listening_and_a_port_in_use_are_named,
    an_idle_or_paused_peer_outlives_the_keepalive,
    broken_connections_give_everything_back,
);

async fn frames_of_every_size_near_a_boundary_arrive_intact(fabric: Fabric) {
    let mut ends = pair(fabric.address(), Config::new().slot_size(8192)).await;
    assert_eq!(ends.0.max_frame_size(), 8184);
    // Alone in their SENDs, small frames cross every device's inline limit.
    for len in (0..=270)
        .chain(496..=520)
        .chain(4080..=4100)
        .chain(8176..=8184)
    {
        exchange_both_ways(&mut ends, &[len]).await;
    }
    // Together, they fill a slot to each of its last bytes.
    let pairs: Vec<_> = (8160..=8184).flat_map(|len| [len, 8]).collect();
    exchange_both_ways(&mut ends, &pairs).await;
}

async fn both_directions_saturated_at_the_smallest_and_at_unequal_depths(fabric: Fabric) {
    let sizes: Vec<_> = (0..600).map(|index| index * 37 % 505).collect();
    for (server, client) in [(3, 3), (3, 64), (64, 3), (16, 5)] {
        let config = |slots| Config::new().slots(slots).slot_size(512);
        let mut listener = listen(fabric.address(), config(server)).await;
        let mut ends = connect(&mut listener, config(client).slot_size(1024)).await;
        assert_eq!(ends.0.max_frame_size(), 504);
        exchange_both_ways(&mut ends, &sizes).await;
    }
}

async fn every_way_of_waiting_works(fabric: Fabric) {
    for wait in [Wait::Sleep, Wait::SpinThenSleep, Wait::Spin] {
        let mut ends = pair(fabric.address(), Config::new().wait(wait)).await;
        for pause in [0, 0, 5, 0, 30] {
            tokio::time::sleep(Duration::from_millis(pause)).await;
            exchange_both_ways(&mut ends, &[64, 5000]).await;
        }
    }
}

async fn serial_traffic_needs_no_extra_sends(fabric: Fabric) {
    let began = std::time::Instant::now();
    let (mut client, mut server) = pair(fabric.address(), Config::new().no_keepalive()).await;
    // A client that waits this long for a greeting sends a ping.
    let may_have_pinged = began.elapsed() >= Duration::from_millis(500);
    let sends =
        |client: &Connection, server: &Connection| client.stats().sends + server.stats().sends;
    let handshake = sends(&client, &server);
    assert!(
        handshake == 2 || is_with_tls() || may_have_pinged,
        "a greeting is one SEND"
    );
    let mut before = handshake;
    for round in 0..=100 {
        // By now any such ping has had its answer.
        if round == 1 {
            before = sends(&client, &server);
        }
        client.send(pattern(1, 64)).await.unwrap();
        let frame = server.try_next().await.unwrap().unwrap();
        server.send(frame).await.unwrap();
        client.try_next().await.unwrap().unwrap();
    }
    assert_eq!(sends(&client, &server), before + 200);
    assert!(before == handshake + 2 || may_have_pinged);
}

async fn limit_an_oversized_frame_is_refused_and_the_connection_goes_on(fabric: Fabric) {
    let mut ends = pair(fabric.address(), Config::new().slot_size(512)).await;
    let error = ends.0.send(pattern(0, 505)).await.unwrap_err();
    assert_says(&error, "505 B is over this connection's limit of 504 B");
    exchange_both_ways(&mut ends, &[504]).await;
}

async fn greetings_and_peers_are_known_at_once(fabric: Fabric) {
    let config = |text| Config::new().greeting(Bytes::from_static(text));
    let mut listener = listen(fabric.address(), config(b"server")).await;
    let (client, server) = connect(&mut listener, config(b"client")).await;
    assert_eq!(client.peer_greeting(), "server");
    assert_eq!(server.peer_greeting(), "client");
    assert_eq!(client.peer().address(), listener.local_address());
    assert_eq!(
        server.peer().socket_addr().ip(),
        client.peer().socket_addr().ip()
    );
    if !matches!(fabric, Fabric::Sim(_)) {
        assert_eq!(server.peer().local_addr(), client.peer().socket_addr());
        assert_eq!(client.peer().local_addr(), server.peer().socket_addr());
    }
}

async fn a_close_delivers_everything_and_then_ends_cleanly(fabric: Fabric) {
    for explicit in [true, false] {
        let (mut client, server) = pair(fabric.address(), Config::new()).await;
        let frames: Vec<_> = (0..100).map(|seed| pattern(seed, 3000)).collect();
        let send = async {
            for frame in &frames {
                client.feed(frame.clone()).await.unwrap();
            }
            if explicit {
                client.close().await.unwrap();
                assert!(client.send(Bytes::new()).await.is_err());
            }
            drop(client);
        };
        let ((), received) = tokio::join!(send, server.try_collect::<Vec<_>>());
        assert!(received.unwrap() == frames);
    }
}

async fn a_reject_carries_its_reason(fabric: Fabric) {
    use RejectReason::*;
    let mut listener = listen(fabric.address(), Config::new()).await;
    for reason in [Busy, Draining, Version, NotAllowed] {
        let client = Connector::new(as_run(Config::new())).connect(listener.local_address());
        let (outcome, ()) = tokio::join!(client, async { listener.accept().await.reject(reason) });
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Rejected(reason));
    }
}

async fn nothing_listening_and_a_port_in_use_are_named(fabric: Fabric) {
    let listener = listen(fabric.address(), Config::new()).await;
    let address = listener.local_address().clone();
    let error = Listener::bind(&address, Config::new()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AddressInUse, "{error}");
    assert_says(&error, &address.to_string());
    drop(listener);
    let error = Connector::new(Config::new())
        .connect(&address)
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotListening, "{error}");
    assert_says(&error, "nothing is listening");
    listen(address, Config::new()).await;
}

async fn foreign_private_data_is_rejected_and_the_listener_stays_up(fabric: Fabric) {
    let mut listener = listen(fabric.address(), Config::new()).await;
    let address = listener.local_address().clone();
    let exact = RawPeer::HANDSHAKE.to_vec();
    let padded = [&exact[..], &[0; 24]].concat();
    let [earlier, later] = [1, 3].map(|version| [&exact[..6], &[version; 2], &exact[8..]].concat());
    let server = tokio::spawn(async move {
        loop {
            tokio::spawn(listener.accept().await.accept());
        }
    });
    for foreign in [vec![0; 56], earlier, later, b"GET / HTTP/1.1".to_vec()] {
        let error = RawPeer::connect(&address, &foreign).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Rejected(RejectReason::Version));
    }
    for ours in [exact, padded] {
        RawPeer::connect(&address, &ours).await.unwrap();
    }
    server.abort();
}

async fn an_idle_or_paused_peer_outlives_the_keepalive(fabric: Fabric) {
    let (interval, timeout) = (Duration::from_millis(100), Duration::from_millis(2900));
    let config = Config::new().keepalive(interval, timeout).slot_size(8192);
    let mut ends = pair(fabric.address(), config).await;
    tokio::time::sleep(timeout + 10 * interval).await;
    assert!(ends.0.stats().sends > 3);
    let (mut client, server) = (ends.0, &mut ends.1);
    let writer = tokio::spawn(async move {
        for seed in 0..100 {
            client.send(pattern(seed, 8000)).await.unwrap();
        }
        client.close().await.unwrap();
    });
    tokio::time::sleep(timeout + 10 * interval).await;
    assert!(!writer.is_finished(), "an unread sender must be held up");
    assert_eq!(server.map(Result::unwrap).count().await, 100);
    writer.await.unwrap();
}

async fn broken_connections_give_everything_back(fabric: Fabric) {
    let config = Config::new().slots(33).slot_size(1024);
    let mut listener = listen(fabric.address(), config.clone()).await;
    let mut bystander = connect(&mut listener, config.clone()).await;
    tokio::time::sleep(Duration::from_millis(300)).await;
    let baseline = fabric.connections();
    for _ in 0..200 {
        let (mut client, server) = connect_links(&mut listener, config.clone()).await;
        // The reactor's slots are posted when the queue pairs go.
        eventually("a slot is in hand", || fill(&mut client) > 0).await;
        drop((client, server));
    }
    exchange_both_ways(&mut bystander, &[1000; 100]).await;
    eventually("all is released", || {
        let (queue_pairs, ids) = fabric.connections();
        queue_pairs <= baseline.0 && ids <= baseline.1
    })
    .await;
    match fabric {
        Fabric::Sim(sim) => {
            eventually("only the bystander and its reactor have slots", || {
                sim.resources().slot_blocks == 3
            })
            .await
        }
        Fabric::Tcp => {
            let port = listener.local_address().port();
            eventually("only the listener and the bystander have sockets", || {
                open_sockets(port) == 3
            })
            .await
        }
        Fabric::Device => assert!(rdma_transport::memory::usage().registered_bytes < 8 << 20),
    }
}
