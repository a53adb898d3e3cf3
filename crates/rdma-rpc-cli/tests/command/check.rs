//! `check`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use rdma_rpc::{Body, Request, Response, Server, Status, raw};
use serde_json::Value;

use crate::{
    mock,
    support::{LOOPBACK, run, serve, start},
};

/// The JSON report on a new server at `address`, which must show every case passed.
pub(crate) fn passing_report(address: &str) -> Value {
    let (_server, address) = serve(&format!("{address} --keepalive 1s,4s"));
    let report = run(&format!("check {address} --json")).json();
    let results = report["results"].as_array().unwrap();
    let passed = results.iter().filter(|it| it["outcome"] == "passed");
    assert_eq!((passed.count(), results.len()), (11, 11), "{report:#}");
    assert_eq!(report["passed"], true);
    assert!(report["speed"]["bytes_per_sec"].as_u64().unwrap() > 0);
    report
}

#[test]
fn a_sound_server_passes_every_case() {
    let report = passing_report(LOOPBACK);
    assert_eq!(report["server"]["kernel"], report["client"]["kernel"]);
    assert!(report["server"]["device"].is_null());
}

#[test]
fn an_absent_server_is_a_fault_and_still_gives_a_report() {
    let ended = run("check mem://nobody");
    for part in [
        "client  rdma-rpc ",
        "FAULT   connect",
        "skipped unary",
        "FAILED, with 1 fault",
    ] {
        ended.fails(1, part);
    }
    let ended = run("check mem://nobody --json");
    let report: Value = serde_json::from_str(&ended.stdout).unwrap();
    assert_eq!(
        (ended.code, &report["passed"]),
        (Some(1), &Value::Bool(false))
    );
    assert_eq!(report["results"][0]["outcome"], "fault");
}

/// An echo service with unary calls alone, whose reply is what `answer` makes of the request. Of the
/// check service it has only `Describe`.
fn echo_through(answer: fn(Bytes) -> Option<Result<Bytes, Status>>) -> String {
    let call = move |request: Request<Bytes>| async move {
        match answer(request.into_inner()) {
            Some(reply) => reply.map(Response::new),
            None => std::future::pending().await,
        }
    };
    let service = raw::Unary::new(tower::service_fn(call));
    let describe = async |request: Request<Body>| match request.method().name() {
        "Describe" => Ok(Response::new(Body::from(Bytes::new()))),
        _ => Err(Status::unimplemented("not here")),
    };
    let server = Server::builder().add_named_service("rdma_rpc.echo.v1.Echo", service);
    mock::start(server.add_named_service("rdma_rpc.check.v1.Check", tower::service_fn(describe)))
}

#[test]
fn a_case_that_the_server_lacks_is_a_fault() {
    let check = start(&format!(
        "check {}",
        echo_through(|request| Some(Ok(request)))
    ));
    assert!(check.until(" unary ").starts_with("ok"));
    let line = check.until(" client stream ");
    assert!(
        line.starts_with("FAULT") && line.contains("not here"),
        "{line}"
    );

    let bare = run(&format!("check {}", mock::start(Server::builder())));
    bare.fails(1, "is this `rdma-rpc serve`?");
}

#[test]
fn one_wrong_byte_at_one_size_is_found() {
    let address = echo_through(|request| {
        let mut reply = request.to_vec();
        if reply.len() == 8170 {
            reply[5000] ^= 1;
        }
        Some(Ok(reply.into()))
    });
    let check = start(&format!("check {address}"));
    let line = check.until(" unary ");
    assert!(
        line.starts_with("FAULT") && line.contains("8167 B: the reply differs"),
        "{line}"
    );
}

#[test]
fn the_mtu_is_named_only_when_large_messages_keep_failing() {
    let always = echo_through(|request| (request.len() < 1500).then_some(Ok(request)));
    let ended = run(&format!("check {always}"));
    ended.fails(
        1,
        "messages of 950 B pass and those of 2000 B time out, so the MTU",
    );
    ended.fails(1, "FAILED, with 1 fault");

    static LOST: AtomicBool = AtomicBool::new(false);
    let once = echo_through(
        |request| match request.len() > 1500 && !LOST.swap(true, Relaxed) {
            true => Some(Err(Status::unavailable("lost"))),
            false => Some(Ok(request)),
        },
    );
    let ended = run(&format!("check {once}"));
    ended.fails(1, "though the next got through");
    assert!(!ended.stdout.contains("MTU"), "{ended:?}");
}

#[test]
fn the_text_of_a_server_stays_text() {
    let address = echo_through(|_| Some(Err(Status::internal("\x1b[31m\nok      all"))));
    for arguments in ["", "--json"] {
        let ended = run(&format!("check {address} {arguments}"));
        ended.fails(1, "[31m");
        assert!(
            !ended.stdout.contains('\x1b') && !ended.stdout.contains("\nok"),
            "{ended:?}"
        );
    }
}

#[test]
fn the_service_refuses_pieces_of_no_size() {
    let (_server, address) = serve(LOOPBACK);
    let split = format!("call {address} rdma_rpc.check.v1.Check/Split");
    run(&format!(r#"{split} {{"payload":"AQ=="}}"#)).fails(1, "at least 1");
}
