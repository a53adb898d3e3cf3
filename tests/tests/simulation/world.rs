//! One seed's network, server and clients, and the checks on them.

use std::time::Duration;

use fastrand::Rng;
use futures::future::try_join_all;
use rdma_rpc::{Body, Channel, Request, Server, Stats, memory::BufferPool};
use rdma_rpc_tests::{Client, Probe, Rig, order};
use rdma_transport::testing::{Resources, Sim};
use tokio::{
    runtime::Handle,
    time::{Instant, sleep, timeout},
};
use tower::Service;

use crate::{
    calls::{LARGEST, Outcome, Plan},
    chaos,
};

/// Longer than every timeout and backoff together.
const HUNG: Duration = Duration::from_secs(3600);
pub(crate) const WINDOW: usize = 64 << 10;
const LOCKED_MEMORY: usize = 2 << 20;

pub(crate) struct World {
    pub(crate) sim: Sim,
    pub(crate) probe: Probe,
    settings: u64,
    pub(crate) budget: usize,
}

impl World {
    pub(crate) fn draw(rng: &mut Rng) -> Self {
        let settings = rng.u64(..);
        Self {
            sim: Self::network(rng),
            probe: Probe::default(),
            settings,
            budget: pick(rng, [100_000, 1 << 30]),
        }
    }

    pub(crate) fn network(rng: &mut Rng) -> Sim {
        let sim = Sim::new();
        sim.hardware(|hardware| {
            hardware.max_queue_depth = pick(rng, [3, 8, 1024]);
            hardware.max_completions = pick(rng, [8, 64, 4096]);
            hardware.inline = pick(rng, [0, 80, 256]);
            hardware.bulk = rng.u8(..5) > 0;
        });
        sim.limit_locked_memory(LOCKED_MEMORY);
        sim.faults(|faults| {
            (faults.shuffle, faults.exact_private_data) = (Some(rng.fork()), rng.bool())
        });
        sim
    }

    /// A server with this world's settings.
    pub(crate) async fn server(&self) -> Rig {
        Rig::start_probe(&self.sim.address(), self.builder(), self.probe.clone()).await
    }

    pub(crate) fn builder(&self) -> Server {
        let rng = &mut Rng::with_seed(self.settings);
        Server::builder()
            .slots(pick(rng, [3, 4, 16]))
            .slot_size(pick(rng, [512, 2048, 8192]))
            .window(WINDOW)
            .max_calls(pick(rng, [1, 4, 1024]))
            .memory_budget(self.budget)
            .shutdown_grace(Duration::from_millis(pick(rng, [0, 20, 5000])))
    }
}

pub(crate) fn pick<T, const N: usize>(rng: &mut Rng, options: [T; N]) -> T {
    rng.choice(options).expect("there are options")
}

pub(crate) fn assert_within_windows(stats: &Stats) {
    for connection in &stats.connections {
        // Beside its window, a call may hold the one large message that its reader asked for.
        let bound = connection.active_calls * (WINDOW + LARGEST);
        assert!(connection.unread_bytes <= bound, "{connection:?}");
    }
}

pub(crate) async fn live(seed: u64) -> Vec<String> {
    let rng = &mut Rng::with_seed(seed);
    let world = World::draw(rng);
    let sim = &world.sim;
    // In a calm world packets are only delayed, so no connection may break.
    let calm = rng.u8(..4) == 0;
    let first_server = world.server().await;
    let first_handle = first_server.handle.clone();
    let channels: Vec<_> = (0..rng.usize(1..=3))
        .map(|_| {
            let builder = Channel::builder(sim.address()).window(WINDOW);
            builder
                .slots(pick(rng, [3, 5, 16]))
                .slot_size(pick(rng, [512, 8192]))
                .lazy()
        })
        .collect();

    let pool = BufferPool::new(pick(rng, [0, 1 << 20]));
    let plans: Vec<_> = (1..=rng.u64(1..=24))
        .map(|number| Plan::draw(rng, number * 100))
        .collect();
    let calls = carry_out(&plans, &channels, &pool, rng);
    let watch = || {
        channels
            .iter()
            .for_each(|channel| assert_within_windows(&channel.stats()));
        assert_within_windows(&first_handle.stats());
        assert!(sim.registered_bytes() <= LOCKED_MEMORY);
    };
    let (outcomes, server) =
        tokio::join!(biased; calls, chaos::reign(&world, first_server, rng.fork(), calm, watch));

    sleep(Duration::from_secs(30)).await;
    let mut trace = Vec::new();
    for (plan, (outcome, at)) in plans.iter().zip(outcomes) {
        plan.judge(&outcome, &world.probe.0, calm);
        trace.push(describe(outcome, at));
    }
    for channel in &channels {
        assert_works(channel).await;
        server.assert_idle(channel).await;
        assert!(
            !calm || channel.stats().connections_made == 1,
            "a connection broke in calm weather"
        );
    }
    assert_eq!(server.handle.stats().connections.len(), channels.len());
    hoard_replies(&server, world.budget, rng).await;
    drop(channels);
    assert_nothing_is_left(sim, server, &pool).await;
    sim.assert_lawful();
    trace
}

/// Replies that nobody asks for stay within the budget, and all come once they are read.
async fn hoard_replies(server: &Rig, budget: usize, rng: &mut Rng) {
    // An older one may have a second queue pair whose crash has yet to be noticed.
    let (_, channel) = server.connect().await;
    let (len, is_attached) = (pick(rng, [70_000, LARGEST]), rng.bool());
    let mut wanted = order(0, 0);
    match is_attached {
        true => wanted.attachment_size = len as u32,
        false => wanted.reply_size = len as u32,
    }
    let request =
        || Request::new(Body::from_message(wanted.clone())).with_method("/probe.v1.Probe/Run");
    let unread: Vec<_> = (0..4).map(|_| channel.clone().call(request())).collect();
    let held = || -> usize {
        let connections = server.handle.stats().connections;
        connections.iter().map(|it| it.reply_bytes).sum()
    };
    sleep(Duration::from_secs(1)).await;
    // A share, or two larger replies.
    let most = (budget / 4).max(2 * (len + 16));
    assert!(
        (len..=most).contains(&held()),
        "{} B of replies are held",
        held()
    );
    for response in unread {
        let mut response = response.await.expect("a reply that is read comes");
        if let Some(attachment) = response.take_attachment() {
            attachment.receive().await.unwrap();
        }
    }
    sleep(Duration::from_secs(1)).await;
    assert_eq!(held(), 0);
}

/// Starts every plan on one of the channels. Gives how and when each ended.
pub(crate) fn carry_out(
    plans: &[Plan],
    channels: &[Channel],
    pool: &BufferPool,
    rng: &mut Rng,
) -> impl Future<Output = Vec<(Outcome, Duration)>> + use<> {
    let started = Instant::now();
    let start = |plan: &Plan| {
        let client = Client::new(channels[rng.usize(..channels.len())].clone());
        let (plan, pool) = (plan.clone(), pool.clone());
        tokio::spawn(async move {
            let outcome = timeout(HUNG, plan.carry_out(client, pool)).await;
            let outcome = outcome.unwrap_or_else(|_| panic!("{plan:?} hung"));
            (outcome, started.elapsed())
        })
    };
    let tasks: Vec<_> = plans.iter().map(start).collect();
    async { try_join_all(tasks).await.unwrap() }
}

pub(crate) fn describe(outcome: Outcome, at: Duration) -> String {
    format!("{at:?} {:?}", outcome.map_err(|status| status.code()))
}

/// The message is large enough to need room in the server's budget.
pub(crate) async fn assert_works(channel: &Channel) {
    let request = Request::new(order(1, 50_000)).with_timeout(Duration::from_secs(60));
    let reply = Client::new(channel.clone()).run(request).await;
    reply.expect("a sound channel works");
}

/// For when every channel has been dropped.
pub(crate) async fn assert_nothing_is_left(sim: &Sim, server: Rig, pool: &BufferPool) {
    sleep(Duration::from_secs(2)).await;
    let only_the_listener = Resources {
        ids: 1,
        ..Resources::default()
    };
    assert_eq!(sim.resources(), only_the_listener);
    for pool in [pool, BufferPool::global()] {
        assert_eq!(pool.stats().buffers_in_use, 0);
    }
    server.shut_down().await;
    sleep(Duration::from_secs(2)).await;
    assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
}
