//! Every interleaving of the alarm, under loom. It is the one wake-up that is made by hand and not
//! from a mutex or one of tokio's types.

#[path = "../src/link/alarm.rs"]
mod alarm;

mod sync {
    pub(crate) use loom::sync::atomic::AtomicBool;
}

use std::{
    future::poll_fn,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, Waker},
};

use alarm::Alarm;
use loom::{future::block_on, sync::atomic::AtomicUsize, thread};

/// Unoptimised, `will_wake` knows only a clone of a clone, and any other waker rings the alarm.
fn take(alarm: &mut Alarm, task: &Waker) -> Option<Waker> {
    alarm.take(&Context::from_waker(&task.clone()))
}

/// A ring that is lost leaves the task asleep, which loom reports as a deadlock.
#[test]
fn the_task_sees_what_each_source_did_before_it_rang() {
    const SOURCES: usize = 2;
    loom::model(|| {
        let (mut alarm, mut started) = (Alarm::new(), false);
        let events = Arc::new(AtomicUsize::new(0));
        block_on(poll_fn(|cx| {
            let Some(waker) = take(&mut alarm, cx.waker()) else {
                return Poll::Pending;
            };
            assert!(started || take(&mut alarm, cx.waker()).is_none());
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
fn each_ring_is_taken_once() {
    loom::model(|| {
        let mut alarm = Alarm::new();
        for _ in 0..2 {
            assert!(take(&mut alarm, Waker::noop()).is_some());
            assert!(take(&mut alarm, Waker::noop()).is_none());
            alarm.ring();
        }
    });
}
