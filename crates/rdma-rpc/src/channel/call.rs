//! One call through a channel: finding a connection, and finding another when that is safe.

use std::{
    fmt,
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use futures::future::OptionFuture;
use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::{Shared, attempt::Attempt, picker::Prospect};
use crate::{
    Address, Attachment, Body, Error, ErrorKind, Request, Response, Status,
    codegen::Reply,
    conn::{Connection, RecvStream},
    destination::Named,
    proto::{Failure, Retry, Side},
    raw::Unwanted,
    request::{Head, until},
    sync::lock,
    telemetry,
};

/// The response to a call on a [`Channel`](super::Channel). Dropping it cancels the call.
#[must_use = "dropping this cancels the call"]
pub struct ResponseFuture {
    /// While the first attempt, which found a connection at once, is under way.
    sent: Option<(Outgoing, Attempt)>,
    /// After that, until it is done.
    slow: Option<Reply>,
    span: Span,
}

/// A request, kept until its response begins so that it can be sent again.
pub(super) struct Outgoing {
    pub(super) channel: Arc<Shared>,
    pub(super) request: Request<Body>,
    /// A request stream, until some connection begins to read it.
    upload: Option<Arc<Mutex<Option<Body>>>>,
}

/// How far a call has come.
enum Progress {
    Unsent,
    Sent(Attempt),
    Failed(Failure),
}

impl ResponseFuture {
    #[inline(always)]
    pub(super) fn new(channel: &Arc<Shared>, request: Request<Body>) -> Self {
        let span = tracing::debug_span!("call", method = %request.method());
        let is_plain = request.message.as_single().is_some()
            && !Attachment::is_away(request.head.attachment())
            && channel.hedging_of(&request.head).is_none();
        let sent = is_plain.then(|| send(channel, &request));
        let outgoing = Outgoing {
            channel: channel.clone(),
            request,
            upload: None,
        };
        let Some(Ok(Some(attempt))) = sent else {
            return outgoing.begin_otherwise(sent, span);
        };
        Self {
            sent: Some((outgoing, attempt)),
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
        Self::of(Box::pin(outgoing.persist(Progress::Failed(failure))))
    }

    #[cold]
    fn persist(&mut self, failure: Failure) {
        let outgoing = self.sent.take().map(|(outgoing, _)| outgoing);
        self.slow = outgoing.map(|it| Box::pin(it.persist(Progress::Failed(failure))) as _);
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
        if let Some((outgoing, attempt)) = &mut this.sent {
            match ready!(outgoing.poll_response(attempt, cx)) {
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
#[inline(always)]
fn send(channel: &Shared, request: &Request<Body>) -> Result<Option<Attempt>, Status> {
    send_by(channel, request, || channel.picker.pick(request.route()))
}

fn send_by(
    channel: &Shared,
    request: &Request<Body>,
    pick: impl Fn() -> Option<Arc<Connection>>,
) -> Result<Option<Attempt>, Status> {
    while let Some(connection) = pick() {
        match RecvStream::start(connection, request)? {
            Ok(reader) => {
                let is_timed = request.message.as_single().is_some();
                return Ok(Some(Attempt::new(reader, channel.policy.ejects, is_timed)));
            }
            Err(connection) => channel.picker.discard(&connection),
        }
    }
    Ok(None)
}

impl Outgoing {
    /// For a call that is not one message or may be hedged, or whose attempt to be `sent` at once came to nothing.
    #[inline(never)]
    fn begin_otherwise(
        mut self,
        sent: Option<Result<Option<Attempt>, Status>>,
        span: Span,
    ) -> ResponseFuture {
        let sent = sent.unwrap_or_else(|| match self.request.message.as_single() {
            Some(_) if self.hedging().is_some() => {
                // A server that has stalled could keep a destination from the winner for up to a second.
                self.request.head.extensions.remove::<Named>();
                self.send(&span)
            }
            Some(_) => Ok(None),
            None if self.request.extensions().get::<Unwanted>().is_some() => Err(
                Status::cancelled("the call was given up in the client's layers"),
            ),
            None => {
                let attachment = self.request.take_attachment();
                let body = std::mem::take(&mut self.request.message).with_attachment(attachment);
                self.upload = Some(Arc::new(Mutex::new(Some(body))));
                self.send(&span)
            }
        });
        let (sent, slow): (_, Option<Reply>) = match sent {
            Ok(Some(attempt)) if self.hedging().is_none() => (Some((self, attempt)), None),
            Ok(sent) => {
                let progress = sent.map_or(Progress::Unsent, Progress::Sent);
                (None, Some(Box::pin(self.persist(progress))))
            }
            Err(status) => {
                let status = self.turned_away(status).ran(false);
                (None, Some(Box::pin(std::future::ready(Err(status)))))
            }
        };
        ResponseFuture { sent, slow, span }
    }

    fn hedging(&self) -> Option<&super::Hedging> {
        (self.channel.hedging_of(&self.request.head)).filter(|_| self.upload.is_none())
    }

    /// The same as [`send`], with the task of a request stream.
    fn send(&self, span: &Span) -> Result<Option<Attempt>, Status> {
        let attempt = send(&self.channel, &self.request)?;
        if let (Some(attempt), Some(upload)) = (&attempt, self.upload.clone()) {
            let upload = attempt.reader.sender().upload(move || lock(&upload).take());
            // With no runtime left, dropping it fails the call.
            let runtime = self.channel.runner.runtime();
            runtime.map(|it| it.spawn(upload.instrument(span.clone())));
        }
        Ok(attempt)
    }

    /// Starts a hedge, if another server than `avoided` can take it now.
    pub(super) fn send_elsewhere(&self, avoided: &Address) -> Option<Attempt> {
        let pick = || {
            self.channel
                .picker
                .pick_other(self.request.route(), avoided)
        };
        send_by(&self.channel, &self.request, pick).ok()?
    }

    #[inline(always)]
    pub(super) fn poll_response(
        &self,
        attempt: &mut Attempt,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Response<Body>, Failure>> {
        let picker = &self.channel.picker;
        match ready!(attempt.poll_small_reply(cx, picker)) {
            Some((reply, connection)) => Poll::Ready(Ok(Response::over(reply.into(), connection))),
            None => {
                let Head { method, origin, .. } = &self.request.head;
                attempt.poll_full_response(cx, picker, method.replies(), origin)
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

    async fn persist(mut self, progress: Progress) -> Result<Response<Body>, Status> {
        let outcome = self.keep_sending(progress).await;
        // If a destructor panics during a return, Rust leaks the returned value. A leaked response
        // would hold its attachment on the server for as long as the connection lasts.
        drop(self);
        outcome
    }

    /// Sends the request as often as is safe.
    async fn keep_sending(&mut self, mut progress: Progress) -> Result<Response<Body>, Status> {
        let policy = self.channel.policy;
        let mut retries = 0;
        let mut was_accepted = !matches!(progress, Progress::Unsent);
        let mut connect_by = Instant::now() + policy.connect_timeout;
        let head = &mut self.request.head;
        if Attachment::is_away(head.attachment()) {
            let deadline = head.deadline;
            let bring = Attachment::bring_here(head.attachment_mut(), false);
            let brought = until(deadline, "while its attachment arrived", bring).await;
            brought.map_err(|status| status.ran(false))?;
        }
        loop {
            let mut sent = None;
            if let Progress::Sent(attempt) = progress {
                sent = Some(attempt);
            } else if let Progress::Failed(Failure { status, retry }) = progress {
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
            let mut attempt = match sent {
                Some(attempt) => attempt,
                // Boxed, since every hedged call has this future, and few of them wait.
                None => (Box::pin(self.send_when_connected(&mut connect_by, was_accepted)).await)
                    .map_err(|status| self.turned_away(status).ran(retries > 0))?,
            };
            was_accepted = true;
            let sent_at = Instant::now();
            let outcome = match self.hedging() {
                Some(hedging) => hedging.race(self, attempt).await,
                None => poll_fn(|cx| self.poll_response(&mut attempt, cx)).await,
            };
            match outcome {
                Ok(response) => return Ok(response),
                Err(failure) => progress = Progress::Failed(failure),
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
    ) -> Result<Attempt, Status> {
        let Shared {
            picker,
            policy,
            runner,
            ..
        } = &*self.channel;
        let (deadline, route) = (self.request.head.deadline, self.request.route());
        let mut place = None;
        loop {
            let started = self.channel.wake_up();
            started.map_err(|error| unavailable("not connected", Some(error)))?;
            let (general, own) = (
                picker.next_news_for_calls(),
                route.map(|it| picker.next_news_for(it)),
            );
            let change = async {
                tokio::select! { biased; () = general => {}, Some(()) = OptionFuture::from(own) => {} }
            };
            if let Some(attempt) = self.send(&Span::current())? {
                return Ok(attempt);
            }
            let prospect = picker.prospect(route, policy.fail_fast)?;
            if prospect.is_hopeless {
                return Err(prospect.into_status("not connected"));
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
            if deadline.is_none() && prospect.is_suspended {
                // A suspension has its own limit.
                change.await;
                *connect_by = Instant::now() + policy.connect_timeout;
                continue;
            }
            tokio::select! {
                biased;
                () = change => continue,
                () = runner.sleep_until(deadline.unwrap_or(*connect_by)) => {}
            }
            let prospect = picker.prospect(route, policy.fail_fast)?;
            return Err(match deadline {
                None => prospect.into_status(&format!(
                    "no connection within {:?}",
                    policy.connect_timeout
                )),
                Some(_) => (prospect.into_status("the deadline passed with no connection"))
                    .with_code(crate::Code::DeadlineExceeded),
            });
        }
    }
}

impl Prospect {
    fn into_status(self, what: &str) -> Status {
        unavailable(what, self.cause).at_server(self.server.as_ref())
    }
}

fn unavailable(what: &str, cause: Option<Error>) -> Status {
    let error = cause.unwrap_or_else(|| {
        Error::new(
            ErrorKind::Disconnected,
            "the first attempt is still under way",
        )
    });
    Status::unavailable(format!("{what}: {error}")).caused_by(error)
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
