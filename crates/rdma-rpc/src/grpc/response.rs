//! A response on its way from its call's task to HTTP/2.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures::TryStreamExt;
use http::{HeaderMap, StatusCode, header::CONTENT_TYPE};
use http_body::Frame;
use tokio::sync::{mpsc, oneshot};

use super::{Caller, SEND_BUFFER, call::Admission, request::Reading};
use crate::{
    Attachment, Body, Response, Status,
    admission::{COUNTED_MESSAGE, Direction, Guarded, MethodTag, Need, ReplyStream},
    body::{Part, Payload},
    http_mapping::{Encoding, PREFIX, headers, prefix},
    memory::Source,
};

/// The task's end. The trailers have a channel of their own, so that they never wait for room.
pub(super) struct Responder {
    headers: Option<oneshot::Sender<HeaderMap>>,
    messages: mpsc::Sender<Bytes>,
    trailers: oneshot::Sender<HeaderMap>,
    admission: Arc<Admission>,
}

/// hyper's end. It is `None` once it has ended.
pub(super) struct ResponseBody(Option<Receivers>);

struct Receivers {
    messages: mpsc::Receiver<Bytes>,
    trailers: oneshot::Receiver<HeaderMap>,
    _admission: Arc<Admission>,
}

pub(super) fn channel(
    admission: Admission,
) -> (
    Responder,
    impl Future<Output = http::Response<ResponseBody>>,
) {
    let (headers, messages, trailers) = (oneshot::channel(), mpsc::channel(1), oneshot::channel());
    let admission = Arc::new(admission);
    let responder = Responder {
        headers: Some(headers.0),
        messages: messages.0,
        trailers: trailers.0,
        admission: admission.clone(),
    };
    let mut receivers = Receivers {
        messages: messages.1,
        trailers: trailers.1,
        _admission: admission,
    };
    let response = async move {
        match headers.1.await {
            Ok(headers) => grpc_response(headers, ResponseBody(Some(receivers))),
            Err(_) => trailers_only(
                (&mut receivers.trailers)
                    .await
                    .unwrap_or_else(lost_trailers),
            ),
        }
    };
    (responder, response)
}

impl Responder {
    /// Ends when the client has cancelled the call, or its connection is gone.
    pub(super) fn abandoned(&self) -> impl Future<Output = ()> + use<> {
        let messages = self.messages.clone();
        async move { messages.closed().await }
    }

    /// Sends the headers and every message, and returns the trailers.
    pub(super) async fn send(
        &mut self,
        response: Response<Body>,
        caller: &Caller,
        reading: &Reading,
    ) -> Result<HeaderMap, Status> {
        let (mut body, mut extras) = (response.message, *response.extras.unwrap_or_default());
        refuse_attachment(extras.attachment)?;
        let headers = headers::from_metadata(&extras.metadata)?;
        let _ = self.headers.take().map(|sender| sender.send(headers));
        let (replies, call, method) = caller.reply_account();
        let mut account = ReplyStream::new(Some(&replies), call, || method);
        loop {
            let place = self.place().await?;
            match body.try_next().await? {
                Some(Part::Message(payload, attachment)) => {
                    refuse_attachment(attachment)?;
                    reading.release();
                    if payload.len() <= COUNTED_MESSAGE {
                        place.send(self.guarded(frame(payload)?));
                    } else {
                        drop(place);
                        self.send_large(payload, &mut account, caller).await?;
                    }
                    if body.is_over() {
                        break;
                    }
                }
                Some(Part::Trailers(more)) => extras.trailers.merge(more),
                None => break,
            }
        }
        headers::from_success(&extras.trailers)
    }

    /// HTTP/2 gets copies of it, a part at a time. It would not let go of the whole while a client did not read.
    async fn send_large(
        &self,
        payload: Payload,
        account: &mut ReplyStream<'_, impl Fn() -> MethodTag>,
        caller: &Caller,
    ) -> Result<(), Status> {
        let (len, mut room) = (payload.len(), (payload.room(), None));
        let prefix = prefix(len)?;
        if payload.needs_room() {
            room.1 = account.make_room(len, Need::Encode).await?;
        }
        let message = payload.into_bytes();
        if message.len() != len {
            return Err(too_short());
        }
        let counted = Source::from(message.clone()).len_outside_arenas();
        let _held = (counted > 0).then(|| account.keep(counted, Some(message.as_ptr().addr())));
        drop(room);
        let mut prefix = Some(&prefix[..]);
        for part in message.chunks(SEND_BUFFER) {
            let place = self.place().await?;
            place.send(self.guarded([prefix.take().unwrap_or_default(), part].concat()));
            caller.on_moved(Direction::Replies, part.len());
        }
        Ok(())
    }

    async fn place(&self) -> Result<mpsc::Permit<'_, Bytes>, Status> {
        let place = self.messages.reserve().await;
        place.map_err(|_| Status::cancelled("the call is over"))
    }

    /// HTTP/2 may write it long after hyper has dropped the body.
    fn guarded(&self, bytes: Vec<u8>) -> Bytes {
        Bytes::from_owner(Guarded(bytes, self.admission.clone()))
    }

    pub(super) fn finish(self, trailers: HeaderMap) {
        let _ = self.trailers.send(trailers);
    }
}

fn frame(payload: Payload) -> Result<Vec<u8>, Status> {
    let prefix = prefix(payload.len())?;
    let mut framed = vec![0; PREFIX + payload.len()];
    framed[..PREFIX].copy_from_slice(&prefix);
    match payload.write(&mut framed[PREFIX..]) {
        true => Ok(framed),
        false => Err(too_short()),
    }
}

fn too_short() -> Status {
    Status::internal("a message is shorter than its encoded_len")
}

fn refuse_attachment(attachment: Option<Attachment>) -> Result<(), Status> {
    attachment.map_or(Ok(()), |attachment| {
        Err(Status::unimplemented(format!(
            "the reply has an attachment of {} B, which gRPC cannot carry: use an rdma-rpc client",
            attachment.len()
        )))
    })
}

pub(super) fn cut_short() -> Status {
    Status::internal("the handler panicked or was stopped")
}

fn lost_trailers(_: oneshot::error::RecvError) -> HeaderMap {
    headers::from_failure(&cut_short())
}

fn grpc_response(mut headers: HeaderMap, body: ResponseBody) -> http::Response<ResponseBody> {
    headers.insert(CONTENT_TYPE, headers::GRPC);
    headers.insert("grpc-accept-encoding", Encoding::ACCEPTED);
    let mut response = http::Response::new(body);
    *response.headers_mut() = headers;
    response
}

pub(super) fn trailers_only(trailers: HeaderMap) -> http::Response<ResponseBody> {
    grpc_response(trailers, ResponseBody(None))
}

/// An HTTP client must not take the answer for a success.
pub(super) fn not_grpc(status: StatusCode) -> http::Response<ResponseBody> {
    let why = Status::invalid_argument("this server takes only POSTs of application/grpc");
    let mut response = trailers_only(headers::from_failure(&why));
    *response.status_mut() = status;
    response
}

impl http_body::Body for ResponseBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let Some(receivers) = &mut self.0 else {
            return Poll::Ready(None);
        };
        if let Some(message) = ready!(receivers.messages.poll_recv(cx)) {
            return Poll::Ready(Some(Ok(Frame::data(message))));
        }
        let trailers =
            ready!(Pin::new(&mut receivers.trailers).poll(cx)).unwrap_or_else(lost_trailers);
        self.0 = None;
        Poll::Ready(Some(Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_none()
    }
}
