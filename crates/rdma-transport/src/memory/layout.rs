//! A transfer's memory as one device sees it, and the pieces that are cut from it.
//!
//! A piece is one work request. It has no handle to each segment, which would cost more than the card
//! takes to move one, but shares in a [`Hold`] on all of the transfer's memory, keys and list of
//! segments. For a target,
//! that hold is also what keeps the CPU out: the target is reached through `Arc::get_mut`, which fails
//! until its layout and every piece are gone, and so until no queue pair can write to it.

#![allow(unsafe_code)]

use std::{
    mem,
    ops::Range,
    ptr,
    sync::Arc,
    task::{Poll, Waker, ready},
};

use smallvec::SmallVec;

use super::{Cursor, Device, Key, Slot, Source, Target, copy_reason::CopyReason, region::Region};

/// Copying a segment below this size costs less than having the card fetch it.
pub(crate) const SMALL_SEGMENT: usize = 4096;
/// In place of a key's index: the bytes have to be copied, or in a piece, they have been.
const STAGED: usize = usize::MAX;

#[derive(Clone, Copy)]
struct Span {
    start: *mut u8,
    len: usize,
    key: usize,
}

// SAFETY: a span is only an address. Whatever holds it also holds the right to use the bytes.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

/// Most transfers have one segment, and most lists lie in one region.
type Few<T> = SmallVec<[T; 1]>;

/// Dropped in this order, so the notice comes when the memory is free.
struct Hold {
    /// None is empty.
    spans: Few<Span>,
    keys: Few<Key>,
    _memory: Arc<dyn Send + Sync>,
    _notice: Option<Arc<dyn Send + Sync>>,
}

struct Layout {
    cursor: Cursor,
    hold: Arc<Hold>,
}

/// A source's, which can be cut anywhere and any number of times.
pub(crate) struct SourceLayout {
    layout: Layout,
    /// The length of every span, if they are a list of pages.
    page_size: Option<usize>,
    /// The bytes that have to be copied.
    pub(crate) staged: usize,
    /// Why most of them do.
    pub(crate) reason: Option<CopyReason>,
}

/// A target's, which is cut from front to back, so no two of its pieces overlap.
pub(crate) struct TargetLayout(Layout);

/// Some of a layout's bytes, as they lie.
struct Run {
    hold: Arc<Hold>,
    /// It begins this far into the span with this index.
    index: usize,
    offset: usize,
    spans: u32,
    len: u32,
}

/// The segments of one SEND.
pub(crate) struct Gather(Gathered);

enum Gathered {
    InPlace(Run),
    Staged(Box<Staged>),
}

/// A piece with bytes that have been copied into its slot.
struct Staged {
    spans: Vec<Span>,
    /// A piece that is all copied lets its source go at once.
    hold: Option<Arc<Hold>>,
    slot: Slot,
    len: usize,
    copied: usize,
}

/// The segments of one receive.
pub(crate) struct Scatter(Run);

/// Finds the keys of a list's segments, and starts every registration that they need.
struct Keyring<'a> {
    device: &'a Arc<Device>,
    waker: &'a Waker,
    keys: Few<Key>,
    /// The last two regions, since a list often alternates between a header's and an arena.
    recent: [(Range<usize>, Result<usize, CopyReason>); 2],
    is_pending: bool,
}

impl<'a> Keyring<'a> {
    fn new(device: &'a Arc<Device>, waker: &'a Waker) -> Self {
        Self {
            device,
            waker,
            keys: Few::new(),
            recent: [(0..0, Ok(0)), (0..0, Ok(0))],
            is_pending: false,
        }
    }

    /// The index of the key for `bytes`, which means nothing while a registration is pending.
    #[inline]
    fn key_for(&mut self, bytes: *const [u8]) -> Result<usize, CopyReason> {
        let holds =
            |it: &Range<usize>| it.start <= bytes.addr() && bytes.addr() + bytes.len() <= it.end;
        match self.recent.iter().find(|(region, _)| holds(region)) {
            Some((_, key)) => *key,
            None => self.look_up(bytes),
        }
    }

    #[inline(never)]
    fn look_up(&mut self, bytes: *const [u8]) -> Result<usize, CopyReason> {
        let region = Region::containing(bytes).ok_or(CopyReason::Unregistered)?;
        let (addresses, index) = (region.memory.addresses(), self.keys.len());
        let key = self.device.poll_key(self.waker, region);
        self.is_pending |= key.is_pending();
        let found = match key {
            Poll::Ready(key) => key.map(|key| self.keys.push(key)).map(|()| index),
            Poll::Pending => Ok(index),
        };
        self.recent.swap(0, 1);
        self.recent[0] = (addresses, found);
        found
    }

    #[inline(always)]
    fn finish(
        self,
        spans: Few<Span>,
        memory: Arc<dyn Send + Sync>,
        notice: Option<Arc<dyn Send + Sync>>,
    ) -> Poll<Layout> {
        if self.is_pending {
            return Poll::Pending;
        }
        let hold = Hold {
            spans,
            keys: self.keys,
            _memory: memory,
            _notice: notice,
        };
        Poll::Ready(Layout {
            cursor: Cursor::default(),
            hold: Arc::new(hold),
        })
    }
}

impl Span {
    fn of(bytes: *const [u8], key: usize) -> Self {
        let (start, len) = (bytes.cast::<u8>().cast_mut(), bytes.len());
        Self { start, len, key }
    }
}

impl Layout {
    fn seek(&mut self, position: usize) {
        let spans = &self.hold.spans[..];
        self.cursor.seek(position, |index| spans[index].len);
    }

    /// The next `most` bytes, or as many of them as it has in `segments` segments.
    #[inline(always)]
    fn next_run(&mut self, most: usize, segments: usize) -> Run {
        let Cursor {
            position,
            index,
            offset,
        } = self.cursor;
        let (mut left, mut whole) = (offset + most, 0);
        let spans = &self.hold.spans[index..];
        let spans = &spans[..segments.min(spans.len())];
        while let Some(rest) = spans.get(whole).and_then(|span| left.checked_sub(span.len)) {
            (left, whole) = (rest, whole + 1);
        }
        let len = most
            - if whole == spans.len() {
                mem::take(&mut left)
            } else {
                0
            };
        self.cursor = Cursor {
            position: position + len,
            index: index + whole,
            offset: left,
        };
        Run {
            hold: self.hold.clone(),
            index,
            offset,
            spans: (whole + usize::from(left > 0)) as u32,
            len: len.try_into().expect("a piece is short"),
        }
    }
}

impl Run {
    fn len(&self) -> usize {
        self.len as usize
    }

    #[inline(always)]
    fn segments(&self) -> Segments<'_> {
        Segments {
            spans: &self.hold.spans[self.index..][..self.spans as usize],
            offset: self.offset,
            len: self.len(),
            keys: &self.hold.keys,
            slot_key: None,
        }
    }
}

impl SourceLayout {
    /// Ready once every region that `source` lies in has been registered with `device`, or refused.
    pub(crate) fn poll(source: &Source, device: &Arc<Device>, waker: &Waker) -> Poll<Self> {
        let mut keyring = Keyring::new(device, waker);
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
        Poll::Ready(Self {
            layout: ready!(keyring.finish(spans, source.owner(), None)),
            page_size: source.as_pages().map(|it| it.page_size()),
            staged: staged.iter().map(|(_, bytes)| bytes).sum(),
            reason: staged.iter().max_by_key(|it| it.1).map(|it| it.0),
        })
    }

    /// The most bytes that fit in `segments` segments, wherever they begin.
    ///
    /// A range needs more only if it covers `segments - 1` spans whole, and reaches into another at
    /// each end. Staged neighbours become one segment.
    pub(crate) fn longest_gather(&self, segments: usize) -> usize {
        let spans = &self.layout.hold.spans[..];
        if spans.len() <= segments {
            return usize::MAX;
        }
        match (self.staged, self.page_size) {
            (0, Some(size)) => size * (segments - 1),
            (0, None) => least_sum(spans, segments - 1, |span| span.len),
            _ => {
                let runs = spans.chunk_by(|a, b| a.key == STAGED && b.key == STAGED);
                let lens = Vec::from_iter(runs.map(|run| run.iter().map(|span| span.len).sum()));
                least_sum(&lens, segments - 1, |len| *len)
            }
        }
    }

    /// Has all of it copied, before any piece is cut.
    pub(crate) fn stage_all(&mut self, reason: CopyReason) {
        let spans = &mut Arc::get_mut(&mut self.layout.hold)
            .expect("it has no piece")
            .spans;
        spans.iter_mut().for_each(|span| span.key = STAGED);
        (self.staged, self.reason) = (spans.iter().map(|span| span.len).sum(), Some(reason));
    }

    /// The piece for `range`, which lies within the source. It takes `slot` if it has bytes to copy.
    /// `None` if those do not fit that, or if it needs more than `segments` segments.
    pub(crate) fn cut(
        &mut self,
        range: Range<usize>,
        segments: usize,
        slot: &mut Option<Slot>,
    ) -> Option<Gather> {
        self.layout.seek(range.start);
        let before = self.layout.cursor;
        let piece = match self.staged {
            0 => {
                let run = self.layout.next_run(range.len(), segments);
                (run.len() == range.len()).then_some(Gathered::InPlace(run))
            }
            _ => stage(
                self.layout.next_run(range.len(), usize::MAX),
                segments,
                slot,
            ),
        };
        if piece.is_none() {
            self.layout.cursor = before;
        }
        piece.map(Gather)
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
fn stage(run: Run, segments: usize, slot: &mut Option<Slot>) -> Option<Gathered> {
    let (mut spans, mut copied) = (Vec::<Span>::new(), 0);
    let space = (slot.as_mut()).map_or(ptr::from_mut(&mut [][..]), |it| &mut *it.buffer);
    for mut span in run.segments().spans() {
        if span.key == STAGED {
            (copied + span.len <= space.len()).then_some(())?;
            let place = space.cast::<u8>().wrapping_add(copied);
            // SAFETY: the hold keeps the span readable, and the slot has room and is ours alone.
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
        None => Gathered::InPlace(run),
        Some(slot) => Gathered::Staged(Box::new(Staged {
            len: run.len(),
            hold: (copied < run.len()).then_some(run.hold),
            spans,
            slot,
            copied,
        })),
    })
}

impl TargetLayout {
    /// The layout of the first `range.end` bytes of `target`, to be cut from `range.start` on. `notice` is
    /// dropped once it and its pieces are gone.
    ///
    /// # Panics
    /// If the target has another layout, or a piece of one.
    pub(crate) fn poll(
        target: &mut Arc<Target>,
        range: Range<usize>,
        device: &Arc<Device>,
        waker: &Waker,
        notice: Arc<dyn Send + Sync>,
    ) -> Poll<Result<Self, CopyReason>> {
        assert!(Arc::get_mut(target).is_some() && range.end <= target.capacity());
        let mut keyring = Keyring::new(device, waker);
        let mut spans = Few::new();
        if let Some(pages) = target.as_pages() {
            let (key, count) = (
                keyring.key_for(pages.raw(0).as_ptr())?,
                range.end.div_ceil(pages.page_size()),
            );
            let pages = pages.raw_iter().take(count);
            spans = Vec::from_iter(pages.map(|it| Span::of(it.as_ptr(), key))).into();
        } else {
            let mut len = 0;
            spans.reserve_exact(target.count());
            for segment in (0..target.count()).map(|index| target.raw_segment(index).as_ptr()) {
                if len < range.end && !segment.is_empty() {
                    spans.push(Span::of(segment, keyring.key_for(segment)?));
                    len += segment.len();
                }
            }
        }
        let mut layout = ready!(keyring.finish(spans, target.clone(), Some(notice)));
        layout.seek(range.start);
        Poll::Ready(Ok(Self(layout)))
    }

    /// The next piece: `most` bytes, which it still has, or as many as `segments` segments hold.
    pub(crate) fn cut(&mut self, most: usize, segments: usize) -> Scatter {
        Scatter(self.0.next_run(most, segments))
    }
}

/// A piece's segments, for a fabric to post.
#[derive(Clone, Copy)]
pub(crate) struct Segments<'a> {
    /// They are `len` bytes of these, from `offset` in the first to somewhere in the last.
    spans: &'a [Span],
    offset: usize,
    len: usize,
    keys: &'a [Key],
    slot_key: Option<&'a Key>,
}

impl<'a> Segments<'a> {
    #[inline(always)]
    fn spans(&self) -> impl Iterator<Item = Span> + use<'a> {
        let (mut offset, mut left) = (self.offset, self.len);
        self.spans.iter().map(move |span| {
            let (start, len) = (span.start.wrapping_add(offset), left.min(span.len - offset));
            (offset, left) = (0, left - len);
            Span {
                start,
                len,
                ..*span
            }
        })
    }

    #[inline(always)]
    pub(crate) fn ranges(&self) -> impl Iterator<Item = *mut [u8]> + use<'a> {
        self.spans()
            .map(|span| ptr::slice_from_raw_parts_mut(span.start, span.len))
    }

    /// In groups of neighbours that share a key.
    #[inline(always)]
    pub(crate) fn by_key(mut self) -> impl Iterator<Item = (&'a Key, Self)> {
        let has_one_key = self.keys.len() + usize::from(self.slot_key.is_some()) == 1;
        std::iter::from_fn(move || {
            let (key, mut group) = (self.spans.first()?.key, self);
            let other = |span: &Span| span.key != key;
            match (!has_one_key)
                .then(|| self.spans.iter().position(other))
                .flatten()
            {
                None => self.spans = &[],
                Some(count) => {
                    (group.spans, self.spans) = self.spans.split_at(count);
                    (self.offset, self.len) =
                        (0, self.len - group.spans().map(|it| it.len).sum::<usize>());
                }
            }
            Some((self.keys.get(key).or(self.slot_key)?, group))
        })
    }
}

impl Gather {
    /// One zero, to use up a receive that has nothing to take.
    pub(crate) fn filler(mut slot: Slot) -> Self {
        slot.buffer[0] = 0;
        Self(Gathered::Staged(Box::new(Staged {
            spans: vec![Span::of(&slot.buffer[..1], STAGED)],
            hold: None,
            slot,
            len: 1,
            copied: 1,
        })))
    }

    pub(crate) fn len(&self) -> usize {
        match &self.0 {
            Gathered::InPlace(run) => run.len(),
            Gathered::Staged(staged) => staged.len,
        }
    }

    /// How many of its bytes were copied.
    pub(crate) fn staged(&self) -> usize {
        match &self.0 {
            Gathered::InPlace(_) => 0,
            Gathered::Staged(staged) => staged.copied,
        }
    }

    /// They stay allocated, unchanged and registered while this lives, wherever it moves.
    #[inline(always)]
    pub(crate) fn segments(&self) -> Segments<'_> {
        match &self.0 {
            Gathered::InPlace(run) => run.segments(),
            Gathered::Staged(staged) => Segments {
                spans: &staged.spans,
                offset: 0,
                len: staged.len,
                keys: staged.hold.as_ref().map_or(&[], |hold| &hold.keys),
                slot_key: Some(&staged.slot.key),
            },
        }
    }

    /// Its bytes, for a fabric that has no card.
    pub(crate) fn chunks(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: the hold and the slot keep each span readable and unchanged.
        self.segments().ranges().map(|range| unsafe { &*range })
    }

    pub(crate) fn into_slot(self) -> Option<Slot> {
        match self.0 {
            Gathered::InPlace(_) => None,
            Gathered::Staged(staged) => Some(staged.slot),
        }
    }
}

impl Scatter {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// They stay allocated and registered while this lives, and nothing else reaches them.
    #[inline(always)]
    pub(crate) fn segments(&self) -> Segments<'_> {
        self.0.segments()
    }

    /// Does what a card would, for a fabric that has none. What does not fit is left out.
    pub(crate) fn fill<'a>(&mut self, chunks: impl Iterator<Item = &'a [u8]>) {
        // SAFETY: no other piece overlaps this one, and its hold keeps everything else away.
        let mut spaces = self.segments().ranges().map(|range| unsafe { &mut *range });
        let mut space: &mut [u8] = &mut [];
        for mut chunk in chunks {
            while !chunk.is_empty() {
                if space.is_empty() {
                    let Some(next) = spaces.next() else { return };
                    space = next;
                }
                let (len, front, bytes);
                len = space.len().min(chunk.len());
                ((front, space), (bytes, chunk)) = (space.split_at_mut(len), chunk.split_at(len));
                front.copy_from_slice(bytes);
            }
        }
    }
}
