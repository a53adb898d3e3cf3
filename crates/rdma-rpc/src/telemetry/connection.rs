//! The metrics of one connection's traffic.

use std::time::Instant;

use rdma_transport::link::Counters;

#[cfg(feature = "metrics")]
use super::{gauges, record};

/// Passes on the growth of one connection's counters.
#[derive(Default)]
pub(crate) struct ConnectionMeter {
    /// What it last passed on, and when the next may follow.
    #[cfg(feature = "metrics")]
    reported: Option<(crate::TransportStats, Instant)>,
    #[cfg(feature = "metrics")]
    is_behind: bool,
}

#[cfg(not(feature = "metrics"))]
impl ConnectionMeter {
    pub(crate) fn update(&mut self, counters: &Counters, last: bool) -> Option<fn()> {
        None
    }

    pub(crate) fn next_update(&self) -> Option<Instant> {
        None
    }
}

#[cfg(feature = "metrics")]
impl ConnectionMeter {
    /// Called with each turn of the connection. What it returns tells the recorder.
    pub(crate) fn update(
        &mut self,
        counters: &Counters,
        last: bool,
    ) -> Option<impl FnOnce() + use<>> {
        const PAUSE: std::time::Duration = std::time::Duration::from_millis(100);
        let (now, time) = (counters.snapshot(), tokio::time::Instant::now().into_std());
        let before = self.reported.map(|(stats, _)| stats).unwrap_or_default();
        let (suspensions, resumptions) = (
            now.suspensions - before.suspensions,
            now.resumptions - before.resumptions,
        );
        let is_early = self.reported.is_some_and(|(_, next)| time < next);
        self.is_behind = is_early && !last && suspensions + resumptions == 0;
        if self.is_behind {
            return None;
        }
        self.reported = Some((now, time + PAUSE));
        let given_up = u64::from(last && now.suspensions > now.resumptions);
        gauges::SUSPENDED_SESSIONS.add(suspensions as i64 - (resumptions + given_up) as i64);
        let growths = [
            ("rdma_rpc_suspensions_total", suspensions),
            ("rdma_rpc_resumptions_total", resumptions),
            ("rdma_rpc_sends_total", now.sends - before.sends),
            (
                "rdma_rpc_credit_stalls_total",
                now.credit_stalls - before.credit_stalls,
            ),
            (
                "rdma_rpc_copied_bytes_total",
                now.copied_bytes - before.copied_bytes,
            ),
            (
                "rdma_rpc_direct_bytes_total",
                now.direct_bytes - before.direct_bytes,
            ),
        ];
        Some(move || {
            gauges::SUSPENDED_SESSIONS.publish();
            record(|| {
                (growths.into_iter()).for_each(|(name, by)| metrics::counter!(name).increment(by))
            });
        })
    }

    /// When the connection needs a turn, if its last counts are not to wait for more traffic.
    pub(crate) fn next_update(&self) -> Option<Instant> {
        self.reported
            .filter(|_| self.is_behind)
            .map(|(_, next)| next)
    }
}
