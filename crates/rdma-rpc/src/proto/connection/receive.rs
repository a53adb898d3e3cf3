//! Acting on the peer's frames. A fault that one call can bear fails that call; any other is an
//! `Error`, which ends the connection.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::Protocol;
use crate::{
    Error, Method, Status,
    metadata::MetadataMap,
    proto::{
        Key, Message, ReceivedAttachment, Report, Retry, Side,
        attachment::MAX_OFFERS,
        call_state::CallState,
        calls::{Call, Entry},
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

/// A list of this many segments takes too little memory to be worth counting while it arrives.
const SHORT_LIST: u32 = 1024;
/// Ample room for the READY frames that a link can have outstanding.
const PIECE_FRAMES: usize = 16 << 10;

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
    #[inline]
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
            Frame::Chunk { offer, data } => {
                self.incoming.on_chunk(offer, &data, &mut self.output)?;
                self.land_message(offer);
                return Ok(());
            }
            Frame::Control(frame) => return self.on_control_frame(frame),
            Frame::Unknown => return Ok(()),
        };
        let Some((key, call)) = key.and_then(|key| Some((key, self.calls.get(key)?))) else {
            self.decline_unseen(header.offer);
            return Ok(());
        };
        if call.state.is_over() {
            call.recv.begin_partial(&header, None)?;
            self.decline_unseen(header.offer);
            return self.on_more(key, &data, new_calls);
        }
        let cost = call.recv.admit(&header, self.own.window)?;
        if header.offer != 0 {
            self.check_offers(&now);
        }
        if header.body_len() == data.len() as u64 {
            return self.on_record(key, &header, cost, data, new_calls);
        } else if header.segments > SHORT_LIST {
            let arriving = self.calls.entries().map(|entry| match entry {
                Entry::Full(call) => call.recv.partial_segments(),
                _ => 0,
            });
            self.incoming.check_list(header.segments, arriving.sum())?;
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
        let offers = 2 * MAX_OFFERS + PIECE_FRAMES;
        if owed > 0 && owed > 16 * self.calls.ids_used() + offers + 4 * self.own.max_calls {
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
                    self.decline_unseen(header.offer);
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
                let section = bytes.split_off(bytes.len() - header.attachment_section());
                let (deadline, timers) = (self.calls.deadline(key), &mut self.timers);
                attachment = Some(Box::new(match header.offer {
                    0 => ReceivedAttachment::Data(apart(section)),
                    _ => self
                        .incoming
                        .on_offer(key, header, section, deadline, timers)?,
                }));
            }
            bytes = apart(bytes);
        }
        let Some(call) = self.calls.get(key) else {
            return Ok(());
        };
        let mut message = header.has(flag::MESSAGE).then_some(Message {
            bytes,
            attachment,
            cost: cost as u32,
            landing: 0,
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
                whole: message.take_if(|_| header.has(flag::END)),
            });
        } else if call.recv.headers.is_none()
            && (end.is_ok() || header.has(flag::METADATA | flag::MESSAGE))
        {
            // A response that fails at once has no headers.
            call.recv.headers = Some(metadata);
        }
        if let Some(message) = message {
            call.recv.push(message);
        }
        if header.has(flag::ANNOUNCE) {
            call.recv.window.on_announce(header);
        }
        call.recv.notify(key, &mut self.output);
        if header.offers_message() {
            self.on_message_offered(key, header.offer, cost);
        } else if header.has(flag::END) {
            if let Err(status) = &end {
                call.code = status.code();
            }
            call.recv.end = Some(end);
            if let Role::Client(client) = &mut self.role {
                client.answered = true;
                self.close_call(key);
            }
        }
        Ok(())
    }

    fn on_control_frame(&mut self, frame: ControlFrame) -> Result<(), Error> {
        match (frame, &mut self.role) {
            (ControlFrame::Window { call, bytes }, _) => {
                if let Some((key, call)) = self.find_call(call)? {
                    call.send.window.on_window(bytes as usize)?;
                    self.schedule(key);
                }
            }
            (ControlFrame::Grant { call }, _) => {
                if let Some((key, call)) = self.find_call(call)? {
                    call.send.window.on_grant()?;
                    self.schedule(key);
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
            (ControlFrame::Ready { offer, bytes }, _) => self.on_ready(offer, bytes as usize)?,
            (ControlFrame::Pull { offer }, _) => self.on_pull(offer)?,
            (ControlFrame::Decline { offer }, _) => self.on_decline(offer),
            (ControlFrame::Taken { offer }, _) => self.on_taken(offer)?,
            (ControlFrame::Withdraw { offer }, _) => self.on_withdraw(offer),
            (
                ControlFrame::Cancel { .. } | ControlFrame::Reset { .. } | ControlFrame::GoAway,
                _,
            ) => {
                return Err(violation("a frame that only the other side may send"));
            }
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
    let check = |what, size: u32, setting, limit| match size as usize > limit {
        true => Err(Status::over_limit(what, size as usize, setting, limit)),
        false => Ok(()),
    };
    check("a message", header.message, "max_message", own.max_message)?;
    if header.has(flag::METADATA | flag::STATUS | flag::ATTACHMENT) {
        check(
            "metadata",
            header.metadata,
            "max_metadata",
            own.max_metadata,
        )?;
        check("a status", header.status, "max_metadata", own.max_metadata)?;
        if !header.offers_message() {
            let (what, size) = ("an attachment", header.attachment);
            check(what, size, "max_attachment", own.max_attachment)?;
        }
    }
    Ok(())
}
