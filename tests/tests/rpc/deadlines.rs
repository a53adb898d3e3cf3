//! A deadline ends every wait on time, on both sides.

use std::time::Duration;

use futures::future::join_all;
use rdma_rpc::{
    Address, Body, Channel, Code, Error, Request, Response, RpcService, Server, Status,
    channel::Resolver, interceptor::InterceptedService, raw,
};
use rdma_rpc_tests::{
    Client, Probe, Rig, assert_fails, echoed, order,
    pb::{Fate, Order, probe_client::ProbeClient, probe_server::ProbeServer},
    settle,
};
use rdma_transport::testing::{Side, Sim};
use tokio::time::Instant;
use tower::{ServiceExt, util::MapRequestLayer};

/// Returns whether the call may have run.
async fn expires_on_time<T: RpcService>(client: &ProbeClient<T>, order: Order) -> bool {
    let started = Instant::now();
    let outcome = client
        .run(Request::new(order).with_timeout(Duration::from_millis(100)))
        .await;
    assert_eq!(started.elapsed().as_millis(), 100);
    assert_fails(outcome, Code::DeadlineExceeded, "deadline").may_have_run()
}

struct Silent;

impl Resolver for Silent {
    async fn resolve(&self, _: &Address) -> Result<Vec<Address>, Error> {
        std::future::pending().await
    }
}

#[tokio::test(start_paused = true)]
async fn while_resolving_connecting_or_waiting_for_readiness() {
    let sim = Sim::new();
    sim.faults(|faults| faults.ignore_requests = true);
    let builder = Channel::builder(sim.address());
    for builder in [builder.clone().resolver(Silent), builder.clone()] {
        assert!(!expires_on_time(&Client::new(builder.lazy()), order(1, 1)).await);
    }
    let never_ready = tower::limit::ConcurrencyLimit::new(builder.lazy(), 0);
    assert!(!expires_on_time(&ProbeClient::new(never_ready), order(1, 1)).await);
}

#[tokio::test(start_paused = true)]
async fn while_waiting_for_credits_or_send_slots_and_then_it_is_never_sent() {
    for short_of_credits in [true, false] {
        let sim = Sim::new();
        let rig = Rig::start(&sim.address()).await;
        let (client, channel) = rig.connect().await;
        sim.limit_locked_memory(if short_of_credits {
            usize::MAX
        } else {
            sim.registered_bytes()
        });
        sim.faults(|faults| match short_of_credits {
            true => faults.hold_towards = Some(Side::Passive),
            false => faults.hold_send_completions = true,
        });
        let blockers = join_all((10..40).map(|id| echoed(&client, id, 8000)));
        tokio::join!(blockers, async {
            settle().await;
            assert!(!expires_on_time(&client, order(1, 8000)).await);
            sim.faults(|faults| {
                (faults.hold_towards, faults.hold_send_completions) = (None, false)
            });
        });
        rig.assert_idle(&channel).await;
        assert_eq!(rig.record.runs(1), 0);
        assert!(!short_of_credits || channel.stats().transport.credit_stalls > 0);
    }
}

#[tokio::test(start_paused = true)]
async fn while_waiting_for_a_place_or_for_the_handler() {
    let sim = Sim::new();
    let rig = Rig::start_with(&sim.address(), Server::builder().max_calls(1)).await;
    let (client, channel) = rig.connect().await;
    let slow = client.run(Order {
        delay_ms: 500,
        ..order(1, 1)
    });
    let (slow, queued) = tokio::join!(biased; slow, expires_on_time(&client, order(2, 1)));
    assert!(slow.is_ok() && !queued);
    assert!(
        expires_on_time(
            &client,
            Order {
                fate: Fate::Hang.into(),
                ..order(3, 1)
            }
        )
        .await
    );
    let expired = client
        .run(Request::new(order(4, 1)).with_timeout(Duration::ZERO))
        .await;
    assert!(!assert_fails(expired, Code::DeadlineExceeded, "").may_have_run());
    rig.assert_idle(&channel).await;
    assert_eq!(
        (1..=4).map(|id| rig.record.runs(id)).collect::<Vec<_>>(),
        [1, 0, 1, 0]
    );
}

#[tokio::test(start_paused = true)]
async fn the_server_keeps_the_deadline_when_the_cancel_cannot_reach_it() {
    let sim = Sim::new();
    let rig = Rig::start(&sim.address()).await;
    let (client, _) = rig.connect().await;
    tokio::join!(
        expires_on_time(
            &client,
            Order {
                fate: Fate::Hang.into(),
                ..order(1, 1)
            }
        ),
        async {
            settle().await;
            assert_eq!(rig.record.running(), 1);
            sim.faults(|faults| faults.partition = true);
        }
    );
    settle().await;
    assert_eq!(rig.record.running(), 0);
}

fn with_timeout(millis: u64) -> impl Fn(Request<()>) -> Result<Request<()>, Status> + Clone {
    move |_| Ok(Request::new(()).with_timeout(Duration::from_millis(millis)))
}

#[tokio::test(start_paused = true)]
async fn a_servers_layer_can_shorten_the_deadline_but_not_extend_it() {
    let endless = Order {
        fate: Fate::Hang.into(),
        ..order(1, 1)
    };
    for (millis, ends_after) in [(0, 0), (30, 30), (900, 100)] {
        let probe = Probe::default();
        let service = || ProbeServer::new(probe.clone());
        let set = move |request: Request<Body>| request.with_timeout(Duration::from_millis(millis));
        let address = || Sim::new().address();
        let whole_server = Server::builder()
            .layer(MapRequestLayer::new(set))
            .add_service(service());
        let one_service =
            Server::builder().add_named_service("probe.v1.Probe", service().map_request(set));
        let intercepted =
            Server::builder().add_service(InterceptedService::new(service(), with_timeout(millis)));
        let rigs = [
            Rig::serve(whole_server.bind(address()).await.unwrap(), &probe),
            Rig::serve(one_service.bind(address()).await.unwrap(), &probe),
            Rig::serve(intercepted.bind(address()).await.unwrap(), &probe),
        ];
        for rig in rigs {
            let ((client, channel), started) = (rig.connect().await, Instant::now());
            let request = Request::new(endless.clone()).with_timeout(Duration::from_millis(100));
            assert_fails(
                client.run(request).await,
                Code::DeadlineExceeded,
                "deadline",
            );
            assert_eq!(started.elapsed().as_millis(), ends_after);
            rig.assert_idle(&channel).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_deadline_for_a_request_that_is_sent_on_does_not_cut_its_handler_off() {
    let nowhere = Channel::builder(Sim::new().address()).lazy();
    let onward = raw::Client::new(InterceptedService::new(nowhere, with_timeout(10)));
    let proxy = tower::service_fn(move |request: Request<Body>| {
        let outcome = onward.call(request.with_timeout(Duration::from_millis(20)));
        async {
            assert_fails(outcome.await, Code::DeadlineExceeded, "");
            tokio::time::sleep(Duration::from_secs(1)).await;
            Ok::<_, Status>(Response::new(Body::from_message(order(5, 5))))
        }
    });
    let server = Server::builder()
        .fallback_service(proxy)
        .bind(Sim::new().address());
    let rig = Rig::serve(server.await.unwrap(), &Probe::default());
    let reply = rig.connect().await.0.run(order(1, 1)).await;
    assert_eq!(reply.unwrap().into_inner(), order(5, 5));
}
