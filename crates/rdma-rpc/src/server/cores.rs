//! The threads of a thread-per-core server.

use std::{num::NonZero, sync::Arc, thread};

use tokio::{
    runtime::{Builder, Handle},
    sync::oneshot,
};

use crate::{Error, ErrorKind, settings::check_range};

const MAX_THREADS: usize = 4096;

/// How many threads [`Server::thread_per_core`](super::Server::thread_per_core) starts, and whether
/// they are pinned.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Cores {
    count: Option<usize>,
    pinned: bool,
}

impl Cores {
    /// One for each core that this process may use, within its container's CPU quota.
    pub fn all() -> Self {
        Self {
            count: None,
            pinned: false,
        }
    }

    /// From 1 to 4,096.
    pub fn count(count: usize) -> Self {
        let count = Some(count);
        Self {
            count,
            ..Self::all()
        }
    }

    /// Keeps each thread on a core of its own, taking the lowest of those that the binding thread
    /// may use. To choose others, start the process with `taskset` or `numactl`.
    ///
    /// A thread that is started from one of these shares its core. That includes tokio's blocking
    /// threads, and so `spawn_blocking` and TLS handshakes.
    pub fn pinned(self) -> Self {
        Self {
            pinned: true,
            ..self
        }
    }

    pub(super) async fn start(self) -> Result<Workers, Error> {
        let all = || thread::available_parallelism().map_or(1, NonZero::get);
        let count = self.count.unwrap_or_else(all);
        check_range("the number of cores", count, 1..=MAX_THREADS)?;
        let mut cores = Vec::new();
        if self.pinned {
            cores = core_affinity::get_core_ids().unwrap_or_default();
            check_range("the number of pinned cores", count, 1..=cores.len())?;
        }
        let mut workers = Vec::new();
        for index in 0..count {
            let started = Worker::start(index, cores.get(index).copied()).await;
            workers.push(started.map_err(|why| {
                let text = format!("cannot start the server's thread {index}: {why}");
                Error::new(ErrorKind::Io, text)
            })?);
        }
        Ok(Workers(workers))
    }
}

/// The runtimes that connections are spread among. With none, they stay on the server's own.
#[derive(Default)]
pub(super) struct Workers(Vec<Worker>);

/// Dropping it ends the thread, and the tasks on it.
struct Worker {
    runtime: Handle,
    /// Each connection holds a clone.
    load: Arc<()>,
    _running: oneshot::Sender<()>,
}

impl Worker {
    async fn start(index: usize, core: Option<core_affinity::CoreId>) -> Result<Self, String> {
        let ((report, started), (running, stopped)) = (oneshot::channel(), oneshot::channel());
        let run = move || {
            let runtime = match core {
                Some(core) if !core_affinity::set_for_current(core) => {
                    Err(format!("it cannot be pinned to core {}", core.id))
                }
                _ => (Builder::new_current_thread().enable_all().build())
                    .map_err(|error| error.to_string()),
            };
            let _ = report.send(
                runtime
                    .as_ref()
                    .map(|it| it.handle().clone())
                    .map_err(Clone::clone),
            );
            let _ = runtime.map(|runtime| runtime.block_on(stopped));
        };
        let thread = thread::Builder::new().name(format!("rdma-rpc-{index}"));
        thread.spawn(run).map_err(|error| error.to_string())?;
        Ok(Self {
            runtime: started.await.map_err(|_| "it panicked")??,
            load: Arc::default(),
            _running: running,
        })
    }
}

impl Workers {
    /// The runtime with the fewest connections, and what counts one more until it is dropped.
    pub(super) fn choose(&self) -> (Handle, Option<Arc<()>>) {
        match self.0.iter().min_by_key(|it| Arc::strong_count(&it.load)) {
            Some(worker) => (worker.runtime.clone(), Some(worker.load.clone())),
            None => (Handle::current(), None),
        }
    }
}
