//! The stream behind a body.

use std::{
    marker::PhantomData,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures::Stream;
use pin_project_lite::pin_project;

use super::{Part, Payload, scratch::Scratch};
use crate::{Status, StreamItem};

/// Takes an encoded message, and says whether it wants another.
pub(crate) type Outlet<'a> = &'a mut dyn FnMut(&[u8]) -> bool;

pub(crate) enum Poured {
    /// The outlet wants no more for now.
    Enough,
    /// What the stream gave that is not for the outlet.
    Other(Option<Result<Part, Status>>),
}

/// A stream of parts, with a short cut at either end for small messages that have no attachment. Each
/// saves boxing the message and wrapping it in a [`Part`].
pub(crate) trait Source: Send {
    fn poll_part(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Part, Status>>>;

    /// Gives `outlet` the messages of up to `limit` bytes that are ready.
    fn pour(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        _limit: usize,
        _outlet: Outlet<'_>,
    ) -> Poll<Poured> {
        self.poll_part(cx).map(Poured::Other)
    }

    /// The next part if it is such a message, or `None` if [`poll_part`](Self::poll_part) has to say.
    fn poll_plain(self: Pin<&mut Self>, _cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        Poll::Ready(None)
    }
}

pin_project! {
    pub(super) struct Parts<S> {
        #[pin]
        pub(super) parts: S,
    }
}

impl<S: Stream<Item = Result<Part, Status>> + Send> Source for Parts<S> {
    fn poll_part(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<S::Item>> {
        self.project().parts.poll_next(cx)
    }
}

pin_project! {
    /// A user's stream of protobuf messages.
    pub(crate) struct Messages<S, T> {
        #[pin]
        items: S,
        message: PhantomData<fn() -> T>,
    }
}

impl<S, T> Messages<S, T> {
    pub(crate) fn new(items: S) -> Self {
        let message = PhantomData;
        Self { items, message }
    }
}

impl<S, T> Source for Messages<S, T>
where
    S: Stream<Item: StreamItem<T>> + Send,
    T: prost::Message + 'static,
{
    fn poll_part(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Part, Status>>> {
        let item = ready!(self.project().items.poll_next(cx)).map(StreamItem::into_result);
        let part = |it: crate::Attached<T>| {
            Part::Message(Payload::from_message(it.message), it.attachment)
        };
        Poll::Ready(item.map(|item| item.map(part)))
    }

    fn pour(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        limit: usize,
        outlet: Outlet<'_>,
    ) -> Poll<Poured> {
        let (mut items, mut scratch) = (self.project().items, Scratch::take(limit));
        let other = loop {
            let item = match ready!(items.as_mut().poll_next(cx)).map(StreamItem::into_result) {
                Some(Ok(item)) => item,
                Some(Err(status)) => break Some(Err(status)),
                None => break None,
            };
            let len = item.message.encoded_len();
            if len > limit || item.attachment.is_some() {
                break Some(Ok(Part::Message(
                    Payload::with_len(item.message, len),
                    item.attachment,
                )));
            }
            match scratch.encode(&item.message, len).map(&mut *outlet) {
                Ok(true) => {}
                Ok(false) => return Poll::Ready(Poured::Enough),
                Err(status) => break Some(Err(status)),
            }
        };
        Poll::Ready(Poured::Other(other))
    }
}
