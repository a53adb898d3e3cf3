//! The sender's side of a large attachment.
//!
//! ```text
//! offered ── READY ──▶ a piece is queued on the lane, cancelled or not ── the last ──▶ resolved
//!    ├────── PULL ───▶ chunks go on the main queue ────────────────────── the last ──▶ resolved
//!    └────── DECLINE, at any point ──────────────────────────────────────────────────▶ resolved
//! ```
//!
//! A READY may be on its way at any time, and its receive cannot be taken back. So the sender
//! never just drops an offer: it sends WITHDRAW, and keeps the data until DECLINE answers.

use std::{
    collections::{BTreeMap, VecDeque},
    task::{Context, Poll},
};

use bytes::Bytes;
use rdma_transport::internal::{LaneKey, LaneState, Link, MAX_PIECE};
use tokio::time::Instant;

use super::{
    Role,
    call::Key,
    record::Record,
    send::{Full, write_continuation},
    state::{Bulk, State, Timer},
};
use crate::{
    Error, telemetry,
    wire::{
        frame::{Signal, kind},
        violation,
    },
};

/// Offers that one side may have unresolved, on a connection and on one call.
pub(super) const MAX_OFFERS: usize = 1024;
const MAX_OFFERS_PER_CALL: u8 = 16;
/// Data in more segments than this is copied.
pub(super) const MAX_SEGMENTS: usize = 1024;

pub(super) struct Offer {
    data: Data,
    call: Key,
    deadline: Option<Instant>,
    pulled: bool,
    withdrawn: bool,
}

/// The bytes not yet asked for, and a key for each segment or for none.
pub(super) struct Data {
    segments: VecDeque<Bytes>,
    keys: VecDeque<LaneKey>,
}

/// How a record's attachment will be offered.
pub(super) struct Plan {
    keys: VecDeque<LaneKey>,
}

impl Plan {
    pub(super) fn must_wait(on_call: u8, on_connection: usize) -> bool {
        on_call >= MAX_OFFERS_PER_CALL || on_connection >= MAX_OFFERS
    }

    pub(super) fn next_id(last: u32, offers: &BTreeMap<u32, Offer>) -> u32 {
        let mut id = last.wrapping_add(1);
        while id == 0 || offers.contains_key(&id) {
            id = id.wrapping_add(1);
        }
        id
    }

    /// `None` while a segment is being registered.
    pub(super) fn new(record: &Record, link: &mut Link, cx: &Context<'_>) -> Option<Self> {
        let segments = &record.sections.as_ref()?.attachment;
        let keys = match link.lane() {
            Some(lane)
                if lane.state() != LaneState::Unavailable && segments.len() <= MAX_SEGMENTS =>
            {
                let keys = segments.iter().map(|segment| lane.poll_key(cx, segment));
                let Poll::Ready(keys) = all_keys(keys) else {
                    return None;
                };
                keys.inspect(|_| lane.anticipate())
            }
            _ => None,
        };
        Some(Self {
            keys: keys.unwrap_or_default(),
        })
    }

    pub(super) fn segments(&self) -> u16 {
        self.keys.len() as u16
    }

    /// Takes the data out of the record, and leaves the sizes of its segments in its place.
    pub(super) fn detach(self, record: &mut Record) -> Data {
        let attachment = &mut record.sections.get_or_insert_default().attachment;
        let listed = attachment.iter().take(self.keys.len());
        let sizes = listed
            .flat_map(|segment| (segment.len() as u32).to_le_bytes())
            .collect();
        Data {
            segments: std::mem::replace(attachment, vec![sizes]).into(),
            keys: self.keys,
        }
    }
}

/// A key for every segment, or `None` if any has to be copied. Starts every registration.
pub(super) fn all_keys(
    polls: impl Iterator<Item = Poll<Option<LaneKey>>>,
) -> Poll<Option<VecDeque<LaneKey>>> {
    let mut keys = VecDeque::new();
    let mut pending = false;
    for poll in polls {
        match poll {
            Poll::Ready(Some(key)) => keys.push_back(key),
            Poll::Ready(None) => return Poll::Ready(None),
            Poll::Pending => pending = true,
        }
    }
    if pending {
        Poll::Pending
    } else {
        Poll::Ready(Some(keys))
    }
}

impl State {
    pub(super) fn make_offer(&mut self, id: u32, key: Key, data: Data) {
        let deadline = self.calls.get(key).and_then(|call| {
            call.offers += 1;
            call.deadline
        });
        self.timers
            .extend(deadline.map(|at| (at, Timer::Offer(id))));
        self.last_offer = id;
        let offer = Offer {
            data,
            call: key,
            deadline,
            pulled: false,
            withdrawn: false,
        };
        self.offers.insert(id, offer);
    }

    pub(super) fn on_ready(&mut self, id: u32, len: usize, link: &mut Link) -> Result<(), Error> {
        let unlawful = || {
            violation(format_args!(
                "it asked for {len} B that offer {id} does not have"
            ))
        };
        let offer = self.offers.get_mut(&id).filter(|offer| !offer.pulled);
        let Data { segments, keys } = &mut offer.ok_or_else(unlawful)?.data;
        let (segment, key) = segments
            .front_mut()
            .zip(keys.front())
            .ok_or_else(unlawful)?;
        if !(1..=MAX_PIECE.min(segment.len())).contains(&len) {
            return Err(unlawful());
        }
        let piece = segment.split_to(len);
        link.lane().map_or(Ok(()), |lane| lane.send(piece, key))?;
        if segments
            .pop_front_if(|segment| segment.is_empty())
            .is_some()
        {
            keys.pop_front();
        }
        if segments.is_empty() {
            self.resolve_offer(id);
        }
        Ok(())
    }

    pub(super) fn on_pull(&mut self, id: u32) -> Result<(), Error> {
        let offer = self.offers.get_mut(&id).filter(|offer| !offer.pulled);
        let offer =
            offer.ok_or_else(|| violation(format_args!("it pulled the unknown offer {id}")))?;
        offer.pulled = true;
        offer.data.keys.clear();
        telemetry::fallback("attachment");
        if !offer.withdrawn {
            self.bulk.push_back(Bulk::Attachment(id));
        }
        Ok(())
    }

    /// Writes a CHUNK frame. Returns whether another is needed.
    pub(super) fn write_chunk(&mut self, id: u32, link: &mut Link) -> Result<bool, Full> {
        let Some(offer) = self.offers.get_mut(&id).filter(|offer| !offer.withdrawn) else {
            return Ok(false);
        };
        write_continuation(link, kind::CHUNK, id, &mut offer.data.segments)?;
        let more = !offer.data.segments.is_empty();
        if !more {
            self.resolve_offer(id);
        }
        Ok(more)
    }

    pub(super) fn withdraw(&mut self, id: u32) {
        if let Some(offer) = self.offers.get_mut(&id).filter(|offer| !offer.withdrawn) {
            offer.withdrawn = true;
            self.signal(Signal::Withdraw { offer: id });
        }
    }

    /// A client's call has failed. A server's offers stand, since the client may have their
    /// messages; it refuses those that it does not want.
    pub(super) fn withdraw_offers_of(&mut self, key: Key) {
        if self.role == Role::Client && self.calls.get(key).is_some_and(|call| call.offers > 0) {
            let of_call = self.offers.iter().filter(|(_, offer)| offer.call == key);
            for id in of_call.map(|(id, _)| *id).collect::<Vec<_>>() {
                self.withdraw(id);
            }
        }
    }

    pub(super) fn resolve_offer(&mut self, id: u32) {
        let Some(offer) = self.offers.remove(&id) else {
            return;
        };
        if let Some(deadline) = offer.deadline {
            self.timers.remove(&(deadline, Timer::Offer(id)));
        }
        if let Some(call) = self.calls.get(offer.call) {
            call.offers -= 1;
        }
        self.ready.extend(self.parked.drain(..));
    }
}
