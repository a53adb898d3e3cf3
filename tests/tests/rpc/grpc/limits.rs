//! The server's limits hold for gRPC clients too.

use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use rdma_rpc::{Code, Server};
use rdma_rpc_tests::{
    Rig, order,
    pb::{Fate, Order},
};
use rdma_transport::testing::eventually;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{client::socket, download, fated, pause, start};

#[tokio::test]
async fn limit_a_size_over_a_limit_is_refused_before_its_data() {
    let (_rig, client) = start(Server::builder().max_message(1000).max_metadata(2000)).await;
    let mut announced = client.open("Run", &[]).await;
    announced.send_bytes(Bytes::from_static(b"\0\xff\xff\xff\xff"));
    announced
        .ends_with(
            Code::ResourceExhausted,
            "4294967295 B is over the receiver's max_message",
        )
        .await;
    let whole = client.call("Run", &[], &order(1, 1000)).await;
    whole
        .ends_with(Code::ResourceExhausted, "max_message")
        .await;
    let wordy = client
        .call("Run", &[("x", &"a".repeat(2000))], &order(1, 0))
        .await;
    wordy
        .ends_with(Code::ResourceExhausted, "max_metadata")
        .await;
    client.echoed(order(1, 990)).await;

    // Each of its 60,001 values would get a copy of the name.
    let (_rig, client) = start(Server::builder()).await;
    let (name, commas) = (("a".repeat(60_000) + "-bin").leak(), ",".repeat(60_000));
    let swelling = client.call("Run", &[(name, &commas)], &order(1, 0)).await;
    swelling
        .ends_with(Code::ResourceExhausted, "max_metadata")
        .await;
}

#[tokio::test]
async fn a_call_counts_until_its_reply_has_left() {
    let (rig, client) = start(Server::builder().max_total_calls(1)).await;
    // The client's window takes two of these replies, and a part of the third.
    let unread = client.call("Download", &[], &download(3, 30_000)).await;
    eventually("the handler is done", || rig.record.produced() == 3).await;
    pause().await;
    let refused = client.call("Run", &[], &order(2, 0)).await;
    refused
        .ends_with(Code::ResourceExhausted, "max_total_calls")
        .await;
    unread.ends_with(Code::Ok, "").await;
    client.echoed(order(3, 0)).await;
}

#[tokio::test]
async fn a_stream_that_is_held_up_on_tiny_messages_spares_its_connection() {
    let (rig, client) = start(Server::builder().max_calls(2)).await;
    let mut chat = client.open("Chat", &[]).await;
    chat.send(&fated(Fate::Hang));
    (0..20_000).for_each(|_| chat.send(&Order::default()));
    eventually("it is held up", || rig.record.running() == 1).await;
    pause().await;
    client.echoed(order(2, 100_000)).await;
}

#[tokio::test]
async fn limit_calls_are_limited_for_a_connection_and_in_all() {
    let (rig, client) = start(Server::builder().max_calls(3)).await;
    client.echoed(order(0, 0)).await;
    let slow = || Order {
        delay_ms: 30,
        ..order(0, 0)
    };
    join_all((0..12).map(|_| client.echoed(slow()))).await;
    assert!(rig.record.peak() <= 3);

    let (rig, client) = start(Server::builder().max_total_calls(1)).await;
    let hung = client.call("Run", &[], &fated(Fate::Hang)).await;
    let refused = client.call("Run", &[], &order(2, 0)).await;
    refused
        .ends_with(Code::ResourceExhausted, "max_total_calls")
        .await;
    drop(hung);
    eventually("it has stopped", || rig.record.running() == 0).await;
    client.echoed(order(3, 0)).await;
}

#[tokio::test]
async fn large_requests_wait_for_the_budget_while_small_ones_pass() {
    let (rig, client) = start(Server::builder().memory_budget(2_000_000)).await;
    let large = Order {
        fate: Fate::Hang.into(),
        ..order(1, 400_000)
    };
    let calls = join_all((0..6).map(|_| client.call("Run", &[], &large))).await;
    eventually("its share is in use", || rig.record.running() == 2).await;
    client.echoed(order(2, 10_000)).await;
    pause().await;
    assert_eq!(rig.record.runs(1), 2);
    drop(calls);
    join_all((0..6).map(|id| client.echoed(order(id, 2 << 20)))).await;
}

#[tokio::test]
async fn unread_replies_hold_up_large_ones_until_they_are_read() {
    let (rig, client) = start(Server::builder().memory_budget(2_500_000)).await;
    let mut calls = Vec::new();
    for _ in 0..20 {
        calls.push(client.call("Download", &[], &download(5, 400_000)).await);
    }
    eventually("the budget is full", || rig.record.produced() >= 3).await;
    client.echoed(order(2, 10)).await;
    pause().await;
    assert!(
        rig.record.produced() <= 5,
        "{} replies are held",
        rig.record.produced()
    );
    join_all(calls.into_iter().map(|call| call.ends_with(Code::Ok, ""))).await;
    assert_eq!(rig.record.produced(), 100);
}

#[tokio::test]
async fn a_client_that_never_reads_pays_for_what_its_streams_give() {
    let (rig, client) = start(Server::builder().memory_budget(2_000_000)).await;
    let mut chats = Vec::new();
    for _ in 0..20 {
        chats.push(client.open("Chat", &[]).await);
    }
    pause().await;
    for chat in &mut chats {
        (0..3).for_each(|_| chat.send(&download(0, 400_000)));
        chat.end();
    }
    eventually("each has given one", || rig.record.runs(1) == 20).await;
    let bystander = super::Client::connect(&rig.address).await;
    bystander.echoed(order(2, 400_000)).await;
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert_eq!(rig.record.runs(1), 20, "a stream has one message at a time");
    let codes = join_all(chats.into_iter().map(|chat| chat.code())).await;
    let count = |code| codes.iter().filter(|it| **it == code).count();
    assert_eq!((count(Code::Ok), count(Code::ResourceExhausted)), (5, 15));
}

/// Sends `bytes`, and waits for the server to hang up.
async fn is_turned_away(rig: &Rig, bytes: &[u8]) {
    let mut socket = socket(&rig.address).await;
    let _ = socket.write_all(bytes).await;
    let mut answer = Vec::new();
    let ended = tokio::time::timeout(Duration::from_secs(60), socket.read_to_end(&mut answer));
    assert!(ended.await.is_ok(), "it is still connected");
}

#[tokio::test]
async fn peers_that_are_not_admitted_foreign_or_silent_are_hung_up_on() {
    const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
    let brief = Duration::from_millis(200);
    let address = super::ADDRESS.parse().unwrap();
    let rig = Rig::start_with(
        &address,
        Server::builder()
            .handshake_timeout(brief)
            .keepalive(brief, brief),
    )
    .await;
    for bytes in [
        b"",
        &PREFACE[..10],
        b"GET / HTTP/1.1\r\nHost: server\r\n\r\n",
        PREFACE,
    ] {
        is_turned_away(&rig, bytes).await;
    }
    assert_eq!(
        (
            rig.handle.stats().connections_made,
            rig.handle.stats().connections_failed
        ),
        (1, 3)
    );

    let (full, client) = start(Server::builder().max_connections(1)).await;
    client.echoed(order(1, 0)).await;
    let closed = Rig::start_with(&address, Server::builder().accept_filter(|_| false)).await;
    for rig in [full, closed] {
        is_turned_away(&rig, PREFACE).await;
        assert_eq!(rig.handle.stats().connections_failed, 1);
    }
}
