//! The server's side: native calls become HTTP requests for tonic.

use std::{
    mem,
    task::{Context, Poll},
    time::Instant,
};

use bytes::Bytes;
use futures::future::BoxFuture;
use http::Uri;
use rdma_rpc::{
    Body, Request, Response, Status,
    http_mapping::{Encoding, headers, timeout},
    metadata::MetadataMap,
};
use tonic::body::Body as HttpBody;
use tower::{BoxError, Service};

use crate::{Direction, frames, messages, status};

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
    /// Most calls have the path of the one before, which is then not parsed again.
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
            http_request(request, &mut self.last_uri).map(|request| self.inner.call(request));
        Box::pin(async move {
            let response = call?.await.map_err(status::from_error)?;
            native_response(response.map(HttpBody::new))
        })
    }
}

fn http_request(
    request: Request<Body>,
    last_uri: &mut Uri,
) -> Result<http::Request<HttpBody>, Status> {
    let (body, mut head) = request.split();
    frames::refuse_attachment(head.attachment())?;
    let body = frames::to_http(body, Direction::Request, MetadataMap::new());
    let mut request = http::Request::new(body);
    *request.method_mut() = http::Method::POST;
    *request.version_mut() = http::Version::HTTP_2;
    let method = head.method();
    if last_uri
        .path_and_query()
        .is_none_or(|last| last != method.path())
    {
        *last_uri = method.path().parse().map_err(|error| {
            Status::unimplemented(format!(
                "the method {method:?} is not an HTTP path: {error}"
            ))
        })?;
    }
    *request.uri_mut() = last_uri.clone();

    let headers = request.headers_mut();
    *headers = headers::from_head(head.metadata(), true)?;
    if let Some(deadline) = head.deadline() {
        timeout::write(headers, deadline.saturating_duration_since(Instant::now()));
    }

    let extensions = request.extensions_mut();
    *extensions = mem::take(head.extensions_mut());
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

fn native_response(response: http::Response<HttpBody>) -> Result<Response<Body>, Status> {
    let (head, body) = response.into_parts();
    // A status among the headers is the whole response, and they count as its trailers.
    if let Some(outcome) = status::from_headers(&head.headers) {
        let mut response = Response::new(Body::empty());
        *response.trailers_mut() = outcome?;
        return Ok(response);
    }
    let metadata = headers::to_metadata(&head.headers)?;
    if head.status != http::StatusCode::OK {
        let mut failure = status::from_http(head.status);
        *failure.metadata_mut() = metadata;
        return Err(failure);
    }
    let (body, trailers) =
        messages::from_http(body, Direction::Response, Encoding::of(&head.headers)?);
    let mut response = Response::new(body);
    // Setting any of these allocates, and most responses have none.
    if !metadata.is_empty() || !trailers.is_empty() || !head.extensions.is_empty() {
        *response.metadata_mut() = metadata;
        *response.trailers_mut() = trailers;
        *response.extensions_mut() = head.extensions;
    }
    Ok(response)
}
