//! A stub's unary call, whose message stays where the stub has it.
//!
//! Layers need the message behind a pointer and the call in a future of its own. On a bare channel,
//! a small call needs neither. Whatever else turns up, it becomes an ordinary [`ResponseFuture`].

use std::{
    marker::PhantomData,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures::{TryFutureExt, future::BoxFuture};
use prost::Message;
use tracing::Level;

use super::{Channel, ResponseFuture};
use crate::{
    Body, Request, Response, RpcService, Status, body::Scratch, conn::RecvStream, origin::Origin,
    raw, request::Head, streaming::decode,
};

/// A larger message would seldom fit a frame, and would then be encoded twice.
const LARGEST: usize = 8000;

type Rest = BoxFuture<'static, Result<Response<Bytes>, Status>>;

pub(crate) struct Unary<'a, T, M, R> {
    client: &'a raw::Client<T>,
    /// Kept in case it has to be sent again.
    request: Option<Request<M>>,
    stage: Stage,
    reply: PhantomData<fn() -> R>,
}

enum Stage {
    New,
    Sent(RecvStream),
    Other(Rest),
}

impl<T, M, R> Unpin for Unary<'_, T, M, R> {}

impl<'a, T: RpcService, M: Message + 'static, R> Unary<'a, T, M, R> {
    #[inline(always)]
    pub(crate) fn new(client: &'a raw::Client<T>, request: Request<M>) -> Self {
        Self {
            client,
            request: Some(request),
            stage: Stage::New,
            reply: PhantomData,
        }
    }

    /// Also has `cx` woken for the reply.
    #[inline(always)]
    fn send(&self, cx: &mut Context<'_>) -> Option<RecvStream> {
        let (channel, Request { message, head }) = (self.client.channel()?, self.request.as_ref()?);
        let len = message.encoded_len();
        if len > LARGEST || head.has_bulk() {
            return None;
        }
        channel.send_encoded(head, Scratch::take(len).encode(message, len).ok()?, cx)
    }

    #[inline(never)]
    fn go_on_with(&mut self, call: impl FnOnce(Request<Body>) -> Rest) {
        let request = self.request.take().expect("it is not polled after its end");
        self.stage = Stage::Other(call(request.map(Body::from_message)));
    }
}

impl<T: RpcService, M: Message + 'static, R: Message + Default> Future for Unary<'_, T, M, R> {
    type Output = Result<Response<R>, Status>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let client = this.client;
        let Response { message, extras } = loop {
            match &mut this.stage {
                Stage::New => match this.send(cx) {
                    Some(reader) => {
                        this.stage = Stage::Sent(reader);
                        return Poll::Pending;
                    }
                    None => this.go_on_with(|request| rest_of(client.start(request))),
                },
                Stage::Sent(reader) => {
                    if let Some(reply) = ready!(reader.poll_small_reply(cx)) {
                        break Response::new(reply);
                    }
                    match (
                        ready!(reader.poll_full_response(cx, false, &Origin::default())),
                        client.channel(),
                    ) {
                        (Ok(Response { message, extras }), _) => match message.into_single() {
                            Ok(payload) => {
                                break Response {
                                    message: payload.into_bytes(),
                                    extras,
                                };
                            }
                            Err(message) => {
                                this.stage = Stage::Other(Box::pin(
                                    Response { message, extras }.into_unary(),
                                ))
                            }
                        },
                        (Err(failure), Some(channel)) => this.go_on_with(|request| {
                            rest_of(ResponseFuture::after(&channel.shared, request, failure))
                        }),
                        (Err(failure), None) => return Poll::Ready(Err(failure.status)),
                    }
                }
                Stage::Other(rest) => break ready!(rest.as_mut().poll(cx))?,
            }
        };
        let message = decode(message)?;
        Poll::Ready(Ok(Response { message, extras }))
    }
}

fn rest_of(call: ResponseFuture) -> Rest {
    Box::pin(call.and_then(Response::<Body>::into_unary))
}

impl Channel {
    /// `None` if the call has to go the ordinary way, which also makes its span.
    fn send_encoded(
        &self,
        head: &Head,
        message: &[u8],
        cx: &mut Context<'_>,
    ) -> Option<RecvStream> {
        if tracing::span_enabled!(target: "rdma_rpc::channel::call", Level::DEBUG) {
            return None;
        }
        RecvStream::start_and_wait(self.shared.picker.pick()?, head, message, cx)
    }
}
