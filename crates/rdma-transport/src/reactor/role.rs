//! Handing the polling role from thread to thread, and waking its task, with nothing lost.
//!
//! The role is a lock round a reactor's duties. Anyone may post a notice for whoever holds it next.
//! Some duties are only for the reactor's task, so the invariant is that the task never sleeps while
//! a notice or a duty is left. Two orders keep it. The task leaves its waker while it still holds
//! the role and has seen both empty. Everyone else first adds the notice or leaves the duty, and then
//! takes that waker.

use std::{
    mem,
    ops::{Deref, DerefMut},
    sync::atomic::Ordering::{AcqRel, Relaxed},
    task::Waker,
};

use crate::sync::{AtomicBool, Mutex, MutexGuard, lock, try_lock};

pub(super) trait Duties {
    /// Whether the task has something to do.
    fn are_left(&self) -> bool;
}

pub(super) struct Role<N, D> {
    duties: Mutex<D>,
    /// Changes only under the inbox's lock. It lets a spinning holder look without that.
    has_notices: AtomicBool,
    inbox: Mutex<Inbox<N>>,
}

struct Inbox<N> {
    notices: Vec<N>,
    sleeper: Option<Waker>,
    is_closed: bool,
}

/// The role, in other hands than the task's.
pub(super) struct Borrowed<'a, N, D: Duties> {
    role: &'a Role<N, D>,
    duties: MutexGuard<'a, D>,
}

impl<N, D: Duties> Role<N, D> {
    pub(super) fn new(duties: D) -> Self {
        Self {
            duties: Mutex::new(duties),
            has_notices: AtomicBool::new(false),
            inbox: Mutex::new(Inbox {
                notices: Vec::new(),
                sleeper: None,
                is_closed: false,
            }),
        }
    }

    /// For the task. No holder runs a user's code, so the wait is short.
    pub(super) fn take(&self) -> MutexGuard<'_, D> {
        lock(&self.duties)
    }

    pub(super) fn borrow(&self) -> Borrowed<'_, N, D> {
        let duties = self.take();
        Borrowed { role: self, duties }
    }

    pub(super) fn try_borrow(&self) -> Option<Borrowed<'_, N, D>> {
        try_lock(&self.duties).map(|duties| Borrowed { role: self, duties })
    }

    /// Gives the notice back if the role has been closed.
    pub(super) fn post(&self, notice: N) -> Result<(), N> {
        let mut inbox = lock(&self.inbox);
        if inbox.is_closed {
            return Err(notice);
        }
        inbox.notices.push(notice);
        self.has_notices.store(true, Relaxed);
        wake(inbox);
        Ok(())
    }

    pub(super) fn has_notices(&self) -> bool {
        self.has_notices.load(Relaxed)
    }

    /// Moves the notices to `empty`.
    pub(super) fn take_notices(&self, empty: &mut Vec<N>) {
        if self.has_notices() {
            let mut inbox = lock(&self.inbox);
            self.has_notices.store(false, Relaxed);
            mem::swap(&mut inbox.notices, empty);
        }
    }

    /// Returns false if the task has to come back instead.
    pub(super) fn sleep(&self, held: &D, task: &Waker) -> bool {
        let mut inbox = lock(&self.inbox);
        let may_sleep = inbox.notices.is_empty() && !held.are_left();
        inbox.sleeper = may_sleep.then(|| task.clone());
        may_sleep
    }

    /// The task runs, perhaps woken by a socket or a timer, and needs no further waking.
    pub(super) fn on_woken(&self, _held: &D) {
        lock(&self.inbox).sleeper = None;
    }

    pub(super) fn is_asleep(&self) -> bool {
        lock(&self.inbox).sleeper.is_some()
    }

    pub(super) fn wake(&self) {
        wake(lock(&self.inbox));
    }

    pub(super) fn is_closed(&self) -> bool {
        lock(&self.inbox).is_closed
    }

    /// Takes no more notices.
    pub(super) fn close(&self) {
        let mut inbox = lock(&self.inbox);
        inbox.is_closed = true;
        wake(inbox);
    }
}

fn wake<N>(mut inbox: MutexGuard<'_, Inbox<N>>) {
    let sleeper = inbox.sleeper.take();
    drop(inbox);
    sleeper.into_iter().for_each(Waker::wake);
}

impl<N, D: Duties> Deref for Borrowed<'_, N, D> {
    type Target = D;

    fn deref(&self) -> &D {
        &self.duties
    }
}

impl<N, D: Duties> DerefMut for Borrowed<'_, N, D> {
    fn deref_mut(&mut self) -> &mut D {
        &mut self.duties
    }
}

impl<N, D: Duties> Drop for Borrowed<'_, N, D> {
    fn drop(&mut self) {
        if self.duties.are_left() {
            self.role.wake();
        }
    }
}

/// Keeps a link from being in line twice.
pub(super) struct Scheduled(AtomicBool);

impl Scheduled {
    pub(super) fn new() -> Self {
        Self(AtomicBool::new(false))
    }

    /// Returns whether a notice has to be posted.
    pub(super) fn set(&self) -> bool {
        !self.0.swap(true, AcqRel)
    }

    /// Before the link's turn, which then sees what those did who found it in line.
    pub(super) fn clear(&self) {
        self.0.swap(false, AcqRel);
    }
}
