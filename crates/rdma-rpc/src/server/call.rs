//! The task of one call: its handler, and then its response stream.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures::future::BoxFuture;
use pin_project_lite::pin_project;
use tower::BoxError;
use tracing::Span;

use crate::{Body, Response, Status, conn::SendStream};

pin_project! {
    /// The sender is dropped last: a call counts until its handler is gone.
    pub(super) struct Handler<F> {
        #[pin]
        future: Option<F>,
        stream: Option<BoxFuture<'static, ()>>,
        sender: Option<SendStream>,
        span: Span,
        // The dispatcher counts it until its first poll.
        is_starting: bool,
    }
}

impl<F> Handler<F> {
    pub(super) fn new(future: F, sender: SendStream, span: Span, is_starting: bool) -> Self {
        Self {
            future: Some(future),
            stream: None,
            sender: Some(sender),
            span,
            is_starting,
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
        if let (Some(future), Some(sender)) = (this.future.as_mut().as_pin_mut(), &mut *this.sender)
        {
            if std::mem::take(this.is_starting) {
                sender.on_handler_started();
            }
            let Poll::Ready(outcome) = future.poll(cx) else {
                std::task::ready!(sender.poll_over(cx));
                this.future.set(None);
                sender.abandon();
                return Poll::Ready(());
            };
            this.future.set(None);
            if let Some(response) = sender.respond(outcome.map_err(Status::from_error))
                && let Some(sender) = this.sender.take()
            {
                *this.stream = Some(Box::pin(sender.stream(response)));
            }
        }
        this.stream
            .as_mut()
            .map_or(Poll::Ready(()), |stream| stream.as_mut().poll(cx))
    }
}
