//! What a reactor asks of a link's driver, and what the driver may ask in return.

use std::{
    collections::VecDeque,
    fmt,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Waker,
    time::Duration,
};

use futures::future::BoxFuture;

use super::{Reactor, member::Member};
use crate::{Error, fabric::Routed, memory::footprint::Footprint};

/// A protocol that its link's reactor drives: see [`Link::attach`](crate::link::Link::attach).
///
/// It keeps the link behind a lock of its own, so that any thread can write frames too.
pub trait Driver: Send + Sync + 'static {
    /// Goes once round [the link's loop](crate::link), beginning with
    /// [`Link::take_turn`](crate::link::Link::take_turn).
    ///
    /// All of the reactor's links wait meanwhile. So it must not block, run a user's code or wake
    /// a task, and leaves those to `turn`.
    fn drive(&self, turn: &mut Turn<'_>);

    /// Runs a user's code, after [`Turn::ask_to_serve`]. It is on the reactor's task.
    ///
    /// If it blocks, another task takes the reactor over and gives the link a turn, which may ask for
    /// a second call of this while the first is still running.
    fn serve(&self, _serving: &mut Serving<'_>) {}

    /// Adds the memory that its turns touch, its link's included. A reactor with many links asks now and
    /// then, under the same rules as for a turn.
    fn trace(&self, _footprint: &mut Footprint) {}

    /// It will be driven no more, since its runtime has shut down or it has panicked.
    fn stop(&self, cause: Error);
}

/// Something that may block, and so is done with the role released.
pub(super) enum Job {
    Serve(Arc<Member>),
    Run(Errand),
}

pub(super) enum Errand {
    Call(Box<dyn FnOnce() + Send>),
    Drop(Box<dyn Send>),
}

impl Errand {
    pub(super) fn run(self) {
        match self {
            Self::Call(call) => call(),
            Self::Drop(value) => drop(value),
        }
    }
}

/// What turns have left for the reactor's task.
#[derive(Default)]
pub(super) struct Backlog {
    pub(super) jobs: VecDeque<Job>,
    pub(super) wakers: Vec<Waker>,
    pub(super) spawns: Vec<BoxFuture<'static, ()>>,
    /// Since the task last let others run. A turn, a job, a call and a KiB that is copied each count one.
    pub(super) work: usize,
}

/// One call of [`Driver::drive`].
pub struct Turn<'a> {
    pub(super) member: &'a Arc<Member>,
    pub(super) backlog: &'a mut Backlog,
    pub(crate) routed: &'a mut [Routed],
    pub(super) standstill: Option<Duration>,
    pub(super) is_awaited: bool,
}

impl<'a> Turn<'a> {
    /// Gives the link another turn.
    pub fn waker(&self) -> &'a Waker {
        &self.member.waker
    }

    pub(crate) fn count_bytes(&mut self, bytes: u64) {
        self.backlog.work += (bytes >> 10) as usize;
    }

    /// Wakes a task, after the jobs that have been asked for so far.
    #[inline]
    pub fn wake(&mut self, task: Waker) {
        self.backlog.wakers.push(task);
    }

    /// Runs `job`, which may block or panic, soon after this turn.
    pub fn defer(&mut self, job: impl FnOnce() + Send + 'static) {
        self.backlog
            .jobs
            .push_back(Job::Run(Errand::Call(Box::new(job))));
    }

    /// Drops `value`, which may block or panic, soon after this turn.
    pub fn discard(&mut self, value: Box<dyn Send>) {
        self.backlog.jobs.push_back(Job::Run(Errand::Drop(value)));
    }

    /// [Defers](Self::defer) `job`, and then gives the link another turn.
    #[inline(never)]
    pub(crate) fn defer_and_return(&mut self, job: Box<dyn FnOnce() + Send>) {
        let waker = self.waker().clone();
        self.defer(move || {
            job();
            waker.wake();
        });
    }

    /// Has [`Driver::serve`] called soon after this turn.
    #[inline]
    pub fn ask_to_serve(&mut self) {
        self.backlog.jobs.push_back(Job::Serve(self.member.clone()));
    }

    /// How long the runtime has stood still, if the turn is taken in its place. Its timers do not
    /// fire meanwhile, so look at the clock.
    pub fn standstill(&self) -> Option<Duration> {
        self.standstill
    }

    /// Asks for frequent turns during a standstill, since somebody waits for this link.
    pub fn mark_awaited(&mut self) {
        self.is_awaited = true;
    }
}

/// One call of [`Driver::serve`].
pub struct Serving<'a> {
    pub(super) reactor: &'a Reactor,
    pub(super) member: &'a Member,
    pub(super) task: u64,
    pub(super) work: usize,
    pub(super) has_spawned: bool,
}

impl<'a> Serving<'a> {
    /// Gives the link another turn.
    pub fn waker(&self) -> &'a Waker {
        &self.member.waker
    }

    /// Whether a task could run on another thread than this.
    pub fn has_other_workers(&self) -> bool {
        !self.reactor.has_one_worker
    }

    /// Whether another task has taken the reactor over. If so, it is time to return.
    pub fn is_relieved(&self) -> bool {
        self.reactor.task.load(Relaxed) != self.task
    }

    /// Counts one call or the like towards the point at which the runtime's other tasks get a turn.
    pub fn count_work(&mut self) {
        self.work += 1;
    }

    /// Starts a task where code that blocks later in this call cannot hold it up.
    pub fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        if self.reactor.has_one_worker {
            self.has_spawned = true;
            tokio::spawn(task);
        } else {
            let task = Box::pin(task);
            self.reactor.role.borrow().backlog.spawns.push(task);
        }
    }
}

impl fmt::Debug for Turn<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Turn").finish_non_exhaustive()
    }
}

impl fmt::Debug for Serving<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Serving").finish_non_exhaustive()
    }
}
