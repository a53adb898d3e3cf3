//! What callers and handlers do, within the rules that [`conn`](crate::conn) keeps.

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::Script;
use crate::{
    Code, Status,
    memory::{Buffer, Source},
    method::Replies,
    proto::{
        Answer, IncomingCall, Key, Message, Plain, Protocol, Read, ReceivedAttachment, Record,
        Terms, Ticket, Wanted,
        stepped::{End, Wire},
    },
    receipt::Reporter,
    wire::brief::Brief,
};

pub(super) const LARGEST: usize = 100_000;
/// On both sides of a frame, half a window, and the size from which a message is offered.
const MESSAGES: [usize; 8] = [0, 10, 10, 7990, 20_000, 40_000, 70_000, LARGEST];
const BRIEF_MESSAGES: [usize; 4] = [0, 10, 10, 7900];
const ATTACHMENTS: [usize; 8] = [0, 0, 0, 0, 0, 100, 20_000, 50_000];

/// The content of anything of this size.
fn data(len: usize) -> Bytes {
    static ALL: LazyLock<Bytes> =
        LazyLock::new(|| rdma_transport::testing::pattern(1, 2 * LARGEST));
    ALL.slice(len..2 * len)
}

struct Handle {
    key: Key,
    /// Whether a client still waits for the response to begin.
    awaits_answer: bool,
    has_sent: bool,
    has_ended: bool,
}

pub(super) struct User {
    terms: Terms,
    is_client: bool,
    /// False if frames are tampered with, when any content may come.
    trusts_peer: bool,
    calls: Vec<Handle>,
    /// Each offer's size, and whether it has been taken.
    offers: Vec<(Ticket, usize, bool)>,
    /// Messages and attachments that arrived whole.
    pub(super) received: usize,
}

impl User {
    pub(super) fn new(terms: Terms, is_client: bool, trusts_peer: bool) -> Self {
        Self {
            terms,
            is_client,
            trusts_peer,
            calls: Vec::new(),
            offers: Vec::new(),
            received: 0,
        }
    }

    fn record(&self, script: &mut Script<'_>) -> Record {
        let (message, attached) = (data(script.pick(MESSAGES)), data(script.pick(ATTACHMENTS)));
        let cut = attached.len() / 3;
        let source = Source::from(vec![attached.slice(..cut), attached.slice(cut..)]);
        let reporter = script.flag().then(Reporter::default);
        let attachment = (!source.is_empty()).then_some((&source, reporter.as_ref()));
        let record = Record::message(&self.terms, message.into(), attachment);
        record.expect("it is within the limits")
    }

    fn check(&mut self, bytes: &[u8]) {
        assert!(
            !self.trusts_peer || bytes == data(bytes.len()),
            "wrong bytes"
        );
        self.received += 1;
    }

    fn open(&mut self, message: Message) {
        self.check(&message.bytes);
        match message.attachment.map(|attachment| *attachment) {
            Some(ReceivedAttachment::Data(bytes)) => self.check(&bytes),
            Some(ReceivedAttachment::Offer { ticket, offer, .. }) => {
                self.offers.push((ticket, offer.size(), false))
            }
            None => {}
        }
    }

    fn hold(&mut self, key: Key, has_ended: bool) {
        self.calls.push(Handle {
            key,
            awaits_answer: self.is_client,
            has_sent: self.is_client,
            has_ended,
        });
    }

    pub(super) fn start(&mut self, end: &mut End, script: &mut Script<'_>, now: Instant) {
        let (End { proto, wire, .. }, is_unary) = (end, script.flag());
        let deadline = script.flag().then(|| now + Duration::from_secs(2));
        let method = &script.pick(["/a/B", "/c/D"]).into();
        let key = if script.flag() {
            let message = data(script.pick(BRIEF_MESSAGES));
            let brief = Brief::new(&[], is_unary.then_some(&message), is_unary);
            let started = proto.start_at_once(method, deadline, brief, wire, || now);
            started.or_else(|| proto.start(method, deadline, brief.into(), || now))
        } else if is_unary {
            let mut record = self.record(script);
            record.set_end();
            proto.start(method, deadline, record, || now)
        } else {
            proto.start(method, deadline, Record::default(), || now)
        };
        key.into_iter().for_each(|key| self.hold(key, is_unary));
    }

    pub(super) fn accept(&mut self, call: IncomingCall) {
        self.hold(call.key, false);
        call.whole
            .into_iter()
            .for_each(|message| self.open(message));
    }

    /// Takes one step with one call.
    pub(super) fn use_call(
        &mut self,
        End { proto, wire, .. }: &mut End,
        script: &mut Script<'_>,
        now: Instant,
    ) {
        let Some(index) = script.index(self.calls.len()) else {
            return;
        };
        let mut call = self.calls.swap_remove(index);
        let key = call.key;
        let is_kept = match script.byte() % 16 {
            0..7 => self.read(proto, &mut call, script.flag()),
            7..13 => self.send(proto, wire, &mut call, script),
            13 => {
                proto.tighten_deadline(key, now + Duration::from_secs(1), now);
                true
            }
            14 => {
                proto.abort(key, Status::aborted(""));
                true
            }
            _ => {
                self.give_up(proto, key);
                false
            }
        };
        self.calls.extend(is_kept.then_some(call));
    }

    /// Returns whether the call is still held.
    fn read(&mut self, proto: &mut Protocol, call: &mut Handle, streaming: bool) -> bool {
        if call.awaits_answer {
            if !streaming && let Some(reply) = proto.small_answer(call.key) {
                return reply.inspect(|reply| self.check(reply)).is_none();
            }
            let replies = match (streaming, call.key.index() % 2) {
                (false, _) => Replies::One,
                (true, 0) => Replies::Stream,
                (true, _) => Replies::Unknown,
            };
            match proto.answer(call.key, replies) {
                Some(Answer::Whole(message, _)) => {
                    self.open(message);
                    return false;
                }
                Some(Answer::Ungranted(_)) => _ = proto.grant(call.key),
                Some(Answer::Failed(_)) => return false,
                Some(Answer::Stream(_)) => call.awaits_answer = false,
                None => {}
            }
            return true;
        }
        if streaming && let Plain::Message(bytes) = proto.read_plain(call.key) {
            self.check(&bytes);
            return true;
        }
        match proto.read(call.key) {
            Read::Message(message) => self.open(message),
            Read::Ungranted(_) => _ = proto.grant(call.key),
            Read::End(_) | Read::Arriving | Read::Nothing => {}
        }
        true
    }

    /// Returns whether the call is still held.
    fn send(
        &mut self,
        proto: &mut Protocol,
        wire: &mut Wire,
        call: &mut Handle,
        script: &mut Script<'_>,
    ) -> bool {
        let (key, ends) = (call.key, script.byte() % 4 == 3);
        let mut holds = |wanted| proto.check_send(key, wanted) == Some(true);
        // A response's first record needs no asking, which would make the call grow.
        if call.has_ended || call.has_sent && (!holds(Wanted::Opened) || !holds(Wanted::Room)) {
            return true;
        }
        // A stream's first and last records have no message, and a unary response has only one record.
        let has_message = call.has_sent != ends;
        (call.has_sent, call.has_ended) = (true, ends);
        if script.flag() {
            let message = data(script.pick(BRIEF_MESSAGES));
            let brief = Brief::new(&[], has_message.then_some(&message), ends);
            match ends && !self.is_client {
                true => _ = proto.respond_brief(key, brief, wire),
                false => _ = proto.send_brief(key, brief, wire),
            }
            return self.is_client || !ends;
        }
        let batched = data(script.pick([8000, 9000, 20_000]));
        if has_message && !ends && self.terms.batches(batched.len()) && script.flag() {
            let record = match proto.reopen_batch(key, batched.len()) {
                Ok(mut record) => record.append(batched.into()).map(|()| record),
                Err(most) => Record::batch(batched.into(), most),
            };
            proto.send(key, record.expect("it is encoded"));
            return true;
        }
        let mut record = match has_message {
            true => self.record(script),
            false => Record::default(),
        };
        if ends {
            record.set_end();
        }
        match ends && !self.is_client {
            true => proto.respond(key, record, Code::Ok),
            false => _ = proto.send(key, record),
        }
        self.is_client || !ends
    }

    fn give_up(&self, proto: &mut Protocol, key: Key) {
        if self.is_client {
            return proto.release(key);
        }
        let mut record = Record::failure(&self.terms, &Status::internal("given up"));
        record.set_end();
        proto.respond(key, record, Code::Internal);
    }

    /// Takes one step with one offered attachment.
    pub(super) fn use_offer(
        &mut self,
        proto: &mut Protocol,
        script: &mut Script<'_>,
        now: Instant,
    ) {
        let Some(index) = script.index(self.offers.len()) else {
            return;
        };
        let (ticket, len, is_taken) = self.offers.swap_remove(index);
        match proto.attachment_outcome(ticket, None, || now) {
            None if script.byte() % 8 != 7 => {
                if !is_taken {
                    let mut buffer = Buffer::register(vec![0; len]);
                    let halves = vec![buffer.split_to(len / 2), buffer];
                    proto.take_attachment(ticket, Some(halves.into()));
                }
                return self.offers.push((ticket, len, true));
            }
            Some(Ok(filled)) => {
                let halves: Vec<Buffer> = filled.try_into().expect("it comes back as it was given");
                self.check(&[&halves[0][..], &halves[1]].concat());
            }
            _ => {}
        }
        proto.release_attachment(ticket);
    }

    /// Returns whether anything was held.
    pub(super) fn let_go(&mut self, proto: &mut Protocol) -> bool {
        let any = !self.calls.is_empty() || !self.offers.is_empty();
        for call in std::mem::take(&mut self.calls) {
            self.give_up(proto, call.key);
        }
        for (ticket, ..) in self.offers.drain(..) {
            proto.release_attachment(ticket);
        }
        any
    }
}
