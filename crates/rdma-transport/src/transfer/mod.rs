//! Transfers, which move any bulk data: on a second queue pair, called the *lane*, or else in frames.
//!
//! A transfer is a range of bytes, and each side has its own list of segments for it. The offer gives
//! the length, and the longest range that the sender's card can gather. The receiver cuts its own list
//! into *pieces* no longer than that, posts a receive for each, and names their sizes in a READY. So
//! neither side learns the other's list. Where there is no lane, it sends ASK, and gets BYTES frames.
//!
//! The lane has no credits, and its pieces have no header. Receives are filled in the order in which they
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

mod early;
mod event;
pub(crate) mod lane;
mod recall;
mod recv;
mod send;
mod staging;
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
    lane::{Lane, Loss, Opener, Opening},
    recv::{Name, Receives},
    send::Sends,
};
use crate::{
    Error, ErrorKind,
    fabric::{Completion, Payload, Routed},
    memory::{Source, Target},
    stats::Counters,
    wire::{
        packet::kind,
        session::out_of_turn,
        transfer::{Offer, TransferFrame},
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

/// What ends the lane alone, or the whole link.
enum Fault {
    Lane(Loss),
    Link(Error),
}

impl From<Loss> for Fault {
    fn from(loss: Loss) -> Self {
        Self::Lane(loss)
    }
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
    lane: Lane,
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
        (self.sends).begin(id, source, tag, &mut self.lane, &mut self.out)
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
        if self.sends.is_idle(id) && !self.lane.is_detached() {
            self.withdraw(id, 0);
        }
    }

    pub(crate) fn accept(
        &mut self,
        offer: Offer,
        target: Option<Target>,
        accept: Accept,
    ) -> Result<(), Error> {
        (self.receives).accept(offer, target, accept, &mut self.lane, &mut self.out)
    }

    pub(crate) fn decline(&mut self, id: u32) {
        self.receives.remove(Name::Id(id));
        self.out.send(TransferFrame::Decline { id });
    }

    pub(crate) fn expect(&mut self, tag: u32, target: Target) {
        let posted = (self.receives).expect(tag, target, &mut self.lane, &mut self.out);
        posted.unwrap_or_else(|loss| self.lose_lane(loss));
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
            lane: Lane::new(),
            out: Output::default(),
            fruitless: 0,
            pieces: 0,
            counters,
        }
    }

    pub(crate) fn allow_lanes(&mut self, opener: Opener, first: Opening) {
        self.lane.allow(opener, first);
    }

    pub(crate) fn route_to(&mut self, place: Option<u32>) {
        self.lane.route_to(place);
    }

    pub(crate) fn unread_events(&self) -> usize {
        self.out.events.len()
    }

    pub(crate) fn has_frames(&self) -> bool {
        !self.out.frames.is_empty() || self.sends.has_bytes_to_write()
    }

    /// Whether a piece is queued or on its way, in either direction.
    pub(crate) fn has_pieces(&self) -> bool {
        !self.sends.recalls.is_idle() || self.receives.has_posted()
    }

    pub(crate) fn next_timeout(&self) -> Option<Instant> {
        let recall = self.receives.recalls.next_due();
        [self.lane.next_timeout(), self.sends.next_timeout(), recall]
            .into_iter()
            .flatten()
            .min()
    }

    /// Looks at all that happens seldom: the lane's opening and end, registrations and timeouts. `waker` is
    /// woken when that has to be done again.
    #[cold]
    pub(crate) fn attend(&mut self, waker: &Waker, now: Instant) -> Result<(), Error> {
        self.lane.waker.clone_from(waker);
        // Whatever has landed is neither late nor lost.
        self.reap(&mut [])?;
        let is_late = self.receives.recalls.next_due().is_some_and(|at| at <= now);
        let recalled = self
            .sends
            .on_timeout(now, &mut self.out)
            .and(match is_late {
                true => Err(Loss::because(
                    "it holds the target of a transfer that has ended",
                )),
                false => Ok(()),
            });
        if let Err(loss) = self.lane.poll(now).and(recalled) {
            self.lose_lane(loss);
        }
        self.sends.unblock(&mut self.lane, &mut self.out);
        self.receives.unblock(&mut self.lane, &mut self.out);
        self.lane.check_closing(now)
    }

    /// Takes in the lane's completions, among which may be some of `routed`.
    pub(crate) fn reap(&mut self, routed: &mut [Routed]) -> Result<(), Error> {
        let outcome = self.take_completions(routed);
        self.settle(outcome)
    }

    fn take_completions(&mut self, routed: &mut [Routed]) -> Result<(), Fault> {
        let Some(queue) = self.lane.open().map(|open| &mut open.queue) else {
            return Ok(());
        };
        for completion in routed.iter_mut().filter(|it| !it.is_spent()) {
            queue.endpoint.complete(completion);
        }
        let reaped = queue.reap();
        let mut completions = mem::take(&mut queue.completions);
        self.counters.wakeups.add(mem::take(&mut queue.wakeups));
        self.counters.completions.add(completions.len());
        self.pieces += completions.len() as u64;
        for completion in completions.drain(..) {
            match completion {
                Completion::Sent(Payload::Piece(piece)) => {
                    self.sends.on_sent(piece, &self.counters)
                }
                Completion::Landed(len) => {
                    self.fruitless = 0;
                    let data = self
                        .receives
                        .on_landed(len, &mut self.lane, &mut self.out)?;
                    self.counters.direct_bytes.add(data);
                }
                // The HELLOs were reaped before it counted as open.
                Completion::Sent(_) | Completion::SentInline(_) | Completion::Received { .. } => {}
            }
        }
        if let Some(open) = self.lane.open() {
            open.queue.completions = completions;
        }
        Ok(reaped.map_err(Loss::fault)?)
    }

    /// Ready when there is something to [`reap`](Self::reap), or the lane has been lost.
    pub(crate) fn poll_completions(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(queue) = self.lane.open().map(|open| &mut open.queue) else {
            return Poll::Pending;
        };
        if queue.endpoint.is_quiet(cx) {
            return Poll::Pending;
        } else if let Err(cause) = std::task::ready!(queue.poll_completions(cx)) {
            self.lose_lane(Loss::fault(cause));
        }
        Poll::Ready(())
    }

    pub(crate) fn on_frame(&mut self, kind: u8, content: &[u8]) -> Result<(), Error> {
        let outcome = self.take_frame(kind, content);
        self.settle(outcome)?;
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
            lane,
            out,
            ..
        } = self;
        if kind == kind::BYTES {
            let (id, data) = content
                .split_first_chunk()
                .ok_or_else(|| out_of_turn(kind))?;
            return Ok(receives.on_bytes(u32::from_le_bytes(*id), data, lane, out)?);
        }
        match TransferFrame::decode(kind, content)? {
            TransferFrame::Ready { lane: number, .. }
            | TransferFrame::Early { lane: number, .. }
                if !lane.is_current(number)? => {}
            TransferFrame::Ready {
                id, offset, sizes, ..
            } => sends.on_ready(id, offset, &sizes, lane)?,
            TransferFrame::Early { tag, sizes, .. } => sends.on_early(tag, sizes, lane)?,
            TransferFrame::Forget { tag } => sends.on_forget(tag),
            TransferFrame::Ask { id, offset, len } => {
                sends.on_ask(id, offset, len as usize, lane, out)?
            }
            TransferFrame::Done { id } => sends.on_done(id, out)?,
            TransferFrame::Decline { id } => sends.on_decline(id, out),
            TransferFrame::Withdraw { id, reason } => {
                out.event(TransferEvent::Withdrawn { id, reason })
            }
            TransferFrame::Invite {
                lane: number,
                token,
            } => lane.on_invite(number, token)?,
            TransferFrame::Lost {
                lane: number,
                rests,
            } => match lane.is_current(number)? {
                true => Err(Loss {
                    rests,
                    ..Loss::because("the peer has given it up")
                })?,
                false => _ = rests.then(|| lane.rest()),
            },
        }
        Ok(())
    }

    /// Posts receives and pieces. The READYs for those receives are still to be [written](Self::write).
    pub(crate) fn post(&mut self) {
        let Self {
            sends,
            receives,
            lane,
            out,
            counters,
            ..
        } = self;
        if let Err(loss) = receives
            .post(lane, out)
            .and_then(|()| sends.post(lane, counters, out))
        {
            self.lose_lane(loss);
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
            .take_while(|_| self.sends.write_bytes(sink))
            .count();
        written > 0 || !self.sends.has_bytes_to_write()
    }

    fn settle(&mut self, outcome: Result<(), Fault>) -> Result<(), Error> {
        #[cfg(feature = "testing")]
        let outcome = outcome.and_then(|()| Ok(self.lane.count_step()?));
        match outcome {
            Ok(()) => {}
            Err(Fault::Lane(loss)) => self.lose_lane(loss),
            Err(Fault::Link(error)) => {
                // Pieces are matched by order alone, so none may count after one that was wrong.
                self.drop_lane();
                return Err(error);
            }
        }
        Ok(())
    }

    #[cold]
    fn lose_lane(&mut self, mut loss: Loss) {
        self.fruitless = self
            .fruitless
            .saturating_add(self.receives.has_posted().into());
        loss.rests |= self.receives.has_posted() && self.fruitless >= MAX_FRUITLESS;
        let is_stale = |frame: &_| {
            matches!(
                frame,
                TransferFrame::Ready { .. } | TransferFrame::Early { .. }
            )
        };
        self.out.frames.retain(|frame| !is_stale(frame));
        self.lane.replace(loss, &mut self.out);
        self.receives.on_lane_lost();
        if self.sends.on_lane_lost(false) {
            self.lane.want();
        }
    }

    fn drop_lane(&mut self) {
        self.out
            .frames
            .retain(|frame| kind::outlives_link(frame.kind()));
        self.lane.dispose();
        self.lane.detach();
        self.receives.on_lane_lost();
        self.sends.on_lane_lost(true);
    }

    /// The link has lost its connection. A transfer that was complete before that still counts.
    #[cold]
    pub(crate) fn detach(&mut self) {
        let _ = self.take_completions(&mut []);
        self.drop_lane();
    }

    /// Goes on over the link that `unused` was made for.
    pub(crate) fn adopt(&mut self, unused: &mut Self) {
        self.lane.adopt(mem::replace(&mut unused.lane, Lane::new()));
        self.out.frames.append(&mut unused.out.frames);
        self.fruitless = 0;
        if self.sends.want_lane() {
            self.lane.want();
        }
        self.lane.waker.wake_by_ref();
    }

    /// The link has ended. Only the unread events are kept.
    #[cold]
    pub(crate) fn clear(&mut self) {
        let events = mem::take(&mut self.out.events);
        *self = Self::new(self.counters.clone());
        self.out.events = events;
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
