//! Every interleaving of the wake flag, under loom. It is made by hand, and not from a mutex or one
//! of tokio's types.

#[path = "../src/wake_flag.rs"]
mod wake_flag;

mod sync {
    pub(crate) use loom::sync::atomic::AtomicBool;
}

use std::{
    future::poll_fn,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, Waker},
};

use loom::{future::block_on, sync::atomic::AtomicUsize, thread};
use wake_flag::WakeFlag;

/// Unoptimised, `will_wake` knows only a clone of a clone, and any other waker raises the flag.
fn take(flag: &mut WakeFlag, task: &Waker) -> Option<Waker> {
    flag.take(&Context::from_waker(&task.clone()))
}

/// A wake-up that is lost leaves the task asleep, which loom reports as a deadlock.
#[test]
fn the_task_sees_what_each_source_did_before_it_woke_it() {
    const SOURCES: usize = 2;
    loom::model(|| {
        let (mut flag, mut started) = (WakeFlag::new(), false);
        let events = Arc::new(AtomicUsize::new(0));
        block_on(poll_fn(|cx| {
            let Some(waker) = take(&mut flag, cx.waker()) else {
                return Poll::Pending;
            };
            assert!(started || take(&mut flag, cx.waker()).is_none());
            for _ in (0..SOURCES).filter(|_| !started) {
                let (events, waker) = (events.clone(), waker.clone());
                thread::spawn(move || {
                    events.fetch_add(1, Relaxed);
                    waker.wake();
                });
            }
            started = true;
            match events.load(Relaxed) {
                SOURCES => Poll::Ready(()),
                _ => Poll::Pending,
            }
        }));
    });
}

#[test]
fn each_wake_up_is_taken_once() {
    loom::model(|| {
        let mut flag = WakeFlag::new();
        for _ in 0..2 {
            assert!(take(&mut flag, Waker::noop()).is_some());
            assert!(take(&mut flag, Waker::noop()).is_none());
            flag.raise();
        }
    });
}
