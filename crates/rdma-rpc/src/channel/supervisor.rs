//! Deciding which connections a channel keeps: to one server or to many, and to its fallback.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::pending,
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, future::OptionFuture};
use rdma_transport::Connector;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    backoff::Backoff,
    dial::Dialer,
    picker::{Member, Picker, Subchannel, Supervision, Tier},
    resolve::{AnyResolver, Endpoints, ListVersion, no_endpoints},
    subchannel::keep_connected,
};
use crate::{Address, Error, ErrorKind, proto::Options, remote::Remote, telemetry};

/// How long the main address may take before the fallback is tried beside it, or a new server before calls
/// go to its replicas.
const HEAD_START: Duration = Duration::from_secs(1);
/// Failing connections make a channel ask its resolver again, but no more often than this.
const MIN_REFRESH: Duration = Duration::from_secs(1);

pub(super) struct Plan {
    pub(super) connector: Connector,
    /// With no `source` or `device`.
    pub(super) plain_connector: Connector,
    pub(super) has_source: bool,
    pub(super) resume: Option<Duration>,
    pub(super) options: Options,
    pub(super) target: Address,
    pub(super) fallback: Option<Address>,
    pub(super) resolver: Arc<dyn AnyResolver>,
    pub(super) resolve_timeout: Duration,
    /// Set if the channel balances.
    pub(super) refresh: Option<Duration>,
    /// The resolver, if it is that.
    pub(super) endpoints: Option<Endpoints>,
    pub(super) ejects: bool,
    /// The service whose health is followed.
    pub(super) health: Option<String>,
    pub(super) connections: usize,
    pub(super) backoff: Backoff,
}

impl Plan {
    /// A resolver's answer, unless it takes too long.
    pub(super) async fn in_time(
        &self,
        lookup: impl Future<Output = Result<Vec<Address>, Error>>,
    ) -> Result<Vec<Address>, Error> {
        let silent = |_| Error::new(ErrorKind::TimedOut, "the resolver gave no answer");
        timeout(self.resolve_timeout, lookup)
            .await
            .map_err(silent)?
    }
}

pub(super) async fn run(plan: Arc<Plan>, supervision: Supervision) {
    let picker = &supervision.0;
    let main = async {
        let Some(refresh) = plan.refresh else {
            let _subchannels = start_subchannels(picker, Dialer::main(&plan));
            return pending().await;
        };
        follow_resolver(&plan, picker, refresh).await
    };
    let fallback = async {
        if let Some(address) = &plan.fallback {
            use_fallback(&plan, picker, address).await;
        }
    };
    tokio::join!(biased; main, fallback);
}

/// The tasks that keep the connections to one address. Dropping them drains the connections.
fn start_subchannels(picker: &Arc<Picker>, dialer: Dialer) -> JoinSet<()> {
    let subchannels = picker.join(dialer.tier, dialer.plan.connections);
    keep_all_connected(&dialer, subchannels)
}

fn keep_all_connected(dialer: &Dialer, subchannels: Vec<Subchannel>) -> JoinSet<()> {
    let keep = |subchannel| keep_connected(dialer.clone(), subchannel);
    subchannels.into_iter().map(keep).collect()
}

/// The same for one server of a balancing channel.
fn start_member(
    plan: &Arc<Plan>,
    picker: &Arc<Picker>,
    address: &Address,
) -> (Arc<Member>, JoinSet<()>) {
    let remote = Remote::new(address.clone(), plan.ejects);
    let (member, subchannels) = picker.join_member(remote, plan.connections);
    let mut tasks = keep_all_connected(&Dialer::to(plan, Tier::Main, address), subchannels);
    let (picker, new) = (picker.clone(), member.clone());
    tasks.spawn(async move {
        sleep(HEAD_START).await;
        picker.end_head_start(&new);
    });
    (member, tasks)
}

/// Keeps connections to just the servers that the resolver gives.
async fn follow_resolver(plan: &Arc<Plan>, picker: &Arc<Picker>, refresh: Duration) {
    let mut servers = BTreeMap::new();
    let mut known = Vec::new();
    let mut backoff = plan.backoff;
    // Stands in the picker while there is no server, to say why.
    let mut placeholder = None::<Subchannel>;
    loop {
        let failures = picker.main_tier(|_, _| true).await;
        let version = plan.endpoints.as_ref().map(Endpoints::version);
        let answer = plan.in_time(plan.resolver.resolve(&plan.target)).await;
        let mut failure = None;
        match answer {
            Ok(addresses) => {
                let wanted: BTreeSet<_> = addresses.iter().collect();
                let member = |&address: &&Address| {
                    let start = || start_member(plan, picker, address);
                    servers
                        .entry(address.clone())
                        .or_insert_with(start)
                        .0
                        .clone()
                };
                picker.set_members(wanted.iter().map(member).collect(), version.clone());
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
                let subchannel =
                    placeholder.get_or_insert_with(|| picker.join(Tier::Main, 1).remove(0));
                subchannel.failed(failure.clone().unwrap_or_else(no_endpoints), false);
            }
            let delay = backoff.next_delay();
            match failure {
                Some(_) => sleep(delay).await,
                None => _ = timeout(delay, plan.resolver.changed(&known)).await,
            }
            continue;
        }
        placeholder = None;
        backoff.reset();
        tokio::select! {
            biased;
            () = plan.resolver.changed(&known) => tokio::task::yield_now().await,
            // The list may have been changed and changed back, which keyed calls cannot tell.
            Some(()) = OptionFuture::from(version.map(ListVersion::outdated)) => {}
            () = sleep(refresh) => {}
            _ = async { tokio::join!(picker.main_tier(|_, now| now > failures), sleep(MIN_REFRESH)) } => {}
        }
    }
}

/// Keeps connections to the fallback for as long as the main tier has none.
async fn use_fallback(plan: &Arc<Plan>, picker: &Arc<Picker>, address: &Address) {
    let mut failures = 0;
    loop {
        let outcome = picker.main_tier(move |up, now| up || now > failures);
        let _ = timeout(HEAD_START, outcome).await;
        let mut subchannels = None;
        if picker.main_tier(|up, _| up).now_or_never().is_none() {
            note_fallback(plan, picker, address);
            subchannels = Some(start_subchannels(
                picker,
                Dialer::to(plan, Tier::Fallback, address),
            ));
        }
        failures = picker.main_tier(|up, _| up).await;
        drop(subchannels);
        picker.main_tier(|up, _| !up).await;
    }
}

pub(super) fn note_fallback(plan: &Plan, picker: &Picker, address: &Address) {
    tracing::warn!(main = %plan.target, fallback = %address, "turning to the fallback");
    telemetry::fallback("address");
    picker.registry.note(|stats| stats.fallbacks += 1);
}
