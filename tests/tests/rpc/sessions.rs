//! Turning resumption on makes nothing worse, with many clients or many servers.

use std::{net::Ipv4Addr, time::Duration};

use bytes::Bytes;
use futures::future::{join_all, try_join_all};
use rdma_rpc::{Body, Channel, Code, Request, Response, Server, channel::Endpoints, raw};
use rdma_rpc_tests::{Client, Rig, assert_fails, echoed, order, pb::Order, settle};
use rdma_transport::testing::{Fabric, Incident, Side, Sim, eventually};
use tokio::time::{Instant, sleep};

use crate::{
    resumption::{begin, begin_large_attachment, connect, cut_off, hanging, heal, serve_on_two},
    serve_on,
};

const MINUTE: Duration = Duration::from_secs(60);

/// A short job ends its runtime at once, whether or not it has closed its channel or has a call running.
async fn a_channel_tells_its_server_even_as_its_runtime_ends(fabric: Fabric) {
    let rig = Rig::start(&fabric.address()).await;
    for way in 0..14 {
        let builder = rig.builder().resume(MINUTE);
        let job = move || {
            let mut runtime = match way % 2 {
                0 => tokio::runtime::Builder::new_current_thread(),
                _ => tokio::runtime::Builder::new_multi_thread(),
            };
            runtime.enable_all().build().unwrap().block_on(async {
                let (client, channel) = connect(builder).await;
                echoed(&client, 0, 10).await;
                match way / 2 {
                    0 => channel.close(),
                    1 => drop(begin(&client, hanging(0)).await),
                    2 => return Some(channel),
                    // The runtime ends at each step of the goodbye in turn.
                    late => {
                        channel.close();
                        for _ in 2..late {
                            tokio::task::yield_now().await;
                        }
                    }
                }
                None
            })
        };
        let _outlives_its_runtime = tokio::task::spawn_blocking(job).await.unwrap();
        let suspensions = || rig.handle.stats().transport.suspensions;
        eventually("the server has let go", || {
            rig.handle.stats().connections.is_empty() || suspensions() > 0
        })
        .await;
        assert_eq!(suspensions(), 0, "way {way}");
    }
}

#[tokio::test]
async fn a_runtime_that_ends_tells_the_server_on_tcp() {
    a_channel_tells_its_server_even_as_its_runtime_ends(Fabric::Tcp).await;
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn a_runtime_that_ends_tells_the_server_on_a_device() {
    a_channel_tells_its_server_even_as_its_runtime_ends(Fabric::Device).await;
}

#[tokio::test(start_paused = true)]
async fn an_idle_suspended_session_gives_way_to_a_live_client() {
    let sim = Sim::new();
    let rig = Rig::start_with(&sim.address(), Server::builder().max_connections(3)).await;
    let absent = || connect(rig.builder().resume(MINUTE).backoff(MINUTE / 2, MINUTE / 2));
    let [(busy, _), (idle, _), _third] = [absent().await, absent().await, absent().await];
    let running = begin(
        &busy,
        Request::new(Order {
            delay_ms: 50_000,
            ..order(1, 0)
        }),
    )
    .await;
    sim.faults(|faults| faults.reject = Some((28, 3)));
    sim.inflict(Side::Active, Incident::Disconnected);
    settle().await;
    let newcomers = [rig.connect().await, rig.connect().await];
    let refusal = rig.builder().connect().await.unwrap_err();
    assert!(refusal.to_string().contains("busy"), "{refusal}");
    drop(newcomers);
    running.await.unwrap().unwrap();
    echoed(&idle, 2, 10).await;
}

#[tokio::test(start_paused = true)]
async fn one_break_of_all_links_loses_no_transfer_that_goes_in_frames() {
    let (sim, block) = (Sim::new(), Bytes::from(vec![7; 2 << 20]));
    sim.hardware(|hardware| hardware.bulk = false);
    let get = move |_| {
        std::future::ready(Ok(
            Response::new(Body::from(Bytes::new())).with_attachment(block.clone())
        ))
    };
    let rig = serve_on(&sim, Server::builder().max_suspended_bytes(100_000), get).await;
    let clients = join_all((0..20).map(|_| connect(rig.builder().resume(MINUTE)))).await;
    sim.faults(|faults| faults.delay = Some(Duration::from_millis(10)));
    let reads = clients.into_iter().map(async |(_, channel)| {
        let mut response = raw::Client::new(channel)
            .unary("/t.T/Get", Bytes::new())
            .await?;
        response.take_attachment().unwrap().receive().await
    });
    let blip = async {
        sleep(Duration::from_millis(75)).await;
        let kept: usize = rig
            .handle
            .stats()
            .connections
            .iter()
            .map(|it| it.kept_bytes)
            .sum();
        assert!(kept > 200_000, "{kept} B");
        cut_off(&sim).await;
        heal(&sim);
    };
    tokio::join!(try_join_all(reads), blip).0.unwrap();
}

#[tokio::test(start_paused = true)]
async fn new_calls_go_to_another_server_while_the_old_ones_wait_for_theirs() {
    for has_crashed in [false, true] {
        let sims = [Sim::new(), Sim::new()];
        let (first, second) = (
            Rig::start(&sims[0].address()).await,
            Rig::start(&sims[1].address()).await,
        );
        let servers = Endpoints::new(sims.iter().map(Sim::address)).unwrap();
        let (client, channel) = connect(first.builder().resolver(servers).resume(MINUTE)).await;
        let running = begin(
            &client,
            Request::new(Order {
                delay_ms: 1000,
                ..order(1, 0)
            }),
        )
        .await;
        cut_off(&sims[0]).await;
        let first = match has_crashed {
            true => (first.kill().await, None).1,
            false => Some(first),
        };
        let began = Instant::now();
        echoed(&client, 2, 10).await;
        assert!(began.elapsed() < Duration::from_secs(1) && second.record.runs(2) == 1);
        sleep(MINUTE / 2).await;
        heal(&sims[0]);
        match first {
            Some(_) => drop(running.await.unwrap().unwrap()),
            None => drop(assert_fails(
                running.await.unwrap(),
                Code::Unavailable,
                "not resumed",
            )),
        }
        settle().await;
        assert_eq!(
            (channel.stats().connections.len(), second.record.runs(1)),
            (1, 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_balanced_transfer_moves_to_its_servers_other_card_and_asks_a_stranger_once() {
    let (sims, rig) = serve_on_two().await;
    let stranger = Sim::new();
    let _stranger = Rig::start(&stranger.address()).await;
    let servers = Endpoints::new([sims[0].address()]).unwrap();
    let (client, _channel) = connect(Channel::balance(servers.clone()).resume(MINUTE)).await;
    let call = begin_large_attachment(&client, &sims[0]).await;
    servers
        .set([sims[0].address(), stranger.address(), sims[1].address()])
        .unwrap();
    settle().await;
    let attempts = stranger.attempts();
    sims.iter().for_each(Sim::unplug);
    sleep(MINUTE / 3).await;
    sims[1].plug_in();
    call.await.unwrap();
    assert_eq!((rig.record.runs(1), stranger.attempts()), (1, attempts + 1));
}

#[tokio::test(start_paused = true)]
async fn a_transfer_leaves_a_source_whose_card_is_lost() {
    let sim = Sim::new();
    let rig = Rig::start(&sim.address()).await;
    let builder = rig.builder().source(Ipv4Addr::new(127, 0, 0, 9).into());
    let (client, _channel): (Client, _) = connect(builder.resume(MINUTE)).await;
    let call = begin_large_attachment(&client, &sim).await;
    sim.faults(|faults| faults.has_lost_source = true);
    sim.inflict(Side::Active, Incident::Disconnected);
    call.await.unwrap();
    assert_eq!(
        rig.handle.stats().connections[0].peer.socket_addr().ip(),
        Ipv4Addr::LOCALHOST
    );
}

#[tokio::test(start_paused = true)]
async fn an_outage_that_has_yet_to_be_noticed_does_not_count_as_a_stall() {
    for (begins, lasts) in [(1, 20), (15, 20), (15, 40)] {
        let sim = Sim::new();
        let rig = Rig::start_with(&sim.address(), Server::builder().max_calls(1)).await;
        let (client, _channel) = connect(rig.builder().resume(10 * MINUTE)).await;
        let slow = Order {
            delay_ms: 38_000,
            ..order(1, 0)
        };
        let first = begin(&client, Request::new(slow)).await;
        let second = begin(&client, Request::new(order(2, 0))).await;
        sleep(Duration::from_secs(begins)).await;
        sim.faults(|faults| faults.partition = true);
        sleep(Duration::from_secs(lasts)).await;
        heal(&sim);
        first.await.unwrap().unwrap();
        second.await.unwrap().unwrap();
    }
}
