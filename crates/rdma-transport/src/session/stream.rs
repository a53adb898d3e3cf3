//! The one stream of frames that a session's links carry in turn. No I/O, clock or lock.
//!
//! Each side counts the frames that it has *read*, and keeps those that it has sent until the peer's
//! count covers them. A new link begins with both counts, and then each side sends what the other lacks,
//! ahead of anything new. What had arrived on the old link and was not read is discarded, so that it
//! comes only once. Frames that speak of [one link alone](kind::outlives_link) are neither counted nor kept.

use super::log::Log;
use crate::{
    Error,
    packet::send::Outbox,
    wire::{
        packet::{FRAME_HEADER, kind, out_of_turn},
        session::SessionFrame,
    },
};

/// Once this much has been read, an ACK rides on the next packet.
const ACK_WITH_FRAMES: usize = 1 << 10;
/// Once this much has, it leaves by itself. It is more than any message in frames, whose answer can then carry it.
const ACK_ALONE: usize = 80 << 10;
/// No side stops sending with less than this kept, so that the peer's ACK is sure to be due.
pub(crate) const MIN_LOG: usize = 256 << 10;

/// What a stream needs of a link's outbox.
pub(crate) trait Outlet {
    /// Returns false if there is no room.
    fn write(&mut self, kind: u8, content: &[u8]) -> bool;
    fn has_frames(&self) -> bool;
}

impl Outlet for Outbox {
    fn write(&mut self, kind: u8, content: &[u8]) -> bool {
        let space = self.append_frame(kind, content.len());
        space.map(|space| space.copy_from_slice(content)).is_some()
    }

    fn has_frames(&self) -> bool {
        Outbox::has_frames(self)
    }
}

pub(crate) struct Stream {
    log: Log,
    max_log: usize,
    frames_read: u64,
    /// Since the last count that was sent.
    bytes_read: usize,
    /// Which of the two RESUMEs have yet to pass on this link.
    must_tell: bool,
    must_hear: bool,
    /// Something has to be written ahead of any new frame.
    is_replaying: bool,
}

impl Stream {
    pub(crate) fn new(max_log: usize) -> Self {
        Self {
            log: Log::default(),
            max_log,
            frames_read: 0,
            bytes_read: 0,
            must_tell: false,
            must_hear: false,
            is_replaying: false,
        }
    }

    pub(super) fn kept_bytes(&self) -> usize {
        self.log.len()
    }

    /// The same without the parts of transfers, which their owner has counted whole.
    pub(super) fn kept_for_owner(&self) -> usize {
        self.log.len_of(kind::DATA)
    }

    /// Grows whenever a frame is known to have arrived, in either direction.
    pub(super) fn progress(&self) -> u64 {
        self.frames_read + self.log.acknowledged()
    }

    pub(super) fn is_joined(&self) -> bool {
        !self.must_tell && !self.must_hear
    }

    /// Whether frames that were committed may have yet to be written to this link.
    pub(crate) fn is_replaying(&self) -> bool {
        self.is_replaying
    }

    pub(super) fn is_full(&self) -> bool {
        self.log.len() >= self.max_log
    }

    pub(crate) fn awaits_resume(&self) -> bool {
        self.must_hear
    }

    pub(super) fn on_new_link(&mut self) {
        (self.must_tell, self.must_hear, self.is_replaying) = (true, true, true);
    }

    /// A frame of the owner's or of a transfer is about to be acted on.
    #[inline]
    pub(crate) fn on_read(&mut self, kind: u8, len: usize) -> Result<(), Error> {
        if self.must_hear {
            return Err(out_of_turn(kind));
        } else if kind::outlives_link(kind) {
            self.frames_read += 1;
            self.bytes_read += FRAME_HEADER + len;
        }
        Ok(())
    }

    /// Takes in one of the session's own frames. Of those that a lost link left behind, only an ACK holds.
    pub(crate) fn on_frame(
        &mut self,
        kind: u8,
        content: &[u8],
        has_link: bool,
    ) -> Result<(), Error> {
        match SessionFrame::decode(kind, content) {
            Ok(SessionFrame::Ack(count)) if self.is_joined() || !has_link => {
                self.log.acknowledge(count)
            }
            _ if !has_link => Ok(()),
            Ok(SessionFrame::Resume(count)) if self.must_hear => self.on_resume(count),
            other => other.and(Err(out_of_turn(kind))),
        }
    }

    pub(super) fn on_resume(&mut self, count: u64) -> Result<(), Error> {
        self.must_hear = false;
        self.log.acknowledge(count)?;
        self.log.rewind();
        Ok(())
    }

    /// Whether a new frame may be written. It writes what has to go first.
    pub(crate) fn make_way(&mut self, outlet: &mut impl Outlet) -> bool {
        (!self.is_replaying || self.catch_up(outlet)) && !self.is_full()
    }

    /// A frame that outlives its link has been written, with this header and content.
    #[inline]
    pub(crate) fn on_written(&mut self, frame: &[u8]) {
        self.log.push(frame);
    }

    #[cold]
    fn catch_up(&mut self, outlet: &mut impl Outlet) -> bool {
        if !self.is_joined() {
            return false;
        }
        while let Some((kind, content)) = self.log.unsent() {
            if !outlet.write(kind, content) {
                return false;
            }
            self.log.on_sent_again();
        }
        self.is_replaying = false;
        true
    }

    /// Writes this side's count, if there is room.
    #[inline(never)]
    fn tell(&mut self, frame: fn(u64) -> SessionFrame, outlet: &mut impl Outlet) -> bool {
        let mut space = [0; SessionFrame::LONGEST];
        let (kind, len) = frame(self.frames_read).encode(&mut space);
        let is_written = outlet.write(kind, &space[..len]);
        if is_written {
            self.bytes_read = 0;
        }
        is_written
    }

    /// Writes RESUME, if that is still to do.
    pub(super) fn tell_of_resumption(&mut self, outlet: &mut impl Outlet) {
        self.must_tell = self.must_tell && !self.tell(SessionFrame::Resume, outlet);
    }

    /// Writes all that is due besides new frames.
    pub(super) fn flush(&mut self, outlet: &mut impl Outlet) {
        // Ahead of frames that are sent again, which may themselves have to wait.
        if self.bytes_read >= ACK_WITH_FRAMES
            && (self.bytes_read >= ACK_ALONE || outlet.has_frames())
        {
            self.tell(SessionFrame::Ack, outlet);
        }
        if self.is_replaying {
            self.catch_up(outlet);
        }
    }

    pub(super) fn shrink(&mut self) {
        self.log.shrink();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;
    use crate::wire::packet::frame_header;

    /// One side, with what it has sent and the peer has yet to read.
    struct End {
        stream: Stream,
        wire: Wire,
        sent: u32,
        read: u32,
    }

    #[derive(Default)]
    struct Wire(VecDeque<(u8, Vec<u8>)>);

    impl Outlet for Wire {
        fn write(&mut self, kind: u8, content: &[u8]) -> bool {
            (self.0.len() < 8)
                .then(|| self.0.push_back((kind, content.to_vec())))
                .is_some()
        }

        fn has_frames(&self) -> bool {
            !self.0.is_empty()
        }
    }

    impl End {
        fn new() -> Self {
            let (stream, wire) = (Stream::new(MIN_LOG), Wire::default());
            Self {
                stream,
                wire,
                sent: 0,
                read: 0,
            }
        }

        /// Writes a frame that holds its own number, if it may.
        fn send(&mut self, kind: u8) {
            let content = self.sent.to_le_bytes().repeat(2000);
            if self.stream.make_way(&mut self.wire)
                && self.wire.write(kind, &content)
                && kind::outlives_link(kind)
            {
                self.stream
                    .on_written(&[&frame_header(kind, content.len())[..], &content].concat());
                self.sent += 1;
            }
        }

        fn flush(&mut self) {
            self.stream.tell_of_resumption(&mut self.wire);
            if self.stream.is_joined() {
                self.stream.flush(&mut self.wire);
            }
        }

        fn read(&mut self, peer: &mut Self) {
            match peer.wire.0.pop_front() {
                Some((kind @ kind::BEGIN..=kind::ACK, content)) => {
                    self.flush();
                    self.stream.on_frame(kind, &content, true).unwrap();
                }
                Some((kind, content)) => {
                    self.stream.on_read(kind, content.len()).unwrap();
                    if kind::outlives_link(kind) {
                        assert_eq!(content[..4], self.read.to_le_bytes());
                        self.read += 1;
                    }
                }
                None => {}
            }
        }
    }

    #[test]
    fn each_frame_is_read_once_and_in_order_wherever_links_are_cut() {
        for seed in 0..50 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let [a, b] = &mut [End::new(), End::new()];
            for _ in 0..3000 {
                let (own, peer) = if rng.bool() {
                    (&mut *a, &mut *b)
                } else {
                    (&mut *b, &mut *a)
                };
                match rng.u8(..100) {
                    0 => [own, peer].into_iter().for_each(|end| {
                        end.wire.0.clear();
                        end.stream.on_new_link();
                    }),
                    1..35 => own.send(rng.choice([kind::DATA, kind::BYTES, kind::INVITE]).unwrap()),
                    35..55 => own.flush(),
                    _ => own.read(peer),
                }
                assert!(a.stream.kept_bytes() < MIN_LOG + 8004);
            }
            for _ in 0..200 {
                a.flush();
                b.flush();
                a.read(b);
                b.read(a);
            }
            assert!((a.read, b.read) == (b.sent, a.sent) && a.read > 100);
            assert!(a.stream.kept_bytes().max(b.stream.kept_bytes()) < ACK_ALONE);
        }
    }

    #[test]
    fn a_full_log_takes_no_frame_until_the_peer_has_counted() {
        let [a, b] = &mut [End::new(), End::new()];
        for _ in 0..100 {
            a.send(kind::DATA);
            b.read(a);
        }
        assert!(a.stream.is_full() && a.sent == 33);
        b.flush();
        a.read(b);
        assert_eq!(a.stream.kept_bytes(), 0);
    }

    #[test]
    fn nothing_may_come_ahead_of_resume() {
        let mut end = End::new();
        end.stream.on_new_link();
        assert!(end.stream.on_read(kind::DATA, 1).is_err());
        assert!(end.stream.on_frame(kind::ACK, &[0; 8], true).is_err());
        assert!(!end.stream.make_way(&mut end.wire));
    }
}
