//! Telling a forked child from its parent, without a system call.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Stands for one process. A forked child has its parent's memory and descriptors, but none of its
/// threads, so it must not use a connection that the parent made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    /// The one that is running.
    pub fn current() -> Self {
        #[cfg(all(target_os = "linux", not(miri)))]
        {
            extern "C" fn in_child() {
                FORKS.fetch_add(1, Relaxed);
            }
            static WATCH: std::sync::Once = std::sync::Once::new();
            #[allow(unsafe_code)]
            // SAFETY: the handler touches only an atomic, which a child may do at once.
            WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        }
        Self(FORKS.load(Relaxed))
    }

    /// False in a child that has been forked from it.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}
