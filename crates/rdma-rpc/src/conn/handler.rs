//! The task of a call that is slow or has to wait: its handler, and then its response stream.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Instant,
};

use futures::future::BoxFuture;
use tracing::Span;

use super::{SendStream, pace::SLOW};
use crate::codegen::Reply;

/// The sender is dropped last: a call counts until its handler is gone.
pub(super) struct Handler {
    future: Option<Reply>,
    stream: Option<BoxFuture<'static, ()>>,
    sender: Option<SendStream>,
    span: Span,
    /// Its method's number, until its first poll if that is in the task. The queue counts it till then.
    starting: Option<u16>,
}

impl Handler {
    pub(super) fn new(
        future: Reply,
        sender: SendStream,
        span: Span,
        starting: Option<u16>,
    ) -> Self {
        Self {
            future: Some(future),
            stream: None,
            sender: Some(sender),
            span,
            starting,
        }
    }

    fn poll_call(&mut self, cx: &mut Context<'_>, began: Option<Instant>) -> Poll<()> {
        let _entered = self.span.enter();
        if let (Some(future), Some(sender)) = (&mut self.future, &mut self.sender) {
            let Poll::Ready(outcome) = future.as_mut().poll(cx) else {
                ready!(sender.poll_over(cx));
                self.future = None;
                sender.abandon();
                return Poll::Ready(());
            };
            self.future = None;
            // The reactor's task may be queued behind more such handlers.
            sender.posts_at_once = began.is_some_and(|it| it.elapsed() > SLOW);
            if let Some(response) = sender.respond(outcome)
                && let Some(sender) = self.sender.take()
            {
                self.stream = Some(Box::pin(sender.stream(response)));
            }
        }
        let stream = self.stream.as_mut();
        stream.map_or(Poll::Ready(()), |stream| stream.as_mut().poll(cx))
    }
}

impl Future for Handler {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let (Some(method_number), Some(sender)) = (self.starting.take(), &self.sender) else {
            return self.poll_call(cx, None);
        };
        let connection = sender.connection().clone();
        connection.with(|state| state.queue.on_started().then(|| state.ask_for_turn()));
        let began = Instant::now();
        let polled = self.poll_call(cx, Some(began));
        let time = began.elapsed();
        connection.with(|state| state.queue.on_timed(method_number, time));
        polled
    }
}
