//! Cuts an HTTP body into native messages.

use std::{
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use bytes::{Buf, Bytes, BytesMut};
use futures::{Stream, StreamExt, stream};
use http_body::Body as _;
use rdma_rpc::{Body, Status, body::Part, metadata::MetadataMap};
use tonic::body::Body as HttpBody;

use crate::{COPY_LIMIT, Direction, PREFIX, headers, heap, status};

/// What follows a larger reply may be large too, and would be held outside the server's budget.
const READ_AHEAD_LIMIT: usize = 32 << 10;

/// The native form of `body`, and its trailers if it was all there at once.
///
/// One message and a clean end become a single-message body, which takes one frame and no task,
/// and can be sent again. tonic's request body never says that it has ended, so this reads ahead.
pub(crate) fn from_http(body: HttpBody, direction: Direction) -> (Body, MetadataMap) {
    let mut messages = Messages {
        body: Some(body),
        direction,
        chunk: Bytes::new(),
        partial: BytesMut::new(),
    };
    // Whoever takes the stream polls it again, with a real waker.
    let mut read_ahead = || match messages.poll_next_unpin(&mut Context::from_waker(Waker::noop()))
    {
        Poll::Ready(None) => Some(Ok(Part::Trailers(MetadataMap::new()))),
        Poll::Ready(item) => item,
        Poll::Pending => None,
    };
    let first = read_ahead();
    let may_be_whole = matches!(&first, Some(Ok(Part::Message(payload, _)))
        if direction == Direction::Request || payload.len() <= READ_AHEAD_LIMIT);
    let second = may_be_whole.then(read_ahead);
    match (first, second.flatten()) {
        (Some(Ok(Part::Message(payload, _))), Some(Ok(Part::Trailers(trailers)))) => {
            (payload.into(), trailers)
        }
        (first, second) => {
            let parts = stream::iter(first.into_iter().chain(second)).chain(messages);
            (Body::from_stream(parts), MetadataMap::new())
        }
    }
}

struct Messages {
    /// Gone once it has ended or failed.
    body: Option<HttpBody>,
    direction: Direction,
    /// What is left of the last data frame.
    chunk: Bytes,
    /// The start of a message that spans frames. tonic cuts none, but a layer may.
    partial: BytesMut,
}

/// The size, with its prefix, of the message at the start of `bytes`, as far as it is known.
fn framed_len(bytes: &[u8]) -> Result<usize, Status> {
    match *bytes {
        [0, a, b, c, d, ..] => Ok(PREFIX.saturating_add(u32::from_be_bytes([a, b, c, d]) as usize)),
        [] | [0, ..] => Ok(PREFIX),
        [1, ..] => Err(headers::compressed()),
        [flag, ..] => Err(Status::internal(format!(
            "the body is not gRPC: a message begins with the flag {flag}"
        ))),
    }
}

impl Messages {
    fn next_message(&mut self) -> Result<Option<Bytes>, Status> {
        while !self.chunk.is_empty() {
            if self.partial.is_empty() {
                let len = framed_len(&self.chunk)?;
                if len <= self.chunk.len().min(COPY_LIMIT) {
                    let message = Bytes::copy_from_slice(&self.chunk[PREFIX..len]);
                    self.chunk.advance(len);
                    return Ok(Some(message));
                } else if len <= self.chunk.len() {
                    heap::keep_room_for(len);
                    let mut message = self.chunk.split_to(len);
                    message.advance(PREFIX);
                    return Ok(Some(message));
                }
            }
            let missing = framed_len(&self.partial)? - self.partial.len();
            let piece = self.chunk.split_to(missing.min(self.chunk.len()));
            self.partial.extend_from_slice(&piece);
            if self.partial.len() == framed_len(&self.partial)? {
                self.partial.advance(PREFIX);
                return Ok(Some(self.partial.split().freeze()));
            }
        }
        Ok(None)
    }

    fn poll_part(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Part>, Status>> {
        let trailers = loop {
            if let Some(message) = self.next_message()? {
                return Poll::Ready(Ok(Some(Part::Message(message.into(), None))));
            }
            let Some(body) = &mut self.body else {
                return Poll::Ready(Ok(None));
            };
            let Some(frame) = ready!(Pin::new(body).poll_frame(cx)) else {
                break None;
            };
            match frame.map_err(status::from_error)?.into_data() {
                Ok(data) => self.chunk = data,
                Err(other) => break other.into_trailers().ok(),
            }
        };
        let outcome = trailers.as_ref().and_then(status::from_headers);
        Poll::Ready(match (outcome.transpose()?, self.direction) {
            _ if !self.partial.is_empty() => Err(Status::internal(
                "the body ended in the middle of a message",
            )),
            (_, Direction::Request) => Ok(None),
            (Some(trailers), Direction::Response) => Ok(Some(Part::Trailers(trailers))),
            (None, Direction::Response) => {
                Err(Status::internal("the response ended with no grpc-status"))
            }
        })
    }
}

impl Stream for Messages {
    type Item = Result<Part, Status>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let item = ready!(self.poll_part(cx)).transpose();
        if !matches!(item, Some(Ok(Part::Message(..)))) {
            self.body = None;
            self.chunk.clear();
        }
        Poll::Ready(item)
    }
}
