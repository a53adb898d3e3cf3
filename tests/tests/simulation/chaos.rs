//! The faults of one seed.

use std::time::Duration;

use fastrand::Rng;
use rdma_rpc_tests::Rig;
use rdma_transport::testing::{Faults, Incident, Side, Sim, Step, lose_lane_after};
use tokio::{task::yield_now, time::sleep};

use crate::world::{World, pick};

/// The first so many of [`strike`]'s faults only delay packets, or cost a second queue pair or a rail.
const DELAYS: u8 = 5;

/// Lets time pass: a few turns of the runtime, so as to strike inside a call, or some milliseconds.
pub(crate) async fn pause(rng: &mut Rng, most_millis: u64) {
    if rng.bool() {
        sleep(Duration::from_millis(rng.u64(..=most_millis))).await;
    }
    for _ in 0..rng.u8(..8) {
        yield_now().await;
    }
}

pub(crate) fn heal(faults: &mut Faults) {
    lose_lane_after(None);
    let (shuffle, exact) = (faults.shuffle.take(), faults.exact_private_data);
    *faults = Faults::default();
    (faults.shuffle, faults.exact_private_data) = (shuffle, exact);
}

/// Does harm for a while, calling `watch` after each step. Returns the server of a healed world.
pub(crate) async fn reign(
    world: &World,
    mut server: Rig,
    mut rng: Rng,
    calm: bool,
    watch: impl Fn(),
) -> Rig {
    let (sim, rng) = (&world.sim, &mut rng);
    // A record overtakes its pieces only if they are late just then, which a strike seldom hits.
    sim.faults(|faults| faults.hold_pieces = rng.u8(..3) == 0);
    for _ in 0..rng.u8(..20) {
        pause(rng, 8).await;
        let side = pick(rng, [Side::Active, Side::Passive]);
        match rng.u8(..if calm { DELAYS } else { 16 }) {
            11 => {
                server.kill().await;
                pause(rng, 100).await;
                server = world.server().await;
            }
            12 | 13 => {
                server.shut_down().await;
                server = world.server().await;
            }
            15 => world.meddler.alter_record(Some(rng.usize(..20))),
            fault => strike(sim, side, fault, rng).await,
        }
        watch();
    }
    pause(rng, 100).await;
    sim.faults(heal);
    world.meddler.alter_record(None);
    server
}

/// One of twelve faults of the network, by its number. Both processes live through it.
pub(crate) async fn strike(sim: &Sim, side: Side, fault: u8, rng: &mut Rng) {
    match fault {
        0 => sim.faults(|faults| faults.hold_towards = Some(side)),
        1 => sim.faults(|faults| faults.hold_send_completions = true),
        2 => sim.faults(|faults| faults.hold_pieces = true),
        3 => {
            sim.faults(heal);
            harm_a_rail(sim, rng).await;
        }
        4 => {
            sim.faults(heal);
            lose_lane_after(rng.bool().then(|| rng.usize(..12)));
        }
        5..=7 => {
            use Incident::*;
            let incident = pick(
                rng,
                [
                    FailedCompletion,
                    Disconnected,
                    Unreachable,
                    Rejected(28),
                    Crash,
                ],
            );
            rng.choice(sim.ids(side))
                .into_iter()
                .for_each(|id| sim.inflict_on(id, incident));
        }
        8 => {
            let step = pick(
                rng,
                [
                    pick(&mut rng.clone(), Step::SETUP),
                    Step::Register,
                    Step::PostSend,
                ],
            );
            sim.faults(|faults| faults.fail = Some((step, rng.usize(1..4))));
        }
        9 => sim.faults(|faults| faults.reject = Some((pick(rng, [8, 10, 28]), rng.usize(1..6)))),
        10 => {
            sim.faults(|faults| faults.partition = true);
            sleep(Duration::from_millis(pick(rng, [5, 3000, 20_000]))).await;
            sim.faults(|faults| faults.partition = false);
        }
        _ => {
            sim.unplug();
            pause(rng, 100).await;
            sim.plug_in();
        }
    }
}

/// Perhaps strikes a card other than the first, which connections prefer.
async fn harm_a_rail(sim: &Sim, rng: &mut Rng) {
    let mut cards = 0;
    sim.hardware(|it| cards = it.cards);
    let Some(card) = rng.choice(1..cards) else {
        return;
    };
    let delay = Duration::from_millis(rng.u64(1..30));
    match rng.u8(..5) {
        0 => sim.faults(|it| it.silent_card = Some(card)),
        1 => sim.faults(|it| it.card_mtu = Some((card, 1024))),
        2 => sim.faults(|it| it.slow_card = Some((card, delay))),
        3 => {
            sim.unplug_card(card);
            pause(rng, 100).await;
            sim.plug_in();
        }
        _ => {}
    }
}
