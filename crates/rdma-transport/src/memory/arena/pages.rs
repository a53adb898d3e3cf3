//! Lists of an arena's pages, each borrowed at once.

#![allow(unsafe_code)]

use std::{fmt, ptr::NonNull, sync::Arc};

use super::{Borrow, ledger::Claim};

/// Pages of an [`Arena`](super::Arena) in any order, to read or to send. Clones share the borrow.
#[derive(Clone)]
pub struct Pages(Arc<Borrow>);

/// Pages of an [`Arena`](super::Arena) in any order, to write or to receive into.
pub struct PagesMut(Borrow);

impl Borrow {
    fn pages(&self) -> (usize, &[usize]) {
        match &self.claim {
            Claim::Pages { size, numbers } => (*size, numbers),
            Claim::Range(_) => unreachable!("a list borrows pages"),
        }
    }

    #[inline]
    fn raw_pages(&self) -> impl ExactSizeIterator<Item = NonNull<[u8]>> {
        let ((size, numbers), start) = (self.pages(), self.arena.start());
        // SAFETY: `Arena::list` checked that each page lies within the arena.
        let page = move |number: &usize| unsafe { start.add(number * size) };
        (numbers.iter().map(page)).map(move |it| NonNull::slice_from_raw_parts(it, size))
    }

    #[inline]
    fn raw_page(&self, index: usize) -> Option<NonNull<[u8]>> {
        let (size, numbers) = self.pages();
        let start = numbers.get(index)? * size;
        Some(self.arena.bytes(start..start + size))
    }
}

macro_rules! readers {
    ($type:ident) => {
        impl $type {
            /// The size of one page, in bytes.
            pub fn page_size(&self) -> usize {
                self.0.pages().0
            }

            /// Which of the arena's pages these are, in order.
            pub fn numbers(&self) -> &[usize] {
                self.0.pages().1
            }

            /// How many pages it has.
            pub fn count(&self) -> usize {
                self.numbers().len()
            }

            /// The size of them all, in bytes.
            pub fn len(&self) -> usize {
                self.count() * self.page_size()
            }

            /// Whether it has no page.
            pub fn is_empty(&self) -> bool {
                self.count() == 0
            }

            /// The page at this place in the list.
            #[inline]
            pub fn get(&self, index: usize) -> Option<&[u8]> {
                // SAFETY: the borrow rules out any writer but `self`, which is not borrowed mutably.
                self.0.raw_page(index).map(|page| unsafe { page.as_ref() })
            }

            /// The pages, in the order of the list.
            #[inline]
            pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
                // SAFETY: as in `get`.
                self.0.raw_pages().map(|page| unsafe { page.as_ref() })
            }
        }

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let name = stringify!($type);
                write!(f, "{name}({} of {} B)", self.count(), self.page_size())
            }
        }
    };
}

readers!(Pages);
readers!(PagesMut);

impl Pages {
    pub(super) fn new(borrow: Borrow) -> Self {
        Self(Arc::new(borrow))
    }
}

impl PagesMut {
    /// # Safety
    /// The borrow is exclusive.
    pub(super) unsafe fn new(borrow: Borrow) -> Self {
        Self(borrow)
    }

    /// The page at this place in the list, to change.
    pub fn get_mut(&mut self, index: usize) -> Option<&mut [u8]> {
        // SAFETY: the borrow is exclusive, and so is that of `self`.
        (self.0.raw_page(index)).map(|mut page| unsafe { page.as_mut() })
    }

    /// The pages to change, in the order of the list.
    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = &mut [u8]> {
        // SAFETY: as in `get_mut`, and an exclusive borrow has no page twice.
        self.0.raw_pages().map(|mut page| unsafe { page.as_mut() })
    }

    /// Makes them fit to be sent. Nothing else can borrow them until the last clone is dropped.
    pub fn freeze(self) -> Pages {
        Pages::new(self.0)
    }

    /// A page that it has, without a reference to bytes that a card may be writing.
    pub(in crate::memory) fn raw(&self, index: usize) -> NonNull<[u8]> {
        self.0.raw_page(index).expect("the list has that page")
    }

    pub(in crate::memory) fn raw_iter(&self) -> impl ExactSizeIterator<Item = NonNull<[u8]>> {
        self.0.raw_pages()
    }
}
