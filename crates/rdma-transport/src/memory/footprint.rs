//! Where in memory a packet's way through a connection lies.

use std::ops::Range;

const LINE: usize = 64;
/// So that a table which has grown under load cannot flush the cache that it is meant to fill.
const LONGEST: usize = 32 * LINE;

/// The memory that a link's turn is likely to touch.
///
/// With hundreds of connections, each has left the processor's caches before its next packet comes,
/// and following its pointers waits for one line after another. Knowing the addresses, a reactor
/// asks for them all at once, a turn ahead. They are only hints, so a stale one does no harm.
#[derive(Debug, Default)]
pub struct Footprint(Vec<Range<usize>>);

impl Footprint {
    /// Adds the bytes of `value` itself, and nothing that it points to.
    pub fn add<T: ?Sized>(&mut self, value: &T) {
        let start = std::ptr::from_ref(value).addr();
        self.add_range(start..start + size_of_val(value));
    }

    /// Adds the place of a vector's first item, even if it is empty now.
    pub fn add_first<T>(&mut self, items: &[T]) {
        let start = items.as_ptr().addr();
        self.add_range(start..start + size_of::<T>());
    }

    pub(crate) fn add_range(&mut self, Range { start, end }: Range<usize>) {
        self.0.push(start / LINE * LINE..end.min(start + LONGEST));
    }

    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }

    /// Fetches the list of addresses, which is as cold as the rest.
    pub(crate) fn prefetch_list(&self) {
        let Range { start, end } = self.0.as_ptr_range();
        prefetch(&(start.addr()..end.addr()));
    }

    pub(crate) fn prefetch(&self) {
        self.0.iter().for_each(prefetch);
    }
}

#[allow(unsafe_code)]
fn prefetch(range: &Range<usize>) {
    let mut address = range.start;
    while address < range.end {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch of any address neither faults nor reads, and x86-64 always has SSE.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address));
        }
        #[cfg(all(target_arch = "aarch64", not(miri)))]
        // SAFETY: a prefetch of any address neither faults nor reads.
        unsafe {
            std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
        address += LINE;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_covers_whole_lines_up_to_a_limit_and_outlives_its_memory() {
        let (mut footprint, table) = (Footprint::default(), vec![0u8; 10 * LONGEST]);
        let start = table.as_ptr().addr() + 1;
        footprint.add(&table[1..]);
        footprint.add_first(&table[1..]);
        let line = start - start % LINE;
        assert_eq!(footprint.0, [line..start + LONGEST, line..start + 1]);
        drop(table);
        footprint.prefetch();
    }
}
