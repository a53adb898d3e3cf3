//! Each way through the diagram of a call's states.

use std::sync::Arc;

use super::*;
use crate::{ErrorKind, Status, wire::frame::Verdict};

fn lost() -> Error {
    Error::new(ErrorKind::Disconnected, "gone")
}

#[test]
fn a_unary_call_takes_one_frame_each_way_and_wakes_only_who_waits() {
    let mut pair = Pair::new();
    let call = pair.unary(100);
    assert!(pair.client.proto.take_wants_driver());
    assert!(pair.client.proto.answer(call, Replies::One).is_none());
    assert_eq!(pair.up(), ["OPEN"]);
    let incoming = pair.server.new_calls.pop_front().unwrap();
    assert_eq!(incoming.method.path(), "/t.T/M");
    assert_eq!(incoming.whole.unwrap().bytes, data(100));
    pair.respond(incoming.key, 200);
    assert_eq!(pair.down(), ["DATA"]);
    assert_eq!(pair.client.wake_ups(), ["Readable"]);
    assert!(pair.server.wake_ups().is_empty());
    assert_eq!(pair.client.proto.in_flight(), 0);
    assert_eq!(pair.reply(call).bytes, data(200));
    pair.assert_idle();
}

#[test]
fn a_method_is_named_only_once() {
    let mut pair = Pair::new();
    let calls = [pair.unary(0), pair.unary(0)];
    pair.client.write(pair.now).unwrap();
    let sizes: Vec<_> = pair.client.wire.frames.iter().map(Bytes::len).collect();
    assert_eq!(sizes, [12 + 1 + "/t.T/M".len(), 12]);
    pair.up();
    let mut paths = pair.server.new_calls.iter().map(|call| call.method.path());
    assert!(paths.len() == calls.len() && paths.all(|path| path == "/t.T/M"));
}

#[test]
fn calls_beyond_max_calls_wait_for_an_id_in_order() {
    let mut pair = Pair::with(|limits| limits.max_calls = 1);
    let [first, given_up, third] = [1, 2, 3].map(|len| pair.unary(len));
    assert_eq!(pair.up(), ["OPEN"]);
    pair.client.proto.release(given_up);
    assert!(pair.up().is_empty());
    for (call, len) in [(first, 1), (third, 3)] {
        let incoming = pair.server.new_calls.pop_front().unwrap();
        assert_eq!(incoming.whole.unwrap().bytes.len(), len);
        pair.respond(incoming.key, 0);
        pair.down();
        pair.reply(call);
        pair.up();
    }
    pair.assert_idle();
}

#[test]
fn a_call_given_up_before_it_is_written_never_reaches_the_server() {
    let mut pair = Pair::new();
    let call = pair.unary(10);
    pair.client.proto.release(call);
    assert!(pair.up().is_empty());
    pair.assert_idle();

    // The method was not numbered either, so the next call names it.
    pair.unary(10);
    assert_eq!(pair.up(), ["OPEN"]);
}

#[test]
fn a_cancelled_call_keeps_its_id_until_its_handler_is_gone() {
    let mut pair = Pair::with(|limits| limits.max_calls = 1);
    let (call, handler) = pair.stream(None);
    assert_eq!(pair.server.proto.check_send(handler, Wanted::Nothing), None);
    pair.client.proto.release(call);
    pair.unary(0);
    assert_eq!(pair.up(), ["CANCEL"]);
    assert_eq!(pair.server.wake_ups(), ["Writable"]);
    assert!(pair.server.proto.is_over(handler) && pair.down().is_empty());
    assert_eq!(pair.client.proto.in_flight(), 2);

    pair.server.proto.release(handler);
    assert_eq!(pair.down(), ["RESET"]);
    assert_eq!(pair.client.proto.in_flight(), 1);
    assert_eq!(pair.up(), ["OPEN"]);
}

#[test]
fn a_reply_that_crosses_a_cancel_ends_the_call() {
    for len in [10, 20_000] {
        let mut pair = Pair::new();
        let (call, handler) = pair.stream(None);
        pair.respond(handler, len);
        pair.server.write(pair.now).unwrap();
        pair.client.proto.release(call);
        assert_eq!(pair.up(), ["CANCEL"]);
        assert!(!pair.down().contains(&"RESET"));
        pair.assert_idle();
    }
}

#[test]
fn a_call_cancelled_while_it_arrives_is_reset_with_no_handler() {
    let mut pair = Pair::new();
    pair.client.wire.capacity = 1;
    let call = pair.unary(20_000);
    assert_eq!(pair.up(), ["OPEN"]);
    pair.client.proto.release(call);
    assert_eq!(pair.up(), ["CANCEL"]);
    assert_eq!(pair.down(), ["RESET"]);
    assert!(pair.server.new_calls.is_empty() && pair.up().is_empty());
    pair.assert_idle();
}

#[test]
fn a_refused_call_did_not_run_and_moves_on_only_from_a_draining_server() {
    for (verdict, retry) in [
        (Verdict::Refused, Retry::Never),
        (Verdict::Draining, Retry::Safe),
    ] {
        let mut pair = Pair::new();
        let call = pair.start(Record::default(), None);
        pair.up();
        let handler = pair.server.new_calls.pop_front().unwrap();
        pair.server
            .proto
            .refuse(handler, Status::unavailable(""), verdict);
        assert_eq!(pair.down(), ["REFUSED"]);
        assert_eq!(pair.failure(call), (Code::Unavailable, false, retry));
        pair.assert_idle();
    }
}

#[test]
fn a_request_over_a_limit_is_refused_by_its_size_alone() {
    let mut pair = Pair::with(|limits| limits.max_message = 10);
    pair.terms.limits.max_message = 11;
    let call = pair.unary(11);
    pair.up();
    assert_eq!(pair.down(), ["REFUSED"]);
    assert_eq!(
        pair.failure(call),
        (Code::ResourceExhausted, false, Retry::Never)
    );
    pair.assert_idle();
}

#[test]
fn a_go_away_returns_the_calls_that_have_not_left_and_lets_the_others_end() {
    let mut pair = Pair::with(|limits| limits.max_calls = 2);
    let (open, handler) = pair.stream(None);
    let (queued, waiting) = (pair.unary(0), pair.unary(0));
    pair.server.proto.drain();
    assert_eq!(pair.down(), ["GOAWAY"]);
    assert_eq!(pair.client.wake_ups(), ["Unusable"]);
    for call in [queued, waiting] {
        assert_eq!(pair.failure(call), (Code::Unavailable, false, Retry::Safe));
    }
    let late = pair
        .client
        .proto
        .start(&"/t.T/M".into(), None, Record::default(), Instant::now);
    assert!(late.is_none() && !pair.client.proto.has_drained());
    pair.respond(handler, 1);
    pair.down();
    assert!(pair.client.proto.has_drained() && !pair.server.proto.has_drained());
    pair.reply(open);
    pair.assert_idle();
}

#[test]
fn a_lost_connection_closes_a_call_in_every_state_and_says_which_may_have_run() {
    let mut pair = Pair::with(|limits| limits.max_calls = 4);
    let (open, handler) = pair.stream(None);
    let (failed, failed_handler) = pair.stream(None);
    pair.client.proto.abort(failed, Status::aborted(""));
    pair.client.wire.capacity = 2;
    let arriving = pair.unary(20_000);
    assert_eq!(pair.up(), ["CANCEL", "OPEN"]);
    let (queued, waiting) = (pair.unary(0), pair.unary(0));
    pair.client.proto.close(&lost());
    pair.server.proto.close(&lost());

    let (ran, did_not) = (
        (Code::Unavailable, true, Retry::IfIdempotent),
        (Code::Unavailable, false, Retry::Safe),
    );
    let calls = [open, arriving, queued, waiting, failed].map(|call| pair.failure(call));
    assert_eq!(
        calls,
        [
            ran,
            ran,
            did_not,
            did_not,
            (Code::Aborted, true, Retry::Never)
        ]
    );
    assert!(matches!(pair.server.proto.read(handler), Read::End(Err(_))));
    pair.respond(handler, 0);
    pair.server.proto.release(failed_handler);
    assert!(pair.up().is_empty() && pair.down().is_empty());
    pair.assert_idle();
}

#[test]
fn every_call_is_reported_once_with_how_it_ended() {
    let mut pair = Pair::new();
    let ((_, answered), (cancelled, _), _) =
        (pair.stream(None), pair.stream(None), pair.stream(None));
    pair.respond(answered, 0);
    pair.down();
    pair.client.proto.release(cancelled);
    pair.client.proto.close(&lost());
    pair.client.proto.close(&lost());
    let code = |event| match event {
        Event::Report(report) => match *report {
            Report::Ended(_, code) => Some(code),
            _ => None,
        },
        _ => None,
    };
    let codes: Vec<_> = pair.client.events().into_iter().filter_map(code).collect();
    assert_eq!(codes, [Code::Ok, Code::Cancelled, Code::Unavailable]);
}

#[test]
fn a_watched_call_says_when_it_is_forgotten() {
    let mut pair = Pair::new();
    let (_, handler) = pair.stream(None);
    assert!(pair.server.proto.watch(handler));
    pair.respond(handler, 0);
    pair.down();
    assert_eq!(pair.server.wake_ups(), ["Finished"]);
    assert!(!pair.server.proto.watch(handler));
}

#[test]
fn a_users_bytes_and_status_are_dropped_only_with_the_events() {
    let endings: [fn(&mut Pair, Key); 3] = [
        |pair, _| drop(pair.up()),
        |pair, call| pair.client.proto.release(call),
        |pair, _| pair.client.proto.close(&lost()),
    ];
    for end in endings {
        let (mut pair, owner) = (Pair::new(), Arc::<[u8]>::from(vec![0; 20_000]));
        let record = Record::message(&pair.terms, Bytes::from_owner(owner.clone()).into(), None);
        let call = pair.start(record.unwrap(), None);
        end(&mut pair, call);
        let details = Bytes::from_owner(owner.clone());
        pair.client
            .proto
            .abort(call, Status::with_details(Code::Aborted, "", details));
        pair.client.proto.close(&lost());
        pair.client.proto.release(call);
        assert_eq!(Arc::strong_count(&owner), 3);
        pair.client.events();
        assert_eq!(Arc::strong_count(&owner), 1);
    }
}

#[test]
fn frames_that_no_state_allows_end_the_connection() {
    let mut pair = Pair::new();
    let now = pair.now;
    pair.unary(0);
    assert_violation(
        pair.client.read(frame("DATA", 0, b""), now),
        "unknown call 0",
    );
    pair.client.write(now).unwrap();
    let open = pair.client.wire.frames[0].clone();
    pair.up();
    assert_violation(pair.server.read(open.clone(), now), "twice");
    assert_violation(pair.client.read(open, now), "a server opened");
    assert_violation(
        pair.server.read(frame("DATA", 0, b""), now),
        "after the last",
    );
    assert_violation(pair.server.read(frame("MORE", 0, b"x"), now), "more bytes");
    assert_violation(
        pair.server.read(frame("GOAWAY", 0, b""), now),
        "the other side",
    );
    pair.server.read(frame("CANCEL", 0, b""), now).unwrap();
    assert_violation(
        pair.server.read(frame("CANCEL", 0, b""), now),
        "more cancels",
    );
}
