//! Connections that share a reactor do each other no harm.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Poll, ready},
    time::Duration,
};

use futures::{SinkExt, StreamExt, TryStreamExt};
use rdma_transport::{
    Config, Error,
    link::{Driver, InStandstill, Link, Turn},
    on_every_fabric,
    testing::{Fabric, Sim, eventually, pattern},
};
use tokio::time::sleep;

use crate::{broken_peers::greeted, support::*};

on_every_fabric!(
    a_queue_pair_that_fails_harms_no_other,
    a_flood_harms_no_other,
    full_queues_that_nobody_polls_harm_no_other,
    a_task_that_blocks_after_feeding_a_frame_does_not_hold_it_up,
);

const MIXED: [usize; 6] = [1, 64, 8000, 300, 8000, 8000];

fn config() -> Config {
    Config::new().slot_size(8192)
}

/// Drives a link that is sent nothing, and counts the turns that it takes.
async fn idle(mut link: Link, turns: Arc<AtomicUsize>) -> Error {
    let driven = poll_fn(|cx| -> Poll<Result<(), Error>> {
        turns.fetch_add(1, Relaxed);
        loop {
            link.receive(cx);
            assert_eq!(link.next_frame()?, None);
            link.flush();
            ready!(link.poll_wait(cx));
        }
    });
    driven.await.unwrap_err()
}

async fn a_queue_pair_that_fails_harms_no_other(fabric: Fabric) {
    let mut listener = listen(fabric.address(), config()).await;
    let mut bystander = connect(&mut listener, config()).await;
    // Each leaves 16 flushed receives in the shared queue, and its place to the next.
    for _ in 0..12 {
        let (mut peer, mut server, _) = greeted(&mut listener).await;
        let fail = async {
            let _ = peer.send(&[0; 8193]).await;
            assert!(server.try_next().await.is_err());
        };
        tokio::join!(fail, exchange_both_ways(&mut bystander, &MIXED));
    }
    exchange_both_ways(&mut connect(&mut listener, config()).await, &MIXED).await;
}

async fn a_flood_harms_no_other(fabric: Fabric) {
    let mut listener = listen(fabric.address(), config()).await;
    let mut bystander = connect(&mut listener, config()).await;
    let (mut source, sink) = connect(&mut listener, config()).await;
    let flooded = Arc::new(AtomicUsize::new(0));
    let count = flooded.clone();
    let flood = tokio::spawn(async move {
        let frame = pattern(0, 8000);
        while source.feed(frame.clone()).await.is_ok() {}
    });
    tokio::spawn(sink.for_each(move |_| {
        count.fetch_add(1, Relaxed);
        std::future::ready(())
    }));
    eventually("the flood has begun", || flooded.load(Relaxed) > 100).await;
    for _ in 0..20 {
        exchange_both_ways(&mut bystander, &MIXED).await;
    }
    assert!(!flood.is_finished());
    flood.abort();
}

async fn full_queues_that_nobody_polls_harm_no_other(fabric: Fabric) {
    let mut listener = listen(fabric.address(), config()).await;
    let mut bystander = connect(&mut listener, config()).await;
    let mut stuck = Vec::new();
    // More than the first completion queue has room for.
    for _ in 0..8 {
        let mut ends = connect_links(&mut listener, config()).await;
        for end in [&mut ends.0, &mut ends.1] {
            eventually("it has sent", || fill(end) > 0).await;
        }
        stuck.push(ends);
        exchange_both_ways(&mut bystander, &MIXED).await;
    }
    drop(stuck);
    exchange_both_ways(&mut bystander, &[8000; 100]).await;
}

async fn a_task_that_blocks_after_feeding_a_frame_does_not_hold_it_up(fabric: Fabric) {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let workers = builder.worker_threads(2).enable_all().build().unwrap();
    let mut listener = listen(fabric.address(), config()).await;
    let (address, (open, gate)) = (
        listener.local_address().clone(),
        std::sync::mpsc::channel::<()>(),
    );
    workers.spawn(async move {
        let mut client = rdma_transport::Connector::new(config())
            .connect(address)
            .await
            .unwrap();
        sleep(Duration::from_millis(100)).await;
        client.feed("sent".into()).await.unwrap();
        let _ = gate.recv();
    });
    let mut server = listener.accept().await.accept().await.unwrap();
    assert_eq!(server.try_next().await.unwrap().unwrap(), "sent");
    drop(open);
    workers.shutdown_background();
}

#[tokio::test(start_paused = true)]
async fn a_driver_that_panics_is_stopped_and_harms_no_other() {
    #[derive(Default)]
    struct Faulty(std::sync::OnceLock<Error>);
    impl Driver for Faulty {
        fn drive(&self, _: &mut Turn<'_>) {
            std::panic::resume_unwind(Box::new("a test"));
        }
        fn stop(&self, cause: Error) {
            let _ = self.0.set(cause);
        }
    }
    let mut listener = listen(Sim::new().address(), config()).await;
    let mut bystander = connect(&mut listener, config()).await;
    let ((mut link, _peer), driver) = (
        connect_links(&mut listener, config()).await,
        Arc::<Faulty>::default(),
    );
    link.attach(driver.clone(), InStandstill::FallSilent)
        .unwrap();
    exchange_both_ways(&mut bystander, &MIXED).await;
    assert!(driver.0.get().unwrap().to_string().contains("panicked"));
}

#[tokio::test(start_paused = true)]
async fn a_stuck_sender_leaves_a_slot_for_the_others_when_no_more_can_be_registered() {
    let sim = Sim::new();
    let mut listener = listen(sim.address(), config()).await;
    let mut bystander = connect(&mut listener, config()).await;
    let mut stuck = connect_links(&mut listener, config()).await;
    sim.limit_locked_memory(sim.registered_bytes());
    assert_eq!(fill(&mut stuck.0), 2);
    exchange_both_ways(&mut bystander, &[8000; 100]).await;

    // Once the last slot is held too, the others wait until one is given up.
    assert_eq!(fill(&mut stuck.1), 1);
    let release = async {
        sleep(Duration::from_secs(1)).await;
        drop(stuck);
    };
    tokio::join!(release, exchange_both_ways(&mut bystander, &[8000; 100]));
    sim.assert_lawful();
}

#[tokio::test(start_paused = true)]
async fn an_idle_link_takes_a_turn_only_for_its_pings() {
    let sim = Sim::new();
    let mut listener = listen(sim.address(), config()).await;
    let (client, server) = connect_links(&mut listener, config()).await;
    let turns = Arc::new(AtomicUsize::new(0));
    let ends = [client, server].map(|end| tokio::spawn(idle(end, turns.clone())));
    sleep(Duration::from_secs(500)).await;
    // Every 5 s, at most: each end pings, answers, and hears an answer.
    assert!((200..=620).contains(&turns.load(Relaxed)), "{turns:?}");
    assert!(!ends.iter().any(|end| end.is_finished()));
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_link_fails_when_its_reactors_runtime_shuts_down() {
    let runtime = || {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_all().build().unwrap()
    };
    let (client, _server) = runtime().block_on(async {
        connect_links(
            &mut listen(Fabric::Device.address(), config()).await,
            config(),
        )
        .await
    });
    let fails =
        async { tokio::time::timeout(Duration::from_secs(5), idle(client, Arc::default())).await };
    runtime().block_on(fails).expect("the link waits for ever");
}
