//! Completion queues that many queue pairs share.
//!
//! An overrun would ruin every queue pair of a completion queue. So each member reserves an entry
//! for every request that it can have outstanding, and a queue is added when none has room.
//!
//! A request's id names its member's tag. Some providers leave the completions of a destroyed queue
//! pair in the queue, where they take up room and still name the tag. So a tag and its entries
//! are given to a new member only after the queue has been drained.

mod member;

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, ready};

use rustix::param::page_size;

pub(super) use self::member::{Member, hold_numbers};
use super::cq::{self, Batch, Channel, Polled, Queue};
use crate::blocking::{BlockingPool, Deferred};
use crate::mailbox::{self, Mailbox};
use crate::readable::Readable;
use crate::sync::lock;
use crate::{Device, Error, Result, sys};

/// Where the tag lies in a request's id.
pub(super) const TAG_SHIFT: u32 = 32;
/// The first queue's size. Rings are powers of two, and some providers keep one entry back.
const FIRST_QUEUE: usize = 255;
/// One poll stops after about this many completions. What they wake is then done while it is still in
/// the processor's cache, and a backlog waits in the completion queues, where it costs nothing.
const POLL_LIMIT: usize = 16;

/// Completion queues and a completion channel for any number of queue pairs, so that one poll and
/// one descriptor serve them all.
///
/// Make the queue pairs with [`QueuePair::in_group`](crate::QueuePair::in_group). They see a
/// completion only once the group has been polled, so give that job to a task:
///
/// ```no_run
/// # async fn run(group: &rdma_core_rs::CompletionGroup) {
/// while std::future::poll_fn(|cx| group.poll_ready(cx)).await.is_ok() {
///     tokio::task::yield_now().await;
/// }
/// # }
/// ```
///
/// An error of the group is also an error of each of its queue pairs. Dropping it closes it.
pub struct CompletionGroup(Arc<Deferred<Shared>>);

struct Shared {
    state: Mutex<State>,
    failure: OnceLock<Error>,
    /// Held while a queue is made, which takes too long to hold up the polling.
    joining: Mutex<()>,
    /// After the state, whose `Readable` has to go first.
    channel: Arc<Channel>,
}

struct State {
    readable: Readable,
    queues: Vec<SharedQueue>,
    /// The queue that was polled last. They take turns.
    turn: usize,
    recipients: Vec<Option<Recipient>>,
    free_tags: Vec<usize>,
    polled: Box<Batch>,
}

struct Recipient {
    /// `None` in it says that the group has failed.
    mailbox: Arc<Mailbox<Option<Polled>>>,
    serial: u64,
    owner: Option<u32>,
}

/// A completion that [`CompletionGroup::poll_routed`] has left for its caller to give to
/// [`QueuePair::complete`](crate::QueuePair::complete).
#[derive(Debug)]
pub struct Routed {
    owner: u32,
    /// Names its queue pair among all that the process ever has, until it has been used.
    serial: u64,
    polled: Polled,
}

impl Routed {
    /// The number that its queue pair was [routed](crate::QueuePair::route_to) to.
    #[inline]
    pub fn owner(&self) -> u32 {
        self.owner
    }

    /// Whether its queue pair has taken it in.
    #[inline]
    pub fn is_spent(&self) -> bool {
        self.serial == 0
    }

    pub(super) fn spend(&mut self) {
        self.serial = 0;
    }
}

struct SharedQueue {
    queue: Queue,
    size: usize,
    reserved: usize,
    members: usize,
    /// The tags and entries of members that have left since it was last drained.
    vacated: Vec<(usize, usize)>,
}

impl CompletionGroup {
    /// A group with no queue pair yet.
    pub fn new(device: &Device) -> Result<Self> {
        let (channel, readable) = Channel::new(device)?;
        let state = State {
            readable,
            queues: Vec::new(),
            turn: 0,
            recipients: Vec::new(),
            free_tags: Vec::new(),
            polled: cq::batch(),
        };
        let shared = Shared {
            state: Mutex::new(state),
            failure: OnceLock::new(),
            joining: Mutex::new(()),
            channel,
        };
        let pool = Some(BlockingPool::Destroy);
        Ok(Self(Arc::new(Deferred::new(shared, pool))))
    }

    /// Hands a batch of completions to their queue pairs and wakes those. Returns how many.
    ///
    /// It never waits, and on a card it makes no system call.
    #[inline]
    pub fn poll(&self) -> Result<usize> {
        self.poll_routed(1, None)
    }

    /// The same, up to `attempts` times until it finds any. With `routed`, the completions of
    /// [routed](crate::QueuePair::route_to) queue pairs are added to that, so that a caller which drives
    /// those itself saves a lock and a wake-up for each.
    #[inline]
    pub fn poll_routed(
        &self,
        attempts: u32,
        mut routed: Option<&mut Vec<Routed>>,
    ) -> Result<usize> {
        self.0.check()?;
        let mut state = lock(&self.0.state);
        for _ in 0..attempts {
            match state.poll(routed.as_deref_mut()) {
                Ok(0) => {}
                Ok(count) => return Ok(count),
                Err(error) => {
                    drop(state);
                    return Err(self.0.fail(error));
                }
            }
        }
        Ok(0)
    }

    /// Ready once it has handed out a completion. It arms and sleeps as needed.
    pub fn poll_ready(&self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.0.check()?;
        let polled = lock(&self.0.state).poll_ready(cx, &self.0.channel);
        polled.map_err(|error| self.0.fail(error))
    }

    /// An estimate of how much of the locked-memory limit its completion queues take now.
    pub fn locked_bytes(&self) -> usize {
        let provider = self.0.channel.device.provider();
        let bytes =
            |shared: &SharedQueue| provider.completion_queue_bytes(shared.size, page_size());
        lock(&self.0.state).queues.iter().map(bytes).sum()
    }

    /// Says that the group will be polled no more. Its queue pairs fail with
    /// [`Error::Closed`] once they have taken what they were given.
    pub fn close(&self) {
        self.0.fail(Error::Closed);
    }

    /// Reserves `entries` for a new queue pair on `device`. This may block.
    pub(super) fn join(&self, device: &Device, entries: usize) -> Result<Member> {
        let shared = &**self.0;
        if shared.channel.device != *device {
            return Err(Error::Invalid("the completion group is on another device"));
        }
        let _joining = lock(&shared.joining);
        let mut state = lock(&shared.state);
        state.reclaim()?;
        let has_room = |shared: &SharedQueue| shared.reserved + entries <= shared.size;
        let index = match state.queues.iter().position(has_room) {
            Some(index) => index,
            None => {
                // Doubling the total keeps the queues few.
                let total: usize = state.queues.iter().map(|shared| shared.size + 1).sum();
                drop(state);
                let size = total.saturating_sub(1).max(FIRST_QUEUE);
                let size = size.min(device.limits().max_completions).max(entries);
                let added = SharedQueue::new(&shared.channel, size)
                    .or_else(|_| SharedQueue::new(&shared.channel, entries))?;
                state = lock(&shared.state);
                state.queues.push(added);
                state.queues.len() - 1
            }
        };
        let (mailbox, completions) = mailbox::new();
        // A failure is set before the members are told of it, under this lock.
        if shared.failure.get().is_some() {
            mailbox.deliver(None);
        }
        let tag = state.free_tags.pop().unwrap_or(state.recipients.len());
        if tag == state.recipients.len() {
            state.recipients.push(None);
        }
        static SERIALS: AtomicU64 = AtomicU64::new(1);
        let serial = SERIALS.fetch_add(1, Relaxed);
        let owner = None;
        state.recipients[tag] = Some(Recipient {
            mailbox,
            serial,
            owner,
        });
        let chosen = &mut state.queues[index];
        chosen.reserved += entries;
        chosen.members += 1;
        Ok(Member {
            group: self.0.clone(),
            raw: chosen.queue.raw,
            tag,
            serial,
            entries,
            completions,
            armed: false,
            failed: false,
            outlived: false,
        })
    }
}

impl Drop for CompletionGroup {
    fn drop(&mut self) {
        self.close();
    }
}

impl Shared {
    #[inline(always)]
    fn check(&self) -> Result<()> {
        #[cold]
        fn failed(error: &Error) -> Result<()> {
            Err(error.clone())
        }
        self.failure.get().map_or(Ok(()), failed)
    }

    #[cold]
    fn fail(&self, error: Error) -> Error {
        if self.failure.set(error.clone()).is_ok() {
            for recipient in lock(&self.state).recipients.iter().flatten() {
                recipient.mailbox.deliver(None);
            }
        }
        error
    }
}

impl SharedQueue {
    fn new(channel: &Arc<Channel>, size: usize) -> Result<Self> {
        let mut queue = Queue::new(channel, size)?;
        // The group's task may be asleep, and would not arm it.
        queue.arm()?;
        Ok(Self {
            queue,
            size,
            reserved: 0,
            members: 0,
            vacated: Vec::new(),
        })
    }
}

impl State {
    #[inline(always)]
    fn poll(&mut self, routed: Option<&mut Vec<Routed>>) -> Result<usize> {
        match self.queues.len() {
            1 => self.hand_out(0, POLL_LIMIT, routed),
            _ => self.poll_in_turn(routed),
        }
    }

    /// Stops at the first queue that has any, which on average spares a lone completion half of the empty ones.
    #[inline(never)]
    fn poll_in_turn(&mut self, routed: Option<&mut Vec<Routed>>) -> Result<usize> {
        let (queues, mut turn) = (&mut self.queues[..], self.turn);
        for _ in 0..queues.len() {
            turn = if turn + 1 < queues.len() { turn + 1 } else { 0 };
            if let count @ 1.. = queues[turn].queue.poll(&mut self.polled)? {
                self.turn = turn;
                self.deliver(count, routed);
                return Ok(count);
            }
        }
        Ok(0)
    }

    /// Polls one queue until it is empty or has given `limit` completions.
    #[inline(always)]
    fn hand_out(
        &mut self,
        index: usize,
        limit: usize,
        mut routed: Option<&mut Vec<Routed>>,
    ) -> Result<usize> {
        let mut total = 0;
        loop {
            let count = self.queues[index].queue.poll(&mut self.polled)?;
            self.deliver(count, routed.as_deref_mut());
            total += count;
            if count < self.polled.len() || total >= limit {
                return Ok(total);
            }
        }
    }

    /// The first `count` completions of the last poll.
    #[inline(always)]
    fn deliver(&self, count: usize, mut routed: Option<&mut Vec<Routed>>) {
        for completion in &self.polled[..count] {
            let tag = (completion.wr_id >> TAG_SHIFT) as usize;
            let Some(Some(recipient)) = self.recipients.get(tag) else {
                continue;
            };
            let (serial, polled) = (recipient.serial, completion.into());
            match (recipient.owner, &mut routed) {
                (Some(owner), Some(routed)) => routed.push(Routed {
                    owner,
                    serial,
                    polled,
                }),
                _ => recipient.mailbox.deliver(Some(polled)),
            }
        }
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>, channel: &Channel) -> Poll<Result<()>> {
        loop {
            // Arming says nothing of what is already queued, so a poll has to follow it.
            for shared in &mut self.queues {
                shared.queue.arm()?;
            }
            if self.poll(None)? > 0 {
                return Poll::Ready(Ok(()));
            }
            let mut readiness = ready!(self.readable.poll(cx))?;
            // Each arming yields one event, so once all have come no further read is needed.
            while let Some(notified) = channel.next_event()? {
                for shared in &mut self.queues {
                    shared.queue.armed &= shared.queue.raw != notified;
                }
                if !self.queues.iter().any(|shared| shared.queue.armed) {
                    break;
                }
            }
            readiness.clear_ready();
        }
    }

    /// Hands out all that a queue holds now, which is no more than its members have reserved.
    fn drain(&mut self, index: usize) -> Result<()> {
        let mut left = self.queues[index].reserved;
        while left > 0
            && let count @ 1.. = self.hand_out(index, left, None)?
        {
            left = left.saturating_sub(count);
        }
        Ok(())
    }

    /// Like `drain`, but goes on after a poll that gives nothing: mana 58 counts the completions of
    /// a destroyed queue pair towards a batch. The group's own next poll meets any error again.
    fn sweep(&mut self, queue: *mut sys::ibv_cq) {
        if let Some(index) = self.index_of(queue) {
            let polls = self.queues[index].reserved.div_ceil(self.polled.len());
            let _ = (0..polls).try_for_each(|_| self.hand_out(index, 1, None).map(drop));
        }
    }

    fn index_of(&self, queue: *mut sys::ibv_cq) -> Option<usize> {
        self.queues.iter().position(|it| it.queue.raw == queue)
    }

    /// Frees what departed members had reserved.
    fn reclaim(&mut self) -> Result<()> {
        for index in 0..self.queues.len() {
            if !self.queues[index].vacated.is_empty() {
                self.drain(index)?;
                let shared = &mut self.queues[index];
                for (tag, entries) in shared.vacated.drain(..) {
                    self.free_tags.push(tag);
                    shared.reserved -= entries;
                }
            }
        }
        Ok(())
    }
}

impl fmt::Debug for CompletionGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = lock(&self.0.state);
        let members: usize = state.queues.iter().map(|shared| shared.members).sum();
        f.debug_struct("CompletionGroup")
            .field("queue_pairs", &members)
            .field("completion_queues", &state.queues.len())
            .finish()
    }
}
