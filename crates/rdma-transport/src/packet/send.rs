//! Packs frames into send slots, and posts them within the credits and the send queue.
//!
//! A completion costs the card and the CPU, so most SENDs are posted unsignalled and give none. Such
//! a SEND keeps its slot and its place in the send queue until a later, signalled one completes.
//! The rule is therefore that whatever anyone might come to wait for must have a signalled SEND
//! behind it: a post is signalled if it takes the last place in the queue, or if it holds slots,
//! since those are the reactor's. An inline SEND holds none. Signalling once in every half queue
//! keeps the first case rare.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
};

use super::credits::Credits;
use crate::{
    Error,
    fabric::{Endpoint, Payload},
    memory::Slot,
    reactor::slots::{Need, SlotPool, Waiting},
    stats::Counters,
    wire::packet::{self, FRAME_HEADER, HEADER, Header},
};

/// What the queue pair and the peer allow.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    pub(crate) depth: usize,
    pub(crate) inline: usize,
    /// The smaller of our slots and the peer's.
    pub(crate) packet: usize,
    /// Whether the peer knows the flag that asks it for more receives.
    pub(crate) peer_is_elastic: bool,
}

pub(crate) struct Outbox {
    pub(crate) credits: Credits,
    bounds: Bounds,
    pool: Arc<SlotPool>,
    /// How many of the pool's slots are open, sealed or posted.
    held: usize,
    /// Set while something waits for the pool.
    waiting: Option<Waiting>,
    /// The packet being filled, and how far.
    open: Option<Slot>,
    filled: usize,
    sealed: Vec<Payload>,
    /// SENDs that are sealed, or posted and not completed.
    outstanding: usize,
    unsignalled: usize,
    /// Set while frames wait for room.
    pub(crate) blocked: bool,
    /// Set when a packet of frames is sealed, for the keepalive to clear.
    pub(crate) moved: bool,
    /// Flags that must leave even if no frame does. `Some(0)` answers a ping.
    pub(crate) urgent: Option<u16>,
    /// Flags for the next packet of frames.
    hints: u16,
    counters: Arc<Counters>,
}

impl Outbox {
    pub(crate) fn new(
        credits: Credits,
        bounds: Bounds,
        pool: Arc<SlotPool>,
        counters: Arc<Counters>,
    ) -> Self {
        Self {
            credits,
            bounds,
            pool,
            held: 0,
            waiting: None,
            open: None,
            filled: HEADER,
            sealed: Vec::new(),
            outstanding: 0,
            unsignalled: 0,
            blocked: false,
            moved: false,
            urgent: None,
            hints: 0,
            counters,
        }
    }

    /// Room for one frame's content, of at least `min` bytes.
    #[inline]
    pub(crate) fn reserve_frame(&mut self, min: usize) -> Option<&mut [u8]> {
        if self.open.is_none() || self.filled + FRAME_HEADER + min > self.bounds.packet {
            self.begin_packet();
        }
        let slot = self.open.as_mut()?;
        Some(&mut slot.buffer[self.filled + FRAME_HEADER..self.bounds.packet])
    }

    /// Makes a frame of the first `len` bytes that were reserved. Returns false if fewer were.
    #[inline]
    pub(crate) fn commit_frame(&mut self, kind: u8, len: usize) -> bool {
        let start = self.filled + FRAME_HEADER;
        let fits = start.saturating_add(len) <= self.bounds.packet;
        let Some(slot) = self.open.as_mut().filter(|_| fits) else {
            return false;
        };
        slot.buffer[self.filled..start].copy_from_slice(&packet::frame_header(kind, len));
        self.filled = start + len;
        true
    }

    fn begin_packet(&mut self) {
        self.seal_frames();
        if self.credits.allows_data() {
            self.open = self.take_slot();
        } else if !self.blocked {
            self.counters.credit_stalls.add(1);
            self.hints = if self.bounds.peer_is_elastic {
                packet::SHORT
            } else {
                0
            };
        }
        self.blocked = self.open.is_none();
    }

    #[inline]
    fn need(&self) -> Need {
        if self.held == 0 {
            Need::First
        } else {
            Need::Extra
        }
    }

    #[inline]
    fn take_slot(&mut self) -> Option<Slot> {
        if self.outstanding == self.bounds.depth {
            return None;
        }
        let slot = self.pool.take(self.need());
        match slot {
            Some(_) => self.held += 1,
            None => _ = self.waiting.get_or_insert_default(),
        }
        slot
    }

    /// Ready if something was turned away for want of a slot, and is worth trying again.
    #[inline]
    pub(crate) fn poll_slot(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let need = self.need();
        let Some(waiting) = &mut self.waiting else {
            return Poll::Pending;
        };
        ready!(self.pool.poll_available(cx, need, waiting));
        self.waiting = None;
        Poll::Ready(())
    }

    #[inline]
    fn seal_frames(&mut self) {
        match self.open.take() {
            Some(slot) if self.filled > HEADER => {
                self.moved = true;
                let len = std::mem::replace(&mut self.filled, HEADER);
                let hints = std::mem::take(&mut self.hints);
                self.seal(slot, len, hints);
            }
            Some(unused) => self.give_back(unused),
            None => {}
        }
    }

    /// Pays for a packet of `len` bytes, and returns its header.
    #[inline]
    fn header(&mut self, len: usize, hints: u16) -> [u8; HEADER] {
        self.counters.copied_bytes.add(len);
        self.outstanding += 1;
        let header = Header {
            credits: self.credits.spend(),
            flags: self.urgent.take().unwrap_or(0) | hints,
        };
        header.encode()
    }

    #[inline]
    fn seal(&mut self, mut slot: Slot, len: usize, hints: u16) {
        slot.buffer[..HEADER].copy_from_slice(&self.header(len, hints));
        self.sealed.push(Payload::Slot { slot, len });
    }

    /// Seals the last packet of the connection. Returns false if it has to wait for room.
    pub(crate) fn seal_close(&mut self, reason: &str) -> bool {
        self.seal_frames();
        let allowed = self.credits.allows_close();
        let Some(mut slot) = allowed.then(|| self.take_slot()).flatten() else {
            return false;
        };
        let reason = &reason[..reason.floor_char_boundary(self.bounds.packet - HEADER)];
        slot.buffer[HEADER..][..reason.len()].copy_from_slice(reason.as_bytes());
        self.urgent = Some(packet::CLOSE);
        self.seal(slot, HEADER + reason.len(), 0);
        true
    }

    /// Whether frames were turned away because of the peer, and would be again.
    pub(crate) fn is_stuck(&self) -> bool {
        self.blocked && (!self.credits.allows_data() || self.outstanding == self.bounds.depth)
    }

    #[inline]
    pub(crate) fn has_frames(&self) -> bool {
        self.filled > HEADER || !self.sealed.is_empty()
    }

    /// Posts the committed frames with one doorbell, or a bare header if credits or a ping must
    /// leave.
    #[inline]
    pub(crate) fn flush(&mut self, endpoint: &mut dyn Endpoint) -> Result<(), Error> {
        if self.open.is_some() {
            self.seal_frames();
        }
        if (self.urgent.is_some() || self.credits.update_due()) && self.credits.allows_control() {
            self.send_bare_header(endpoint)?;
        }
        match self.sealed.is_empty() {
            true => Ok(()),
            false => self.post(endpoint),
        }
    }

    /// Where it can go inline, it does not depend on the pool.
    #[inline(never)]
    fn send_bare_header(&mut self, endpoint: &mut dyn Endpoint) -> Result<(), Error> {
        let has_place = self.outstanding < self.bounds.depth;
        if has_place && self.sealed.is_empty() && HEADER <= self.bounds.inline {
            let header = self.header(HEADER, 0);
            return endpoint.post_inline(&header, self.count_doorbell(1, false));
        } else if let Some(slot) = self.take_slot() {
            self.seal(slot, HEADER, 0);
        }
        Ok(())
    }

    /// Posts the sealed packets, of which there must be one.
    #[inline]
    pub(crate) fn post(&mut self, endpoint: &mut dyn Endpoint) -> Result<(), Error> {
        let inline = matches!(&self.sealed[..], [only] if only.bytes().len() <= self.bounds.inline);
        let signal = self.count_doorbell(self.sealed.len(), !inline);
        if inline && let Some(only) = self.sealed.pop() {
            endpoint.post_inline(only.bytes(), signal)?;
            self.recycle(only);
            return Ok(());
        }
        endpoint.post_sends(&mut self.sealed, signal)
    }

    /// Returns whether the last of these SENDs has to be signalled.
    #[inline]
    fn count_doorbell(&mut self, sends: usize, holds_slots: bool) -> bool {
        self.counters.sends.add(sends);
        self.counters.doorbells.add(1);
        self.unsignalled += sends;
        let signal = holds_slots
            || self.unsignalled * 2 >= self.bounds.depth
            || self.outstanding == self.bounds.depth;
        if signal {
            self.unsignalled = 0;
        }
        signal
    }

    #[inline]
    pub(crate) fn on_sent(&mut self, payload: Option<Payload>) {
        self.outstanding -= 1;
        if let Some(payload) = payload {
            self.recycle(payload);
        }
    }

    #[inline]
    fn recycle(&mut self, payload: Payload) {
        if let Payload::Slot { slot, .. } = payload {
            self.give_back(slot);
        }
    }

    #[inline]
    fn give_back(&mut self, slot: Slot) {
        self.held -= 1;
        self.pool.put(slot);
    }
}
