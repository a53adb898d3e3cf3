//! Packs frames into send slots, and posts them within the credits and the send queue.
//!
//! A completion costs the card and the CPU, so most SENDs are posted unsignalled and give none. Such
//! a SEND keeps its slot and its place in the send queue until a later, signalled one completes.
//! The rule is therefore that whatever anyone might come to wait for must have a signalled SEND
//! behind it: a post is signalled if it takes the last place in the queue, or if it holds slots,
//! since those are the reactor's. An inline SEND holds none. Signalling once in every half queue
//! keeps the first case rare.
//!
//! A packet begins in a small buffer of the link's own, and takes a slot only if it outgrows what
//! can go inline. So a lone small call touches nothing that other links share.

use std::{
    mem,
    sync::Arc,
    task::{Context, Poll, ready},
};

use super::credits::Credits;
use crate::{
    Error,
    fabric::{Endpoint, Payload},
    memory::Slot,
    memory::footprint::Footprint,
    memory::slot_pool::{Need, SlotPool, Waiting},
    stats::Counters,
    tls::Records,
    wire::packet::{self, FRAME_HEADER, HEADER, Header},
};

/// What the queue pair and the peer allow.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    pub(crate) depth: usize,
    pub(crate) inline: usize,
    /// The smaller of our slots and the peer's.
    pub(crate) packet: usize,
}

/// Where the packet that is being filled lies.
enum Open {
    None,
    /// Only while no packet is sealed.
    Small,
    Slot(Slot),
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
    open: Open,
    small: Box<[u8]>,
    filled: usize,
    /// The rest of the open packet has been zeroed.
    is_zeroed: bool,
    sealed: Vec<Payload>,
    /// SENDs that are sealed, or posted and not completed.
    outstanding: usize,
    unsignalled: usize,
    /// Set while frames wait for room.
    pub(crate) blocked: bool,
    /// Set while a session's frames wait for the peer to count earlier ones.
    pub(crate) awaits_ack: bool,
    /// Set when a packet of frames is sealed, for the keepalive to clear.
    pub(crate) moved: bool,
    /// Flags that must leave even if no frame does. `Some(0)` answers a ping.
    pub(crate) urgent: Option<u16>,
    /// Flags for the next packet of frames.
    hints: u16,
    /// Packets are encrypted as they are posted, which keeps their records in order.
    pub(crate) tls: Option<Box<Records>>,
    pub(crate) counters: Arc<Counters>,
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
            open: Open::None,
            small: vec![0; bounds.inline.min(bounds.packet)].into(),
            filled: HEADER,
            is_zeroed: false,
            sealed: Vec::new(),
            outstanding: 0,
            unsignalled: 0,
            blocked: false,
            awaits_ack: false,
            moved: false,
            urgent: None,
            hints: 0,
            tls: None,
            counters,
        }
    }

    /// Room for one frame's content, of at least `min` bytes.
    #[inline(always)]
    pub(crate) fn reserve_frame(&mut self, min: usize) -> Option<&mut [u8]> {
        if self.filled + FRAME_HEADER + min > self.space().len() && !self.make_room(min) {
            return None;
        }
        let start = self.filled + FRAME_HEADER;
        self.space().get_mut(start..)
    }

    /// Adds a frame of `len` bytes, all of which the caller has to fill.
    #[inline(always)]
    pub(crate) fn append_frame(&mut self, kind: u8, len: usize) -> Option<&mut [u8]> {
        if self.filled + FRAME_HEADER + len > self.space().len() && !self.make_room(len) {
            return None;
        }
        let start = self.filled;
        self.filled += FRAME_HEADER + len;
        let frame = &mut self.space()[start..][..FRAME_HEADER + len];
        let (header, content) = frame.split_first_chunk_mut()?;
        *header = packet::frame_header(kind, len);
        Some(content)
    }

    /// The room for the next frame's content, which is zeroed once for each packet.
    pub(crate) fn zero_room(&mut self) -> &mut [u8] {
        let was_zeroed = mem::replace(&mut self.is_zeroed, true);
        let start = self.filled + FRAME_HEADER;
        let room = self.space().get_mut(start..).unwrap_or_default();
        if !was_zeroed {
            room.fill(0);
        }
        room
    }

    /// The last `len` bytes of the open packet.
    pub(crate) fn last_committed(&mut self, len: usize) -> &[u8] {
        let end = self.filled;
        &self.space()[end - len..end]
    }

    pub(crate) fn trace(&self, footprint: &mut Footprint) {
        footprint.add(&self.small[..self.small.len() / 2]);
    }

    /// The whole of the open packet.
    #[inline(always)]
    fn space(&mut self) -> &mut [u8] {
        match &mut self.open {
            Open::None => &mut [],
            Open::Small => &mut self.small,
            Open::Slot(slot) => &mut slot.buffer[..self.bounds.packet],
        }
    }

    /// Makes a frame of the first `len` bytes that were reserved. Returns false if fewer were.
    pub(crate) fn commit_frame(&mut self, kind: u8, len: usize) -> bool {
        let start = self.filled;
        let end = (start + FRAME_HEADER).saturating_add(len);
        let Some(frame) = self.space().get_mut(start..end) else {
            return false;
        };
        frame[..FRAME_HEADER].copy_from_slice(&packet::frame_header(kind, len));
        self.filled = end;
        true
    }

    #[inline]
    fn make_room(&mut self, min: usize) -> bool {
        self.is_zeroed = false;
        if matches!(self.open, Open::None)
            && HEADER + FRAME_HEADER + min <= self.small.len()
            && self.sealed.is_empty()
            && self.credits.allows_data()
            && self.outstanding < self.bounds.depth
        {
            (self.open, self.blocked) = (Open::Small, false);
        } else {
            self.make_room_in_a_slot(min);
        }
        !self.blocked
    }

    #[inline(never)]
    fn make_room_in_a_slot(&mut self, min: usize) {
        if !self.move_to_slot() {
            self.blocked = true;
            return;
        }
        if self.filled + FRAME_HEADER + min > self.space().len() {
            self.seal_frames();
            if self.credits.allows_data() {
                self.open = self.take_slot().map_or(Open::None, Open::Slot);
            } else if !self.blocked {
                self.counters.credit_stalls.add(1);
                self.hints = packet::SHORT;
            }
        }
        self.blocked = matches!(self.open, Open::None);
    }

    /// Returns false if the open packet is small, and has to stay so.
    fn move_to_slot(&mut self) -> bool {
        if let Open::Small = self.open {
            let Some(mut slot) = self.take_slot() else {
                return false;
            };
            slot.buffer[..self.filled].copy_from_slice(&self.small[..self.filled]);
            self.open = Open::Slot(slot);
        }
        true
    }

    fn need(&self) -> Need {
        if self.held == 0 {
            Need::First
        } else {
            Need::Extra
        }
    }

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

    pub(crate) fn has_sealed(&self) -> bool {
        !self.sealed.is_empty()
    }

    pub(crate) fn waits_for_slot(&self) -> bool {
        self.waiting.is_some()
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

    /// The open packet is not small.
    fn seal_frames(&mut self) {
        match mem::replace(&mut self.open, Open::None) {
            Open::Slot(mut slot) if self.filled > HEADER => {
                let (header, len) = self.end_frames();
                slot.buffer[..HEADER].copy_from_slice(&header);
                self.sealed.push(Payload::Slot { slot, len });
            }
            Open::Slot(unused) => self.give_back(unused),
            Open::None | Open::Small => {}
        }
    }

    /// Pays for the open packet, and returns its header and length.
    fn end_frames(&mut self) -> ([u8; HEADER], usize) {
        self.moved = true;
        let (len, hints) = (
            mem::replace(&mut self.filled, HEADER),
            mem::take(&mut self.hints),
        );
        (self.header(len, hints), len)
    }

    #[inline]
    fn post_small(&mut self, endpoint: &mut dyn Endpoint) -> Result<(), Error> {
        self.open = Open::None;
        if self.filled == HEADER {
            return Ok(());
        }
        let (header, len) = self.end_frames();
        self.small[..HEADER].copy_from_slice(&header);
        let signal = self.count_doorbell(1, false);
        post_inline(endpoint, &mut self.tls, &self.small[..len], signal)
    }

    /// Pays for a packet of `len` bytes, and returns its header.
    fn header(&mut self, len: usize, hints: u16) -> [u8; HEADER] {
        self.counters.copied_bytes.add(len);
        self.outstanding += 1;
        let header = Header {
            credits: self.credits.spend(),
            flags: self.urgent.take().unwrap_or(0) | hints,
        };
        header.encode()
    }

    fn seal_control(&mut self, mut slot: Slot, len: usize) {
        slot.buffer[..HEADER].copy_from_slice(&self.header(len, 0));
        self.sealed.push(Payload::Slot { slot, len });
    }

    /// Seals the last packet of the connection. Returns false if it has to wait for room.
    pub(crate) fn seal_close(&mut self, reason: &str) -> bool {
        if !self.move_to_slot() {
            return false;
        }
        self.seal_frames();
        let allowed = self.credits.allows_close();
        let Some(mut slot) = allowed.then(|| self.take_slot()).flatten() else {
            return false;
        };
        let reason = &reason[..reason.floor_char_boundary(self.bounds.packet - HEADER)];
        slot.buffer[HEADER..][..reason.len()].copy_from_slice(reason.as_bytes());
        self.urgent = Some(packet::CLOSE);
        self.seal_control(slot, HEADER + reason.len());
        // That has it signalled, so that a thread can wait for it to leave.
        self.unsignalled = self.bounds.depth;
        true
    }

    /// Whether frames were turned away because of the peer, and would be again.
    pub(crate) fn is_stuck(&self) -> bool {
        self.awaits_ack
            || self.blocked
                && (!self.credits.allows_data() || self.outstanding == self.bounds.depth)
    }

    /// Whether every packet that took a slot has reached the peer's card.
    pub(crate) fn has_delivered_slots(&self) -> bool {
        self.held == 0
    }

    pub(crate) fn has_frames(&self) -> bool {
        self.filled > HEADER || !self.sealed.is_empty()
    }

    /// Whether a flush might have something to do.
    #[inline]
    pub(crate) fn has_news(&self) -> bool {
        !matches!(self.open, Open::None)
            || !self.sealed.is_empty()
            || self.urgent.is_some()
            || self.blocked
            || self.credits.update_due()
    }

    /// Posts the committed frames with one doorbell, or a bare header if credits or a ping must
    /// leave.
    #[inline(always)]
    pub(crate) fn flush(&mut self, endpoint: &mut dyn Endpoint) -> Result<(), Error> {
        match self.open {
            Open::None => {}
            Open::Small => self.post_small(endpoint)?,
            Open::Slot(_) => self.seal_frames(),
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
            let signal = self.count_doorbell(1, false);
            return post_inline(endpoint, &mut self.tls, &header, signal);
        } else if let Some(slot) = self.take_slot() {
            self.seal_control(slot, HEADER);
        }
        Ok(())
    }

    /// Posts the sealed packets, of which there must be one.
    pub(crate) fn post(&mut self, endpoint: &mut dyn Endpoint) -> Result<(), Error> {
        let inline = matches!(&self.sealed[..], [only] if only.bytes().len() <= self.bounds.inline);
        let signal = self.count_doorbell(self.sealed.len(), !inline);
        if inline && let Some(only) = self.sealed.pop() {
            post_inline(endpoint, &mut self.tls, only.bytes(), signal)?;
            self.recycle(only);
            return Ok(());
        }
        if let Some(tls) = &mut self.tls {
            for payload in &mut self.sealed {
                let Payload::Slot { slot, len } = payload else {
                    unreachable!("every packet is sealed in a slot");
                };
                *len = tls.encrypt_in_place(&mut slot.buffer, *len)?;
            }
        }
        endpoint.post_sends(&mut self.sealed, signal)
    }

    /// Returns whether the last of these SENDs has to be signalled.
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

    pub(crate) fn on_sent(&mut self, payload: Payload) {
        self.outstanding -= 1;
        self.recycle(payload);
    }

    pub(crate) fn on_sent_inline(&mut self, count: usize) {
        self.outstanding -= count;
    }

    fn recycle(&mut self, payload: Payload) {
        if let Payload::Slot { slot, .. } = payload {
            self.give_back(slot);
        }
    }

    fn give_back(&mut self, slot: Slot) {
        self.held -= 1;
        self.pool.put(slot);
    }
}

fn post_inline(
    endpoint: &mut dyn Endpoint,
    tls: &mut Option<Box<Records>>,
    packet: &[u8],
    signal: bool,
) -> Result<(), Error> {
    match tls {
        None => endpoint.post_inline(packet, signal),
        Some(tls) => endpoint.post_inline(tls.encrypt(packet)?, signal),
    }
}
