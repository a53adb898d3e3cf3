//! Writing control frames, records and chunks.
//!
//! A message is encoded straight into the link's memory, and encoding is the user's code. So a
//! record that fits one frame is written in three steps, of which the second needs no lock:
//!
//! 1. [`Connection::transmit`] reserves the frame, writes its header, and hands the record out.
//! 2. [`Reserved::fill`] writes the sections.
//! 3. [`Connection::commit`] commits the frame, and only now counts the record as sent.
//!
//! If the call fails in between, the frame is never committed, and the peer never hears of it.

use std::time::Instant;

use super::Connection;
use crate::{
    Status,
    proto::{
        Key, Record, Side, deadline_passed,
        flow::Charge,
        parts::Parts,
        record::unencodable,
        role::Role,
        scheduler::{Chunked, Turn},
        send::Unsent,
    },
    user_code,
    wire::frame::{HEADER, Opening, RecordHeader, flag, frame_header, kind},
};

/// Less room than this is not worth a chunk's header.
const MIN_CHUNK: usize = 256;

/// Where frames are written. The methods are the link's.
pub(crate) trait FrameSink {
    fn max_frame_size(&self) -> usize;
    fn reserve_frame(&mut self, min: usize) -> Option<&mut [u8]>;
    fn commit_frame(&mut self, len: usize);
}

/// The sink has no room.
struct Full;

/// A record whose frame has been reserved. Nothing else may be written until it is committed.
pub(crate) struct Reserved {
    record: Record,
    frame: FirstFrame,
}

/// A reserved frame that has been filled, or whose message could not be encoded.
pub(crate) struct Filled {
    frame: FirstFrame,
    is_good: bool,
}

/// What has to be remembered of a record's first frame until it is committed.
#[derive(Clone, Copy)]
struct FirstFrame {
    key: Key,
    len: u32,
    /// The bytes ahead of the sections.
    prefix: u16,
    charge: Charge,
    ends: bool,
    names_method: bool,
}

impl Reserved {
    /// Encodes and drops the message, which runs the user's code.
    #[inline]
    pub(crate) fn fill(self, sink: &mut impl FrameSink) -> Filled {
        let Self { record, frame } = self;
        let sections = frame.prefix.into()..frame.len as usize;
        let is_good = match sink.reserve_frame(sections.end) {
            Some(space) => record.write(&mut space[sections]),
            None => false,
        };
        user_code::discard(record);
        Filled { frame, is_good }
    }
}

impl Connection {
    /// Writes until there is nothing left or no room, or until a record has to be filled in.
    #[inline]
    pub(crate) fn transmit(
        &mut self,
        sink: &mut impl FrameSink,
        now: impl Fn() -> Instant,
    ) -> Option<Reserved> {
        loop {
            while let Some(frame) = self.output.next_control_frame() {
                frame.encode(sink.reserve_frame(frame.len())?);
                sink.commit_frame(frame.len());
                self.output.control_frame_written();
            }
            match self.scheduler.next_turn()? {
                Turn::Record(key) => {
                    let plain = self.calls.get(key).and_then(|call| call.send.front());
                    let reserved = match plain.and_then(|record| record.plain_len()) {
                        Some(len) => {
                            self.begin_record(key, |_| RecordHeader::plain(len), sink, &now)
                        }
                        None => self.begin_any_record(key, sink, &now),
                    };
                    let reserved = reserved.ok()?;
                    self.scheduler.end_record_turn();
                    if let Some(frame) = reserved {
                        let record = self.calls.get(key)?.send.pop()?;
                        return Some(Reserved { record, frame });
                    }
                }
                Turn::Chunk(chunked) => {
                    let has_more = match chunked {
                        Chunked::Record(key) => self.continue_record(key, sink),
                        Chunked::Attachment(id) => self.continue_attachment(id, sink),
                    };
                    self.scheduler.end_chunk_turn(has_more.ok()?);
                }
            }
        }
    }

    #[inline(never)]
    fn begin_any_record(
        &mut self,
        key: Key,
        sink: &mut impl FrameSink,
        now: impl Fn() -> Instant,
    ) -> Result<Option<FirstFrame>, Full> {
        self.begin_record(key, Record::header, sink, now)
    }

    /// Begins a call's next record, unless that has to wait for the peer or for its attachment.
    /// Returns its frame if that is reserved for all of it.
    #[inline(always)]
    fn begin_record(
        &mut self,
        key: Key,
        header_of: impl FnOnce(&Record) -> RecordHeader,
        sink: &mut impl FrameSink,
        now: impl Fn() -> Instant,
    ) -> Result<Option<FirstFrame>, Full> {
        let Some(call) = self.calls.get(key) else {
            return Ok(None);
        };
        let (Some(id), Some(record)) = (call.state.id(), call.send.front()) else {
            call.send.unschedule();
            return Ok(None);
        };
        let header = header_of(record);
        let lacks_offer = header.offer != 0 && record.lacks_offer();
        let Some(charge) = call.send.window.charge_for(&header, self.peer.window) else {
            call.send.unschedule();
            return Ok(None);
        };
        if lacks_offer {
            self.prepare_attachment(key, now);
            return Ok(None);
        }
        let mut opening = None;
        if let (Some(method), Role::Client(client)) = (&call.method, &mut self.role) {
            match (client.methods.number(method), time_left(call.deadline, now)) {
                (Ok((number, named)), Ok(timeout_micros)) => {
                    opening = Some(Opening {
                        method: number,
                        name: named.then(|| method.path()),
                        timeout_micros,
                    });
                }
                (Err(status), _) | (_, Err(status)) => {
                    self.abort(key, status);
                    return Ok(None);
                }
            }
        }

        let prefix = header.prefix_len(opening.as_ref());
        let len = prefix + header.body_len() as usize;
        let fits = len <= sink.max_frame_size();
        let space = sink.reserve_frame(if fits { len } else { prefix + MIN_CHUNK });
        let mut space = space.ok_or(Full)?;
        header.encode(id, opening.as_ref(), &mut space);
        let frame = FirstFrame {
            key,
            len: len as u32,
            prefix: prefix as u16,
            charge,
            ends: header.has(flag::END),
            names_method: opening.is_some_and(|opening| opening.name.is_some()),
        };
        if fits {
            return Ok(Some(frame));
        }
        let mut parts = call.send.pop().unwrap_or_default().into_parts();
        let (len, ends) = ((prefix + parts.read_into(space)) as u32, frame.ends);
        *call.send.unsent() = Some(Box::new(Unsent { parts, ends }));
        self.scheduler.add_chunked(Chunked::Record(key));
        self.commit_first_frame(FirstFrame { len, ..frame }, sink);
        Ok(None)
    }

    #[inline]
    pub(crate) fn commit(&mut self, filled: Filled, sink: &mut impl FrameSink) {
        let Filled { frame, is_good } = filled;
        if !is_good {
            self.abort(frame.key, unencodable());
        } else if self.commit_first_frame(frame, sink) {
            self.on_record_written(frame.key, frame.ends);
        }
    }

    /// Returns false if the call has failed since the frame was reserved.
    #[inline(always)]
    fn commit_first_frame(&mut self, frame: FirstFrame, sink: &mut impl FrameSink) -> bool {
        let Some(call) = self.calls.live(frame.key) else {
            return false;
        };
        sink.commit_frame(frame.len as usize);
        call.state.open();
        call.send.window.spend(frame.charge);
        if frame.names_method
            && let (Some(method), Role::Client(client)) = (call.method.take(), &mut self.role)
        {
            client.methods.on_named(method);
        }
        call.method = None;
        if !frame.ends {
            call.send.notify_if_drained(frame.key, &mut self.output);
        }
        if let Some(id) = call.send.take_unoffered() {
            self.outgoing
                .on_offered(id, call.deadline, &mut self.timers);
        }
        true
    }

    #[inline]
    fn on_record_written(&mut self, key: Key, ends: bool) {
        if ends && self.role.side() == Side::Server {
            self.close_call(key);
        } else if let Some(call) = self.calls.get(key) {
            call.send.unschedule();
            if call.send.schedule() {
                self.scheduler.add_record(key);
            }
        }
    }

    /// Writes a MORE frame. Returns whether another is needed.
    fn continue_record(&mut self, key: Key, sink: &mut impl FrameSink) -> Result<bool, Full> {
        let Some(call) = self.calls.get(key) else {
            return Ok(false);
        };
        let (Some(id), Some(unsent)) = (call.state.id(), call.send.unsent()) else {
            return Ok(false);
        };
        write_chunk(sink, kind::MORE, id, &mut unsent.parts)?;
        let Some(done) = call.send.unsent().take_if(|unsent| unsent.parts.is_read()) else {
            return Ok(true);
        };
        self.on_record_written(key, done.ends);
        self.output.discard(done);
        Ok(false)
    }

    /// Writes a CHUNK frame. Returns whether another is needed.
    fn continue_attachment(&mut self, id: u32, sink: &mut impl FrameSink) -> Result<bool, Full> {
        let Some(parts) = self.outgoing.pulled(id) else {
            return Ok(false);
        };
        write_chunk(sink, kind::CHUNK, id, parts)?;
        let has_more = !parts.is_read();
        if !has_more {
            self.on_all_sent(id);
        }
        Ok(has_more)
    }
}

/// The timeout to send, in microseconds. A call whose deadline has passed is never sent.
#[inline]
fn time_left(deadline: Option<Instant>, now: impl Fn() -> Instant) -> Result<Option<u64>, Status> {
    let Some(deadline) = deadline else {
        return Ok(None);
    };
    // Rounded up, so that the server never gives up first.
    let left = deadline.saturating_duration_since(now());
    let micros = left.as_secs().saturating_mul(1_000_000);
    match micros.saturating_add(left.subsec_nanos().div_ceil(1000).into()) {
        0 => Err(deadline_passed()),
        micros => Ok(Some(micros)),
    }
}

fn write_chunk(
    sink: &mut impl FrameSink,
    kind: u8,
    id: u32,
    parts: &mut Parts,
) -> Result<(), Full> {
    let space = sink.reserve_frame(HEADER + MIN_CHUNK).ok_or(Full)?;
    let (front, space) = space.split_at_mut(HEADER);
    front.copy_from_slice(&frame_header(kind, 0, 0, id));
    let len = parts.read_into(space);
    sink.commit_frame(HEADER + len);
    Ok(())
}
