//! Transfers that are spread over several cards. `scripts/guest-tests/rails` does the like on rxe.

use std::{net::IpAddr, time::Duration};

use bytes::Bytes;
use rdma_rpc::{
    Channel, Copies, ErrorKind, RailStats, Rails, Server, Stats,
    memory::{BufferPool, DeviceArena},
};
use rdma_rpc_tests::{Client, Rig, echoed};
use rdma_transport::{
    on_every_fabric,
    testing::{Fabric, Faults, Incident, Side, Sim, StandIn, eventually, pattern},
};
use tokio::time::{Instant, sleep};

use crate::{
    attachments::{echo_attachment, filled},
    resumption::connect,
};

on_every_fabric!(conformance_of_several_queue_pairs_on_one_card);

const LEN: usize = 8 << 20;
const SECOND: Duration = Duration::from_secs(1);
const MILLISECOND: Duration = Duration::from_millis(1);
const CARDS: [&str; 4] = ["sim", "sim1", "sim2", "sim3"];

struct Site {
    sim: Sim,
    rig: Rig,
    client: Client,
    channel: Channel,
}

impl Site {
    /// Four cards, on each of which a SEND takes a millisecond.
    fn network() -> Sim {
        let sim = Sim::new();
        sim.hardware(|it| it.cards = CARDS.len());
        sim.faults(|it| it.delay = Some(MILLISECOND));
        sim
    }

    async fn start(sim: Sim, server: Server, rails: Rails) -> Self {
        let rig = Rig::start_with(&sim.address(), server).await;
        let (client, channel) = connect(rig.builder().rails(rails)).await;
        sleep(SECOND).await;
        Self {
            sim,
            rig,
            client,
            channel,
        }
    }

    async fn with_all_rails() -> Self {
        Self::start(Self::network(), Server::builder(), Rails::all()).await
    }

    /// Echoes an attachment, and gives the percentage of its bytes that each card has carried.
    async fn echo(&self) -> [u64; 4] {
        self.shares_of(echo(&self.client, LEN)).await
    }

    async fn shares_of(&self, work: impl Future<Output = ()>) -> [u64; 4] {
        let bytes = || per_card(self.channel.stats(), |it| it.sent_bytes + it.received_bytes);
        let before = bytes();
        work.await;
        let (after, sum) = (bytes(), |all: [u64; 4]| all.iter().sum::<u64>());
        [0, 1, 2, 3].map(|it| 100 * (after[it] - before[it]) / (sum(after) - sum(before)))
    }

    fn queue_pairs(&self) -> [u64; 4] {
        per_card(self.channel.stats(), |it| it.queue_pairs as u64)
    }

    fn last_error(&self, card: usize) -> String {
        let ip = Some((address_of(card), address_of(card)));
        let rails = self.channel.stats().connections.remove(0).rails;
        let rail = rails.into_iter().find(|it| it.addresses == ip);
        rail.unwrap().last_error.unwrap().to_string()
    }

    /// No call has noticed anything, and nothing has been copied.
    async fn finish(self) {
        self.rig.assert_idle(&self.channel).await;
        for stats in [self.channel.stats(), self.rig.handle.stats()] {
            assert_eq!(
                (stats.connections_made, stats.copies),
                (1, Copies::default())
            );
        }
        drop((self.client, self.channel));
        eventually("every rail closes", || {
            self.sim.resources().queue_pairs == 0
        })
        .await;
        self.sim.assert_lawful();
    }
}

fn address_of(card: usize) -> IpAddr {
    [127, card as u8, 0, 1].into()
}

fn per_card(mut stats: Stats, count: fn(&RailStats) -> u64) -> [u64; 4] {
    let rails = stats.connections.remove(0).rails;
    CARDS.map(|card| {
        rails
            .iter()
            .filter(|it| &*it.device == card)
            .map(count)
            .sum()
    })
}

async fn echo(client: &Client, len: usize) {
    let seed = fastrand::u64(..);
    let reply = echo_attachment(client, filled(BufferPool::global(), seed, len)).await;
    assert!(reply.receive().await.unwrap()[..] == pattern(seed, len));
}

/// Those that are `used` have much the same share, and the others none.
#[track_caller]
fn assert_spread(shares: [u64; 4], used: [u8; 4]) {
    let fair = 100 / u64::from(used.iter().sum::<u8>());
    let is_right = |(share, is_used): (u64, u8)| match is_used {
        0 => share == 0,
        _ => share >= fair * 2 / 3,
    };
    assert!(shares.into_iter().zip(used).all(is_right), "{shares:?}");
}

async fn conformance_of_several_queue_pairs_on_one_card(fabric: Fabric) {
    let rig = Rig::start(&fabric.address()).await;
    let (client, channel) = connect(rig.builder().rails(Rails::all().queue_pairs(3))).await;
    let wanted = if matches!(fabric, Fabric::Tcp) { 0 } else { 3 };
    let open = |mut stats: Stats| -> usize {
        let rails = stats.connections.remove(0).rails;
        rails.iter().map(|it| it.queue_pairs).sum()
    };
    let are_open = || [channel.stats(), rig.handle.stats()].map(open) == [wanted; 2];
    eventually("the queue pairs open", are_open).await;
    for len in [1, 20_000, (3 << 20) + 1] {
        tokio::join!(echo(&client, len), echoed(&client, 1, len));
    }
    rig.assert_idle(&channel).await;
    assert!(are_open());
}

#[tokio::test(start_paused = true)]
async fn the_statistics_say_when_the_list_of_rails_is_whole() {
    let rig = Rig::start(&Site::network().address()).await;
    let channel = connect(rig.builder().rails(Rails::all())).await.1;
    let stats = || channel.stats().connections.remove(0);
    eventually("the addresses come", || stats().are_rails_listed).await;
    let is_listed = |card: &&str| stats().rails.iter().any(|it| &*it.device == *card);
    assert!(CARDS[1..].iter().all(is_listed));
    assert!(!rig.handle.stats().connections[0].are_rails_listed);
}

#[tokio::test(start_paused = true)]
async fn one_transfer_uses_every_card_and_small_calls_none_but_the_first() {
    let site = Site::with_all_rails().await;
    assert_eq!(site.queue_pairs(), [1; 4]);
    assert_spread(site.echo().await, [1; 4]);
    let message = echoed(&site.client, 1, LEN);
    assert!(site.shares_of(message).await.iter().all(|it| *it > 0));
    site.rig.assert_idle(&site.channel).await;
    assert_eq!(
        per_card(site.channel.stats(), |it| it.sent_bytes),
        per_card(site.rig.handle.stats(), |it| it.received_bytes)
    );

    site.sim.faults(|it| it.silent_card = Some(1));
    let began = Instant::now();
    echoed(&site.client, 2, 1000).await;
    assert!(began.elapsed() < 10 * MILLISECOND);
}

#[tokio::test(start_paused = true)]
async fn there_are_none_unless_they_are_asked_for() {
    let sim = Site::network();
    let rig = Rig::start(&sim.address()).await;
    let (client, channel) = rig.connect().await;
    echo(&client, LEN).await;
    assert_eq!(sim.resources().queue_pairs, 4);
    for stats in [channel.stats(), rig.handle.stats()] {
        assert!(stats.connections[0].rails.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_rail_takes_less() {
    let site = Site::with_all_rails().await;
    site.sim
        .faults(|it| it.slow_card = Some((2, 20 * MILLISECOND)));
    site.echo().await;
    let shares = site.shares_of(echo(&site.client, 8 * LEN)).await;
    // With a window as large as the others', it would carry over 1%, and a transfer would wait for all of that.
    assert_spread(shares, [1, 1, 0, 1]);
    assert_eq!(site.queue_pairs(), [1; 4]);
    site.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_rail_that_fails_at_any_time_is_left_and_taken_up_again() {
    let faults: [fn(&Sim); 3] = [
        |sim| sim.unplug_card(2),
        |sim| sim.faults(|it| it.silent_card = Some(2)),
        |sim| sim.faults(|it| it.card_mtu = Some((2, 1024))),
    ];
    for fault in faults {
        let site = Site::with_all_rails().await;
        for millis in [0, 3, 5, 8, 12] {
            let strike = async {
                sleep(millis * MILLISECOND).await;
                fault(&site.sim);
            };
            tokio::join!(site.echo(), strike);
            site.echo().await;
            sleep(20 * SECOND).await;
            assert_eq!(site.queue_pairs(), [1, 1, 0, 1]);
            assert_spread(site.echo().await, [1, 1, 0, 1]);

            site.sim.plug_in();
            site.sim
                .faults(|it: &mut Faults| (it.silent_card, it.card_mtu) = (None, None));
            sleep(60 * SECOND).await;
            assert_spread(site.echo().await, [1; 4]);
        }
        site.finish().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_rail_that_loses_large_packets_is_never_used_and_says_why() {
    let sim = Site::network();
    sim.faults(|it| it.card_mtu = Some((1, 1024)));
    let site = Site::start(sim, Server::builder(), Rails::all()).await;
    assert_spread(site.echo().await, [1, 0, 1, 1]);
    assert!(site.last_error(1).contains("MTU"), "{}", site.last_error(1));
    site.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_card_that_appears_is_taken_up() {
    let sim = Site::network();
    sim.unplug_card(3);
    let site = Site::start(sim, Server::builder(), Rails::all()).await;
    assert_spread(site.echo().await, [1, 1, 1, 0]);
    site.sim.plug_in();
    sleep(5 * SECOND).await;
    assert_spread(site.echo().await, [1; 4]);
    site.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_session_that_loses_its_own_card_goes_on_over_the_others() {
    let sim = Site::network();
    let rig = Rig::start(&sim.address()).await;
    let (client, channel) = connect(rig.builder().rails(Rails::all()).resume(60 * SECOND)).await;
    for millis in [0, 4, 9] {
        sleep(60 * SECOND).await;
        let own = channel.stats().connections[0].peer.device().to_owned();
        let strike = async {
            sleep(millis * MILLISECOND).await;
            sim.unplug_card(CARDS.iter().position(|it| *it == own).unwrap());
        };
        tokio::join!(echo(&client, LEN), strike);
        sim.plug_in();
    }
    sleep(60 * SECOND).await;
    assert_eq!(
        per_card(channel.stats(), |it| it.queue_pairs as u64),
        [1; 4]
    );
    let stats = channel.stats();
    assert_eq!(
        (stats.connections_made, stats.transport.resumptions),
        (1, 3)
    );
    sim.assert_lawful();
}

#[tokio::test(start_paused = true)]
async fn only_the_named_cards_are_used_and_a_wrong_name_is_reported() {
    let rails = Rails::on(["sim1", "sim3", "mlx5_9"]);
    let site = Site::start(Site::network(), Server::builder(), rails).await;
    assert_spread(site.echo().await, [0, 1, 0, 1]);
    let rails = site.channel.stats().connections.remove(0).rails;
    let missing = rails.into_iter().find(|it| &*it.device == "mlx5_9");
    let text = missing.unwrap().last_error.unwrap().to_string();
    assert!(text.contains("these do: sim, sim1, sim2, sim3"), "{text}");

    [1, 3].into_iter().for_each(|it| site.sim.unplug_card(it));
    sleep(5 * SECOND).await;
    assert_spread(site.echo().await, [1, 0, 0, 0]);
    site.finish().await;
}

#[tokio::test(start_paused = true)]
async fn a_rail_that_the_filter_rejects_is_left_out() {
    let server = Server::builder().accept_filter(|it| it.socket_addr().ip() != address_of(1));
    let site = Site::start(Site::network(), server, Rails::all()).await;
    assert_spread(site.echo().await, [1, 0, 1, 1]);
    assert!(
        site.last_error(1).contains("allow"),
        "{}",
        site.last_error(1)
    );
    site.finish().await;
}

#[tokio::test(start_paused = true)]
async fn each_rail_joins_its_own_connection() {
    let site = Site::with_all_rails().await;
    let others = (0..4).map(|_| connect(site.rig.builder().rails(Rails::all())));
    let others = futures::future::join_all(others).await;
    sleep(SECOND).await;
    futures::future::join_all(others.iter().map(|it| echo(&it.0, LEN))).await;
    let stats = site.rig.handle.stats();
    let mut received = Vec::from_iter(stats.connections.iter().map(|it| {
        assert_eq!(it.rails.iter().filter(|it| it.queue_pairs == 1).count(), 4);
        it.rails
            .iter()
            .map(|it| it.received_bytes as usize)
            .sum::<usize>()
    }));
    received.sort();
    assert_eq!(received, [0, LEN, LEN, LEN, LEN]);
}

#[tokio::test]
async fn cards_on_the_node_of_the_memory_come_first() {
    let sim = Sim::new();
    sim.hardware(|it| (it.cards, it.dma_buf) = (4, !0));
    // The server's memory is on a node of this host, which neither of these is.
    sim.hardware(|it| it.node_of = Some(|card| 1000 + card as u32 / 2));
    let site = Site::start(sim, Server::builder(), Rails::all()).await;
    let gpu = StandIn::new(LEN).with(|it| (it.has_dma_buf, it.node) = (true, Some(1001)));
    let arena = DeviceArena::register(gpu.clone()).await.unwrap();
    let fetch = async || {
        let reply = echo_attachment(&site.client, Bytes::from(vec![7; LEN])).await;
        let target = arena.slice_mut(0..LEN).unwrap();
        let received = async { _ = reply.receive_into_device(target).await.unwrap() };
        site.shares_of(received).await
    };
    assert_spread(fetch().await, [0, 0, 1, 1]);
    [2, 3].into_iter().for_each(|it| site.sim.unplug_card(it));
    eventually("they are left", || site.queue_pairs()[2..] == [0, 0]).await;
    assert_spread(fetch().await, [1, 1, 0, 0]);
    assert_eq!(gpu.copies(), 0);
}

#[tokio::test]
async fn settings_that_cannot_work_are_refused() {
    let builder = || Channel::builder(Sim::new().address());
    let cases = [
        (builder().rails(Rails::all().queue_pairs(0)), "queue_pairs"),
        (builder().rails(Rails::on([""])), "names of cards"),
        #[cfg(feature = "tls")]
        (
            (builder().rails(Rails::all()))
                .tls_config(rdma_rpc_tests::tls::client("client"))
                .unwrap(),
            "rails cannot be used with TLS",
        ),
    ];
    for (builder, why) in cases {
        let error = builder.connect().await.unwrap_err();
        let is_clear = error.kind() == ErrorKind::InvalidInput && error.to_string().contains(why);
        assert!(is_clear, "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_bond_gets_back_each_queue_pair_that_it_loses() {
    let sim = Sim::new();
    let site = Site::start(sim, Server::builder(), Rails::all().queue_pairs(4)).await;
    for index in 1..=4 {
        (site.sim).inflict_on(
            site.sim.ids(Side::Active)[index],
            Incident::FailedCompletion,
        );
        sleep(5 * SECOND).await;
        assert_eq!(site.queue_pairs()[0], 4);
        site.echo().await;
    }
    site.finish().await;
}
