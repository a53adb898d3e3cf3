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
    items: VecDeque<T>,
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
            items: VecDeque::new(),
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
    #[inline]
    pub(crate) fn deliver(&self, item: T) {
        let mut contents = lock(&self.contents);
        contents.items.push_back(item);
        if contents.items.len() == 1 {
            self.has_items.store(true, Relaxed);
            contents.owner.wake_by_ref();
        }
    }
}

impl<T> Receiver<T> {
    #[inline]
    pub(crate) fn next(&mut self) -> Option<T> {
        if self.taken.is_empty() && self.mailbox.has_items.load(Relaxed) {
            let mut contents = lock(&self.mailbox.contents);
            mem::swap(&mut contents.items, &mut self.taken);
            self.mailbox.has_items.store(false, Relaxed);
        }
        self.taken.pop_front()
    }

    /// Ready when [`next`](Self::next) has an item to give.
    #[inline]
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
