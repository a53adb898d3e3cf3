//! One queue pair's side of a group.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    task::{Context, Poll, ready},
};

use super::{Routed, Shared, State};
use crate::{
    Device, Error, Result, blocking::Deferred, mailbox::Receiver, queue::cq::Polled, sync::lock,
    sys,
};

/// A queue pair's place in a group. It has to outlive the queue pair, and dropping it may block.
pub(in crate::queue) struct Member {
    pub(super) group: Arc<Deferred<Shared>>,
    /// Live while it has a member.
    pub(in crate::queue) raw: *mut sys::ibv_cq,
    pub(in crate::queue) tag: usize,
    pub(super) serial: u64,
    pub(super) entries: usize,
    pub(super) completions: Receiver<Option<Polled>>,
    /// Only mirrors the interface of a queue pair's own queue. A mailbox needs no arming.
    pub(super) armed: bool,
    pub(super) failed: bool,
    /// The queue pair could not be destroyed, so its tag and entries stay taken.
    pub(super) outlived: bool,
}

/// Where the provider destroys carelessly, keeps a new queue pair from getting the number of one
/// that the provider has yet to forget, or whose completions have yet to be drained.
pub(in crate::queue) fn hold_numbers(device: &Device) -> Option<MutexGuard<'static, ()>> {
    static NUMBERS: Mutex<()> = Mutex::new(());
    device
        .provider()
        .destroys_carelessly
        .then(|| lock(&NUMBERS))
}

impl Member {
    /// If the provider might leave completions that lead to freed memory, the group is not polled
    /// until they are gone. A removed device's provider may, since its destroy ends early.
    pub(in crate::queue) fn destroy_queue_pair(
        &mut self,
        destroy: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let device = &self.group.channel.device;
        let numbers = hold_numbers(device);
        let mut state = lock(&self.group.state);
        // A destroy discards completions badly on some: mana 53 to 56 miscounts them, and irdma 64
        // later follows a null pointer from that of a failed send.
        self.drain_with(&mut state);
        let held = numbers.is_some().then_some(state);
        destroy().inspect_err(|_| self.outlived = true)?;
        if let Some(mut state) =
            held.or_else(|| device.is_removed().then(|| lock(&self.group.state)))
        {
            state.sweep(self.raw);
        }
        Ok(())
    }

    /// Hands out all that its completion queue holds, even if the group has been closed.
    pub(in crate::queue) fn drain_queue(&self) {
        self.drain_with(&mut lock(&self.group.state));
    }

    fn drain_with(&self, state: &mut State) {
        if let Some(index) = state.index_of(self.raw) {
            let _ = state.drain(index);
        }
    }

    pub(in crate::queue) fn route_to(&self, owner: Option<u32>) {
        if let Some(recipient) = &mut lock(&self.group.state).recipients[self.tag] {
            recipient.owner = owner;
        }
    }

    /// A completion releases buffers, so it counts only for its own queue pair, and only until it
    /// is [spent](Routed::spend).
    pub(in crate::queue) fn own(&self, routed: &Routed) -> Option<Polled> {
        (routed.serial == self.serial).then_some(routed.polled)
    }

    #[inline(always)]
    pub(in crate::queue) fn next(&mut self) -> Result<Option<Polled>> {
        match self.completions.next() {
            Some(Some(polled)) => Ok(Some(polled)),
            None if !self.failed => Ok(None),
            _ => Err(self.fail()),
        }
    }

    #[cold]
    fn fail(&mut self) -> Error {
        self.failed = true;
        self.group.check().err().unwrap_or(Error::Closed)
    }

    pub(in crate::queue) fn arm(&mut self) -> bool {
        !std::mem::replace(&mut self.armed, true)
    }

    #[inline]
    pub(in crate::queue) fn poll_notified(&mut self, cx: &Context<'_>) -> Poll<()> {
        if self.armed && !self.failed {
            ready!(self.completions.poll_ready(cx));
        }
        self.armed = false;
        Poll::Ready(())
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let mut state = lock(&self.group.state);
        state.recipients[self.tag] = None;
        let Some(index) = state.index_of(self.raw) else {
            return;
        };
        let shared = &mut state.queues[index];
        if !self.outlived {
            shared.vacated.push((self.tag, self.entries));
        }
        shared.members -= 1;
        if shared.members == 0 {
            let unused = state.queues.remove(index);
            let tags = unused.vacated.iter().map(|(tag, _)| tag);
            state.free_tags.extend(tags);
            // Destroying the queue is slow, so the polling goes on first.
            drop(state);
        }
    }
}
