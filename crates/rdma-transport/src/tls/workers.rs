//! Where a handshake's computing is done.
//!
//! One signature can take a millisecond, and a user's verifier may block. On the runtime's own
//! threads, a crowd of new connections would hold up the calls of those that are open.

use std::{
    num::NonZero,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex},
    thread::available_parallelism,
};

use tokio::{sync::Semaphore, task::spawn_blocking};

use super::errors::failed;
use crate::{Error, ErrorKind, Scheme, sync::lock};

/// Lets the handshakes of one set of settings use half of the cores at most, or two threads.
pub(crate) struct Workers(Arc<Semaphore>);

impl Workers {
    pub(crate) fn new() -> Self {
        let cores = available_parallelism().map_or(1, NonZero::get);
        Self(Arc::new(Semaphore::new((cores / 2).max(2))))
    }

    pub(crate) async fn run<T: Send + 'static>(
        &self,
        scheme: Scheme,
        step: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        let step = || catch_unwind(AssertUnwindSafe(step));
        let outcome = match scheme {
            // A simulation replays only while it stays on one thread.
            Scheme::Mem => step(),
            _ => {
                // The step keeps the permit, since giving up the wait does not stop it.
                let permit = self.0.clone().acquire_owned().await;
                let job = Arc::new(Mutex::new(Some((step, permit))));
                let queued = job.clone();
                let take = move || lock(&queued).take();
                let run = move || take().map(|(step, _permit)| step());
                // Without a thread tokio panics, and keeps the job until it next starts one.
                let Ok(finished) = catch_unwind(AssertUnwindSafe(|| spawn_blocking(run))) else {
                    let _unrun = lock(&job).take();
                    let text = "no thread could be started for the TLS handshake";
                    return Err(Error::new(ErrorKind::Io, text));
                };
                let outcome = finished.await.ok().flatten();
                outcome.ok_or_else(|| failed("the runtime is shutting down"))?
            }
        };
        outcome.map_err(|_| failed("a certificate verifier or resolver panicked"))
    }
}
