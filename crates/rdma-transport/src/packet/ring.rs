//! How many receives a link keeps posted: few while it is idle, and all of its slots when busy.
//!
//! A link owns three receive slots, so no other can starve it. Under pressure it doubles the number
//! with slots from the reactor's pool. A posted receive cannot be taken back, so it shrinks by
//! keeping borrowed slots back as the peer consumes them. An idle peer is pinged to make it do so.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::credits::{Credits, MIN_RECEIVES};
use crate::{
    memory::slot_pool::{Need, SlotPool},
    memory::{Key, Slot},
    reactor::ReactorHandle,
};

/// A ring shrinks after this long without pressure.
const CALM: Duration = Duration::from_secs(2);
/// With the keepalive's pings, this stays below what a peer takes for a flood in any one second.
const PINGS_PER_SECOND: u32 = 250;

pub(crate) struct Ring {
    /// To be posted before the next SEND.
    pub(crate) reposts: Vec<Slot>,
    own_key: Key,
    most: usize,
    /// Packets of frames since we last sent one, or since the last tick.
    run: usize,
    /// Packets that we sent only to give credits, since the last pressure or tick.
    updates: usize,
    /// How long there has been no pressure.
    calm: Duration,
    had_frames: bool,
    /// When the pings of this second began, and how many are left.
    pings: Option<(Instant, u32)>,
    /// The peer is idle, and each of its answers brings another ping.
    is_draining: bool,
    /// One ping at a time, so that they do not use up our credits with a peer that is silent.
    awaits_answer: bool,
}

impl Ring {
    pub(crate) fn new(own_key: Key, most: usize) -> Self {
        Self {
            reposts: Vec::new(),
            own_key,
            most,
            run: 0,
            updates: 0,
            calm: Duration::ZERO,
            had_frames: false,
            pings: None,
            is_draining: false,
            awaits_answer: false,
        }
    }

    /// A packet of frames has come. There is pressure if the peer `is_short` of credits, or has used
    /// half of them in a row and so is about to be, or if credits keep needing packets of their own.
    /// In the smallest ring, one such packet and the next request make another due, and so on for ever.
    #[inline]
    pub(crate) fn on_frames(
        &mut self,
        is_short: bool,
        credits: &mut Credits,
        reactor: &ReactorHandle,
    ) {
        (self.had_frames, self.is_draining) = (true, false);
        self.run += 1;
        if is_short || self.updates >= 2 || self.run >= (credits.posted() / 2).max(2) {
            self.on_pressure(credits, reactor.slots());
        }
    }

    /// This side is about to post what it has.
    #[inline]
    pub(crate) fn on_flush(&mut self, has_frames: bool, credits: &Credits) {
        match has_frames {
            true => self.run = 0,
            false => self.updates += usize::from(credits.update_due()),
        }
    }

    /// What the pool cannot give now, it may at the next pressure.
    #[inline(never)]
    fn on_pressure(&mut self, credits: &mut Credits, pool: &Arc<SlotPool>) {
        (self.run, self.updates, self.calm) = (0, 0, Duration::ZERO);
        let wanted = (2 * credits.posted()).min(self.most);
        while credits.posted() < wanted
            && let Some(slot) = pool.take(Need::Extra)
        {
            self.reposts.push(slot);
            credits.grow();
        }
    }

    /// Whether a slot that comes back might not be posted again.
    pub(crate) fn may_shrink(&self, credits: &Credits) -> bool {
        self.calm >= CALM && credits.posted() > MIN_RECEIVES
    }

    /// Any packet answers a ping.
    pub(crate) fn on_answer(&mut self) {
        self.awaits_answer = false;
    }

    /// Takes back the slot of the last packet.
    pub(crate) fn recycle(&mut self, slot: Slot, credits: &mut Credits) {
        self.on_answer();
        if self.calm >= CALM && !Arc::ptr_eq(&slot.key, &self.own_key) {
            credits.shrink();
        } else {
            self.reposts.push(slot);
        }
    }

    /// Returns whether there were frames since the last tick.
    pub(crate) fn on_tick(&mut self, passed: Duration) -> bool {
        let had_frames = std::mem::take(&mut self.had_frames);
        (self.run, self.updates) = (0, 0);
        self.calm = (self.calm + passed).min(CALM);
        self.is_draining = self.calm >= CALM && !had_frames;
        had_frames
    }

    /// Whether to ping now, after a tick or an answer, to have the peer consume a receive.
    pub(crate) fn wants_ping(&mut self, credits: &Credits) -> bool {
        self.is_draining
            && !self.awaits_answer
            && credits.posted() > MIN_RECEIVES
            && self.take_ping()
    }

    #[cold]
    fn take_ping(&mut self) -> bool {
        let now = Instant::now();
        self.pings
            .take_if(|(since, _)| now - *since >= Duration::from_secs(1));
        let (_, left) = self.pings.get_or_insert((now, PINGS_PER_SECOND));
        self.awaits_answer = *left > 0;
        *left = left.saturating_sub(1);
        self.awaits_answer
    }
}
