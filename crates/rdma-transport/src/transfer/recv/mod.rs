//! Incoming transfers: choosing a route for each, asking for its bytes, and counting those that land.
//!
//! A transfer is on one route at a time, and changes it only when all that it asked for has landed or
//! its lane is destroyed. Pieces on different rails land in any order, so after a loss it lets the others
//! land, and goes back to its first missing byte. So what it has is again a prefix, and no card is writing to a
//! target when frames are copied into it.

mod device;
mod early;
mod incoming;
mod inlet;
mod pace;
mod posting;

use std::{
    collections::{BTreeSet, VecDeque},
    hash::{Hash, Hasher},
    mem,
    sync::Arc,
    task::Poll,
};

use tokio::time::Instant;

use self::{
    incoming::{Incoming, Route},
    inlet::{Inlet, Kind, Posted},
};
use super::{
    Accept, TransferEvent, WINDOW, earlier,
    event::Output,
    invalid,
    lane::{Availability, Loss},
    lanes::{Lanes, each},
    wrong_size,
};
use crate::{
    Error,
    id_map::IdMap,
    memory::{Buffer, Target, copy_reason::CopyReason},
    stats::Counters,
    wire::transfer::{FILLER, Offer, PADDING, TransferFrame},
};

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
    /// Those that wait for a lane, a registration, or their target.
    blocked: VecDeque<u32>,
    /// Those that have receives to post. They take turns.
    posting: VecDeque<u32>,
    /// By rail, for each that has been asked to take any.
    inlets: Vec<Inlet>,
    copies: Vec<device::Copy>,
    /// The largest piece of the last offer, to which early receives are cut.
    last_largest: Option<usize>,
}

impl Receives {
    /// Takes an offer into `target`, or with none into the one that was expecting it.
    pub(super) fn accept(
        &mut self,
        offer: Offer,
        target: Option<Target>,
        accept: Accept,
        lanes: &mut Lanes,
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
        transfer.take_terms(&offer, accept);
        if transfer.largest_piece > 0 {
            self.last_largest = Some(transfer.largest_piece);
        }
        let goes_on = transfer.route == Route::Lanes && transfer.asked < len;
        self.transfers.insert(Name::Id(id), transfer);
        match goes_on {
            true => enlist(&mut self.posting, id, &self.transfers),
            false => self.step(id, lanes, out),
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
        self.inlets[0].rename(name, Some(Name::Id(offer.id)));
        if let Some(early) = &mut transfer.early {
            early.bind(early_len);
            early.check()?;
        }
        // Fillers land where later bytes belong, so those must not be on their way beside them.
        if early_len < transfer.asked {
            transfer.miss(early_len);
        }
        Ok(transfer)
    }

    /// Gives a target up. Its receives stay posted, and keep it until they are filled or recalled.
    /// Returns whether it had any.
    pub(super) fn remove(&mut self, name: Name) -> bool {
        let Some(transfer) = self.transfers.remove(&name) else {
            return false;
        };
        if transfer.posted > 0 {
            self.inlets.iter_mut().for_each(|it| it.rename(name, None));
        }
        if transfer.uncopied > 0 {
            self.copies.retain(|it| Name::Id(it.id) != name);
        }
        transfer.posted > 0
    }

    /// A registration may have ended, or a lane changed.
    pub(super) fn unblock(&mut self, lanes: &mut Lanes, out: &mut Output) {
        for id in mem::take(&mut self.blocked) {
            self.step(id, lanes, out);
        }
    }

    /// Finishes a transfer or finds it a route, unless it is under way on one.
    fn step(&mut self, id: u32, lanes: &mut Lanes, out: &mut Output) {
        let Some(transfer) = self
            .transfers
            .get_mut(&Name::Id(id))
            .filter(|it| it.posted == 0)
        else {
            return;
        };
        if transfer.route != Route::Frames {
            transfer.asked = transfer.gap.take().unwrap_or(transfer.asked);
            transfer.landed = transfer.asked;
        }
        let is_whole = transfer.landed == transfer.len;
        let is_under_way = transfer.landed < transfer.asked || transfer.uncopied > 0;
        if transfer.route == Route::Frames && is_under_way {
            // To go back to the lanes, it first lets its frames run out.
            let may_return = transfer.largest_piece > 0
                && transfer.refused_in != Some(lanes.epoch)
                && lanes.want() == Availability::Open;
            if !may_return && transfer.asked < transfer.window_end(WINDOW / 2) {
                transfer.ask_for_frames(id, out);
            }
            return;
        } else if is_under_way || transfer.route == Route::Lanes && !is_whole {
            return;
        }
        (transfer.layout, transfer.early) = (None, None);
        let found = match Arc::get_mut(&mut transfer.target) {
            None => Poll::Pending,
            Some(_) if is_whole => {
                return match transfer.begin_flush(id) {
                    Some(flush) => self.copies.push(flush),
                    None => self.finish(id, out),
                };
            }
            Some(_) => transfer.poll_lanes(lanes),
        };
        match found {
            Poll::Pending => enlist(&mut self.blocked, id, &self.transfers),
            Poll::Ready(Ok(())) => {
                transfer.route = Route::Lanes;
                enlist(&mut self.posting, id, &self.transfers);
            }
            Poll::Ready(Err(reason)) => self.turn_to_frames(id, reason, out),
        }
    }

    /// It has nothing under way.
    fn turn_to_frames(&mut self, id: u32, reason: CopyReason, out: &mut Output) {
        let Some(transfer) = self.transfers.get_mut(&Name::Id(id)) else {
            return;
        };
        if transfer.accept == Accept::InPlace && !transfer.has_begun {
            self.remove(Name::Id(id));
            out.send(TransferFrame::Decline { id });
            let outcome = Err(reason);
            return out.event(TransferEvent::Received { id, outcome });
        }
        let reason = if transfer.has_begun {
            CopyReason::Resumed
        } else {
            reason
        };
        transfer.layout = None;
        transfer.on_copied(id, reason, out);
        transfer.ask_for_frames(id, out);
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

    /// A rail's oldest receive has been given `len` bytes. Returns how many are the transfer's.
    #[inline]
    pub(super) fn on_landed(
        &mut self,
        (rail, len): (usize, usize),
        now: Option<Instant>,
        counters: &Counters,
        lanes: &mut Lanes,
        out: &mut Output,
    ) -> Result<usize, Error> {
        let inlet = &mut self.inlets[rail];
        let Posted {
            owner,
            offset,
            size,
            kind,
        } = inlet.pop();
        if let Some(now) = now {
            inlet.on_landed(len, matches!(kind, Kind::Early), now);
        }
        let data = match kind {
            Kind::Early if len == FILLER => 0,
            Kind::Early => len,
            Kind::Padded if len != PADDING + size => return Err(wrong_size(len, PADDING + size)),
            Kind::Plain | Kind::Staged(_) if len != size => return Err(wrong_size(len, size)),
            _ => size,
        };
        match kind {
            Kind::Staged(_) => counters.copied_bytes.add(data),
            _ => counters.direct_bytes.add(data),
        }
        let Some(transfer) = owner.and_then(|name| self.transfers.get_mut(&name)) else {
            return Ok(data);
        };
        transfer.posted -= 1;
        let is_last = transfer.posted == 0;
        match (kind, &mut transfer.early, owner) {
            (Kind::Early, Some(early), _) => {
                early.on_arrived(len);
                early.check()?;
            }
            (Kind::Staged(buffer), _, Some(Name::Id(id))) => {
                let buffer = Arc::into_inner(buffer).map(|it| Buffer::try_from(it.finish(size)));
                transfer.uncopied += size;
                self.begin_copy(
                    id,
                    offset,
                    buffer.and_then(Result::ok).expect("its piece is gone"),
                );
            }
            _ => {}
        }
        if let (Some(Name::Id(id)), true) = (owner, is_last) {
            self.step(id, lanes, out);
        }
        Ok(data)
    }

    /// Bytes of a transfer that was declined may still be arriving, and are ignored.
    pub(super) fn on_bytes(
        &mut self,
        id: u32,
        data: &[u8],
        lanes: &mut Lanes,
        out: &mut Output,
    ) -> Result<(), Error> {
        let Some(transfer) = self.transfers.get_mut(&Name::Id(id)) else {
            return Ok(());
        };
        let unasked = || Error::protocol("it sent bytes that were not asked for");
        if transfer.route != Route::Frames
            || !(1..=transfer.asked - transfer.landed).contains(&data.len())
        {
            return Err(unasked());
        } else if transfer.is_on_device() {
            (self.gather(id, data)).unwrap_or_else(|error| self.fail(id, error, out));
        } else {
            let target = Arc::get_mut(&mut transfer.target).ok_or_else(unasked)?;
            target.write(transfer.landed, data);
            transfer.landed += data.len();
        }
        self.step(id, lanes, out);
        Ok(())
    }

    /// On any of these rails.
    #[inline]
    pub(super) fn has_posted(&self, rails: u32) -> bool {
        let is_busy =
            |(rail, inlet): (usize, &Inlet)| rails >> rail & 1 != 0 && !inlet.posted.is_empty();
        self.inlets.iter().enumerate().any(is_busy)
    }

    #[inline]
    pub(super) fn next_timeout(&self) -> Option<Instant> {
        let own = |it: &Inlet| earlier(it.recalls.next_due(), it.pace.stalls_at());
        self.inlets.iter().map(own).fold(None, earlier)
    }

    /// Adds the lanes that have been too slow.
    pub(super) fn on_timeout(
        &mut self,
        now: Instant,
        lanes: &Lanes,
        losses: &mut Vec<(usize, Loss)>,
    ) {
        let has_passed = |at: Option<Instant>| at.is_some_and(|at| at <= now);
        let is_well = |rail: usize| {
            !self
                .inlets
                .get(rail)
                .is_some_and(|it| has_passed(it.pace.stalls_at()))
        };
        let has_another = each(lanes.usable_mask()).any(is_well);
        for (rail, inlet) in self.inlets.iter_mut().enumerate() {
            if has_passed(inlet.recalls.next_due()) {
                losses.push((
                    rail,
                    Loss::because("it holds the target of a transfer that has ended"),
                ));
            } else if has_passed(inlet.pace.stalls_at()) {
                inlet.pace.on_idle();
                inlet.pace.on_posted(now);
                let loss = || {
                    (
                        rail,
                        Loss::because("it has stood still, and other rails have not"),
                    )
                };
                losses.extend(has_another.then(loss));
            }
        }
    }

    /// Each transfer that was on the lanes goes on from its first missing byte, once it has its target back.
    pub(super) fn on_lanes_lost(&mut self, rails: u32) {
        let inlets = self.inlets.iter_mut().enumerate();
        let lost = inlets.filter(|(rail, _)| rails >> rail & 1 != 0);
        for posted in lost.flat_map(|(_, inlet)| inlet.on_lane_lost()) {
            if let Some(transfer) = posted.owner.and_then(|it| self.transfers.get_mut(&it)) {
                transfer.posted -= 1;
                transfer.miss(posted.offset);
            }
        }
        self.posting.clear();
        self.blocked.clear();
        for (name, transfer) in self.transfers.iter_mut() {
            transfer.layout = None;
            if transfer.route == Route::Lanes {
                transfer.route = Route::None;
            }
            if let Name::Id(id) = name {
                self.blocked.push_back(*id);
            }
        }
    }
}

/// Transfers that were given up stay in a list until their turn, and must not pile up there.
fn enlist(list: &mut VecDeque<u32>, id: u32, transfers: &IdMap<Name, Incoming>) {
    if list.len() > 2 * transfers.len() + 64 {
        let mut seen = BTreeSet::new();
        list.retain(|id| transfers.contains_key(&Name::Id(*id)) && seen.insert(*id));
    }
    list.push_back(id);
}
