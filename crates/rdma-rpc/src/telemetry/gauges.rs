//! The gauges. A recorder cannot ask for a value as it is read, so each is set whenever it changes.
//!
//! They are set and not added to, so that a recorder which is installed late, or which forgets idle series, is right
//! again at the next change. Memory comes and goes under the library's locks, where no recorder may run. Such a change
//! only wakes the thread here.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicI64, Ordering::SeqCst},
    },
    thread::{self, Thread},
    time::Duration,
};

use metrics::{Gauge, gauge};
use rdma_transport::Process;

use super::record;
use crate::{
    memory::{self, BufferPool},
    proto::Side,
    sync::lock,
};

/// How often the thread reports, while memory keeps changing.
const PAUSE: Duration = Duration::from_millis(10);

static HAS_CHANGED: AtomicBool = AtomicBool::new(false);
static THREAD: Mutex<Option<(Process, Thread)>> = Mutex::new(None);

/// A count for the whole process.
pub(crate) struct Level(AtomicI64, fn() -> Gauge);

/// One of what a level counts, until it is dropped. Neither end may be under a lock.
pub(crate) struct Counted(&'static Level);

macro_rules! level {
    ($($key:tt)*) => { Level(AtomicI64::new(0), || gauge!($($key)*)) };
}

static CONNECTIONS: [Level; 2] = [
    level!("rdma_rpc_connections", "side" => "client"),
    level!("rdma_rpc_connections", "side" => "server"),
];
static CALLS: [Level; 2] = [
    level!("rdma_rpc_calls_in_flight", "side" => "client"),
    level!("rdma_rpc_calls_in_flight", "side" => "server"),
];
pub(super) static SUSPENDED_SESSIONS: Level = level!("rdma_rpc_suspended_sessions");

pub(super) fn calls(side: Side) -> &'static Level {
    &CALLS[usize::from(side == Side::Server)]
}

impl Level {
    /// This may be under a lock. [`publish`](Self::publish) has to follow it.
    pub(super) fn add(&self, step: i64) {
        self.0.fetch_add(step, SeqCst);
    }

    pub(super) fn publish(&self) {
        record(|| set_to(&self.1(), || self.0.load(SeqCst) as f64));
    }
}

/// Of two threads, the one with the older value may write last. It then finds that out, and writes again.
fn set_to(gauge: &Gauge, read: impl Fn() -> f64) {
    let mut value = read();
    loop {
        gauge.set(value);
        if std::mem::replace(&mut value, read()) == value {
            return;
        }
    }
}

impl Counted {
    fn new(level: &'static Level) -> Self {
        level.add(1);
        level.publish();
        Self(level)
    }

    pub(crate) fn connection(side: Side) -> Self {
        start_thread();
        let counted = Self::new(&CONNECTIONS[usize::from(side == Side::Server)]);
        refresh_gauges();
        counted
    }

    #[cfg(feature = "grpc")]
    pub(crate) fn served_call() -> Self {
        Self::new(calls(Side::Server))
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.add(-1);
        self.0.publish();
    }
}

/// Sets every gauge of the `metrics` feature now.
///
/// Those of memory follow each change within 10 ms by themselves, and the others at once. Call this before
/// rendering if even that is too late.
pub fn refresh_gauges() {
    let levels = CONNECTIONS
        .iter()
        .chain(&CALLS)
        .chain([&SUSPENDED_SESSIONS]);
    levels.for_each(Level::publish);
    let pool = || BufferPool::global().stats();
    record(|| {
        set_to(&gauge!("rdma_rpc_registered_bytes"), || {
            memory::usage().registered_bytes as f64
        });
        set_to(&gauge!("rdma_rpc_pool_in_use_bytes"), || {
            pool().bytes_in_use as f64
        });
        set_to(&gauge!("rdma_rpc_pool_idle_bytes"), || {
            pool().bytes_idle as f64
        });
    });
}

/// A forked child needs its own. If none can be started, the next connection tries again.
fn start_thread() {
    let mut running = lock(&THREAD);
    if running
        .as_ref()
        .is_some_and(|(process, _)| process.is_current())
    {
        return;
    }
    let report = || {
        loop {
            while HAS_CHANGED.swap(false, SeqCst) {
                refresh_gauges();
                thread::sleep(PAUSE);
            }
            thread::park();
        }
    };
    match thread::Builder::new()
        .name("rdma-gauges".into())
        .spawn(report)
    {
        Ok(started) => *running = Some((Process::current(), started.thread().clone())),
        Err(error) => tracing::warn!(%error, "for now, the gauges of memory can be out of date"),
    }
    memory::on_change(|| {
        if !HAS_CHANGED.load(SeqCst) && !HAS_CHANGED.swap(true, SeqCst) {
            lock(&THREAD).iter().for_each(|(_, thread)| thread.unpark());
        }
    });
}
