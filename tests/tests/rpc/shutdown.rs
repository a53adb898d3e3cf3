//! A graceful shutdown loses no call.

use std::time::Duration;

use futures::future::join_all;
use rdma_rpc::{Channel, Code, ErrorKind, Server};
use rdma_rpc_tests::{
    Client, Probe, Rig, assert_fails, echoed, order,
    pb::{Fate, Order, probe_server::ProbeServer},
    settle,
};
use rdma_transport::{
    on_every_fabric,
    testing::{Fabric, RawPeer, Sim, eventually, open_sockets},
};
use tokio::time::Instant;

on_every_fabric!(
    fifty_clients_connecting_are_each_served_or_refused,
    running_calls_get_their_grace_and_no_more,
    an_address_is_free_as_soon_as_shutdown_returns,
    numbered_calls_that_cross_the_notice_each_run_once,
);

async fn an_address_is_free_as_soon_as_shutdown_returns(fabric: Fabric) {
    let mut rig = Rig::start(&fabric.address()).await;
    // Every other server has not yet been polled when it is told to stop.
    for round in 0..6 {
        if round % 2 == 0 {
            echoed(&rig.connect().await.0, round, 1).await;
        }
        rig.handle.shutdown();
        rig = Rig::start(&rig.address).await;
    }
}

async fn fifty_clients_connecting_are_each_served_or_refused(fabric: Fabric) {
    let rig = Rig::start(&fabric.address()).await;
    let (address, handle, record) = (rig.address.clone(), rig.handle.clone(), rig.record.clone());
    let clients = (1..=50).map(|id| {
        let client = Client::new(rig.builder().fail_fast().lazy());
        let handle = handle.clone();
        tokio::spawn(async move {
            for _ in 0..id / 4 {
                tokio::task::yield_now().await;
            }
            let outcome = client.run(order(id, 1)).await;
            handle.shutdown();
            outcome
        })
    });
    for (id, outcome) in (1..).zip(join_all(clients).await) {
        match outcome.unwrap() {
            Ok(_) => assert_eq!(record.runs(id), 1),
            Err(status) => assert!(!status.may_have_run() && record.runs(id) == 0, "{status:?}"),
        }
    }
    rig.shut_down().await;
    eventually("no id or socket is left", || match fabric {
        Fabric::Tcp => open_sockets(address.port()) == 0,
        _ => fabric.connections().0 <= 1 && fabric.connections().1 == 0,
    })
    .await;
    echoed(&Rig::start(&address).await.connect().await.0, 1, 1).await;
}

async fn running_calls_get_their_grace_and_no_more(fabric: Fabric) {
    let grace = Duration::from_secs(if let Fabric::Device = fabric { 6 } else { 4 });
    let server = Server::builder()
        .shutdown_grace(grace)
        .handshake_timeout(Duration::from_secs(600));
    let rig = Rig::start_with(&fabric.address(), server).await;
    let (client, _) = rig.connect().await;
    let (_idle, idle) = rig.connect().await;
    let mut half_done = RawPeer::connect(&rig.address, &RawPeer::HANDSHAKE)
        .await
        .unwrap();
    let short = client.run(Order {
        delay_ms: 200,
        ..order(1, 1)
    });
    let endless = client.run(Order {
        fate: Fate::Hang.into(),
        ..order(2, 1)
    });
    let (address, record) = (rig.address.clone(), rig.record.clone());
    let stop = async {
        eventually("both run", || record.runs(1) + record.runs(2) == 2).await;
        let started = Instant::now();
        tokio::join!(rig.shut_down(), async {
            eventually("the idle client leaves", || {
                idle.stats().connections.is_empty()
            })
            .await;
            let refusal = Channel::connect(&address).await.unwrap_err();
            assert_eq!(
                (refusal.kind(), record.running() > 0),
                (ErrorKind::NotListening, true)
            );
        });
        assert!(started.elapsed() >= grace);
    };
    let (short, endless, ()) = tokio::join!(short, endless, stop);
    assert!(short.is_ok());
    assert!(assert_fails(endless, Code::Unavailable, "its time of grace is over").may_have_run());
    assert!(half_done.receive().await.is_err());
    eventually("the handler is gone", || record.running() == 0).await;
}

async fn numbered_calls_that_cross_the_notice_each_run_once(fabric: Fabric) {
    let probe = Probe::default();
    // The limit leaves calls waiting in the server, and max_calls leaves more in the client.
    let server = Server::builder()
        .max_calls(40)
        .layer(tower::limit::ConcurrencyLimitLayer::new(10));
    let server = server
        .add_service(ProbeServer::new(probe.clone()))
        .bind(fabric.address())
        .await;
    let old = Rig::serve(server.unwrap(), &probe);
    let (client, _) = old.connect().await;
    let (address, old_handle) = (old.address.clone(), old.handle.clone());
    let calls = join_all((1..=100).map(|id| {
        client.run(Order {
            delay_ms: 300,
            ..order(id, 100)
        })
    }));
    let replace = async {
        eventually("some run", || probe.0.running() > 0).await;
        old.shut_down().await;
        Rig::start_probe(&address, Server::builder(), probe.clone()).await
    };
    let (outcomes, new) = tokio::join!(calls, replace);
    for (id, outcome) in (1..).zip(outcomes) {
        assert_eq!(
            (outcome.unwrap().into_inner().id, probe.0.runs(id)),
            (id, 1)
        );
    }
    assert!(
        old_handle.stats().calls + new.handle.stats().calls > 100,
        "some were refused and moved"
    );
}

#[tokio::test(start_paused = true)]
async fn a_replacement_can_listen_while_the_old_server_drains_and_grace_is_exact() {
    let sim = Sim::new();
    let old = Rig::start_with(
        &sim.address(),
        Server::builder().shutdown_grace(Duration::from_secs(1)),
    )
    .await;
    let (client, _) = old.connect().await;
    let started = Instant::now();
    let (endless, (), ()) = tokio::join!(
        client.run(Order {
            fate: Fate::Hang.into(),
            ..order(1, 1)
        }),
        async {
            settle().await;
            old.shut_down().await;
        },
        async {
            tokio::time::sleep(Duration::from_millis(5)).await;
            let _new = Rig::start(&sim.address()).await;
            echoed(&client, 2, 1).await;
            assert!(started.elapsed().as_millis() < 100);
        }
    );
    assert!(endless.is_err() && started.elapsed().as_millis() == 1001);
}

/// The calls are queued behind `max_calls` when their server goes, gracefully or not.
#[tokio::test(start_paused = true)]
async fn limit_the_limit_on_waiting_calls_fails_only_new_ones() {
    for graceful in [true, false] {
        let address = Sim::new().address();
        let rig = Rig::start_with(&address, Server::builder().max_calls(2)).await;
        let client = Client::new(rig.builder().max_waiting_calls(5).connect().await.unwrap());
        let slow = |id| Order {
            delay_ms: 100,
            ..order(id, 1)
        };
        let calls = join_all((1..=50).map(|id| client.run_again(slow(id))));
        let restart = async {
            settle().await;
            match graceful {
                true => rig.shut_down().await,
                false => drop(rig.kill().await),
            }
            settle().await;
            assert_fails(
                client.run(order(99, 1)).await,
                Code::ResourceExhausted,
                "max_waiting_calls",
            );
            Rig::start(&address).await
        };
        let (outcomes, _rig) = tokio::join!(calls, restart);
        for (id, outcome) in (1..).zip(outcomes) {
            assert_eq!(outcome.unwrap().into_inner().id, id);
        }
    }
}
