//! Losses that a test plants at a certain step of a transfer, on any fabric.
//!
//! Each thread counts its own steps.

use std::{cell::Cell, thread::LocalKey};

use crate::{Error, ErrorKind};

thread_local! {
    static LANE: Cell<Option<usize>> = const { Cell::new(None) };
    static LINK: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Has an open second queue pair fail after this many more frames about transfers and looks at their completions.
/// Returns whether an earlier one had yet to.
pub fn lose_lane_after(steps: Option<usize>) -> bool {
    LANE.replace(steps).is_some()
}

/// The same for a whole link, after this many more turns in which it attends to transfers.
pub fn lose_link_after(steps: Option<usize>) -> bool {
    LINK.replace(steps).is_some()
}

pub(super) fn count_lane_step() -> Result<(), Error> {
    count_step(&LANE)
}

pub(crate) fn count_link_step() -> Result<(), Error> {
    count_step(&LINK)
}

/// Fails at the step that has been chosen.
fn count_step(steps: &'static LocalKey<Cell<Option<usize>>>) -> Result<(), Error> {
    match steps.replace(steps.get().and_then(|it| it.checked_sub(1))) {
        Some(0) => Err(Error::new(ErrorKind::Disconnected, "a test has broken it")),
        _ => Ok(()),
    }
}
