//! Deciding which connections a channel keeps: to one server or to many, and to its fallback.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::pending,
    sync::Arc,
    time::Duration,
};

use futures::FutureExt;
use rdma_transport::Connector;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    Dns,
    backoff::Backoff,
    keeper::keep_connected,
    pool::{Member, Pool, Tier},
    resolver::{AnyResolver, no_endpoints},
};
use crate::{Address, Error, ErrorKind, telemetry, wire::limits::Limits};

/// How long the main address may take before the fallback is tried beside it.
const HEAD_START: Duration = Duration::from_secs(1);
/// Failing connections make a channel ask its resolver again, but no more often than this.
const MIN_REFRESH: Duration = Duration::from_secs(1);

pub(super) struct Plan {
    pub(super) connector: Connector,
    pub(super) fallback_connector: Connector,
    pub(super) limits: Limits,
    pub(super) target: Address,
    pub(super) fallback: Option<Address>,
    pub(super) resolver: Arc<dyn AnyResolver>,
    pub(super) resolve_timeout: Duration,
    /// Set if the channel balances.
    pub(super) refresh: Option<Duration>,
    pub(super) connections: usize,
    pub(super) backoff: Backoff,
}

/// Closes the pool if the supervisor is stopped from outside, as when its runtime ends.
struct CloseOnDrop(Arc<Pool>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        let text = "the runtime that the channel was started on has shut down";
        self.0.close(Error::new(ErrorKind::Closed, text));
    }
}

pub(super) fn run(plan: Arc<Plan>, pool: Arc<Pool>) -> impl Future<Output = ()> {
    let guard = CloseOnDrop(pool);
    async move {
        let pool = &guard.0;
        let main = async {
            let Some(refresh) = plan.refresh else {
                let _keepers = keepers(&plan, pool, Tier::Main, &plan.resolver, &plan.target);
                return pending().await;
            };
            follow_resolver(&plan, pool, refresh).await
        };
        let fallback = async {
            if let Some(address) = &plan.fallback {
                stand_in(&plan, pool, address).await;
            }
        };
        tokio::join!(biased; main, fallback);
    }
}

/// The tasks that keep the connections to one address. Dropping them drains the connections.
fn keepers(
    plan: &Arc<Plan>,
    pool: &Arc<Pool>,
    tier: Tier,
    resolver: &Arc<dyn AnyResolver>,
    address: &Address,
) -> JoinSet<()> {
    let members: Vec<_> = (0..plan.connections).map(|_| pool.join(tier)).collect();
    let keep = |member| keep_connected(plan.clone(), resolver.clone(), address.clone(), member);
    members.into_iter().map(keep).collect()
}

/// Keeps connections to just the servers that the resolver gives.
async fn follow_resolver(plan: &Arc<Plan>, pool: &Arc<Pool>, refresh: Duration) {
    let dns: Arc<dyn AnyResolver> = Arc::new(Dns);
    let mut servers = BTreeMap::new();
    let mut known = Vec::new();
    let mut backoff = plan.backoff;
    // Stands in the pool while there is no server, to say why.
    let mut excuse = None::<Member>;
    loop {
        let failures = pool.main_tier(|_, _| true).await;
        let answer = timeout(plan.resolve_timeout, plan.resolver.resolve(&plan.target)).await;
        let silent = |_| {
            Err(Error::new(
                ErrorKind::TimedOut,
                "the resolver gave no answer",
            ))
        };
        let mut failure = None;
        match answer.unwrap_or_else(silent) {
            Ok(addresses) => {
                let wanted: BTreeSet<_> = addresses.iter().collect();
                for &address in &wanted {
                    let start = || keepers(plan, pool, Tier::Main, &dns, address);
                    servers.entry(address.clone()).or_insert_with(start);
                }
                servers.retain(|address, _| wanted.contains(address));
                known = addresses;
            }
            // The servers that were known are still the best guess.
            Err(error) => {
                tracing::warn!(target = %plan.target, %error, "cannot resolve");
                failure = Some(error);
            }
        }
        if failure.is_some() || servers.is_empty() {
            if servers.is_empty() {
                let member = excuse.get_or_insert_with(|| pool.join(Tier::Main));
                member.failed(failure.clone().unwrap_or_else(no_endpoints), false);
            }
            let delay = backoff.next_delay();
            match failure {
                Some(_) => sleep(delay).await,
                None => _ = timeout(delay, plan.resolver.changed(&known)).await,
            }
            continue;
        }
        excuse = None;
        backoff.reset();
        tokio::select! {
            biased;
            () = plan.resolver.changed(&known) => tokio::task::yield_now().await,
            () = sleep(refresh) => {}
            _ = async { tokio::join!(pool.main_tier(|_, now| now > failures), sleep(MIN_REFRESH)) } => {}
        }
    }
}

/// Keeps connections to the fallback for as long as the main tier has none.
async fn stand_in(plan: &Arc<Plan>, pool: &Arc<Pool>, address: &Address) {
    let dns: Arc<dyn AnyResolver> = Arc::new(Dns);
    let mut failures = 0;
    loop {
        let outcome = pool.main_tier(move |up, now| up || now > failures);
        let _ = timeout(HEAD_START, outcome).await;
        let mut standing_in = None;
        if pool.main_tier(|up, _| up).now_or_never().is_none() {
            tracing::warn!(main = %plan.target, fallback = %address, "turning to the fallback");
            telemetry::fallback("address");
            pool.ledger.note(|stats| stats.fallbacks += 1);
            standing_in = Some(keepers(plan, pool, Tier::Fallback, &dns, address));
        }
        failures = pool.main_tier(|up, _| up).await;
        drop(standing_in);
        pool.main_tier(|up, _| !up).await;
    }
}
