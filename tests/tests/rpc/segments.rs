//! Attachments of many segments: each takes its own path, and no copy is silent.

use bytes::Bytes;
use rdma_rpc::{
    Code, Copies,
    memory::{Arena, Buffer},
};
use rdma_rpc_tests::{Client, Rig, assert_fails, order, pb::Order};
use rdma_transport::{
    on_every_fabric,
    testing::{Fabric, Sim, pattern},
};

use crate::attachments::{carrying, collector};

const PAGE: usize = 4096;

on_every_fabric!(conformance_of_scattered_pages_behind_a_header_from_the_heap);

/// Sends every other page of one arena into every other page of a second.
async fn scatter(fabric: &Fabric, pages: usize) {
    let (rig, mut collected) = collector(fabric).await;
    let (client, channel) = rig.connect().await;
    let arena = async || Arena::register(vec![0; 2 * pages * PAGE]).await.unwrap();
    let (source, target) = (arena().await, arena().await);
    let ranges = || (0..pages).map(|page| 2 * page * PAGE..(2 * page + 1) * PAGE);
    let mut segments = vec![pattern(1, 64)];
    for range in ranges() {
        source.slice_mut(range.clone()).unwrap()[..8].copy_from_slice(&range.start.to_le_bytes());
        segments.push(source.slice(range).unwrap());
    }
    client.run(carrying(1, segments)).await.unwrap();
    assert!(source.slice_mut(0..1).is_err(), "it is still on offer");

    let mut places = vec![Buffer::register(vec![0; 64])];
    places.extend(ranges().rev().map(|it| target.slice_mut(it).unwrap()));
    let attachment = collected.try_recv().unwrap();
    let filled = attachment.receive_into(places).await.unwrap();
    assert_eq!(filled[0][..], pattern(1, 64));
    let is_from =
        |(page, range): (&Buffer, std::ops::Range<usize>)| page[..8] == range.start.to_le_bytes();
    assert!(filled[1..].iter().zip(ranges()).all(is_from));
    source.released(0..source.len()).await;

    for stats in [channel.stats(), rig.handle.stats()] {
        let direct = stats.transport.direct_bytes as usize;
        match fabric {
            Fabric::Tcp => assert_eq!(stats.copies.no_queue_pair, 1),
            _ => assert!(
                direct >= pages * PAGE && stats.copies == Copies::default(),
                "{stats:?}"
            ),
        }
    }
}

async fn conformance_of_scattered_pages_behind_a_header_from_the_heap(fabric: Fabric) {
    scatter(&fabric, 1100).await;
}

#[tokio::test(start_paused = true)]
async fn an_attachment_may_have_65_536_pages() {
    scatter(&Fabric::Sim(Sim::new()), 1 << 16).await;
}

#[tokio::test(start_paused = true)]
async fn limit_too_many_segments_to_move_in_place_can_be_refused() {
    let sim = Sim::new();
    sim.hardware(|hardware| hardware.segments = (1, 1));
    let (rig, _collected) = collector(&Fabric::Sim(sim)).await;
    let page = Buffer::register(vec![0; PAGE]).freeze();
    let strict = Client::new(rig.builder().require_zero_copy().lazy());
    let refused = strict.run(carrying(1, vec![page; 10])).await;
    assert!(!assert_fails(refused, Code::FailedPrecondition, "too many segments").may_have_run());
}

#[tokio::test(start_paused = true)]
async fn an_arena_may_be_larger_than_4_gib() {
    const FAR: usize = 5 << 30;
    let rig = Rig::start(&Sim::new().address()).await;
    let (client, channel) = rig.connect().await;
    // The system supplies only the pages that are touched.
    let arena = Arena::register(vec![0; FAR + (1 << 20)]).await.unwrap();
    let (across, beyond) = ((4 << 30) - 50_000..(4 << 30) + 50_000, FAR..FAR + 100_000);
    arena
        .slice_mut(across.clone())
        .unwrap()
        .copy_from_slice(&pattern(1, 100_000));
    let reply = client.run(carrying(1, arena.slice(across).unwrap())).await;
    let attachment = reply.unwrap().take_attachment().unwrap();
    let place = arena.slice_mut(beyond.clone()).unwrap();
    attachment.receive_into([place]).await.unwrap();
    assert!(arena.slice(beyond).unwrap() == pattern(1, 100_000));
    assert_eq!(channel.stats().transport.direct_bytes, 200_000);
    let error = arena.slice(FAR..2 * FAR).unwrap_err();
    assert!(
        error.to_string().contains("not within the arena"),
        "{error}"
    );
}

#[tokio::test(start_paused = true)]
async fn each_reason_for_a_copy_is_counted_or_refused() {
    const LEN: usize = 3 << 20;
    let registered = || Buffer::register(pattern(1, LEN).to_vec()).freeze();
    let shreds = |whole: Bytes| whole.chunks(1000).map(|it| whole.slice_ref(it)).collect();
    type Case = (Vec<Bytes>, fn(&Sim), fn(Copies) -> u64, &'static str);
    let cases: [Case; 4] = [
        (
            vec![pattern(1, LEN)],
            |_| {},
            |it| it.unregistered,
            "from a BufferPool",
        ),
        (
            shreds(registered()),
            |_| {},
            |it| it.small_segments,
            "under 4 KiB",
        ),
        (
            vec![registered()],
            |sim| sim.limit_locked_memory(2 << 20),
            |it| it.registration_refused,
            "ulimit -l",
        ),
        (
            vec![registered()],
            |sim| sim.hardware(|it| it.bulk = false),
            |it| it.no_queue_pair,
            "second queue pair",
        ),
    ];
    for (segments, hinder, count, remedy) in cases {
        let sim = Sim::new();
        hinder(&sim);
        let (rig, mut collected) = collector(&Fabric::Sim(sim.clone())).await;
        let (client, channel) = rig.connect().await;
        client.run(carrying(1, segments.clone())).await.unwrap();
        let received = collected.try_recv().unwrap().receive().await;
        assert!(received.unwrap()[..] == pattern(1, LEN));
        assert_eq!(count(channel.stats().copies), 1, "{remedy}");

        let strict = Client::new(rig.builder().require_zero_copy().lazy());
        let refused = strict.run(carrying(2, segments)).await;
        assert!(!assert_fails(refused, Code::FailedPrecondition, remedy).may_have_run());
        sim.assert_lawful();
    }
}

#[tokio::test]
async fn a_strict_receiver_takes_nothing_in_frames() {
    let rig = Rig::start(&Fabric::Tcp.address()).await;
    let channel = rig.builder().require_zero_copy().connect().await.unwrap();
    let wanted = Order {
        attachment_size: 100_000,
        ..order(1, 0)
    };
    let mut reply = Client::new(channel.clone()).run(wanted).await.unwrap();
    let outcome = reply.take_attachment().unwrap().receive().await;
    assert_fails(outcome, Code::FailedPrecondition, "no second queue pair");
    rig.assert_idle(&channel).await;
}
