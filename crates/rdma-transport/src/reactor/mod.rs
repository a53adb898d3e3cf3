//! What the connections on one runtime and one device share: completion queues, a pool of slots, a
//! timer, and the task that serves them.
//!
//! The task only hands out completions and ticks. Each link is still driven by its owner's task, so
//! nothing that one connection does can hold the reactor up.

mod release;
mod rescue;
mod spin;
mod task;
pub(crate) mod ticker;

use std::{
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed},
    },
    task::Waker,
    time::Duration,
};

use tokio::{runtime::Handle, time::Instant};

use self::ticker::{Ticker, Ticks};
use crate::{
    Config, Error, Wait,
    fabric::{Endpoint, SharedCompletions},
    memory::{Device, slot_pool::SlotPool},
    sync::lock,
};

/// A runtime gets another reactor, up to one for each worker, once each has this many connections.
const CROWD: usize = 64;

/// After a gap this long in their new work, a reactor's links may have news that is yet to be read.
const PAUSE_MILLIS: u64 = 100;

/// The bits of [`Reactor::traffic`].
const SENT: u8 = 1;
const RECEIVED: u8 = 2;
/// The task would spin if it were woken.
const ASLEEP: u8 = 4;

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    reactors: Vec::new(),
    has_rescuer: false,
});

struct Registry {
    /// Each with its number of connections.
    reactors: Vec<(Arc<Reactor>, usize)>,
    has_rescuer: bool,
}

struct Reactor {
    runtime: Handle,
    device: Arc<Device>,
    wait: Wait,
    slot_size: usize,
    /// The seats own it, so that it goes with the last of them and need not wait for the task.
    slots: Weak<SlotPool>,
    /// `None` on a fabric whose endpoints wake their own tasks.
    completions: Option<Arc<dyn SharedCompletions>>,
    /// What links last did. It only guides the spinning, so an update that is lost does no harm.
    traffic: AtomicU8,
    /// A notification has ended a sleep, and no link has counted it yet.
    notified: AtomicBool,
    /// About when a link last took new work, in milliseconds since `started`.
    busy_at: AtomicU64,
    started: Instant,
    control: Mutex<Control>,
}

struct Control {
    /// Has the task look at the rest of this.
    waker: Waker,
    /// Only the task of this number serves the reactor. `None` once it has stopped.
    task: Option<u64>,
    probe: rescue::Probe,
    ticker: Ticker,
}

/// A connection's place on a reactor, which stops when it has no connection left.
pub(crate) struct Seat {
    reactor: Arc<Reactor>,
    slots: Arc<SlotPool>,
}

impl Seat {
    /// On the current runtime. Connections whose settings differ get different reactors.
    pub(crate) fn new(endpoint: &dyn Endpoint, config: &Config) -> Result<Self, Error> {
        let (runtime, device) = (Handle::current(), endpoint.device());
        let (_, slot_size) = config.packet_and_slot(device.limits.default_slot_size);
        let workers = runtime.metrics().num_workers();
        let mut registry = lock(&REGISTRY);
        let suitable = registry.reactors.iter_mut().filter(|(reactor, _)| {
            reactor.runtime.id() == runtime.id()
                && Arc::ptr_eq(&reactor.device, device)
                && (reactor.wait, reactor.slot_size) == (config.wait, slot_size)
        });
        let suitable: Vec<_> = suitable.collect();
        let may_add = suitable.len() < workers;
        let emptiest = suitable.into_iter().min_by_key(|(_, members)| *members);
        if let Some((reactor, members)) = emptiest.filter(|it| it.1 < CROWD || !may_add)
            && let Some(slots) = reactor.slots.upgrade()
        {
            *members += 1;
            slots.set_members(*members);
            let reactor = reactor.clone();
            return Ok(Self { reactor, slots });
        }
        let slots = SlotPool::new(device.clone(), slot_size);
        let reactor = Arc::new(Reactor {
            completions: endpoint.shared_completions()?,
            runtime,
            device: device.clone(),
            wait: config.wait,
            slot_size,
            slots: Arc::downgrade(&slots),
            traffic: AtomicU8::new(0),
            notified: AtomicBool::new(false),
            busy_at: AtomicU64::new(0),
            started: Instant::now(),
            control: Mutex::new(Control {
                waker: Waker::noop().clone(),
                task: Some(0),
                probe: rescue::Probe::Answered,
                ticker: Ticker::default(),
            }),
        });
        registry.reactors.push((reactor.clone(), 1));
        if workers > 1 && !registry.has_rescuer {
            registry.has_rescuer = rescue::start();
        }
        drop(registry);
        task::spawn(reactor.clone(), 0);
        Ok(Self { reactor, slots })
    }

    #[inline]
    pub(crate) fn slots(&self) -> &Arc<SlotPool> {
        &self.slots
    }

    pub(crate) fn completions(&self) -> Option<&Arc<dyn SharedCompletions>> {
        self.reactor.completions.as_ref()
    }

    /// Starts counting a tick every `period`.
    pub(crate) fn ticks(&self, period: Duration) -> Ticks {
        let mut control = lock(&self.reactor.control);
        let (ticks, is_next) = control.ticker.add(period);
        if is_next {
            control.waker.wake_by_ref();
        }
        ticks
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
    #[inline]
    pub(crate) fn on_sent(&self) {
        self.reactor.on_traffic(SENT);
    }

    #[inline]
    pub(crate) fn on_received(&self) {
        self.reactor.on_traffic(RECEIVED);
    }

    /// True for the first link that asks after a notification has ended the reactor's sleep.
    #[inline]
    pub(crate) fn take_notification(&self) -> bool {
        self.reactor.notified.load(Relaxed) && self.reactor.notified.swap(false, Relaxed)
    }
}

impl Reactor {
    #[inline]
    fn on_traffic(&self, kind: u8) {
        let before = self.traffic.load(Relaxed);
        if before != kind {
            self.traffic.store(kind, Relaxed);
            if before == ASLEEP {
                lock(&self.control).waker.wake_by_ref();
            }
        }
    }

    /// Ends the task, and fails the queue pairs that are left.
    fn stop(&self) {
        let mut control = lock(&self.control);
        control.task = None;
        let task = std::mem::replace(&mut control.waker, Waker::noop().clone());
        drop(control);
        task.wake();
        if let Some(completions) = &self.completions {
            completions.close();
        }
    }
}

impl Registry {
    fn position(&self, reactor: &Arc<Reactor>) -> Option<usize> {
        let is_it = |(known, _): &(Arc<Reactor>, usize)| Arc::ptr_eq(known, reactor);
        self.reactors.iter().position(is_it)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut registry = lock(&REGISTRY);
        let open = registry.reactors.iter().map(|(_, members)| members).sum();
        let Some(index) = registry.position(&self.reactor) else {
            return;
        };
        let members = &mut registry.reactors[index].1;
        *members -= 1;
        self.slots.set_members(*members);
        let unused = (*members == 0).then(|| registry.reactors.remove(index));
        drop(registry);
        if let Some((reactor, _)) = unused {
            reactor.stop();
        }
        release::on_close(open, &self.reactor.device);
    }
}
