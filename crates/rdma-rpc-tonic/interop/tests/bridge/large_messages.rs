//! Large messages of tonic's stubs take the same path as native ones, within the same budget.

use std::time::Duration;

use futures::{TryStreamExt, future::try_join_all, stream};
use rdma_rpc::{Body, Request};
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
