//! Calls that only some of a channel's servers may take.

use std::time::Duration;

use futures::{future::join_all, stream};
use rdma_rpc::{
    Address, Channel, Code, Request, Server,
    channel::{Endpoints, Ring, Route},
};
use rdma_rpc_tests::{
    Client, Mood, Node, Probe, Rig, assert_fails, balancing, order,
    pb::{Fate, Order, probe_client::ProbeClient},
    settle,
};
use rdma_transport::{
    on_every_fabric,
    testing::{Fabric, Sim},
};
use tokio::time::{Instant, sleep};

use crate::another_address;

on_every_fabric!(each_key_and_each_replica_goes_to_its_server);

fn ring_of(nodes: &[Node]) -> Ring {
    Ring::new(nodes.iter().map(Node::address)).unwrap()
}

/// Puts the nodes in the order of `key`'s replicas.
fn in_order_of<const N: usize>(key: &str, mut nodes: [Node; N]) -> [Node; N] {
    let ring = ring_of(&nodes);
    nodes.sort_by_key(|node| ring.replicas(key).position(|it| it == node.address()));
    nodes
}

fn routed(route: Route) -> Request<Order> {
    Request::new(order(0, 1)).with_route(route)
}

async fn server_of(client: &Client, route: Route) -> Address {
    let response = client.run(routed(route)).await.unwrap();
    response.server().unwrap().clone()
}

async fn each_key_and_each_replica_goes_to_its_server(fabric: Fabric) {
    let start = async |_| {
        Node::start(
            &another_address(&fabric),
            Server::builder(),
            Probe::default(),
        )
        .await
    };
    let nodes = join_all((0..3).map(start)).await;
    let ring = ring_of(&nodes);
    // Lazy, so that the first calls come while some servers are up and others not yet.
    let endpoints = Endpoints::new(nodes.iter().map(Node::address)).unwrap();
    let client = Client::new(Channel::balance(endpoints).connections(2).lazy());
    let check = async |id: u64| {
        let (key, replica) = (id.to_be_bytes(), id as usize % 3);
        let request = Request::new(order(id, [1, 30_000, 200_000][id as usize / 3 % 3]));
        let response = client
            .run(request.with_route(Route::key(key).replica(replica)))
            .await;
        let wanted = ring.replicas(key).nth(replica);
        assert_eq!(response.unwrap().server(), wanted);
        for node in &nodes {
            assert_eq!(
                node.rig.record.runs(id),
                usize::from(Some(node.address()) == wanted)
            );
        }
    };
    join_all((1..=36).map(check)).await;
    for node in &nodes {
        assert_eq!(
            &server_of(&client, Route::server(node.address().clone())).await,
            node.address()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_whose_owner_is_down_waits_fails_or_goes_on_as_its_caller_says() {
    let nodes = in_order_of("key", Node::several().await);
    let (client, _) = balancing(&nodes, |it| it).await;
    let [owner, next, last] = nodes;
    let (address, key) = (owner.address().clone(), || Route::key("key"));
    let probe = owner.rig.kill().await;
    settle().await;

    let began = Instant::now();
    let failure = assert_fails(
        client.run(routed(key().fail_fast())).await,
        Code::Unavailable,
        "not connected",
    );
    assert_eq!(
        (failure.server(), failure.may_have_run()),
        (Some(&address), false)
    );
    assert_eq!(&server_of(&client, key().or_next(1)).await, next.address());
    assert_eq!(began.elapsed(), Duration::ZERO);
    let late = client
        .run(routed(key()).with_timeout(Duration::from_secs(1)))
        .await;
    assert_eq!(
        assert_fails(late, Code::DeadlineExceeded, "listen").server(),
        Some(&address)
    );
    assert_fails(
        client.run(routed(key())).await,
        Code::Unavailable,
        "no connection within 10s",
    );
    assert_eq!((next.calls(), last.calls()), (1, 0));

    next.rig.kill().await;
    settle().await;
    assert_fails(
        client.run(routed(key().or_next(1).fail_fast())).await,
        Code::Unavailable,
        "not connected",
    );
    assert_eq!(
        &server_of(&client, key().or_next(usize::MAX)).await,
        last.address()
    );
    let waiting = join_all([key(), key().or_next(1)].map(|it| server_of(&client, it)));
    let (servers, _owner) = tokio::join!(waiting, async {
        sleep(Duration::from_secs(1)).await;
        Rig::start_probe(&address, Server::builder(), probe).await
    });
    assert_eq!(servers, [address.clone(), address]);
}

#[tokio::test(start_paused = true)]
async fn a_new_owner_is_passed_over_only_when_it_has_had_its_second() {
    let (silent, [other]) = (Sim::new(), Node::several().await);
    silent.faults(|faults| faults.ignore_requests = true);
    let list = [silent.address(), other.address().clone()];
    let ring = Ring::new(&list).unwrap();
    let key = (0..=u8::MAX).find(|key| ring.replicas([*key]).next() == Some(&list[0]));
    let client = Client::new(Channel::balance(Endpoints::new(&list).unwrap()).lazy());
    let began = Instant::now();
    assert_eq!(
        server_of(&client, Route::key([key.unwrap()]).or_next(1)).await,
        list[1]
    );
    assert_eq!(began.elapsed(), Duration::from_secs(1));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_follows_a_change_of_the_list_goes_by_the_new_one() {
    let [owner, other] = in_order_of("key", Node::several().await);
    let endpoints = Endpoints::new([other.address()]).unwrap();
    let client = Client::new(Channel::balance(endpoints.clone()).connect().await.unwrap());
    let began = Instant::now();
    for _ in 0..2 {
        endpoints.set([other.address(), owner.address()]).unwrap();
        assert_eq!(
            &server_of(&client, Route::key("key")).await,
            owner.address()
        );
        endpoints.set([other.address()]).unwrap();
        assert_eq!(
            &server_of(&client, Route::key("key")).await,
            other.address()
        );
        endpoints.set([owner.address()]).unwrap();
        endpoints.set([other.address()]).unwrap();
        assert_eq!(
            &server_of(&client, Route::key("key")).await,
            other.address()
        );
    }
    assert_eq!(began.elapsed(), Duration::ZERO);

    // So does one that is waiting for an owner who then leaves it.
    endpoints.set([other.address(), owner.address()]).unwrap();
    owner.rig.kill().await;
    let (server, ()) = tokio::join!(server_of(&client, Route::key("key")), async {
        sleep(Duration::from_secs(1)).await;
        endpoints.set([other.address()]).unwrap();
    });
    assert_eq!(
        (&server, began.elapsed()),
        (other.address(), Duration::from_secs(1))
    );
}

#[tokio::test(start_paused = true)]
async fn a_route_that_no_server_fits_says_why() {
    let nodes: [_; 2] = Node::several().await;
    let (client, channel) = balancing(&nodes, |it| it).await;
    let beyond = client.run(routed(Route::key("key").replica(2))).await;
    assert_fails(
        beyond,
        Code::FailedPrecondition,
        "replica 2, counted from 0, and the channel has 2",
    );
    let stranger = Route::server("mem://stranger".parse().unwrap());
    assert_fails(
        client.run(routed(stranger)).await,
        Code::Unavailable,
        "mem://stranger is not among",
    );
    let unbalanced = nodes[0]
        .rig
        .connect()
        .await
        .0
        .run(routed(Route::key("key")))
        .await;
    assert!(!assert_fails(unbalanced, Code::FailedPrecondition, "balances").may_have_run());
    let empty = Client::new(Channel::balance(Endpoints::new([""; 0]).unwrap()).lazy());
    assert_fails(
        empty.run(routed(Route::key("key").fail_fast())).await,
        Code::Unavailable,
        "no server",
    );
    channel.close();
    assert_fails(
        client.run(routed(Route::key("key"))).await,
        Code::Unavailable,
        "was closed",
    );
    assert_eq!(nodes.each_ref().map(Node::calls), [0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_key_never_goes_to_the_fallback_or_leaves_an_ejected_owner() {
    let (nodes, [spare]) = (
        in_order_of("key", Node::several::<2>().await),
        Node::several().await,
    );
    let (client, channel) = balancing(&nodes, |it| it.fallback(spare.address())).await;
    nodes[0].set(Mood::failing(Code::Unavailable));
    while channel.stats().ejections == 0 {
        let _ = client.run(order(0, 1)).await;
    }
    nodes[0].set(Mood::default());
    assert_eq!(
        &server_of(&client, Route::key("key")).await,
        nodes[0].address()
    );
    assert_eq!(
        &server_of(&client, Route::key("key").or_next(1)).await,
        nodes[1].address()
    );

    drop(nodes);
    sleep(Duration::from_secs(2)).await;
    assert_eq!(
        client.run(order(0, 1)).await.unwrap().server(),
        Some(spare.address())
    );
    let keyed = client.run(routed(Route::key("key").or_next(9))).await;
    assert_fails(keyed, Code::Unavailable, "no connection within");
}

#[tokio::test(start_paused = true)]
async fn streams_layers_and_failures_keep_their_route_and_name_their_server() {
    let nodes = in_order_of("key", Node::several::<3>().await);
    let (client, channel) = balancing(&nodes, |it| it).await;
    let owner = Some(nodes[0].address());
    let afresh = ProbeClient::with_interceptor(channel, |_| Ok(Request::new(())));
    for _ in 0..10 {
        assert_eq!(
            afresh
                .run(routed(Route::key("key")))
                .await
                .unwrap()
                .server(),
            owner
        );
        let upload = Request::new(stream::iter([order(0, 1)])).with_key("key");
        assert_eq!(client.upload(upload).await.unwrap().server(), owner);
    }
    let keyed = |order| Request::new(order).with_key("key");
    let failing = Order {
        fate: Fate::Fail.into(),
        count: 2,
        ..order(0, 1)
    };
    assert_eq!(
        client
            .run(keyed(failing.clone()))
            .await
            .unwrap_err()
            .server(),
        owner
    );
    let mut items = client.download(keyed(failing)).await.unwrap();
    assert_eq!(items.server(), owner);
    assert_eq!(
        items.get_mut().trailers().await.unwrap_err().server(),
        owner
    );

    let bulky = Order {
        attachment_size: 1 << 20,
        ..order(0, 1)
    };
    let attachment = client
        .run(keyed(bulky))
        .await
        .unwrap()
        .take_attachment()
        .unwrap();
    let owner = owner.cloned();
    drop(nodes);
    assert_eq!(
        attachment.receive().await.unwrap_err().server(),
        owner.as_ref()
    );
}

#[tokio::test(start_paused = true)]
async fn a_call_without_a_deadline_waits_for_its_owners_session() {
    let (sim, [other]) = (Sim::new(), Node::several().await);
    let nodes = [
        Node::start(&sim.address(), Server::builder(), Probe::default()).await,
        other,
    ];
    let (client, _) = balancing(&nodes, |it| it.resume(Duration::from_secs(60))).await;
    sim.faults(|faults| faults.partition = true);
    sleep(Duration::from_secs(20)).await;
    let (server, ()) = tokio::join!(server_of(&client, Route::server(sim.address())), async {
        sleep(Duration::from_secs(25)).await;
        sim.faults(|faults| faults.partition = false);
    });
    assert_eq!(server, sim.address());
}
