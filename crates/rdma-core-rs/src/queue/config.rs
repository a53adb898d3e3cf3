//! The sizes of a queue pair.

use rustix::param::page_size;

use crate::error::in_range;
use crate::{Device, Limits, Result};

/// No card takes more, and the bound keeps the staging area small.
const MAX_INLINE: usize = 1024;

/// The sizes of a [`QueuePair`](crate::QueuePair), checked against the device when it is made.
#[derive(Clone, Debug)]
pub struct QueueConfig {
    pub(super) send_depth: usize,
    pub(super) recv_depth: usize,
    pub(super) send_segments: usize,
    pub(super) recv_segments: usize,
    /// The most segments in a SEND's list, and in a receive's.
    pub(super) lists: (usize, usize),
    pub(super) inline: usize,
}

impl QueueConfig {
    /// 64 requests each way, of one buffer each, and 64 inline bytes.
    pub fn new() -> Self {
        Self {
            send_depth: 64,
            recv_depth: 64,
            send_segments: 1,
            recv_segments: 1,
            lists: (1, 1),
            inline: 64,
        }
    }

    /// How many SENDs, WRITEs and READs may be outstanding.
    #[must_use]
    pub fn send_depth(self, send_depth: usize) -> Self {
        Self { send_depth, ..self }
    }

    /// How many receives may be outstanding.
    #[must_use]
    pub fn recv_depth(self, recv_depth: usize) -> Self {
        Self { recv_depth, ..self }
    }

    /// How many buffers one SEND, WRITE or READ may have.
    #[must_use]
    pub fn send_segments(self, send_segments: usize) -> Self {
        Self {
            send_segments,
            ..self
        }
    }

    /// How many buffers one receive may have.
    #[must_use]
    pub fn recv_segments(self, recv_segments: usize) -> Self {
        Self {
            recv_segments,
            ..self
        }
    }

    /// How many segments [`push_send_list`](crate::QueuePair::push_send_list) and
    /// [`push_recv_list`](crate::QueuePair::push_recv_list) may be given. The device allows
    /// [`max_send_list`](Device::max_send_list) and [`max_segments`](Limits::max_segments).
    #[must_use]
    pub fn lists(self, send: usize, recv: usize) -> Self {
        let lists = (send, recv);
        Self { lists, ..self }
    }

    /// The most segments in any one SEND, and in any one receive.
    pub(super) fn most_segments(&self) -> (usize, usize) {
        let (send, recv) = self.lists;
        (send.max(self.send_segments), recv.max(self.recv_segments))
    }

    /// How long an inline SEND should be allowed to be, up to 1,024 bytes, at a cost of that much
    /// memory for each send slot.
    ///
    /// Devices do not publish their limit, so this is a wish:
    /// [`max_inline`](crate::QueuePair::max_inline) tells what was granted, which may be none.
    #[must_use]
    pub fn inline(self, inline: usize) -> Self {
        Self { inline, ..self }
    }

    /// An estimate of how much of the locked-memory limit (`RLIMIT_MEMLOCK`) the queues take on
    /// `device`. Providers do not report it.
    pub fn locked_bytes(&self, device: &Device) -> usize {
        let entries = self.send_depth.saturating_add(self.recv_depth);
        let completions = device
            .provider()
            .completion_queue_bytes(entries, page_size());
        self.locked_bytes_in_group(device)
            .saturating_add(completions)
    }

    /// The same for a queue pair in a group, whose completion queues
    /// [count for themselves](crate::CompletionGroup::locked_bytes).
    pub fn locked_bytes_in_group(&self, device: &Device) -> usize {
        let (send, recv) = self.most_segments();
        let (sends, receives) = ((self.send_depth, send), (self.recv_depth, recv));
        (device.provider()).queue_pair_bytes(sends, receives, page_size())
    }

    pub(super) fn check(&self, device: &Device) -> Result<()> {
        let limits: &Limits = device.limits();
        in_range(
            "the send depth",
            self.send_depth,
            1..=limits.max_queue_depth,
        )?;
        in_range(
            "the receive depth",
            self.recv_depth,
            1..=limits.max_queue_depth,
        )?;
        let both = self.send_depth + self.recv_depth;
        in_range(
            "the sum of the send and receive depths",
            both,
            2..=limits.max_completions,
        )?;
        in_range(
            "the number of send segments",
            self.send_segments,
            1..=limits.max_segments,
        )?;
        in_range(
            "the number of receive segments",
            self.recv_segments,
            1..=limits.max_segments,
        )?;
        let (send, recv) = self.lists;
        in_range("a SEND's list", send, 1..=device.max_send_list())?;
        in_range("a receive's list", recv, 1..=limits.max_segments)?;
        in_range("the inline size", self.inline, 0..=MAX_INLINE)
    }
}

impl Default for QueueConfig {
    fn default() -> Self {
        Self::new()
    }
}
