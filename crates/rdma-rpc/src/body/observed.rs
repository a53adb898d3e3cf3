//! A stream whose end a layer is told of. It keeps the short cuts of the stream inside.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures::StreamExt;
use tracing::Span;

use super::{Body, Outlet, Part, Poured, Source};
use crate::Status;

type Observer = Box<dyn FnOnce(Result<(), &Status>) + Send>;

pub(super) struct Observed {
    body: Body,
    span: Span,
    observe: Option<Observer>,
}

impl Observed {
    pub(super) fn new(body: Body, span: Span, observe: Observer) -> Self {
        let observe = Some(observe);
        Self {
            body,
            span,
            observe,
        }
    }

    fn within_span<T>(&mut self, poll: impl FnOnce(&mut Body) -> T) -> T {
        self.span.in_scope(|| poll(&mut self.body))
    }

    fn on_item(&mut self, item: Option<&Result<Part, Status>>) {
        let outcome = match item {
            Some(Ok(_)) => return,
            Some(Err(status)) => Err(status),
            None => Ok(()),
        };
        if let Some(observe) = self.observe.take() {
            observe(outcome);
        }
    }
}

impl Source for Observed {
    fn poll_part(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Part, Status>>> {
        let item = ready!(self.within_span(|body| body.poll_next_unpin(cx)));
        self.on_item(item.as_ref());
        Poll::Ready(item)
    }

    fn pour(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        limit: usize,
        outlet: Outlet<'_>,
    ) -> Poll<Poured> {
        let poured = ready!(self.within_span(|body| body.pour(cx, limit, outlet)));
        if let Poured::Other(item) = &poured {
            self.on_item(item.as_ref());
        }
        Poll::Ready(poured)
    }

    fn poll_plain(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        self.body.poll_plain(cx)
    }
}

impl Drop for Observed {
    fn drop(&mut self) {
        if let Some(observe) = self.observe.take() {
            observe(Err(&Status::cancelled(
                "the stream was dropped before its end",
            )));
        }
    }
}
