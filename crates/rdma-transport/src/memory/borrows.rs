//! Which ranges of an arena are being read, and which written.

use std::{collections::BTreeMap, ops::Range};

/// What a borrow adds to the count of each byte in its range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Shared = 1,
    Exclusive = -1,
}

/// The count from each key up to the next. It is 0 before the first, and changes at each.
#[derive(Default)]
pub(super) struct Borrows(BTreeMap<usize, isize>);

impl Borrows {
    fn at(&self, offset: usize) -> isize {
        let nearest = self.0.range(..=offset).next_back();
        nearest.map_or(0, |(_, count)| *count)
    }

    pub(super) fn allow(&self, range: &Range<usize>, access: Access) -> bool {
        let allows = |count: isize| count == 0 || count > 0 && access == Access::Shared;
        range.is_empty()
            || allows(self.at(range.start)) && self.0.range(range.clone()).all(|it| allows(*it.1))
    }

    /// Returns false if another borrow is in the way.
    pub(super) fn take(&mut self, range: &Range<usize>, access: Access) -> bool {
        let allowed = self.allow(range, access);
        if allowed {
            self.add(range, access as isize);
        }
        allowed
    }

    pub(super) fn give_back(&mut self, range: &Range<usize>, access: Access) {
        self.add(range, -(access as isize));
    }

    fn add(&mut self, range: &Range<usize>, amount: isize) {
        let ends = [range.start, range.end];
        for end in ends {
            self.0.insert(end, self.at(end));
        }
        for (_, count) in self.0.range_mut(range.clone()) {
            *count += amount;
        }
        for end in ends {
            if self.at(end) == end.checked_sub(1).map_or(0, |before| self.at(before)) {
                self.0.remove(&end);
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
            let mut borrows = Borrows::default();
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
            }
            for (range, access) in held {
                borrows.give_back(&range, access);
            }
            prop_assert!(borrows.0.is_empty());
        }
    }
}
