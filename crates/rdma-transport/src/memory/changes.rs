//! Telling whoever reports on memory that there is something to report.

use std::sync::OnceLock;

static WATCHER: OnceLock<fn()> = OnceLock::new();

/// Has `wake` called whenever [`usage`](super::usage) or a pool's [`stats`](super::BufferPool::stats) change.
/// Only the first function counts, and `rdma-rpc` gives one with its `metrics` feature.
///
/// It runs under this crate's locks, so it may do no more than wake a thread.
pub fn on_change(wake: fn()) {
    let _ = WATCHER.set(wake);
}

/// The caller holds the lock of what it changes, or has made the change.
#[inline]
pub(super) fn note() {
    WATCHER.get().inspect(|wake| wake());
}
