//! Requests whose many segments have one owner, so that no segment needs a handle of its own.

use super::{Kind, QueuePair, Rules, Signal};
use crate::error::in_range;
use crate::sys::{self, Plain};
use crate::{Error, MemoryRegion, RecvBuffer, Result, SendBuffer};

/// An owned list of segments that the card reads.
///
/// # Safety
///
/// Until the value is next used or dropped, even if it moves, each range stays allocated and unchanged,
/// and each region stays registered.
pub unsafe trait SendList: SendBuffer {
    /// Adds the segments, in order. They take the place of [`bytes`](SendBuffer::bytes).
    fn list(&self, list: &mut List<'_>) -> Result<()>;
}

/// An owned list of segments that the card writes.
///
/// # Safety
///
/// Until the value is next used or dropped, even if it moves, each range stays valid for writing any
/// bytes, nothing else reads or writes it, and each region stays registered.
pub unsafe trait RecvList: RecvBuffer {
    /// Adds the segments, in order. They take the place of [`space`](RecvBuffer::space).
    fn list(&self, list: &mut List<'_>) -> Result<()>;
}

/// The segments of one request, as a [`SendList`] or a [`RecvList`] names them.
pub struct List<'a> {
    segments: &'a mut Vec<sys::ibv_sge>,
    rules: Rules<'a>,
    len: usize,
    region: Option<MemoryRegion>,
}

impl<'a> List<'a> {
    pub(super) fn new(segments: &'a mut Vec<sys::ibv_sge>, rules: Rules<'a>) -> Self {
        Self {
            segments,
            rules,
            len: 0,
            region: None,
        }
    }

    /// Adds one or more ranges, which lie within `region`. None may be empty.
    #[inline(always)]
    pub fn add(
        &mut self,
        region: &MemoryRegion,
        ranges: impl Iterator<Item = *const [u8]>,
    ) -> Result<()> {
        let (before, lkey) = (self.segments.len(), region.local_key());
        // Checking them together is several times faster. A length of zero wraps round.
        let (mut lowest, mut highest, mut odd, mut len) = (usize::MAX, 0, 0, self.len);
        self.segments.extend(ranges.map(|range| {
            let start = range.cast::<u8>().expose_provenance();
            (lowest, highest) = (
                lowest.min(start),
                highest.max(start.wrapping_add(range.len())),
            );
            (odd, len) = (
                odd | range.len().wrapping_sub(1),
                len.wrapping_add(range.len()),
            );
            sys::ibv_sge {
                addr: start as u64,
                length: range.len() as u32,
                lkey,
            }
        }));
        let Rules { domain, write, .. } = self.rules;
        let checked = match highest
            .checked_sub(lowest)
            .filter(|_| odd <= i32::MAX as usize)
        {
            Some(extent) => region.key_for(domain, lowest, extent, write),
            None => Err(Error::Invalid(
                "a range of the list is empty, or over 2 GiB",
            )),
        };
        checked.inspect_err(|_| self.segments.truncate(before))?;
        self.len = len;
        self.region.get_or_insert_with(|| region.clone());
        Ok(())
    }

    /// Its length, and one of its regions.
    pub(super) fn finish(self) -> Result<(usize, MemoryRegion)> {
        let region = self.region.ok_or(Error::Invalid("the list has no bytes"))?;
        in_range("the length of a request", self.len, 1..=i32::MAX as usize)?;
        Ok((self.len, region))
    }
}

impl std::fmt::Debug for List<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "List({} B)", self.len)
    }
}

impl<S: SendList, R: RecvBuffer> QueuePair<S, R> {
    /// Stages a SEND of one message gathered from a list, which its completion gives back.
    pub fn push_send_list(&mut self, id: u64, list: S, signal: Signal) -> Result<()> {
        self.check_can_send()?;
        let queues = &mut *self.0;
        let rules = Rules {
            domain: &queues.domain,
            max_buffers: queues.config.lists.0,
            write: false,
        };
        let (gathered, region) = queues.staged_sends.gather_list(rules, |it| list.list(it))?;
        queues.sources.push(list, region);
        self.stage(id, Kind::Send, gathered, signal, sys::ibv_send_wr::zeroed());
        Ok(())
    }
}

impl<S: SendBuffer, R: RecvList> QueuePair<S, R> {
    /// Stages a receive that scatters one message over a list, which its completion gives back.
    pub fn push_recv_list(&mut self, id: u64, list: R) -> Result<()> {
        let queues = &mut *self.0;
        queues.prepare_receive()?;
        let rules = Rules {
            domain: &queues.domain,
            max_buffers: queues.config.lists.1,
            write: true,
        };
        let (gathered, region) = queues.staged_recvs.gather_list(rules, |it| list.list(it))?;
        queues.recv_targets.push(list, region);
        queues.stage_receive(id, gathered, None);
        Ok(())
    }
}
