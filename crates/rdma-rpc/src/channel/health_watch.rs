//! Following a server's health service over one connection.

use std::{
    future::{pending, poll_fn},
    sync::Arc,
    time::Duration,
};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::time::{sleep, timeout};

use super::{backoff::Backoff, supervisor::Plan};
use crate::{
    Body, Code, Error, ErrorKind, Method, Request, Status, Streaming,
    conn::{Connection, RecvStream},
    health::pb::{HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus},
    method::Replies,
};

const WATCH: Method = Method::from_static("/grpc.health.v1.Health/Watch").server_streaming();

struct Watch {
    connection: Arc<Connection>,
    service: String,
    patience: Duration,
    backoff: Backoff,
    stage: Stage,
}

enum Stage {
    New,
    Watching(Streaming<HealthCheckResponse>),
    Broken,
    /// The server has no health service.
    Absent,
}

/// Whether the connection may take calls, each time that its server says. It never ends.
pub(super) fn verdicts(
    connection: &Arc<Connection>,
    service: &str,
    plan: &Plan,
) -> BoxStream<'static, Result<(), Error>> {
    let watch = Watch {
        connection: connection.clone(),
        service: service.into(),
        patience: plan.resolve_timeout,
        backoff: plan.backoff,
        stage: Stage::New,
    };
    stream::unfold(watch, async |mut it| Some((it.next().await, it))).boxed()
}

impl Watch {
    async fn next(&mut self) -> Result<(), Error> {
        let reply = loop {
            match &mut self.stage {
                Stage::New => break self.begin().await,
                Stage::Watching(replies) => match replies.message().await.transpose() {
                    Some(reply) => break reply.inspect(|_| self.backoff.reset()),
                    None => self.stage = Stage::Broken,
                },
                Stage::Broken => {
                    sleep(self.backoff.next_delay()).await;
                    self.stage = Stage::New;
                }
                Stage::Absent => pending().await,
            }
        };
        let server = self.connection.peer.address();
        let text = match reply.map(|it| it.status()) {
            Ok(ServingStatus::Serving) => return Ok(()),
            Ok(status) => format!("says {} for {:?}", status.as_str_name(), self.service),
            // As gRPC's own clients do.
            Err(status) if status.code() == Code::Unimplemented => {
                tracing::warn!(%server, "the server has no health service, and counts as serving");
                self.stage = Stage::Absent;
                return Ok(());
            }
            Err(status) => {
                self.stage = Stage::Broken;
                format!("has failed with {status}")
            }
        };
        let text = format!("the health service of {server} {text}");
        Err(Error::new(ErrorKind::Unhealthy, text))
    }

    async fn begin(&mut self) -> Result<HealthCheckResponse, Status> {
        let service = self.service.clone();
        let request = Request::new(Body::from_message(HealthCheckRequest { service }));
        let request = request.with_method(WATCH);
        let first = async {
            let started = RecvStream::start(self.connection.clone(), &request)?;
            let mut reader =
                started.map_err(|_| Status::unavailable("the connection is closing"))?;
            let response =
                poll_fn(|cx| reader.poll_full_response(cx, Replies::Stream, &request.head.origin));
            let response = response.await.map_err(|failure| failure.status)?;
            let mut replies = Streaming::new(response.into_inner());
            let first = replies.message().await?;
            self.stage = Stage::Watching(replies);
            first.ok_or_else(|| Status::internal("the watch ended with no status"))
        };
        let silent = |_| Status::deadline_exceeded("no answer within the connect timeout");
        timeout(self.patience, first).await.map_err(silent)?
    }
}

impl Drop for Watch {
    /// The picker drains the connections that it has, and it has none whose server is not serving.
    fn drop(&mut self) {
        self.connection.drain();
    }
}
