//! Handing one connection's calls to the service.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use futures::future::BoxFuture;
use tracing::Instrument;

use super::{call::Handler, routes::boxed};
use crate::{
    RpcService, Status,
    conn::{Connection, Dispatch, is_single_threaded},
    proto::IncomingCall,
    user_code,
    wire::frame::Verdict,
};

pub(super) struct Dispatcher<S> {
    service: S,
    connection: Arc<Connection>,
    /// The service has been asked for readiness, and not called since.
    waiting: bool,
    failures_seen: u64,
    single_threaded: bool,
    /// How many calls, at the front of the queue, wait for room for their replies.
    held_up: usize,
    room: Option<BoxFuture<'static, Result<(), Status>>>,
}

impl<S: RpcService + Clone> Dispatcher<S> {
    pub(super) fn new(service: S, connection: Arc<Connection>) -> Self {
        Self {
            service,
            connection,
            waiting: false,
            failures_seen: 0,
            single_threaded: is_single_threaded(),
            held_up: 0,
            room: None,
        }
    }

    /// Lets go of whatever `poll_ready` has reserved, and of a service that has failed.
    fn renew_service(&mut self) {
        // If it cannot be cloned, the old one is all there is.
        let _ = user_code::run("a layer", || self.service = self.service.clone());
        self.waiting = false;
    }

    /// Whether there is a call that may start. It is then the first of those that are not held up.
    #[inline]
    fn has_next(&mut self, cx: &mut Context<'_>, calls: &mut VecDeque<IncomingCall>) -> bool {
        if self.connection.replies().is_some_and(|it| it.is_full()) {
            return self.has_next_while_full(cx, calls);
        }
        (self.held_up, self.room) = (0, None);
        !calls.is_empty()
    }

    #[cold]
    fn has_next_while_full(
        &mut self,
        cx: &mut Context<'_>,
        calls: &mut VecDeque<IncomingCall>,
    ) -> bool {
        let Some(share) = self.connection.replies().cloned() else {
            return !calls.is_empty();
        };
        let is_large = |call: &&IncomingCall| share.is_large(Some(&call.method));
        self.held_up += calls.range(self.held_up..).take_while(is_large).count();
        if self.held_up == 0 {
            self.room = None;
        } else if let Poll::Ready(outcome) = (self.room)
            .get_or_insert_with(|| {
                Box::pin(async move { share.wait_while(|| share.is_full()).await })
            })
            .as_mut()
            .poll(cx)
        {
            let held_up = std::mem::take(&mut self.held_up);
            self.room = None;
            if let Err(status) = outcome {
                for call in calls.drain(..held_up) {
                    self.connection
                        .refuse(call, status.clone(), Verdict::Refused);
                }
            }
        }
        calls.len() > self.held_up
    }

    #[inline]
    fn take_next(&self, calls: &mut VecDeque<IncomingCall>) -> Option<IncomingCall> {
        match self.held_up {
            0 => calls.pop_front(),
            index => calls.remove(index),
        }
    }

    /// Starts the next call, if the service is ready for it. Returns how many tasks that took.
    #[inline]
    fn poll_start(
        &mut self,
        cx: &mut Context<'_>,
        calls: &mut VecDeque<IncomingCall>,
    ) -> Poll<Result<usize, Status>> {
        self.waiting = true;
        std::task::ready!(self.service.poll_ready(cx)).map_err(Status::from_error)?;
        self.waiting = false;
        let Some(call) = self.take_next(calls) else {
            return Poll::Ready(Ok(0));
        };
        let (request, mut sender) = self.connection.accept(call);
        let span = tracing::debug_span!("call", method = %request.method());
        let entered = span.enter();
        let future = self.service.call(request);
        if !self.single_threaded {
            drop(entered);
            self.connection.on_handler_spawned();
            tokio::spawn(Handler::new(future, sender, span, true));
            return Poll::Ready(Ok(1));
        }
        // With one thread a task gains nothing for a handler that never waits. One that does is
        // polled again by its task, with a real waker.
        let mut future = boxed(future);
        match future
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
        {
            Poll::Ready(outcome) => match sender.respond(outcome) {
                Some(response) => {
                    self.connection.on_handler_spawned();
                    let stream = async move {
                        sender.on_handler_started();
                        sender.stream(response).await;
                    };
                    tokio::spawn(stream.instrument(span.clone()));
                }
                None => return Poll::Ready(Ok(0)),
            },
            Poll::Pending => drop(tokio::spawn(Handler::new(
                future,
                sender,
                span.clone(),
                false,
            ))),
        }
        Poll::Ready(Ok(1))
    }
}

impl<S: RpcService + Clone> Dispatch for Dispatcher<S> {
    fn dispatch(
        &mut self,
        cx: &mut Context<'_>,
        calls: &mut VecDeque<IncomingCall>,
        draining: bool,
        failures: u64,
    ) -> usize {
        if draining || std::mem::replace(&mut self.failures_seen, failures) != failures {
            self.held_up = 0;
            for call in std::mem::take(calls) {
                if draining || self.connection.is_over(&call) {
                    let verdict = if draining {
                        Verdict::Draining
                    } else {
                        Verdict::Refused
                    };
                    let status = Status::unavailable("the server is shutting down");
                    self.connection.refuse(call, status, verdict);
                } else {
                    calls.push_back(call);
                }
            }
        }
        let mut started = 0;
        while self.has_next(cx, calls) && self.connection.may_spawn_handler() {
            // A panic fails one call, whose sender is dropped, and not the connection.
            let outcome = user_code::run("a layer or a handler", || self.poll_start(cx, calls));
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
                && let Some(call) = self.take_next(calls)
            {
                self.connection.refuse(call, failure, Verdict::Refused);
            }
            self.renew_service();
        }
        if self.waiting {
            self.renew_service();
        }
        started
    }
}
