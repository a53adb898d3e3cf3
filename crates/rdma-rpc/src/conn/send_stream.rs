//! The handle through which a response, or the rest of a request, is sent.

use std::{
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
};

use super::Connection;
use crate::{
    Attachment, Body, Code, Method, Response, Status,
    admission::ReplyAccount,
    body::{Part, Payload},
    metadata::MetadataMap,
    proto::{Key, Record, Side, Wanted},
    response::Extras,
    wire::frame::Verdict,
};

/// Dropping it before it has finished fails the call, so a panic never looks like a clean end.
pub(crate) struct SendStream {
    connection: Arc<Connection>,
    key: Key,
    finished: bool,
}

impl SendStream {
    #[inline]
    pub(super) fn new(connection: Arc<Connection>, key: Key) -> Self {
        Self {
            connection,
            key,
            finished: false,
        }
    }

    /// The task of a handler that the dispatcher has counted runs for the first time.
    #[inline]
    pub(crate) fn on_handler_started(&self) {
        self.connection.on_handler_started();
    }

    /// Ready with false if the call is over, and with true if `wanted` holds.
    fn poll_until(&self, cx: &Context<'_>, wanted: Wanted) -> Poll<bool> {
        self.connection.with(|state| {
            let outcome = state.proto.check_send(self.key, wanted);
            if outcome.is_none() {
                state.wait_to_write(self.key, cx);
            }
            outcome.map_or(Poll::Pending, Poll::Ready)
        })
    }

    /// Ready when the call is over, so that whatever works for it should be dropped.
    pub(crate) fn poll_over(&self, cx: &Context<'_>) -> Poll<()> {
        self.poll_until(cx, Wanted::Nothing).map(drop)
    }

    /// Runs `work` until it ends or the call is over. Work that is done at once takes no lock.
    async fn unless_over<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        poll_fn(|cx| match work.as_mut().poll(cx) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending => self.poll_over(cx).map(|()| None),
        })
        .await
    }

    /// Queues a record. Returns whether there is room for another.
    fn push(&self, record: Record) -> bool {
        self.connection
            .with(|state| state.proto.send(self.key, record))
    }

    #[inline]
    fn account(&self) -> ReplyAccount<'_, impl Fn() -> Option<Option<Method>>> {
        let method = || self.connection.with(|state| state.proto.method(self.key));
        ReplyAccount::new(self.connection.replies(), method)
    }

    /// Sends every message of `body`, and returns its trailers.
    async fn pump(&self, mut body: Body) -> Result<MetadataMap, Status> {
        let mut trailers = MetadataMap::new();
        let mut account = self.account();
        while let Some(part) = account.next(&mut body).await? {
            match part {
                Part::Trailers(more) => trailers.merge(more),
                Part::Message(mut payload, mut attachment) => {
                    if Attachment::is_away(&attachment) && payload.is_encoded() {
                        // A message that is passed on gives up its room before asking for more.
                        payload = payload.into_bytes().into();
                    }
                    Attachment::bring_here(&mut attachment).await?;
                    let mut record =
                        Attachment::record(&self.connection.terms, payload, &attachment)?;
                    let has_attachment = attachment.map(drop).is_some();
                    if let Some(held) = account.on_message(record.is_large(), has_attachment) {
                        record.guard(|bytes| held.hold(bytes))?;
                    }
                    if !self.push(record) && !poll_fn(|cx| self.poll_until(cx, Wanted::Room)).await
                    {
                        return Err(Status::cancelled("the call is over"));
                    }
                }
            }
            tokio::task::coop::consume_budget().await;
        }
        Ok(trailers)
    }

    /// Sends a client's stream, which `take` gives up only once the call has left. Until then
    /// the call can move to another connection.
    pub(crate) async fn upload(mut self, take: impl FnOnce() -> Option<Body>) {
        let opened = poll_fn(|cx| self.poll_until(cx, Wanted::Opened)).await;
        let outcome = match opened.then(take).flatten() {
            Some(body) => self.unless_over(self.pump(body)).await,
            None => None,
        };
        self.finished = true;
        match outcome {
            Some(Ok(_)) => {
                let mut end = Record::default();
                end.set_end();
                self.push(end);
            }
            Some(Err(status)) => self.abort(status),
            None => {}
        }
    }

    fn abort(&self, status: Status) {
        self.connection
            .with(|state| state.proto.abort(self.key, status));
    }

    /// Sends a response that is all here. Anything else comes back, to be [`stream`](Self::stream)ed.
    #[inline]
    pub(crate) fn respond(
        &mut self,
        outcome: Result<Response<Body>, Status>,
    ) -> Option<Response<Body>> {
        let record = match outcome {
            Ok(response)
                if response
                    .extras
                    .as_ref()
                    .is_some_and(|extras| Attachment::is_away(&extras.attachment)) =>
            {
                return Some(response);
            }
            Ok(Response { message, extras }) => match message.into_single() {
                Ok(payload) => self.whole_response(payload, extras),
                Err(message) => return Some(Response { message, extras }),
            },
            Err(status) => Err(status),
        };
        self.finish(record);
        None
    }

    #[inline]
    fn whole_response(
        &self,
        payload: Payload,
        extras: Option<Box<Extras>>,
    ) -> Result<Record, Status> {
        let terms = &self.connection.terms;
        let mut record = match extras {
            None => Record::message(terms, payload, None)?,
            Some(extras) => {
                let mut record = Attachment::record(terms, payload, &extras.attachment)?;
                record.set_headers(terms, &extras.metadata)?;
                record.set_trailers(terms, extras.trailers)?;
                record
            }
        };
        if record.is_large()
            && let Some(held) = self.account().on_message(true, false)
        {
            record.guard(|bytes| held.hold(bytes))?;
        }
        Ok(record)
    }

    /// Sends a response's headers, then its messages, then its end.
    pub(crate) async fn stream(mut self, response: Response<Body>) {
        let terms = &self.connection.terms;
        let send = async {
            let mut extras = *response.extras.unwrap_or_default();
            let mut record = Record::default();
            record.set_headers(terms, &extras.metadata)?;
            self.push(record);
            let body = response.message.with_attachment(extras.attachment);
            extras.trailers.merge(self.pump(body).await?);
            let mut end = Record::default();
            end.set_trailers(terms, extras.trailers)?;
            Ok(end)
        };
        match self.unless_over(send).await {
            Some(end) => self.finish(end),
            None => self.abandon(),
        }
    }

    /// Queues the last record of a response, and releases the call.
    #[inline]
    fn finish(&mut self, record: Result<Record, Status>) {
        let (mut record, code) = match record {
            Ok(record) => (record, Code::Ok),
            Err(status) => {
                tracing::debug!(%status, "the call failed");
                let terms = &self.connection.terms;
                (Record::failure(terms, &status), status.code())
            }
        };
        record.set_end();
        self.finished = true;
        self.connection
            .with(|state| state.proto.respond(self.key, record, code));
    }

    pub(super) fn refuse(mut self, status: Status, verdict: Verdict) {
        self.finished = true;
        self.connection
            .with(|state| state.proto.refuse(self.key, status, verdict));
    }

    /// Releases a server's call that is over.
    pub(crate) fn abandon(&mut self) {
        self.finished = true;
        self.connection.with(|state| state.proto.release(self.key));
    }

    #[cold]
    fn fail_unfinished(&mut self) {
        let cut_short = |who| Status::internal(format!("{who} panicked or was stopped"));
        match self.connection.side() {
            Side::Server => self.finish(Err(cut_short("the handler"))),
            Side::Client => self.abort(cut_short("the request stream")),
        }
    }
}

impl Drop for SendStream {
    #[inline]
    fn drop(&mut self) {
        if !self.finished {
            self.fail_unfinished();
        }
    }
}
