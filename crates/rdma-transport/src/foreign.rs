//! Values whose destructor is a user's code, and tasks that such code must not hold up.

use std::{
    cell::{Cell, RefCell},
    panic::{AssertUnwindSafe, catch_unwind},
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Drops {
    AtOnce,
    Deferred,
    /// And some have been.
    Waiting,
}

thread_local! {
    static DROPS: Cell<Drops> = const { Cell::new(Drops::AtOnce) };
    static WAITING: RefCell<Vec<Box<dyn Send>>> = const { RefCell::new(Vec::new()) };
    static HAS_WOKEN: Cell<bool> = const { Cell::new(false) };
}

/// Says that this thread has woken a task other than by [`Turn::wake`](crate::link::Turn::wake), as a destructor
/// does that gives memory back.
///
/// Tokio keeps that task on this thread, where no other worker can take it. So a reactor sets it free before
/// its next job, which may block.
pub fn note_wake() {
    HAS_WOKEN.set(true);
}

#[inline]
pub(crate) fn take_wake() -> bool {
    HAS_WOKEN.replace(false)
}

/// Drops `value`, and lets no panic in that reach the connection that happened to hold it last.
pub(crate) fn drop_contained<T: Send + 'static>(value: T) {
    if DROPS.get() != Drops::AtOnce {
        DROPS.set(Drops::Waiting);
        WAITING.with_borrow_mut(|waiting| waiting.push(Box::new(value)));
    } else if catch_unwind(AssertUnwindSafe(|| drop(value))).is_err() {
        tracing::error!("the owner of a buffer panicked when it was dropped");
    }
}

/// A time in which this thread holds a reactor's role, and so keeps such values for later. A link
/// can let go of one at almost any step, deep inside a queue pair too.
pub(crate) struct Deferral(());

impl Deferral {
    pub(crate) fn begin() -> Self {
        DROPS.set(Drops::Deferred);
        Self(())
    }

    #[inline(always)]
    pub(crate) fn end(self, keep: impl FnMut(Box<dyn Send>)) {
        #[inline(never)]
        fn hand_over(keep: impl FnMut(Box<dyn Send>)) {
            WAITING.with_borrow_mut(|waiting| waiting.drain(..).for_each(keep));
        }
        if DROPS.replace(Drops::AtOnce) == Drops::Waiting {
            hand_over(keep);
        }
    }
}
