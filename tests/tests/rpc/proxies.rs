//! Calls whose caller does not know their shape, as when a channel is served as a proxy.

use std::time::Duration;

use futures::{SinkExt, TryStreamExt, channel::mpsc};
use prost::Message;
use rdma_rpc::{Channel, Code, Request, Server, raw};
use rdma_rpc_tests::{
    Client, Probe, Rig, as_run, assert_fails, echoed, order,
    pb::{Fate, Order},
};
use rdma_transport::{
    on_every_fabric,
    testing::{Fabric, Sim, pattern},
};
use tokio::time::timeout;

use crate::another_address;

on_every_fabric!(conformance_of_every_shape_through_two_proxies);

const PATIENCE: Duration = Duration::from_secs(5);
/// Around half the window, and the whole of it.
const SIZES: [u32; 7] = [1, 20_000, 40_000, 66_000, 100_000, 131_072, 300_000];

fn download(count: u32, reply_size: u32, fate: Fate) -> Order {
    Order {
        count,
        reply_size,
        fate: fate.into(),
        ..order(1, 0)
    }
}

async fn proxy_of(fabric: &Fabric, onward: Channel) -> Rig {
    let proxy = as_run(Server::builder()).fallback_service(onward);
    Rig::serve(
        proxy.bind(another_address(fabric)).await.unwrap(),
        &Probe::default(),
    )
}

async fn conformance_of_every_shape_through_two_proxies(fabric: Fabric) {
    let backend = Rig::start(&fabric.address()).await;
    let inner = proxy_of(&fabric, backend.connect().await.1).await;
    let outer = proxy_of(&fabric, inner.connect().await.1).await;
    let (client, channel) = outer.connect().await;
    for size in SIZES {
        echoed(&client, 1, size as usize).await;
        take_turns(&client, size as usize).await;
        for count in 0..3 {
            for fate in [Fate::Succeed, Fate::Fail, Fate::Hang] {
                let mut replies = client
                    .download(download(count, size, fate))
                    .await
                    .unwrap()
                    .into_inner();
                for _ in 0..count {
                    let reply = replies.message().await.unwrap().unwrap();
                    assert!(reply.data == pattern(reply.id, size as usize));
                }
                if fate != Fate::Hang {
                    let end = replies.message().await.map_err(drop);
                    assert_eq!(end, (fate == Fate::Succeed).then_some(None).ok_or(()));
                }
            }
        }
    }
    outer.assert_idle(&channel).await;
}

/// Each message waits for the answer to the last, and the first for the headers.
async fn take_turns(client: &Client, len: usize) {
    let (mut orders, queue) = mpsc::unbounded();
    let mut replies = client.chat(queue).await.unwrap().into_inner();
    for id in 1..3 {
        orders.send(order(id, len)).await.unwrap();
        assert!(replies.try_next().await.unwrap() == Some(order(id, len)));
    }
    drop(orders);
    assert!(replies.try_next().await.unwrap().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_proxy_answers_before_a_stream_has_a_message() {
    let fabric = Fabric::Sim(Sim::new());
    let backend = Rig::start(&fabric.address()).await;
    let proxy = proxy_of(&fabric, backend.connect().await.1).await;
    timeout(PATIENCE, take_turns(&proxy.connect().await.0, 1))
        .await
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_stream_in_answer_to_a_unary_call_is_an_error_at_every_size() {
    let rig = Rig::start(&Sim::new().address()).await;
    let client = raw::Client::new(rig.connect().await.1);
    for size in SIZES {
        let request = Request::new(download(2, size, Fate::Hang).encode_to_vec().into());
        let request = request.with_timeout(PATIENCE);
        let outcome = client.unary("/probe.v1.Probe/Download", request).await;
        assert_fails(outcome, Code::Internal, "more than one message");
    }
}
