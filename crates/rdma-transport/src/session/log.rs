//! Copies of the frames that the peer has yet to count. No I/O.
//!
//! They are on the heap, since a slot belongs to one device and the next link may be on another.

use crate::{
    Error,
    wire::packet::{FRAME_HEADER, peek_frame},
};

/// An idle log keeps an allocation of this size, however little it holds.
const SMALL: usize = 2048;

#[derive(Default)]
pub(super) struct Log {
    /// Whole frames with their headers, from `start` on.
    bytes: Vec<u8>,
    start: usize,
    /// The number of the frame at `start`.
    first: u64,
    /// Where the next frame to be sent on the present link is, and its number.
    cursor: usize,
    sent: u64,
}

impl Log {
    pub(super) fn len(&self) -> usize {
        self.bytes.len() - self.start
    }

    /// The bytes of the frames of one kind.
    pub(super) fn len_of(&self, kind: u8) -> usize {
        let (mut rest, mut total) = (&self.bytes[self.start..], 0);
        while let Some((own, len)) = peek_frame(rest) {
            total += usize::from(own == kind) * (FRAME_HEADER + len);
            rest = &rest[FRAME_HEADER + len..];
        }
        total
    }

    pub(super) fn acknowledged(&self) -> u64 {
        self.first
    }

    /// Adds a frame that has been sent, as all before it have.
    pub(super) fn push(&mut self, frame: &[u8]) {
        self.bytes.extend_from_slice(frame);
        self.cursor = self.bytes.len();
        self.sent += 1;
    }

    fn frame_len(&self, at: usize) -> Option<usize> {
        peek_frame(&self.bytes[at..]).map(|(_, len)| FRAME_HEADER + len)
    }

    /// The peer has read `count` frames in all.
    pub(super) fn acknowledge(&mut self, count: u64) -> Result<(), Error> {
        if !(self.first..=self.sent).contains(&count) {
            return Err(Error::protocol(format_args!(
                "it counts {count} frames, of {} sent and {} confirmed",
                self.sent, self.first
            )));
        } else if count == self.sent {
            self.start = self.cursor;
        } else {
            for _ in self.first..count {
                self.start += self.frame_len(self.start).unwrap_or(0);
            }
        }
        self.first = count;
        if self.start >= self.len() {
            self.compact();
        }
        Ok(())
    }

    fn compact(&mut self) {
        self.bytes.drain(..self.start);
        self.cursor -= std::mem::take(&mut self.start);
    }

    /// Gives back what a burst of traffic left allocated.
    pub(super) fn shrink(&mut self) {
        if self.bytes.capacity() > SMALL.max(4 * self.len()) {
            self.compact();
            self.bytes.shrink_to(SMALL);
        }
    }

    /// Has all that is left sent again.
    pub(super) fn rewind(&mut self) {
        (self.cursor, self.sent) = (self.start, self.first);
    }

    /// The kind and content of the next frame to be sent again.
    pub(super) fn unsent(&self) -> Option<(u8, &[u8])> {
        let (kind, len) = peek_frame(&self.bytes[self.cursor..])?;
        Some((kind, &self.bytes[self.cursor + FRAME_HEADER..][..len]))
    }

    pub(super) fn on_sent_again(&mut self) {
        self.cursor += self.frame_len(self.cursor).unwrap_or(0);
        self.sent += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::packet::frame_header;

    #[test]
    fn what_is_not_counted_is_sent_again_and_false_counts_are_refused() {
        let mut log = Log::default();
        for len in 0..5 {
            log.push(&[&frame_header(0, len)[..], &vec![len as u8; len]].concat());
        }
        assert!(log.unsent().is_none());
        assert!(log.acknowledge(6).is_err());
        log.acknowledge(2).unwrap();
        assert!(log.acknowledge(1).is_err());
        log.rewind();
        assert_eq!(log.unsent().unwrap().1, [2; 2]);
        log.on_sent_again();
        assert!(
            log.acknowledge(4).is_err(),
            "it has not been sent on this link"
        );
        log.acknowledge(3).unwrap();
        assert_eq!((log.unsent().unwrap().1, log.len()), (&[3; 3][..], 7 + 8));
    }
}
