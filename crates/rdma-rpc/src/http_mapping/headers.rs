//! HTTP headers, whose binary values are in base64, and native metadata, whose values are raw.

use std::sync::LazyLock;

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{CONTENT_TYPE, TE},
};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::{
    Code, Status,
    metadata::{ENTRY_OVERHEAD, MetadataMap},
};

/// The content type of a call.
pub const GRPC: HeaderValue = HeaderValue::from_static("application/grpc");
/// The trailer with a status's code.
pub const STATUS: HeaderName = HeaderName::from_static("grpc-status");
/// The one with its message, percent-encoded.
pub const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
/// The one with its details, in base64.
pub const DETAILS: HeaderName = HeaderName::from_static("grpc-status-details-bin");

/// gRPC writes no padding, and must accept it.
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_encode_padding(false)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// A `HeaderMap` panics when it outgrows 24,576 entries, and tonic joins headers with trailers.
const MAX_ENTRIES: usize = 4096;

/// Headers that describe the HTTP exchange. They never travel, and a peer cannot set them: it
/// could otherwise forge a status, or turn on compression.
fn is_reserved(name: &str) -> bool {
    matches!(
        name,
        "content-length"
            | "content-type"
            | "grpc-accept-encoding"
            | "grpc-encoding"
            | "grpc-message"
            | "grpc-status"
            | "grpc-status-details-bin"
            | "grpc-timeout"
            | "te"
    )
}

/// Among a call's few headers, this is quicker than hashing the name.
#[inline]
pub fn find<'a>(headers: &'a HeaderMap, wanted: &str) -> Option<&'a HeaderValue> {
    let is_wanted = |(name, _): &(&HeaderName, _)| name.as_str() == wanted;
    headers.iter().find(is_wanted).map(|(_, value)| value)
}

/// For headers that this process has made.
#[inline]
pub fn to_metadata(headers: &HeaderMap) -> Result<MetadataMap, Status> {
    to_metadata_within(headers, usize::MAX)
}

/// It stops at `max_metadata`, since each value of a header gets its own copy of the name.
pub fn to_metadata_within(headers: &HeaderMap, max_metadata: usize) -> Result<MetadataMap, Status> {
    let (mut metadata, mut size) = (MetadataMap::new(), 0);
    let mut append = |name: &str, value: &[u8]| {
        size += name.len() + value.len() + ENTRY_OVERHEAD;
        if size > max_metadata {
            return Err(Status::resource_exhausted(format!(
                "the metadata is over the receiver's max_metadata limit of {max_metadata} B"
            )));
        }
        metadata.append_bytes(name, value);
        Ok(())
    };
    for (name, value) in headers {
        let (name, value) = (name.as_str(), value.as_bytes());
        if is_reserved(name) {
            continue;
        } else if name.ends_with("-bin") {
            // HTTP may join the values of one name with commas.
            for part in value.split(|byte| *byte == b',') {
                append(name, &decode(name, part.trim_ascii())?)?;
            }
        } else {
            append(name, value)?;
        }
    }
    Ok(metadata)
}

/// Metadata as headers, with none of gRPC's own.
pub fn from_metadata(metadata: &MetadataMap) -> Result<HeaderMap, Status> {
    extended(HeaderMap::new(), metadata)
}

/// The headers of a request, or of a response.
pub fn from_head(metadata: &MetadataMap, is_request: bool) -> Result<HeaderMap, Status> {
    static REQUEST: LazyLock<HeaderMap> = LazyLock::new(|| {
        let te = (TE, HeaderValue::from_static("trailers"));
        HeaderMap::from_iter([(CONTENT_TYPE, GRPC), te])
    });
    static RESPONSE: LazyLock<HeaderMap> =
        LazyLock::new(|| HeaderMap::from_iter([(CONTENT_TYPE, GRPC)]));
    // Cloning a map hashes nothing, and takes half the time of filling one.
    extended(
        if is_request { &*REQUEST } else { &*RESPONSE }.clone(),
        metadata,
    )
}

fn extended(mut headers: HeaderMap, metadata: &MetadataMap) -> Result<HeaderMap, Status> {
    if metadata.is_empty() {
        return Ok(headers);
    }
    let too_many = || {
        Status::resource_exhausted(format!(
            "metadata of {} entries is over the limit of {MAX_ENTRIES} for HTTP",
            metadata.len()
        ))
    };
    if metadata.len() > MAX_ENTRIES {
        return Err(too_many());
    }
    for (key, value) in metadata.iter().filter(|(key, _)| !is_reserved(key)) {
        let value = match key.ends_with("-bin") {
            true => HeaderValue::try_from(BASE64.encode(value.as_bytes())),
            false => HeaderValue::from_bytes(value.as_bytes()),
        };
        let (Ok(name), Ok(value)) = (HeaderName::try_from(key), value) else {
            let text = format!("the metadata entry {key:?} is not a valid HTTP header");
            return Err(Status::internal(text));
        };
        headers.try_append(name, value).map_err(|_| too_many())?;
    }
    Ok(headers)
}

/// The bytes of a `-bin` header. An error has its `name`.
pub fn decode(name: &str, value: &[u8]) -> Result<Vec<u8>, Status> {
    let invalid = |error| Status::internal(format!("the header {name:?} is not base64: {error}"));
    BASE64.decode(value).map_err(invalid)
}

/// The trailers of a response that ends cleanly.
pub fn from_success(trailers: &MetadataMap) -> Result<HeaderMap, Status> {
    static OK: LazyLock<HeaderMap> =
        LazyLock::new(|| HeaderMap::from_iter([(STATUS, HeaderValue::from_static("0"))]));
    extended(OK.clone(), trailers)
}

/// The trailers of a response that failed.
pub fn from_failure(status: &Status) -> HeaderMap {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    let mut headers = match from_metadata(status.metadata()) {
        Ok(headers) => headers,
        Err(unsendable) => return from_failure(&unsendable),
    };
    headers.insert(STATUS, (failure_code(status) as i32).into());
    let mut message = utf8_percent_encode(status.message(), ESCAPED).to_string();
    // HTTP would trim a space at either end.
    if message.starts_with(' ') {
        message.replace_range(..1, "%20");
    }
    if message.ends_with(' ') {
        message.replace_range(message.len() - 1.., "%20");
    }
    let details = BASE64.encode(status.details());
    for (name, text) in [(MESSAGE, message), (DETAILS, details)] {
        if let Some(value) = HeaderValue::try_from(text).ok().filter(|it| !it.is_empty()) {
            headers.insert(name, value);
        }
    }
    headers
}

/// A failure must not read as a clean end.
pub fn failure_code(status: &Status) -> Code {
    match status.code() {
        Code::Ok => Code::Unknown,
        code => code,
    }
}
