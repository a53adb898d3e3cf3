//! One end of a connection with no device and no runtime, for tests and fuzzing to step.

mod link;

use std::{collections::VecDeque, time::Instant};

use bytes::Bytes;

pub(super) use self::link::ASK;
use self::link::Link;
use super::{FrameSink, IncomingCall, Options, Protocol, Terms};
use crate::{Error, admission::Budget};

pub(super) const MAX_FRAME: usize = 8000;

/// Frames on their way.
pub(super) struct Wire {
    pub(super) frames: VecDeque<Bytes>,
    /// It is full with this many.
    pub(super) capacity: usize,
}

impl FrameSink for Wire {
    fn max_frame_size(&self) -> usize {
        MAX_FRAME
    }

    fn frame_room(&mut self, min: usize) -> Option<usize> {
        assert!(min <= MAX_FRAME);
        (self.frames.len() < self.capacity).then_some(MAX_FRAME)
    }

    fn write_frame(&mut self, parts: &[&[u8]]) -> bool {
        let frame = parts.concat();
        let has_room = self.frame_room(frame.len()).is_some();
        self.frames.extend(has_room.then(|| frame.into()));
        has_room
    }
}

pub(super) struct End {
    pub(super) proto: Protocol,
    pub(super) wire: Wire,
    pub(super) link: Link,
    pub(super) new_calls: VecDeque<IncomingCall>,
}

impl End {
    /// A client and a server with the same settings, and what each knows of the other.
    pub(super) fn pair(options: Options, in_place: bool) -> ([Self; 2], Terms) {
        let (quota, _) = Budget::new(1 << 20, 1).share();
        let terms = Terms {
            limits: options.limits,
            max_frame: MAX_FRAME,
            in_place,
        };
        let end = |quota| Self::new(Protocol::new(options, &terms, quota, true));
        ([end(None), end(Some(quota))], terms)
    }

    fn new(proto: Protocol) -> Self {
        let wire = Wire {
            frames: VecDeque::new(),
            capacity: usize::MAX,
        };
        let new_calls = VecDeque::new();
        Self {
            proto,
            wire,
            link: Link::default(),
            new_calls,
        }
    }

    /// Returns whether there was any.
    pub(super) fn run_commands(&mut self) -> Result<bool, Error> {
        self.link
            .run_commands(&mut self.proto, &mut self.wire.frames)
    }

    /// Writes and runs commands until neither is left. Returns whether there was any command.
    pub(super) fn write(&mut self, now: Instant) -> Result<bool, Error> {
        let mut any = false;
        loop {
            self.proto.transmit(&mut self.wire, || now);
            if !self.run_commands()? {
                return Ok(any);
            }
            any = true;
        }
    }

    pub(super) fn close(&mut self, cause: &Error) {
        self.proto.close(cause);
        self.link = Link::default();
    }

    #[track_caller]
    pub(super) fn assert_idle(&self) {
        let counts = self.proto.counts();
        assert_eq!(
            (counts.calls, counts.attachments, self.proto.in_flight()),
            (0, 0, 0)
        );
        assert!(self.link.is_empty());
    }

    pub(super) fn read(&mut self, frame: Bytes, now: Instant) -> Result<(), Error> {
        match frame.first() {
            Some(ASK..) => self
                .link
                .read(&frame, &mut self.proto, &mut self.wire.frames),
            _ => self.proto.handle_frame(frame, || now, &mut self.new_calls),
        }
    }
}
