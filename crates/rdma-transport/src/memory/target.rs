//! The memory that a transfer fills.

use std::{
    fmt, mem,
    pin::Pin,
    ptr::NonNull,
    task::{Context, Poll},
};

use tokio::sync::oneshot;

use super::{Buffer, BufferWriter, Cursor, DeviceSliceMut, PagesMut, Source, region::Region};
use crate::{
    Error,
    foreign::{drop_contained, note_wake},
};

/// Where a [transfer](crate::link#transfers) lands: buffers in order, a list of an arena's pages, device
/// memory, or a writer. Its bytes can be seen again only once it is [`Filled`].
///
/// A pool's buffers keep nothing from before. They are zeroed past the end of what fills them, and
/// wholly if the target is dropped. Your own memory and an arena's are left as they are.
pub struct Target {
    memory: Filled,
    capacity: usize,
    cursor: Cursor,
    /// Where it goes in place of being dropped.
    home: Option<oneshot::Sender<Self>>,
}

/// A [`Target`]'s memory, once the transfer has all arrived.
#[derive(Debug)]
#[non_exhaustive]
pub enum Filled {
    /// The buffers that were given, whole.
    Buffers(Vec<Buffer>),
    /// The pages that were given.
    Pages(PagesMut),
    /// What a writer was filled with, and no more.
    Written(Buffer),
    /// The device memory that was given.
    Device(DeviceSliceMut),
}

/// A [`Target`] on its way back: see [`Target::lend`].
#[derive(Debug)]
#[must_use = "the target comes back only through this future"]
pub struct Lent(oneshot::Receiver<Target>);

impl Target {
    fn new(memory: Filled, capacity: usize) -> Self {
        Self {
            memory,
            capacity,
            cursor: Cursor::default(),
            home: None,
        }
    }

    /// How many bytes it can take.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Asks to have it back if it is dropped, which a link does only when no card can write to it. The
    /// future gives `None` if it has been filled instead, or is device memory that [`copy_from`](Self::copy_from) has begun on.
    pub fn lend(&mut self) -> Lent {
        let (home, lent) = oneshot::channel();
        self.home = Some(home);
        Lent(lent)
    }

    /// Fills it by copying. It fails if `source` does not fit. Only device memory makes it wait.
    pub async fn copy_from(self, source: &Source) -> Result<Filled, Error> {
        source.check_fits(self.capacity)?;
        match self.as_device().is_some() || source.as_device().is_some() {
            true => Box::pin(self.copy_with_device(source.clone())).await,
            false => Ok(self.copy_on_host(source)),
        }
    }

    async fn copy_with_device(mut self, source: Source) -> Result<Filled, Error> {
        match self.take_memory() {
            Filled::Device(slice) => {
                self.home = None;
                return slice.copy_from(source).await.map(Filled::Device);
            }
            memory => self.memory = memory,
        }
        Ok(self.copy_on_host(&source.into_host().await?))
    }

    fn copy_on_host(mut self, source: &Source) -> Filled {
        let mut position = 0;
        for segment in (0..source.count()).map(|index| source.segment(index)) {
            self.write(position, segment);
            position += segment.len();
        }
        self.finish(position)
    }

    pub(super) fn count(&self) -> usize {
        match &self.memory {
            Filled::Buffers(buffers) => buffers.len(),
            Filled::Pages(pages) => pages.count(),
            Filled::Written(_) => 1,
            Filled::Device(_) => 0,
        }
    }

    /// One of its segments, without a reference to bytes that a card may be writing.
    #[inline]
    pub(super) fn raw_segment(&self, index: usize) -> NonNull<[u8]> {
        match &self.memory {
            Filled::Buffers(buffers) => buffers[index].as_raw(),
            Filled::Pages(pages) => pages.raw(index),
            Filled::Written(buffer) => buffer.as_raw(),
            Filled::Device(_) => unreachable!("device memory has no segments on the host"),
        }
    }

    pub(super) fn as_pages(&self) -> Option<&PagesMut> {
        match &self.memory {
            Filled::Pages(pages) => Some(pages),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn as_device(&self) -> Option<&DeviceSliceMut> {
        match &self.memory {
            Filled::Device(slice) => Some(slice),
            _ => None,
        }
    }

    /// The NUMA node of its middle segment's region, if that has one.
    pub(crate) fn numa_node(&self) -> Option<u32> {
        if let Some(slice) = self.as_device() {
            return slice.place().copier().numa_node;
        }
        let middle = (self.count() > 0).then(|| self.raw_segment(self.count() / 2))?;
        Region::containing(middle.as_ptr())?.memory.numa_node()
    }

    /// Puts `data` at `position`, where there is room for it. It must be host memory.
    pub(crate) fn write(&mut self, position: usize, mut data: &[u8]) {
        assert!(position + data.len() <= self.capacity);
        let mut cursor = self.cursor;
        cursor.seek(position, |index| self.raw_segment(index).len());
        while !data.is_empty() {
            let segment = match &mut self.memory {
                Filled::Buffers(buffers) => &mut buffers[cursor.index],
                Filled::Pages(pages) => pages.get_mut(cursor.index).unwrap_or_default(),
                Filled::Written(buffer) => buffer,
                Filled::Device(_) => unreachable!("device memory is written by its copier"),
            };
            let front;
            (front, data) = data.split_at(data.len().min(segment.len() - cursor.offset));
            segment[cursor.offset..][..front.len()].copy_from_slice(front);
            cursor.step(front.len(), segment.len());
        }
        self.cursor = cursor;
    }

    /// Every one of its first `len` bytes has been written.
    pub(crate) fn finish(mut self, mut len: usize) -> Filled {
        self.home = None;
        let mut memory = self.take_memory();
        match &mut memory {
            Filled::Buffers(buffers) if len < self.capacity => {
                for buffer in buffers {
                    let used = len.min(buffer.len());
                    len -= used;
                    if buffer.is_pooled() {
                        buffer[used..].fill(0);
                    }
                }
            }
            Filled::Written(buffer) => buffer.truncate(len),
            Filled::Buffers(_) | Filled::Pages(_) | Filled::Device(_) => {}
        }
        memory
    }

    /// Its memory, with nothing received.
    pub fn into_unfilled(self) -> Filled {
        self.finish(0)
    }

    fn take_memory(&mut self) -> Filled {
        mem::replace(&mut self.memory, Filled::Buffers(Vec::new()))
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        let mut memory = self.take_memory();
        if let Some(home) = self.home.take() {
            let _ = home.send(Self::new(memory, self.capacity));
            return note_wake();
        }
        match &mut memory {
            Filled::Buffers(buffers) if buffers.is_empty() => return,
            Filled::Buffers(buffers) => {
                let pooled = buffers.iter_mut().filter(|it| it.is_pooled());
                pooled.for_each(|buffer| buffer.fill(0));
            }
            Filled::Pages(_) | Filled::Written(_) | Filled::Device(_) => {}
        }
        drop_contained(memory);
    }
}

impl From<Vec<Buffer>> for Target {
    fn from(buffers: Vec<Buffer>) -> Self {
        let capacity = buffers.iter().map(|buffer| buffer.len()).sum();
        Self::new(Filled::Buffers(buffers), capacity)
    }
}

impl From<PagesMut> for Target {
    fn from(pages: PagesMut) -> Self {
        let capacity = pages.len();
        Self::new(Filled::Pages(pages), capacity)
    }
}

impl From<DeviceSliceMut> for Target {
    fn from(slice: DeviceSliceMut) -> Self {
        let capacity = slice.len();
        Self::new(Filled::Device(slice), capacity)
    }
}

/// It is filled from its start, whatever it holds.
impl From<BufferWriter> for Target {
    fn from(writer: BufferWriter) -> Self {
        let capacity = writer.capacity();
        Self::new(Filled::Written(writer.into_unwritten()), capacity)
    }
}

macro_rules! comes_back_as {
    ($($variant:ident($type:ty)),*) => {$(
        impl TryFrom<Filled> for $type {
            type Error = Filled;

            fn try_from(filled: Filled) -> Result<Self, Filled> {
                match filled {
                    Filled::$variant(memory) => Ok(memory),
                    other => Err(other),
                }
            }
        }
    )*};
}

comes_back_as!(
    Buffers(Vec<Buffer>),
    Pages(PagesMut),
    Written(Buffer),
    Device(DeviceSliceMut)
);

impl Future for Lent {
    type Output = Option<Target>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx).map(Result::ok)
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Target({} B)", self.capacity)
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use futures::FutureExt;

    use super::*;
    use crate::memory::BufferPool;

    #[test]
    fn a_pools_buffer_keeps_nothing_from_before_and_other_memory_is_left_alone() {
        let pooled = || BufferPool::global().get(8).unwrap();
        let own = || Buffer::register([0; 8]);
        for (buffer, old) in [(&pooled as &dyn Fn() -> Buffer, 0), (&own, 7)] {
            let [mut dropped, mut filled] = [buffer(), buffer()];
            dropped.fill(7);
            filled.fill(7);
            let back = dropped.on_return();
            let mut target = Target::from(vec![dropped]);
            let lent = target.lend();
            drop(target);
            drop(lent.now_or_never().unwrap().unwrap());
            assert_eq!(*back.now_or_never().unwrap(), [old; 8]);

            let target = Target::from(vec![filled.split_to(2), filled.split_to(0), filled]);
            let source = vec![Bytes::from_static(&[1]), Bytes::from_static(&[2, 3])].into();
            let filled =
                Vec::try_from(target.copy_from(&source).now_or_never().unwrap().unwrap()).unwrap();
            assert_eq!(*filled[0], [1, 2]);
            assert_eq!(*filled[2], [3, old, old, old, old, old]);
        }
    }
}
