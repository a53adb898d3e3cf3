//! Where tonic or an HTTP layer does something that a plain translation would get wrong.

use std::{
    convert::Infallible,
    future::{pending, ready},
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, channel::mpsc, stream};
use http::{HeaderMap, HeaderName};
use http_body::Frame;
use http_body_util::StreamBody;
use rdma_rpc::{Body, Code, Request, Response, Server, Status, raw};
use rdma_rpc_tonic::{Channel, may_have_run, service};
use rdma_transport::testing::{Fabric, Sim, eventually};
use tonic::codec::CompressionEncoding::{Deflate, Gzip};
use tower::{ServiceExt, service_fn};

use crate::{
    grpc::{interop_client::InteropClient, interop_server::InteropServer},
    handlers::{Handlers, answer},
    pb::Ask,
    rig::{Rig, TonicClient, ask, native_server, tonic_server},
};

type HttpRequest = http::Request<tonic::body::Body>;
type Headers = &'static [(&'static str, &'static str)];

fn sim() -> Fabric {
    Fabric::Sim(Sim::new())
}

fn header_map(headers: Headers) -> HeaderMap {
    let entry =
        |&(name, value): &(_, &str)| (HeaderName::from_static(name), value.parse().unwrap());
    headers.iter().map(entry).collect()
}

#[track_caller]
fn assert_status(status: &tonic::Status, code: tonic::Code, part: &str) {
    assert!(
        status.code() == code && status.message().contains(part),
        "{status:?}"
    );
}

/// The messages that a native client gets from an HTTP service that answers like this.
async fn answered(
    status: u16,
    headers: Headers,
    chunks: Vec<&'static [u8]>,
    trailers: Headers,
) -> Result<Vec<Bytes>, Status> {
    let http = service_fn(move |_: HttpRequest| {
        let data = chunks.clone().into_iter().map(Bytes::from).map(Frame::data);
        let frames = data.chain([Frame::trailers(header_map(trailers))]);
        let body = StreamBody::new(stream::iter(frames).map(Ok::<_, Infallible>));
        let mut response = http::Response::new(body);
        *response.status_mut() = status.try_into().unwrap();
        *response.headers_mut() = header_map(headers);
        ready(Ok::<_, Infallible>(response))
    });
    let request = Request::new(Body::from(Bytes::new())).with_method("/a.B/C");
    let mut body = service(http).oneshot(request).await?.into_inner();
    let mut messages = Vec::new();
    while let Some(part) = body.next().await {
        if let rdma_rpc::body::Part::Message(payload, _) = part? {
            messages.push(payload.into_bytes());
        }
    }
    Ok(messages)
}

const OK: Headers = &[("grpc-status", "0")];

#[tokio::test]
async fn messages_are_found_wherever_a_layer_cuts_the_body() {
    let body: &[u8] = b"\0\0\0\0\x03abc\0\0\0\0\0\0\0\0\0\x07seventh";
    for size in 1..=body.len() {
        let messages = answered(200, &[], body.chunks(size).collect(), OK).await;
        assert_eq!(messages.unwrap(), ["abc", "", "seventh"], "cut at {size}");
    }
}

#[tokio::test]
async fn a_broken_http_response_fails_with_its_cause() {
    let bad_details: Headers = &[("grpc-status", "5"), ("grpc-status-details-bin", "!!")];
    let none: Headers = &[];
    let one: &[u8] = b"\0\0\0\0\x01a";
    type Case<'a> = (u16, Headers, &'a [u8], Headers, Code, &'a str);
    let cases: [Case<'_>; 9] = [
        (200, bad_details, b"", none, Code::Internal, "details-bin"),
        (200, none, one, bad_details, Code::Internal, "details-bin"),
        (200, &[("x-bin", "!")], one, OK, Code::Internal, "x-bin"),
        (200, none, one, none, Code::Internal, "no grpc-status"),
        (
            200,
            none,
            b"\0\xff\xff\xff\xffa",
            OK,
            Code::Internal,
            "middle",
        ),
        (200, none, b"<html>", OK, Code::Internal, "not gRPC"),
        (
            200,
            none,
            b"\x01\0\0\0\0",
            OK,
            Code::Internal,
            "no grpc-encoding",
        ),
        (401, none, b"who?", none, Code::Unauthenticated, "HTTP 401"),
        (503, none, b"", none, Code::Unavailable, "HTTP 503"),
    ];
    for (http, headers, body, trailers, code, part) in cases {
        let status = answered(http, headers, vec![body], trailers)
            .await
            .unwrap_err();
        assert!(
            status.code() == code && status.message().contains(part),
            "{status:?}"
        );
    }
}

#[tokio::test]
async fn a_small_unary_call_is_a_single_body_and_one_send_each_way() {
    let bridged = service(InteropServer::new(Handlers::default()));
    let checked = bridged
        .map_request(|request: Request<Body>| {
            assert!(request.get_ref().as_single().is_some() && request.metadata().is_empty());
            request
        })
        .map_response(|response: Response<Body>| {
            assert!(response.get_ref().as_single().is_some() && response.metadata().is_empty());
            response
        });
    let rig = Rig::of(&sim(), checked).await;
    let sends = || [rig.channel.stats(), rig.handle.stats()].map(|side| side.transport.sends);
    let mut client = rig.tonic_client();
    client.unary(ask(64, &[64])).await.unwrap();
    let before = sends();
    for _ in 0..100 {
        client.unary(ask(64, &[64])).await.unwrap();
    }
    assert_eq!(sends(), before.map(|count| count + 100));
}

#[tokio::test]
async fn grpc_timeout_becomes_the_deadline_and_reaches_the_handler() {
    let (timeouts, mut seen) = mpsc::unbounded();
    let stuck = service_fn(move |request: HttpRequest| {
        timeouts
            .unbounded_send(request.headers()["grpc-timeout"].clone())
            .unwrap();
        pending::<Result<http::Response<tonic::body::Body>, Infallible>>()
    });
    let rig = Rig::of(&sim(), service(stuck)).await;
    let call = async |timeout: &str| {
        let mut request = tonic::Request::new(Ask::default());
        request
            .metadata_mut()
            .insert("grpc-timeout", timeout.parse().unwrap());
        rig.tonic_client().unary(request).await.unwrap_err()
    };
    assert_status(&call("500m").await, tonic::Code::DeadlineExceeded, "");
    let left = seen.next().await.unwrap();
    let micros = match left.to_str().unwrap().split_at(left.len() - 1) {
        (count, "u") => count.parse::<u64>().unwrap(),
        (count, "n") => count.parse::<u64>().unwrap() / 1000,
        other => panic!("{other:?}"),
    };
    assert!((1..=500_000).contains(&micros), "{left:?}");

    for bad in ["", "5", "S", "-1S", "5s", "100000000n"] {
        assert_status(&call(bad).await, tonic::Code::Internal, "grpc-timeout");
    }
}

#[tokio::test]
async fn a_cancelled_upload_is_not_a_clean_end() {
    let handlers = Handlers::default();
    let body = Body::from_stream(stream::iter([Err(Status::cancelled("the client left"))]));
    let request = Request::new(body).with_method("/interop.v1.Interop/Upload");
    let server = service(InteropServer::new(handlers.clone()));
    let status = server.oneshot(request).await.unwrap_err();
    assert_eq!(
        (status.code(), status.message()),
        (Code::Aborted, "the client left")
    );
    assert_eq!(handlers.whole_uploads(), 0);
}

#[tokio::test]
async fn tonics_cancellation_handle_cancels_the_call() {
    let rig = Rig::start(&sim(), tonic_server).await;
    let mut request = tonic::Request::new(stream::pending::<Ask>());
    let handle = request.cancellation_handle();
    let mut client = rig.tonic_client();
    let (reply, ()) = tokio::join!(client.upload(request), async {
        eventually("the upload began", || rig.handlers.readers() == 1).await;
        handle.cancel();
    });
    assert_status(&reply.unwrap_err(), tonic::Code::Cancelled, "");
    eventually("the handler stopped", || rig.handlers.readers() == 0).await;
    assert_eq!(rig.handlers.whole_uploads(), 0);
}

#[tokio::test]
async fn a_peers_metadata_cannot_forge_a_status_or_panic_tonic() {
    let forger = service_fn(async |_: Request<Bytes>| {
        let mut response = Response::new(Bytes::new());
        for key in ["grpc-status", "grpc-status-details-bin", "grpc-encoding"] {
            response.metadata_mut().insert(key, "!".into());
            response.trailers_mut().insert(key, "!".into());
        }
        response.metadata_mut().insert("kept", "yes".into());
        Ok::<_, Status>(response)
    });
    let rig = Rig::of(&sim(), raw::Unary::new(forger)).await;
    let reply = rig.tonic_client().unary(Ask::default()).await.unwrap();
    assert_eq!(reply.metadata().get("kept").unwrap(), "yes");
}

#[tokio::test]
async fn limit_more_metadata_than_a_header_map_holds_is_an_error() {
    let mut request = Request::new(Body::empty()).with_method("/interop.v1.Interop/Unary");
    for index in 0..40_000 {
        request
            .metadata_mut()
            .append(format!("k{index}"), "".into());
    }
    let server = service(InteropServer::new(Handlers::default()));
    let status = server.oneshot(request).await.unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted, "{status}");
}

#[tokio::test]
async fn an_unreachable_server_is_unavailable_and_the_call_did_not_run() {
    let builder = rdma_rpc::Channel::builder(sim().address());
    let lazy = builder.connect_timeout(Duration::from_millis(50)).lazy();
    let mut client = TonicClient::new(Channel::new(lazy));
    let status = client.unary(Ask::default()).await.unwrap_err();
    assert_status(&status, tonic::Code::Unavailable, "no connection");
    assert!(!may_have_run(&status));

    let rig = Rig::start(&sim(), native_server).await;
    let failing = Ask {
        code: Code::Unavailable as i32,
        ..Ask::default()
    };
    assert!(may_have_run(
        &rig.tonic_client().unary(failing).await.unwrap_err()
    ));
}

#[tokio::test]
async fn a_client_that_asks_for_compression_is_served() {
    let rig = Rig::start(&sim(), |handlers| {
        let server = InteropServer::new(handlers).accept_compressed(Gzip);
        Server::builder().add_service(service(server.send_compressed(Gzip)))
    })
    .await;
    let mut client = InteropClient::new(rig.bridge()).accept_compressed(Gzip);
    let reply = client.unary(ask(0, &[5000])).await.unwrap();
    assert!(reply.into_inner() == answer(5000));

    for encoding in [Gzip, Deflate] {
        let mut client = client.clone().send_compressed(encoding);
        let reply = client.unary(ask(3 << 20, &[])).await.unwrap();
        assert_eq!(reply.into_inner().total, 3 << 20);
        let asks = futures::stream::iter([0, 10, 100_000].map(|len| ask(len, &[])));
        assert_eq!(
            client.upload(asks).await.unwrap().into_inner().total,
            100_010
        );
    }
}

#[cfg(feature = "tls")]
#[tokio::test]
async fn a_tonic_interceptor_sees_the_callers_certificate_and_both_addresses() {
    use rdma_rpc::tls::{Certificate, ClientTlsConfig, Identity, ServerTlsConfig};
    use rdma_rpc_test_certificates::read;

    let describe = |request: tonic::Request<()>| {
        let certs = rdma_rpc_tonic::peer_certs(&request).unwrap();
        let is_ours = certs[0].windows(6).any(|part| part == b"client");
        let (local, remote) = (
            request.local_addr().unwrap(),
            request.remote_addr().unwrap(),
        );
        Err(tonic::Status::aborted(format!(
            "{is_ours} tcp://{local} {}",
            remote.ip()
        )))
    };
    let ca = Certificate::from_pem(read("ca.pem"));
    let own =
        ServerTlsConfig::new().identity(Identity::from_pem(read("server.pem"), read("server.key")));
    let server = Server::builder()
        .tls_config(own.client_ca_root(ca.clone()))
        .unwrap();
    let server = server.add_service(service(InteropServer::with_interceptor(
        Handlers::default(),
        describe,
    )));
    let server = server.bind(Fabric::Tcp.address()).await.unwrap();
    let address = server.local_address().clone();
    tokio::spawn(server.serve());

    let own =
        ClientTlsConfig::new().identity(Identity::from_pem(read("client.pem"), read("client.key")));
    let channel = rdma_rpc::Channel::builder(&address).tls_config(own.ca_certificate(ca));
    let mut client = InteropClient::new(rdma_rpc_tonic::Channel::new(channel.unwrap().lazy()));
    let status = client.unary(Ask::default()).await.unwrap_err();
    assert_eq!(status.message(), format!("true {address} 127.0.0.1"));
}

#[tokio::test]
async fn an_attachment_for_a_tonic_stub_is_an_error() {
    let rig = Rig::start(&sim(), tonic_server).await;
    let request = Request::new(Ask::default()).with_attachment(Bytes::from("bulk"));
    let status = rig.native_client().unary(request).await.unwrap_err();
    assert!(status.message().contains("attachment of 4 B"), "{status}");

    let attaching = service_fn(async |_: Request<Bytes>| {
        Ok::<_, Status>(Response::new(Bytes::new()).with_attachment(Bytes::from("bulk")))
    });
    let rig = Rig::of(&sim(), raw::Unary::new(attaching)).await;
    let status = rig.tonic_client().unary(Ask::default()).await.unwrap_err();
    assert_status(&status, tonic::Code::Unimplemented, "attachment of 4 B");
}
