//! The task of a subchannel, which keeps one connection up: connect, watch, back off, and again.

use std::{future::pending, sync::Arc, time::Duration};

use futures::{StreamExt, future::OptionFuture, stream};
use rdma_transport::session::{Session, SessionState};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};
use tracing::Instrument;

use super::{
    dial::{Dialer, HEALTHY_AGE},
    health_watch,
    picker::Subchannel,
    resume::Resumer,
    supervisor::Plan,
};
use crate::{
    Address, Error, ErrorKind, RejectReason,
    conn::{Connection, Lifetime, Party},
    proto::Unusable,
    remote::Remote,
    telemetry,
    user_code::run_async,
};

pub(super) async fn keep_connected(dialer: Dialer, subchannel: Subchannel) {
    let keep = run_async("the channel's task", keep_trying(&dialer, &subchannel));
    // Only a runtime without timers gets here. The channel then says so, and does not just wait.
    if let Err(text) = keep.await {
        subchannel.failed(Error::new(ErrorKind::InvalidInput, text), true);
    }
    pending().await
}

async fn keep_trying(dialer: &Dialer, subchannel: &Subchannel) {
    let (mut retries, target) = (dialer.retries(), &dialer.target);
    let (mut reported, mut preferred) = (None, None);
    loop {
        subchannel.connecting();
        retries.begin_attempt();
        let mut lasting = false;
        let attempt = use_one_connection(dialer, &mut preferred, subchannel);
        let outcome = run_async("an attempt to connect", attempt).await;
        let (cause, healthy, age) =
            match outcome.unwrap_or_else(|text| Err(Error::new(ErrorKind::Io, text))) {
                Ok((Unusable { cause, answered }, age)) => {
                    reported = None;
                    retries.begin_attempt();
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
                        retries.backoff.slow_down();
                    }
                    (error, false, None)
                }
            };
        telemetry::reconnect(&cause);
        let penalty = retries.penalty(&cause, age);
        if (healthy || preferred.is_some()) && penalty.is_zero() {
            subchannel.lost(cause);
            retries.backoff.reset();
        } else {
            subchannel.failed(cause, lasting);
            retries.back_off().await;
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
/// lasted. It may outlive this, to finish the calls that it has. If it has found another server for new calls,
/// that is then `preferred`.
async fn use_one_connection(
    dialer: &Dialer,
    preferred: &mut Option<Address>,
    subchannel: &Subchannel,
) -> Result<(Unusable, Duration), Error> {
    let mut link = dialer.connect(preferred.take()).await?;
    let remote = match &subchannel.member {
        Some(member) => member.remote.clone(),
        None => Arc::new(Remote::new(link.peer().address().clone(), false)),
    };
    let connection =
        Connection::open(&mut link, dialer.plan.options, Party::Client(remote)).await?;
    tracing::info!(parent: link.span(), device = link.peer().device(), "connected");
    let (since, unusable) = (Instant::now(), connection.unusable());
    let registration = subchannel.picker.registry.register(&connection);
    let (on_other_server, mut other_server) = oneshot::channel();
    if let Some(session) = connection.session.clone() {
        let (stopper, picker) = (session.clone(), subchannel.picker.clone());
        let resumer = Resumer::new(dialer, picker, &connection, session, on_other_server);
        let resume = async move {
            if let Err(text) = run_async("the session's task", resumer.run()).await {
                stopper.stop(Error::new(ErrorKind::Io, text));
            }
        };
        tokio::spawn(resume.instrument(link.span().clone()));
    }
    tokio::spawn(Lifetime::begin(connection.clone(), link, None, registration).run());
    if dialer.plan.health.is_none() {
        subchannel.ready(connection.clone());
    }
    let unusable = tokio::select! {
        biased;
        unusable = unusable => unusable,
        never = show_state(&connection, subchannel, &dialer.plan) => never,
    };
    let unusable =
        unusable.map_err(|_| Error::new(ErrorKind::Closed, "the runtime is shutting down"))?;
    *preferred = other_server.try_recv().ok();
    // Otherwise its server is draining, and has freed its addresses, so nothing could be resumed.
    if let (Some(session), None) = (&connection.session, &preferred) {
        session.stop(unusable.cause.clone());
    }
    Ok((unusable, since.elapsed()))
}

/// Keeps new calls off a connection while it is suspended or its server is not serving, since another may be
/// able to take them.
async fn show_state<T>(connection: &Arc<Connection>, subchannel: &Subchannel, plan: &Plan) -> T {
    let (mut verdict, mut verdicts) = match &plan.health {
        Some(service) => (None, health_watch::verdicts(connection, service, plan)),
        None => (Some(Ok::<_, Error>(())), stream::pending().boxed()),
    };
    loop {
        let session = connection.session.as_ref();
        let change = OptionFuture::from(session.map(Session::next_change));
        match (session.map(Session::state), &verdict) {
            (Some(SessionState::Suspended(cause)), _) => {
                subchannel.suspended(connection.clone(), cause)
            }
            (None | Some(SessionState::Active), Some(Ok(()))) => {
                subchannel.ready(connection.clone())
            }
            (None | Some(SessionState::Active), Some(Err(why))) => {
                subchannel.failed(why.clone(), false)
            }
            (None | Some(SessionState::Active), None) => subchannel.connecting(),
            (Some(_), _) => return pending().await,
        }
        tokio::select! {
            biased;
            Some(()) = change => {}
            next = verdicts.next() => verdict = next,
        }
    }
}
