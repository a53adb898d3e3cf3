//! Handing one connection's calls to the service, and running their handlers.

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use futures::future::BoxFuture;
use pin_project_lite::pin_project;
use tower::BoxError;
use tracing::{Instrument, Span};

use super::routes::boxed;
use crate::{
    Body, Response, RpcService, Status,
    session::{Arrival, Dispatch, Session, Writer, is_single_threaded},
    wire::frame::Verdict,
};

pub(super) struct Dispatcher<S> {
    service: S,
    session: Arc<Session>,
    /// The service has been asked for readiness, and not called since.
    waiting: bool,
    aborts_seen: u64,
    single_threaded: bool,
}

impl<S: RpcService + Clone> Dispatcher<S> {
    pub(super) fn new(service: S, session: Arc<Session>) -> Self {
        Self {
            service,
            session,
            waiting: false,
            aborts_seen: 0,
            single_threaded: is_single_threaded(),
        }
    }

    /// Lets go of whatever `poll_ready` has reserved, and of a service that has failed.
    fn renew_service(&mut self) {
        self.service = self.service.clone();
        self.waiting = false;
    }

    /// Starts the first call, if the service is ready for it. Returns how many tasks that took.
    #[inline]
    fn poll_start(
        &mut self,
        cx: &mut Context<'_>,
        arrivals: &mut VecDeque<Arrival>,
    ) -> Poll<Result<usize, Status>> {
        self.waiting = true;
        std::task::ready!(self.service.poll_ready(cx)).map_err(Status::from_error)?;
        self.waiting = false;
        let Some(arrival) = arrivals.pop_front() else {
            return Poll::Ready(Ok(0));
        };
        let (request, mut writer) = arrival.open(&self.session);
        let span = tracing::debug_span!("call", method = %request.method());
        let entered = span.enter();
        let future = self.service.call(request);
        if !self.single_threaded {
            drop(entered);
            tokio::spawn(Handler::new(future, writer, span));
            return Poll::Ready(Ok(1));
        }
        // With one thread a task gains nothing for a handler that never waits. One that does is
        // polled again by its task, with a real waker.
        let mut future = boxed(future);
        match future
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
        {
            Poll::Ready(outcome) => match writer.respond(outcome) {
                Some(response) => drop(tokio::spawn(
                    writer.stream(response).instrument(span.clone()),
                )),
                None => return Poll::Ready(Ok(0)),
            },
            Poll::Pending => drop(tokio::spawn(Handler::new(future, writer, span.clone()))),
        }
        Poll::Ready(Ok(1))
    }
}

impl<S: RpcService + Clone> Dispatch for Dispatcher<S> {
    fn dispatch(
        &mut self,
        cx: &mut Context<'_>,
        arrivals: &mut VecDeque<Arrival>,
        draining: bool,
        aborts: u64,
    ) -> usize {
        if draining || std::mem::replace(&mut self.aborts_seen, aborts) != aborts {
            for arrival in std::mem::take(arrivals) {
                if draining || arrival.is_over(&self.session) {
                    let verdict = if draining {
                        Verdict::Draining
                    } else {
                        Verdict::Refused
                    };
                    let status = Status::unavailable("the server is shutting down");
                    arrival.refuse(&self.session, status, verdict);
                } else {
                    arrivals.push_back(arrival);
                }
            }
        }
        let mut started = 0;
        while !arrivals.is_empty() {
            // A panic fails one call, whose writer is dropped, and not the connection.
            let outcome = catch_unwind(AssertUnwindSafe(|| self.poll_start(cx, arrivals)));
            let failure = match outcome {
                Ok(Poll::Pending) => return started,
                Ok(Poll::Ready(Ok(tasks))) => {
                    started += tasks;
                    continue;
                }
                Ok(Poll::Ready(Err(status))) => status,
                Err(_) => Status::internal("a layer panicked"),
            };
            if self.waiting
                && let Some(arrival) = arrivals.pop_front()
            {
                arrival.refuse(&self.session, failure, Verdict::Refused);
            }
            self.renew_service();
        }
        if self.waiting {
            self.renew_service();
        }
        started
    }
}

pin_project! {
    /// The task of one call. The writer is dropped last: a call counts until its handler is gone.
    struct Handler<F> {
        #[pin]
        future: Option<F>,
        stream: Option<BoxFuture<'static, ()>>,
        writer: Option<Writer>,
        span: Span,
    }
}

impl<F> Handler<F> {
    fn new(future: F, writer: Writer, span: Span) -> Self {
        Self {
            future: Some(future),
            stream: None,
            writer: Some(writer),
            span,
        }
    }
}

impl<F, E> Future for Handler<F>
where
    F: Future<Output = Result<Response<Body>, E>>,
    E: Into<BoxError>,
{
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let mut this = self.project();
        let _entered = this.span.enter();
        if let (Some(future), Some(writer)) = (this.future.as_mut().as_pin_mut(), &mut *this.writer)
        {
            let Poll::Ready(outcome) = future.poll(cx) else {
                std::task::ready!(writer.poll_over(cx));
                this.future.set(None);
                writer.abandon();
                return Poll::Ready(());
            };
            this.future.set(None);
            if let Some(response) = writer.respond(outcome.map_err(Status::from_error))
                && let Some(writer) = this.writer.take()
            {
                *this.stream = Some(Box::pin(writer.stream(response)));
            }
        }
        this.stream
            .as_mut()
            .map_or(Poll::Ready(()), |stream| stream.as_mut().poll(cx))
    }
}
