//! Compressed requests.

use std::io::Write;

use bytes::Bytes;
use flate2::{
    Compression,
    write::{GzEncoder, ZlibEncoder},
};
use futures::future::join_all;
use prost::Message;
use rdma_rpc::{Code, Server};
use rdma_rpc_tests::{
    order,
    pb::{Fate, Order},
};
use rdma_transport::testing::eventually;
use ruzstd::encoding::{CompressionLevel, compress_to_vec};

use super::{
    client::{Call, Client, framed},
    fated, pause, start,
};

const GZIP: &[(&str, &str)] = &[("grpc-encoding", "gzip")];

/// A message of `noise` bytes that do not compress, and `zeros` that do.
fn gzipped(fate: Fate, noise: usize, zeros: usize) -> Bytes {
    let mut random = fastrand::Rng::with_seed(1);
    let data = (0..noise)
        .map(|_| random.u8(..))
        .chain(vec![0; zeros])
        .collect();
    let (plain, mut packed) = (
        Order {
            data,
            ..fated(fate)
        }
        .encode_to_vec(),
        Vec::new(),
    );
    GzEncoder::new(&mut packed, Compression::fast())
        .write_all(&plain)
        .unwrap();
    framed(1, &packed)
}

async fn send(client: &Client, message: Bytes) -> Call {
    let mut call = client.open("Run", GZIP).await;
    call.send_bytes(message);
    call.end();
    call
}

#[tokio::test]
async fn limit_compressed_requests_are_served_within_the_limit() {
    let (_rig, client) = start(Server::builder().max_message(1 << 20)).await;
    let compress = |encoding, order: &Order| {
        let (plain, mut packed) = (order.encode_to_vec(), Vec::new());
        match encoding {
            "gzip" => GzEncoder::new(&mut packed, Compression::fast())
                .write_all(&plain)
                .unwrap(),
            "deflate" => ZlibEncoder::new(&mut packed, Compression::fast())
                .write_all(&plain)
                .unwrap(),
            _ => {
                let (first, second) = plain.split_at(2);
                packed = [first, second]
                    .map(|frame| compress_to_vec(frame, CompressionLevel::Fastest))
                    .concat();
            }
        }
        framed(1, &packed)
    };
    let zeros = |len| Order {
        data: vec![0; len].into(),
        ..Order::default()
    };
    for encoding in ["gzip", "deflate", "zstd"] {
        let mut chat = client.open("Chat", &[("grpc-encoding", encoding)]).await;
        for order in [order(1, 10), zeros(500_000), order(2, 100_000)] {
            chat.send_bytes(compress(encoding, &order));
            chat.send(&order);
            assert!(chat.next().await == Some(order.clone()) && chat.next().await == Some(order));
        }
        chat.send_bytes(compress(encoding, &zeros(1 << 20)));
        chat.ends_with(Code::ResourceExhausted, "max_message").await;
    }
}

#[tokio::test]
async fn a_compressed_request_counts_for_what_it_comes_to() {
    // The connection's share is 4 MiB, and a request needs up to 1 MiB of it until it is unpacked.
    let server = Server::builder()
        .max_message(1 << 20)
        .memory_budget(10 << 20);
    let (rig, client) = start(server).await;
    let mut calls = Vec::new();
    for noise in [0, 300_000].repeat(8) {
        calls.push(send(&client, gzipped(Fate::Hang, noise, 300_000 - noise)).await);
    }
    eventually("the share is used", || rig.record.running() >= 14).await;
    pause().await;
    assert_eq!(rig.record.running(), 14);
}

#[tokio::test]
async fn compressed_requests_that_are_on_their_way_do_not_take_turns_under_a_high_limit() {
    let (rig, client) = start(Server::builder().max_message(1 << 30)).await;
    let mut calls = Vec::new();
    let slow = gzipped(Fate::Hang, 200_000, 0).slice(..100_000);
    for _ in 0..8 {
        calls.push(client.open("Run", GZIP).await);
        calls.last_mut().unwrap().send_bytes(slow.clone());
    }
    for (noise, zeros) in [(0, 200_000), (200_000, 0), (70_000, 2 << 20)].repeat(3) {
        calls.push(send(&client, gzipped(Fate::Hang, noise, zeros)).await);
    }
    eventually("all that have arrived run", || rig.record.running() == 9).await;
    assert!(rig.handle.stats().connections[0].request_bytes < 25 << 20);
}

#[tokio::test]
async fn requests_that_need_more_room_to_be_unpacked_do_not_wait_for_each_other() {
    let (_rig, client) = start(Server::builder().memory_budget(8 << 20)).await;
    let message = gzipped(Fate::default(), 70_000, 900_000);
    let calls = join_all((0..100).map(|_| send(&client, message.clone()))).await;
    join_all(calls.into_iter().map(|call| call.ends_with(Code::Ok, ""))).await;
}
