//! Completion queues and the channels that report them.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use super::WorkError;
use crate::device::QueuePermit;
use crate::error::{check, created};
use crate::readable::{Readable, set_nonblocking};
use crate::sys::{self, Plain};
use crate::{Device, Error, Result};

const POLL_BATCH: usize = 16;

/// Room for the completions of one poll.
pub(super) type Batch = [sys::ibv_wc; POLL_BATCH];

pub(super) fn batch() -> Box<Batch> {
    Box::new(std::array::from_fn(|_| sys::ibv_wc::zeroed()))
}

/// The parts of a completion that are used.
#[derive(Clone, Copy, Debug)]
pub(super) struct Polled {
    pub(super) request: u64,
    pub(super) result: Result<u32, WorkError>,
}

impl From<&sys::ibv_wc> for Polled {
    fn from(completion: &sys::ibv_wc) -> Self {
        let result = match completion.status {
            sys::ibv_wc_status::IBV_WC_SUCCESS => Ok(completion.byte_len),
            status => Err(WorkError {
                status,
                vendor: completion.vendor_err,
            }),
        };
        let request = completion.wr_id;
        Self { request, result }
    }
}

/// A completion channel.
pub(super) struct Channel {
    raw: *mut sys::ibv_comp_channel,
    pub(super) device: Device,
    /// Its queues went with a removed card. libibverbs still counts them, and would keep the
    /// descriptor open.
    has_lost_queues: AtomicBool,
    _permit: QueuePermit,
}

// SAFETY: libibverbs's calls on a channel are thread-safe.
unsafe impl Send for Channel {}
// SAFETY: as above.
unsafe impl Sync for Channel {}

impl Channel {
    /// The [`Readable`] has to be dropped first.
    pub(super) fn new(device: &Device) -> Result<(Arc<Self>, Readable)> {
        let channel = Self {
            _permit: QueuePermit::new(device)?,
            // SAFETY: the context is open.
            raw: created("ibv_create_comp_channel", || unsafe {
                sys::ibv_create_comp_channel(device.raw())
            })?,
            device: device.clone(),
            has_lost_queues: AtomicBool::new(false),
        };
        // SAFETY: the channel has just been created.
        let fd = unsafe { (*channel.raw).fd };
        set_nonblocking(fd)?;
        Ok((Arc::new(channel), Readable::new(fd)))
    }

    /// Takes one notification, if there is any, and returns the queue that it is about. That may
    /// have been destroyed by now.
    pub(super) fn next_event(&self) -> Result<Option<*mut sys::ibv_cq>> {
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel is live and both outputs are writable.
        while unsafe { sys::ibv_get_cq_event(self.raw, &mut queue, &mut context) } != 0 {
            match sys::errno() {
                libc::EAGAIN => return Ok(None),
                libc::EINTR => {}
                errno => return Err(Error::os("ibv_get_cq_event", errno)),
            }
        }
        // SAFETY: destroying the queue waits for this acknowledgement, or fails and frees nothing.
        // docs/deployment.md names the two variables that would turn that failure into a success.
        unsafe { sys::ibv_ack_cq_events(queue, 1) };
        Ok(Some(queue))
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if *self.has_lost_queues.get_mut() {
            // SAFETY: the channel is ours, and no queue of it will be used or destroyed again.
            unsafe { (*self.raw).refcnt = 0 };
        }
        // SAFETY: the channel is ours. If a queue of it still exists, the call is refused.
        unsafe { sys::ibv_destroy_comp_channel(self.raw) };
    }
}

/// A completion queue.
pub(super) struct Queue {
    pub(super) raw: *mut sys::ibv_cq,
    /// Arming asks for one notification. This is true until that has been read.
    pub(super) armed: bool,
    channel: Arc<Channel>,
}

// SAFETY: a completion queue may be used from any thread.
unsafe impl Send for Queue {}

impl Queue {
    pub(super) fn new(channel: &Arc<Channel>, entries: usize) -> Result<Self> {
        let device = &channel.device;
        // SAFETY: the context and the channel are live.
        let raw = created("ibv_create_cq", || unsafe {
            sys::ibv_create_cq(
                device.raw(),
                entries as i32,
                null_mut(),
                channel.raw,
                device.next_vector(),
            )
        })?;
        Ok(Self {
            raw,
            armed: false,
            channel: channel.clone(),
        })
    }

    /// Fills the front of `batch`, and returns how far.
    #[inline]
    pub(super) fn poll(&mut self, batch: &mut Batch) -> Result<usize> {
        // SAFETY: the queue is live and the array has room for the batch.
        let count = unsafe { sys::ibv_poll_cq(self.raw, POLL_BATCH as i32, batch.as_mut_ptr()) };
        usize::try_from(count).map_err(|_| Error::os("ibv_poll_cq", libc::EIO))
    }

    /// Returns whether the queue was not yet armed.
    pub(super) fn arm(&mut self) -> Result<bool> {
        if self.armed {
            return Ok(false);
        }
        // SAFETY: the queue is live.
        check("ibv_req_notify_cq", unsafe {
            sys::ibv_req_notify_cq(self.raw, 0)
        })?;
        self.armed = true;
        Ok(true)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the queue is ours. If a queue pair still uses it, the call is refused.
        let result = unsafe { sys::ibv_destroy_cq(self.raw) };
        if result != 0 && sys::verb_errno(result) == libc::EIO {
            self.channel.has_lost_queues.store(true, Relaxed);
        }
    }
}

/// One queue pair's own completion queue and channel.
pub(super) struct Exclusive {
    readable: Readable,
    pub(super) queue: Queue,
    polled: Box<Batch>,
    unread: std::ops::Range<usize>,
}

impl Exclusive {
    pub(super) fn new(device: &Device, entries: usize) -> Result<Self> {
        let (channel, readable) = Channel::new(device)?;
        Ok(Self {
            readable,
            queue: Queue::new(&channel, entries)?,
            polled: batch(),
            unread: 0..0,
        })
    }

    pub(super) fn next(&mut self) -> Result<Option<Polled>> {
        if self.unread.is_empty() {
            self.unread = 0..self.queue.poll(&mut self.polled)?;
        }
        Ok(self.unread.next().map(|index| (&self.polled[index]).into()))
    }

    pub(super) fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        while self.queue.armed {
            let mut readiness = ready!(self.readable.poll(cx))?;
            self.queue.armed = self.queue.channel.next_event()?.is_none();
            // Arming yields one event, so no second read is needed to learn that it was the last.
            readiness.clear_ready();
        }
        Poll::Ready(Ok(()))
    }
}
