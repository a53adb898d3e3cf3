//! Every interleaving of the wake flag and of the reactor's role, under loom. They are made by hand,
//! and not from one of tokio's types.

#[path = "../src/reactor/role.rs"]
mod role;
#[path = "../src/wake_flag.rs"]
mod wake_flag;

mod sync {
    pub(crate) use loom::sync::{Mutex, MutexGuard, atomic::AtomicBool};

    pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }

    pub(crate) fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
        mutex.try_lock().ok()
    }
}

use std::{
    future::poll_fn,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, Waker},
};

use loom::{future::block_on, sync::atomic::AtomicUsize, thread};
use role::{Role, Scheduled};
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

/// Each notice becomes a job, which only a task can do.
#[derive(Default)]
struct Jobs {
    left: usize,
    done: usize,
    task: u8,
}

impl role::Duties for Jobs {
    fn are_left(&self) -> bool {
        self.left > 0
    }
}

type Reactor = Arc<Role<(), Jobs>>;

fn reactor() -> Reactor {
    Arc::new(Role::new(Jobs::default()))
}

fn read_notices(role: &Reactor, jobs: &mut Jobs) {
    let mut notices = Vec::new();
    role.take_notices(&mut notices);
    jobs.left += notices.len();
}

/// Does what the reactor's task does, until `is_over` or another task relieves it.
fn run_task(role: &Reactor, number: u8, mut is_over: impl FnMut(&Jobs) -> bool) {
    block_on(poll_fn(|cx| {
        let mut jobs = role.take();
        if jobs.task < number {
            jobs.task = number;
            role.wake();
        } else if jobs.task > number {
            return Poll::Ready(());
        }
        role.on_woken(&jobs);
        loop {
            read_notices(role, &mut jobs);
            jobs.done += std::mem::take(&mut jobs.left);
            if is_over(&jobs) {
                return Poll::Ready(());
            } else if role.sleep(&jobs, cx.waker()) {
                return Poll::Pending;
            }
        }
    }));
}

#[test]
fn a_link_gets_a_turn_after_each_wake_up_though_only_one_is_posted() {
    const SOURCES: usize = 2;
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let (role, link) = (reactor(), Arc::new((Scheduled::new(), AtomicUsize::new(0))));
        for _ in 0..SOURCES {
            let (role, link) = (role.clone(), link.clone());
            thread::spawn(move || {
                link.1.fetch_add(1, Relaxed);
                link.0.set().then(|| role.post(()));
            });
        }
        let mut turns = 0;
        run_task(&role, 0, |jobs| {
            let has_turn = std::mem::replace(&mut turns, jobs.done) < jobs.done;
            has_turn && {
                link.0.clear();
                link.1.load(Relaxed) == SOURCES
            }
        });
    });
}

#[test]
fn the_task_does_what_a_borrower_of_the_role_leaves() {
    for waits_for_the_role in [false, true] {
        loom::model(move || {
            let role = reactor();
            let other = role.clone();
            thread::spawn(move || {
                other.post(()).unwrap();
                let borrowed = match waits_for_the_role {
                    true => Some(other.borrow()),
                    false => other.try_borrow(),
                };
                if let Some(mut jobs) = borrowed {
                    read_notices(&other, &mut jobs);
                    // As if it had found a completion, for which no notice wakes the task.
                    jobs.left += 1;
                } else {
                    other.post(()).unwrap();
                }
            });
            run_task(&role, 0, |jobs| jobs.done == 2);
        });
    }
}

#[test]
fn a_task_that_is_relieved_ends_and_its_successor_misses_nothing() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let role = reactor();
        let (first, caller) = (role.clone(), role.clone());
        let first = thread::spawn(move || run_task(&first, 0, |_| false));
        thread::spawn(move || caller.post(()));
        run_task(&role, 1, |jobs| jobs.done == 1);
        first.join().unwrap();
        assert!(!role.is_asleep());
    });
}

#[test]
fn a_notice_is_read_or_given_back_as_the_role_closes() {
    loom::model(|| {
        let role = reactor();
        let caller = role.clone();
        let posted = thread::spawn(move || caller.post(()).is_ok());
        let mut jobs = role.take();
        role.close();
        assert!(role.is_closed());
        read_notices(&role, &mut jobs);
        assert_eq!(posted.join().unwrap(), jobs.left == 1);
    });
}
