//! CM event channels: a listener's own, and the one that all other ids share.
//!
//! A listener has its own so that requests wait in the kernel's backlog until it is polled. The
//! shared one is read by a thread, which makes a connection's events independent of any runtime.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::event::RawEvent;
use crate::mailbox::{self, Mailbox, Receiver};
use crate::readable::{Readable, set_nonblocking};
use crate::sync::lock;
use crate::{Error, Result, device, sys};

/// After a failed read, as when memory is short.
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(super) struct Channel(pub(super) *mut sys::rdma_event_channel);

// SAFETY: librdmacm lets one thread read a channel while others make and destroy its ids.
unsafe impl Send for Channel {}
// SAFETY: as above.
unsafe impl Sync for Channel {}

impl Channel {
    fn new() -> Result<Self> {
        sys::start()?;
        // SAFETY: the call has no arguments.
        let raw = unsafe { sys::rdma_create_event_channel() };
        if raw.is_null() {
            let error = Error::last("opening /dev/infiniband/rdma_cm (module rdma_ucm)");
            return Err(device::root_cause(error));
        }
        Ok(Self(raw))
    }

    /// The channel that ids share, with its thread. Both last as long as the process.
    pub(super) fn shared() -> Result<Arc<Self>> {
        static SHARED: Mutex<Option<Arc<Channel>>> = Mutex::new(None);
        sys::check_process()?;
        let mut shared = lock(&SHARED);
        if let Some(channel) = &*shared {
            return Ok(channel.clone());
        }
        let channel = Arc::new(Self::new()?);
        let (reader, thread) = (channel.clone(), std::thread::Builder::new());
        let started = thread
            .name("rdma-cm".into())
            .spawn(move || reader.hand_out());
        started.map_err(|error| Error::io("starting the CM's thread", &error))?;
        Ok(shared.insert(channel).clone())
    }

    /// The next event, which has to be acknowledged, or the error number.
    fn fetch(&self) -> Result<*mut sys::rdma_cm_event, i32> {
        let mut event = null_mut();
        // SAFETY: the channel is live and `event` is writable.
        match unsafe { sys::rdma_get_cm_event(self.0, &mut event) } {
            0 => Ok(event),
            _ => Err(sys::errno()),
        }
    }

    fn hand_out(&self) {
        loop {
            match self.fetch() {
                Ok(event) => {
                    // SAFETY: the event has just been fetched. Its id cannot be destroyed before
                    // the acknowledgement, so the address is not yet another id's.
                    let (mailbox, event) = unsafe {
                        let mailbox = lock(&MAILBOXES).get(&(*event).id.addr()).cloned();
                        (mailbox, RawEvent::consume(event))
                    };
                    if let Some(mailbox) = mailbox {
                        mailbox.deliver(event);
                    }
                }
                Err(libc::EINTR) => {}
                Err(errno) => {
                    let error = Error::os("rdma_get_cm_event", errno);
                    tracing::warn!(%error, "cannot read the CM's events");
                    std::thread::sleep(PAUSE);
                }
            }
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: the channel is ours, and its ids have been destroyed.
        unsafe { sys::rdma_destroy_event_channel(self.0) };
    }
}

/// A channel for one id.
#[derive(Debug)]
pub(super) struct Exclusive {
    /// First, so that it leaves the runtime before the descriptor is closed.
    readable: Readable,
    pub(super) channel: Channel,
}

impl Exclusive {
    pub(super) fn new() -> Result<Self> {
        let channel = Channel::new()?;
        // SAFETY: the channel has just been created.
        let fd = unsafe { (*channel.0).fd };
        set_nonblocking(fd)?;
        let readable = Readable::new(fd);
        Ok(Self { readable, channel })
    }

    pub(super) fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<RawEvent>> {
        loop {
            let mut readiness = ready!(self.readable.poll(cx))?;
            match self.channel.fetch() {
                // SAFETY: the event has just been fetched.
                Ok(event) => return Poll::Ready(Ok(unsafe { RawEvent::consume(event) })),
                Err(libc::EAGAIN) => readiness.clear_ready(),
                Err(libc::EINTR) => {}
                Err(errno) => return Poll::Ready(Err(Error::os("rdma_get_cm_event", errno))),
            }
        }
    }
}

/// The ids on the shared channel, by address.
static MAILBOXES: Mutex<BTreeMap<usize, Arc<Mailbox<RawEvent>>>> = Mutex::new(BTreeMap::new());

/// One id's events from the shared channel. It has to be made before the id can have any, and
/// dropped before the id is destroyed.
#[derive(Debug)]
pub(super) struct Subscription {
    id: usize,
    events: Receiver<RawEvent>,
}

impl Subscription {
    pub(super) fn new(id: *mut sys::rdma_cm_id) -> Self {
        let (id, (mailbox, events)) = (id.addr(), mailbox::new());
        lock(&MAILBOXES).insert(id, mailbox);
        Self { id, events }
    }

    pub(super) fn poll_event(&mut self, cx: &Context<'_>) -> Poll<RawEvent> {
        ready!(self.events.poll_ready(cx));
        self.events.next().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        lock(&MAILBOXES).remove(&self.id);
    }
}
