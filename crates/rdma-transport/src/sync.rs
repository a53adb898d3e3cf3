//! Locking that survives a panic elsewhere.

/// `tests/interleavings.rs` puts loom's in their place.
pub(crate) use std::sync::{Mutex, MutexGuard, atomic::AtomicBool};
use std::sync::{PoisonError, TryLockError};

/// Locks without panicking on poison, so that it can be used in `Drop`.
pub(crate) fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

/// Gives `work` to `offload` as a job, and waits for its result. If the future is dropped, work
/// that has not started never does.
pub(crate) async fn offloaded<T: Send + 'static>(
    offload: impl FnOnce(Box<dyn FnOnce() + Send>),
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    let (sender, result) = tokio::sync::oneshot::channel();
    let span = tracing::Span::current();
    offload(Box::new(move || {
        if !sender.is_closed() {
            let _ = sender.send(span.in_scope(work));
        }
    }));
    result.await.expect("an offloaded step panicked")
}

/// Keeps a test's paused clock from jumping to its next timer while a step is [`offloaded`]. Tokio takes the
/// runtime for idle then, unless one of its own blocking tasks runs.
pub(crate) fn hold_paused_clock() -> Option<std::sync::mpsc::Sender<()>> {
    let runtime = tokio::runtime::Handle::try_current().ok()?;
    let is_paused = tokio::time::Instant::now().elapsed().is_zero();
    is_paused.then(|| {
        let (hold, held) = std::sync::mpsc::channel();
        // A runtime's end waits for its blocking tasks, and the holder may outlive it.
        runtime.spawn_blocking(move || held.recv_timeout(std::time::Duration::from_secs(10)));
        hold
    })
}
