//! Outgoing transfers: preparing each, and sending the ranges that the receiver asks for.
//!
//! A sender keeps a transfer's source until the receiver says that it has all of it or wants no more, so
//! it can send any range again. It keeps no count of what has arrived.

mod fetch;
mod frames;
mod outgoing;
mod outlet;
mod staging;

use std::{
    collections::{BTreeSet, VecDeque},
    mem,
    task::Poll,
};

use tokio::time::Instant;

use self::{
    frames::InFrames,
    outgoing::{Outgoing, Phase, Route},
    outlet::Outlet,
    staging::Staging,
};
use super::{
    Fault, SendOutcome, TransferEvent, earlier,
    event::Output,
    invalid,
    lane::{Loss, MAX_DEPTH},
    lanes::Lanes,
    recall::GRACE,
};
use crate::{
    Error,
    fabric::Payload,
    id_map::IdMap,
    memory::Source,
    stats::Counters,
    wire::transfer::{FILLER, Offer, Sizes, TransferFrame},
};

#[derive(Default)]
pub(super) struct Sends {
    transfers: IdMap<u32, Outgoing>,
    /// Those that wait for a registration, each with the tag that it may fill.
    preparing: Vec<(u32, Option<u32>)>,
    /// By rail, for each that may have been asked to send any.
    outlets: Vec<Outlet>,
    /// The tag and sizes of early receives, which come behind all of the first rail's queue.
    early: Option<(u32, Sizes)>,
    frames: InFrames,
    /// When to stop waiting for the answer to each WITHDRAW.
    withdrawals: VecDeque<(Instant, u32)>,
    /// Those for which that time has passed. Only their ids are kept.
    pub(super) unanswered: BTreeSet<u32>,
    /// How many transfers were offered with bytes to stage.
    staged: usize,
    /// Until some source has been device memory, no piece has to be fetched.
    has_had_device: bool,
    batch: Vec<Payload>,
}

impl Sends {
    pub(super) fn begin(
        &mut self,
        id: u32,
        source: Source,
        tag: Option<u32>,
        lanes: &mut Lanes,
        out: &mut Output,
    ) -> Result<(), Error> {
        if self.transfers.contains_key(&id) || self.unanswered.contains(&id) {
            return Err(invalid(id, "is already being sent"));
        }
        self.has_had_device |= source.as_device().is_some();
        self.transfers.insert(id, Outgoing::new(source));
        self.prepare(id, tag, lanes, out);
        Ok(())
    }

    /// A registration may have ended, or a lane changed.
    pub(super) fn unblock(&mut self, lanes: &mut Lanes, out: &mut Output) {
        for (id, tag) in mem::take(&mut self.preparing) {
            self.prepare(id, tag, lanes, out);
        }
    }

    #[inline]
    fn add_outlets(&mut self, lanes: &Lanes) {
        if self.outlets.len() < lanes.count() {
            self.outlets.resize_with(lanes.count(), Outlet::default);
        }
    }

    fn prepare(&mut self, id: u32, tag: Option<u32>, lanes: &mut Lanes, out: &mut Output) {
        self.add_outlets(lanes);
        let Some(transfer) = self.transfers.get_mut(&id) else {
            return;
        };
        let Poll::Ready(copied) = transfer.prepare(lanes, &mut self.outlets) else {
            return self.preparing.push((id, tag));
        };
        transfer.phase = Phase::Offered;
        self.staged += usize::from(transfer.is_staged);
        let mut offer = Offer {
            id,
            len: transfer.source.len() as u64,
            largest_piece: transfer.largest[0] as u32,
            early: (0, 0),
            largest_padded: transfer.largest[1] as u32,
            far: transfer.far,
        };
        if let Some((tag, sizes)) = self.early.take_if(|(own, _)| Some(*own) == tag) {
            let (outlet, mut fits) = (&mut self.outlets[0], true);
            for size in sizes {
                let start = transfer.asked;
                let len = (size as usize).min(transfer.source.len() - start);
                fits &= (FILLER + 1..=transfer.largest[0]).contains(&len);
                if fits {
                    (transfer.route, transfer.asked) = (Route::Early, start + len);
                    transfer.on_queued(0, 1, outlet.push(id, start..start + len, false));
                } else {
                    outlet.push_filler();
                }
            }
            offer.early = (tag, transfer.asked as u32);
        }
        out.event(TransferEvent::Prepared { offer, copied });
    }

    pub(super) fn on_ready(
        &mut self,
        rail: usize,
        (id, offset): (u32, u64),
        (sizes, is_padded): (&[u32], bool),
        lanes: &mut Lanes,
    ) -> Result<(), Fault> {
        self.make_way(rail, sizes.len(), lanes)?;
        if self.unanswered.contains(&id) {
            let why = "the peer has posted receives for a transfer that is gone";
            return Err(Fault::Lane(rail, Loss::because(why)));
        }
        let len = sizes.iter().map(|size| *size as usize).sum();
        let fits = |it: &&mut Outgoing| {
            let largest = it.largest[usize::from(is_padded)];
            sizes.iter().all(|size| *size as usize <= largest)
        };
        let transfer = self.transfers.get_mut(&id).filter(fits);
        let transfer = transfer.ok_or_else(|| unlawful(id, offset, len))?;
        let range = transfer.ask(offset, len, Route::Lanes);
        let (mut start, mut last) = (range.ok_or_else(|| unlawful(id, offset, len))?.start, 0);
        for size in sizes {
            let end = start + *size as usize;
            last = self.outlets[rail].push(id, mem::replace(&mut start, end)..end, is_padded);
        }
        transfer.on_queued(rail, sizes.len(), last);
        Ok(())
    }

    /// A READY has come for a lane that is gone. The next may be for another rail, and leave its range out.
    #[cold]
    pub(super) fn on_stale_ready(&mut self, id: u32) {
        (self.transfers.get_mut(&id).into_iter()).for_each(|it| it.is_disordered = true);
    }

    pub(super) fn on_early(
        &mut self,
        tag: u32,
        sizes: Sizes,
        lanes: &mut Lanes,
    ) -> Result<(), Error> {
        self.make_way(0, sizes.len(), lanes)?;
        self.early = Some((tag, sizes));
        Ok(())
    }

    pub(super) fn on_forget(&mut self, tag: u32) {
        if self.early.as_ref().is_some_and(|(own, _)| *own == tag) {
            self.use_up_early_receives();
        }
    }

    /// The peer has posted `count` more receives on a rail, which early ones must not hold up.
    fn make_way(&mut self, rail: usize, count: usize, lanes: &mut Lanes) -> Result<(), Error> {
        self.add_outlets(lanes);
        if rail == 0 {
            self.use_up_early_receives();
        }
        if self.outlets[rail].queue.len() + count > MAX_DEPTH {
            return Err(Error::protocol(
                "it asked for more pieces than it can have receives for",
            ));
        }
        let lane = lanes.get(rail);
        if lane.open().is_none() {
            lane.want();
            lane.wait();
        }
        Ok(())
    }

    fn use_up_early_receives(&mut self) {
        for _ in self.early.take().into_iter().flat_map(|(_, sizes)| sizes) {
            self.outlets[0].push_filler();
        }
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
            for (outlet, last) in self.outlets.iter_mut().zip(&transfer.last_pieces) {
                outlet.recalls.on_ended(*last);
            }
            self.frames.forget(id);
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
                self.frames.forget(id);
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

    /// Whether any piece is queued or on its way.
    #[inline]
    pub(super) fn has_pieces(&self) -> bool {
        self.outlets.iter().any(|it| !it.recalls.is_idle())
    }

    #[inline]
    pub(super) fn next_timeout(&self) -> Option<Instant> {
        let withdrawal = self.withdrawals.front().map(|(at, _)| *at);
        let recalls = self.outlets.iter().map(|it| it.recalls.next_due());
        recalls.fold(withdrawal, earlier)
    }

    /// Lets go of what the peer has been too slow to let go of, and adds the lanes whose end that takes.
    pub(super) fn on_timeout(
        &mut self,
        now: Instant,
        losses: &mut Vec<(usize, Loss)>,
        out: &mut Output,
    ) {
        let mut stuck = 0u32;
        while let Some((_, id)) = self.withdrawals.pop_front_if(|(at, _)| *at <= now) {
            if let Some(transfer) = self
                .transfers
                .get(&id)
                .filter(|it| it.phase == Phase::Withdrawn)
            {
                for (rail, last) in transfer.last_pieces.iter().enumerate() {
                    stuck |= u32::from(self.outlets[rail].recalls.is_outstanding(*last)) << rail;
                }
                self.unanswered.insert(id);
                self.end(id, Some(SendOutcome::Withdrawn), out);
            }
        }
        for (rail, outlet) in self.outlets.iter().enumerate() {
            if stuck >> rail & 1 != 0 || outlet.recalls.next_due().is_some_and(|at| at <= now) {
                losses.push((
                    rail,
                    Loss::because("it holds the source of a transfer that has ended"),
                ));
            }
        }
    }

    /// With `is_detached`, the cards may change too.
    pub(super) fn on_lanes_lost(&mut self, rails: u32, is_detached: bool) {
        self.early.take_if(|_| rails & 1 != 0);
        self.batch.clear();
        let outlets = self.outlets.iter_mut().enumerate();
        let lost = outlets.filter(|(rail, _)| rails >> rail & 1 != 0);
        for asked in lost.flat_map(|(_, outlet)| outlet.on_lane_lost()) {
            (self.transfers.get_mut(&asked.id).into_iter()).for_each(|it| it.queued -= 1);
        }
        self.transfers.retain(|_, transfer| {
            transfer.layout.take_if(|_| is_detached);
            transfer.has_moved |= is_detached;
            transfer.is_disordered = true;
            let stays = transfer.phase != Phase::Over || transfer.queued > 0;
            self.staged -= usize::from(!stays && transfer.is_staged);
            stays
        });
    }

    pub(super) fn want_lane(&self) -> bool {
        self.transfers.values().any(|it| it.largest[0] > 0)
    }

    /// Posts the queued pieces that there is room for, and fetches device memory for frames.
    #[inline]
    pub(super) fn post(
        &mut self,
        lanes: &mut Lanes,
        counters: &Counters,
        out: &mut Output,
    ) -> Result<(), (usize, Loss)> {
        if self.frames.has_fetches() {
            self.fetch_chunks(lanes.waker(), out);
        }
        for rail in 0..self.outlets.len() {
            if !self.outlets[rail].queue.is_empty()
                && let Some((open, waker)) = lanes.get(rail).open_with_waker()
            {
                (self.post_on((rail, open), waker, counters, out)).map_err(|loss| (rail, loss))?;
            }
            let outlet = &mut self.outlets[rail];
            if !matches!(outlet.staging, Staging::None)
                && self.staged == 0
                && outlet.queue.is_empty()
                && self.preparing.is_empty()
            {
                outlet.staging = Staging::None;
            }
        }
        Ok(())
    }
}

#[cold]
fn unlawful(id: u32, offset: u64, len: usize) -> Error {
    Error::protocol(format_args!(
        "it asked for {len} B at {offset} that transfer {id} does not have for it"
    ))
}
