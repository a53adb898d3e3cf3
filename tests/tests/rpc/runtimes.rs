//! A wait ends, whatever becomes of the runtime that its connection is on.

use std::{
    sync::mpsc,
    time::{Duration, Instant},
};

use rdma_rpc::{Code, Request, Status};
use rdma_rpc_tests::{
    Client, Rig, assert_fails, echoed, order,
    pb::{Fate, Order},
};
use rdma_transport::testing::Sim;
use tokio::runtime::{Builder, Runtime};

/// A server that runs, and a client whose runtime runs only within `block_on`.
fn setting() -> (Runtime, Rig, Runtime, Client) {
    let server = Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .unwrap();
    let rig = server.block_on(Rig::start(&Sim::new().address()));
    let owner = Builder::new_current_thread().enable_all().build().unwrap();
    let (client, _) = owner.block_on(rig.connect());
    (server, rig, owner, client)
}

type Wait = futures::future::BoxFuture<'static, Result<(), Status>>;

/// Each kind of wait, begun on `owner` as far as it has to be.
fn waits(owner: &Runtime, client: &Client, timeout: Duration) -> Vec<Wait> {
    let request = move |order| Request::new(order).with_timeout(timeout);
    let endless = Order {
        fate: Fate::Hang.into(),
        ..Order::default()
    };
    let with_attachment = Order {
        attachment_size: 1 << 20,
        ..Order::default()
    };
    let mut stream = owner
        .block_on(client.download(request(endless)))
        .unwrap()
        .into_inner();
    let mut reply = owner
        .block_on(client.run(request(with_attachment)))
        .unwrap();
    let (caller, uploader) = (client.clone(), client.clone());
    let upload = Request::new(futures::stream::iter([order(1, 1)])).with_timeout(timeout);
    vec![
        Box::pin(async move { caller.run(request(order(1, 1))).await.map(drop) }),
        Box::pin(async move { stream.message().await.map(drop) }),
        Box::pin(async move { reply.take_attachment().unwrap().receive().await.map(drop) }),
        Box::pin(async move { uploader.upload(upload).await.map(drop) }),
    ]
}

/// Waits on a runtime that has not even timers.
fn finish_elsewhere(waits: Vec<Wait>) -> Vec<Result<(), Status>> {
    let (done, outcomes) = mpsc::channel();
    std::thread::spawn(move || {
        let runtime = Builder::new_current_thread().build().unwrap();
        done.send(runtime.block_on(futures::future::join_all(waits)))
    });
    outcomes
        .recv_timeout(Duration::from_secs(60))
        .expect("a wait never ended")
}

#[test]
fn a_deadline_fires_while_the_channels_runtime_stands_still() {
    let (_server, _rig, owner, client) = setting();
    let (started, timeout) = (Instant::now(), Duration::from_secs(2));
    for outcome in finish_elsewhere(waits(&owner, &client, timeout)) {
        assert_fails(outcome, Code::DeadlineExceeded, "deadline");
    }
    assert!(started.elapsed() >= timeout);
    owner.block_on(echoed(&client, 2, 10));
}

#[test]
fn with_no_deadline_a_wait_ends_by_naming_the_runtime() {
    let (_server, _rig, owner, client) = setting();
    for outcome in finish_elsewhere(waits(&owner, &client, Duration::MAX)) {
        assert_fails(outcome, Code::Unavailable, "has not been driven");
    }
}

#[test]
fn a_long_wait_goes_on_while_the_channels_runtime_is_driven() {
    let (server, rig, ..) = setting();
    let (client, _) = server.block_on(rig.connect());
    let slow = Order {
        delay_ms: 17_000,
        ..Order::default()
    };
    let wait = Box::pin(async move { client.run(slow).await.map(drop) });
    finish_elsewhere(vec![wait]).remove(0).unwrap();
}

#[test]
fn every_wait_ends_when_the_channels_runtime_is_dropped() {
    let (_server, _rig, owner, client) = setting();
    let waits = waits(&owner, &client, Duration::MAX);
    drop(owner);
    // These calls look for another connection, which takes the caller's timers.
    let runtime = Builder::new_current_thread().enable_time().build().unwrap();
    for outcome in runtime.block_on(futures::future::join_all(waits)) {
        assert_fails(outcome, Code::Unavailable, "");
    }
}
