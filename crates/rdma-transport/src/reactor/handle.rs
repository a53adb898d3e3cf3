//! Which reactor a new connection gets.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{runtime::Handle, time::Instant};

use super::{
    RECEIVED, Reactor, Running, SENT,
    duties::{Notice, Source},
    standby::Standby,
    task,
    ticker::Ticks,
};
use crate::{
    Config, Error, Process,
    fabric::{Endpoint, SharedCompletions},
    memory::{Device, slot_pool::SlotPool},
    sync::lock,
};

/// A runtime gets another reactor for a card, up to one for each worker, once each has this many
/// connections. Other fabrics do not spin, so there each connection is reason enough.
const CROWD: usize = 64;

/// After a gap this long in their new work, a reactor's links may have news that is yet to be read.
const PAUSE_MILLIS: u64 = 100;

static REGISTRY: Mutex<Option<Registry>> = Mutex::new(None);

struct Registry {
    /// A forked child has none of its parent's threads, and so starts afresh.
    process: Process,
    /// By their device's serial. Each name on `mem://` is a device, so there can be thousands.
    reactors: BTreeMap<u64, Vec<Arc<Resources>>>,
    /// How many handles there are.
    open: usize,
    standby: Arc<Standby>,
}

/// What a reactor has of its device. It goes with the last handle, though the task may go on for a
/// suspended session.
struct Resources {
    running: Arc<Running>,
    device: Arc<Device>,
    slots: Arc<SlotPool>,
    /// `None` on a fabric whose endpoints wake their own links.
    completions: Option<Arc<dyn SharedCompletions>>,
}

/// A connection's place on a reactor.
pub(crate) struct ReactorHandle {
    reactor: Arc<Reactor>,
    resources: Arc<Resources>,
}

impl ReactorHandle {
    /// On the current runtime. Connections whose settings differ get different reactors.
    pub(crate) fn new(endpoint: &dyn Endpoint, config: &Config) -> Result<Self, Error> {
        let (runtime, device) = (Handle::current(), endpoint.device());
        let (_, slot_size) = config.packet_and_slot(device.limits.default_slot_size);
        let mut guard = lock(&REGISTRY);
        std::mem::forget(guard.take_if(|it| !it.process.is_current()));
        let registry = guard.get_or_insert_with(|| Registry {
            process: Process::current(),
            reactors: BTreeMap::new(),
            open: 0,
            standby: Arc::default(),
        });
        let on_device = registry.reactors.get(&device.serial).into_iter().flatten();
        let suitable = on_device.filter(|resources| {
            resources.reactor().runtime.id() == runtime.id()
                && (resources.reactor().wait, resources.slots.slot_size) == (config.wait, slot_size)
        });
        let may_add = suitable.clone().count() < runtime.metrics().num_workers();
        let has_space = |resources: &&Arc<Resources>| {
            resources.completions.is_some() && resources.handles() < CROWD
        };
        let emptiest = suitable.min_by_key(|resources| resources.handles());
        if let Some(resources) = emptiest.filter(|resources| !may_add || has_space(resources)) {
            return Ok(Self::on(resources.clone(), &mut registry.open));
        }
        let slots = SlotPool::new(device.clone(), slot_size);
        let completions = endpoint.shared_completions()?;
        let source = Source {
            completions: completions.clone(),
            slots: Arc::downgrade(&slots),
        };
        let handle = Self::on(
            Arc::new(Resources {
                running: Reactor::start(runtime, device.serial, config.wait, source),
                device: device.clone(),
                slots,
                completions,
            }),
            &mut registry.open,
        );
        registry
            .reactors
            .entry(device.serial)
            .or_default()
            .push(handle.resources.clone());
        registry.standby.watch(&handle.reactor);
        drop(guard);
        task::spawn(handle.reactor.clone(), 0);
        Ok(handle)
    }

    fn on(resources: Arc<Resources>, open: &mut usize) -> Self {
        *open += 1;
        let reactor = resources.reactor().clone();
        resources
            .slots
            .set_members(reactor.handles.fetch_add(1, Relaxed) + 1);
        Self { reactor, resources }
    }

    pub(crate) fn running(&self) -> &Arc<Running> {
        &self.resources.running
    }

    pub(crate) fn slots(&self) -> &Arc<SlotPool> {
        &self.resources.slots
    }

    pub(crate) fn completions(&self) -> Option<&Arc<dyn SharedCompletions>> {
        self.resources.completions.as_ref()
    }

    /// Whether its runtime is ending.
    pub(crate) fn has_stopped(&self) -> bool {
        self.reactor.role.is_closed()
    }

    pub(crate) fn has_other_workers(&self) -> bool {
        !self.reactor.has_one_worker
    }

    /// Starts counting a tick every `period`.
    pub(crate) fn ticks(&self, period: Duration) -> Ticks {
        let (ticks, is_next) = lock(&self.reactor.ticker).add(period);
        if is_next {
            let _ = self.reactor.role.post(Notice::EarlierTick);
        }
        ticks
    }

    /// Counts the ticks that are due, in case the timer has yet to say so.
    pub(crate) fn catch_up(&self, now: Instant) {
        self.reactor.advance_ticks(now);
    }

    /// Whether some link has just been taking new work.
    pub(crate) fn was_busy(&self, now: Instant) -> bool {
        self.millis(now) < self.reactor.busy_at.load(Relaxed) + PAUSE_MILLIS
    }

    pub(crate) fn mark_busy(&self, now: Instant) {
        self.reactor.busy_at.store(self.millis(now), Relaxed);
    }

    fn millis(&self, now: Instant) -> u64 {
        (now - self.reactor.started).as_millis() as u64
    }

    /// Frames have left, so an answer is worth spinning for.
    pub(crate) fn on_sent(&self) {
        self.reactor.on_traffic(SENT);
    }

    #[inline]
    pub(crate) fn on_received(&self) {
        self.reactor.on_traffic(RECEIVED);
    }

    /// True for the first link that asks after a notification has ended the reactor's sleep.
    pub(crate) fn take_notification(&self) -> bool {
        self.reactor.notified.load(Relaxed) && self.reactor.notified.swap(false, Relaxed)
    }
}

impl Resources {
    fn reactor(&self) -> &Arc<Reactor> {
        &self.running.0
    }

    fn handles(&self) -> usize {
        self.reactor().handles.load(Relaxed)
    }
}

impl Registry {
    fn remove(&mut self, reactor: &Reactor) -> Option<Arc<Resources>> {
        let on_device = self.reactors.get_mut(&reactor.device)?;
        let resources = on_device.remove(
            on_device
                .iter()
                .position(|it| std::ptr::eq(&**it.reactor(), reactor))?,
        );
        if on_device.is_empty() {
            self.reactors.remove(&reactor.device);
        }
        Some(resources)
    }
}

/// Has new connections make another reactor.
pub(super) fn withdraw(reactor: &Reactor) {
    let resources = lock(&REGISTRY).as_mut().and_then(|it| it.remove(reactor));
    drop(resources);
}

/// Starts the standby thread, if a shortage of threads has so far prevented that.
pub(super) fn ensure_standby() {
    lock(&REGISTRY).iter().for_each(|it| it.standby.start());
}

impl Drop for ReactorHandle {
    fn drop(&mut self) {
        let mut guard = lock(&REGISTRY);
        let Some(registry) = guard.as_mut() else {
            return;
        };
        registry
            .standby
            .on_close(registry.open, &self.resources.device);
        // A forked child also drops its parent's.
        registry.open = registry.open.saturating_sub(1);
        let left = self.reactor.handles.fetch_sub(1, Relaxed) - 1;
        self.resources.slots.set_members(left);
        if left == 0 {
            // This handle still has the resources, so nothing of it is dropped under the lock.
            registry.remove(&self.reactor);
            let _ = self.reactor.role.post(Notice::Vacated);
        }
    }
}
