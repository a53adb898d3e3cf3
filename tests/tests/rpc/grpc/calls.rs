//! How calls map across.

use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use rdma_rpc::{Body, Channel, Code, ErrorKind, Request, Server, Status, raw, server::Cores};
use rdma_rpc_tests::{
    Probe, Rig, echoed, order,
    pb::{Fate, Order, probe_server::ProbeServer},
};
use rdma_transport::testing::{Sim, eventually};
use tower::util::MapRequestLayer;

use super::{ADDRESS, client::Client, download, fated, pause, start};

#[tokio::test]
async fn one_server_takes_native_calls_and_all_four_shapes_of_grpc() {
    let probe = Probe::default();
    let server = Server::builder().thread_per_core(Cores::count(2));
    let server = server.add_service(ProbeServer::new(probe.clone()));
    let server = server
        .bind_all([Sim::new().address().to_string(), ADDRESS.into()])
        .await
        .unwrap();
    let address = server.local_addresses()[1].clone();
    let rig = Rig::serve(server, &probe);
    echoed(&rig.connect().await.0, 1, 100).await;

    let client = Client::connect(&address).await;
    for len in [0, 1, 1030, 16_384, 65_530, 65_540, 3 << 20] {
        client.echoed(order(2, len)).await;
    }
    let mut upload = client.open("Upload", &[]).await;
    [0, 100_000, 5]
        .into_iter()
        .for_each(|len| upload.send(&order(3, len)));
    upload.end();
    assert_eq!(upload.next().await.unwrap().count, 3);
    upload.ends_with(Code::Ok, "").await;

    let mut replies = client.call("Download", &[], &download(50, 40_000)).await;
    for id in 1..=50 {
        assert!(replies.next().await.unwrap().data == order(id, 40_000).data);
    }
    replies.ends_with(Code::Ok, "").await;

    let mut chat = client.open("Chat", &[]).await;
    assert_eq!(chat.response().await.1["content-type"], "application/grpc");
    for id in 4..8 {
        chat.send(&order(id, 70_000));
        assert!(chat.next().await == Some(order(id, 70_000)));
    }
    chat.end();
    chat.ends_with(Code::Ok, "").await;
    assert_eq!(
        (
            rig.handle.stats().connections_made,
            rig.handle.stats().calls
        ),
        (2, 11)
    );

    let error = Channel::connect(address).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidAddress
            && error.to_string().contains("ordinary gRPC clients")
    );
}

#[tokio::test]
async fn metadata_the_caller_and_a_whole_status_travel() {
    let fail = tower::service_fn(async |request: Request<Bytes>| {
        assert_eq!(
            request.metadata().get("x-bin").unwrap().as_bytes(),
            b"\0\xff"
        );
        assert!(request.deadline().is_some() && request.remote_addr().unwrap().ip().is_loopback());
        let text = format!(" 100%\n☺ {}", request.peer().unwrap().address().scheme());
        let mut status =
            Status::with_details(Code::NotFound, text, Bytes::from_static(b"\xfb\xff"));
        *status.metadata_mut() = request.metadata().clone();
        status.metadata_mut().insert("grpc-status", "0".into());
        Err::<rdma_rpc::Response<Bytes>, _>(status)
    });
    let (_rig, client) =
        start(Server::builder().add_named_service("a", raw::Unary::new(fail))).await;
    let headers = [
        ("x-bin", "AP8="),
        ("x", "1"),
        ("x", "2"),
        ("grpc-timeout", "1M"),
    ];
    let trailers = client
        .call("/a/B", &headers, &order(0, 0))
        .await
        .ends_with(Code::NotFound, "")
        .await;
    assert_eq!(trailers["grpc-message"], "%20100%25%0A%E2%98%BA grpc");
    assert_eq!(trailers["grpc-status-details-bin"], "+/8");
    assert_eq!(trailers["x-bin"], "AP8");

    for method in ["Run", "Download"] {
        let mut call = client.call(method, &headers, &download(1, 1)).await;
        assert!(call.response().await.1.get_all("x").iter().eq(["1", "2"]));
        assert_eq!(call.ends_with(Code::Ok, "").await["x-bin"], "AP8");
    }
}

#[tokio::test]
async fn limit_each_failure_has_its_status_and_spares_the_connection() {
    let (_rig, client) = start(Server::builder()).await;
    let attaching = Order {
        attachment_size: 100,
        ..download(1, 0)
    };
    let long = format!("/a/{}", "b".repeat(300));
    for (method, order, code, part) in [
        ("Run", fated(Fate::Fail), Code::Aborted, "as ordered"),
        ("Download", fated(Fate::Fail), Code::Aborted, "as ordered"),
        (
            "Run",
            fated(Fate::Panic),
            Code::Internal,
            "the handler panicked",
        ),
        (
            "Download",
            fated(Fate::Panic),
            Code::Internal,
            "the handler panicked",
        ),
        (
            "Run",
            attaching.clone(),
            Code::Unimplemented,
            "attachment of 100 B",
        ),
        (
            "Download",
            attaching,
            Code::Unimplemented,
            "attachment of 100 B",
        ),
        ("Nope", order(0, 0), Code::Unimplemented, "no method"),
        ("/a/B", order(0, 0), Code::Unimplemented, "no service"),
        (&long, order(0, 0), Code::Unimplemented, "255"),
    ] {
        client
            .call(method, &[], &order)
            .await
            .ends_with(code, part)
            .await;
    }
    for (header, body, code, part) in [
        (("x", ""), &b""[..], Code::Internal, "had no message"),
        (
            ("x", ""),
            b"\0\0\0\0\0\0\0\0\0\0",
            Code::Internal,
            "more than one",
        ),
        (
            ("x", ""),
            b"\0\0\0\0\x02a",
            Code::Internal,
            "middle of a message",
        ),
        (("x", ""), b"{}", Code::Internal, "not gRPC"),
        (
            ("x", ""),
            b"\x01\0\0\0\0",
            Code::Internal,
            "no grpc-encoding",
        ),
        (("x-bin", "!"), b"", Code::Internal, "not base64"),
        (
            ("grpc-timeout", "soon"),
            b"",
            Code::Internal,
            "grpc-timeout",
        ),
        (
            ("grpc-encoding", "snappy"),
            b"",
            Code::Unimplemented,
            "snappy",
        ),
        (
            ("grpc-encoding", "gzip"),
            b"\x01\0\0\0\x01a",
            Code::Internal,
            "compressed",
        ),
        (
            ("grpc-encoding", "zstd"),
            b"\x01\0\0\0\x01a",
            Code::Internal,
            "compressed",
        ),
    ] {
        let mut call = client.open("Run", &[header]).await;
        call.send_bytes(body.into());
        call.end();
        call.ends_with(code, part).await;
    }
    for other in ["application/grpc-web", "application/grpc+json", "text/html"] {
        let mut call = client
            .call("Run", &[("content-type", other)], &order(1, 0))
            .await;
        assert_eq!(call.response().await.0, 415);
        call.ends_with(Code::Unimplemented, other).await;
    }
    for same in ["application/grpc+proto", "Application/gRPC; charset=utf-8"] {
        let call = client
            .call("Run", &[("content-type", same)], &order(1, 0))
            .await;
        call.ends_with(Code::Ok, "").await;
    }
    client.echoed(order(2, 10)).await;
}

#[tokio::test]
async fn a_deadline_ends_the_handler_even_if_nobody_reads_and_a_layer_can_shorten_it() {
    let shorten = MapRequestLayer::new(|request: Request<Body>| {
        match request.metadata().contains_key("hurry") {
            true => request.with_timeout(Duration::from_millis(50)),
            false => request,
        }
    });
    let probe = Probe::default();
    let server = Server::builder()
        .layer(shorten)
        .add_service(ProbeServer::new(probe.clone()));
    let rig = Rig::serve(server.bind(ADDRESS).await.unwrap(), &probe);
    let client = Client::connect(&rig.address).await;
    for headers in [
        &[("grpc-timeout", "50m")][..],
        &[("hurry", "")],
        &[("grpc-timeout", "99999999H"), ("hurry", "")],
    ] {
        let call = client.call("Run", headers, &fated(Fate::Hang)).await;
        call.ends_with(Code::DeadlineExceeded, "").await;
        assert_eq!(rig.record.running(), 0);
    }
    let unread = client
        .call(
            "Download",
            &[("grpc-timeout", "50m")],
            &download(1000, 30_000),
        )
        .await;
    pause().await;
    let produced = rig.record.produced();
    unread.ends_with(Code::DeadlineExceeded, "").await;
    assert!(produced < 20 && rig.record.produced() == produced);
}

#[tokio::test]
async fn an_upload_that_is_given_up_in_any_way_never_ends_cleanly() {
    let rig = start(Server::builder()).await.0;
    for way in 0..4 {
        let client = Client::connect(&rig.address).await;
        let mut call = client
            .open(
                "Upload",
                &[("grpc-timeout", if way == 3 { "3S" } else { "1H" })],
            )
            .await;
        call.send(&order(1, 10));
        eventually("it has begun", || rig.record.runs(1) > way).await;
        match way {
            0 => call.request.send_reset(h2::Reason::CANCEL),
            1 => call.request.send_reset(h2::Reason::NO_ERROR),
            2 => client.task.abort(),
            _ => {
                call.response().await;
                call.end();
            }
        }
        eventually("it has ended", || rig.record.uploads().len() > way).await;
        assert_eq!(rig.record.uploads()[way], Err(Code::Cancelled), "way {way}");
    }
}

#[tokio::test]
async fn a_cancel_drops_the_handler() {
    let (rig, client) = start(Server::builder()).await;
    for method in ["Run", "Chat"] {
        let call = client.call(method, &[], &fated(Fate::Hang)).await;
        eventually("it runs", || rig.record.running() == 1).await;
        drop(call);
        eventually("it has stopped", || rig.record.running() == 0).await;
    }
}

#[tokio::test]
async fn a_shutdown_lets_calls_finish_until_its_grace_is_over() {
    let (rig, client) = start(Server::builder().shutdown_grace(Duration::from_secs(4))).await;
    let (idle, record) = (Client::connect(&rig.address).await, rig.record.clone());
    let _silent = super::client::socket(&rig.address).await;
    let _hung = client.call("Run", &[], &fated(Fate::Hang)).await;
    let mut chat = client.open("Chat", &[]).await;
    chat.response().await;
    idle.echoed(order(2, 0)).await;
    let finish = async {
        idle.task.await.unwrap().unwrap();
        chat.send(&order(3, 10));
        chat.end();
        assert_eq!(chat.next().await, Some(order(3, 10)));
        chat.ends_with(Code::Ok, "").await;
        assert_eq!(record.running(), 1);
    };
    tokio::join!(rig.shut_down(), finish);
    eventually("the last handler is gone", || record.running() == 0).await;
}

#[tokio::test]
async fn a_connection_is_in_the_stats_while_it_is_open() {
    let (rig, client) = start(Server::builder()).await;
    client.echoed(order(1, 0)).await;
    let large = Order {
        fate: Fate::Hang.into(),
        ..order(2, 400_000)
    };
    let _hung = client.call("Run", &[], &large).await;
    eventually("it runs", || rig.record.running() == 1).await;
    let [open] = &rig.handle.stats().connections[..] else {
        panic!("{:?}", rig.handle.stats())
    };
    assert_eq!(open.peer.address().scheme(), rdma_rpc::Scheme::Grpc);
    assert_eq!(
        (open.calls, open.active_calls, open.request_bytes),
        (2, 1, large.encoded_len())
    );
    client.task.abort();
    eventually("it is gone", || rig.handle.stats().connections.is_empty()).await;
    assert_eq!(rig.handle.stats().calls, 2);
}

#[tokio::test]
async fn a_channel_that_is_served_passes_on_a_stream_that_has_not_ended() {
    let backend = Rig::start(&Sim::new().address()).await;
    let proxy = Server::builder().fallback_service(backend.connect().await.1);
    let proxy = Rig::serve(proxy.bind(ADDRESS).await.unwrap(), &Probe::default());
    let mut chat = Client::connect(&proxy.address)
        .await
        .open("Chat", &[])
        .await;
    chat.send(&order(1, 5));
    let reply = tokio::time::timeout(std::time::Duration::from_secs(30), chat.next()).await;
    assert_eq!(reply.unwrap(), Some(order(1, 5)));
}
