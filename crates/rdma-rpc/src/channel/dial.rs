//! One way to a server, for new connections and for sessions alike: finding its addresses, and when to try again.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use rdma_transport::{
    Connector,
    link::Link,
    session::{Session, next_network_change},
};
use tokio::time::timeout;

use super::{
    Dns,
    backoff::Backoff,
    picker::Tier,
    probation::Probation,
    resolve::{AnyResolver, resolve_fully},
    supervisor::Plan,
};
use crate::{Address, Error, ErrorKind};

/// A connection that saw no call through has proved healthy when it has lasted this long.
pub(super) const HEALTHY_AGE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Dialer {
    pub(super) plan: Arc<Plan>,
    pub(super) tier: Tier,
    resolver: Arc<dyn AnyResolver>,
    pub(super) target: Address,
}

impl Dialer {
    /// To any server that the channel's resolver gives.
    pub(super) fn main(plan: &Arc<Plan>) -> Self {
        Self {
            plan: plan.clone(),
            tier: Tier::Main,
            resolver: plan.resolver.clone(),
            target: plan.target.clone(),
        }
    }

    pub(super) fn to(plan: &Arc<Plan>, tier: Tier, target: &Address) -> Self {
        Self {
            plan: plan.clone(),
            tier,
            resolver: Arc::new(Dns),
            target: target.clone(),
        }
    }

    /// Its numeric addresses, with those that are `preferred` first.
    pub(super) fn addresses(
        &self,
        preferred: Vec<Address>,
    ) -> impl Future<Output = Result<Vec<Address>, Error>> + use<> {
        let lookup = resolve_fully(self.resolver.clone(), self.target.clone());
        async move {
            let mut addresses = lookup.await?;
            addresses.sort_by_key(|it| !preferred.contains(it));
            Ok(addresses)
        }
    }

    fn connector(&self) -> &Connector {
        match self.tier {
            Tier::Main => &self.plan.connector,
            Tier::Fallback => &self.plan.plain_connector,
        }
    }

    pub(super) async fn connect(&self, preferred: Option<Address>) -> Result<Link, Error> {
        let lookup = self.addresses(Vec::from_iter(preferred));
        match self.plan.resume {
            Some(keep) => Box::pin(Session::connect(self.connector(), lookup, keep)).await,
            None => self.connector().connect_resolved(lookup).link().await,
        }
    }

    /// A session leaves the channel's `source` if it cannot get through from there, since it would be lost.
    pub(super) async fn resume(&self, session: &Session, address: &Address) -> Result<(), Error> {
        let outcome = session.resume(self.connector(), address).await;
        let has_no_path = outcome.as_ref().is_err_and(|error| {
            use ErrorKind::{NotListening, Rejected, SessionUnknown, Tls};
            !matches!(
                error.kind(),
                NotListening | Rejected(_) | SessionUnknown | Tls
            )
        });
        match has_no_path && self.tier == Tier::Main && self.plan.has_source {
            true => session.resume(&self.plan.plain_connector, address).await,
            false => outcome,
        }
    }

    pub(super) fn retries(&self) -> Retries {
        let has_fallback = self.tier == Tier::Main && self.plan.fallback.is_some();
        Retries {
            backoff: self.plan.backoff,
            probation: has_fallback.then(Probation::default),
            network_change: next_network_change().boxed(),
        }
    }
}

/// The pace of the attempts of one dialer.
pub(super) struct Retries {
    pub(super) backoff: Backoff,
    /// If a fallback can take its calls.
    probation: Option<Probation>,
    network_change: BoxFuture<'static, ()>,
}

impl Retries {
    pub(super) fn begin_attempt(&mut self) {
        self.network_change = next_network_change().boxed();
    }

    /// How long to stay on the fallback after a connection of this `age` has failed, or an attempt.
    pub(super) fn penalty(&mut self, cause: &Error, age: Option<Duration>) -> Duration {
        (self.probation.as_mut()).map_or(Duration::ZERO, |it| it.penalty(cause, age))
    }

    /// Waits for the next attempt. That is due at once if this host's network has changed since the last began.
    pub(super) async fn back_off(&mut self) {
        if (timeout(self.backoff.next_delay(), &mut self.network_change).await).is_ok() {
            self.backoff.reset();
            self.begin_attempt();
        }
    }
}
