//! Messages that share a transfer, and the window that widens for them.

use super::*;
use crate::{
    memory::BufferPool,
    wire::{
        frame::{RecordHeader, flag},
        fuzzing::{encode_record, offer},
    },
};

const LEN: usize = 10_000;

impl Pair {
    /// A response that has begun: its keys on the client and on the server.
    fn download(&mut self) -> (Key, Key) {
        let (call, handler) = self.stream(None);
        self.server.proto.send(handler, Record::default());
        self.down();
        assert!(matches!(
            self.client.proto.answer(call, Replies::Stream),
            Some(Answer::Stream(_))
        ));
        (call, handler)
    }

    /// Returns whether there is room for another.
    fn send_in_batch(&mut self, handler: Key, len: usize) -> bool {
        let (proto, message) = (&mut self.server.proto, data(len).into());
        let record = match proto.reopen_batch(handler, len) {
            Ok(mut record) => record.append(message).map(|()| record),
            Err(most) => Record::batch(message, most),
        };
        proto.send(handler, record.unwrap())
    }
}

#[test]
fn a_batch_takes_messages_until_it_is_full_or_written_and_keeps_their_order() {
    let mut pair = Pair::new();
    let (call, handler) = pair.download();
    pair.send_in_batch(handler, LEN);
    assert_eq!(pair.down(), ["DATA"]);
    assert_eq!(
        (1..).find(|extra| !pair.send_in_batch(handler, LEN + extra)),
        Some(6)
    );
    pair.send_in_batch(handler, LEN + 7);
    pair.server.proto.send(handler, pair.record(8));
    assert_eq!(pair.down(), ["DATA"; 3]);
    pair.settle();
    for len in (LEN..=LEN + 7).chain([8]) {
        assert_eq!(pair.client.message(call).bytes, data(len));
    }
    assert_eq!(pair.client.proto.counts().attachments, 0);
}

#[test]
fn only_a_reader_that_has_had_to_wait_gets_the_wide_window() {
    for keeps_up in [false, true] {
        let mut pair = Pair::with(|limits| limits.wide_window = 1 << 20);
        let (call, handler) = pair.download();
        for _ in 0..300 {
            pair.send_in_batch(handler, LEN);
        }
        for _ in 0..60 {
            while !matches!(pair.client.proto.read(call), Read::Message(_)) {
                pair.up();
                pair.down();
            }
            if !keeps_up {
                pair.settle();
            }
        }
        pair.settle();
        let unread = pair.client.proto.counts().unread_bytes;
        let lawful = if keeps_up {
            500_000..=1 << 20
        } else {
            1..=128 << 10
        };
        assert!(lawful.contains(&unread), "{unread}");
    }
}

#[test]
fn a_batch_that_is_malformed_or_over_a_limit_fails_its_call_before_any_of_it_is_read() {
    let sized = |len: u32| [&len.to_le_bytes()[..], &[0; 5000]].concat();
    let cases = [
        (sized(5001), Code::Internal),
        ([sized(5000), vec![0; 3]].concat(), Code::Internal),
        (
            [sized(5000), sized(9004), sized(0)].concat(),
            Code::ResourceExhausted,
        ),
        (vec![0; 70_000], Code::ResourceExhausted),
    ];
    for (bytes, code) in cases {
        let mut pair = Pair::with(|limits| limits.max_message = 9000);
        let (call, _) = pair.download();
        let header = RecordHeader {
            flags: flag::OFFERED | flag::BATCH,
            message_offer: Some(offer(1, bytes.len())),
            ..Default::default()
        };
        pair.client
            .read(encode_record(0, None, &header, &[]).into(), pair.now)
            .unwrap();
        let target = crate::memory::Target::from(BufferPool::global().writer(bytes.len()).unwrap());
        let filled = futures::FutureExt::now_or_never(target.copy_from(&Bytes::from(bytes).into()))
            .unwrap()
            .unwrap();
        pair.client.proto.on_received(1, Ok(filled));
        assert!(
            matches!(pair.client.proto.read(call), Read::End(Err(status)) if status.code() == code)
        );
    }
}
