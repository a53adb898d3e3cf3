//! The task of a subchannel, which keeps one connection up: connect, watch, back off, and again.

use std::{future::pending, sync::Arc, time::Duration};

use rdma_transport::session::{Session, SessionState};
use tokio::time::{Instant, sleep, timeout};
use tracing::Instrument;

use super::{
    picker::{Subchannel, Tier},
    probation::Probation,
    resolve::{AnyResolver, resolve_fully},
    resume::Resumer,
    supervisor::Plan,
};
use crate::{
    Address, Error, ErrorKind, RejectReason,
    conn::{Connection, Lifetime},
    proto::Unusable,
    telemetry,
    user_code::run_async,
};

/// A connection that saw no call through has proved healthy when it has lasted this long.
pub(super) const HEALTHY_AGE: Duration = Duration::from_secs(10);

pub(super) async fn keep_connected(
    plan: Arc<Plan>,
    resolver: Arc<dyn AnyResolver>,
    target: Address,
    subchannel: Subchannel,
) {
    let keep = run_async(
        "the channel's task",
        keep_trying(plan, resolver, target, &subchannel),
    );
    // Only a runtime without timers gets here. The channel then says so, and does not just wait.
    if let Err(text) = keep.await {
        subchannel.failed(Error::new(ErrorKind::InvalidInput, text), true);
    }
    pending().await
}

async fn keep_trying(
    plan: Arc<Plan>,
    resolver: Arc<dyn AnyResolver>,
    target: Address,
    subchannel: &Subchannel,
) {
    let mut backoff = plan.backoff;
    let mut probation = Probation::default();
    let mut reported = None;
    loop {
        subchannel.connecting();
        let mut lasting = false;
        let attempt = use_one_connection(&plan, &resolver, &target, subchannel);
        let outcome = run_async("an attempt to connect", attempt).await;
        let (cause, healthy, age) =
            match outcome.unwrap_or_else(|text| Err(Error::new(ErrorKind::Io, text))) {
                Ok((Unusable { cause, answered }, age)) => {
                    reported = None;
                    (cause, answered || age >= HEALTHY_AGE, Some(age))
                }
                Err(error) => {
                    subchannel
                        .picker
                        .registry
                        .note(|stats| stats.connections_failed += 1);
                    // A path that has come up and loses packets is news, after whatever came before.
                    let loses_packets = error.kind() == ErrorKind::LargePacketsLost;
                    let is_news = reported
                        .replace(loses_packets)
                        .is_none_or(|lost_before| loses_packets && !lost_before);
                    match is_news {
                        true => tracing::warn!(%target, %error, "cannot connect; trying on"),
                        false => tracing::debug!(%target, %error, "still cannot connect"),
                    }
                    lasting = is_lasting(&error);
                    if lasting {
                        backoff.slow_down();
                    }
                    (error, false, None)
                }
            };
        telemetry::reconnect(&cause);
        let penalty = match (subchannel.tier, &plan.fallback) {
            (Tier::Main, Some(_)) => probation.penalty(&cause, age),
            _ => Duration::ZERO,
        };
        if healthy && penalty.is_zero() {
            backoff.reset();
        } else {
            subchannel.failed(cause, lasting);
            sleep(backoff.next_delay()).await;
            let _ = timeout(penalty, subchannel.picker.fallback_has_failed()).await;
        }
    }
}

/// Whether the next attempt will most likely fail in the same way.
fn is_lasting(error: &Error) -> bool {
    use RejectReason::{NotAllowed, TlsRequired, Version};
    matches!(
        error.kind(),
        ErrorKind::Rejected(NotAllowed | TlsRequired | Version)
            | ErrorKind::Tls
            | ErrorKind::InvalidInput
            | ErrorKind::Protocol
            | ErrorKind::InvalidAddress
    )
}

/// Connects, and returns when that connection takes no more calls: why, and how long it had
/// lasted. It may outlive this, to finish the calls that it has.
async fn use_one_connection(
    plan: &Arc<Plan>,
    resolver: &Arc<dyn AnyResolver>,
    target: &Address,
    subchannel: &Subchannel,
) -> Result<(Unusable, Duration), Error> {
    let lookup = resolve_fully(resolver.clone(), target.clone());
    let connector = plan.connector(subchannel.tier);
    let mut link = match plan.resume {
        Some(keep) => Box::pin(Session::connect(connector, lookup, keep)).await?,
        None => connector.connect_resolved(lookup).link().await?,
    };
    let connection = Connection::open(&mut link, plan.options, None).await?;
    tracing::info!(parent: link.span(), device = link.peer().device(), "connected");
    let (since, unusable) = (Instant::now(), connection.unusable());
    let registration = subchannel.picker.registry.register(&connection);
    if let Some(session) = connection.session.clone() {
        let main = match subchannel.tier {
            Tier::Main => (resolver.clone(), target.clone()),
            Tier::Fallback => (plan.resolver.clone(), plan.target.clone()),
        };
        let stopper = session.clone();
        let resumer = Resumer::new(
            plan.clone(),
            subchannel.picker.clone(),
            session,
            subchannel.tier,
            main,
        );
        let resume = async move {
            if let Err(text) = run_async("the session's task", resumer.run()).await {
                stopper.stop(Error::new(ErrorKind::Io, text));
            }
        };
        tokio::spawn(resume.instrument(link.span().clone()));
    }
    tokio::spawn(Lifetime::begin(connection.clone(), link, None, registration).run());
    subchannel.ready(connection.clone());
    let unusable = tokio::select! {
        biased;
        unusable = unusable => unusable,
        never = show_suspensions(&connection, subchannel) => never,
    };
    let unusable =
        unusable.map_err(|_| Error::new(ErrorKind::Closed, "the runtime is shutting down"))?;
    // A server that drains has freed its addresses, so nothing could be resumed.
    if let Some(session) = &connection.session {
        session.stop(unusable.cause.clone());
    }
    Ok((unusable, since.elapsed()))
}

/// Keeps new calls off a connection while it is suspended, since another may be able to take them.
async fn show_suspensions<T>(connection: &Arc<Connection>, subchannel: &Subchannel) -> T {
    while let Some(session) = &connection.session {
        let change = session.next_change();
        match session.state() {
            SessionState::Active => subchannel.ready(connection.clone()),
            SessionState::Suspended(cause) => subchannel.suspended(connection.clone(), cause),
            _ => break,
        }
        change.await;
    }
    pending().await
}
