//! Two sides' transfers, stepped against each other with no runtime.

mod card;
mod rails;
mod rules;
mod stories;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Mutex,
    time::Duration,
};

use bytes::Bytes;

use self::card::{Cable, Network};
use super::*;
use crate::{
    memory::{Buffer, Filled, Lent, copy_reason::CopyReason, stand_in::StandIn},
    sync::lock,
};

const CLIENT: usize = 0;
const SERVER: usize = 1;
const PAGE: usize = 4096;

/// What one side has written, and the other has yet to read.
#[derive(Default)]
struct Frames {
    queue: VecDeque<(u8, Vec<u8>)>,
    space: Vec<u8>,
}

impl FrameSink for Frames {
    fn reserve(&mut self, _: usize) -> Option<&mut [u8]> {
        self.space.resize(8000, 0);
        Some(&mut self.space)
    }

    fn commit(&mut self, kind: u8, len: usize) {
        self.queue.push_back((kind, self.space[..len].to_vec()));
    }
}

/// A link's transfers, with an owner that sends each offer in a DATA frame and declines what is withdrawn.
struct Party {
    transfers: Transfers,
    frames: Frames,
    offers: BTreeMap<u32, Offer>,
    sent: BTreeMap<u32, SendOutcome>,
    received: BTreeMap<u32, Result<Filled, CopyReason>>,
    copies: Vec<CopyReason>,
    /// The device memory that it receives each transfer into, if any.
    gpus: BTreeMap<u32, StandIn>,
}

struct Pair {
    parties: [Party; 2],
    network: Arc<Mutex<Network>>,
    segments: [(usize, usize); 2],
    /// Beside the first.
    rails: u32,
    /// Earlier than any timeout, however slowly the test runs.
    began: Instant,
    /// False if frames are tampered with. A side that then finds fault ends its link.
    is_honest: bool,
}

impl Party {
    fn read_events(&mut self) {
        while let Some(event) = self.transfers.next_event() {
            match event {
                TransferEvent::Prepared { offer, copied } => {
                    self.frames
                        .queue
                        .push_back((kind::DATA, offer.encode().into()));
                    self.copies.extend(copied.map(|it| it.1));
                }
                TransferEvent::Sent { id, outcome } => {
                    assert!(self.sent.insert(id, outcome).is_none())
                }
                TransferEvent::Received { id, outcome } => {
                    self.offers.remove(&id);
                    assert!(self.received.insert(id, outcome).is_none());
                }
                TransferEvent::Withdrawn { id, .. } => self.decline(id),
                TransferEvent::SendCopied { reason, .. }
                | TransferEvent::ReceiveCopied { reason, .. } => {
                    self.copies.push(reason);
                }
                TransferEvent::SourceFailed { error, .. }
                | TransferEvent::TargetFailed { error, .. } => panic!("{error}"),
            }
        }
    }

    fn decline(&mut self, id: u32) {
        if self.offers.remove(&id).is_some() {
            self.transfers.decline(id);
        }
    }

    fn turn(&mut self, now: Instant) -> Result<(), Error> {
        self.transfers.attend(Waker::noop(), now)?;
        self.read_events();
        self.transfers.post();
        self.transfers.write(&mut self.frames, usize::MAX);
        self.read_events();
        Ok(())
    }

    fn read(&mut self, kind: u8, content: &[u8]) -> Result<(), Error> {
        if kind == kind::DATA {
            let offer = Offer::decode(content.try_into().unwrap()).unwrap();
            self.offers.insert(offer.id(), offer);
        } else {
            self.transfers.on_frame(kind, content)?;
        }
        self.read_events();
        Ok(())
    }

    fn accept(&mut self, id: u32, target: Target) {
        let accepted = self
            .transfers
            .accept(self.offers[&id], Some(target), Accept::Anyhow);
        accepted.unwrap();
    }

    /// A target in pages that it will not have to wait to register.
    fn ready_target(&self, len: usize, segment: usize) -> Target {
        let buffer = Buffer::register(vec![0; len]);
        let device = self.transfers.lanes.device(1);
        device.inspect(|(_, device)| drop(device.poll_key_of(Waker::noop(), &buffer)));
        split(buffer, segment).into()
    }

    /// The first `len` bytes of what it has received.
    fn bytes(&mut self, id: u32, len: usize) -> Vec<u8> {
        let mut bytes = match self.received.remove(&id).unwrap().unwrap() {
            Filled::Buffers(buffers) => Vec::from_iter(buffers.iter().map(|it| &it[..])).concat(),
            Filled::Device(slice) => self.gpus[&id].read(&slice.ranges()),
            other => panic!("{other:?}"),
        };
        bytes.truncate(len);
        bytes
    }
}

impl Pair {
    fn new() -> Self {
        Self::with([(30, 30); 2])
    }

    /// Each side's card has its own limits on segments.
    fn with(segments: [(usize, usize); 2]) -> Self {
        Self::with_rails(segments, 0)
    }

    fn with_rails(segments: [(usize, usize); 2], rails: u32) -> Self {
        let party = || Party {
            transfers: Transfers::new(Arc::default()),
            frames: Frames::default(),
            offers: BTreeMap::new(),
            sent: BTreeMap::new(),
            received: BTreeMap::new(),
            copies: Vec::new(),
            gpus: BTreeMap::new(),
        };
        let mut pair = Self {
            parties: [party(), party()],
            network: Arc::default(),
            segments,
            rails,
            began: Instant::now(),
            is_honest: true,
        };
        for side in [SERVER, CLIENT] {
            pair.parties[side].transfers = pair.new_link(side);
        }
        pair
    }

    fn new_link(&self, side: usize) -> Transfers {
        let mut transfers = Transfers::new(Arc::default());
        transfers.allow_lanes(card::connect(
            &self.network,
            side,
            self.segments[side],
            self.rails,
        ));
        transfers
    }

    #[track_caller]
    fn judge(&mut self, side: usize, outcome: Result<(), Error>) {
        assert!(!self.is_honest || self.cables(|all| all.iter().all(|it| !it.was_misused)));
        if let Err(error) = outcome {
            assert!(!self.is_honest, "{error}");
            self.parties[side].transfers.clear();
        }
    }

    fn turn(&mut self, side: usize) {
        let outcome = self.parties[side].turn(self.began);
        self.judge(side, outcome);
    }

    /// One turn, in which this much time seems to have passed.
    fn turn_after(&mut self, side: usize, time: Duration) {
        let outcome = self.parties[side].turn(Instant::now() + time);
        self.judge(side, outcome);
    }

    /// Returns the kind of the frame, if there was one.
    fn pass_frame(&mut self, from: usize) -> Option<u8> {
        let (kind, content) = self.parties[from].frames.queue.pop_front()?;
        let outcome = self.parties[1 - from].read(kind, &content);
        self.judge(1 - from, outcome);
        Some(kind)
    }

    /// Gives a side a turn, and its peer all that it has written. Returns the kinds.
    fn pass(&mut self, from: usize) -> Vec<u8> {
        self.turn(from);
        Vec::from_iter(std::iter::from_fn(|| self.pass_frame(from)))
    }

    fn cables<T>(&self, act: impl FnOnce(&mut Vec<Cable>) -> T) -> T {
        act(&mut lock(&self.network).cables)
    }

    /// Moves up to `most` pieces on each lane, and returns how many.
    fn carry(&self, from: usize, most: usize) -> usize {
        let each = |cable: &mut Cable| (0..most).take_while(|_| cable.carry(from)).count();
        self.cables(|all| all.iter_mut().map(each).sum())
    }

    fn destroy(&self) {
        self.cables(|all| all.iter_mut().for_each(Cable::destroy));
    }

    /// Moves frames, and no piece, until nothing is left to say.
    fn talk(&mut self) -> usize {
        let (mut count, mut quiet) = (0, 0);
        // A turn may only ready the next.
        while quiet < 3 {
            let passed = self.pass(CLIENT).len() + self.pass(SERVER).len();
            (count, quiet) = (count + passed, if passed == 0 { quiet + 1 } else { 0 });
        }
        count
    }

    /// Moves everything. Returns the number of pieces.
    fn settle(&mut self) -> usize {
        let mut pieces = 0;
        for _ in 0..10_000 {
            self.destroy();
            let frames = self.talk();
            let moved = self.carry(CLIENT, usize::MAX) + self.carry(SERVER, usize::MAX);
            pieces += moved;
            if frames + moved == 0 {
                return pieces;
            }
        }
        panic!("it never settles")
    }

    /// The server offers the transfer `id`, and the client learns of it.
    fn offer(&mut self, id: u32, source: Source) {
        self.parties[SERVER]
            .transfers
            .prepare(id, source, None)
            .unwrap();
        self.talk();
    }

    /// Takes a transfer of `len` bytes in pages up to where its first pieces are posted.
    fn begin(&mut self, id: u32, len: usize) -> Lent {
        self.offer(id, source(id, len, PAGE));
        let mut target = target(len, PAGE);
        let lent = target.lend();
        self.parties[CLIENT].accept(id, target);
        self.talk();
        lent
    }

    #[track_caller]
    fn assert_arrived(&mut self, id: u32, len: usize) {
        assert!(self.parties[CLIENT].bytes(id, len) == content(id, len));
        assert_eq!(self.parties[SERVER].sent[&id], SendOutcome::Taken);
    }
}

/// No two transfers or places in one look alike.
fn content(id: u32, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(id.into()).fill(&mut bytes);
    bytes
}

fn split(mut buffer: Buffer, segment: usize) -> Vec<Buffer> {
    Vec::from_iter((0..buffer.len().div_ceil(segment)).map(|_| buffer.split_to(segment)))
}

fn source(id: u32, len: usize, segment: usize) -> Source {
    let segments = split(Buffer::register(content(id, len)), segment);
    Vec::<Bytes>::from_iter(segments.into_iter().map(Buffer::freeze)).into()
}

fn target(len: usize, segment: usize) -> Target {
    split(Buffer::register(vec![0; len]), segment).into()
}
