//! Every interleaving of a mailbox's deliveries and its owner's sleep, under loom.

#[path = "../src/mailbox.rs"]
mod mailbox;

mod sync {
    pub(crate) use loom::sync::{Mutex, atomic::AtomicBool};

    pub(crate) fn lock<T>(mutex: &Mutex<T>) -> loom::sync::MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }
}

use std::future::poll_fn;
use std::task::{Context, Poll, Waker, ready};

use loom::{future::block_on, thread};

/// A wake-up that is lost leaves the owner asleep, which loom reports as a deadlock.
fn receive(receiver: &mut mailbox::Receiver<u8>, count: usize) -> Vec<u8> {
    let (mut items, mut waker) = (Vec::new(), None);
    block_on(poll_fn(|cx| {
        // Unoptimised, `will_wake` knows only a clone of a clone, and the owner would always lock.
        let cx = Context::from_waker(waker.get_or_insert_with(|| cx.waker().clone()));
        while items.len() < count {
            ready!(receiver.poll_ready(&cx));
            items.extend(receiver.next());
        }
        Poll::Ready(())
    }));
    items
}

#[test]
fn the_owner_gets_every_item_in_order() {
    loom::model(|| {
        let (mailbox, mut receiver) = mailbox::new();
        thread::spawn(move || (0..3).for_each(|item| mailbox.deliver(item)));
        assert_eq!(receive(&mut receiver, 3), [0, 1, 2]);
    });
}

#[test]
fn a_new_owner_misses_nothing_from_two_readers() {
    loom::model(|| {
        let (mailbox, mut receiver) = mailbox::new();
        for item in 0..2 {
            let mailbox = mailbox.clone();
            thread::spawn(move || mailbox.deliver(item));
        }
        let _ = receiver.poll_ready(&Context::from_waker(Waker::noop()));
        assert_eq!(receive(&mut receiver, 2).iter().sum::<u8>(), 1);
    });
}
