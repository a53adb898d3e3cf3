//! Outgoing transfers: preparing each, and sending the ranges that the receiver asks for.
//!
//! A sender keeps a transfer's source until the receiver says that it has all of it or wants no more, so
//! it can send any range again. It keeps no count of what has arrived.

use std::{
    collections::{BTreeSet, VecDeque},
    mem,
    ops::Range,
    task::{Poll, ready},
};

use tokio::time::Instant;

use super::{
    Fault, FrameSink, SendOutcome, TransferEvent,
    event::Output,
    invalid,
    lane::{Availability, Lane, Loss, MAX_DEPTH},
    recall::{GRACE, Recalls},
    staging::{SLOT_SIZE, Staging},
};
use crate::{
    Error,
    fabric::Payload,
    id_map::IdMap,
    memory::{
        Cursor, Source,
        copy_reason::CopyReason,
        layout::{Gather, SourceLayout},
    },
    stats::Counters,
    wire::{
        packet::kind,
        transfer::{MAX_PIECE, MIN_PIECE_LIMIT, Offer, Sizes, TransferFrame},
    },
};

/// A transfer of up to this size is not worth a work request on each side.
const SMALL_TRANSFER: usize = 8 << 10;
/// Pieces share a doorbell and a completion until they come to this much.
const BATCH_BYTES: usize = 128 << 10;
/// A BYTES frame is not squeezed into less.
const MIN_BYTES_FRAME: usize = 256;

#[derive(Default)]
pub(super) struct Sends {
    transfers: IdMap<u32, Outgoing>,
    /// Those that wait for a registration, each with the tag that it may fill.
    preparing: Vec<(u32, Option<u32>)>,
    /// The pieces that the peer has posted receives for, in the order of those.
    queue: VecDeque<Asked>,
    /// The tag and sizes of early receives, which come behind all of the queue.
    early: Option<(u32, Sizes)>,
    in_flight: usize,
    pub(super) recalls: Recalls,
    /// Those that have bytes to write in frames. They take turns, a frame each.
    in_frames: VecDeque<u32>,
    /// When to stop waiting for the answer to each WITHDRAW.
    withdrawals: VecDeque<(Instant, u32)>,
    /// Those for which that time has passed. Only their ids are kept.
    pub(super) unanswered: BTreeSet<u32>,
    staging: Staging,
    /// How many transfers were offered with bytes to stage.
    staged: usize,
    batch: Vec<Payload>,
}

struct Outgoing {
    source: Source,
    /// For the present link's device, once it has been needed there.
    layout: Option<SourceLayout>,
    phase: Phase,
    route: Route,
    largest_piece: usize,
    /// Where the last range that was asked for ends.
    asked: usize,
    /// The same for what has been written in frames.
    written: Cursor,
    /// Its pieces in the queue, and the number of the last that it ever had there.
    queued: usize,
    last_piece: u64,
    is_staged: bool,
    is_copied: bool,
    /// Since it was last asked whether it is idle.
    has_moved: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Preparing,
    Offered,
    /// It still answers READY, since the receives behind one are posted.
    Withdrawn,
    /// It has ended, and stays only for its pieces in the queue.
    Over,
}

/// How its last range was asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    Unasked,
    Early,
    /// On the lane of this epoch.
    Lane(u64),
    Frames,
}

enum Asked {
    Piece(u32, Range<usize>),
    /// For an early receive that has nothing to take.
    Filler,
}

impl Outgoing {
    /// Checks a request for `len` bytes from `offset`, and returns their range.
    ///
    /// Each follows the last. But what was asked for on a lane that is gone, or went into early receives,
    /// may never have been taken in, and the receiver then goes back.
    fn ask(&mut self, offset: u64, len: usize, route: Route, epoch: u64) -> Option<Range<usize>> {
        let start = usize::try_from(offset).ok()?;
        let may_go_back = match self.route {
            Route::Early => true,
            Route::Lane(then) => then != epoch,
            Route::Frames if route != Route::Frames && self.written.position < self.asked => {
                return None;
            }
            Route::Unasked | Route::Frames => false,
        };
        let is_lawful = matches!(self.phase, Phase::Offered | Phase::Withdrawn)
            && (start == self.asked || may_go_back && start < self.asked)
            && (1..=self.source.len() - start).contains(&len);
        is_lawful.then(|| {
            (self.asked, self.route, self.has_moved) = (start + len, route, true);
            start..start + len
        })
    }

    /// Returns what has to be copied. Unless that is all of it, `largest_piece` is set.
    fn prepare(
        &mut self,
        lane: &mut Lane,
        staging: &mut Staging,
    ) -> Poll<Option<(usize, CopyReason)>> {
        let len = self.source.len();
        if len <= SMALL_TRANSFER {
            return Poll::Ready(None);
        } else if lane.want() == Availability::Unavailable {
            return Poll::Ready(Some((len, CopyReason::NoQueuePair)));
        }
        let Some(device) = lane.device() else {
            return Poll::Pending;
        };
        let mut layout = ready!(SourceLayout::poll(&self.source, device, &lane.waker));
        let mut largest = layout.longest_gather(device.limits.segments.map_or(1, |it| it.0));
        if largest < MIN_PIECE_LIMIT {
            layout.stage_all(CopyReason::TooManySegments);
            largest = MAX_PIECE;
        }
        if layout.staged > 0
            && let Err(reason) = ready!(staging.poll_ready(&lane.waker, device))
        {
            return Poll::Ready(Some((len, reason)));
        }
        let most = if layout.staged > SLOT_SIZE {
            SLOT_SIZE
        } else {
            MAX_PIECE
        };
        let copied = layout.reason.map(|reason| (layout.staged, reason));
        (self.largest_piece, self.is_staged) = (largest.min(most), layout.staged > 0);
        self.layout = Some(layout);
        Poll::Ready(copied)
    }
}

impl Sends {
    pub(super) fn begin(
        &mut self,
        id: u32,
        source: Source,
        tag: Option<u32>,
        lane: &mut Lane,
        out: &mut Output,
    ) -> Result<(), Error> {
        if self.transfers.contains_key(&id) || self.unanswered.contains(&id) {
            return Err(invalid(id, "is already being sent"));
        }
        let transfer = Outgoing {
            source,
            layout: None,
            phase: Phase::Preparing,
            route: Route::Unasked,
            largest_piece: 0,
            asked: 0,
            written: Cursor::default(),
            queued: 0,
            last_piece: 0,
            is_staged: false,
            is_copied: false,
            has_moved: false,
        };
        self.transfers.insert(id, transfer);
        self.prepare(id, tag, lane, out);
        Ok(())
    }

    /// A registration may have ended, or the lane changed.
    pub(super) fn unblock(&mut self, lane: &mut Lane, out: &mut Output) {
        for (id, tag) in mem::take(&mut self.preparing) {
            self.prepare(id, tag, lane, out);
        }
    }

    fn prepare(&mut self, id: u32, tag: Option<u32>, lane: &mut Lane, out: &mut Output) {
        let Some(transfer) = self.transfers.get_mut(&id) else {
            return;
        };
        let Poll::Ready(copied) = transfer.prepare(lane, &mut self.staging) else {
            return self.preparing.push((id, tag));
        };
        transfer.phase = Phase::Offered;
        self.staged += usize::from(transfer.is_staged);
        let mut offer = Offer {
            id,
            len: transfer.source.len() as u64,
            largest_piece: transfer.largest_piece as u32,
            early: (0, 0),
        };
        if let Some((tag, sizes)) = self.early.take_if(|(own, _)| Some(*own) == tag) {
            let mut fits = true;
            for size in sizes {
                let len = (size as usize).min(transfer.source.len() - transfer.asked);
                fits &= (1..=transfer.largest_piece).contains(&len);
                let number = self.recalls.issue();
                self.queue.push_back(match fits {
                    true => {
                        (transfer.route, transfer.last_piece) = (Route::Early, number);
                        (transfer.asked, transfer.queued) =
                            (transfer.asked + len, transfer.queued + 1);
                        Asked::Piece(id, transfer.asked - len..transfer.asked)
                    }
                    false => Asked::Filler,
                });
            }
            offer.early = (tag, transfer.asked as u32);
        }
        out.event(TransferEvent::Prepared { offer, copied });
    }

    pub(super) fn on_ready(
        &mut self,
        id: u32,
        offset: u64,
        sizes: &[u32],
        lane: &mut Lane,
    ) -> Result<(), Fault> {
        self.make_way(sizes.len(), lane)?;
        if self.unanswered.contains(&id) {
            return Err(
                Loss::because("the peer has posted receives for a transfer that is gone").into(),
            );
        }
        let len = sizes.iter().map(|size| *size as usize).sum();
        let fits = |it: &&mut Outgoing| sizes.iter().all(|size| *size as usize <= it.largest_piece);
        let transfer = self.transfers.get_mut(&id).filter(fits);
        let transfer = transfer.ok_or_else(|| unlawful(id, offset, len))?;
        let range = transfer.ask(offset, len, Route::Lane(lane.epoch), lane.epoch);
        let mut start = range.ok_or_else(|| unlawful(id, offset, len))?.start;
        for size in sizes {
            let end = start + *size as usize;
            self.queue
                .push_back(Asked::Piece(id, mem::replace(&mut start, end)..end));
            transfer.last_piece = self.recalls.issue();
        }
        transfer.queued += sizes.len();
        Ok(())
    }

    pub(super) fn on_early(
        &mut self,
        tag: u32,
        sizes: Sizes,
        lane: &mut Lane,
    ) -> Result<(), Error> {
        self.make_way(sizes.len(), lane)?;
        self.early = Some((tag, sizes));
        Ok(())
    }

    pub(super) fn on_forget(&mut self, tag: u32) {
        if self.early.as_ref().is_some_and(|(own, _)| *own == tag) {
            self.use_up_early_receives();
        }
    }

    /// The peer has posted `count` more receives, which early ones must not hold up.
    fn make_way(&mut self, count: usize, lane: &mut Lane) -> Result<(), Error> {
        self.use_up_early_receives();
        if self.queue.len() + count > MAX_DEPTH {
            return Err(Error::protocol(
                "it asked for more pieces than it can have receives for",
            ));
        }
        if lane.open().is_none() {
            lane.want();
            lane.wait();
        }
        Ok(())
    }

    fn use_up_early_receives(&mut self) {
        for _ in self.early.take().into_iter().flat_map(|(_, sizes)| sizes) {
            self.recalls.issue();
            self.queue.push_back(Asked::Filler);
        }
    }

    pub(super) fn on_ask(
        &mut self,
        id: u32,
        offset: u64,
        len: usize,
        lane: &Lane,
        out: &mut Output,
    ) -> Result<(), Error> {
        let Some(transfer) = self.transfers.get_mut(&id) else {
            return self
                .unanswered
                .contains(&id)
                .then_some(())
                .ok_or_else(|| unlawful(id, offset, len));
        };
        let before = transfer.route;
        let is_writing = before == Route::Frames && transfer.written.position < transfer.asked;
        let range = transfer.ask(offset, len, Route::Frames, lane.epoch);
        let range = range.ok_or_else(|| unlawful(id, offset, len))?;
        if !is_writing {
            transfer
                .source
                .read(&mut transfer.written, range.start, &mut []);
            self.in_frames.push_back(id);
        }
        if !mem::replace(&mut transfer.is_copied, true) {
            let reason = match before {
                Route::Lane(_) => CopyReason::Resumed,
                _ => CopyReason::Peer,
            };
            out.event(TransferEvent::SendingInFrames { id, reason });
        }
        Ok(())
    }

    pub(super) fn on_done(&mut self, id: u32, out: &mut Output) -> Result<(), Error> {
        let is_all_asked =
            |it: &Outgoing| it.phase != Phase::Preparing && it.asked == it.source.len();
        if self.transfers.get(&id).is_some_and(is_all_asked) {
            self.end(id, Some(SendOutcome::Taken), out);
        } else if !self.unanswered.remove(&id) {
            return Err(Error::protocol(format_args!(
                "it confirmed transfer {id}, which it cannot have had"
            )));
        }
        Ok(())
    }

    /// A receiver may decline what it has never looked at, so an unknown id is no fault.
    pub(super) fn on_decline(&mut self, id: u32, out: &mut Output) {
        match self.transfers.get(&id).map(|it| it.phase) {
            Some(Phase::Offered) => self.end(id, Some(SendOutcome::Declined), out),
            Some(Phase::Withdrawn) => self.end(id, Some(SendOutcome::Withdrawn), out),
            _ => _ = self.unanswered.remove(&id),
        }
    }

    /// With no `outcome`, the owner is not told.
    pub(super) fn end(&mut self, id: u32, outcome: Option<SendOutcome>, out: &mut Output) {
        let Some(mut transfer) = self.transfers.remove(&id) else {
            return;
        };
        let phase = mem::replace(&mut transfer.phase, Phase::Over);
        if phase == Phase::Preparing {
            self.preparing.retain(|(other, _)| *other != id);
        }
        if phase != Phase::Over {
            self.recalls.on_ended(transfer.last_piece);
            out.events
                .extend(outcome.map(|outcome| TransferEvent::Sent { id, outcome }));
        }
        match transfer.queued {
            0 => self.staged -= usize::from(transfer.is_staged),
            _ => _ = self.transfers.insert(id, transfer),
        }
    }

    pub(super) fn withdraw(&mut self, id: u32, reason: u8, out: &mut Output) {
        match self.transfers.get_mut(&id).map(|it| &mut it.phase) {
            Some(Phase::Preparing) => self.end(id, Some(SendOutcome::Withdrawn), out),
            Some(phase @ Phase::Offered) => {
                *phase = Phase::Withdrawn;
                self.withdrawals.push_back((Instant::now() + GRACE, id));
                out.send(TransferFrame::Withdraw { id, reason });
            }
            _ => {}
        }
    }

    pub(super) fn is_asked_for(&self, id: u32) -> bool {
        let transfer = self.transfers.get(&id);
        transfer.is_some_and(|it| it.phase == Phase::Offered && it.route != Route::Unasked)
    }

    /// Whether nothing of it has been asked for or sent since this was last called.
    pub(super) fn is_idle(&mut self, id: u32) -> bool {
        let transfer = self.transfers.get_mut(&id);
        transfer.is_some_and(|it| !mem::take(&mut it.has_moved))
    }

    pub(super) fn next_timeout(&self) -> Option<Instant> {
        let withdrawal = self.withdrawals.front().map(|(at, _)| *at);
        withdrawal.into_iter().chain(self.recalls.next_due()).min()
    }

    /// Lets go of what the peer has been too slow to let go of. An error if only the lane's end can do that.
    pub(super) fn on_timeout(&mut self, now: Instant, out: &mut Output) -> Result<(), Loss> {
        let mut is_stuck = self.recalls.next_due().is_some_and(|at| at <= now);
        while let Some((_, id)) = self.withdrawals.pop_front_if(|(at, _)| *at <= now) {
            if let Some(transfer) = self
                .transfers
                .get(&id)
                .filter(|it| it.phase == Phase::Withdrawn)
            {
                is_stuck |= self.recalls.is_outstanding(transfer.last_piece);
                self.unanswered.insert(id);
                self.end(id, Some(SendOutcome::Withdrawn), out);
            }
        }
        match is_stuck {
            true => Err(Loss::because(
                "it holds the source of a transfer that has ended",
            )),
            false => Ok(()),
        }
    }

    /// Returns whether any transfer may still want a lane. With `is_detached`, the device may change too.
    pub(super) fn on_lane_lost(&mut self, is_detached: bool) -> bool {
        (self.early, self.in_flight, self.staging) = (None, 0, Staging::None);
        self.queue.clear();
        self.batch.clear();
        self.recalls.on_lane_lost();
        self.transfers.retain(|_, transfer| {
            transfer.queued = 0;
            transfer.layout.take_if(|_| is_detached);
            transfer.has_moved |= is_detached;
            self.staged -= usize::from(transfer.phase == Phase::Over && transfer.is_staged);
            transfer.phase != Phase::Over
        });
        self.want_lane()
    }

    pub(super) fn want_lane(&self) -> bool {
        self.transfers.values().any(|it| it.largest_piece > 0)
    }

    pub(super) fn on_sent(&mut self, piece: Gather, counters: &Counters) {
        self.in_flight -= 1;
        self.recalls.on_completed();
        counters.direct_bytes.add(piece.len() - piece.staged());
        piece
            .into_slot()
            .into_iter()
            .for_each(|slot| self.staging.put_back(slot));
    }

    /// Posts the queued pieces that there is room for.
    pub(super) fn post(
        &mut self,
        lane: &mut Lane,
        counters: &Counters,
        out: &mut Output,
    ) -> Result<(), Loss> {
        while !self.queue.is_empty()
            && let Some(depth) = lane.open().map(|it| it.depths.send)
        {
            let mut bytes = 0;
            while bytes < BATCH_BYTES
                && self.in_flight < depth
                && !self.queue.is_empty()
                && let Poll::Ready(piece) = self.cut(lane, out)?
            {
                (bytes, self.in_flight) = (bytes + piece.len(), self.in_flight + 1);
                counters.copied_bytes.add(piece.staged());
                self.batch.push(Payload::Piece(piece));
            }
            let Some(open) = lane.open().filter(|_| bytes > 0) else {
                break;
            };
            counters.sends.add(self.batch.len());
            counters.doorbells.add(1);
            // Always signalled: the memory is the caller's, who may be waiting for it.
            let posted = open.queue.endpoint.post_sends(&mut self.batch, true);
            posted.map_err(Loss::fault)?;
        }
        if self.staged == 0 && self.queue.is_empty() && self.preparing.is_empty() {
            self.staging = Staging::None;
        }
        Ok(())
    }

    /// Takes the first piece out of the queue, unless it has to wait for a key or a staging slot.
    fn cut(&mut self, lane: &Lane, out: &mut Output) -> Poll<Result<Gather, Loss>> {
        let unsendable = || Loss::because("a piece cannot be sent from this device").lasting();
        let device = lane.device().ok_or_else(unsendable)?;
        let mut take_slot = || {
            ready!(self.staging.poll_ready(&lane.waker, device)).map_err(|_| unsendable())?;
            self.staging
                .take()
                .map_or(Poll::Pending, |slot| Poll::Ready(Ok(slot)))
        };
        let Some(Asked::Piece(id, range)) = self.queue.front() else {
            let filler = Gather::filler(ready!(take_slot())?);
            self.queue.pop_front();
            return Poll::Ready(Ok(filler));
        };
        let (id, segments) = (*id, device.limits.segments.map_or(1, |it| it.0));
        let transfer = self
            .transfers
            .get_mut(&id)
            .expect("a transfer outlasts its queued pieces");
        let layout = match &mut transfer.layout {
            Some(layout) => layout,
            none => none.insert(ready!(SourceLayout::poll(
                &transfer.source,
                device,
                &lane.waker
            ))),
        };
        let piece = match layout.cut(range.clone(), segments, &mut None) {
            Some(piece) => piece,
            None => {
                let slot = &mut Some(ready!(take_slot())?);
                layout
                    .cut(range.clone(), segments, slot)
                    .ok_or_else(unsendable)?
            }
        };
        self.queue.pop_front();
        transfer.queued -= 1;
        if transfer.phase == Phase::Over && transfer.queued == 0 {
            self.end(id, None, out);
        }
        Poll::Ready(Ok(piece))
    }

    pub(super) fn has_bytes_to_write(&self) -> bool {
        !self.in_frames.is_empty()
    }

    /// Writes one BYTES frame. Returns false if there is none to write, or no room.
    pub(super) fn write_bytes(&mut self, sink: &mut impl FrameSink) -> bool {
        while let Some(&id) = self.in_frames.front() {
            let transfer = self.transfers.get_mut(&id);
            let Some(transfer) = transfer.filter(|it| it.phase == Phase::Offered) else {
                self.in_frames.pop_front();
                continue;
            };
            let position = transfer.written.position;
            let left = transfer.asked - position;
            let Some(space) = sink.reserve(4 + left.min(MIN_BYTES_FRAME)) else {
                return false;
            };
            let len = left.min(space.len() - 4);
            space[..4].copy_from_slice(&id.to_le_bytes());
            (transfer.source).read(&mut transfer.written, position, &mut space[4..4 + len]);
            sink.commit(kind::BYTES, 4 + len);
            transfer.has_moved = true;
            self.in_frames.pop_front();
            self.in_frames.extend((len < left).then_some(id));
            return true;
        }
        false
    }
}

#[cold]
fn unlawful(id: u32, offset: u64, len: usize) -> Error {
    Error::protocol(format_args!(
        "it asked for {len} B at {offset} that transfer {id} does not have for it"
    ))
}
