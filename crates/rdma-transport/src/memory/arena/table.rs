//! The borrows of whole pages of one size, as a count for each page.

use std::ops::Range;

use super::ledger::Access;

pub(super) struct Table {
    pub(super) page_size: usize,
    /// The readers of each page, or -1 for a writer. The system supplies it only as it is touched.
    counts: Vec<i32>,
    borrows: usize,
}

#[inline(always)]
fn allows(count: i32, access: Access) -> bool {
    match access {
        Access::Shared => count.wrapping_add(1) > 0,
        Access::Exclusive => count == 0,
    }
}

impl Table {
    pub(super) fn new(arena_len: usize, page_size: usize) -> Self {
        Self {
            page_size,
            counts: vec![0; arena_len / page_size],
            borrows: 0,
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.borrows == 0
    }

    /// Whether none of its borrows is in the way of one of these bytes.
    #[inline]
    pub(super) fn allow(&self, range: &Range<usize>, access: Access) -> bool {
        self.is_idle() || range.is_empty() || {
            let end = range.end.div_ceil(self.page_size).min(self.counts.len());
            let pages = self.counts.get(range.start / self.page_size..end);
            (pages.unwrap_or_default().iter()).all(|count| allows(*count, access))
        }
    }

    /// Takes all of `pages`, or else none and returns the first that it could not.
    #[inline(always)]
    pub(super) fn take(&mut self, pages: &[usize], access: Access) -> Result<(), usize> {
        self.borrows += 1;
        let counts = &mut self.counts[..];
        let mut take_one = |page: &usize| {
            let count = &mut counts[*page];
            allows(*count, access)
                .then(|| *count += access as i32)
                .is_some()
        };
        let Some(taken) = pages.iter().position(|page| !take_one(page)) else {
            return Ok(());
        };
        self.give_back(&pages[..taken], access);
        Err(pages[taken])
    }

    #[inline(always)]
    pub(super) fn give_back(&mut self, pages: &[usize], access: Access) {
        self.borrows -= 1;
        let counts = &mut self.counts[..];
        pages.iter().for_each(|page| counts[*page] -= access as i32);
    }

    /// [`take`](Self::take) for neighbours. Returns false if it could not.
    #[inline(always)]
    pub(super) fn take_run(&mut self, pages: Range<usize>, access: Access) -> bool {
        if pages.len() == 1 {
            return self.take(&[pages.start], access).is_ok();
        }
        let counts = &mut self.counts[pages];
        // Without an early exit, it looks at several at once.
        let is_free = counts
            .iter()
            .fold(true, |all, count| all & allows(*count, access));
        if is_free {
            counts.iter_mut().for_each(|count| *count += access as i32);
            self.borrows += 1;
        }
        is_free
    }

    #[inline(always)]
    pub(super) fn give_back_run(&mut self, pages: Range<usize>, access: Access) {
        if pages.len() == 1 {
            return self.give_back(&[pages.start], access);
        }
        self.borrows -= 1;
        self.counts[pages]
            .iter_mut()
            .for_each(|count| *count -= access as i32);
    }
}
