//! What one call has still to send.

use std::collections::VecDeque;

use super::{
    Event, Key, Record, flow::Window, offers::MAX_OFFERS_PER_CALL, output::Output, parts::Parts,
    record::Purpose,
};

/// Bytes of a stream's messages that wait to be written before its source is held up.
const BACKLOG: usize = 32 << 10;
/// The most places of a queue that are kept for the next call.
pub(super) const KEPT_CAPACITY: usize = 8;

/// The rest of a record whose first frame has been written.
pub(super) struct Unsent {
    pub(super) parts: Parts,
    pub(super) ends: bool,
}

#[derive(Default)]
pub(super) struct SendHalf {
    queue: VecDeque<Record>,
    backlog: usize,
    unsent: Option<Box<Unsent>>,
    pub(super) window: Window,
    /// The queue holds a brief record that the window or the link turned away. The source waits until that has
    /// left, since what it makes meanwhile would have to be copied too.
    is_held_up: bool,
    /// The call is in one of the scheduler's queues, or a record of it is being written. Either
    /// way, something will look at its queue again, and must not find it there twice.
    scheduled: bool,
    /// A sender waits for [`Event::Writable`].
    has_waiter: bool,
    /// WANT has come, and the sender has yet to hear of it.
    is_wanted: bool,
    /// Its transfers that are being prepared, or are offered and have not ended, oldest first.
    offers: VecDeque<u32>,
    /// How many of those are attachments.
    attachments: usize,
    /// Those of the next record, which the peer has not heard of, by their purposes. 0 is none.
    unoffered: [u32; 2],
}

impl SendHalf {
    pub(super) fn new() -> Self {
        Self {
            queue: VecDeque::with_capacity(1),
            ..Self::default()
        }
    }

    /// Makes it as new, after [`stop`](Self::stop).
    pub(super) fn reset(&mut self) {
        (self.window, self.scheduled) = (Window::default(), false);
        (self.attachments, self.is_wanted) = (0, false);
        self.offers.clear();
        if self.queue.capacity() > KEPT_CAPACITY {
            self.queue.shrink_to(1);
        }
    }

    pub(super) fn push(&mut self, record: Record) {
        self.backlog += record.backlog_cost();
        self.queue.push_back(record);
    }

    pub(super) fn front(&mut self) -> Option<&mut Record> {
        self.queue.front_mut()
    }

    pub(super) fn pop(&mut self) -> Option<Record> {
        let record = self.queue.pop_front()?;
        self.backlog -= record.backlog_cost();
        self.is_held_up &= !self.queue.is_empty();
        Some(record)
    }

    pub(super) fn pop_last_if(
        &mut self,
        is_wanted: impl FnOnce(&mut Record) -> bool,
    ) -> Option<Record> {
        let record = self.queue.pop_back_if(is_wanted)?;
        self.backlog -= record.backlog_cost();
        Some(record)
    }

    pub(super) fn has_room(&self) -> bool {
        self.backlog < BACKLOG && !self.is_held_up
    }

    pub(super) fn hold_up(&mut self) {
        self.is_held_up = true;
    }

    /// Whether a record that is written now would overtake none of this call's.
    pub(super) fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.unsent.is_none()
    }

    /// Returns whether the call has to be put in the scheduler's queue.
    pub(super) fn schedule(&mut self) -> bool {
        let due = !self.scheduled && !self.queue.is_empty();
        self.scheduled |= due;
        due
    }

    pub(super) fn unschedule(&mut self) {
        self.scheduled = false;
    }

    pub(super) fn unsent(&mut self) -> &mut Option<Box<Unsent>> {
        &mut self.unsent
    }

    pub(super) fn wait(&mut self) {
        self.has_waiter = true;
    }

    /// Tells a waiting sender once half the backlog has gone, so that it queues many at a time.
    pub(super) fn notify_if_drained(&mut self, key: Key, output: &mut Output) {
        if self.has_waiter && self.backlog < BACKLOG / 2 && !self.is_held_up {
            self.has_waiter = false;
            output.event(Event::Writable(key));
        }
    }

    pub(super) fn on_wanted(&mut self, key: Key, output: &mut Output) {
        self.is_wanted = true;
        if std::mem::take(&mut self.has_waiter) {
            output.event(Event::Writable(key));
        }
    }

    pub(super) fn take_wanted(&mut self) -> bool {
        std::mem::take(&mut self.is_wanted)
    }

    pub(super) fn offers(&self) -> impl Iterator<Item = u32> {
        self.offers.iter().copied()
    }

    /// Whether it may offer one more. The window bounds the number of messages.
    pub(super) fn may_offer(&self, purpose: Purpose) -> bool {
        purpose == Purpose::Message || self.attachments < MAX_OFFERS_PER_CALL
    }

    pub(super) fn on_offer_added(&mut self, id: u32, purpose: Purpose) {
        self.offers.push_back(id);
        self.unoffered[purpose as usize] = id;
        self.attachments += usize::from(purpose == Purpose::Attachment);
    }

    pub(super) fn on_offer_removed(&mut self, id: u32, purpose: Purpose) {
        let place = self.offers.iter().position(|own| *own == id);
        place.and_then(|place| self.offers.remove(place));
        self.attachments -= usize::from(purpose == Purpose::Attachment);
    }

    pub(super) fn take_unoffered(&mut self) -> impl Iterator<Item = u32> + use<> {
        std::mem::take(&mut self.unoffered)
            .into_iter()
            .filter(|id| *id != 0)
    }

    /// Whether [`stop`](Self::stop) has nothing to do, and no transfer is being prepared.
    pub(super) fn is_stopped(&self) -> bool {
        self.queue.is_empty()
            && self.unsent.is_none()
            && !self.has_waiter
            && self.unoffered == [0; 2]
    }

    /// Gives up whatever has not been written.
    pub(super) fn stop(&mut self, key: Key, output: &mut Output) {
        if !self.queue.is_empty() || self.unsent.is_some() {
            self.discard_all(output);
        }
        self.notify_if_drained(key, output);
    }

    #[cold]
    fn discard_all(&mut self, output: &mut Output) {
        (self.backlog, self.is_held_up) = (0, false);
        self.queue.drain(..).for_each(|it| output.discard(it));
        self.unsent
            .take()
            .into_iter()
            .for_each(|it| output.discard(it));
    }
}
