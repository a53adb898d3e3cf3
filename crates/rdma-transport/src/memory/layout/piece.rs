//! The segments of one work request.

use std::{
    borrow::Cow,
    sync::{Arc, LazyLock},
    task::{Poll, Waker, ready},
};

use tokio::sync::oneshot;

use super::{Hold, PAD, Run, STAGED, Span};
use crate::{
    memory::{Buffer, BufferPool, Device, Key, Slot, copy_reason::CopyReason, region::Region},
    wire::transfer::{FILLER, PADDING},
};

/// Each receive of a queue pair holds a clone, so the last goes when all their memory is free again.
pub(crate) type Notice = Arc<oneshot::Sender<()>>;

/// The segments of one SEND.
pub(crate) struct Gather {
    piece: Piece,
    /// Its source is itself a copy, of device memory.
    pub(crate) is_copy: bool,
}

/// The segments of one receive.
pub(crate) struct Scatter {
    piece: Piece,
    /// What its first byte held before it was posted, while a filler may yet land there.
    first_byte: Option<u8>,
    /// Last, so that it comes when the memory is free.
    _notice: Notice,
}

pub(super) enum Piece {
    InPlace(Run),
    Listed(Box<Listed>),
}

/// A piece with segments that are not its transfer's: padding, or bytes that have been copied into a slot.
pub(super) struct Listed {
    pub(super) spans: Vec<Span>,
    /// A piece that is all copied lets its source go at once.
    pub(super) hold: Option<Arc<Hold>>,
    pub(super) slot: Option<Slot>,
    pub(super) pad_key: Option<Key>,
    /// Without the padding.
    pub(super) len: usize,
    pub(super) copied: usize,
}

/// One card's key to the host memory that goes ahead of a piece for device memory.
///
/// mlx5 delivers a SEND of up to 64 B inside its completion, and the CPU then copies that into the receive.
/// So the first 64 B of such a receive are a sink on the host, and its sender begins with as many zeros.
/// Whatever a peer sends, the CPU then writes to nothing else.
pub(crate) struct Padding(Key);

/// The zeros, and then the sink, which only cards write and nothing reads.
static PADS: LazyLock<Option<Buffer>> = LazyLock::new(|| BufferPool::new(0).get(2 * PADDING).ok());

impl Padding {
    pub(crate) fn poll(device: &Arc<Device>, waker: &Waker) -> Poll<Result<Self, CopyReason>> {
        let pads = PADS.as_ref().map(|it| it.as_raw().as_ptr());
        let region = pads.and_then(|it| Region::containing(it));
        let key = ready!(device.poll_key(waker, region.ok_or(CopyReason::RegistrationRefused)?));
        Poll::Ready(key.map(Self))
    }

    #[inline(never)]
    fn ahead_of(&self, piece: Piece, offset: usize) -> Piece {
        let mut listed = match piece {
            Piece::Listed(listed) => listed,
            Piece::InPlace(run) => Box::new(Listed {
                spans: run.segments().spans().collect(),
                len: run.len(),
                hold: Some(run.hold),
                slot: None,
                pad_key: None,
                copied: 0,
            }),
        };
        let pads = PADS.as_ref().expect("it has been registered").as_raw();
        let pad = Span {
            start: pads.cast::<u8>().as_ptr().wrapping_add(offset),
            len: PADDING,
            key: PAD,
        };
        listed.spans.insert(0, pad);
        listed.pad_key = Some(self.0.clone());
        Piece::Listed(listed)
    }
}

impl Run {
    pub(super) fn len(&self) -> usize {
        self.len as usize
    }

    #[inline(always)]
    pub(super) fn segments(&self) -> Segments<'_> {
        Segments {
            spans: &self.hold.spans()[self.index..][..self.spans as usize],
            offset: self.offset,
            len: self.len(),
            keys: &self.hold.keys,
            listed: None,
        }
    }
}

impl Piece {
    #[inline]
    fn len(&self) -> usize {
        match self {
            Self::InPlace(run) => run.len(),
            Self::Listed(listed) => listed.len,
        }
    }

    #[inline(always)]
    fn segments(&self) -> Segments<'_> {
        match self {
            Self::InPlace(run) => run.segments(),
            Self::Listed(listed) => Segments {
                spans: &listed.spans,
                offset: 0,
                len: listed.len + PADDING * usize::from(listed.pad_key.is_some()),
                keys: listed.hold.as_ref().map_or(&[], |hold| &hold.keys),
                listed: Some(listed),
            },
        }
    }

    /// The region of one of its spans, if that is device memory.
    fn device_region(&self, span: &Span) -> Option<Arc<Region>> {
        let hold = match self {
            Self::InPlace(run) => &run.hold,
            Self::Listed(listed) => listed.hold.as_ref()?,
        };
        (hold.is_on_device && span.key != PAD)
            .then(|| Region::containing(span.bytes()).expect("the hold keeps its region"))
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
    listed: Option<&'a Listed>,
}

impl<'a> Segments<'a> {
    /// Their bytes on the wire, which include any padding.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(super) fn spans(&self) -> impl Iterator<Item = Span> + use<'a> {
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
        self.spans().map(|span| span.bytes())
    }

    /// In groups of neighbours that share a key.
    #[inline(always)]
    pub(crate) fn by_key(mut self) -> impl Iterator<Item = (&'a Key, Self)> {
        let has_one_key = self.keys.len() == 1 && self.listed.is_none();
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
            let key = self.keys.get(key).or_else(|| match key {
                PAD => self.listed?.pad_key.as_ref(),
                _ => self.listed?.slot.as_ref().map(|slot| &slot.key),
            });
            Some((key?, group))
        })
    }
}

impl Gather {
    #[inline]
    pub(super) fn new(piece: Piece, padding: Option<&Padding>) -> Self {
        let piece = match padding {
            Some(padding) => padding.ahead_of(piece, 0),
            None => piece,
        };
        let is_copy = false;
        Self { piece, is_copy }
    }

    /// One zero, to use up a receive that has nothing to take.
    pub(crate) fn filler(mut slot: Slot) -> Self {
        slot.buffer[0] = 0;
        let listed = Listed {
            spans: vec![Span::of(&slot.buffer[..FILLER], STAGED)],
            hold: None,
            slot: Some(slot),
            pad_key: None,
            len: FILLER,
            copied: FILLER,
        };
        Self::new(Piece::Listed(Box::new(listed)), None)
    }

    /// How many of its transfer's bytes it has.
    pub(crate) fn len(&self) -> usize {
        self.piece.len()
    }

    /// How many of those were copied.
    pub(crate) fn staged(&self) -> usize {
        match &self.piece {
            _ if self.is_copy => self.len(),
            Piece::InPlace(_) => 0,
            Piece::Listed(listed) => listed.copied,
        }
    }

    /// They stay allocated, unchanged and registered while this lives, wherever it moves.
    #[inline(always)]
    pub(crate) fn segments(&self) -> Segments<'_> {
        self.piece.segments()
    }

    /// What a card would read, for a fabric that has none.
    pub(crate) fn chunks(&self) -> impl Iterator<Item = Cow<'_, [u8]>> {
        let read = |span: Span| match self.piece.device_region(&span) {
            Some(region) => Cow::Owned(region.memory.read_dma_buf(span.bytes())),
            // SAFETY: it is host memory, which the hold, the slot or a static keeps readable and unchanged.
            None => Cow::Borrowed(unsafe { &*span.bytes() }),
        };
        self.segments().spans().map(read)
    }

    pub(crate) fn into_slot(self) -> Option<Slot> {
        match self.piece {
            Piece::InPlace(_) => None,
            Piece::Listed(listed) => listed.slot,
        }
    }
}

impl Scatter {
    #[inline]
    pub(super) fn new(piece: Piece, padding: Option<&Padding>, _notice: Notice) -> Self {
        let piece = match padding {
            Some(padding) => padding.ahead_of(piece, PADDING),
            None => piece,
        };
        Self {
            piece,
            first_byte: None,
            _notice,
        }
    }

    /// Has a filler leave no trace in it. It has yet to be posted.
    pub(crate) fn undo_filler(&mut self) {
        // SAFETY: no card has it yet, and its hold keeps everything else away.
        self.first_byte = self.start_on_host().map(|start| unsafe { start.read() });
    }

    fn start_on_host(&self) -> Option<*mut u8> {
        let is_on_host = |span: &Span| span.key != PAD && self.piece.device_region(span).is_none();
        let first = self.segments().spans().next().filter(is_on_host)?;
        Some(first.bytes().cast())
    }

    /// Lets go of it, now that a SEND of `len` bytes has arrived.
    #[inline]
    pub(crate) fn on_landed(mut self, len: usize) {
        self.first_byte.take_if(|_| len != FILLER);
    }

    /// How many of its transfer's bytes it takes.
    pub(crate) fn len(&self) -> usize {
        self.piece.len()
    }

    /// They stay allocated and registered while this lives. Nothing else reaches them, but for the sink of padding.
    #[inline(always)]
    pub(crate) fn segments(&self) -> Segments<'_> {
        self.piece.segments()
    }

    /// Whether a SEND of `len` bytes would reach device memory.
    pub(crate) fn reaches_device(&self, len: usize) -> bool {
        let front = Segments {
            len,
            ..self.segments()
        };
        (front.spans()).any(|it| it.len > 0 && self.piece.device_region(&it).is_some())
    }

    /// Does what a card would, for a fabric that has none. What does not fit is left out.
    pub(crate) fn fill(&mut self, chunks: impl Iterator<Item: AsRef<[u8]>>) {
        let mut spaces = self.segments().spans();
        let mut space = Span::of(&[], PAD);
        for chunk in chunks {
            let mut chunk = chunk.as_ref();
            while !chunk.is_empty() {
                if space.len == 0 {
                    let Some(next) = spaces.next() else { return };
                    space = next;
                }
                let (len, bytes);
                len = space.len.min(chunk.len());
                (bytes, chunk) = chunk.split_at(len);
                let front = Span { len, ..space };
                match self.piece.device_region(&front) {
                    Some(region) => region.memory.write_dma_buf(front.bytes(), bytes),
                    None if front.key == PAD => {}
                    // SAFETY: no other piece overlaps this one, and its hold keeps everything else away.
                    None => unsafe { &mut *front.bytes() }.copy_from_slice(bytes),
                }
                (space.start, space.len) = (space.start.wrapping_add(len), space.len - len);
            }
        }
    }
}

impl Drop for Scatter {
    #[inline]
    fn drop(&mut self) {
        if let Some(byte) = self.first_byte
            && let Some(start) = self.start_on_host()
        {
            // SAFETY: a queue pair lets go of a receive only when the card has, and the hold is still here.
            unsafe { start.write(byte) };
        }
    }
}
