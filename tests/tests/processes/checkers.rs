//! The probe's own checks fail when they should, since every other test here relies on them.

use std::{fs, process::Command};

use bytes::Bytes;
use rdma_rpc::{Request, Response, Server, Status, raw};
use rdma_transport::testing::Fabric;

use crate::site::{PROBE, Site};

#[track_caller]
fn assert_complains(probe: &mut Command, complaint: &str) {
    let output = probe.output().unwrap();
    let text = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && text.contains(complaint),
        "{text}"
    );
}

#[test]
fn the_audit_finds_each_broken_promise() {
    const NOT_RUN: u64 = 1 << 63;
    let site = Site::new(Fabric::Tcp);
    for (runs, verdicts, complaint) in [
        ([1, 2, 1], [1, 2], "call 1 ran twice"),
        ([1, 2, 3], [1, 3 | NOT_RUN], "call 3 ran, but"),
        ([1, 2, 3], [1, 4], "call 4 succeeded without running"),
    ] {
        let write = |name, bytes: Vec<u8>| fs::write(site.folder.join(name), bytes).unwrap();
        write("runs", runs.map(u64::to_le_bytes).concat());
        write("verdicts", verdicts.map(u64::to_le_bytes).concat());
        assert_complains(&mut site.audit_command(), complaint);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn one_wrong_bit_is_noticed() {
    let flip = tower::service_fn(async |request: Request<Bytes>| {
        let mut reply = request.into_inner().to_vec();
        *reply.last_mut().unwrap() ^= 1;
        Ok::<_, Status>(Response::new(Bytes::from(reply)))
    });
    let server = Server::builder().fallback_service(raw::Unary::new(flip));
    let server = server.bind(Fabric::Tcp.address()).await.unwrap();
    let mut echo = Command::new(PROBE);
    echo.args(["echo", &server.local_address().to_string()]);
    tokio::spawn(server.serve());
    echo.args(["--size", "100000", "--at-once", "1"]);
    assert_complains(&mut echo, "the wrong message came back");
}
