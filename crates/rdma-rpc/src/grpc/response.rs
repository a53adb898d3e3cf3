//! A response on its way from its call's task to HTTP/2.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures::StreamExt;
use http::{HeaderMap, StatusCode, header::CONTENT_TYPE};
use http_body::Frame;
use tokio::sync::{mpsc, oneshot};

use super::call::Admission;
use crate::{
    Attachment, Body, Method, Response, Status,
    admission::{COUNTED_MESSAGE, Guarded, ReplyAccount, ReplyShare},
    body::{Part, Payload},
    http_mapping::{Encoding, PREFIX, headers, prefix},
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
        replies: &Arc<ReplyShare>,
        method: &Method,
    ) -> Result<HeaderMap, Status> {
        let (mut body, mut extras) = (response.message, *response.extras.unwrap_or_default());
        refuse_attachment(extras.attachment)?;
        let headers = headers::from_metadata(&extras.metadata)?;
        let _ = self.headers.take().map(|sender| sender.send(headers));
        let mut account = ReplyAccount::new(Some(replies), || Some(Some(method.clone())));
        loop {
            let place = self.messages.reserve().await;
            let place = place.map_err(|_| Status::cancelled("the call is over"))?;
            match account
                .next(|cx, _| body.poll_next_unpin(cx))
                .await?
                .transpose()?
            {
                Some(Part::Message(payload, attachment)) => {
                    refuse_attachment(attachment)?;
                    let message = frame(payload)?;
                    let held = account.on_message(message.len() > COUNTED_MESSAGE, false);
                    let held = held.map(|held| held.hold(message.len()));
                    // HTTP/2 may write it long after hyper has dropped the body.
                    let guard = (held, self.admission.clone());
                    place.send(Bytes::from_owner(Guarded(message, guard)));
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
        false => Err(Status::internal(
            "a message is shorter than its encoded_len",
        )),
    }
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
