//! gRPC's messages within an HTTP body.

use std::{
    mem,
    task::{Context, Poll},
};

use bytes::{Buf, Bytes, BytesMut};

use crate::{Body, Status};

/// Before each message: a compression flag, and the length in big-endian order.
pub const PREFIX: usize = 5;
/// Up to this size, copying a message is cheaper than keeping the buffer that it lies in.
pub const COPY_LIMIT: usize = 1024;

/// The prefix of a message that is not compressed.
#[inline]
pub fn prefix(len: usize) -> Result<[u8; PREFIX], Status> {
    let too_long = |_| Status::resource_exhausted("gRPC has no messages of 4 GiB or more");
    let [a, b, c, d] = u32::try_from(len).map_err(too_long)?.to_be_bytes();
    Ok([0, a, b, c, d])
}

/// Adds a small message, with its prefix.
#[inline]
pub fn append(framed: &mut Vec<u8>, message: &[u8]) {
    let [a, b, c, d] = u32::try_from(message.len())
        .expect("it is small")
        .to_be_bytes();
    framed.reserve(PREFIX + message.len());
    framed.extend_from_slice(&[0, a, b, c, d]);
    framed.extend_from_slice(message);
}

/// Adds the small messages of `body` that have arrived already, until there are `enough` bytes.
pub fn append_arrived(framed: &mut Vec<u8>, body: &mut Body, enough: usize, cx: &mut Context<'_>) {
    while framed.len() < enough
        && let Poll::Ready(Some(message)) = body.poll_plain(cx)
    {
        append(framed, &message);
    }
}

/// Cuts the chunks of a body into messages.
#[derive(Debug, Default)]
pub struct Deframer {
    /// What is left of the last chunk.
    chunk: Bytes,
    /// The start of a message that spans chunks.
    partial: BytesMut,
}

/// One message, without its prefix.
#[derive(Debug)]
pub enum Framed {
    /// As it is.
    Plain(Bytes),
    /// In the call's [`Encoding`](super::Encoding).
    Compressed(Bytes),
}

/// The size, with its prefix, of the message at the start of `bytes`, as far as it is known.
#[inline]
fn framed_len(bytes: &[u8]) -> Result<usize, Status> {
    match *bytes {
        [0 | 1, a, b, c, d, ..] => {
            Ok(PREFIX.saturating_add(u32::from_be_bytes([a, b, c, d]) as usize))
        }
        [] | [0 | 1, ..] => Ok(PREFIX),
        [flag, ..] => Err(Status::internal(format!(
            "the body is not gRPC: a message begins with the flag {flag}"
        ))),
    }
}

impl Framed {
    fn unwrap(mut framed: Bytes) -> Self {
        let flag = framed[0];
        framed.advance(PREFIX);
        match flag {
            0 => Self::Plain(framed),
            _ => Self::Compressed(framed),
        }
    }
}

impl Deframer {
    /// Only once [`next_message`](Self::next_message) has found none.
    #[inline]
    pub fn push(&mut self, chunk: Bytes) {
        self.chunk = chunk;
    }

    /// The next message, if it is all here, is not compressed, and is small and within `most` bytes.
    #[inline]
    pub fn next_small(&mut self, most: usize) -> Option<Bytes> {
        let ([0, a, b, c, d, rest @ ..], true) = (&self.chunk[..], self.partial.is_empty()) else {
            return None;
        };
        let len = u32::from_be_bytes([*a, *b, *c, *d]) as usize;
        let message = rest
            .get(..len)
            .filter(|_| len <= most.min(COPY_LIMIT - PREFIX))?;
        let message = Bytes::copy_from_slice(message);
        self.chunk.advance(PREFIX + len);
        Some(message)
    }

    /// The next message, once all of it has arrived.
    #[inline]
    pub fn next_message(&mut self) -> Result<Option<Framed>, Status> {
        while !self.chunk.is_empty() {
            if let Some(message) = self.next_small(usize::MAX) {
                return Ok(Some(Framed::Plain(message)));
            } else if self.partial.is_empty() {
                let len = framed_len(&self.chunk)?;
                if len <= self.chunk.len() {
                    return Ok(Some(Framed::unwrap(self.chunk.split_to(len))));
                }
            }
            let missing = framed_len(&self.partial)? - self.partial.len();
            let piece = self.chunk.split_to(missing.min(self.chunk.len()));
            self.partial.extend_from_slice(&piece);
            if self.partial.len() == framed_len(&self.partial)? {
                return Ok(Some(Framed::unwrap(mem::take(&mut self.partial).freeze())));
            }
        }
        Ok(None)
    }

    /// Whether it has no part of any message.
    pub fn is_empty(&self) -> bool {
        self.chunk.is_empty() && self.partial.is_empty()
    }

    /// The size of the message that has begun to arrive, once that is known.
    pub fn awaited_len(&self) -> Option<usize> {
        let known = self.partial.get(..PREFIX)?;
        Some(framed_len(known).ok()? - PREFIX)
    }

    /// Whether the message that has partly arrived is a compressed one.
    pub fn awaits_compressed(&self) -> bool {
        self.partial.starts_with(&[1])
    }

    /// Allocates for the rest of that message at once.
    pub fn make_room(&mut self) {
        let len = self.awaited_len().map_or(0, |len| PREFIX + len);
        self.partial.reserve(len.saturating_sub(self.partial.len()));
    }

    /// The body has ended.
    #[inline]
    pub fn finish(&self) -> Result<(), Status> {
        match self.partial.is_empty() {
            true => Ok(()),
            false => Err(Status::internal(
                "the body ended in the middle of a message",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn messages_survive_any_chunking_and_a_cut_is_noticed(
            sizes in prop::collection::vec(prop_oneof![0..8usize, 1010..1030usize], 1..8),
            chunk in 1..3000usize,
        ) {
            let messages: Vec<_> = (0..).zip(&sizes).map(|(byte, len)| vec![byte; *len]).collect();
            let frame = |message: &Vec<u8>| [&prefix(message.len()).unwrap(), &message[..]].concat();
            let body: Vec<u8> = messages.iter().flat_map(frame).collect();
            for cut in [0, 1] {
                let (mut deframer, mut found) = (Deframer::default(), Vec::new());
                for chunk in body[..body.len() - cut].chunks(chunk) {
                    deframer.push(Bytes::copy_from_slice(chunk));
                    while let Some(Framed::Plain(message)) = deframer.next_message().unwrap() {
                        found.push(message.to_vec());
                    }
                }
                prop_assert_eq!(&found[..], &messages[..messages.len() - cut]);
                prop_assert_eq!(deframer.finish().is_ok(), cut == 0);
            }
        }
    }
}
