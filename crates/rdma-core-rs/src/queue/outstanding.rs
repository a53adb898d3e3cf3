//! Which requests the card still has, and the buffers held for them. No I/O.

use std::collections::VecDeque;
use std::num::NonZeroUsize;

use super::WorkError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Send,
    /// Inline SENDs, as many as the entry's id. Only the last can be signalled.
    Run,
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
    /// Where a receive's first buffer begins. Any other request has none, and nor has a list.
    pub(super) start: Option<NonZeroUsize>,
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
    space: usize,
    /// Whether the oldest has an outcome.
    has_finished: bool,
    /// How many have one.
    outcomes: usize,
    turned: usize,
}

impl OutstandingRequests {
    pub(super) fn entries(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.entries.iter()
    }

    pub(super) fn new(depth: usize) -> Self {
        Self {
            entries: VecDeque::with_capacity(depth),
            first: 0,
            space: depth,
            has_finished: false,
            outcomes: 0,
            turned: 0,
        }
    }

    pub(super) fn space(&self) -> usize {
        self.space
    }

    pub(super) fn push(&mut self, entry: Entry) -> u64 {
        let number = self.first + self.entries.len() as u64;
        self.space -= 1;
        self.entries.push_back(entry);
        number & NUMBER_MASK
    }

    /// Adds an inline SEND to the run at the back, or begins one. A run's requests share a number.
    #[inline]
    pub(super) fn push_to_run(&mut self, signalled: bool) -> u64 {
        let is_open = |run: &&mut Entry| run.kind == Kind::Run && !run.signalled;
        let run = self.entries.back_mut().filter(is_open);
        let Some(run) = run.filter(|run| run.outcome.is_none()) else {
            return self.push(Entry {
                id: 1,
                kind: Kind::Run,
                len: 0,
                buffers: 0,
                start: None,
                signalled,
                outcome: None,
            });
        };
        (run.id, run.signalled) = (run.id + 1, signalled);
        self.space -= 1;
        (self.first + self.entries.len() as u64 - 1) & NUMBER_MASK
    }

    /// Records a completion, which also vouches for the unsignalled requests before it.
    ///
    /// It does not vouch for signalled ones: siw completes a SEND ahead of an earlier READ, whose
    /// buffer is still being written.
    pub(super) fn complete(&mut self, number: u64, result: Result<u32, WorkError>) {
        let index = (number.wrapping_sub(self.first) & NUMBER_MASK) as usize;
        let Some(entry) = self.entries.get_mut(index) else {
            return;
        };
        // Only a receive's completion carries a length.
        let (kind, own_len) = (entry.kind, entry.len);
        let len = |received: u32| match kind {
            Kind::Recv => received.min(own_len),
            _ => own_len,
        };
        self.outcomes += usize::from(entry.outcome.replace(result.map(len)).is_none());
        match index {
            0 => self.has_finished = true,
            _ => self.vouch_for_first(index),
        }
    }

    /// The size of the oldest request, if it is a receive into buffers with this number, and none has an outcome yet.
    #[inline]
    pub(super) fn oldest_len(&self, number: u64) -> Option<u32> {
        let is_it = (number ^ self.first) & NUMBER_MASK == 0 && self.outcomes == 0;
        let oldest = self.entries.get(self.turned).filter(|_| is_it)?;
        oldest.start.map(|_| oldest.len)
    }

    /// Makes the oldest request the newest, and returns its new number. Nothing moves until
    /// [`straighten`](Self::straighten), which has to come before anything but more of these.
    pub(super) fn turn(&mut self) -> u64 {
        let number = self.first + self.entries.len() as u64;
        (self.first, self.turned) = (self.first + 1, self.turned + 1);
        if self.turned == self.entries.len() {
            self.turned = 0;
        }
        number & NUMBER_MASK
    }

    /// Where the oldest request lies.
    pub(super) fn turned(&self) -> usize {
        self.turned
    }

    /// Puts the oldest request in front again, along with the buffers, of which each has one.
    pub(super) fn straighten<B, K>(&mut self, held: &mut Held<B, K>) {
        if self.turned > 0 {
            held.drop_released();
            held.buffers.rotate_left(self.turned);
            self.entries.rotate_left(std::mem::take(&mut self.turned));
        }
    }

    #[inline(never)]
    fn vouch_for_first(&mut self, count: usize) {
        for earlier in self
            .entries
            .range_mut(..count)
            .filter(|earlier| !earlier.signalled)
        {
            self.outcomes += usize::from(earlier.outcome.is_none());
            earlier.outcome.get_or_insert(Ok(earlier.len));
        }
        self.look_at_oldest();
    }

    fn look_at_oldest(&mut self) {
        self.has_finished = self.entries.front().is_some_and(|it| it.outcome.is_some());
    }

    pub(super) fn has_finished(&self) -> bool {
        self.has_finished
    }

    /// Takes the oldest request, if it has finished.
    pub(super) fn pop(&mut self) -> Option<(Entry, Result<u32, WorkError>)> {
        if !self.has_finished {
            return None;
        }
        let entry = self.entries.pop_front()?;
        let outcome = entry.outcome?;
        self.look_at_oldest();
        (self.first, self.outcomes) = (self.first + 1, self.outcomes - 1);
        self.space += match entry.kind {
            Kind::Run => entry.id as usize,
            _ => 1,
        };
        Some((entry, outcome))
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
        self.drop_released();
        self.released = count;
    }

    pub(super) fn drop_released(&mut self) {
        #[cold]
        fn drop_all<B, K>(held: &mut Held<B, K>) {
            while held.take_released().is_some() {}
        }
        if self.released > 0 {
            drop_all(self);
        }
    }

    pub(super) fn take_released(&mut self) -> Option<B> {
        self.released = self.released.checked_sub(1)?;
        self.buffers.pop_front().map(|(buffer, _)| buffer)
    }

    pub(super) fn get(&mut self, index: usize) -> Option<&mut (B, K)> {
        self.buffers.get_mut(index).filter(|_| self.released == 0)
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
                    start: NonZeroUsize::new(4096),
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
    fn a_run_is_one_entry_until_it_is_signalled_or_fails() {
        let mut outstanding = OutstandingRequests::new(6);
        let numbers = [false, false, true, false, false].map(|it| outstanding.push_to_run(it));
        assert_eq!((numbers, outstanding.space()), ([0, 0, 0, 1, 1], 1));
        outstanding.complete(0, Ok(0));
        outstanding.complete(1, Err(FAILED));
        assert_eq!(outstanding.push_to_run(false), 2);
        assert_eq!(finished(&mut outstanding), [(3, Ok(0)), (2, Err(FAILED))]);
        assert_eq!(outstanding.space(), 5);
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
    fn requests_that_are_posted_again_keep_their_buffers_and_their_order() {
        let (mut outstanding, mut held) = (posted(&[(Kind::Recv, true); 3]), Held::new(3));
        "abc".chars().for_each(|name| held.push(name, ()));
        for (number, name) in (0..).zip("abca".chars()) {
            assert_eq!(
                [number, number + 1].map(|it| outstanding.oldest_len(it)),
                [Some(8), None]
            );
            assert_eq!(held.get(outstanding.turned()), Some(&mut (name, ())));
            assert_eq!(outstanding.turn(), number + 3);
        }
        outstanding.straighten(&mut held);
        outstanding.complete(5, Ok(2));
        assert_eq!(outstanding.oldest_len(4), None);
        outstanding.complete(4, Ok(1));
        assert_eq!(finished(&mut outstanding), [(1, Ok(1)), (2, Ok(2))]);
        assert_eq!(outstanding.oldest_len(6), Some(8));
        held.release(1);
        assert_eq!(held.take_released(), Some('b'));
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
