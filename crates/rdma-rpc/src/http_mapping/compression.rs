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
    /// No compression.
    Identity,
    /// RFC 1952.
    Gzip,
    /// zlib's format, RFC 1950.
    Deflate,
    /// RFC 8878.
    Zstd,
}

impl Encoding {
    /// The value of `grpc-accept-encoding` that lists them all.
    pub const ACCEPTED: HeaderValue = HeaderValue::from_static("identity,deflate,gzip,zstd");

    /// The one that these headers name. An unknown one is an error.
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

    /// Gives the message if it comes to at most `kept` bytes, and otherwise its size. That is counted no further
    /// than one byte past `most`.
    pub fn decompress(
        self,
        message: &[u8],
        kept: usize,
        most: usize,
    ) -> Result<Result<Bytes, usize>, Status> {
        let mut plain = Plain {
            bytes: Vec::new(),
            size: 0,
            kept,
            most,
        };
        let outcome = match self {
            Self::Identity => Err(io::Error::other("the call has no grpc-encoding")),
            Self::Gzip => plain.read(MultiGzDecoder::new(message)),
            Self::Deflate => plain.read(ZlibDecoder::new(message)),
            Self::Zstd => plain.read_zstd(message),
        };
        let failed = |error| Status::internal(format!("cannot read a compressed message: {error}"));
        outcome.map_err(failed)?;
        if plain.size > kept {
            return Ok(Err(plain.size));
        }
        plain.bytes.shrink_to_fit();
        Ok(Ok(plain.bytes.into()))
    }
}

struct Plain {
    bytes: Vec<u8>,
    size: usize,
    kept: usize,
    most: usize,
}

impl Plain {
    fn read(&mut self, decoder: impl Read) -> io::Result<()> {
        let mut decoder = decoder.take((self.most - self.size) as u64 + 1);
        let room = self.kept.saturating_sub(self.size) as u64;
        self.size += (&mut decoder).take(room).read_to_end(&mut self.bytes)?;
        self.size += io::copy(&mut decoder, &mut io::sink())? as usize;
        Ok(())
    }

    /// A message may have several frames, and the decoder stops after one.
    fn read_zstd(&mut self, mut message: &[u8]) -> io::Result<()> {
        let mut frames = FrameDecoder::new();
        frames.set_max_window_size(MAX_ZSTD_WINDOW);
        while !message.is_empty() && self.size <= self.most {
            let decoder = StreamingDecoder::new_with_decoder(&mut message, &mut frames);
            self.read(decoder.map_err(io::Error::other)?)?;
        }
        Ok(())
    }
}
