//! The task of a subchannel, which keeps one connection up: connect, watch, back off, and again.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::{
    picker::{Subchannel, Tier},
    resolve::{AnyResolver, resolve_fully},
    supervisor::Plan,
};
use crate::{
    Address, Error, ErrorKind, RejectReason,
    conn::{Connection, Driver},
    proto::Unusable,
    telemetry,
};

/// A connection that saw no call through has proved healthy when it has lasted this long.
const HEALTHY_AGE: Duration = Duration::from_secs(10);

pub(super) async fn keep_connected(
    plan: Arc<Plan>,
    resolver: Arc<dyn AnyResolver>,
    target: Address,
    subchannel: Subchannel,
) {
    let mut backoff = plan.backoff;
    let mut reported = false;
    loop {
        subchannel.connecting();
        let mut lasting = false;
        let (cause, healthy) =
            match use_one_connection(&plan, &resolver, &target, &subchannel).await {
                Ok(ended) => {
                    reported = false;
                    ended
                }
                Err(error) => {
                    subchannel
                        .picker
                        .registry
                        .note(|stats| stats.connections_failed += 1);
                    match std::mem::replace(&mut reported, true) {
                        false => tracing::warn!(%target, %error, "cannot connect; trying on"),
                        true => tracing::debug!(%target, %error, "still cannot connect"),
                    }
                    lasting = is_lasting(&error);
                    if lasting {
                        backoff.slow_down();
                    }
                    (error, false)
                }
            };
        telemetry::reconnect(&cause);
        if healthy {
            backoff.reset();
        } else {
            subchannel.failed(cause, lasting);
            sleep(backoff.next_delay()).await;
        }
    }
}

/// Whether the next attempt will most likely fail in the same way.
fn is_lasting(error: &Error) -> bool {
    use RejectReason::{NotAllowed, Version};
    matches!(
        error.kind(),
        ErrorKind::Rejected(NotAllowed | Version) | ErrorKind::Protocol | ErrorKind::InvalidAddress
    )
}

/// Connects, and returns when that connection takes no more calls: why, and whether it had
/// proved healthy. Its driver may outlive this, to finish the calls that it has.
async fn use_one_connection(
    plan: &Plan,
    resolver: &Arc<dyn AnyResolver>,
    target: &Address,
    subchannel: &Subchannel,
) -> Result<(Error, bool), Error> {
    let lookup = resolve_fully(resolver.clone(), target.clone());
    let connector = match subchannel.tier {
        Tier::Main => &plan.connector,
        Tier::Fallback => &plan.fallback_connector,
    };
    let mut link = connector.connect_resolved(lookup).link().await?;
    let connection = Connection::open(&mut link, plan.options, None).await?;
    tracing::info!(parent: link.span(), device = link.peer().device(), "connected");
    let (since, unusable) = (Instant::now(), connection.unusable());
    let registration = subchannel.picker.registry.register(&connection);
    tokio::spawn(Driver::new(link, connection.clone(), (), registration).run());
    subchannel.ready(connection);
    let stopped = |_| Error::new(ErrorKind::Closed, "the runtime is shutting down");
    let Unusable { cause, answered } = unusable.await.map_err(stopped)?;
    Ok((cause, answered || since.elapsed() >= HEALTHY_AGE))
}
