//! One SEND: a header, then frames that each begin with their length and kind.

use bytes::{Buf, Bytes, TryGetError};

use crate::Error;

pub(crate) const HEADER: usize = 4;
pub(crate) const FRAME_HEADER: usize = 4;
/// With TLS, a packet is the plaintext of one record, which holds no more than this.
pub(crate) const TLS_PACKET: usize = 16 << 10;
/// What TLS may add to a packet: 22 B for its record, and two key updates of 27 B ahead of that.
pub(crate) const TLS_EXPANSION: usize = 76;

/// Asks for any packet in return.
pub(crate) const PING: u16 = 1;
/// The sender's last packet. It holds the reason, as text, in place of frames.
pub(crate) const CLOSE: u16 = 2;
/// The sender has had to wait for credits.
pub(crate) const SHORT: u16 = 4;

/// The kinds of frame.
pub(crate) mod kind {
    pub(crate) const DATA: u8 = 0;
    pub(crate) const HELLO: u8 = 1;
    pub(crate) const SETTINGS: u8 = 2;
    /// This one and those up to `ACK` are a [`SessionFrame`](crate::wire::session::SessionFrame).
    pub(crate) const BEGIN: u8 = 4;
    pub(crate) const BEGUN: u8 = 5;
    pub(crate) const JOIN: u8 = 6;
    pub(crate) const UNKNOWN: u8 = 7;
    pub(crate) const RESUME: u8 = 8;
    pub(crate) const ACK: u8 = 9;
    /// The next bytes of a TLS handshake. With none, the server says that it has succeeded.
    #[cfg(feature = "tls")]
    pub(crate) const TLS: u8 = 13;
    /// This one and those below `BYTES` are a [`TransferFrame`](crate::wire::transfer::TransferFrame).
    pub(crate) const RAILS: u8 = 14;
    pub(crate) const ADDRESSES: u8 = 15;
    pub(crate) const INVITE: u8 = 16;
    pub(crate) const LOST: u8 = 17;
    pub(crate) const READY: u8 = 18;
    pub(crate) const EARLY: u8 = 19;
    pub(crate) const FORGET: u8 = 20;
    pub(crate) const ASK: u8 = 21;
    pub(crate) const DONE: u8 = 22;
    pub(crate) const DECLINE: u8 = 23;
    pub(crate) const WITHDRAW: u8 = 24;
    /// A transfer's id, and its next bytes.
    pub(crate) const BYTES: u8 = 25;
    /// Unknown kinds from here up are skipped.
    pub(crate) const FIRST_OPTIONAL: u8 = 0x80;
    /// Fills a packet, to show that the path carries one.
    pub(crate) const PROBE: u8 = 0x80;

    /// Whether a session counts it and sends it again. The others speak of one link alone.
    pub(crate) fn outlives_link(kind: u8) -> bool {
        matches!(kind, DATA | ASK..=BYTES)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) credits: u16,
    /// Unknown flags are ignored.
    pub(crate) flags: u16,
}

impl Header {
    pub(crate) fn encode(self) -> [u8; HEADER] {
        (u32::from(self.credits) | u32::from(self.flags) << 16).to_le_bytes()
    }

    /// Returns the header and what follows it.
    #[inline]
    pub(crate) fn decode(packet: &[u8]) -> Result<(Self, &[u8]), Error> {
        let Some((&[a, b, c, d], rest)) = packet.split_first_chunk() else {
            let len = packet.len();
            return Err(Error::protocol(format_args!("a packet of only {len} B")));
        };
        let credits = u16::from_le_bytes([a, b]);
        let flags = u16::from_le_bytes([c, d]);
        Ok((Self { credits, flags }, rest))
    }
}

pub(crate) fn frame_header(kind: u8, len: usize) -> [u8; FRAME_HEADER] {
    (len as u32 | u32::from(kind) << 24).to_le_bytes()
}

/// The kind of the first of `frames`, and the length that it claims for its content.
pub(crate) fn peek_frame(frames: &[u8]) -> Option<(u8, usize)> {
    let &[a, b, c, kind] = frames.first_chunk()?;
    Some((kind, u32::from_le_bytes([a, b, c, 0]) as usize))
}

/// Takes the first frame off `frames`, and returns its kind and content.
#[inline]
pub(crate) fn split_frame(frames: &mut Bytes) -> Result<(u8, Bytes), Error> {
    let Some((kind, len)) = peek_frame(frames) else {
        return Err(Error::protocol("a packet ends inside a frame header"));
    };
    let left = frames.len() - FRAME_HEADER;
    if len > left {
        return Err(Error::protocol(format_args!(
            "a frame of {len} B in the last {left} B of a packet"
        )));
    }
    Ok((kind, take_content(frames, len)))
}

/// Takes off the first frame, which is whole and has `len` bytes of content.
#[inline(always)]
pub(crate) fn take_content(frames: &mut Bytes, len: usize) -> Bytes {
    frames.advance(FRAME_HEADER);
    match len == frames.len() {
        true => std::mem::take(frames),
        false => frames.split_to(len),
    }
}

/// The frame that was read, unless its kind is unknown or it is cut short.
pub(super) fn judge<T>(kind: u8, read: Result<Option<T>, TryGetError>) -> Result<T, Error> {
    match read {
        Ok(frame) => frame.ok_or_else(|| out_of_turn(kind)),
        Err(_) => Err(Error::protocol(format_args!(
            "a transport frame of kind {kind} is cut short"
        ))),
    }
}

#[cold]
pub(crate) fn out_of_turn(kind: u8) -> Error {
    Error::protocol(format_args!("a transport frame of kind {kind}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn golden_bytes() {
        let header = |credits, flags| Header { credits, flags }.encode();
        assert_eq!(header(0x0102, 0), [2, 1, 0, 0]);
        assert_eq!(header(0, PING), [0, 0, 1, 0]);
        assert_eq!(header(0, CLOSE), [0, 0, 2, 0]);
        assert_eq!(header(0, SHORT), [0, 0, 4, 0]);
        assert_eq!(frame_header(kind::DATA, 0x03_0201), [1, 2, 3, 0]);
        assert_eq!(frame_header(kind::HELLO, 20), [20, 0, 0, 1]);
        assert_eq!(frame_header(kind::SETTINGS, 20), [20, 0, 0, 2]);
        assert_eq!(frame_header(kind::BYTES, 5), [5, 0, 0, 25]);
        #[cfg(feature = "tls")]
        assert_eq!(frame_header(kind::TLS, 0), [0, 0, 0, 13]);
        assert_eq!(frame_header(kind::PROBE, 8184), [0xf8, 0x1f, 0, 0x80]);
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(256))]

        #[test]
        fn frames_survive_packing_and_a_cut_is_noticed(
            frames in prop::collection::vec((any::<u8>(), any::<Vec<u8>>()), 1..8),
        ) {
            let mut packed = Vec::new();
            for (kind, content) in &frames {
                packed.extend(frame_header(*kind, content.len()));
                packed.extend(content);
            }
            let mut whole = Bytes::from(packed);
            let mut cut = whole.slice(..whole.len() - 1);
            for (index, (kind, content)) in frames.iter().enumerate() {
                prop_assert_eq!(split_frame(&mut whole).unwrap(), (*kind, content.clone().into()));
                prop_assert_eq!(split_frame(&mut cut).is_err(), index == frames.len() - 1);
            }
            prop_assert!(whole.is_empty());
        }
    }
}
