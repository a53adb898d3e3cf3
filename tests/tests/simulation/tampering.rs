//! A relay between real clients and a real server loses, repeats, reorders and alters frames.
//!
//! So each side meets a broken peer at any depth of the protocol. No reply can be trusted, but
//! nothing may panic, hang or leak, and a client that goes direct must be served.

use bytes::Bytes;
use fastrand::Rng;
use futures::{Sink, SinkExt, Stream, StreamExt, TryStreamExt};
use rdma_rpc::{Address, Channel, Error};
use rdma_transport::{Config, Connector, Incoming, Listener, testing::Sim};
use tokio::task::JoinSet;

use crate::{
    calls::Plan,
    memory::Memory,
    world::{self, WINDOW, World, pick},
};

/// The kind of MORE, which would otherwise draw nearly all the harm.
const MORE: u8 = 3;

pub(crate) async fn live(seed: u64) -> Vec<String> {
    let rng = &mut Rng::with_seed(seed);
    let mut world = World::draw(rng);
    world.has_tls = false;
    let server = world.server().await;
    // Both legs take the smallest frames, and announce the server's limits.
    let config = Config::new().slot_size(512);
    let visit = Connector::new(config.clone()).connect(&server.address);
    let config = config.greeting(visit.await.unwrap().peer_greeting().clone());
    let front = Sim::new();
    // The relay passes on no transfer, so an offer that is taken ends its connection. The transport's own
    // stories tamper with the frames of transfers.
    let bulk = rng.u8(..4) == 0;
    for sim in [&front, &world.sim] {
        sim.hardware(|hardware| hardware.bulk = bulk);
    }
    let listener = Listener::bind(front.address(), config.clone()).await;
    let relay = relay(listener.unwrap(), config, &server.address, rng.fork());

    let channels = [Channel::builder(front.address()).window(WINDOW).lazy()];
    let memory = Memory::draw(rng);
    let plans: Vec<_> = (1..=rng.u64(1..=24))
        .map(|number| Plan::draw(rng, number * 100).distrusting())
        .collect();
    let calls = async {
        let outcomes = world::carry_out(&plans, &channels, &memory, rng).await;
        world::assert_within_windows(&channels[0].stats(), WINDOW);
        world::assert_within_windows(&server.handle.stats(), WINDOW);
        outcomes
    };
    let outcomes = tokio::select! {
        biased;
        outcomes = calls => outcomes,
        never = relay => match never {},
    };
    drop(channels);

    let direct = server.builder().lazy();
    world::assert_works(&direct).await;
    server.assert_idle(&direct).await;
    drop(direct);
    world::assert_nothing_is_left(&world.sim, server, &memory).await;
    assert_eq!(front.resources(), Default::default());
    let describe = |(outcome, at)| world::describe(outcome, at);
    outcomes.into_iter().map(describe).collect()
}

async fn relay(
    mut listener: Listener,
    config: Config,
    server: &Address,
    mut rng: Rng,
) -> std::convert::Infallible {
    let mut pairs = JoinSet::new();
    loop {
        let (incoming, connector) = (listener.accept().await, Connector::new(config.clone()));
        pairs.spawn(join(incoming, connector, server.clone(), rng.fork()));
    }
}

async fn join(
    incoming: Incoming,
    connector: Connector,
    server: Address,
    mut rng: Rng,
) -> Result<(), Error> {
    let (to_client, from_client) = incoming.accept().await?.split();
    let (to_server, from_server) = connector.connect(server).await?.split();
    tokio::select! {
        biased;
        end = pass_on(from_client, to_server, rng.fork()) => end,
        end = pass_on(from_server, to_client, rng.fork()) => end,
    }
}

async fn pass_on(
    mut from: impl Stream<Item = Result<Bytes, Error>> + Unpin,
    mut to: impl Sink<Bytes, Error = Error> + Unpin,
    mut rng: Rng,
) -> Result<(), Error> {
    let rarity = pick(&mut rng, [3, 10, 40, 1000]);
    let mut seen = Vec::new();
    let mut held_back = None;
    while let Some(frame) = from.try_next().await? {
        let is_bulk = frame[0] == MORE;
        let frames = match rng.u32(..rarity * if is_bulk { 50 } else { 1 }) {
            0 => match rng.u8(..8) {
                0 => Vec::new(),
                1 => Vec::from_iter(held_back.replace(frame.clone())),
                2 => vec![frame.clone(); 2],
                3 => Vec::from_iter(rng.choice(&seen).into_iter().chain([&frame]).cloned()),
                4 => vec![made_up(&mut rng), frame.clone()],
                _ => vec![altered(&frame, &mut rng)],
            },
            _ => Vec::from_iter([frame.clone()].into_iter().chain(held_back.take())),
        };
        seen.extend((!is_bulk).then_some(frame));
        for frame in frames {
            to.send(frame).await?;
        }
    }
    Ok(())
}

/// A signal for some low id, which is likely to be in use.
fn made_up(rng: &mut Rng) -> Bytes {
    let header = [rng.u8(2..=10), rng.u8(..4), 0, 0, rng.u8(..4), 0, 0, 0];
    let count = pick(rng, [1u32, 100, 20_000, 65_536]).to_le_bytes();
    [&header[..], &count[..pick(rng, [0, 4])]].concat().into()
}

/// Changes the kind, a flag, the id, or one of the sizes that follow the header.
fn altered(frame: &[u8], rng: &mut Rng) -> Bytes {
    let mut frame = frame.to_vec();
    match rng.u8(..5) {
        0 => frame[0] = rng.u8(1..=10),
        1 => frame[1] ^= 1 << rng.u8(..8),
        2 => frame[4] = rng.u8(..4),
        3 => frame.truncate(rng.usize(1..=frame.len())),
        _ if frame.len() > 8 => {
            let place = rng.usize(8..frame.len().min(12));
            frame[place] ^= 1 << rng.u8(..8);
        }
        _ => {}
    }
    frame.into()
}
