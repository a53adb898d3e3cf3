//! Keeping calls off a path that accepts connections and then fails them.
//!
//! Backoff does not do that: such a path answers a few calls, and so counts as healthy. This applies
//! only while a fallback can take the calls.

use std::time::Duration;

use crate::{Error, ErrorKind};

/// A connection that has lasted this long clears its path's record.
const PROVEN_AGE: Duration = Duration::from_secs(60);
/// The longest penalty is 2 to the power of this, in seconds.
const MAX_DOUBLINGS: u32 = 6;

#[derive(Default)]
pub(super) struct Probation {
    strikes: u32,
}

impl Probation {
    /// How long to stay away after a connection of this `age` has failed, or an attempt.
    pub(super) fn penalty(&mut self, cause: &Error, age: Option<Duration>) -> Duration {
        if age.is_some_and(|age| age >= PROVEN_AGE) {
            self.strikes = 0;
            return Duration::ZERO;
        }
        match (cause.kind(), age) {
            (ErrorKind::LargePacketsLost, _)
            | (ErrorKind::PeerDead | ErrorKind::Disconnected | ErrorKind::Unreachable, Some(_)) => {
            }
            _ => return Duration::ZERO,
        }
        let doublings = self.strikes.min(MAX_DOUBLINGS);
        self.strikes = doublings + 1;
        if doublings == 0 {
            return Duration::ZERO;
        }
        let penalty = Duration::from_secs(1 << doublings);
        tracing::warn!(%cause, "the main address keeps failing; staying on the fallback for {penalty:?}");
        penalty
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn penalties_double_until_a_connection_lasts() {
        let mut probation = Probation::default();
        let mut seconds = |kind, age: Option<u64>| {
            let penalty = probation.penalty(&Error::new(kind, ""), age.map(Duration::from_secs));
            penalty.as_secs()
        };
        let penalties = [(); 8].map(|()| seconds(ErrorKind::PeerDead, Some(59)));
        assert_eq!(penalties, [0, 2, 4, 8, 16, 32, 64, 64]);
        assert_eq!(seconds(ErrorKind::NotListening, None), 0);
        assert_eq!(seconds(ErrorKind::PeerDead, Some(60)), 0);
        assert_eq!(seconds(ErrorKind::Unreachable, Some(1)), 0);
        assert_eq!(seconds(ErrorKind::LargePacketsLost, None), 2);
    }
}
