//! A native call as an HTTP exchange, with a service in this process or with a gRPC server.

use std::{mem, time::Instant};

use http::Uri;
use rdma_rpc::{
    Body, Request, Response, Status,
    http_mapping::{Encoding, headers, timeout},
    metadata::MetadataMap,
};
use tonic::body::Body as HttpBody;

use crate::{Direction, frames, messages, status};

/// Most calls have the path of the one before, so `last_uri` saves parsing it again.
pub(crate) fn http_request(
    body: Body,
    head: &mut Request<()>,
    last_uri: &mut Uri,
) -> Result<http::Request<HttpBody>, Status> {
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

    *request.extensions_mut() = mem::take(head.extensions_mut());
    Ok(request)
}

pub(crate) fn native_response(
    response: http::Response<HttpBody>,
    max_message: usize,
) -> Result<Response<Body>, Status> {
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
    let (body, trailers) = messages::from_http(
        body,
        Direction::Response,
        Encoding::of(&head.headers)?,
        max_message,
    );
    let mut response = Response::new(body);
    // Setting any of these allocates, and most responses have none.
    if !metadata.is_empty() || !trailers.is_empty() || !head.extensions.is_empty() {
        *response.metadata_mut() = metadata;
        *response.trailers_mut() = trailers;
        *response.extensions_mut() = head.extensions;
    }
    Ok(response)
}
