//! Several servers, several addresses and several connections.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::future::join_all;
use rdma_rpc::{
    Address, Channel, Code, Scheme, Server,
    channel::{ChannelState, Endpoints},
};
use rdma_rpc_tests::{
    Client, Probe, Rig, assert_fails, echoed, order,
    pb::{Fate, Order, probe_server::ProbeServer},
    settle,
};
use rdma_transport::{
    on_every_fabric,
    testing::{Fabric, Sim, eventually},
};

use crate::another_address;

on_every_fabric!(
    stopping_one_of_three_servers_and_adding_another_fails_no_call,
    a_channel_uses_its_fallback_only_while_it_must,
);

async fn stopping_one_of_three_servers_and_adding_another_fails_no_call(fabric: Fabric) {
    let probe = Probe::default();
    let start = async || {
        Rig::start_probe(&another_address(&fabric), Server::builder(), probe.clone()).await
    };
    let (a, b, c) = (start().await, start().await, start().await);
    let endpoints = Endpoints::new([&a.address, &b.address, &c.address]).unwrap();
    let client = Client::new(
        Channel::balance(endpoints.clone())
            .connections(2)
            .connect()
            .await
            .unwrap(),
    );
    let (next_id, done) = (
        Arc::new(AtomicU64::new(1)),
        Arc::new(AtomicBool::new(false)),
    );
    let load: Vec<_> = (0..16)
        .map(|_| {
            let (client, next_id, done) = (client.clone(), next_id.clone(), done.clone());
            tokio::spawn(async move {
                while !done.load(SeqCst) {
                    echoed(&client, next_id.fetch_add(1, SeqCst), 100).await;
                }
            })
        })
        .collect();
    let busy = async |rig: &Rig| {
        let target = rig.handle.stats().calls + 200;
        eventually("a server gets calls", || rig.handle.stats().calls > target).await;
    };
    tokio::join!(busy(&a), busy(&b), busy(&c));
    let stopped = a.address.clone();
    a.shut_down().await;
    let d = start().await;
    endpoints
        .set([&stopped, &b.address, &c.address, &d.address])
        .unwrap();
    busy(&d).await;
    endpoints.set([&c.address, &d.address]).unwrap();
    eventually("a removed server is left", || {
        b.handle.stats().connections.is_empty()
    })
    .await;
    busy(&c).await;
    done.store(true, SeqCst);
    join_all(load).await.into_iter().for_each(Result::unwrap);
    assert!((1..next_id.load(SeqCst)).all(|id| probe.0.runs(id) == 1));
    assert_eq!(c.handle.stats().connections_made, 2);
}

async fn a_channel_uses_its_fallback_only_while_it_must(fabric: Fabric) {
    let probe = Probe::default();
    let both = Server::builder().add_service(ProbeServer::new(probe.clone()));
    let both = both
        .bind_all([fabric.address(), Fabric::Tcp.address()])
        .await
        .unwrap();
    let [main, tcp] = [0, 1].map(|index| both.local_addresses()[index].clone());
    let both = Rig::serve(both, &probe);
    for address in [&main, &tcp] {
        echoed(&Client::connect(address).await.unwrap(), 1, 1).await;
    }
    both.shut_down().await;
    let error = Channel::builder(&main)
        .fallback(&tcp)
        .connect()
        .await
        .unwrap_err()
        .to_string();
    assert!(
        error.contains(&main.to_string()) && error.contains(&tcp.to_string()),
        "{error}"
    );

    let stand_in = Rig::start(&tcp).await;
    let channel = Channel::builder(&main)
        .fallback(&tcp)
        .connect()
        .await
        .unwrap();
    let client = Client::new(channel.clone());
    let on = async |address: &Address| {
        channel
            .wait_for(
                |state| matches!(state, ChannelState::Ready(peer) if peer.address() == address),
            )
            .await
    };
    for round in 1..=2 {
        assert!(
            matches!(on(&tcp).await, ChannelState::Ready(peer) if peer.address().scheme() == Scheme::Tcp)
        );
        let (slow, rig) = tokio::join!(
            client.run(Order {
                delay_ms: 300,
                ..order(round, 1)
            }),
            async {
                let rig = Rig::start(&main).await;
                on(&main).await;
                echoed(&client, 10, 1).await;
                rig
            }
        );
        assert!(slow.is_ok() && stand_in.record.runs(round) == 1 && rig.record.runs(10) == 1);
        eventually("the fallback is let go", || {
            stand_in.handle.stats().connections.is_empty()
        })
        .await;
        assert_eq!(channel.stats().fallbacks, round);
        rig.kill().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_main_address_delays_the_fallback_by_one_second() {
    let (silent, rig) = (Sim::new(), Rig::start(&Sim::new().address()).await);
    silent.faults(|faults| faults.ignore_requests = true);
    let started = tokio::time::Instant::now();
    echoed(
        &Client::new(
            Channel::builder(silent.address())
                .fallback(&rig.address)
                .lazy(),
        ),
        1,
        1,
    )
    .await;
    assert_eq!(started.elapsed(), Duration::from_secs(1));
}

#[tokio::test(start_paused = true)]
async fn calls_go_to_the_server_with_less_to_do() {
    let quick = Rig::start(&Sim::new().address()).await;
    let slow_down = tower::util::ThenLayer::new(async |outcome| {
        tokio::time::sleep(Duration::from_millis(100)).await;
        outcome
    });
    let slow = Server::builder()
        .layer(slow_down)
        .add_service(ProbeServer::new(Probe::default()));
    let slow = Rig::serve(
        slow.bind(Sim::new().address()).await.unwrap(),
        &Probe::default(),
    );
    let endpoints = Endpoints::new([&quick.address, &slow.address]).unwrap();
    let client = Client::new(Channel::balance(endpoints).connect().await.unwrap());
    settle().await;
    let caller = async |_| {
        for _ in 0..100 {
            client
                .run(Order {
                    delay_ms: 5,
                    ..order(0, 1)
                })
                .await
                .unwrap();
        }
    };
    join_all((0..10).map(caller)).await;
    assert!((1..150).contains(&slow.handle.stats().calls));
}

#[tokio::test(start_paused = true)]
async fn an_empty_list_says_so_and_calls_wait_for_a_server_to_be_added() {
    let endpoints = Endpoints::new([""; 0]).unwrap();
    let client = Client::new(Channel::balance(endpoints.clone()).lazy());
    assert_fails(
        client.run(order(1, 1)).await,
        Code::Unavailable,
        "knows of no server",
    );
    let rig = Rig::start(&Sim::new().address()).await;
    tokio::join!(echoed(&client, 2, 1), async {
        endpoints.set([&rig.address]).unwrap()
    });
}

#[tokio::test]
async fn the_dns_the_source_address_and_the_traffic_class_are_used() {
    let server = Server::builder()
        .traffic_class(0x60)
        .accept_filter(|peer| peer.socket_addr().ip().to_string() == "127.0.0.9");
    let rig = Rig::start_with(&Fabric::Tcp.address(), server).await;
    let builder =
        Channel::builder(format!("tcp://localhost:{}", rig.address.port())).traffic_class(0x60);
    assert!(builder.clone().connect().await.is_err());
    let unbound = Channel::builder(Sim::new().address()).source([127, 0, 0, 9].into());
    assert!(
        unbound.fallback(&rig.address).connect().await.is_err(),
        "a fallback has no source"
    );
    for builder in [builder.clone(), builder.balance()] {
        echoed(
            &Client::new(
                builder
                    .source([127, 0, 0, 9].into())
                    .connect()
                    .await
                    .unwrap(),
            ),
            1,
            1,
        )
        .await;
    }
}

/// Calls that end on the driver's turn, with no later step of a caller's, must be counted out too.
#[tokio::test(start_paused = true)]
async fn a_server_gets_its_share_again_however_its_calls_ended() {
    let (short, long) = (Duration::from_secs(1), Duration::from_secs(9));
    // The call's deadline, when its caller gives up, and its fate after two seconds.
    let endings = [
        (short, long, Fate::Succeed),
        (long, short, Fate::Succeed),
        (long, long, Fate::Fail),
        (long, long, Fate::Panic),
    ];
    for (deadline, give_up, fate) in endings {
        let rigs = [
            Rig::start(&Sim::new().address()).await,
            Rig::start(&Sim::new().address()).await,
        ];
        let endpoints = Endpoints::new([&rigs[0].address]).unwrap();
        let client = Client::new(Channel::balance(endpoints.clone()).connect().await.unwrap());
        let slow = Order {
            delay_ms: 2000,
            fate: fate.into(),
            ..Order::default()
        };
        let call = |_| client.run(rdma_rpc::Request::new(slow.clone()).with_timeout(deadline));
        join_all(
            (0..200)
                .map(call)
                .map(|call| tokio::time::timeout(give_up, call)),
        )
        .await;
        endpoints
            .set(rigs.each_ref().map(|rig| &rig.address))
            .unwrap();
        tokio::time::sleep(short).await;
        for id in 1..=200 {
            echoed(&client, id, 0).await;
        }
        let share: usize = (1..=200).map(|id| rigs[0].record.runs(id)).sum();
        assert!((50..150).contains(&share), "{share} of 200 after {fate:?}");
    }
}
