//! A layer that gives each call a `tracing` span, logs how it ends, and can carry its trace to the server.
//!
//! ```
//! # use rdma_rpc::{Channel, Server, raw, trace::TraceLayer};
//! # use tower::Layer;
//! # let channel = Channel::builder("mem://traced").lazy();
//! let server = Server::builder().layer(TraceLayer::server());
//! let client = raw::Client::new(TraceLayer::client().layer(channel));
//! ```

#[cfg(feature = "opentelemetry")]
mod context;

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower::{Layer, Service};
use tracing::{Span, field};

use crate::{
    Body, Code, Method, Request, Response, RpcService, Status, proto::Side, server::NamedService,
};

/// Runs each call in an info span `rpc`, and logs one event when it ends; for a stream, when that does.
///
/// The event has the `side`, `method`, `peer`, `code` and `elapsed` time, and any `error`. Its target is
/// `rdma_rpc::trace`. It is a warning for the codes that mean a fault of the server or the network, and otherwise info.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct TraceLayer {
    side: Side,
    #[cfg(feature = "opentelemetry")]
    propagates: bool,
}

impl TraceLayer {
    fn new(side: Side) -> Self {
        Self {
            side,
            #[cfg(feature = "opentelemetry")]
            propagates: false,
        }
    }

    /// For round a channel.
    pub fn client() -> Self {
        Self::new(Side::Client)
    }

    /// For [`Server::layer`](crate::Server::layer).
    pub fn server() -> Self {
        Self::new(Side::Server)
    }

    /// Also carries W3C trace context, in `traceparent` and `tracestate`. A client sends that of its span, and a server
    /// makes what it gets the parent of its own. The subscriber needs the layer of tracing-opentelemetry 0.34.
    #[cfg(feature = "opentelemetry")]
    pub fn propagate_context(mut self) -> Self {
        self.propagates = true;
        self
    }

    fn span_of(self, request: &mut Request<Body>) -> Span {
        #[cfg(feature = "opentelemetry")]
        if self.propagates {
            return context::span_of(self.side, request);
        }
        tracing::info_span!("rpc", side = self.side.name(), method = %request.method())
    }
}

impl<S> Layer<S> for TraceLayer {
    type Service = Traced<S>;

    fn layer(&self, inner: S) -> Traced<S> {
        let layer = *self;
        Traced { inner, layer }
    }
}

/// A service inside a [`TraceLayer`].
#[derive(Clone, Debug)]
pub struct Traced<S> {
    inner: S,
    layer: TraceLayer,
}

impl<S: NamedService> NamedService for Traced<S> {
    const NAME: &'static str = S::NAME;
    const FILE_DESCRIPTOR_SET: &'static [u8] = S::FILE_DESCRIPTOR_SET;
}

impl<S: RpcService> Service<Request<Body>> for Traced<S> {
    type Response = Response<Body>;
    type Error = Status;
    type Future = TracedFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        self.inner.poll_ready(cx).map_err(Status::from_error)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let (side, span) = (self.layer.side, self.layer.span_of(&mut request));
        let is_wanted = !span.is_disabled() || tracing::event_enabled!(tracing::Level::WARN);
        let call = is_wanted.then(|| Call {
            span: span.clone(),
            side,
            method: request.method().clone(),
            peer: (request.peer().filter(|_| side == Side::Server)).map(|it| it.address().clone()),
            began: Instant::now(),
            deadline: request.head.deadline,
            has_ended: false,
        });
        let inner = span.in_scope(|| self.inner.call(request));
        TracedFuture { inner, call }
    }
}

pin_project! {
    /// The response of a [`Traced`] service.
    pub struct TracedFuture<F> {
        #[pin]
        inner: F,
        call: Option<Call>,
    }
}

impl<F, E> Future for TracedFuture<F>
where
    F: Future<Output = Result<Response<Body>, E>>,
    E: Into<tower::BoxError>,
{
    type Output = Result<Response<Body>, Status>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let entered = this.call.as_ref().map(|it| it.span.enter());
        let outcome = ready!(this.inner.poll(cx)).map_err(Status::from_error);
        drop(entered);
        let Some(mut call) = this.call.take() else {
            return Poll::Ready(outcome);
        };
        if call.side == Side::Client {
            call.peer = outcome
                .as_ref()
                .map_or_else(Status::server, Response::server)
                .cloned();
        }
        Poll::Ready(match outcome {
            Ok(response) => {
                Ok(response.map(|body| body.observed(call.span.clone(), move |end| call.end(end))))
            }
            Err(status) => {
                call.end(Err(&status));
                Err(status)
            }
        })
    }
}

impl<F> fmt::Debug for TracedFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TracedFuture").finish_non_exhaustive()
    }
}

/// What the event at the end of a call says.
struct Call {
    span: Span,
    side: Side,
    method: Method,
    peer: Option<crate::Address>,
    began: Instant,
    deadline: Option<Instant>,
    has_ended: bool,
}

impl Call {
    fn end(&mut self, outcome: Result<(), &Status>) {
        self.has_ended = true;
        let (now, failure) = (Instant::now(), outcome.err());
        let code = match failure.map_or(Code::Ok, Status::code) {
            // A server drops its handler for either, and does not tell a layer which.
            Code::Cancelled if self.deadline.is_some_and(|at| at <= now) => Code::DeadlineExceeded,
            code => code,
        };
        #[cfg(feature = "opentelemetry")]
        context::record_end(
            &self.span,
            code,
            is_fault(code) || self.side == Side::Client && code != Code::Ok,
        );
        macro_rules! log {
            ($level:ident) => {
                tracing::$level!(
                    parent: &self.span,
                    side = self.side.name(),
                    method = %self.method,
                    peer = self.peer.as_ref().map(field::display),
                    %code,
                    elapsed = ?now - self.began,
                    error = failure.map(field::display),
                    "the call has ended",
                )
            };
        }
        if is_fault(code) {
            log!(warn)
        } else {
            log!(info)
        }
    }
}

/// The codes that OpenTelemetry counts as errors of a server.
fn is_fault(code: Code) -> bool {
    use Code::{DataLoss, DeadlineExceeded, Internal, Unavailable, Unimplemented, Unknown};
    matches!(
        code,
        Unknown | DeadlineExceeded | Unimplemented | Internal | Unavailable | DataLoss
    )
}

impl Drop for Call {
    fn drop(&mut self) {
        if !self.has_ended {
            self.end(Err(&match std::thread::panicking() {
                true => Status::internal("its service panicked"),
                false => Status::cancelled("it was given up before its response"),
            }));
        }
    }
}
