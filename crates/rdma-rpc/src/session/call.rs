//! What a session remembers of each call.
//!
//! ```text
//! client:  waiting ── an id is free ──▶ queued ── OPEN written ──▶ started ── END, RESET ──▶ over
//!          (not run)                   (not run)                 (may have run)  or REFUSED
//! server:  OPEN ──▶ arriving ──▶ with its handler ── handler ends, END or RESET written ──▶ over
//! ```
//!
//! Only the server's last frame frees an id, even after a cancel. So the client never counts
//! fewer calls than the server, and a late frame cannot be taken for a later call's.

use std::{collections::VecDeque, sync::Arc, task::Waker};

use bytes::{Bytes, BytesMut};
use tokio::time::Instant;

use super::{intake::Ticket, reader::Retry, record::Record};
use crate::{
    Code, Method, Status, metadata::MetadataMap, server::budget::Reservation, telemetry::CallMeter,
    wire::frame::Shape,
};

/// Names a call in this process, and never a later one in the same place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    index: u32,
    serial: u32,
}

#[derive(Default)]
pub(super) struct Call {
    /// Its id on the wire, while it has one.
    pub(super) id: Option<u32>,
    /// A client's reader, or a server's handler, still exists.
    pub(super) held: bool,
    /// The peer may know of the call.
    pub(super) started: bool,
    /// It has failed on this side, and only waits for its id to be free.
    pub(super) aborted: bool,
    /// Until the first record is written or whole.
    pub(super) method: Option<Method>,
    pub(super) deadline: Option<Instant>,
    pub(super) retry: Retry,
    pub(super) code: Option<Code>,
    pub(super) meter: CallMeter,

    pub(super) outbox: VecDeque<Record>,
    pub(super) outbox_bytes: usize,
    /// Whether it is in one of the queues of calls with something to write.
    pub(super) scheduled: bool,
    pub(super) unsent: Option<Box<Unsent>>,
    pub(super) send_window: usize,
    pub(super) outgoing_large: Grant,
    /// Attachments offered and not yet taken or refused.
    pub(super) offers: u8,
    pub(super) writer: Option<Waker>,

    pub(super) headers: Option<MetadataMap>,
    pub(super) inbox: VecDeque<Message>,
    /// The trailers of a clean end, or the failure.
    pub(super) end: Option<Result<MetadataMap, Status>>,
    pub(super) assembly: Option<Box<Assembly>>,
    /// Window that the peer has used and not been given back, and the part of it already read.
    pub(super) window_used: usize,
    pub(super) window_read: usize,
    pub(super) incoming_large: Grant,
    /// Room in the server's budget for the last large thing that the handler took.
    pub(super) reservation: Option<Arc<Reservation>>,
    pub(super) waits_for_room: u32,
    pub(super) reader: Option<Waker>,
}

/// Where a message above the window stands, with its size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Grant {
    #[default]
    None,
    Announced(u32),
    Granted(u32),
}

/// The rest of a record whose first frame has been written.
pub(super) struct Unsent {
    pub(super) parts: VecDeque<Bytes>,
    pub(super) ends: bool,
}

/// A record whose first frame has arrived.
pub(super) struct Assembly {
    pub(super) shape: Shape,
    pub(super) missing: u64,
    /// `None` if the record is being discarded.
    pub(super) bytes: Option<BytesMut>,
    pub(super) cost: usize,
}

/// A received message. It holds no handle, so it can be dropped under the lock.
pub(crate) struct Message {
    pub(super) bytes: Bytes,
    pub(super) attachment: Option<Box<Received>>,
    /// What it took from the window.
    pub(super) cost: usize,
}

pub(super) enum Received {
    Data(Bytes),
    Offer {
        ticket: Ticket,
        len: usize,
        deadline: Option<Instant>,
    },
}

impl Call {
    pub(super) fn unread_bytes(&self) -> usize {
        self.inbox.iter().map(|message| message.bytes.len()).sum()
    }

    /// Makes a finished call as new. Field by field, that is a fraction of the cost of assigning.
    #[inline]
    fn reset(&mut self) {
        const KEPT_CAPACITY: usize = 8;
        let Self {
            // Finishing has cleared these.
            id: _,
            outbox_bytes: _,
            unsent: _,
            writer: _,
            reader: _,
            meter: _,
            // The next call sets these.
            deadline: _,
            send_window: _,
            held,
            started,
            aborted,
            method,
            retry,
            code,
            outbox,
            scheduled,
            outgoing_large,
            offers,
            headers,
            inbox,
            end,
            assembly,
            window_used,
            window_read,
            incoming_large,
            reservation,
            waits_for_room,
        } = self;
        (*held, *started, *aborted, *scheduled) = (false, false, false, false);
        (*outgoing_large, *incoming_large) = (Grant::None, Grant::None);
        (*offers, *window_used, *window_read, *waits_for_room) = (0, 0, 0, 0);
        (*retry, *code) = (Retry::Never, None);
        (*method, *headers, *end, *assembly, *reservation) = (None, None, None, None, None);
        if inbox.capacity().max(outbox.capacity()) > KEPT_CAPACITY {
            inbox.shrink_to(1);
            outbox.shrink_to(1);
        }
    }

    /// Whether nothing more will be written.
    pub(super) fn is_over(&self) -> bool {
        self.aborted || self.started && self.id.is_none()
    }
}

/// The calls of a session. A place is reused with its queues, so that a call allocates nothing.
#[derive(Default)]
pub(super) struct Calls {
    /// The serial is odd while the place is taken.
    places: Vec<(u32, Call)>,
    free: Vec<u32>,
}

impl Calls {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.places.len() - self.free.len()
    }

    #[inline]
    pub(super) fn insert(&mut self) -> (Key, &mut Call) {
        let index = self.free.pop().unwrap_or_else(|| {
            let call = Call {
                inbox: VecDeque::with_capacity(1),
                outbox: VecDeque::with_capacity(1),
                ..Call::default()
            };
            self.places.push((0, call));
            self.places.len() as u32 - 1
        });
        let (serial, call) = &mut self.places[index as usize];
        *serial = serial.wrapping_add(1);
        (
            Key {
                index,
                serial: *serial,
            },
            call,
        )
    }

    #[inline]
    pub(super) fn get(&mut self, key: Key) -> Option<&mut Call> {
        let (serial, call) = self.places.get_mut(key.index as usize)?;
        (*serial == key.serial).then_some(call)
    }

    /// Frees the place of a call whose queues are empty.
    #[inline]
    pub(super) fn remove(&mut self, key: Key) {
        let (serial, call) = &mut self.places[key.index as usize];
        debug_assert!(*serial == key.serial);
        *serial = serial.wrapping_add(1);
        call.reset();
        self.free.push(key.index);
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Key, &Call)> {
        let taken = (0..)
            .zip(&self.places)
            .filter(|(_, (serial, _))| serial % 2 == 1);
        taken.map(|(index, (serial, call))| {
            (
                Key {
                    index,
                    serial: *serial,
                },
                call,
            )
        })
    }
}
