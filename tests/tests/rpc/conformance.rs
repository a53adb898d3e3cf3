//! Unary calls, alike on every fabric.

use std::time::Duration;

use bytes::Bytes;
use futures::future::{join_all, poll_immediate};
use rdma_rpc::{
    Body, Channel, Code, Method, Request, Response, Server, Status, metadata::MetadataMap, raw,
};
use rdma_rpc_tests::{
    Client, Probe, Rig, as_run, assert_fails, echoed, order,
    pb::{Fate, Order},
};
use rdma_transport::{
    on_every_fabric,
    testing::{Fabric, eventually, pattern},
};

on_every_fabric!(also with_tls:
    no_more_than_max_calls_run_at_once,
    messages_of_every_size_near_a_boundary_come_back_intact,
    limit_the_largest_message_passes_and_a_larger_one_fails_alone,
    five_hundred_and_twelve_calls_each_way_share_sixteen_slots,
    the_smallest_queues_carry_data_cancels_and_pings_at_once,
    limit_bad_calls_get_clear_errors_and_others_go_on,
    limit_metadata_travels_both_ways_at_any_size_up_to_the_limit,
    a_status_keeps_its_text_details_and_trailers,
    a_handler_sees_its_method_peer_and_deadline,
    a_dropped_call_cancels_its_handler_and_spares_the_next,
    ten_thousand_cancels_leave_no_record,
    calls_that_time_out_before_large_replies_leave_nothing,
    small_calls_overtake_a_large_one,
    more_methods_than_have_numbers_all_work,
);

/// Serves every method by returning the bytes of the request.
async fn bytes_echo(fabric: &Fabric, server: Server) -> (Rig, raw::Client) {
    let echo = tower::service_fn(async |request: Request<Bytes>| {
        let reply = match request.method().name() {
            "Name" => Bytes::from(request.method().to_string()),
            _ => request.into_inner(),
        };
        Ok::<_, Status>(Response::new(reply))
    });
    let server = server.fallback_service(raw::Unary::new(echo));
    let rig = Rig::serve(
        as_run(server).bind(fabric.address()).await.unwrap(),
        &Probe::default(),
    );
    let client = raw::Client::new(rig.connect().await.1);
    (rig, client)
}

async fn messages_of_every_size_near_a_boundary_come_back_intact(fabric: Fabric) {
    let (_rig, client) = bytes_echo(&fabric, Server::builder().slot_size(8192)).await;
    // The inline limits; one, two and three slots; half the window, above which a message is
    // announced; and the window.
    let around = |size: usize| size - 70..=size + 2;
    let sizes = (0..=270).chain(
        [512, 8192, 16_384, 24_576, 65_536]
            .into_iter()
            .flat_map(around),
    );
    for len in sizes.chain([131_071, 131_072, 131_073]) {
        let sent = pattern(len as u64, len);
        let reply = client.unary("/any.Service/Echo", sent.clone()).await;
        assert!(reply.unwrap().into_inner() == sent, "{len} B");
    }
}

async fn limit_the_largest_message_passes_and_a_larger_one_fails_alone(fabric: Fabric) {
    let (rig, client) = bytes_echo(&fabric, Server::builder()).await;
    let over = pattern(1, (16 << 20) + 1);
    let status = assert_fails(
        client.unary("/a/B", over.clone()).await,
        Code::ResourceExhausted,
        "a message of 16777217 B is over the receiver's max_message limit of 16777216 B",
    );
    assert!(!status.may_have_run());
    let reply = client.unary("/a/B", over.slice(1..)).await;
    assert!(reply.unwrap().into_inner() == over[1..]);

    let modest = raw::Client::new(rig.builder().max_message(100).connect().await.unwrap());
    let refused = modest.unary("/a/B", over.slice(..101)).await;
    assert!(assert_fails(refused, Code::ResourceExhausted, "101 B").may_have_run());
    assert_eq!(
        modest
            .unary("/a/B", over.slice(..100))
            .await
            .unwrap()
            .get_ref()
            .len(),
        100
    );
}

async fn five_hundred_and_twelve_calls_each_way_share_sixteen_slots(fabric: Fabric) {
    for (server_slots, client_slots, max_calls) in [(16, 16, 1024), (4, 64, 1024), (64, 3, 100)] {
        let server = || {
            Server::builder()
                .slots(server_slots)
                .slot_size(8192)
                .max_calls(max_calls)
        };
        let east = Rig::start_with(&fabric.address(), server()).await;
        let other = match &fabric {
            Fabric::Sim(_) => format!("{}-west", fabric.address()).parse().unwrap(),
            _ => fabric.address(),
        };
        let west = Rig::start_with(&other, server()).await;
        // Lazy, so that the calls start the instant that the connection is up.
        let clients =
            [&east, &west].map(|rig| Client::new(rig.builder().slots(client_slots).lazy()));
        let calls = (0..1024).map(|id| {
            let client = clients[id % 2].clone();
            tokio::spawn(async move { echoed(&client, id as u64 + 1, id * 53 % 9000).await })
        });
        join_all(calls).await.into_iter().for_each(Result::unwrap);
        for rig in [east, west] {
            assert_eq!(
                (
                    rig.handle.stats().calls,
                    rig.handle.stats().connections_made
                ),
                (512, 1)
            );
            rig.kill().await;
        }
    }
}

async fn no_more_than_max_calls_run_at_once(fabric: Fabric) {
    let rig = Rig::start_with(&fabric.address(), Server::builder().max_calls(10)).await;
    let (client, _channel) = rig.connect().await;
    let slow = |id| {
        client.run(Order {
            delay_ms: 300,
            ..order(id, 1)
        })
    };
    futures::future::try_join_all((1..=30).map(slow))
        .await
        .unwrap();
    assert_eq!(rig.kill().await.0.peak(), 10);
}

async fn the_smallest_queues_carry_data_cancels_and_pings_at_once(fabric: Fabric) {
    let (ping, patience) = (Duration::from_millis(10), Duration::from_secs(20));
    let server = Server::builder()
        .slots(3)
        .slot_size(512)
        .keepalive(ping, patience);
    let rig = Rig::start_with(&fabric.address(), server).await;
    let channel = rig
        .builder()
        .slots(3)
        .slot_size(512)
        .keepalive(ping, patience);
    let channel = channel.connect().await.unwrap();
    let client = Client::new(channel.clone());
    let calls = (1..=200).map(async |id| {
        let doomed = Order {
            fate: Fate::Hang.into(),
            ..order(0, 3000)
        };
        let mut cancelled = Box::pin(client.run(doomed));
        assert!(poll_immediate(&mut cancelled).await.is_none());
        echoed(&client, id, id as usize * 17).await;
    });
    join_all(calls).await;
    rig.assert_idle(&channel).await;
    assert_eq!(channel.stats().connections_made, 1);
}

async fn limit_bad_calls_get_clear_errors_and_others_go_on(fabric: Fabric) {
    let rig = Rig::start(&fabric.address()).await;
    let (client, channel) = rig.connect().await;
    let raw = raw::Client::new(channel.clone());
    let long = format!("/a/{}", "b".repeat(253));
    for (method, code, cause) in [
        (
            "/probe.v1.Probe/Nope",
            Code::Unimplemented,
            r#"probe.v1.Probe has no method "Nope""#,
        ),
        (
            "/probe.v1.Prob/Run",
            Code::Unimplemented,
            r#"no service "probe.v1.Prob""#,
        ),
        (
            "/probe.v1.Probe/Run",
            Code::Internal,
            "not a valid rdma_rpc_tests::pb::Order",
        ),
        ("no slash", Code::InvalidArgument, "is not a path"),
        (&long, Code::InvalidArgument, "at most 255"),
    ] {
        assert_fails(
            raw.unary(Method::new(method), Bytes::from_static(b"\xff\xff"))
                .await,
            code,
            cause,
        );
        echoed(&client, 1, 10).await;
    }
    let nothing = Request::new(Body::empty()).with_method("/probe.v1.Probe/Run");
    assert_fails(raw.call(nothing).await, Code::Internal, "had no message");
    let panics = client
        .run(Order {
            fate: Fate::Panic.into(),
            ..order(2, 0)
        })
        .await;
    assert!(assert_fails(panics, Code::Internal, "the handler panicked").may_have_run());
    echoed(&client, 3, 0).await;
    rig.assert_idle(&channel).await;
    assert_eq!(channel.stats().connections_made, 1);
}

fn with_headers(headers: &MetadataMap, order: Order) -> Request<Order> {
    let mut request = Request::new(order);
    *request.metadata_mut() = headers.clone();
    request
}

async fn limit_metadata_travels_both_ways_at_any_size_up_to_the_limit(fabric: Fabric) {
    let rig = Rig::start_with(&fabric.address(), Server::builder().slot_size(8192)).await;
    let (client, _) = rig.connect().await;
    for (binary, message) in [(0, 0), (100, 200_000), (9000, 10), (60_000, 200_000)] {
        let mut headers = MetadataMap::new();
        headers.append("Repeated", "one".into());
        headers.append("blob-bin", pattern(1, binary).into());
        headers.append("repeated", "twö".into());
        let response = client
            .run(with_headers(&headers, order(1, message)))
            .await
            .unwrap();
        assert!(response.metadata() == &headers && response.trailers() == &headers);
        assert_eq!(response.metadata().get_all("repeated").count(), 2);
        assert!(response.into_inner() == order(1, message));
    }
    for (key, value, code, cause) in [
        (
            "big-bin",
            vec![0; 65_536],
            Code::ResourceExhausted,
            "65575 B is over the receiver's max_metadata limit of 65536 B",
        ),
        (
            "a key",
            vec![],
            Code::InvalidArgument,
            r#"the metadata key "a key""#,
        ),
        (
            "text",
            vec![b'\n'],
            Code::InvalidArgument,
            r#"must end in "-bin""#,
        ),
    ] {
        let mut headers = MetadataMap::new();
        headers.insert(key, value.into());
        let outcome = client.run(with_headers(&headers, order(2, 0))).await;
        assert!(!assert_fails(outcome, code, cause).may_have_run());
    }
    assert_eq!(rig.record.runs(2), 0);
}

async fn a_status_keeps_its_text_details_and_trailers(fabric: Fabric) {
    const TEXT: &str = "\t\nnot ☺ here\r\n";
    let fail = tower::service_fn(
        async |request: Request<Bytes>| -> Result<Response<Bytes>, Status> {
            if request.method().name() == "Forward" {
                // This failure did not run, but the handler that passes it on did.
                let nowhere =
                    raw::Client::new(Channel::builder("mem://nowhere").fail_fast().lazy());
                return nowhere.unary("/a/B", Bytes::new()).await;
            }
            let mut status = Status::with_details(Code::NotFound, TEXT, request.into_inner());
            status
                .metadata_mut()
                .insert("retry-bin", vec![0, 255].into());
            Err(status)
        },
    );
    let server = Server::builder().add_named_service("a", raw::Unary::new(fail));
    let rig = Rig::serve(
        as_run(server).bind(fabric.address()).await.unwrap(),
        &Probe::default(),
    );
    let client = raw::Client::new(rig.connect().await.1);
    let status = assert_fails(
        client.unary("/a/B", pattern(1, 20_000)).await,
        Code::NotFound,
        TEXT,
    );
    assert!(status.details() == pattern(1, 20_000));
    assert_eq!(
        status.metadata().get("retry-bin").unwrap().as_bytes(),
        [0, 255]
    );
    let too_long = client.unary("/a/B", pattern(1, 70_000)).await;
    assert_fails(
        too_long,
        Code::ResourceExhausted,
        "a status (NotFound) with trailers of 70",
    );
    let forwarded = client.unary("/a/Forward", Bytes::new()).await;
    assert!(assert_fails(forwarded, Code::Unavailable, "nothing is listening").may_have_run());
}

async fn a_handler_sees_its_method_peer_and_deadline(fabric: Fabric) {
    let describe = tower::service_fn(async |request: Request<Bytes>| {
        let left = request
            .deadline()
            .map(|at| (at - std::time::Instant::now()).as_secs() / 100);
        let scheme = request.peer().unwrap().address().scheme();
        let (method, from) = (request.method(), request.remote_addr().unwrap().ip());
        let text = format!(
            "{} {} {scheme} {from} {left:?}",
            method.service(),
            method.name()
        );
        Ok::<_, Status>(Response::new(Bytes::from(text)))
    });
    let server = Server::builder().add_named_service("a.B", raw::Unary::new(describe));
    let rig = Rig::serve(
        as_run(server).bind(fabric.address()).await.unwrap(),
        &Probe::default(),
    );
    let client = raw::Client::new(rig.connect().await.1);
    let host = if let Fabric::Sim(_) = fabric {
        "127.0.0.1"
    } else {
        rig.address.host()
    };
    for (timeout, left) in [
        (Duration::from_secs(799), "Some(7)"),
        (Duration::MAX, "None"),
    ] {
        let reply = client
            .unary("/a.B/C", Request::new(Bytes::new()).with_timeout(timeout))
            .await;
        let expected = format!("a.B C {} {host} {left}", rig.address.scheme());
        assert_eq!(reply.unwrap().into_inner(), expected);
    }
}

async fn a_dropped_call_cancels_its_handler_and_spares_the_next(fabric: Fabric) {
    let rig = Rig::start_with(&fabric.address(), Server::builder().max_calls(1)).await;
    let (client, channel) = rig.connect().await;
    for len in [10, 30_000, 300_000] {
        for polls in 0..30 {
            let mut call = Box::pin(client.run(order(1, len)));
            for _ in 0..polls {
                if poll_immediate(&mut call).await.is_some() {
                    break;
                }
                tokio::task::yield_now().await;
            }
            drop(call);
            echoed(&client, 2, len).await;
        }
    }
    let hangs = client.run(Order {
        fate: Fate::Hang.into(),
        ..order(3, 0)
    });
    tokio::select! {
        _ = hangs => panic!("the handler should hang"),
        () = eventually("the handler runs", || rig.record.runs(3) == 1) => {}
    }
    rig.assert_idle(&channel).await;
    assert_eq!(channel.stats().connections_made, 1);
}

async fn ten_thousand_cancels_leave_no_record(fabric: Fabric) {
    let rig = Rig::start(&fabric.address()).await;
    let (client, channel) = rig.connect().await;
    let (orders, queue) = futures::channel::mpsc::unbounded::<Order>();
    let long = tokio::spawn({
        let client = client.clone();
        async move { client.upload(queue).await }
    });
    for _ in 0..100 {
        let mut calls = join_all((0..100).map(|_| client.run(order(0, 64))));
        poll_immediate(&mut calls).await;
        // Its reply comes after theirs have left, or with them.
        echoed(&client, 1, 1).await;
        drop(calls);
        assert!(channel.stats().connections[0].active_calls <= 201);
    }
    orders.unbounded_send(order(2, 5)).unwrap();
    drop(orders);
    assert_eq!(long.await.unwrap().unwrap().into_inner().id, 2);
    rig.assert_idle(&channel).await;
    assert_eq!(channel.stats().connections_made, 1);
}

async fn calls_that_time_out_before_large_replies_leave_nothing(fabric: Fabric) {
    let rig = Rig::start(&fabric.address()).await;
    let (client, channel) = rig.connect().await;
    let large = Order {
        reply_size: 1 << 20,
        delay_ms: 5,
        ..order(1, 0)
    };
    for round in 0..125 {
        let calls = (0..8).map(|_| {
            client.run(
                Request::new(large.clone()).with_timeout(Duration::from_micros(4000 + round * 16)),
            )
        });
        for outcome in join_all(calls).await {
            assert!(outcome.is_ok() || outcome.unwrap_err().code() == Code::DeadlineExceeded);
        }
    }
    rig.assert_idle(&channel).await;
    assert!(client.run(large).await.unwrap().into_inner().data == pattern(1, 1 << 20));
    assert_eq!(channel.stats().connections_made, 1);
}

async fn small_calls_overtake_a_large_one(fabric: Fabric) {
    // The simulation's pieces take no time, so only its chunks can be overtaken.
    if let Fabric::Sim(sim) = &fabric {
        sim.hardware(|hardware| hardware.bulk = false);
    }
    let rig = Rig::start(&fabric.address()).await;
    let (client, channel) = rig.connect().await;
    let moved = || {
        let stats = channel.stats().transport;
        stats.copied_bytes + stats.direct_bytes
    };
    // siw sends a whole window within one post, so two turns can move all of a message.
    for _ in 0..12 {
        let before = moved();
        let large = tokio::spawn({
            let client = client.clone();
            async move { echoed(&client, 1, 15 << 20).await }
        });
        let mut is_overtaken = false;
        while !large.is_finished() {
            echoed(&client, 2, 10).await;
            is_overtaken |= (1 << 20..14 << 20).contains(&((moved() - before) % (15 << 20)));
        }
        large.await.unwrap();
        if is_overtaken {
            return;
        }
    }
    panic!("no small call ended in the middle of a large one");
}

async fn more_methods_than_have_numbers_all_work(fabric: Fabric) {
    let (_rig, client) = bytes_echo(&fabric, Server::builder()).await;
    for _ in 0..2 {
        let calls = (0..1100).map(async |index| {
            let path = format!("/service{index}/Name");
            assert_eq!(
                client
                    .unary(path.clone(), Bytes::new())
                    .await
                    .unwrap()
                    .into_inner(),
                path
            );
        });
        join_all(calls).await;
    }
}
