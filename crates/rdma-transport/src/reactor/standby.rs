//! The one thread that steps in for any reactor that nobody has turned.
//!
//! A reactor's task can be held up in three ways. A job of its own blocks. It is queued on a worker
//! that blocks, where no other can steal it. Or it sleeps, and the worker that was reading sockets and
//! timers blocks, which no other takes over until something wakes one (tokio's issue 4730).
//!
//! So this thread wakes each sleeping task now and then, and spawns a new task for one that is awake
//! and does not run. If the new one does not run either, the whole runtime stands still. The thread
//! then takes the turns of clients' links itself, which keeps their calls, deadlines and keepalives
//! going. It leaves servers' links alone, since a server that cannot serve has to be found dead.

use std::{
    mem,
    sync::{Arc, Mutex, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    Reactor,
    release::Release,
    task::{self, run_contained},
    turn::Job,
};
use crate::{memory::Device, sync::lock};

/// The time between two looks while some reactor is in use, and otherwise.
const CLOSE_WATCH: Duration = Duration::from_millis(5);
const IDLE_WATCH: Duration = Duration::from_millis(100);
/// A runtime that has not run a reactor's task for this long stands still.
const STANDSTILL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Standby(Mutex<Shared>);

#[derive(Default)]
struct Shared {
    new: Vec<Watch>,
    release: Release,
    has_thread: bool,
}

struct Watch {
    reactor: Weak<Reactor>,
    polls: u64,
    busy_polls: u64,
    /// Since when the task has been due to run, on its runtime's clock. A test that has paused that
    /// clock is thus left to itself.
    due_since: Option<Instant>,
    /// The number of the last task that was spawned.
    task: u64,
}

impl Standby {
    pub(super) fn watch(self: &Arc<Self>, reactor: &Arc<Reactor>) {
        let mut shared = lock(&self.0);
        shared.new.retain(|watch| watch.reactor.strong_count() > 0);
        shared.new.push(Watch {
            reactor: Arc::downgrade(reactor),
            polls: 0,
            busy_polls: 0,
            due_since: None,
            task: 0,
        });
        drop(shared);
        self.start();
    }

    /// The thread ends when it has nothing left to watch.
    pub(super) fn start(self: &Arc<Self>) {
        let mut shared = lock(&self.0);
        if !shared.has_thread && !shared.new.is_empty() {
            let (standby, thread) = (self.clone(), std::thread::Builder::new());
            let started = thread
                .name("rdma-standby".into())
                .spawn(move || standby.run());
            let warn = |error: &_| tracing::warn!(%error, "for now, a task that blocks can stall connections");
            shared.has_thread = started.inspect_err(warn).is_ok();
        }
    }

    pub(super) fn on_close(&self, open: usize, device: &Arc<Device>) {
        lock(&self.0).release.on_close(open, device);
    }

    fn run(&self) {
        let (mut watches, mut pause) = (Vec::new(), CLOSE_WATCH);
        loop {
            std::thread::sleep(mem::replace(&mut pause, IDLE_WATCH));
            let mut shared = lock(&self.0);
            watches.append(&mut shared.new);
            let release = shared.release.take_if_due();
            if watches.is_empty() && release.is_none() && !shared.release.is_pending() {
                shared.has_thread = false;
                return;
            }
            drop(shared);
            release.into_iter().for_each(|release| release());
            watches.retain_mut(|watch| {
                let reactor = watch.reactor.upgrade();
                let mut look = |reactor| {
                    if watch.look(reactor) {
                        pause = CLOSE_WATCH;
                    }
                };
                reactor.map(|it| run_contained(|| look(it))).is_some()
            });
        }
    }
}

impl Watch {
    /// Returns whether to look again soon.
    fn look(&mut self, reactor: Arc<Reactor>) -> bool {
        let _entered = reactor.runtime.enter();
        let (now, has_workers) = (Instant::now(), !reactor.has_one_worker);
        let (polls, busy_polls) = (
            reactor.polls.load(Relaxed),
            reactor.busy_polls.load(Relaxed),
        );
        let is_in_use = mem::replace(&mut self.busy_polls, busy_polls) != busy_polls;
        if mem::replace(&mut self.polls, polls) != polls {
            self.due_since = None;
        }
        let Some(since) = self.due_since else {
            // One thread has no other worker to wake, so it is left asleep until its timer is overdue.
            if has_workers || lock(&reactor.ticker).next().is_some_and(|at| at < now) {
                reactor.role.wake();
            }
            self.due_since = (!reactor.role.is_asleep()).then_some(now);
            return has_workers && is_in_use;
        };
        let Some(mut duties) = reactor.role.try_borrow() else {
            return has_workers;
        };
        if duties.is_stopped {
            return false;
        } else if has_workers && reactor.task.load(Relaxed) == self.task {
            drop(duties);
            self.task += 1;
            task::spawn(reactor.clone(), self.task);
            return true;
        } else if now - since < STANDSTILL {
            return has_workers;
        }
        reactor.advance_ticks(now);
        let is_awaited = duties.stand_in(&reactor, Some(now - since));
        let is_run = |job: &Job| matches!(job, Job::Run(_));
        let (jobs, others) = duties.backlog.jobs.drain(..).partition(is_run);
        duties.backlog.jobs = others;
        let wakers = mem::take(&mut duties.backlog.wakers);
        drop(duties);
        wakers.into_iter().for_each(|waker| waker.wake());
        for job in jobs {
            if let Job::Run(job) = job {
                // These threads run even while the runtime does not.
                reactor
                    .runtime
                    .spawn_blocking(|| run_contained(|| job.run()));
            }
        }
        is_awaited
    }
}
