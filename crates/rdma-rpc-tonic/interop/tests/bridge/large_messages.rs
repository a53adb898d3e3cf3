//! Large messages of tonic's stubs take the same path as native ones, within the same budget.

use std::{
    task::{Context, Waker},
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, channel::mpsc, future::try_join_all, stream};
use rdma_rpc::{
    Body, Channel, Request, Response, Server, Status, body::Part, http_mapping::append_arrived, raw,
};
use rdma_transport::testing::{Fabric, Sim, eventually};
use tower::Service;

use crate::{
    handlers::answer,
    rig::{Rig, ask, tonic_server},
};

const SIZE: u32 = 100_000;

#[tokio::test(start_paused = true)]
async fn they_land_in_place_in_calls_and_streams() {
    let rig = Rig::start(&Fabric::Sim(Sim::new()), tonic_server).await;
    let (mut client, large) = (rig.tonic_client(), ask(SIZE as usize, &[SIZE]));
    let reply = client.unary(large.clone()).await.unwrap().into_inner();
    assert!(reply.payload == answer(SIZE).payload && reply.total == SIZE.into());
    let replies = client.duplex(stream::iter(vec![large; 3])).await.unwrap();
    let replies: Vec<_> = replies.into_inner().try_collect().await.unwrap();
    assert!(replies == vec![answer(SIZE); 3]);
    for stats in [rig.channel.stats().transport, rig.handle.stats().transport] {
        assert!(stats.direct_bytes >= 4 * u64::from(SIZE), "{stats:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn unread_replies_stay_within_a_share_and_come_when_they_are_read() {
    /// A connection's share, and the handlers that may be starting as it fills.
    const MOST_HELD: usize = 5 + 16;
    for method in ["/interop.v1.Interop/Unary", "/interop.v1.Interop/Download"] {
        let server = |handlers| tonic_server(handlers).memory_budget(5 * SIZE as usize * 5 / 2);
        let rig = Rig::start(&Fabric::Sim(Sim::new()), server).await;
        let call = |_| {
            let request = Request::new(Body::from_message(ask(0, &[SIZE])));
            rig.channel.clone().call(request.with_method(method))
        };
        let unread: Vec<_> = (0..100).map(call).collect();
        let held = || rig.handle.stats().connections[0].reply_bytes / SIZE as usize;
        eventually("the share is full", || held() >= 5).await;
        tokio::time::sleep(Duration::from_millis(100)).await;
        assert!(held() <= MOST_HELD, "{method}: {}", held());

        let read = unread.into_iter().map(|response| async move {
            let reply = response.await?.into_unary().await?.into_inner();
            assert!(reply.ends_with(&answer(SIZE).payload));
            Ok::<_, rdma_rpc::Status>(())
        });
        try_join_all(read).await.unwrap();
        eventually("nothing is held", || held() == 0).await;
    }
}

/// The bridge looks for further messages of a request, and does not wait for them.
#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn a_message_may_follow_a_look_for_it_while_another_call_holds_a_large_one() {
    let (tell, mut told) = mpsc::unbounded();
    let handle = move |request: Request<Body>| {
        let tell = tell.clone();
        async move {
            let (holds, mut body) = (request.method().name() == "Hold", request.into_inner());
            let (go_on, wait) = std::sync::mpsc::channel::<()>();
            if holds {
                let _large = body.try_next().await?;
                tell.unbounded_send(go_on).unwrap();
                return std::future::pending().await;
            }
            append_arrived(
                &mut Vec::new(),
                &mut body,
                usize::MAX,
                &mut Context::from_waker(Waker::noop()),
            );
            tell.unbounded_send(go_on).unwrap();
            // Unlike an await, this leaves the call with no waker of any other kind.
            tokio::task::block_in_place(|| _ = wait.recv());
            let count = body.try_collect::<Vec<_>>().await?.len();
            Ok::<_, Status>(Response::new(Body::from(Bytes::from(count.to_string()))))
        }
    };
    let server = Server::builder().fallback_service(tower::service_fn(handle));
    let server = server.bind(Sim::new().address()).await.unwrap();
    let channel = Channel::builder(server.local_address()).lazy();
    let stats = server.handle();
    tokio::spawn(server.serve());
    let begin = |method: &'static str, len: usize| {
        let ((sender, messages), client) = (mpsc::unbounded(), raw::Client::new(channel.clone()));
        sender.unbounded_send(Bytes::from(vec![0; len])).unwrap();
        let parts = messages.map(|it: Bytes| Ok(Part::Message(it.into(), None)));
        let request = Request::new(Body::from_stream(parts)).with_method(method);
        let call = async move { client.call(request).await?.into_unary().await };
        (sender, tokio::spawn(call))
    };
    let _holder = begin("/t.T/Hold", SIZE as usize);
    told.next().await;
    let (sender, call) = begin("/t.T/Look", 1);
    let go_on = told.next().await;
    let arrived = || stats.stats().transport.copied_bytes;
    let before = arrived();
    sender.unbounded_send(Bytes::from(vec![0; 1000])).unwrap();
    eventually("the message has arrived", || arrived() >= before + 1000).await;
    drop((sender, go_on));
    assert_ne!(call.await.unwrap().unwrap().into_inner(), "0");
}
