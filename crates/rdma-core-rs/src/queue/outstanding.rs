//! Which requests the card still has, and the buffers held for them. No I/O.

use std::collections::VecDeque;

use super::WorkError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Send,
    Write,
    Read,
    Recv,
}

#[derive(Debug)]
pub(super) struct Entry {
    pub(super) id: u64,
    pub(super) kind: Kind,
    pub(super) len: u32,
    pub(super) buffers: usize,
    pub(super) signalled: bool,
    pub(super) outcome: Option<Result<u32, WorkError>>,
}

/// Numbers wrap round, to leave room for the rest of a request's id.
const NUMBER_MASK: u64 = (1 << 31) - 1;

/// The outstanding requests of one queue, numbered in the order they were pushed.
#[derive(Debug)]
pub(super) struct OutstandingRequests {
    entries: VecDeque<Entry>,
    first: u64,
    depth: usize,
}

impl OutstandingRequests {
    pub(super) fn new(depth: usize) -> Self {
        Self {
            entries: VecDeque::with_capacity(depth),
            first: 0,
            depth,
        }
    }

    #[inline]
    pub(super) fn space(&self) -> usize {
        self.depth - self.entries.len()
    }

    #[inline]
    pub(super) fn push(&mut self, entry: Entry) -> u64 {
        let number = self.first + self.entries.len() as u64;
        self.entries.push_back(entry);
        number & NUMBER_MASK
    }

    /// Records a completion, which also vouches for the unsignalled requests before it.
    ///
    /// It does not vouch for signalled ones: siw completes a SEND ahead of an earlier READ, whose
    /// buffer is still being written.
    #[inline]
    pub(super) fn complete(&mut self, number: u64, result: Result<u32, WorkError>) {
        let index = (number.wrapping_sub(self.first) & NUMBER_MASK) as usize;
        let Some(entry) = self.entries.get_mut(index) else {
            return;
        };
        // Only a receive's completion carries a length.
        let len = |received: u32| {
            if entry.kind == Kind::Recv {
                received.min(entry.len)
            } else {
                entry.len
            }
        };
        entry.outcome = Some(result.map(len));
        for earlier in self
            .entries
            .range_mut(..index)
            .filter(|earlier| !earlier.signalled)
        {
            earlier.outcome.get_or_insert(Ok(earlier.len));
        }
    }

    #[inline]
    pub(super) fn has_finished(&self) -> bool {
        self.entries
            .front()
            .is_some_and(|entry| entry.outcome.is_some())
    }

    /// Takes the oldest request, if it has finished.
    #[inline]
    pub(super) fn pop(&mut self) -> Option<(Entry, Result<u32, WorkError>)> {
        let outcome = self.entries.front()?.outcome?;
        self.first += 1;
        Some((self.entries.pop_front()?, outcome))
    }
}

/// Buffers in the order of their requests, each keeping its region registered.
pub(super) struct Held<B, K = crate::MemoryRegion> {
    buffers: VecDeque<(B, K)>,
    /// How many at the front the card has finished with. Counting them here, not in the value that
    /// hands them out, keeps the order right even if that value is leaked.
    released: usize,
}

impl<B, K> Held<B, K> {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            buffers: VecDeque::with_capacity(capacity),
            released: 0,
        }
    }

    pub(super) fn push(&mut self, buffer: B, keep: K) {
        self.buffers.push_back((buffer, keep));
    }

    /// Drops the newest `count`, which the card has never seen.
    pub(super) fn undo(&mut self, count: usize) {
        self.buffers.truncate(self.buffers.len() - count);
    }

    pub(super) fn release(&mut self, count: usize) {
        while self.take_released().is_some() {}
        self.released = count;
    }

    pub(super) fn take_released(&mut self) -> Option<B> {
        self.released = self.released.checked_sub(1)?;
        self.buffers.pop_front().map(|(buffer, _)| buffer)
    }

    pub(super) fn leak(&mut self) {
        std::mem::forget(std::mem::take(&mut self.buffers));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FAILED: WorkError = WorkError {
        status: 12,
        vendor: 0,
    };

    fn posted(requests: &[(Kind, bool)]) -> OutstandingRequests {
        let mut outstanding = OutstandingRequests::new(requests.len());
        for (id, &(kind, signalled)) in (0..).zip(requests) {
            assert_eq!(
                outstanding.push(Entry {
                    id,
                    kind,
                    len: 8,
                    buffers: 1,
                    signalled,
                    outcome: None
                }),
                id
            );
        }
        outstanding
    }

    fn finished(outstanding: &mut OutstandingRequests) -> Vec<(u64, Result<u32, WorkError>)> {
        std::iter::from_fn(|| outstanding.pop())
            .map(|(entry, result)| (entry.id, result))
            .collect()
    }

    #[test]
    fn unsignalled_sends_finish_with_the_next_completion() {
        let mut outstanding =
            posted(&[(Kind::Send, false), (Kind::Send, true), (Kind::Send, false)]);
        assert_eq!(finished(&mut outstanding), []);
        outstanding.complete(1, Err(FAILED));
        assert_eq!(finished(&mut outstanding), [(0, Ok(8)), (1, Err(FAILED))]);
        assert_eq!(outstanding.space(), 2);
    }

    #[test]
    fn a_send_does_not_vouch_for_an_earlier_read() {
        let mut outstanding = posted(&[(Kind::Read, true), (Kind::Send, true)]);
        outstanding.complete(1, Ok(0));
        assert_eq!(finished(&mut outstanding), []);
        outstanding.complete(0, Ok(0));
        assert_eq!(finished(&mut outstanding), [(0, Ok(8)), (1, Ok(8))]);
    }

    #[test]
    fn stray_completions_release_nothing() {
        let mut outstanding = posted(&[(Kind::Recv, true), (Kind::Recv, true)]);
        outstanding.complete(0, Ok(3));
        assert_eq!(finished(&mut outstanding), [(0, Ok(3))]);
        outstanding.complete(0, Ok(3));
        outstanding.complete(2, Ok(3));
        assert_eq!(finished(&mut outstanding), []);
    }

    #[test]
    fn numbers_wrap_round() {
        let mut outstanding = posted(&[(Kind::Send, true), (Kind::Send, true)]);
        outstanding.first = NUMBER_MASK;
        outstanding.complete(NUMBER_MASK, Ok(0));
        outstanding.complete(0, Ok(0));
        assert_eq!(finished(&mut outstanding), [(0, Ok(8)), (1, Ok(8))]);
    }

    #[test]
    fn buffers_left_untaken_do_not_shift_later_ones() {
        let mut held = Held::new(4);
        "abcd".chars().for_each(|name| held.push(name, ()));
        held.release(2);
        held.release(1);
        assert_eq!(
            (held.take_released(), held.take_released()),
            (Some('c'), None)
        );
    }
}
