//! Telling which of a channel's servers to leave out for a time.
//!
//! A server is judged only against the others. So what they all share, such as an overload or a slow
//! method, ejects none. Reviews are made by whichever call ends when one is due, and need no timer: while no
//! other server answers, an ejected one takes the calls in any case.

use std::time::Duration;

use tokio::time::Instant;

use crate::remote::Tally;

/// The failures, or the timed calls, that it takes to eject a server; and one that has just returned.
pub(super) const ENOUGH: usize = 5;
const ENOUGH_ON_TRIAL: f64 = 1.0;
/// By how much its share of failed calls must exceed that of the others.
const MORE_FAILURES: f64 = 0.4;
/// Eight times the typical time of the median server, in doublings.
const SLOWER: f64 = 3.0;
/// And by this many standard errors, since a mix of quick and slow methods makes small samples differ.
const SURELY: f64 = 4.0;

/// A tally halves each second down to the first weight, and never starts an interval above the second.
const LEAST_WEIGHT: f64 = 4.0;
const MOST_WEIGHT: f64 = 64.0;

/// An ejection doubles with each that follows the last within the trial.
const FIRST_PENALTY: Duration = Duration::from_secs(2);
const LONGEST_PENALTY: Duration = Duration::from_secs(30);
const TRIAL: Duration = Duration::from_secs(10);

/// Why a server is ejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    Failing,
    Slow,
}

/// One server's last ejection, from its beginning until its trial is over.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ejection {
    pub(super) penalty: Duration,
    until: Instant,
}

/// A server that takes calls.
pub(super) struct Candidate {
    pub(super) tally: Tally,
    pub(super) is_on_trial: bool,
}

impl Fault {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Failing => "failing",
            Self::Slow => "slow",
        }
    }
}

impl Ejection {
    pub(super) fn after(last: Option<Self>, now: Instant) -> Self {
        let penalty = last.map_or(FIRST_PENALTY, |it| (it.penalty * 2).min(LONGEST_PENALTY));
        let until = now + penalty;
        Self { penalty, until }
    }

    pub(super) fn is_over(&self, now: Instant) -> bool {
        self.until <= now
    }

    /// The trial of a server that has had no call to speak of goes on.
    pub(super) fn is_forgiven(&self, tally: &Tally, now: Instant) -> bool {
        self.until + TRIAL <= now && tally.calls >= LEAST_WEIGHT
    }
}

/// Ages a tally by the time since the last review.
pub(super) fn fade(tally: &mut Tally, time: Duration) {
    let decay = (-time.as_secs_f64()).exp2();
    tally.fade(|weight| match weight > LEAST_WEIGHT {
        true => (weight * decay).clamp(LEAST_WEIGHT, MOST_WEIGHT) / weight,
        false => 1.0,
    });
}

/// The fault of each candidate, if it has one. At least one has none.
pub(super) fn judge(candidates: &[Candidate]) -> Vec<Option<Fault>> {
    let tallies = || candidates.iter().map(|it| &it.tally);
    let rates = || {
        tallies()
            .filter(|it| it.calls > 0.0)
            .map(Tally::failure_rate)
    };
    let (rate_sum, rated) = (rates().sum::<f64>(), rates().count());

    let mut timed = Vec::from_iter(tallies().filter(|it| it.timed >= LEAST_WEIGHT));
    timed.sort_by(|a, b| a.mean().total_cmp(&b.mean()));
    let median = timed.get(timed.len().saturating_sub(1) / 2);
    let variance = timed.iter().map(|it| it.variance()).sum::<f64>() / timed.len() as f64;

    let fault_of = |Candidate { tally, is_on_trial }: &Candidate| {
        // A tally that fades as it grows stays a little short of the calls that were counted.
        let enough = if *is_on_trial {
            ENOUGH_ON_TRIAL
        } else {
            ENOUGH as f64 - 0.5
        };
        let rate_of_others = || (rate_sum - tally.failure_rate()) / (rated - 1) as f64;
        let is_slower_than = |median: &&Tally| {
            let error = (variance * (tally.timed.recip() + median.timed.recip())).sqrt();
            tally.mean() - median.mean() >= SLOWER.max(SURELY * error)
        };
        if tally.failures >= enough
            && tally.calls > 0.0
            && rated > 1
            && tally.failure_rate() >= rate_of_others() + MORE_FAILURES
        {
            Some(Fault::Failing)
        } else {
            (tally.timed >= enough && median.is_some_and(is_slower_than)).then_some(Fault::Slow)
        }
    };
    let mut faults = Vec::from_iter(candidates.iter().map(fault_of));
    // Those that do not fail are then all slow, which is the lesser evil.
    if faults.iter().all(Option::is_some) {
        (faults.iter_mut()).for_each(|it| _ = it.take_if(|fault| *fault == Fault::Slow));
    }
    faults
}

#[cfg(test)]
mod tests {
    use super::{Fault::*, *};
    use crate::remote::Evidence::{self, *};

    fn faults<const N: usize>(servers: [&[(usize, Evidence)]; N]) -> Vec<Option<Fault>> {
        judge(&servers.map(|calls| {
            let mut tally = Tally::default();
            for (count, evidence) in calls {
                (0..*count).for_each(|_| tally.add(*evidence));
            }
            let is_on_trial = false;
            Candidate { tally, is_on_trial }
        }))
    }

    #[test]
    fn failures_eject_only_those_that_stand_out() {
        let (sound, broken) = (&[(20, Served(50))][..], &[(5, Failed)][..]);
        assert_eq!(faults([sound, sound, broken]), [None, None, Some(Failing)]);
        assert_eq!(
            faults([sound, broken, broken]),
            [None, Some(Failing), Some(Failing)]
        );
        assert_eq!(faults([sound, &[(4, Failed)]]), [None, None]);
        assert_eq!(faults([broken, broken, broken]), [None; 3]);
        assert_eq!(faults([broken, &[]]), [None; 2]);
        let shedding = |failures| [(failures, Failed), (20 - failures, Served(50))];
        assert_eq!(
            faults([&shedding(6), &shedding(8), &shedding(13)]),
            [None; 3]
        );
    }

    #[test]
    fn only_a_large_and_steady_gap_in_time_ejects() {
        let takes = |micros| [(20, Served(micros))];
        assert_eq!(faults([&takes(100), &takes(900)]), [None, Some(Slow)]);
        assert_eq!(faults([&takes(100), &takes(700)]), [None, None]);
        assert_eq!(faults([&takes(1), &takes(2), &takes(100)]), [None; 3]);
        let mix = |slow| [(slow, Served(100_000)), (8 - slow, Served(20))];
        assert_eq!(faults([&mix(2), &mix(3), &mix(7)]), [None; 3]);
        let hung = [(5, Late(1_000_000))];
        assert_eq!(faults([&takes(100), &hung]), [None, Some(Slow)]);
        let cut_short = [(20, Served(9000)), (200, Late(0))];
        assert_eq!(faults([&takes(100), &cut_short]), [None, Some(Slow)]);
    }

    #[test]
    fn one_that_fails_and_one_that_is_slow_do_not_both_go() {
        let erratic = [(5, Served(20)), (50, Failed)];
        assert_eq!(
            faults([&erratic, &[(20, Served(9000))]]),
            [Some(Failing), None]
        );
    }
}
