//! One large registration, whose slices are borrowed at run time.

#![allow(unsafe_code)]

mod device;
mod ledger;
mod pages;
mod ranges;
mod table;

use std::{
    fmt, mem,
    ops::Range,
    ptr::NonNull,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use tokio::sync::{Notify, oneshot};

pub(crate) use self::device::Place;
use self::ledger::{Access, Claim, Ledger, Refusal};
pub use self::{
    device::{DeviceArena, DeviceSlice, DeviceSliceMut},
    pages::{Pages, PagesMut},
};
use super::{Buffer, Device, buffer::Lease, region::Region, stable::Memory};
use crate::{
    Error, ErrorKind,
    foreign::note_wake,
    sync::{hold_paused_clock, lock},
};

/// Each page of a size that is in use takes four bytes to count.
const MAX_PAGES: usize = 1 << 30;

/// Memory that is registered once, ahead of traffic, and then sent from and received into in any
/// slices or lists of pages. Clones share it.
///
/// A byte can have many readers or one writer, so no task can change bytes that a card is sending, or
/// see bytes that it is still receiving. When another borrow is in the way, one kind of method fails
/// with [`Busy`](ErrorKind::Busy), and the other waits its turn:
///
/// | | A range | A list of pages |
/// |---|---|---|
/// | To read, or fail | [`slice`](Self::slice) | [`pages`](Self::pages) |
/// | To write, or fail | [`slice_mut`](Self::slice_mut) | [`pages_mut`](Self::pages_mut) |
/// | To read, in turn | [`read`](Self::read) | [`read_pages`](Self::read_pages) |
/// | To write, in turn | [`write`](Self::write) | [`write_pages`](Self::write_pages) |
///
/// No borrow overtakes one that waits for the same bytes, so readers cannot starve a writer. As with any
/// lock, a task that waits while it holds a borrow can deadlock. Ask for all pages in one list, which is
/// granted whole.
///
/// ```
/// # use rdma_transport::memory::Arena;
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
pub struct Arena(Arc<Inner>, Arc<Lease>);

struct Inner {
    /// Its bytes are reached only through borrows.
    own: Arc<Region>,
    /// What it is registered as. `None` if it is empty.
    region: Option<Arc<Region>>,
    books: Mutex<Books>,
    released: Notify,
    devices: Vec<String>,
}

struct Books {
    ledger: Ledger,
    /// Somebody waits in [`Arena::released`].
    is_watched: bool,
}

/// The right to some bytes, until it is dropped.
pub(super) struct Borrow {
    arena: Arc<Inner>,
    claim: Claim,
    access: Access,
}

/// An arena, for the buffers that stand for their own borrows of it.
pub(super) struct Lender(Arc<Inner>);

/// A place in line, and then the borrow, until that is taken out.
struct Waiting<'a> {
    arena: &'a Arena,
    ticket: u64,
    borrow: Option<(Claim, Access)>,
}

impl Arena {
    pub(crate) async fn writable(
        memory: impl AsMut<[u8]> + Send + 'static,
        devices: impl Future<Output = Result<Vec<Arc<Device>>, Error>>,
    ) -> Result<Self, Error> {
        Self::new(Region::new(Memory::new(Box::new(memory))), devices).await
    }

    pub(crate) async fn read_only(
        memory: impl AsRef<[u8]> + Send + 'static,
        devices: impl Future<Output = Result<Vec<Arc<Device>>, Error>>,
    ) -> Result<Self, Error> {
        Self::new(Region::new(Memory::read_only(Box::new(memory))), devices).await
    }

    async fn new(
        own: Arc<Region>,
        devices: impl Future<Output = Result<Vec<Arc<Device>>, Error>>,
    ) -> Result<Self, Error> {
        let len = own.len();
        let region = (len > 0).then(|| own.registered_as()).transpose()?;
        let books = Books {
            ledger: Ledger::new(len),
            is_watched: false,
        };
        let mut inner = Inner {
            own,
            region,
            books: Mutex::new(books),
            released: Notify::new(),
            devices: Vec::new(),
        };
        if let Some(region) = &inner.region {
            region.arenas.fetch_add(1, Relaxed);
            let context = format!("registering an arena of {len} B");
            let checked = region.memory.check_mapping();
            checked.map_err(|error| error.context(&context))?;
            let _clock = hold_paused_clock();
            for device in devices.await? {
                let (registered, name) =
                    (device.register_ahead(region.clone()).await, &device.name);
                match registered {
                    Ok(()) => inner.devices.push(name.to_string()),
                    Err(error) if region.memory.copier.is_some() => {
                        tracing::info!(device = &**name, %error, "device memory will be copied through the host");
                    }
                    Err(error) => return Err(error.context(format_args!("{context} with {name}"))),
                }
            }
        }
        let inner = Arc::new(inner);
        Ok(Self(inner.clone(), Arc::new(Lease::Bare(Lender(inner)))))
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.0.own.len()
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
        let borrow = self.borrow(self.range(range)?, Access::Shared)?;
        Ok(Bytes::from_owner(borrow))
    }

    /// Borrows a range to write or to receive into. It fails if any of it is borrowed.
    pub fn slice_mut(&self, range: Range<usize>) -> Result<Buffer, Error> {
        self.book(&self.range(range.clone())?, Access::Exclusive)?;
        // SAFETY: the borrow has just been booked.
        Ok(unsafe { Buffer::borrowed(self.0.bytes(range), self.1.clone()) })
    }

    /// Borrows pages to read or to send, in the order of `numbers`. Page `n` begins at `n * size`.
    ///
    /// A list costs a small part of what a slice for each page does, here and on the connection.
    pub fn pages(
        &self,
        size: usize,
        numbers: impl IntoIterator<Item: TryInto<usize>>,
    ) -> Result<Pages, Error> {
        let borrow = self.borrow(self.list(size, numbers)?, Access::Shared)?;
        Ok(Pages::new(borrow))
    }

    /// Borrows pages to write or to receive into. No page may be named twice.
    pub fn pages_mut(
        &self,
        size: usize,
        numbers: impl IntoIterator<Item: TryInto<usize>>,
    ) -> Result<PagesMut, Error> {
        let borrow = self.borrow(self.list(size, numbers)?, Access::Exclusive)?;
        // SAFETY: the borrow is exclusive.
        Ok(unsafe { PagesMut::new(borrow) })
    }

    /// [`slice`](Self::slice), but it waits its turn. Cancelling it gives the turn up.
    pub async fn read(&self, range: Range<usize>) -> Result<Bytes, Error> {
        let borrow = self
            .borrow_in_turn(self.range(range)?, Access::Shared)
            .await?;
        Ok(Bytes::from_owner(borrow))
    }

    /// [`slice_mut`](Self::slice_mut), but it waits its turn. Cancelling it gives the turn up.
    pub async fn write(&self, range: Range<usize>) -> Result<Buffer, Error> {
        (self.book_in_turn(&self.range(range.clone())?, Access::Exclusive)).await?;
        // SAFETY: as in `slice_mut`.
        Ok(unsafe { Buffer::borrowed(self.0.bytes(range), self.1.clone()) })
    }

    /// [`pages`](Self::pages), but it waits its turn. Cancelling it gives the turn up.
    pub async fn read_pages(
        &self,
        size: usize,
        numbers: impl IntoIterator<Item: TryInto<usize>>,
    ) -> Result<Pages, Error> {
        let claim = self.list(size, numbers)?;
        Ok(Pages::new(
            self.borrow_in_turn(claim, Access::Shared).await?,
        ))
    }

    /// [`pages_mut`](Self::pages_mut), but it waits its turn. Cancelling it gives the turn up.
    pub async fn write_pages(
        &self,
        size: usize,
        numbers: impl IntoIterator<Item: TryInto<usize>>,
    ) -> Result<PagesMut, Error> {
        let claim = self.list(size, numbers)?;
        let borrow = self.borrow_in_turn(claim, Access::Exclusive).await?;
        // SAFETY: the borrow is exclusive.
        Ok(unsafe { PagesMut::new(borrow) })
    }

    /// Waits until nothing borrows any of a range.
    ///
    /// A connection keeps a slice until its receiver has it all or the card has finished with it. That
    /// may be a moment after its call has ended, and after a failure up to a second.
    pub async fn released(&self, range: Range<usize>) {
        loop {
            let change = self.0.released.notified();
            if self.0.is_free_or_watched(&range) {
                return;
            }
            change.await;
        }
    }

    #[inline]
    fn range(&self, range: Range<usize>) -> Result<Claim, Error> {
        if range.start > range.end || range.end > self.len() {
            let len = self.len();
            return Err(invalid(format_args!(
                "the range {range:?} is not within the arena's {len} B"
            )));
        }
        Ok(Claim::Range(range))
    }

    fn list(
        &self,
        size: usize,
        numbers: impl IntoIterator<Item: TryInto<usize>>,
    ) -> Result<Claim, Error> {
        let len = self.len();
        let Some(count) = len.checked_div(size).filter(|count| *count <= MAX_PAGES) else {
            return Err(invalid(format_args!(
                "pages of {size} B are too small for an arena of {len} B"
            )));
        };
        let numbers = numbers
            .into_iter()
            .map(|it| it.try_into().unwrap_or(usize::MAX));
        let numbers = Arc::new(Vec::from_iter(numbers));
        // With `count` far below the sign bit, this sets that for any number that is too large, and is quick.
        let excess = (numbers.iter()).fold(0, |bits, it| {
            bits | it | count.wrapping_sub(1).wrapping_sub(*it)
        });
        if excess > isize::MAX as usize
            && let Some(place) = numbers.iter().position(|number| *number >= count)
        {
            return Err(invalid(format_args!(
                "the page at place {place} of the list is not among the arena's {count} pages of {size} B"
            )));
        }
        Ok(Claim::Pages { size, numbers })
    }

    #[inline(always)]
    fn borrow(&self, claim: Claim, access: Access) -> Result<Borrow, Error> {
        self.book(&claim, access)?;
        Ok(self.granted(claim, access))
    }

    async fn borrow_in_turn(&self, claim: Claim, access: Access) -> Result<Borrow, Error> {
        self.book_in_turn(&claim, access).await?;
        Ok(self.granted(claim, access))
    }

    #[inline(always)]
    fn book(&self, claim: &Claim, access: Access) -> Result<(), Error> {
        self.check_access(access)?;
        let taken = lock(&self.0.books).ledger.take(claim, access);
        taken.map_err(|refusal| explain(&refusal))
    }

    async fn book_in_turn(&self, claim: &Claim, access: Access) -> Result<(), Error> {
        self.check_access(access)?;
        let (ticket, news) = {
            let ledger = &mut lock(&self.0.books).ledger;
            let obstacle = match ledger.take(claim, access) {
                Ok(()) => return Ok(()),
                Err(twice @ Refusal::Twice(_)) => return Err(explain(&twice)),
                Err(obstacle) => obstacle,
            };
            let (granted, news) = oneshot::channel();
            (ledger.wait(claim.clone(), access, obstacle, granted), news)
        };
        let mut waiting = Waiting {
            arena: self,
            ticket,
            borrow: Some((claim.clone(), access)),
        };
        news.await
            .expect("a waiter leaves the line only with its borrow");
        waiting.borrow = None;
        Ok(())
    }

    #[inline]
    fn check_access(&self, access: Access) -> Result<(), Error> {
        match access == Access::Shared || self.0.own.memory.is_writable {
            true => Ok(()),
            false => Err(invalid("the arena is read-only")),
        }
    }

    /// The ledger has booked it.
    fn granted(&self, claim: Claim, access: Access) -> Borrow {
        let arena = self.0.clone();
        Borrow {
            arena,
            claim,
            access,
        }
    }
}

#[cold]
fn invalid(text: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidInput, text.to_string())
}

#[cold]
fn explain(refusal: &Refusal) -> Error {
    let text = match refusal {
        Refusal::Twice(page) => {
            return invalid(format_args!(
                "page {page} is in the list twice, to be written"
            ));
        }
        Refusal::Held(range) => {
            format!("the range {range:?} of the arena overlaps one that is still borrowed")
        }
        Refusal::Behind(_) => {
            "an earlier borrow is waiting for some of these bytes of the arena".to_owned()
        }
    };
    Error::new(ErrorKind::Busy, text)
}

impl Inner {
    fn start(&self) -> NonNull<u8> {
        self.own.memory.bytes().cast()
    }

    /// `range` is that of a borrow, and so lies within the arena.
    #[inline]
    fn bytes(&self, range: Range<usize>) -> NonNull<[u8]> {
        assert!(range.start <= self.own.len());
        // SAFETY: that was just checked.
        NonNull::slice_from_raw_parts(unsafe { self.start().add(range.start) }, range.len())
    }

    #[inline(always)]
    fn give_back(&self, claim: &Claim, access: Access) {
        let mut books = lock(&self.books);
        books.ledger.give_back(claim, access);
        if mem::take(&mut books.is_watched) {
            drop(books);
            self.released.notify_waiters();
            note_wake();
        }
    }

    fn is_free_or_watched(&self, range: &Range<usize>) -> bool {
        let mut books = lock(&self.books);
        let is_free = books.ledger.allows(range, Access::Exclusive);
        books.is_watched |= !is_free;
        is_free
    }
}

impl Borrow {
    fn bytes(&self) -> NonNull<[u8]> {
        match &self.claim {
            Claim::Range(range) => self.arena.bytes(range.clone()),
            Claim::Pages { .. } => unreachable!("a slice borrows a range"),
        }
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
        self.arena.give_back(&self.claim, self.access);
    }
}

impl Lender {
    fn claim_of(&self, bytes: NonNull<[u8]>) -> Claim {
        let start = bytes.addr().get() - self.0.start().addr().get();
        Claim::Range(start..start + bytes.len())
    }

    /// Ends a buffer's borrow of `bytes`.
    #[inline(never)]
    pub(super) fn give_back(&self, bytes: NonNull<[u8]>) {
        self.0.give_back(&self.claim_of(bytes), Access::Exclusive);
    }

    /// Takes it over instead.
    pub(super) fn borrow_of(&self, bytes: NonNull<[u8]>) -> Borrow {
        Borrow {
            arena: self.0.clone(),
            claim: self.claim_of(bytes),
            access: Access::Exclusive,
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if let Some((claim, access)) = self.borrow.take() {
            let was_waiting = lock(&self.arena.0.books).ledger.stop_waiting(self.ticket);
            drop((!was_waiting).then(|| self.arena.granted(claim, access)));
        }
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
        let region = Region::containing(&*back).unwrap();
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

    #[tokio::test]
    async fn a_buffer_keeps_all_of_its_range_however_it_is_cut_or_lent() {
        let arena = Arena::register(vec![0; 8192]).await.unwrap();
        let changes: [fn(Buffer) -> Box<dyn Send>; 4] = [
            |whole| Box::new(whole),
            |mut whole| Box::new(whole.split_to(1)),
            |mut whole| Box::new(whole.on_return()),
            |mut whole| Box::new((whole.truncate(1), whole)),
        ];
        for change in changes {
            let kept = change(arena.slice_mut(4096..8192).unwrap());
            assert_eq!(arena.slice(8191..8192).unwrap_err().kind(), ErrorKind::Busy);
            drop(kept);
            arena.slice_mut(0..8192).unwrap();
        }
    }
}
