//! Large messages that move like attachments. Each test plays both links.

use super::*;
use crate::{
    ErrorKind, Status,
    wire::{frame::flag, fuzzing::encode_record},
};

const LEN: usize = 100_000;

impl Pair {
    /// A unary call whose reply has been announced: the client's key.
    fn offered_reply(&mut self, in_place: bool, timeout: Option<Duration>) -> Key {
        let call = self.start(self.last_record(0), timeout);
        self.up();
        let handler = self.accept();
        self.respond(handler, LEN);
        assert!(self.down().is_empty() && self.server.prepare(in_place));
        assert_eq!(self.down(), ["DATA"]);
        call
    }

    /// Takes the offer, up to where the call has left the wire and its bytes have yet to land.
    fn ask(&mut self, call: Key) -> (u64, Destination) {
        assert!(self.client.proto.answer(call, false).is_none());
        let Some(BulkCommand::ReceiveInto(id, _, into)) = self.client.commands().pop() else {
            panic!("the message was not asked for");
        };
        self.client.proto.on_posted(id, LEN);
        assert_eq!((self.up(), self.down()), (vec!["READY"], vec!["DATA"]));
        assert!(self.client.proto.answer(call, false).is_none());
        assert_eq!(self.client.proto.in_flight(), 0);
        self.client.events();
        (id, into)
    }
}

#[test]
fn a_reply_waits_for_its_caller_and_then_for_its_bytes() {
    let mut pair = Pair::build(|options| options.limits.max_attachment = 0);
    let call = pair.offered_reply(true, None);
    assert!(pair.client.commands().is_empty() && pair.down().is_empty());
    let (id, mut into) = pair.ask(call);
    into.fill(&data(LEN));
    let buffer = into.into_written().unwrap();
    let address = buffer.as_ptr();
    pair.client.proto.on_received(id, Some(buffer));
    assert_eq!(pair.client.wake_ups(), ["Readable"]);
    let reply = pair.reply(call).bytes;
    assert!(reply == data(LEN) && reply.as_ptr() == address);
    pair.assert_idle();
}

#[test]
fn one_that_is_pulled_lands_ahead_of_its_record_even_where_copies_are_forbidden() {
    let mut pair = Pair::build(|options| options.require_zero_copy = true);
    let call = pair.offered_reply(false, None);
    assert!(pair.client.proto.answer(call, false).is_none());
    assert_eq!(pair.up(), ["PULL"]);
    assert_eq!(pair.down()[12..], ["CHUNK", "DATA"]);
    assert_eq!(pair.reply(call).bytes, data(LEN));
    pair.assert_idle();
}

#[test]
fn a_call_that_has_left_the_wire_still_fails_if_its_reply_never_lands() {
    type Mishap = fn(&mut Pair, Key);
    let cases: [(Mishap, _, _); 3] = [
        (
            |pair, _| pair.advance(SECOND),
            Code::DeadlineExceeded,
            Retry::Never,
        ),
        (
            |pair, call| pair.client.proto.abort(call, Status::aborted("")),
            Code::Aborted,
            Retry::Never,
        ),
        (
            |pair, _| {
                pair.client
                    .proto
                    .close(&Error::new(ErrorKind::Disconnected, ""))
            },
            Code::Unavailable,
            Retry::IfIdempotent,
        ),
    ];
    for (mishap, code, retry) in cases {
        let mut pair = Pair::new();
        let call = pair.offered_reply(true, Some(SECOND));
        let (id, into) = pair.ask(call);
        mishap(&mut pair, call);
        assert!(pair.client.wake_ups().contains(&"Readable"));
        pair.client.proto.on_received(id, into.into_written());
        assert_eq!(pair.failure(call), (code, true, retry));
        pair.assert_idle();
    }
}

#[test]
fn a_caller_that_gives_up_declines_the_reply() {
    let mut pair = Pair::new();
    let call = pair.offered_reply(true, None);
    pair.client.proto.release(call);
    assert_eq!(
        (pair.up(), pair.down()),
        (vec!["DECLINE", "CANCEL"], vec!["RESET"])
    );
    pair.assert_idle();
}

#[test]
fn those_within_the_window_come_unasked_until_it_is_full() {
    let mut pair = Pair::build(|options| options.limits.window = 3 * (LEN + 64));
    let (call, handler) = pair.stream(None);
    for _ in 0..9 {
        assert!(!pair.client.proto.send(call, pair.record(LEN)));
    }
    let unread = |pair: &mut Pair| {
        while !pair.up().is_empty() | pair.client.prepare(false) | !pair.down().is_empty() {}
        pair.server.proto.counts().unread_bytes / LEN
    };
    assert_eq!(unread(&mut pair), 3);
    for _ in 0..2 {
        assert_eq!(pair.server.message(handler).bytes, data(LEN));
    }
    assert_eq!(unread(&mut pair), 3);
}

#[test]
fn a_peer_that_offers_or_grants_out_of_turn_ends_the_connection() {
    let mut pair = Pair::new();
    let now = pair.now;
    pair.unary(LEN);
    pair.up();
    pair.client.prepare(true);
    pair.client.write(now);
    let small = crate::wire::frame::RecordHeader {
        flags: flag::ANNOUNCE | flag::ATTACHMENT,
        message: 60_000,
        attachment: 60_000,
        offer: 1,
        ..Default::default()
    };
    let mut other = Pair::new();
    other.stream(None);
    let announcement = encode_record(0, None, &small, &[]).into();
    assert_violation(other.server.read(announcement, now), "had to send");
    assert_violation(
        pair.client.read(frame("GRANT", 0, b""), now),
        "not announced",
    );
}
