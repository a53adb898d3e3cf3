//! Large messages, which move like attachments.

use super::*;
use crate::{
    ErrorKind, Status,
    wire::{
        frame::{RecordHeader, flag},
        fuzzing::{encode_record, offer},
    },
};

const LEN: usize = 100_000;

impl Pair {
    fn ask_for_reply(&mut self, call: Key) {
        let proto = &mut self.client.proto;
        assert!(
            matches!(
                proto.answer(call, Replies::One),
                Some(Answer::Ungranted(LEN))
            ) && proto.grant(call)
        );
    }

    /// A unary call that has left the wire with the offer of its reply: the client's key.
    fn offered_reply(&mut self, timeout: Option<Duration>) -> Key {
        let call = self.start(self.last_record(0), timeout);
        self.up();
        let handler = self.accept();
        self.respond(handler, LEN);
        assert_eq!(
            (self.down(), self.client.proto.in_flight()),
            (vec!["DATA"], 0)
        );
        call
    }
}

#[test]
fn a_reply_waits_for_its_caller_and_then_for_its_bytes_even_where_copies_are_forbidden() {
    let mut pair = Pair::build(|options| {
        (options.limits.max_attachment, options.require_zero_copy) = (0, true)
    });
    (pair.client.link.has_no_lane, pair.server.link.has_no_lane) = (true, true);
    let call = pair.offered_reply(None);
    assert!(pair.up().is_empty());
    pair.ask_for_reply(call);
    assert_eq!(pair.up(), ["ASK"]);
    assert!(pair.client.proto.answer(call, Replies::One).is_none());
    assert_eq!(
        (pair.down(), pair.client.wake_ups()),
        (vec!["BYTES"], vec!["Readable"])
    );
    assert_eq!(
        (pair.reply(call).bytes, pair.up()),
        (data(LEN), vec!["DONE"])
    );
    pair.assert_idle();
}

#[test]
fn a_caller_that_is_waiting_is_woken_only_when_its_reply_has_landed() {
    let mut pair = Pair::new();
    let call = pair.unary(0);
    pair.up();
    assert!(pair.client.proto.answer(call, Replies::One).is_none());
    let handler = pair.accept();
    pair.respond(handler, LEN);
    pair.down();
    assert_eq!((pair.client.wake_ups(), pair.up()), (vec![], vec!["ASK"]));
    assert_eq!(
        (pair.down(), pair.client.wake_ups()),
        (vec!["BYTES"], vec!["Readable"])
    );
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
            |pair, _| pair.client.close(&Error::new(ErrorKind::Disconnected, "")),
            Code::Unavailable,
            Retry::IfIdempotent,
        ),
    ];
    for (mishap, code, retry) in cases {
        let mut pair = Pair::new();
        let call = pair.offered_reply(Some(SECOND));
        pair.ask_for_reply(call);
        assert_eq!(pair.up(), ["ASK"]);
        mishap(&mut pair, call);
        assert!(pair.client.wake_ups().contains(&"Readable"));
        pair.down();
        assert_eq!(pair.failure(call), (code, true, retry));
        pair.client.run_commands().unwrap();
        pair.client.assert_idle();
    }
}

#[test]
fn a_caller_that_gives_up_declines_the_reply() {
    let mut pair = Pair::new();
    let call = pair.offered_reply(None);
    pair.client.proto.release(call);
    assert_eq!(pair.up(), ["DECLINE"]);
    pair.assert_idle();
}

#[test]
fn those_within_the_window_come_unasked_until_it_is_full() {
    let mut pair = Pair::build(|options| options.limits.window = 3 * LEN + 2000);
    let (call, handler) = pair.stream(None);
    for _ in 0..20 {
        pair.client.proto.send(call, pair.record(LEN));
    }
    let unread_and_offered = |pair: &mut Pair| {
        pair.settle();
        (
            pair.server.proto.counts().unread_bytes / LEN,
            pair.client.proto.counts().attachments,
        )
    };
    assert_eq!(unread_and_offered(&mut pair), (3, 1));
    for _ in 0..2 {
        assert_eq!(pair.server.message(handler).bytes, data(LEN));
    }
    assert_eq!(unread_and_offered(&mut pair), (3, 1));
}

#[test]
fn a_peer_that_offers_a_small_message_ends_the_connection() {
    let mut pair = Pair::new();
    pair.stream(None);
    let small = RecordHeader {
        flags: flag::OFFERED,
        message_offer: Some(offer(1, 100)),
        ..Default::default()
    };
    let record = encode_record(0, None, &small, &[]).into();
    assert_violation(pair.server.read(record, pair.now), "had to send");
}
