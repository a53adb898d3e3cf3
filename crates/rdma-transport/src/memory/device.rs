//! What the connections on one device share: its limits, registrations and pool of slots.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    task::{Poll, Waker},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    Budget, BufferPool, Job, Key, Pinned, PoolStats, Purpose, Registrar, Slot, region::Region,
};
use crate::{
    Error, ErrorKind,
    memory::copy_reason::CopyReason,
    sync::{lock, offloaded},
};

/// Slot memory kept registered for the next connections.
const MAX_IDLE_SLOT_BYTES: usize = 2 << 20;
const ROOMY_LIMIT: usize = 256 << 20;
/// How long a refusal is remembered, and an optional registration is safe from its like.
const SETTLING_TIME: Duration = Duration::from_secs(1);

/// What a device allows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// Work requests in one queue.
    pub(crate) max_queue_depth: usize,
    /// Entries in one completion queue.
    pub(crate) max_completions: usize,
    pub(crate) default_slot_size: usize,
    /// The most segments of a SEND and of a receive, if a second queue pair can move data in place.
    pub(crate) segments: Option<(usize, usize)>,
    /// A registration locks every page that it touches.
    pub(crate) page_size: usize,
    /// The NUMA node that the card is attached to.
    pub(crate) numa_node: Option<u32>,
}

pub(crate) struct Device {
    pub(crate) name: Arc<str>,
    /// No other device of the process has had it.
    pub(crate) serial: u64,
    pub(crate) limits: Limits,
    /// Whether the locked-memory limit, when it was opened, left room for deep queues on many connections.
    pub(crate) is_roomy: bool,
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
    Done {
        key: Key,
        used: Instant,
        arenas: Arc<AtomicUsize>,
    },
    Refused {
        at: Instant,
        reason: CopyReason,
    },
}

impl Device {
    pub(crate) fn new(
        name: &str,
        limits: Limits,
        budget: Arc<Budget>,
        registrar: Arc<dyn Registrar>,
    ) -> Arc<Self> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let device = Arc::new(Self {
            name: name.into(),
            serial: SERIALS.fetch_add(1, Relaxed),
            limits,
            is_roomy: budget
                .usage()
                .limit
                .is_none_or(|limit| limit >= ROOMY_LIMIT),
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
    #[cfg(any(has_verbs, feature = "test-util"))]
    pub(crate) fn retire(&self) {
        let mut state = lock(&self.state);
        let gone = (
            std::mem::take(&mut state.registrations),
            state.registrar.take(),
        );
        drop(state);
        for registration in gone.0.into_values() {
            registration.wake();
        }
    }

    pub(crate) fn slot_stats(&self) -> PoolStats {
        self.slot_pool.stats()
    }

    /// Runs a step of making a connection, which may block, off the async runtime.
    pub(crate) async fn set_up<T: Send + 'static>(
        &self,
        step: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        let registrar = self.registrar()?;
        Ok(offloaded(|job| registrar.offload_setup(job), step).await)
    }

    /// Runs a registration off the async runtime, unless the device has been removed.
    pub(crate) fn offload(&self, job: Job) {
        if let Ok(registrar) = self.registrar() {
            registrar.offload(job);
        }
    }

    /// Frees the slot memory that is kept for the next connections. This blocks.
    pub(crate) fn drop_idle_slots(&self) {
        self.slot_pool.drop_idle();
    }

    /// `count` registered slots for a new connection. This blocks.
    pub(crate) fn slots(self: &Arc<Self>, count: usize, size: usize) -> Result<Vec<Slot>, Error> {
        self.slots_for(Purpose::Required, count, size)
    }

    pub(crate) fn slots_for(
        self: &Arc<Self>,
        purpose: Purpose,
        count: usize,
        size: usize,
    ) -> Result<Vec<Slot>, Error> {
        let (block, _) = self.slot_pool.take(count * size)?;
        let region = Region::containing(&*block).expect("a pool's buffer lies in a region");
        let key = self.key_now(&region, purpose)?;
        Ok(Slot::cut(block, &key, size))
    }

    /// Registers `region`, unless it already is. This blocks.
    fn key_now(self: &Arc<Self>, region: &Region, purpose: Purpose) -> Result<Key, Error> {
        if let Some(key) = lock(&self.state).key(region.address()) {
            return Ok(key);
        }
        let now = Instant::now();
        let key = self.register(region, purpose, now)?;
        self.record(region, Ok(key.clone()), now);
        Ok(key)
    }

    /// Registers an arena's region, off the async runtime.
    pub(super) async fn register_ahead(self: &Arc<Self>, region: Arc<Region>) -> Result<(), Error> {
        let (registrar, device) = (self.registrar()?, self.clone());
        let register = move || device.key_now(&region, Purpose::Required).map(drop);
        offloaded(|job| registrar.offload(job), register).await
    }

    /// Calls `create` to make queues that lock `bytes`, which count until the charge is dropped.
    /// This blocks.
    #[cfg(has_verbs)]
    pub(crate) fn queues<T>(
        &self,
        bytes: usize,
        create: impl Fn() -> Result<T, Error>,
    ) -> Result<(T, super::Charge), Error> {
        self.making_room(Purpose::Queues, Instant::now(), || {
            let charge = self.budget.charge(bytes, Purpose::Queues)?;
            Ok((create()?, charge))
        })
    }

    /// A charge for queues that have yet to be made.
    #[cfg(has_verbs)]
    pub(crate) fn no_queues(&self) -> super::Charge {
        self.budget.nothing(Purpose::Queues)
    }

    /// [`poll_key`](Self::poll_key) for the region that `bytes` lie in.
    pub(crate) fn poll_key_of(
        self: &Arc<Self>,
        waker: &Waker,
        bytes: &[u8],
    ) -> Poll<Result<Key, CopyReason>> {
        let region = Region::containing(bytes).ok_or(CopyReason::Unregistered)?;
        self.poll_key(waker, region)
    }

    /// The key of `region`, which is registered in the background if need be.
    pub(super) fn poll_key(
        self: &Arc<Self>,
        waker: &Waker,
        region: Arc<Region>,
    ) -> Poll<Result<Key, CopyReason>> {
        let mut state = lock(&self.state);
        if let Some(key) = state.key(region.address()) {
            return Poll::Ready(Ok(key));
        }
        let (now, copier) = (Instant::now(), region.memory.copier.as_ref());
        if copier.is_some_and(|it| !it.has_dma_buf()) {
            return Poll::Ready(Err(CopyReason::DeviceMemory));
        }
        match state.registrations.get_mut(&region.address()) {
            Some(Registration::UnderWay(wakers)) => {
                if !wakers.iter().any(|known| known.will_wake(waker)) {
                    wakers.push(waker.clone());
                }
                return Poll::Pending;
            }
            Some(Registration::Refused { at, reason }) if now - *at < SETTLING_TIME => {
                return Poll::Ready(Err(*reason));
            }
            _ => {}
        }
        let registrar = state.registrar.clone();
        let registrar = registrar.ok_or(CopyReason::RegistrationRefused)?;
        let under_way = Registration::UnderWay(vec![waker.clone()]);
        state.registrations.insert(region.address(), under_way);
        drop(state);
        let device = self.clone();
        registrar.offload(Box::new(move || {
            let started = std::time::Instant::now();
            let purpose = match region.has_arena() {
                true => Purpose::Required,
                false => Purpose::Optional,
            };
            let key = device.register(&region, purpose, now).map_err(|error| {
                if region.memory.copier.is_some() {
                    tracing::debug!(device = &*device.name, %error, "a dma-buf was not registered");
                    return CopyReason::DeviceMemory;
                }
                warn_of_copying(&device.name, &error);
                match region.memory.check_mapping() {
                    Ok(()) => CopyReason::RegistrationRefused,
                    Err(_) => CopyReason::FileMapping,
                }
            });
            device.record(&region, key, now + started.elapsed());
        }));
        Poll::Pending
    }

    fn registrar(&self) -> Result<Arc<dyn Registrar>, Error> {
        lock(&self.state).registrar.clone().ok_or_else(|| {
            let text = format!("the device {} was removed", self.name);
            Error::new(ErrorKind::DeviceRemoved, text)
        })
    }

    fn register(&self, region: &Region, purpose: Purpose, now: Instant) -> Result<Key, Error> {
        region.memory.check_mapping()?;
        let (registrar, page) = (self.registrar()?, self.limits.page_size);
        let register = |_charge| {
            let memory = region.memory.clone();
            registrar.register(Pinned { memory, _charge })
        };
        // A dma-buf locks none of the host's memory, and a card that takes none is no reason to evict.
        if let Some(copier) = &region.memory.copier {
            copier.dma_buf.as_ref().map_err(Error::clone)?;
            return register(self.budget.nothing(purpose));
        }
        let bytes = (region.address() % page + region.len()).next_multiple_of(page);
        self.making_room(purpose, now, || {
            register(self.budget.charge(bytes, purpose)?)
        })
    }

    /// Tries again after evicting idle registrations, whatever the refusal was: a lack of locked
    /// memory or of regions has no one errno, and some providers give none.
    fn making_room<T>(
        &self,
        purpose: Purpose,
        now: Instant,
        attempt: impl Fn() -> Result<T, Error>,
    ) -> Result<T, Error> {
        attempt().or_else(|error| {
            let mut evicted = false;
            if error.kind() != ErrorKind::DeviceRemoved {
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
            Registration::Done { key, used, arenas } => {
                Arc::strong_count(key) == 1
                    && arenas.load(Relaxed) == 0
                    && (!purpose.is_optional() || now - *used >= SETTLING_TIME)
            }
            _ => false,
        };
        let evicted: Vec<_> = lock(&self.state)
            .registrations
            .extract_if(.., evictable)
            .collect();
        !evicted.is_empty()
    }

    fn record(self: &Arc<Self>, region: &Region, key: Result<Key, CopyReason>, now: Instant) {
        region.note_device(self);
        let outcome = match key {
            Ok(key) => Registration::Done {
                key,
                used: now,
                arenas: region.arenas.clone(),
            },
            Err(reason) => Registration::Refused { at: now, reason },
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

/// Warns once: under a tight limit this happens with every large buffer.
fn warn_of_copying(device: &str, error: &Error) {
    static FIRST: std::sync::Once = std::sync::Once::new();
    FIRST.call_once(|| tracing::warn!(device, %error, "unregistered buffers will be copied"));
    tracing::debug!(device, %error, "a buffer could not be registered");
}

impl State {
    fn key(&mut self, region: usize) -> Option<Key> {
        let Registration::Done { key, used, arenas } = self.registrations.get_mut(&region)? else {
            return None;
        };
        // An arena's is not evicted, so it saves the clock.
        if arenas.load(Relaxed) == 0 {
            *used = Instant::now();
        }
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

#[cfg(test)]
pub(super) mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;
    use crate::memory::Unregistered;

    pub(in crate::memory) fn device(
        budget: &Arc<Budget>,
        page_size: usize,
        registrar: impl Registrar + 'static,
    ) -> Arc<Device> {
        let limits = Limits {
            max_queue_depth: 16,
            max_completions: 32,
            default_slot_size: 4096,
            segments: None,
            page_size,
            numa_node: None,
        };
        Device::new("test", limits, budget.clone(), Arc::new(registrar))
    }

    #[test]
    fn what_is_idle_on_one_device_makes_room_on_another() {
        let budget = Arc::new(Budget::default());
        budget.set_limit(4096);
        let [first, second] = [(); 2].map(|()| device(&budget, 4096, Unregistered));
        let in_use = first.slots(1, 4096).unwrap();
        assert!(second.slots(1, 4096).is_err());
        drop(in_use);
        assert!(second.slots(1, 4096).is_ok());
    }

    #[test]
    fn a_registration_counts_every_page_that_it_touches() {
        let (budget, page) = (Arc::new(Budget::default()), 64 << 10);
        let slots = device(&budget, page, Unregistered).slots(19, 8192).unwrap();
        let first = slots[0].buffer.as_ptr().addr();
        let pages = (first + 19 * 8192 - 1) / page - first / page + 1;
        assert_eq!(budget.usage().registered_bytes, pages * page);
    }

    #[test]
    fn idle_registrations_give_way_to_any_refusal() {
        /// A card with room for one region, which does not say that this is what it lacks.
        #[derive(Default)]
        struct OneRegion(Arc<AtomicBool>);
        struct Taken(Arc<AtomicBool>);

        impl Registrar for OneRegion {
            fn register(&self, pinned: Pinned) -> Result<Key, Error> {
                match self.0.swap(true, Relaxed) {
                    true => Err(Error::new(ErrorKind::Io, "no")),
                    false => Ok(Arc::new((Taken(self.0.clone()), pinned))),
                }
            }
        }

        impl Drop for Taken {
            fn drop(&mut self) {
                self.0.store(false, Relaxed);
            }
        }

        let device = device(&Arc::default(), 4096, OneRegion::default());
        let in_use = device.slots(1, 4096).unwrap();
        assert!(device.slots(2, 4096).is_err());
        drop(in_use);
        assert!(device.slots(2, 4096).is_ok());
    }
}
