//! One timer for the keepalives of all of a reactor's links.
//!
//! Each link keeps its own phase, so that pings do not come in bursts. It says how many ticks may
//! pass before it has to be woken, so a tick of an idle link costs an addition.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    task::Waker,
    time::Duration,
};

use tokio::time::Instant;

use crate::{memory::footprint::Footprint, sync::lock};

/// A tick may come early by this share of its period, so that one wake-up serves many links.
const SLACK: u32 = 16;
/// A tick that comes this late shows that the runtime or the process has stood still.
const LATE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Ticker {
    /// By the time of the next tick, and then in the order of joining.
    links: BTreeMap<(Instant, u64), (Duration, Weak<Count>)>,
    joined: u64,
}

/// A link that lowers `wake_at` just as a tick passes is woken by the next one.
struct Count {
    passed: AtomicU32,
    wake_at: AtomicU32,
    was_late: AtomicBool,
    waker: Mutex<Waker>,
}

/// One link's ticks.
pub(crate) struct Ticks(Arc<Count>);

impl Ticker {
    /// Also returns whether the new link's tick is the next.
    pub(super) fn add(&mut self, period: Duration) -> (Ticks, bool) {
        let count = Arc::new(Count {
            passed: AtomicU32::new(0),
            wake_at: AtomicU32::new(1),
            was_late: AtomicBool::new(false),
            waker: Mutex::new(Waker::noop().clone()),
        });
        self.joined += 1;
        let key = (Instant::now() + period, self.joined);
        self.links.insert(key, (period, Arc::downgrade(&count)));
        (Ticks(count), self.links.keys().next() == Some(&key))
    }

    pub(super) fn next(&self) -> Option<Instant> {
        self.links.keys().next().map(|(due, _)| *due)
    }

    /// Counts the ticks that are due, and returns the time of the next.
    pub(super) fn advance(&mut self, now: Instant) -> Option<Instant> {
        while let Some(entry) = self.links.first_entry() {
            let ((due, number), period) = (*entry.key(), entry.get().0);
            if due > now + period / SLACK {
                return Some(due);
            }
            let link = entry.remove();
            let Some(count) = link.1.upgrade() else {
                continue;
            };
            let passed = count.passed.fetch_add(1, Relaxed).wrapping_add(1);
            let wake_at = count.wake_at.load(Relaxed);
            // The standby thread counts ticks on time, even for a link that gets no turns.
            if now > due + LATE || period.saturating_mul(passed.saturating_sub(wake_at)) > LATE {
                count.was_late.store(true, Relaxed);
            }
            if passed >= wake_at {
                lock(&count.waker).wake_by_ref();
            }
            // A pause of our own process counts as one tick, and is not held against the peer.
            self.links.insert((due.max(now) + period, number), link);
        }
        None
    }
}

impl Ticks {
    pub(crate) fn set_waker(&self, waker: &Waker) {
        lock(&self.0.waker).clone_from(waker);
    }

    pub(crate) fn trace(&self, footprint: &mut Footprint) {
        footprint.add(&self.0.was_late);
    }

    /// How many have passed since this was last asked.
    pub(crate) fn take(&self) -> u32 {
        self.0.passed.swap(0, Relaxed)
    }

    pub(crate) fn was_late(&self) -> bool {
        self.0.was_late.load(Relaxed)
    }

    /// Whether one has come late since this was last asked.
    pub(crate) fn take_lateness(&self) -> bool {
        self.0.was_late.swap(false, Relaxed)
    }

    /// Asks not to be woken before there are this many to take.
    pub(crate) fn wake_after(&self, ticks: u32) {
        self.0.wake_at.store(ticks, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::task::Wake;

    use super::*;

    #[derive(Default)]
    struct Wakes(AtomicU32);

    impl Wake for Wakes {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }

    #[test]
    fn a_link_sleeps_through_ticks_and_a_pause_counts_as_one() {
        let (mut ticker, second) = (Ticker::default(), Duration::from_secs(1));
        let (wakes, (ticks, _)) = (Arc::new(Wakes::default()), ticker.add(second));
        ticks.set_waker(&wakes.clone().into());
        ticks.wake_after(3);
        let mut next = ticker.advance(Instant::now()).unwrap();
        for (late, woken) in [(0, 0), (100, 0), (0, 1)] {
            next = ticker.advance(next + late * second).unwrap();
            assert_eq!(wakes.0.load(Relaxed), woken);
            assert_eq!(ticks.take_lateness(), late > 0);
        }
        assert_eq!(ticks.take(), 3);
        drop(ticks);
        assert_eq!(ticker.advance(next), None);
    }
}
