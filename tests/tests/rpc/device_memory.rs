//! Attachments in a GPU's memory, with a stand-in whose addresses fault when the CPU touches them.

use std::{ops::Range, time::Duration};

use bytes::Bytes;
use futures::FutureExt;
use rdma_rpc::{
    Attachment, Channel, Code, Copies, Request, Response, Server, Status,
    memory::{BufferPool, DeviceArena, DeviceSliceMut},
    raw,
};
use rdma_rpc_tests::{Probe, Rig, as_run, assert_fails};
use rdma_transport::{
    on_every_fabric,
    testing::{
        Fabric, Sim, StandIn, Traits, eventually, is_with_tls, lose_lane_after, lose_link_after,
        pattern,
    },
};
use tokio::time::timeout;

use crate::{
    attachments::{carrying, collector, filled},
    on_one_thread,
};

on_every_fabric!(also with_tls:
    conformance_of_device_memory_on_either_side_and_both,
    conformance_of_device_memory_across_a_loss_at_any_step,
    a_copy_that_fails_costs_only_its_own_transfer,
    memory_is_not_free_while_a_copy_is_under_way,
);

const MIB: usize = 1 << 20;
const SIZE: usize = 8 * MIB;
/// What is in a stand-in's memory where nothing has been received.
const UNTOUCHED: u8 = 0xEE;

#[derive(Clone)]
struct Gpu {
    arena: DeviceArena,
    memory: StandIn,
}

/// How an attachment lies in either side's memory.
#[derive(Clone, Copy, Debug)]
struct Shape {
    len: usize,
    /// 0 for one range.
    page: usize,
}

impl Shape {
    fn range(len: usize) -> Self {
        Self { len, page: 0 }
    }

    /// Every other page backwards, or a range that is aligned to nothing, in one `half` of the memory.
    fn ranges(self, half: usize) -> Vec<Range<usize>> {
        let (start, page) = (half * SIZE / 2 + 3, self.page);
        if page == 0 {
            return Vec::from_iter(std::iter::once(start..start + self.len));
        }
        let numbers = (start.div_ceil(page)..).step_by(2).take(self.len / page);
        let mut pages = Vec::from_iter(numbers.map(|it| it * page..(it + 1) * page));
        pages.reverse();
        pages
    }
}

impl Gpu {
    async fn new(traits: impl FnOnce(&mut Traits)) -> Self {
        let memory = StandIn::new(SIZE).with(traits);
        let arena = DeviceArena::register(memory.clone()).await.unwrap();
        Self { arena, memory }
    }

    async fn borrow(&self, shape: Shape, half: usize) -> DeviceSliceMut {
        let (mut ranges, page) = (shape.ranges(half), shape.page);
        match page {
            0 => self.arena.write(ranges.remove(0)).await,
            _ => {
                (self
                    .arena
                    .write_pages(page, ranges.iter().map(|it| it.start / page)))
                .await
            }
        }
        .unwrap()
    }

    async fn source(&self, shape: Shape, seed: u64) -> Attachment {
        let source = self.borrow(shape, 0).await;
        self.memory
            .write(&shape.ranges(0), &pattern(seed, shape.len));
        source.into()
    }
}

/// Echoes attachments by way of `gpu`, or of the pool. A request holds the size of the pages to use.
async fn mirror(fabric: &Fabric, server: Server, gpu: Option<Gpu>) -> Rig {
    let echo = tower::service_fn(move |mut request: Request<Bytes>| {
        let (gpu, attachment) = (gpu.clone(), request.take_attachment().unwrap());
        let page = usize::from_le_bytes(request.get_ref()[..].try_into().unwrap());
        async move {
            let (len, reply) = (attachment.len(), Response::new(Bytes::new()));
            Ok::<_, Status>(match gpu {
                Some(gpu) => {
                    let target = gpu.borrow(Shape { len, page }, 1).await;
                    reply.with_attachment(attachment.receive_into_device(target).await?)
                }
                None => reply.with_attachment(attachment.receive().await?),
            })
        }
    });
    let server = as_run(server).fallback_service(raw::Unary::new(echo));
    let server = server.bind(fabric.address()).await.unwrap();
    Rig::serve(server, &Probe::default())
}

fn request(shape: Shape, attachment: impl Into<Attachment>) -> Request<Bytes> {
    Request::new(shape.page.to_le_bytes().to_vec().into()).with_attachment(attachment)
}

async fn call(channel: &Channel, request: Request<Bytes>) -> Result<Attachment, Status> {
    let client = raw::Client::new(channel.clone());
    let mut response = client.unary("/gpu.Mirror/Echo", request).await?;
    Ok(response.take_attachment().unwrap())
}

/// From `gpu` and back into it, or else from and into the pool. Odd seeds name the destination.
async fn echo(channel: &Channel, gpu: Option<&Gpu>, shape: Shape, seed: u64) -> Result<(), Status> {
    let sent = pattern(seed, shape.len);
    let Some(gpu) = gpu else {
        let request = request(shape, filled(BufferPool::global(), seed, shape.len));
        let received = call(channel, request).await?.receive().await?;
        assert!(received[..] == sent, "{shape:?} has changed");
        return Ok(());
    };
    let mut request = request(shape, gpu.source(shape, seed).await);
    let (target, ranges) = (gpu.borrow(shape, 1).await, shape.ranges(1));
    let edges = ranges.iter().flat_map(|it| [it.start - 1, it.end]);
    let edges = Vec::from_iter(edges.map(|at| at..at + 1));
    gpu.memory.write(&edges, &vec![UNTOUCHED; edges.len()]);
    let _filled = if seed % 2 == 1 {
        let destination = request.set_destination(target);
        destination.receive(call(channel, request).await?).await?
    } else {
        let attachment = call(channel, request).await?;
        attachment.receive_into_device(target).await?
    };
    assert!(gpu.memory.read(&ranges) == sent, "{shape:?} has changed");
    let edges = gpu.memory.read(&edges);
    assert!(edges.iter().all(|it| *it == UNTOUCHED), "{shape:?} overran");
    Ok(())
}

/// A stand-in for each side that has one, in the three mixes that have any.
async fn mixes(fabric: &Fabric, has_dma_buf: bool) -> Vec<[Option<Gpu>; 2]> {
    if let Fabric::Sim(sim) = fabric {
        sim.hardware(|it| it.dma_buf = 1);
    }
    let gpu = async || Some(Gpu::new(|it| it.has_dma_buf = has_dma_buf).await);
    vec![
        [gpu().await, None],
        [None, gpu().await],
        [gpu().await, gpu().await],
    ]
}

/// Whether the cards of `fabric` move a dma-buf in place. Those of rxe and siw refuse it.
fn takes_dma_buf(fabric: &Fabric) -> bool {
    let is_mlx5 = std::env::var("RDMA_TEST_CARD").is_ok_and(|it| it == "mlx5");
    !is_with_tls()
        && (matches!(fabric, Fabric::Sim(_)) || matches!(fabric, Fabric::Device) && is_mlx5)
}

fn sim_with_dma_buf() -> Fabric {
    let sim = Sim::new();
    sim.hardware(|it| it.dma_buf = 1);
    Fabric::Sim(sim)
}

async fn conformance_of_device_memory_on_either_side_and_both(fabric: Fabric) {
    let lens = [
        0,
        1,
        32,
        64,
        65,
        4096,
        16_385,
        131_073,
        MIB + 1,
        2 * MIB + 33,
    ];
    let pages = [(100, 7), (4096, 100), (5000, 61), (300_000, 2)];
    let pages = pages.map(|(page, count)| Shape {
        len: page * count,
        page,
    });
    for has_dma_buf in [false, true] {
        for [own, theirs] in mixes(&fabric, has_dma_buf).await {
            let rig = mirror(&fabric, Server::builder(), theirs.clone()).await;
            let channel = rig.builder().connect().await.unwrap();
            for (seed, shape) in
                (u64::from(has_dma_buf)..).zip(lens.map(Shape::range).iter().chain(&pages))
            {
                echo(&channel, own.as_ref(), *shape, seed).await.unwrap();
            }
            rig.assert_idle(&channel).await;

            let gpus = [&own, &theirs];
            let count = || {
                let made = gpus.map(|it| it.as_ref().map(|it| it.memory.copies()));
                made.into_iter()
                    .zip([channel.stats(), rig.handle.stats()].map(|it| it.copies))
            };
            let before = count();
            echo(&channel, own.as_ref(), Shape::range(MIB), 0)
                .await
                .unwrap();
            rig.assert_idle(&channel).await;
            for ((made, was), (now, is)) in before.zip(count()).filter(|it| it.0.0.is_some()) {
                if has_dma_buf && takes_dma_buf(&fabric) {
                    assert_eq!((now, is), (made, was));
                } else if is_with_tls() || matches!(fabric, Fabric::Tcp) {
                    assert_eq!(is.no_queue_pair, was.no_queue_pair + 2, "{is:?}");
                } else {
                    assert_eq!(is.device_memory, was.device_memory + 2, "{is:?}");
                }
            }
            drop(channel);
            rig.shut_down().await;
        }
    }
}

async fn conformance_of_device_memory_across_a_loss_at_any_step(fabric: Fabric) {
    on_one_thread(async move || {
        for has_dma_buf in [false, true] {
            for [own, theirs] in mixes(&fabric, has_dma_buf).await {
                let rig = mirror(&fabric, Server::builder(), theirs).await;
                let builder = rig.builder().resume(Duration::from_secs(60));
                let builder = builder.backoff(Duration::from_millis(1), Duration::from_millis(5));
                let channel = builder.connect().await.unwrap();
                lose_at_each_step(&channel, own.as_ref(), &fabric).await;
                rig.assert_idle(&channel).await;
                drop(channel);
                rig.shut_down().await;
            }
        }
    })
    .await;
}

async fn lose_at_each_step(channel: &Channel, gpu: Option<&Gpu>, fabric: &Fabric) {
    // A link takes the lab a tenth of a second.
    let stride = if matches!(fabric, Fabric::Device) {
        7
    } else {
        1
    };
    let mut lost = 0;
    for len in [1, 300_000] {
        for steps in (0..28).step_by(stride) {
            lose_link_after(Some(steps));
            echo(channel, gpu, Shape::range(len), steps as u64)
                .await
                .unwrap();
            if lose_link_after(None) {
                break;
            }
            lost += 1;
            lose_lane_after(Some(steps).filter(|_| stride == 1));
            echo(channel, gpu, Shape::range(len), 100 + steps as u64)
                .await
                .unwrap();
            lose_lane_after(None);
        }
    }
    let stats = channel.stats();
    assert!(lost >= 2 && stats.transport.resumptions >= 2, "{stats:?}");
    assert_eq!(stats.connections_made, 1);
}

async fn a_copy_that_fails_costs_only_its_own_transfer(fabric: Fabric) {
    let gpus = [Gpu::new(|_| ()).await, Gpu::new(|_| ()).await];
    let rig = mirror(&fabric, Server::builder(), Some(gpus[1].clone())).await;
    let channel = rig.builder().connect().await.unwrap();
    let shape = Shape::range(MIB);
    // Each side makes eight copies in each direction.
    for (side, later) in [
        (0, 0),
        (0, 5),
        (0, 8),
        (0, 15),
        (1, 0),
        (1, 7),
        (1, 8),
        (1, 13),
    ] {
        let memory = &gpus[side].memory;
        memory.with(|it| it.fails_after = Some(memory.copies() + later));
        let status = echo(&channel, Some(&gpus[0]), shape, 0).await.unwrap_err();
        assert!(
            status.code() == Code::Internal && status.message().contains("device memory"),
            "{side} {later}: {status:?}"
        );
        memory.with(|it| it.fails_after = None);
        echo(&channel, Some(&gpus[0]), shape, 1).await.unwrap();
    }
    rig.assert_idle(&channel).await;
    assert_eq!(channel.stats().connections_made, 1);
}

/// Lets a stand-in's copies go on, even after a panic, since the runtime waits for them.
struct Stuck(StandIn);

impl Drop for Stuck {
    fn drop(&mut self) {
        self.0.with(|it| it.is_stuck = false);
    }
}

async fn memory_is_not_free_while_a_copy_is_under_way(fabric: Fabric) {
    let (gpu, shape) = (Gpu::new(|_| ()).await, Shape::range(MIB));
    let rig = mirror(&fabric, Server::builder(), None).await;
    let channel = rig.builder().connect().await.unwrap();
    for half in [0, 1] {
        let source = match half {
            0 => gpu.source(shape, 1).await,
            _ => filled(BufferPool::global(), 1, MIB).into(),
        };
        let (begun, target) = (gpu.memory.copies(), gpu.borrow(shape, 1).await);
        let stuck = Stuck(gpu.memory.with(|it| it.is_stuck = true));
        let transfer = async {
            let attachment = call(&channel, request(shape, source)).await?;
            attachment.receive_into_device(target).await
        };
        tokio::select! {
            outcome = transfer => panic!("it has ended with {outcome:?}"),
            () = eventually("a copy begins", || gpu.memory.copies() > begun) => {}
        }
        // Neither the connection nor the runtime waits for the device.
        echo(&channel, None, shape, 2).await.unwrap();
        let range = shape.ranges(half).remove(0);
        let released = timeout(
            Duration::from_millis(100),
            gpu.arena.released(range.clone()),
        );
        assert!(released.await.is_err() && gpu.arena.slice_mut(range.clone()).is_err());

        drop(stuck);
        let _again = gpu.borrow(shape, half).await;
        gpu.memory.write(&shape.ranges(half), &pattern(3, MIB));
        rig.assert_idle(&channel).await;
        assert!(gpu.memory.read(&[range]) == pattern(3, MIB), "a late write");
    }
}

#[tokio::test]
async fn what_a_card_has_written_is_flushed_before_the_receive_returns() {
    let fabric = sim_with_dma_buf();
    let gpu = Gpu::new(|it| (it.has_dma_buf, it.needs_flush) = (true, true)).await;
    let rig = mirror(&fabric, Server::builder(), None).await;
    let channel = rig.builder().connect().await.unwrap();
    for seed in 1..=4 {
        echo(&channel, Some(&gpu), Shape::range(MIB), seed)
            .await
            .unwrap();
        assert_eq!(
            (gpu.memory.flushes(), gpu.memory.copies()),
            (seed as usize, 0)
        );
    }
    assert_eq!(channel.stats().copies, Copies::default());
}

#[tokio::test]
async fn require_zero_copy_refuses_device_memory_that_would_be_staged() {
    let fabric = sim_with_dma_buf();
    let rig = mirror(&fabric, Server::builder(), None).await;
    let channel = rig.builder().require_zero_copy().connect().await.unwrap();
    let (direct, staged) = (
        Gpu::new(|it| it.has_dma_buf = true).await,
        Gpu::new(|_| ()).await,
    );
    let (shape, why) = (
        Shape::range(MIB),
        "device memory that this card cannot reach",
    );
    echo(&channel, Some(&direct), shape, 0).await.unwrap();
    assert_fails(
        echo(&channel, Some(&staged), shape, 0).await,
        Code::FailedPrecondition,
        why,
    );

    let attachment = call(&channel, request(shape, direct.source(shape, 1).await)).await;
    let received = attachment
        .unwrap()
        .receive_into_device(staged.borrow(shape, 1).await);
    assert_fails(received.await, Code::FailedPrecondition, why);
    assert_eq!(staged.memory.copies(), 0);
}

#[tokio::test]
async fn an_attachment_that_was_never_sent_is_copied_between_any_two_kinds_of_memory() {
    let (from, to) = (Gpu::new(|_| ()).await, Gpu::new(|_| ()).await);
    let (len, page) = (500 * 4096, 4096);
    let (list, range) = (Shape { len, page }, Shape::range(len));
    let on_host = from.source(list, 1).await.receive().await.unwrap();
    assert!(on_host[..] == pattern(1, len));
    for (seed, source) in [(1, on_host.into()), (2, from.source(list, 2).await)] {
        let source: Attachment = source;
        let target = source.receive_into_device(to.borrow(range, 1).await).await;
        assert!(target.unwrap().to_host().await.unwrap()[..] == pattern(seed, len));
        assert!(to.memory.read(&range.ranges(1)) == pattern(seed, len));
    }
    to.memory.with(|it| it.fails_after = Some(0));
    let outcome = Attachment::from(pattern(4, 100)).receive_into_device(to.borrow(range, 1).await);
    assert_fails(outcome.await, Code::Internal, "device memory failed");
    let short = to.arena.slice_mut(0..len - 1).unwrap();
    let outcome = from
        .source(list, 3)
        .await
        .receive_into_device(short)
        .now_or_never();
    assert_fails(outcome.unwrap(), Code::InvalidArgument, "does not fit");
}

#[tokio::test]
async fn staging_under_a_low_limit_on_locked_memory_keeps_the_second_queue_pair() {
    let sim = Sim::new();
    sim.limit_locked_memory(4 << 20);
    let (gpu, shape) = (Gpu::new(|_| ()).await, Shape::range(SIZE / 2 - 4));
    let (rig, mut collected) = collector(&Fabric::Sim(sim.clone())).await;
    let (client, channel) = rig.connect().await;
    let source = gpu.arena.slice(0..SIZE).unwrap();
    gpu.memory.write(&shape.ranges(0), &pattern(1, shape.len));
    client.run(carrying(1, source)).await.unwrap();
    let target = Gpu::new(|_| ()).await;
    let received = collected
        .try_recv()
        .unwrap()
        .receive_into_device(target.arena.slice_mut(0..SIZE).unwrap());
    received.await.unwrap();
    assert!(target.memory.read(&shape.ranges(0)) == pattern(1, shape.len));
    assert_eq!(sim.attempts(), 2, "{:?}", channel.stats());
    assert_eq!(sim.resources().queue_pairs, 4);
}
