//! A wait ends, whatever becomes of the runtime that its connection is on.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, mpsc},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use futures::future::{Either, poll_immediate, select};
use rdma_rpc::{Body, Channel, Code, Request, Status, channel::ChannelBuilder};
use rdma_rpc_tests::{
    Client, Rig, assert_fails, echoed, order,
    pb::{Fate, Order, probe_client::ProbeClient},
};
use rdma_transport::testing::Sim;
use tokio::runtime::{Builder, Runtime};
use tower::{ServiceExt, limit::ConcurrencyLimit};

/// A server that runs, and a client whose runtime runs only within `block_on`.
fn setting(change: fn(ChannelBuilder) -> ChannelBuilder) -> (Runtime, Rig, Runtime, Client) {
    let server = Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .unwrap();
    let rig = server.block_on(Rig::start(&Sim::new().address()));
    let owner = Builder::new_current_thread().enable_all().build().unwrap();
    let client = Client::new(owner.block_on(change(rig.builder()).connect()).unwrap());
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
fn calls_and_deadlines_go_on_while_the_channels_runtime_stands_still() {
    let (_server, _rig, owner, client) = setting(|it| it);
    let mut outcomes = finish_elsewhere(waits(&owner, &client, Duration::from_secs(5)));
    assert_fails(outcomes.remove(1), Code::DeadlineExceeded, "deadline");
    outcomes.into_iter().for_each(Result::unwrap);
}

#[test]
fn a_deadline_fires_on_a_channel_that_is_silent_in_a_standstill() {
    let (_server, _rig, owner, client) = setting(ChannelBuilder::silent_in_standstill);
    let (started, timeout) = (Instant::now(), Duration::from_secs(4));
    for outcome in finish_elsewhere(waits(&owner, &client, timeout)) {
        assert_fails(outcome, Code::DeadlineExceeded, "deadline");
    }
    assert!(started.elapsed() >= timeout);
    owner.block_on(echoed(&client, 2, 10));
}

#[test]
fn with_no_deadline_a_wait_ends_by_naming_the_runtime() {
    let (_server, _rig, owner, client) = setting(ChannelBuilder::silent_in_standstill);
    for outcome in finish_elsewhere(waits(&owner, &client, Duration::MAX)) {
        assert_fails(outcome, Code::Unavailable, "has not been driven");
    }
}

#[test]
fn a_long_wait_goes_on_while_the_channels_runtime_is_driven() {
    let (server, rig, ..) = setting(|it| it);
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
    let (_server, _rig, owner, client) = setting(|it| it);
    let waits = waits(&owner, &client, Duration::MAX);
    drop(owner);
    // The calls that had not begun connect again, on the caller's runtime.
    let runtime = Builder::new_current_thread().enable_time().build().unwrap();
    let outcomes = runtime.block_on(futures::future::join_all(waits));
    let [call, stream, attachment, upload] = outcomes.try_into().unwrap();
    assert_fails(stream, Code::Unavailable, "");
    assert_fails(attachment, Code::Unavailable, "");
    call.and(upload).unwrap();
}

#[test]
fn a_channel_goes_on_with_each_runtime_that_calls_it() {
    let (_server, rig, ..) = setting(|it| it);
    let channel = rig.builder().lazy();
    let client = Client::new(channel.clone());
    for id in 1..=3 {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(echoed(&client, id, 10));
    }
    assert_eq!(channel.stats().connections_made, 3);
}

/// Waits with no runtime at all.
fn block_on<T>(wait: impl Future<Output = T>) -> T {
    struct Unpark(std::thread::Thread);
    impl std::task::Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut wait) = (Arc::new(Unpark(std::thread::current())).into(), pin!(wait));
    loop {
        match wait.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => std::thread::park(),
        }
    }
}

#[test]
fn outside_tokio_a_first_call_uses_the_builders_runtime_or_says_that_it_has_none() {
    let (server, rig, ..) = setting(|it| it);
    let client = Client::new(rig.builder().lazy());
    let status = assert_fails(
        block_on(client.run(order(1, 1))),
        Code::Unavailable,
        "no tokio runtime",
    );
    assert!(!status.may_have_run());

    let client = Client::new(rig.builder().runtime(server.handle().clone()).lazy());
    block_on(echoed(&client, 2, 10));
    block_on(client.upload(futures::stream::iter([order(3, 1)]))).unwrap();

    let nowhere = Channel::builder(Sim::new().address()).runtime(server.handle().clone());
    let request = Request::new(order(4, 1)).with_timeout(Duration::from_millis(50));
    let outcome = block_on(Client::new(nowhere.lazy()).run(request));
    assert_fails(outcome, Code::DeadlineExceeded, "no connection");

    let ended = Builder::new_current_thread()
        .build()
        .unwrap()
        .handle()
        .clone();
    let client = Client::new(rig.builder().runtime(ended).lazy());
    assert_fails(
        block_on(client.run(order(5, 1))),
        Code::Unavailable,
        "no tokio runtime",
    );
    server.block_on(echoed(&client, 6, 10));
}

#[test]
fn outside_tokio_waiting_calls_take_none_of_the_runtimes_blocking_threads() {
    let runtime = Builder::new_multi_thread()
        .max_blocking_threads(1)
        .enable_all()
        .build()
        .unwrap();
    let nowhere = Channel::builder(Sim::new().address()).runtime(runtime.handle().clone());
    let client = Client::new(nowhere.connect_timeout(Duration::from_secs(600)).lazy());
    let call = |timeout| client.run(Request::new(order(1, 1)).with_timeout(timeout));
    let (patient, hasty) = (
        pin!(call(Duration::from_secs(30))),
        pin!(call(Duration::from_millis(50))),
    );
    let Either::Right((outcome, _patient)) = block_on(select(patient, hasty)) else {
        panic!("a deadline has waited for a later one");
    };
    assert_fails(outcome, Code::DeadlineExceeded, "no connection");
}

#[test]
fn a_runtime_that_lacks_a_driver_fails_the_attempt_and_is_named() {
    let runtime = Builder::new_current_thread().enable_time().build().unwrap();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("tcp://{}", listener.local_addr().unwrap());
    let error = runtime.block_on(Channel::connect(address)).unwrap_err();
    assert!(error.to_string().contains("IO is disabled"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn in_an_outage_a_waiting_call_is_not_woken_for_each_failed_attempt() {
    let sim = Sim::new();
    let channel = Channel::builder(sim.address()).connections(64).lazy();
    let client = Client::new(channel.clone());
    let caller = tokio::spawn(async move {
        let (mut call, mut polls) = (pin!(echoed(&client, 1, 10)), 0);
        let counted = poll_fn(|cx| {
            polls += 1;
            call.as_mut().poll(cx)
        });
        counted.await;
        polls
    });
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert!(channel.stats().connections_failed > 200);
    let _rig = Rig::start(&sim.address()).await;
    assert!(caller.await.unwrap() <= 5);
}

#[test]
fn a_call_that_gives_up_in_its_layers_frees_them_whatever_becomes_of_its_runtime() {
    let server = Runtime::new().unwrap();
    let rig = server.block_on(Rig::start(&Sim::new().address()));
    let channel = server.block_on(rig.connect()).1;
    // It would make a call of any request that reached it.
    let named = channel.map_request(|it: Request<Body>| it.with_method("/probe.v1.Probe/Run"));
    let stack = ConcurrencyLimit::new(named, 1);
    for (round, ending) in (1..).zip(["idle", "ended", "dropped outside"]) {
        let [other, hasty] = [(); 2].map(|()| ProbeClient::new(stack.clone()));
        let mut holder = stack.clone();
        server.block_on(holder.ready()).unwrap();
        let side = Builder::new_current_thread().enable_all().build().unwrap();
        let mut call = Box::pin(hasty.run(order(1, 1)));
        assert!(side.block_on(poll_immediate(&mut call)).is_none());
        match ending {
            "dropped outside" => drop(call),
            _ => side.block_on(async {
                drop(call);
                tokio::task::yield_now().await
            }),
        }
        let _side = Some(side).filter(|_| ending != "ended");
        drop(holder);
        for client in [&other, &hasty] {
            let request = Request::new(order(2, 1)).with_timeout(Duration::from_secs(30));
            server.block_on(client.run(request)).expect(ending);
        }
        assert_eq!(rig.handle.stats().calls, 2 * round);
    }
}
