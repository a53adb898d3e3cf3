//! Work requests that wait for the next doorbell.

use std::num::NonZeroUsize;
use std::ptr::null_mut;

use super::{List, outstanding::Held};
use crate::error::{check, in_range};
use crate::{MemoryRegion, ProtectionDomain, Result, sys};

/// The longest message that any fabric carries.
const MAX_MESSAGE: usize = 1 << 31;

/// mana's doorbell counts the receives of one post in eight bits.
const MAX_BATCH: usize = 255;

/// The list of a request with no segments. irdma sends the first entry of a WRITE's list whatever
/// the count, and cxgb4 reads it even through a null pointer. No provider writes to a list.
static NO_SEGMENTS: sys::ibv_sge = sys::ibv_sge {
    addr: 0,
    length: 0,
    lkey: 0,
};

/// The buffers of one request.
#[derive(Clone, Copy)]
pub(super) struct Gathered {
    pub(super) buffers: usize,
    pub(super) len: u32,
    first_segment: usize,
    segments: usize,
}

/// What send and receive requests have in common.
pub(super) trait WorkRequest: Sized {
    const CALL: &str;

    fn link(&mut self, segments: &mut [sys::ibv_sge], next: *mut Self);

    /// # Safety
    ///
    /// As for [`Staging::post`].
    unsafe fn post(qp: *mut sys::ibv_qp, first: *mut Self) -> i32;
}

macro_rules! work_request {
    ($request:ty, $post:ident) => {
        impl WorkRequest for $request {
            const CALL: &str = stringify!($post);

            fn link(&mut self, segments: &mut [sys::ibv_sge], next: *mut Self) {
                self.num_sge = segments.len() as i32;
                self.sg_list = match segments {
                    [] => (&raw const NO_SEGMENTS).cast_mut(),
                    _ => segments.as_mut_ptr(),
                };
                self.next = next;
            }

            unsafe fn post(qp: *mut sys::ibv_qp, first: *mut Self) -> i32 {
                // SAFETY: the caller's promise.
                unsafe { sys::$post(qp, first, &mut null_mut()) }
            }
        }
    };
}

work_request!(sys::ibv_send_wr, ibv_post_send);
work_request!(sys::ibv_recv_wr, ibv_post_recv);

/// Everything is sized for a full queue, so nothing is allocated after `new`.
pub(super) struct Staging<W> {
    requests: Vec<(W, Gathered)>,
    segments: Vec<sys::ibv_sge>,
    inline: Box<[u8]>,
    inline_used: usize,
}

impl<W: WorkRequest> Staging<W> {
    pub(super) fn new(depth: usize, segments: usize, inline: usize) -> Self {
        Self {
            requests: Vec::with_capacity(depth),
            segments: Vec::with_capacity(depth * segments),
            inline: vec![0; depth * inline].into(),
            inline_used: 0,
        }
    }

    /// Checks a request's buffers and moves them to `held`. On an error they are dropped.
    pub(super) fn gather<'a, B>(
        &mut self,
        held: &mut Held<B>,
        rules: Rules<'_>,
        buffers: impl IntoIterator<Item = (B, &'a MemoryRegion)>,
        range: impl Fn(&mut B) -> *const [u8],
    ) -> Result<Gathered> {
        let first_segment = self.segments.len();
        let mut taken = Taken {
            segments: &mut self.segments,
            first_segment,
            held,
            count: 0,
        };
        let mut len = 0usize;
        for (mut buffer, region) in buffers {
            in_range(
                "the number of buffers in a request",
                taken.count + 1,
                0..=rules.max_buffers,
            )?;
            let range = range(&mut buffer);
            // To some cards a length of zero means 2 GiB.
            if !range.is_empty() {
                taken
                    .segments
                    .push(region.segment(rules.domain, range, rules.write)?);
            }
            taken.held.push(buffer, region.clone());
            taken.count += 1;
            len = len.saturating_add(range.len());
        }
        // siw refuses a receive or READ with nowhere to write.
        in_range(
            "the length of a request",
            len,
            usize::from(rules.write)..=MAX_MESSAGE,
        )?;
        let count = taken.count;
        std::mem::forget(taken);
        let segments = self.segments.len() - first_segment;
        Ok(Gathered {
            buffers: count,
            len: len as u32,
            first_segment,
            segments,
        })
    }

    /// Checks the segments of a list that is to be held as one buffer. Also returns one of its regions.
    #[inline]
    pub(super) fn gather_list(
        &mut self,
        rules: Rules<'_>,
        describe: impl FnOnce(&mut List<'_>) -> Result<()>,
    ) -> Result<(Gathered, MemoryRegion)> {
        // An error or a panic may leave segments here that no request counts.
        let end = |(_, last): &(W, Gathered)| last.first_segment + last.segments;
        let first_segment = self.requests.last().map_or(0, end);
        self.segments.truncate(first_segment);
        let mut list = List::new(&mut self.segments, rules);
        describe(&mut list)?;
        let (len, region) = list.finish()?;
        let segments = self.segments.len() - first_segment;
        in_range("the length of a list", segments, 1..=rules.max_buffers)?;
        let gathered = Gathered {
            buffers: 1,
            len: len as u32,
            first_segment,
            segments,
        };
        Ok((gathered, region))
    }

    /// Keeps a copy of `bytes`, which are within the inline limit, until the next post.
    pub(super) fn copy(&mut self, bytes: &[u8]) -> Gathered {
        let (first_segment, len) = (self.segments.len(), bytes.len() as u32);
        let copy = &mut self.inline[self.inline_used..][..bytes.len()];
        copy.copy_from_slice(bytes);
        self.inline_used += bytes.len();
        if len > 0 {
            self.segments.push(sys::ibv_sge {
                addr: copy.as_ptr() as u64,
                length: len,
                lkey: 0,
            });
        }
        Gathered {
            buffers: 0,
            len,
            first_segment,
            segments: usize::from(len > 0),
        }
    }

    pub(super) fn start_of(&self, gathered: Gathered) -> Option<NonZeroUsize> {
        NonZeroUsize::new(self.segments.get(gathered.first_segment)?.addr as usize)
    }

    pub(super) fn push(&mut self, request: W, gathered: Gathered) {
        self.requests.push((request, gathered));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// Posts every staged request, with as few calls as can be.
    ///
    /// # Safety
    ///
    /// `qp` is live, and the gathered buffers stay held until they complete or `qp` is destroyed.
    #[inline]
    pub(super) unsafe fn post(&mut self, qp: *mut sys::ibv_qp) -> Result<()> {
        if self.requests.is_empty() {
            return Ok(());
        }
        let result = self.requests.chunks_mut(MAX_BATCH).try_for_each(|batch| {
            let (mut next, mut segments) = (null_mut(), &mut self.segments[..]);
            for (request, gathered) in batch.iter_mut().rev() {
                // Split off, since borrowing them all again would void the pointers linked so far.
                let (earlier, own) = segments.split_at_mut(gathered.first_segment);
                request.link(&mut own[..gathered.segments], next);
                (next, segments) = (request, earlier);
            }
            // SAFETY: the caller's promise, and the list points only into `self` or to a static.
            check(W::CALL, unsafe { W::post(qp, next) })
        });
        self.requests.clear();
        self.segments.clear();
        self.inline_used = 0;
        result
    }
}

/// What a request's buffers must satisfy.
#[derive(Clone, Copy)]
pub(super) struct Rules<'a> {
    pub(super) domain: &'a ProtectionDomain,
    pub(super) max_buffers: usize,
    pub(super) write: bool,
}

/// The buffers of a request that is not yet accepted. An error, or a panic in the caller's
/// iterator, takes them back out; otherwise later completions would return the wrong ones.
struct Taken<'a, Segment, B> {
    segments: &'a mut Vec<Segment>,
    first_segment: usize,
    held: &'a mut Held<B>,
    count: usize,
}

impl<Segment, B> Drop for Taken<'_, Segment, B> {
    fn drop(&mut self) {
        self.segments.truncate(self.first_segment);
        self.held.undo(self.count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::Plain;

    #[test]
    fn an_empty_request_does_not_point_at_its_neighbours_segment() {
        let mut neighbour = [sys::ibv_sge {
            length: 9,
            ..NO_SEGMENTS
        }];
        let mut request = sys::ibv_send_wr::zeroed();
        request.link(&mut neighbour[..0], null_mut());
        assert_eq!(request.num_sge, 0);
        assert!(std::ptr::eq(request.sg_list, &NO_SEGMENTS));
    }
}
