//! A channel outlives every way that a connection can end, and runs no call twice.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::Context,
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use rdma_rpc::{
    Address, Channel, Code, Error, ErrorKind, RejectReason, Request, Server,
    channel::{ChannelState, Resolver},
};
use rdma_rpc_tests::{
    Client, Rig, assert_fails, echoed, order,
    pb::{Fate, Order},
    settle,
};
use rdma_transport::{
    on_every_fabric,
    testing::{Fabric, Faults, Incident, Resources, Side, Sim, Step, eventually},
};
use tokio::time::{Instant, sleep};

on_every_fabric!(
    conformance_of_reconnecting_after_a_restart,
    a_buffered_lazy_client_fails_as_not_sent_and_then_works,
    limit_a_filter_and_a_connection_limit_give_their_reasons,
);

fn hanging(id: u64) -> Order {
    Order {
        fate: Fate::Hang.into(),
        ..order(id, 10)
    }
}

fn within(millis: u64, order: Order) -> Request<Order> {
    Request::new(order).with_timeout(Duration::from_millis(millis))
}

async fn conformance_of_reconnecting_after_a_restart(fabric: Fabric) {
    let mut rig = Rig::start(&fabric.address()).await;
    let (client, channel) = rig.connect().await;
    let address = rig.address.clone();
    for round in 1..=5 {
        let (once, again) = (2 * round, 2 * round + 1);
        let repeatable = Order {
            delay_ms: 500,
            ..order(again, 10)
        };
        let restart = async {
            eventually("both run", || {
                rig.record.runs(once) + rig.record.runs(again) == 2
            })
            .await;
            Rig::start_probe(&address, Server::builder(), rig.kill().await).await
        };
        let (lost, repeated, next) = tokio::join!(
            client.run(hanging(once)),
            client.run_again(repeatable),
            restart
        );
        rig = next;
        assert!(assert_fails(lost, Code::Unavailable, "the connection was lost").may_have_run());
        assert_eq!(repeated.unwrap().into_inner().id, again);
        assert_eq!((rig.record.runs(once), rig.record.runs(again)), (1, 2));
    }
    assert_eq!(channel.stats().connections_made, 6);
}

async fn a_buffered_lazy_client_fails_as_not_sent_and_then_works(fabric: Fabric) {
    let rig = Rig::start(&fabric.address()).await;
    let address = rig.address.clone();
    rig.kill().await;
    let buffered = tower::buffer::Buffer::new(Channel::builder(&address).lazy(), 8);
    let client = rdma_rpc_tests::pb::probe_client::ProbeClient::new(buffered);
    let outcome = client.run(within(1000, order(1, 1))).await;
    assert!(!assert_fails(outcome, Code::DeadlineExceeded, "nothing is listening").may_have_run());
    let rig = Rig::start(&address).await;
    echoed(&client, 2, 1).await;
    assert_eq!(rig.record.runs(1), 0);
}

async fn limit_a_filter_and_a_connection_limit_give_their_reasons(fabric: Fabric) {
    let asked = Arc::new(AtomicUsize::new(0));
    let server = Server::builder()
        .max_connections(1)
        .accept_filter(move |peer| {
            !peer.socket_addr().ip().is_unspecified() && asked.fetch_add(1, SeqCst) > 0
        });
    let rig = Rig::start_with(&fabric.address(), server).await;
    // With no deadline, it would wait for a day if the reject were not final.
    let barred = Client::new(
        rig.builder()
            .connect_timeout(Duration::from_secs(86_400))
            .lazy(),
    );
    assert!(
        !assert_fails(
            barred.run(order(1, 1)).await,
            Code::Unavailable,
            "not allowed"
        )
        .may_have_run()
    );
    drop(barred);

    let first = rig.connect().await;
    let error = rig.builder().connect().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Rejected(RejectReason::Busy));
    let second = Client::new(rig.builder().lazy());
    drop(first);
    echoed(&second, 2, 1).await;
}

#[tokio::test(start_paused = true)]
async fn three_reports_of_one_failure_in_any_order_cause_one_reconnect() {
    use Incident::{Disconnected as D, FailedCompletion as F, Unreachable as U};
    for incidents in [
        [F, D, U],
        [F, U, D],
        [D, F, U],
        [D, U, F],
        [U, F, D],
        [U, D, F],
    ] {
        for spaced in [false, true] {
            let sim = Sim::new();
            let rig = Rig::start(&sim.address()).await;
            let (client, channel) = rig.connect().await;
            echoed(&client, 99, 1).await;
            let calls = join_all((1..=10).map(|id| client.run(hanging(id))));
            let (outcomes, ()) = tokio::join!(calls, async {
                settle().await;
                let old = sim.ids(Side::Active)[0];
                for incident in incidents {
                    sim.inflict_on(old, incident);
                    if spaced {
                        settle().await;
                    }
                }
            });
            for (id, outcome) in (1..).zip(outcomes) {
                assert!(assert_fails(outcome, Code::Unavailable, "").may_have_run());
                assert_eq!(rig.record.runs(id), 1);
            }
            sleep(Duration::from_secs(60)).await;
            echoed(&client, 100, 1).await;
            assert_eq!((sim.attempts(), channel.stats().connections_made), (2, 2));
            rig.assert_idle(&channel).await;
            sim.assert_lawful();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_replaced_behind_a_partition_is_found_again() {
    for heals_first in [false, true] {
        let sim = Sim::new();
        let rig = Rig::start(&sim.address()).await;
        let (client, _) = rig.connect().await;
        let started = Instant::now();
        let replace = async {
            settle().await;
            sim.faults(|faults| faults.partition = true);
            let probe = rig.kill().await;
            let rig = Rig::start_probe(&sim.address(), Server::builder(), probe).await;
            sleep(Duration::from_secs(if heals_first { 1 } else { 30 })).await;
            sim.faults(|faults| faults.partition = false);
            rig
        };
        let call = async { (client.run(hanging(1)).await, started.elapsed()) };
        let ((outcome, took), rig) = tokio::join!(call, replace);
        assert!(
            assert_fails(outcome, Code::Unavailable, "").may_have_run() && took.as_secs() <= 15
        );
        client.run(within(60_000, order(2, 1))).await.unwrap();
        assert_eq!((rig.record.runs(1), rig.record.runs(2)), (1, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_that_crashes_and_comes_back_leaves_nothing_on_the_server() {
    let sim = Sim::new();
    let rig = Rig::start(&sim.address()).await;
    let (client, _) = rig.connect().await;
    let baseline = sim.resources();
    for id in 1..=3 {
        let (outcome, ()) = tokio::join!(client.run(hanging(id)), async {
            settle().await;
            sim.faults(|faults| faults.reject = Some((10, id as usize % 2)));
            sim.inflict(Side::Active, Incident::Crash);
        });
        assert!(outcome.is_err());
        echoed(&client, 10 + id, 1).await;
    }
    assert_eq!(
        (rig.handle.stats().connections.len(), rig.record.running()),
        (4, 3)
    );
    sleep(Duration::from_secs(15)).await;
    assert_eq!((sim.resources(), rig.record.running()), (baseline, 0));
}

#[tokio::test(start_paused = true)]
async fn a_post_that_fails_after_queuing_may_have_run() {
    let sim = Sim::new();
    let rig = Rig::start(&sim.address()).await;
    let (client, _) = rig.connect().await;
    sim.faults(|faults| faults.fail = Some((Step::PostSend, 1)));
    assert!(
        assert_fails(client.run(order(1, 1)).await, Code::Unavailable, "PostSend").may_have_run()
    );
    echoed(&client, 2, 1).await;
    assert!(rig.record.runs(1) <= 1);
}

#[tokio::test(start_paused = true)]
async fn calls_that_never_left_are_sent_again_unseen() {
    let sim = Sim::new();
    let rig = Rig::start_with(&sim.address(), Server::builder().max_calls(1)).await;
    let (client, _) = rig.connect().await;
    let queued = join_all((2..20).map(|id| echoed(&client, id, 100)));
    let (first, ..) = tokio::join!(biased; client.run(hanging(1)), queued, async {
        settle().await;
        sim.inflict(Side::Passive, Incident::Rejected(28));
    });
    assert!(first.is_err() && (1..20).all(|id| rig.record.runs(id) == 1));
}

#[tokio::test(start_paused = true)]
async fn an_idempotent_call_is_retried_only_so_often_and_remembers_that_it_ran() {
    let sim = Sim::new();
    let rig = Rig::start(&sim.address()).await;
    let client = Client::new(rig.builder().max_retries(2).lazy());
    let saboteur = async {
        loop {
            sleep(Duration::from_secs(1)).await;
            sim.inflict(Side::Active, Incident::Disconnected);
        }
    };
    let outcome = tokio::select! { outcome = client.run_again(hanging(1)) => outcome, () = saboteur => unreachable!() };
    assert!(assert_fails(outcome, Code::Unavailable, "").may_have_run() && rig.record.runs(1) == 3);

    let (outcome, _) = tokio::join!(client.run_again(hanging(2)), async {
        eventually("it runs", || rig.record.runs(2) == 1).await;
        rig.kill().await
    });
    assert!(assert_fails(outcome, Code::Unavailable, "no connection within 10s").may_have_run());
}

/// Gives one answer after another, and the last for ever.
struct Scripted(Mutex<Vec<Result<Vec<Address>, Error>>>);

impl Resolver for Scripted {
    async fn resolve(&self, _: &Address) -> Result<Vec<Address>, Error> {
        let mut answers = self.0.lock().unwrap();
        if answers.len() > 1 {
            answers.remove(0)
        } else {
            answers[0].clone()
        }
    }
}

#[tokio::test(start_paused = true)]
async fn every_failure_to_connect_leads_to_a_fresh_look_up() {
    let faults: [fn(&mut Faults); 5] = [
        |_| {},
        |faults| faults.fail = Some((Step::ResolveAddress, 9)),
        |faults| faults.fail = Some((Step::ResolveRoute, 9)),
        |faults| faults.reject = Some((28, 9)),
        |faults| faults.ignore_requests = true,
    ];
    for (index, fault) in faults.into_iter().enumerate() {
        let (old, new) = (Sim::new(), Sim::new());
        old.faults(fault);
        let rig = Rig::start(&new.address()).await;
        let mut answers = match index {
            0 => vec![Err(Error::new(ErrorKind::Unreachable, "no such name")); 3],
            _ => vec![Ok(vec![old.address()]); 3],
        };
        answers.push(Ok(vec![Sim::new().address(), new.address()]));
        let client = Client::new(
            Channel::builder("mem://name")
                .resolver(Scripted(answers.into()))
                .lazy(),
        );
        let started = Instant::now();
        let hasty = async { (client.run(within(30, order(1, 1))).await, started.elapsed()) };
        let ((hasty, took), patient) = tokio::join!(hasty, client.run(within(60_000, order(2, 1))));
        assert!(!assert_fails(hasty, Code::DeadlineExceeded, "").may_have_run());
        assert!(took.as_millis() == 30 && patient.is_ok());
        assert_eq!((old.attempts(), rig.record.runs(1)), (3 * index.min(1), 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_handshake_alone_does_not_reset_the_backoff() {
    let sim = Sim::new();
    let rig = Rig::start(&sim.address()).await;
    sim.faults(|faults| faults.cut = Some((Side::Active, 1, usize::MAX)));
    let client = Client::new(rig.builder().lazy());
    let callers = join_all((0..100).map(async |_| {
        loop {
            assert_fails(
                client.run(order(0, 1)).await,
                Code::Unavailable,
                "RETRY_EXC_ERR",
            );
        }
    }));
    let mut times = Vec::new();
    let watch = async {
        for _ in 0..10_000 {
            settle().await;
            assert!(sim.ids(Side::Active).len() <= 1, "one attempt at a time");
            times.resize(sim.attempts(), Instant::now());
        }
    };
    tokio::select! { _ = callers => {}, () = watch => {} }
    let gaps: Vec<_> = times
        .windows(2)
        .map(|pair| (pair[1] - pair[0]).as_millis() as f64)
        .collect();
    let growth: Vec<_> = gaps.windows(2).map(|pair| pair[1] / pair[0]).collect();
    assert!(
        (12..=15).contains(&gaps.len()) && growth.iter().all(|factor| *factor > 1.0),
        "{gaps:?}"
    );
    assert!(
        growth[4..].iter().any(|factor| (factor - 1.5).abs() > 0.03),
        "no jitter in {gaps:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn the_state_can_be_watched_and_says_why() {
    let sim = Sim::new();
    let channel = Channel::builder(sim.address()).lazy();
    settle().await;
    assert!(matches!(channel.state(), ChannelState::Connecting) && sim.attempts() == 0);
    let state = channel
        .wait_for(|state| !matches!(state, ChannelState::Connecting))
        .await;
    assert!(
        matches!(state, ChannelState::BackingOff(error) if error.kind() == ErrorKind::NotListening)
    );
    let rig = Rig::start(&sim.address()).await;
    let state = channel
        .wait_for(|state| matches!(state, ChannelState::Ready(_)))
        .await;
    assert!(matches!(state, ChannelState::Ready(peer) if peer.address() == &sim.address()));

    let client = Client::new(channel.clone());
    let (running, ()) = tokio::join!(
        client.run(Order {
            delay_ms: 50,
            ..order(1, 1)
        }),
        async {
            settle().await;
            channel.close();
        }
    );
    assert!(running.is_ok() && matches!(channel.state(), ChannelState::Closed(_)));
    assert_fails(
        client.run(order(2, 1)).await,
        Code::Unavailable,
        "the channel was closed",
    );
    rig.kill().await;
    settle().await;
    assert_eq!(sim.resources(), Resources::default());
}

#[tokio::test(start_paused = true)]
async fn waiting_for_a_connection_is_bounded_or_optional() {
    let builder = Channel::builder(Sim::new().address());
    assert_eq!(
        builder.clone().connect().await.unwrap_err().kind(),
        ErrorKind::NotListening
    );
    let started = Instant::now();
    let outcome = Client::new(builder.clone().fail_fast().lazy())
        .run(order(1, 1))
        .await;
    assert!(!assert_fails(outcome, Code::Unavailable, "nothing is listening").may_have_run());
    assert_eq!(started.elapsed(), Duration::ZERO);

    let client = Client::new(builder.max_waiting_calls(1).lazy());
    let (first, second) = tokio::join!(biased; client.run(order(1, 1)), client.run(order(2, 1)));
    assert_fails(
        first,
        Code::Unavailable,
        "no connection within 10s: cannot connect",
    );
    assert!(!assert_fails(second, Code::ResourceExhausted, "limit is 1").may_have_run());

    for (builder, cause) in [
        (Channel::builder("node1:7471"), "no scheme"),
        (
            Channel::builder("mem://a").window(1),
            "window is 1, but must be from 65536",
        ),
    ] {
        assert!(
            builder
                .clone()
                .connect()
                .await
                .unwrap_err()
                .to_string()
                .contains(cause)
        );
        assert_fails(
            Client::new(builder.lazy()).run(order(1, 1)).await,
            Code::Unavailable,
            cause,
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_device_that_is_removed_under_load_is_used_again_when_it_returns() {
    let sim = Sim::new();
    let rig = Rig::start(&sim.address()).await;
    let (client, _) = rig.connect().await;
    let (outcomes, ()) = tokio::join!(join_all((1..50).map(|id| client.run(hanging(id)))), async {
        settle().await;
        sim.unplug();
    });
    for outcome in outcomes {
        assert_fails(outcome, Code::Unavailable, "the device was removed");
    }
    sleep(Duration::from_secs(60)).await;
    assert!(sim.attempts() < 30 && sim.registered_bytes() == 0 && rig.record.running() == 0);
    sim.plug_in();
    echoed(&client, 50, 100_000).await;
    sim.assert_lawful();
}

/// Returns the longest time that a 10 ms timer on the same thread was held up.
async fn close_five_hundred(fabric: &Fabric) -> Duration {
    let rigs = [
        Rig::start(&fabric.address()).await,
        Rig::start(&crate::another_address(fabric)).await,
    ];
    let mut channels = Vec::new();
    for rig in rigs.iter().cycle().take(500) {
        channels.push(
            rig.builder()
                .no_keepalive()
                .backoff(Duration::from_secs(60), Duration::from_secs(60))
                .connect()
                .await
                .unwrap(),
        );
    }
    // The peer closes half. The other half close here, some with the peer's event still unread.
    let [first, second] = rigs;
    first.kill().await;
    channels.retain(|channel| {
        channel
            .stats()
            .connections
            .iter()
            .all(|each| each.peer.address() != &second.address)
    });
    second.kill().await;
    let (mut longest, mut last) = (Duration::ZERO, Instant::now());
    let mut closed = false;
    while !closed {
        sleep(Duration::from_millis(10)).await;
        longest = longest.max(last.elapsed());
        closed = channels
            .iter()
            .all(|channel| channel.stats().connections.is_empty());
        last = Instant::now();
    }
    drop(channels);
    eventually("all is released", || fabric.connections().0 <= 1).await;
    longest
}

#[tokio::test(start_paused = true)]
async fn five_hundred_closes_on_one_thread_all_end() {
    let fabric = Fabric::Sim(Sim::new());
    fabric
        .run(async { assert_eq!(close_five_hundred(&fabric).await.as_millis(), 10) })
        .await;
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn endurance_five_hundred_closes_on_one_thread_all_end_on_a_device() {
    // Only a destroy that blocks the thread could take this long, even under emulation.
    Fabric::Device
        .run(async { assert!(close_five_hundred(&Fabric::Device).await.as_secs() < 5) })
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_is_given_up_leaves_nothing_in_the_channel() {
    struct Task;
    impl std::task::Wake for Task {
        fn wake(self: Arc<Self>) {}
    }

    let sim = Sim::new();
    sim.faults(|faults| faults.ignore_requests = true);
    let channel = Channel::builder(sim.address())
        .ready_when_connected()
        .lazy();
    let client = Client::new(channel.clone());
    let task = Arc::new(Task);
    let waits: [BoxFuture<'_, ()>; 3] = [
        Box::pin(channel.wait_for(|_| false).map(drop)),
        Box::pin(client.run(order(1, 1)).map(drop)),
        Box::pin(tower::ServiceExt::ready_oneshot(channel.clone()).map(drop)),
    ];
    for mut wait in waits {
        let waker = task.clone().into();
        assert!(
            wait.poll_unpin(&mut Context::from_waker(&waker))
                .is_pending()
        );
        drop((wait, waker));
        assert_eq!(Arc::strong_count(&task), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_waits_in_vain_for_an_attempt_names_what_went_before() {
    let sim = Sim::new();
    let rig = Rig::start(&sim.address()).await;
    let (used, fresh) = (rig.connect().await.0, Client::new(rig.builder().lazy()));
    echoed(&used, 1, 1).await;
    sim.faults(|it| it.ignore_requests = true);
    sim.inflict(Side::Active, Incident::Unreachable);
    settle().await;
    for (client, text) in [
        (used, "the last connection ended"),
        (fresh, "the first attempt"),
    ] {
        let status = client.run(within(100, order(2, 1))).await.unwrap_err();
        let source = std::error::Error::source(&status).unwrap().to_string();
        assert!(
            source.contains(text) && status.message().ends_with(&source),
            "{status}"
        );
    }
}
