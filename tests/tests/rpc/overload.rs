//! A server's budgets: overload waits or is refused, fairly, and never deadlocks.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;

use futures::{
    StreamExt, TryStreamExt,
    future::{join_all, try_join_all},
    stream,
};
use rdma_rpc::{
    Attached, Attachment, Body, Channel, Code, Request, Response, Server, Status, body::Part, raw,
};
use rdma_rpc_tests::{
    Client, Probe, Rig, assert_fails, echoed, order,
    pb::{Fate, Order, probe_server::ProbeServer},
    settle,
};
use rdma_transport::{
    on_every_fabric,
    testing::{Fabric, Sim, eventually, pattern},
};
use tokio::time::{Instant, sleep};
use tower::ServiceExt;

use crate::serve_on;

const MIB: usize = 1 << 20;

on_every_fabric!(large_traffic_through_tiny_budgets_resumes_by_itself);

async fn large_traffic_through_tiny_budgets_resumes_by_itself(fabric: Fabric) {
    if let Fabric::Sim(sim) = &fabric {
        sim.limit_locked_memory(4 * 6 * 4096);
    }
    let server = Server::builder()
        .slots(3)
        .slot_size(4096)
        .memory_budget(MIB);
    let rig = Rig::start_with(&fabric.address(), server).await;
    let clients = [(); 2].map(|()| Client::new(rig.builder().slots(3).slot_size(4096).lazy()));
    let calls = (1..=12).map(async |id| {
        let (client, held) = (
            &clients[id as usize % 2],
            Order {
                delay_ms: 30,
                ..order(id, 400_000)
            },
        );
        let request = Request::new(held.clone()).with_attachment(pattern(id, 100_000));
        let mut response = client.run(request).await.unwrap();
        assert!(
            response.take_attachment().unwrap().receive().await.unwrap()[..]
                == pattern(id, 100_000)
        );
        assert!(response.into_inner() == held);
        echoed(client, 0, 10).await;
    });
    join_all(calls).await;
    assert_eq!(rig.handle.stats().connections_made, 2);
}

#[tokio::test(start_paused = true)]
async fn limit_a_greedy_connection_leaves_calls_for_a_newcomer() {
    let rig = Rig::start_with(
        &Sim::new().address(),
        Server::builder().max_total_calls(100),
    )
    .await;
    let (greedy, channel) = rig.connect().await;
    let (newcomer, _) = rig.connect().await;
    let flood = join_all((1..=500).map(|id| {
        greedy.run(Order {
            delay_ms: 100,
            ..order(id, 1)
        })
    }));
    let (outcomes, ()) = tokio::join!(flood, async {
        settle().await;
        join_all((1..=16).map(|id| echoed(&newcomer, 1000 + id, 1))).await;
    });
    for (id, outcome) in (1..).zip(outcomes).skip(80) {
        let status = assert_fails(
            outcome,
            Code::ResourceExhausted,
            "max_total_calls limit of 100",
        );
        assert!(!status.may_have_run() && rig.record.runs(id) == 0);
    }
    rig.assert_idle(&channel).await;
    let again = join_all((1..=80).map(|id| {
        greedy.run(Order {
            delay_ms: 1,
            ..order(id, 1)
        })
    }))
    .await;
    assert!(
        again.iter().all(Result::is_ok),
        "the budget came back whole"
    );
}

#[tokio::test(start_paused = true)]
async fn limit_a_greedy_connection_leaves_memory_for_a_newcomer() {
    let rig = Rig::start_with(
        &Sim::new().address(),
        Server::builder().memory_budget(10 * MIB),
    )
    .await;
    let (greedy, _) = rig.connect().await;
    let (newcomer, _) = rig.connect().await;
    let started = Instant::now();
    let flood = join_all((1..=40).map(|id| {
        greedy.run(Order {
            delay_ms: 100,
            ..order(id, MIB)
        })
    }));
    let (outcomes, ()) = tokio::join!(flood, async {
        settle().await;
        assert_eq!(rig.record.running(), 4, "two fifths of the budget");
        echoed(&newcomer, 100, 4 * MIB).await;
        echoed(&greedy, 101, 100).await;
        assert_eq!(started.elapsed().as_millis(), 1);
    });
    assert!(outcomes.iter().all(Result::is_ok) && started.elapsed().as_secs() == 1);
}

#[tokio::test(start_paused = true)]
async fn limit_a_wait_for_memory_that_never_comes_free_ends_with_an_error() {
    let rig = Rig::start_with(&Sim::new().address(), Server::builder().memory_budget(MIB)).await;
    let (client, channel) = rig.connect().await;
    let hanging = |id| Order {
        fate: Fate::Hang.into(),
        ..order(id, MIB / 4)
    };
    let holder = join_all([1, 5].map(|id| client.run(hanging(id))));
    let others = async {
        settle().await;
        let started = Instant::now();
        let message = client.run(order(2, MIB));
        let attachment = client.run(Request::new(order(3, 1)).with_attachment(pattern(3, MIB)));
        let (message, attachment) = tokio::join!(message, attachment);
        assert_fails(
            message,
            Code::ResourceExhausted,
            "memory_budget limit of 1048576 B",
        );
        assert_fails(
            attachment,
            Code::ResourceExhausted,
            "requests that handlers hold",
        );
        assert_eq!(started.elapsed().as_secs(), 30);
    };
    tokio::select! { _ = holder => unreachable!(), () = others => {} }
    echoed(&client, 4, 2 * MIB).await;
    rig.assert_idle(&channel).await;
}

#[tokio::test(start_paused = true)]
async fn a_call_never_waits_for_memory_that_it_holds_itself() {
    let receive_together = tower::service_fn(async |request: Request<Body>| {
        let parts: Vec<_> = request.into_inner().try_collect().await?;
        let attachments = parts.into_iter().filter_map(|part| match part {
            Part::Message(_, attachment) => attachment,
            _ => None,
        });
        let count = try_join_all(attachments.map(Attachment::receive))
            .await?
            .len() as u32;
        Ok::<_, Status>(Response::new(Body::from_message(Order {
            count,
            ..order(0, 0)
        })))
    });
    let server = Server::builder()
        .memory_budget(MIB)
        .fallback_service(receive_together);
    let rig = Rig::serve(
        server.bind(Sim::new().address()).await.unwrap(),
        &Probe::default(),
    );
    let items = (1..=3).map(|id| Attached::new(order(id, 1), pattern(id, MIB)));
    let reply = rig.connect().await.0.upload(stream::iter(items)).await;
    assert_eq!(reply.unwrap().into_inner().count, 3);
}

#[tokio::test(start_paused = true)]
async fn a_unary_request_counts_until_its_late_end_but_an_idle_stream_does_not() {
    let server = Server::builder().memory_budget(4 * MIB);
    let rig = Rig::start_with(&Sim::new().address(), server).await;
    let (client, channel) = rig.connect().await;

    let mut idle = Vec::new();
    for id in [1, 5] {
        let orders = stream::iter([order(id, MIB)]).chain(stream::pending());
        idle.push(client.chat(orders).await.unwrap().into_inner());
        idle.last_mut().unwrap().message().await.unwrap();
    }
    assert_eq!(rig.handle.stats().connections[0].request_bytes, 0);
    let started = Instant::now();

    let slow = join_all([2, 4].map(|id| {
        let message = Body::from_message(Order {
            delay_ms: 2000,
            ..order(id, MIB)
        });
        let late_end = stream::once(sleep(Duration::from_secs(5))).filter_map(async |()| None);
        let request = Request::new(Body::from_stream(message.chain(late_end)));
        channel
            .clone()
            .oneshot(request.with_method("/probe.v1.Probe/Run"))
    }));
    let (slow, ()) = tokio::join!(slow, async {
        settle().await;
        echoed(&client, 3, MIB).await;
        assert_eq!(started.elapsed().as_secs(), 7, "its end and its handler");
    });
    assert!(slow.iter().all(Result::is_ok));
}

fn put(len: usize) -> Request<Bytes> {
    Request::new(Bytes::new()).with_attachment(Bytes::from(vec![7; len]))
}

fn done() -> Result<Response<Body>, Status> {
    Ok(Response::new(Bytes::new().into()))
}

#[tokio::test(start_paused = true)]
async fn a_queue_of_uploads_that_keeps_moving_never_times_out() {
    for clients in [1, 50] {
        let disk = Arc::new(tokio::sync::Mutex::new(()));
        let rig = serve_on(
            &Sim::new(),
            Server::builder().memory_budget(MIB),
            move |mut request| {
                let disk = disk.clone();
                async move {
                    let _data = request.take_attachment().unwrap().receive().await?;
                    let _turn = disk.lock().await;
                    sleep(Duration::from_secs(10)).await;
                    done()
                }
            },
        )
        .await;
        let channels = join_all((0..clients).map(|_| rig.connect())).await;
        let clients = Vec::from_iter(channels.into_iter().map(|it| raw::Client::new(it.1)));
        let puts = (0..50).map(|n| clients[n % clients.len()].unary("/t.T/Put", put(MIB / 8)));
        let (outcome, ()) = tokio::join!(try_join_all(puts), async {
            settle().await;
            let held: usize = rig
                .handle
                .stats()
                .connections
                .iter()
                .map(|it| it.request_bytes)
                .sum();
            assert!((MIB / 3..=MIB + MIB / 8).contains(&held), "{held} B");
        });
        outcome.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn handlers_that_hold_memory_can_call_on_even_over_their_callers_connection() {
    for shares_connection in [false, true] {
        let replica = Arc::new(OnceLock::<raw::Client<Channel>>::new());
        let own = replica.clone();
        let rig = serve_on(
            &Sim::new(),
            Server::builder().memory_budget(4 * MIB),
            move |mut request| {
                let own = own.clone();
                async move {
                    let _data = request.take_attachment().unwrap().receive().await?;
                    if request.method().name() == "Put" {
                        sleep(Duration::from_millis(10)).await;
                        own.get().unwrap().unary("/t.T/Copy", put(MIB / 16)).await?;
                    }
                    done()
                }
            },
        )
        .await;
        let channels = join_all((0..20).map(|_| rig.connect())).await;
        let clients = Vec::from_iter(channels.into_iter().map(|it| raw::Client::new(it.1)));
        replica.set(clients[0].clone()).unwrap();
        let (writers, began) = (&clients[usize::from(!shares_connection)..], Instant::now());
        let puts = writers
            .iter()
            .flat_map(|it| (0..10).map(|_| it.unary("/t.T/Put", put(MIB / 16))));
        try_join_all(puts).await.unwrap();
        assert!(began.elapsed() < Duration::from_secs(2));
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_wait_for_each_others_ids_end_with_an_error_that_names_the_limit() {
    let own = Arc::new(OnceLock::<raw::Client<Channel>>::new());
    let nested = own.clone();
    let rig = serve_on(&Sim::new(), Server::builder().max_calls(4), move |_| {
        let own = nested.clone();
        async move {
            own.get()
                .unwrap()
                .unary("/t.T/Walk", Bytes::new())
                .await
                .and(done())
        }
    })
    .await;
    let client = own.get_or_init({
        let channel = rig.connect().await.1;
        || raw::Client::new(channel)
    });
    let walk = tokio::time::timeout(
        Duration::from_secs(61),
        client.unary("/t.T/Walk", Bytes::new()),
    );
    assert_fails(
        walk.await.unwrap(),
        Code::ResourceExhausted,
        "max_calls limit of 4",
    );
}

#[tokio::test(start_paused = true)]
async fn a_request_counts_only_while_its_handler_may_have_it() {
    let rig = serve_on(&Sim::new(), Server::builder(), async |request| {
        let mut request = request.into_unary().await?;
        let data = match request.take_attachment() {
            Some(attachment) => Some(attachment.receive().await?.freeze().slice(..1)),
            None => None,
        };
        let kept = data.filter(|_| request.method().name() == "Keep");
        if request.method().name() == "Wait" {
            sleep(Duration::from_secs(60)).await;
        }
        let events = stream::pending().inspect(move |_| _ = &kept);
        Ok(Response::new(Body::from_stream(events)))
    })
    .await;
    let (client, mut calls) = (raw::Client::new(rig.connect().await.1), Vec::new());
    let message = || Request::new(Bytes::from(vec![7; MIB]));
    for (path, request, held) in [
        ("/t.T/Drop", message(), 0),
        ("/t.T/Drop", put(MIB), 0),
        ("/t.T/Wait", put(MIB), 0),
        ("/t.T/Keep", put(MIB), MIB),
        // A stub's handler has a decoded copy.
        ("/t.T/Wait", message(), 2 * MIB),
    ] {
        let client = client.clone();
        calls.push(tokio::spawn(
            async move { client.unary(path, request).await },
        ));
        settle().await;
        assert_eq!(
            rig.handle.stats().connections[0].request_bytes,
            held,
            "{path}"
        );
    }
    calls.iter().for_each(|call| call.abort());
    settle().await;
    assert_eq!(rig.handle.stats().connections[0].request_bytes, 0);
}

#[tokio::test(start_paused = true)]
async fn uploads_that_stop_arriving_give_way() {
    let (sims, probe) = ([Sim::new(), Sim::new()], Probe::default());
    let server = Server::builder()
        .memory_budget(MIB)
        .add_service(ProbeServer::new(probe.clone()));
    let rig = Rig::serve(
        server
            .bind_all(sims.iter().map(Sim::address))
            .await
            .unwrap(),
        &probe,
    );
    let paused =
        join_all((0..12).map(|_| rig.builder().resume(Duration::from_secs(60)).connect())).await;
    sims[0].faults(|faults| faults.delay = Some(Duration::from_millis(10)));
    let upload = |(id, channel): (u64, Result<Channel, _>)| {
        let request = Request::new(order(id, 1)).with_attachment(pattern(id, MIB / 4));
        tokio::spawn(async move { Client::new(channel.unwrap()).run(request).await })
    };
    let uploads = Vec::from_iter((1..).zip(paused).map(upload));
    eventually("they have all the room", || rig.record.running() == 12).await;
    sims[0].faults(|faults| faults.partition = true);

    let bystander = Client::new(Channel::connect(sims[1].address()).await.unwrap());
    let began = Instant::now();
    echoed(&bystander, 100, MIB / 4).await;
    assert!(
        (2..15).contains(&began.elapsed().as_secs()),
        "{:?}",
        began.elapsed()
    );
    sims[0].faults(|faults| (faults.partition, faults.delay) = (false, None));
    let failures = Vec::from_iter(
        try_join_all(uploads)
            .await
            .unwrap()
            .into_iter()
            .filter(Result::is_err),
    );
    assert!(!failures.is_empty());
    for failure in failures {
        assert_fails(failure, Code::ResourceExhausted, "had stopped arriving");
    }
}
