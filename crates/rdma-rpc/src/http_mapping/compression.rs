//! Undoing the compression that a gRPC client has applied to its messages.

use std::io::{self, Read};

use bytes::Bytes;
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use http::{HeaderMap, HeaderValue};
use ruzstd::decoding::StreamingDecoder;

use crate::Status;

/// What RFC 9659 allows in HTTP. The decoder allocates as much as a message asks for.
const MAX_ZSTD_WINDOW: u64 = 8 << 20;

/// The value of `grpc-encoding`.
#[derive(Clone, Copy, Debug)]
pub enum Encoding {
    Identity,
    Gzip,
    Deflate,
    Zstd,
}

impl Encoding {
    pub const ACCEPTED: HeaderValue = HeaderValue::from_static("identity,deflate,gzip,zstd");

    #[inline]
    pub fn of(headers: &HeaderMap) -> Result<Self, Status> {
        match super::headers::find(headers, "grpc-encoding").map(HeaderValue::as_bytes) {
            None | Some(b"identity") => Ok(Self::Identity),
            Some(b"gzip") => Ok(Self::Gzip),
            Some(b"deflate") => Ok(Self::Deflate),
            Some(b"zstd") => Ok(Self::Zstd),
            Some(other) => Err(Status::unimplemented(format!(
                "the compression \"{}\" is not gzip, deflate or zstd",
                other[..other.len().min(32)].escape_ascii()
            ))),
        }
    }

    /// Gives `None`, without going on, if the message comes to more than `limit` bytes.
    pub fn decompress(self, message: &[u8], limit: usize) -> Result<Option<Bytes>, Status> {
        let mut plain = Vec::new();
        let mut read =
            |decoder: &mut dyn Read| decoder.take(limit as u64 + 1).read_to_end(&mut plain);
        let outcome = match self {
            Self::Identity => Err(io::Error::other("the call has no grpc-encoding")),
            Self::Gzip => read(&mut MultiGzDecoder::new(message)),
            Self::Deflate => read(&mut ZlibDecoder::new(message)),
            Self::Zstd => StreamingDecoder::new_with_max_window_size(message, MAX_ZSTD_WINDOW)
                .map_err(io::Error::other)
                .and_then(|mut decoder| read(&mut decoder)),
        };
        let failed = |error| Status::internal(format!("cannot read a compressed message: {error}"));
        Ok((outcome.map_err(failed)? <= limit).then(|| plain.into()))
    }
}
