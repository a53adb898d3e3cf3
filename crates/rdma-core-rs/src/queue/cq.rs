//! A completion queue with its own completion channel.

use std::ptr::null_mut;
use std::task::{Context, Poll, ready};

use crate::device::QueuePermit;
use crate::error::{check, created};
use crate::readable::{Readable, set_nonblocking};
use crate::sys::{self, Plain};
use crate::{Device, Error, Result};

const POLL_BATCH: usize = 16;

/// Acknowledging takes a lock inside libibverbs, so it is done once for this many events.
const ACK_BATCH: u32 = 64;

pub(super) struct CompletionQueue {
    raw: *mut sys::ibv_cq,
    channel: *mut sys::ibv_comp_channel,
    readable: Readable,
    armed: bool,
    unacknowledged: u32,
    polled: Box<[sys::ibv_wc; POLL_BATCH]>,
    unread: std::ops::Range<usize>,
    _permit: QueuePermit,
}

impl CompletionQueue {
    pub(super) fn new(device: &Device, entries: usize) -> Result<Self> {
        let permit = QueuePermit::new(device)?;
        // SAFETY: the context is open.
        let channel = created("ibv_create_comp_channel", || unsafe {
            sys::ibv_create_comp_channel(device.raw())
        })?;
        // SAFETY: the channel has just been created.
        let fd = unsafe { (*channel).fd };
        let mut queue = Self {
            raw: null_mut(),
            channel,
            readable: Readable::new(fd),
            armed: false,
            unacknowledged: 0,
            polled: Box::new(std::array::from_fn(|_| sys::ibv_wc::zeroed())),
            unread: 0..0,
            _permit: permit,
        };
        set_nonblocking(fd)?;
        // SAFETY: the context and the channel are live.
        queue.raw = created("ibv_create_cq", || unsafe {
            sys::ibv_create_cq(
                device.raw(),
                entries as i32,
                null_mut(),
                channel,
                device.next_vector(),
            )
        })?;
        Ok(queue)
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_cq {
        self.raw
    }

    #[inline]
    pub(super) fn next(&mut self) -> Result<Option<&sys::ibv_wc>> {
        if self.unread.is_empty() {
            // SAFETY: the queue is live and the array has room for the batch.
            let count =
                unsafe { sys::ibv_poll_cq(self.raw, POLL_BATCH as i32, self.polled.as_mut_ptr()) };
            self.unread =
                0..usize::try_from(count).map_err(|_| Error::os("ibv_poll_cq", libc::EIO))?;
        }
        Ok(self.unread.next().map(|index| &self.polled[index]))
    }

    /// Returns whether the queue was not yet armed.
    #[inline]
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

    pub(super) fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        while self.armed {
            let mut readiness = ready!(self.readable.poll(cx))?;
            let (mut queue, mut context) = (null_mut(), null_mut());
            // SAFETY: the channel is live and both outputs are writable.
            let result = unsafe { sys::ibv_get_cq_event(self.channel, &mut queue, &mut context) };
            match (result, sys::errno()) {
                (0, _) => {
                    self.armed = false;
                    self.unacknowledged += 1;
                }
                (_, libc::EAGAIN) => {}
                (_, libc::EINTR) => continue,
                (_, errno) => return Poll::Ready(Err(Error::os("ibv_get_cq_event", errno))),
            }
            // Arming yields one event, so no second read is needed to learn that it was the last.
            readiness.clear_ready();
        }
        if self.unacknowledged >= ACK_BATCH {
            self.acknowledge();
        }
        Poll::Ready(Ok(()))
    }

    fn acknowledge(&mut self) {
        // SAFETY: the queue is live, and this many of its events were fetched.
        unsafe { sys::ibv_ack_cq_events(self.raw, std::mem::take(&mut self.unacknowledged)) };
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.readable.deregister();
        if !self.raw.is_null() {
            self.acknowledge();
            // SAFETY: the queue is ours. If its queue pair still exists, the call is refused.
            let result = unsafe { sys::ibv_destroy_cq(self.raw) };
            if result != 0 && sys::verb_errno(result) == libc::EIO {
                // SAFETY: the channel is ours, and its only queue went with a removed card.
                // libibverbs still counts that queue, and would keep the descriptor open.
                unsafe { (*self.channel).refcnt = 0 };
            }
        }
        // SAFETY: the channel is ours. If its queue still exists, the call is refused.
        unsafe { sys::ibv_destroy_comp_channel(self.channel) };
    }
}
