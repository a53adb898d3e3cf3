//! A link's lanes: one beside its own queue pair, and one more for each further *rail*.
//!
//! A rail is a place for one lane after another, usually on another pair of cards. The server announces its
//! addresses. The client says how many rails it wants, is invited to each as to the first, and chooses the
//! cards for each lane as it dials. Sets of rails are masks, with a bit for each.

use std::{
    sync::Arc,
    task::{Context, Poll, Waker},
};

use tokio::time::Instant;

use super::{
    earlier,
    event::Output,
    lane::{Availability, Lane, Loss, Open, Opener, Opening},
};
use crate::{
    Error,
    memory::Device,
    stats::Counters,
    wire::{
        Token,
        packet::{kind, out_of_turn},
        transfer::{LaneId, Port, TransferFrame},
    },
};

/// One side's way to further rails.
pub(crate) trait RailSetup: Send {
    /// What there is to tell the peer: a server's addresses, or how many rails a client wants. It is polled
    /// ahead of the openings and leases that it has given out, so those need no waker for its changes.
    fn poll_news(&mut self, cx: &mut Context<'_>, counters: &Counters) -> Poll<TransferFrame>;

    /// Returns false on a server.
    fn on_addresses(&mut self, _ports: Vec<Port>) -> bool {
        false
    }

    fn opener(&self) -> Opener;

    /// Whether the user has named other cards than the link's own.
    fn avoids_first(&self) -> bool {
        false
    }
}

/// How a link comes by all of its lanes.
pub(crate) struct Supply {
    /// The link's own.
    pub(crate) device: Arc<Device>,
    pub(crate) opener: Opener,
    pub(crate) first: Opening,
    pub(crate) rails: Option<Box<dyn RailSetup>>,
}

pub(super) struct Lanes {
    /// Never empty. Those past `count` are a former link's, and stay for what they are still closing.
    all: Vec<Lane>,
    count: usize,
    /// On a client, how many further rails it has asked for.
    asked: usize,
    device: Option<Arc<Device>>,
    rails: Option<Box<dyn RailSetup>>,
    /// The most segments of a SEND that every lane so far has taken. One that is lost may come back in mid-transfer.
    send_segments: usize,
    /// How many lanes have been lost, over all of a session's links.
    pub(super) epoch: u64,
}

/// The rails in a mask.
#[inline]
pub(super) fn each(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let rail = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(rail)
    })
}

impl Lanes {
    pub(super) fn new() -> Self {
        Self {
            all: vec![Lane::new(0, Waker::noop().clone())],
            count: 1,
            asked: 0,
            device: None,
            rails: None,
            send_segments: usize::MAX,
            epoch: 0,
        }
    }

    pub(super) fn allow(&mut self, supply: Supply) {
        self.all[0].is_eager = supply.rails.is_some();
        self.all[0].allow(supply.opener, Some(supply.first));
        (self.device, self.rails) = (Some(supply.device), supply.rails);
    }

    /// A session has lost its link.
    pub(super) fn detach(&mut self) {
        for lane in &mut self.all {
            lane.dispose();
            lane.detach();
        }
        (self.count, self.asked, self.device, self.rails) = (1, 0, None, None);
        (self.send_segments, self.epoch) = (usize::MAX, self.epoch + 1);
    }

    /// Takes over from the unused lanes of a session's new link.
    pub(super) fn adopt(&mut self, mut new: Self) {
        self.all[0].adopt(new.all.swap_remove(0));
        (self.device, self.rails) = (new.device, new.rails);
    }

    pub(super) fn is_detached(&self) -> bool {
        self.all[0].is_detached()
    }

    #[inline]
    pub(super) fn count(&self) -> usize {
        self.count
    }

    /// Has [`Transfers::attend`](super::Transfers::attend) called.
    #[inline]
    pub(super) fn waker(&self) -> &Waker {
        &self.all[0].waker
    }

    pub(super) fn set_waker(&mut self, waker: &Waker) {
        self.all
            .iter_mut()
            .for_each(|it| it.waker.clone_from(waker));
    }

    #[inline]
    pub(super) fn get(&mut self, rail: usize) -> &mut Lane {
        &mut self.all[rail]
    }

    #[inline]
    pub(super) fn usable(&self, rail: usize) -> Option<&Open> {
        self.all[rail].usable()
    }

    /// The rails whose lanes may be given new pieces.
    #[inline]
    pub(super) fn usable_mask(&self) -> u32 {
        match self.count {
            1 => self.all[0].usable().is_some().into(),
            _ => self.mask_of(|_| true),
        }
    }

    fn mask_of(&self, holds: impl Fn(&Open) -> bool) -> u32 {
        let bit = |(rail, lane): (_, &Lane)| u32::from(lane.usable().is_some_and(&holds)) << rail;
        self.all.iter().enumerate().map(bit).sum()
    }

    /// The rails to avoid for memory on `node`, which is asked for only if there is a choice.
    #[inline]
    pub(super) fn far_from(&self, node: impl FnOnce() -> Option<u32>) -> u32 {
        let Some(rails) = &self.rails else {
            return 0;
        };
        let has_nodes = self.mask_of(|it| it.device.limits.numa_node.is_some()) != 0;
        let is_far =
            |node| self.mask_of(|it| it.device.limits.numa_node.is_some_and(|it| it != node));
        has_nodes.then(node).flatten().map_or(0, is_far) | u32::from(rails.avoids_first())
    }

    /// The card to lay a transfer out for, with its rail: one of `mask`, or else any, or the link's own.
    #[inline]
    pub(super) fn device(&self, mask: u32) -> Option<(usize, &Arc<Device>)> {
        if let Some(first) = self.usable(0).filter(|_| mask & 1 != 0) {
            return Some((0, &first.device));
        }
        let usable = self.usable_mask();
        match each(usable & mask).chain(each(usable)).next() {
            Some(rail) => Some((rail, &self.usable(rail)?.device)),
            None => Some((
                0,
                self.device.as_ref().filter(|_| self.all[0].has_opener())?,
            )),
        }
    }

    /// The most segments of a SEND, on any lane.
    pub(super) fn send_segments(&self, first: &Device) -> usize {
        (first.limits.segments).map_or(1, |it| it.0.min(self.send_segments))
    }

    /// Begins to open the first, if that can be tried.
    #[inline]
    pub(super) fn want(&mut self) -> Availability {
        match self.all[0].want() {
            _ if self.count > 1 && self.usable_mask() != 0 => Availability::Open,
            first => first,
        }
    }

    /// The lane's rail, if a frame about it still holds.
    #[inline]
    pub(super) fn current(&self, lane: LaneId) -> Result<Option<usize>, Error> {
        let rail = usize::from(lane.rail);
        match self.all[..self.count].get(rail) {
            Some(known) => Ok(known.is_current(lane.number)?.then_some(rail)),
            None if self.is_detached() => Ok(None),
            None => Err(Error::protocol(format_args!(
                "it speaks of rail {rail}, which has not been asked for"
            ))),
        }
    }

    /// Makes the next rail's place.
    fn add(&mut self, opener: Opener) -> &mut Lane {
        if self.count == self.all.len() {
            self.all
                .push(Lane::new(self.count as u8, self.waker().clone()));
        }
        self.count += 1;
        let lane = &mut self.all[self.count - 1];
        lane.allow(opener, None);
        lane
    }

    pub(super) fn on_invite(&mut self, lane: LaneId, token: Token) -> Result<(), Error> {
        let rail = usize::from(lane.rail);
        if let Some(rails) = self
            .rails
            .as_ref()
            .filter(|_| rail == self.count && rail <= self.asked)
        {
            self.add(rails.opener());
        }
        match self.count {
            count if rail < count => self.all[rail].on_invite(lane.number, token),
            _ if self.is_detached() => Ok(()),
            _ => Err(out_of_turn(kind::INVITE)),
        }
    }

    pub(super) fn on_rails(&mut self, count: usize, out: &mut Output) -> Result<(), Error> {
        while self.count <= count && !self.is_detached() {
            let opener = self.rails.as_ref().map(|it| it.opener());
            let lane = self.add(opener.ok_or_else(|| out_of_turn(kind::RAILS))?);
            let first = lane.invite().ok_or_else(|| out_of_turn(kind::RAILS))?;
            lane.announce(Some(first), out);
        }
        Ok(())
    }

    pub(super) fn on_addresses(&mut self, ports: Vec<Port>) -> Result<(), Error> {
        self.waker().wake_by_ref();
        let is_taken = self.rails.as_mut().is_some_and(|it| it.on_addresses(ports));
        match is_taken || self.is_detached() {
            true => Ok(()),
            false => Err(out_of_turn(kind::ADDRESSES)),
        }
    }

    /// Drives the openings, and returns the lanes that have to go.
    pub(super) fn poll(
        &mut self,
        now: Instant,
        counters: &Counters,
        out: &mut Output,
    ) -> Vec<(usize, Loss)> {
        let cx = &mut Context::from_waker(&self.all[0].waker);
        while let Some(Poll::Ready(news)) = self.rails.as_mut().map(|it| it.poll_news(cx, counters))
        {
            if let TransferFrame::Rails { count } = news {
                self.asked = count as usize;
            }
            out.send(news);
        }
        let mut losses = Vec::new();
        for (rail, lane) in self.all.iter_mut().enumerate() {
            losses.extend(lane.poll(now, counters).err().map(|loss| (rail, loss)));
            if let Some(open) = lane.usable() {
                self.send_segments = self.send_segments.min(open.segments().0);
            }
        }
        losses
    }

    pub(super) fn check_closing(&self, now: Instant) -> Result<(), Error> {
        self.all.iter().try_for_each(|it| it.check_closing(now))
    }

    pub(super) fn next_timeout(&self) -> Option<Instant> {
        self.all.iter().map(Lane::next_timeout).fold(None, earlier)
    }
}
