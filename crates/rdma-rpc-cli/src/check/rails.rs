//! The case that tries each rail.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rdma_rpc::{Channel, RailStats};
use tokio::time::{Instant, sleep};

use super::{Skip, calls};

/// A rail has the connect timeout to be reached, and the handshake timeout to prove its path.
const LONGEST_TRY: Duration = Duration::from_secs(21);
/// The server has told its addresses by then, which shows only if they make a second rail.
const ADDRESSES_WAIT: Duration = Duration::from_secs(4);

fn rails_of(channel: &Channel) -> Vec<RailStats> {
    let connections = channel.stats().connections.into_iter();
    connections.flat_map(|it| it.rails).collect()
}

/// Leaves each rail that was tried in `rails`. It is a fault if a card has none that works.
pub(super) async fn try_each(channel: &Channel, rails: &mut Vec<RailStats>) -> Result<String> {
    let is_settled = |it: &RailStats| it.queue_pairs > 0 || it.failures > 0;
    let began = Instant::now();
    let are_known = |rails: &[RailStats]| match rails.len() {
        0 | 1 => began.elapsed() > ADDRESSES_WAIT,
        _ => began.elapsed() > ADDRESSES_WAIT / 4,
    };
    let are_tried = |rails: &[RailStats]| are_known(rails) && rails.iter().all(is_settled);
    while began.elapsed() < LONGEST_TRY && !are_tried(&rails_of(channel)) {
        sleep(Duration::from_millis(100)).await;
    }
    calls::long_attachment(channel).await?;
    *rails = rails_of(channel);
    if rails.is_empty() {
        bail!(Skip("this kind of address has none".into()));
    }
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
