//! Offers of attachments, from their making to their end.

use futures::FutureExt;

use super::*;
use crate::{
    Delivery, ErrorKind, Status,
    memory::{Buffer, Source},
    receipt::Reporter,
    wire::{
        frame::{RecordHeader, flag},
        fuzzing::{encode_record, offer},
    },
};

const LEN: usize = 20_000;

impl Pair {
    fn attachment(&self, data: Bytes, reporter: Option<&Reporter>) -> Record {
        let source = Source::from(data);
        Record::message(&self.terms, Bytes::new().into(), Some((&source, reporter))).unwrap()
    }

    fn attach(&mut self, call: Key, data: Bytes) {
        self.client.proto.send(call, self.attachment(data, None));
    }

    fn ticket(&mut self, handler: Key) -> Ticket {
        match self.server.message(handler).attachment.as_deref() {
            Some(ReceivedAttachment::Offer { ticket, offer, .. }) if offer.size() == LEN => *ticket,
            _ => panic!("the message has no offer"),
        }
    }

    /// An open call with one offer: the client's key, and the server's ticket.
    fn offer(&mut self, timeout: Option<Duration>) -> (Key, Ticket) {
        let (call, handler) = self.stream(timeout);
        self.attach(call, data(LEN));
        assert_eq!(self.up(), ["DATA"]);
        (call, self.ticket(handler))
    }

    fn take(&mut self, ticket: Ticket) {
        let target = vec![Buffer::register(vec![0; LEN])].into();
        assert!(self.server.proto.take_attachment(ticket, Some(target)));
    }

    fn outcome(&mut self, ticket: Ticket, deadline: Option<Instant>) -> Option<Result<(), Code>> {
        let now = self.now;
        let outcome = (self.server.proto).attachment_outcome(ticket, deadline, || now);
        let check = |filled| assert_eq!(Vec::<Buffer>::try_from(filled).unwrap()[0][..], data(LEN));
        outcome.map(|outcome| outcome.map(check).map_err(|status| status.code()))
    }

    fn attachments(&self) -> [usize; 2] {
        [&self.client, &self.server].map(|end| end.proto.counts().attachments)
    }

    fn endings(&mut self) -> [Vec<Ending>; 2] {
        [self.client.endings(), self.server.endings()]
    }
}

#[test]
fn a_small_attachment_travels_with_its_message() {
    let mut pair = Pair::new();
    let (call, handler) = pair.stream(None);
    pair.attach(call, data(16 << 10));
    pair.up();
    let attachment = pair.server.message(handler).attachment;
    assert!(
        matches!(attachment.as_deref(), Some(ReceivedAttachment::Data(it)) if *it == data(16 << 10))
    );
    assert_eq!(pair.attachments(), [0, 0]);
}

#[test]
fn a_large_one_comes_when_it_is_taken_and_then_outlasts_its_connection() {
    let mut pair = Pair::new();
    let (_, ticket) = pair.offer(None);
    assert!(pair.down().is_empty());
    pair.take(ticket);
    assert_eq!(
        (pair.down(), pair.outcome(ticket, None)),
        (vec!["ASK"], None)
    );
    assert_eq!((pair.up(), pair.down()), (vec!["BYTES"], vec!["DONE"]));
    assert_eq!(pair.server.wake_ups(), ["AttachmentSettled"]);
    assert_eq!(pair.client.endings(), [Ending::Completed]);
    pair.server.close(&Error::new(ErrorKind::Closed, ""));
    assert_eq!(pair.outcome(ticket, None), Some(Ok(())));
    pair.server.proto.release_attachment(ticket);
    assert_eq!(pair.attachments(), [0, 0]);
}

#[test]
fn a_copy_is_counted_on_its_side_or_else_refused() {
    let copies = |end: &mut End| {
        end.events()
            .iter()
            .filter(|it| matches!(it, Event::Copied(_)))
            .count()
    };
    let mut pair = Pair::new();
    (pair.client.link.has_no_lane, pair.server.link.has_no_lane) = (true, true);
    let (_, ticket) = pair.offer(None);
    pair.take(ticket);
    pair.settle();
    assert_eq!(pair.outcome(ticket, None), Some(Ok(())));
    assert_eq!((copies(&mut pair.client), copies(&mut pair.server)), (1, 1));

    let mut pair = Pair::build(|options| options.require_zero_copy = true);
    let (call, ticket) = pair.offer(None);
    (pair.client.link.has_no_lane, pair.server.link.has_no_lane) = (true, true);
    pair.take(ticket);
    assert_eq!(pair.down(), ["DECLINE"]);
    assert_eq!(
        pair.outcome(ticket, None),
        Some(Err(Code::FailedPrecondition))
    );
    pair.attach(call, data(LEN));
    assert_eq!(pair.up(), ["CANCEL"]);
    assert_eq!(pair.failure(call).0, Code::FailedPrecondition);
}

#[test]
fn an_offer_that_nobody_takes_is_declined() {
    let mut pair = Pair::new();
    let (_, ticket) = pair.offer(None);
    pair.server.proto.release_attachment(ticket);
    assert_eq!(pair.down(), ["DECLINE"]);
    assert_eq!(
        (pair.attachments(), pair.endings()),
        ([0, 0], [vec![Ending::Declined], vec![Ending::Declined]])
    );
}

#[test]
fn a_caller_that_gives_up_withdraws_its_offer() {
    let mut pair = Pair::new();
    let (call, ticket) = pair.offer(None);
    pair.take(ticket);
    pair.client.proto.release(call);
    assert_eq!(pair.down(), ["ASK"]);
    pair.settle();
    pair.server.proto.release_attachment(ticket);
    assert_eq!(pair.attachments(), [0, 0]);

    let (call, ticket) = pair.offer(None);
    pair.endings();
    pair.client.proto.abort(call, Status::aborted(""));
    assert_eq!(
        (pair.up(), pair.down()),
        (vec!["CANCEL", "WITHDRAW"], vec!["DECLINE"])
    );
    assert_eq!(pair.outcome(ticket, None), Some(Err(Code::Cancelled)));
    assert_eq!(
        (pair.attachments(), pair.endings()),
        ([0, 0], [vec![Ending::Withdrawn], vec![Ending::Withdrawn]])
    );
}

#[test]
fn an_attachment_that_was_never_offered_goes_with_its_call() {
    let mut pair = Pair::new();
    let (call, handler) = pair.stream(None);
    pair.client.link.is_registering = true;
    pair.attach(call, data(LEN));
    assert!(
        pair.up().is_empty(),
        "it was offered before it was prepared"
    );
    pair.client.proto.release(call);
    pair.client.link.is_registering = false;
    assert_eq!(pair.up(), ["CANCEL"]);
    pair.server.proto.release(handler);
    pair.down();
    pair.assert_idle();
}

#[test]
fn an_offer_that_arrives_for_a_failed_call_is_declined_unseen() {
    let mut pair = Pair::new();
    let (call, handler) = pair.stream(None);
    pair.server.proto.abort(handler, Status::aborted(""));
    pair.attach(call, data(LEN));
    assert_eq!((pair.up(), pair.down()), (vec!["DATA"], vec!["DECLINE"]));
    assert_eq!(pair.attachments(), [0, 0]);
}

#[test]
fn an_offer_lapses_at_its_calls_deadline_on_both_sides() {
    let mut pair = Pair::new();
    let deadline = Some(pair.now + SECOND);
    let (_, ticket) = pair.offer(Some(SECOND));
    pair.advance(SECOND);
    assert_eq!(
        pair.outcome(ticket, deadline),
        Some(Err(Code::DeadlineExceeded))
    );
    assert_eq!(
        (pair.up(), pair.down()),
        (vec!["CANCEL", "WITHDRAW"], vec!["DECLINE"])
    );
    assert_eq!(
        (pair.attachments(), pair.endings()),
        ([0, 0], [vec![Ending::TimedOut], vec![Ending::TimedOut]])
    );
}

#[test]
fn an_offer_with_no_deadline_lapses_soon_after_the_offer_timeout() {
    let mut pair = Pair::build(|options| options.offer_timeout = 80 * SECOND);
    pair.offer(None);
    pair.advance(9 * SECOND);
    let (_, second) = pair.offer(None);
    for _ in 0..80 {
        pair.advance(SECOND);
        pair.settle();
    }
    assert_eq!(pair.outcome(second, None), None);
    pair.advance(10 * SECOND);
    pair.settle();
    assert_eq!(pair.outcome(second, None), Some(Err(Code::Cancelled)));
    assert_eq!(
        (pair.attachments(), pair.client.endings()),
        ([0, 0], vec![Ending::TimedOut; 2])
    );
}

#[test]
fn a_calls_seventeenth_offer_waits_for_an_answer_to_another() {
    let mut pair = Pair::new();
    let (call, handler) = pair.stream(None);
    for _ in 0..18 {
        pair.attach(call, data(LEN));
    }
    assert_eq!(pair.up().len(), 16);
    let ticket = pair.ticket(handler);
    pair.server.proto.release_attachment(ticket);
    pair.down();
    assert_eq!(pair.up().len(), 1);
}

#[test]
fn a_call_behind_the_connections_limit_on_offers_fails_unless_some_are_taken() {
    const FULL: usize = offers::MAX_OFFERS / 16;
    let mut pair = Pair::with(|limits| limits.max_calls = FULL + 2);
    let calls: Vec<_> = (0..FULL + 2).map(|_| pair.stream(None)).collect();
    let data = data(LEN);
    for (index, (call, _)) in calls.iter().enumerate() {
        for _ in 0..if index < FULL { 16 } else { 1 } {
            pair.attach(*call, data.clone());
        }
        pair.up();
    }
    pair.advance(29 * SECOND);
    let ticket = pair.ticket(calls[0].1);
    pair.server.proto.release_attachment(ticket);
    pair.down();
    assert_eq!(pair.up(), ["DATA"]);
    pair.advance(SECOND);
    assert!(!pair.client.proto.is_over(calls[FULL + 1].0));
    pair.advance(30 * SECOND);
    let failure = (Code::ResourceExhausted, true, Retry::Never);
    assert_eq!(pair.failure(calls[FULL + 1].0), failure);
    assert!(!pair.client.proto.is_over(calls[FULL].0));
}

#[test]
fn a_destination_follows_its_request_and_serves_the_first_attachment_of_the_response() {
    let mut pair = Pair::new();
    let call = pair.unary(0);
    let target = vec![Buffer::register(vec![0; LEN])].into();
    let tag = pair.client.proto.expect(Some(call), target);
    assert_eq!(pair.up(), ["OPEN", "DESTINATION"]);
    let handler = pair.accept();
    for _ in 0..2 {
        let record = pair.attachment(data(LEN), None);
        pair.server.proto.send(handler, record);
    }
    assert_eq!(
        (pair.down(), &pair.server.link.tags[..]),
        (vec!["DATA"; 2], &[tag][..])
    );
    assert_violation(
        pair.client.read(frame("DESTINATION", 0, &[0; 4]), pair.now),
        "only the other side",
    );
}

#[test]
fn one_id_on_offer_twice_ends_the_connection() {
    let mut pair = Pair::new();
    pair.offer(None);
    let header = RecordHeader {
        flags: flag::MESSAGE | flag::ATTACHMENT,
        attachment_offer: Some(offer(1, LEN)),
        ..Default::default()
    };
    let again = encode_record(0, None, &header, &[]).into();
    assert_violation(pair.server.read(again, pair.now), "one id twice");
}

#[test]
fn a_receipt_says_what_became_of_the_bytes() {
    type Fate = fn(&mut Pair, Key, Ticket);
    let fates: [(Fate, _); 5] = [
        (|_, _, _| {}, Delivery::Taken),
        (
            |pair, _, ticket| pair.server.proto.release_attachment(ticket),
            Delivery::Refused,
        ),
        (
            |pair, _, _| pair.client.close(&Error::new(ErrorKind::Closed, "")),
            Delivery::Lost,
        ),
        (
            |pair, call, _| {
                pair.client.wire.frames.clear();
                pair.client.proto.release(call);
            },
            Delivery::Lost,
        ),
        // The last bytes cross the WITHDRAW.
        (
            |pair, call, _| pair.client.proto.release(call),
            Delivery::Taken,
        ),
    ];
    for (fate, expected) in fates {
        let mut pair = Pair::new();
        let ((call, handler), reporter) = (pair.stream(None), Reporter::default());
        let (record, mut receipt) = (
            pair.attachment(data(LEN), Some(&reporter)),
            reporter.receipt(),
        );
        drop(reporter);
        pair.client.proto.send(call, record);
        pair.up();
        let ticket = pair.ticket(handler);
        let mut delivery = |pair: &mut Pair| {
            pair.client.wake_ups();
            (&mut receipt).now_or_never()
        };
        pair.take(ticket);
        assert_eq!((pair.down(), delivery(&mut pair)), (vec!["ASK"], None));
        fate(&mut pair, call, ticket);
        if pair.attachments()[0] > 0 {
            pair.server.write(pair.now).unwrap();
            pair.settle();
        }
        assert_eq!(
            (delivery(&mut pair), pair.attachments()[0]),
            (Some(expected), 0)
        );
    }
}

#[test]
fn an_offer_id_that_is_used_again_gives_nothing_to_its_first_holder() {
    let mut pair = Pair::new();
    let (_, first) = pair.offer(None);
    pair.server.proto.on_withdrawn(1, 0);
    let (_, handler) = pair.stream(None);
    let header = RecordHeader {
        flags: flag::MESSAGE | flag::ATTACHMENT,
        attachment_offer: Some(offer(1, LEN)),
        ..Default::default()
    };
    pair.server
        .read(encode_record(1, None, &header, &[]).into(), pair.now)
        .unwrap();
    let second = pair.ticket(handler);
    assert!(
        !pair
            .server
            .proto
            .take_attachment(first, Some(Vec::new().into()))
    );
    pair.server.proto.release_attachment(first);
    assert_eq!(pair.outcome(first, None), Some(Err(Code::Cancelled)));
    pair.take(second);
}
