//! When to ping, and when to give the peer up. No I/O and no clock.
//!
//! Time is counted in ticks, so the data path never reads a clock, and a pause of our own
//! process is not held against the peer.

use std::time::Duration;

use crate::{Error, ErrorKind};

/// Also how soon a link notices that it is idle.
pub(crate) const LONGEST_TICK: Duration = Duration::from_millis(1250);

/// What happened between two ticks.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Observed {
    pub(crate) heard: bool,
    /// Our own unread frames hold the credits that the peer would need to speak.
    pub(crate) peer_is_starved: bool,
    /// The peer promised to read, yet our frames waited the whole time.
    pub(crate) stalled: bool,
}

#[derive(Debug)]
pub(crate) struct Keepalive {
    interval: Duration,
    limit: Duration,
    pub(crate) tick: Duration,
    silence: Duration,
    next_ping: Duration,
    stall: Duration,
}

impl Keepalive {
    pub(crate) fn new(interval: Duration, timeout: Duration) -> Self {
        Self {
            interval,
            limit: interval + timeout,
            tick: (interval.min(timeout) / 4).min(LONGEST_TICK),
            silence: Duration::ZERO,
            next_ping: interval,
            stall: Duration::ZERO,
        }
    }

    pub(crate) fn on_heard(&mut self) {
        self.silence = Duration::ZERO;
        self.next_ping = self.interval;
    }

    /// How long the peer has been silent, once a ping has gone unanswered.
    pub(crate) fn suspect_silence(&self) -> Duration {
        match self.silence > self.interval + self.tick {
            true => self.silence,
            false => Duration::ZERO,
        }
    }

    /// Which of the coming ticks is the first that has something to do, if all are silent.
    pub(crate) fn ticks_until_due(&self) -> u32 {
        let ticks_in = |time: Duration| time.as_nanos() / self.tick.as_nanos();
        let to_ping = self.next_ping.saturating_sub(self.silence);
        let to_ping = to_ping.as_nanos().div_ceil(self.tick.as_nanos());
        to_ping
            .min(ticks_in(self.limit.saturating_sub(self.silence)))
            .max(1) as u32
    }

    /// Returns whether to ping.
    pub(crate) fn on_tick(&mut self, observed: Observed) -> Result<bool, Error> {
        if observed.heard || observed.peer_is_starved {
            self.on_heard();
        }
        self.silence += self.tick;
        self.stall = match observed.stalled {
            true => self.stall + self.tick,
            false => Duration::ZERO,
        };
        let dead = |what| Error::new(ErrorKind::PeerDead, format!("{what} {:?}", self.limit));
        if self.silence + self.tick > self.limit {
            return Err(dead(
                "the peer is dead, stuck or cut off: no answer to keepalives within",
            ));
        }
        if self.stall >= self.limit {
            return Err(dead("the peer is not reading: it returned no credit for"));
        }
        let due = self.silence >= self.next_ping;
        if due {
            self.next_ping += self.interval;
        }
        // A starved peer cannot ping, but it can answer, and so it learns that we are alive.
        Ok(due || observed.peer_is_starved && !observed.heard)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticks_survived(observed: Observed) -> (usize, Vec<usize>) {
        let mut keepalive = Keepalive::new(Duration::from_secs(4), Duration::from_secs(8));
        let outcomes = (0..100).map_while(|_| keepalive.on_tick(observed).ok());
        let outcomes: Vec<_> = outcomes.collect();
        let pings = (1..).zip(&outcomes).filter(|(_, ping)| **ping);
        (outcomes.len(), pings.map(|(second, _)| second).collect())
    }

    #[test]
    fn silence_brings_pings_and_then_the_end() {
        assert_eq!(ticks_survived(Observed::default()), (11, vec![4, 8]));
    }

    #[test]
    fn the_ticks_that_may_be_slept_through_have_nothing_to_do() {
        for (interval, timeout) in [(5000, 10_000), (10, 10), (70, 30), (60_000, 777)] {
            let millis = Duration::from_millis;
            let mut keepalive = Keepalive::new(millis(interval), millis(timeout));
            loop {
                for _ in 1..keepalive.ticks_until_due() {
                    assert!(!keepalive.on_tick(Observed::default()).unwrap());
                }
                match keepalive.on_tick(Observed::default()) {
                    Ok(pings) => assert!(pings),
                    Err(_) => break,
                }
            }
        }
    }

    #[test]
    fn a_peer_that_talks_lives_unless_it_never_reads() {
        let mut observed = Observed {
            heard: true,
            ..Observed::default()
        };
        assert_eq!(ticks_survived(observed), (100, vec![]));
        observed.stalled = true;
        assert_eq!(ticks_survived(observed), (11, vec![]));
    }
}
