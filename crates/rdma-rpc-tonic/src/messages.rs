//! Cuts an HTTP body into native messages.

use std::{
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use http_body::Body as _;
use rdma_rpc::{
    Body, Status,
    body::Part,
    http_mapping::{Deframer, Encoding, Framed},
    metadata::MetadataMap,
};
use tonic::body::Body as HttpBody;

use crate::{Direction, status};

/// What follows a larger reply may be large too, and would be held outside the server's budget.
const READ_AHEAD_LIMIT: usize = 32 << 10;

/// The limit on a message that this process has made, which therefore fits in memory.
pub(crate) const ANY_SIZE: usize = u32::MAX as usize;

/// The native form of `body`, and its trailers if it was all there at once.
///
/// One message and a clean end become a single-message body, which takes one frame and no task,
/// and can be sent again. tonic's request body never says that it has ended, so this reads ahead.
pub(crate) fn from_http(
    body: HttpBody,
    direction: Direction,
    encoding: Encoding,
    max_message: usize,
) -> (Body, MetadataMap) {
    let mut messages = Messages {
        body: Some(body),
        direction,
        encoding,
        max_message,
        deframer: Deframer::default(),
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
    encoding: Encoding,
    max_message: usize,
    deframer: Deframer,
}

impl Messages {
    fn next_message(&mut self) -> Result<Option<Bytes>, Status> {
        let most = self.max_message;
        let too_large = |_| {
            Status::resource_exhausted(format!(
                "a message is over the max_message limit of {most} B"
            ))
        };
        let message = match self.deframer.next_message()? {
            None => match self.deframer.awaited_len() {
                Some(len) if len > most => return Err(too_large(len)),
                _ => return Ok(None),
            },
            Some(Framed::Plain(message)) if message.len() > most => {
                return Err(too_large(message.len()));
            }
            Some(Framed::Plain(message)) => message,
            Some(Framed::Compressed(message)) => {
                (self.encoding.decompress(&message, most, most)?).map_err(too_large)?
            }
        };
        rdma_rpc::heap::keep_room_for(message.len());
        Ok(Some(message))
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
                Ok(data) => self.deframer.push(data),
                Err(other) => break other.into_trailers().ok(),
            }
        };
        let outcome = trailers
            .as_ref()
            .and_then(status::from_headers)
            .transpose()?;
        self.deframer.finish()?;
        Poll::Ready(match (outcome, self.direction) {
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
            self.deframer.push(Bytes::new());
        }
        Poll::Ready(item)
    }
}
