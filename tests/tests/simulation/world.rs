//! One seed's network, server and clients, and the checks on them.

use std::time::Duration;

use fastrand::Rng;
use futures::future::try_join_all;
use rdma_rpc::{Body, Channel, Rails, Request, Server, Stats, channel::ChannelBuilder};
use rdma_rpc_tests::{Client, Probe, Rig, order, pb::probe_server::ProbeServer, tls};
use rdma_transport::testing::{Resources, Sim};
use tokio::{
    runtime::Handle,
    time::{Instant, sleep, timeout},
};
use tower::{Service, util::MapRequestLayer};

use crate::{
    calls::{LARGEST, Outcome, Plan, panic_if_asked},
    chaos,
    meddling::Meddler,
    memory::Memory,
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
    /// Its keys are Ed25519, whose signatures all have one length, so that a seed replays.
    pub(crate) has_tls: bool,
    widens: bool,
    pub(crate) meddler: Meddler,
}

impl World {
    pub(crate) fn draw(rng: &mut Rng) -> Self {
        let (settings, meddler) = (rng.u64(..), Meddler::default());
        Self {
            sim: Self::network(rng, &meddler),
            probe: Probe::default(),
            settings,
            budget: pick(rng, [100_000, 1 << 30]),
            has_tls: rng.u8(..4) == 0,
            widens: rng.u8(..4) == 0,
            meddler,
        }
    }

    pub(crate) fn network(rng: &mut Rng, meddler: &Meddler) -> Sim {
        let sim = Sim::new();
        meddler.watch(&sim);
        sim.hardware(|hardware| {
            hardware.max_queue_depth = pick(rng, [3, 8, 1024]);
            hardware.max_completions = pick(rng, [8, 64, 4096]);
            hardware.inline = pick(rng, [0, 80, 256]);
            hardware.bulk = rng.u8(..5) > 0;
            hardware.segments = pick(rng, [(1, 1), (6, 1), (3, 3), (17, 4), (30, 30)]);
            (hardware.cards, hardware.dma_buf) = (pick(rng, [1, 1, 2, 3]), rng.u32(..8));
        });
        sim.limit_locked_memory(LOCKED_MEMORY);
        sim.faults(|faults| {
            (faults.shuffle, faults.exact_private_data) = (Some(rng.fork()), rng.bool())
        });
        sim
    }

    /// A server with this world's settings.
    pub(crate) async fn server(&self) -> Rig {
        self.serve(Server::builder(), &[&self.sim]).await
    }

    pub(crate) async fn serve(&self, mut server: Server, networks: &[&Sim]) -> Rig {
        let rng = &mut Rng::with_seed(self.settings);
        if self.has_tls {
            server = server.tls_config(tls::server("ed25519")).unwrap();
        }
        let server = server
            .slots(pick(rng, [3, 4, 16]))
            .slot_size(pick(rng, [512, 2048, 8192]))
            .window(WINDOW)
            .max_calls(pick(rng, [1, 4, 1024]))
            .memory_budget(self.budget)
            .shutdown_grace(Duration::from_millis(pick(rng, [0, 20, 5000])))
            .layer(MapRequestLayer::new(panic_if_asked))
            .add_service(ProbeServer::new(self.probe.clone()));
        let bound = server
            .bind_all(networks.iter().map(|sim| sim.address()))
            .await;
        Rig::serve(bound.unwrap(), &self.probe)
    }

    /// With default settings, but for what the server insists on.
    fn plain_channel(&self) -> ChannelBuilder {
        let builder = Channel::builder(self.sim.address());
        match self.has_tls {
            true => builder.tls_config(tls::client("ed25519-client")).unwrap(),
            false => builder,
        }
    }

    pub(crate) fn is_short_of_memory(&self) -> bool {
        self.budget < 2 * LARGEST
    }

    pub(crate) fn client_window(&self) -> usize {
        if self.widens { 1 << 20 } else { WINDOW }
    }

    pub(crate) fn channel(&self, rng: &mut Rng) -> ChannelBuilder {
        let builder = match (rng.u8(..8), self.plain_channel()) {
            (_, builder) if self.has_tls => builder,
            (0..3, builder) => builder.rails(Rails::all()),
            (3, builder) => builder.rails(Rails::on(["sim1"]).queue_pairs(2)),
            (_, builder) => builder,
        };
        // Only a window that is left alone can widen.
        (if self.widens {
            builder
        } else {
            builder.window(WINDOW)
        })
        .slots(pick(rng, [3, 5, 16]))
        .slot_size(pick(rng, [512, 8192]))
    }
}

pub(crate) fn pick<T, const N: usize>(rng: &mut Rng, options: [T; N]) -> T {
    rng.choice(options).expect("there are options")
}

pub(crate) fn assert_within_windows(stats: &Stats, window: usize) {
    for connection in &stats.connections {
        // Beside its window, a call may hold the one large message that its reader asked for.
        let bound = connection.active_calls * (window + LARGEST);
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
    // Both ends of all these connections share one reactor, unless their slots differ in size.
    let widths = Vec::from_iter((0..rng.usize(1..=3)).map(|_| pick(rng, [1, 1, 1, 3])));
    let channel = |width: &usize| world.channel(rng).connections(*width).lazy();
    let channels: Vec<_> = widths.iter().map(channel).collect();

    let memory = Memory::draw(rng);
    let plans: Vec<_> = (1..=rng.u64(1..=24))
        .map(|number| Plan::draw(rng, number * 100))
        .collect();
    let calls = carry_out(&plans, &channels, &memory, rng);
    let watch = || {
        channels
            .iter()
            .for_each(|channel| assert_within_windows(&channel.stats(), world.client_window()));
        assert_within_windows(&first_handle.stats(), WINDOW);
        assert!(sim.registered_bytes() <= LOCKED_MEMORY);
    };
    let (outcomes, server) =
        tokio::join!(biased; calls, chaos::reign(&world, first_server, rng.fork(), calm, watch));

    sleep(Duration::from_secs(30)).await;
    let mut trace = Vec::new();
    for (plan, (outcome, at)) in plans.iter().zip(outcomes) {
        plan.judge(
            &outcome,
            &world.probe.0,
            calm,
            !calm && world.is_short_of_memory(),
            false,
        );
        trace.push(describe(outcome, at));
    }
    for (channel, width) in channels.iter().zip(&widths) {
        assert_works(channel).await;
        server.assert_idle(channel).await;
        assert!(
            !calm || channel.stats().connections_made == *width as u64,
            "a connection broke in calm weather"
        );
    }
    let connections = server.handle.stats().connections;
    assert_eq!(connections.len(), widths.iter().sum());
    assert!(
        connections
            .iter()
            .all(|it| it.peer.is_encrypted() == world.has_tls)
    );
    hoard_replies(&world, &server, rng).await;
    drop(channels);
    assert_nothing_is_left(sim, server, &memory).await;
    sim.assert_lawful();
    trace
}

/// Replies that nobody asks for stay within the budget, and all come once they are read.
async fn hoard_replies(world: &World, server: &Rig, rng: &mut Rng) {
    // An older one may have a second queue pair whose crash has yet to be noticed.
    let channel = world.plain_channel().connect().await.unwrap();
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
    let most = (world.budget * 2 / 5).max(2 * (len + 16));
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
    memory: &Memory,
    rng: &mut Rng,
) -> impl Future<Output = Vec<(Outcome, Duration)>> + use<> {
    let started = Instant::now();
    let start = |plan: &Plan| {
        let client = Client::new(channels[rng.usize(..channels.len())].clone());
        let (plan, memory) = (plan.clone(), memory.clone());
        tokio::spawn(async move {
            let outcome = timeout(HUNG, plan.carry_out(client, memory)).await;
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
pub(crate) async fn assert_nothing_is_left(sim: &Sim, server: Rig, memory: &Memory) {
    sleep(Duration::from_secs(2)).await;
    let only_the_listener = Resources {
        ids: 1,
        ..Resources::default()
    };
    assert_eq!(sim.resources(), only_the_listener);
    assert!(memory.is_all_back());
    server.shut_down().await;
    sleep(Duration::from_secs(2)).await;
    assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
}
