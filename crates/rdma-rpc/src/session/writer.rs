//! The handle through which a response, or the rest of a request, is sent.

use std::{
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures::TryStreamExt;

use super::{Role, Session, call::Key, reader::Reader, receive::Arrival, record::Record};
use crate::{
    Attachment, Body, Code, Extensions, Request, Response, Status, body::Part,
    metadata::MetadataMap, request::Head, wire::frame::Verdict,
};

/// Bytes of a stream's messages that wait to be written before its source is held up.
pub(super) const BACKLOG: usize = 32 << 10;

/// Dropping it before it has finished fails the call, so a panic never looks like a clean end.
pub(crate) struct Writer {
    session: Arc<Session>,
    key: Key,
    finished: bool,
}

impl Arrival {
    /// The request for the service, and the handle for its response.
    #[inline]
    pub(crate) fn open(self, session: &Arc<Session>) -> (Request<Body>, Writer) {
        let (message, attachment) = match self.whole {
            Some(message) => {
                let (payload, attachment) = message.open(session, self.key);
                (payload.into(), attachment)
            }
            None => (
                Body::from_stream(Reader::new(session.clone(), self.key, false)),
                None,
            ),
        };
        let head = Head {
            method: self.method,
            deadline: self.deadline,
            metadata: self.metadata,
            extensions: Extensions::new(),
            peer: Some(session.peer.clone()),
            attachment,
        };
        (
            Request { message, head },
            Writer::new(session.clone(), self.key),
        )
    }

    /// Whether the call has failed while it waited for the service.
    pub(crate) fn is_over(&self, session: &Session) -> bool {
        session.with(|state| state.calls.get(self.key).is_none_or(|call| call.is_over()))
    }

    /// Ends the call without the service having seen it.
    pub(crate) fn refuse(self, session: &Arc<Session>, status: Status, verdict: Verdict) {
        let (request, mut writer) = self.open(session);
        drop(request);
        writer.finished = true;
        session.with(|state| {
            state.abort(writer.key, status);
            if let Some(call) = state.calls.get(writer.key) {
                call.held = false;
            }
            state.reset_unless_held(writer.key, verdict);
            state.release(writer.key);
        });
    }
}

impl Writer {
    #[inline]
    pub(super) fn new(session: Arc<Session>, key: Key) -> Self {
        Self {
            session,
            key,
            finished: false,
        }
    }

    /// Ready with false if the call is over, and with true if `wanted` holds.
    fn poll_until(&self, cx: &Context<'_>, wanted: fn(&super::call::Call) -> bool) -> Poll<bool> {
        self.session.with(|state| match state.calls.get(self.key) {
            Some(call) if call.is_over() => Poll::Ready(false),
            Some(call) if wanted(call) => Poll::Ready(true),
            Some(call) => {
                call.writer = Some(cx.waker().clone());
                Poll::Pending
            }
            None => Poll::Ready(false),
        })
    }

    /// Ready when the call is over, so that whatever works for it should be dropped.
    pub(crate) fn poll_over(&self, cx: &Context<'_>) -> Poll<()> {
        self.poll_until(cx, |_| false).map(drop)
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
        self.session.with(|state| {
            let open = state
                .calls
                .get(self.key)
                .is_some_and(|call| !call.is_over());
            if open {
                state.enqueue(self.key, record);
            }
            open && state
                .calls
                .get(self.key)
                .is_some_and(|call| call.outbox_bytes < BACKLOG)
        })
    }

    /// Sends every message of `body`, and returns its trailers.
    async fn pump(&self, mut body: Body) -> Result<MetadataMap, Status> {
        let mut trailers = MetadataMap::new();
        while let Some(part) = body.try_next().await? {
            match part {
                Part::Trailers(more) => trailers.merge(more),
                Part::Message(payload, mut attachment) => {
                    Attachment::bring_here(&mut attachment).await?;
                    let record =
                        Record::message(&self.session.terms, payload, attachment.as_ref())?;
                    drop(attachment);
                    let has_room = |call: &super::call::Call| call.outbox_bytes < BACKLOG;
                    if !self.push(record) && !poll_fn(|cx| self.poll_until(cx, has_room)).await {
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
        let started = poll_fn(|cx| self.poll_until(cx, |call| call.started)).await;
        let outcome = match started.then(take).flatten() {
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
            Some(Err(status)) => self.session.with(|state| state.abort(self.key, status)),
            None => {}
        }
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
        payload: crate::body::Payload,
        extras: Option<Box<crate::response::Extras>>,
    ) -> Result<Record, Status> {
        let terms = &self.session.terms;
        let Some(extras) = extras else {
            return Record::message(terms, payload, None);
        };
        let mut record = Record::message(terms, payload, extras.attachment.as_ref())?;
        record.set_headers(terms, &extras.metadata)?;
        record.set_trailers(terms, extras.trailers)?;
        Ok(record)
    }

    /// Sends a response's headers, then its messages, then its end.
    pub(crate) async fn stream(mut self, response: Response<Body>) {
        let terms = &self.session.terms;
        let send = async {
            let mut extras = *response.extras.unwrap_or_default();
            let mut record = Record::default();
            record.set_headers(terms, &extras.metadata)?;
            self.push(record);
            extras.trailers.merge(
                self.pump(response.message.with_attachment(extras.attachment))
                    .await?,
            );
            let mut end = Record::default();
            end.set_trailers(terms, extras.trailers)?;
            Ok(end)
        };
        match self.unless_over(send).await {
            Some(end) => self.finish(end),
            None => self.abandon(),
        }
    }

    /// Queues the last record of a response, and lets go of the call.
    #[inline]
    fn finish(&mut self, record: Result<Record, Status>) {
        let (mut record, code) = match record {
            Ok(record) => (record, Code::Ok),
            Err(status) => {
                tracing::debug!(%status, "the call failed");
                (Record::failure(&self.session.terms, &status), status.code())
            }
        };
        record.set_end();
        self.finished = true;
        self.session.with(|state| match state.calls.get(self.key) {
            Some(call) if !call.is_over() => {
                (call.held, call.code) = (false, Some(code));
                state.enqueue(self.key, record);
            }
            _ => state.release(self.key),
        });
    }

    /// Lets go of a server's call that is over.
    pub(crate) fn abandon(&mut self) {
        self.finished = true;
        self.session.with(|state| state.release(self.key));
    }

    #[cold]
    fn fail_unfinished(&mut self) {
        match self.session.with(|state| state.role) {
            Role::Server => {
                self.finish(Err(Status::internal("the handler panicked or was stopped")))
            }
            Role::Client => {
                let status = Status::internal("the request stream panicked or was stopped");
                self.session.with(|state| state.abort(self.key, status));
            }
        }
    }
}

impl Drop for Writer {
    #[inline]
    fn drop(&mut self) {
        if !self.finished {
            self.fail_unfinished();
        }
    }
}
