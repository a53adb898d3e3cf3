//! Transfers, which move any bulk data: on queue pairs of their own, called *lanes*, or else in frames.
//!
//! A transfer is a range of bytes, and each side has its own list of segments for it. The offer gives
//! the length, and the longest range that the sender's card can gather. The receiver cuts its own list
//! into *pieces* no longer than that, posts a receive for each, and names their sizes in a READY. So
//! neither side learns the other's list. Where there is no lane, it sends ASK, and gets BYTES frames.
//!
//! A link has one lane, and one more for each further [rail](lanes). A lane has no credits, and its pieces have no header. Receives are filled in the order in which they
//! were posted, so a piece finds its place by order alone. Three rules keep it in the right one:
//!
//! 1. The receiver sends a READY for every receive that it posts, in that order, and DECLINE only behind
//!    them. The sender queues a piece for every size in every READY, even of a transfer that has ended.
//! 2. A side that cannot keep that rule, or cannot wait for the other to, destroys the lane and says LOST.
//!    Each READY names its lane, so none is ever answered on another.
//! 3. Only the receiver counts what has arrived, and the sender keeps the source until it hears DONE. So
//!    losing a lane fails nothing: the receiver waits until that queue pair is gone, and asks again.
//!
//! A session's link is lost like a lane, and its frames are sent again. So sessions need no more than that.
//!
//! Nothing here waits or has a timer. The link calls [`Transfers::attend`] when the waker that it gave has
//! been woken or the next timeout has passed, and [`Transfers::post`] and [`Transfers::write`] in each turn.

mod event;
pub(crate) mod lane;
pub(crate) mod lanes;
#[cfg(feature = "testing")]
pub(crate) mod losses;
mod recall;
mod recv;
mod send;
#[cfg(test)]
mod tests;

use std::{
    mem,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use tokio::time::Instant;

pub use self::event::{Accept, SendOutcome, TransferEvent};
use self::{
    event::Output,
    lane::Loss,
    lanes::{Lanes, Supply},
    recv::{Name, Receives},
    send::Sends,
};
use crate::{
    Error, ErrorKind,
    fabric::{Completion, Payload, Routed},
    memory::{Source, Target},
    stats::Counters,
    wire::{
        packet::{kind, out_of_turn},
        transfer::{LaneId, Offer, TransferFrame},
    },
};

/// The bytes that a receiver asks for ahead. At 400 Gb/s they last for 168 µs, in which it has to react.
const WINDOW: usize = 8 << 20;
/// After this many lanes in a row have been lost with receives posted and none filled, it is time to rest.
const MAX_FRUITLESS: u8 = 2;
/// A lawful peer leaves no way to have this many frames, events or withdrawals waiting.
const MAX_BACKLOG: usize = 1 << 18;

/// Where frames are written.
pub(crate) trait FrameSink {
    /// Room for at least `min` bytes, if there is any.
    fn reserve(&mut self, min: usize) -> Option<&mut [u8]>;
    fn commit(&mut self, kind: u8, len: usize);
}

/// What ends one rail's lane, or the whole link.
enum Fault {
    Lane(usize, Loss),
    Link(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Link(error)
    }
}

/// One link's transfers in both directions. In a session, they go on from link to link.
pub(crate) struct Transfers {
    sends: Sends,
    receives: Receives,
    lanes: Lanes,
    out: Output,
    fruitless: u8,
    /// How many pieces have ever completed.
    pub(crate) pieces: u64,
    counters: Arc<Counters>,
}

/// What the link's owner asks for. Each is named after its method there.
impl Transfers {
    pub(crate) fn prepare(
        &mut self,
        id: u32,
        source: Source,
        tag: Option<u32>,
    ) -> Result<(), Error> {
        (self.sends).begin(id, source, tag, &mut self.lanes, &mut self.out)
    }

    pub(crate) fn discard(&mut self, id: u32) {
        self.sends.end(id, None, &mut self.out);
    }

    pub(crate) fn withdraw(&mut self, id: u32, reason: u8) {
        self.sends.withdraw(id, reason, &mut self.out);
    }

    pub(crate) fn is_asked_for(&self, id: u32) -> bool {
        self.sends.is_asked_for(id)
    }

    pub(crate) fn withdraw_if_idle(&mut self, id: u32) {
        if self.sends.is_idle(id) && !self.lanes.is_detached() {
            self.withdraw(id, 0);
        }
    }

    pub(crate) fn accept(
        &mut self,
        offer: Offer,
        target: Option<Target>,
        accept: Accept,
    ) -> Result<(), Error> {
        (self.receives).accept(offer, target, accept, &mut self.lanes, &mut self.out)
    }

    pub(crate) fn decline(&mut self, id: u32) {
        self.receives.remove(Name::Id(id));
        self.out.send(TransferFrame::Decline { id });
    }

    pub(crate) fn expect(&mut self, tag: u32, target: Target) {
        let posted = (self.receives).expect(tag, target, &mut self.lanes, &mut self.out);
        posted.unwrap_or_else(|loss| self.lose_lane(0, loss));
    }

    pub(crate) fn forget(&mut self, tag: u32) {
        if self.receives.remove(Name::Tag(tag)) {
            self.out.send(TransferFrame::Forget { tag });
        }
    }

    #[inline]
    pub(crate) fn next_event(&mut self) -> Option<TransferEvent> {
        self.out.events.pop_front()
    }
}

/// What the link does for them. An error is the link's end.
impl Transfers {
    pub(crate) fn new(counters: Arc<Counters>) -> Self {
        Self {
            sends: Sends::default(),
            receives: Receives::default(),
            lanes: Lanes::new(),
            out: Output::default(),
            fruitless: 0,
            pieces: 0,
            counters,
        }
    }

    pub(crate) fn allow_lanes(&mut self, supply: Supply) {
        self.lanes.allow(supply);
    }

    /// Further rails have reactors of their own, which leave their completions in mailboxes.
    pub(crate) fn route_to(&mut self, place: Option<u32>) {
        self.lanes.get(0).route_to(place);
    }

    pub(crate) fn unread_events(&self) -> usize {
        self.out.events.len()
    }

    pub(crate) fn has_frames(&self) -> bool {
        !self.out.frames.is_empty() || self.sends.has_bytes_to_write()
    }

    /// Whether a piece is queued or on its way, in either direction.
    pub(crate) fn has_pieces(&self) -> bool {
        self.sends.has_pieces() || self.receives.has_posted(u32::MAX)
    }

    pub(crate) fn next_timeout(&self) -> Option<Instant> {
        let (lanes, sends, receives) = (&self.lanes, &self.sends, &self.receives);
        earlier(
            lanes.next_timeout(),
            earlier(sends.next_timeout(), receives.next_timeout()),
        )
    }

    /// Looks at all that happens seldom: lanes' openings and ends, registrations and timeouts. `waker` is
    /// woken when that has to be done again.
    #[cold]
    pub(crate) fn attend(&mut self, waker: &Waker, now: Instant) -> Result<(), Error> {
        self.lanes.set_waker(waker);
        // Whatever has landed is neither late nor lost.
        self.reap(&mut [])?;
        let mut losses = self.lanes.poll(now, &self.counters, &mut self.out);
        self.receives.on_timeout(now, &self.lanes, &mut losses);
        self.sends.on_timeout(now, &mut losses, &mut self.out);
        losses.sort_by_key(|(rail, _)| *rail);
        losses.dedup_by_key(|(rail, _)| *rail);
        for (rail, loss) in losses {
            self.lose_lane(rail, loss);
        }
        self.sends.unblock(&mut self.lanes, &mut self.out);
        self.receives.unblock(&mut self.lanes, &mut self.out);
        self.lanes.check_closing(now)
    }

    /// Takes in the lanes' completions, among which may be some of `routed`.
    pub(crate) fn reap(&mut self, routed: &mut [Routed]) -> Result<(), Error> {
        let outcome = self.take_completions(0, routed);
        self.settle(0, outcome)?;
        for rail in 1..self.lanes.count() {
            let outcome = self.take_completions(rail, &mut []);
            self.settle(rail, outcome)?;
        }
        Ok(())
    }

    fn take_completions(&mut self, rail: usize, routed: &mut [Routed]) -> Result<(), Fault> {
        let Some(queue) = self.lanes.get(rail).open().map(|open| open.queue()) else {
            return Ok(());
        };
        for completion in routed.iter_mut().filter(|it| !it.is_spent()) {
            queue.endpoint.complete(completion);
        }
        let reaped = queue
            .reap()
            .map_err(|cause| Fault::Lane(rail, Loss::fault(cause)));
        if queue.completions.is_empty() {
            return reaped;
        }
        let mut completions = mem::take(&mut queue.completions);
        self.counters.wakeups.add(mem::take(&mut queue.wakeups));
        self.counters.completions.add(completions.len());
        self.pieces += completions.len() as u64;
        let (now, mut sent, mut received) = ((self.lanes.count() > 1).then(Instant::now), 0, 0);
        for completion in completions.drain(..) {
            match completion {
                Completion::Sent(Payload::Piece(piece)) => {
                    sent += piece.len();
                    self.sends.on_sent(rail, piece, &self.counters);
                }
                Completion::Landed(len) => {
                    self.fruitless *= u8::from(rail > 0);
                    let (lanes, out) = (&mut self.lanes, &mut self.out);
                    received +=
                        (self.receives).on_landed((rail, len), now, &self.counters, lanes, out)?;
                }
                // The HELLOs were reaped before it counted as open.
                Completion::Sent(_) | Completion::SentInline(_) | Completion::Received { .. } => {}
            }
        }
        if let Some(open) = self.lanes.get(rail).open() {
            open.queue().completions = completions;
            open.gauge.iter().for_each(|it| it.add(sent, received));
            open.on_traffic();
        }
        reaped
    }

    /// Ready when there is something to [`reap`](Self::reap), or a lane has been lost.
    pub(crate) fn poll_completions(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        for rail in 0..self.lanes.count() {
            if let Some(queue) = self.lanes.get(rail).open().map(|open| open.queue())
                && !queue.endpoint.is_quiet(cx)
                && let Poll::Ready(outcome) = queue.poll_completions(cx)
            {
                outcome.unwrap_or_else(|cause| self.lose_lane(rail, Loss::fault(cause)));
                return Poll::Ready(());
            }
        }
        Poll::Pending
    }

    pub(crate) fn on_frame(&mut self, kind: u8, content: &[u8]) -> Result<(), Error> {
        let outcome = self.take_frame(kind, content);
        self.settle(0, outcome)?;
        let backlog = self.out.frames.len() + self.out.events.len() + self.sends.unanswered.len();
        match backlog > MAX_BACKLOG {
            true => Err(Error::protocol(
                "it keeps asking about transfers, and does not answer or read",
            )),
            false => Ok(()),
        }
    }

    fn take_frame(&mut self, kind: u8, content: &[u8]) -> Result<(), Fault> {
        let Self {
            sends,
            receives,
            lanes,
            out,
            ..
        } = self;
        if kind == kind::BYTES {
            let (id, data) = content
                .split_first_chunk()
                .ok_or_else(|| out_of_turn(kind))?;
            return Ok(receives.on_bytes(u32::from_le_bytes(*id), data, lanes, out)?);
        }
        match TransferFrame::decode(kind, content)? {
            TransferFrame::Ready {
                lane,
                id,
                offset,
                is_padded,
                sizes,
            } => match lanes.current(lane)? {
                Some(rail) => sends.on_ready(rail, (id, offset), (&sizes, is_padded), lanes)?,
                None => sends.on_stale_ready(id),
            },
            TransferFrame::Early {
                lane: number,
                tag,
                sizes,
            } => {
                if lanes.current(LaneId { rail: 0, number })?.is_some() {
                    sends.on_early(tag, sizes, lanes)?;
                }
            }
            TransferFrame::Forget { tag } => sends.on_forget(tag),
            TransferFrame::Ask { id, offset, len } => {
                sends.on_ask(id, offset, len as usize, out)?
            }
            TransferFrame::Done { id } => sends.on_done(id, out)?,
            TransferFrame::Decline { id } => sends.on_decline(id, out),
            TransferFrame::Withdraw { id, reason } => {
                out.event(TransferEvent::Withdrawn { id, reason })
            }
            TransferFrame::Rails { count } => lanes.on_rails(count as usize, out)?,
            TransferFrame::Addresses(ports) => lanes.on_addresses(ports)?,
            TransferFrame::Invite { lane, token } => lanes.on_invite(lane, token)?,
            TransferFrame::Lost { lane, rests } => match lanes.current(lane)? {
                Some(rail) => {
                    let cause = Loss::because("the peer has given it up").cause;
                    return Err(Fault::Lane(rail, Loss { cause, rests }));
                }
                None if rests && lane.rail == 0 => lanes.get(0).rest(),
                None => {}
            },
        }
        Ok(())
    }

    /// Posts receives and pieces. The READYs for those receives are still to be [written](Self::write).
    pub(crate) fn post(&mut self) {
        let (lanes, out, mut losses) = (&mut self.lanes, &mut self.out, Vec::new());
        self.receives.post(lanes, &mut losses, out);
        if losses.is_empty() {
            match self.sends.post(lanes, &self.counters, out) {
                Ok(()) => return,
                Err(loss) => losses.push(loss),
            }
        }
        for (rail, loss) in losses {
            self.lose_lane(rail, loss);
        }
    }

    /// Writes the frames that are due, with up to `most` BYTES frames among them. Returns false if it could
    /// not write all the others and one of those.
    pub(crate) fn write(&mut self, sink: &mut impl FrameSink, most: usize) -> bool {
        while let Some(frame) = self.out.frames.front() {
            let Some(space) = sink.reserve(frame.len()) else {
                return false;
            };
            frame.encode(space);
            sink.commit(frame.kind(), frame.len());
            self.out.frames.pop_front();
        }
        let written = (0..most)
            .take_while(|_| {
                self.sends
                    .write_bytes(sink, self.lanes.waker(), &mut self.out)
            })
            .count();
        written > 0 || !self.sends.has_bytes_to_write()
    }

    /// `_rail` is the one that a test may break at this step.
    fn settle(&mut self, _rail: usize, outcome: Result<(), Fault>) -> Result<(), Error> {
        #[cfg(feature = "testing")]
        let outcome = outcome.and_then(|()| {
            let is_open = self.lanes.get(_rail).open().is_some();
            let step = is_open.then(losses::count_lane_step).unwrap_or(Ok(()));
            step.map_err(|cause| Fault::Lane(_rail, Loss::fault(cause)))
        });
        match outcome {
            Ok(()) => {}
            Err(Fault::Lane(rail, loss)) => self.lose_lane(rail, loss),
            Err(Fault::Link(error)) => {
                // Pieces are matched by order alone, so none may count after one that was wrong.
                self.drop_lanes();
                return Err(error);
            }
        }
        Ok(())
    }

    #[cold]
    fn lose_lane(&mut self, rail: usize, mut loss: Loss) {
        if rail == 0 && self.receives.has_posted(1) {
            self.fruitless = self.fruitless.saturating_add(1);
            loss.rests |= self.fruitless >= MAX_FRUITLESS;
        }
        let lane = self.lanes.get(rail);
        let was_open = lane.open().is_some();
        lane.replace(loss, &mut self.out);
        // A further rail that did not open has held nothing of this side's.
        if was_open || rail == 0 {
            self.lanes.epoch += 1;
            self.receives.on_lanes_lost(1 << rail);
        }
        self.sends.on_lanes_lost(1 << rail, false);
        if self.sends.want_lane() {
            self.lanes.want();
        }
    }

    fn drop_lanes(&mut self) {
        self.out
            .frames
            .retain(|frame| kind::outlives_link(frame.kind()));
        self.lanes.detach();
        self.receives.on_lanes_lost(u32::MAX);
        self.sends.on_lanes_lost(u32::MAX, true);
    }

    /// The link has lost its connection. A transfer that was complete before that still counts.
    #[cold]
    pub(crate) fn detach(&mut self) {
        let is_lawful = |outcome| !matches!(outcome, Err(Fault::Link(_)));
        (0..self.lanes.count()).all(|rail| is_lawful(self.take_completions(rail, &mut [])));
        self.drop_lanes();
    }

    /// Goes on over the link that `unused` was made for.
    pub(crate) fn adopt(&mut self, unused: &mut Self) {
        self.lanes
            .adopt(mem::replace(&mut unused.lanes, Lanes::new()));
        self.fruitless = 0;
        if self.sends.want_lane() {
            self.lanes.want();
        }
        self.lanes.waker().wake_by_ref();
    }

    /// The link has ended. Only the unread events are kept.
    #[cold]
    pub(crate) fn clear(&mut self) {
        let events = mem::take(&mut self.out.events);
        *self = Self::new(self.counters.clone());
        self.out.events = events;
    }
}

/// Every flush asks for the next timeout, and this costs a third of what an iterator's `min` does.
#[inline(always)]
fn earlier(first: Option<Instant>, second: Option<Instant>) -> Option<Instant> {
    match (first, second) {
        (Some(first), Some(second)) => Some(first.min(second)),
        _ => first.or(second),
    }
}

#[cold]
fn invalid(id: u32, why: &str) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("the transfer {id} {why}"))
}

#[cold]
fn wrong_size(len: usize, due: usize) -> Error {
    Error::protocol(format_args!(
        "it sent a piece of {len} B where {due} B were asked for"
    ))
}
