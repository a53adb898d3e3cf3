//! tower's layers, on both sides.

use std::{
    future::{Ready, ready},
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{TryStreamExt, future::join_all};
use rdma_rpc::{
    Body, Channel, Code, Request, Response, RpcService, Server, Status,
    interceptor::InterceptorLayer, server::Routes,
};
use rdma_rpc_tests::{
    Client, Probe, Rig, assert_fails, echoed, order,
    pb::{Fate, Order, probe_client::ProbeClient, probe_server::ProbeServer},
    settle,
};
use rdma_transport::testing::{Sim, pattern};
use tokio::time::Instant;
use tower::{
    Layer, Service, ServiceBuilder, ServiceExt,
    balance::p2c::Balance,
    buffer::BufferLayer,
    discover::ServiceList,
    layer::util::Identity,
    limit::{ConcurrencyLimit, ConcurrencyLimitLayer},
    load::Constant,
    timeout::TimeoutLayer,
};

async fn behind(layer: impl Layer<Routes, Service: RpcService + Clone>) -> Rig {
    let probe = Probe::default();
    let server = Server::builder()
        .layer(layer)
        .add_service(ProbeServer::new(probe.clone()));
    Rig::serve(server.bind(Sim::new().address()).await.unwrap(), &probe)
}

fn taking(delay_ms: u32, id: u64) -> Order {
    Order {
        delay_ms,
        ..order(id, 1)
    }
}

#[tokio::test(start_paused = true)]
async fn timeout_works_on_either_side() {
    let rig = behind(TimeoutLayer::new(Duration::from_millis(200))).await;
    let (plain, channel) = rig.connect().await;
    let hasty =
        ProbeClient::new(TimeoutLayer::new(Duration::from_millis(100)).layer(channel.clone()));
    assert_fails(
        hasty.run(taking(150, 1)).await,
        Code::DeadlineExceeded,
        "timed out",
    );
    plain.run(taking(150, 2)).await.unwrap();
    assert_fails(
        plain.run(taking(250, 3)).await,
        Code::DeadlineExceeded,
        "timed out",
    );
    rig.assert_idle(&channel).await;
}

#[derive(Clone)]
struct Attempts(usize);

impl tower::retry::Policy<Request<Body>, Response<Body>, Status> for Attempts {
    type Future = Ready<()>;

    fn retry(
        &mut self,
        _: &mut Request<Body>,
        outcome: &mut Result<Response<Body>, Status>,
    ) -> Option<Ready<()>> {
        self.0 -= 1;
        (self.0 > 0
            && outcome
                .as_ref()
                .is_err_and(|status| status.code() == Code::Aborted))
        .then(|| ready(()))
    }

    fn clone_request(&mut self, request: &Request<Body>) -> Option<Request<Body>> {
        request.try_clone()
    }
}

#[tokio::test(start_paused = true)]
async fn retry_sends_a_shared_copy_of_the_request() {
    let rig = behind(Identity::new()).await;
    let client = ProbeClient::new(
        ServiceBuilder::new()
            .retry(Attempts(3))
            .service(rig.connect().await.1),
    );
    let failing = Request::new(Order {
        fate: Fate::Fail.into(),
        ..order(1, 200_000)
    });
    assert_fails(
        client
            .run(failing.with_attachment(pattern(1, 100_000)))
            .await,
        Code::Aborted,
        "",
    );
    echoed(&client, 2, 10).await;
    assert_eq!((rig.record.runs(1), rig.record.runs(2)), (3, 1));
}

#[tokio::test(start_paused = true)]
async fn a_clients_stack_need_not_be_clone() {
    let rig = behind(Identity::new()).await;
    let stack = ServiceBuilder::new()
        .rate_limit(5, Duration::from_secs(1))
        .concurrency_limit(2);
    let client = ProbeClient::new(stack.service(rig.connect().await.1));
    let started = Instant::now();
    let calls = (1..=15).map(async |id| client.clone().run(taking(10, id)).await.unwrap());
    join_all(calls).await;
    assert_eq!((started.elapsed().as_secs(), rig.record.peak()), (2, 2));
}

#[tokio::test(start_paused = true)]
async fn a_servers_rate_limit_holds_across_connections() {
    let rig = behind(
        ServiceBuilder::new()
            .buffer(4)
            .rate_limit(5, Duration::from_secs(1)),
    )
    .await;
    let clients = [rig.connect().await.0, rig.connect().await.0];
    let started = Instant::now();
    join_all((1..=20).map(|id| echoed(&clients[id as usize % 2], id, 1))).await;
    assert_eq!(started.elapsed().as_secs(), 3);
}

#[tokio::test(start_paused = true)]
async fn load_shed_works_on_either_side() {
    let shedding = |limit| ServiceBuilder::new().load_shed().concurrency_limit(limit);
    let rig = behind(shedding(2)).await;
    let (plain, channel) = rig.connect().await;
    let outcomes = join_all((1..=5).map(|id| plain.run(taking(10, id)))).await;
    let shed = |outcome: &&Result<_, Status>| {
        outcome
            .as_ref()
            .is_err_and(|status| status.code() == Code::ResourceExhausted)
    };
    assert_eq!(
        (outcomes.iter().filter(shed).count(), rig.record.peak()),
        (3, 2)
    );

    let client = ProbeClient::new(shedding(1).service(channel));
    let (first, second) =
        tokio::join!(biased; client.run(taking(10, 6)), client.run(taking(10, 7)));
    assert!(
        first.is_ok()
            && !assert_fails(second, Code::ResourceExhausted, "overloaded").may_have_run()
    );
}

#[tokio::test(start_paused = true)]
async fn a_server_that_is_not_ready_holds_calls_back_and_pins_nothing() {
    let rig = behind(
        ServiceBuilder::new()
            .concurrency_limit(3)
            .layer(BufferLayer::new(2)),
    )
    .await;
    let (client, channel) = rig.connect().await;
    let mut idle = Vec::new();
    for id in 100..110 {
        // Each gives up while it waits for the service, and must not keep its place in line.
        let (quitter, _) = rig.connect().await;
        let request = Request::new(order(id, 1)).with_timeout(Duration::from_millis(5));
        let busy = join_all((1..=6).map(|id| client.run(taking(10, id))));
        let (busy, quit) = tokio::join!(biased; busy, quitter.run(request));
        assert!(busy.iter().all(Result::is_ok) && quit.is_err() && rig.record.runs(id) == 0);
        idle.push(quitter);
    }
    let started = Instant::now();
    join_all((1..=30).map(|id| client.run(taking(10, id)))).await;
    assert_eq!((rig.record.peak(), started.elapsed().as_millis()), (3, 100));

    let baseline = channel.stats().transport;
    let mut clones = vec![channel.clone(); 1000];
    for clone in &mut clones {
        clone.ready().await.unwrap();
    }
    assert_eq!(channel.stats().transport, baseline);
    let request = Request::new(Body::from_message(order(1, 1))).with_method("/probe.v1.Probe/Run");
    channel.clone().call(request).await.unwrap();
    drop(clones);
    rig.assert_idle(&channel).await;
}

#[tokio::test(start_paused = true)]
async fn one_service_that_is_not_ready_holds_up_no_other() {
    let (slow, fast) = (Probe::default(), Probe::default());
    let limited = ConcurrencyLimit::new(ProbeServer::new(slow.clone()), 1);
    let to_probe = |request: Request<Body>| request.with_method("/probe.v1.Probe/Run");
    let server = Server::builder()
        .add_named_service("probe.v1.Probe", limited)
        .add_named_service("fast", ProbeServer::new(fast).map_request(to_probe));
    let rig = Rig::serve(server.bind(Sim::new().address()).await.unwrap(), &slow);
    let (client, channel) = rig.connect().await;
    let other = ProbeClient::new(
        channel.map_request(|request: Request<Body>| request.with_method("/fast/Run")),
    );
    let started = Instant::now();
    tokio::join!(
        join_all((1..=5).map(|id| client.run(taking(100, id)))),
        async {
            settle().await;
            echoed(&other, 9, 1).await;
            assert_eq!(started.elapsed().as_millis(), 1);
        }
    );
    assert_eq!((rig.record.peak(), started.elapsed().as_millis()), (1, 500));
}

#[tokio::test(start_paused = true)]
async fn balance_skips_a_stopped_server_until_it_starts() {
    let (first, stopped) = (Rig::start(&Sim::new().address()).await, Sim::new());
    let channels = [first.address.clone(), stopped.address()]
        .map(|address| Constant::new(Channel::builder(address).ready_when_connected().lazy(), 0));
    let client = ProbeClient::new(Balance::new(ServiceList::new::<Request<Body>>(channels)));
    for id in 1..=1000 {
        echoed(&client, id, 1).await;
    }
    let second = Rig::start(&stopped.address()).await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    join_all((1..=1000).map(|id| echoed(&client, id, 1))).await;
    assert!(second.handle.stats().calls > 300 && first.handle.stats().calls > 1300);
}

#[derive(Clone, Debug, PartialEq)]
struct User(String);

#[tokio::test(start_paused = true)]
async fn interceptors_run_in_order_and_before_any_large_data_moves() {
    let authenticate = |mut request: Request<()>| {
        let name = request
            .metadata()
            .get("user")
            .ok_or_else(|| Status::unauthenticated("who?"))?;
        let user = User(name.to_str().unwrap().to_owned());
        request.extensions_mut().insert(user);
        Ok(request)
    };
    let authorise = |request: Request<()>| match &*request.extensions().get::<User>().unwrap().0 {
        "ada" => Ok(request),
        "mallet" => std::panic::resume_unwind(Box::new("as ordered")),
        _ => Err(Status::permission_denied("no")),
    };
    let probe = Probe::default();
    let server = Server::builder()
        .layer(InterceptorLayer::new(authenticate))
        .layer(ConcurrencyLimitLayer::new(1))
        .add_service(ProbeServer::with_interceptor(probe.clone(), authorise));
    let rig = Rig::serve(server.bind(Sim::new().address()).await.unwrap(), &probe);
    let (anonymous, channel) = rig.connect().await;
    let signed = |name: &'static str| {
        Client::with_interceptor(channel.clone(), move |mut request: Request<()>| {
            request.metadata_mut().insert("user", name.into());
            Ok(request)
        })
    };
    let large = || Request::new(order(1, 1 << 20)).with_attachment(pattern(1, 1 << 20));
    assert_fails(anonymous.run(large()).await, Code::Unauthenticated, "who?");
    assert_fails(
        signed("bob").run(large()).await,
        Code::PermissionDenied,
        "no",
    );
    assert_fails(
        signed("mallet").run(large()).await,
        Code::Internal,
        "panicked",
    );
    assert!(channel.stats().transport.copied_bytes < 2000);
    assert_eq!(
        signed("ada")
            .run(large())
            .await
            .unwrap()
            .attachment()
            .unwrap()
            .len(),
        1 << 20
    );
    assert_eq!(channel.stats().connections_made, 1);
}

#[tokio::test(start_paused = true)]
async fn a_layer_sees_how_a_stream_ends() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let observe = |side: &'static str| {
        let seen = seen.clone();
        ServiceBuilder::new().map_response(move |response: Response<Body>| {
            let note = move |end: Result<(), &Status>| {
                seen.lock().unwrap().push((side, end.map_err(Status::code)))
            };
            response.map(|body| body.on_end(note))
        })
    };
    let rig = behind(observe("server")).await;
    let client = ProbeClient::new(observe("client").service(rig.connect().await.1));
    for (fate, end) in [
        (Fate::Succeed, Ok(())),
        (Fate::Fail, Err(Code::Aborted)),
        (Fate::Hang, Err(Code::Cancelled)),
    ] {
        let items = client
            .download(Order {
                count: 2,
                fate: fate.into(),
                ..order(1, 1)
            })
            .await
            .unwrap();
        let read = items.into_inner().try_collect::<Vec<_>>();
        let _ = tokio::time::timeout(Duration::from_secs(1), read).await;
        settle().await;
        let mut ends = std::mem::take(&mut *seen.lock().unwrap());
        ends.sort_by_key(|(side, _)| *side);
        assert_eq!(ends, [("client", end), ("server", end)]);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn one_connections_handlers_run_in_parallel() {
    let meeting = Arc::new(std::sync::Barrier::new(2));
    let block = tower::service_fn(move |request: Request<Body>| {
        let meeting = meeting.clone();
        async move {
            meeting.wait();
            Ok::<_, Status>(Response::new(request.into_inner()))
        }
    });
    let server = Server::builder()
        .fallback_service(block)
        .bind(Sim::new().address())
        .await;
    let rig = Rig::serve(server.unwrap(), &Probe::default());
    let (client, _) = rig.connect().await;
    let both = join_all([echoed(&client, 1, 1), echoed(&client, 2, 1)]);
    assert!(
        tokio::time::timeout(Duration::from_secs(60), both)
            .await
            .is_ok()
    );
}

#[tokio::test(start_paused = true)]
async fn a_call_that_gives_up_leaves_a_shared_limit_to_other_clients() {
    async fn check(rig: &Rig, stack: impl RpcService + Clone) {
        let calls_before = rig.handle.stats().calls;
        let [busy, hasty] = [stack.clone(), stack].map(ProbeClient::new);
        let slow = || {
            busy.run(Order {
                delay_ms: 100,
                ..order(1, 1)
            })
        };
        let within = |millis| Request::new(order(2, 1)).with_timeout(Duration::from_millis(millis));
        // In the second round, the permit is wanted again before it comes.
        for is_asked_again in [false, true] {
            let give_up = async {
                settle().await;
                let (first, second) = tokio::join!(hasty.run(within(10)), hasty.run(within(20)));
                assert!(first.is_err() && second.is_err());
                if is_asked_again {
                    hasty.run(within(1000)).await.unwrap();
                }
            };
            let ((first, second), ()) =
                tokio::join!(async { tokio::join!(slow(), slow()) }, give_up);
            assert!(first.is_ok() && second.is_ok());
            busy.run(within(1000)).await.unwrap();
        }
        assert_eq!(rig.handle.stats().calls - calls_before, 7);
    }

    let rig = Rig::start(&Sim::new().address()).await;
    let limited = async || ConcurrencyLimit::new(rig.connect().await.1, 1);
    let both = async {
        check(&rig, limited().await).await;
        check(&rig, BufferLayer::new(1).layer(limited().await)).await;
    };
    tokio::time::timeout(Duration::from_secs(60), both)
        .await
        .unwrap();
}
