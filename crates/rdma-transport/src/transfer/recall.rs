//! When pieces that nobody wants any more have to be taken back from the card.
//!
//! A transfer that has ended may still have pieces on the lane, which keep its memory. They nearly
//! always complete within microseconds. If the peer has fallen silent they never will, and the only way
//! to take a work request back is to destroy its queue pair.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

/// How long an ended transfer's memory may wait for the peer. A sender may wait twice, and the lane
/// then has to be destroyed, all within a second.
pub(super) const GRACE: Duration = Duration::from_millis(400);

/// The pieces of one rail and direction, numbered from 1. They complete in that order.
#[derive(Default)]
pub(super) struct Recalls {
    issued: u64,
    completed: u64,
    /// By when each ended transfer's last piece has to complete.
    due: VecDeque<(Instant, u64)>,
}

impl Recalls {
    /// Returns the new piece's number.
    pub(super) fn issue(&mut self) -> u64 {
        self.issued += 1;
        self.issued
    }

    pub(super) fn on_completed(&mut self) {
        self.completed += 1;
        while self
            .due
            .pop_front_if(|(_, last)| *last <= self.completed)
            .is_some()
        {}
    }

    pub(super) fn is_outstanding(&self, piece: u64) -> bool {
        piece > self.completed
    }

    pub(super) fn is_idle(&self) -> bool {
        self.completed == self.issued
    }

    /// The number of the piece that has this many ahead of it.
    pub(super) fn behind(&self, ahead: usize) -> u64 {
        self.completed + ahead as u64 + 1
    }

    /// A transfer has ended whose last piece has this number, or 0 if it had none.
    pub(super) fn on_ended(&mut self, last: u64) {
        if self.is_outstanding(last) {
            self.due.push_back((Instant::now() + GRACE, last));
        }
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.due.front().map(|(at, _)| *at)
    }

    pub(super) fn on_lane_lost(&mut self) {
        self.completed = self.issued;
        self.due.clear();
    }
}
