//! No attachment is dropped without a word: readers get an error, and senders a receipt.

use std::time::Duration;

use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use rdma_rpc::{
    Attached, Attachment, Body, Code, Delivery, MessageStream, Receipt, Request, Response, Server,
    Status, codegen::stream_request, memory::BufferPool,
};
use rdma_rpc_tests::{
    Client, Rig, assert_fails, order,
    pb::{Order, probe_client::ProbeClient},
};
use rdma_transport::{
    on_every_fabric,
    testing::{Fabric, Incident, Side, Sim, pattern},
};
use tokio::sync::mpsc;

use crate::{
    attachments::{carrying, filled},
    serve_with,
};

on_every_fabric!(
    reading_messages_alone_fails_at_an_attachment_and_keeps_it,
    a_stream_with_attachments_can_be_sent_on,
    a_caller_learns_whether_its_handler_took_the_attachment,
    a_handler_learns_whether_its_caller_took_the_attachment,
);

/// Empty, within a record, and offered.
const SIZES: [usize; 4] = [0, 100, 16 << 10, 300_000];
const REMEDY: &str = "use message_with_attachment() or with_attachments()";

fn with_receipt(len: usize) -> (Attachment, Receipt) {
    let mut attachment = Attachment::from(filled(BufferPool::global(), 1, len));
    let receipt = attachment.receipt();
    (attachment, receipt)
}

fn empty_reply() -> Response<Body> {
    Response::new(Bytes::new().into())
}

async fn reading_messages_alone_fails_at_an_attachment_and_keeps_it(fabric: Fabric) {
    let rig = Rig::start(&fabric.address()).await;
    let (client, channel) = rig.connect().await;
    for len in [100, 100_000] {
        let download = async || {
            let wanted = Order {
                count: 2,
                attachment_size: len,
                ..order(1, 0)
            };
            client.download(wanted).await.unwrap().into_inner()
        };
        let collected = download().await.try_collect::<Vec<_>>().await;
        assert_fails(collected, Code::FailedPrecondition, REMEDY);
        assert_eq!(
            download().await.count().await,
            1,
            "a stream ends at its error"
        );

        let mut replies = download().await;
        for _ in 0..2 {
            assert_fails(replies.message().await, Code::FailedPrecondition, REMEDY);
        }
        for id in [1, 2] {
            let item = replies.message_with_attachment().await.unwrap().unwrap();
            let data = item.attachment.unwrap().receive().await.unwrap();
            assert!(item.message.id == id && data[..] == pattern(id, len as usize));
        }
        assert_eq!(replies.message().await.unwrap(), None);
        download().await.trailers().await.unwrap();
    }
    rig.assert_idle(&channel).await;
}

async fn a_stream_with_attachments_can_be_sent_on(fabric: Fabric) {
    let rig = serve_with(&fabric, async |request: Request<Body>| {
        let careful = request.metadata().get("careless").is_none();
        let items = stream_request::<Order>(request).into_inner();
        Ok(Response::new(match careful {
            true => MessageStream::<Order>::into_body(items.with_attachments()),
            false => MessageStream::<Order>::into_body(items),
        }))
    })
    .await;
    let (client, _channel) = rig.connect().await;
    let len = |id: u64| SIZES[id as usize % 4];
    let items =
        || stream::iter(0..40).map(move |id| Attached::new(order(id, 1), pattern(id, len(id))));
    let replies = client.chat(items()).await.unwrap().into_inner();
    let check = async |next: u64, item: Attached<Order>| {
        let data = item.attachment.unwrap().receive().await?;
        assert!(item.message.id == next && data[..] == pattern(next, len(next)));
        Ok(next + 1)
    };
    assert_eq!(
        replies.with_attachments().try_fold(0, check).await.unwrap(),
        40
    );

    let mut careless = Request::new(items());
    careless.metadata_mut().insert("careless", "".into());
    let replies = async { client.chat(careless).await?.into_inner().message().await };
    assert_fails(replies.await, Code::FailedPrecondition, REMEDY);
}

#[tokio::test]
async fn an_attachment_with_no_message_to_carry_it_is_an_error() {
    let rig = Rig::start(&Sim::new().address()).await;
    let (client, channel) = rig.connect().await;
    let none = Request::new(stream::empty::<Order>()).with_attachment(pattern(1, 10));
    assert_fails(
        client.upload(none).await,
        Code::InvalidArgument,
        "no message to carry it",
    );

    let own = stream::iter([Attached::new(order(1, 0), pattern(1, 10))]);
    let both = Request::new(own).with_attachment(pattern(2, 10));
    assert_fails(
        client.upload(both).await,
        Code::InvalidArgument,
        "two attachments",
    );
    let adding = |request: Request<()>| Ok(request.with_attachment(pattern(2, 10)));
    let outcome = ProbeClient::with_interceptor(channel, adding)
        .run(carrying(1, pattern(1, 10)))
        .await;
    assert_fails(outcome, Code::InvalidArgument, "two attachments");
}

async fn a_caller_learns_whether_its_handler_took_the_attachment(fabric: Fabric) {
    let rig = serve_with(&fabric, async |mut request: Request<Body>| {
        if request.method().name() == "Run" {
            let data = request.take_attachment().unwrap().receive().await?;
            assert!(data[..] == pattern(1, data.len()));
        }
        Ok(empty_reply())
    })
    .await;
    let (client, channel) = rig.connect().await;
    for len in SIZES {
        let (attachment, receipt) = with_receipt(len);
        client.run(carrying(1, attachment)).await.unwrap();
        assert_eq!(receipt.await, Delivery::Taken, "{len} B");
        let (attachment, receipt) = with_receipt(len);
        client.run_again(carrying(1, attachment)).await.unwrap();
        assert_eq!(receipt.await, Delivery::Refused, "{len} B");
    }
    rig.assert_idle(&channel).await;
}

/// A server whose replies have an attachment of the size in their request's header, with its receipts.
async fn sender(fabric: &Fabric) -> (Rig, mpsc::UnboundedReceiver<Receipt>) {
    let (receipts, received) = mpsc::unbounded_channel();
    let handler = move |request: Request<Body>| {
        let len = request.metadata().get("len").unwrap();
        let (attachment, receipt) =
            with_receipt(str::from_utf8(len.as_bytes()).unwrap().parse().unwrap());
        receipts.send(receipt).unwrap();
        std::future::ready(Ok::<_, Status>(empty_reply().with_attachment(attachment)))
    };
    (serve_with(fabric, handler).await, received)
}

async fn ask(client: &Client, len: usize, timeout: Duration) -> Attachment {
    let mut request = Request::new(order(1, 0)).with_timeout(timeout);
    request.metadata_mut().insert("len", len.to_string().into());
    client
        .run(request)
        .await
        .unwrap()
        .take_attachment()
        .unwrap()
}

async fn a_handler_learns_whether_its_caller_took_the_attachment(fabric: Fabric) {
    let (rig, mut receipts) = sender(&fabric).await;
    let (client, channel) = rig.connect().await;
    for len in SIZES {
        let attachment = ask(&client, len, Duration::MAX).await;
        let mut receipt = receipts.recv().await.unwrap();
        assert_eq!((&mut receipt).now_or_never(), None);
        assert!(attachment.receive().await.unwrap()[..] == pattern(1, len));
        assert_eq!(receipt.await, Delivery::Taken, "{len} B");
        drop(ask(&client, len, Duration::MAX).await);
        assert_eq!(
            receipts.recv().await.unwrap().await,
            Delivery::Refused,
            "{len} B"
        );
    }
    rig.assert_idle(&channel).await;
}

#[tokio::test(start_paused = true)]
async fn a_receipt_ends_with_its_connection_its_deadline_or_its_attachment() {
    let sim = Sim::new();
    let (rig, mut receipts) = sender(&Fabric::Sim(sim.clone())).await;
    let (client, _channel) = rig.connect().await;
    for len in SIZES {
        let _kept = ask(&client, len, Duration::from_secs(1)).await;
        assert_ne!(receipts.recv().await.unwrap().await, Delivery::Taken);
        let _kept = ask(&client, len, Duration::MAX).await;
        sim.inflict(Side::Passive, Incident::Disconnected);
        assert_eq!(receipts.recv().await.unwrap().await, Delivery::Lost);
    }
    let (never_sent, receipt) = with_receipt(10);
    drop(never_sent);
    assert_eq!(receipt.await, Delivery::Lost);
}

#[tokio::test(start_paused = true)]
async fn a_receipt_follows_its_attachment_through_a_retry_and_a_proxy() {
    let sim = Sim::new();
    let rig = Rig::start(&sim.address()).await;
    let (client, channel) = rig.connect().await;
    sim.faults(|faults| faults.partition = true);
    let (attachment, receipt) = with_receipt(300_000);
    let cut = async {
        tokio::time::sleep(Duration::from_millis(10)).await;
        sim.inflict(Side::Active, Incident::Disconnected);
        sim.faults(|faults| faults.partition = false);
    };
    let (reply, ()) = tokio::join!(client.run_again(carrying(1, attachment)), cut);
    assert_eq!(
        (receipt.await, channel.stats().connections_made),
        (Delivery::Taken, 2)
    );

    // It has arrived here, which is not what its receipt is about.
    let mut passed_on = reply.unwrap().take_attachment().unwrap();
    let receipt = passed_on.receipt();
    let careless = serve_with(&Fabric::Sim(Sim::new()), async |_| Ok(empty_reply())).await;
    careless
        .connect()
        .await
        .0
        .run(carrying(2, passed_on))
        .await
        .unwrap();
    assert_eq!(receipt.await, Delivery::Refused);
}

#[tokio::test]
async fn a_small_attachment_with_a_receipt_is_no_copy() {
    let rig = Rig::start_with(&Sim::new().address(), Server::builder().require_zero_copy()).await;
    let channel = rig.builder().require_zero_copy().lazy();
    let mut attachment = Attachment::from(pattern(1, 16 << 10));
    let receipt = attachment.receipt();
    Client::new(channel.clone())
        .run(carrying(1, attachment))
        .await
        .unwrap();
    assert_eq!(receipt.await, Delivery::Taken);
    assert_eq!(
        [channel.stats().copies, rig.handle.stats().copies],
        [Default::default(); 2]
    );
}
