//! What the connections on one runtime and one device share: completion queues, a pool of slots, a
//! timer, and the role of polling them.
//!
//! Whoever holds the [role](role) drives the [attached](member) links directly. Usually that is the
//! reactor's [task](task). A caller that has a thread to itself may take a turn, and the
//! [standby](standby) thread steps in when nobody has.
//!
//! The holder never runs a user's code and never wakes a task. What a turn leaves to be done stays
//! among the [duties](duties), where the next holder finds it. The task does it one job at a time with
//! the role released, and wakes tasks last, just before it returns to the runtime. Tokio keeps the
//! task that was woken last on the waker's thread, so an earlier wake-up could be stuck behind a job
//! that blocks. As it is, such a job holds up nothing but itself.

mod duties;
mod handle;
pub(crate) mod member;
mod prefetch;
mod release;
mod role;
mod spin;
mod standby;
mod task;
pub(crate) mod ticker;
pub(crate) mod turn;

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    runtime::{Handle, RuntimeFlavor},
    time::Instant,
};

pub(crate) use self::handle::ReactorHandle;
use self::{
    duties::{Duties, Notice, Source},
    member::Places,
    role::Role,
    ticker::Ticker,
};
use crate::{Wait, sync::lock};

/// The values of [`Reactor::traffic`].
const SENT: u8 = 1;
const RECEIVED: u8 = 2;
/// The task would spin if it were woken.
const ASLEEP: u8 = 3;

struct Reactor {
    role: Role<Notice, Duties>,
    /// What links last did. It only guides the spinning, so an update that is lost does no harm.
    traffic: AtomicU8,
    /// A notification has ended a sleep, and no link has counted it yet.
    notified: AtomicBool,
    /// How often the task has been polled, and how many of those polls found work.
    polls: AtomicU64,
    busy_polls: AtomicU64,
    /// The number of the task that serves it. It changes only under the role.
    task: AtomicU64,
    handles: AtomicUsize,
    /// About when a link last took new work, in milliseconds since `started`.
    busy_at: AtomicU64,
    started: Instant,
    runtime: Handle,
    /// Its device's serial.
    device: u64,
    has_one_worker: bool,
    wait: Wait,
    /// How long a caller that has its own thread may spin.
    caller_spin: Option<Duration>,
    ticker: Mutex<Ticker>,
    places: Mutex<Places>,
}

/// Keeps a reactor's task running. A link has one even while it has no queue pair.
pub(crate) struct Running(Arc<Reactor>);

impl Reactor {
    fn start(runtime: Handle, device: u64, wait: Wait, source: Source) -> Arc<Running> {
        let has_workers = runtime.runtime_flavor() != RuntimeFlavor::CurrentThread;
        let may_spin = has_workers && wait != Wait::Sleep;
        let card = source.completions.as_ref().filter(|it| !it.is_software());
        let reactor = Arc::new(Self {
            caller_spin: card.filter(|_| may_spin).map(|it| it.spin_limit()),
            role: Role::new(Duties::new(source)),
            traffic: AtomicU8::new(0),
            notified: AtomicBool::new(false),
            polls: AtomicU64::new(0),
            busy_polls: AtomicU64::new(0),
            task: AtomicU64::new(0),
            handles: AtomicUsize::new(0),
            busy_at: AtomicU64::new(0),
            started: Instant::now(),
            has_one_worker: runtime.metrics().num_workers() == 1,
            runtime,
            device,
            wait,
            ticker: Mutex::default(),
            places: Mutex::default(),
        });
        Arc::new(Running(reactor))
    }

    fn on_traffic(&self, kind: u8) {
        let before = self.traffic.load(Relaxed);
        if before != kind {
            self.traffic.store(kind, Relaxed);
            if before == ASLEEP {
                self.role.wake();
            }
        }
    }

    /// Counts the ticks that are due, and returns the time of the next.
    fn advance_ticks(&self, now: Instant) -> Option<Instant> {
        lock(&self.ticker).advance(now)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.role.post(Notice::Stop);
    }
}
