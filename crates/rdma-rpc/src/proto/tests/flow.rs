//! Windows, grants, the backlog and whose turn it is.

use super::*;

const WINDOW: usize = 64 << 10;

fn narrow() -> Pair {
    Pair::with(|limits| (limits.window, limits.wide_window) = (WINDOW, WINDOW))
}

#[test]
fn a_sender_stops_at_the_window_and_goes_on_when_half_of_it_is_read() {
    let mut pair = narrow();
    let (call, handler) = pair.stream(None);
    // With its overhead, each takes a sixteenth of the window.
    for _ in 0..30 {
        pair.client.proto.send(call, pair.record(WINDOW / 16 - 64));
    }
    assert_eq!(pair.up().len(), 16);
    for _ in 0..7 {
        pair.server.message(handler);
    }
    assert!(pair.down().is_empty() && pair.up().is_empty());
    pair.server.message(handler);
    assert_eq!(pair.down(), ["WINDOW"]);
    assert_eq!(pair.up().len(), 8);
}

#[test]
fn empty_messages_fill_the_window_too() {
    let mut pair = narrow();
    let (call, _) = pair.stream(None);
    for _ in 0..2000 {
        pair.client.proto.send(call, pair.record(0));
    }
    assert_eq!(pair.up().len(), WINDOW / 64);
}

#[test]
fn a_message_over_half_the_window_waits_for_its_reader() {
    let mut pair = narrow();
    let (call, handler) = pair.stream(None);
    let largest = WINDOW / 2;
    pair.client.proto.send(call, pair.record(largest));
    pair.client.proto.send(call, pair.record(largest + 1));
    pair.settle();
    assert!(!pair.server.message(handler).was_granted());
    assert!(matches!(pair.server.proto.read(handler), Read::Ungranted(len) if len == largest + 1));
    assert_eq!(pair.down(), ["WINDOW"]);

    assert!(pair.server.proto.grant(handler) && !pair.server.proto.grant(handler));
    assert!(matches!(pair.server.proto.read(handler), Read::Arriving));
    assert_eq!(pair.down(), ["ASK"]);
    pair.up();
    let message = pair.server.message(handler);
    assert!(message.was_granted() && message.bytes == data(largest + 1));
    assert!(matches!(pair.server.proto.read(handler), Read::Nothing));
}

#[test]
fn a_source_is_held_up_at_the_backlog_until_half_of_it_has_gone() {
    let mut pair = Pair::new();
    let (call, _) = pair.stream(None);
    let queued = (1..).find(|_| !pair.client.proto.send(call, pair.record(4000)));
    assert_eq!(queued, Some(9));
    assert_eq!(pair.client.proto.check_send(call, Wanted::Room), None);
    pair.client.wire.capacity = 4;
    pair.up();
    assert!(pair.client.wake_ups().is_empty());
    pair.up();
    assert_eq!(pair.client.wake_ups(), ["Writable"]);
    assert_eq!(pair.client.proto.check_send(call, Wanted::Room), Some(true));
}

#[test]
fn small_calls_overtake_a_large_one_but_cannot_starve_it() {
    let mut pair = Pair::new();
    pair.unary(20_000);
    for _ in 0..100 {
        pair.unary(0);
    }
    let frames = pair.up();
    let chunks = frames
        .iter()
        .enumerate()
        .filter(|(_, kind)| **kind == "MORE");
    assert_eq!(chunks.map(|(at, _)| at).collect::<Vec<_>>(), [64, 102]);
    let last = pair.server.new_calls.pop_back().unwrap();
    assert_eq!(last.whole.unwrap().bytes, data(20_000));
}

#[test]
fn every_size_round_the_largest_frame_arrives_whole_through_a_full_link() {
    let mut pair = Pair::new();
    pair.client.wire.capacity = 1;
    for len in MAX_FRAME - 320..MAX_FRAME + 20 {
        pair.unary(len);
        while !pair.up().is_empty() {}
        let incoming = pair.server.new_calls.pop_front().unwrap();
        assert_eq!(incoming.whole.unwrap().bytes, data(len));
    }
}

#[test]
fn a_peer_that_ignores_flow_control_ends_the_connection() {
    let mut pair = narrow();
    let ((call, _), now) = (pair.stream(None), pair.now);
    let window = frame("WINDOW", 0, &1_u32.to_le_bytes());
    assert_violation(pair.client.read(window, now), "more window than was used");
    pair.client.proto.send(call, pair.record(WINDOW / 16 - 64));
    pair.client.write(now).unwrap();
    let sixteenth = pair.client.wire.frames[0].clone();
    for _ in 0..16 {
        pair.server.read(sixteenth.clone(), now).unwrap();
    }
    assert_violation(pair.server.read(sixteenth, now), "beyond its window");
}
