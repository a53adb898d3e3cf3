//! Short cuts for [brief](Brief) records and [small](SmallCall) calls.
//!
//! Each does just what the long way would, or else changes nothing and leaves the record to it. So only
//! the long way reports faults, and the fuzzing stories hold the two to the same rules.

use std::time::Instant;

use bytes::{Buf, Bytes};

use super::{
    FrameSink, IncomingCall, Phase, Protocol,
    receive::{NewCalls, apart, deadline_of},
    transmit::time_left,
};
use crate::{
    Code, Method,
    metadata::MetadataMap,
    proto::{
        Key, Message,
        call_state::CallState,
        calls::{Awaits, Entry, SmallCall},
        flow::cost,
        role::Role,
    },
    wire::{
        brief::{Brief, MAX_BRIEF_PREFIX},
        frame::{HEADER, Opening, RecordHeader, flag},
    },
};

/// Writing. The record is within [`Terms::largest_brief`](crate::proto::Terms::largest_brief).
impl Protocol {
    /// Whether a frame that is written now overtakes nothing.
    pub(super) fn is_clear_to_write(&self) -> bool {
        self.scheduler.is_idle() && self.output.next_control_frame().is_none()
    }

    /// [`start`](Self::start), if the record can be written now.
    #[inline]
    pub(crate) fn start_at_once(
        &mut self,
        method: &Method,
        deadline: Option<Instant>,
        brief: Brief<'_>,
        sink: &mut impl FrameSink,
        now: impl Fn() -> Instant,
    ) -> Option<Key> {
        let is_clear = self.is_clear_to_write();
        let (Role::Client(client), Phase::Open, true) = (&mut self.role, &self.phase, is_clear)
        else {
            return None;
        };
        let id = client.ids.next_free()?;
        let opening = Opening {
            method: client.methods.known_number(method)?,
            name: None,
            timeout_micros: time_left(deadline, now).ok()?,
        };
        write(sink, id, Some(&opening), brief)?;
        client.ids.take(&mut self.calls, self.peer.max_calls);
        let cost = cost(&brief.header()) as u32;
        let small = SmallCall {
            id,
            deadline,
            has_waiter: false,
            awaits: Awaits::Reply { cost },
        };
        Some(self.begin(Entry::Small(small), method, deadline))
    }

    /// Writes a stream's record now, or else queues it. Returns whether it was written, and whether
    /// there is room for another.
    #[inline(always)]
    pub(crate) fn send_brief(
        &mut self,
        key: Key,
        brief: Brief<'_>,
        sink: &mut impl FrameSink,
    ) -> (bool, bool) {
        if self.write_in_stream(key, brief, sink) {
            return (true, true);
        }
        (false, self.send(key, brief.into()))
    }

    /// [`respond`](Self::respond), with `Ok`. Returns whether the record was written now.
    pub(crate) fn respond_brief(
        &mut self,
        key: Key,
        brief: Brief<'_>,
        sink: &mut impl FrameSink,
    ) -> bool {
        if self.is_clear_to_write()
            && let Some(&mut Entry::Small(small)) = self.calls.entry(key)
            && write(sink, small.id, None, brief).is_some()
        {
            self.on_closed(key, Some(small.id), Code::Ok, small.deadline);
            self.calls.take(key);
            return true;
        }
        self.end_stream(key, brief, sink)
    }

    #[inline(never)]
    fn end_stream(&mut self, key: Key, brief: Brief<'_>, sink: &mut impl FrameSink) -> bool {
        let is_written = self.write_in_stream(key, brief, sink);
        match self.calls.get(key) {
            Some(call) if is_written => {
                call.has_owner = false;
                self.close_call(key);
            }
            _ => self.respond(key, brief.into(), Code::Ok),
        }
        is_written
    }

    #[inline(always)]
    fn write_in_stream(&mut self, key: Key, brief: Brief<'_>, sink: &mut impl FrameSink) -> bool {
        let is_clear = self.is_clear_to_write();
        let Some(call) = self.calls.get(key).filter(|call| call.send.is_idle()) else {
            return false;
        };
        let CallState::Open { id } = call.state else {
            return false;
        };
        let Some(charge) = call.send.window.charge_for(&brief.header(), &self.peer) else {
            call.send.hold_up();
            return false;
        };
        let is_written = is_clear && write(sink, id, None, brief).is_some();
        if is_written {
            call.send.window.spend(charge);
        } else if is_clear {
            // The link is full. Queueing more would keep the stream on the long way for good.
            call.send.hold_up();
        }
        is_written
    }
}

#[inline(always)]
fn write(
    sink: &mut impl FrameSink,
    id: u32,
    opening: Option<&Opening<&str>>,
    brief: Brief<'_>,
) -> Option<()> {
    let (header, mut prefix) = (brief.header(), [0; MAX_BRIEF_PREFIX]);
    header.encode(id, opening, &mut &mut prefix[..]);
    let is_written = match header.prefix_len(opening) {
        // With their lengths known, the commonest prefixes are copied without a call.
        BARE_PREFIX if brief.metadata.is_empty() => {
            sink.write_frame(&[&prefix[..BARE_PREFIX], brief.message])
        }
        TIMED_PREFIX if opening.is_some() && brief.metadata.is_empty() => {
            sink.write_frame(&[&prefix[..TIMED_PREFIX], brief.message])
        }
        len => write_any(sink, &[&prefix[..len], brief.metadata, brief.message]),
    };
    is_written.then_some(())
}

/// The prefix of a record that has a message and no more.
const BARE_PREFIX: usize = HEADER + 4;
/// The same, of a call that has a deadline.
const TIMED_PREFIX: usize = BARE_PREFIX + 8;

#[inline(never)]
fn write_any(sink: &mut impl FrameSink, parts: &[&[u8]; 3]) -> bool {
    sink.write_frame(parts)
}

/// Reading.
impl Protocol {
    /// Gives the frame back if it has to go the long way.
    #[inline(always)]
    pub(super) fn take_brief(
        &mut self,
        mut frame: Bytes,
        now: impl Fn() -> Instant,
        new_calls: &mut NewCalls,
    ) -> Result<(), Bytes> {
        let Some((id, opening, brief)) = Brief::decode(&frame) else {
            return Err(frame);
        };
        let (header, prefix) = (brief.header(), frame.len() - brief.message.len());
        let cost = cost(&header);
        if header.message as usize > self.own.max_message || cost > self.own.window {
            return Err(frame);
        }
        const WHOLE: u8 = flag::MESSAGE | flag::END;
        if let Some(opening) = opening {
            let opened = match header.flags & WHOLE {
                WHOLE => self.open_small(id, &opening, &frame, &header, now),
                _ => None,
            };
            let Some(mut call) = opened else {
                return Err(frame);
            };
            let size = frame.len();
            frame.advance(prefix);
            call.whole = Some(Message::new(apart(frame, size), cost));
            new_calls.push_back(call);
            return Ok(());
        }
        let Some(key) = self.calls.with_id(id) else {
            return Err(frame);
        };
        let Some(entry) = self.calls.entry(key) else {
            return Err(frame);
        };
        match (&mut *entry, &mut self.role, header.flags) {
            (&mut Entry::Small(small), Role::Client(client), WHOLE) => {
                frame.advance(prefix);
                (*entry, client.answered) = (Entry::Answered(frame, cost as u32), true);
                if small.has_waiter {
                    self.output.readable(key);
                }
                self.on_closed(key, Some(id), Code::Ok, small.deadline);
            }
            (Entry::Full(call), role, flag::MESSAGE) => {
                let has_begun = call.recv.headers.is_some() || matches!(role, Role::Server(_));
                if !(has_begun && call.state == CallState::Open { id } && call.recv.is_in_stream())
                {
                    return Err(frame);
                }
                let Ok(cost) = call.recv.window.admit(&header, &self.own) else {
                    return Err(frame);
                };
                frame.advance(prefix);
                call.recv.push(Message::new(frame, cost));
                call.recv.notify(key, &mut self.output);
            }
            // A response's headers, where there are none.
            (Entry::Small(_), Role::Client(_), 0) => {
                if let Some(call) = self.calls.get(key) {
                    call.recv.headers = Some(MetadataMap::new());
                    call.recv.notify(key, &mut self.output);
                }
            }
            _ => return Err(frame),
        }
        Ok(())
    }

    /// Begins a server's call whose request is all in `frame`. It lacks only its message.
    #[inline(always)]
    fn open_small(
        &mut self,
        id: u32,
        opening: &Opening<&str>,
        frame: &Bytes,
        header: &RecordHeader,
        now: impl Fn() -> Instant,
    ) -> Option<IncomingCall> {
        let is_free = (id as usize) < self.calls.ids_used() && self.calls.with_id(id).is_none();
        let (Role::Server(server), true) = (&mut self.role, is_free) else {
            return None;
        };
        let mut metadata = MetadataMap::new();
        if header.metadata > 0 {
            let end = frame.len() - header.message as usize;
            let section = apart(
                frame.slice(end - header.metadata as usize..end),
                frame.len(),
            );
            metadata = MetadataMap::decode(section, self.own.max_metadata).ok()?;
        }
        let (method, method_number) = (server.methods.get(opening.method)?.clone(), opening.method);
        server.quota.begin_call().ok()?;
        server.on_open();
        let deadline = deadline_of(opening, now);
        let small = SmallCall {
            id,
            deadline,
            has_waiter: false,
            awaits: Awaits::Handler { method_number },
        };
        Some(IncomingCall {
            key: self.begin(Entry::Small(small), &method, deadline),
            method,
            method_number,
            deadline,
            metadata,
            whole: None,
        })
    }
}
