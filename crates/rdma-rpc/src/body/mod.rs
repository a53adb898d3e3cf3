//! The messages of one direction of a call, as layers see them.

mod observed;
mod payload;
mod scratch;
mod source;

use std::{
    fmt, mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use sync_wrapper::SyncWrapper;
use tracing::Span;

use self::observed::Observed;
pub use self::payload::Payload;
pub(crate) use self::{
    payload::unencodable,
    scratch::Scratch,
    source::{Messages, Outlet, Poured, Source},
};
use crate::{Attachment, Status, metadata::MetadataMap};

/// One message or a stream of them, of any type, encoded or not yet.
///
/// As a [`Stream`] it yields [`Part`]s. It ends with an error if the call fails, and with `None`
/// only if the sender finished cleanly.
#[derive(Default)]
pub struct Body(Kind);

#[derive(Default)]
enum Kind {
    #[default]
    Empty,
    Single(Payload),
    /// A body is `Sync`, so that `&Request` can cross an await.
    Stream(SyncWrapper<Pin<Box<dyn Source>>>),
}

/// An item of a [`Body`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Part {
    /// A message, and its attachment if it has one.
    Message(Payload, Option<Attachment>),
    /// The trailers of a response that ends cleanly.
    Trailers(MetadataMap),
}

impl Body {
    /// No messages.
    pub fn empty() -> Self {
        Self::default()
    }

    /// One protobuf message.
    #[inline]
    pub fn from_message(message: impl prost::Message + 'static) -> Self {
        Payload::from_message(message).into()
    }

    /// A stream. An error ends it, and fails the call with that status.
    pub fn from_stream(parts: impl Stream<Item = Result<Part, Status>> + Send + 'static) -> Self {
        Self::from_source(source::Parts { parts })
    }

    pub(crate) fn from_source(source: impl Source + 'static) -> Self {
        Self(Kind::Stream(SyncWrapper::new(Box::pin(source))))
    }

    /// [`Source::pour`]. It must not be called again after an error or the end.
    pub(crate) fn pour(
        &mut self,
        cx: &mut Context<'_>,
        limit: usize,
        outlet: Outlet<'_>,
    ) -> Poll<Poured> {
        match &mut self.0 {
            Kind::Stream(source) => source.get_mut().as_mut().pour(cx, limit, outlet),
            _ => self.poll_next_unpin(cx).map(Poured::Other),
        }
    }

    /// [`Source::poll_plain`].
    #[inline]
    pub(crate) fn poll_plain(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        match &mut self.0 {
            Kind::Stream(source) => source.get_mut().as_mut().poll_plain(cx),
            _ => Poll::Ready(None),
        }
    }

    /// The message, if this is one message that is all here.
    #[inline]
    pub fn as_single(&self) -> Option<&Payload> {
        match &self.0 {
            Kind::Single(payload) => Some(payload),
            _ => None,
        }
    }

    /// A copy that shares the message. There is none of a stream.
    pub fn try_clone(&self) -> Option<Self> {
        match &self.0 {
            Kind::Empty => Some(Self::empty()),
            Kind::Single(payload) => Some(payload.clone().into()),
            Kind::Stream(_) => None,
        }
    }

    /// Calls `observe` once with how the body ends, which lets a layer see a stream's final
    /// status. A stream that is dropped before its end reports `Cancelled`.
    #[must_use]
    pub fn on_end(self, observe: impl FnOnce(Result<(), &Status>) + Send + 'static) -> Self {
        self.observed(Span::none(), observe)
    }

    /// The same, and a stream is polled within `span`.
    pub(crate) fn observed(
        self,
        span: Span,
        observe: impl FnOnce(Result<(), &Status>) + Send + 'static,
    ) -> Self {
        if !matches!(self.0, Kind::Stream(_)) {
            observe(Ok(()));
            return self;
        }
        Self::from_source(Observed::new(self, span, Box::new(observe)))
    }

    #[inline]
    pub(crate) fn into_single(self) -> Result<Payload, Self> {
        match self.0 {
            Kind::Single(payload) => Ok(payload),
            other => Err(Self(other)),
        }
    }

    pub(crate) fn take_single(&mut self) -> Option<Bytes> {
        let single = mem::take(self).into_single();
        single
            .map(Payload::into_bytes)
            .map_err(|other| *self = other)
            .ok()
    }

    /// Moves an attachment that stands beside the body onto its first message.
    pub(crate) fn with_attachment(mut self, mut attachment: Option<Attachment>) -> Self {
        if attachment.is_none() {
            return self;
        }
        Self::from_stream(stream::poll_fn(move |cx| {
            Poll::Ready(match ready!(self.poll_next_unpin(cx)) {
                Some(Ok(Part::Message(payload, own))) => {
                    let either = Attachment::either(own, attachment.take());
                    Some(either.map(|it| Part::Message(payload, it)))
                }
                None if attachment.is_some() => Some(Err(Status::invalid_argument(
                    "the stream has an attachment, but no message to carry it",
                ))),
                other => other,
            })
        }))
    }

    pub(crate) async fn read_single(
        mut self,
    ) -> Result<(Bytes, Option<Attachment>, MetadataMap), Status> {
        let miscount = |count| Status::internal(format!("a unary call had {count} message"));
        let mut found = None;
        let mut trailers = MetadataMap::new();
        while let Some(part) = self.try_next().await? {
            match part {
                Part::Message(..) if found.is_some() => return Err(miscount("more than one")),
                Part::Message(payload, attachment) => found = Some((payload, attachment)),
                Part::Trailers(more) => trailers.merge(more),
            }
        }
        let (payload, attachment) = found.ok_or_else(|| miscount("no"))?;
        Ok((payload.into_bytes(), attachment, trailers))
    }
}

impl Stream for Body {
    type Item = Result<Part, Status>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Kind::Stream(stream) = &mut self.0 else {
            let payload = mem::take(&mut *self).into_single().ok();
            return Poll::Ready(payload.map(|payload| Ok(Part::Message(payload, None))));
        };
        let item = ready!(stream.get_mut().as_mut().poll_part(cx));
        if !matches!(item, Some(Ok(_))) {
            self.0 = Kind::Empty;
        }
        Poll::Ready(item)
    }
}

impl From<Payload> for Body {
    fn from(payload: Payload) -> Self {
        Self(Kind::Single(payload))
    }
}

impl From<Bytes> for Body {
    fn from(bytes: Bytes) -> Self {
        Payload::from(bytes).into()
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Empty => f.write_str("Body(empty)"),
            Kind::Single(payload) => write!(f, "Body({} B)", payload.len()),
            Kind::Stream(_) => f.write_str("Body(stream)"),
        }
    }
}
