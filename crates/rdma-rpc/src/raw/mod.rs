//! Calls of plain `Bytes`, with no protobuf and no generated code.
//!
//! The [crate's example](crate) shows both sides.

mod stack;

use std::{
    any::Any,
    fmt,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures::future::BoxFuture;
use tower::{BoxError, Service};

use self::stack::Stack;
pub(crate) use self::stack::Unwanted;
use crate::{
    Body, Channel, IntoRequest, Method, Request, Response, RpcService, Status,
    channel::ResponseFuture,
};

/// Makes calls through a [`Channel`], or any tower stack around one.
///
/// Clones share the stack, and take turns at its `poll_ready`, so it need not be `Clone`.
///
/// A call that is given up while the stack is not ready may leave a permit reserved there. If no other call comes
/// to use it, the stack is given a request with no method, whose future is dropped at once. A channel does not send it.
pub struct Client<T = Channel>(Route<T>);

enum Route<T> {
    /// A bare channel has no readiness to take turns at.
    Direct(Channel),
    Stack(Arc<Stack<T>>),
}

impl<T: RpcService> Client<T> {
    /// A client over `service`.
    pub fn new(service: T) -> Self {
        match (&service as &dyn Any).downcast_ref::<Channel>() {
            Some(channel) => Self(Route::Direct(channel.clone())),
            None => Self(Route::Stack(Arc::new(Stack::new(service)))),
        }
    }

    /// Sends one message and waits for one.
    pub async fn unary(
        &self,
        method: impl Into<Method>,
        request: impl IntoRequest<Bytes>,
    ) -> Result<Response<Bytes>, Status> {
        let request = request.into_request().map(Body::from).with_method(method);
        self.call(request).await?.into_unary().await
    }

    /// Makes a call of any shape. The request's deadline covers waiting for the stack too.
    #[inline(always)]
    pub fn call(
        &self,
        request: Request<Body>,
    ) -> impl Future<Output = Result<Response<Body>, Status>> + Send + Unpin + use<T> {
        self.start(request)
    }

    /// The channel, if nothing is round it.
    #[inline(always)]
    pub(crate) fn channel(&self) -> Option<&Channel> {
        match &self.0 {
            Route::Direct(channel) => Some(channel),
            Route::Stack(_) => None,
        }
    }

    #[inline(always)]
    pub(crate) fn start(&self, request: Request<Body>) -> ResponseFuture {
        match &self.0 {
            Route::Direct(channel) => channel.start(request),
            Route::Stack(stack) => ResponseFuture::of(Box::pin(stack.clone().call(request))),
        }
    }
}

impl<T> Clone for Client<T> {
    fn clone(&self) -> Self {
        Self(match &self.0 {
            Route::Direct(channel) => Route::Direct(channel.clone()),
            Route::Stack(stack) => Route::Stack(stack.clone()),
        })
    }
}

impl<T> fmt::Debug for Client<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}

/// Serves unary calls with a tower service from `Request<Bytes>` to `Response<Bytes>`.
#[derive(Clone, Debug)]
pub struct Unary<S>(S);

impl<S> Unary<S> {
    /// Wraps `service`, for [`add_named_service`](crate::Server::add_named_service).
    pub fn new(service: S) -> Self {
        Self(service)
    }
}

impl<S> Service<Request<Body>> for Unary<S>
where
    S: Service<Request<Bytes>, Response = Response<Bytes>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static,
{
    type Response = Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response<Body>, Status>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        self.0.poll_ready(cx).map_err(Status::from_error)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        request.head.enter_handler();
        // The instance that was made ready is the one that must take the call.
        let unready = self.0.clone();
        let mut service = std::mem::replace(&mut self.0, unready);
        Box::pin(async move {
            let response = service.call(request.into_unary().await?).await;
            Ok(response.map_err(Status::from_error)?.map(Body::from))
        })
    }
}
