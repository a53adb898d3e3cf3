//! The pieces that one rail has to send, and posting them.

use std::{
    collections::VecDeque,
    ops::Range,
    task::{Poll, Waker, ready},
};

use super::{Sends, fetch::Fetch, outgoing::Phase, staging::Staging};
use crate::{
    fabric::Payload,
    memory::{
        copier::buffer_size,
        layout::{Gather, Padding, SourceLayout},
    },
    stats::Counters,
    transfer::{
        TransferEvent, WINDOW,
        event::Output,
        lane::{Loss, Open},
        recall::Recalls,
    },
};

/// Pieces share a doorbell and a completion until they come to this much.
const BATCH_BYTES: usize = 128 << 10;

#[derive(Default)]
pub(super) struct Outlet {
    /// The pieces that the peer has posted receives for, in the order of those. `None` is a filler, for an early
    /// receive that has nothing to take.
    pub(super) queue: VecDeque<Option<Asked>>,
    in_flight: usize,
    pub(super) recalls: Recalls,
    pub(super) staging: Staging,
    /// How many at the front of the queue have been fetched from device memory, or need not be.
    looked_at: usize,
    /// The size of the host buffers for that, until they have been sent.
    fetched: usize,
}

pub(super) struct Asked {
    pub(super) id: u32,
    range: Range<usize>,
    is_padded: bool,
    fetch: Option<Box<Fetch>>,
}

impl Outlet {
    /// Returns the piece's number.
    #[inline]
    pub(super) fn push(&mut self, id: u32, range: Range<usize>, is_padded: bool) -> u64 {
        self.queue.push_back(Some(Asked {
            id,
            range,
            is_padded,
            fetch: None,
        }));
        self.recalls.issue()
    }

    pub(super) fn push_filler(&mut self) {
        self.queue.push_back(None);
        self.recalls.issue();
    }

    /// Returns the pieces that will now never be sent.
    pub(super) fn on_lane_lost(&mut self) -> impl Iterator<Item = Asked> {
        (self.in_flight, self.looked_at, self.fetched) = (0, 0, 0);
        self.staging = Staging::None;
        self.recalls.on_lane_lost();
        self.queue.drain(..).flatten()
    }
}

#[cold]
fn unsendable() -> Loss {
    Loss::because("a piece cannot be sent from this device").lasting()
}

impl Sends {
    #[inline]
    pub(in crate::transfer) fn on_sent(&mut self, rail: usize, piece: Gather, counters: &Counters) {
        let outlet = &mut self.outlets[rail];
        outlet.in_flight -= 1;
        outlet.recalls.on_completed();
        counters.direct_bytes.add(piece.len() - piece.staged());
        if piece.is_copy {
            outlet.fetched -= buffer_size(piece.len());
        }
        (piece.into_slot().into_iter()).for_each(|slot| outlet.staging.put_back(slot));
    }

    /// Posts the pieces in a rail's queue that there is room for.
    pub(super) fn post_on(
        &mut self,
        (rail, open): (usize, &mut Open),
        waker: &Waker,
        counters: &Counters,
        out: &mut Output,
    ) -> Result<(), Loss> {
        if self.has_had_device {
            self.fetch_ahead((rail, open), waker, out);
        }
        loop {
            let mut bytes = 0;
            while bytes < BATCH_BYTES
                && self.outlets[rail].in_flight < open.depths.send
                && !self.outlets[rail].queue.is_empty()
                && let Poll::Ready(piece) = self.cut((rail, open), waker, out)?
            {
                bytes += piece.len();
                self.outlets[rail].in_flight += 1;
                counters.copied_bytes.add(piece.staged());
                self.batch.push(Payload::Piece(piece));
            }
            if bytes == 0 {
                return Ok(());
            }
            counters.sends.add(self.batch.len());
            counters.doorbells.add(1);
            open.on_traffic();
            // Always signalled: the memory is the caller's, who may be waiting for it.
            let posted = open.queue().endpoint.post_sends(&mut self.batch, true);
            posted.map_err(Loss::fault)?;
        }
    }

    /// Begins to copy the queued pieces of device memory that this card cannot send in place, up to a window of them.
    #[inline(never)]
    fn fetch_ahead(&mut self, (rail, open): (usize, &Open), waker: &Waker, out: &mut Output) {
        let outlet = &mut self.outlets[rail];
        while let Some(next) = outlet
            .queue
            .get_mut(outlet.looked_at)
            .filter(|_| outlet.fetched < WINDOW)
        {
            if let Some(asked) = next
                && let Some(transfer) = self
                    .transfers
                    .get_mut(&asked.id)
                    .filter(|it| it.is_on_device())
            {
                match transfer.poll_card(&open.device, waker) {
                    Poll::Pending => return,
                    Poll::Ready(Ok(_)) => {}
                    Poll::Ready(Err(reason)) => {
                        asked.fetch = Some(Box::new(Fetch::begin(
                            &transfer.source,
                            asked.range.clone(),
                        )));
                        outlet.fetched += buffer_size(asked.range.len());
                        transfer.on_copied(asked.id, reason, out);
                    }
                }
            }
            outlet.looked_at += 1;
        }
    }

    /// Takes the first piece out of a queue, unless it has to wait for a key, a staging slot or a copy.
    #[inline]
    fn cut(
        &mut self,
        (rail, open): (usize, &Open),
        waker: &Waker,
        out: &mut Output,
    ) -> Poll<Result<Gather, Loss>> {
        let (outlet, device) = (&mut self.outlets[rail], &open.device);
        let mut take_slot = || {
            ready!(outlet.staging.poll_ready(waker, device)).map_err(|_| unsendable())?;
            (outlet.staging.take()).map_or(Poll::Pending, |slot| Poll::Ready(Ok(slot)))
        };
        let Some(Some(asked)) = outlet.queue.front_mut() else {
            let filler = Gather::filler(ready!(take_slot())?);
            outlet.queue.pop_front();
            outlet.looked_at = outlet.looked_at.saturating_sub(1);
            return Poll::Ready(Ok(filler));
        };
        let (id, mut range, mut of_copy) = (asked.id, asked.range.clone(), None);
        let transfer = self
            .transfers
            .get_mut(&id)
            .expect("a transfer outlasts its queued pieces");
        let padding = match asked.is_padded {
            true => Some(ready!(Padding::poll(device, waker)).map_err(|_| unsendable())?),
            false => None,
        };
        let is_on_device = transfer.is_on_device();
        let (layout, card) = match asked.fetch.as_deref_mut() {
            None => match ready!(transfer.poll_card(device, waker)) {
                Ok(found) => found,
                // It is fetched when there is room.
                Err(_) if is_on_device => return Poll::Pending,
                Err(_) => return Poll::Ready(Err(unsendable())),
            },
            Some(fetch) => {
                let copy = ready!(fetch.poll(waker)).map_err(|error| {
                    out.event(TransferEvent::SourceFailed { id, error });
                    Loss::because("a piece that it has to send cannot be read")
                })?;
                let layout = ready!(SourceLayout::poll(copy, device, waker));
                let layout = of_copy.insert(layout.map_err(|_| unsendable())?);
                let card = ready!(layout.poll_card(device, waker)).map_err(|_| unsendable())?;
                range = 0..range.len();
                (layout, card)
            }
        };
        let (card, padding) = ((card, open.segments().0), padding.as_ref());
        let mut piece = match layout.cut(card, range.clone(), padding, &mut None) {
            Some(piece) => piece,
            None => {
                let slot = &mut Some(ready!(take_slot())?);
                layout
                    .cut(card, range, padding, slot)
                    .ok_or_else(unsendable)?
            }
        };
        piece.is_copy = of_copy.is_some();
        outlet.queue.pop_front();
        outlet.looked_at = outlet.looked_at.saturating_sub(1);
        transfer.queued -= 1;
        if transfer.phase == Phase::Over && transfer.queued == 0 {
            self.end(id, None, out);
        }
        Poll::Ready(Ok(piece))
    }
}
