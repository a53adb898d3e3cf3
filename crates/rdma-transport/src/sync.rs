//! Locking that survives a panic elsewhere.

/// `tests/interleavings.rs` puts loom's in its place.
pub(crate) use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks without panicking on poison, so that it can be used in `Drop`.
#[inline]
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
