//! The layout of a source, and the copying of what a card cannot gather from it.

use std::{
    ops::Range,
    ptr,
    sync::Arc,
    task::{Poll, Waker, ready},
};

use super::{
    Card, Few, Gather, Keyring, Layout, Padding, Run, SMALL_SEGMENT, STAGED, Span,
    piece::{Listed, Piece},
};
use crate::memory::{Device, Slot, Source, copy_reason::CopyReason};

/// It can be cut anywhere and any number of times. That of device memory has no bytes to be copied.
pub(crate) struct SourceLayout {
    layout: Layout,
    /// The bytes that have to be copied.
    pub(crate) staged: usize,
    /// Why most of them do.
    pub(crate) reason: Option<CopyReason>,
}

impl SourceLayout {
    /// Ready once every region that `source` lies in has been registered with `device`, or refused. Only
    /// device memory fails for that, since the CPU can copy any other.
    pub(crate) fn poll(
        source: &Source,
        device: &Arc<Device>,
        waker: &Waker,
    ) -> Poll<Result<Self, CopyReason>> {
        let mut keyring = Keyring::new(device, waker);
        if let Some(slice) = source.as_device() {
            let spans = keyring.device_spans(slice.place(), slice.len())?;
            let list = (spans, slice.place().page_size());
            return Poll::Ready(Ok(Self {
                layout: ready!(keyring.finish(list, source.owner(), true)),
                staged: 0,
                reason: None,
            }));
        }
        let mut staged: Vec<(CopyReason, usize)> = Vec::new();
        let mut stage = |reason, len| {
            match staged.iter_mut().find(|(known, _)| *known == reason) {
                Some((_, bytes)) => *bytes += len,
                None => staged.push((reason, len)),
            }
            STAGED
        };
        let is_small = |index| (1..SMALL_SEGMENT).contains(&source.segment(index).len());
        let spans = match source.as_pages() {
            Some(pages) if pages.page_size() >= SMALL_SEGMENT => {
                let key = keyring.key_for(source.segment(0));
                let key = key.unwrap_or_else(|reason| stage(reason, source.len()));
                Vec::from_iter(pages.iter().map(|page| Span::of(page, key))).into()
            }
            _ => {
                let mut spans = Few::with_capacity(source.count());
                for index in 0..source.count() {
                    let segment = source.segment(index);
                    let key = match segment.len() < SMALL_SEGMENT
                        && (is_small(index.wrapping_sub(1)) || is_small(index + 1))
                    {
                        true => Err(CopyReason::SmallSegments),
                        false => keyring.key_for(segment),
                    };
                    let key = key.unwrap_or_else(|reason| stage(reason, segment.len()));
                    spans.push(Span::of(segment, key));
                }
                spans
            }
        };
        let list = (spans, source.as_pages().map(|it| it.page_size()));
        Poll::Ready(Ok(Self {
            layout: ready!(keyring.finish(list, source.owner(), false)),
            staged: staged.iter().map(|(_, bytes)| bytes).sum(),
            reason: staged.iter().max_by_key(|it| it.1).map(|it| it.0),
        }))
    }

    /// Ready once pieces can be cut for `device`, which may be another than the first.
    #[inline]
    pub(crate) fn poll_card(
        &mut self,
        device: &Arc<Device>,
        waker: &Waker,
    ) -> Poll<Result<Card, CopyReason>> {
        self.layout.poll_card(device, waker)
    }

    /// The longest pieces that a card with `segments` segments can gather, without padding and with it.
    #[inline]
    pub(crate) fn longest_gathers(&self, segments: usize) -> [usize; 2] {
        if self.layout.hold.spans.len() < segments {
            return [usize::MAX; 2];
        }
        let padded = (segments > 1).then(|| self.longest_gather(segments - 1));
        [self.longest_gather(segments), padded.unwrap_or(0)]
    }

    /// The most bytes that fit in `segments` segments, wherever they begin.
    ///
    /// A range needs more only if it covers `segments - 1` spans whole, and reaches into another at
    /// each end. Staged neighbours become one segment.
    #[inline]
    fn longest_gather(&self, segments: usize) -> usize {
        let spans = &self.layout.hold.spans[..];
        if spans.len() <= segments {
            return usize::MAX;
        }
        match (self.staged, self.layout.page_size) {
            (0, Some(size)) => size * (segments - 1),
            (0, None) => least_sum(spans, segments - 1, |span| span.len),
            _ => {
                let runs = spans.chunk_by(|a, b| a.key == STAGED && b.key == STAGED);
                let lens = Vec::from_iter(runs.map(|run| run.iter().map(|span| span.len).sum()));
                least_sum(&lens, segments - 1, |len| *len)
            }
        }
    }

    /// Has all of it copied, before any piece is cut. It must be host memory.
    pub(crate) fn stage_all(&mut self, reason: CopyReason) {
        let hold = Arc::get_mut(&mut self.layout.hold).expect("it has no piece");
        assert!(!hold.is_on_device);
        hold.spans.iter_mut().for_each(|span| span.key = STAGED);
        hold.keys.clear();
        (self.staged, self.reason) = (hold.spans.iter().map(|it| it.len).sum(), Some(reason));
    }

    /// The piece for `range`, which lies within the source. It takes `slot` if it has bytes to copy.
    /// `None` if those do not fit that, or if with its padding it needs more than `segments` segments.
    pub(crate) fn cut(
        &mut self,
        (card, segments): (Card, usize),
        range: Range<usize>,
        padding: Option<&Padding>,
        slot: &mut Option<Slot>,
    ) -> Option<Gather> {
        self.layout.seek(range.start);
        let before = self.layout.cursor;
        let segments = Some(segments - usize::from(padding.is_some())).filter(|it| *it > 0)?;
        let piece = match self.staged {
            0 => {
                let run = self.layout.next_run(card, range.len(), segments);
                (run.len() == range.len()).then_some(Piece::InPlace(run))
            }
            _ => stage(
                self.layout.next_run(card, range.len(), usize::MAX),
                segments,
                slot,
            ),
        };
        if piece.is_none() {
            self.layout.cursor = before;
        }
        Some(Gather::new(piece?, padding))
    }
}

/// The least that `count` neighbours add up to, leaving out the first and the last of `list`.
#[inline(always)]
fn least_sum<T>(list: &[T], count: usize, len_of: impl Fn(&T) -> usize) -> usize {
    let inner = list.get(1..list.len() - 1).unwrap_or_default();
    let Some((first, rest)) = inner.split_at_checked(count).filter(|_| list.len() > 1) else {
        return usize::MAX;
    };
    let mut sum: usize = first.iter().map(&len_of).sum();
    let mut least = sum;
    for (enters, leaves) in rest.iter().zip(inner) {
        sum = sum + len_of(enters) - len_of(leaves);
        least = least.min(sum);
    }
    least
}

/// Copies those bytes of `run` that have no key.
#[inline(never)]
fn stage(run: Run, segments: usize, slot: &mut Option<Slot>) -> Option<Piece> {
    let (mut spans, mut copied) = (Vec::<Span>::new(), 0);
    let space = (slot.as_mut()).map_or(ptr::from_mut(&mut [][..]), |it| &mut *it.buffer);
    for mut span in run.segments().spans() {
        if span.key == STAGED {
            (copied + span.len <= space.len()).then_some(())?;
            let place = space.cast::<u8>().wrapping_add(copied);
            // SAFETY: a staged span is host memory, which the hold keeps readable, and the slot has room and is ours alone.
            unsafe { ptr::copy_nonoverlapping(span.start, place, span.len) };
            (span.start, copied) = (place, copied + span.len);
            if let Some(last) = spans.last_mut().filter(|it| it.key == STAGED) {
                last.len += span.len;
                continue;
            }
        }
        spans.push(span);
    }
    (spans.len() <= segments).then(|| match slot.take_if(|_| copied > 0) {
        None => Piece::InPlace(run),
        Some(slot) => Piece::Listed(Box::new(Listed {
            len: run.len(),
            hold: (copied < run.len()).then_some(run.hold),
            spans,
            slot: Some(slot),
            copied,
            pad_key: None,
        })),
    })
}
