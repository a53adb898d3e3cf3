//! Reliable-connected queue pairs.

mod completion;
mod config;
mod cq;
mod group;
mod inline;
mod lifecycle;
mod lists;
mod outstanding;
mod staging;

use std::fmt;
use std::future::poll_fn;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

pub use completion::{Completion, Done, WorkError};
pub use config::QueueConfig;
pub use group::{CompletionGroup, Routed};
pub(crate) use lifecycle::State;
use lifecycle::{Completions, Queues};
pub use lists::{List, RecvList, SendList};
use outstanding::{Entry, Kind};
use staging::{Gathered, Rules};

use crate::blocking::{BlockingPool, Deferred};
use crate::error::in_range;
use crate::sys::{self, Plain};
use crate::{Error, MemoryRegion, ProtectionDomain, RecvBuffer, RemoteAddress, Result, SendBuffer};

/// The low bit of a `wr_id` tells the queues apart, as a failed completion has no opcode.
const RECV_BIT: u64 = 1;

/// Whether a SEND or WRITE asks the card for a completion of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// It does.
    Yes,
    /// It is reported, in order, along with the next one that does, and keeps its slot and buffers
    /// until then. The request that takes the last slot is always signalled, and on siw so is one
    /// of 4 KiB or more.
    No,
}

/// A reliable-connected queue pair, with its own completion queue and completion channel, or in a
/// [`CompletionGroup`].
///
/// It sends from buffers of type `S` and receives into buffers of type `R`, and owns each from the
/// push until its [`Completion`]:
///
/// ```compile_fail,E0382
/// # use rdma_core_rs::{Chunk, MemoryRegion, QueuePair};
/// fn touch(queue: &mut QueuePair<Chunk, Chunk>, region: &MemoryRegion, mut chunk: Chunk) {
///     queue.push_recv(0, [(chunk, region)]).unwrap();
///     chunk[0] = 1;
/// }
/// ```
///
/// The `push` methods stage requests and [`post`](Self::post) hands them to the card together.
/// A push that fails stages nothing and drops its buffers. Pushing, posting and polling neither
/// allocate nor take a lock of this crate, except to get completions from a group.
///
/// Dropping the queue pair destroys it on one of this crate's threads, and then drops the buffers
/// that it still holds.
pub struct QueuePair<S: SendBuffer, R: RecvBuffer>(Deferred<Queues<S, R>>);

impl<S: SendBuffer, R: RecvBuffer> QueuePair<S, R> {
    /// Creates a queue pair, to be given to [`Route::connect`](crate::Route::connect) or
    /// [`Request::accept`](crate::Request::accept).
    pub fn new(domain: &ProtectionDomain, config: &QueueConfig) -> Result<Self> {
        Queues::new(domain, config, None).map(Self::from_queues)
    }

    /// Like [`new`](Self::new), with the completion queues of `group`.
    pub fn in_group(
        domain: &ProtectionDomain,
        config: &QueueConfig,
        group: &CompletionGroup,
    ) -> Result<Self> {
        Queues::new(domain, config, Some(group)).map(Self::from_queues)
    }

    fn from_queues(queues: Queues<S, R>) -> Self {
        Self(Deferred::new(queues, Some(BlockingPool::Destroy)))
    }

    /// The queue pair's number on its device.
    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// The domain whose memory it may use.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.0.domain
    }

    /// The most bytes that [`push_inline`](Self::push_inline) takes. It is 0 on a card that has no
    /// inline data, such as Azure's.
    pub fn max_inline(&self) -> usize {
        self.0.config.inline
    }

    /// How many more SENDs, WRITEs and READs may be pushed.
    pub fn send_space(&self) -> usize {
        self.0.sends.space()
    }

    /// How many more receives may be pushed.
    pub fn recv_space(&self) -> usize {
        self.0.recvs.space()
    }

    /// Stages a receive that scatters one message over `buffers`, each given with its region.
    ///
    /// Push the first receives before connecting or accepting, which posts them: the peer may send
    /// before this side hears that the connection is established.
    #[inline]
    pub fn push_recv<'a>(
        &mut self,
        id: u64,
        buffers: impl IntoIterator<Item = (R, &'a MemoryRegion)>,
    ) -> Result<()> {
        let queues = &mut *self.0;
        queues.prepare_receive()?;
        let rules = Rules {
            domain: &queues.domain,
            max_buffers: queues.config.recv_segments,
            write: true,
        };
        let gathered =
            queues
                .staged_recvs
                .gather(&mut queues.recv_targets, rules, buffers, |buffer| {
                    buffer.space()
                })?;
        let start = queues.staged_recvs.start_of(gathered);
        queues.stage_receive(id, gathered, start);
        Ok(())
    }

    /// Stages a SEND of one message gathered from `buffers`, each given with its region.
    pub fn push_send<'a>(
        &mut self,
        id: u64,
        buffers: impl IntoIterator<Item = (S, &'a MemoryRegion)>,
        signal: Signal,
    ) -> Result<()> {
        let gathered = self.gather_sources(buffers)?;
        self.stage(id, Kind::Send, gathered, signal, sys::ibv_send_wr::zeroed());
        Ok(())
    }

    /// Stages a SEND of a copy of `bytes`, which need no registration and travel with the request.
    pub fn push_inline(&mut self, id: u64, bytes: &[u8], signal: Signal) -> Result<()> {
        self.check_inline(bytes)?;
        let gathered = self.0.staged_sends.copy(bytes);
        let mut request = sys::ibv_send_wr::zeroed();
        if !bytes.is_empty() {
            request.send_flags = sys::ibv_send_flags::IBV_SEND_INLINE.0;
        }
        self.stage(id, Kind::Send, gathered, signal, request);
        Ok(())
    }

    /// Posts whatever is staged, and then an inline SEND of `bytes`, which are not copied first.
    ///
    /// A run of these, up to one that is signalled, is reported as one [`Completion::Sent`]. Its id
    /// is their number, and its length is 0. Errors are as for [`post`](Self::post).
    #[inline]
    pub fn post_inline(&mut self, bytes: &[u8], signal: Signal) -> Result<()> {
        self.check_inline(bytes)?;
        let signalled = signal == Signal::Yes || self.send_space() == 1;
        self.0.post_inline(bytes, signalled)
    }

    /// Stages a WRITE of `buffers` to the peer's memory.
    pub fn push_write<'a>(
        &mut self,
        id: u64,
        buffers: impl IntoIterator<Item = (S, &'a MemoryRegion)>,
        to: RemoteAddress,
        signal: Signal,
    ) -> Result<()> {
        let gathered = self.gather_sources(buffers)?;
        self.stage(id, Kind::Write, gathered, signal, one_sided(to));
        Ok(())
    }

    /// Stages a READ that fills `buffers` from the peer's memory. It is always signalled.
    ///
    /// iWARP cards other than siw fail it: they want the destination open to remote writes, which
    /// a [`MemoryRegion`] never is.
    pub fn push_read<'a>(
        &mut self,
        id: u64,
        buffers: impl IntoIterator<Item = (R, &'a MemoryRegion)>,
        from: RemoteAddress,
    ) -> Result<()> {
        self.check_can_send()?;
        let queues = &mut *self.0;
        if queues.max_reads == 0 {
            return Err(Error::Invalid(
                "this connection allows no READs: set max_reads on both sides",
            ));
        }
        let max_buffers = queues
            .domain
            .device()
            .limits()
            .max_read_segments
            .min(queues.config.send_segments);
        let rules = Rules {
            domain: &queues.domain,
            max_buffers,
            write: true,
        };
        let gathered =
            queues
                .staged_sends
                .gather(&mut queues.read_targets, rules, buffers, |buffer| {
                    buffer.space()
                })?;
        self.stage(id, Kind::Read, gathered, Signal::Yes, one_sided(from));
        Ok(())
    }

    /// Posts the staged receives and then the staged sends, with one doorbell for each queue, or
    /// for each 255 requests.
    ///
    /// After an error, any of the requests may have reached the card. Their buffers stay held, and
    /// the queue pair takes no more.
    #[inline]
    pub fn post(&mut self) -> Result<()> {
        self.0.post()
    }

    /// Takes the next finished request, without waiting. Each queue reports in the order pushed.
    #[inline]
    pub fn poll(&mut self) -> Result<Option<Completion<'_, S, R>>> {
        Ok(if self.has_finished()? {
            self.take_finished()
        } else {
            None
        })
    }

    /// Blocks until every signalled send has finished, and returns false if `limit` passes first. A drop would cancel them.
    ///
    /// It polls the card itself, so it works where no task runs, and even if its group has been closed.
    pub fn wait_for_sends(&mut self, limit: Duration) -> bool {
        let began = Instant::now();
        while (self.0.sends.entries()).any(|it| it.signalled && it.outcome.is_none()) {
            if began.elapsed() > limit {
                return false;
            }
            std::thread::yield_now();
            self.catch_up();
            // The next poll meets any error again.
            while let Ok(Some(completion)) = self.0.cq.next() {
                self.0.record(completion);
            }
        }
        true
    }

    /// Lets [`poll`](Self::poll) see all that has finished by now, without waiting for its group's task.
    pub fn catch_up(&self) {
        if let Completions::Shared(member) = &self.0.cq {
            member.drain_queue();
        }
    }

    /// Has [`CompletionGroup::poll_routed`] keep this queue pair's completions for its caller, marked
    /// with `owner`. Any other poll of the group still hands them over. Outside a group it does nothing.
    pub fn route_to(&mut self, owner: Option<u32>) {
        if let Completions::Shared(member) = &self.0.cq {
            member.route_to(owner);
        }
    }

    /// Takes in a completion, for [`poll`](Self::poll) to report. One that is another queue pair's,
    /// or has been used, is ignored.
    #[inline]
    pub fn complete(&mut self, routed: &mut Routed) {
        if let Completions::Shared(member) = &self.0.cq
            && let Some(completion) = member.own(routed)
        {
            routed.spend();
            self.0.record(completion);
        }
    }

    /// If `routed` is the success of the oldest receive, and receives have one buffer each and no list, shows `read` the
    /// buffer and the length, and posts the receive again. The buffer never leaves the queue pair, which
    /// takes a fraction of the time of [`poll`](Self::poll) and [`push_recv`](Self::push_recv).
    ///
    /// Otherwise it returns false, and `routed` is still to be [completed](Self::complete).
    #[inline]
    pub fn read_and_repost(
        &mut self,
        routed: &mut Routed,
        read: impl FnOnce(&R, usize),
    ) -> Result<bool> {
        let queues = &mut *self.0;
        let own = match &queues.cq {
            Completions::Shared(member) => member.own(routed),
            Completions::Exclusive(_) => None,
        };
        if let Some(cq::Polled {
            request,
            result: Ok(len),
        }) = own
            && request & RECV_BIT != 0
            && queues.state == State::Established
            && queues.staged_recvs.is_empty()
            && queues.config.recv_segments | queues.config.lists.1 == 1
            && let Some(room) = queues.recvs.oldest_len(request >> 1)
            && let Some((buffer, region)) = queues.recv_targets.get(queues.recvs.turned())
        {
            routed.spend();
            read(buffer, len.min(room) as usize);
            let segment = match buffer.space() {
                space if space.len() == room as usize => {
                    region.segment(&queues.domain, space, true)
                }
                _ => Err(Error::Invalid(
                    "a buffer that is posted again has changed its size",
                )),
            };
            let segment = segment.inspect_err(|_| queues.state = State::Closed)?;
            let id = queues.tag | queues.recvs.turn() << 1 | RECV_BIT;
            // SAFETY: the segment is that of the buffer which is held for the request with this id.
            return unsafe { queues.post_one_receive(id, segment) }.map(|()| true);
        }
        Ok(false)
    }

    /// Gives `each` the addresses that an inline send and a short receive touch, for a caller that
    /// prefetches them. It leaves out the provider's own, and all but the next few receives.
    pub fn trace(&mut self, mut each: impl FnMut(Range<usize>)) {
        const RECEIVES: usize = 4;
        const SHORT: usize = 128;
        let queues = &mut *self.0;
        each(addresses(&*queues));
        each(queues.raw.addr()..queues.raw.addr() + size_of::<sys::ibv_qp>());
        queues
            .sends
            .entries()
            .rev()
            .take(1)
            .for_each(|it| each(addresses(it)));
        // A buffer that the card has may not be asked where it lies.
        for entry in queues.recvs.entries().take(RECEIVES) {
            each(addresses(entry));
            entry
                .start
                .inspect(|start| each(start.get()..start.get() + SHORT));
        }
        for index in 0..RECEIVES {
            if let Some(held) = queues.recv_targets.get(index) {
                each(addresses(held));
                each(addresses(held.1.registration()));
            }
        }
    }

    /// Asks for a notification of the next completion, and returns whether it had to ask.
    ///
    /// If it had to, [`poll`](Self::poll) once more before sleeping: a completion that came just
    /// before is not notified.
    pub fn arm(&mut self) -> Result<bool> {
        self.0.cq.arm()
    }

    /// Ready once the notification asked for by [`arm`](Self::arm) has come, or if none is asked
    /// for. The completion behind it may have been polled already.
    pub fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.0.cq.poll_notified(cx)
    }

    /// Ready once [`poll`](Self::poll) has a completion to give. It arms and sleeps as needed.
    #[inline]
    pub fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        while !self.has_finished()? {
            if !self.arm()? {
                ready!(self.poll_notified(cx))?;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Waits for the next finished request. Cancelling loses nothing.
    pub async fn completion(&mut self) -> Result<Completion<'_, S, R>> {
        poll_fn(|cx| self.poll_ready(cx)).await?;
        self.take_finished().ok_or(Error::Closed)
    }

    fn check_inline(&self, bytes: &[u8]) -> Result<()> {
        self.check_can_send()?;
        let name = "the length of an inline send";
        in_range(name, bytes.len(), 0..=self.max_inline())
    }

    fn check_can_send(&self) -> Result<()> {
        match self.0.state {
            State::Established if self.send_space() > 0 => Ok(()),
            State::Established => Err(Error::QueueFull),
            State::New | State::Connecting => Err(Error::NotEstablished),
            State::Closed => Err(Error::Closed),
        }
    }

    fn gather_sources<'a>(
        &mut self,
        buffers: impl IntoIterator<Item = (S, &'a MemoryRegion)>,
    ) -> Result<Gathered> {
        self.check_can_send()?;
        let queues = &mut *self.0;
        let rules = Rules {
            domain: &queues.domain,
            max_buffers: queues.config.send_segments,
            write: false,
        };
        queues
            .staged_sends
            .gather(&mut queues.sources, rules, buffers, |buffer| buffer.bytes())
    }

    fn stage(
        &mut self,
        id: u64,
        kind: Kind,
        gathered: Gathered,
        signal: Signal,
        mut request: sys::ibv_send_wr,
    ) {
        // A queue full of unsignalled requests would never drain.
        let signalled = signal == Signal::Yes
            || self.send_space() == 1
            || gathered.len >= self.0.signal_threshold;
        if signalled {
            request.send_flags |= sys::ibv_send_flags::IBV_SEND_SIGNALED.0;
        }
        request.opcode = match kind {
            Kind::Write => sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE,
            Kind::Read => sys::ibv_wr_opcode::IBV_WR_RDMA_READ,
            Kind::Send | Kind::Run | Kind::Recv => sys::ibv_wr_opcode::IBV_WR_SEND,
        };
        let number = self.0.sends.push(entry(id, kind, gathered, signalled));
        request.wr_id = self.0.tag | number << 1;
        self.0.staged_sends.push(request, gathered);
    }

    /// Reads completions one at a time, so that the cause of a failure is reported ahead of the
    /// flushes on the other queue.
    #[inline(always)]
    fn has_finished(&mut self) -> Result<bool> {
        let queues = &mut *self.0;
        while !queues.sends.has_finished() && !queues.recvs.has_finished() {
            let Some(completion) = queues.cq.next()? else {
                return Ok(false);
            };
            queues.record(completion);
        }
        Ok(true)
    }

    #[inline(always)]
    fn take_finished(&mut self) -> Option<Completion<'_, S, R>> {
        #[inline(always)]
        fn done<'a, B>(
            entry: &Entry,
            result: Result<u32, WorkError>,
            held: &'a mut outstanding::Held<B>,
        ) -> Done<'a, B> {
            held.release(entry.buffers);
            Done {
                id: entry.id,
                result,
                held,
            }
        }
        let queues = &mut *self.0;
        let Some((entry, result)) = queues.sends.pop() else {
            let (entry, result) = queues.recvs.pop()?;
            let done = done(&entry, result, &mut queues.recv_targets);
            return Some(Completion::Received(done));
        };
        Some(match entry.kind {
            Kind::Write => Completion::Written(done(&entry, result, &mut queues.sources)),
            Kind::Read => Completion::Read(done(&entry, result, &mut queues.read_targets)),
            _ => Completion::Sent(done(&entry, result, &mut queues.sources)),
        })
    }

    pub(crate) fn control(&mut self) -> &mut Queues<S, R> {
        &mut self.0
    }
}

impl<S, R> Queues<S, R> {
    #[inline]
    fn prepare_receive(&mut self) -> Result<()> {
        if self.state == State::Closed {
            return Err(Error::Closed);
        }
        if self.recvs.space() == 0 {
            return Err(Error::QueueFull);
        }
        self.recvs.straighten(&mut self.recv_targets);
        Ok(())
    }

    #[inline]
    fn stage_receive(&mut self, id: u64, gathered: Gathered, start: Option<NonZeroUsize>) {
        let mut request = sys::ibv_recv_wr::zeroed();
        let number = self.recvs.push(Entry {
            start,
            ..entry(id, Kind::Recv, gathered, true)
        });
        request.wr_id = self.tag | number << 1 | RECV_BIT;
        self.staged_recvs.push(request, gathered);
    }

    fn record(&mut self, completion: cq::Polled) {
        let outstanding = match completion.request & RECV_BIT {
            0 => &mut self.sends,
            _ => {
                self.recvs.straighten(&mut self.recv_targets);
                &mut self.recvs
            }
        };
        outstanding.complete(completion.request >> 1, completion.result);
    }
}

fn entry(id: u64, kind: Kind, gathered: Gathered, signalled: bool) -> Entry {
    Entry {
        id,
        kind,
        len: gathered.len,
        buffers: gathered.buffers,
        start: None,
        signalled,
        outcome: None,
    }
}

fn one_sided(remote: RemoteAddress) -> sys::ibv_send_wr {
    let mut request = sys::ibv_send_wr::zeroed();
    request.wr.rdma = sys::rdma_t {
        remote_addr: remote.address,
        rkey: remote.key,
    };
    request
}

impl<S: SendBuffer, R: RecvBuffer> fmt::Debug for QueuePair<S, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePair")
            .field("number", &self.number())
            .field("state", &self.0.state)
            .field("send_space", &self.send_space())
            .field("recv_space", &self.recv_space())
            .finish()
    }
}

fn addresses<T>(value: &T) -> Range<usize> {
    let start = std::ptr::from_ref(value).addr();
    start..start + size_of::<T>()
}
