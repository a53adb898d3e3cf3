//! Presents native messages as an HTTP body.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{BufMut, Bytes};
use futures::StreamExt;
use http_body::Frame;
use rdma_rpc::{
    Attachment, Body, Code, Status,
    body::Part,
    http_mapping::{COPY_LIMIT, PREFIX, headers, prefix},
    metadata::MetadataMap,
};
use tonic::body::Body as HttpBody;

use crate::{Direction, heap, status};

pub(crate) fn to_http(body: Body, direction: Direction, trailers: MetadataMap) -> HttpBody {
    HttpBody::new(Frames {
        body: Some(body),
        direction,
        trailers,
        unsent: None,
    })
}

/// Dropping an attachment unseen would lose data in silence.
pub(crate) fn refuse_attachment(attachment: Option<&Attachment>) -> Result<(), Status> {
    attachment.map_or(Ok(()), |attachment| {
        Err(Status::unimplemented(format!(
            "a tonic stub cannot take the attachment of {} B: use a native stub",
            attachment.len()
        )))
    })
}

struct Frames {
    /// Gone once it has ended or failed.
    body: Option<Body>,
    direction: Direction,
    trailers: MetadataMap,
    /// A message whose prefix has gone ahead.
    unsent: Option<Bytes>,
}

impl Frames {
    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Status>> {
        while let Some(body) = &mut self.body {
            match ready!(body.poll_next_unpin(cx)).transpose()? {
                Some(Part::Message(payload, attachment)) => {
                    refuse_attachment(attachment.as_ref())?;
                    return Poll::Ready(self.begin(payload.into_bytes()).map(Some));
                }
                Some(Part::Trailers(more)) => self.trailers.merge(more),
                Some(_) => {}
                None => break,
            }
        }
        Poll::Ready(Ok(None))
    }

    /// The first frame of a message.
    fn begin(&mut self, message: Bytes) -> Result<Bytes, Status> {
        heap::keep_room_for(message.len());
        let small = message.len() <= COPY_LIMIT;
        let mut frame = Vec::with_capacity(PREFIX + if small { message.len() } else { 0 });
        frame.put_slice(&prefix(message.len())?);
        match small {
            true => frame.put_slice(&message),
            false => self.unsent = Some(message),
        }
        Ok(frame.into())
    }

    fn end(&self, outcome: Result<(), Status>) -> Option<Result<Frame<Bytes>, tonic::Status>> {
        if self.direction == Direction::Response {
            let trailers = outcome.and_then(|()| headers::from_success(&self.trailers));
            let trailers = trailers.unwrap_or_else(|failure| headers::from_failure(&failure));
            return Some(Ok(Frame::trailers(trailers)));
        }
        let failure = outcome.err()?;
        Some(Err(match failure.code() {
            // tonic reads this code as a clean end, and a handler would keep half an upload.
            Code::Cancelled => tonic::Status::aborted(failure.message()),
            _ => status::to_tonic(failure),
        }))
    }
}

impl http_body::Body for Frames {
    type Data = Bytes;
    type Error = tonic::Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, tonic::Status>>> {
        if let Some(message) = self.unsent.take() {
            return Poll::Ready(Some(Ok(Frame::data(message))));
        }
        if self.body.is_none() {
            return Poll::Ready(None);
        }
        Poll::Ready(match ready!(self.poll_data(cx)) {
            Ok(Some(data)) => Some(Ok(Frame::data(data))),
            outcome => {
                self.body = None;
                self.end(outcome.map(drop))
            }
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_none()
    }
}
