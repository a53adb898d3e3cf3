//! Packs frames into send slots, and posts them within the credits and the send queue.
//!
//! A completion costs the card and the CPU, so most SENDs are posted unsignalled and give none. Such
//! a SEND keeps its slot and its place in the send queue until a later, signalled one completes.
//! The rule is therefore that whatever a sender might come to wait for must have a signalled SEND
//! behind it: a post is signalled if it takes the last place in the queue, if it leaves at most one
//! free slot, or while borrowed slots have to go back. Signalling once in every half queue keeps the
//! first of those cases rare.

use std::{
    sync::Arc,
    task::{Context, Poll, Waker},
};

use super::credits::Credits;
use crate::{
    Error,
    fabric::{Endpoint, Payload},
    memory::{Buffer, Device, Key, Slot},
    stats::Counters,
    wire::packet::{self, FRAME_HEADER, HEADER, Header},
};

/// Send slots that a connection always has. Under load it borrows more.
pub(crate) const OWN_SLOTS: usize = 3;
/// Shortages to sit out after the pool has refused a loan.
const LOAN_PAUSE: u16 = 1024;

/// What the queue pair and the peer allow.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    pub(crate) depth: usize,
    pub(crate) inline: usize,
    /// The smaller of our slots and the peer's.
    pub(crate) packet: usize,
}

pub(crate) struct Outbox {
    pub(crate) credits: Credits,
    bounds: Bounds,
    device: Arc<Device>,
    own_key: Key,
    slot_size: usize,
    free: Vec<Slot>,
    borrowed: usize,
    loan_size: usize,
    loan_pause: u16,
    /// The memory for a loan, while it is being registered in the background.
    coming_loan: Option<Buffer>,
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
    counters: Arc<Counters>,
}

impl Outbox {
    pub(crate) fn new(
        slots: Vec<Slot>,
        (own_receives, peer_receives): (usize, usize),
        bounds: Bounds,
        device: Arc<Device>,
        counters: Arc<Counters>,
    ) -> Self {
        Self {
            credits: Credits::new(own_receives, peer_receives),
            bounds,
            device,
            own_key: slots[0].key.clone(),
            slot_size: slots[0].buffer.len(),
            free: slots,
            borrowed: 0,
            loan_size: peer_receives.min(own_receives).saturating_sub(OWN_SLOTS),
            loan_pause: 0,
            coming_loan: None,
            open: None,
            filled: HEADER,
            sealed: Vec::new(),
            outstanding: 0,
            unsignalled: 0,
            blocked: false,
            moved: false,
            urgent: None,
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
        }
        self.blocked = self.open.is_none();
    }

    fn take_slot(&mut self) -> Option<Slot> {
        if self.outstanding == self.bounds.depth {
            return None;
        }
        if self.free.is_empty() && self.borrowed == 0 && self.loan_size > 0 {
            self.borrow();
        }
        self.free.pop()
    }

    #[cold]
    fn borrow(&mut self) {
        if self.loan_pause > 0 {
            self.loan_pause -= 1;
            return;
        }
        let block = match self.coming_loan.take() {
            Some(block) => Ok(block),
            None => self.device.slot_block(self.loan_size * self.slot_size),
        };
        let Ok(block) = block else {
            self.loan_pause = LOAN_PAUSE;
            return;
        };
        // Nothing waits for a loan, so it needs no wake-up: the connection's own slots keep it
        // going, and the next shortage looks again.
        let cx = Context::from_waker(Waker::noop());
        let refused = |device: &str, error: &Error| {
            tracing::debug!(device, %error, "sending on with the connection's own slots");
        };
        match self.device.poll_key(&cx, &block, refused) {
            Poll::Ready(Some(key)) => {
                self.borrowed = self.loan_size;
                self.free.extend(Slot::cut(block, &key, self.slot_size));
            }
            Poll::Ready(None) => self.loan_pause = LOAN_PAUSE,
            Poll::Pending => self.coming_loan = Some(block),
        }
    }

    /// Gives borrowed slots back to the pool, if none is in use. That includes a loan that has come
    /// too late to be needed.
    #[inline]
    pub(crate) fn return_loan(&mut self) {
        if self.coming_loan.is_some() {
            self.borrow();
        }
        if self.borrowed == 0 {
            return;
        }
        let own = |slot: &Slot| Arc::ptr_eq(&slot.key, &self.own_key);
        if self.free.iter().filter(|slot| !own(slot)).count() == self.borrowed {
            self.free.retain(own);
            self.borrowed = 0;
        }
    }

    fn seal_frames(&mut self) {
        match self.open.take() {
            Some(slot) if self.filled > HEADER => {
                self.moved = true;
                let len = std::mem::replace(&mut self.filled, HEADER);
                self.seal(slot, len);
            }
            unused => self.free.extend(unused),
        }
    }

    fn seal(&mut self, mut slot: Slot, len: usize) {
        let header = Header {
            credits: self.credits.spend(),
            flags: self.urgent.take().unwrap_or(0),
        };
        slot.buffer[..HEADER].copy_from_slice(&header.encode());
        self.counters.copied_bytes.add(len);
        self.outstanding += 1;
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
        self.seal(slot, HEADER + reason.len());
        true
    }

    /// Whether frames were turned away, and would be again.
    pub(crate) fn is_stuck(&self) -> bool {
        self.blocked
            && (!self.credits.allows_data()
                || self.outstanding == self.bounds.depth
                || self.free.is_empty())
    }

    #[inline]
    pub(crate) fn has_frames(&self) -> bool {
        self.filled > HEADER || !self.sealed.is_empty()
    }

    /// Seals the open packet, or a bare header if credits or a ping must leave.
    #[inline]
    pub(crate) fn seal_pending(&mut self) {
        if self.open.is_some() {
            self.seal_frames();
        }
        if (self.urgent.is_some() || self.credits.update_due())
            && self.credits.allows_control()
            && let Some(slot) = self.take_slot()
        {
            self.seal(slot, HEADER);
        }
    }

    /// Posts the sealed packets with one doorbell.
    #[inline]
    pub(crate) fn post(&mut self, endpoint: &mut dyn Endpoint) -> Result<(), Error> {
        if self.sealed.is_empty() {
            return Ok(());
        }
        self.counters.sends.add(self.sealed.len());
        self.counters.doorbells.add(1);
        self.unsignalled += self.sealed.len();
        let inline = matches!(&self.sealed[..], [only] if only.bytes().len() <= self.bounds.inline);
        let signal = self.unsignalled * 2 >= self.bounds.depth
            || self.outstanding == self.bounds.depth
            || !inline && (self.borrowed > 0 || self.free.len() <= 1);
        if signal {
            self.unsignalled = 0;
        }
        if inline && let Some(only) = self.sealed.pop() {
            endpoint.post_inline(only.bytes(), signal)?;
            self.recycle(only);
        } else {
            endpoint.post_sends(&mut self.sealed, signal)?;
        }
        Ok(())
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
            self.free.push(slot);
        }
    }
}
