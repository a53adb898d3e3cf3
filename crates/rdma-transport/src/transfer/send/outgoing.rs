//! One outgoing transfer: how it can be sent, and which requests for its bytes are lawful.

use std::{
    mem,
    ops::Range,
    sync::Arc,
    task::{Poll, Waker, ready},
};

use smallvec::SmallVec;

use super::{Outlet, staging::SLOT_SIZE};
use crate::{
    memory::{
        Cursor, Device, Source,
        copier::chunk_for,
        copy_reason::CopyReason,
        layout::{Card, SourceLayout},
    },
    transfer::{TransferEvent, event::Output, lane::Availability, lanes::Lanes},
    wire::transfer::{MAX_PIECE, MIN_PIECE_LIMIT},
};

/// A transfer of up to this size is not worth a work request on each side.
const SMALL_TRANSFER: usize = 8 << 10;

pub(super) struct Outgoing {
    pub(super) source: Source,
    /// For the present link's cards, once it has been needed there.
    pub(super) layout: Option<SourceLayout>,
    pub(super) phase: Phase,
    pub(super) route: Route,
    /// Without padding, and with it.
    pub(super) largest: [usize; 2],
    /// The rails to avoid.
    pub(super) far: u32,
    /// Where the last range that was asked for ends.
    pub(super) asked: usize,
    /// The same for what has been written in frames, and for device memory, what has been fetched for them.
    pub(super) written: usize,
    pub(super) fetched: usize,
    pub(super) cursor: Cursor,
    /// Its pieces in all queues, and by rail, the number of the last that it ever had there.
    pub(super) queued: usize,
    pub(super) last_pieces: SmallVec<[u64; 1]>,
    /// Some range that was asked for may never be taken in, so the next need not follow the last.
    pub(super) is_disordered: bool,
    pub(super) is_staged: bool,
    /// Why it is device memory that no card is asked to send in place.
    must_fetch: Option<CopyReason>,
    /// Its offer counts on every byte being staged, since a card gathers too few of its segments.
    stages_all: bool,
    is_copied: bool,
    /// Since it was last asked whether it is idle.
    pub(super) has_moved: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Preparing,
    Offered,
    /// It still answers READY, since the receives behind one are posted.
    Withdrawn,
    /// It has ended, and stays only for its pieces in the queues.
    Over,
}

/// How its last range was asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    Unasked,
    Early,
    Lanes,
    Frames,
}

impl Outgoing {
    pub(super) fn new(source: Source) -> Self {
        Self {
            source,
            layout: None,
            phase: Phase::Preparing,
            route: Route::Unasked,
            largest: [0; 2],
            far: 0,
            asked: 0,
            written: 0,
            fetched: 0,
            cursor: Cursor::default(),
            queued: 0,
            last_pieces: SmallVec::new(),
            is_disordered: false,
            is_staged: false,
            must_fetch: None,
            stages_all: false,
            is_copied: false,
            has_moved: false,
        }
    }

    pub(super) fn is_on_device(&self) -> bool {
        self.source.as_device().is_some()
    }

    /// Whether it has bytes to write in frames.
    pub(super) fn is_writing(&self) -> bool {
        self.route == Route::Frames && self.written < self.asked
    }

    /// Checks a request for `len` bytes from `offset`, and returns their range.
    ///
    /// Each follows the last. But what was asked for on a lane that is gone, or went into early receives,
    /// may never have been taken in, and the receiver then goes back.
    pub(super) fn ask(&mut self, offset: u64, len: usize, route: Route) -> Option<Range<usize>> {
        let start = usize::try_from(offset).ok()?;
        let is_in_order = match self.route {
            _ if self.is_writing() => route == Route::Frames && start == self.asked,
            _ if self.is_disordered => true,
            Route::Early => start <= self.asked,
            _ => start == self.asked,
        };
        let is_lawful = matches!(self.phase, Phase::Offered | Phase::Withdrawn)
            && is_in_order
            && (1..=self.source.len().saturating_sub(start)).contains(&len);
        is_lawful.then(|| {
            (self.asked, self.route, self.has_moved) = (start + len, route, true);
            start..start + len
        })
    }

    /// It has `count` more pieces in a rail's queue, up to the one with this number.
    #[inline]
    pub(super) fn on_queued(&mut self, rail: usize, count: usize, last: u64) {
        while self.last_pieces.len() <= rail {
            self.last_pieces.push(0);
        }
        (self.queued, self.last_pieces[rail]) = (self.queued + count, last);
    }

    pub(super) fn on_copied(&mut self, id: u32, reason: CopyReason, out: &mut Output) {
        if !mem::replace(&mut self.is_copied, true) {
            out.event(TransferEvent::SendCopied { id, reason });
        }
    }

    /// Returns what has to be copied. Unless it can go only in frames, `largest` is set.
    pub(super) fn prepare(
        &mut self,
        lanes: &mut Lanes,
        outlets: &mut [Outlet],
    ) -> Poll<Option<(usize, CopyReason)>> {
        let len = self.source.len();
        // Even a few bytes of device memory are slow to copy.
        let has_dma_buf = || {
            self.source
                .as_device()
                .is_some_and(|it| it.place().copier().has_dma_buf())
        };
        if len == 0 || len <= SMALL_TRANSFER && !has_dma_buf() {
            return Poll::Ready(None);
        } else if lanes.want() == Availability::Unavailable {
            return Poll::Ready(Some((len, CopyReason::NoQueuePair)));
        }
        self.far = lanes.far_from(|| self.source.numa_node());
        let Some((rail, device)) = lanes.device(!self.far) else {
            return Poll::Pending;
        };
        let (segments, waker) = (lanes.send_segments(device), lanes.waker());
        let mut layout = match ready!(SourceLayout::poll(&self.source, device, waker)) {
            Ok(layout) => layout,
            Err(reason) => {
                return self.fetch_all(reason, (device, segments), &mut outlets[rail], waker);
            }
        };
        let mut largest = layout.longest_gathers(segments);
        if largest[0] < MIN_PIECE_LIMIT {
            if self.is_on_device() {
                let reason = CopyReason::TooManySegments;
                return self.fetch_all(reason, (device, segments), &mut outlets[rail], waker);
            }
            layout.stage_all(CopyReason::TooManySegments);
            (largest, self.stages_all) = (contiguous(MAX_PIECE, segments), true);
        }
        if layout.staged > 0
            && let Err(reason) = ready!(outlets[rail].staging.poll_ready(waker, device))
        {
            return Poll::Ready(Some((len, reason)));
        }
        let most = if layout.staged > SLOT_SIZE {
            SLOT_SIZE
        } else {
            MAX_PIECE
        };
        let copied = layout.reason.map(|reason| (layout.staged, reason));
        self.largest = largest.map(|it| {
            if it < MIN_PIECE_LIMIT {
                0
            } else {
                it.min(most)
            }
        });
        (self.is_staged, self.layout) = (layout.staged > 0, Some(layout));
        Poll::Ready(copied)
    }

    fn fetch_all(
        &mut self,
        reason: CopyReason,
        (device, segments): (&Arc<Device>, usize),
        outlet: &mut Outlet,
        waker: &Waker,
    ) -> Poll<Option<(usize, CopyReason)>> {
        let len = self.source.len();
        let mut most = chunk_for(len);
        // Under a low limit a host buffer may not be registered, and then has to go through a staging slot.
        if !device.is_roomy {
            if ready!(outlet.staging.poll_ready(waker, device)).is_err() {
                return Poll::Ready(Some((len, reason)));
            }
            (most, self.is_staged) = (SLOT_SIZE, true);
        }
        (self.largest, self.must_fetch) = (contiguous(most, segments), Some(reason));
        Poll::Ready(Some((len, reason)))
    }

    /// Ready once pieces can be cut for `device`, or it has refused the memory.
    #[inline]
    pub(super) fn poll_card(
        &mut self,
        device: &Arc<Device>,
        waker: &Waker,
    ) -> Poll<Result<(&mut SourceLayout, Card), CopyReason>> {
        self.must_fetch.map_or(Ok(()), Err)?;
        let layout = match &mut self.layout {
            Some(layout) => layout,
            none => {
                let layout = none.insert(ready!(SourceLayout::poll(&self.source, device, waker))?);
                if self.stages_all {
                    layout.stage_all(CopyReason::TooManySegments);
                }
                layout
            }
        };
        let card = ready!(layout.poll_card(device, waker))?;
        Poll::Ready(Ok((layout, card)))
    }
}

/// The largest pieces, if each is one segment of up to `len` bytes.
fn contiguous(len: usize, segments: usize) -> [usize; 2] {
    [len, if segments > 1 { len } else { 0 }]
}
