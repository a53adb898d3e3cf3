//! A server's health follows its listeners, and a channel can follow that.

use std::time::Duration;

use rdma_rpc::{
    Address, Channel, Code, ErrorKind, Request, Server, Status,
    channel::{Endpoints, Route},
    health::{
        ServingStatus, health_reporter,
        pb::{
            HealthCheckRequest, HealthListRequest, health_check_response::ServingStatus as Wire,
            health_client::HealthClient,
        },
    },
    interceptor::{InterceptedService, InterceptorLayer},
    server::{ListenerState, ListenerStatus},
};
use rdma_rpc_tests::{
    Client, Node, Probe, Rig, assert_fails, balancing, echoed, order,
    pb::probe_server::ProbeServer, settle,
};
use rdma_transport::testing::{Sim, eventually};
use tokio::time::{Instant, sleep};

const SECOND: Duration = Duration::from_secs(1);

async fn serve(server: Server, addresses: &[Address]) -> Rig {
    let health = InterceptedService::new(health_reporter().1, Ok::<Request<()>, Status>);
    let server = server
        .add_service(health)
        .add_service(ProbeServer::new(Probe::default()));
    Rig::serve(server.bind_all(addresses).await.unwrap(), &Probe::default())
}

async fn health_at(address: &Address) -> Wire {
    let client = HealthClient::connect(address).await.unwrap();
    let status = client
        .check(HealthCheckRequest::default())
        .await
        .unwrap()
        .get_ref()
        .status();
    let listed = client
        .list(HealthListRequest {})
        .await
        .unwrap()
        .into_inner()
        .statuses;
    assert_eq!(listed[""].status(), status);
    status
}

fn states(listeners: &[ListenerStatus]) -> String {
    let letter = |it: &ListenerStatus| match it.state {
        ListenerState::Listening => 'L',
        ListenerState::Down(_) => 'D',
        _ => 'C',
    };
    listeners.iter().map(letter).collect()
}

#[tokio::test(start_paused = true)]
async fn health_says_not_serving_while_a_card_is_gone_and_at_shutdown() {
    let (card, probes) = (Sim::new(), Sim::new().address());
    let rig = serve(Server::builder(), &[card.address(), probes.clone()]).await;
    let client = HealthClient::connect(&probes).await.unwrap();
    let mut watch = client
        .watch(HealthCheckRequest::default())
        .await
        .unwrap()
        .into_inner();
    let mut next = async || watch.message().await.unwrap().map(|it| it.status());
    assert_eq!(
        (next().await, &*states(&rig.handle.listeners())),
        (Some(Wire::Serving), "LL")
    );
    card.unplug();
    assert_eq!(
        (next().await, &*states(&rig.handle.listeners())),
        (Some(Wire::NotServing), "DL")
    );
    assert_eq!(health_at(&probes).await, Wire::NotServing);
    card.plug_in();
    rig.handle.wait_for_listeners(|it| states(it) == "LL").await;
    assert_eq!(
        (next().await, health_at(&probes).await),
        (Some(Wire::Serving), Wire::Serving)
    );

    // The watch ends, and so does not use up the time of grace.
    let (began, handle) = (Instant::now(), rig.handle.clone());
    rig.shut_down().await;
    assert_eq!([next().await, next().await], [Some(Wire::NotServing), None]);
    assert!(began.elapsed() < SECOND);
    assert_eq!(states(&handle.wait_for_listeners(|_| false).await), "CC");
}

#[tokio::test(start_paused = true)]
async fn health_can_ignore_the_listeners() {
    let (card, probes) = (Sim::new(), Sim::new().address());
    let rig = serve(
        Server::builder().health_ignores_listeners(),
        &[card.address(), probes.clone()],
    )
    .await;
    card.unplug();
    rig.handle.wait_for_listeners(|it| states(it) == "DL").await;
    assert_eq!(health_at(&probes).await, Wire::Serving);
}

#[tokio::test(start_paused = true)]
async fn an_optional_address_is_taken_up_when_its_card_comes() {
    let (card, main) = (Sim::new(), Sim::new().address());
    card.unplug();
    let optional = || Server::builder().optional_address(card.address());
    assert_eq!(
        optional().bind_all([""; 0]).await.unwrap_err().kind(),
        ErrorKind::NoDevice
    );
    let rig = serve(optional(), std::slice::from_ref(&main)).await;
    let listeners = rig.handle.listeners();
    assert!(
        matches!(&listeners[1].state, ListenerState::Down(why) if why.kind() == ErrorKind::NoDevice)
    );
    assert!(listeners[1].is_optional && health_at(&main).await == Wire::Serving);

    card.plug_in();
    echoed(&Client::new(Channel::builder(card.address()).lazy()), 1, 1).await;
    assert_eq!(states(&rig.handle.listeners()), "LL");
    let taken = optional().bind(Sim::new().address()).await;
    assert_eq!(taken.unwrap_err().kind(), ErrorKind::AddressInUse);
    let malformed = Server::builder()
        .optional_address("rdma:/x")
        .bind(Sim::new().address());
    assert!(
        malformed
            .await
            .unwrap_err()
            .to_string()
            .contains("malformed")
    );
    card.unplug();
    rig.handle.wait_for_listeners(|it| states(it) == "LD").await;
    assert_eq!(health_at(&main).await, Wire::Serving);
}

#[tokio::test(start_paused = true)]
async fn a_channel_that_follows_health_uses_only_servers_that_are_serving() {
    let nodes: [_; 2] = Node::several().await;
    let set = |index: usize, status| nodes[index].health.set_service_status("store", status);
    let servers = async |client: &Client| {
        settle().await;
        let mut used = [false; 2];
        for _ in 0..40 {
            let response = client.run(order(0, 1)).await.unwrap();
            used[usize::from(response.server() == Some(nodes[1].address()))] = true;
        }
        used
    };
    set(0, ServingStatus::Serving);
    let (client, _) = balancing(&nodes, |it| it.follow_health("store")).await;
    assert_eq!(
        servers(&client).await,
        [true, false],
        "the second does not know the name"
    );
    set(1, ServingStatus::Serving);
    assert_eq!(servers(&client).await, [true, true]);
    set(0, ServingStatus::NotServing);
    assert_eq!(servers(&client).await, [false, true]);
    let first =
        Request::new(order(0, 1)).with_route(Route::server(nodes[0].address().clone()).fail_fast());
    assert_fails(
        client.run(first).await,
        Code::Unavailable,
        r#"says NOT_SERVING for "store""#,
    );
    assert_eq!(
        servers(&balancing(&nodes, |it| it).await.0).await,
        [true, true]
    );

    set(1, ServingStatus::NotServing);
    settle().await;
    tokio::join!(echoed(&client, 1, 1), async {
        sleep(SECOND).await;
        set(0, ServingStatus::Serving);
    });
    drop(client);
    let are_closed = || {
        nodes
            .iter()
            .all(|it| it.rig.handle.stats().connections.is_empty())
    };
    eventually(
        "a dropped channel leaves even a server that is not serving",
        are_closed,
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_server_without_health_counts_as_serving_and_one_that_refuses_the_watch_does_not() {
    let following =
        |rig: &Rig| Channel::balance(Endpoints::new([&rig.address]).unwrap()).follow_health("");
    let bare = Rig::start(&Sim::new().address()).await;
    echoed(
        &Client::new(following(&bare).connect().await.unwrap()),
        1,
        1,
    )
    .await;

    let guarded = Server::builder().layer(InterceptorLayer::new(|_| {
        Err(Status::unauthenticated("no token"))
    }));
    let guarded = guarded
        .add_service(health_reporter().1)
        .bind(Sim::new().address());
    let guarded = Rig::serve(guarded.await.unwrap(), &Probe::default());
    let error = following(&guarded).connect().await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unhealthy && error.to_string().contains("no token"),
        "{error}"
    );

    let (channel, before) = (following(&guarded).lazy(), guarded.handle.stats().calls);
    let _ = tokio::time::timeout(60 * SECOND, channel.wait_for(|_| false)).await;
    assert!(
        (5..40).contains(&(guarded.handle.stats().calls - before)),
        "it asks again, with backoff"
    );
}
