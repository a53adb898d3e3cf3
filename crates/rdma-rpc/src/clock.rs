//! Timers that must fire even while a channel's runtime stands still, as those of callers outside tokio.

use std::{
    sync::{Arc, Mutex, Weak},
    thread,
};

use rdma_transport::Process;
use tokio::{
    runtime::{Builder, Handle},
    sync::oneshot,
    time::{Instant, Sleep, sleep_until},
};

use crate::sync::lock;

/// A thread with a runtime that keeps time, and has no sockets. It ends when this is dropped.
pub(crate) struct Clock {
    pub(crate) runtime: Handle,
    process: Process,
    _running: oneshot::Sender<()>,
}

impl Clock {
    /// The process's one. `None` if its thread cannot be started.
    pub(crate) fn shared() -> Option<Arc<Self>> {
        static SHARED: Mutex<Weak<Clock>> = Mutex::new(Weak::new());
        let mut shared = lock(&SHARED);
        let running = shared.upgrade().filter(|it| it.process.is_current());
        let clock = running.or_else(|| Self::start().ok().map(Arc::new))?;
        *shared = Arc::downgrade(&clock);
        Some(clock)
    }

    fn start() -> std::io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_time().build()?;
        let (handle, (_running, stopped)) = (runtime.handle().clone(), oneshot::channel());
        let thread = thread::Builder::new().name("rdma-clock".into());
        thread.spawn(move || runtime.block_on(stopped))?;
        Ok(Self {
            runtime: handle,
            process: Process::current(),
            _running,
        })
    }

    /// It must not outlive the clock.
    pub(crate) fn sleep_until(&self, at: Instant) -> Sleep {
        let _entered = self.runtime.enter();
        sleep_until(at)
    }
}
