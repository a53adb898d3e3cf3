//! A server's count of running calls, kept so that its cores seldom share a cache line for it.
//!
//! Each thread counts in a shard of its own. While no shard has more than its part of half the
//! limit, neither has the sum, and nobody needs to know more than that.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const SHARDS: usize = 32;

#[derive(Default)]
#[repr(align(128))]
struct Padded(AtomicUsize);

pub(super) struct CallCount {
    shards: [Padded; SHARDS],
    part: usize,
    /// How many shards are over their part. It wraps below zero if a removal overtakes an addition.
    over: Padded,
}

impl CallCount {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            shards: Default::default(),
            part: limit / 2 / SHARDS,
            over: Padded::default(),
        }
    }

    pub(super) fn this_threads_shard() -> usize {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static SHARD: usize = THREADS.fetch_add(1, Relaxed) % SHARDS);
        SHARD.with(|shard| *shard)
    }

    /// Counts a call. Returns how many others there are, unless that is under half the limit.
    #[inline]
    pub(super) fn add(&self, shard: usize) -> Option<usize> {
        let before = self.shards[shard].0.fetch_add(1, Relaxed);
        if before == self.part {
            self.over.0.fetch_add(1, Relaxed);
        }
        (before >= self.part || self.over.0.load(Relaxed) != 0).then(|| self.sum() - 1)
    }

    #[inline]
    pub(super) fn remove(&self, shard: usize) {
        if self.shards[shard].0.fetch_sub(1, Relaxed) == self.part + 1 {
            self.over.0.fetch_sub(1, Relaxed);
        }
    }

    #[inline(never)]
    fn sum(&self) -> usize {
        self.shards.iter().map(|shard| shard.0.load(Relaxed)).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_is_exact_from_when_any_shard_is_over_its_part() {
        let count = CallCount::new(4 * SHARDS);
        let added = [0, 0, 1, 0, 1, 2].map(|shard| count.add(shard));
        assert_eq!(added, [None, None, None, Some(3), Some(4), Some(5)]);
        count.remove(0);
        assert_eq!(count.add(2), None);
    }
}
