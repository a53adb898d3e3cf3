//! What a client leaves unread is bounded on the server, and stops nothing else without a word.

use std::time::Duration;

use bytes::Bytes;
use futures::{
    StreamExt, TryStreamExt,
    channel::mpsc,
    future::{join_all, try_join_all},
    stream,
};
use prost::Message;
use rdma_rpc::{
    Body, Channel, Code, Request, Response, Server, Status, channel::ResponseFuture, raw,
};
use rdma_rpc_tests::{Probe, Rig, as_run, assert_fails, order, pb::Order, settle};
use rdma_transport::testing::{Sim, eventually, pattern};
use tokio::time::{Instant, sleep};
use tower::Service;

const REPLY: usize = 100_000;
/// A connection's share holds five replies.
const BUDGET: usize = 5 * REPLY * 5 / 2;

async fn start() -> Rig {
    let server = Server::builder().memory_budget(BUDGET);
    Rig::start_with(&Sim::new().address(), server).await
}

fn large(id: u64) -> Order {
    Order {
        reply_size: REPLY as u32,
        ..order(id, 0)
    }
}

/// The call leaves at once, and its reply is not asked for until this is awaited.
pub(crate) fn ask(channel: &Channel, method: &'static str, order: Order) -> ResponseFuture {
    let request = Request::new(Body::from_message(order)).with_method(method);
    channel.clone().call(request)
}

pub(crate) async fn read(response: ResponseFuture) -> Result<Response<Bytes>, Status> {
    let mut response = response.await?.into_unary().await?;
    if let Some(attachment) = response.take_attachment() {
        attachment.receive().await?;
    }
    Ok(response)
}

fn replies_held(rig: &Rig) -> usize {
    let connections = rig.handle.stats().connections;
    connections.iter().map(|it| it.reply_bytes / REPLY).sum()
}

async fn hoard_and_then_read(most_held: usize) {
    let attached = |id| Order {
        attachment_size: REPLY as u32,
        ..order(id, 0)
    };
    let streamed = |id| Order {
        count: 1,
        ..large(id)
    };
    let shapes = [
        ("/probe.v1.Probe/Run", large as fn(u64) -> Order),
        ("/probe.v1.Probe/Run", attached),
        ("/probe.v1.Probe/Download", streamed),
    ];
    for (method, wanted) in shapes {
        let rig = start().await;
        let (client, channel) = rig.connect().await;
        let unread: Vec<_> = (1..=100)
            .map(|id| ask(&channel, method, wanted(id)))
            .collect();
        eventually("the share is full", || replies_held(&rig) >= 5).await;
        client.run_again(order(0, 10)).await.unwrap();
        sleep(Duration::from_millis(100)).await;
        assert!(
            replies_held(&rig) <= most_held,
            "{method}: {}",
            replies_held(&rig)
        );
        read(ask(&rig.connect().await.1, method, wanted(0)))
            .await
            .unwrap();
        try_join_all(unread.into_iter().map(read)).await.unwrap();
        eventually("nothing is held", || replies_held(&rig) == 0).await;
    }
}

#[tokio::test(start_paused = true)]
async fn unread_replies_of_every_shape_stay_within_a_share_and_come_when_they_are_read() {
    hoard_and_then_read(5 + 16).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn so_they_do_when_handlers_are_tasks() {
    hoard_and_then_read(5 + 16 + 2).await;
}

#[tokio::test(start_paused = true)]
async fn a_call_that_waits_for_room_in_vain_has_not_run() {
    let rig = start().await;
    let (client, channel) = rig.connect().await;
    let hoard = [(); 5].map(|()| ask(&channel, "/probe.v1.Probe/Run", large(0)));
    settle().await;
    let (started, text) = (Instant::now(), "memory_budget limit of 1250000 B");
    let status = assert_fails(client.run(large(1)).await, Code::ResourceExhausted, text);
    assert!(!status.may_have_run() && rig.record.runs(1) == 0);
    assert_eq!(started.elapsed().as_secs(), 30);
    try_join_all(hoard.map(read)).await.unwrap();
    client.run(large(2)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn one_huge_unread_reply_stops_no_other_call() {
    let rig = start().await;
    let (client, channel) = rig.connect().await;
    let huge = Order {
        reply_size: 2 * BUDGET as u32,
        ..order(1, 0)
    };
    let unread = ask(&channel, "/probe.v1.Probe/Run", huge);
    settle().await;
    let started = Instant::now();
    try_join_all((2..20).map(|id| client.run(large(id))))
        .await
        .unwrap();
    assert!(started.elapsed().is_zero());
    read(unread).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn open_streams_are_not_polled_while_the_share_is_full() {
    let rig = start().await;
    let (client, _) = rig.connect().await;
    let mut chats = Vec::new();
    for _ in 0..20 {
        let (sender, orders) = mpsc::unbounded();
        chats.push((sender, client.chat(orders).await.unwrap().into_inner()));
    }
    for (sender, _) in &chats {
        (0..3).for_each(|_| sender.unbounded_send(large(1)).unwrap());
        sender.close_channel();
        settle().await;
    }
    // The first runs ahead as far as half of the share, and two more give one reply each.
    assert_eq!(replies_held(&rig), 5);
    // A reader that waits is served, although the earlier ones never free anything meanwhile.
    chats.reverse();
    for (_, replies) in chats {
        assert_eq!(replies.try_collect::<Vec<_>>().await.unwrap().len(), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn thousands_of_replies_can_be_gathered_before_their_attachments_are_taken() {
    let rig = Rig::start(&Sim::new().address()).await;
    let (client, channel) = rig.connect().await;
    let wanted = |id| Order {
        attachment_size: 20_000,
        ..order(id, 0)
    };
    let replies = join_all((1..=2500).map(|id| client.run(wanted(id)))).await;
    for (id, reply) in (1..).zip(replies) {
        let attachment = reply.unwrap().take_attachment().unwrap();
        assert!(attachment.receive().await.unwrap()[..] == pattern(id, 20_000));
    }
    rig.assert_idle(&channel).await;
}

#[tokio::test(start_paused = true)]
async fn limit_gathering_a_stream_past_its_limit_on_offers_is_an_error_that_names_it() {
    let rig = Rig::start(&Sim::new().address()).await;
    let (client, _) = rig.connect().await;
    for count in [16, 17] {
        let wanted = Order {
            count,
            attachment_size: 20_000,
            ..order(1, 0)
        };
        let replies = client.download(wanted).await.unwrap().into_inner();
        let next = async |mut replies: rdma_rpc::Streaming<Order>| {
            let item = replies.message_with_attachment().await?;
            Ok::<_, Status>(item.map(|item| (item, replies)))
        };
        let gathered = stream::try_unfold(replies, next)
            .boxed()
            .try_collect::<Vec<_>>()
            .await;
        match count {
            16 => assert_eq!(gathered.unwrap().len(), 16),
            _ => drop(assert_fails(
                gathered,
                Code::ResourceExhausted,
                "limit of 16 attachments",
            )),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn streams_that_are_read_in_turn_run_ahead_by_bytes_and_may_wait_for_ever() {
    let server = Server::builder().memory_budget(100 * REPLY);
    let rig = Rig::start_with(&Sim::new().address(), server).await;
    let (client, mut shards) = (rig.connect().await.0, Vec::new());
    for id in 1..=20 {
        let wanted = Order {
            count: 20,
            attachment_size: REPLY as u32,
            ..order(100 * id, 0)
        };
        shards.push(client.download(wanted).await.unwrap().into_inner());
        settle().await;
    }
    sleep(Duration::from_secs(600)).await;
    for mut shard in shards.into_iter().rev() {
        let mut count = 0;
        while let Some(item) = shard.message_with_attachment().await.unwrap() {
            assert!(
                item.attachment.unwrap().receive().await.unwrap()[..]
                    == pattern(item.message.id, REPLY)
            );
            count += 1;
        }
        assert_eq!(count, 20);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_gathers_a_streams_attachments_is_served_beyond_its_share() {
    let rig = start().await;
    let wanted = Order {
        count: 10,
        attachment_size: REPLY as u32,
        ..order(1, 0)
    };
    let mut replies = rig
        .connect()
        .await
        .0
        .download(wanted)
        .await
        .unwrap()
        .into_inner();
    let mut attachments = Vec::new();
    while let Some(item) = replies.message_with_attachment().await.unwrap() {
        attachments.push(item.attachment.unwrap().receive());
    }
    assert_eq!(try_join_all(attachments).await.unwrap().len(), 10);
}

#[tokio::test(start_paused = true)]
async fn a_third_of_the_budget_can_be_gathered_before_any_is_taken() {
    let server = Server::builder().memory_budget(90 * REPLY);
    let rig = Rig::start_with(&Sim::new().address(), server).await;
    let client = rig.connect().await.0;
    let wanted = |id| Order {
        attachment_size: REPLY as u32,
        ..order(id, 0)
    };
    for mut reply in try_join_all((1..=30).map(|id| client.run(wanted(id))))
        .await
        .unwrap()
    {
        reply.take_attachment().unwrap().receive().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn replies_that_are_yet_to_be_encoded_wait_for_room() {
    let rig = start().await;
    let channel = rig.connect().await.1;
    let late = |id| Order {
        delay_ms: 10,
        ..large(id)
    };
    let unread = Vec::from_iter((1..=50).map(|id| ask(&channel, "/probe.v1.Probe/Run", late(id))));
    sleep(Duration::from_millis(20)).await;
    for response in unread {
        assert!(replies_held(&rig) <= 6, "{}", replies_held(&rig));
        read(response).await.unwrap();
        sleep(Duration::from_millis(500)).await;
    }
}

/// Starts `proxy` with the small budget, and asks it for 50 replies that come late.
async fn ask_through(
    proxy: Server,
    method: &'static str,
    wanted: fn(u64) -> Order,
) -> ((Rig, Channel), Vec<ResponseFuture>) {
    let server = as_run(proxy)
        .memory_budget(BUDGET)
        .bind(Sim::new().address());
    let rig = Rig::serve(server.await.unwrap(), &Probe::default());
    let channel = rig.connect().await.1;
    let late = |id| Order {
        delay_ms: 10,
        ..wanted(id)
    };
    let unread = Vec::from_iter((1..=50).map(|id| ask(&channel, method, late(id))));
    ((rig, channel), unread)
}

fn replies_fetched(channel: &Channel) -> usize {
    let counts = channel.stats().transport;
    (counts.direct_bytes + counts.copied_bytes) as usize / REPLY
}

#[tokio::test(start_paused = true)]
async fn a_proxy_fetches_no_reply_of_any_shape_before_it_has_room() {
    let attached = |id| Order {
        attachment_size: REPLY as u32,
        ..order(id, 0)
    };
    let streamed = |id| Order {
        count: 1,
        ..large(id)
    };
    for (method, wanted) in [
        ("/probe.v1.Probe/Run", large as fn(u64) -> Order),
        ("/probe.v1.Probe/Run", attached),
        ("/probe.v1.Probe/Download", streamed),
    ] {
        let backend = Rig::start(&Sim::new().address()).await;
        let onward = backend.connect().await.1;
        let proxy = Server::builder().fallback_service(onward.clone());
        let (_proxy, unread) = ask_through(proxy, method, wanted).await;
        for (taken, response) in unread.into_iter().enumerate() {
            sleep(Duration::from_secs(3)).await;
            let fetched = replies_fetched(&onward);
            assert!(
                fetched <= taken + 6,
                "{method}: {fetched} fetched, and {taken} taken"
            );
            read(response).await.unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn nor_does_a_handler_that_passes_its_request_to_a_stub() {
    let backend = Rig::start(&Sim::new().address()).await;
    let (stub, onward) = backend.connect().await;
    let pass_on = tower::service_fn(move |request: Request<Bytes>| {
        let (stub, request) = (stub.clone(), request.map(|it| Order::decode(it).unwrap()));
        async move {
            Ok::<_, Status>(
                stub.run(request)
                    .await?
                    .map(|it| Bytes::from(it.encode_to_vec())),
            )
        }
    });
    let proxy = Server::builder().fallback_service(raw::Unary::new(pass_on));
    let (_proxy, unread) = ask_through(proxy, "/probe.v1.Probe/Run", large).await;
    sleep(Duration::from_secs(1)).await;
    let fetched = replies_fetched(&onward);
    assert!(fetched <= 12, "{fetched} fetched");
    try_join_all(unread.into_iter().map(read)).await.unwrap();
}
