//! A deadline ends every wait on time, on both sides.

use std::time::Duration;

use futures::future::join_all;
use rdma_rpc::{Address, Channel, Code, Error, Request, RpcService, Server, channel::Resolver};
use rdma_rpc_tests::{
    Client, Rig, assert_fails, echoed, order,
    pb::{Fate, Order, probe_client::ProbeClient},
    settle,
};
use rdma_transport::testing::{Side, Sim};
use tokio::time::Instant;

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
