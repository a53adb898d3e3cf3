//! HTTP/2's frames, windows and pings, as clients need them.

use std::time::Duration;

use rdma_rpc::{Code, Server};
use rdma_rpc_tests::{Rig, order, pb::Fate};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    ADDRESS,
    client::{Client, socket},
    download, fated, pause, start,
};

#[tokio::test]
async fn a_client_that_pauses_in_a_stream_of_small_messages_keeps_its_connection() {
    let rig = start(Server::builder()).await.0;
    // These are tonic's, with which h2 takes about 10,000 small frames.
    let windows = |it: &mut h2::client::Builder| {
        _ = it
            .initial_window_size(2 << 20)
            .initial_connection_window_size(5 << 20)
    };
    let client = Client::connect_with(&rig.address, windows).await;
    let mut stream = client.call("Download", &[], &download(30_000, 8)).await;
    rdma_transport::testing::eventually("all are sent", || rig.record.produced() == 30_000).await;
    pause().await;
    client.echoed(order(2, 10)).await;
    for id in 1..=30_000 {
        assert!(stream.next().await.unwrap().data == order(id, 8).data);
    }
    stream.ends_with(Code::Ok, "").await;
}

#[tokio::test]
async fn an_upload_may_run_a_mebibyte_ahead_unless_the_window_is_set() {
    for (server, window) in [
        (Server::builder(), 1 << 20),
        (Server::builder().window(128 << 10), 128 << 10),
    ] {
        let (_rig, client) = start(server).await;
        client.echoed(order(1, 0)).await;
        let mut granted = 0;
        let mut chat = client.open("Chat", &[]).await;
        chat.send(&fated(Fate::Hang));
        loop {
            chat.request.reserve_capacity(64 << 10);
            let room = std::future::poll_fn(|cx| chat.request.poll_capacity(cx));
            let Ok(room) = tokio::time::timeout(Duration::from_secs(2), room).await else {
                break;
            };
            let room = room.unwrap().unwrap();
            chat.send_bytes(vec![0; room].into());
            granted += room;
        }
        assert!(
            (window - 100..=window + 100).contains(&granted),
            "{granted} B"
        );
    }
}

#[tokio::test]
async fn a_client_that_is_too_busy_to_speak_is_not_given_up() {
    const START: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
    let rig = Rig::start_with(&ADDRESS.parse().unwrap(), Server::builder()).await;
    let (mut early, mut late) = (socket(&rig.address).await, socket(&rig.address).await);
    early.write_all(START).await.unwrap();
    early.read_u8().await.unwrap();
    pause().await;
    let is_open = || {
        (
            rig.handle.stats().connections.len(),
            rig.handle.stats().connections_failed,
        )
    };
    tokio::time::pause();
    for _ in 0..100 {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    tokio::time::resume();
    assert_eq!(is_open(), (1, 0));
    late.write_all(START).await.unwrap();
    late.read_u8().await.unwrap();
    assert_eq!(is_open(), (2, 0));
}

#[tokio::test]
async fn a_client_that_answers_the_pings_that_were_set_is_kept() {
    let (interval, patience) = (Duration::from_millis(20), Duration::from_millis(1000));
    let (_rig, client) = start(Server::builder().keepalive(interval, patience)).await;
    tokio::time::sleep(patience * 3 / 2).await;
    client.echoed(order(1, 0)).await;
}
