//! Creating a queue pair, changing its state and destroying it.

use std::mem::ManuallyDrop;
use std::task::{Context, Poll};

use super::cq::{Exclusive, Polled};
use super::group::{CompletionGroup, Member, TAG_SHIFT, hold_numbers};
use super::outstanding::{Held, OutstandingRequests};
use super::staging::{Staging, WorkRequest};
use super::{QueueConfig, inline};
use crate::error::{check, created};
use crate::sys::{self, Plain};
use crate::{Error, ProtectionDomain, Result};

/// ```text
/// New -> Connecting -> Established -> Closed
///             `---------------------->'
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    New,
    Connecting,
    Established,
    Closed,
}

/// Where a queue pair's completions come from.
pub(super) enum Completions {
    Exclusive(Exclusive),
    Shared(Member),
}

impl Completions {
    #[inline(always)]
    pub(super) fn next(&mut self) -> Result<Option<Polled>> {
        match self {
            Self::Exclusive(own) => own.next(),
            Self::Shared(member) => member.next(),
        }
    }

    pub(super) fn arm(&mut self) -> Result<bool> {
        match self {
            Self::Exclusive(own) => own.queue.arm(),
            Self::Shared(member) => Ok(member.arm()),
        }
    }

    #[inline]
    pub(super) fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        match self {
            Self::Exclusive(own) => own.poll_notified(cx),
            Self::Shared(member) => member.poll_notified(cx).map(Ok),
        }
    }
}

pub(crate) struct Queues<S, R> {
    pub(super) raw: *mut sys::ibv_qp,
    pub(crate) state: State,
    pub(crate) max_reads: u8,
    pub(super) number: u32,
    pub(super) signal_threshold: u32,
    pub(super) config: QueueConfig,
    pub(super) sends: OutstandingRequests,
    pub(super) recvs: OutstandingRequests,
    pub(super) staged_sends: Staging<sys::ibv_send_wr>,
    pub(super) staged_recvs: Staging<sys::ibv_recv_wr>,
    pub(super) cq: Completions,
    /// The bits of each request's id that lead its completion here.
    pub(super) tag: u64,
    pub(super) sources: Held<S>,
    pub(super) read_targets: Held<R>,
    pub(super) recv_targets: Held<R>,
    pub(super) domain: ProtectionDomain,
}

// SAFETY: verbs objects may be used from any thread, and the other pointers lead into this value
// or to the buffers that it owns.
unsafe impl<S: Send, R: Send> Send for Queues<S, R> {}
// SAFETY: shared references reach only plain numbers and the domain.
unsafe impl<S: Send, R: Send> Sync for Queues<S, R> {}

impl<S, R> Queues<S, R> {
    pub(super) fn new(
        domain: &ProtectionDomain,
        config: &QueueConfig,
        group: Option<&CompletionGroup>,
    ) -> Result<Self> {
        config.check(domain.device())?;
        let mut config = config.clone();
        // Room for every request, as a failure completes even the unsignalled ones.
        let entries = config.send_depth + config.recv_depth;
        let cq = match group {
            Some(group) => Completions::Shared(group.join(domain.device(), entries)?),
            None => Completions::Exclusive(Exclusive::new(domain.device(), entries)?),
        };
        let (raw_cq, tag) = match &cq {
            Completions::Exclusive(own) => (own.queue.raw, 0),
            Completions::Shared(member) => (member.raw, (member.tag as u64) << TAG_SHIFT),
        };
        let limit = domain.device().inline_limit();
        let _numbers = hold_numbers(domain.device());
        let (queue_pair, granted) = inline::with_most_allowed(config.inline, limit, |inline| {
            create(domain, raw_cq, &config.clone().inline(inline))
        })?;
        config.inline = granted;
        let raw = ManuallyDrop::new(queue_pair).0;
        let send_buffers = config.send_depth * config.send_segments;
        let (send_segments, recv_segments) = config.most_segments();
        Ok(Self {
            raw,
            state: State::New,
            max_reads: 0,
            // SAFETY: the queue pair has just been created.
            number: unsafe { (*raw).qp_num },
            signal_threshold: domain.device().signal_threshold(),
            sends: OutstandingRequests::new(config.send_depth),
            recvs: OutstandingRequests::new(config.recv_depth),
            staged_sends: Staging::new(config.send_depth, send_segments, config.inline),
            staged_recvs: Staging::new(config.recv_depth, recv_segments, 0),
            cq,
            tag,
            sources: Held::new(send_buffers),
            read_targets: Held::new(send_buffers),
            recv_targets: Held::new(config.recv_depth * config.recv_segments),
            domain: domain.clone(),
            config,
        })
    }

    pub(crate) fn post(&mut self) -> Result<()> {
        match self.state {
            // The card takes no receives yet; connecting posts them.
            State::New => return Ok(()),
            State::Closed => return Err(Error::Closed),
            State::Connecting | State::Established => {}
        }
        // SAFETY: the queue pair is live, and buffers leave their `Held` only on completion or
        // after it is destroyed.
        let result = unsafe {
            self.staged_recvs
                .post(self.raw)
                .and_then(|()| self.staged_sends.post(self.raw))
        };
        if result.is_err() {
            self.state = State::Closed;
        }
        result
    }

    /// The send queue has room, and `bytes` are within the inline limit.
    #[inline]
    pub(super) fn post_inline(&mut self, bytes: &[u8], signalled: bool) -> Result<()> {
        if !self.staged_recvs.is_empty() || !self.staged_sends.is_empty() {
            self.post_staged()?;
        }
        let mut segment = [sys::ibv_sge {
            addr: bytes.as_ptr() as u64,
            length: bytes.len() as u32,
            lkey: 0,
        }];
        let mut request = sys::ibv_send_wr::zeroed();
        request.wr_id = self.tag | self.sends.push_to_run(signalled) << 1;
        request.opcode = sys::ibv_wr_opcode::IBV_WR_SEND;
        if !bytes.is_empty() {
            request.link(&mut segment, std::ptr::null_mut());
            request.send_flags = sys::ibv_send_flags::IBV_SEND_INLINE.0;
        }
        if signalled {
            request.send_flags |= sys::ibv_send_flags::IBV_SEND_SIGNALED.0;
        }
        // SAFETY: the queue pair is live, and the provider copies inline bytes before it returns.
        let posted = unsafe { sys::ibv_send_wr::post(self.raw, &mut request) };
        check(sys::ibv_send_wr::CALL, posted).inspect_err(|_| self.state = State::Closed)
    }

    /// # Safety
    ///
    /// The memory of `segment` stays held until the request completes or the queue pair is destroyed.
    #[inline(always)]
    pub(super) unsafe fn post_one_receive(&mut self, id: u64, segment: sys::ibv_sge) -> Result<()> {
        let (mut request, mut segments) = (sys::ibv_recv_wr::zeroed(), [segment]);
        request.wr_id = id;
        request.link(&mut segments, std::ptr::null_mut());
        // SAFETY: the queue pair is live, and the caller's promise.
        let posted = unsafe { sys::ibv_recv_wr::post(self.raw, &mut request) };
        check(sys::ibv_recv_wr::CALL, posted).inspect_err(|_| self.state = State::Closed)
    }

    #[cold]
    fn post_staged(&mut self) -> Result<()> {
        self.post()
    }

    pub(crate) fn modify(&mut self, attr: &mut sys::ibv_qp_attr, mask: i32) -> Result<()> {
        // SAFETY: the queue pair is live, and `attr` holds no pointers.
        check("ibv_modify_qp", unsafe {
            sys::ibv_modify_qp(self.raw, attr, mask)
        })
    }

    /// Stops the queue pair, so that its outstanding requests complete as flushed.
    pub(crate) fn flush(&mut self) {
        let mut attr = sys::ibv_qp_attr::zeroed();
        attr.qp_state = sys::ibv_qp_state::IBV_QPS_ERR;
        if let Err(error) = self.modify(&mut attr, sys::ibv_qp_attr_mask::IBV_QP_STATE.0 as i32) {
            tracing::debug!(%error, "could not flush a queue pair");
        }
    }
}

/// A queue pair on which nothing has been posted.
struct Unused(*mut sys::ibv_qp);

impl Drop for Unused {
    fn drop(&mut self) {
        // SAFETY: the queue pair is ours, and holds no buffer.
        unsafe { sys::ibv_destroy_qp(self.0) };
    }
}

/// Returns the queue pair, and the inline size that it was granted.
fn create(
    domain: &ProtectionDomain,
    cq: *mut sys::ibv_cq,
    config: &QueueConfig,
) -> Result<(Unused, usize)> {
    // bnxt_re 56 to 63 reads as much as an `ibv_qp_init_attr_ex`, which is over twice as long.
    let mut padded = [sys::ibv_qp_init_attr::zeroed(); 3];
    let attr = &mut padded[0];
    attr.qp_type = sys::ibv_qp_type::IBV_QPT_RC;
    attr.send_cq = cq;
    attr.recv_cq = cq;
    attr.cap = sys::ibv_qp_cap {
        max_send_wr: config.send_depth as u32,
        max_recv_wr: config.recv_depth as u32,
        max_send_sge: config.most_segments().0 as u32,
        max_recv_sge: config.most_segments().1 as u32,
        max_inline_data: config.inline as u32,
    };
    // SAFETY: the domain and the completion queue are live, and outlive the queue pair.
    let raw = created("ibv_create_qp", || unsafe {
        sys::ibv_create_qp(domain.raw(), padded.as_mut_ptr())
    })?;
    // hfi1, hns and pvrdma grant less than was asked for, with no error.
    Ok((
        Unused(raw),
        config.inline.min(padded[0].cap.max_inline_data as usize),
    ))
}

impl<S, R> Drop for Queues<S, R> {
    fn drop(&mut self) {
        // SAFETY: the queue pair is ours. Its buffers and completion queue are dropped after this.
        let destroy = || match check("ibv_destroy_qp", unsafe { sys::ibv_destroy_qp(self.raw) }) {
            // The kernel has destroyed it with its device. Otherwise EIO is the firmware's refusal.
            Err(Error::Os {
                errno: libc::EIO, ..
            }) if self.domain.device().is_removed() => Ok(()),
            outcome => outcome,
        };
        let outcome = match &mut self.cq {
            Completions::Exclusive(_) => {
                let _numbers = hold_numbers(self.domain.device());
                destroy()
            }
            Completions::Shared(member) => member.destroy_queue_pair(destroy),
        };
        if let Err(error) = outcome {
            tracing::warn!(%error, "leaking buffers that the card may still use");
            self.sources.leak();
            self.read_targets.leak();
            self.recv_targets.leak();
            std::mem::forget(self.domain.clone());
        }
    }
}
