//! Acting on the peer's frames. A fault that one call can bear fails that call; any other is an
//! `Error`, which ends the connection.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use bytes::Bytes;
use rdma_transport::link::Offer;

use super::Protocol;
use crate::{
    Error, Method, Status,
    metadata::MetadataMap,
    proto::{
        Key, Message, ReceivedAttachment, Report, Retry, Side, Ticket,
        call_state::CallState,
        calls::{Call, Entry},
        offers::MAX_OFFERS,
        record::Purpose,
        recv::Assembled,
        role::Role,
    },
    request::is_finite,
    wire::{
        frame::{ControlFrame, Frame, Opening, RecordHeader, Reset, Verdict, flag},
        limits::Limits,
        sections::decode_status,
        violation,
    },
};

/// A call whose first record is whole, for the server to hand to its service. It owns the call.
pub(crate) struct IncomingCall {
    pub(crate) key: Key,
    pub(crate) method: Method,
    /// What the client has numbered it.
    pub(crate) method_number: u16,
    pub(crate) deadline: Option<Instant>,
    pub(crate) metadata: MetadataMap,
    /// The request, if it is one message and is all here.
    pub(crate) whole: Option<Message>,
}

pub(super) type NewCalls = VecDeque<IncomingCall>;

impl Protocol {
    /// Takes in one frame. A server's new calls are added to `new_calls`.
    #[inline(always)]
    pub(crate) fn handle_frame(
        &mut self,
        frame: Bytes,
        now: impl Fn() -> Instant,
        new_calls: &mut NewCalls,
    ) -> Result<(), Error> {
        match self.take_brief(frame, &now, new_calls) {
            Ok(()) => Ok(()),
            Err(other) => self.take_any_frame(other, now, new_calls),
        }
    }

    #[inline(never)]
    pub(in crate::proto) fn take_any_frame(
        &mut self,
        frame: Bytes,
        now: impl Fn() -> Instant,
        new_calls: &mut NewCalls,
    ) -> Result<(), Error> {
        let (key, header, data) = match Frame::decode(frame)? {
            Frame::Open {
                call,
                opening,
                header,
                data,
            } => (self.on_open(call, opening, &header, &now)?, header, data),
            Frame::Data { call, header, data } => {
                let key = self.find(call)?;
                if let (Some(key), Err(status)) = (key, check_limits(&self.own, &header)) {
                    self.abort(key, status);
                }
                (key, header, data)
            }
            Frame::More { call, data } => {
                let key = self.find(call)?;
                return key.map_or(Ok(()), |key| self.on_more(key, &data, new_calls));
            }
            Frame::Control(frame) => return self.on_control_frame(frame),
            Frame::Unknown => return Ok(()),
        };
        let Some((key, call)) = key.and_then(|key| Some((key, self.calls.get(key)?))) else {
            self.decline_unseen(&header);
            return Ok(());
        };
        if call.state.is_over() {
            call.recv.begin_partial(&header, None)?;
            self.decline_unseen(&header);
            return self.on_more(key, &data, new_calls);
        }
        let cost = call.recv.admit(&header, &self.own)?;
        if header.attachment_offer.is_some() {
            self.check_offers(&now);
        }
        if header.body_len() == data.len() as u64 {
            return self.on_record(key, &header, cost, data, new_calls);
        }
        if let Some(call) = self.calls.get(key) {
            call.recv.begin_partial(&header, Some(cost))?;
        }
        self.check_for_stalls(now);
        self.on_more(key, &data, new_calls)
    }

    /// Call this after each batch of frames, since answering them takes memory.
    pub(crate) fn check_backlog(&self) -> Result<(), Error> {
        // A lawful peer's limits leave it no way to be owed this many.
        let (owed, _) = self.output.backlog();
        if owed > 0 && owed > 16 * self.calls.ids_used() + MAX_OFFERS + 4 * self.own.max_calls {
            return Err(violation("it keeps asking, and does not read the answers"));
        }
        Ok(())
    }

    /// The call with this id. A server has none if the frame crossed the call's end.
    #[inline]
    fn find(&mut self, id: u32) -> Result<Option<Key>, Error> {
        let key = self.calls.with_id(id);
        let lawful = match self.role.side() {
            Side::Client => key
                .and_then(|key| self.calls.get(key))
                .is_some_and(|call| call.state.is_known_to_peer()),
            Side::Server => (id as usize) < self.calls.ids_used(),
        };
        match lawful {
            true => Ok(key),
            false => Err(violation(format_args!("a frame for the unknown call {id}"))),
        }
    }

    fn find_call(&mut self, id: u32) -> Result<Option<(Key, &mut Call)>, Error> {
        let key = self.find(id)?;
        Ok(key.and_then(|key| Some((key, self.calls.get(key)?))))
    }

    /// Returns the new call, unless it is refused.
    fn on_open(
        &mut self,
        id: u32,
        mut opening: Opening<Box<str>>,
        header: &RecordHeader,
        now: impl Fn() -> Instant,
    ) -> Result<Option<Key>, Error> {
        let max_calls = self.own.max_calls;
        let Role::Server(server) = &mut self.role else {
            return Err(violation("a server opened a call"));
        };
        if id as usize >= max_calls {
            return Err(violation(format_args!(
                "call {id} is over the max_calls limit of {max_calls}"
            )));
        } else if self.calls.with_id(id).is_some() {
            return Err(violation(format_args!("it opened call {id} twice")));
        }
        self.calls.note_id(id);
        server.on_open();
        let method = server
            .methods
            .resolve(opening.method, opening.name.take())?;
        let admitted = check_limits(&self.own, header).and_then(|()| server.quota.begin_call());
        if let Err(status) = admitted {
            self.output
                .report(|| Report::TurnedAway(method, status.code()));
            let reset = Reset::new(Verdict::Refused, status.code(), status.message());
            self.output.send(ControlFrame::Reset { call: id, reset });
            return Ok(None);
        }
        let deadline = deadline_of(&opening, now);
        let mut call = self.blank(CallState::Arriving { id }, &method, deadline);
        call.method_number = opening.method;
        Ok(Some(self.begin(Entry::Full(call), &method, deadline)))
    }

    #[inline(never)]
    fn on_more(&mut self, key: Key, data: &[u8], new_calls: &mut NewCalls) -> Result<(), Error> {
        let call = self.calls.get(key);
        let done = call.map_or(Ok(None), |call| call.recv.extend_partial(data))?;
        let Some(Assembled {
            header,
            cost,
            bytes,
        }) = done
        else {
            return Ok(());
        };
        let Some(bytes) = bytes else {
            self.on_skipped(key, &header);
            return Ok(());
        };
        self.on_record(key, &header, cost, bytes, new_calls)
    }

    fn on_skipped(&mut self, key: Key, header: &RecordHeader) {
        if self.role.side() == Side::Client && header.has(flag::END) {
            self.close_call(key);
        }
    }

    fn on_record(
        &mut self,
        key: Key,
        header: &RecordHeader,
        cost: usize,
        mut bytes: Bytes,
        new_calls: &mut NewCalls,
    ) -> Result<(), Error> {
        let limit = self.own.max_metadata;
        let mut metadata = MetadataMap::new();
        let mut end = Ok(MetadataMap::new());
        let mut attachment = None;
        if header.has(flag::METADATA | flag::STATUS | flag::ATTACHMENT) {
            let size = bytes.len();
            let apart = |section| apart(section, size);
            match MetadataMap::decode(apart(bytes.split_to(header.metadata as usize)), limit) {
                Ok(decoded) => metadata = decoded,
                Err(status) => {
                    self.abort(key, status);
                    self.decline_unseen(header);
                    self.on_skipped(key, header);
                    return Ok(());
                }
            }
            if header.has(flag::STATUS) {
                if self.role.side() == Side::Server {
                    return Err(violation("a client sent a status"));
                }
                let section = bytes.split_off(bytes.len() - header.status as usize);
                end = decode_status(apart(section), limit);
            }
            if header.has(flag::ATTACHMENT) {
                let section = bytes.split_off(bytes.len() - header.attachment as usize);
                attachment = Some(Box::new(match header.attachment_offer {
                    None => ReceivedAttachment::Data(apart(section)),
                    Some(offer) => ReceivedAttachment::Offer {
                        ticket: self.on_offer(key, offer, Purpose::Attachment)?,
                        offer,
                        deadline: self.calls.deadline(key),
                    },
                }));
            }
            bytes = apart(bytes);
        }
        if let Some(offer) = header.message_offer {
            self.on_offer(key, offer, Purpose::Message)?;
            if header.has(flag::BATCH) {
                self.incoming.mark_as_batch(offer.id());
            }
        }
        let Some(call) = self.calls.get(key) else {
            return Ok(());
        };
        if let Some(offer) = header.message_offer {
            call.recv.push_unfetched(offer, &self.own);
        }
        let mut message = header
            .has(flag::MESSAGE | flag::OFFERED)
            .then_some(Message {
                bytes,
                attachment,
                cost: cost as u32,
                offer: header.message_offer.map_or(0, |it| it.id()),
            });
        if let Some(method) = call.method.take() {
            call.state.open();
            call.has_owner = true;
            new_calls.push_back(IncomingCall {
                key,
                method,
                method_number: call.method_number,
                deadline: call.deadline,
                metadata,
                whole: message.take_if(|it| it.offer == 0 && header.has(flag::END)),
            });
        } else if call.recv.headers.is_none()
            && (end.is_ok() || header.has(flag::METADATA | flag::MESSAGE | flag::OFFERED))
        {
            // A response that fails at once has no headers.
            call.recv.headers = Some(metadata);
        }
        let ends = header.has(flag::END);
        if let Some(message) = message {
            call.recv.push(message);
        }
        if ends {
            if let Err(status) = &end {
                call.code = status.code();
            }
            call.recv.end = Some(end);
        }
        let is_on_its_way = header.has(flag::OFFERED) && self.on_message_offered(key);
        let sleeps_on = self.calls.get(key).is_some_and(|call| {
            let sleeps_on = is_on_its_way && call.recv.take_waiter();
            call.recv.notify(key, &mut self.output);
            sleeps_on
        });
        if let (Role::Client(client), true) = (&mut self.role, ends) {
            client.answered = true;
            self.close_call(key);
        }
        if let Some(call) = sleeps_on.then(|| self.calls.get(key)).flatten() {
            call.recv.wait();
        }
        Ok(())
    }

    fn on_offer(&mut self, key: Key, offer: Offer, purpose: Purpose) -> Result<Ticket, Error> {
        let call = (key, self.calls.deadline(key));
        (self.incoming).add(offer, call, purpose, &mut self.timers, &mut self.output)
    }

    fn on_control_frame(&mut self, frame: ControlFrame) -> Result<(), Error> {
        match (frame, &mut self.role) {
            (ControlFrame::Window { call, bytes }, _) => {
                if let Some((key, call)) = self.find_call(call)? {
                    call.send.window.on_window(bytes as usize)?;
                    self.schedule(key);
                }
            }
            (ControlFrame::Widen { call }, _) => {
                if let Some((key, call)) = self.find_call(call)? {
                    call.send.window.widen();
                    self.schedule(key);
                }
            }
            (ControlFrame::Paused { call }, Role::Client(_)) => {
                if let Some(key) = self.find(call)?
                    && let Some(call) = self.calls.get(key)
                {
                    call.recv.is_paused = true;
                    call.recv.notify(key, &mut self.output);
                }
            }
            (ControlFrame::Want { call }, Role::Server(_)) => {
                if let Some(key) = self.find(call)?
                    && let Some(call) = self.calls.get(key)
                {
                    call.send.on_wanted(key, &mut self.output);
                }
            }
            (ControlFrame::Destination { call, tag }, Role::Server(_)) => {
                if let Some((_, call)) = self.find_call(call)? {
                    call.destination = Some(tag);
                }
            }
            (ControlFrame::Cancel { call }, Role::Server(server)) => {
                server.on_cancel()?;
                if let Some(key) = self.find(call)? {
                    self.abort(key, Status::cancelled("the client gave the call up"));
                }
            }
            (ControlFrame::Reset { call, reset }, Role::Client(_)) => {
                self.on_reset(call, *reset)?
            }
            (ControlFrame::GoAway, Role::Client(_)) => self.on_go_away(),
            _ => return Err(violation("a frame that only the other side may send")),
        }
        Ok(())
    }

    fn on_reset(&mut self, id: u32, reset: Reset) -> Result<(), Error> {
        let Some((key, call)) = self.find_call(id)? else {
            return Ok(());
        };
        if !call.state.is_over() {
            let may_have_run = reset.verdict == Verdict::MayHaveRun;
            call.code = reset.code;
            call.recv.end = Some(Err(Status::new(reset.code, reset.text).ran(may_have_run)));
            if reset.verdict == Verdict::Draining {
                call.retry = Retry::Safe;
            }
        }
        self.close_call(key);
        Ok(())
    }
}

#[inline(always)]
pub(super) fn deadline_of<N>(opening: &Opening<N>, now: impl Fn() -> Instant) -> Option<Instant> {
    let timeout = opening.timeout_micros.map(Duration::from_micros);
    timeout.filter(is_finite).map(|timeout| now() + timeout)
}

/// A section of a record of `size`. One that is kept must not keep much else.
#[inline(always)]
pub(super) fn apart(section: Bytes, size: usize) -> Bytes {
    const NOT_MUCH: usize = 512;
    match size > NOT_MUCH && section.len() < size / 2 {
        true => Bytes::copy_from_slice(&section),
        false => section,
    }
}

/// Goes by the announced sizes, before any memory is taken.
fn check_limits(own: &Limits, header: &RecordHeader) -> Result<(), Status> {
    let check = |what, size: usize, setting, limit| match size > limit {
        true => Err(Status::over_limit(what, size, setting, limit)),
        false => Ok(()),
    };
    let size = |section: u32, offer: Option<Offer>| offer.map_or(section as usize, |it| it.size());
    let message = size(header.message, header.message_offer);
    match header.has(flag::BATCH) {
        true => check(
            "a batch of messages",
            message,
            "window",
            own.wide_window / 2,
        )?,
        false => check("a message", message, "max_message", own.max_message)?,
    }
    if header.has(flag::METADATA | flag::STATUS | flag::ATTACHMENT) {
        check(
            "metadata",
            header.metadata as usize,
            "max_metadata",
            own.max_metadata,
        )?;
        check(
            "a status",
            header.status as usize,
            "max_metadata",
            own.max_metadata,
        )?;
        let attachment = size(header.attachment, header.attachment_offer);
        check(
            "an attachment",
            attachment,
            "max_attachment",
            own.max_attachment,
        )?;
    }
    Ok(())
}
