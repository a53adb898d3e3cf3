//! Giving memory back to the system after many connections have closed.
//!
//! A connection's memory is many small allocations. glibc keeps such pages for the process unless
//! they lie at the very end of its heap, and gives the others back only when it is asked to.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use crate::memory::Device;

/// Fewer connections than this hold too little to be worth it.
const MIN_CLOSED: usize = 128;
/// Queue pairs are destroyed in the background. A pause this long shows that they all have been.
const SETTLING_TIME: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Release {
    /// The most connections that the process has had since the last release.
    peak: usize,
    /// The device, and when its slots in use were last found to have fallen, and to how many bytes.
    pending: Option<(Weak<Device>, Instant, Option<usize>)>,
}

impl Release {
    /// One of the process's `open` connections is closing.
    pub(super) fn on_close(&mut self, open: usize, device: &Arc<Device>) {
        self.peak = self.peak.max(open);
        if self.pending.is_none() && open <= self.peak / 2 && self.peak - open >= MIN_CLOSED {
            self.pending = Some((Arc::downgrade(device), Instant::now(), Some(usize::MAX)));
        }
    }

    pub(super) fn is_pending(&self) -> bool {
        self.pending.is_some()
    }

    /// The work, which is too slow to be done under a lock.
    pub(super) fn take_if_due(&mut self) -> Option<impl FnOnce() + use<>> {
        let (device, since, before) = self.pending.as_mut()?;
        let device = device.upgrade();
        let in_use = device.as_ref().map(|it| it.slot_stats().bytes_in_use);
        if in_use < *before {
            (*since, *before) = (Instant::now(), in_use);
        }
        (since.elapsed() >= SETTLING_TIME).then(|| {
            *self = Self::default();
            || {
                device.inspect(|device| device.drop_idle_slots());
                trim_heap();
            }
        })
    }
}

fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu", not(miri)))]
    #[allow(unsafe_code)]
    // SAFETY: the call takes an integer, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
