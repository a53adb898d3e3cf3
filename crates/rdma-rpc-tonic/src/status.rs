//! The outcome of a call, in native form, in tonic's, and as headers.

use std::{error::Error, iter::successors, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode};
use percent_encoding::percent_decode;
use rdma_rpc::{Address, Code, Status, http_mapping::headers, metadata::MetadataMap};
use tower::BoxError;

/// Whether the handler may have seen a call that failed on a [`Channel`](crate::Channel).
///
/// If not, it is safe to make the call again. See [`rdma_rpc::Status::may_have_run`].
pub fn may_have_run(status: &tonic::Status) -> bool {
    native_of(status).is_none_or(Status::may_have_run)
}

/// tonic keeps nothing of a response that is a failure but its headers.
const SERVER: &str = "rdma-rpc-server";

/// The server on which a call of a balancing [`Channel`](crate::Channel) failed before its response began. See
/// [`rdma_rpc::Status::server`].
pub fn server_of(status: &tonic::Status) -> Option<Address> {
    match native_of(status) {
        Some(native) => native.server().cloned(),
        None => status.metadata().get(SERVER)?.to_str().ok()?.parse().ok(),
    }
}

pub(crate) fn name_server(headers: &mut HeaderMap, server: &Address) {
    if let Ok(value) = HeaderValue::try_from(server.to_string()) {
        headers.insert(SERVER, value);
    }
}

fn native_of(status: &tonic::Status) -> Option<&Status> {
    successors(status.source(), |&error| error.source()).find_map(|error| error.downcast_ref())
}

/// Whether a status holds something that headers would lose.
pub(crate) fn is_local(status: &Status) -> bool {
    !status.may_have_run() || status.source().is_some()
}

pub(crate) fn to_tonic(status: Status) -> tonic::Status {
    let mut converted = without_source(&status);
    if is_local(&status) {
        converted.set_source(Arc::new(status));
    }
    converted
}

fn without_source(status: &Status) -> tonic::Status {
    match headers::from_metadata(status.metadata()) {
        Ok(headers) => tonic::Status::with_details_and_metadata(
            tonic::Code::from_i32(headers::failure_code(status) as i32),
            status.message(),
            Bytes::copy_from_slice(status.details()),
            tonic::metadata::MetadataMap::from_headers(headers),
        ),
        Err(unsendable) => without_source(&unsendable),
    }
}

/// The trailers or the failure that `headers` tell of, if they have a status.
///
/// tonic's own reader of these panics on details that are not base64.
pub(crate) fn from_headers(headers: &HeaderMap) -> Option<Result<MetadataMap, Status>> {
    let code = tonic::Code::from_bytes(headers::find(headers, "grpc-status")?.as_bytes());
    Some(headers::to_metadata(headers).and_then(|metadata| {
        if code == tonic::Code::Ok {
            return Ok(metadata);
        }
        let value = |name| headers.get(name).map_or(&[][..], HeaderValue::as_bytes);
        let (message, details) = ("grpc-message", "grpc-status-details-bin");
        let mut status = Status::with_details(
            Code::from_i32(code as i32),
            percent_decode(value(message)).decode_utf8_lossy(),
            headers::decode(details, value(details))?.into(),
        );
        *status.metadata_mut() = metadata;
        Err(status)
    }))
}

/// The status for the error of an HTTP service or body.
pub(crate) fn from_error(error: impl Into<BoxError>) -> Status {
    let status = match tonic::Status::try_from_error(error.into()) {
        Ok(status) => status,
        Err(other) => return Status::from_error(other),
    };
    let code = Code::from_i32(status.code() as i32);
    let details = Bytes::copy_from_slice(status.details());
    let mut converted = Status::with_details(code, status.message(), details);
    match headers::to_metadata(status.metadata().as_ref()) {
        Ok(metadata) => *converted.metadata_mut() = metadata,
        Err(unsendable) => return unsendable,
    }
    converted
}

/// gRPC's reading of a plain HTTP failure, such as a layer's 401.
pub(crate) fn from_http(status: StatusCode) -> Status {
    let code = match status.as_u16() {
        400 => Code::Internal,
        401 => Code::Unauthenticated,
        403 => Code::PermissionDenied,
        404 => Code::Unimplemented,
        429 | 502..=504 => Code::Unavailable,
        _ => Code::Unknown,
    };
    Status::new(code, format!("the service answered with HTTP {status}"))
}
