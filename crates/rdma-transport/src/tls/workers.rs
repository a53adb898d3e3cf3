//! Where a handshake's computing is done.
//!
//! One signature can take a millisecond, and a user's verifier may block. On the runtime's own
//! threads, a crowd of new connections would hold up the calls of those that are open.
//!
//! Under overload, first come first served would finish nothing: each handshake would get its turn just before its
//! time ran out. So one that has begun goes ahead of new ones, and of those the newest goes first.

use std::{
    num::NonZero,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    sync::{Arc, Mutex},
    thread::available_parallelism,
};

use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    task::spawn_blocking,
};

use super::errors::failed;
use crate::{Error, ErrorKind, Scheme, sync::lock};

/// Lets the handshakes of one set of settings use half of the cores at most, or two threads.
pub(crate) struct Workers {
    threads: Arc<Semaphore>,
    /// For new handshakes, of which no more are in line for the threads than there are threads.
    places: Semaphore,
    place_is_free: Notify,
}

/// A server's handshake has begun once it has answered, which is after its costly step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    New,
    Begun,
}

struct Place<'a>(&'a Workers);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.places.add_permits(1);
        self.0.place_is_free.notify_last();
    }
}

impl Workers {
    pub(crate) fn new() -> Self {
        let cores = available_parallelism().map_or(1, NonZero::get);
        Self::with_threads((cores / 2).max(2))
    }

    fn with_threads(count: usize) -> Self {
        Self {
            threads: Arc::new(Semaphore::new(count)),
            places: Semaphore::new(count),
            place_is_free: Notify::new(),
        }
    }

    async fn place(&self) -> Place<'_> {
        loop {
            let mut freed = pin!(self.place_is_free.notified());
            freed.as_mut().enable();
            if self.places.try_acquire().map(|it| it.forget()).is_ok() {
                return Place(self);
            }
            freed.await;
        }
    }

    async fn turn(&self, stage: Stage) -> Option<OwnedSemaphorePermit> {
        let _place = match stage {
            Stage::New => Some(self.place().await),
            Stage::Begun => None,
        };
        self.threads.clone().acquire_owned().await.ok()
    }

    pub(crate) async fn run<T: Send + 'static>(
        &self,
        scheme: Scheme,
        stage: Stage,
        step: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        let step = || catch_unwind(AssertUnwindSafe(step));
        let outcome = match scheme {
            // A simulation replays only while it stays on one thread.
            Scheme::Mem => step(),
            _ => {
                // The step keeps the permit, since giving up the wait does not stop it.
                let permit = self.turn(stage).await;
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

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;

    #[tokio::test]
    async fn a_handshake_that_has_begun_goes_first_and_then_the_newest() {
        let (workers, order) = (Workers::with_threads(1), Mutex::new(Vec::new()));
        let busy = workers.turn(Stage::New).await;
        let stages = [Stage::New, Stage::New, Stage::New, Stage::New, Stage::Begun];
        let steps = stages.into_iter().enumerate().map(async |(number, stage)| {
            let _turn = workers.turn(stage).await;
            lock(&order).push(number);
        });
        tokio::join!(biased; join_all(steps), async { drop(busy) });
        assert_eq!(*lock(&order), [0, 4, 3, 2, 1]);
    }
}
