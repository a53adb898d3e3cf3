//! Bulk data beside messages: where it lands, what is copied, and what a cancel leaves.

use std::{pin::pin, time::Duration};

use bytes::Bytes;
use futures::{
    FutureExt,
    channel::mpsc,
    future::{join_all, poll_immediate},
    stream,
};
use rdma_rpc::{
    Attached, Attachment, Code, Request, Response, Server, Status,
    memory::{Buffer, BufferPool},
    raw,
};
use rdma_rpc_tests::{Client, Probe, Rig, assert_fails, echoed, order, pb::Order};
use rdma_transport::{
    on_every_fabric,
    testing::{Fabric, eventually, pattern},
};

on_every_fabric!(
    conformance_of_every_size_and_kind_of_memory,
    every_message_of_a_stream_can_have_one,
    sixty_four_mebibytes_move_in_place_while_small_calls_pass,
    limit_one_that_is_refused_or_too_large_never_moves,
    one_that_is_never_taken_lapses,
    a_cancel_at_any_step_never_mixes_two_calls_bytes,
    buffers_outlive_a_reconnect_and_the_client,
);

pub(crate) fn filled(pool: &BufferPool, seed: u64, len: usize) -> Buffer {
    let mut buffer = pool.get(len).unwrap();
    buffer.copy_from_slice(&pattern(seed, len));
    buffer
}

pub(crate) fn carrying(id: u64, attachment: impl Into<Attachment>) -> Request<Order> {
    Request::new(order(id, 10)).with_attachment(attachment)
}

pub(crate) async fn echo_attachment(
    client: &Client,
    attachment: impl Into<Attachment>,
) -> Attachment {
    client
        .run(carrying(1, attachment))
        .await
        .unwrap()
        .take_attachment()
        .unwrap()
}

/// A server that hands each request's attachment to the test, and replies at once.
pub(crate) async fn collector(fabric: &Fabric) -> (Rig, mpsc::UnboundedReceiver<Attachment>) {
    let (sender, collected) = mpsc::unbounded();
    let collect = tower::service_fn(move |mut request: Request<Bytes>| {
        request
            .take_attachment()
            .into_iter()
            .for_each(|taken| sender.unbounded_send(taken).unwrap());
        std::future::ready(Ok::<_, Status>(Response::new(request.into_inner())))
    });
    let server = Server::builder().fallback_service(raw::Unary::new(collect));
    (
        Rig::serve(
            server.bind(fabric.address()).await.unwrap(),
            &Probe::default(),
        ),
        collected,
    )
}

async fn conformance_of_every_size_and_kind_of_memory(fabric: Fabric) {
    let rig = Rig::start(&fabric.address()).await;
    let (client, channel) = rig.connect().await;
    let pool = BufferPool::new(0);
    for len in [
        0,
        1,
        4096,
        16_384,
        16_385,
        (1 << 20) - 1,
        1 << 20,
        (1 << 20) + 1,
        3 << 20,
    ] {
        let data = pattern(len as u64, len);
        let registered = filled(&pool, len as u64, len).freeze();
        let cut =
            |bytes: &Bytes| vec![bytes.slice(..len / 3), Bytes::new(), bytes.slice(len / 3..)];
        let mixed = vec![registered.slice(..len / 2), data.slice(len / 2..)];
        let shreds = (0..len)
            .step_by(len / 2000 + 1)
            .map(|at| registered.slice(at..len.min(at + len / 2000 + 1)));
        for segments in [cut(&data), cut(&registered), mixed, shreds.collect()] {
            let attachment = echo_attachment(&client, segments).await;
            assert_eq!(attachment.len(), len);
            let buffer = attachment.receive().await.unwrap();
            assert!(
                buffer[..] == data && buffer.as_ptr().addr() % 4096 == 0,
                "{len} B"
            );
        }

        let mut own = Buffer::register(vec![0xEE; len + 10]);
        let segments = [
            own.split_to(len / 7),
            own.split_to(0),
            own.split_to(len / 2),
            own,
        ];
        let addresses = segments.each_ref().map(|segment| segment.as_ptr().addr());
        let segments = echo_attachment(&client, registered)
            .await
            .receive_into(segments)
            .await
            .unwrap();
        assert!(
            segments
                .iter()
                .map(|segment| segment.as_ptr().addr())
                .eq(addresses)
        );
        let joined = segments
            .iter()
            .map(|segment| &segment[..])
            .collect::<Vec<_>>()
            .concat();
        assert!(joined[..len] == data && joined[len..] == [0xEE; 10]);
    }
    rig.assert_idle(&channel).await;
    eventually("every buffer is back", || pool.stats().buffers_in_use == 0).await;
}

async fn every_message_of_a_stream_can_have_one(fabric: Fabric) {
    let rig = Rig::start(&fabric.address()).await;
    let (client, channel) = rig.connect().await;
    let len = |id: u64| [100, 50_000, 20_000][id as usize % 3];
    let items = (1..=60)
        .map(move |id| Attached::new(order(id, 10), filled(BufferPool::global(), id, len(id))));
    let mut replies = client.chat(stream::iter(items)).await.unwrap().into_inner();
    // Several are held, and then received together, out of order or not at all.
    for first in (1..=60).step_by(10) {
        let mut held = Vec::new();
        for id in first..first + 10 {
            let item = replies.message_with_attachment().await.unwrap().unwrap();
            assert_eq!(item.message.id, id);
            held.push((id, item.attachment.unwrap()));
        }
        let check = async |(id, attachment): (u64, Attachment)| {
            assert!(attachment.receive().await.unwrap()[..] == pattern(id, len(id)));
        };
        join_all(held.into_iter().rev().skip(1).map(check)).await;
    }
    assert_eq!(replies.message().await.unwrap(), None);

    let endless = Order {
        count: u32::MAX,
        attachment_size: 100_000,
        ..order(1, 0)
    };
    let unread = client.download(endless).await.unwrap();
    eventually("the sender is held up", || {
        channel.stats().connections[0].active_attachments == 16
    })
    .await;
    echoed(&client, 1, 10).await;
    assert!(rig.record.produced() <= 18);
    drop((unread, replies));
    rig.assert_idle(&channel).await;
}

async fn sixty_four_mebibytes_move_in_place_while_small_calls_pass(fabric: Fabric) {
    const LEN: usize = 64 << 20;
    let (rig, mut collected) = collector(&fabric).await;
    let (client, channel) = rig.connect().await;
    let data = pattern(1, LEN);
    let mut source = Buffer::register(data.to_vec());
    let (source_address, source_back) = (source.as_ptr().addr(), source.on_return());
    client.run(carrying(1, source)).await.unwrap();

    let destination = Buffer::register(vec![0; LEN]);
    let destination_address = destination.as_ptr().addr();
    let transfer = tokio::spawn(collected.try_recv().unwrap().receive_into([destination]));
    let server = rig.handle.clone();
    let small_calls = tokio::spawn(async move {
        let mut in_mid_transfer = 0;
        while !transfer.is_finished() {
            echoed(&client, 2, 1).await;
            let stats = server.stats().transport;
            let moved = (stats.direct_bytes + stats.copied_bytes) as usize;
            in_mid_transfer += usize::from((1 << 20..LEN - (1 << 20)).contains(&moved));
        }
        assert!(in_mid_transfer > 0, "no small call finished beside it");
        transfer.await.unwrap().unwrap()
    });
    let filled = small_calls.await.unwrap();
    assert!(filled[0].as_ptr().addr() == destination_address && filled[0][..] == data);
    assert_eq!(source_back.await.as_ptr().addr(), source_address);
    for stats in [channel.stats(), rig.handle.stats()] {
        let (direct, copied) = (
            stats.transport.direct_bytes as usize,
            stats.transport.copied_bytes as usize,
        );
        match fabric {
            Fabric::Tcp => assert!(direct == 0 && copied > LEN),
            _ => assert!(
                direct == LEN && copied < 4096 + 100 * stats.calls as usize,
                "{stats:?}"
            ),
        }
    }
}

async fn limit_one_that_is_refused_or_too_large_never_moves(fabric: Fabric) {
    let rig = Rig::start_with(&fabric.address(), Server::builder().max_attachment(1 << 20)).await;
    let (client, channel) = rig.connect().await;
    let pool = BufferPool::new(0);
    let outcome = client
        .run(carrying(1, filled(&pool, 1, (1 << 20) + 1)))
        .await;
    let text =
        "an attachment of 1048577 B is over the receiver's max_attachment limit of 1048576 B";
    assert!(!assert_fails(outcome, Code::ResourceExhausted, text).may_have_run());

    let unknown = Request::new(Bytes::new()).with_attachment(filled(&pool, 1, 1 << 20));
    assert_fails(
        raw::Client::new(channel.clone())
            .unary("/no/Such", unknown)
            .await,
        Code::Unimplemented,
        "",
    );
    let reply = || {
        client.run(Order {
            attachment_size: 1 << 20,
            ..order(2, 0)
        })
    };
    drop(reply().await.unwrap());
    let short = reply()
        .await
        .unwrap()
        .take_attachment()
        .unwrap()
        .receive_into([pool.get(100).unwrap()]);
    assert_fails(
        short.await,
        Code::InvalidArgument,
        "1048576 B does not fit segments of 100 B",
    );
    rig.assert_idle(&channel).await;
    let moved = channel.stats().transport;
    assert!(moved.direct_bytes + moved.copied_bytes < 2000 && pool.stats().buffers_in_use == 0);
}

async fn one_that_is_never_taken_lapses(fabric: Fabric) {
    let (rig, mut collected) = collector(&fabric).await;
    let (client, channel) = rig.connect().await;
    let pool = BufferPool::new(0);
    let request = carrying(1, filled(&pool, 1, 100_000)).with_timeout(Duration::from_secs(4));
    client.run(request).await.unwrap();
    assert_eq!(pool.stats().buffers_in_use, 1);
    eventually("the deadline releases it", || {
        pool.stats().buffers_in_use == 0
    })
    .await;
    assert!(collected.try_recv().unwrap().receive().await.is_err());
    rig.assert_idle(&channel).await;

    client
        .run(carrying(2, filled(&pool, 2, 100_000)))
        .await
        .unwrap();
    rig.kill().await;
    eventually("the connection's end releases it", || {
        pool.stats().buffers_in_use == 0
    })
    .await;
    assert_fails(
        collected.try_recv().unwrap().receive().await,
        Code::Unavailable,
        "connection was lost",
    );
}

async fn a_cancel_at_any_step_never_mixes_two_calls_bytes(fabric: Fabric) {
    const LEN: usize = 1_100_000;
    let (rig, collected) = collector(&fabric).await;
    let (client, channel) = rig.connect().await;
    let probe = Rig::start(&crate::another_address(&fabric)).await;
    let (echo, echo_channel) = probe.connect().await;
    // Each side has one buffer, which every call uses again as soon as it is free.
    let pool = BufferPool::new(2 * LEN + (256 << 10));
    let mut collected = collected;
    for steps in 0..24 {
        let give_up = async |work: std::pin::Pin<&mut (dyn Future<Output = ()> + Send)>| {
            let mut work = work;
            for _ in 0..steps {
                if poll_immediate(&mut work).await.is_some() {
                    break;
                }
                tokio::task::yield_now().await;
                if steps > 12 && !matches!(fabric, Fabric::Sim(_)) {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
            }
        };
        // The sender gives up.
        give_up(pin!(
            echo.run(carrying(1, filled(&pool, steps, LEN))).map(drop)
        ))
        .await;
        let next = echo_attachment(&echo, filled(&pool, 100 + steps, LEN)).await;
        assert!(
            next.receive().await.unwrap()[..] == pattern(100 + steps, LEN),
            "after {steps} steps"
        );

        // The receiver gives up.
        for seed in [200, 300] {
            client
                .run(carrying(1, filled(&pool, seed + steps, LEN)))
                .await
                .unwrap();
        }
        let (doomed, next) = (collected.try_recv().unwrap(), collected.try_recv().unwrap());
        let mut target = pool.get(LEN).unwrap();
        let back = target.on_return();
        give_up(pin!(doomed.receive_into([target]).map(drop))).await;
        let mut target = back.await;
        target.fill(0xEE);
        assert!(next.receive().await.unwrap()[..] == pattern(300 + steps, LEN));
        assert!(
            target.iter().all(|byte| *byte == 0xEE),
            "a buffer was written after its return"
        );
    }
    rig.assert_idle(&channel).await;
    probe.assert_idle(&echo_channel).await;
    eventually("every buffer is back", || pool.stats().buffers_in_use == 0).await;
    assert_eq!(
        (
            channel.stats().connections_made,
            echo_channel.stats().connections_made
        ),
        (1, 1)
    );
}

async fn buffers_outlive_a_reconnect_and_the_client(fabric: Fabric) {
    let rig = Rig::start(&fabric.address()).await;
    let (client, channel) = rig.connect().await;
    let unsent = filled(BufferPool::global(), 1, 100_000).freeze();
    let reply = echo_attachment(&client, unsent.clone())
        .await
        .receive()
        .await
        .unwrap();
    let message = client.run(order(2, 5000)).await.unwrap().into_inner();
    let address = rig.address.clone();
    rig.kill().await;
    if let Fabric::Sim(sim) = &fabric {
        sim.unplug();
        sim.plug_in();
    }
    eventually("the client notices", || {
        channel.stats().connections.is_empty()
    })
    .await;
    let rig = Rig::start(&address).await;
    assert!(
        echo_attachment(&client, unsent.clone())
            .await
            .receive()
            .await
            .unwrap()[..]
            == unsent
    );
    drop((client, channel));
    eventually("the connection closes", || {
        rig.handle.stats().connections.is_empty()
    })
    .await;
    assert!(reply[..] == unsent && message == order(2, 5000));
    let (client, _) = rig.connect().await;
    assert!(
        echo_attachment(&client, reply)
            .await
            .receive()
            .await
            .unwrap()[..]
            == unsent
    );
}
