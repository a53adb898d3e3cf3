//! The receiver's side of a large attachment.
//!
//! ```text
//! untaken ── a destination ──▶ choosing ─┬─▶ direct: receives posted, READY each ─┬─▶ complete
//!                                        └─▶ pulling: PULL, then chunks ──────────┘
//! ```
//!
//! Giving up at any point sends DECLINE and forgets the intake. Receives that are already posted
//! keep their buffers, and the sender fills them all the same.

use std::{
    collections::{BTreeMap, VecDeque},
    task::{Context, Poll, Waker},
};

use bytes::{Buf, Bytes};
use rdma_transport::internal::{Lane, LaneKey, LaneState, MAX_PIECE};
use tokio::time::Instant;

use super::{
    attachments::scatter,
    call::{Key, Received},
    offer::{MAX_OFFERS, MAX_SEGMENTS, all_keys},
    state::{State, Timer},
};
use crate::{
    Error,
    memory::Buffer,
    wire::{
        frame::{Shape, Signal},
        violation,
    },
};

/// Each READY commits the sender, so this much may have to land after a cancel, and ahead of the
/// next attachment.
const MAX_POSTED_BYTES: usize = 8 << 20;

/// Names an intake, and never a later one for which the peer uses the same offer id.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ticket {
    offer: u32,
    serial: u64,
}

pub(super) struct Intake {
    serial: u64,
    phase: Phase,
    /// Bytes not yet asked for on the lane, or not yet arrived in chunks.
    remaining: usize,
    /// What is left of each of the sender's segments, which no piece may cross.
    cuts: VecDeque<usize>,
    destination: VecDeque<Buffer>,
    deadline: Option<Instant>,
    pub(super) waker: Option<Waker>,
}

enum Phase {
    Untaken,
    Choosing,
    Direct {
        keys: VecDeque<LaneKey>,
        posted: usize,
    },
    Pulling,
    Complete,
}

impl Intake {
    pub(super) fn is_complete(&self) -> bool {
        matches!(self.phase, Phase::Complete)
    }

    fn complete(&mut self, wakers: &mut Vec<Waker>) {
        self.phase = Phase::Complete;
        self.destination.clear();
        wakers.extend(self.waker.take());
    }

    /// The keys for moving it directly, or `None` if it has to come in chunks.
    fn poll_route(&self, lane: &mut Lane, cx: &Context<'_>) -> Poll<Option<VecDeque<LaneKey>>> {
        if self.cuts.is_empty() || lane.state() == LaneState::Unavailable {
            return Poll::Ready(None);
        }
        lane.open();
        match all_keys(
            self.destination
                .iter()
                .map(|buffer| lane.poll_key(cx, buffer)),
        ) {
            Poll::Ready(Some(_)) if lane.state() == LaneState::Pending => Poll::Pending,
            decided => decided,
        }
    }

    /// Posts the receive for the next piece, and returns its size.
    fn post_piece(&mut self, lane: &mut Lane) -> Option<usize> {
        let Phase::Direct { keys, posted } = &mut self.phase else {
            return None;
        };
        let (cut, buffer) = self.cuts.front_mut().zip(self.destination.front_mut())?;
        let len = MAX_PIECE.min(*cut).min(buffer.len());
        lane.receive(buffer.split_to(len), keys.front()?);
        *cut -= len;
        *posted += 1;
        self.remaining -= len;
        self.cuts.pop_front_if(|cut| *cut == 0);
        if self
            .destination
            .pop_front_if(|buffer| buffer.is_empty())
            .is_some()
        {
            keys.pop_front();
        }
        Some(len)
    }
}

impl Ticket {
    pub(super) fn find(self, intakes: &mut BTreeMap<u32, Intake>) -> Option<&mut Intake> {
        let intake = intakes.get_mut(&self.offer)?;
        (intake.serial == self.serial).then_some(intake)
    }
}

impl State {
    pub(super) fn on_offer(
        &mut self,
        key: Key,
        shape: &Shape,
        mut sizes: Bytes,
    ) -> Result<Received, Error> {
        let (id, len) = (shape.offer, shape.attachment as usize);
        let cuts: VecDeque<_> = (0..shape.segments)
            .map(|_| sizes.get_u32_le() as usize)
            .collect();
        let adds_up = cuts.is_empty() || cuts.iter().sum::<usize>() == len;
        if len == 0 || !adds_up || cuts.contains(&0) || cuts.len() > MAX_SEGMENTS {
            return Err(violation("an attachment whose segments do not add up"));
        } else if self.untaken_intakes >= MAX_OFFERS || self.intakes.contains_key(&id) {
            return Err(violation("too many attachments on offer, or one id twice"));
        }
        let deadline = self.calls.get(key).and_then(|call| call.deadline);
        self.timers
            .extend(deadline.map(|at| (at, Timer::Intake(id))));
        self.untaken_intakes += 1;
        self.intakes_begun += 1;
        let serial = self.intakes_begun;
        let intake = Intake {
            serial,
            phase: Phase::Untaken,
            remaining: len,
            cuts,
            destination: VecDeque::new(),
            deadline,
            waker: None,
        };
        self.intakes.insert(id, intake);
        let ticket = Ticket { offer: id, serial };
        Ok(Received::Offer {
            ticket,
            len,
            deadline,
        })
    }

    /// Gives an intake somewhere to go. `destination` has room for all of it.
    pub(super) fn fetch(&mut self, ticket: Ticket, mut destination: VecDeque<Buffer>) {
        let Some(intake) = ticket.find(&mut self.intakes) else {
            return;
        };
        let mut needed = intake.remaining;
        destination.retain_mut(|buffer| {
            buffer.truncate(needed);
            needed -= buffer.len();
            !buffer.is_empty()
        });
        (intake.phase, intake.destination) = (Phase::Choosing, destination);
        self.untaken_intakes -= 1;
        self.fetching.push_back(ticket);
        self.needs_driver = true;
    }

    /// Asks for more, a piece from each intake in turn.
    #[inline]
    pub(super) fn advance_intakes(&mut self, lane: &mut Lane, cx: &Context<'_>) {
        let mut stuck = 0;
        while stuck < self.fetching.len()
            && let Some(ticket) = self.fetching.pop_front()
        {
            match self.advance_intake(ticket, lane, cx) {
                Poll::Ready(more) => {
                    stuck = 0;
                    self.fetching.extend(more.then_some(ticket));
                }
                Poll::Pending => {
                    stuck += 1;
                    self.fetching.push_back(ticket);
                }
            }
        }
    }

    /// Takes one step. Returns whether there are more to take.
    fn advance_intake(&mut self, ticket: Ticket, lane: &mut Lane, cx: &Context<'_>) -> Poll<bool> {
        let Some(intake) = ticket.find(&mut self.intakes) else {
            return Poll::Ready(false);
        };
        if let Phase::Choosing = intake.phase {
            let Some(keys) = std::task::ready!(intake.poll_route(lane, cx)) else {
                intake.phase = Phase::Pulling;
                self.signal(Signal::Pull {
                    offer: ticket.offer,
                });
                return Poll::Ready(false);
            };
            intake.phase = Phase::Direct { keys, posted: 0 };
        }
        let posted_bytes: usize = self.posted_pieces.iter().map(|(_, len)| len).sum();
        if lane.receive_room() == 0 || posted_bytes >= MAX_POSTED_BYTES {
            return Poll::Pending;
        }
        let Some(len) = intake.post_piece(lane) else {
            return Poll::Ready(false);
        };
        let more = intake.remaining > 0;
        self.posted_pieces.push_back((ticket, len));
        self.signal(Signal::Ready {
            offer: ticket.offer,
            bytes: len as u32,
        });
        Poll::Ready(more)
    }

    pub(super) fn on_landed(&mut self) {
        if let Some((ticket, _)) = self.posted_pieces.pop_front()
            && let Some(intake) = ticket.find(&mut self.intakes)
            && let Phase::Direct { posted, .. } = &mut intake.phase
        {
            *posted -= 1;
            if *posted == 0 && intake.remaining == 0 {
                intake.complete(&mut self.wakers);
            }
        }
    }

    /// Chunks of an intake that was given up may still be arriving, and are ignored.
    pub(super) fn on_chunk(&mut self, id: u32, data: &[u8]) -> Result<(), Error> {
        let Some(intake) = self.intakes.get_mut(&id) else {
            return Ok(());
        };
        if !matches!(intake.phase, Phase::Pulling) || data.len() > intake.remaining {
            return Err(violation("a chunk that was not asked for"));
        }
        scatter(data, &mut intake.destination);
        intake.remaining -= data.len();
        if intake.remaining == 0 {
            intake.complete(&mut self.wakers);
        }
        Ok(())
    }

    /// Refuses an offer in a record that is being discarded.
    #[inline]
    pub(super) fn decline_unseen(&mut self, offer: u32) {
        if offer != 0 {
            self.signal(Signal::Decline { offer });
        }
    }

    /// Gives an intake up, unless its data is all here.
    pub(super) fn abandon_intake(&mut self, id: u32) {
        if self
            .intakes
            .get(&id)
            .is_some_and(|intake| !intake.is_complete())
        {
            self.remove_intake(id);
            self.signal(Signal::Decline { offer: id });
        }
    }

    /// Whoever could have taken an intake's data is gone.
    pub(super) fn release_intake(&mut self, ticket: Ticket) {
        if ticket.find(&mut self.intakes).is_some() {
            self.abandon_intake(ticket.offer);
            self.remove_intake(ticket.offer);
        }
    }

    fn remove_intake(&mut self, id: u32) {
        let Some(intake) = self.intakes.remove(&id) else {
            return;
        };
        if let Some(deadline) = intake.deadline {
            self.timers.remove(&(deadline, Timer::Intake(id)));
        }
        self.untaken_intakes -= usize::from(matches!(intake.phase, Phase::Untaken));
        self.wakers.extend(intake.waker);
    }

    pub(super) fn drop_attachments(&mut self) {
        self.offers.clear();
        for id in self.intakes.keys().copied().collect::<Vec<_>>() {
            self.abandon_intake(id);
        }
    }
}
