//! A server's budgets: overload waits or is refused, fairly, and never deadlocks.

use std::time::Duration;

use futures::{
    StreamExt, TryStreamExt,
    future::{join_all, try_join_all},
    stream,
};
use rdma_rpc::{Attached, Attachment, Body, Code, Request, Response, Server, Status, body::Part};
use rdma_rpc_tests::{
    Client, Probe, Rig, assert_fails, echoed, order,
    pb::{Fate, Order},
    settle,
};
use rdma_transport::{
    on_every_fabric,
    testing::{Fabric, Sim, pattern},
};
use tokio::time::{Instant, sleep};
use tower::ServiceExt;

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
async fn a_greedy_connection_leaves_calls_for_a_newcomer() {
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
async fn a_greedy_connection_leaves_memory_for_a_newcomer() {
    let rig = Rig::start_with(
        &Sim::new().address(),
        Server::builder().memory_budget(17 * MIB),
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
        assert_eq!(rig.record.running(), 4, "a quarter of the budget");
        echoed(&newcomer, 100, 4 * MIB).await;
        echoed(&greedy, 101, 100).await;
        assert_eq!(started.elapsed().as_millis(), 1);
    });
    assert!(outcomes.iter().all(Result::is_ok) && started.elapsed().as_secs() == 1);
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_memory_that_never_comes_free_ends_with_an_error() {
    let rig = Rig::start_with(&Sim::new().address(), Server::builder().memory_budget(MIB)).await;
    let (client, channel) = rig.connect().await;
    let holder = client.run(Order {
        fate: Fate::Hang.into(),
        ..order(1, 2 * MIB)
    });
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
        assert_fails(attachment, Code::ResourceExhausted, "no room for 1048576 B");
        assert_eq!(started.elapsed(), Duration::from_secs(30));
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

    let idle = stream::iter([order(1, MIB)]).chain(stream::pending());
    let mut replies = client.chat(idle).await.unwrap().into_inner();
    replies.message().await.unwrap();
    let started = Instant::now();

    let message = Body::from_message(Order {
        delay_ms: 2000,
        ..order(2, MIB)
    });
    let late_end = stream::once(sleep(Duration::from_secs(5))).filter_map(async |()| None);
    let request = Request::new(Body::from_stream(message.chain(late_end)));
    let slow = channel.oneshot(request.with_method("/probe.v1.Probe/Run"));
    let (slow, ()) = tokio::join!(slow, async {
        settle().await;
        echoed(&client, 3, MIB).await;
        assert_eq!(started.elapsed().as_secs(), 7, "its end and its handler");
    });
    slow.unwrap();
}
