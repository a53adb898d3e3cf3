//! The rendezvous. Each test plays both links.

use rdma_transport::link::CopyReason;

use super::*;
use crate::{
    Delivery, ErrorKind, Receipt, Status, copies::Copied, memory::Buffer, receipt::Reporter,
    wire::frame::flag,
};

const LEN: usize = 20_000;

impl Pair {
    fn attach(&mut self, call: Key, segments: &[Bytes]) {
        let record = Record::message(&self.terms, Bytes::new().into(), Some(segments));
        self.client.proto.send(call, record.unwrap());
    }

    /// Answers every PrepareSend, until the client has nothing more to write.
    fn prepare(&mut self, in_place: bool) -> Vec<&'static str> {
        let mut frames = self.up();
        while self.client.prepare(in_place) {
            frames.extend(self.up());
        }
        frames
    }

    fn ticket(&mut self, handler: Key) -> Ticket {
        match self.server.message(handler).attachment.as_deref() {
            Some(ReceivedAttachment::Offer {
                ticket, len: LEN, ..
            }) => *ticket,
            _ => panic!("the message has no offer"),
        }
    }

    /// An open call with the offer 1, in two segments: the client's key, and the server's ticket.
    fn offer(&mut self, in_place: bool, timeout: Option<Duration>) -> (Key, Ticket) {
        let (call, handler) = self.stream(timeout);
        self.attach(call, &[data(LEN).slice(..5000), data(LEN).slice(5000..)]);
        assert!(
            self.up().is_empty(),
            "it was offered before it was prepared"
        );
        assert_eq!(self.prepare(in_place), ["DATA"]);
        (call, self.ticket(handler))
    }

    fn take(&mut self, ticket: Ticket) -> crate::memory::Returned {
        let mut buffer = Buffer::register(vec![0; LEN]);
        let returned = buffer.on_return();
        let buffers = vec![buffer.split_to(7), buffer];
        self.server
            .proto
            .take_attachment(ticket, Destination::new(buffers));
        returned
    }

    fn outcome(&mut self, ticket: Ticket, deadline: Option<Instant>) -> Option<Result<(), Code>> {
        let now = self.now;
        let outcome = self
            .server
            .proto
            .attachment_outcome(ticket, deadline, || now);
        outcome.map(|outcome| outcome.map(drop).map_err(|status| status.code()))
    }

    fn attachments(&self) -> [usize; 2] {
        [&self.client, &self.server].map(|end| end.proto.counts().attachments)
    }
}

#[test]
fn a_small_attachment_travels_with_its_message() {
    let mut pair = Pair::new();
    let (call, handler) = pair.stream(None);
    pair.attach(call, &[data(16 << 10)]);
    pair.up();
    let attachment = pair.server.message(handler).attachment;
    assert!(
        matches!(attachment.as_deref(), Some(ReceivedAttachment::Data(it)) if *it == data(16 << 10))
    );
    assert!(pair.client.commands().is_empty());
}

#[test]
fn in_place_each_posted_receive_becomes_a_piece_in_order() {
    let mut pair = Pair::new();
    let (_, ticket) = pair.offer(true, None);
    drop(pair.take(ticket));
    let commands = pair.server.commands();
    assert!(
        matches!(&commands[..], [BulkCommand::ReceiveInto(id, sizes, _)]
        if *id == ticket.0 && sizes == &[5000, 15_000])
    );
    for len in [7, 4993, 15_000] {
        pair.server.proto.on_posted(ticket.0, len);
    }
    assert_eq!(pair.down(), ["READY"; 3]);
    use BulkCommand::SendPiece;
    let commands = pair.client.commands();
    assert!(matches!(
        commands[..],
        [SendPiece(1, 7), SendPiece(1, 4993), SendPiece(1, 15_000)]
    ));
    assert_eq!(
        (pair.attachments(), pair.outcome(ticket, None)),
        ([0, 1], None)
    );

    pair.server.proto.on_received(ticket.0, None);
    assert_eq!(pair.server.wake_ups(), ["AttachmentSettled"]);
    pair.server.proto.close(&Error::new(ErrorKind::Closed, ""));
    assert_eq!(pair.outcome(ticket, None), Some(Ok(())));
    pair.server.proto.release_attachment(ticket);
    assert_eq!(pair.attachments(), [0, 0]);
}

#[test]
fn if_either_side_cannot_move_it_in_place_it_is_pulled_in_chunks() {
    for sender_can in [false, true] {
        let mut pair = Pair::new();
        let (_, ticket) = pair.offer(sender_can, None);
        let returned = pair.take(ticket);
        for command in pair.server.commands() {
            let BulkCommand::ReceiveInto(id, _, buffers) = command else {
                panic!("an unexpected command");
            };
            pair.server
                .proto
                .on_not_in_place(id, buffers, CopyReason::NoQueuePair);
        }
        assert_eq!(pair.down(), ["PULL"]);
        let cancels = matches!(pair.client.commands()[..], [BulkCommand::CancelSend(1)]);
        assert_eq!(cancels, sender_can);
        assert_eq!(pair.up(), ["CHUNK"; 3]);
        assert_eq!(pair.outcome(ticket, None), Some(Ok(())));
        pair.server.events();
        assert_eq!(
            futures::FutureExt::now_or_never(returned).unwrap()[..],
            data(LEN)
        );
    }
}

#[test]
fn an_offer_that_nobody_takes_is_declined() {
    let mut pair = Pair::new();
    let (_, ticket) = pair.offer(true, None);
    pair.server.proto.release_attachment(ticket);
    assert_eq!(pair.down(), ["DECLINE"]);
    assert!(matches!(
        pair.client.commands()[..],
        [BulkCommand::CancelSend(1)]
    ));
    assert_eq!(pair.attachments(), [0, 0]);
}

#[test]
fn a_withdrawn_offer_is_kept_for_a_ready_that_crosses_the_withdrawal() {
    let mut pair = Pair::new();
    let (call, ticket) = pair.offer(true, None);
    drop((pair.take(ticket), pair.server.commands()));
    pair.server.proto.on_posted(ticket.0, 7);
    pair.client.proto.release(call);
    assert_eq!(pair.up(), ["WITHDRAW", "CANCEL"]);
    assert_eq!(pair.outcome(ticket, None), Some(Err(Code::Cancelled)));
    assert!(matches!(
        pair.server.commands()[..],
        [BulkCommand::CancelReceive(_)]
    ));

    // The link had posted one more before it heard of the cancel.
    pair.server.proto.on_posted(ticket.0, 4993);
    assert_eq!(pair.down(), ["READY", "READY"]);
    use BulkCommand::SendPiece;
    assert!(matches!(
        pair.client.commands()[..],
        [SendPiece(1, 7), SendPiece(1, 4993)]
    ));
    pair.server.proto.on_receive_cancelled(ticket.0);
    assert_eq!(pair.down(), ["DECLINE"]);
    assert_eq!(pair.attachments(), [0, 0]);
}

#[test]
fn a_withdrawn_offer_sends_no_more_chunks() {
    let mut pair = Pair::new();
    let (call, ticket) = pair.offer(false, None);
    drop(pair.take(ticket));
    pair.down();
    pair.client.wire.capacity = 1;
    assert_eq!(pair.up(), ["CHUNK"]);
    pair.client.wire.capacity = 9;
    pair.client.proto.abort(call, Status::aborted(""));
    assert_eq!(pair.up(), ["WITHDRAW", "CANCEL"]);
    assert_eq!(pair.down(), ["DECLINE"]);
    assert_eq!(pair.attachments(), [0, 0]);
}

#[test]
fn an_attachment_that_was_never_offered_goes_with_its_call() {
    let mut pair = Pair::new();
    let (call, _) = pair.stream(None);
    pair.attach(call, &[data(LEN)]);
    pair.up();
    pair.client.proto.release(call);
    let commands = pair.client.commands();
    assert!(matches!(
        commands[..],
        [BulkCommand::PrepareSend(1, _), BulkCommand::CancelSend(1)]
    ));
    pair.client.proto.on_send_prepared(1, &[LEN], None);
    assert_eq!((pair.up(), pair.attachments()), (vec!["CANCEL"], [0, 0]));
}

#[test]
fn an_offer_that_arrives_for_a_failed_call_is_declined_unseen() {
    let mut pair = Pair::new();
    let (call, handler) = pair.stream(None);
    pair.server.proto.abort(handler, Status::aborted(""));
    pair.attach(call, &[data(LEN)]);
    pair.prepare(true);
    assert_eq!(pair.down(), ["DECLINE"]);
    assert_eq!(pair.attachments(), [0, 0]);
}

#[test]
fn an_offer_lapses_at_its_calls_deadline_on_both_sides() {
    let mut pair = Pair::new();
    let deadline = Some(pair.now + SECOND);
    let (_, ticket) = pair.offer(true, Some(SECOND));
    pair.advance(SECOND);
    assert_eq!(
        pair.outcome(ticket, deadline),
        Some(Err(Code::DeadlineExceeded))
    );
    assert_eq!(
        (pair.up(), pair.down()),
        (vec!["WITHDRAW", "CANCEL"], vec!["DECLINE"])
    );
    assert_eq!(pair.attachments(), [0, 0]);
}

#[test]
fn a_calls_seventeenth_offer_waits_for_an_answer_to_another() {
    let mut pair = Pair::new();
    let (call, handler) = pair.stream(None);
    for _ in 0..18 {
        pair.attach(call, &[data(LEN)]);
    }
    assert_eq!(pair.prepare(true).len(), 16);
    let ticket = pair.ticket(handler);
    pair.server.proto.release_attachment(ticket);
    pair.down();
    assert_eq!(pair.prepare(true).len(), 1);
}

#[test]
fn more_segments_than_an_offer_may_list_are_pulled() {
    for (segments, is_listed) in [(1 << 17, true), ((1 << 17) + 1, false)] {
        let mut pair = Pair::new();
        let (call, handler) = pair.stream(None);
        pair.attach(call, &vec![data(20); segments]);
        pair.prepare(true);
        let is_counted = |event: &Event| matches!(event, Event::Copied(_));
        assert_eq!(pair.client.events().iter().any(is_counted), !is_listed);
        let attachment = pair.server.message(handler).attachment;
        let Some(&ReceivedAttachment::Offer { ticket, len, .. }) = attachment.as_deref() else {
            panic!("the message has no offer");
        };
        let buffers = vec![Buffer::register(vec![0; len])];
        pair.server
            .proto
            .take_attachment(ticket, Destination::new(buffers));
        match &pair.server.commands()[..] {
            [BulkCommand::ReceiveInto(_, sizes, _)] => {
                assert!(is_listed && *sizes == vec![20; segments])
            }
            _ => assert!(!is_listed && pair.down() == ["PULL"]),
        }
    }
}

#[test]
fn the_lists_of_untaken_offers_are_bounded_together() {
    let mut pair = Pair::new();
    let (call, handler) = pair.stream(None);
    let pages = vec![data(1); 1 << 17];
    (0..9).for_each(|_| pair.attach(call, &pages));
    pair.prepare(true);
    let is_copied = |event: &&Event| matches!(event, Event::Copied(Copied::TooManySegments));
    assert_eq!(pair.client.events().iter().filter(is_copied).count(), 1);
    assert_eq!(pair.server.proto.counts().attachments, 9);

    let header = crate::wire::frame::RecordHeader {
        flags: flag::MESSAGE | flag::ATTACHMENT,
        attachment: 2000,
        offer: 99,
        segments: 2000,
        ..Default::default()
    };
    let mut one_more = vec![0; header.prefix_len(None)];
    header.encode(0, None, &mut &mut one_more[..]);
    pair.server.message(handler);
    assert_violation(
        pair.server.read(one_more.into(), pair.now),
        "too many segments",
    );
}

#[test]
fn a_call_behind_the_connections_limit_on_offers_fails_unless_some_are_taken() {
    const FULL: usize = attachment::MAX_OFFERS / 16;
    let mut pair = Pair::with(|limits| limits.max_calls = FULL + 2);
    let calls: Vec<_> = (0..FULL + 2).map(|_| pair.stream(None)).collect();
    let segments = [data(LEN)];
    for (index, (call, _)) in calls.iter().enumerate() {
        for _ in 0..if index < FULL { 16 } else { 1 } {
            pair.attach(*call, &segments);
        }
        pair.prepare(true);
    }
    pair.advance(29 * SECOND);
    let ticket = pair.ticket(calls[0].1);
    pair.server.proto.release_attachment(ticket);
    pair.down();
    assert_eq!(pair.prepare(true), ["DATA"]);
    pair.advance(SECOND);
    assert!(!pair.client.proto.is_over(calls[FULL + 1].0));
    pair.advance(30 * SECOND);
    let failure = (Code::ResourceExhausted, true, Retry::Never);
    assert_eq!(pair.failure(calls[FULL + 1].0), failure);
    assert!(!pair.client.proto.is_over(calls[FULL].0));
}

#[test]
fn answers_that_do_not_fit_the_offer_end_the_connection() {
    let mut pair = Pair::new();
    let (_, now) = (pair.offer(true, None), pair.now);
    let ready = |id, len: usize| frame("READY", id, &(len as u32).to_le_bytes());
    for unlawful in [ready(1, 0), ready(1, LEN + 1), ready(2, 1)] {
        assert_violation(pair.client.read(unlawful, now), "does not have");
    }
    assert_violation(
        pair.server.read(frame("CHUNK", 1, b"x"), now),
        "not asked for",
    );
    pair.client.read(frame("PULL", 1, b""), now).unwrap();
    assert_violation(
        pair.client.read(frame("PULL", 1, b""), now),
        "unknown offer",
    );
    assert_violation(pair.client.read(ready(1, 1), now), "does not have");
}

impl Pair {
    /// As `offer`, in one segment and with a receipt.
    fn offer_with_receipt(&mut self) -> (Key, Ticket, Receipt) {
        let (call, handler) = self.stream(None);
        let mut record =
            Record::message(&self.terms, Bytes::new().into(), Some(&[data(LEN)])).unwrap();
        let reporter = Reporter::default();
        let receipt = reporter.receipt();
        record.ask_for_receipt(reporter);
        self.client.proto.send(call, record);
        self.prepare(true);
        (call, self.ticket(handler), receipt)
    }
}

#[test]
fn a_receipt_waits_past_the_last_ready_for_what_became_of_the_pieces() {
    type Ending = fn(&mut Pair, Key, Ticket);
    let endings: [(Ending, _); 5] = [
        (
            |pair, _, ticket| pair.server.proto.on_received(ticket.0, None),
            Delivery::Taken,
        ),
        (
            |pair, _, ticket| pair.server.proto.on_receive_cancelled(ticket.0),
            Delivery::Refused,
        ),
        (
            |pair, _, _| pair.client.proto.close(&Error::new(ErrorKind::Closed, "")),
            Delivery::Lost,
        ),
        (
            |pair, call, ticket| {
                pair.client.proto.release(call);
                pair.up();
                pair.server.proto.on_receive_cancelled(ticket.0);
            },
            Delivery::Lost,
        ),
        // The last piece crosses the WITHDRAW.
        (
            |pair, call, ticket| {
                pair.client.proto.release(call);
                pair.server.proto.on_received(ticket.0, None);
                pair.up();
            },
            Delivery::Taken,
        ),
    ];
    for (ending, expected) in endings {
        let mut pair = Pair::new();
        let (call, ticket, mut receipt) = pair.offer_with_receipt();
        let mut delivery = |pair: &mut Pair| {
            pair.client.wake_ups();
            futures::FutureExt::now_or_never(&mut receipt)
        };
        drop(pair.take(ticket));
        pair.server.proto.on_posted(ticket.0, LEN);
        assert_eq!((pair.down(), delivery(&mut pair)), (vec!["READY"], None));
        ending(&mut pair, call, ticket);
        pair.down();
        assert_eq!(
            (delivery(&mut pair), pair.attachments()[0]),
            (Some(expected), 0)
        );
    }
}

#[test]
fn a_receipt_for_what_was_not_sent_ends_the_connection() {
    let mut pair = Pair::new();
    let _receipt = pair.offer_with_receipt();
    assert_violation(
        pair.client.read(frame("TAKEN", 1, b""), pair.now),
        "awaits no receipt",
    );
}
