//! A waker that remembers being woken, so that the data path polls rare sources (CM events,
//! timers) only when one of them has something to say.

use std::{
    sync::{
        Arc,
        atomic::Ordering::{Acquire, Relaxed, Release},
    },
    task::{Context, Wake, Waker},
};

use crate::sync::AtomicBool;

pub(super) struct Alarm(Arc<Bell>);

struct Bell {
    rung: AtomicBool,
    task: Waker,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        // A plain store would hide what another source did before it rang.
        self.rung.swap(true, Release);
        self.task.wake_by_ref();
    }
}

impl Alarm {
    pub(super) fn new() -> Self {
        Self::rung_for(Waker::noop())
    }

    fn rung_for(task: &Waker) -> Self {
        Self(Arc::new(Bell {
            rung: AtomicBool::new(true),
            task: task.clone(),
        }))
    }

    pub(super) fn ring(&self) {
        self.0.clone().wake();
    }

    /// Returns the waker to poll the sources with, if the alarm has rung or the task has changed.
    #[inline]
    pub(super) fn take(&mut self, cx: &Context<'_>) -> Option<Waker> {
        if !self.0.task.will_wake(cx.waker()) {
            *self = Self::rung_for(cx.waker());
        }
        let rung = self.0.rung.load(Relaxed) && self.0.rung.swap(false, Acquire);
        rung.then(|| self.0.clone().into())
    }
}
