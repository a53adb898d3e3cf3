//! Deadlines, and calls that never finish arriving.

use super::*;

const NANOSECOND: Duration = Duration::from_nanos(1);

#[test]
fn a_deadline_ends_a_call_on_both_sides_and_not_before_its_time() {
    let mut pair = Pair::new();
    let (call, handler) = pair.stream(Some(SECOND));
    assert_eq!(pair.client.proto.next_timeout(), Some(pair.now + SECOND));
    assert_eq!(pair.server.proto.next_timeout(), Some(pair.now + SECOND));
    pair.advance(SECOND - NANOSECOND);
    assert!(
        pair.client.proto.answer(call, Replies::One).is_none()
            && !pair.server.proto.is_over(handler)
    );
    pair.advance(NANOSECOND);
    assert_eq!(pair.client.wake_ups(), ["Readable"]);
    assert_eq!(
        pair.failure(call),
        (Code::DeadlineExceeded, true, Retry::Never)
    );
    assert!(pair.server.proto.is_over(handler));
    pair.server.proto.release(handler);
    assert_eq!((pair.up(), pair.down()), (vec!["CANCEL"], vec!["RESET"]));
    pair.assert_idle();
}

#[test]
fn a_call_that_expires_before_it_leaves_is_never_sent() {
    for timer_fires_first in [true, false] {
        let mut pair = Pair::with(|limits| limits.max_calls = 1);
        let calls = [(); 2].map(|()| pair.start(Record::default(), Some(SECOND)));
        match timer_fires_first {
            true => pair.advance(SECOND),
            false => pair.now += SECOND,
        }
        assert!(pair.up().is_empty());
        for call in calls {
            assert_eq!(
                pair.failure(call),
                (Code::DeadlineExceeded, false, Retry::Never)
            );
        }
        pair.assert_idle();
    }
}

#[test]
fn a_deadline_does_nothing_once_its_call_has_ended() {
    let mut pair = Pair::new();
    let (call, handler) = pair.stream(Some(SECOND));
    pair.respond(handler, 0);
    pair.down();
    pair.advance(SECOND);
    assert_eq!((pair.up(), pair.down()), (vec![], vec![]));
    pair.reply(call);
    let timeouts = [&pair.client, &pair.server].map(|end| end.proto.next_timeout());
    assert_eq!(timeouts, [None, None]);
}

#[test]
fn a_server_can_shorten_a_deadline_but_not_extend_it() {
    let mut pair = Pair::new();
    let ((call, handler), now) = (pair.stream(Some(5 * SECOND)), pair.now);
    for (wanted, kept) in [(9, 5), (2, 2), (3, 2)] {
        pair.server
            .proto
            .tighten_deadline(handler, now + wanted * SECOND, now);
        assert_eq!(pair.server.proto.next_timeout(), Some(now + kept * SECOND));
    }
    pair.advance(2 * SECOND);
    pair.server.proto.release(handler);
    assert_eq!(pair.down(), ["RESET"]);
    assert_eq!(
        pair.failure(call),
        (Code::DeadlineExceeded, true, Retry::Never)
    );
    pair.advance(3 * SECOND);
    assert_eq!(pair.server.proto.next_timeout(), None);
}

#[test]
fn a_first_record_may_be_slow_but_may_not_stop() {
    let mut pair = Pair::new();
    pair.client.wire.capacity = 1;
    let call = pair.unary(60_000);
    for _ in 0..5 {
        assert_eq!(pair.up().len(), 1);
        pair.advance(30 * SECOND);
        assert!(pair.down().is_empty());
    }
    pair.advance(30 * SECOND);
    assert_eq!(pair.down(), ["REFUSED"]);
    assert_eq!(
        pair.failure(call),
        (Code::DeadlineExceeded, false, Retry::Never)
    );
    assert_eq!(pair.server.proto.next_timeout(), None);
    pair.assert_idle();
}

#[test]
fn a_first_record_that_trickles_counts_as_stopped() {
    let mut pair = Pair::new();
    pair.client.wire.capacity = 1;
    pair.unary(60_000);
    pair.up();
    for _ in 0..2 {
        pair.server
            .read(frame("MORE", 0, &[0; 4095]), pair.now)
            .unwrap();
        pair.advance(30 * SECOND);
    }
    assert_eq!(pair.down(), ["REFUSED"]);
}
