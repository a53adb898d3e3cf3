//! What keeps a connection on its reactor, and closes it in the end. It only waits meanwhile.

use std::{sync::Arc, time::Duration};

use rdma_transport::{
    Process,
    link::{InStandstill, Link},
};
use tokio::sync::oneshot;
use tracing::Instrument;

use super::{Connection, driver::Attached};
use crate::{Error, ErrorKind, erased::BoxService, proto::Side, registry::Registration, user_code};

/// How long to wait for the peer to hear our last frame.
pub(super) const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// Dropping it cuts the connection.
pub(crate) struct Lifetime {
    connection: Arc<Connection>,
    ended: oneshot::Receiver<Error>,
    /// While it says goodbye, which the end of the runtime can interrupt.
    closing: Option<Box<Link>>,
    process: Process,
    _registration: Registration,
}

impl Lifetime {
    /// A server's connection has a `service`.
    pub(crate) fn begin(
        connection: Arc<Connection>,
        mut link: Link,
        service: Option<BoxService>,
        registration: Registration,
    ) -> Self {
        let mode = match service {
            Some(_) => InStandstill::FallSilent,
            None => InStandstill::KeepAlive,
        };
        let (on_end, ended) = oneshot::channel();
        let tell_of_failure = connection.with(|state| {
            let attached = link.attach(Arc::new(Attached(connection.clone())), mode);
            (state.link, state.rare.on_end) = (Some(link), Some(on_end));
            state.queue.services.extend(service.map(Into::into));
            attached.err().map(|cause| state.end(cause))
        });
        tell_of_failure.into_iter().for_each(|tell| tell());
        Self {
            connection,
            ended,
            closing: None,
            process: Process::current(),
            _registration: registration,
        }
    }

    pub(crate) async fn run(mut self) {
        let span = self.connection.span.clone();
        let run = async {
            let cause = (&mut self.ended).await.unwrap_or_else(|_| stopped());
            match cause.kind() {
                ErrorKind::Closed => tracing::debug!(%cause, "the connection ended"),
                _ => tracing::info!(%cause, "the connection ended"),
            }
            let reason = match cause.kind() {
                ErrorKind::Closed => String::new(),
                _ => cause.to_string(),
            };
            self.closing = self.connection.with(|it| it.link.take().map(Box::new));
            if let Some(link) = &mut self.closing {
                let _ = Box::pin(link.close(&reason, CLOSE_TIMEOUT)).await;
            }
        };
        run.instrument(span).await;
    }
}

fn stopped() -> Error {
    Error::new(ErrorKind::Disconnected, "the connection's task was stopped")
}

impl Drop for Lifetime {
    fn drop(&mut self) {
        let Self {
            connection,
            closing,
            process,
            ..
        } = self;
        let (link, services) = connection.with(|state| {
            drop(state.end(stopped()));
            (state.link.take(), state.queue.close())
        });
        // A server would keep the session for a client that cannot return. A forked child's is its parent's.
        let is_own_session = connection.session.is_some()
            && connection.side() == Side::Client
            && process.is_current();
        link.or(closing.take().map(|it| *it))
            .filter(|_| is_own_session)
            .into_iter()
            .for_each(Link::hang_up);
        services.into_iter().for_each(user_code::discard);
        let report = connection.with(|state| state.meter.update(&connection.counters, true));
        report.into_iter().for_each(|report| report());
    }
}
