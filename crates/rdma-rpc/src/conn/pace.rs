//! Which methods are quick enough to run in place, where a runtime has several workers.
//!
//! A task costs a microsecond or two, most of it on other cores' caches, and so gains nothing for a
//! handler that takes less. But handlers in place run one after another, and all of the reactor's
//! connections wait for them. So the time of each method's first poll is sampled.

use std::time::Duration;

/// A handler that takes no longer runs in place, however many calls wait.
const QUICK: Duration = Duration::from_micros(2);
/// Others do while all the calls that wait would take no longer than this together.
pub(super) const SLOW: Duration = Duration::from_micros(20);
/// One in this many is timed of those that run in place.
const SAMPLE_EVERY: u8 = 16;
/// The most calls that get a task because of one slow sample.
const MAX_PROBATION: u16 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Placement {
    InPlace,
    InPlaceTimed,
    /// Always timed.
    Task,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Pace {
    /// `None` until the first sample.
    cost: Option<Duration>,
    /// Calls that get a task whatever their cost.
    probation: u16,
    until_sample: u8,
}

impl Pace {
    pub(super) fn place(&mut self, waiting: usize) -> Placement {
        let is_worth_a_task = |cost| cost > QUICK && cost > SLOW / (waiting as u32 + 1);
        if self.probation > 0 || self.cost.is_none_or(is_worth_a_task) {
            self.probation = self.probation.saturating_sub(1);
            return Placement::Task;
        } else if self.until_sample > 0 {
            self.until_sample -= 1;
            return Placement::InPlace;
        }
        self.until_sample = SAMPLE_EVERY - 1;
        Placement::InPlaceTimed
    }

    pub(super) fn on_sample(&mut self, time: Duration) {
        if time > SLOW {
            // A task for each microsecond costs about what it would to be held up like that again.
            let calls = time.as_micros().min(MAX_PROBATION.into()) as u16;
            self.probation = self.probation.max(calls);
        }
        // It rises by steps, so that one cold cache does not count as the rule.
        let ceiling = self.cost.map_or(time, |cost| 2 * cost + QUICK / 4);
        self.cost = Some(time.min(ceiling));
        if time > QUICK {
            self.until_sample = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Placement::*, *};

    const MICRO: Duration = Duration::from_micros(1);

    /// How many of `calls` that each take `time` get a task, and how many are timed.
    fn run(pace: &mut Pace, calls: usize, time: Duration, waiting: usize) -> (usize, usize) {
        let (mut tasks, mut timed) = (0, 0);
        for _ in 0..calls {
            let placement = pace.place(waiting);
            tasks += usize::from(placement == Task);
            if placement != InPlace {
                timed += 1;
                pace.on_sample(time);
            }
        }
        (tasks, timed)
    }

    #[test]
    fn a_quick_method_gets_one_task_and_is_then_seldom_timed() {
        assert_eq!(run(&mut Pace::default(), 161, MICRO, 1000), (1, 11));
    }

    #[test]
    fn a_middling_method_gets_tasks_only_when_calls_pile_up() {
        let mut pace = Pace::default();
        assert_eq!(run(&mut pace, 100, 5 * MICRO, 0).0, 1);
        assert_eq!(run(&mut pace, 100, 5 * MICRO, 63).0, 100);
    }

    #[test]
    fn a_method_that_turns_slow_is_noticed_and_later_forgiven() {
        let mut pace = Pace::default();
        run(&mut pace, 100, MICRO, 0);
        assert!(run(&mut pace, 100, 200 * MICRO, 0).0 >= 100 - usize::from(SAMPLE_EVERY));
        assert_eq!(run(&mut pace, 1000, MICRO, 0).0, 200);
    }
}
