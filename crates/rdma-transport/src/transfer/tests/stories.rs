//! Transfers in both directions, with every step and mishap drawn from a seed.

use fastrand::Rng;
use futures::FutureExt;
use tokio::runtime::{Builder, Runtime};

use super::*;
use crate::{
    memory::{DeviceArena, DeviceSliceMut, copier::copy_on_this_thread},
    transfer::recall::GRACE,
};

#[derive(Default)]
struct Books {
    /// The size of each transfer that this side has sent.
    sizes: Vec<usize>,
    /// Those of them that either side has given up.
    given_up: Vec<u32>,
    accepted: Vec<u32>,
    /// The tag of the early receives that this side has asked for, until it has used or forgotten them.
    tag: Option<u32>,
    lent: Vec<Lent>,
}

struct Story {
    pair: Pair,
    books: [Books; 2],
    rng: Rng,
    /// The longest time that has passed for one side alone. The other may have to wait that long for it.
    skew: Duration,
    /// It only makes the copies of device memory.
    runtime: Runtime,
    has_gpus: bool,
}

const LARGEST: usize = 400_000;
const COPY_TIME: Duration = Duration::from_millis(1);

impl Story {
    fn segment(&mut self) -> usize {
        [700, PAGE, PAGE, 5000, 70_000, LARGEST][self.rng.usize(..6)]
    }

    /// At least `len` bytes of a new device, at times.
    fn on_gpu(&mut self, len: usize) -> Option<(StandIn, DeviceSliceMut)> {
        (self.has_gpus && self.rng.bool()).then_some(())?;
        let (page, has_dma_buf) = (self.segment().min(len), self.rng.bool());
        let count = len.div_ceil(page);
        let gpu = StandIn::new(count * page)
            .with(|it| (it.has_dma_buf, it.needs_flush) = (has_dma_buf, self.rng.bool()));
        let arena = DeviceArena::new(gpu.clone(), async { Ok(Vec::new()) });
        let arena = self.runtime.block_on(arena).unwrap();
        Some((gpu, arena.pages_mut(page, (0..count).rev()).unwrap()))
    }

    fn copy(&self) {
        self.runtime
            .block_on(async { tokio::time::sleep(COPY_TIME).await });
    }

    fn settle(&mut self) {
        self.pair.settle();
        while self.runtime.metrics().num_alive_tasks() > 0 {
            self.copy();
            self.pair.settle();
        }
    }

    fn target(&mut self, side: usize, len: usize) -> Target {
        let segment = self.segment();
        let mut target = match self.rng.u8(..4) {
            0 => target(len, segment),
            _ => self.pair.parties[side].ready_target(len, segment),
        };
        self.books[side].lent.push(target.lend());
        target
    }

    fn send(&mut self, side: usize) {
        let len = [
            self.rng.usize(1..9000),
            self.rng.usize(1..=LARGEST),
            LARGEST,
        ][self.rng.usize(..3)];
        let id = self.books[side].sizes.len() as u32;
        let gpu = self.on_gpu(len);
        self.books[side]
            .sizes
            .push(gpu.as_ref().map_or(len, |it| it.1.len()));
        let source = match (gpu, self.rng.u8(..5)) {
            (Some((gpu, pages)), _) => {
                gpu.write(&pages.ranges(), &content(id, pages.len()));
                pages.freeze().into()
            }
            (_, 0) => Bytes::from(content(id, len)).into(),
            _ => source(id, len, self.segment()),
        };
        let fits = self.books[side].sizes[id as usize] <= LARGEST;
        let tag = self.books[1 - side].tag.filter(|_| self.rng.bool() && fits);
        self.pair.parties[side]
            .transfers
            .prepare(id, source, tag)
            .unwrap();
    }

    fn accept(&mut self, side: usize, offer: Offer) {
        if self.books[side].accepted.contains(&offer.id()) {
            return;
        }
        self.books[side].accepted.push(offer.id());
        let is_expected = self.books[side]
            .tag
            .take_if(|it| Some(*it) == offer.expected_as())
            .is_some();
        let len = offer.size() + self.rng.usize(..2);
        let target = (!is_expected).then(|| match self.on_gpu(len) {
            Some((gpu, pages)) => {
                let mut target = Target::from(pages);
                self.books[side].lent.push(target.lend());
                self.pair.parties[side].gpus.insert(offer.id(), gpu);
                target
            }
            None => self.target(side, len),
        });
        let outcome = (self.pair.parties[side].transfers).accept(offer, target, Accept::Anyhow);
        self.pair.judge(side, outcome);
    }

    /// As in a session: both lose their link, and the next carries the frames that outlive one.
    fn resume(&mut self) {
        for side in [SERVER, CLIENT] {
            let mut next = self.pair.new_link(side);
            let party = &mut self.pair.parties[side];
            party.transfers.detach();
            party
                .frames
                .queue
                .retain(|(kind, _)| kind::outlives_link(*kind));
            party.transfers.adopt(&mut next);
        }
    }

    /// Drops, repeats or alters a frame about transfers.
    fn tamper(&mut self, side: usize) {
        self.pair.turn(side);
        let frames = &mut self.pair.parties[side].frames.queue;
        let index = self.rng.choice(0..frames.len());
        let Some(index) = index.filter(|it| frames[*it].0 != kind::DATA) else {
            return;
        };
        match self.rng.u8(..5) {
            0 => _ = frames.remove(index),
            1 => frames.push_back(frames[index].clone()),
            2 => frames[index].0 = self.rng.u8(kind::RAILS..=kind::BYTES),
            _ => {
                let content = &mut frames[index].1;
                let place = self.rng.usize(..content.len().min(24));
                content[place] ^= 1 << self.rng.u8(..3);
            }
        }
    }

    fn step(&mut self, number: u32) {
        let side = self.rng.usize(..2);
        let offer = self
            .rng
            .choice(self.pair.parties[side].offers.values())
            .copied();
        let own = self.rng.choice(0..self.books[side].sizes.len() as u32);
        match (self.rng.u8(..100), offer, own) {
            (0..8, ..) => self.send(side),
            (8..22, Some(offer), _) => self.accept(side, offer),
            (22..24, Some(offer), _) => {
                self.pair.parties[side].decline(offer.id());
                self.books[1 - side].given_up.push(offer.id());
            }
            (24..26, _, Some(id)) => {
                self.pair.parties[side].transfers.withdraw(id, 0);
                self.books[side].given_up.push(id);
            }
            (26..30, ..) => match self.books[side].tag.take() {
                Some(tag) => self.pair.parties[side].transfers.forget(tag),
                None => {
                    let target = self.target(side, LARGEST);
                    self.pair.parties[side].transfers.expect(number, target);
                    self.books[side].tag = Some(number);
                }
            },
            (30, ..) => {
                let back = self.rng.usize(..=self.pair.rails as usize);
                (self.pair).cables(|all| {
                    all.iter_mut()
                        .nth_back(back)
                        .into_iter()
                        .for_each(|it| it.ends[side].has_failed = true)
                });
            }
            (31, ..) if self.rng.bool() => self.resume(),
            (32, ..) => {
                let time = [GRACE, GRACE, GRACE, 75 * GRACE][self.rng.usize(..4)];
                self.pair.turn_after(side, time);
                self.skew = self.skew.max(time);
            }
            (33..36, ..) if !self.pair.is_honest => self.tamper(side),
            (33..38, ..) => self.pair.destroy(),
            (38..55, ..) => _ = self.pair.carry(side, self.rng.usize(1..5)),
            (55..65, ..) => _ = self.pair.pass_frame(side),
            (65..80, ..) => _ = self.pair.pass(side),
            (80..86, ..) if self.has_gpus => self.copy(),
            _ => self.pair.turn(side),
        }
        self.pair.parties[side].read_events();
    }

    /// Takes all that is on offer, and checks the end of each transfer. Returns how many arrived.
    fn finish(&mut self) -> usize {
        self.settle();
        for side in [CLIENT, SERVER] {
            for offer in self.pair.parties[side].offers.clone().into_values() {
                self.accept(side, offer);
            }
            let tag = self.books[side].tag.take();
            tag.into_iter()
                .for_each(|tag| self.pair.parties[side].transfers.forget(tag));
        }
        // A piece that was sent to a queue pair that has failed waits for the news of that.
        for _ in 0..3 {
            self.settle();
            [CLIENT, SERVER]
                .into_iter()
                .for_each(|side| self.pair.turn_after(side, self.skew));
        }
        self.settle();
        let mut arrived = 0;
        for (side, books) in mem::take(&mut self.books).into_iter().enumerate() {
            for (id, len) in (0..).zip(books.sizes) {
                let outcome = self.pair.parties[side].sent.get(&id).copied();
                let outcome =
                    outcome.unwrap_or_else(|| panic!("transfer {id} of side {side} has not ended"));
                let receiver = &mut self.pair.parties[1 - side];
                assert!(outcome == SendOutcome::Taken || books.given_up.contains(&id));
                if outcome == SendOutcome::Taken || receiver.received.contains_key(&id) {
                    assert!(receiver.bytes(id, len) == content(id, len));
                    arrived += 1;
                }
            }
            assert!(books.lent.into_iter().all(|it| it.now_or_never().is_some()));
            assert!(!self.pair.parties[side].transfers.has_pieces());
        }
        arrived
    }
}

fn play<T>(seed: u64, is_honest: bool, end: impl FnOnce(&mut Story) -> T) -> T {
    println!("seed {seed}");
    let runtime = Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    let handle = runtime.handle().clone();
    let (_entered, mut rng) = (handle.enter(), Rng::with_seed(seed));
    copy_on_this_thread(Some(COPY_TIME));
    let mut limit = || [1, 2, 6, 30][rng.usize(..4)];
    let mut story = Story {
        pair: Pair::with_rails(
            [(limit(), limit()), (limit(), limit())],
            [0, 0, 1, 3][rng.usize(..4)],
        ),
        books: Default::default(),
        has_gpus: rng.bool(),
        rng,
        skew: GRACE,
        runtime,
    };
    story.pair.is_honest = is_honest;
    (0..300).for_each(|number| story.step(number));
    end(&mut story)
}

/// `SEEDS` asks for more.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("SEEDS").map_or(600, |it| it.parse().unwrap())
}

#[test]
fn every_transfer_that_is_not_given_up_arrives_whole_and_all_memory_comes_back() {
    let arrived = seeds().map(|seed| play(seed, true, Story::finish));
    assert!(arrived.sum::<usize>() > 10 * seeds().count());
}

#[test]
fn whatever_is_done_to_frames_nothing_panics_and_a_declined_target_comes_back() {
    let end = |story: &mut Story| {
        for (side, books) in story.books.iter().enumerate() {
            let transfers = &mut story.pair.parties[side].transfers;
            books.accepted.iter().for_each(|id| transfers.decline(*id));
            (0..300).for_each(|tag| transfers.forget(tag));
            story.pair.turn_after(side, GRACE);
        }
        story.pair.destroy();
        (0..3).for_each(|_| story.copy());
        let mut lent = story.books.iter_mut().flat_map(|it| &mut it.lent);
        assert!(lent.all(|it| it.now_or_never().is_some()));
    };
    seeds().for_each(|seed| play(seed, false, end));
}
