//! A balancing channel leaves out a server that is failing or slow, and takes it back.

use std::time::Duration;

use futures::future::join_all;
use rdma_rpc::{Body, Channel, Code, Request, Response, Server, Status, channel::Endpoints};
use rdma_rpc_tests::{
    Client, Mood, Node, Probe, balancing, order,
    pb::{Fate, Order},
};
use rdma_transport::testing::Sim;
use tokio::time::{Instant, sleep, timeout};

use crate::serve_on;

/// Callers that each make a call of 5 ms and then rest for `pause`. Gives the share that failed.
async fn load(client: &Client, callers: usize, pause_millis: u64, seconds: u64) -> f64 {
    let end = Instant::now() + Duration::from_secs(seconds);
    let caller = async |_| {
        let mut outcomes = Vec::new();
        while Instant::now() < end {
            let call = client.run(Order {
                delay_ms: 5,
                ..order(0, 1)
            });
            outcomes.push(matches!(
                timeout(Duration::from_secs(1), call).await,
                Ok(Ok(_))
            ));
            sleep(Duration::from_millis(pause_millis)).await;
        }
        outcomes
    };
    let outcomes = join_all((0..callers).map(caller)).await.concat();
    outcomes.iter().filter(|is_ok| !**is_ok).count() as f64 / outcomes.len() as f64
}

/// The share of the calls that come to the first node during `work`.
async fn share_of_first(nodes: &[Node], work: impl Future) -> f64 {
    let counts = || (nodes[0].calls(), nodes.iter().map(Node::calls).sum::<u64>());
    let (before, _, after) = (counts(), work.await, counts());
    (after.0 - before.0) as f64 / (after.1 - before.1) as f64
}

#[tokio::test(start_paused = true)]
async fn one_of_three_that_fails_every_call_costs_under_two_percent_and_gets_its_share_back() {
    for (callers, pause) in [(1, 45), (1, 1), (16, 1)] {
        fastrand::seed(7);
        let nodes: [_; 3] = Node::several().await;
        let (client, channel) = balancing(&nodes, |it| it).await;
        assert_eq!(load(&client, callers, pause, 5).await, 0.0);
        nodes[0].set(Mood::failing(Code::Unavailable));
        let failed = load(&client, callers, pause, 60).await;
        println!(
            "{callers} callers, {pause} ms apart: {:.2}% failed",
            100.0 * failed
        );
        assert!(0.0 < failed && failed < 0.02, "{failed}");
        assert!(channel.stats().ejections > 3);

        nodes[0].set(Mood::default());
        assert_eq!(load(&client, callers, pause, 31).await, 0.0);
        let share = share_of_first(&nodes, load(&client, callers, pause, 20)).await;
        assert!((0.27..0.4).contains(&share), "{share}");
        assert!(channel.stats().connections.iter().all(|it| !it.is_ejected));
    }
}

#[tokio::test(start_paused = true)]
async fn without_ejection_it_draws_more_than_its_share() {
    let nodes: [_; 3] = Node::several().await;
    let (client, _) = balancing(&nodes, |it| it.no_ejection()).await;
    nodes[0].set(Mood::failing(Code::Unavailable));
    assert!(load(&client, 16, 1, 2).await > 0.4);
}

#[tokio::test(start_paused = true)]
async fn one_that_is_far_slower_or_never_answers_is_left_out() {
    for millis in [300, 100_000] {
        let nodes: [_; 3] = Node::several().await;
        let (client, _) = balancing(&nodes, |it| it).await;
        load(&client, 1, 0, 2).await;
        nodes[0].set(Mood::stalling(1, millis));
        let share = share_of_first(&nodes, load(&client, 1, 0, 60)).await;
        assert!(share < 0.01, "{share} at {millis} ms");
    }
}

#[tokio::test(start_paused = true)]
async fn an_applications_errors_and_what_all_servers_share_eject_none() {
    fastrand::seed(7);
    let nodes: [_; 3] = Node::several().await;
    let (client, channel) = balancing(&nodes, |it| it).await;
    for code in [
        Code::NotFound,
        Code::Internal,
        Code::ResourceExhausted,
        Code::PermissionDenied,
    ] {
        nodes[0].set(Mood::failing(code));
        assert!(load(&client, 4, 1, 2).await > 0.3);
    }
    for mood in [
        Mood::stalling(2, 200),
        Mood::stalling(1, 200),
        Mood::default(),
    ] {
        nodes.iter().for_each(|node| node.set(mood));
        load(&client, 8, 1, 10).await;
    }
    assert_eq!(channel.stats().ejections, 0);
}

#[tokio::test(start_paused = true)]
async fn the_last_servers_are_never_left_out() {
    let nodes: [_; 3] = Node::several().await;
    let (client, channel) = balancing(&nodes, |it| it).await;
    for node in &nodes {
        node.set(Mood::failing(Code::Unavailable));
        for _ in 0..40 {
            load(&client, 4, 50, 1).await;
            assert!(channel.stats().connections.iter().any(|it| !it.is_ejected));
        }
    }

    // One that is ejected takes the calls as soon as the others have gone.
    let nodes: [_; 2] = Node::several().await;
    let (client, channel) = balancing(&nodes, |it| it).await;
    let [ejected, other] = nodes;
    ejected.set(Mood::failing(Code::Unavailable));
    load(&client, 1, 1, 1).await;
    assert!(channel.stats().connections.iter().any(|it| it.is_ejected));
    ejected.set(Mood::default());
    other.rig.shut_down().await;
    let began = Instant::now();
    client.run(order(0, 1)).await.unwrap();
    assert_eq!(began.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_server_that_is_full_or_whose_streams_all_break_is_left_out_too() {
    let [sound] = Node::several().await;
    let server = Server::builder().max_total_calls(1);
    let full = Node::start(&Sim::new().address(), server, Probe::default()).await;
    let hog = full.rig.connect().await.0;
    let _hog = tokio::spawn(async move {
        hog.run(Order {
            fate: Fate::Hang.into(),
            ..order(0, 1)
        })
        .await
    });
    let sim = Sim::new();
    let broken = serve_on(&sim, Server::builder(), async |_: Request<Body>| {
        let later = futures::stream::once(async {
            sleep(Duration::from_millis(1)).await;
            Err(Status::unavailable("its backend is gone"))
        });
        Ok(Response::new(Body::from_stream(later)))
    });
    let broken = broken.await;
    for bad in [full.address(), &broken.address] {
        let endpoints = Endpoints::new([sound.address(), bad]).unwrap();
        let client = Client::new(Channel::balance(endpoints).connect().await.unwrap());
        let mut failures = 0;
        for _ in 0..500 {
            let call = async {
                client
                    .download(order(0, 1))
                    .await?
                    .into_inner()
                    .trailers()
                    .await
            };
            failures += usize::from(call.await.is_err());
            sleep(Duration::from_millis(10)).await;
        }
        assert!((1..25).contains(&failures), "{failures} on {bad}");
    }
}
