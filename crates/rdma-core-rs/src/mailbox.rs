//! Handing what one reader fetches from a shared queue to the owner that it is meant for.
//!
//! The owner's waker stays in the mailbox, and is woken whenever the mailbox stops being empty. So
//! an owner that finds it empty can sleep without taking the lock: whatever comes next wakes it.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};

use crate::sync::{AtomicBool, Mutex, lock};

#[derive(Debug)]
pub(crate) struct Mailbox<T> {
    /// Changes only under the lock, which is what guards the items.
    has_items: AtomicBool,
    contents: Mutex<Contents<T>>,
}

#[derive(Debug)]
struct Contents<T> {
    /// Apart from the others, since one item is the usual case and then touches no more memory.
    first: Option<T>,
    others: VecDeque<T>,
    owner: Waker,
}

/// The owner's end.
#[derive(Debug)]
pub(crate) struct Receiver<T> {
    mailbox: Arc<Mailbox<T>>,
    taken: VecDeque<T>,
    /// A copy of the waker in the mailbox.
    owner: Waker,
}

pub(crate) fn new<T>() -> (Arc<Mailbox<T>>, Receiver<T>) {
    let mailbox = Arc::new(Mailbox {
        has_items: AtomicBool::new(false),
        contents: Mutex::new(Contents {
            first: None,
            others: VecDeque::new(),
            owner: Waker::noop().clone(),
        }),
    });
    let receiver = Receiver {
        mailbox: mailbox.clone(),
        taken: VecDeque::new(),
        owner: Waker::noop().clone(),
    };
    (mailbox, receiver)
}

impl<T> Mailbox<T> {
    pub(crate) fn deliver(&self, item: T) {
        let mut contents = lock(&self.contents);
        if contents.first.is_some() {
            contents.others.push_back(item);
        } else {
            contents.first = Some(item);
            self.has_items.store(true, Relaxed);
            contents.owner.wake_by_ref();
        }
    }
}

impl<T> Receiver<T> {
    #[inline(always)]
    pub(crate) fn next(&mut self) -> Option<T> {
        match self.taken.is_empty() {
            true if self.mailbox.has_items.load(Relaxed) => self.fetch(),
            true => None,
            false => self.taken.pop_front(),
        }
    }

    #[inline(never)]
    fn fetch(&mut self) -> Option<T> {
        let mut contents = lock(&self.mailbox.contents);
        self.mailbox.has_items.store(false, Relaxed);
        if !contents.others.is_empty() {
            mem::swap(&mut contents.others, &mut self.taken);
        }
        contents.first.take()
    }

    /// Ready when [`next`](Self::next) has an item to give.
    pub(crate) fn poll_ready(&mut self, cx: &Context<'_>) -> Poll<()> {
        if !self.owner.will_wake(cx.waker()) {
            self.change_owner(cx.waker());
        }
        match self.taken.is_empty() && !self.mailbox.has_items.load(Relaxed) {
            true => Poll::Pending,
            false => Poll::Ready(()),
        }
    }

    #[cold]
    fn change_owner(&mut self, owner: &Waker) {
        // The old copy outlives the lock, since the last waker of a task may own that task.
        lock(&self.mailbox.contents).owner = owner.clone();
        self.owner = owner.clone();
    }
}

impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        self.change_owner(Waker::noop());
    }
}
