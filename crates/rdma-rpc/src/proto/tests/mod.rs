//! A client and a server, stepped against each other on a virtual clock, with no runtime.

mod attachments;
mod batches;
mod calls;
mod flow;
mod memory;
mod offered_messages;
mod timers;

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::{
    stepped::{ASK, End, MAX_FRAME},
    *,
};
use crate::{Code, Error, method::Replies, wire::limits::Limits};

const SECOND: Duration = Duration::from_secs(1);
const KINDS: [&str; 13] = [
    "",
    "OPEN",
    "DATA",
    "MORE",
    "WINDOW",
    "DESTINATION",
    "CANCEL",
    "RESET",
    "REFUSED",
    "GOAWAY",
    "WIDEN",
    "PAUSED",
    "WANT",
];
const LINK_KINDS: [&str; 5] = ["ASK", "BYTES", "DONE", "DECLINE", "WITHDRAW"];

impl End {
    /// Writes what it can, hands it to `peer`, and returns the kinds of the frames.
    fn deliver(&mut self, peer: &mut Self, now: Instant) -> Vec<&'static str> {
        self.write(now).unwrap();
        let deliver = |frame: Bytes| {
            let kind = match frame[0].checked_sub(ASK) {
                Some(kind) => LINK_KINDS[usize::from(kind)],
                None => KINDS[usize::from(frame[0])],
            };
            peer.read(frame, now).unwrap();
            kind
        };
        self.wire.frames.drain(..).map(deliver).collect()
    }

    fn events(&mut self) -> Vec<Event> {
        std::iter::from_fn(|| self.proto.next_event()).collect()
    }

    /// The events that would wake a task.
    fn wake_ups(&mut self) -> Vec<&'static str> {
        let name = |event| match event {
            Event::Readable(_) => Some("Readable"),
            Event::Writable(_) => Some("Writable"),
            Event::AttachmentSettled(_) => Some("AttachmentSettled"),
            Event::Unusable(_) => Some("Unusable"),
            Event::Finished(_) => Some("Finished"),
            Event::Delivered(reporter, delivery) => {
                reporter.report(delivery);
                None
            }
            Event::Discard(_) | Event::Report(_) | Event::Copied(_) => None,
        };
        self.events().into_iter().filter_map(name).collect()
    }

    /// How each transfer has ended since the events were last read.
    fn endings(&mut self) -> Vec<Ending> {
        let ending = |event| match event {
            Event::Report(report) => match *report {
                Report::Resolved(_, ending) => Some(ending),
                _ => None,
            },
            _ => None,
        };
        self.events().into_iter().filter_map(ending).collect()
    }

    #[track_caller]
    fn message(&mut self, key: Key) -> Message {
        match self.proto.read(key) {
            Read::Message(message) => message,
            _ => panic!("the call has no message"),
        }
    }
}

struct Pair {
    client: End,
    server: End,
    terms: Terms,
    now: Instant,
}

impl Pair {
    fn new() -> Self {
        Self::with(|_| {})
    }

    /// Both sides get the same limits.
    fn with(change: impl FnOnce(&mut Limits)) -> Self {
        Self::build(|options| change(&mut options.limits))
    }

    fn build(change: impl FnOnce(&mut Options)) -> Self {
        let mut options = Options::default();
        change(&mut options);
        options.limits.wide_window = options.limits.wide_window.max(options.limits.window);
        let ([client, server], terms) = End::pair(options, true);
        Self {
            client,
            server,
            terms,
            now: Instant::now(),
        }
    }

    fn up(&mut self) -> Vec<&'static str> {
        self.client.deliver(&mut self.server, self.now)
    }

    fn down(&mut self) -> Vec<&'static str> {
        self.server.deliver(&mut self.client, self.now)
    }

    /// Moves frames until neither side has any.
    fn settle(&mut self) {
        while !self.up().is_empty() | !self.down().is_empty() {}
    }

    fn advance(&mut self, time: Duration) {
        self.now += time;
        self.client.proto.handle_timeout(self.now, Duration::ZERO);
        self.server.proto.handle_timeout(self.now, Duration::ZERO);
    }

    fn record(&self, len: usize) -> Record {
        Record::message(&self.terms, data(len).into(), None).unwrap()
    }

    fn last_record(&self, len: usize) -> Record {
        let mut record = self.record(len);
        record.set_end();
        record
    }

    fn start(&mut self, record: Record, timeout: Option<Duration>) -> Key {
        let (method, deadline) = ("/t.T/M".into(), timeout.map(|timeout| self.now + timeout));
        self.client
            .proto
            .start(&method, deadline, record, || self.now)
            .unwrap()
    }

    fn unary(&mut self, len: usize) -> Key {
        self.start(self.last_record(len), None)
    }

    /// The server's key for the next call that it has been handed.
    #[track_caller]
    fn accept(&mut self) -> Key {
        self.server.new_calls.pop_front().unwrap().key
    }

    /// A call that is open in both directions: its keys on the client and on the server.
    fn stream(&mut self, timeout: Option<Duration>) -> (Key, Key) {
        let call = self.start(Record::default(), timeout);
        assert_eq!(self.up(), ["OPEN"]);
        (call, self.accept())
    }

    fn respond(&mut self, key: Key, len: usize) {
        let record = self.last_record(len);
        self.server.proto.respond(key, record, Code::Ok);
    }

    #[track_caller]
    fn reply(&mut self, call: Key) -> Message {
        match self.client.proto.answer(call, Replies::One) {
            Some(Answer::Whole(message, _)) => message,
            _ => panic!("the call has no reply"),
        }
    }

    /// The code, whether the call may have run, and whether it may be sent again.
    #[track_caller]
    fn failure(&mut self, call: Key) -> (Code, bool, Retry) {
        match self.client.proto.answer(call, Replies::One) {
            Some(Answer::Failed(Failure { status, retry })) => {
                (status.code(), status.may_have_run(), retry)
            }
            _ => panic!("the call has not failed"),
        }
    }

    /// Neither side keeps anything of any call.
    #[track_caller]
    fn assert_idle(&self) {
        self.client.assert_idle();
        self.server.assert_idle();
    }
}

fn data(len: usize) -> Bytes {
    (0..len).map(|index| (index % 251) as u8).collect()
}

/// A frame of a kind in `KINDS` with no flags, as a peer that keeps no rule might write it.
fn frame(kind: &str, id: u32, rest: &[u8]) -> Bytes {
    let kind = KINDS.iter().position(|known| *known == kind).unwrap() as u8;
    [&crate::wire::frame::frame_header(kind, 0, 0, id), rest]
        .concat()
        .into()
}

#[track_caller]
fn assert_violation(outcome: Result<(), Error>, part: &str) {
    let text = outcome.unwrap_err().to_string();
    assert!(text.contains(part), "{text:?} lacks {part:?}");
}
