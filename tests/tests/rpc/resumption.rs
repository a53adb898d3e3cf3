//! Calls go on through a lost connection, or else fail as they would without resumption.
//!
//! The seeded simulation cuts links at every step. These are the cases that it cannot judge.

use std::time::Duration;

use futures::{SinkExt, StreamExt, channel::mpsc, future::join_all};
use rdma_rpc::{
    Channel, Code, ErrorKind, Request, Response, Server, Status,
    channel::{ChannelBuilder, ChannelState, Endpoints},
    memory::BufferPool,
};
use rdma_rpc_tests::{
    Client, Probe, Rig, assert_fails, echoed, order,
    pb::{Fate, Order, probe_server::ProbeServer},
    settle,
};
use rdma_transport::testing::{Incident, Side, Sim, pattern};
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep},
};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

pub(crate) async fn connect(builder: ChannelBuilder) -> (Client, Channel) {
    let channel = builder.connect().await.unwrap();
    (Client::new(channel.clone()), channel)
}

async fn start(server: Server, keep: Duration) -> (Sim, Rig, Client, Channel) {
    let sim = Sim::new();
    let rig = Rig::start_with(&sim.address(), server).await;
    let (client, channel) = connect(rig.builder().resume(keep)).await;
    (sim, rig, client, channel)
}

/// A server on two networks.
pub(crate) async fn serve_on_two() -> ([Sim; 2], Rig) {
    let (sims, probe) = ([Sim::new(), Sim::new()], Probe::default());
    let server = Server::builder().add_service(ProbeServer::new(probe.clone()));
    let server = server.bind_all(sims.iter().map(Sim::address)).await;
    (sims, Rig::serve(server.unwrap(), &probe))
}

pub(crate) async fn begin(
    client: &Client,
    request: Request<Order>,
) -> JoinHandle<Result<Response<Order>, Status>> {
    let client = client.clone();
    let call = tokio::spawn(async move { client.run(request).await });
    settle().await;
    call
}

pub(crate) fn hanging(id: u64) -> Request<Order> {
    Request::new(Order {
        fate: Fate::Hang.into(),
        ..order(id, 10)
    })
}

/// Both sides know at once, and cannot reach each other.
pub(crate) async fn cut_off(sim: &Sim) {
    sim.faults(|faults| faults.partition = true);
    sim.inflict(Side::Active, Incident::Disconnected);
    sim.inflict(Side::Passive, Incident::Disconnected);
    settle().await;
}

pub(crate) fn heal(sim: &Sim) {
    sim.faults(|faults| faults.partition = false);
}

#[tokio::test(start_paused = true)]
async fn a_partition_is_only_a_delay_and_shows_as_a_suspension() {
    let (sim, rig, client, channel) = start(Server::builder(), MINUTE).await;
    let (mut orders, outgoing) = mpsc::channel(1);
    let mut replies = client.chat(outgoing).await.unwrap().into_inner();
    let slow = Order {
        delay_ms: 1000,
        ..order(1, 10)
    };
    let running = begin(&client, Request::new(slow)).await;
    sim.faults(|faults| faults.partition = true);
    orders.send(order(2, 100_000)).await.unwrap();

    let state = channel
        .wait_for(|state| matches!(state, ChannelState::Suspended(_)))
        .await;
    assert!(matches!(state, ChannelState::Suspended(error) if error.kind() == ErrorKind::PeerDead));
    // It waits for longer than the connect timeout.
    let late = begin(&client, Request::new(order(3, 10))).await;
    sleep(35 * SECOND).await;
    for stats in [channel.stats(), rig.handle.stats()] {
        assert!(stats.connections[0].is_suspended && stats.connections[0].kept_bytes > 0);
    }
    heal(&sim);

    assert_eq!(running.await.unwrap().unwrap().into_inner().id, 1);
    assert_eq!(replies.next().await.unwrap().unwrap(), order(2, 100_000));
    assert_eq!(late.await.unwrap().unwrap().into_inner().id, 3);
    assert_eq!([1, 2, 3].map(|id| rig.record.runs(id)), [1; 3]);
    for stats in [channel.stats(), rig.handle.stats()] {
        let (made, counts) = (stats.connections_made, stats.transport);
        assert_eq!((made, counts.suspensions, counts.resumptions), (1, 1, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn deadlines_and_cancels_hold_while_it_is_suspended() {
    let (sim, rig, client, channel) = start(Server::builder(), MINUTE).await;
    let timed = begin(&client, hanging(1).with_timeout(2 * SECOND)).await;
    let abandoned = begin(&client, hanging(2)).await;
    cut_off(&sim).await;
    let began = Instant::now();
    let unsent = begin(&client, hanging(3).with_timeout(SECOND)).await;
    assert!(
        !assert_fails(
            unsent.await.unwrap(),
            Code::DeadlineExceeded,
            "disconnected"
        )
        .may_have_run()
    );
    assert!(assert_fails(timed.await.unwrap(), Code::DeadlineExceeded, "").may_have_run());
    assert!(began.elapsed() <= 2 * SECOND);
    abandoned.abort();
    sleep(SECOND).await;
    assert_eq!(rig.record.running(), 1);
    heal(&sim);
    rig.assert_idle(&channel).await;
    assert_eq!(rig.record.runs(3), 0);
}

#[tokio::test(start_paused = true)]
async fn when_the_time_runs_out_calls_are_told_the_truth_and_the_server_frees_them() {
    let (sim, rig, client, _channel) = start(Server::builder(), 20 * SECOND).await;
    let running = begin(&client, hanging(1)).await;
    cut_off(&sim).await;
    let (began, unsent) = (Instant::now(), begin(&client, hanging(2)).await);
    let status = assert_fails(
        running.await.unwrap(),
        Code::Unavailable,
        "not resumed within 20s: cannot connect",
    );
    assert!(status.may_have_run() && began.elapsed().as_secs_f64().round() == 20.0);
    assert!(
        !assert_fails(unsent.await.unwrap(), Code::Unavailable, "no connection").may_have_run()
    );
    // The server allows for the keepalive time that the client may take to notice.
    assert_eq!(rig.record.running(), 1);
    tokio::time::sleep_until(began + 35 * SECOND).await;
    assert_eq!(
        (rig.record.running(), rig.handle.stats().connections.len()),
        (0, 0)
    );
    heal(&sim);
    echoed(&client, 3, 10).await;
}

#[tokio::test(start_paused = true)]
async fn a_server_that_has_restarted_ends_the_session_at_once() {
    for time in [MINUTE, Duration::ZERO] {
        let (sim, rig, client, _channel) = start(Server::builder(), MINUTE).await;
        let running = begin(&client, hanging(1)).await;
        let server = Server::builder().max_resume_time(time);
        let rig = Rig::start_probe(&sim.address(), server, rig.kill().await).await;
        let began = Instant::now();
        let status = assert_fails(
            running.await.unwrap(),
            Code::Unavailable,
            "does not have the session",
        );
        assert!(status.may_have_run() && began.elapsed() < SECOND);
        echoed(&client, 2, 10).await;
        assert_eq!(rig.record.runs(1), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn limit_a_server_that_allows_no_session_or_has_no_room_gives_the_usual_errors() {
    let servers = [
        Server::builder().max_resume_time(Duration::ZERO),
        Server::builder().max_suspended_sessions(0),
        Server::builder().max_suspended_bytes(10),
    ];
    for server in servers {
        let (sim, rig, client, _channel) = start(server, MINUTE).await;
        echoed(&client, 1, 100).await;
        let running = begin(&client, hanging(2)).await;
        sim.inflict(Side::Passive, Incident::Disconnected);
        let lost = assert_fails(
            running.await.unwrap(),
            Code::Unavailable,
            "the peer disconnected",
        );
        assert!(lost.may_have_run());
        assert_eq!(rig.record.running(), 0);
        echoed(&client, 3, 10).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_suspended_session_keeps_its_place_at_a_full_server_and_does_not_hold_up_its_shutdown() {
    let (sim, rig, client, _channel) = start(Server::builder().max_connections(1), MINUTE).await;
    let running = begin(&client, hanging(1)).await;
    cut_off(&sim).await;
    heal(&sim);
    let refusal = rig.builder().connect().await.unwrap_err();
    assert!(refusal.to_string().contains("busy"), "{refusal}");
    assert!(rig.handle.stats().connections[0].is_suspended);
    echoed(&client, 2, 10).await;
    assert!(!running.is_finished());

    cut_off(&sim).await;
    let (began, record) = (Instant::now(), rig.record.clone());
    rig.shut_down().await;
    settle().await;
    assert!(began.elapsed() < SECOND && record.running() == 0);
}

#[tokio::test(start_paused = true)]
async fn a_suspension_is_no_stall_and_no_wait_for_memory() {
    let sim = Sim::new();
    sim.hardware(|hardware| hardware.bulk = false);
    let server = Server::builder()
        .memory_budget(1 << 20)
        .max_resume_time(10 * MINUTE);
    let rig = Rig::start_with(&sim.address(), server).await;
    let (client, _channel) = connect(rig.builder().slots(3).resume(10 * MINUTE)).await;
    sim.faults(|faults| faults.delay = Some(Duration::from_millis(1)));
    // Some wait for memory, and the last has only begun to arrive.
    let mut calls = Vec::new();
    for (id, len) in (1..).zip([400_000, 400_000, 400_000, 60_000]) {
        calls.push(begin(&client, Request::new(order(id, len))).await);
    }
    sleep(Duration::from_millis(2)).await;
    cut_off(&sim).await;
    assert_eq!((rig.handle.stats().calls, rig.record.runs(4)), (4, 0));
    sleep(3 * MINUTE).await;
    heal(&sim);
    for call in join_all(calls).await {
        call.unwrap().unwrap();
    }
}

/// Returns when a little of it has arrived.
pub(crate) async fn begin_large_attachment(client: &Client, sim: &Sim) -> JoinHandle<()> {
    const SIZE: usize = 24 << 20;
    let mut buffer = BufferPool::global().get(SIZE).unwrap();
    buffer.copy_from_slice(&pattern(7, SIZE));
    sim.faults(|faults| faults.delay = Some(Duration::from_millis(1)));
    let call = begin(client, Request::new(order(1, 10)).with_attachment(buffer)).await;
    sleep(Duration::from_millis(4)).await;
    tokio::spawn(async {
        let attachment = call.await.unwrap().unwrap().take_attachment().unwrap();
        assert!(attachment.receive().await.unwrap()[..] == pattern(7, SIZE));
    })
}

#[tokio::test(start_paused = true)]
async fn an_attachment_goes_on_in_place_on_another_card() {
    let (sims, rig) = serve_on_two().await;
    let cards = Endpoints::new(sims.iter().map(Sim::address)).unwrap();
    let (client, channel) = connect(rig.builder().resolver(cards).resume(MINUTE)).await;
    let call = begin_large_attachment(&client, &sims[0]).await;
    let before = rig.handle.stats().transport;
    assert!(
        (1..12 << 20).contains(&before.direct_bytes) && before.copied_bytes < 1000,
        "{before:?}"
    );
    sims[0].unplug();
    call.await.unwrap();
    let after = channel.stats();
    assert!(after.transport.copied_bytes < 10_000, "{after:?}");
    assert_eq!(after.connections[0].peer.address(), &sims[1].address());
    assert_eq!((after.connections_made, rig.record.runs(1)), (1, 1));
    sims.iter().for_each(Sim::assert_lawful);
}

#[tokio::test(start_paused = true)]
async fn a_link_may_fail_with_frames_unread_and_all_receives_posted() {
    let (sim, _rig, client, _channel) = start(Server::builder(), MINUTE).await;
    // It is not registered, so it goes in many more pieces than can be asked for at once.
    let data = pattern(1, 12 << 20);
    sim.faults(|faults| faults.delay = Some(Duration::from_millis(1)));
    let call = begin(
        &client,
        Request::new(order(1, 10)).with_attachment(data.clone()),
    )
    .await;
    sleep(Duration::from_millis(10)).await;
    sim.faults(|faults| faults.hold_towards = Some(Side::Active));
    sleep(SECOND).await;
    sim.faults(|faults| faults.hold_towards = None);
    sim.inflict(Side::Active, Incident::Disconnected);
    let attachment = call.await.unwrap().unwrap().take_attachment().unwrap();
    assert!(attachment.receive().await.unwrap()[..] == data);
}

#[tokio::test(start_paused = true)]
async fn links_that_break_as_soon_as_they_are_made_are_paced_and_then_given_up() {
    let (sim, _rig, client, channel) = start(Server::builder(), MINUTE).await;
    let (running, began) = (begin(&client, hanging(1)).await, Instant::now());
    while !running.is_finished() {
        sim.inflict(Side::Passive, Incident::Disconnected);
        settle().await;
        channel
            .wait_for(|state| matches!(state, ChannelState::Ready(_)))
            .await;
    }
    assert_fails(running.await.unwrap(), Code::Unavailable, "disconnected");
    let resumptions = channel.stats().transport.resumptions;
    assert!(
        (30..40).contains(&resumptions) && began.elapsed() > MINUTE,
        "{resumptions}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_client_that_keeps_changing_links_does_not_put_a_wait_for_memory_off() {
    let (sim, _rig, client, _channel) =
        start(Server::builder().memory_budget(100_000), MINUTE).await;
    let large = |id| {
        hanging(id).map(|hanging| Order {
            data: pattern(id, 70_000),
            ..hanging
        })
    };
    let (_holders, waiter) = (
        [
            begin(&client, large(1)).await,
            begin(&client, large(3)).await,
        ],
        begin(&client, large(2)).await,
    );
    for _ in 0..4 {
        sleep(8 * SECOND).await;
        sim.inflict(Side::Active, Incident::Disconnected);
    }
    assert!(waiter.is_finished());
    assert_fails(waiter.await.unwrap(), Code::ResourceExhausted, "no room");
}

#[tokio::test(start_paused = true)]
async fn a_session_moves_to_the_fallback_and_back() {
    let ([main, spare], rig) = serve_on_two().await;
    spare.hardware(|hardware| hardware.bulk = false);
    let (client, channel) = connect(rig.builder().fallback(spare.address()).resume(MINUTE)).await;
    let running = begin(&client, hanging(2)).await;
    let call = begin_large_attachment(&client, &main).await;
    main.unplug();
    call.await.unwrap();
    let stats = channel.stats();
    assert_eq!(stats.connections[0].peer.address(), &spare.address());
    assert_eq!(
        (
            stats.fallbacks,
            stats.copies.resumed,
            rig.handle.stats().copies.resumed
        ),
        (1, 1, 1)
    );

    main.plug_in();
    let is_news = |state: &_| !matches!(state, ChannelState::Ready(peer) if *peer.address() == spare.address());
    let state = channel.wait_for(is_news).await;
    assert!(
        matches!(state, ChannelState::Ready(_)),
        "a planned move showed as {state:?}"
    );
    settle().await;
    let copied = channel.stats().transport.copied_bytes;
    begin_large_attachment(&client, &main).await.await.unwrap();
    assert!(channel.stats().transport.copied_bytes < copied + 10_000);
    assert_eq!(
        (
            channel.stats().connections_made,
            spare.resources().queue_pairs
        ),
        (1, 0)
    );
    assert!(!running.is_finished());
}

#[tokio::test(start_paused = true)]
async fn a_fallback_that_is_another_server_does_not_end_the_session() {
    let (sim, spare) = (Sim::new(), Sim::new());
    let (rig, other) = (
        Rig::start(&sim.address()).await,
        Rig::start(&spare.address()).await,
    );
    let (client, _channel) = connect(rig.builder().fallback(&other.address).resume(MINUTE)).await;
    let slow = Order {
        delay_ms: 1000,
        ..order(1, 10)
    };
    let running = begin(&client, Request::new(slow)).await;
    cut_off(&sim).await;
    echoed(&client, 2, 10).await;
    assert_eq!(other.record.runs(2), 1);
    sleep(20 * SECOND).await;
    heal(&sim);
    running.await.unwrap().unwrap();
}

#[tokio::test]
async fn limit_a_time_out_of_range_is_named() {
    let refusal = Channel::builder("mem://nowhere")
        .resume(Duration::ZERO)
        .connect()
        .await;
    assert!(
        refusal
            .unwrap_err()
            .to_string()
            .contains("resume is 0ns, but must be from 10ms")
    );
}
