//! Incoming transfers: choosing a route for each, asking for its bytes, and counting those that land.
//!
//! A transfer is on one route at a time, and changes it only when all that it asked for has landed or
//! its lane is destroyed. So the bytes that have landed are always a prefix, and no card is writing to a
//! target when frames are copied into it.

use std::{
    collections::{BTreeSet, VecDeque},
    hash::{Hash, Hasher},
    mem,
    sync::Arc,
    task::{Poll, ready},
};

use super::{
    Accept, TransferEvent, WINDOW,
    early::Early,
    event::Output,
    invalid,
    lane::{Availability, Lane, Loss, Open},
    recall::Recalls,
};
use crate::{
    Error,
    id_map::IdMap,
    memory::{
        Target,
        copy_reason::CopyReason,
        layout::{Scatter, TargetLayout},
    },
    wire::transfer::{MAX_LISTED, Offer, Sizes, TransferFrame},
};

/// What a transfer asks for in its turn.
const QUANTUM: usize = 1 << 20;
/// The most early receives, which each have to be used up if nothing comes.
const EARLY_PIECES: usize = 16;
/// Any card gathers this much from pages of 16 KiB.
const FIRST_GUESS: usize = 64 << 10;

/// A target is known by its transfer's id, and until it has one by its tag.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Name {
    Id(u32),
    Tag(u32),
}

impl Hash for Name {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let (Self::Id(number) | Self::Tag(number)) = self;
        number.hash(state);
    }
}

#[derive(Default)]
pub(super) struct Receives {
    transfers: IdMap<Name, Incoming>,
    /// Those that wait for the lane, a registration, or their target.
    blocked: VecDeque<u32>,
    /// Those that have receives to post. They take turns.
    posting: VecDeque<u32>,
    /// The receives on the lane, in the order in which they will be filled.
    posted: VecDeque<Posted>,
    posted_bytes: usize,
    pub(super) recalls: Recalls,
    /// The largest piece of the last offer, to which early receives are cut.
    last_largest: Option<usize>,
    batch: Vec<Scatter>,
}

struct Posted {
    /// `None` once its transfer has been given up.
    owner: Option<Name>,
    size: usize,
    is_early: bool,
}

struct Incoming {
    target: Arc<Target>,
    /// While it is on the lane.
    layout: Option<TargetLayout>,
    len: usize,
    largest_piece: usize,
    asked: usize,
    landed: usize,
    route: Route,
    /// Its receives on the lane, and the number of the last that it ever had there.
    posted: usize,
    last_piece: u64,
    early: Option<Early>,
    accept: Accept,
    has_begun: bool,
    is_copied: bool,
    /// The epoch in which its target could not be registered. It is tried again on the next lane.
    refused_in: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    None,
    Lane,
    Frames,
}

impl Incoming {
    fn new(target: Target) -> Self {
        Self {
            len: target.capacity(),
            target: Arc::new(target),
            layout: None,
            largest_piece: 0,
            asked: 0,
            landed: 0,
            route: Route::None,
            posted: 0,
            last_piece: 0,
            early: None,
            accept: Accept::Anyhow,
            has_begun: false,
            is_copied: false,
            refused_in: None,
        }
    }

    /// Lays the rest of its target out for the lane, or says why it cannot go there.
    fn poll_lane(&mut self, lane: &mut Lane) -> Poll<Result<(), CopyReason>> {
        if self.largest_piece == 0 {
            lane.try_again();
            let reason = lane
                .device()
                .map_or(CopyReason::NoQueuePair, |_| CopyReason::Peer);
            return Poll::Ready(Err(reason));
        }
        match lane.want() {
            Availability::Open if self.refused_in != Some(lane.epoch) => {}
            Availability::Pending if self.route != Route::Frames => {
                lane.wait();
                return Poll::Pending;
            }
            _ => return Poll::Ready(Err(CopyReason::NoQueuePair)),
        }
        let (device, notice) = lane.parts().ok_or(CopyReason::NoQueuePair)?;
        let rest = self.landed..self.len;
        let layout = ready!(TargetLayout::poll(
            &mut self.target,
            rest,
            device,
            &lane.waker,
            notice
        ));
        self.layout = Some(layout.inspect_err(|_| self.refused_in = Some(lane.epoch))?);
        Poll::Ready(Ok(()))
    }

    /// Asks for a window of bytes in frames, less what is on its way.
    fn ask_for_frames(&mut self, id: u32, out: &mut Output) {
        let (offset, end) = (self.asked as u64, self.len.min(self.landed + WINDOW));
        let len = (end - mem::replace(&mut self.asked, end)) as u32;
        (self.route, self.has_begun) = (Route::Frames, true);
        out.send(TransferFrame::Ask { id, offset, len });
    }

    fn count_early_pieces(&mut self) -> Result<(), Error> {
        if let Some(early) = &self.early {
            self.landed = early.landed()?;
        }
        Ok(())
    }
}

impl Receives {
    /// Takes an offer into `target`, or with none into the one that was expecting it.
    pub(super) fn accept(
        &mut self,
        offer: Offer,
        target: Option<Target>,
        accept: Accept,
        lane: &mut Lane,
        out: &mut Output,
    ) -> Result<(), Error> {
        let (id, len) = (offer.id, offer.size());
        if self.transfers.contains_key(&Name::Id(id)) {
            return Err(invalid(id, "is already being received"));
        }
        let mut transfer = match target {
            Some(target) if target.capacity() < len => {
                return Err(invalid(id, "does not fit its target"));
            }
            Some(target) => Incoming::new(target),
            None => self.bind(&offer)?,
        };
        (transfer.len, transfer.accept) = (len, accept);
        transfer.largest_piece = offer.largest_piece as usize;
        if transfer.largest_piece > 0 {
            self.last_largest = Some(transfer.largest_piece);
        }
        let goes_on = transfer.route == Route::Lane && transfer.asked < len;
        self.transfers.insert(Name::Id(id), transfer);
        match goes_on {
            true => enlist(&mut self.posting, id, &self.transfers),
            false => self.step(id, lane, out),
        }
        Ok(())
    }

    /// Makes the target that was expecting `offer` its transfer's.
    fn bind(&mut self, offer: &Offer) -> Result<Incoming, Error> {
        let (name, early_len) = (Name::Tag(offer.early.0), offer.early.1 as usize);
        let unlawful =
            || Error::protocol("it offered a transfer into receives that were not posted for it");
        let mut transfer = self.transfers.remove(&name).ok_or_else(unlawful)?;
        if early_len > transfer.asked || offer.size() > transfer.len {
            return Err(unlawful());
        }
        rename(&mut self.posted, name, Some(Name::Id(offer.id)));
        transfer
            .early
            .iter_mut()
            .for_each(|early| early.bind(early_len));
        transfer.count_early_pieces()?;
        // Fillers land where later bytes belong, so those must not be on their way beside them.
        if early_len < transfer.asked {
            transfer.route = Route::None;
        }
        Ok(transfer)
    }

    /// Posts receives for the start of a transfer that has yet to be offered. If they would wait behind
    /// others, they would gain nothing, and the target is dropped.
    pub(super) fn expect(
        &mut self,
        tag: u32,
        target: Target,
        lane: &mut Lane,
        out: &mut Output,
    ) -> Result<(), Loss> {
        let (name, mut transfer) = (Name::Tag(tag), Incoming::new(target));
        transfer.largest_piece = self.last_largest.unwrap_or(FIRST_GUESS);
        let is_clear = self.posted.is_empty() && self.posting.is_empty();
        if !is_clear
            || transfer.len == 0
            || self.transfers.contains_key(&name)
            || lane.want() != Availability::Open
            || transfer.poll_lane(lane) != Poll::Ready(Ok(()))
        {
            return Ok(());
        }
        transfer.route = Route::Lane;
        self.transfers.insert(name, transfer);
        let number = lane.number;
        // Only a later READY has them used up, so they must leave room for its receives.
        if let Some(open) = lane.open()
            && let Some((_, sizes, _)) =
                self.cut(name, EARLY_PIECES.min(open.depths.receive / 2), open)
        {
            (self.transfers.get_mut(&name))
                .into_iter()
                .for_each(|it| it.early = Some(Early::new(&sizes)));
            out.send(TransferFrame::Early {
                lane: number,
                tag,
                sizes,
            });
            open.queue
                .endpoint
                .post_pieces(&mut self.batch)
                .map_err(Loss::fault)?;
        }
        Ok(())
    }

    /// Gives a target up. Its receives stay posted, and keep it until they are filled or recalled.
    /// Returns whether it had any.
    pub(super) fn remove(&mut self, name: Name) -> bool {
        let transfer = self.transfers.remove(&name).filter(|it| it.posted > 0);
        transfer
            .inspect(|transfer| {
                rename(&mut self.posted, name, None);
                self.recalls.on_ended(transfer.last_piece);
            })
            .is_some()
    }

    /// A registration may have ended, or the lane changed.
    pub(super) fn unblock(&mut self, lane: &mut Lane, out: &mut Output) {
        for id in mem::take(&mut self.blocked) {
            self.step(id, lane, out);
        }
    }

    /// Finishes a transfer or finds it a route, unless it is under way on one.
    fn step(&mut self, id: u32, lane: &mut Lane, out: &mut Output) {
        let Some(transfer) = self.transfers.get_mut(&Name::Id(id)) else {
            return;
        };
        let is_whole = transfer.landed == transfer.len;
        if transfer.posted > 0 || transfer.route == Route::Lane && !is_whole {
            return;
        } else if transfer.route == Route::Frames && transfer.landed < transfer.asked {
            // To go back to the lane, it first lets its frames run out.
            let may_return = transfer.largest_piece > 0
                && transfer.refused_in != Some(lane.epoch)
                && lane.want() == Availability::Open;
            if !may_return && transfer.asked < transfer.len.min(transfer.landed + WINDOW / 2) {
                transfer.ask_for_frames(id, out);
            }
            return;
        }
        (transfer.layout, transfer.early, transfer.asked) = (None, None, transfer.landed);
        let found = match Arc::get_mut(&mut transfer.target) {
            None => Poll::Pending,
            Some(_) if is_whole => return self.finish(id, out),
            Some(_) => transfer.poll_lane(lane),
        };
        match found {
            Poll::Pending => enlist(&mut self.blocked, id, &self.transfers),
            Poll::Ready(Ok(())) => {
                transfer.route = Route::Lane;
                enlist(&mut self.posting, id, &self.transfers);
            }
            Poll::Ready(Err(reason))
                if transfer.accept == Accept::InPlace && !transfer.has_begun =>
            {
                self.remove(Name::Id(id));
                out.send(TransferFrame::Decline { id });
                out.event(TransferEvent::Received {
                    id,
                    outcome: Err(reason),
                });
            }
            Poll::Ready(Err(reason)) => {
                if !mem::replace(&mut transfer.is_copied, true) {
                    let reason = if transfer.has_begun {
                        CopyReason::Resumed
                    } else {
                        reason
                    };
                    out.event(TransferEvent::ReceivingInFrames { id, reason });
                }
                transfer.ask_for_frames(id, out);
            }
        }
    }

    fn finish(&mut self, id: u32, out: &mut Output) {
        if let Some(transfer) = self.transfers.remove(&Name::Id(id))
            && let Some(target) = Arc::into_inner(transfer.target)
        {
            let outcome = Ok(target.finish(transfer.len));
            out.send(TransferFrame::Done { id });
            out.event(TransferEvent::Received { id, outcome });
        }
    }

    /// Posts the receives that there is room for, and queues their READYs.
    pub(super) fn post(&mut self, lane: &mut Lane, out: &mut Output) -> Result<(), Loss> {
        let number = lane.number;
        let Some(open) = lane.open().filter(|_| !self.posting.is_empty()) else {
            return Ok(());
        };
        let depth = open.depths.receive;
        // Waiting for room for several pieces saves a READY for each.
        while self.posted.len() + depth.div_ceil(8) <= depth
            && self.posted_bytes + QUANTUM <= WINDOW
            && let Some(id) = self.posting.pop_front()
        {
            if let Some((offset, sizes, has_more)) = self.cut(Name::Id(id), MAX_LISTED, open) {
                out.send(TransferFrame::Ready {
                    lane: number,
                    id,
                    offset,
                    sizes,
                });
                self.posting.extend(has_more.then_some(id));
            }
        }
        match self.batch.is_empty() {
            true => Ok(()),
            false => open
                .queue
                .endpoint
                .post_pieces(&mut self.batch)
                .map_err(Loss::fault),
        }
    }

    /// Adds one turn's pieces to the batch, but no more than `most`. Returns where they begin, their
    /// sizes, and whether the transfer has more.
    fn cut(&mut self, name: Name, most: usize, open: &Open) -> Option<(u64, Sizes, bool)> {
        let transfer = self.transfers.get_mut(&name)?;
        let layout = transfer
            .layout
            .as_mut()
            .filter(|_| transfer.route == Route::Lane)?;
        let segments = open.depths.segments.map_or(1, |it| it.1);
        let most = most.min(open.depths.receive - self.posted.len());
        let (offset, mut sizes) = (transfer.asked, Sizes::new());
        while transfer.asked < transfer.len.min(offset + QUANTUM) && sizes.len() < most {
            let piece = layout.cut(
                transfer.largest_piece.min(transfer.len - transfer.asked),
                segments,
            );
            let size = piece.len();
            self.batch.push(piece);
            sizes.push(size as u32);
            self.posted.push_back(Posted {
                owner: Some(name),
                size,
                is_early: matches!(name, Name::Tag(_)),
            });
            (transfer.asked, transfer.last_piece) = (transfer.asked + size, self.recalls.issue());
        }
        self.posted_bytes += transfer.asked - offset;
        (transfer.posted, transfer.has_begun) = (transfer.posted + sizes.len(), true);
        (!sizes.is_empty()).then_some((offset as u64, sizes, transfer.asked < transfer.len))
    }

    /// The oldest receive has been given `len` bytes. Returns how many are data, and not a filler.
    pub(super) fn on_landed(
        &mut self,
        len: usize,
        lane: &mut Lane,
        out: &mut Output,
    ) -> Result<usize, Error> {
        let Posted {
            owner,
            size,
            is_early,
        } = self.posted.pop_front().expect("each receive is listed");
        self.posted_bytes -= size;
        self.recalls.on_completed();
        if len != size && !is_early {
            return Err(super::wrong_size(len, size));
        }
        let data = if is_early && len == 1 { 0 } else { len };
        let Some(transfer) = owner.and_then(|name| self.transfers.get_mut(&name)) else {
            return Ok(data);
        };
        transfer.posted -= 1;
        match transfer.early.as_mut().filter(|_| is_early) {
            Some(early) => {
                early.on_arrived(len);
                transfer.count_early_pieces()?;
            }
            None => transfer.landed += len,
        }
        if let (Some(Name::Id(id)), 0) = (owner, transfer.posted) {
            self.step(id, lane, out);
        }
        Ok(data)
    }

    /// Bytes of a transfer that was declined may still be arriving, and are ignored.
    pub(super) fn on_bytes(
        &mut self,
        id: u32,
        data: &[u8],
        lane: &mut Lane,
        out: &mut Output,
    ) -> Result<(), Error> {
        let Some(transfer) = self.transfers.get_mut(&Name::Id(id)) else {
            return Ok(());
        };
        let is_due =
            transfer.route == Route::Frames && transfer.landed + data.len() <= transfer.asked;
        let target = Arc::get_mut(&mut transfer.target).filter(|_| is_due && !data.is_empty());
        let target =
            target.ok_or_else(|| Error::protocol("it sent bytes that were not asked for"))?;
        target.write(transfer.landed, data);
        transfer.landed += data.len();
        self.step(id, lane, out);
        Ok(())
    }

    pub(super) fn has_posted(&self) -> bool {
        !self.posted.is_empty()
    }

    /// Each transfer that was on the lane goes on from what has landed, once it has its target back.
    pub(super) fn on_lane_lost(&mut self) {
        self.posting.clear();
        self.posted.clear();
        self.batch.clear();
        self.posted_bytes = 0;
        self.recalls.on_lane_lost();
        self.blocked.clear();
        for (name, transfer) in self.transfers.iter_mut() {
            (transfer.layout, transfer.posted) = (None, 0);
            if transfer.route == Route::Lane {
                transfer.route = Route::None;
            }
            if let Name::Id(id) = name {
                self.blocked.push_back(*id);
            }
        }
    }
}

fn rename(posted: &mut VecDeque<Posted>, old: Name, new: Option<Name>) {
    let own = posted.iter_mut().filter(|it| it.owner == Some(old));
    own.for_each(|it| it.owner = new);
}

/// Transfers that were given up stay in a list until their turn, and must not pile up there.
fn enlist(list: &mut VecDeque<u32>, id: u32, transfers: &IdMap<Name, Incoming>) {
    if list.len() > 2 * transfers.len() + 64 {
        let mut seen = BTreeSet::new();
        list.retain(|id| transfers.contains_key(&Name::Id(*id)) && seen.insert(*id));
    }
    list.push_back(id);
}
