//! Lists of pages, and when their owner has them back.

use std::{ops::Range, time::Duration};

use futures::{FutureExt, future::poll_immediate};
use rdma_rpc::{
    Attachment, Code, Copies, ErrorKind, Request, Server, Status,
    memory::{Arena, PagesMut},
};
use rdma_rpc_tests::{Client, Rig, assert_fails, echoed, order, pb::Order, settle};
use rdma_transport::{
    on_every_fabric,
    testing::{Fabric, Side, Sim, lose_lane_after, pattern},
};
use tokio::{
    task::yield_now,
    time::{Instant, sleep, timeout},
};

use crate::attachments::{carrying, collector, echo_attachment};

on_every_fabric!(also with_tls: conformance_of_lists_of_pages_and_of_destinations);
on_every_fabric!(
    conformance_of_transfers_whose_second_queue_pair_is_lost_at_any_step,
    pages_that_are_given_up_at_any_step_are_never_written_again,
);

const PAGE: usize = 4096;
const SECOND: Duration = Duration::from_secs(1);

async fn arena(pages: usize) -> Arena {
    Arena::register(vec![0; pages * PAGE]).await.unwrap()
}

/// Every other one of these pages, backwards.
async fn scattered(arena: &Arena, size: usize, numbers: Range<usize>) -> PagesMut {
    let pages = arena.write_pages(size, numbers.step_by(2).rev());
    pages.await.unwrap()
}

fn fill(pages: &mut PagesMut, seed: u64) {
    let (data, size) = (pattern(seed, pages.len()), pages.page_size());
    (pages.iter_mut().zip(data.chunks(size))).for_each(|(page, data)| page.copy_from_slice(data));
}

fn holds(pages: &PagesMut, seed: u64, len: usize) -> bool {
    Vec::from_iter(pages.iter()).concat()[..len] == pattern(seed, len)
}

fn asking(id: u64, len: usize) -> Request<Order> {
    Request::new(Order {
        attachment_size: len as u32,
        ..order(id, 0)
    })
}

/// Sends `request`, and receives its attachment.
async fn fetch(
    client: &Client,
    mut request: Request<Order>,
    pages: PagesMut,
    names_them: bool,
) -> Result<PagesMut, Status> {
    let attachment = async |request| {
        Ok::<Attachment, Status>(client.run(request).await?.take_attachment().unwrap())
    };
    if !names_them {
        return attachment(request).await?.receive_into_pages(pages).await;
    }
    let destination = request.set_destination(pages);
    destination.receive(attachment(request).await?).await
}

async fn conformance_of_lists_of_pages_and_of_destinations(fabric: Fabric) {
    let rig = Rig::start(&fabric.address()).await;
    let (client, channel) = rig.connect().await;
    let (source, target) = (arena(600).await, arena(600).await);
    // Neither side's pages need line up with the other's, or be filled to the end.
    for (seed, (from, to)) in (1..).zip([
        (PAGE, PAGE),
        (3 * PAGE, 5000),
        (5000, 16 * PAGE),
        (PAGE, 100),
    ]) {
        for names_them in [false, true] {
            let mut pages = scattered(&source, from, 0..source.len() / from / 2).await;
            fill(&mut pages, seed);
            let (len, mut places) = (
                pages.len(),
                scattered(&target, to, 0..target.len() / to).await,
            );
            fill(&mut places, 0);
            let places = fetch(&client, carrying(1, pages), places, names_them).await;
            assert!(holds(&places.unwrap(), seed, len));
        }
    }
    if !matches!(fabric, Fabric::Tcp) && !rdma_transport::testing::is_with_tls() {
        assert_eq!(channel.stats().copies, Copies::default());
    }

    // A reply may be much shorter than its destination, come with its message, or not fit. The rest is left as it was.
    let just_into_a_receive = [16, 29, 30, 32].map(|pages| pages * PAGE + 1);
    for len in [17_000, 100, 100 * PAGE, 100 * PAGE + 1]
        .into_iter()
        .chain(just_into_a_receive)
    {
        let mut places = scattered(&target, PAGE, 0..200).await;
        fill(&mut places, 6);
        let outcome = fetch(&client, asking(7, len), places, true).await;
        if len > 100 * PAGE {
            assert_fails(outcome, Code::InvalidArgument, "does not fit");
            continue;
        }
        let expected = [&pattern(7, len), &pattern(6, 100 * PAGE)[len..]].concat();
        assert!(
            Vec::from_iter(outcome.unwrap().iter()).concat() == expected,
            "{len} B"
        );
    }
    let small = scattered(&target, PAGE, 0..4).await;
    let small = fetch(&client, asking(9, 2 * PAGE), small, true).await;
    assert!(holds(&small.unwrap(), 9, 2 * PAGE));
    let mut request = asking(8, 0);
    let mut unused = scattered(&target, PAGE, 0..200).await;
    fill(&mut unused, 6);
    let destination = request.set_destination(unused);
    assert!(
        client
            .run(request)
            .await
            .unwrap()
            .take_attachment()
            .is_none()
    );
    assert!(holds(
        &destination.into_inner().await.unwrap(),
        6,
        100 * PAGE
    ));
    rig.assert_idle(&channel).await;
}

async fn conformance_of_transfers_whose_second_queue_pair_is_lost_at_any_step(fabric: Fabric) {
    crate::on_one_thread(async move || lose_a_lane_at_each_step(fabric).await).await;
}

async fn lose_a_lane_at_each_step(fabric: Fabric) {
    const PAGES: usize = 80;
    let rig = Rig::start(&fabric.address()).await;
    let (client, channel) = rig.connect().await;
    let (source, target) = (arena(4 * PAGES).await, arena(4 * PAGES).await);
    let echo = async |seed: u64| {
        let first = seed as usize % 2 * 2 * PAGES;
        let mut pages = scattered(&source, PAGE, first..first + 2 * PAGES).await;
        fill(&mut pages, seed);
        let places = scattered(&target, PAGE, first..first + 2 * PAGES).await;
        let places = fetch(&client, carrying(seed, pages), places, first == 0).await;
        assert!(holds(&places.unwrap(), seed, PAGES * PAGE));
    };
    for steps in 0.. {
        // A lane that has carried something is replaced at once.
        echo(1).await;
        lose_lane_after(Some(steps));
        tokio::join!(echo(2 * steps as u64 + 2), echo(2 * steps as u64 + 3));
        // How often a device is polled varies, so this has a bound.
        if lose_lane_after(None) || steps == 40 {
            assert!(steps >= 8 || matches!(fabric, Fabric::Tcp));
            break;
        }
    }
    let stats = channel.stats();
    assert_eq!(stats.connections_made, 1);
    assert!(
        stats.copies == Copies::default() || matches!(fabric, Fabric::Tcp),
        "{stats:?}"
    );
}

async fn pages_that_are_given_up_at_any_step_are_never_written_again(fabric: Fabric) {
    const PAGES: usize = 200;
    let rig = Rig::start(&fabric.address()).await;
    let (client, channel) = rig.connect().await;
    let own = arena(4 * PAGES).await;
    let half = async |index: usize| {
        scattered(&own, PAGE, 2 * index * PAGES..2 * (index + 1) * PAGES).await
    };
    let began = Instant::now();
    fetch(&client, asking(1, PAGES * PAGE), half(0).await, false)
        .await
        .unwrap();
    let (whole, mut cut_short) = (began.elapsed(), 0);
    for step in 0..48_u32 {
        let (request, pages, names_them) = (asking(2, PAGES * PAGE), half(0).await, step % 2 == 0);
        let finished = if step < 24 {
            let call = fetch(&client, request, pages, names_them);
            let mut call = std::pin::pin!(call);
            let mut finished = false;
            for _ in 0..=step / 2 {
                finished = finished || poll_immediate(&mut call).await.is_some();
                yield_now().await;
            }
            finished
        } else {
            let request = request.with_timeout(whole * (step - 24) / 32);
            fetch(&client, request, pages, names_them).await.is_ok()
        };
        cut_short += usize::from(!finished);
        let (mut given_up, seed) = (half(0).await, 100 + u64::from(step));
        fill(&mut given_up, seed);
        let next = fetch(&client, asking(3, PAGES * PAGE), half(1).await, !names_them).await;
        assert!(holds(&next.unwrap(), 3, PAGES * PAGE) && holds(&given_up, seed, PAGES * PAGE));
    }
    assert!(cut_short >= 4 && channel.stats().connections_made == 1);
}

#[tokio::test(start_paused = true)]
async fn a_caller_has_its_pages_back_within_a_second_from_a_silent_peer() {
    for case in 0..8 {
        let [resumes, names_them, is_upload] = [1, 2, 4].map(|bit| case & bit != 0);
        let sim = Sim::new();
        let (rig, own) = (Rig::start(&sim.address()).await, arena(400).await);
        let builder = rig.builder();
        let builder = if resumes {
            builder.resume(60 * SECOND)
        } else {
            builder
        };
        let channel = builder.connect().await.unwrap();
        let client = Client::new(channel.clone());
        drop(
            echo_attachment(&client, pattern(1, 100_000))
                .await
                .receive()
                .await,
        );
        let pages = || scattered(&own, PAGE, 0..200);

        sim.faults(|faults| faults.hold_pieces = true);
        let bystander = fetch(
            &client,
            asking(1, 100 * PAGE),
            scattered(&own, PAGE, 200..400).await,
            false,
        );
        let late = async {
            let outcome = match is_upload {
                true => client
                    .run(carrying(2, pages().await).with_timeout(SECOND))
                    .await
                    .map(drop),
                false => fetch(
                    &client,
                    asking(2, 100 * PAGE).with_timeout(SECOND),
                    pages().await,
                    names_them,
                )
                .await
                .map(drop),
            };
            assert_fails(outcome, Code::DeadlineExceeded, "");
            let mut back = timeout(SECOND, pages()).await.expect("the pages come back");
            fill(&mut back, 9);
            sim.faults(|faults| (faults.hold_pieces, faults.partition) = (false, false));
            back
        };
        let silence = async {
            sleep(SECOND / 2).await;
            sim.faults(|faults| faults.partition = true);
        };
        let (back, others, ()) = tokio::join!(biased; late, bystander, silence);
        sleep(60 * SECOND).await;
        assert!(holds(&back, 9, 100 * PAGE) && holds(&others.unwrap(), 1, 100 * PAGE));
        assert_eq!(channel.stats().connections_made, 1);
        sim.assert_lawful();
    }
}

#[tokio::test(start_paused = true)]
async fn naming_a_destination_saves_a_round_trip() {
    let sim = Sim::new();
    let (rig, own) = (Rig::start(&sim.address()).await, arena(200).await);
    let (client, _channel) = rig.connect().await;
    sim.faults(|faults| faults.delay = Some(Duration::from_millis(10)));
    let mut one_way_trips = Vec::new();
    for names_them in [false, false, true] {
        let (pages, began) = (scattered(&own, PAGE, 0..200).await, Instant::now());
        fetch(&client, asking(1, 100 * PAGE), pages, names_them)
            .await
            .unwrap();
        one_way_trips.push(began.elapsed().as_millis() / 10);
        sleep(SECOND).await;
    }
    assert_eq!(one_way_trips[1..], [4, 2]);
}

#[tokio::test(start_paused = true)]
async fn an_attachment_may_have_a_million_pages() {
    const COUNT: usize = 1 << 20;
    let (rig, mut collected) = collector(&Fabric::Sim(Sim::new())).await;
    let (client, _channel) = rig.connect().await;
    let (source, target) = (arena(COUNT / 128).await, arena(COUNT / 128).await);
    let mut pages = scattered(&source, 16, 0..2 * COUNT).await;
    fill(&mut pages, 1);
    client.run(carrying(1, pages)).await.unwrap();
    let places = scattered(&target, 16, 0..2 * COUNT).await;
    let filled = collected
        .try_recv()
        .unwrap()
        .receive_into_pages(places)
        .await;
    assert!(holds(&filled.unwrap(), 1, 16 * COUNT));
}

#[tokio::test(start_paused = true)]
async fn an_offer_that_nobody_takes_lets_go_of_its_pages() {
    for is_silent in [false, true] {
        let sim = Sim::new();
        let (rig, mut collected) = collector(&Fabric::Sim(sim.clone())).await;
        let builder = rig.builder().offer_timeout(8 * SECOND);
        let (client, own) = (Client::new(builder.lazy()), arena(200).await);
        let request = carrying(1, scattered(&own, PAGE, 0..200).await);
        client.run(request).await.unwrap();
        sim.faults(|faults| faults.hold_towards = is_silent.then_some(Side::Passive));
        let began = Instant::now();
        own.released(0..own.len()).await;
        assert!((8..10).contains(&began.elapsed().as_secs()));
        sim.faults(|faults| faults.hold_towards = None);
        settle().await;
        let late = collected.try_recv().unwrap().receive().await;
        assert_fails(late, Code::Cancelled, "offer_timeout");
        echoed(&client, 1, 100_000).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_its_caller_keeps_lapses_by_default() {
    let rig = Rig::start_with(&Sim::new().address(), Server::builder()).await;
    let (client, channel) = rig.connect().await;
    let _kept = client.run(asking(1, 100_000)).await.unwrap();
    sleep(20 * 60 * SECOND).await;
    rig.assert_idle(&channel).await;
}

#[tokio::test]
async fn a_busy_page_is_not_the_callers_fault_and_readers_cannot_starve_a_writer() {
    let own = arena(4).await;
    let reader = own.pages(PAGE, [2, 0]).unwrap();
    let busy = own.slice_mut(0..1).unwrap_err();
    assert_eq!(
        (busy.kind(), Status::from(busy).code()),
        (ErrorKind::Busy, Code::Aborted)
    );
    for wrong in [
        own.pages_mut(PAGE, [1, 1]),
        own.pages_mut(PAGE, [4]),
        own.pages_mut(PAGE, [-1]),
        own.pages_mut(0, [1]),
    ] {
        assert_eq!(wrong.unwrap_err().kind(), ErrorKind::InvalidInput);
    }

    let (mut writer, mut later) = (own.write(0..1).boxed(), own.read_pages(PAGE, [0]).boxed());
    assert!(
        poll_immediate(&mut writer).await.is_none() && poll_immediate(&mut later).await.is_none()
    );
    assert_eq!(own.slice(0..1).unwrap_err().kind(), ErrorKind::Busy);
    own.pages(PAGE, [2, 3]).unwrap();
    drop(reader);
    writer.await.unwrap().fill(7);
    assert_eq!(later.await.unwrap().get(0).unwrap()[0], 7);
}

#[tokio::test(start_paused = true)]
async fn a_destination_that_is_not_used_leaves_a_shallow_queue_room_for_other_transfers() {
    let sim = Sim::new();
    sim.hardware(|it| (it.max_queue_depth, it.segments) = (8, (1, 1)));
    let rig = Rig::start(&sim.address()).await;
    let (client, target) = (rig.connect().await.0, arena(100).await);
    for _ in 0..3 {
        let mut request = Request::new(order(1, 100_000));
        let destination = request.set_destination(scattered(&target, PAGE, 0..100).await);
        timeout(SECOND, client.run(request)).await.unwrap().unwrap();
        destination.into_inner().await.unwrap();
        let pages = scattered(&target, PAGE, 0..100).await;
        fetch(&client, asking(2, 40_000), pages, true)
            .await
            .unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_destination_that_is_not_used_comes_back_at_once_and_costs_no_queue_pair() {
    let sim = Sim::new();
    let rig = Rig::start(&sim.address()).await;
    let ((client, _channel), own) = (rig.connect().await, arena(200).await);
    let pages = scattered(&own, PAGE, 0..200).await;
    let pages = fetch(&client, asking(1, 50 * PAGE), pages, false).await;
    let (mut request, began, attempts) = (asking(2, 0), Instant::now(), sim.attempts());
    let destination = request.set_destination(pages.unwrap());
    client.run(request).await.unwrap();
    let pages = destination.into_inner().await.unwrap();
    let pages = fetch(&client, asking(3, 50 * PAGE), pages, false).await;
    assert!(holds(&pages.unwrap(), 3, 50 * PAGE));
    assert!(began.elapsed() < SECOND / 10 && sim.attempts() == attempts);
}

#[tokio::test(start_paused = true)]
async fn registering_an_arena_leaves_a_paused_clock_alone() {
    for _ in 0..50 {
        let register = Arena::register(vec![0; 4096]);
        let outcome = tokio::time::timeout(std::time::Duration::from_secs(1), register).await;
        outcome.unwrap().unwrap();
    }
}
