//! A response on its way from its call's task to HTTP/2.
//!
//! h2 keeps all that it is given until the client has room for it, so it gets copies, and only as that room
//! comes. Small messages that are ready together share a frame, since a client counts each frame against a limit.

use std::{
    future::poll_fn,
    mem,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use h2::{SendStream, server::SendResponse};
use http::HeaderMap;

use super::{Caller, SEND_BUFFER, call::Admission, request::Reading, trailers::with_head};
use crate::{
    Attachment, Body, Response, Status,
    admission::{COUNTED_MESSAGE, Direction, MethodTag, Need, ReplyStream},
    body::{Part, Payload, Poured},
    http_mapping::{append, headers, prefix},
    memory::Source,
};

/// Small messages are gathered until they come to this size.
const BATCH: usize = 32 << 10;
/// The largest message that is encoded without becoming a [`Payload`] first.
const POURED: usize = 1 << 10;

/// Bytes for h2, which may write them long after the call's task has ended.
pub(super) struct Chunk {
    bytes: Bytes,
    _admission: Arc<Admission>,
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, len: usize) {
        self.bytes.advance(len);
    }
}

pub(super) struct Responder {
    head: SendResponse<Chunk>,
    /// Whether the request names a compression.
    compresses: bool,
    /// Once the headers have been sent.
    stream: Option<SendStream<Chunk>>,
    /// Whole messages, with their prefixes.
    batch: Vec<u8>,
    admission: Arc<Admission>,
}

impl Responder {
    pub(super) fn new(head: SendResponse<Chunk>, admission: Admission, compresses: bool) -> Self {
        Self {
            head,
            compresses,
            stream: None,
            batch: Vec::new(),
            admission: Arc::new(admission),
        }
    }

    /// Fails if the client cancels the call first, or its connection goes.
    pub(super) async fn unless_abandoned<T>(
        &mut self,
        work: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let mut work = pin!(work);
        poll_fn(|cx| match work.as_mut().poll(cx) {
            Poll::Pending => self.poll_abandoned(cx).map(Err),
            done => done,
        })
        .await
    }

    fn poll_abandoned(&mut self, cx: &mut Context<'_>) -> Poll<Status> {
        let reset = match &mut self.stream {
            Some(stream) => stream.poll_reset(cx),
            None => self.head.poll_reset(cx),
        };
        reset.map(abandoned)
    }

    /// Sends the headers and the messages, and returns the trailers.
    pub(super) async fn send(
        &mut self,
        response: Response<Body>,
        caller: &Caller,
        reading: &Reading,
    ) -> Result<HeaderMap, Status> {
        let (mut body, mut extras) = (response.message, *response.extras.unwrap_or_default());
        refuse_attachment(extras.attachment)?;
        let limit = caller.connection.header_limit;
        let head = with_head(
            limit.check("headers", headers::from_metadata(&extras.metadata)?)?,
            self.compresses,
        );
        self.stream = Some(self.head.send_response(head, false).map_err(abandoned)?);
        let (replies, call, method) = caller.reply_account();
        let mut account = ReplyStream::new(Some(&replies), call, || method);
        loop {
            let gathered = poll_fn(|cx| self.poll_gather(cx, &mut body, reading)).await?;
            match gathered {
                Poured::Enough => self.flush(caller).await?,
                Poured::Other(None) => break,
                Poured::Other(Some(part)) => match part? {
                    Part::Message(payload, attachment) => {
                        refuse_attachment(attachment)?;
                        // Boxed, so that the task of a small call stays small.
                        Box::pin(self.send_large(payload, &mut account, caller)).await?;
                    }
                    Part::Trailers(more) => extras.trailers.merge(more),
                },
            }
        }
        limit.check("trailers", headers::from_success(&extras.trailers)?)
    }

    /// Adds the small messages that are ready to the batch. `Enough` means that it should now be sent.
    fn poll_gather(
        &mut self,
        cx: &mut Context<'_>,
        body: &mut Body,
        reading: &Reading,
    ) -> Poll<Result<Poured, Status>> {
        while self.batch.len() < BATCH {
            let (before, batch) = (self.batch.len(), &mut self.batch);
            let poured = body.pour(cx, POURED, &mut |message| {
                append(batch, message);
                batch.len() < BATCH
            });
            if self.batch.len() > before
                || matches!(poured, Poll::Ready(Poured::Other(Some(Ok(_)))))
            {
                reading.release();
            }
            match poured {
                Poll::Pending if self.batch.is_empty() => return self.poll_abandoned(cx).map(Err),
                Poll::Pending => break,
                Poll::Ready(Poured::Other(Some(Ok(Part::Message(payload, None)))))
                    if payload.len() <= COUNTED_MESSAGE =>
                {
                    self.add(payload)?
                }
                Poll::Ready(other) => return Poll::Ready(Ok(other)),
            }
        }
        Poll::Ready(Ok(Poured::Enough))
    }

    /// An encoder that fails or panics leaves no part of its message in the batch.
    fn add(&mut self, payload: Payload) -> Result<(), Status> {
        Payload::with_encoded(Some(&payload), |it| {
            append(&mut self.batch, it.unwrap_or_default())
        })
    }

    async fn flush(&mut self, caller: &Caller) -> Result<(), Status> {
        if !self.batch.is_empty() {
            self.room(self.batch.len()).await?;
            let batch = mem::take(&mut self.batch);
            (caller.connection).on_moved(batch.len());
            self.write(batch)?;
        }
        Ok(())
    }

    async fn send_large(
        &mut self,
        payload: Payload,
        account: &mut ReplyStream<'_, impl Fn() -> MethodTag>,
        caller: &Caller,
    ) -> Result<(), Status> {
        // It is counted before anything waits for the client.
        let batch = mem::take(&mut self.batch);
        self.write(batch)?;
        let (len, mut room) = (payload.len(), (payload.room(), None));
        let prefix = prefix(len)?;
        if payload.needs_room() {
            room.1 = self
                .unless_abandoned(account.make_room(len, Need::Encode))
                .await?;
        }
        let message = payload.encode(true)?;
        let counted = Source::from(message.clone()).len_outside_arenas();
        let _held = (counted > 0).then(|| account.keep(counted, Some(message.as_ptr().addr())));
        drop(room);
        let (mut prefix, mut rest) = (&prefix[..], &message[..]);
        while !rest.is_empty() {
            // Less than a batch would make for small frames.
            let room = self.room(prefix.len() + rest.len()).await?.max(BATCH);
            let part;
            (part, rest) = rest.split_at((room - prefix.len()).min(rest.len()));
            self.write([mem::take(&mut prefix), part].concat())?;
            caller.on_moved(Direction::Replies, part.len());
        }
        Ok(())
    }

    /// Waits until the client has room for some of `len` bytes, and returns for how many.
    async fn room(&mut self, len: usize) -> Result<usize, Status> {
        let stream = self.stream.as_mut().ok_or_else(|| abandoned(()))?;
        stream.reserve_capacity(len.min(SEND_BUFFER));
        // A client that reads quickly never makes this wait.
        tokio::task::coop::consume_budget().await;
        poll_fn(|cx| {
            while stream.capacity() == 0 {
                ready!(stream.poll_capacity(cx))
                    .and_then(Result::ok)
                    .ok_or_else(|| abandoned(()))?;
            }
            Poll::Ready(Ok(stream.capacity()))
        })
        .await
    }

    fn write(&mut self, bytes: Vec<u8>) -> Result<(), Status> {
        let Some(stream) = self.stream.as_mut().filter(|_| !bytes.is_empty()) else {
            return Ok(());
        };
        let chunk = Chunk {
            bytes: bytes.into(),
            _admission: self.admission.clone(),
        };
        stream.send_data(chunk, false).map_err(abandoned)
    }

    /// Sends the last messages and the trailers, without waiting. A client that has gone makes it fail, unheeded.
    pub(super) fn finish(mut self, trailers: HeaderMap) {
        let batch = mem::take(&mut self.batch);
        let _ = self.write(batch);
        let _ = match &mut self.stream {
            Some(stream) => stream.send_trailers(trailers),
            None => self
                .head
                .send_response(with_head(trailers, self.compresses), true)
                .map(drop),
        };
    }
}

pub(super) fn abandoned<T>(_: T) -> Status {
    Status::cancelled("the client gave the call up, or is gone")
}

fn refuse_attachment(attachment: Option<Attachment>) -> Result<(), Status> {
    attachment.map_or(Ok(()), |attachment| {
        Err(Status::unimplemented(format!(
            "the reply has an attachment of {} B, which gRPC cannot carry: use an rdma-rpc client",
            attachment.len()
        )))
    })
}
