//! One incoming transfer: its route, and the cutting of its target into receives.

use std::{
    mem,
    sync::Arc,
    task::{Poll, Waker, ready},
};

use super::{
    Name,
    early::Early,
    inlet::{Inlet, Kind, Posted},
};
use crate::{
    memory::{
        BufferWriter, Target,
        copier::chunk_for,
        copy_reason::CopyReason,
        layout::{Card, Padding, TargetLayout},
    },
    transfer::{
        Accept, TransferEvent, WINDOW,
        event::Output,
        lane::{Availability, Open},
        lanes::Lanes,
    },
    wire::transfer::{Offer, Sizes, TransferFrame},
};

pub(super) struct Incoming {
    pub(super) target: Arc<Target>,
    /// While it is on the lanes, unless it is device memory that has to be staged.
    pub(super) layout: Option<TargetLayout>,
    pub(super) len: usize,
    pub(super) largest_piece: usize,
    largest_padded: usize,
    pub(super) asked: usize,
    /// All bytes before this have arrived. On the lanes, it is brought up to date only when nothing is posted.
    pub(super) landed: usize,
    /// The first byte that was asked for on a lane, and will not come.
    pub(super) gap: Option<usize>,
    pub(super) route: Route,
    /// Its receives, on all rails.
    pub(super) posted: usize,
    pub(super) early: Option<Early>,
    pub(super) accept: Accept,
    pub(super) has_begun: bool,
    is_copied: bool,
    /// The epoch in which its target could not be registered. It is tried again on the next lane.
    pub(super) refused_in: Option<u64>,
    /// The rails that the sender would rather not use, and those whose cards have refused the target.
    peers_far: u32,
    pub(super) refused_on: u32,
    /// For device memory: the bytes that have arrived on the host and have yet to be copied.
    pub(super) uncopied: usize,
    /// The host buffer that frames are being gathered in.
    pub(super) gathering: Option<BufferWriter>,
    /// A card has written to its device memory.
    pub(super) needs_flush: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    None,
    Lanes,
    Frames,
}

/// How its next pieces land on one card.
pub(super) enum Way {
    InPlace(Card, Option<Padding>),
    Staged,
}

impl Incoming {
    pub(super) fn new(target: Target) -> Self {
        Self {
            len: target.capacity(),
            target: Arc::new(target),
            layout: None,
            largest_piece: 0,
            largest_padded: 0,
            asked: 0,
            landed: 0,
            gap: None,
            route: Route::None,
            posted: 0,
            early: None,
            accept: Accept::Anyhow,
            has_begun: false,
            is_copied: false,
            refused_in: None,
            peers_far: 0,
            refused_on: 0,
            uncopied: 0,
            gathering: None,
            needs_flush: false,
        }
    }

    pub(super) fn take_terms(&mut self, offer: &Offer, accept: Accept) {
        (self.len, self.accept, self.peers_far) = (offer.size(), accept, offer.far);
        self.largest_piece = offer.largest_piece as usize;
        self.largest_padded = offer.largest_padded as usize;
    }

    pub(super) fn is_on_device(&self) -> bool {
        self.target.as_device().is_some()
    }

    /// It stops asking, and goes back to `offset` once its other pieces have landed.
    pub(super) fn miss(&mut self, offset: usize) {
        self.gap = Some(self.gap.map_or(offset, |gap| gap.min(offset)));
        self.route = Route::None;
    }

    /// Those of the `usable` rails that are near the memory on both sides, or else on one.
    #[inline(always)]
    pub(super) fn rails(&self, usable: u32, lanes: &Lanes) -> u32 {
        match usable & !self.refused_on {
            usable if usable & usable.wrapping_sub(1) == 0 => usable,
            several => self.nearest(several, lanes),
        }
    }

    fn nearest(&self, usable: u32, lanes: &Lanes) -> u32 {
        let (own, peers) = (lanes.far_from(|| self.target.numa_node()), self.peers_far);
        let tiers = [!(own | peers), !(own & peers)].map(|near| usable & near);
        tiers.into_iter().find(|it| *it != 0).unwrap_or(usable)
    }

    /// Lays the rest of its target out for the lanes, or says why it cannot go there.
    #[inline]
    pub(super) fn poll_lanes(&mut self, lanes: &mut Lanes) -> Poll<Result<(), CopyReason>> {
        if self.largest_piece == 0 {
            lanes.get(0).try_again();
            let reason = (lanes.device(1)).map_or(CopyReason::NoQueuePair, |_| CopyReason::Peer);
            return Poll::Ready(Err(reason));
        }
        match lanes.want() {
            Availability::Open if self.refused_in != Some(lanes.epoch) => {}
            Availability::Pending if self.route != Route::Frames => {
                lanes.get(0).wait();
                return Poll::Pending;
            }
            _ => return Poll::Ready(Err(CopyReason::NoQueuePair)),
        }
        self.refused_on = 0;
        let rails = self.rails(lanes.usable_mask(), lanes);
        let (_, device) = lanes.device(rails).ok_or(CopyReason::NoQueuePair)?;
        let rest = self.landed..self.len;
        let layout = match self.is_on_device() && self.largest_padded == 0 {
            true => Err(CopyReason::TooManySegments),
            false => ready!(TargetLayout::poll(
                &mut self.target,
                rest,
                device,
                lanes.waker()
            )),
        };
        match layout {
            Ok(layout) => self.layout = Some(layout),
            Err(_) if self.may_be_staged() => {}
            Err(reason) => {
                self.refused_in = Some(lanes.epoch);
                return Poll::Ready(Err(reason));
            }
        }
        Poll::Ready(Ok(()))
    }

    fn may_be_staged(&self) -> bool {
        self.is_on_device() && (self.accept == Accept::Anyhow || self.has_begun)
    }

    #[inline]
    pub(super) fn poll_way(&mut self, open: &Open, waker: &Waker) -> Poll<Result<Way, CopyReason>> {
        let card = match &mut self.layout {
            Some(layout) => ready!(layout.poll_card(&open.device, waker)),
            None => Err(CopyReason::DeviceMemory),
        };
        if !self.is_on_device() {
            return Poll::Ready(Ok(Way::InPlace(card?, None)));
        }
        let way = match card {
            Ok(_) if open.segments().1 < 2 => Err(CopyReason::TooManySegments),
            Ok(card) => {
                ready!(Padding::poll(&open.device, waker)).map(|it| Way::InPlace(card, Some(it)))
            }
            Err(reason) => Err(reason),
        };
        Poll::Ready(way.or_else(|reason| self.may_be_staged().then_some(Way::Staged).ok_or(reason)))
    }

    /// Adds its next `quantum` bytes to `inlet`, in at most `most` receives, and returns their sizes.
    #[inline]
    pub(super) fn cut(
        &mut self,
        name: Name,
        (card, padding): (Card, Option<Padding>),
        (quantum, most): (usize, usize),
        (inlet, open): (&mut Inlet, &Open),
    ) -> Sizes {
        let (end, mut sizes) = (self.len.min(self.asked + quantum), Sizes::new());
        let most = most.min(open.depths.receive - inlet.posted.len());
        let largest = match padding {
            Some(_) => self.largest_padded.min(quantum),
            None => self.largest_piece.min(quantum),
        };
        while let Some(layout) = self
            .layout
            .as_mut()
            .filter(|_| self.asked < end && sizes.len() < most)
        {
            let (len, card) = (
                largest.min(self.len - self.asked),
                (card, open.segments().1),
            );
            let mut piece = layout.cut(card, len, padding.as_ref(), open.notice.clone());
            let kind = match (name, &padding) {
                (Name::Tag(_), _) => {
                    piece.undo_filler();
                    Kind::Early
                }
                (_, Some(_)) => Kind::Padded,
                (_, None) => Kind::Plain,
            };
            let posted = self.on_cut(name, piece.len(), kind);
            sizes.push(piece.len() as u32);
            inlet.push(piece, posted);
        }
        self.needs_flush |= padding.is_some();
        sizes
    }

    /// Adds one receive of up to `quantum` bytes in a host buffer.
    pub(super) fn poll_staged(
        &mut self,
        name: Name,
        quantum: usize,
        (inlet, open): (&mut Inlet, &Open),
        waker: &Waker,
    ) -> Poll<Result<Sizes, CopyReason>> {
        let len = (self.len - self.asked)
            .min(self.largest_piece)
            .min(quantum)
            .min(chunk_for(self.len));
        // While it is being registered it goes back to its pool, which gives the same one next time.
        let mut buffer = Arc::new(
            self.host_buffer(len)
                .map_err(|_| CopyReason::RegistrationRefused)?
                .into(),
        );
        let mut layout = ready!(TargetLayout::poll(&mut buffer, 0..len, &open.device, waker))?;
        let card = ready!(layout.poll_card(&open.device, waker))?;
        let piece = layout.cut((card, 1), len, None, open.notice.clone());
        self.layout.iter_mut().for_each(|it| it.skip(len));
        inlet.push(piece, self.on_cut(name, len, Kind::Staged(buffer)));
        Poll::Ready(Ok(Sizes::from_elem(len as u32, 1)))
    }

    pub(super) fn host_buffer(&self, len: usize) -> Result<BufferWriter, crate::Error> {
        let slice = self
            .target
            .as_device()
            .expect("only device memory is staged");
        slice.place().copier().buffer(len).map(BufferWriter::new)
    }

    #[inline]
    fn on_cut(&mut self, name: Name, size: usize, kind: Kind) -> Posted {
        let offset = self.asked;
        (self.asked, self.posted, self.has_begun) = (offset + size, self.posted + 1, true);
        Posted {
            owner: Some(name),
            offset,
            size,
            kind,
        }
    }

    pub(super) fn on_copied(&mut self, id: u32, reason: CopyReason, out: &mut Output) {
        if !mem::replace(&mut self.is_copied, true) {
            out.event(TransferEvent::ReceiveCopied { id, reason });
        }
    }

    /// Where a window that is `ahead` bytes long would end.
    pub(super) fn window_end(&self, ahead: usize) -> usize {
        self.len.min(self.landed - self.uncopied + ahead)
    }

    /// Asks for a window of bytes in frames, less what is on its way.
    pub(super) fn ask_for_frames(&mut self, id: u32, out: &mut Output) {
        let (offset, end) = (self.asked as u64, self.window_end(WINDOW));
        let len = (end - mem::replace(&mut self.asked, end)) as u32;
        (self.route, self.has_begun) = (Route::Frames, true);
        out.send(TransferFrame::Ask { id, offset, len });
    }
}
