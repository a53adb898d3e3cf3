//! Guards on the costs that do not depend on timing. One test, since the allocator is shared.

use std::{alloc::System, time::Duration};

use bytes::Bytes;
use rdma_rpc::{Channel, Request, Response, Server, Status, raw};
use rdma_rpc_benches::{EchoService, echo, runtime};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// For each call, both ends together.
#[derive(Debug)]
struct Cost {
    allocations: f64,
    sends: f64,
    copied_bytes: f64,
}

async fn cost(size: usize, in_flight: usize) -> Cost {
    const EACH: u64 = 500;
    let server = EchoService::start(&"mem://counts".parse().unwrap())
        .await
        .unwrap();
    let channel = Channel::builder(&server.address).connect().await.unwrap();
    echo(&channel, size, in_flight, 10).await.unwrap();
    let counters = || {
        let mut both = channel.stats().transport;
        both += server.handle.stats().transport;
        both
    };
    let (before, heap) = (counters(), Region::new(ALLOCATOR));
    echo(&channel, size, in_flight, EACH).await.unwrap();
    let (heap, after) = (heap.change(), counters());
    server.kill().await;
    let each = |total: u64| total as f64 / (in_flight as u64 * EACH) as f64;
    Cost {
        allocations: each((heap.allocations + heap.reallocations) as u64),
        sends: each(after.sends - before.sends),
        copied_bytes: each(after.copied_bytes - before.copied_bytes),
    }
}

/// The SENDs of 500 serial calls that follow an answer to the server's ping.
async fn sends_after_a_ping() -> u64 {
    let mirror = tower::service_fn(async |request: Request<Bytes>| {
        Ok::<_, Status>(Response::new(request.into_inner()))
    });
    let server = Server::builder()
        .keepalive(Duration::from_millis(500), Duration::from_secs(60))
        .fallback_service(raw::Unary::new(mirror));
    let server = server.bind("mem://pinged").await.unwrap();
    let handle = server.handle();
    tokio::spawn(server.serve());
    let channel = Channel::builder("mem://pinged").no_keepalive();
    let channel = channel.connect().await.unwrap();
    let client = raw::Client::new(channel.clone());
    client.unary("/a/B", Bytes::new()).await.unwrap();
    let quiet = channel.stats().transport.sends;
    while channel.stats().transport.sends == quiet {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let sends = || channel.stats().transport.sends + handle.stats().transport.sends;
    let before = sends();
    for _ in 0..500 {
        client.unary("/a/B", Bytes::new()).await.unwrap();
    }
    sends() - before
}

/// The bytes of heap that each kept reply of 8 B holds, having come in among larger things.
async fn retained() -> usize {
    const KEPT: usize = 500;
    let mirror = tower::service_fn(async |mut request: Request<Bytes>| {
        let attachment = request.take_attachment();
        let response = Response::new(request.into_inner());
        Ok::<_, Status>(
            attachment
                .into_iter()
                .fold(response, Response::with_attachment),
        )
    });
    let server = Server::builder().fallback_service(raw::Unary::new(mirror));
    tokio::spawn(server.bind("mem://kept").await.unwrap().serve());
    let client = raw::Client::new(Channel::connect("mem://kept").await.unwrap());
    let (small, larger) = (Bytes::from("8 bytes!"), Bytes::from(vec![0; 5000]));
    let (mut kept, mut heap) = (Vec::with_capacity(3 * KEPT), Region::new(ALLOCATOR));
    for round in 0..KEPT + 50 {
        let (_, beside) = tokio::join!(
            client.unary("/a/B", larger.clone()),
            client.unary("/a/B", small.clone())
        );
        let attached = Request::new(small.clone()).with_attachment(larger.clone());
        let within = client.unary("/a/B", attached).await;
        kept.extend([beside, within].map(|reply| reply.unwrap().into_inner()));
        if round == 49 {
            heap.reset();
        }
    }
    let change = heap.change();
    change
        .bytes_allocated
        .saturating_sub(change.bytes_deallocated)
        / (2 * KEPT)
}

#[test]
fn a_call_stays_within_its_allocations_sends_and_copies() {
    runtime(1).unwrap().block_on(async {
        let serial = cost(64, 1).await;
        assert!(
            serial.allocations <= 6.0 && serial.sends == 2.0,
            "{serial:?}"
        );
        let busy = cost(64, 64).await;
        assert!(busy.allocations <= 6.0 && busy.sends <= 0.25, "{busy:?}");
        // Into a slot and out of one, each way, with 22 B of headers.
        let larger = cost(4000, 1).await;
        assert!(
            larger.copied_bytes <= 4.0 * 4023.0 && larger.sends == 2.0,
            "{larger:?}"
        );
        let pinged = sends_after_a_ping().await;
        assert!(pinged <= 1010, "{pinged} SENDs");
        let retained = retained().await;
        assert!(retained <= 128, "{retained} B");
    });
}
