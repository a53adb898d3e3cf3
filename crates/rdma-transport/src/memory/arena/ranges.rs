//! The borrows of any ranges of bytes.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ops::Range,
};

use super::ledger::Access;

/// Bytes that all have one count, which is not 0.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Span {
    end: usize,
    count: isize,
}

/// Disjoint spans, by their starts. Each starts and ends where a borrow does, so there are at most
/// twice as many as borrows.
#[derive(Default)]
pub(super) struct Ranges(BTreeMap<usize, Span>);

impl Ranges {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The count of the last span that overlaps `range`, and of each before it that does.
    fn counts(&self, range: &Range<usize>) -> impl Iterator<Item = isize> {
        let spans = self.0.range(..range.end).rev().map(|(_, span)| span);
        spans.map_while(|span| (!range.is_empty() && span.end > range.start).then_some(span.count))
    }

    pub(super) fn allow(&self, range: &Range<usize>, access: Access) -> bool {
        self.counts(range)
            .all(|count| count > 0 && access == Access::Shared)
    }

    /// Returns false if another borrow is in the way.
    pub(super) fn take(&mut self, range: &Range<usize>, access: Access) -> bool {
        if self.counts(range).next().is_none() {
            self.put(range.clone(), access as isize);
        } else if self.allow(range, access) {
            self.add(range, access as isize);
        } else {
            return false;
        }
        true
    }

    pub(super) fn give_back(&mut self, range: &Range<usize>, access: Access) {
        let (end, count) = (range.end, access as isize);
        match self.0.entry(range.start) {
            Entry::Occupied(own) if *own.get() == (Span { end, count }) => _ = own.remove(),
            _ => self.add(range, -count),
        }
    }

    fn put(&mut self, range: Range<usize>, count: isize) {
        if count != 0 && !range.is_empty() {
            self.0.insert(
                range.start,
                Span {
                    end: range.end,
                    count,
                },
            );
        }
    }

    /// Takes out every span that overlaps or touches `range`, and puts back what they become.
    fn add(&mut self, range: &Range<usize>, amount: isize) {
        // How the count changes at each offset.
        let mut steps = vec![(range.start, amount), (range.end, -amount)];
        while let Some((&start, &span)) = self.0.range(..=range.end).next_back()
            && span.end >= range.start
        {
            self.0.remove(&start);
            steps.extend([(start, span.count), (span.end, -span.count)]);
        }
        steps.sort_unstable();
        let (mut start, mut count) = (0, 0);
        for at_one_offset in steps.chunk_by(|a, b| a.0 == b.0) {
            let change: isize = at_one_offset.iter().map(|(_, step)| step).sum();
            if change != 0 {
                let offset = at_one_offset[0].0;
                self.put(start..offset, count);
                (start, count) = (offset, count + change);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases(512))]

        #[test]
        fn a_borrow_is_refused_exactly_when_it_overlaps_a_conflicting_one(
            steps in prop::collection::vec((0..40usize, 0..12usize, any::<bool>(), 0..16usize), 1..60),
        ) {
            let mut borrows = Ranges::default();
            let mut held: Vec<(Range<usize>, Access)> = Vec::new();
            for (start, len, exclusive, release) in steps {
                let range = start..start + len;
                let access = if exclusive { Access::Exclusive } else { Access::Shared };
                let conflicts = held.iter().any(|(other, kind)| {
                    other.start.max(range.start) < other.end.min(range.end)
                        && (exclusive || *kind == Access::Exclusive)
                });
                prop_assert_eq!(borrows.take(&range, access), !conflicts);
                held.extend((!conflicts).then_some((range, access)));
                if release < held.len() {
                    let (range, access) = held.swap_remove(release);
                    borrows.give_back(&range, access);
                }
                prop_assert!(borrows.0.len() <= 2 * held.len());
            }
            for (range, access) in held {
                borrows.give_back(&range, access);
            }
            prop_assert!(borrows.0.is_empty());
        }
    }
}
