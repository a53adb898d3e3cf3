//! Locking that survives a panic elsewhere. `tests/interleavings.rs` puts loom's types in place of
//! these.

pub(crate) use std::sync::Mutex;
pub(crate) use std::sync::atomic::AtomicBool;
use std::sync::{MutexGuard, PoisonError};

/// Locks a mutex whose data stays consistent even if a holder panicked.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
