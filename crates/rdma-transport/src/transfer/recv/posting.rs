//! Posting receives: which transfer has the next turn, and on which rail.

use std::task::Poll;

use tokio::time::Instant;

use super::{
    Name, Receives,
    early::Early,
    incoming::{Incoming, Route, Way},
    inlet::Inlet,
};
use crate::{
    memory::{Target, copy_reason::CopyReason},
    transfer::{
        WINDOW,
        event::Output,
        lane::{Availability, Loss},
        lanes::{Lanes, each},
    },
    wire::transfer::{MAX_LISTED, TransferFrame},
};

/// The most early receives, which each have to be used up if nothing comes.
const EARLY_PIECES: usize = 16;
/// Any card gathers this much from pages of 16 KiB.
const FIRST_GUESS: usize = 64 << 10;
/// One turn looks at no more transfers than this that can use none of the rails with room.
const MAX_MISSES: usize = 16;

impl Receives {
    /// Posts receives on the first rail for the start of a transfer that has yet to be offered. If they would wait
    /// behind others, they would gain nothing, and the target is dropped. So is device memory, which takes no filler.
    pub(in crate::transfer) fn expect(
        &mut self,
        tag: u32,
        target: Target,
        lanes: &mut Lanes,
        out: &mut Output,
    ) -> Result<(), Loss> {
        let (name, mut transfer) = (Name::Tag(tag), Incoming::new(target));
        transfer.largest_piece = self.last_largest.unwrap_or(FIRST_GUESS);
        if self.has_posted(u32::MAX)
            || !self.posting.is_empty()
            || transfer.len == 0
            || transfer.is_on_device()
            || self.transfers.contains_key(&name)
            || lanes.get(0).want() != Availability::Open
            || transfer.rails(lanes.usable_mask(), lanes) & 1 == 0
            || transfer.poll_lanes(lanes) != Poll::Ready(Ok(()))
        {
            return Ok(());
        }
        self.add_inlets(lanes);
        let (best, inlet) = (self.best_rate(lanes.usable_mask()), &mut self.inlets[0]);
        let quantum = inlet.pace.share(best).quantum;
        let Some(open) = lanes.usable(0) else {
            return Ok(());
        };
        let Poll::Ready(Ok(Way::InPlace(card, _))) = transfer.poll_way(open, lanes.waker()) else {
            return Ok(());
        };
        // Only a later READY has them used up, so they must leave room for its receives.
        let most = EARLY_PIECES.min(open.depths.receive / 2);
        let sizes = transfer.cut(name, (card, None), (quantum, most), (inlet, open));
        if sizes.is_empty() {
            return Ok(());
        }
        (transfer.route, transfer.early) = (Route::Lanes, Some(Early::new(&sizes)));
        self.transfers.insert(name, transfer);
        let lane = lanes.get(0);
        out.send(TransferFrame::Early {
            lane: lane.id.number,
            tag,
            sizes,
        });
        lane.open().map_or(Ok(()), |open| inlet.post(open))
    }

    #[inline]
    fn add_inlets(&mut self, lanes: &Lanes) {
        if self.inlets.len() < lanes.count() {
            self.inlets.resize_with(lanes.count(), Inlet::default);
        }
    }

    /// The rate of the fastest rail, if there are several.
    #[inline]
    fn best_rate(&self, usable: u32) -> Option<f32> {
        let rates = each(usable).filter_map(|rail| self.inlets[rail].pace.rate());
        (usable & usable.wrapping_sub(1) != 0).then(|| rates.fold(0.0, f32::max))
    }

    /// Posts the receives that there is room for, and queues their READYs. Adds the lanes that have refused any.
    #[inline]
    pub(in crate::transfer) fn post(
        &mut self,
        lanes: &mut Lanes,
        losses: &mut Vec<(usize, Loss)>,
        out: &mut Output,
    ) {
        if !self.copies.is_empty() {
            self.poll_copies(lanes, out);
        }
        if !self.posting.is_empty() {
            self.post_receives(lanes, losses, out);
        }
    }

    fn post_receives(
        &mut self,
        lanes: &mut Lanes,
        losses: &mut Vec<(usize, Loss)>,
        out: &mut Output,
    ) {
        self.add_inlets(lanes);
        let usable = lanes.usable_mask();
        let best = self.best_rate(usable);
        let has_room = |inlet: &Inlet, lanes: &Lanes, rail: usize| {
            let is_roomy = |open| inlet.has_room(open, inlet.pace.share(best));
            u32::from(lanes.usable(rail).is_some_and(is_roomy)) << rail
        };
        let mut roomy: u32 = each(usable)
            .map(|it| has_room(&self.inlets[it], lanes, it))
            .sum();
        let (mut misses, mut used) = (0, 0);
        while roomy != 0
            && misses < self.posting.len().min(MAX_MISSES)
            && let Some(id) = self.posting.pop_front()
        {
            match self.ask_on_a_rail(id, (usable, roomy), best, lanes, out) {
                Poll::Ready(Some(rail)) => {
                    roomy = roomy & !(1 << rail) | has_room(&self.inlets[rail], lanes, rail);
                    (misses, used) = (0, used | 1 << rail);
                }
                Poll::Ready(None) => {}
                Poll::Pending => {
                    self.posting.push_back(id);
                    misses += 1;
                }
            }
        }
        let now = (used != 0 && lanes.count() > 1).then(Instant::now);
        for rail in each(used) {
            let inlet = &mut self.inlets[rail];
            now.into_iter().for_each(|now| inlet.pace.on_posted(now));
            let posted = lanes.get(rail).open().map_or(Ok(()), |it| inlet.post(it));
            posted.unwrap_or_else(|loss| losses.push((rail, loss)));
        }
    }

    /// Gives a transfer one turn, on the rail that is least ahead among those that suit it and have room, and returns
    /// which that was. `None` if the transfer has left the lanes.
    #[inline]
    fn ask_on_a_rail(
        &mut self,
        id: u32,
        (usable, mut roomy): (u32, u32),
        best: Option<f32>,
        lanes: &mut Lanes,
        out: &mut Output,
    ) -> Poll<Option<usize>> {
        let (name, may_stage) = (Name::Id(id), self.bytes_being_copied() < WINDOW);
        let transfer = self.transfers.get_mut(&name);
        let Some(transfer) = transfer.filter(|it| it.route == Route::Lanes && it.asked < it.len)
        else {
            return Poll::Ready(None);
        };
        let mut refusal = CopyReason::RegistrationRefused;
        loop {
            let lead = |rail: &usize| {
                let window = self.inlets[*rail].pace.share(best).window;
                (
                    self.inlets[*rail].bytes as u64 * 1024 / window as u64,
                    usize::MAX - window,
                )
            };
            let rail = match transfer.rails(usable, lanes) {
                0 => break,
                rails if rails & roomy == 0 => return Poll::Pending,
                rails if rails.is_power_of_two() => each(rails).next(),
                rails => each(rails & roomy).min_by_key(lead),
            };
            let Some((rail, open)) = rail.and_then(|it| Some((it, lanes.usable(it)?))) else {
                return Poll::Pending;
            };
            let (offset, quantum) = (
                transfer.asked as u64,
                self.inlets[rail].pace.share(best).quantum,
            );
            let (place, mut is_padded) = ((&mut self.inlets[rail], open), false);
            let sizes = match transfer.poll_way(open, lanes.waker()) {
                Poll::Ready(Ok(Way::InPlace(card, padding))) => {
                    is_padded = padding.is_some();
                    Poll::Ready(Ok(transfer.cut(
                        name,
                        (card, padding),
                        (quantum, MAX_LISTED),
                        place,
                    )))
                }
                Poll::Ready(Ok(Way::Staged)) if may_stage => {
                    transfer.on_copied(id, CopyReason::DeviceMemory, out);
                    transfer.poll_staged(name, quantum, place, lanes.waker())
                }
                Poll::Ready(Err(reason)) => Poll::Ready(Err(reason)),
                Poll::Ready(Ok(Way::Staged)) | Poll::Pending => Poll::Pending,
            };
            match sizes {
                Poll::Ready(Ok(sizes)) => {
                    let lane = lanes.get(rail).id;
                    out.send(TransferFrame::Ready {
                        lane,
                        id,
                        offset,
                        is_padded,
                        sizes,
                    });
                    self.posting
                        .extend((transfer.asked < transfer.len).then_some(id));
                    return Poll::Ready(Some(rail));
                }
                Poll::Ready(Err(reason)) => {
                    (transfer.refused_on, refusal) = (transfer.refused_on | 1 << rail, reason)
                }
                Poll::Pending => roomy &= !(1 << rail),
            }
        }
        (transfer.route, transfer.refused_in) = (Route::None, Some(lanes.epoch));
        match transfer.has_begun {
            true => self.step(id, lanes, out),
            false => self.turn_to_frames(id, refusal, out),
        }
        Poll::Ready(None)
    }
}
