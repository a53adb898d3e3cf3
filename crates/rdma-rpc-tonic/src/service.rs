//! The server's side: native calls become HTTP requests for tonic.

use std::task::{Context, Poll};

use bytes::Bytes;
use futures::future::BoxFuture;
use http::Uri;
use rdma_rpc::{Body, Request, Response, Status};
use tonic::body::Body as HttpBody;
use tower::{BoxError, Service};

use crate::{
    exchange::{http_request, native_response},
    messages, status,
};

/// Makes a tonic service fit a [`Server`](crate::Server).
///
/// Give a generated server, with or without an interceptor, to `add_service`. Give any other
/// HTTP service, such as `tonic::service::Routes` inside tower-http layers, to `fallback_service`.
///
/// Handlers find the caller among a request's extensions, as an [`rdma_rpc::Peer`].
pub fn service<S>(service: S) -> TonicService<S> {
    TonicService {
        inner: service,
        last_uri: Uri::default(),
    }
}

/// The verified certificates that the caller showed, in place of `tonic::Request::peer_certs`, which
/// only tonic's own server can fill.
#[cfg(feature = "tls")]
pub fn peer_certs<T>(
    request: &tonic::Request<T>,
) -> Option<std::sync::Arc<Vec<rdma_rpc::tls::rustls::pki_types::CertificateDer<'static>>>> {
    request.extensions().get::<rdma_rpc::Peer>()?.certs()
}

/// A tonic service that takes native calls, from [`service`].
#[derive(Clone, Debug)]
pub struct TonicService<S> {
    inner: S,
    last_uri: Uri,
}

impl<S: tonic::server::NamedService> rdma_rpc::server::NamedService for TonicService<S> {
    const NAME: &'static str = S::NAME;
}

impl<S, B> Service<Request<Body>> for TonicService<S>
where
    S: Service<http::Request<HttpBody>, Response = http::Response<B>>,
    S::Error: Into<BoxError>,
    S::Future: Send + 'static,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response<Body>, Status>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        self.inner.poll_ready(cx).map_err(status::from_error)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let call =
            served_request(request, &mut self.last_uri).map(|request| self.inner.call(request));
        Box::pin(async move {
            let response = call?.await.map_err(status::from_error)?;
            native_response(response.map(HttpBody::new), messages::ANY_SIZE)
        })
    }
}

fn served_request(
    request: Request<Body>,
    last_uri: &mut Uri,
) -> Result<http::Request<HttpBody>, Status> {
    let (body, mut head) = request.split();
    let mut request = http_request(body, &mut head, last_uri)?;
    let extensions = request.extensions_mut();
    if let Some(peer) = head.peer() {
        extensions.insert(peer.clone());
    }
    #[cfg(feature = "remote-addr")]
    extensions.insert(tonic::transport::server::TcpConnectInfo {
        local_addr: head.local_addr(),
        remote_addr: head.remote_addr(),
    });
    Ok(request)
}
