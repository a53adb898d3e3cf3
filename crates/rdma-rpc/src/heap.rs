//! Keeping the heap's pages from one large message to the next.
//!
//! A frame is copied to the heap, a record of several is put together there, and tonic allocates for each message that it
//! encodes or decodes. Once 128 KiB of those are free, glibc gives them back to the kernel, and faulting them in
//! again takes longer than the rest of a call. But it keeps up to twice the largest block that has been freed
//! (`M_MMAP_THRESHOLD` in mallopt(3)). So one block is allocated and freed, untouched, which costs no memory and
//! changes no setting that the program has made.

use std::{
    hint::black_box,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

/// Buffers for shorter messages stay within what glibc keeps anyway.
const SMALLEST_MESSAGE: usize = 8 << 10;
/// A block's size, in messages. One call can have four buffers, and several calls may run.
const MESSAGES: usize = 8;
/// Room for some dozens of calls whose messages are too short to be offered.
const SMALLEST_BLOCK: usize = 4 << 20;
/// glibc takes no notice of a block over 32 MiB.
const LARGEST_BLOCK: usize = 31 << 20;

/// Call it when a message of this length has had a buffer on the heap, and more are likely to.
#[inline]
pub fn keep_room_for(message_len: usize) {
    static FREED: AtomicUsize = AtomicUsize::new(0);
    if message_len < SMALLEST_MESSAGE {
        return;
    }
    let size = message_len.min(LARGEST_BLOCK).next_power_of_two() * MESSAGES;
    let size = size.clamp(SMALLEST_BLOCK, LARGEST_BLOCK);
    if FREED.load(Relaxed) < size && FREED.fetch_max(size, Relaxed) < size {
        drop(black_box(Vec::<u8>::with_capacity(size)));
    }
}
