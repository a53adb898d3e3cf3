//! What generated code calls. Users may commit that code, so this is public API.

use std::{fmt, marker::PhantomData};

use bytes::Bytes;
use futures::FutureExt;
pub use futures::future::BoxFuture;
pub use prost;
use prost::Message;
pub use prost_types;
pub use tower::Service;

use crate::{
    Body, MessageStream, Request, Response, RpcService, Status, Streaming, channel::unary::Unary,
    raw, streaming::decode,
};

/// What a generated server's `call` returns.
pub type Reply = BoxFuture<'static, Result<Response<Body>, Status>>;

/// Whether a request is one message that is all here, as small ones are.
#[inline(always)]
pub fn is_whole(request: &Request<Body>) -> bool {
    request.message.as_single().is_some()
}

/// The typed form of a request that [`is_whole`]. A future would move it several times more.
#[inline(always)]
pub fn whole_request<T: Message + Default>(request: Request<Body>) -> Result<Request<T>, Status> {
    let Request { message, mut head } = request;
    head.enter_handler();
    let Ok(payload) = message.into_single() else {
        return Err(Status::internal("the request is not one whole message"));
    };
    let message = decode(payload.into_bytes())?;
    Ok(Request { message, head })
}

/// The typed request of a method that takes one message.
pub fn single_request<T: Message + Default>(
    request: Request<Body>,
) -> impl Future<Output = Result<Request<T>, Status>> {
    gather(request).map(|request| {
        let Request { message, head } = request?;
        let message = decode(message)?;
        Ok(Request { message, head })
    })
}

#[inline(never)]
fn gather(mut request: Request<Body>) -> BoxFuture<'static, Result<Request<Bytes>, Status>> {
    request.head.enter_handler();
    Box::pin(request.into_unary())
}

/// The typed request of a method that takes a stream.
pub fn stream_request<T: Message + Default>(mut request: Request<Body>) -> Request<Streaming<T>> {
    request.head.enter_handler();
    let attachment = request.take_attachment();
    request.map(|body| Streaming::new(body.with_attachment(attachment)))
}

/// A call of a method that takes one message and returns one.
#[inline(always)]
pub fn unary<T: RpcService, M: Message + 'static, R: Message + Default>(
    client: &raw::Client<T>,
    request: Request<M>,
) -> impl Future<Output = Result<Response<R>, Status>> {
    Unary::new(client, request)
}

/// The typed response of a method that returns one message.
pub async fn single_response<T: Message + Default>(
    call: impl Future<Output = Result<Response<Body>, Status>>,
) -> Result<Response<T>, Status> {
    call.await?.into_unary().await?.decode()
}

/// The typed response of a method that returns a stream.
pub async fn stream_response<T: Message + Default>(
    call: impl Future<Output = Result<Response<Body>, Status>>,
) -> Result<Response<Streaming<T>>, Status> {
    let mut response = call.await?;
    let attachment = response.take_attachment();
    let trailers = response.trailers().clone();
    Ok(response
        .map(|body| Streaming::new(body.with_attachment(attachment)).with_trailers(trailers)))
}

/// The answer to a method that a service does not have.
pub fn unknown_method(request: &Request<Body>) -> Reply {
    let (service, name) = (request.method().service(), request.method().name());
    let status = Status::unimplemented(format!("the service {service} has no method {name:?}"));
    Box::pin(std::future::ready(Err(status)))
}

/// The stream that a handler returned through a trait object.
///
/// It is not a `Stream` of `T`, so that a server sends it on without decoding it.
pub struct ErasedStream<T>(Body, PhantomData<fn() -> T>);

impl<T: 'static> MessageStream<T> for ErasedStream<T> {
    fn into_body(self) -> Body {
        self.0
    }
}

impl<T> fmt::Debug for ErasedStream<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ErasedStream").finish_non_exhaustive()
    }
}

/// A handler's response, with the same type whatever stream it holds.
pub async fn erase_stream<T, S: MessageStream<T>>(
    handler: impl Future<Output = Result<Response<S>, Status>>,
) -> Result<Response<ErasedStream<T>>, Status> {
    let response = handler.await?;
    Ok(response.map(|stream| ErasedStream(stream.into_body(), PhantomData)))
}
