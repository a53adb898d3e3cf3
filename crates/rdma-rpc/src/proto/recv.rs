//! What one call has received, and its reader has not yet taken.

use std::{collections::VecDeque, time::Instant};

use bytes::{Bytes, BytesMut};
use rdma_transport::link::Offer;

use super::{
    Key, Ticket,
    flow::{Window, offered_cost},
    output::Output,
    record::INLINE_ATTACHMENT,
    send::KEPT_CAPACITY,
};
use crate::{
    Error, Status, heap,
    metadata::MetadataMap,
    wire::{frame::RecordHeader, limits::Limits, violation},
};

/// A received message. Nothing in it is a user's, so it can be dropped under the lock.
pub(crate) struct Message {
    pub(crate) bytes: Bytes,
    pub(crate) attachment: Option<Box<ReceivedAttachment>>,
    /// What it took from the window. As it is read, 0 marks one that had to be granted.
    pub(super) cost: u32,
    /// The offer that has its bytes until it is read, or 0.
    pub(super) offer: u32,
}

pub(crate) enum ReceivedAttachment {
    Data(Bytes),
    Offer {
        ticket: Ticket,
        offer: Offer,
        deadline: Option<Instant>,
    },
}

impl Message {
    pub(super) fn new(bytes: Bytes, cost: usize) -> Self {
        Self {
            bytes,
            attachment: None,
            cost: cost as u32,
            offer: 0,
        }
    }

    /// Whether it was too large for the window, and came only once it was granted.
    pub(crate) fn was_granted(&self) -> bool {
        self.cost == 0
    }
}

/// A record whose last frame has arrived.
pub(super) struct Assembled {
    pub(super) header: RecordHeader,
    pub(super) cost: usize,
    /// `None` if it was skipped, since its call had failed.
    pub(super) bytes: Option<Bytes>,
}

/// A record whose first frame has arrived.
struct PartialRecord {
    header: RecordHeader,
    cost: usize,
    missing: u64,
    /// What was missing when it was last checked for a stall.
    missing_before: Option<u64>,
    /// `None` if the record is being skipped.
    bytes: Option<BytesMut>,
}

#[derive(Default)]
pub(super) struct RecvHalf {
    /// A response's, from its first record until they are taken.
    pub(super) headers: Option<MetadataMap>,
    messages: VecDeque<Message>,
    /// The trailers of a clean end, or the failure.
    pub(super) end: Option<Result<MetadataMap, Status>>,
    partial: Option<Box<PartialRecord>>,
    /// The offers of its messages that have yet to be fetched, in order, and what they take from the window.
    unfetched: VecDeque<Offer>,
    unfetched_cost: usize,
    pub(super) window: Window,
    /// PAUSED has come, and has not been answered. No record clears this, since PAUSED may have overtaken it.
    pub(super) is_paused: bool,
    /// Another attempt may answer first, so no message is fetched before the reader asks.
    pub(super) is_contested: bool,
    /// A reader waits for [`Event::Readable`](super::Event::Readable).
    has_waiter: bool,
}

impl RecvHalf {
    pub(super) fn new() -> Self {
        Self {
            messages: VecDeque::with_capacity(1),
            ..Self::default()
        }
    }

    /// Makes it as new, once its messages and any failure have been taken.
    #[inline]
    pub(super) fn reset(&mut self) {
        (self.headers, self.end, self.partial, self.is_paused) = (None, None, None, false);
        (self.window, self.unfetched_cost, self.is_contested) = (Window::default(), 0, false);
        self.unfetched.clear();
        if self.messages.capacity() > KEPT_CAPACITY {
            self.messages.shrink_to(1);
        }
    }

    /// Checks that the peer may begin this record, and returns what it takes from the window.
    pub(super) fn admit(&mut self, header: &RecordHeader, own: &Limits) -> Result<usize, Error> {
        if self.partial.is_some() || self.end.is_some() {
            return Err(out_of_turn());
        }
        let cost = self.window.admit(header, own)?;
        if header.attachment as usize > INLINE_ATTACHMENT {
            return Err(violation("a large attachment that was not offered first"));
        }
        Ok(cost)
    }

    /// Whether its next record can be a message that is simply added to those before it.
    pub(super) fn is_in_stream(&self) -> bool {
        self.partial.is_none() && self.end.is_none()
    }

    /// Begins to put together a record that was admitted at this `cost`. With none, it is skipped.
    pub(super) fn begin_partial(
        &mut self,
        header: &RecordHeader,
        cost: Option<usize>,
    ) -> Result<(), Error> {
        heap::keep_room_for(cost.map_or(0, |_| header.body_len() as usize));
        let partial = PartialRecord {
            header: *header,
            cost: cost.unwrap_or(0),
            missing: header.body_len(),
            missing_before: None,
            bytes: cost.map(|_| BytesMut::with_capacity(header.body_len() as usize)),
        };
        let earlier = self.partial.replace(Box::new(partial));
        earlier.map_or(Ok(()), |_| Err(out_of_turn()))
    }

    pub(super) fn extend_partial(&mut self, data: &[u8]) -> Result<Option<Assembled>, Error> {
        let partial = self.partial.as_mut();
        let partial = partial.filter(|partial| partial.missing >= data.len() as u64);
        let partial = partial.ok_or_else(|| violation("more bytes than its record announced"))?;
        partial.missing -= data.len() as u64;
        if let Some(bytes) = &mut partial.bytes {
            bytes.extend_from_slice(data);
        }
        let done = self.partial.take_if(|partial| partial.missing == 0);
        Ok(done.map(|done| Assembled {
            header: done.header,
            cost: done.cost,
            bytes: done.bytes.map(BytesMut::freeze),
        }))
    }

    /// Whether less than `bytes` of a partial record has come since this was last asked.
    pub(super) fn has_stalled(&mut self, bytes: u64) -> bool {
        self.partial.as_mut().is_some_and(|partial| {
            let before = partial.missing_before.replace(partial.missing);
            before.is_some_and(|before| before - partial.missing < bytes)
        })
    }

    /// Whether it has no partial record and no reader to tell.
    pub(super) fn is_stopped(&self) -> bool {
        self.partial.is_none() && !self.has_waiter
    }

    /// Skips the rest of a partial record. Returns its header, unless it was being skipped already.
    pub(super) fn stop(&mut self) -> Option<RecordHeader> {
        let partial = self.partial.as_mut()?;
        partial.bytes.take().map(|_| partial.header)
    }

    #[inline(always)]
    pub(super) fn push(&mut self, message: Message) {
        self.messages.push_back(message);
    }

    /// The offer of the next message to be read, if it has one.
    pub(super) fn next_offer(&self) -> Option<u32> {
        self.messages
            .front()
            .map(|it| it.offer)
            .filter(|it| *it != 0)
    }

    /// The same, if it has yet to be fetched.
    pub(super) fn next_unfetched(&self) -> Option<Offer> {
        let offer = self.unfetched.front().copied();
        offer.filter(|it| Some(it.id()) == self.next_offer())
    }

    pub(super) fn push_unfetched(&mut self, offer: Offer, own: &Limits) {
        self.unfetched_cost += offered_cost(&offer, own);
        self.unfetched.push_back(offer);
    }

    pub(super) fn pop_unfetched(&mut self, own: &Limits) -> Option<Offer> {
        let offer = self.unfetched.pop_front()?;
        self.unfetched_cost -= offered_cost(&offer, own);
        Some(offer)
    }

    pub(super) fn pop_unfetched_if_it_fits(&mut self, own: &Limits) -> Option<Offer> {
        let (size, window) = (self.unfetched.front()?.size(), self.window.size(own));
        let here = self.window.unread() - self.unfetched_cost;
        (size <= window / 2 && here + size <= window).then(|| self.pop_unfetched(own))?
    }

    /// Takes out the first message whose offer has yet to land, and all behind it.
    pub(super) fn split_off_landing(
        &mut self,
        has_landed: impl Fn(u32) -> bool,
    ) -> Option<VecDeque<Message>> {
        let first = (self.messages.iter()).position(|it| it.offer != 0 && !has_landed(it.offer))?;
        self.unfetched.clear();
        self.unfetched_cost = 0;
        Some(self.messages.split_off(first))
    }

    pub(super) fn has_waiter(&self) -> bool {
        self.has_waiter
    }

    /// Returns whether a reader waits, who is then told nothing until the next [`wait`](Self::wait).
    pub(super) fn take_waiter(&mut self) -> bool {
        std::mem::take(&mut self.has_waiter)
    }

    /// Whether a reader waits, and nothing is here or on its way.
    pub(super) fn is_starved(&self) -> bool {
        self.has_waiter && self.messages.is_empty() && self.partial.is_none()
    }

    pub(super) fn pop(&mut self) -> Option<Message> {
        self.messages.pop_front()
    }

    #[inline(always)]
    pub(super) fn pop_plain(&mut self) -> Option<Message> {
        let is_plain = |it: &mut Message| it.attachment.is_none() && it.offer == 0;
        self.messages.pop_front_if(is_plain)
    }

    /// Whether it has trailers, or its next message an attachment.
    pub(super) fn has_extras(&self) -> bool {
        matches!(&self.end, Some(Ok(trailers)) if !trailers.is_empty())
            || self
                .messages
                .front()
                .is_some_and(|it| it.attachment.is_some())
    }

    pub(super) fn unread(&self) -> usize {
        self.messages.len()
    }

    pub(super) fn unread_bytes(&self) -> usize {
        self.messages.iter().map(|it| it.bytes.len()).sum()
    }

    /// Whether no message is on its way, as far as this side knows.
    pub(super) fn is_between_messages(&self) -> bool {
        self.partial.is_none()
    }

    pub(super) fn wait(&mut self) {
        self.has_waiter = true;
    }

    #[inline]
    pub(super) fn notify(&mut self, key: Key, output: &mut Output) {
        if self.has_waiter {
            self.has_waiter = false;
            output.readable(key);
        }
    }
}

fn out_of_turn() -> Error {
    violation("a record inside another, or after the last")
}
