//! A slow call of an idempotent method goes to a second server too.

use std::time::Duration;

use futures::future::join_all;
use rdma_rpc::{
    Channel, Code, ErrorKind, Request, Server,
    channel::{Endpoints, Hedge, Ring, Route},
    memory::Arena,
};
use rdma_rpc_tests::{
    Client, Mood, Node, Probe, assert_fails, balancing, order,
    pb::{Fate, Order},
};
use rdma_transport::{
    on_every_fabric,
    testing::{Fabric, Sim, pattern},
};
use tokio::time::{Instant, sleep};

use crate::another_address;

on_every_fabric!(a_hedged_read_moves_its_bytes_once);

const MS: Duration = Duration::from_millis(1);

fn taking(millis: u32, id: u64) -> Order {
    Order {
        delay_ms: millis,
        ..order(id, 1)
    }
}

/// Two nodes in the order of a key's replicas, and a route to both.
fn pair(mut nodes: [Node; 2]) -> ([Node; 2], Route) {
    let ring = Ring::new(nodes.iter().map(Node::address)).unwrap();
    nodes.sort_by_key(|node| ring.replicas("key").next() != Some(node.address()));
    (nodes, Route::key("key").or_next(1))
}

/// The 99th percentile of 12,000 calls, and how many reached the servers.
async fn tail(hedge: Option<Hedge>) -> (Duration, u64) {
    fastrand::seed(7);
    let nodes: [_; 3] = Node::several().await;
    nodes[0].set(Mood::stalling(20, 100));
    let (client, _) = balancing(&nodes, |it| {
        hedge.into_iter().fold(it, |it, hedge| it.hedge(hedge))
    })
    .await;
    let mut times = Vec::new();
    for _ in 0..12_000 {
        let began = Instant::now();
        client
            .run_again(taking(fastrand::u32(1..=3), 0))
            .await
            .unwrap();
        times.push(began.elapsed());
    }
    times.sort();
    (
        times[times.len() * 99 / 100],
        nodes.iter().map(Node::calls).sum(),
    )
}

#[tokio::test(start_paused = true)]
async fn hedging_cuts_the_tail_fivefold_for_a_few_more_calls() {
    let (plain, plain_calls) = tail(None).await;
    for hedge in [Hedge::after(5 * MS), Hedge::at_percentile(95.0)] {
        let (hedged, calls) = tail(Some(hedge)).await;
        println!("{hedge:?}: p99 {plain:?} to {hedged:?}, calls {plain_calls} to {calls}");
        assert!(hedged * 5 <= plain && calls * 10 < plain_calls * 11);
    }
}

#[tokio::test(start_paused = true)]
async fn when_every_server_is_slow_the_budget_bounds_the_load() {
    let nodes: [_; 3] = Node::several().await;
    let (client, channel) = balancing(&nodes, |it| it.hedge(Hedge::after(MS))).await;
    let run = async |millis| {
        let before = channel.stats().hedges;
        let caller = async |_| {
            for _ in 0..250 {
                client.run_again(taking(millis, 0)).await.unwrap();
            }
        };
        join_all((0..20).map(caller)).await;
        channel.stats().hedges - before
    };
    assert!((495..=502).contains(&run(50).await));
    assert_eq!(run(0).await, 0);
    assert!((590..=600).contains(&run(50).await), "it saves up for 100");
}

#[tokio::test(start_paused = true)]
async fn only_what_is_safe_to_send_twice_is_hedged_and_only_where_its_route_allows() {
    let (nodes, both) = pair(Node::several().await);
    let hedge = Hedge::after(MS).budget(1.0);
    let (client, channel) = balancing(&nodes, |it| it.hedge(hedge).connections(2)).await;
    let slow = |id| Request::new(taking(50, id));
    client.run(slow(1)).await.unwrap();
    client.run_again(slow(2).with_key("key")).await.unwrap();
    client
        .run_again(slow(3).with_route(Route::server(nodes[1].address().clone())))
        .await
        .unwrap();
    client
        .run_again(slow(4).with_attachment(pattern(4, 100_000)))
        .await
        .unwrap();
    assert_eq!(channel.stats().hedges, 0);
    for request in [slow(5), slow(5).with_route(both)] {
        client.run_again(request).await.unwrap();
    }
    assert_eq!(nodes.each_ref().map(|it| it.rig.record.runs(5)), [2, 2]);
    for node in &nodes {
        node.rig.assert_idle(&channel).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_hedge_never_fails_a_call_that_would_have_worked() {
    let (nodes, both) = pair(Node::several().await);
    let hedge = Hedge::after(MS).budget(1.0);
    let (client, _) = balancing(&nodes, |it| it.hedge(hedge).no_ejection()).await;
    let call = |order| client.run_again(Request::new(order).with_route(both.clone()));
    for code in [Code::Unavailable, Code::NotFound, Code::Internal] {
        nodes[1].set(Mood::failing(code));
        assert_eq!(
            call(taking(50, 0)).await.unwrap().server(),
            Some(nodes[0].address())
        );
    }

    // The first server's own error is an answer, but its being unavailable is none.
    nodes[1].set(Mood::stalling(1, 100));
    let failing = Order {
        fate: Fate::Fail.into(),
        ..taking(10, 0)
    };
    let failure = assert_fails(call(failing).await, Code::Aborted, "as ordered");
    assert_eq!(failure.server(), Some(nodes[0].address()));
    nodes[0].set(Mood {
        fails: Some(Code::Unavailable),
        ..Mood::stalling(1, 10)
    });
    assert_eq!(
        call(taking(0, 0)).await.unwrap().server(),
        Some(nodes[1].address())
    );
    let late = Request::new(taking(0, 0))
        .with_route(both.clone())
        .with_timeout(50 * MS);
    assert!(assert_fails(client.run_again(late).await, Code::DeadlineExceeded, "").may_have_run());
}

async fn a_hedged_read_moves_its_bytes_once(fabric: Fabric) {
    const LEN: usize = 2 << 20;
    let start = async || {
        Node::start(
            &another_address(&fabric),
            Server::builder(),
            Probe::default(),
        )
        .await
    };
    let (nodes, both) = pair([start().await, start().await]);
    let hedge = Hedge::after(Duration::ZERO).budget(1.0);
    let (client, channel) = balancing(&nodes, |it| it.hedge(hedge).no_ejection()).await;
    let arena = Arena::register(vec![0; LEN]).await.unwrap();
    let read = |order| Request::new(order).with_route(both.clone());
    // The second server answers at the same time as the first, and then instead of it.
    for (id, stall) in [(1, 0), (2, 600_000)] {
        nodes[0].set(Mood::stalling(1, stall));
        let large = client.run_again(read(Order {
            reply_size: LEN as u32,
            ..taking(1000, id)
        }));
        assert!(large.await.unwrap().into_inner().data == pattern(id, LEN));

        let mut request = read(Order {
            attachment_size: LEN as u32,
            ..taking(1000, id)
        });
        let destination = request.set_destination(vec![arena.write(0..LEN).await.unwrap()]);
        let attachment = client
            .run_again(request)
            .await
            .unwrap()
            .take_attachment()
            .unwrap();
        assert!(destination.receive(attachment).await.unwrap()[0][..] == pattern(id, LEN));
    }
    for node in &nodes {
        node.rig.assert_idle(&channel).await;
    }
    let stats = channel.stats();
    let moved = (stats.transport.direct_bytes + stats.transport.copied_bytes) as usize;
    // Without a second queue pair, a byte is counted as it is copied out of its packet.
    assert!((4 * LEN..4 * LEN + LEN / 2).contains(&moved), "{moved}");
    assert_eq!(stats.hedges, 4);
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_is_on_its_way_is_not_hedged_and_a_silent_server_keeps_no_destination() {
    let arena = Arena::register(vec![0; 1 << 20]).await.unwrap();
    let sims = [Sim::new(), Sim::new()];
    let start =
        async |sim: &Sim| Node::start(&sim.address(), Server::builder(), Probe::default()).await;
    let (nodes, both) = pair([start(&sims[0]).await, start(&sims[1]).await]);
    let first = sims
        .iter()
        .find(|it| it.address() == *nodes[0].address())
        .unwrap();
    let (client, channel) =
        balancing(&nodes, |it| it.hedge(Hedge::after(5 * MS).budget(1.0))).await;
    let read = |order| Request::new(order).with_route(both.clone());
    let large = || {
        client.run_again(read(Order {
            reply_size: 1 << 20,
            ..order(1, 0)
        }))
    };
    large().await.unwrap();
    first.faults(|faults| faults.hold_pieces = true);
    let (reply, ()) = tokio::join!(large(), async {
        sleep(100 * MS).await;
        first.faults(|faults| faults.hold_pieces = false);
    });
    assert_eq!(
        (reply.unwrap().server(), channel.stats().hedges),
        (Some(nodes[0].address()), 0)
    );

    first.faults(|faults| faults.partition = true);
    let (began, mut request) = (
        Instant::now(),
        read(Order {
            attachment_size: 1 << 20,
            ..order(1, 0)
        }),
    );
    let destination = request.set_destination(arena.pages_mut(4096, 0..256).unwrap());
    let attachment = client
        .run_again(request)
        .await
        .unwrap()
        .take_attachment()
        .unwrap();
    destination.receive(attachment).await.unwrap();
    assert_eq!(began.elapsed(), 5 * MS);
}

#[tokio::test]
async fn a_wrong_hedge_is_named() {
    let balancing = || Channel::balance(Endpoints::new(["mem://nobody"]).unwrap());
    for (builder, part) in [
        (
            Channel::builder("mem://nobody").hedge(Hedge::after(MS)),
            "second server",
        ),
        (
            balancing().hedge(Hedge::at_percentile(0.99)),
            "percentile is 0.99",
        ),
        (
            balancing().hedge(Hedge::at_percentile(f64::NAN)),
            "percentile is NaN",
        ),
        (balancing().hedge(Hedge::after(Duration::MAX)), "delay"),
        (
            balancing().hedge(Hedge::after(MS).budget(10.0)),
            "budget is 10.0",
        ),
    ] {
        let error = builder.clone().connect().await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains(part),
            "{error}"
        );
        assert_fails(
            Client::new(builder.lazy()).run_again(order(0, 1)).await,
            Code::Unavailable,
            part,
        );
    }
}
