//! One end of a connection with no link and no runtime, for tests and fuzzing to step.

use std::{collections::VecDeque, time::Instant};

use bytes::Bytes;

use super::{Connection, FrameSink, IncomingCall, Options, Terms};
use crate::{Error, admission::Budget};

pub(super) const MAX_FRAME: usize = 8000;

/// Frames on their way.
pub(super) struct Wire {
    pub(super) frames: VecDeque<Bytes>,
    slot: Vec<u8>,
    /// It is full with this many.
    pub(super) capacity: usize,
}

impl FrameSink for Wire {
    fn max_frame_size(&self) -> usize {
        MAX_FRAME
    }

    fn reserve_frame(&mut self, min: usize) -> Option<&mut [u8]> {
        assert!(min <= MAX_FRAME);
        (self.frames.len() < self.capacity).then_some(&mut self.slot)
    }

    fn commit_frame(&mut self, len: usize) {
        self.frames.push_back(self.slot[..len].to_vec().into());
    }
}

pub(super) struct End {
    pub(super) proto: Connection,
    pub(super) wire: Wire,
    pub(super) new_calls: VecDeque<IncomingCall>,
}

impl End {
    /// A client and a server with the same settings, and what each knows of the other.
    pub(super) fn pair(options: Options, in_place: bool) -> ([Self; 2], Terms) {
        let (quota, _) = Budget::new(1 << 20, 1).share(None);
        let terms = Terms {
            limits: options.limits,
            max_frame: MAX_FRAME,
            in_place,
        };
        let end = |quota| Self::new(Connection::new(options, &terms, quota, true));
        ([end(None), end(Some(quota))], terms)
    }

    fn new(proto: Connection) -> Self {
        let wire = Wire {
            frames: VecDeque::new(),
            slot: vec![0; MAX_FRAME],
            capacity: usize::MAX,
        };
        let new_calls = VecDeque::new();
        Self {
            proto,
            wire,
            new_calls,
        }
    }

    pub(super) fn write(&mut self, now: Instant) {
        while let Some(reserved) = self.proto.transmit(&mut self.wire, || now) {
            let filled = reserved.fill(&mut self.wire);
            self.proto.commit(filled, &mut self.wire);
        }
    }

    #[track_caller]
    pub(super) fn assert_idle(&self) {
        let counts = self.proto.counts();
        assert_eq!(
            (counts.calls, counts.attachments, self.proto.in_flight()),
            (0, 0, 0)
        );
    }

    pub(super) fn read(&mut self, frame: Bytes, now: Instant) -> Result<(), Error> {
        self.proto.handle_frame(frame, || now, &mut self.new_calls)
    }
}
