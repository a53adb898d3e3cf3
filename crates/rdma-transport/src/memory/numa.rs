//! Which NUMA node some memory lies on.

#![allow(unsafe_code)]

use std::ops::Range;

/// `None` while that cannot be told, since pages have yet to be touched. `Some(None)` if it lies on several, or the
/// system will not say. It looks at a few pages only.
#[cfg(all(target_os = "linux", not(miri)))]
pub(super) fn node_of(addresses: Range<usize>) -> Option<Option<u32>> {
    /// A prime, so that the samples do not keep step with memory that is interleaved.
    const SAMPLES: usize = 17;
    let pages: [usize; SAMPLES] =
        std::array::from_fn(|index| addresses.start + addresses.len() / SAMPLES * index);
    let (mut nodes, no_moves) = ([0 as libc::c_int; SAMPLES], std::ptr::null::<libc::c_int>());
    // SAFETY: with no nodes to move to, the call only writes one status for each address.
    let result = unsafe {
        libc::syscall(
            libc::SYS_move_pages,
            0,
            SAMPLES,
            pages.as_ptr(),
            no_moves,
            nodes.as_mut_ptr(),
            0,
        )
    };
    match result {
        0 if nodes.iter().any(|node| *node < 0) => None,
        0 if nodes.iter().all(|node| *node == nodes[0]) => Some(Some(nodes[0].unsigned_abs())),
        _ => Some(None),
    }
}

#[cfg(not(all(target_os = "linux", not(miri))))]
pub(super) fn node_of(_: Range<usize>) -> Option<Option<u32>> {
    Some(None)
}
