//! One caller's bytes never reach another, however carelessly a handler fills a buffer.

use std::io::{Read, Write};

use bytes::Bytes;
use rdma_rpc::{
    Body, Request, Response, Status,
    memory::{Arena, Buffer, BufferPool},
};
use rdma_rpc_tests::{Client, order};
use rdma_transport::{on_every_fabric, testing::Fabric};

use crate::{attachments::carrying, serve_with};

on_every_fabric!(also with_tls:
    a_short_read_sends_nothing_of_another_callers_message,
    a_short_attachment_leaves_nothing_of_the_last_in_a_pools_buffer,
    a_short_attachment_leaves_the_rest_of_an_arena_alone,
);

const MIB: usize = 1 << 20;
const END: &[u8] = b"the end of a file";

fn reply_with(data: Buffer) -> Result<Response<Body>, Status> {
    Ok(Response::new(Body::from(Bytes::new())).with_attachment(data))
}

async fn fetch(client: &Client, request: Request<rdma_rpc_tests::pb::Order>) -> Buffer {
    let attachment = client.run(request).await.unwrap().take_attachment();
    attachment.unwrap().receive().await.unwrap()
}

fn padded(front: &[u8], len: usize) -> Vec<u8> {
    [front, &vec![0; len - front.len()]].concat()
}

async fn a_short_read_sends_nothing_of_another_callers_message(fabric: Fabric) {
    let rig = serve_with(&fabric, async |request: Request<Body>| {
        let request = request.into_unary().await?;
        let (len, pool) = (request.get_ref().len(), BufferPool::global());
        if len > 1000 {
            return Ok(Response::new(Body::from(Bytes::new())));
        } else if request.metadata().get("writer").is_some() {
            let mut block = pool.writer(MIB)?;
            block.write_all(END).unwrap();
            return reply_with(block.finish());
        }
        let mut block = pool.get(MIB)?;
        assert_eq!({ END }.read(&mut block).unwrap(), END.len());
        reply_with(block)
    })
    .await;
    let ((first, _), (second, _)) = (rig.connect().await, rig.connect().await);
    let mut by_writer = Request::new(order(3, 0));
    by_writer.metadata_mut().insert("writer", "".into());
    for (request, expected) in [
        (Request::new(order(2, 0)), padded(END, MIB)),
        (by_writer, END.into()),
    ] {
        first.run(order(1, MIB - 100)).await.unwrap();
        assert!(fetch(&second, request).await[..] == expected);
    }
}

async fn a_short_attachment_leaves_nothing_of_the_last_in_a_pools_buffer(fabric: Fabric) {
    let rig = serve_with(&fabric, async |mut request: Request<Body>| {
        // As if it had been kept from the last call, through `on_return`.
        let mut block = BufferPool::global().get(MIB)?;
        block.fill(0xAA);
        let whole = block.on_return();
        let thirds = [block.split_to(50), block.split_to(MIB / 2), block];
        drop(
            request
                .take_attachment()
                .unwrap()
                .receive_into(thirds)
                .await?,
        );
        reply_with(whole.await)
    })
    .await;
    let (client, _) = rig.connect().await;
    for len in [0, 100, 100_000] {
        let data = Bytes::from(vec![7; len]);
        assert!(fetch(&client, carrying(1, data.clone())).await[..] == padded(&data, MIB));
    }
}

async fn a_short_attachment_leaves_the_rest_of_an_arena_alone(fabric: Fabric) {
    let rig = serve_with(&fabric, async |_| {
        reply_with(Buffer::register(vec![7; 100_000]))
    })
    .await;
    let (client, _) = rig.connect().await;
    let mut memory = BufferPool::global().get(200_000).unwrap();
    memory.fill(1);
    let arena = Arena::register(memory).await.unwrap();
    for room in [
        arena.slice_mut(0..200_000).unwrap(),
        Buffer::register(vec![1; 200_000]),
    ] {
        let attachment = client.run(order(1, 0)).await.unwrap().take_attachment();
        let filled = attachment.unwrap().receive_into([room]).await.unwrap();
        assert!(filled[0][..] == [[7; 100_000], [1; 100_000]].concat());
    }
}
