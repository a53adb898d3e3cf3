//! Streams in each direction: their ends, their windows and their failures.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, channel::mpsc, future::join_all, stream};
use rdma_rpc::{Code, Request, Server, Status};
use rdma_rpc_tests::{
    Client, Rig, assert_fails, echoed, order,
    pb::{Fate, Order},
    settle,
};
use rdma_transport::{
    on_every_fabric,
    testing::{Fabric, Incident, Side, Sim, eventually, pattern},
};

const WINDOW: usize = 128 << 10;

on_every_fabric!(also with_tls:
    conformance_of_each_call_shape,
    a_stream_that_fails_never_ends_cleanly,
    an_upload_that_is_cancelled_or_fails_never_ends_cleanly,
    an_unread_stream_stays_within_its_window_and_stalls_nothing,
    all_calls_but_one_can_be_left_unread,
);

fn download(count: u32, reply_size: u32) -> Order {
    Order {
        count,
        reply_size,
        ..order(1, 0)
    }
}

async fn conformance_of_each_call_shape(fabric: Fabric) {
    let rig = Rig::start(&fabric.address()).await;
    let (client, channel) = rig.connect().await;
    let sizes = [
        0, 1, 8000, 65_000, 66_000, 500_000, 5, 40_000, 40_000, 40_000, 40_000,
    ];
    let orders = move || (1..).zip(sizes).map(|(id, len)| order(id, len));

    let last = client
        .upload(stream::iter(orders()))
        .await
        .unwrap()
        .into_inner();
    assert!(
        last == Order {
            count: 11,
            ..order(11, 40_000)
        }
    );
    assert_eq!(
        client
            .upload(stream::empty::<Order>())
            .await
            .unwrap()
            .into_inner()
            .count,
        0
    );

    for (count, size) in [(0, 1), (3000, 10), (20, 60_000), (3, 300_000)] {
        let mut request = Request::new(download(count, size));
        request.metadata_mut().insert("k", "v".into());
        let response = client.download(request).await.unwrap();
        assert_eq!(response.metadata().get("k").unwrap(), "v");
        let mut items = response.into_inner();
        for id in 1..=count {
            assert!(
                items.message().await.unwrap().unwrap().data == pattern(id.into(), size as usize)
            );
        }
        assert_eq!(items.message().await.unwrap(), None);
        assert_eq!(
            items.trailers().await.unwrap().unwrap().get("k").unwrap(),
            "v"
        );
    }

    let (sender, queue) = mpsc::unbounded::<Order>();
    let mut replies = client.chat(queue).await.unwrap().into_inner();
    for order in orders() {
        sender.unbounded_send(order.clone()).unwrap();
        assert!(replies.message().await.unwrap().unwrap() == order);
    }
    // After a half-close, the other direction still delivers.
    sender
        .unbounded_send(Order {
            delay_ms: 20,
            ..order(99, 1)
        })
        .unwrap();
    drop(sender);
    assert_eq!(
        replies
            .map_ok(|reply| reply.id)
            .try_collect::<Vec<_>>()
            .await
            .unwrap(),
        [99]
    );
    rig.assert_idle(&channel).await;
}

async fn a_stream_that_fails_never_ends_cleanly(fabric: Fabric) {
    let rig = Rig::start(&fabric.address()).await;
    let (client, channel) = rig.connect().await;
    for (fate, code) in [
        (Fate::Panic, Code::Internal),
        (Fate::Fail, Code::Aborted),
        (Fate::Hang, Code::DeadlineExceeded),
    ] {
        let request = Request::new(Order {
            fate: fate.into(),
            ..download(3, 100)
        });
        let response = client
            .download(request.with_timeout(Duration::from_secs(4)))
            .await;
        let mut items = response.unwrap().into_inner();
        for id in 1..=3 {
            assert_eq!(items.message().await.unwrap().unwrap().id, id);
        }
        assert_fails(items.message().await, code, "");
        assert_fails(items.trailers().await, code, "");
        echoed(&client, 9, 10).await;
    }
    let modest = Client::new(rig.builder().max_message(50).lazy());
    let outcome = modest
        .download(download(3, 100))
        .await
        .unwrap()
        .into_inner()
        .message()
        .await;
    assert_fails(outcome, Code::ResourceExhausted, "limit of 50 B");
    rig.assert_idle(&channel).await;

    let endless = Order {
        fate: Fate::Hang.into(),
        ..download(1, 1)
    };
    let mut items = client.download(endless).await.unwrap().into_inner();
    items.message().await.unwrap();
    rig.kill().await;
    assert!(
        assert_fails(
            items.message().await,
            Code::Unavailable,
            "connection was lost"
        )
        .may_have_run()
    );
}

async fn an_upload_that_is_cancelled_or_fails_never_ends_cleanly(fabric: Fabric) {
    let rig = Rig::start(&fabric.address()).await;
    let (client, channel) = rig.connect().await;
    for (id, ending) in (1..).zip(["cancel", "error", "panic"]) {
        let record = rig.record.clone();
        let arrived =
            async move || eventually("the first order arrives", || record.runs(id) == 1).await;
        let wait = arrived.clone();
        let end = stream::once(async move {
            wait().await;
            match ending {
                "error" => Err(Status::data_loss("the disk failed")),
                "panic" => std::panic::resume_unwind(Box::new("as ordered")),
                _ => std::future::pending().await,
            }
        });
        let upload = client.upload(stream::iter([Ok(order(id, 10))]).chain(end));
        match ending {
            "error" => drop(assert_fails(
                upload.await,
                Code::DataLoss,
                "the disk failed",
            )),
            "panic" => drop(assert_fails(
                upload.await,
                Code::Internal,
                "stream panicked",
            )),
            _ => tokio::select! { _ = upload => unreachable!(), () = arrived() => {} },
        }
        eventually("the reader learns of it", || {
            rig.record.uploads().len() == id as usize
        })
        .await;
    }
    assert_eq!(rig.record.uploads(), [Err(Code::Cancelled); 3]);
    rig.assert_idle(&channel).await;
}

async fn an_unread_stream_stays_within_its_window_and_stalls_nothing(fabric: Fabric) {
    let rig = Rig::start(&fabric.address()).await;
    let (client, channel) = rig.connect().await;
    let unread = || channel.stats().connections[0].unread_bytes;
    let mut items = client
        .download(download(u32::MAX, 1000))
        .await
        .unwrap()
        .into_inner();
    eventually("the window fills", || unread() > WINDOW * 9 / 10).await;
    for id in 1..100 {
        echoed(&client, id, 20_000).await;
    }
    assert!(unread() <= WINDOW && rig.record.produced() * 1000 < WINDOW + (32 << 10));
    for id in 1..1000 {
        assert_eq!(items.message().await.unwrap().unwrap().id, id);
    }
    drop(items);
    rig.assert_idle(&channel).await;

    // The same with the handler not reading.
    let stuck = Order {
        fate: Fate::Hang.into(),
        ..order(1, 0)
    };
    let flood = stream::iter([stuck]).chain(stream::repeat(order(0, 1000)));
    let _replies = client.chat(flood).await.unwrap();
    let unread = || rig.handle.stats().connections[0].unread_bytes;
    eventually("the window fills", || unread() > WINDOW * 9 / 10).await;
    echoed(&client, 2, 200_000).await;
    assert!(unread() <= WINDOW);
}

async fn all_calls_but_one_can_be_left_unread(fabric: Fabric) {
    let rig = Rig::start_with(&fabric.address(), Server::builder().max_calls(32)).await;
    let (client, channel) = rig.connect().await;
    for _ in 0..2 {
        let sizes = [30_000, 1 << 20].into_iter().cycle().take(31);
        let unread = join_all(sizes.map(|size| client.download(download(100, size)))).await;
        assert!(unread.iter().all(Result::is_ok));
        echoed(&client, 1, 10).await;
        assert!(channel.stats().connections[0].unread_bytes <= 16 * WINDOW);
        drop(unread);
        rig.assert_idle(&channel).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_stream_moves_to_the_next_connection_only_if_it_was_never_polled() {
    let sim = Sim::new();
    let rig = Rig::start(&sim.address()).await;
    let (client, _) = rig.connect().await;
    sim.inflict(Side::Active, Incident::Disconnected);
    let reply = client
        .upload(stream::iter([order(1, 10), order(2, 10)]))
        .await;
    assert_eq!(reply.unwrap().into_inner().count, 2);

    let call = client.upload(stream::iter([order(3, 10)]).chain(stream::pending()));
    let (outcome, ()) = tokio::join!(call, async {
        settle().await;
        sim.inflict(Side::Active, Incident::Disconnected);
    });
    assert!(assert_fails(outcome, Code::Unavailable, "").may_have_run());
    assert_eq!(
        (1..=3).map(|id| rig.record.runs(id)).collect::<Vec<_>>(),
        [1, 1, 1]
    );
}

#[test]
fn any_sizes_flow_through_any_window() {
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed, TestRunner},
    };
    let config = Config {
        cases: 40,
        rng_seed: RngSeed::Fixed(7471),
        failure_persistence: None,
        ..Config::default()
    };
    let size = prop_oneof![0..200usize, 32_000..33_500usize, 0..150_000usize];
    let inputs = (
        65_536..140_000usize,
        65_536..140_000usize,
        prop::collection::vec(size, 0..40),
    );
    let check = |(server_window, client_window, sizes): (usize, usize, Vec<usize>)| {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap()
            .block_on(async {
                let rig = Rig::start_with(
                    &Sim::new().address(),
                    Server::builder().window(server_window),
                )
                .await;
                let channel = rig.builder().window(client_window).lazy();
                let orders: Vec<_> = (1..).zip(sizes).map(|(id, len)| order(id, len)).collect();
                let request =
                    Request::new(stream::iter(orders.clone())).with_timeout(Duration::from_secs(1));
                let mut replies = Client::new(channel.clone())
                    .chat(request)
                    .await?
                    .into_inner();
                for order in orders {
                    settle().await;
                    prop_assert!(channel.stats().connections[0].unread_bytes <= client_window);
                    prop_assert!(rig.handle.stats().connections[0].unread_bytes <= server_window);
                    prop_assert!(replies.message().await? == Some(order));
                }
                prop_assert_eq!(replies.message().await?, None);
                Ok(())
            })
    };
    TestRunner::new(config).run(&inputs, check).unwrap();
}

#[tokio::test(start_paused = true)]
async fn messages_that_come_close_together_share_transfers_and_a_kept_one_keeps_no_other() {
    const LEN: usize = 16 << 10;
    let sim = Sim::new();
    let rig = Rig::start(&sim.address()).await;
    let (client, channel) = rig.connect().await;
    sim.faults(|faults| faults.delay = Some(Duration::from_millis(1)));
    let wanted = Order {
        count: 1000,
        reply_size: LEN as u32,
        ..order(1, 0)
    };
    let began = tokio::time::Instant::now();
    let replies = client.download(wanted).await.unwrap().into_inner();
    let replies: Vec<_> = replies.try_collect().await.unwrap();
    let is_right =
        |(id, reply): (u64, &Order)| reply.data == rdma_transport::testing::pattern(id, LEN);
    assert!(replies.len() == 1000 && (1..).zip(&replies).all(is_right));
    // The first window would allow eight in each round trip of 2 ms, at best.
    assert!(
        began.elapsed() < Duration::from_millis(150),
        "{:?}",
        began.elapsed()
    );
    assert!(
        rig.handle.stats().transport.sends < 300,
        "{:?}",
        rig.handle.stats()
    );
    let is_alone = |reply: Order| {
        reply
            .data
            .try_into_mut()
            .is_ok_and(|it| it.capacity() < 2 * LEN)
    };
    assert!(replies.into_iter().all(is_alone));
    rig.assert_idle(&channel).await;
}

#[tokio::test(start_paused = true)]
async fn a_response_that_ends_before_its_request_keeps_its_large_messages_and_its_status() {
    let rig = Rig::start(&Sim::new().address()).await;
    let (client, _channel) = rig.connect().await;
    let last = Order {
        fate: Fate::Fail.into(),
        delay_ms: 10,
        ..order(2, 0)
    };
    let endless = stream::repeat(order(0, 4000));
    let orders = stream::iter([download(1, 200_000), last]).chain(endless);
    let mut replies = client.chat(orders).await.unwrap().into_inner();
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(replies.message().await.unwrap().unwrap().data == pattern(1, 200_000));
    assert_fails(replies.message().await, Code::Aborted, "as ordered");
}

#[tokio::test(start_paused = true)]
async fn a_raw_stream_of_one_message_has_its_attachment_and_trailers_in_its_body() {
    use rdma_rpc::{Body, Method, body::Part, raw};

    let rig = Rig::start(&Sim::new().address()).await;
    let client = raw::Client::new(rig.connect().await.1);
    for (attachment_size, has_trailers) in [(100, false), (100_000, false), (0, true)] {
        let wanted = Order {
            count: 1,
            attachment_size,
            ..order(1, 1)
        };
        let method = Method::from_static("/probe.v1.Probe/Download").server_streaming();
        let mut request = Request::new(Body::from_message(wanted)).with_method(method);
        if has_trailers {
            request.metadata_mut().insert("echoed", "yes".into());
        }
        let call = client.call(request);
        settle().await;
        let parts: Vec<_> = call
            .await
            .unwrap()
            .into_inner()
            .try_collect()
            .await
            .unwrap();
        match &parts[..] {
            [Part::Message(_, Some(it))] => assert_eq!(it.len(), attachment_size as usize),
            [Part::Message(_, None), Part::Trailers(_)] => assert!(has_trailers),
            _ => panic!("{} parts, with {attachment_size} B attached", parts.len()),
        }
    }
}
