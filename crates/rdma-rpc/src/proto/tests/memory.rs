//! What a server's memory budget does to calls.

use super::*;

#[test]
fn a_paused_stream_is_asked_for_only_once_its_reader_has_run_dry() {
    let mut pair = Pair::new();
    let (call, handler) = pair.stream(None);
    let record = pair.record(10);
    pair.server.proto.send(handler, record);
    pair.server.proto.pause(handler);
    assert_eq!(pair.server.proto.check_send(handler, Wanted::Asked), None);
    assert_eq!(pair.down(), ["PAUSED", "DATA"]);
    pair.client.message(call);
    assert!(pair.up().is_empty());

    for _ in 0..2 {
        assert!(matches!(
            pair.client.proto.read_plain(call),
            Plain::Other | Plain::Nothing
        ));
        assert!(matches!(pair.client.proto.read(call), Read::Nothing));
    }
    assert_eq!(pair.up(), ["WANT"]);
    assert_eq!(pair.server.wake_ups(), ["Writable"]);
    let asked = [(); 2].map(|()| pair.server.proto.check_send(handler, Wanted::Asked));
    assert_eq!(asked, [Some(true), None]);
}

#[test]
fn a_reader_that_waits_already_is_woken_to_ask() {
    let mut pair = Pair::new();
    let (call, handler) = pair.stream(None);
    assert!(pair.client.proto.answer(call, Replies::One).is_none());
    pair.server.proto.pause(handler);
    pair.down();
    assert_eq!(pair.client.wake_ups(), ["Readable"]);
    assert!(pair.client.proto.answer(call, Replies::One).is_none());
    assert_eq!(pair.up(), ["WANT"]);
}

#[test]
fn calls_wait_for_an_id_while_any_is_given_back_or_until_their_own_deadline() {
    let mut pair = Pair::with(|limits| limits.max_calls = 1);
    let [_, _, third] = [(); 3].map(|()| pair.unary(1));
    let patient = pair.start(pair.last_record(1), Some(100 * SECOND));
    pair.up();
    pair.advance(29 * SECOND);
    let first = pair.accept();
    pair.respond(first, 1);
    pair.settle();
    pair.advance(SECOND);
    assert!(!pair.client.proto.is_over(third));
    pair.advance(30 * SECOND);
    assert_eq!(
        pair.failure(third),
        (Code::ResourceExhausted, false, Retry::Never)
    );
    assert!(!pair.client.proto.is_over(patient));
    pair.advance(40 * SECOND);
    assert_eq!(
        pair.failure(patient),
        (Code::DeadlineExceeded, false, Retry::Never)
    );
}
