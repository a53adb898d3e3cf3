//! Channels that resume, to a server on two networks whose links are cut at any step.
//!
//! With time enough, no call may notice. In a *harsh* world the time is short, the server's limits
//! are small, and it restarts. So calls fail, but must be told the truth.

use std::time::Duration;

use fastrand::Rng;
use rdma_rpc::{Server, Stats, channel::ChannelState};
use rdma_rpc_tests::Rig;
use rdma_transport::testing::{Resources, Side, Sim};
use tokio::time::{Instant, sleep};

use crate::{
    calls::Plan,
    chaos::{heal, pause, strike},
    memory::Memory,
    world::{self, WINDOW, World, pick},
};

/// Longer than all the faults of a seed together.
const AMPLE: Duration = Duration::from_secs(1000);
/// After this, a wait in which nothing has moved ends.
const STALL_TIME: Duration = Duration::from_secs(30);
/// The most frames that a side keeps, and the most that it leaves unconfirmed for good.
const MAX_LOG: usize = (256 << 10) + 8192;
const MAX_IDLE_LOG: usize = 32 << 10;

struct Site {
    world: World,
    spare: Sim,
    /// Its time, and its counts of sessions and bytes.
    limits: (Duration, usize, usize),
}

impl Site {
    async fn server(&self) -> Rig {
        let (time, sessions, bytes) = self.limits;
        let server = (Server::builder().max_resume_time(time))
            .max_suspended_sessions(sessions)
            .max_suspended_bytes(bytes);
        self.world.serve(server, &self.networks()).await
    }

    fn networks(&self) -> [&Sim; 2] {
        [&self.world.sim, &self.spare]
    }

    /// Also says whether pieces were held for so long, on a link that lived, that a wait had to end.
    async fn reign(
        &self,
        mut server: Rig,
        mut rng: Rng,
        harsh: bool,
        watch: impl Fn(),
    ) -> (Rig, bool) {
        let (rng, mut held_since, mut has_stalled) = (&mut rng, [None; 2], false);
        for _ in 0..rng.u8(1..24) {
            pause(rng, 8).await;
            let sim = pick(rng, [&self.world.sim, &self.world.sim, &self.spare]);
            let side = pick(rng, [Side::Active, Side::Passive]);
            match rng.u8(..if harsh { 21 } else { 19 }) {
                fault @ ..12 => strike(sim, side, fault, rng).await,
                // The first SENDs of a link are its greeting, its probe, JOIN and RESUME.
                12..18 => {
                    let most = pick(rng, [6, 12, 60]);
                    sim.faults(|it| it.cut = Some((side, rng.usize(..most), rng.usize(1..4))));
                    strike(sim, side, 5, rng).await;
                }
                18 => self.world.meddler.alter_record(Some(rng.usize(..20))),
                19 => {
                    server.kill().await;
                    pause(rng, 100).await;
                    server = self.server().await;
                }
                _ => {
                    server.shut_down().await;
                    server = self.server().await;
                }
            }
            watch();
            for (since, sim) in held_since.iter_mut().zip(self.networks()) {
                has_stalled |= since.is_some_and(|it: Instant| it.elapsed() >= STALL_TIME);
                let is_held = sim.faults(|it| it.hold_pieces);
                *since = is_held.then(|| since.unwrap_or_else(Instant::now));
            }
        }
        pause(rng, 100).await;
        self.networks().iter().for_each(|sim| sim.faults(heal));
        self.world.meddler.alter_record(None);
        (server, has_stalled)
    }
}

fn assert_keeps_at_most(stats: &Stats, window: usize, bytes: usize) {
    world::assert_within_windows(stats, window);
    for connection in &stats.connections {
        assert!(connection.kept_bytes <= bytes, "{connection:?}");
    }
}

fn has_suspended(stats: &Stats) -> bool {
    stats.connections.iter().any(|it| it.is_suspended)
}

/// A session that its client closed just as its link was lost is freed on time.
async fn outlast_closed_sessions(server: &Rig, time: Duration) {
    if has_suspended(&server.handle.stats()) {
        sleep(time).await;
    }
}

pub(crate) async fn live(seed: u64) -> Vec<String> {
    let rng = &mut Rng::with_seed(seed);
    let harsh = rng.u8(..5) == 0;
    let time = |rng: &mut Rng| match harsh {
        true => Duration::from_millis(pick(rng, [10, 2000, 30_000])),
        false => AMPLE,
    };
    let world = World::draw(rng);
    let site = Site {
        spare: World::network(rng, &world.meddler),
        world,
        limits: match harsh {
            true => (time(rng), pick(rng, [1, 100]), pick(rng, [1000, 1 << 30])),
            false => (AMPLE, 100, 1 << 30),
        },
    };
    let first_server = site.server().await;
    let first_handle = first_server.handle.clone();
    let mut channels = Vec::new();
    for _ in 0..rng.usize(1..=2) {
        let builder = site.world.channel(rng).resume(time(rng));
        let builder = if rng.bool() {
            builder.fallback(site.spare.address())
        } else {
            builder
        };
        channels.push(builder.connect().await.unwrap());
    }

    let memory = Memory::draw(rng);
    // Otherwise few seeds would cut a transfer off twice, the second time while it goes in frames.
    let is_heavy = rng.u8(..3) == 0;
    let plans: Vec<_> = (1..=rng.u64(1..=24))
        .map(|number| {
            loop {
                let plan = Plan::draw(rng, number * 100);
                if !is_heavy || plan.has_large_attachment() {
                    break plan;
                }
            }
        })
        .collect();
    let calls = world::carry_out(&plans, &channels, &memory, rng);
    let window = site.world.client_window();
    let watch = || {
        (channels.iter()).for_each(|it| assert_keeps_at_most(&it.stats(), window, MAX_LOG));
        assert_keeps_at_most(&first_handle.stats(), WINDOW, MAX_LOG);
    };
    let (outcomes, (server, has_stalled)) =
        tokio::join!(biased; calls, site.reign(first_server, rng.fork(), harsh, watch));

    // Past the longest penalty of a path, and the longest that a server holds a harsh session.
    sleep(Duration::from_secs(100)).await;
    let mut trace = Vec::new();
    for (plan, (outcome, at)) in plans.iter().zip(outcomes) {
        plan.judge(
            &outcome,
            &site.world.probe.0,
            !harsh,
            site.world.is_short_of_memory(),
            has_stalled,
        );
        trace.push(world::describe(outcome, at));
    }
    assert!(!channels.iter().any(|it| has_suspended(&it.stats())));
    outlast_closed_sessions(&server, site.limits.0).await;
    for channel in &channels {
        world::assert_works(channel).await;
        server.assert_idle(channel).await;
        sleep(Duration::from_millis(1)).await;
        assert_keeps_at_most(&channel.stats(), window, MAX_IDLE_LOG);
        let state = channel.state();
        let is_home =
            matches!(&state, ChannelState::Ready(peer) if *peer.address() == server.address);
        assert!(is_home, "{state:?}");
    }
    drop(channels);
    outlast_closed_sessions(&server, site.limits.0).await;
    world::assert_nothing_is_left(&site.world.sim, server, &memory).await;
    assert_eq!(site.spare.resources(), Resources::default());
    site.networks().into_iter().for_each(Sim::assert_lawful);
    trace
}
