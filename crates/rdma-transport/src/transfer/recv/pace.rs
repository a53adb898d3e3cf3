//! How much to ask for on each rail.
//!
//! A transfer ends with its slowest piece. So each rail is kept about equally far ahead in *time*: its window
//! and its pieces are in proportion to its measured rate, and the next piece goes to the one that is least ahead.

use std::time::Duration;

use tokio::time::Instant;

use crate::{transfer::WINDOW, wire::transfer::MAX_PIECE};

/// How far ahead the fastest rail is kept, within these bounds in bytes.
const LEAD: f32 = 200e-6;
const LEAST_WINDOW: usize = 1 << 20;
const LEAST_QUANTUM: usize = 16 << 10;
/// A rail counts as this much faster than it was measured, up to the fastest. Where something else limits them all,
/// each is only as fast as its window allows, and this brings their shares back together.
const BENEFIT: f32 = 1.15;
const LEAST_WEIGHT: f32 = 1.0 / 64.0;
/// What is left of the past at each piece.
const MEMORY: f32 = 15.0 / 16.0;
/// A rail that fills no receive for this long is left, if another can take over.
const STALL: Duration = Duration::from_secs(2);

/// A rail's rate while it has receives posted.
#[derive(Default)]
pub(super) struct Pace {
    bytes: f32,
    seconds: f32,
    /// When it last filled one, or got its first.
    since: Option<Instant>,
}

/// What one rail may be asked for.
#[derive(Clone, Copy)]
pub(super) struct Share {
    pub(super) window: usize,
    /// In one turn of a transfer, and so in one piece.
    pub(super) quantum: usize,
}

impl Pace {
    pub(super) fn on_posted(&mut self, now: Instant) {
        self.since.get_or_insert(now);
    }

    pub(super) fn on_landed(&mut self, len: usize, now: Instant) {
        if let Some(since) = self.since.replace(now) {
            self.bytes = self.bytes * MEMORY + len as f32;
            self.seconds = self.seconds * MEMORY + (now - since).as_secs_f32();
        }
    }

    pub(super) fn on_idle(&mut self) {
        self.since = None;
    }

    pub(super) fn stalls_at(&self) -> Option<Instant> {
        self.since.map(|since| since + STALL)
    }

    /// In bytes a second, once it is known.
    pub(super) fn rate(&self) -> Option<f32> {
        (self.seconds > 0.0).then(|| self.bytes / self.seconds)
    }

    /// Beside a rail of the rate `best`, or alone. One that has yet to be measured is taken for as fast.
    #[inline]
    pub(super) fn share(&self, best: Option<f32>) -> Share {
        let (window, quantum) = (WINDOW, MAX_PIECE);
        best.map_or(Share { window, quantum }, |it| self.share_beside(it))
    }

    fn share_beside(&self, best: f32) -> Share {
        let weight = (self.rate()).map_or(1.0, |it| (BENEFIT * it / best).clamp(LEAST_WEIGHT, 1.0));
        let window =
            (((best * LEAD) as usize).clamp(LEAST_WINDOW, WINDOW) as f32 * weight) as usize;
        // A power of two keeps pieces in step with pages.
        let quantum = 1 << (window / 8).max(LEAST_QUANTUM).ilog2();
        Share {
            window: window.max(2 * quantum),
            quantum,
        }
    }
}
