//! What the connections on one device share: its limits, registrations and pool of slots.

use std::{
    any::Any,
    collections::BTreeMap,
    mem,
    ptr::NonNull,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    Budget, Buffer, BufferPool, PoolStats, Purpose,
    budget::Charge,
    region::{Memory, Region},
};
use crate::{Error, ErrorKind, sync::lock};

/// Slot memory kept registered for the next connections.
const MAX_IDLE_SLOT_BYTES: usize = 2 << 20;
/// How long a refusal is remembered, and an optional registration is safe from its like.
const SETTLING_TIME: Duration = Duration::from_secs(1);

/// A fabric's proof that some memory is registered. Dropping the last clone deregisters it.
pub(crate) type Key = Arc<dyn Any + Send + Sync>;

/// A buffer with the key that covers it.
pub(crate) struct Slot {
    pub(crate) buffer: Buffer,
    pub(crate) key: Key,
}

/// Keeps memory allocated, and charged to the budget, for as long as it is registered.
pub(crate) struct Pinned {
    memory: Arc<Memory>,
    _charge: Charge,
}

impl Pinned {
    /// The range to register. It is stable while `self` lives, but not ours to read or write.
    pub(crate) fn range(&self) -> NonNull<[u8]> {
        self.memory.bytes()
    }
}

/// A fabric's way to register memory: its protection domain.
pub(crate) trait Registrar: Send + Sync {
    /// Registers for local access only. The key must hold `pinned` until it has deregistered.
    ///
    /// Dropping a key of up to 16 MiB deregisters at once, because eviction needs the budget back.
    fn register(&self, pinned: Pinned) -> Result<Key, Error>;

    /// Runs a job that may block, off the async runtime.
    fn offload(&self, job: Box<dyn FnOnce() + Send>);
}

/// What a device allows, and how it is best driven.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// Work requests in one queue.
    pub(crate) max_queue_depth: usize,
    /// Entries in one completion queue.
    pub(crate) max_completions: usize,
    pub(crate) default_slot_size: usize,
    /// How long to spin for a completion before sleeping; `None` if spinning cannot help.
    pub(crate) spin: Option<Duration>,
    /// Whether a second queue pair can move attachments in place.
    pub(crate) lanes: bool,
}

pub(crate) struct Device {
    pub(crate) name: Arc<str>,
    pub(crate) limits: Limits,
    budget: Arc<Budget>,
    slot_pool: BufferPool,
    state: Mutex<State>,
}

struct State {
    /// `None` once the device has been removed.
    registrar: Option<Arc<dyn Registrar>>,
    /// By the address of the region.
    registrations: BTreeMap<usize, Registration>,
}

enum Registration {
    UnderWay(Vec<Waker>),
    Done { key: Key, used: Instant },
    Refused { at: Instant },
}

impl Device {
    pub(crate) fn new(
        name: &str,
        limits: Limits,
        budget: Arc<Budget>,
        registrar: Arc<dyn Registrar>,
    ) -> Arc<Self> {
        let device = Arc::new(Self {
            name: name.into(),
            limits,
            budget,
            slot_pool: BufferPool::new(MAX_IDLE_SLOT_BYTES),
            state: Mutex::new(State {
                registrar: Some(registrar),
                registrations: BTreeMap::new(),
            }),
        });
        device.budget.enrol(&device);
        device
    }

    /// Lets go of the protection domain and of every registration that no queue pair is using,
    /// whoever still holds the buffers. For a device that has been removed.
    pub(crate) fn retire(&self) {
        let mut state = lock(&self.state);
        let gone = (mem::take(&mut state.registrations), state.registrar.take());
        drop(state);
        for registration in gone.0.into_values() {
            registration.wake();
        }
    }

    pub(crate) fn slot_stats(&self) -> PoolStats {
        self.slot_pool.stats()
    }

    /// `count` registered slots, cut from one block that returns to the pool with the last.
    pub(crate) fn slots(
        self: &Arc<Self>,
        count: usize,
        size: usize,
        purpose: Purpose,
    ) -> Result<Vec<Slot>, Error> {
        let mut block = self.slot_pool.get(count * size)?;
        let region = Region::containing(&block).expect("a pool's buffer lies in a region");
        let cached = lock(&self.state).key(region.address());
        let key = match cached {
            Some(key) => key,
            None => {
                let now = Instant::now();
                let key = self.register(&region, purpose, now)?;
                self.record(&region, Some(key.clone()), now);
                key
            }
        };
        let cut = |_| Slot {
            buffer: block.split_to(size),
            key: key.clone(),
        };
        Ok((0..count).map(cut).collect())
    }

    /// The key that covers `bytes`, registering their region in the background if need be.
    ///
    /// `None` means that they must be copied: they are ordinary memory, or over the budget.
    pub(crate) fn poll_key(self: &Arc<Self>, cx: &Context<'_>, bytes: &[u8]) -> Poll<Option<Key>> {
        let Some(region) = Region::containing(bytes) else {
            return Poll::Ready(None);
        };
        let now = Instant::now();
        let mut state = lock(&self.state);
        if let Some(key) = state.key(region.address()) {
            return Poll::Ready(Some(key));
        }
        match state.registrations.get_mut(&region.address()) {
            Some(Registration::UnderWay(wakers)) => {
                if !wakers.iter().any(|known| known.will_wake(cx.waker())) {
                    wakers.push(cx.waker().clone());
                }
                return Poll::Pending;
            }
            Some(Registration::Refused { at }) if now - *at < SETTLING_TIME => {
                return Poll::Ready(None);
            }
            _ => {}
        }
        let Some(registrar) = state.registrar.clone() else {
            return Poll::Ready(None);
        };
        let under_way = Registration::UnderWay(vec![cx.waker().clone()]);
        state.registrations.insert(region.address(), under_way);
        drop(state);
        let device = self.clone();
        registrar.offload(Box::new(move || {
            let started = std::time::Instant::now();
            let key = device.register(&region, Purpose::Optional, now);
            if let Err(error) = &key {
                warn_of_copying(&device.name, error);
            }
            device.record(&region, key.ok(), now + started.elapsed());
        }));
        Poll::Pending
    }

    fn register(&self, region: &Region, purpose: Purpose, now: Instant) -> Result<Key, Error> {
        let registrar = lock(&self.state).registrar.clone().ok_or_else(|| {
            let text = format!("the device {} was removed", self.name);
            Error::new(ErrorKind::DeviceRemoved, text)
        })?;
        let attempt = || {
            registrar.register(Pinned {
                memory: region.memory.clone(),
                _charge: self.budget.charge(region.len(), purpose)?,
            })
        };
        attempt().or_else(|error| {
            let mut evicted = false;
            if error.kind() == ErrorKind::OutOfMemory {
                for device in self.budget.devices() {
                    evicted |= device.evict_idle(purpose, now);
                }
            }
            if evicted { attempt() } else { Err(error) }
        })
    }

    /// Deregisters what no queue pair is using. Returns whether there was any.
    fn evict_idle(&self, purpose: Purpose, now: Instant) -> bool {
        let evictable = |_: &usize, registration: &mut Registration| match registration {
            Registration::Done { key, used } => {
                Arc::strong_count(key) == 1
                    && (purpose == Purpose::Connection || now - *used >= SETTLING_TIME)
            }
            _ => false,
        };
        let evicted: Vec<_> = lock(&self.state)
            .registrations
            .extract_if(.., evictable)
            .collect();
        !evicted.is_empty()
    }

    fn record(self: &Arc<Self>, region: &Region, key: Option<Key>, now: Instant) {
        region.note_device(self);
        let outcome = match key {
            Some(key) => Registration::Done { key, used: now },
            None => Registration::Refused { at: now },
        };
        let mut state = lock(&self.state);
        if state.registrar.is_some() {
            let earlier = state.registrations.insert(region.address(), outcome);
            drop(state);
            earlier.into_iter().for_each(Registration::wake);
        }
    }

    pub(super) fn forget(&self, region: usize) {
        let registration = lock(&self.state).registrations.remove(&region);
        drop(registration);
    }
}

impl State {
    fn key(&mut self, region: usize) -> Option<Key> {
        let Registration::Done { key, used } = self.registrations.get_mut(&region)? else {
            return None;
        };
        *used = Instant::now();
        Some(key.clone())
    }
}

impl Registration {
    fn wake(self) {
        if let Self::UnderWay(wakers) = self {
            wakers.into_iter().for_each(Waker::wake);
        }
    }
}

/// Warns once: under a tight limit this happens with every large buffer.
fn warn_of_copying(device: &str, error: &Error) {
    static FIRST: std::sync::Once = std::sync::Once::new();
    FIRST.call_once(|| tracing::warn!(device, %error, "unregistered buffers will be copied"));
    tracing::debug!(device, %error, "a buffer could not be registered");
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Anything;

    impl Registrar for Anything {
        fn register(&self, pinned: Pinned) -> Result<Key, Error> {
            Ok(Arc::new(pinned))
        }

        fn offload(&self, job: Box<dyn FnOnce() + Send>) {
            job();
        }
    }

    #[test]
    fn what_is_idle_on_one_device_makes_room_on_another() {
        let budget = Arc::new(Budget::default());
        budget.set_limit(4096);
        let limits = Limits {
            max_queue_depth: 16,
            max_completions: 32,
            default_slot_size: 4096,
            spin: None,
            lanes: false,
        };
        let [first, second] =
            ["a", "b"].map(|name| Device::new(name, limits, budget.clone(), Arc::new(Anything)));
        let in_use = first.slots(1, 4096, Purpose::Connection).unwrap();
        assert!(second.slots(1, 4096, Purpose::Connection).is_err());
        drop(in_use);
        assert!(second.slots(1, 4096, Purpose::Connection).is_ok());
    }
}
