//! One call through a channel: finding a connection, and finding another when that is safe.

use std::{
    fmt,
    future::poll_fn,
    pin::{Pin, pin},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use futures::future::{Either, select};
use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::{ChannelState, Shared};
use crate::{
    Attachment, Body, Error, Request, Response, Status,
    codegen::Reply,
    conn::RecvStream,
    proto::{Failure, Retry, Side},
    request::{Head, until},
    sync::lock,
    telemetry,
};

/// The response to a call on a [`Channel`](super::Channel). Dropping it cancels the call.
#[must_use = "dropping this cancels the call"]
pub struct ResponseFuture {
    /// While the first attempt, which found a connection at once, is under way.
    sent: Option<(Outgoing, RecvStream)>,
    /// After that, until it is done.
    slow: Option<Reply>,
    span: Span,
}

/// A request, kept until its response begins so that it can be sent again.
struct Outgoing {
    channel: Arc<Shared>,
    request: Request<Body>,
    /// A request stream, until some connection begins to read it.
    upload: Option<Arc<Mutex<Option<Body>>>>,
}

impl ResponseFuture {
    #[inline(always)]
    pub(super) fn new(channel: &Arc<Shared>, request: Request<Body>) -> Self {
        let span = tracing::debug_span!("call", method = %request.method());
        let is_plain =
            request.message.as_single().is_some() && !Attachment::is_away(&request.head.attachment);
        let sent = is_plain.then(|| send(channel, &request));
        let outgoing = Outgoing {
            channel: channel.clone(),
            request,
            upload: None,
        };
        let Some(Ok(Some(reader))) = sent else {
            return outgoing.begin_otherwise(sent, span);
        };
        Self {
            sent: Some((outgoing, reader)),
            slow: None,
            span,
        }
    }

    /// The response to a call that goes some other way.
    pub(crate) fn of(reply: Reply) -> Self {
        Self {
            sent: None,
            slow: Some(reply),
            span: Span::none(),
        }
    }

    /// The rest of a call whose first attempt has failed.
    pub(super) fn after(channel: &Arc<Shared>, request: Request<Body>, failure: Failure) -> Self {
        let outgoing = Outgoing {
            channel: channel.clone(),
            request,
            upload: None,
        };
        Self::of(Box::pin(outgoing.persist(Some(failure))))
    }

    #[cold]
    fn persist(&mut self, failure: Failure) {
        let outgoing = self.sent.take().map(|(outgoing, _)| outgoing);
        self.slow = outgoing.map(|it| Box::pin(it.persist(Some(failure))) as _);
    }

    #[inline(never)]
    fn poll_slow(&mut self, cx: &mut Context<'_>) -> Poll<Result<Response<Body>, Status>> {
        let _entered = self.span.enter();
        let Some(slow) = &mut self.slow else {
            return Poll::Ready(Err(Status::internal("the response was already taken")));
        };
        let outcome = ready!(slow.as_mut().poll(cx));
        self.slow = None;
        Poll::Ready(outcome.inspect_err(|status| tracing::debug!(%status, "the call failed")))
    }
}

impl Future for ResponseFuture {
    type Output = Result<Response<Body>, Status>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        if let Some((outgoing, reader)) = &mut this.sent {
            match ready!(outgoing.poll_response(reader, cx)) {
                Ok(response) => {
                    this.sent = None;
                    return Poll::Ready(Ok(response));
                }
                Err(failure) => this.persist(failure),
            }
        }
        this.poll_slow(cx)
    }
}

/// Starts the call on a connection, if there is one.
fn send(channel: &Shared, request: &Request<Body>) -> Result<Option<RecvStream>, Status> {
    while let Some(connection) = channel.picker.pick() {
        match RecvStream::start(connection, request)? {
            Ok(reader) => return Ok(Some(reader)),
            Err(connection) => channel.picker.discard(&connection),
        }
    }
    Ok(None)
}

impl Outgoing {
    /// For a call that is not one message, or whose attempt to be `sent` at once came to nothing.
    #[inline(never)]
    fn begin_otherwise(
        mut self,
        sent: Option<Result<Option<RecvStream>, Status>>,
        span: Span,
    ) -> ResponseFuture {
        let sent = sent.unwrap_or_else(|| match self.request.message.as_single() {
            Some(_) => Ok(None),
            None => {
                let attachment = self.request.take_attachment();
                let body = std::mem::take(&mut self.request.message).with_attachment(attachment);
                self.upload = Some(Arc::new(Mutex::new(Some(body))));
                self.send(&span)
            }
        });
        let (sent, slow): (_, Option<Reply>) = match sent {
            Ok(Some(reader)) => (Some((self, reader)), None),
            Ok(None) => (None, Some(Box::pin(self.persist(None)))),
            Err(status) => {
                let status = self.turned_away(status).ran(false);
                (None, Some(Box::pin(std::future::ready(Err(status)))))
            }
        };
        ResponseFuture { sent, slow, span }
    }

    /// The same as [`send`], with the task of a request stream.
    fn send(&self, span: &Span) -> Result<Option<RecvStream>, Status> {
        let reader = send(&self.channel, &self.request)?;
        if let (Some(reader), Some(upload)) = (&reader, self.upload.clone()) {
            let upload = reader.sender().upload(move || lock(&upload).take());
            // With no runtime left, dropping it fails the call.
            let runtime = self.channel.runner.runtime();
            runtime.map(|it| it.spawn(upload.instrument(span.clone())));
        }
        Ok(reader)
    }

    #[inline(always)]
    fn poll_response(
        &self,
        reader: &mut RecvStream,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Response<Body>, Failure>> {
        match ready!(reader.poll_small_reply(cx)) {
            Some(reply) => Poll::Ready(Ok(Response::new(reply.into()))),
            None => {
                let Head { method, origin, .. } = &self.request.head;
                reader.poll_full_response(cx, method.is_server_streaming(), origin)
            }
        }
    }

    fn turned_away(&self, status: Status) -> Status {
        telemetry::call_turned_away(Side::Client, self.request.method(), status.code());
        status
    }

    /// Takes an unread stream back from the last attempt, whose task may yet come for it.
    /// Returns false if it has been polled.
    fn reclaim_stream(&mut self) -> bool {
        let Some(upload) = &mut self.upload else {
            return true;
        };
        let unread = lock(upload).take();
        let reclaimed = unread.is_some();
        *upload = Arc::new(Mutex::new(unread));
        reclaimed
    }

    async fn persist(mut self, failed: Option<Failure>) -> Result<Response<Body>, Status> {
        let outcome = self.keep_sending(failed).await;
        // If a destructor panics during a return, Rust leaks the returned value. A leaked response
        // would hold its attachment on the server for as long as the connection lasts.
        drop(self);
        outcome
    }

    /// Sends the request as often as is safe, after the failure of an attempt if there was one.
    async fn keep_sending(
        &mut self,
        mut failed: Option<Failure>,
    ) -> Result<Response<Body>, Status> {
        let policy = self.channel.policy;
        let mut retries = 0;
        let mut was_accepted = failed.is_some();
        let mut connect_by = Instant::now() + policy.connect_timeout;
        let head = &mut self.request.head;
        if Attachment::is_away(&head.attachment) {
            let bring = Attachment::bring_here(&mut head.attachment, false);
            let brought = until(head.deadline, "while its attachment arrived", bring).await;
            brought.map_err(|status| status.ran(false))?;
        }
        loop {
            if let Some(Failure { status, retry }) = failed.take() {
                let allowed = match retry {
                    Retry::Never => false,
                    // Only servers that keep refusing could make this go on for ever.
                    Retry::Safe => {
                        self.request.head.deadline.is_some() || Instant::now() < connect_by
                    }
                    Retry::IfIdempotent => {
                        self.request.method().is_idempotent() && retries < policy.max_retries
                    }
                };
                if !allowed || !self.reclaim_stream() {
                    let ran = status.may_have_run() || retries > 0;
                    return Err(status.ran(ran));
                }
                tracing::debug!(%status, "sending the call again");
                if retry == Retry::IfIdempotent {
                    retries += 1;
                    connect_by = Instant::now() + policy.connect_timeout;
                }
            }
            let sent = self
                .send_when_connected(&mut connect_by, was_accepted)
                .await;
            let mut reader = sent.map_err(|status| self.turned_away(status).ran(retries > 0))?;
            was_accepted = true;
            let sent_at = Instant::now();
            match poll_fn(|cx| self.poll_response(&mut reader, cx)).await {
                Ok(response) => return Ok(response),
                Err(failure) => failed = Some(failure),
            }
            // Time spent queued on a connection is not time spent without one.
            connect_by += sent_at.elapsed();
        }
    }

    /// A call that some connection has already accepted waits whatever the limit on waiting calls.
    async fn send_when_connected(
        &self,
        connect_by: &mut Instant,
        was_accepted: bool,
    ) -> Result<RecvStream, Status> {
        let Shared {
            picker,
            policy,
            runner,
        } = &*self.channel;
        let deadline = self.request.head.deadline;
        let mut place = None;
        loop {
            let started = self.channel.wake_up();
            started.map_err(|error| unavailable("not connected", Some(error)))?;
            let change = picker.next_news_for_calls();
            if let Some(reader) = self.send(&Span::current())? {
                return Ok(reader);
            }
            let hopeless = match policy.fail_fast {
                true => picker.failure(),
                false => picker.lasting_failure(),
            };
            if let Some(error) = hopeless {
                return Err(unavailable("not connected", Some(error)));
            }
            if !picker.is_supervised() {
                continue;
            }
            if place.is_none() {
                let limit = if was_accepted {
                    usize::MAX
                } else {
                    policy.max_waiting
                };
                place = Some(Place::take(&picker.waiting_calls, limit)?);
            }
            if deadline.is_none() && matches!(picker.state(), ChannelState::Suspended(_)) {
                // A suspension has its own limit.
                change.await;
                *connect_by = Instant::now() + policy.connect_timeout;
            } else if let Either::Right(_) = select(
                pin!(change),
                pin!(runner.sleep_until(deadline.unwrap_or(*connect_by))),
            )
            .await
            {
                let error = picker.last_error();
                return Err(match deadline {
                    None => unavailable(
                        &format!("no connection within {:?}", policy.connect_timeout),
                        error,
                    ),
                    Some(_) => {
                        let status = unavailable("the deadline passed with no connection", error);
                        status.with_code(crate::Code::DeadlineExceeded)
                    }
                });
            }
        }
    }
}

fn unavailable(what: &str, cause: Option<Error>) -> Status {
    match cause {
        Some(error) => Status::unavailable(format!("{what}: {error}")).caused_by(error),
        None => Status::unavailable(format!("{what}: the first attempt is still under way")),
    }
}

/// A place among the calls that wait for a connection.
struct Place<'a>(&'a AtomicUsize);

impl<'a> Place<'a> {
    fn take(waiting: &'a AtomicUsize, limit: usize) -> Result<Self, Status> {
        let (ahead, place) = (waiting.fetch_add(1, Relaxed), Self(waiting));
        (ahead < limit).then_some(place).ok_or_else(|| {
            Status::resource_exhausted(format!(
                "{ahead} calls already wait for a connection, and the max_waiting_calls limit is {limit}"
            ))
        })
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl fmt::Debug for ResponseFuture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
