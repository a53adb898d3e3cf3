//! An owned range of memory that a card can use.

#![allow(unsafe_code)]

use std::{
    fmt,
    ops::{Deref, DerefMut},
    pin::Pin,
    ptr::NonNull,
    sync::{Arc, Weak},
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use tokio::sync::oneshot;

use super::{
    Budget,
    arena::{Borrow, Lender},
    pool::FreeLists,
    region::Region,
    stable::Memory,
};
use crate::foreign::note_wake;

/// Bytes at a stable address, which can be sent and received without a copy.
///
/// Get one from a [`BufferPool`](super::BufferPool), from an [`Arena`](super::Arena), or by wrapping
/// memory of your own with [`register`](Self::register). To send it, [`freeze`](Self::freeze) it.
///
/// ```
/// # use rdma_transport::memory::Buffer;
/// let mut arena = Buffer::register(vec![0; 8192]);
/// let mut block = arena.split_to(4096);
/// block.fill(7);
/// assert_eq!(block.freeze().slice(..2), [7, 7][..]);
/// ```
pub struct Buffer {
    /// No other buffer overlaps this range, and the lease keeps it allocated.
    bytes: NonNull<[u8]>,
    lease: Arc<Lease>,
}

// SAFETY: a buffer is the only way to its bytes, like a `Box<[u8]>`.
unsafe impl Send for Buffer {}
// SAFETY: a shared reference allows only reading.
unsafe impl Sync for Buffer {}

/// Shared by the pieces of a buffer, to act when the last of them is dropped.
pub(super) enum Lease {
    Region {
        region: Arc<Region>,
        home: Weak<FreeLists>,
    },
    /// The whole buffer, untouched until it is sent back.
    Loan(Option<(Buffer, oneshot::Sender<Buffer>)>),
    Arena {
        _borrow: Borrow,
    },
    /// The buffer is itself the borrow of just its bytes, which saves allocating one for each of thousands of
    /// pages. It gets a lease of its own before its range changes, or another buffer shares that.
    Bare(Lender),
    /// Another lease, and what is dropped after it.
    Guarded(
        Arc<Lease>,
        #[expect(dead_code, reason = "it is only dropped")] Box<dyn Send + Sync>,
    ),
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        if let Lease::Bare(lender) = &*self.lease {
            lender.give_back(self.bytes);
        }
    }
}

impl Lease {
    fn is_pooled(&self) -> bool {
        match self {
            Self::Region { home, .. } => !home.ptr_eq(&Weak::new()),
            Self::Loan(loan) => loan.as_ref().is_some_and(|(whole, _)| whole.is_pooled()),
            Self::Guarded(lease, _) => lease.is_pooled(),
            Self::Arena { .. } | Self::Bare(_) => false,
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        match self {
            Self::Region { region, home } => {
                if let Some(free_lists) = home.upgrade() {
                    free_lists.put_back(region.clone());
                }
            }
            Self::Loan(loan) => {
                if let Some((whole, lender)) = loan.take() {
                    let _ = lender.send(whole);
                    note_wake();
                }
            }
            Self::Arena { .. } | Self::Bare(_) | Self::Guarded(..) => {}
        }
    }
}

impl Buffer {
    /// Takes over memory of your own, such as a `Vec<u8>` or a mapping of huge pages, and begins to
    /// register it.
    ///
    /// All of it is registered in the background with each RDMA device that the process is using, and
    /// with any other when a connection on that device first moves a part of it. Up to 16 KiB always
    /// waits for that. If a registration is refused, the bytes are copied instead and a warning is
    /// logged. To wait for the outcome, and keep the registration for good, use an [`Arena`](super::Arena).
    ///
    /// `memory` is dropped when the last piece is, perhaps by a connection's task, so dropping it
    /// should not block.
    pub fn register(memory: impl AsMut<[u8]> + Send + 'static) -> Self {
        /// Less is likely to be copied into a packet.
        const WORTH_REGISTERING: usize = 16 << 10;
        let region = Region::new(Memory::new(Box::new(memory)));
        if region.len() > WORTH_REGISTERING
            && let Ok(registered) = region.registered_as()
        {
            for device in Budget::process().devices() {
                let _ = device.poll_key(Waker::noop(), registered.clone());
            }
        }
        // SAFETY: the region is new, so no buffer refers to it.
        unsafe { Self::over(region, Weak::new()) }
    }

    /// # Safety
    /// No other buffer over `region` may exist.
    pub(super) unsafe fn over(region: Arc<Region>, home: Weak<FreeLists>) -> Self {
        let bytes = region.memory.bytes();
        let lease = Arc::new(Lease::Region { region, home });
        Self { bytes, lease }
    }

    /// # Safety
    /// `lease` is the bare one of an arena whose books have an exclusive borrow of `bytes`, which nothing else
    /// stands for.
    pub(super) unsafe fn borrowed(bytes: NonNull<[u8]>, lease: Arc<Lease>) -> Self {
        Self { bytes, lease }
    }

    fn own_lease(&mut self) {
        if let Lease::Bare(lender) = &*self.lease {
            let _borrow = lender.borrow_of(self.bytes);
            self.lease = Arc::new(Lease::Arena { _borrow });
        }
    }

    /// Splits off the first `len` bytes, or all of them if there are fewer.
    #[must_use = "the bytes split off are lost if the result is dropped"]
    pub fn split_to(&mut self, len: usize) -> Self {
        self.own_lease();
        let len = len.min(self.len());
        let (front, back) = self.split_at_mut(len);
        let (front, back) = (NonNull::from(front), NonNull::from(back));
        self.bytes = back;
        Self {
            bytes: front,
            lease: self.lease.clone(),
        }
    }

    /// Shortens the buffer to `len` bytes, if it is longer.
    pub fn truncate(&mut self, len: usize) {
        self.own_lease();
        self.bytes = NonNull::slice_from_raw_parts(self.bytes.cast(), len.min(self.bytes.len()));
    }

    /// Makes the buffer immutable and cheap to clone and slice. It stays registered.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }

    /// Asks to have this buffer back once nothing uses it any more.
    ///
    /// The future yields the whole buffer when every piece and frozen clone of it has been
    /// dropped. A connection drops its part only when the card has finished with it, so this is
    /// the way to reuse a buffer after sending it, or after cancelling a transfer.
    pub fn on_return(&mut self) -> Returned {
        self.own_lease();
        let (lender, returned) = oneshot::channel();
        // The alias is unreachable until the loan ends, which is when `self` and its pieces do.
        let whole = Self {
            bytes: self.bytes,
            lease: self.lease.clone(),
        };
        self.lease = Arc::new(Lease::Loan(Some((whole, lender))));
        Returned(returned)
    }

    /// Keeps `guard` until this buffer is dropped, with every piece and `Bytes` made from it. It suits a
    /// permit that counts the memory.
    pub fn keep_with(&mut self, guard: impl Send + Sync + 'static) {
        self.own_lease();
        self.lease = Arc::new(Lease::Guarded(self.lease.clone(), Box::new(guard)));
    }

    pub(super) fn is_pooled(&self) -> bool {
        self.lease.is_pooled()
    }

    /// The range, without making a reference to bytes that the card may be writing.
    pub(crate) fn as_raw(&self) -> NonNull<[u8]> {
        self.bytes
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is allocated and initialised, and only this buffer reaches it.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { self.bytes.as_mut() }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl From<Buffer> for Bytes {
    fn from(buffer: Buffer) -> Self {
        buffer.freeze()
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} B)", self.bytes.len())
    }
}

/// A [`Buffer`] on its way back; see [`Buffer::on_return`]. Dropping this releases it as usual.
#[derive(Debug)]
#[must_use = "the buffer comes back only through this future"]
pub struct Returned(oneshot::Receiver<Buffer>);

impl Future for Returned {
    type Output = Buffer;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Buffer> {
        let polled = Pin::new(&mut self.0).poll(cx);
        polled.map(|whole| whole.expect("a loan always ends by sending its buffer"))
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_buffer_returns_whole_after_its_last_piece() {
        let mut buffer = Buffer::register([0; 64]);
        let address = buffer.as_ptr();
        let mut returned = buffer.on_return();
        let mut front = buffer.split_to(10);
        front.fill(1);
        let frozen = front.freeze();
        let clone = frozen.slice(2..4);
        drop((buffer, frozen));
        assert!((&mut returned).now_or_never().is_none());
        drop(clone);
        let whole = returned.now_or_never().unwrap();
        assert_eq!((whole.as_ptr(), whole.len()), (address, 64));
        assert_eq!(whole[9..11], [1, 0]);
    }

    #[test]
    fn a_slice_finds_its_region_only_while_it_lives() {
        let frozen = Buffer::register(vec![0; 100]).freeze();
        let region = Region::containing(&frozen[40..]).unwrap();
        assert_eq!(region.address(), frozen.as_ptr().addr());
        assert!(Region::containing(&[0; 8][..]).is_none());
        let weak = Arc::downgrade(&region);
        drop((region, frozen));
        assert!(weak.upgrade().is_none());
    }
}
