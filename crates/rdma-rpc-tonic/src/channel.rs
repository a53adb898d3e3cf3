//! The client's side: tonic's HTTP requests become native calls.

use std::{
    any::Any,
    fmt, mem,
    task::{Context, Poll},
};

use futures::future::BoxFuture;
use http::header::CONTENT_TYPE;
use rdma_rpc::{
    Body, Error, Method, Request, Response, RpcService, Status, ToAddress,
    channel::Route,
    http_mapping::{Encoding, headers, timeout},
    raw,
};
use tonic::body::Body as HttpBody;

use crate::{Direction, frames, messages, status};

/// What a generated tonic client takes in place of `tonic::transport::Channel`.
///
/// It reconnects by itself, and clones share its connections. It is always ready: a call does
/// its own waiting, within its deadline, and reports its own failure.
///
/// A [`Route`] among a request's extensions routes it. On a channel that balances, a response has its server's
/// [`Address`](rdma_rpc::Address) among its extensions, and [`server_of`](crate::server_of) gives that of a failure.
pub struct Channel<T = rdma_rpc::Channel> {
    client: raw::Client<T>,
    /// Most calls have the path of the one before, which is then not copied again.
    last_method: Method,
    /// It costs three allocations, which a channel to one server is spared.
    names_servers: bool,
}

impl Channel {
    /// Connects with default settings.
    pub async fn connect(address: impl ToAddress) -> Result<Self, Error> {
        rdma_rpc::Channel::connect(address).await.map(Self::new)
    }
}

impl<T: RpcService> Channel<T> {
    /// Calls through a native channel with any settings, or through native layers around one.
    pub fn new(channel: T) -> Self {
        let bare = (&channel as &dyn Any).downcast_ref();
        Self {
            names_servers: bare.is_none_or(rdma_rpc::Channel::balances),
            client: raw::Client::new(channel),
            last_method: Method::from_static(""),
        }
    }
}

impl<T: RpcService> tower::Service<http::Request<HttpBody>> for Channel<T> {
    type Response = http::Response<HttpBody>;
    type Error = tonic::Status;
    type Future = BoxFuture<'static, Result<Self::Response, tonic::Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), tonic::Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<HttpBody>) -> Self::Future {
        let call =
            native_request(request, &mut self.last_method).map(|request| self.client.call(request));
        let names_servers = self.names_servers;
        Box::pin(async move {
            match call.map_err(status::to_tonic)?.await {
                Ok(mut response) => {
                    if let Some(server) = response.server().filter(|_| names_servers).cloned() {
                        response.extensions_mut().insert(server);
                    }
                    http_response(response).map_err(status::to_tonic)
                }
                // As over HTTP/2, layers see a server's status as a response, and a failure
                // to reach it as an error.
                Err(failure) if status::is_local(&failure) => Err(status::to_tonic(failure)),
                Err(failure) => {
                    let mut response = http::Response::default();
                    *response.headers_mut() = headers::from_failure(&failure);
                    if let Some(server) = failure.server().filter(|_| names_servers) {
                        status::name_server(response.headers_mut(), server);
                    }
                    response.headers_mut().insert(CONTENT_TYPE, headers::GRPC);
                    *response.version_mut() = http::Version::HTTP_2;
                    Ok(response)
                }
            }
        })
    }
}

fn native_request(
    request: http::Request<HttpBody>,
    last_method: &mut Method,
) -> Result<Request<Body>, Status> {
    let (mut head, body) = request.into_parts();
    let metadata = headers::to_metadata(&head.headers)?;
    let timeout = timeout::read(&head.headers)?;
    let encoding = Encoding::of(&head.headers)?;
    let (body, _) = messages::from_http(body, Direction::Request, encoding, messages::ANY_SIZE);
    if last_method.path() != head.uri.path() {
        // The shape of the method is unknown here. A reply that comes whole is still taken whole.
        *last_method = Method::new(head.uri.path()).server_streaming();
    }
    let mut request = Request::new(body).with_method(last_method.clone());
    if let Some(route) = head.extensions.remove::<Route>() {
        request = request.with_route(route);
    }
    *request.metadata_mut() = metadata;
    *request.extensions_mut() = head.extensions;
    if let Some(timeout) = timeout {
        request.set_timeout(timeout);
    }
    Ok(request)
}

fn http_response(response: Response<Body>) -> Result<http::Response<HttpBody>, Status> {
    let (body, mut head) = response.split();
    frames::refuse_attachment(head.attachment())?;
    let trailers = head.trailers().clone();
    let mut response = http::Response::new(frames::to_http(body, Direction::Response, trailers));
    *response.headers_mut() = headers::from_head(head.metadata(), false)?;
    if !head.extensions().is_empty() {
        *response.extensions_mut() = mem::take(head.extensions_mut());
    }
    *response.version_mut() = http::Version::HTTP_2;
    Ok(response)
}

impl<T> Clone for Channel<T> {
    fn clone(&self) -> Self {
        Self {
            client: self.client.clone(),
            last_method: self.last_method.clone(),
            names_servers: self.names_servers,
        }
    }
}

impl<T> fmt::Debug for Channel<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel").finish_non_exhaustive()
    }
}
