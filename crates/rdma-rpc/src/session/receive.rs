//! Acting on the peer's frames. A fault that one call can bear fails that call; any other is an
//! `Error`, which ends the connection.

use std::{collections::VecDeque, time::Duration};

use bytes::{Bytes, BytesMut};
use rdma_transport::internal::Link;
use tokio::time::Instant;

use super::{
    Role,
    call::{Assembly, Grant, Key, Message, Received},
    offer::MAX_OFFERS,
    reader::Retry,
    record::{INLINE_ATTACHMENT, window_cost},
    send::MAX_METHODS,
    state::State,
};
use crate::{
    Error, Method, Status,
    metadata::MetadataMap,
    request::deadline_in,
    telemetry,
    wire::{
        frame::{Frame, Opening, Reset, Shape, Signal, UNNUMBERED, Verdict, flag},
        sections::{decode_metadata, decode_status},
        violation,
    },
};

/// A call whose first record is whole, for the server to hand to its service.
pub(crate) struct Arrival {
    pub(super) key: Key,
    pub(super) method: Method,
    pub(super) deadline: Option<Instant>,
    pub(super) metadata: MetadataMap,
    /// The request, if it is one message and is all here.
    pub(super) whole: Option<Message>,
}

impl State {
    #[inline]
    pub(super) fn read(
        &mut self,
        link: &mut Link,
        arrivals: &mut VecDeque<Arrival>,
    ) -> Result<(), Error> {
        while let Some(frame) = link.next_frame()? {
            match Frame::decode(frame)? {
                Frame::Open {
                    call,
                    opening,
                    shape,
                    data,
                } => match self.on_open(call, opening, &shape)? {
                    Some(key) => self.on_record(key, shape, data, arrivals)?,
                    None => self.decline_unseen(shape.offer),
                },
                Frame::Data { call, shape, data } => match self.find(call)? {
                    Some(key) => self.on_record(key, shape, data, arrivals)?,
                    None => self.decline_unseen(shape.offer),
                },
                Frame::More { call, data } => {
                    if let Some(key) = self.find(call)? {
                        self.on_more(key, &data, arrivals)?;
                    }
                }
                Frame::Chunk { offer, data } => self.on_chunk(offer, &data)?,
                Frame::Signal(signal) => self.on_signal(signal, link)?,
                Frame::Unknown => {}
            }
        }
        // A lawful peer's limits leave it no way to be owed this many.
        if self.signals.len() > 16 * (self.ids.len() + MAX_OFFERS) + 4 * self.own.max_calls {
            return Err(violation("it keeps asking, and does not read the answers"));
        }
        Ok(())
    }

    /// The call with this id. A server has none if the frame crossed the call's end.
    #[inline]
    fn find(&mut self, id: u32) -> Result<Option<Key>, Error> {
        let key = self.ids.get(id as usize).copied().flatten();
        let lawful = match self.role {
            Role::Client => key
                .and_then(|key| self.calls.get(key))
                .is_some_and(|call| call.started),
            Role::Server => (id as usize) < self.ids.len(),
        };
        match lawful {
            true => Ok(key),
            false => Err(violation(format_args!("a frame for the unknown call {id}"))),
        }
    }

    #[inline]
    fn on_open(
        &mut self,
        id: u32,
        opening: Opening<Box<str>>,
        shape: &Shape,
    ) -> Result<Option<Key>, Error> {
        let (index, max_calls) = (id as usize, self.own.max_calls);
        if self.role == Role::Client {
            return Err(violation("a server opened a call"));
        } else if index >= max_calls {
            return Err(violation(format_args!(
                "call {id} is over the max_calls limit of {max_calls}"
            )));
        } else if index >= self.ids.len() {
            self.ids.resize(index + 1, None);
        } else if self.ids[index].is_some() {
            return Err(violation(format_args!("it opened call {id} twice")));
        }
        let method = self.method(opening.method, opening.name)?;
        self.cancels_allowed += 1;
        let admitted = self.check_limits(shape).and_then(|()| {
            self.share
                .as_ref()
                .map_or(Ok(()), |share| share.begin_call())
        });
        if let Err(status) = admitted {
            telemetry::call_turned_away(Role::Server, &method, status.code());
            let reset = Reset::new(Verdict::Refused, status.code(), status.message());
            self.signal(Signal::Reset { call: id, reset });
            return Ok(None);
        }
        let timeout = opening.timeout_micros.map(Duration::from_micros);
        let (key, call) = self.begin(method, timeout.and_then(deadline_in));
        (call.id, call.started) = (Some(id), true);
        self.ids[index] = Some(key);
        Ok(Some(key))
    }

    #[inline]
    fn method(&mut self, number: u16, name: Option<Box<str>>) -> Result<Method, Error> {
        let known = &mut self.methods.by_number;
        let index = usize::from(number);
        match name.map(Method::new) {
            None if index < known.len() => Ok(known[index].clone()),
            Some(method) if number == UNNUMBERED => Ok(method),
            Some(method) if index == known.len() && index < MAX_METHODS => {
                known.push(method.clone());
                Ok(method)
            }
            _ => Err(violation(format_args!(
                "the method number {number} is unknown or out of turn"
            ))),
        }
    }

    /// Goes by the announced sizes, before any memory is taken.
    #[inline]
    fn check_limits(&self, shape: &Shape) -> Result<(), Status> {
        let own = &self.own;
        let check = |what, size: u32, setting, limit| match size as usize > limit {
            true => Err(Status::over_limit(what, size as usize, setting, limit)),
            false => Ok(()),
        };
        check("a message", shape.message, "max_message", own.max_message)?;
        if shape.has(flag::METADATA | flag::STATUS | flag::ATTACHMENT) {
            check("metadata", shape.metadata, "max_metadata", own.max_metadata)?;
            check("a status", shape.status, "max_metadata", own.max_metadata)?;
            check(
                "an attachment",
                shape.attachment,
                "max_attachment",
                own.max_attachment,
            )?;
        }
        Ok(())
    }

    /// The first frame of a record.
    #[inline]
    fn on_record(
        &mut self,
        key: Key,
        shape: Shape,
        data: Bytes,
        arrivals: &mut VecDeque<Arrival>,
    ) -> Result<(), Error> {
        if let Err(status) = self.check_limits(&shape) {
            self.abort(key, status);
        }
        let window = self.own.window;
        let Some(call) = self.calls.get(key) else {
            self.decline_unseen(shape.offer);
            return Ok(());
        };
        if call.assembly.is_some() || call.end.is_some() && !call.aborted {
            return Err(violation("a record inside another, or after the last"));
        }
        let mut assembly = Assembly {
            shape,
            missing: shape.body_len() - data.len() as u64,
            bytes: None,
            cost: window_cost(&shape),
        };
        if call.aborted {
            if assembly.missing > 0 {
                call.assembly = Some(Box::new(assembly));
            } else {
                self.on_discarded(key, &shape);
            }
            self.decline_unseen(shape.offer);
            return Ok(());
        }
        match call.incoming_large {
            Grant::None if call.window_used + assembly.cost <= window => {
                call.window_used += assembly.cost
            }
            Grant::Granted(len) if shape.has(flag::MESSAGE) && shape.message == len => {
                (call.incoming_large, assembly.cost) = (Grant::None, 0);
            }
            // A response may fail instead of sending the message that it announced.
            _ if shape.flags == flag::END | flag::STATUS => {}
            _ => {
                return Err(violation(
                    "it sent a message beyond its window, or not as announced",
                ));
            }
        }
        if shape.offer == 0 && shape.attachment as usize > INLINE_ATTACHMENT {
            return Err(violation("a large attachment that was not offered first"));
        }
        if assembly.missing == 0 {
            return self.on_whole_record(key, &assembly, data, arrivals);
        }
        let mut bytes = BytesMut::with_capacity(shape.body_len() as usize);
        bytes.extend_from_slice(&data);
        assembly.bytes = Some(bytes);
        call.assembly = Some(Box::new(assembly));
        Ok(())
    }

    fn on_more(
        &mut self,
        key: Key,
        data: &[u8],
        arrivals: &mut VecDeque<Arrival>,
    ) -> Result<(), Error> {
        let Some(call) = self.calls.get(key) else {
            return Ok(());
        };
        let assembly = call
            .assembly
            .as_mut()
            .filter(|assembly| assembly.missing >= data.len() as u64);
        let assembly = assembly.ok_or_else(|| violation("more bytes than its record announced"))?;
        assembly.missing -= data.len() as u64;
        if let Some(bytes) = &mut assembly.bytes {
            bytes.extend_from_slice(data);
        }
        if let Some(mut assembly) = call.assembly.take_if(|assembly| assembly.missing == 0) {
            match assembly.bytes.take() {
                Some(bytes) => self.on_whole_record(key, &assembly, bytes.freeze(), arrivals)?,
                None => self.on_discarded(key, &assembly.shape),
            }
        }
        Ok(())
    }

    fn on_discarded(&mut self, key: Key, shape: &Shape) {
        if self.role == Role::Client && shape.has(flag::END) {
            self.finish(key);
        }
    }

    #[inline]
    fn on_whole_record(
        &mut self,
        key: Key,
        &Assembly { shape, cost, .. }: &Assembly,
        mut bytes: Bytes,
        arrivals: &mut VecDeque<Arrival>,
    ) -> Result<(), Error> {
        let limit = self.own.max_metadata;
        let mut metadata = MetadataMap::new();
        let mut end = Ok(MetadataMap::new());
        let mut attachment = None;
        if shape.has(flag::METADATA | flag::STATUS | flag::ATTACHMENT) {
            match decode_metadata(bytes.split_to(shape.metadata as usize), limit) {
                Ok(decoded) => metadata = decoded,
                Err(status) => {
                    self.abort(key, status);
                    self.decline_unseen(shape.offer);
                    self.on_discarded(key, &shape);
                    return Ok(());
                }
            }
            if shape.has(flag::STATUS) {
                end = decode_status(bytes.split_off(bytes.len() - shape.status as usize), limit);
            }
            if shape.has(flag::ATTACHMENT) {
                let section = bytes.split_off(shape.message as usize);
                attachment = Some(Box::new(match shape.offer {
                    0 => Received::Data(section),
                    _ => self.on_offer(key, &shape, section)?,
                }));
            }
        }
        let Some(call) = self.calls.get(key) else {
            return Ok(());
        };
        if self.role == Role::Server && shape.has(flag::STATUS) {
            return Err(violation("a client sent a status"));
        }
        let mut message = shape.has(flag::MESSAGE).then_some(Message {
            bytes,
            attachment,
            cost,
        });
        if let Some(method) = call.method.take() {
            call.held = true;
            arrivals.push_back(Arrival {
                key,
                method,
                deadline: call.deadline,
                metadata,
                whole: message.take_if(|_| shape.has(flag::END)),
            });
        } else if call.headers.is_none()
            && (end.is_ok() || shape.has(flag::METADATA | flag::MESSAGE))
        {
            // A response that fails at once has no headers.
            call.headers = Some(metadata);
        }
        if let Some(mut message) = message {
            if call.inbox.len() >= 2 && cost > 0 {
                message.unpin();
            }
            call.inbox.push_back(message);
        }
        if shape.has(flag::ANNOUNCE) {
            call.incoming_large = Grant::Announced(shape.message);
        }
        if let Some(reader) = call.reader.take() {
            self.wakers.push(reader);
        }
        if shape.has(flag::END) {
            if let Err(status) = &end {
                call.code = Some(status.code());
            }
            call.end = Some(end);
            if self.role == Role::Client {
                self.answered = true;
                self.finish(key);
            }
        }
        Ok(())
    }

    fn on_signal(&mut self, signal: Signal, link: &mut Link) -> Result<(), Error> {
        match (signal, self.role) {
            (Signal::Window { call, bytes }, _) => self.on_window(call, bytes as usize),
            (Signal::Grant { call }, _) => self.on_grant(call),
            (Signal::Cancel { call }, Role::Server) => {
                let allowed = self.cancels_allowed.checked_sub(1);
                self.cancels_allowed =
                    allowed.ok_or_else(|| violation("more cancels than calls"))?;
                if let Some(key) = self.find(call)? {
                    self.abort(key, Status::cancelled("the client gave the call up"));
                }
                Ok(())
            }
            (Signal::Reset { call, reset }, Role::Client) => self.on_reset(call, *reset),
            (Signal::GoAway, Role::Client) => {
                self.on_go_away();
                Ok(())
            }
            (Signal::Ready { offer, bytes }, _) => self.on_ready(offer, bytes as usize, link),
            (Signal::Pull { offer }, _) => self.on_pull(offer),
            (Signal::Decline { offer }, _) => {
                self.resolve_offer(offer);
                Ok(())
            }
            (Signal::Withdraw { offer }, _) => {
                self.abandon_intake(offer);
                Ok(())
            }
            (Signal::Cancel { .. } | Signal::Reset { .. } | Signal::GoAway, _) => {
                Err(violation("a frame that only the other side may send"))
            }
        }
    }

    fn on_window(&mut self, id: u32, bytes: usize) -> Result<(), Error> {
        if let Some(key) = self.find(id)?
            && let Some(call) = self.calls.get(key)
        {
            call.send_window += bytes;
            if call.send_window > self.peer.window {
                return Err(violation("it gave back more window than was used"));
            }
            self.schedule(key);
        }
        Ok(())
    }

    fn on_grant(&mut self, id: u32) -> Result<(), Error> {
        if let Some(key) = self.find(id)?
            && let Some(call) = self.calls.get(key)
        {
            let Grant::Announced(len) = call.outgoing_large else {
                return Err(violation("it granted a message that was not announced"));
            };
            call.outgoing_large = Grant::Granted(len);
            self.schedule(key);
        }
        Ok(())
    }

    fn on_reset(&mut self, id: u32, reset: Reset) -> Result<(), Error> {
        if let Some(key) = self.find(id)?
            && let Some(call) = self.calls.get(key)
        {
            if !call.aborted {
                let ran = reset.verdict == Verdict::MayHaveRun;
                call.code = Some(reset.code);
                call.end = Some(Err(Status::new(reset.code, reset.text).ran(ran)));
                if reset.verdict == Verdict::Draining {
                    call.retry = Retry::Safe;
                }
            }
            self.finish(key);
        }
        Ok(())
    }
}

impl Message {
    /// Copies a message that may wait long, so that it does not keep a whole packet allocated.
    fn unpin(&mut self) {
        self.bytes = Bytes::copy_from_slice(&self.bytes);
        if let Some(Received::Data(data)) = self.attachment.as_deref_mut() {
            *data = Bytes::copy_from_slice(data);
        }
    }
}
