//! Threads for calls that can block.
//!
//! Work is split into pools, each with its own few threads, so a call that is stuck holds up only
//! its own kind. A thread ends when its pool is empty.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};

use tokio::sync::oneshot;

use crate::sync::lock;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum BlockingPool {
    Destroy,
    Memory,
    /// Opening devices and making queues. On a card each is one or more firmware commands.
    Setup,
    /// Resolving routes, which on InfiniBand can wait for the ibacm daemon.
    Resolve,
    /// Listeners that look for their address, with a pause between tries.
    Follow,
    /// iWARP connects to one peer: siw waits in a TCP connect, for up to two minutes.
    Connect(SocketAddr),
    /// Destroys of iWARP connections that still wait for one peer's reply, as the kernel will.
    Abandon(SocketAddr),
}

impl BlockingPool {
    fn max_threads(self) -> usize {
        match self {
            Self::Destroy | Self::Memory | Self::Setup => 4,
            Self::Resolve | Self::Follow | Self::Connect(_) | Self::Abandon(_) => 8,
        }
    }
}

/// Taken by whichever comes first: a thread that runs it or a caller that gives up.
type Job = Arc<Mutex<Option<Box<dyn FnOnce() + Send>>>>;

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    threads: usize,
}

static POOLS: Mutex<BTreeMap<BlockingPool, Queue>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// The pool that this thread serves, if any.
    static SERVING: Cell<Option<BlockingPool>> = const { Cell::new(None) };
}

fn submit(pool: BlockingPool, work: impl FnOnce() + Send + 'static) -> Job {
    let job: Job = Arc::new(Mutex::new(Some(Box::new(work))));
    let mut pools = lock(&POOLS);
    let queue = pools.entry(pool).or_default();
    queue.jobs.push_back(job.clone());
    if queue.threads < pool.max_threads() {
        queue.threads += 1;
        drop(pools);
        let thread = std::thread::Builder::new().name("rdma-blocking".into());
        if thread.spawn(move || drain(pool)).is_err() {
            // Blocking the caller is better than never running the job.
            drain(pool);
        }
    }
    job
}

fn drain(pool: BlockingPool) {
    let outer = SERVING.replace(Some(pool));
    while let Some(job) = next_job(pool) {
        let work = lock(&job).take();
        if let Some(work) = work {
            // A buffer's destructor is foreign code, and must not take the pool with it.
            let _ = catch_unwind(AssertUnwindSafe(work));
        }
    }
    SERVING.set(outer);
}

fn next_job(pool: BlockingPool) -> Option<Job> {
    let mut pools = lock(&POOLS);
    let queue = pools.get_mut(&pool)?;
    let job = queue.jobs.pop_front();
    if job.is_none() {
        queue.threads -= 1;
        if queue.threads == 0 {
            pools.remove(&pool);
        }
    }
    job
}

/// Runs `job`, which registers or releases much memory, on one of this crate's threads.
///
/// The threads are few, so the job must not wait
/// for anything else.
pub fn offload(job: impl FnOnce() + Send + 'static) {
    submit(BlockingPool::Memory, job);
}

/// Like [`offload`], for a job that opens a device or makes a connection's queues. It does not wait
/// behind large registrations.
pub fn offload_setup(job: impl FnOnce() + Send + 'static) {
    submit(BlockingPool::Setup, job);
}

/// Withdraws a job that has not started.
struct Withdraw(BlockingPool, Job);

impl Drop for Withdraw {
    fn drop(&mut self) {
        let work = lock(&self.1).take();
        if work.is_some()
            && let Some(queue) = lock(&POOLS).get_mut(&self.0)
        {
            queue.jobs.retain(|job| !Arc::ptr_eq(job, &self.1));
        }
    }
}

/// Runs `work` in a pool. If the future is dropped, work that has not started never does, and the
/// result of work that has is dropped.
pub(crate) async fn run<T: Send + 'static>(
    pool: BlockingPool,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    let (sender, receiver) = oneshot::channel();
    let span = tracing::Span::current();
    let job = submit(pool, move || {
        drop(sender.send(span.in_scope(|| catch_unwind(AssertUnwindSafe(work)))))
    });
    let _withdraw = Withdraw(pool, job);
    let result = receiver.await.expect("only this future withdraws the job");
    result.unwrap_or_else(|panic| resume_unwind(panic))
}

/// A value whose destructor can block, and so runs in `pool`, if there is one.
#[derive(Debug)]
pub(crate) struct Deferred<T: Send + 'static> {
    value: ManuallyDrop<T>,
    pub(crate) pool: Option<BlockingPool>,
}

impl<T: Send> Deferred<T> {
    pub(crate) fn new(value: T, pool: Option<BlockingPool>) -> Self {
        Self {
            value: ManuallyDrop::new(value),
            pool,
        }
    }

    /// Drops the value and waits until that is done.
    pub(crate) async fn destroy(self) {
        run(self.pool.unwrap_or(BlockingPool::Destroy), move || {
            drop(self)
        })
        .await;
    }
}

impl<T: Send> Deref for Deferred<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: Send> DerefMut for Deferred<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T: Send> Drop for Deferred<T> {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let value = unsafe { ManuallyDrop::take(&mut self.value) };
        match (self.pool, SERVING.get()) {
            (None, _) | (_, Some(BlockingPool::Destroy | BlockingPool::Abandon(_))) => drop(value),
            // A job that releases memory to make room needs that room next.
            (Some(BlockingPool::Memory), Some(_)) => drop(value),
            (Some(pool), _) => drop(submit(pool, move || drop(value))),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use tokio::time::timeout;

    use super::*;

    const LONG: Duration = Duration::from_secs(10);

    fn peer(port: u16) -> BlockingPool {
        BlockingPool::Connect(([192, 0, 2, 1], port).into())
    }

    /// Blocks every thread of `pool` until the result is dropped.
    fn jam(pool: BlockingPool) -> Vec<mpsc::Sender<()>> {
        let block = |_| {
            let (release, wait) = mpsc::channel();
            submit(pool, move || assert!(wait.recv().is_err()));
            release
        };
        (0..pool.max_threads()).map(block).collect()
    }

    #[tokio::test]
    async fn a_stuck_peer_holds_up_no_other_pool() {
        let _jam = jam(peer(1));
        assert_eq!(timeout(LONG, run(peer(2), || 2)).await, Ok(2));
        assert_eq!(timeout(LONG, run(BlockingPool::Destroy, || 3)).await, Ok(3));
    }

    #[tokio::test]
    async fn abandoned_work_is_released_at_once_and_never_runs() {
        let jam = jam(peer(3));
        let (ran, runs) = mpsc::channel();
        let work = run(peer(3), move || ran.send(()));
        assert!(timeout(Duration::from_millis(20), work).await.is_err());
        assert_eq!(runs.try_recv(), Err(mpsc::TryRecvError::Disconnected));
        drop(jam);
        assert_eq!(timeout(LONG, run(peer(3), || 1)).await, Ok(1));
    }

    #[tokio::test]
    async fn destroy_waits_for_nested_values() {
        struct Report(mpsc::Sender<Option<String>>);
        impl Drop for Report {
            fn drop(&mut self) {
                let _ = self.0.send(std::thread::current().name().map(String::from));
            }
        }
        let (report, reports) = mpsc::channel();
        let inner = Deferred::new(Report(report), Some(BlockingPool::Memory));
        Deferred::new(inner, Some(BlockingPool::Destroy))
            .destroy()
            .await;
        assert_eq!(reports.try_recv(), Ok(Some("rdma-blocking".into())));
    }
}
