//! Zeroed, aligned memory from the system, which supplies it only as it is touched.

#![allow(unsafe_code)]

use std::{
    alloc::{Layout, alloc_zeroed},
    ptr::NonNull,
};

use super::{ALIGNMENT, stable::Memory};
use crate::{Error, ErrorKind};

const HUGE_PAGE: usize = 2 << 20;
const HAS_HUGE_PAGES: bool = cfg!(all(target_os = "linux", not(miri)));

/// What `len` bytes from [`allocate`] take of the system's memory.
pub(super) fn footprint(len: usize) -> usize {
    match HAS_HUGE_PAGES && len >= HUGE_PAGE {
        true => len.checked_next_multiple_of(HUGE_PAGE).unwrap_or(len),
        false => len,
    }
}

pub(super) fn allocate(len: usize) -> Result<Memory, Error> {
    let refused = || Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {len} B"));
    #[cfg(all(target_os = "linux", not(miri)))]
    if len >= HUGE_PAGE {
        let pages = huge::Pages::new(len).ok_or_else(refused)?;
        return Ok(Memory::own(Box::new(pages)));
    }
    let size = len.checked_add(ALIGNMENT).ok_or_else(refused)?;
    // Asking the allocator for the alignment would make it write every page.
    let layout = Layout::array::<u8>(size).map_err(|_| refused())?;
    // SAFETY: the layout's size is at least ALIGNMENT, so not zero.
    let start = NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or_else(refused)?;
    // SAFETY: the global allocator returned `size` initialised bytes with this layout.
    let vec = unsafe { Vec::from_raw_parts(start.as_ptr(), size, size) };
    Ok(Memory::own(Box::new(Aligned { vec, len })))
}

/// Addresses, with their owner.
type Reserved = (NonNull<[u8]>, Box<dyn Send>);

/// Addresses for `len` bytes that no memory backs. They begin as far into a huge page as `offset` lies.
pub(super) fn reserve(len: usize, offset: u64) -> Result<Reserved, Error> {
    let text = || format!("cannot reserve addresses for {len} B of device memory");
    let skip = (offset % HUGE_PAGE as u64) as usize;
    #[cfg(all(target_os = "linux", not(miri)))]
    let reserved = (len.checked_add(skip))
        .and_then(|it| huge::Pages::map(it, libc::PROT_NONE))
        .map(|it| (it.start, Box::new(it) as Box<dyn Send>));
    #[cfg(not(all(target_os = "linux", not(miri))))]
    let reserved = {
        let mut space = Vec::<u8>::new();
        let is_reserved = space.try_reserve_exact(len.saturating_add(skip)).is_ok();
        is_reserved.then(|| (space.as_mut_ptr(), Box::new(space) as Box<dyn Send>))
    };
    let place = |(start, owner): (*mut u8, _)| {
        let start = NonNull::new(start.wrapping_add(skip))?;
        Some((NonNull::slice_from_raw_parts(start, len), owner))
    };
    (reserved.and_then(place)).ok_or_else(|| Error::new(ErrorKind::OutOfMemory, text()))
}

struct Aligned {
    vec: Vec<u8>,
    len: usize,
}

impl AsMut<[u8]> for Aligned {
    fn as_mut(&mut self) -> &mut [u8] {
        let skip = self.vec.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        &mut self.vec[skip..skip + self.len]
    }
}

/// Huge pages are quicker to pin, and a card needs fewer translations for them. But a registration
/// has one page size, that of its smallest page, so its first and last bytes must lie in huge pages
/// too. The advice must also come before any touch, which memory from the allocator may have had.
#[cfg(all(target_os = "linux", not(miri)))]
mod huge {
    use super::{HUGE_PAGE, footprint};

    pub(super) struct Pages {
        mapping: *mut libc::c_void,
        mapped: usize,
        pub(super) start: *mut u8,
        len: usize,
    }

    // SAFETY: it is the only way to its mapping.
    unsafe impl Send for Pages {}

    impl Pages {
        pub(super) fn new(len: usize) -> Option<Self> {
            let pages = Self::map(len, libc::PROT_READ | libc::PROT_WRITE)?;
            // SAFETY: the range lies within the mapping. A kernel that refuses the advice loses nothing.
            unsafe { libc::madvise(pages.start.cast(), footprint(len), libc::MADV_HUGEPAGE) };
            Some(pages)
        }

        /// Only one that may be read and written may be used as a slice.
        pub(super) fn map(len: usize, access: libc::c_int) -> Option<Self> {
            let mapped = footprint(len).checked_add(HUGE_PAGE)?;
            let kind = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            // SAFETY: a new anonymous mapping overlaps nothing.
            let mapping = unsafe { libc::mmap(std::ptr::null_mut(), mapped, access, kind, -1, 0) };
            if mapping == libc::MAP_FAILED {
                return None;
            }
            let start = mapping.map_addr(|at| at.next_multiple_of(HUGE_PAGE));
            Some(Self {
                mapping,
                mapped,
                start: start.cast(),
                len,
            })
        }
    }

    impl AsMut<[u8]> for Pages {
        fn as_mut(&mut self) -> &mut [u8] {
            // SAFETY: the range lies within our mapping, which starts out zeroed.
            unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
        }
    }

    impl Drop for Pages {
        fn drop(&mut self) {
            // SAFETY: the mapping is ours, and nothing borrows it any more.
            unsafe { libc::munmap(self.mapping, self.mapped) };
        }
    }

    #[test]
    fn a_large_buffer_lies_wholly_in_memory_that_may_be_huge() {
        let pool = crate::memory::BufferPool::new(0);
        let buffer = pool.get(HUGE_PAGE + 1).unwrap();
        let start = buffer.as_ptr().addr();
        assert_eq!(
            (start % HUGE_PAGE, pool.stats().bytes_in_use),
            (0, 2 * HUGE_PAGE)
        );
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let advised = maps.split_once(&format!("{start:08x}-{:08x} ", start + 2 * HUGE_PAGE));
        let flags = advised.and_then(|(_, rest)| rest.lines().find(|it| it.starts_with("VmFlags")));
        let kernel_has_them = std::fs::exists("/sys/kernel/mm/transparent_hugepage").unwrap();
        assert_eq!(flags.is_some_and(|it| it.contains(" hg")), kernel_has_them);
    }
}
