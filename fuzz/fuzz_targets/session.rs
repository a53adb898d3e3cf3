//! Any packets from a client that has begun a session, to a whole server. It must end the
//! connection or go on, and be left with nothing.

#![no_main]

use std::time::Duration;

use rdma_rpc::Server;
use rdma_transport::testing::{RawPeer, Resources, Sim};
use tokio::time::{sleep, timeout};

const SECOND: Duration = Duration::from_secs(1);
/// HELLO with the RESUME bit and default limits, then BEGIN for frames of 8184 B and 1 s.
const OPENING: [&[u8]; 2] = [
    b"\0\0\0\0\x34\0\0\x01\x04\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\
      CALL\0\x04\0\0\0\0\x02\0\0\0\x02\0\0\0\0\x01\0\0\x01\0\0\0\0\x40\0\0\0\0",
    b"\0\0\0\0\x08\0\0\x04\xf8\x1f\0\0\xe8\x03\0\0",
];
const BEGUN: u8 = 5;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // The runtime catches a task's panic, but libFuzzer's hook has aborted by then.
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(run(input));
});

/// The input is packets of one frame, each given as a length, credits and flags, a kind and the content.
async fn run(mut input: &[u8]) {
    let sim = Sim::new();
    let server = Server::builder()
        .max_message(1 << 20)
        .max_attachment(1 << 20);
    let server = server.add_reflection().bind(sim.address()).await.unwrap();
    let serving = tokio::spawn(server.serve());

    let mut peer = RawPeer::connect(&sim.address(), &RawPeer::HANDSHAKE)
        .await
        .unwrap();
    for packet in OPENING {
        peer.send(packet).await.unwrap();
    }
    while peer.receive().await.unwrap().get(7) != Some(&BEGUN) {}
    while let [len, header, kind, rest @ ..] = input {
        let content;
        (content, input) = rest.split_at(rest.len().min((*len).into()));
        let headers = [
            header & 3,
            0,
            header >> 5,
            0,
            content.len() as u8,
            0,
            0,
            *kind,
        ];
        if peer.send(&[&headers, content].concat()).await.is_err() {
            break;
        }
        let _ = timeout(SECOND / 1000, peer.receive()).await;
    }
    drop(peer);
    sleep(3 * SECOND).await;
    assert_eq!(
        sim.resources(),
        Resources {
            ids: 1,
            ..Resources::default()
        }
    );
    serving.abort();
}
