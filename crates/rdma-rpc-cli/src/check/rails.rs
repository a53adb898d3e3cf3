//! The case that tries each rail.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rdma_rpc::{Channel, ConnectionStats, RailStats};
use tokio::time::{Instant, sleep};

use super::{Skip, calls};

/// A rail has the connect timeout to be reached, and the handshake timeout to prove its path.
const LONGEST_TRY: Duration = Duration::from_secs(21);

fn has_tried_each(connection: &ConnectionStats) -> bool {
    let is_settled = |it: &RailStats| it.queue_pairs > 0 || it.failures > 0;
    connection.are_rails_listed && connection.rails.iter().all(is_settled)
}

/// Leaves each rail that was tried in `rails`. It is a fault if a card has none that works.
pub(super) async fn try_each(channel: &Channel, rails: &mut Vec<RailStats>) -> Result<String> {
    let rails_now = || {
        Vec::from_iter(
            channel
                .stats()
                .connections
                .into_iter()
                .flat_map(|it| it.rails),
        )
    };
    // This lists the connection's own card, if rails can be had at all.
    calls::long_attachment(channel).await?;
    if rails_now().is_empty() {
        bail!(Skip("this kind of address has none".into()));
    }
    let began = Instant::now();
    while began.elapsed() < LONGEST_TRY && !channel.stats().connections.iter().all(has_tried_each) {
        sleep(Duration::from_millis(100)).await;
    }
    calls::long_attachment(channel).await?;
    *rails = rails_now();
    let (working, failed): (Vec<_>, Vec<_>) = rails.iter().partition(|it| it.queue_pairs > 0);
    let mut idle = Vec::from_iter(failed.iter().map(|it| &*it.device));
    idle.retain(|name| working.iter().all(|it| &*it.device != *name));
    idle.sort();
    idle.dedup();
    ensure!(
        idle.is_empty(),
        "{} in use, and none on {}",
        working.len(),
        idle.join(" or ")
    );
    Ok(format!("{} in use", working.len()))
}
