//! An arena of device memory, whose borrows give no slice.

use std::{fmt, ops::Range, ptr, sync::Arc};

use super::{
    Arena, Borrow,
    ledger::{Access, Claim},
};
use crate::{
    Error,
    memory::{
        Buffer, BufferPool, Cursor, Device, DeviceMemory, Source,
        copier::{CHUNK, Copier, Copying},
        region::Region,
        stable::Memory,
    },
};

/// An [`Arena`] of [`DeviceMemory`], such as a GPU's. Clones share it.
///
/// It has the same borrows, with the same rules. They are sent and received like any others, but the CPU cannot read
/// them. A card that takes the memory's dma-buf moves them in place. Everywhere else they are copied through pinned
/// buffers on the host, while earlier bytes are on the wire.
///
/// A borrow covers what this library does. Your own kernels have to keep to it: let those that write finish before you
/// send their bytes, and start none on bytes that you have lent out.
#[derive(Clone)]
pub struct DeviceArena(Arena);

/// A range or a list of pages of a [`DeviceArena`], to send. Clones share the borrow.
#[derive(Clone)]
pub struct DeviceSlice(Arc<Borrow>);

/// A range or a list of pages of a [`DeviceArena`], to receive into.
pub struct DeviceSliceMut(Arc<Borrow>);

/// Where the bytes of either lie.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a>(&'a Borrow);

macro_rules! borrows {
    ($($name:ident, $in_turn:ident, $pages:ident, $pages_in_turn:ident: $access:ident, $type:ident;)*) => {$(
        #[doc = concat!("As [`Arena::", stringify!($name), "`].")]
        pub fn $name(&self, range: Range<usize>) -> Result<$type, Error> {
            let borrow = self.0.borrow(self.0.range(range)?, Access::$access)?;
            Ok($type(Arc::new(borrow)))
        }

        #[doc = concat!("As [`Arena::", stringify!($in_turn), "`].")]
        pub async fn $in_turn(&self, range: Range<usize>) -> Result<$type, Error> {
            let borrow = self.0.borrow_in_turn(self.0.range(range)?, Access::$access);
            Ok($type(Arc::new(borrow.await?)))
        }

        #[doc = concat!("As [`Arena::", stringify!($pages), "`].")]
        pub fn $pages(
            &self,
            size: usize,
            numbers: impl IntoIterator<Item: TryInto<usize>>,
        ) -> Result<$type, Error> {
            let borrow = self.0.borrow(self.0.list(size, numbers)?, Access::$access)?;
            Ok($type(Arc::new(borrow)))
        }

        #[doc = concat!("As [`Arena::", stringify!($pages_in_turn), "`].")]
        pub async fn $pages_in_turn(
            &self,
            size: usize,
            numbers: impl IntoIterator<Item: TryInto<usize>>,
        ) -> Result<$type, Error> {
            let claim = self.0.list(size, numbers)?;
            Ok($type(Arc::new(self.0.borrow_in_turn(claim, Access::$access).await?)))
        }
    )*};
}

impl DeviceArena {
    pub(crate) async fn new(
        memory: impl DeviceMemory,
        devices: impl Future<Output = Result<Vec<Arc<Device>>, Error>>,
    ) -> Result<Self, Error> {
        let memory = Memory::on_device(memory.size(), Copier::new(Box::new(memory)))?;
        Ok(Self(Arena::new(Region::new(memory), devices).await?))
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The names of the cards that took its dma-buf when it was registered, and so move it in place.
    pub fn devices(&self) -> &[String] {
        self.0.devices()
    }

    borrows! {
        slice, read, pages, read_pages: Shared, DeviceSlice;
        slice_mut, write, pages_mut, write_pages: Exclusive, DeviceSliceMut;
    }

    /// As [`Arena::released`]. It also waits for copies that are under way.
    pub async fn released(&self, range: Range<usize>) {
        self.0.released(range).await;
    }
}

impl<'a> Place<'a> {
    fn len(self) -> usize {
        match &self.0.claim {
            Claim::Range(range) => range.len(),
            Claim::Pages { size, numbers } => size * numbers.len(),
        }
    }

    pub(crate) fn page_size(self) -> Option<usize> {
        match &self.0.claim {
            Claim::Range(_) => None,
            Claim::Pages { size, .. } => Some(*size),
        }
    }

    pub(crate) fn copier(self) -> &'a Arc<Copier> {
        let copier = self.0.arena.own.memory.copier.as_ref();
        copier.expect("its arena is device memory")
    }

    /// Where in the arena `bytes` of it lie, a page at a time.
    fn offsets(self, bytes: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let size = self.page_size().unwrap_or(self.len()).max(1);
        let end = bytes.end.div_ceil(size);
        (bytes.start / size..end).map(move |index| {
            let start = match &self.0.claim {
                Claim::Range(range) => range.start,
                Claim::Pages { numbers, .. } => numbers[index] * size,
            };
            let before = index * size;
            start + bytes.start.saturating_sub(before)..start + size.min(bytes.end - before)
        })
    }

    /// The same with neighbours joined.
    fn ranges(self, bytes: Range<usize>) -> Vec<Range<usize>> {
        let mut ranges = Vec::<Range<usize>>::new();
        for next in self.offsets(bytes) {
            match ranges.last_mut().filter(|last| last.end == next.start) {
                Some(last) => last.end = next.end,
                None => ranges.push(next),
            }
        }
        ranges
    }

    /// What a card knows those pages by. The CPU faults on them.
    pub(crate) fn addresses(self, bytes: Range<usize>) -> impl Iterator<Item = *const [u8]> {
        let start = self.0.arena.start().as_ptr().cast_const();
        (self.offsets(bytes))
            .map(move |it| ptr::slice_from_raw_parts(start.wrapping_add(it.start), it.len()))
    }

    /// Begins to copy `bytes` of it to the host. `keep` has its borrow.
    pub(crate) fn read(self, bytes: Range<usize>, keep: impl Send + 'static) -> Copying<Buffer> {
        self.copier().read(self.ranges(bytes), keep)
    }

    /// Begins to copy one of its copier's buffers to `position`. `keep` has its exclusive borrow, and asks for no other
    /// write to those bytes meanwhile.
    pub(crate) fn write(
        self,
        position: usize,
        buffer: Buffer,
        keep: impl Send + 'static,
    ) -> Copying<()> {
        let ranges = self.ranges(position..position + buffer.len());
        self.copier().write(buffer, ranges, keep)
    }
}

/// `0..len`, a chunk at a time.
fn chunks(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len)
        .step_by(CHUNK)
        .map(move |it| it..len.min(it + CHUNK))
}

macro_rules! either_kind {
    ($($type:ident),*) => {$(
        impl $type {
            /// The size in bytes.
            pub fn len(&self) -> usize {
                self.place().len()
            }

            /// Whether the size is zero.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// Where its bytes lie in the arena, in order.
            pub fn ranges(&self) -> Vec<Range<usize>> {
                self.place().ranges(0..self.len())
            }

            /// A copy of its bytes, in a buffer from the global pool.
            pub async fn to_host(&self) -> Result<Buffer, Error> {
                let mut copy = BufferPool::global().take(self.len())?.0;
                for bytes in chunks(self.len()) {
                    let chunk = self.place().read(bytes.clone(), self.0.clone()).await?;
                    copy[bytes].copy_from_slice(&chunk);
                }
                Ok(copy)
            }

            pub(crate) fn place(&self) -> Place<'_> {
                Place(&self.0)
            }
        }

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({} B)", stringify!($type), self.len())
            }
        }
    )*};
}

either_kind!(DeviceSlice, DeviceSliceMut);

impl DeviceSliceMut {
    /// Makes it fit to be sent. Nothing else can borrow its bytes until the last clone is dropped.
    pub fn freeze(self) -> DeviceSlice {
        DeviceSlice(self.0)
    }

    /// Copies `source` into its front. It fails if that does not fit.
    pub async fn copy_from(self, source: impl Into<Source>) -> Result<Self, Error> {
        let source = source.into();
        source.check_fits(self.len())?;
        let (source, mut cursor) = (source.into_host().await?, Cursor::default());
        for bytes in chunks(source.len()) {
            let mut chunk = self.place().copier().buffer(bytes.len())?;
            source.read(&mut cursor, bytes.start, &mut chunk);
            (self.place().write(bytes.start, chunk, self.0.clone())).await?;
        }
        Ok(self)
    }
}

impl fmt::Debug for DeviceArena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device{:?}", self.0)
    }
}
