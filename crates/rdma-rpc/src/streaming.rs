//! Typed streams of messages.

use std::{
    fmt,
    future::poll_fn,
    marker::PhantomData,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures::{Stream, StreamExt};

use crate::{
    Attached, Body, Request, Status,
    body::{Part, Payload},
    metadata::MetadataMap,
};

/// The messages that the peer sends on one call.
///
/// It ends with `None` only if the peer finished cleanly; a cancelled call, a lost connection and
/// a handler's panic each give an error first. Cancelling a read loses nothing. A client that
/// drops it cancels the call.
pub struct Streaming<T> {
    body: Body,
    trailers: MetadataMap,
    failure: Option<Status>,
    message: PhantomData<fn() -> T>,
}

impl<T: prost::Message + Default> Streaming<T> {
    pub(crate) fn new(body: Body) -> Self {
        Self {
            body,
            trailers: MetadataMap::new(),
            failure: None,
            message: PhantomData,
        }
    }

    pub(crate) fn with_trailers(mut self, trailers: MetadataMap) -> Self {
        self.trailers = trailers;
        self
    }

    /// A stream of these items, for calling a handler in a test.
    pub fn from_stream(messages: impl MessageStream<T>) -> Self {
        Self::new(messages.into_body())
    }

    /// The next message. If it has an attachment, that is refused.
    ///
    /// After an error, this keeps returning the error.
    pub async fn message(&mut self) -> Result<Option<T>, Status> {
        let attached = self.message_with_attachment().await?;
        Ok(attached.map(|attached| attached.message))
    }

    /// The next message, with its attachment.
    ///
    /// A sender waits while 16 of a call's large attachments are neither received nor dropped.
    pub async fn message_with_attachment(&mut self) -> Result<Option<Attached<T>>, Status> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        poll_fn(|cx| self.poll_attached(cx)).await.transpose()
    }

    /// Reads to the end, discarding messages, and returns the trailers if there are any.
    pub async fn trailers(&mut self) -> Result<Option<MetadataMap>, Status> {
        while self.message().await?.is_some() {}
        Ok(Some(self.trailers.clone()).filter(|trailers| !trailers.is_empty()))
    }

    fn poll_attached(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Attached<T>, Status>>> {
        let item = loop {
            match ready!(self.body.poll_next_unpin(cx)) {
                None => return Poll::Ready(None),
                Some(Ok(Part::Trailers(trailers))) => self.trailers.merge(trailers),
                Some(Err(status)) => break Err(status),
                Some(Ok(Part::Message(payload, attachment))) => {
                    let message = decode(payload.into_bytes());
                    break message.map(|message| Attached {
                        message,
                        attachment,
                    });
                }
            }
        };
        if let Err(status) = &item {
            self.failure = Some(status.clone());
            self.body = Body::empty();
        }
        Poll::Ready(Some(item))
    }
}

#[inline]
pub(crate) fn decode<T: prost::Message + Default>(bytes: Bytes) -> Result<T, Status> {
    T::decode(bytes).map_err(|error| {
        let name = std::any::type_name::<T>();
        Status::internal(format!("the message is not a valid {name}: {error}"))
    })
}

impl<T: prost::Message + Default> Stream for Streaming<T> {
    type Item = Result<T, Status>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.poll_attached(cx).map_ok(|attached| attached.message)
    }
}

impl<T> fmt::Debug for Streaming<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Streaming").finish_non_exhaustive()
    }
}

/// What a stream of `T` to be sent may yield: `T`, [`Attached<T>`], or a `Result` of either.
/// An error fails the call.
pub trait StreamItem<T> {
    /// The most general form.
    fn into_result(self) -> Result<Attached<T>, Status>;
}

impl<T> StreamItem<T> for T {
    fn into_result(self) -> Result<Attached<T>, Status> {
        Ok(self.into())
    }
}

impl<T> StreamItem<T> for Attached<T> {
    fn into_result(self) -> Result<Self, Status> {
        Ok(self)
    }
}

impl<T> StreamItem<T> for Result<T, Status> {
    fn into_result(self) -> Result<Attached<T>, Status> {
        self.map(Attached::from)
    }
}

impl<T> StreamItem<T> for Result<Attached<T>, Status> {
    fn into_result(self) -> Self {
        self
    }
}

/// Any `Stream + Send + 'static` of [`StreamItem<T>`].
pub trait MessageStream<T>: Send + 'static {
    /// Erases the type.
    fn into_body(self) -> Body;
}

impl<T, S> MessageStream<T> for S
where
    T: prost::Message + 'static,
    S: Stream<Item: StreamItem<T>> + Send + 'static,
{
    fn into_body(self) -> Body {
        Body::from_stream(self.map(|item| {
            let item = item.into_result()?;
            Ok(Part::Message(
                Payload::from_message(item.message),
                item.attachment,
            ))
        }))
    }
}

/// A [`MessageStream<T>`], or a [`Request`] of one.
pub trait IntoStreamingRequest<T> {
    /// Wraps a bare stream, and erases its type.
    fn into_streaming_request(self) -> Request<Body>;
}

impl<T, S> IntoStreamingRequest<T> for S
where
    T: prost::Message + 'static,
    S: Stream<Item: StreamItem<T>> + Send + 'static,
{
    fn into_streaming_request(self) -> Request<Body> {
        Request::new(self.into_body())
    }
}

impl<T, S: MessageStream<T>> IntoStreamingRequest<T> for Request<S> {
    fn into_streaming_request(self) -> Request<Body> {
        self.map(S::into_body)
    }
}
