//! Packets that have been copied out of their slots, and wait to be read.
//!
//! Whoever keeps a frame keeps the allocation that it is a slice of. An allocation for each frame
//! would be slow, so a packet is copied in *runs* of frames, none of which is tiny beside its run.

use std::collections::VecDeque;

use bytes::Bytes;

use super::credits::Credits;
use crate::wire::packet::{FRAME_HEADER, peek_frame};

/// A run is at most this many times its smallest frame.
const RUN_RATIO: usize = 8;
/// A shorter frame counts as this long, since each allocation has more than that beside its bytes.
const TINY: usize = 16;

#[derive(Default)]
pub(crate) struct Inbox {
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
    pub(crate) fn has_frames(&self) -> bool {
        !self.current.is_empty() || !self.runs.is_empty()
    }

    /// `frames` is not empty. The packet's credit is released when its last run is opened.
    #[inline]
    pub(crate) fn push(&mut self, frames: &[u8], credits: &mut Credits) {
        let is_one = |(_, len)| FRAME_HEADER + len == frames.len();
        if !self.has_frames()
            && (frames.len() <= RUN_RATIO * TINY || peek_frame(frames).is_some_and(is_one))
        {
            self.current = Bytes::copy_from_slice(frames);
            credits.release();
        } else {
            self.push_runs(frames);
        }
    }

    #[inline(never)]
    fn push_runs(&mut self, mut frames: &[u8]) {
        while !frames.is_empty() {
            let run;
            (run, frames) = frames.split_at(first_run(frames));
            let run = Run {
                frames: Bytes::copy_from_slice(run),
                has_credit: frames.is_empty(),
            };
            self.runs.push_back(run);
        }
    }
}

/// Its length. A malformed frame runs to the end, and its reader reports it.
fn first_run(frames: &[u8]) -> usize {
    let (mut len, mut smallest) = (0, usize::MAX);
    while len < frames.len() {
        let rest = &frames[len..];
        let next =
            peek_frame(rest).map_or(rest.len(), |(_, len)| rest.len().min(FRAME_HEADER + len));
        smallest = smallest.min(next.max(TINY));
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
            inbox.push_runs(&sizes.iter().flat_map(frame).collect::<Vec<_>>());
            let mut read = Vec::new();
            while let Some(Run { mut frames, has_credit }) = inbox.runs.pop_front() {
                prop_assert_eq!(has_credit, inbox.runs.is_empty());
                let run_len = frames.len();
                while !frames.is_empty() {
                    let size = split_frame(&mut frames).unwrap().1.len();
                    prop_assert!(run_len <= RUN_RATIO * TINY.max(FRAME_HEADER + size));
                    read.push(size);
                }
            }
            prop_assert_eq!(read, sizes);
        }
    }
}
