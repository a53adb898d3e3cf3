//! A waker that remembers being woken, so that the data path polls rare sources (CM events,
//! timers) only when one of them has something to say.
//!
//! No wake-up is lost because each side works in a fixed order. A source makes its event visible,
//! raises the flag and then wakes the task. The task lowers the flag and then polls every source.

use std::{
    sync::{
        Arc,
        atomic::Ordering::{Acquire, Relaxed, Release},
    },
    task::{Context, Wake, Waker},
};

use crate::sync::AtomicBool;

pub(crate) struct WakeFlag(Arc<Shared>);

struct Shared {
    raised: AtomicBool,
    task: Waker,
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        // A plain store would hide what another source did before it raised the flag.
        self.raised.swap(true, Release);
        self.task.wake_by_ref();
    }
}

impl WakeFlag {
    pub(crate) fn new() -> Self {
        Self::raised_for(Waker::noop())
    }

    fn raised_for(task: &Waker) -> Self {
        Self(Arc::new(Shared {
            raised: AtomicBool::new(true),
            task: task.clone(),
        }))
    }

    pub(crate) fn raise(&self) {
        self.0.clone().wake();
    }

    /// Returns the waker to poll the sources with, if the flag was raised or the task has changed.
    #[inline]
    pub(crate) fn take(&mut self, cx: &Context<'_>) -> Option<Waker> {
        if !self.0.task.will_wake(cx.waker()) {
            *self = Self::raised_for(cx.waker());
        }
        let raised = self.0.raised.load(Relaxed) && self.0.raised.swap(false, Acquire);
        raised.then(|| self.0.clone().into())
    }
}
