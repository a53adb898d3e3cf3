//! Writing signals, records and chunks into send slots.

use std::{collections::VecDeque, task::Context};

use bytes::{Buf, Bytes};
use rdma_transport::internal::Link;
use tokio::time::Instant;

use super::{
    Role,
    call::{Grant, Key, Unsent},
    offer::Plan,
    record::{Record, window_cost},
    state::{Bulk, Methods, State, backlog_cost, deadline_passed},
    writer::BACKLOG,
};
use crate::{
    Method, Status,
    method::is_valid_path,
    wire::frame::{HEADER, Opening, Shape, UNNUMBERED, claim, flag, header, kind},
};

/// The most methods that get a number on one connection.
pub(super) const MAX_METHODS: usize = 1024;
/// Small records overtake chunks, but only so many in a row.
const RECORDS_PER_CHUNK: u8 = 64;
/// Less room than this is not worth a chunk's header.
const MIN_CHUNK: usize = 256;

/// The link has no slot or credit.
pub(super) struct Full;

impl State {
    /// Writes until there is nothing left, or no room.
    #[inline]
    pub(super) fn write(&mut self, link: &mut Link, cx: &Context<'_>) {
        if !self.parked.is_empty() {
            self.ready.extend(self.parked.drain(..));
        }
        let _ = self.write_all(link, cx);
    }

    #[inline]
    fn write_all(&mut self, link: &mut Link, cx: &Context<'_>) -> Result<(), Full> {
        loop {
            while let Some(signal) = self.signals.front() {
                signal.encode(link.room(signal.len()).ok_or(Full)?);
                link.commit(signal.len());
                self.signals.pop_front();
            }
            let chunk_is_due =
                self.ready.is_empty() || self.records_since_chunk >= RECORDS_PER_CHUNK;
            if chunk_is_due && let Some(&bulk) = self.bulk.front() {
                let more = match bulk {
                    Bulk::Record(key) => self.continue_record(key, link)?,
                    Bulk::Attachment(offer) => self.write_chunk(offer, link)?,
                };
                self.records_since_chunk = 0;
                self.bulk.pop_front();
                self.bulk.extend(more.then_some(bulk));
            } else if let Some(&key) = self.ready.front() {
                self.begin_record(key, link, cx)?;
                self.records_since_chunk = self.records_since_chunk.saturating_add(1);
                self.ready.pop_front();
            } else {
                return Ok(());
            }
        }
    }

    /// Writes the first frame of a call's next record, unless that has to wait for the peer.
    #[inline]
    fn begin_record(&mut self, key: Key, link: &mut Link, cx: &Context<'_>) -> Result<(), Full> {
        let Some(call) = self.calls.get(key) else {
            return Ok(());
        };
        let (Some(id), Some(record)) = (call.id, call.outbox.front()) else {
            call.scheduled = false;
            return Ok(());
        };
        let mut shape = record.shape();
        let cost = match call.outgoing_large {
            Grant::None => window_cost(&shape),
            Grant::Granted(_) => 0,
            Grant::Announced(_) => usize::MAX,
        };
        if cost > call.send_window {
            call.scheduled = false;
            return Ok(());
        }
        let mut plan = None;
        if shape.offer != 0 {
            let crowded = Plan::must_wait(call.offers, self.offers.len());
            plan = (!crowded).then(|| Plan::new(record, link, cx)).flatten();
            let Some(plan) = &plan else {
                self.parked.push(key);
                return Ok(());
            };
            (shape.offer, shape.segments) = (
                Plan::next_id(self.last_offer, &self.offers),
                plan.segments(),
            );
        }
        let opening = match call
            .method
            .as_ref()
            .map(|method| self.methods.opening(method, call.deadline))
        {
            None => None,
            Some(Ok(opening)) => Some(opening),
            Some(Err(status)) => {
                self.abort(key, status);
                return Ok(());
            }
        };

        let prefix = shape.prefix_len(opening.as_ref());
        let whole = prefix + shape.body_len() as usize;
        let fits = whole <= link.max_frame();
        let mut space = link.room(if fits { whole } else { prefix }).ok_or(Full)?;
        shape.encode(id, opening.as_ref(), &mut space);
        if let Some(opening) = opening {
            let named = opening.name.is_some();
            let method = call.method.take();
            self.methods.note_use(named.then_some(method).flatten());
        }
        call.started = true;
        call.send_window -= cost;
        call.outgoing_large = match shape.has(flag::ANNOUNCE) {
            true => Grant::Announced(shape.message),
            false => Grant::None,
        };
        let Some(mut record) = call.outbox.pop_front() else {
            return Ok(());
        };
        call.outbox_bytes -= backlog_cost(&record);
        if call.outbox_bytes < BACKLOG / 2 && !shape.has(flag::END) {
            self.wakers.extend(call.writer.take());
        }
        let offered = plan.map(|plan| plan.detach(&mut record));
        if fits {
            write_sections(&record, &mut space);
            link.commit(whole);
        } else {
            let mut parts = into_parts(record);
            let len = gather(&mut parts, space);
            link.commit(prefix + len);
            let ends = shape.has(flag::END);
            call.unsent = Some(Box::new(Unsent { parts, ends }));
            self.bulk.push_back(Bulk::Record(key));
        }
        if let Some(offered) = offered {
            self.make_offer(shape.offer, key, offered);
        }
        if fits {
            self.record_written(key, &shape);
        }
        Ok(())
    }

    /// Writes a MORE frame. Returns whether another is needed.
    fn continue_record(&mut self, key: Key, link: &mut Link) -> Result<bool, Full> {
        let Some(call) = self.calls.get(key) else {
            return Ok(false);
        };
        let (Some(id), Some(unsent)) = (call.id, &mut call.unsent) else {
            return Ok(false);
        };
        write_continuation(link, kind::MORE, id, &mut unsent.parts)?;
        if !unsent.parts.is_empty() {
            return Ok(true);
        }
        let flags = if unsent.ends { flag::END } else { 0 };
        call.unsent = None;
        self.record_written(
            key,
            &Shape {
                flags,
                ..Shape::default()
            },
        );
        Ok(false)
    }

    #[inline]
    fn record_written(&mut self, key: Key, shape: &Shape) {
        if self.role == Role::Server && shape.has(flag::END) {
            return self.finish(key);
        }
        if let Some(call) = self.calls.get(key) {
            call.scheduled = !call.outbox.is_empty();
            if call.scheduled {
                self.ready.push_back(key);
            }
        }
    }
}

impl Methods {
    /// How a call to `method` begins now. A call whose deadline has passed is never sent.
    #[inline]
    fn opening<'a>(
        &mut self,
        method: &'a Method,
        deadline: Option<Instant>,
    ) -> Result<Opening<&'a str>, Status> {
        let path = method.path();
        let is_path = |known: &Method| std::ptr::eq(known.path(), path);
        let known = match self.by_number.get(usize::from(self.last_used)) {
            Some(last) if is_path(last) => Some(self.last_used),
            _ => self.by_path.get(path).copied(),
        };
        if known.is_none() && !is_valid_path(path.as_bytes()) {
            return Err(Status::invalid_argument(format!(
                "the method {path:?} is not a path like /package.Service/Method \
                 of at most 255 printable characters"
            )));
        }
        self.last_used = known.unwrap_or(match self.by_number.len() {
            MAX_METHODS.. => UNNUMBERED,
            next => next as u16,
        });
        let timeout_micros = match deadline.map(|at| at.saturating_duration_since(Instant::now())) {
            Some(left) if left.is_zero() => return Err(deadline_passed()),
            // Rounded up, so that the server never gives up first.
            left => left.map(|left| {
                left.as_nanos()
                    .div_ceil(1000)
                    .try_into()
                    .unwrap_or(u64::MAX)
            }),
        };
        Ok(Opening {
            method: self.last_used,
            name: known.is_none().then_some(path),
            timeout_micros,
        })
    }

    /// The last opening has been written. If it named its method, the peer now knows the number.
    #[inline]
    fn note_use(&mut self, named: Option<Method>) {
        if let Some(method) = named
            && self.last_used != UNNUMBERED
        {
            self.by_path.insert(method.path().into(), self.last_used);
            self.by_number.push(method);
        }
    }
}

#[inline]
fn write_sections(record: &Record, space: &mut &mut [u8]) {
    let copy =
        |bytes: &Bytes, space: &mut &mut [u8]| claim(space, bytes.len()).copy_from_slice(bytes);
    if let Some(sections) = &record.sections {
        copy(&sections.metadata, space);
    }
    if let Some(payload) = &record.payload {
        payload.write(claim(space, payload.len()));
    }
    if let Some(sections) = &record.sections {
        for part in sections.attachment.iter().chain([&sections.status]) {
            copy(part, space);
        }
    }
}

fn into_parts(record: Record) -> VecDeque<Bytes> {
    let sections = *record.sections.unwrap_or_default();
    let mut parts = VecDeque::from([sections.metadata]);
    parts.extend(record.payload.map(|payload| payload.into_bytes()));
    parts.extend(sections.attachment);
    parts.push_back(sections.status);
    parts.retain(|part| !part.is_empty());
    parts
}

/// Writes a MORE or a CHUNK frame with as much of `parts` as fits. Returns how much that was.
pub(super) fn write_continuation(
    link: &mut Link,
    kind: u8,
    id: u32,
    parts: &mut VecDeque<Bytes>,
) -> Result<usize, Full> {
    let (front, space) = link
        .room(HEADER + MIN_CHUNK)
        .ok_or(Full)?
        .split_at_mut(HEADER);
    front.copy_from_slice(&header(kind, 0, 0, id));
    let len = gather(parts, space);
    link.commit(HEADER + len);
    Ok(len)
}

fn gather(parts: &mut VecDeque<Bytes>, mut space: &mut [u8]) -> usize {
    let room = space.len();
    while let Some(part) = parts.front_mut().filter(|_| !space.is_empty()) {
        let len = part.len().min(space.len());
        part.copy_to_slice(claim(&mut space, len));
        parts.pop_front_if(|part| part.is_empty());
    }
    room - space.len()
}
