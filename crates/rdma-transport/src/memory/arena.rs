//! One large registration, whose slices are borrowed at run time.

#![allow(unsafe_code)]

use std::{
    fmt,
    ops::Range,
    ptr::NonNull,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use tokio::sync::Notify;

use super::{
    Buffer, Device,
    borrows::{Access, Borrows},
    region::Region,
};
use crate::{Error, ErrorKind, sync::lock};

/// Memory that is registered once, ahead of traffic, and then sent from and received into in any
/// slices. Clones share it.
///
/// A range can have many readers or one writer, as with a `RefCell`, so no task can change bytes
/// that a card is sending, or see bytes that it is still receiving.
///
/// ```
/// use rdma_transport::memory::Arena;
///
/// # #[tokio::main] async fn main() -> Result<(), rdma_transport::Error> {
/// let arena = Arena::register(vec![0; 1 << 16]).await?;
/// let mut page = arena.slice_mut(4096..8192)?;
/// page.fill(7);
/// assert!(arena.slice(0..8192).is_err());
/// drop(page);
/// assert_eq!(arena.slice(4095..4097)?, [0, 7][..]);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Arena(Arc<Inner>);

struct Inner {
    /// Its bytes are reached only through borrows.
    whole: Buffer,
    borrows: Mutex<Borrows>,
    released: Notify,
    /// `None` if it is empty.
    region: Option<Arc<Region>>,
    devices: Vec<String>,
}

/// The right to one range, until it is dropped.
pub(super) struct Borrow {
    arena: Arc<Inner>,
    range: Range<usize>,
    access: Access,
}

impl Arena {
    pub(crate) async fn register_with(
        memory: impl AsMut<[u8]> + Send + 'static,
        devices: impl Future<Output = Result<Vec<Arc<Device>>, Error>>,
    ) -> Result<Self, Error> {
        let whole = Buffer::register(memory);
        let region = Region::containing(&whole).filter(|_| !whole.is_empty());
        let mut inner = Inner {
            whole,
            borrows: Mutex::default(),
            released: Notify::new(),
            region,
            devices: Vec::new(),
        };
        if let Some(region) = &inner.region {
            region.arenas.fetch_add(1, Relaxed);
            for device in devices.await? {
                let registered = device.register_ahead(region.clone()).await;
                let (len, name) = (region.len(), &device.name);
                let context = format!("registering an arena of {len} B with {name}");
                registered.map_err(|error| error.context(&context))?;
                inner.devices.push(name.to_string());
            }
        }
        Ok(Self(Arc::new(inner)))
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.0.whole.as_raw().len()
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The names of the devices that [`register`](Self::register) found.
    pub fn devices(&self) -> &[String] {
        &self.0.devices
    }

    /// Borrows a range to read or to send. It fails if any of it is borrowed for writing.
    pub fn slice(&self, range: Range<usize>) -> Result<Bytes, Error> {
        self.borrow(range, Access::Shared).map(Bytes::from_owner)
    }

    /// Borrows a range to write or to receive into. It fails if any of it is borrowed.
    pub fn slice_mut(&self, range: Range<usize>) -> Result<Buffer, Error> {
        let borrow = self.borrow(range, Access::Exclusive)?;
        // SAFETY: the borrow is exclusive, and keeps the arena's memory allocated.
        Ok(unsafe { Buffer::borrowed(borrow.bytes(), borrow) })
    }

    /// Waits until nothing borrows any of a range.
    ///
    /// A connection keeps a slice until the card has finished with it, which may be a moment after
    /// its call has ended.
    pub async fn released(&self, range: Range<usize>) {
        loop {
            let change = self.0.released.notified();
            if lock(&self.0.borrows).allow(&range, Access::Exclusive) {
                return;
            }
            change.await;
        }
    }

    fn borrow(&self, range: Range<usize>, access: Access) -> Result<Borrow, Error> {
        let fault = if range.start > range.end || range.end > self.len() {
            format!("is not within the arena's {} B", self.len())
        } else if !lock(&self.0.borrows).take(&range, access) {
            "of the arena overlaps one that is still borrowed".to_owned()
        } else {
            let arena = self.0.clone();
            return Ok(Borrow {
                arena,
                range,
                access,
            });
        };
        let text = format!("the range {range:?} {fault}");
        Err(Error::new(ErrorKind::InvalidInput, text))
    }
}

impl Borrow {
    fn bytes(&self) -> NonNull<[u8]> {
        let whole = self.arena.whole.as_raw().cast::<u8>();
        // SAFETY: `Arena::borrow` checked that the range lies within the whole.
        let start = unsafe { whole.add(self.range.start) };
        NonNull::slice_from_raw_parts(start, self.range.len())
    }
}

impl AsRef<[u8]> for Borrow {
    fn as_ref(&self) -> &[u8] {
        debug_assert_eq!(self.access, Access::Shared);
        // SAFETY: only a shared borrow is read through this, and it rules out a writer.
        unsafe { self.bytes().as_ref() }
    }
}

impl Drop for Borrow {
    fn drop(&mut self) {
        lock(&self.arena.borrows).give_back(&self.range, self.access);
        self.arena.released.notify_waiters();
    }
}

impl Drop for Inner {
    /// The memory may be a pool's, which outlives the arena.
    fn drop(&mut self) {
        if let Some(region) = &self.region {
            region.arenas.fetch_sub(1, Relaxed);
        }
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Arena({} B on {:?})", self.len(), self.devices())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn neighbours_are_written_and_read_at_once_and_each_keeps_the_region_registered() {
        let mut back = Buffer::register(vec![0; 8192]);
        let region = Region::containing(&back).unwrap();
        let front = Arena::register(back.split_to(4096)).await.unwrap();
        let back = Arena::register(back).await.unwrap();
        let (mut first, mut second) =
            (back.slice_mut(0..2).unwrap(), back.slice_mut(2..4).unwrap());
        first.fill(1);
        second.fill(2);
        drop(first);
        let read = back.slice(0..2).unwrap();
        second[0] = 3;
        drop((front, second));
        assert_eq!(
            (&read[..], &back.slice(1..4).unwrap()[..]),
            (&[1, 1][..], &[1, 3, 2][..])
        );
        assert_eq!(region.arenas.load(Relaxed), 1);
    }
}
