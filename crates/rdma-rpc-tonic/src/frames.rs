//! Presents native messages as an HTTP body.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures::StreamExt;
use http_body::Frame;
use rdma_rpc::{
    Attachment, Body, Code, Status,
    body::Part,
    http_mapping::{COPY_LIMIT, PREFIX, append, append_arrived, headers, prefix},
    metadata::MetadataMap,
};
use tonic::body::Body as HttpBody;

use crate::{Direction, status};

/// tonic's buffer for decoding starts at 8 KiB.
const SHARED_FRAME: usize = 4 << 10;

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
                    return Poll::Ready(self.begin(payload.into_bytes(), cx).map(Some));
                }
                Some(Part::Trailers(more)) => self.trailers.merge(more),
                Some(_) => {}
                None => break,
            }
        }
        Poll::Ready(Ok(None))
    }

    /// The first frame of a message. A small one of a request shares it with those that came with it.
    fn begin(&mut self, message: Bytes, cx: &mut Context<'_>) -> Result<Bytes, Status> {
        rdma_rpc::heap::keep_room_for(message.len());
        if message.len() > COPY_LIMIT {
            let prefix = prefix(self.unsent.insert(message).len())?;
            return Ok(Bytes::copy_from_slice(&prefix));
        }
        let mut frame = Vec::with_capacity(PREFIX + message.len());
        append(&mut frame, &message);
        if let (Some(body), Direction::Request) = (&mut self.body, self.direction) {
            append_arrived(&mut frame, body, SHARED_FRAME, cx);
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
