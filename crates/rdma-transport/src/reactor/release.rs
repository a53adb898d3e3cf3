//! Giving memory back to the system after many connections have closed.
//!
//! A connection's memory is many small allocations. glibc keeps such pages for the process unless
//! they lie at the very end of its heap, and gives the others back only when it is asked to.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use crate::{memory::Device, sync::lock};

/// Fewer connections than this hold too little to be worth it.
const MIN_CLOSED: usize = 128;
/// Queue pairs are destroyed in the background. A pause this long shows that they all have been.
const SETTLING_TIME: Duration = Duration::from_secs(3);

struct State {
    /// The most connections that the process has had since the last release.
    peak: usize,
    has_thread: bool,
}

static STATE: Mutex<State> = Mutex::new(State {
    peak: 0,
    has_thread: false,
});

/// One of the process's `open` connections is closing.
pub(super) fn on_close(open: usize, device: &Arc<Device>) {
    let mut state = lock(&STATE);
    state.peak = state.peak.max(open);
    if state.has_thread || open > state.peak / 2 || state.peak - open < MIN_CLOSED {
        return;
    }
    let (device, thread) = (Arc::downgrade(device), std::thread::Builder::new());
    let release = move || {
        let in_use = || device.upgrade().map(|it| it.slot_stats().bytes_in_use);
        loop {
            let before = in_use();
            std::thread::sleep(SETTLING_TIME);
            if in_use() >= before {
                break;
            }
        }
        *lock(&STATE) = State {
            peak: 0,
            has_thread: false,
        };
        device.upgrade().inspect(|device| device.drop_idle_slots());
        trim_heap();
    };
    state.has_thread = thread.name("rdma-release".into()).spawn(release).is_ok();
}

fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu", not(miri)))]
    #[allow(unsafe_code)]
    // SAFETY: the call takes an integer, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
