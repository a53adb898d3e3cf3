//! Peers that break the transport's protocol get a named error, and harm no one else.

use std::time::{Duration, Instant};

use futures::TryStreamExt;
use rdma_transport::{
    Config, Connection, Connector, ErrorKind, Listener, RejectReason, on_every_fabric,
    testing::{Fabric, RawPeer, Sim},
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

on_every_fabric!(
    each_malformed_packet_ends_only_its_connection,
    optional_frames_flags_and_features_are_ignored,
    limit_a_flood_of_pings_is_cut_off,
    half_a_handshake_times_out,
    a_token_opens_nothing_unless_it_was_issued,
);

fn packet(credits: u8, flags: u8, frames: &[(u8, &[u8])]) -> Vec<u8> {
    let mut bytes = vec![credits, 0, flags, 0];
    for (kind, content) in frames {
        bytes.extend([content.len() as u8, 0, 0, *kind]);
        bytes.extend(*content);
    }
    bytes
}

/// Shakes hands, offering every feature there will ever be, except those that ask for a probe and for rails.
/// Returns the second queue pair's token too.
pub(crate) async fn greeted(listener: &mut Listener) -> (RawPeer, Connection, Vec<u8>) {
    let address = listener.local_address().clone();
    let client = async {
        let mut peer = raw_client(&address, &RawPeer::HANDSHAKE).await;
        let hello = [&[0xf5, 0xff, 0xff, 0xff][..], &[0; 16]].concat();
        peer.send(&packet(0, 0, &[(0x99, b"?"), (1, &hello)]))
            .await
            .unwrap();
        let settings = peer.receive().await.unwrap();
        (peer, settings[12..28].to_vec())
    };
    let server = async { listener.accept().await.accept().await.unwrap() };
    let ((peer, token), server) = tokio::join!(client, server);
    (peer, server, token)
}

async fn each_malformed_packet_ends_only_its_connection(fabric: Fabric) {
    let mut listener = listen(fabric.address(), Config::new().slot_size(1024)).await;
    let mut bystander = connect(&mut listener, Config::new()).await;
    for (bytes, cause) in [
        (vec![1, 2], "a packet of only 2 B"),
        (packet(22, 0, &[]), "it granted 24 credits for 16 slots"),
        (
            vec![0, 0, 0, 0, 9, 0, 0, 0, 1],
            "a frame of 9 B in the last 1 B",
        ),
        (vec![0, 0, 0, 0, 9], "ends inside a frame header"),
        (packet(0, 0, &[(1, b"")]), "a transport frame of kind 1"),
        (
            packet(0, 0, &[(0x7f, b"")]),
            "a transport frame of kind 127",
        ),
    ] {
        let (mut peer, mut server, _) = greeted(&mut listener).await;
        peer.send(&bytes).await.unwrap();
        assert_says(&server.try_next().await.unwrap_err(), cause);
        let goodbye = peer.receive().await.unwrap();
        assert!(goodbye[2] == 2 && String::from_utf8_lossy(&goodbye).contains(cause));
        exchange_both_ways(&mut bystander, &[100]).await;
    }
    let (mut peer, mut server, _) = greeted(&mut listener).await;
    let _ = peer.send(&[0; 1025]).await;
    assert!(
        server.try_next().await.is_err(),
        "a packet larger than a slot"
    );
    exchange_both_ways(&mut bystander, &[100]).await;
}

async fn optional_frames_flags_and_features_are_ignored(fabric: Fabric) {
    let mut listener = listen(fabric.address(), Config::new()).await;
    let (mut peer, mut server, _) = greeted(&mut listener).await;
    peer.send(&packet(0, 0x80, &[(0x80, b"new"), (0, b"data")]))
        .await
        .unwrap();
    assert_eq!(server.try_next().await.unwrap().unwrap(), "data");
}

async fn limit_a_flood_of_pings_is_cut_off(fabric: Fabric) {
    // So that it sends nothing but answers.
    let mut listener = listen(fabric.address(), Config::new().no_keepalive()).await;
    let (mut peer, mut server, _) = greeted(&mut listener).await;
    let (started, mut answered) = (Instant::now(), 0);
    while answered < 5000 && started.elapsed() < Duration::from_secs(10) {
        let sent = peer.send(&packet(1, 1, &[])).await;
        if sent.is_err() || !peer.receive().await.is_ok_and(|answer| answer[2] == 0) {
            return assert_says(&server.try_next().await.unwrap_err(), "a flood of pings");
        }
        answered += 1;
    }
    // A busy emulator may be too slow for a flood, which is over a thousand in a second.
    let lawful = 1000 * (started.elapsed().as_secs() + 1);
    assert!(answered <= lawful, "{answered} pings were answered");
}

async fn half_a_handshake_times_out(fabric: Fabric) {
    let config = Config::new().handshake_timeout(Duration::from_secs(4));
    let mut listener = listen(fabric.address(), config).await;
    let address = listener.local_address().clone();
    let (peer, outcome) = tokio::join!(RawPeer::connect(&address, &RawPeer::HANDSHAKE), async {
        listener.accept().await.accept().await
    });
    assert_says(&outcome.unwrap_err(), "did not finish the handshake");
    assert!(peer.unwrap().receive().await.is_err());
}

fn bulk_request(token: &[u8]) -> Vec<u8> {
    [b"\0\0RRPC\x02\x02\x02\0\0\0\0\0\0\0", token].concat()
}

async fn a_token_opens_nothing_unless_it_was_issued(fabric: Fabric) {
    let mut listener = listen(fabric.address(), Config::new()).await;
    let address = listener.local_address().clone();
    let (_peer, _server, token) = greeted(&mut listener).await;
    let serving = tokio::spawn(async move { listener.accept().await });
    let refused = async |token: &[u8]| {
        let error = RawPeer::connect(&address, &bulk_request(token))
            .await
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Rejected(RejectReason::NotAllowed));
    };
    refused(&[7; 16]).await;
    if !matches!(fabric, Fabric::Tcp) {
        let mut second = RawPeer::connect(&address, &bulk_request(&token))
            .await
            .unwrap();
        second.send(b"RRPCLANE").await.unwrap();
        assert_eq!(second.receive().await.unwrap(), b"RRPCLANE");
    }
    refused(&token).await;
    serving.abort();
}

#[tokio::test]
async fn a_stolen_token_is_useless_from_another_host() {
    let sim = Sim::new();
    let mut listener = listen(sim.address(), Config::new()).await;
    let (_peer, _server, token) = greeted(&mut listener).await;
    tokio::spawn(async move { listener.accept().await });
    let elsewhere = Config::new().source([127, 0, 0, 9].into());
    let error = RawPeer::connect_with(&sim.address(), &elsewhere, &bulk_request(&token)).await;
    assert_eq!(
        error.unwrap_err().kind(),
        ErrorKind::Rejected(RejectReason::NotAllowed)
    );
    RawPeer::connect(&sim.address(), &bulk_request(&token))
        .await
        .unwrap();
}

#[tokio::test]
async fn another_protocol_on_tcp_is_named_in_both_directions() {
    let foreign = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("tcp://{}", foreign.local_addr().unwrap());
    let (outcome, _socket) = tokio::join!(Connector::new(Config::new()).connect(address), async {
        let (mut socket, _) = foreign.accept().await.unwrap();
        socket.write_all(b"\x1b[2JHTTP/1.1 400").await.unwrap();
        socket
    });
    assert_says(
        &outcome.unwrap_err(),
        r#"another protocol: it began with "\x1b[2J""#,
    );

    let mut listener = listen(Fabric::Tcp.address(), Config::new()).await;
    let port = listener.local_address().port();
    let mut browser = tokio::net::TcpStream::connect(("127.0.0.1", port))
        .await
        .unwrap();
    browser.write_all(b"GET ").await.unwrap();
    exchange_both_ways(&mut connect(&mut listener, Config::new()).await, &[1]).await;
    let mut answer = Vec::new();
    browser.read_to_end(&mut answer).await.unwrap();
    assert!(answer.windows(4).any(|bytes| bytes == b"RRPC"));
}

#[tokio::test]
async fn a_server_of_version_1_is_named_beside_our_version() {
    let server = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("tcp://{}", server.local_addr().unwrap());
    let refuse = async {
        let (mut socket, _) = server.accept().await.unwrap();
        let mut request = [0; 37];
        socket.read_exact(&mut request).await.unwrap();
        assert_eq!(&request[5..13], b"\0\0RRPC\x02\x02");
        let reject = [&b"\x21\0\0\0\x01\0\0RRPC\x01\x01\x03\x03"[..], &[0; 22]].concat();
        socket.write_all(&reject).await.unwrap();
    };
    let (outcome, ()) = tokio::join!(Connector::new(Config::new()).connect(address), refuse);
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Rejected(RejectReason::Version));
    assert_says(&error, "wire version 1, and this side version 2");
}
