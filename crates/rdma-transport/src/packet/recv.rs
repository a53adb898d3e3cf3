//! Packets that have been copied out of their slots, and wait to be read.
//!
//! Whoever keeps a frame keeps the allocation that it is a slice of. An allocation for each frame
//! would be slow, so a packet is copied in *runs* of frames, none of which is tiny beside its run.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};

use crate::wire::packet::{FRAME_HEADER, peek_frame};

/// A run is at most this many times its smallest frame.
const RUN_RATIO: usize = 8;

#[derive(Default)]
pub(crate) struct Inbox {
    /// The last allocation and its size. It is used again if its frames are all dropped in time.
    block: BytesMut,
    block_size: usize,
    /// Each packet holds a credit, which bounds their number.
    pub(crate) runs: VecDeque<Run>,
    /// The frames left in the run being read.
    pub(crate) current: Bytes,
}

pub(crate) struct Run {
    pub(crate) frames: Bytes,
    /// It is the last of its packet, whose credit is due when it is opened.
    pub(crate) has_credit: bool,
}

impl Inbox {
    /// `frames` is not empty.
    #[inline]
    pub(crate) fn push(&mut self, mut frames: &[u8]) {
        while !frames.is_empty() {
            let run;
            (run, frames) = frames.split_at(first_run(frames));
            if self.block_size > 2 * run.len() || !self.block.try_reclaim(run.len()) {
                (self.block, self.block_size) = (BytesMut::with_capacity(run.len()), run.len());
            }
            self.block.extend_from_slice(run);
            self.runs.push_back(Run {
                frames: self.block.split().freeze(),
                has_credit: frames.is_empty(),
            });
        }
    }
}

/// Its length. A malformed frame runs to the end, and its reader reports it.
#[inline]
fn first_run(frames: &[u8]) -> usize {
    let (mut len, mut smallest) = (0, usize::MAX);
    while len < frames.len() {
        let rest = &frames[len..];
        let next =
            peek_frame(rest).map_or(rest.len(), |(_, len)| rest.len().min(FRAME_HEADER + len));
        smallest = smallest.min(next);
        if len + next > RUN_RATIO * smallest {
            break;
        }
        len += next;
    }
    len
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::wire::packet::{frame_header, split_frame};

    proptest! {
        #![proptest_config(crate::seeded_cases(256))]

        #[test]
        fn runs_hold_whole_frames_in_proportion_and_one_credit(
            sizes in prop::collection::vec(prop_oneof![0..20usize, 0..3000usize], 1..60),
        ) {
            let frame = |&size: &usize| [&frame_header(0, size)[..], &vec![7; size]].concat();
            let mut inbox = Inbox::default();
            inbox.push(&sizes.iter().flat_map(frame).collect::<Vec<_>>());
            let mut read = Vec::new();
            while let Some(Run { mut frames, has_credit }) = inbox.runs.pop_front() {
                prop_assert_eq!(has_credit, inbox.runs.is_empty());
                let run_len = frames.len();
                while !frames.is_empty() {
                    let size = split_frame(&mut frames).unwrap().1.len();
                    prop_assert!(run_len <= RUN_RATIO * (FRAME_HEADER + size));
                    read.push(size);
                }
            }
            prop_assert_eq!(read, sizes);
        }
    }
}
