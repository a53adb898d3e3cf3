//! A transfer's memory as cards see it, and the pieces that are cut from it.
//!
//! A piece is one work request. It has no handle to each segment, which would cost more than the card
//! takes to move one, but shares in a [`Hold`] on all of the transfer's memory, its list of segments and one
//! card's keys. For a target, that hold is also what keeps the CPU out: the target is reached through
//! `Arc::get_mut`, which fails until its layout and every piece are gone, and so until no queue pair can
//! write to it.

#![allow(unsafe_code)]

mod piece;
mod source;
mod target;

use std::{
    mem,
    ops::Range,
    ptr,
    sync::Arc,
    task::{Poll, Waker, ready},
};

use smallvec::SmallVec;

pub(crate) use self::{
    piece::{Gather, Notice, Padding, Scatter, Segments},
    source::SourceLayout,
    target::TargetLayout,
};
use super::{Cursor, Device, Key, arena::Place, copy_reason::CopyReason, region::Region};

/// Copying a segment below this size costs less than having the card fetch it.
pub(crate) const SMALL_SEGMENT: usize = 4096;
/// In place of a key's index: the bytes have to be copied, or in a piece, they have been.
const STAGED: usize = usize::MAX;
/// The same for a piece's [`Padding`].
const PAD: usize = usize::MAX - 1;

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

struct Hold {
    /// None is empty.
    spans: Few<Span>,
    /// For a further card: the first one's hold, whose spans it has in place of its own.
    first: Option<Arc<Hold>>,
    keys: Few<Key>,
    /// The [serial](Device::serial) of the card that the keys are for.
    card: u64,
    /// The spans are device memory, whose addresses the CPU must not follow.
    is_on_device: bool,
    _memory: Option<Arc<dyn Send + Sync>>,
}

struct Layout {
    cursor: Cursor,
    /// The position at which each span ends, once the cursor has had to jump.
    ends: Few<usize>,
    /// If the spans are a list of pages: the length of each, or at least of all but the last.
    page_size: Option<usize>,
    hold: Arc<Hold>,
    /// For the other cards that it has been used on.
    others: Vec<Arc<Hold>>,
}

/// Which of a layout's holds a piece gets.
#[derive(Clone, Copy)]
pub(crate) struct Card(Option<usize>);

/// Some of a layout's bytes, as they lie.
struct Run {
    hold: Arc<Hold>,
    /// It begins this far into the span with this index.
    index: usize,
    offset: usize,
    spans: u32,
    len: u32,
}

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

    /// The spans of the first `len` bytes of `place`.
    #[inline(never)]
    fn device_spans(&mut self, place: Place<'_>, len: usize) -> Result<Few<Span>, CopyReason> {
        let mut addresses = place.addresses(0..len).peekable();
        let key = self.key_for(*addresses.peek().ok_or(CopyReason::DeviceMemory)?)?;
        Ok(addresses.map(|it| Span::of(it, key)).collect())
    }

    #[inline(always)]
    fn finish(
        self,
        (spans, page_size): (Few<Span>, Option<usize>),
        memory: Arc<dyn Send + Sync>,
        is_on_device: bool,
    ) -> Poll<Layout> {
        if self.is_pending {
            return Poll::Pending;
        }
        let hold = Hold {
            spans,
            first: None,
            keys: self.keys,
            card: self.device.serial,
            is_on_device,
            _memory: Some(memory),
        };
        Poll::Ready(Layout {
            cursor: Cursor::default(),
            ends: Few::new(),
            page_size,
            hold: Arc::new(hold),
            others: Vec::new(),
        })
    }
}

impl Span {
    #[inline(always)]
    fn of(bytes: *const [u8], key: usize) -> Self {
        let (start, len) = (bytes.cast::<u8>().cast_mut(), bytes.len());
        Self { start, len, key }
    }

    #[inline(always)]
    fn bytes(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.start, self.len)
    }
}

impl Hold {
    #[inline(always)]
    fn spans(&self) -> &[Span] {
        &self.first.as_deref().unwrap_or(self).spans
    }
}

impl Layout {
    /// Ready once `device` has a key for every span that has one on the first card.
    #[inline]
    fn poll_card(&mut self, device: &Arc<Device>, waker: &Waker) -> Poll<Result<Card, CopyReason>> {
        match self.hold.card == device.serial {
            true => Poll::Ready(Ok(Card(None))),
            false => self.poll_other_card(device, waker),
        }
    }

    #[inline(never)]
    fn poll_other_card(
        &mut self,
        device: &Arc<Device>,
        waker: &Waker,
    ) -> Poll<Result<Card, CopyReason>> {
        if let Some(index) = self.others.iter().position(|it| it.card == device.serial) {
            return Poll::Ready(Ok(Card(Some(index))));
        }
        // Keys were numbered in the order in which the spans first needed them.
        let (mut spans, mut polled) = (self.hold.spans.iter(), Vec::new());
        for index in 0..self.hold.keys.len() {
            let span = spans.find(|it| it.key == index);
            let region = span.and_then(|it| Region::containing(it.bytes()));
            polled.push(device.poll_key(waker, region.ok_or(CopyReason::Unregistered)?)?);
        }
        let mut keys = Few::new();
        for key in polled {
            keys.push(ready!(key));
        }
        self.others.push(Arc::new(Hold {
            spans: Few::new(),
            first: Some(self.hold.clone()),
            keys,
            card: device.serial,
            is_on_device: self.hold.is_on_device,
            _memory: None,
        }));
        Poll::Ready(Ok(Card(Some(self.others.len() - 1))))
    }

    #[inline]
    fn seek(&mut self, position: usize) {
        if position != self.cursor.position {
            self.jump(position);
        }
    }

    /// Each rail asks for its own part of a list, so a walk between them would grow with their number.
    #[inline(never)]
    fn jump(&mut self, position: usize) {
        if self.ends.is_empty() {
            let mut end = 0;
            self.ends.extend(self.hold.spans.iter().map(|span| {
                end += span.len;
                end
            }));
        }
        let index = self.ends.partition_point(|end| *end <= position);
        let start = self.ends[..index].last().unwrap_or(&0);
        self.cursor = Cursor {
            position,
            index,
            offset: position - start,
        };
    }

    /// The next `most` bytes, or as many of them as it has in `segments` segments.
    #[inline(always)]
    fn next_run(&mut self, card: Card, most: usize, segments: usize) -> Run {
        let Cursor {
            position,
            index,
            offset,
        } = self.cursor;
        let (mut left, mut whole) = (offset + most, 0);
        let spans = &self.hold.spans[index..];
        let spans = &spans[..segments.min(spans.len())];
        if let Some(size) = self.page_size {
            whole = spans.len().min(left / size);
            left -= whole * size;
        }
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
            hold: card.0.map_or(&self.hold, |it| &self.others[it]).clone(),
            index,
            offset,
            spans: (whole + usize::from(left > 0)) as u32,
            len: len.try_into().expect("a piece is short"),
        }
    }
}
