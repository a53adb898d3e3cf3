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
    Attached, Attachment, Body, Request, Status,
    body::{Messages, Part, Payload},
    metadata::MetadataMap,
};

/// The messages that the peer sends on one call.
///
/// It ends with `None` only if the peer finished cleanly; a cancelled call, a lost connection and
/// a handler's panic each give an error first. Cancelling a read loses nothing. A client that
/// drops it cancels the call.
///
/// [`message`](Self::message), and this as a [`Stream`], give messages alone, so an attachment is
/// an error there. Read a stream that has any with
/// [`message_with_attachment`](Self::message_with_attachment) or
/// [`with_attachments`](Self::with_attachments).
pub struct Streaming<T> {
    body: Body,
    trailers: MetadataMap,
    failure: Option<Status>,
    /// An item that was asked for without its attachment.
    held: Option<Box<(Payload, Attachment)>>,
    message: PhantomData<fn() -> T>,
}

impl<T: prost::Message + Default> Streaming<T> {
    pub(crate) fn new(body: Body) -> Self {
        Self {
            body,
            trailers: MetadataMap::new(),
            failure: None,
            held: None,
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

    /// The next message. After an error, this keeps returning the error.
    ///
    /// If the message has an attachment, this fails with `FailedPrecondition`, and keeps both for
    /// [`message_with_attachment`](Self::message_with_attachment).
    pub async fn message(&mut self) -> Result<Option<T>, Status> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        poll_fn(|cx| self.poll_message(cx)).await.transpose()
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

    /// The same items as a [`Stream`] of messages with their attachments. It can be sent on as it is.
    ///
    /// Receive or drop each attachment as it comes, since the sender waits while 16 large ones are not.
    pub fn with_attachments(self) -> AttachedStream<T> {
        AttachedStream(self)
    }

    /// Reads to the end, discarding messages and their attachments, and returns the trailers if there
    /// are any.
    pub async fn trailers(&mut self) -> Result<Option<MetadataMap>, Status> {
        while self.message_with_attachment().await?.is_some() {}
        Ok(Some(self.trailers.clone()).filter(|trailers| !trailers.is_empty()))
    }

    #[inline]
    fn poll_message(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<T, Status>>> {
        if self.held.is_none()
            && let Some(bytes) = ready!(self.body.poll_plain(cx))
        {
            return Poll::Ready(Some(decode(bytes).map_err(|status| self.fail(status))));
        }
        self.poll_any_message(cx)
    }

    #[inline(never)]
    fn poll_any_message(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<T, Status>>> {
        Poll::Ready(ready!(self.poll_encoded(cx)).map(|item| match item? {
            (payload, None) => self.decode(payload),
            (payload, Some(attachment)) => {
                let len = attachment.len();
                self.held = Some(Box::new((payload, attachment)));
                Err(Status::failed_precondition(format!(
                    "the stream's next message has an attachment of {len} B, which reading messages \
                     alone would lose: use message_with_attachment() or with_attachments()"
                )))
            }
        }))
    }

    fn poll_attached(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Attached<T>, Status>>> {
        Poll::Ready(ready!(self.poll_encoded(cx)).map(|item| {
            let (payload, attachment) = item?;
            let message = self.decode(payload)?;
            Ok(Attached {
                message,
                attachment,
            })
        }))
    }

    fn poll_encoded(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Encoded, Status>>> {
        if let Some(held) = self.held.take() {
            return Poll::Ready(Some(Ok((held.0, Some(held.1)))));
        }
        Poll::Ready(loop {
            match ready!(self.body.poll_next_unpin(cx)) {
                None => break None,
                Some(Ok(Part::Trailers(trailers))) => self.trailers.merge(trailers),
                Some(Ok(Part::Message(payload, attachment))) => {
                    break Some(Ok((payload, attachment)));
                }
                Some(Err(status)) => break Some(Err(self.fail(status))),
            }
        })
    }

    fn decode(&mut self, payload: Payload) -> Result<T, Status> {
        decode(payload.into_bytes()).map_err(|status| self.fail(status))
    }

    #[cold]
    fn fail(&mut self, status: Status) -> Status {
        self.body = Body::empty();
        self.failure.insert(status).clone()
    }
}

type Encoded = (Payload, Option<Attachment>);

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
        match self.held {
            // As after any error, so that a loop which goes on past errors ends.
            Some(_) => Poll::Ready(None),
            None => self.poll_message(cx),
        }
    }
}

/// A [`Streaming`] whose items have their attachments: see [`Streaming::with_attachments`].
pub struct AttachedStream<T>(Streaming<T>);

impl<T> AttachedStream<T> {
    /// The stream that it was made from, which has the [`trailers`](Streaming::trailers).
    pub fn into_inner(self) -> Streaming<T> {
        self.0
    }
}

impl<T: prost::Message + Default> Stream for AttachedStream<T> {
    type Item = Result<Attached<T>, Status>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_attached(cx)
    }
}

impl<T> fmt::Debug for AttachedStream<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AttachedStream").finish_non_exhaustive()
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
        Body::from_source(Messages::new(self))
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
