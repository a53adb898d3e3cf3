//! A function that sees each request before it goes on, on a client or a server.

use std::{
    fmt,
    future::{Ready, ready},
    task::{Context, Poll},
};

use futures::{
    TryFutureExt,
    future::{Either, MapErr},
};
use tower::{Layer, Service};

use crate::{Body, Request, Response, RpcService, Status};

/// Changes a request's metadata, deadline or extensions, or refuses it.
///
/// Any closure from `Request<()>` to `Result<Request<()>, Status>` is one. On a server it runs
/// before a large message or an attachment has been taken from the client. A deadline that it sets
/// there ends the call like the client's own, if it is the earlier of the two.
pub trait Interceptor {
    /// Sees one request, without its message.
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status>;
}

impl<F: FnMut(Request<()>) -> Result<Request<()>, Status>> Interceptor for F {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        self(request)
    }
}

/// Puts an [`Interceptor`] in front of a service.
///
/// ```
/// use rdma_rpc::{Request, Server, Status, interceptor::InterceptorLayer};
///
/// let server = Server::builder().layer(InterceptorLayer::new(|request: Request<()>| {
///     match request.metadata().get("tenant") {
///         Some(_) => Ok(request),
///         None => Err(Status::unauthenticated("name your tenant")),
///     }
/// }));
/// ```
#[derive(Clone)]
pub struct InterceptorLayer<I>(I);

impl<I> InterceptorLayer<I> {
    /// A layer of this interceptor.
    pub fn new(interceptor: I) -> Self {
        Self(interceptor)
    }
}

impl<S, I: Clone> Layer<S> for InterceptorLayer<I> {
    type Service = InterceptedService<S, I>;

    fn layer(&self, inner: S) -> Self::Service {
        InterceptedService::new(inner, self.0.clone())
    }
}

/// A service behind an [`Interceptor`].
#[derive(Clone)]
pub struct InterceptedService<S, I> {
    inner: S,
    interceptor: I,
}

impl<S, I> InterceptedService<S, I> {
    /// Puts `interceptor` in front of `inner`.
    pub fn new(inner: S, interceptor: I) -> Self {
        Self { inner, interceptor }
    }
}

impl<S: RpcService, I: Interceptor> Service<Request<Body>> for InterceptedService<S, I> {
    type Response = Response<Body>;
    type Error = Status;
    type Future =
        Either<MapErr<S::Future, fn(S::Error) -> Status>, Ready<Result<Response<Body>, Status>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        self.inner.poll_ready(cx).map_err(Status::from_error)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (body, mut head) = request.split();
        // An interceptor that makes a new request must not lose these.
        let (method, attachment) = (head.method().clone(), head.take_attachment());
        let (origin, route) = (head.head.origin.clone(), head.route().cloned());
        let intercepted = self.interceptor.call(head).and_then(|mut head| {
            head.head.add_attachment(attachment)?;
            Ok(head)
        });
        match intercepted {
            Ok(mut head) => {
                head.head.origin.restore(origin);
                if let (Some(route), None) = (route, head.route()) {
                    head = head.with_route(route);
                }
                head.head.enforce_deadline();
                let future = self.inner.call(head.map(|()| body).with_method(method));
                Either::Left(future.map_err(Status::from_error as _))
            }
            Err(status) => Either::Right(ready(Err(status.ran(false)))),
        }
    }
}

impl<S: crate::server::NamedService, I> crate::server::NamedService for InterceptedService<S, I> {
    const NAME: &'static str = S::NAME;
    const FILE_DESCRIPTOR_SET: &'static [u8] = S::FILE_DESCRIPTOR_SET;
}

impl<I> fmt::Debug for InterceptorLayer<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InterceptorLayer").finish_non_exhaustive()
    }
}

impl<S: fmt::Debug, I> fmt::Debug for InterceptedService<S, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("InterceptedService")
            .field(&self.inner)
            .finish()
    }
}
