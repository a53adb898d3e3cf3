//! The registered slots that a reactor's links borrow, to send from and to deepen their receives.
//!
//! The pool grows in the background, ahead of need. If locked memory does not allow that, a reserve
//! keeps every link going: it serves only links that hold no send slot, so neither a deep receive
//! ring nor a send queue that has stuck can take it.

use std::{
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, Weak},
    task::{Context, Poll, ready},
};

use tokio::sync::{Notify, futures::OwnedNotified};

use crate::{
    Error,
    memory::{Device, Key, Purpose, Slot},
    sync::lock,
};

/// The reserve has a slot for every so many links.
const LINKS_PER_SLOT: usize = 8;
/// Slots that the pool always has beside its reserve.
const SPARE: usize = 2;
const MIN_GROWTH: usize = 16;
const MAX_GROWTH_BYTES: usize = 2 << 20;

pub(crate) struct SlotPool {
    pub(crate) slot_size: usize,
    device: Arc<Device>,
    state: Mutex<State>,
    returned: Arc<Notify>,
    /// Held while the reserve is registered.
    reserving: Mutex<()>,
}

#[derive(Default)]
struct State {
    /// Used last in, first out, so that an easy load stays in the cache.
    free: Vec<Slot>,
    /// Each registration's key and number of slots, oldest first.
    blocks: Vec<(Key, usize)>,
    total: usize,
    reserve: usize,
    /// Since the last trim.
    fewest_free: usize,
    growth: Growth,
    has_waiters: bool,
}

#[derive(Default, PartialEq, Eq)]
enum Growth {
    #[default]
    Possible,
    UnderWay,
    /// Until the next trim.
    Refused,
}

/// How badly a link needs a slot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    /// It holds no send slot, and cannot send without one.
    First,
    Extra,
}

/// A link's wait for a slot.
#[derive(Default)]
pub(crate) struct Waiting(Option<Pin<Box<OwnedNotified>>>);

impl SlotPool {
    pub(crate) fn new(device: Arc<Device>, slot_size: usize) -> Arc<Self> {
        let state = State {
            reserve: 1,
            ..State::default()
        };
        Arc::new(Self {
            slot_size,
            device,
            state: Mutex::new(state),
            returned: Arc::default(),
            reserving: Mutex::default(),
        })
    }

    pub(crate) fn set_members(&self, links: usize) {
        lock(&self.state).reserve = 1 + links / LINKS_PER_SLOT;
    }

    /// Registers what the reserve lacks, for a link that joins. This blocks. It fails only if the
    /// pool is left with no slot at all.
    pub(crate) fn fill_reserve(self: &Arc<Self>) -> Result<(), Error> {
        let _reserving = lock(&self.reserving);
        let state = lock(&self.state);
        let (total, wanted) = (state.total, state.reserve + SPARE);
        drop(state);
        if total >= wanted {
            return Ok(());
        }
        let count = (wanted - total).max(total / 2);
        match self.add(count, Purpose::Required) {
            Err(error) if total == 0 => Err(error),
            _ => Ok(()),
        }
    }

    fn add(self: &Arc<Self>, count: usize, purpose: Purpose) -> Result<(), Error> {
        let mut slots = self.device.slots_for(purpose, count, self.slot_size)?;
        for slot in &mut slots {
            slot.home = Arc::downgrade(self);
        }
        let mut state = lock(&self.state);
        state.blocks.push((slots[0].key.clone(), count));
        state.total += count;
        // Beneath the older slots, so that the newest block is the first to lie unused.
        slots.append(&mut state.free);
        state.free = slots;
        self.unlock_and_tell(state);
        Ok(())
    }

    pub(crate) fn take(self: &Arc<Self>, need: Need) -> Option<Slot> {
        let mut state = lock(&self.state);
        let slot = state.has_slot(need).then(|| state.free.pop()).flatten();
        let free = state.free.len();
        state.fewest_free = state.fewest_free.min(free);
        if state.is_low(free, state.total) && state.growth == Growth::Possible {
            self.grow(state);
        }
        slot
    }

    #[cold]
    fn grow(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        state.growth = Growth::UnderWay;
        let most = (MAX_GROWTH_BYTES / self.slot_size).max(1);
        let count = state.total.max(MIN_GROWTH).min(most);
        drop(state);
        let pool = Arc::downgrade(self);
        self.device.offload(Box::new(move || {
            let Some(pool) = pool.upgrade() else { return };
            let outcome = pool.add(count, Purpose::Slots);
            if let Err(error) = &outcome {
                tracing::debug!(%error, "the connections go on with the slots that they have");
            }
            lock(&pool.state).growth = outcome.map_or(Growth::Refused, |()| Growth::Possible);
        }));
    }

    /// Quicker than dropping the slot, which does the same.
    pub(crate) fn put(&self, slot: Slot) {
        let mut state = lock(&self.state);
        state.free.push(slot);
        self.unlock_and_tell(state);
    }

    fn unlock_and_tell(&self, mut state: MutexGuard<'_, State>) {
        if std::mem::take(&mut state.has_waiters) {
            drop(state);
            self.returned.notify_waiters();
        }
    }

    /// Ready when [`take`](Self::take) is worth trying again.
    #[cold]
    pub(crate) fn poll_available(
        &self,
        cx: &mut Context<'_>,
        need: Need,
        waiting: &mut Waiting,
    ) -> Poll<()> {
        // Made before the look, so that it hears of a slot that comes just after.
        let returned = || Box::pin(self.returned.clone().notified_owned());
        let returned = waiting.0.get_or_insert_with(returned);
        let mut state = lock(&self.state);
        if !state.has_slot(need) {
            state.has_waiters = true;
            drop(state);
            ready!(returned.as_mut().poll(cx));
        }
        waiting.0 = None;
        Poll::Ready(())
    }

    /// Gives back the blocks that have not been needed since the last time.
    pub(crate) fn trim(&self) {
        // Declared first so that it is dropped after the lock: deregistering is slow.
        let mut unused = Vec::new();
        let state = &mut *lock(&self.state);
        if state.growth == Growth::Refused {
            state.growth = Growth::Possible;
        }
        for index in (1..state.blocks.len()).rev() {
            let (key, count) = state.blocks[index].clone();
            let (spare, total) = (state.fewest_free.saturating_sub(count), state.total - count);
            let is_in_it = |slot: &Slot| Arc::ptr_eq(&slot.key, &key);
            if !state.is_low(spare, total)
                && total >= state.reserve + SPARE
                && state.free.iter().filter(|slot| is_in_it(slot)).count() == count
            {
                for mut slot in state.free.extract_if(.., |slot| is_in_it(slot)) {
                    slot.home = Weak::new();
                    unused.push(slot);
                }
                state.blocks.remove(index);
                (state.fewest_free, state.total) = (spare, total);
            }
        }
        state.fewest_free = state.free.len();
    }
}

impl State {
    fn has_slot(&self, need: Need) -> bool {
        match need {
            Need::First => !self.free.is_empty(),
            Need::Extra => self.free.len() > self.reserve,
        }
    }

    fn is_low(&self, free: usize, total: usize) -> bool {
        free <= self.reserve.max(total / 8)
    }
}
