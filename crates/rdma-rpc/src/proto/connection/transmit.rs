//! Writing what has had to wait: control frames, records and chunks.

use std::time::Instant;

use smallvec::SmallVec;

use super::Protocol;
use crate::{
    Status,
    proto::{Key, Side, deadline_passed, parts::Parts, role::Role, scheduler::Turn, send::Unsent},
    wire::frame::{
        ControlFrame, HEADER, MAX_CONTROL_FRAME, MAX_PREFIX, Opening, flag, frame_header, kind,
    },
};

/// Less room than this is not worth a chunk's header.
const MIN_CHUNK: usize = 256;

/// Where frames are written. The methods are the link's.
pub(crate) trait FrameSink {
    fn max_frame_size(&self) -> usize;
    fn frame_room(&mut self, min: usize) -> Option<usize>;
    fn write_frame(&mut self, parts: &[&[u8]]) -> bool;
}

/// The sink has no room.
struct Full;

impl Protocol {
    pub(crate) fn has_frames_to_write(&self) -> bool {
        !self.is_clear_to_write()
    }

    /// Writes until there is nothing left or no room.
    #[inline(never)]
    pub(crate) fn transmit(&mut self, sink: &mut impl FrameSink, now: impl Fn() -> Instant) {
        while let Ok(true) = self.write_next(sink, &now) {}
    }

    /// Returns false if there was nothing to write.
    fn write_next(
        &mut self,
        sink: &mut impl FrameSink,
        now: impl Fn() -> Instant,
    ) -> Result<bool, Full> {
        if let Some(frame) = self.output.next_control_frame() {
            let bytes = &mut [0; MAX_CONTROL_FRAME][..frame.len()];
            frame.encode(bytes);
            sink.write_frame(&[bytes]).then_some(()).ok_or(Full)?;
            self.output.control_frame_written();
            return Ok(true);
        }
        match self.scheduler.next_turn() {
            None => return Ok(false),
            Some(Turn::Record(key)) => {
                let ends = self.begin_record(key, sink, now)?;
                self.scheduler.end_record_turn();
                ends.inspect(|ends| self.on_record_written(key, *ends));
            }
            Some(Turn::Chunk(key)) => {
                let has_more = self.continue_record(key, sink)?;
                self.scheduler.end_chunk_turn(has_more);
            }
        }
        Ok(true)
    }

    /// Begins a call's next record, unless that has to wait for the peer or for its offers. If all
    /// of it was written, returns whether it was the call's last.
    fn begin_record(
        &mut self,
        key: Key,
        sink: &mut impl FrameSink,
        now: impl Fn() -> Instant,
    ) -> Result<Option<bool>, Full> {
        let Some(call) = self.calls.get(key) else {
            return Ok(None);
        };
        let (Some(id), Some(record)) = (call.state.id(), call.send.front()) else {
            call.send.unschedule();
            return Ok(None);
        };
        let (header, lacks_offer) = (record.header(), record.lacks_offer());
        let Some(charge) = call.send.window.charge_for(&header, &self.peer) else {
            call.send.unschedule();
            return Ok(None);
        };
        if lacks_offer {
            self.prepare_offers(key, now);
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

        let prefix = &mut [0; MAX_PREFIX][..header.prefix_len(opening.as_ref())];
        header.encode(id, opening.as_ref(), &mut &mut *prefix);
        let names_method = opening.is_some_and(|opening| opening.name.is_some());
        let (len, ends) = (
            prefix.len() + header.body_len() as usize,
            header.has(flag::END),
        );
        let fits = len <= sink.max_frame_size();
        let room = sink.frame_room(if fits { len } else { prefix.len() + MIN_CHUNK });
        let (room, record) = (room.ok_or(Full)?, call.send.pop().unwrap_or_default());
        if fits {
            let mut parts = SmallVec::<[&[u8]; 4]>::from_slice(&[prefix]);
            record.for_each_section(|section| parts.push(section));
            sink.write_frame(&parts);
            drop(parts);
            if !record.is_own() {
                self.output.discard(record);
            }
        } else {
            let mut parts = record.into_parts();
            write_part(sink, room, prefix, &mut parts);
            *call.send.unsent() = Some(Box::new(Unsent { parts, ends }));
            self.scheduler.add_chunked(key);
        }

        call.state.open();
        call.send.window.spend(charge);
        if let (Some(method), Role::Client(client)) = (call.method.take(), &mut self.role)
            && names_method
        {
            client.methods.on_named(method);
        }
        if !ends {
            call.send.notify_if_drained(key, &mut self.output);
        }
        if let Some(tag) = call
            .destination
            .take_if(|_| self.role.side() == Side::Client)
        {
            self.output
                .send(ControlFrame::Destination { call: id, tag });
        }
        for id in call.send.take_unoffered() {
            (self.outgoing).on_offered(id, call.deadline, &mut self.timers, &mut self.output);
        }
        Ok(fits.then_some(ends))
    }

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
        let room = sink.frame_room(HEADER + MIN_CHUNK).ok_or(Full)?;
        write_part(
            sink,
            room,
            &frame_header(kind::MORE, 0, 0, id),
            &mut unsent.parts,
        );
        let Some(done) = call.send.unsent().take_if(|unsent| unsent.parts.is_read()) else {
            return Ok(true);
        };
        self.on_record_written(key, done.ends);
        self.output.discard(done);
        Ok(false)
    }
}

/// The timeout to send, in microseconds. A call whose deadline has passed is never sent.
pub(super) fn time_left(
    deadline: Option<Instant>,
    now: impl Fn() -> Instant,
) -> Result<Option<u64>, Status> {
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

/// Fills the `room` that the sink has just said it has.
fn write_part(sink: &mut impl FrameSink, room: usize, prefix: &[u8], parts: &mut Parts) {
    let mut slices = SmallVec::<[&[u8]; 4]>::from_slice(&[prefix]);
    parts.read(room - prefix.len(), |slice| slices.push(slice));
    sink.write_frame(&slices);
}
