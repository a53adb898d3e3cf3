//! Reuse of aligned buffers, which keeps their registrations warm.

#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, LazyLock, Mutex},
};

use super::{
    ALIGNMENT, Buffer, BufferWriter, changes,
    region::Region,
    system::{self, footprint},
};
use crate::{Error, sync::lock};

/// A source of 4 KiB-aligned [`Buffer`]s that takes them back when they are dropped.
///
/// Registering memory is slow, and a reused buffer is still registered. Clones share the pool.
#[derive(Clone)]
pub struct BufferPool(Arc<FreeLists>);

/// How much memory a [`BufferPool`] has out and in store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// Buffers that have not come back yet.
    pub buffers_in_use: usize,
    /// The bytes behind those buffers.
    pub bytes_in_use: usize,
    /// Bytes kept for reuse.
    pub bytes_idle: usize,
}

pub(super) struct FreeLists {
    max_idle: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Regions that no buffer refers to, by size.
    idle: BTreeMap<usize, Vec<Arc<Region>>>,
    stats: PoolStats,
}

impl BufferPool {
    /// A pool that keeps at most `max_idle_bytes` for reuse.
    pub fn new(max_idle_bytes: usize) -> Self {
        Self(Arc::new(FreeLists {
            max_idle: max_idle_bytes,
            state: Mutex::default(),
        }))
    }

    /// The pool of the whole process, which keeps up to 256 MiB for reuse.
    pub fn global() -> &'static Self {
        static GLOBAL: LazyLock<BufferPool> = LazyLock::new(|| BufferPool::new(256 << 20));
        &GLOBAL
    }

    /// A buffer of exactly `len` zeroes. It never waits.
    ///
    /// If you will write over it in any case, [`writer`](Self::writer) saves the zeroing.
    pub fn get(&self, len: usize) -> Result<Buffer, Error> {
        let (mut buffer, is_reused) = self.take(len)?;
        if is_reused {
            buffer.fill(0);
        }
        Ok(buffer)
    }

    /// An empty buffer with room for exactly `capacity` bytes, to be filled from the front.
    pub fn writer(&self, capacity: usize) -> Result<BufferWriter, Error> {
        let (mut buffer, is_reused) = self.take(capacity)?;
        // An echo often lands in the buffer that it was sent from, which would hide a lost piece.
        if is_reused && cfg!(all(feature = "testing", debug_assertions)) {
            buffer.fill(0xDB);
        }
        Ok(BufferWriter::new(buffer))
    }

    /// Also says whether the buffer is reused, and so holds somebody's old bytes.
    pub(crate) fn take(&self, len: usize) -> Result<(Buffer, bool), Error> {
        let size = size_class(len);
        let reused = lock(&self.0.state).take(size);
        let is_reused = reused.is_some();
        let region = match reused {
            Some(region) => region,
            None => Region::new(system::allocate(size)?),
        };
        let stats = &mut lock(&self.0.state).stats;
        stats.buffers_in_use += 1;
        stats.bytes_in_use += footprint(size);
        changes::note();
        // SAFETY: the region is new, or was shelved when its last buffer was dropped.
        let mut buffer = unsafe { Buffer::over(region, Arc::downgrade(&self.0)) };
        buffer.truncate(len);
        Ok((buffer, is_reused))
    }

    /// What the pool has out and in store.
    pub fn stats(&self) -> PoolStats {
        lock(&self.0.state).stats
    }

    pub(super) fn drop_idle(&self) {
        let mut state = lock(&self.0.state);
        state.stats.bytes_idle = 0;
        changes::note();
        let idle = std::mem::take(&mut state.idle);
        drop(state);
        drop(idle);
    }
}

/// Whole pages up to 256 KiB, then eight sizes to each doubling.
fn size_class(len: usize) -> usize {
    let step = match len {
        0..=0x40000 => ALIGNMENT,
        _ => 1 << (len.ilog2() - 3),
    };
    len.max(1).checked_next_multiple_of(step).unwrap_or(len)
}

impl State {
    fn take(&mut self, size: usize) -> Option<Arc<Region>> {
        let shelf = self.idle.get_mut(&size)?;
        let region = shelf.pop()?;
        self.stats.bytes_idle -= footprint(size);
        Some(region)
    }

    fn fullest_shelf(&self) -> Option<usize> {
        let bytes = |(size, shelf): &(&usize, &Vec<_>)| *size * shelf.len();
        self.idle.iter().max_by_key(bytes).map(|(size, _)| *size)
    }
}

impl FreeLists {
    pub(super) fn put_back(&self, region: Arc<Region>) {
        // Declared first so that it is dropped after the lock: freeing a region is slow.
        let mut evicted = Vec::new();
        let mut state = lock(&self.state);
        let size = footprint(region.len());
        state.stats.buffers_in_use -= 1;
        state.stats.bytes_in_use -= size;
        changes::note();
        if size > self.max_idle {
            return;
        }
        while state.stats.bytes_idle + size > self.max_idle
            && let Some(fullest) = state.fullest_shelf()
        {
            evicted.push(state.take(fullest));
        }
        state.stats.bytes_idle += size;
        state.idle.entry(region.len()).or_default().push(region);
    }
}

impl fmt::Debug for BufferPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BufferPool").field(&self.stats()).finish()
    }
}

#[cfg(test)]
mod tests {
    use bytes::BufMut;
    use proptest::prelude::*;

    use super::*;
    use crate::ErrorKind;

    #[test]
    fn a_dropped_buffer_is_reused() {
        let pool = BufferPool::new(1 << 20);
        let address = pool.get(5000).unwrap().as_ptr();
        assert_eq!(pool.get(8192).unwrap().as_ptr(), address);
    }

    #[test]
    fn a_reused_buffer_is_zeroed_however_it_was_last_filled() {
        let pool = BufferPool::new(8 << 20);
        for size in [4096, 3 << 20] {
            pool.get(size).unwrap().fill(7);
            // A shorter one in between must not count as having cleared the rest.
            for len in [size - 4000, size] {
                assert!(*pool.get(len).unwrap() == *vec![0; len]);
            }
            pool.writer(size).unwrap().put_bytes(7, size);
            assert!(*pool.get(size).unwrap() == *vec![0; size]);
        }
        assert_eq!(pool.stats().bytes_idle, 4096 + footprint(3 << 20));
    }

    #[test]
    #[cfg_attr(miri, ignore = "Miri stops at a failed allocation")]
    fn an_impossible_size_is_an_error() {
        for len in [usize::MAX, 1 << 62] {
            let error = BufferPool::new(0).get(len).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(64))]

        #[test]
        #[cfg_attr(miri, ignore = "it would take hours")]
        fn buffers_never_overlap_and_the_books_balance(
            steps in prop::collection::vec((0..400_000usize, any::<bool>(), any::<usize>()), 1..60),
        ) {
            const MAX_IDLE: usize = 600_000;
            let pool = BufferPool::new(MAX_IDLE);
            let mut held: Vec<(Buffer, u8)> = Vec::new();
            for (mark, (len, release, which)) in (0..).zip(steps) {
                let mut buffer = pool.get(len).unwrap();
                prop_assert_eq!((buffer.len(), buffer.as_ptr().addr() % ALIGNMENT), (len, 0));
                buffer.fill(mark);
                held.push((buffer.split_to(len / 3), mark));
                held.push((buffer, mark));
                if release {
                    held.swap_remove(which % held.len());
                    held.swap_remove(which % held.len());
                }
                prop_assert!(pool.stats().bytes_idle <= MAX_IDLE);
            }
            for (buffer, mark) in held {
                prop_assert!(buffer.iter().all(|byte| *byte == mark));
            }
            prop_assert_eq!((pool.stats().buffers_in_use, pool.stats().bytes_in_use), (0, 0));
        }
    }
}
