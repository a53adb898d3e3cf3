//! A client that crashes, pauses or is careless harms only itself.

use std::time::Duration;

use bytes::Bytes;
use futures::future::{join_all, try_join_all};
use rdma_rpc::{
    Attachment, Body, Channel, Code, Response, Server, Status,
    memory::{Arena, BufferPool},
    raw,
};
use rdma_rpc_tests::{
    Client, Probe, Rig, assert_fails, order,
    pb::{Order, probe_server::ProbeServer},
    settle,
};
use rdma_transport::on_every_fabric;
use rdma_transport::testing::{Fabric, Sim, eventually, pattern};
use tokio::time::{Instant, sleep};

use crate::{
    serve_on,
    unread_replies::{ask, read},
};

const MIB: usize = 1 << 20;
const REPLY: usize = 100_000;
const RUN: &str = "/probe.v1.Probe/Run";

on_every_fabric!(conformance_of_eviction);

fn held(rig: &Rig) -> usize {
    rig.handle
        .stats()
        .connections
        .iter()
        .map(|it| it.reply_bytes)
        .sum()
}

/// All the handlers of a burst are running before the first reply exists.
fn late(id: u64) -> Order {
    Order {
        delay_ms: 100,
        attachment_size: REPLY as u32,
        ..order(id, 0)
    }
}

fn reply_with(data: impl Into<Attachment>) -> Result<Response<Body>, Status> {
    Ok(Response::new(Body::from(Bytes::new())).with_attachment(data))
}

/// It gathers its replies before it takes any, so it needs room for all of them.
async fn is_served_at_once(client: &Client) {
    let began = Instant::now();
    for mut reply in try_join_all((1..=2).map(|id| client.run(late(id))))
        .await
        .unwrap()
    {
        let data = reply.take_attachment().unwrap().receive().await.unwrap();
        assert!(data[..] == pattern(reply.get_ref().id, REPLY));
    }
    assert!(began.elapsed() < Duration::from_millis(250));
}

async fn conformance_of_eviction(fabric: Fabric) {
    let rig = Rig::start_with(&fabric.address(), Server::builder().memory_budget(MIB)).await;
    let (client, channel) = rig.connect().await;
    let unread = Vec::from_iter((1..=20).map(|id| {
        ask(
            &channel,
            RUN,
            Order {
                delay_ms: 1000,
                ..late(id)
            },
        )
    }));
    let have_replied = || (1..=20).all(|id| rig.record.runs(id) == 1) && rig.record.running() == 0;
    while !(have_replied() && (REPLY..=MIB + REPLY).contains(&held(&rig))) {
        sleep(Duration::from_millis(50)).await;
    }
    let outcomes = join_all(unread.into_iter().map(read)).await;
    let failures = Vec::from_iter(outcomes.into_iter().filter(Result::is_err));
    assert!(
        (1..=9).contains(&failures.len()),
        "{} failed",
        failures.len()
    );
    for failure in failures {
        assert!(assert_fails(failure, Code::ResourceExhausted, "memory_budget").may_have_run());
    }
    read(ask(&channel, RUN, late(0))).await.unwrap();
    rdma_rpc_tests::echoed(&client, 21, REPLY).await;
    rig.assert_idle(&channel).await;
}

#[tokio::test(start_paused = true)]
async fn a_crashed_reader_pays_before_a_slow_one_and_a_bystander_never() {
    let (sims, probe) = ([Sim::new(), Sim::new()], Probe::default());
    let server = Server::builder().memory_budget(40 * REPLY);
    let server = server.add_service(ProbeServer::new(probe.clone()));
    let rig = Rig::serve(
        server
            .bind_all(sims.iter().map(Sim::address))
            .await
            .unwrap(),
        &probe,
    );
    let slow = Channel::connect(sims[1].address()).await.unwrap();
    let unread = Vec::from_iter((1..=15).map(|id| ask(&slow, RUN, late(id))));
    sleep(Duration::from_secs(1)).await;

    let worker = rig.builder().connections(4).resume(Duration::from_secs(60));
    let worker = worker.connect().await.unwrap();
    settle().await;
    let _reads = Vec::from_iter((1..=60).map(|id| ask(&worker, RUN, late(id))));
    settle().await;
    crate::resumption::cut_off(&sims[0]).await;
    let bystander = Client::new(Channel::connect(sims[1].address()).await.unwrap());
    for _ in 0..10 {
        is_served_at_once(&bystander).await;
        sleep(Duration::from_millis(500)).await;
    }
    assert!(held(&rig) <= 41 * REPLY, "{} B", held(&rig));
    try_join_all(unread.into_iter().map(read)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_evicted_reply_of_any_shape_names_the_limit() {
    let message = |id| Order {
        reply_size: REPLY as u32,
        attachment_size: 0,
        ..late(id)
    };
    for wanted in [late, message] {
        let rig =
            Rig::start_with(&Sim::new().address(), Server::builder().memory_budget(MIB)).await;
        let channel = rig.connect().await.1;
        let unread = Vec::from_iter((1..=30).map(|id| ask(&channel, RUN, wanted(id))));
        sleep(Duration::from_secs(3)).await;
        let outcomes = join_all(unread.into_iter().map(read)).await;
        let failures = Vec::from_iter(outcomes.into_iter().filter(Result::is_err));
        assert_eq!(failures.len(), 19);
        for failure in failures {
            assert!(assert_fails(failure, Code::ResourceExhausted, "memory_budget").may_have_run());
        }
        rig.assert_idle(&channel).await;
    }
}

#[tokio::test(start_paused = true)]
async fn downloads_that_allocate_nothing_delay_no_read_and_are_never_evicted() {
    let arena = Arena::register(vec![7; 12 * MIB]).await.unwrap();
    let block = Bytes::from(vec![7; MIB]);
    for is_arena in [true, false] {
        let (arena, block) = (arena.clone(), block.clone());
        let get = async move |request: rdma_rpc::Request<Body>| match (
            request.into_unary().await?.into_inner().first().copied(),
            is_arena,
        ) {
            (None, _) => reply_with(BufferPool::global().get(64 << 10)?),
            (Some(part), true) => {
                reply_with(arena.slice(usize::from(part) * MIB..usize::from(part + 1) * MIB)?)
            }
            (Some(_), false) => reply_with(block.clone()),
        };
        let get = move |request| {
            let get = get.clone();
            async move { get(request).await }
        };
        let rig = serve_on(&Sim::new(), Server::builder().memory_budget(2 * MIB), get).await;
        let get = async |request: Vec<u8>| {
            let client = raw::Client::new(rig.connect().await.1);
            let mut response = client
                .unary("/t.T/Get", Bytes::from(request))
                .await
                .unwrap();
            response.take_attachment().unwrap()
        };
        let downloads = join_all((0..12).map(|part| get(vec![part]))).await;
        assert_eq!(held(&rig), usize::from(!is_arena) * 12 * MIB);
        let began = Instant::now();
        get(Vec::new()).await.receive().await.unwrap();
        assert!(began.elapsed() < Duration::from_millis(100));
        sleep(Duration::from_secs(60)).await;
        try_join_all(downloads.into_iter().map(Attachment::receive))
            .await
            .unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn limit_a_thousand_clients_that_never_read_stay_within_the_ceiling() {
    const BUDGET: usize = 128 * MIB;
    let get = async |_| reply_with(Bytes::from(vec![1; MIB]));
    let rig = serve_on(&Sim::new(), Server::builder().memory_budget(BUDGET), get).await;
    let bystander = rig.connect().await.1;
    let channels = join_all((0..1000).map(|_| rig.connect())).await;
    let regular = rig.connect().await.1;
    read(ask(&regular, RUN, order(0, 0))).await.unwrap();
    let asks = channels
        .iter()
        .flat_map(|(_, it)| (0..8).map(|_| ask(it, RUN, order(0, 0))));
    let _unread = Vec::from_iter(asks);
    let watch = async {
        for _ in 0..400 {
            assert!(
                held(&rig) <= BUDGET * 3 / 2 + MIB,
                "{} MiB",
                held(&rig) / MIB
            );
            sleep(Duration::from_millis(100)).await;
        }
    };
    let reads = async {
        for _ in 0..20 {
            sleep(Duration::from_secs(1)).await;
            let began = Instant::now();
            read(ask(&regular, RUN, order(0, 0))).await.unwrap();
            assert_eq!(
                began.elapsed(),
                Duration::ZERO,
                "one that has read before waits for nobody"
            );
            read(ask(&bystander, RUN, order(0, 0))).await.unwrap();
            assert!(
                began.elapsed() < Duration::from_secs(3),
                "{:?}",
                began.elapsed()
            );
        }
    };
    tokio::join!(watch, reads);
    assert!(held(&rig) <= BUDGET + MIB, "{} MiB", held(&rig) / MIB);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn handlers_whose_tasks_have_yet_to_run_do_not_overshoot_the_ceiling() {
    const CEILING: usize = (16 + 64) * MIB;
    // It is slow, and so is given a task before it is polled.
    let get = async |_| {
        std::thread::sleep(Duration::from_micros(300));
        reply_with(Bytes::from(vec![1; MIB]))
    };
    let rig = serve_on(&Sim::new(), Server::builder().memory_budget(16 * MIB), get).await;
    let channels = join_all((0..100).map(|_| rig.connect())).await;
    let asks = channels
        .iter()
        .flat_map(|(_, it)| (0..8).map(|_| ask(it, RUN, order(0, 0))));
    let _unread = Vec::from_iter(asks);
    eventually("the budget is used", || held(&rig) >= 16 * MIB).await;
    for _ in 0..20 {
        sleep(Duration::from_millis(50)).await;
        assert!(held(&rig) <= CEILING + 8 * MIB, "{} MiB", held(&rig) / MIB);
    }
}
