//! Which bytes of an arena are being read, which written, and who waits for them. No lock or I/O.
//!
//! A cache borrows thousands of pages for a call, so whole pages are counted in a [`Table`] for their
//! size, and only odd ranges need a search. A borrow has to suit all of those books.
//!
//! Borrows that wait form a line. None is granted while it conflicts with one ahead of it, and a
//! borrow that does not wait counts as last in line. So readers cannot starve a writer, and borrows of
//! other bytes pass freely. A list is granted whole or not at all, so lists cannot deadlock each other.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use tokio::sync::oneshot;

use super::{ranges::Ranges, table::Table};
use crate::foreign::note_wake;

/// A range of a few such pages is counted as those pages.
const COMMON_PAGE: usize = 4096;
const FEW_PAGES: usize = 64;
/// Tables that are kept although no page of their size is borrowed.
const IDLE_TABLES: usize = 4;

/// What a borrow adds to the count of each of its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Shared = 1,
    Exclusive = -1,
}

/// The bytes of one borrow, all within the arena.
#[derive(Clone, Debug)]
pub(super) enum Claim {
    Range(Range<usize>),
    Pages {
        size: usize,
        numbers: Arc<Vec<usize>>,
    },
}

/// Why a borrow was not granted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    /// Another borrow has some of these bytes.
    Held(Range<usize>),
    /// The waiter with this ticket comes first.
    Behind(u64),
    /// It is for writing, and names this page twice.
    Twice(usize),
}

struct Waiter {
    claim: Claim,
    access: Access,
    sorted: Vec<Range<usize>>,
    /// What it was last refused for. Until that has changed, it is not worth trying again.
    obstacle: Refusal,
    granted: oneshot::Sender<()>,
}

pub(super) struct Ledger {
    len: usize,
    ranges: Ranges,
    tables: Vec<Table>,
    line: BTreeMap<u64, Waiter>,
    tickets: u64,
}

impl Claim {
    fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let (range, size, numbers) = match self {
            Self::Range(range) => (Some(range.clone()), 0, &[][..]),
            Self::Pages { size, numbers } => (None, *size, &numbers[..]),
        };
        let pages = numbers
            .iter()
            .map(move |page| page * size..(page + 1) * size);
        range.into_iter().chain(pages)
    }

    fn sorted(&self) -> Vec<Range<usize>> {
        let mut sorted = Vec::from_iter(self.ranges().filter(|range| !range.is_empty()));
        sorted.sort_unstable_by_key(|range| range.start);
        sorted
    }
}

/// The common pages that make up `range`, if it is counted as those.
#[inline(always)]
fn common_pages(range: &Range<usize>) -> Option<Range<usize>> {
    let is_whole = (range.start | range.end).is_multiple_of(COMMON_PAGE);
    (is_whole && range.len() <= FEW_PAGES * COMMON_PAGE)
        .then_some(range.start / COMMON_PAGE..range.end / COMMON_PAGE)
}

/// Each list is sorted, and its ranges are of one length.
fn overlap(mut a: &[Range<usize>], mut b: &[Range<usize>]) -> bool {
    while let ([first, ..], [second, ..]) = (a, b) {
        if first.end <= second.start {
            a = &a[a.partition_point(|it| it.end <= second.start)..];
        } else if second.end <= first.start {
            b = &b[b.partition_point(|it| it.end <= first.start)..];
        } else {
            return true;
        }
    }
    false
}

impl Ledger {
    pub(super) fn new(len: usize) -> Self {
        Self {
            len,
            ranges: Ranges::default(),
            tables: Vec::new(),
            line: BTreeMap::new(),
            tickets: 0,
        }
    }

    pub(super) fn allows(&self, range: &Range<usize>, access: Access) -> bool {
        self.allows_outside(0, range, access)
    }

    /// Asks all tables but that for pages of `size`.
    #[inline]
    fn allows_beside(&self, size: usize, range: &Range<usize>, access: Access) -> bool {
        (self.tables.iter()).all(|table| table.page_size == size || table.allow(range, access))
    }

    /// Grants a borrow now, or not at all.
    #[inline(always)]
    pub(super) fn take(&mut self, claim: &Claim, access: Access) -> Result<(), Refusal> {
        let taken = match self.line.is_empty() {
            true => self.book(claim, access),
            false => self.take_as_last(claim, access),
        };
        taken.map_err(|refusal| twice(claim, access).unwrap_or(refusal))
    }

    #[cold]
    fn take_as_last(&mut self, claim: &Claim, access: Access) -> Result<(), Refusal> {
        self.check_line(u64::MAX, &claim.sorted(), access)?;
        self.book(claim, access)
    }

    /// Puts a borrow that was refused for `obstacle` in line. Returns its ticket.
    pub(super) fn wait(
        &mut self,
        claim: Claim,
        access: Access,
        obstacle: Refusal,
        granted: oneshot::Sender<()>,
    ) -> u64 {
        let waiter = Waiter {
            sorted: claim.sorted(),
            claim,
            access,
            obstacle,
            granted,
        };
        self.tickets += 1;
        self.line.insert(self.tickets, waiter);
        self.tickets
    }

    /// Returns false if the borrow has been granted.
    pub(super) fn stop_waiting(&mut self, ticket: u64) -> bool {
        let was_waiting = self.line.remove(&ticket).is_some();
        self.move_line();
        was_waiting
    }

    #[inline(always)]
    pub(super) fn give_back(&mut self, claim: &Claim, access: Access) {
        match claim {
            Claim::Range(range) => match common_pages(range) {
                Some(pages) => self.table(COMMON_PAGE).give_back_run(pages, access),
                None => self.ranges.give_back(range, access),
            },
            Claim::Pages { size, numbers } => {
                self.table(*size).give_back(numbers, access);
            }
        }
        if !self.line.is_empty() {
            self.move_line();
        }
    }

    #[inline(always)]
    fn book(&mut self, claim: &Claim, access: Access) -> Result<(), Refusal> {
        let range = match claim {
            Claim::Range(range) => range,
            Claim::Pages { size, numbers } => return self.book_pages(*size, numbers, access),
        };
        let is_booked = match common_pages(range) {
            Some(pages) => {
                (self.has_only(COMMON_PAGE) || self.allows_outside(COMMON_PAGE, range, access))
                    && self.table(COMMON_PAGE).take_run(pages, access)
            }
            None => self.allows_beside(0, range, access) && self.ranges.take(range, access),
        };
        is_booked
            .then_some(())
            .ok_or_else(|| Refusal::Held(range.clone()))
    }

    #[inline(never)]
    fn book_pages(&mut self, size: usize, pages: &[usize], access: Access) -> Result<(), Refusal> {
        let bytes = |page: &usize| page * size..(page + 1) * size;
        if !self.has_only(size)
            && let Some(held) =
                (pages.iter().map(bytes)).find(|it| !self.allows_outside(size, it, access))
        {
            return Err(Refusal::Held(held));
        }
        let table = self.table(size);
        // Each gets a loop of its own.
        let taken = match access {
            Access::Shared => table.take(pages, Access::Shared),
            Access::Exclusive => table.take(pages, Access::Exclusive),
        };
        taken.map_err(|page| Refusal::Held(bytes(&page)))
    }

    /// Whether every borrow is counted in the table for pages of `size`.
    #[inline(always)]
    fn has_only(&self, size: usize) -> bool {
        let is_apart = |table: &Table| table.page_size == size || table.is_idle();
        self.ranges.is_empty() && self.tables.iter().all(is_apart)
    }

    /// Asks all books but that table.
    #[inline(never)]
    fn allows_outside(&self, size: usize, range: &Range<usize>, access: Access) -> bool {
        self.allows_beside(size, range, access) && self.ranges.allow(range, access)
    }

    #[inline(always)]
    fn table(&mut self, size: usize) -> &mut Table {
        let known = self.tables.iter().position(|it| it.page_size == size);
        let index = known.unwrap_or_else(|| self.add_table(size));
        &mut self.tables[index]
    }

    #[cold]
    fn add_table(&mut self, size: usize) -> usize {
        if self.tables.len() >= IDLE_TABLES {
            self.tables.retain(|table| !table.is_idle());
        }
        self.tables.push(Table::new(self.len, size));
        self.tables.len() - 1
    }

    /// Looks at the waiters ahead of `ticket`, the nearest first: that one will be the last to leave.
    fn check_line(
        &self,
        ticket: u64,
        sorted: &[Range<usize>],
        access: Access,
    ) -> Result<(), Refusal> {
        let conflicts = |other: &Waiter| {
            [access, other.access].contains(&Access::Exclusive) && overlap(sorted, &other.sorted)
        };
        match self
            .line
            .range(..ticket)
            .rev()
            .find(|(_, it)| conflicts(it))
        {
            Some((ahead, _)) => Err(Refusal::Behind(*ahead)),
            None => Ok(()),
        }
    }

    /// Grants what can now be granted, in order.
    #[cold]
    fn move_line(&mut self) {
        let mut next = 0;
        while let Some((&ticket, waiter)) = self.line.range(next..).next() {
            next = ticket + 1;
            let stands = match &waiter.obstacle {
                Refusal::Held(range) => !self.allows(range, waiter.access),
                Refusal::Behind(ahead) => self.line.contains_key(ahead),
                Refusal::Twice(_) => false,
            };
            if let Some(mut waiter) = (!stands).then(|| self.line.remove(&ticket)).flatten() {
                let turn = self.check_line(ticket, &waiter.sorted, waiter.access);
                match turn.and_then(|()| self.book(&waiter.claim, waiter.access)) {
                    Ok(()) => {
                        let _ = waiter.granted.send(());
                        note_wake();
                    }
                    Err(obstacle) => {
                        waiter.obstacle = obstacle;
                        self.line.insert(ticket, waiter);
                    }
                }
            }
        }
    }
}

/// Such a borrow is in its own way, and would wait for ever.
#[cold]
fn twice(claim: &Claim, access: Access) -> Option<Refusal> {
    let sorted = (access == Access::Exclusive).then(|| claim.sorted())?;
    let pair = sorted.windows(2).find(|pair| pair[0] == pair[1])?;
    Some(Refusal::Twice(pair[0].start / pair[0].len()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const UNIT: usize = COMMON_PAGE / 2;

    fn claims() -> impl Strategy<Value = Claim> {
        let range = (0..20usize, 0..5usize)
            .prop_map(|(at, len)| Claim::Range(at * UNIT..(at + len) * UNIT));
        let pages =
            (1..=7usize, prop::collection::vec(0..24usize, 0..3)).prop_map(|(units, pages)| {
                let numbers = Arc::new(pages.iter().map(|page| page % (24 / units)).collect());
                Claim::Pages {
                    size: units * UNIT,
                    numbers,
                }
            });
        prop_oneof![range, pages]
    }

    fn conflict((a, first): (&Claim, Access), (b, second): (&Claim, Access)) -> bool {
        let meet = |x: Range<usize>| b.ranges().any(|y| x.start.max(y.start) < x.end.min(y.end));
        [first, second].contains(&Access::Exclusive) && a.ranges().any(meet)
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(512))]

        /// Each borrow waits if it has to. After every step, one is granted exactly if it conflicts with
        /// none that was asked for earlier.
        #[test]
        fn borrows_are_granted_in_the_order_of_asking_and_no_later(
            steps in prop::collection::vec((claims(), any::<bool>(), 0..12usize), 1..50),
        ) {
            let mut ledger = Ledger::new(24 * UNIT);
            let mut all = Vec::new();
            for (claim, exclusive, release) in steps {
                let access = if exclusive { Access::Exclusive } else { Access::Shared };
                match ledger.take(&claim, access) {
                    Ok(()) => all.push((claim, access, None)),
                    Err(Refusal::Twice(_)) => prop_assert!(exclusive && claim.ranges().count() > 1),
                    Err(obstacle) => {
                        let (granted, news) = oneshot::channel();
                        let ticket = ledger.wait(claim.clone(), access, obstacle, granted);
                        all.push((claim, access, Some((ticket, news))));
                    }
                }
                if release < all.len() {
                    let (claim, access, waiting) = all.remove(release);
                    if waiting.is_none_or(|(ticket, _)| !ledger.stop_waiting(ticket)) {
                        ledger.give_back(&claim, access);
                    }
                }
                for index in 0..all.len() {
                    all[index].2.take_if(|(_, news)| news.try_recv().is_ok());
                    let own = (&all[index].0, all[index].1);
                    let is_blocked = all[..index].iter().any(|it| conflict(own, (&it.0, it.1)));
                    prop_assert_eq!(all[index].2.is_some(), is_blocked);
                }
            }
        }
    }
}
