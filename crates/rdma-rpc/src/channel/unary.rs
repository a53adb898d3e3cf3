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

use super::{Channel, ResponseFuture, attempt::Attempt};
use crate::{
    Body, Request, Response, RpcService, Status, body::Scratch, conn::RecvStream, method::Replies,
    origin::Origin, raw, request::Head,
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
    Sent(Attempt),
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
    fn send(&self, cx: &mut Context<'_>) -> Option<Attempt> {
        let (channel, Request { message, head }) = (self.client.channel()?, self.request.as_ref()?);
        let len = message.encoded_len();
        // A request that is passed on has its reply count against its caller's budget.
        if len > LARGEST || head.has_bulk() || head.origin.is_served() {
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
        let response = loop {
            match (&mut this.stage, client.channel()) {
                (Stage::Sent(attempt), Some(channel)) => {
                    let picker = &channel.shared.picker;
                    if let Some((reply, connection)) = ready!(attempt.poll_small_reply(cx, picker))
                    {
                        return Poll::Ready(Response::over(reply, connection).decode());
                    }
                    match ready!(attempt.poll_full_response(
                        cx,
                        picker,
                        Replies::One,
                        &Origin::default()
                    )) {
                        Ok(mut response) => match response.message.take_single() {
                            Some(message) => break response.map(|_| message),
                            None => this.stage = Stage::Other(Box::pin(response.into_unary())),
                        },
                        Err(failure) => this.go_on_with(|request| {
                            rest_of(ResponseFuture::after(&channel.shared, request, failure))
                        }),
                    }
                }
                (Stage::Other(rest), _) => break ready!(rest.as_mut().poll(cx))?,
                _ => match this.send(cx) {
                    Some(attempt) => {
                        this.stage = Stage::Sent(attempt);
                        return Poll::Pending;
                    }
                    None => this.go_on_with(|request| rest_of(client.start(request))),
                },
            }
        };
        Poll::Ready(response.decode())
    }
}

fn rest_of(call: ResponseFuture) -> Rest {
    Box::pin(call.and_then(Response::<Body>::into_unary))
}

impl Channel {
    /// `None` if the call has to go the ordinary way, which also makes its span.
    fn send_encoded(&self, head: &Head, message: &[u8], cx: &mut Context<'_>) -> Option<Attempt> {
        let channel = &*self.shared;
        if tracing::span_enabled!(target: "rdma_rpc::channel::call", Level::DEBUG)
            || channel.hedging_of(head).is_some()
        {
            return None;
        }
        let connection = channel.picker.pick(head.route())?;
        let stopwatch = Attempt::stopwatch(&connection, channel.policy.ejects, true);
        let reader = RecvStream::start_and_wait(connection, head, message, stopwatch, cx)?;
        Some(Attempt { reader })
    }
}
