//! The bytes that a transfer sends.

use std::{fmt, mem, sync::Arc};

use bytes::Bytes;

use super::{Buffer, DeviceSlice, Pages, region::Region};
use crate::{Error, ErrorKind, foreign::drop_contained};

/// What a [transfer](crate::link#transfers) sends: segments, a list of an arena's pages, or device
/// memory. Clones share it.
#[derive(Clone)]
pub struct Source(Arc<Content>);

struct Content {
    list: List,
    len: usize,
}

enum List {
    One(Bytes),
    Many(Segments),
    Pages(Pages),
    /// It has no segments that the CPU could read.
    Device(DeviceSlice),
}

/// None is empty.
struct Segments(Vec<Bytes>);

/// A place in a list of segments. It makes reading one from front to back cost no search.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor {
    /// The number of bytes before it.
    pub(crate) position: usize,
    pub(super) index: usize,
    pub(super) offset: usize,
}

impl Cursor {
    /// Goes on by `len` bytes, which lie within the present segment of `segment_len`.
    #[inline]
    pub(super) fn step(&mut self, len: usize, segment_len: usize) {
        (self.position, self.offset) = (self.position + len, self.offset + len);
        if self.offset == segment_len {
            (self.index, self.offset) = (self.index + 1, 0);
        }
    }

    /// Goes to `position`, which is within the list whose segments have these lengths.
    #[inline]
    pub(super) fn seek(&mut self, position: usize, len_of: impl Fn(usize) -> usize) {
        // Rails take turns at a list, so to start again from its front would take quadratic time.
        while position < self.position {
            if self.offset == 0 {
                self.index -= 1;
                self.offset = len_of(self.index);
            }
            (self.position, self.offset) = (self.position - self.offset, 0);
        }
        while self.position < position {
            let len = len_of(self.index);
            self.step((len - self.offset).min(position - self.position), len);
        }
    }
}

impl Source {
    fn new(list: List, len: usize) -> Self {
        Self(Arc::new(Content { list, len }))
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many of its bytes lie outside any [`Arena`](super::Arena), and so may take memory for its sake.
    pub fn len_outside_arenas(&self) -> usize {
        let mut last_arena = 0..0;
        let mut outside = |segment: &Bytes| {
            if !last_arena.contains(&segment.as_ptr().addr()) {
                match Region::containing(&segment[..]).filter(|it| it.has_arena()) {
                    Some(region) => last_arena = region.memory.addresses(),
                    None => return segment.len(),
                }
            }
            0
        };
        match &self.0.list {
            List::One(bytes) => outside(bytes),
            List::Many(segments) => segments.0.iter().map(outside).sum(),
            List::Pages(_) | List::Device(_) => 0,
        }
    }

    /// Its bytes, if they are all in one segment.
    pub fn as_slice(&self) -> Option<&[u8]> {
        (self.count() == 1).then(|| self.segment(0))
    }

    /// Its bytes as segments of their own, unless it is device memory. Pages are copied, and the others shared.
    pub fn to_segments(&self) -> Option<Vec<Bytes>> {
        match &self.0.list {
            List::One(bytes) => Some(vec![bytes.clone()]),
            List::Many(segments) => Some(segments.0.clone()),
            List::Pages(pages) => Some(vec![Vec::from_iter(pages.iter()).concat().into()]),
            List::Device(_) => None,
        }
    }

    /// Itself, or of device memory a copy.
    pub(super) async fn into_host(self) -> Result<Self, Error> {
        match self.as_device() {
            Some(slice) => Ok(slice.to_host().await?.into()),
            None => Ok(self),
        }
    }

    pub(super) fn check_fits(&self, room: usize) -> Result<(), Error> {
        let text = || format!("{} B do not fit memory of {room} B", self.len());
        (self.len() <= room)
            .then_some(())
            .ok_or_else(|| Error::new(ErrorKind::InvalidInput, text()))
    }

    #[inline]
    pub(crate) fn as_device(&self) -> Option<&DeviceSlice> {
        match &self.0.list {
            List::Device(slice) => Some(slice),
            _ => None,
        }
    }

    /// The NUMA node of its middle segment's region, if that has one.
    pub(crate) fn numa_node(&self) -> Option<u32> {
        match self.as_device() {
            Some(slice) => slice.place().copier().numa_node,
            None => Region::containing(self.segment(self.count() / 2))?
                .memory
                .numa_node(),
        }
    }

    pub(super) fn count(&self) -> usize {
        match &self.0.list {
            List::One(bytes) => usize::from(!bytes.is_empty()),
            List::Many(segments) => segments.0.len(),
            List::Pages(pages) => pages.count(),
            List::Device(_) => 0,
        }
    }

    /// It is empty past the last.
    #[inline]
    pub(super) fn segment(&self, index: usize) -> &[u8] {
        let segment = match &self.0.list {
            List::One(bytes) => (index == 0).then_some(&bytes[..]),
            List::Many(segments) => segments.0.get(index).map(|it| &it[..]),
            List::Pages(pages) => pages.get(index),
            List::Device(_) => None,
        };
        segment.unwrap_or_default()
    }

    pub(super) fn as_pages(&self) -> Option<&Pages> {
        match &self.0.list {
            List::Pages(pages) => Some(pages),
            _ => None,
        }
    }

    pub(super) fn owner(&self) -> Arc<dyn Send + Sync> {
        self.0.clone()
    }

    /// Fills `space` with the bytes from `position` on, of which there are enough. It must be host memory.
    pub(crate) fn read(&self, cursor: &mut Cursor, position: usize, mut space: &mut [u8]) {
        assert!(position + space.len() <= self.len() && self.as_device().is_none());
        cursor.seek(position, |index| self.segment(index).len());
        while !space.is_empty() {
            let segment = self.segment(cursor.index);
            let len = space.len().min(segment.len() - cursor.offset);
            let front;
            (front, space) = space.split_at_mut(len);
            front.copy_from_slice(&segment[cursor.offset..][..len]);
            cursor.step(len, segment.len());
        }
    }
}

impl Drop for Content {
    /// The last clone may be a queue pair's, and the segments' owners are a user's code.
    fn drop(&mut self) {
        drop_contained(mem::replace(&mut self.list, List::One(Bytes::new())));
    }
}

impl Drop for Segments {
    /// One by one, since a second panic while a `Vec` unwinds would abort the process.
    fn drop(&mut self) {
        self.0.drain(..).for_each(drop_contained);
    }
}

impl From<Bytes> for Source {
    fn from(bytes: Bytes) -> Self {
        let len = bytes.len();
        Self::new(List::One(bytes), len)
    }
}

impl From<Buffer> for Source {
    fn from(buffer: Buffer) -> Self {
        buffer.freeze().into()
    }
}

impl From<Vec<Bytes>> for Source {
    fn from(mut segments: Vec<Bytes>) -> Self {
        segments.retain(|segment| !segment.is_empty());
        let len = segments.iter().map(Bytes::len).sum();
        Self::new(List::Many(Segments(segments)), len)
    }
}

impl From<Pages> for Source {
    fn from(pages: Pages) -> Self {
        let len = pages.len();
        Self::new(List::Pages(pages), len)
    }
}

impl From<DeviceSlice> for Source {
    fn from(slice: DeviceSlice) -> Self {
        let len = slice.len();
        Self::new(List::Device(slice), len)
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Source({} B)", self.len())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_cursor_goes_back_by_no_more_than_it_has_to() {
        let (mut cursor, looks) = (Cursor::default(), Cell::new(0));
        // Segments of 10 B, with empty ones between them.
        let len_of = |index: usize| {
            looks.set(looks.get() + 1);
            10 * (1 - index % 2)
        };
        cursor.seek(1005, len_of);
        for position in [1003, 987, 1005, 999, 971] {
            looks.set(0);
            cursor.seek(position, len_of);
            assert_eq!(
                (cursor.index, cursor.offset),
                (position / 10 * 2, position % 10)
            );
            assert!(cursor.position == position && looks.get() < 10);
        }
    }
}
