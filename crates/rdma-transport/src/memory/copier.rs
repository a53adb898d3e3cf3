//! Copies between device memory and the host, made off the runtime.
//!
//! A copy owns its host buffer and a share in the borrow of its device bytes, so neither can be reused
//! while it runs. One that has yet to begin belongs to its [`Copying`] alone, and goes with that at once.

use std::{
    collections::VecDeque,
    io,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    sync::{Arc, Mutex, Weak},
    task::{Context, Poll, Waker},
};

use futures::FutureExt;
use tokio::{runtime::Handle, sync::oneshot};

use super::{Buffer, BufferPool, DeviceMemory, DmaBuf, region::Region};
use crate::{Error, ErrorKind, foreign::drop_contained, sync::lock};

/// The most that a transfer copies at once. Less would not hide a copy's latency.
pub(crate) const CHUNK: usize = 1 << 20;
/// In each direction. They keep the device's engine busy while each of them wakes.
const WORKERS: usize = 4;
/// Host buffers are slow to pin and to register, so this much of them is kept.
const MAX_IDLE: usize = 128 * CHUNK;

/// The size of the host buffer for a copy of `len` bytes. There are few, so that buffers are likely to be reused.
pub(crate) fn buffer_size(len: usize) -> usize {
    match len {
        ..=CHUNK => len.next_power_of_two().max(CHUNK / 16),
        _ => len,
    }
}

/// How much a transfer of `len` bytes copies at once. Several copies let the wire work meanwhile.
pub(crate) fn chunk_for(len: usize) -> usize {
    (len / 8).clamp(CHUNK / 8, CHUNK).next_power_of_two()
}

pub(crate) struct Copier {
    /// `None` only while it is dropped.
    memory: Option<Box<dyn DeviceMemory>>,
    /// Or why there is none.
    pub(super) dma_buf: Result<DmaBuf, Error>,
    pub(super) numa_node: Option<u32>,
    buffers: BufferPool,
    /// To the host, and from it.
    lines: [Mutex<Line>; 2],
}

type Work = Box<dyn FnOnce(&dyn DeviceMemory) + Send>;
type Job = Mutex<Option<Work>>;

#[derive(Default)]
struct Line {
    jobs: VecDeque<Weak<Job>>,
    workers: usize,
}

/// A copy that has been asked for. Dropping it cancels one that has not begun.
pub(crate) struct Copying<T> {
    job: Arc<Job>,
    outcome: oneshot::Receiver<Result<T, Error>>,
}

/// Counts as one of a line's workers, until it has left or is dropped.
struct Worker {
    copier: Arc<Copier>,
    line: usize,
    has_left: bool,
}

impl Copier {
    pub(super) fn new(memory: Box<dyn DeviceMemory>) -> Arc<Self> {
        let no_dma_buf = |error| Error::new(ErrorKind::Io, format!("it has no dma-buf: {error}"));
        Arc::new(Self {
            dma_buf: memory.dma_buf().map_err(no_dma_buf),
            numa_node: memory.numa_node(),
            memory: Some(memory),
            buffers: BufferPool::new(MAX_IDLE),
            lines: Default::default(),
        })
    }

    pub(crate) fn has_dma_buf(&self) -> bool {
        self.dma_buf.is_ok()
    }

    /// A host buffer, with the bytes of any earlier copy.
    pub(crate) fn buffer(&self, len: usize) -> Result<Buffer, Error> {
        let (mut buffer, _) = self.buffers.take(buffer_size(len))?;
        buffer.truncate(len);
        Ok(buffer)
    }

    /// Reads `ranges`, which `keep` has borrowed, into a buffer.
    pub(super) fn read(
        self: &Arc<Self>,
        ranges: Vec<Range<usize>>,
        keep: impl Send + 'static,
    ) -> Copying<Buffer> {
        let buffer = self.buffer(ranges.iter().map(Range::len).sum());
        self.submit(0, "copying from", keep, move |memory| {
            let mut buffer = buffer.map_err(io::Error::other)?;
            pin(memory, &buffer);
            memory.copy_to_host(&ranges, &mut buffer)?;
            Ok(buffer)
        })
    }

    /// Writes `buffer`, which is one of [ours](Self::buffer), to `ranges`, which `keep` has borrowed.
    pub(super) fn write(
        self: &Arc<Self>,
        buffer: Buffer,
        ranges: Vec<Range<usize>>,
        keep: impl Send + 'static,
    ) -> Copying<()> {
        self.submit(1, "copying to", keep, move |memory| {
            pin(memory, &buffer);
            memory.copy_from_host(&buffer, &ranges)
        })
    }

    /// Makes a card's writes visible, if they need that.
    pub(crate) fn flush(self: &Arc<Self>) -> Option<Copying<()>> {
        let is_needed = self.dma_buf.as_ref().is_ok_and(|it| it.needs_flush);
        is_needed.then(|| self.submit(1, "flushing", (), |memory| memory.flush()))
    }

    fn submit<T: Send + 'static>(
        self: &Arc<Self>,
        line: usize,
        action: &'static str,
        keep: impl Send + 'static,
        work: impl FnOnce(&dyn DeviceMemory) -> io::Result<T> + Send + 'static,
    ) -> Copying<T> {
        let (sender, outcome) = oneshot::channel();
        let run = move |memory: &dyn DeviceMemory| {
            let outcome = catch_unwind(AssertUnwindSafe(|| work(memory)));
            let outcome = outcome.unwrap_or_else(|_| Err(io::Error::other("its driver panicked")));
            // First, so that whoever hears of the end finds the memory free.
            drop(keep);
            let failed = |error| format!("{action} device memory failed: {error}");
            let _ = sender.send(outcome.map_err(|it| Error::new(ErrorKind::Io, failed(it))));
        };
        let job: Arc<Job> = Arc::new(Mutex::new(Some(Box::new(run))));
        self.enqueue(line, Arc::downgrade(&job));
        Copying { job, outcome }
    }

    fn enqueue(self: &Arc<Self>, index: usize, job: Weak<Job>) {
        let mut line = lock(&self.lines[index]);
        line.jobs.push_back(job);
        if line.workers == WORKERS {
            return;
        }
        line.workers += 1;
        drop(line);
        let mut worker = Worker {
            copier: self.clone(),
            line: index,
            has_left: false,
        };
        #[cfg(feature = "testing")]
        if let Some(time) = COPY_TIME.get() {
            return drop(tokio::spawn(async move {
                while let Some(job) = worker.next_job() {
                    tokio::time::sleep(time).await;
                    worker.run(job);
                }
            }));
        }
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn_blocking(move || {
                while let Some(job) = worker.next_job() {
                    worker.run(job);
                }
            });
        }
    }
}

/// Pins all of the region behind one of our buffers, unless that has been tried.
fn pin(memory: &dyn DeviceMemory, buffer: &Buffer) {
    if let Some(region) = Region::containing(&**buffer) {
        region.memory.pin_once(memory);
    }
}

impl Worker {
    /// With `None`, it has left the line.
    fn next_job(&mut self) -> Option<Work> {
        loop {
            let mut line = lock(&self.copier.lines[self.line]);
            let Some(job) = line.jobs.pop_front() else {
                (line.workers, self.has_left) = (line.workers - 1, true);
                return None;
            };
            drop(line);
            if let Some(job) = job.upgrade().and_then(|it| lock(&it).take()) {
                return Some(job);
            }
        }
    }

    fn run(&self, job: Work) {
        if let Some(memory) = &self.copier.memory {
            job(&**memory);
        }
    }
}

impl Drop for Worker {
    /// Its runtime has ended before it could work. If it was the last, the copies that wait fail.
    fn drop(&mut self) {
        if self.has_left {
            return;
        }
        let mut line = lock(&self.copier.lines[self.line]);
        line.workers -= 1;
        let orphans = (line.workers == 0).then(|| std::mem::take(&mut line.jobs));
        drop(line);
        for job in orphans.iter().flatten().filter_map(Weak::upgrade) {
            let job = lock(&job).take();
            drop(job);
        }
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        drop_contained(self.memory.take());
    }
}

impl<T> Copying<T> {
    pub(crate) fn poll_with(&mut self, waker: &Waker) -> Poll<Result<T, Error>> {
        // A task's spent budget would only have this asked again and again.
        tokio::task::coop::unconstrained(self).poll_unpin(&mut Context::from_waker(waker))
    }
}

impl<T> Future for Copying<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let text = "device memory was not copied, since there is no runtime to do it";
        let outcome = self.outcome.poll_unpin(cx);
        outcome.map(|it| it.unwrap_or_else(|_| Err(Error::new(ErrorKind::Closed, text))))
    }
}

impl<T> Drop for Copying<T> {
    fn drop(&mut self) {
        let unbegun = lock(&self.job).take();
        drop(unbegun);
    }
}

#[cfg(feature = "testing")]
thread_local!(static COPY_TIME: std::cell::Cell<Option<std::time::Duration>> = const { std::cell::Cell::new(None) });

/// Has the copies of device memory that this thread asks for made by its own runtime, and take this long on its clock.
/// A simulation then replays.
#[cfg(feature = "testing")]
pub fn copy_on_this_thread(time: Option<std::time::Duration>) {
    COPY_TIME.set(time);
}
