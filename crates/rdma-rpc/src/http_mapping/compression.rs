//! Undoing the compression that a gRPC client has applied to its messages.

use std::io::{self, Read};

use bytes::Bytes;
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use http::{HeaderMap, HeaderValue};
use ruzstd::decoding::{FrameDecoder, StreamingDecoder};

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
        let outcome = match self {
            Self::Identity => Err(io::Error::other("the call has no grpc-encoding")),
            Self::Gzip => read(MultiGzDecoder::new(message), &mut plain, limit),
            Self::Deflate => read(ZlibDecoder::new(message), &mut plain, limit),
            Self::Zstd => read_zstd(message, &mut plain, limit),
        };
        let failed = |error| Status::internal(format!("cannot read a compressed message: {error}"));
        outcome.map_err(failed)?;
        plain.shrink_to_fit();
        Ok((plain.len() <= limit).then(|| plain.into()))
    }
}

/// Stops one byte past `limit`.
fn read(decoder: impl Read, plain: &mut Vec<u8>, limit: usize) -> io::Result<()> {
    let room = (limit - plain.len()) as u64;
    decoder.take(room + 1).read_to_end(plain).map(drop)
}

/// A message may have several frames, and the decoder stops after one.
fn read_zstd(mut message: &[u8], plain: &mut Vec<u8>, limit: usize) -> io::Result<()> {
    let mut frames = FrameDecoder::new();
    frames.set_max_window_size(MAX_ZSTD_WINDOW);
    while !message.is_empty() && plain.len() <= limit {
        let decoder = StreamingDecoder::new_with_decoder(&mut message, &mut frames);
        read(decoder.map_err(io::Error::other)?, plain, limit)?;
    }
    Ok(())
}
