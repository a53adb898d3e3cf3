//! The task of a call that is slow or has to wait: its handler, and then its response stream.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Instant,
};

use futures::future::BoxFuture;
use tracing::Span;

use super::{SendStream, pace::SLOW};
use crate::{
    Status,
    admission::{Claim, Held, Need},
    codegen::Reply,
};

/// The sender is dropped last: a call counts until its handler is gone.
pub(super) struct Handler {
    future: Option<Reply>,
    stream: Option<BoxFuture<'static, ()>>,
    sender: Option<SendStream>,
    span: Span,
    /// Its method's number, until its future's first poll if that is in the task. The queue counts it until the task runs.
    starting: Option<u16>,
    /// Its wait for room, if the budget has filled between its dispatch and its first poll.
    room: Option<Held>,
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
            room: None,
        }
    }

    /// The dispatcher found room, but many tasks may have been started on that before any reply was counted.
    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        let Some(sender) = &self.sender else {
            return Poll::Ready(Ok(()));
        };
        let connection = sender.connection();
        while let Some(account) = connection.replies().filter(|it| it.may_be_full()) {
            let claim = Claim::new(sender.key, connection.method_of(sender.key), 0, Need::Start);
            if account.first_with_room([claim]).is_some() {
                break;
            }
            ready!(
                self.room
                    .get_or_insert_with(|| account.claim(claim))
                    .poll_granted(cx)
            )?;
            self.room = None;
        }
        self.room = None;
        Poll::Ready(Ok(()))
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
        let (Some(method_number), Some(sender)) = (self.starting, &self.sender) else {
            return self.poll_call(cx, None);
        };
        let connection = sender.connection().clone();
        if self.room.is_none() {
            connection.with(|state| state.queue.on_started().then(|| state.ask_for_turn()));
        }
        let room = self.poll_room(cx);
        match (room, &self.sender) {
            (Poll::Ready(Ok(())), _) | (_, None) => {}
            (Poll::Ready(Err(status)), _) => {
                self.future = Some(Box::pin(std::future::ready(Err(status))))
            }
            (Poll::Pending, Some(sender)) => {
                ready!(sender.poll_over(cx));
                self.future = Some(Box::pin(std::future::pending()));
            }
        }
        (self.starting, self.room) = (None, None);
        let began = Instant::now();
        let polled = self.poll_call(cx, Some(began));
        let time = began.elapsed();
        connection.with(|state| state.queue.on_timed(method_number, time));
        polled
    }
}
