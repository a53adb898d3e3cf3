//! The frames that begin a session, join a new link to it, and count what has arrived.

use std::time::Duration;

use bytes::{Buf, BufMut, TryGetError};

use super::Token;
use crate::Error;

/// How much of a session's traffic one side has taken in, over all its links.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    pub(crate) frames: u64,
    pub(crate) pieces: u64,
}

/// What a client asks of a session, and a server grants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Terms {
    /// The largest DATA frame, which every link of the session has to carry.
    pub(crate) max_frame: usize,
    /// How long the server holds it without a link.
    pub(crate) hold: Duration,
}

/// It has no `Debug`, which would show the secret.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SessionFrame {
    Begin(Terms),
    Begun(Terms, Token),
    Join {
        attempt: u64,
        secret: Token,
    },
    Unknown,
    Resume(Counts),
    Ack(Counts),
    /// Whether this side could send its pieces on the new link's second queue pair.
    Sender {
        in_place: bool,
    },
    /// Pieces that are asked for from here on go on the second queue pair.
    Place,
}

impl SessionFrame {
    /// The most content that any of them has.
    pub(crate) const LONGEST: usize = 24;

    /// Returns its kind and the length of its content. `space` has [`LONGEST`](Self::LONGEST) bytes or more.
    pub(crate) fn encode(self, mut space: &mut [u8]) -> (u8, usize) {
        let room = space.len();
        if let Self::Begin(terms) | Self::Begun(terms, _) = self {
            space.put_u32_le(terms.max_frame as u32);
            space.put_u32_le(terms.hold.as_millis().try_into().unwrap_or(u32::MAX));
        }
        match self {
            Self::Begin(_) | Self::Unknown | Self::Place => {}
            Self::Begun(_, secret) => space.put_slice(&secret),
            Self::Join { attempt, secret } => {
                space.put_u64_le(attempt);
                space.put_slice(&secret);
            }
            Self::Resume(counts) | Self::Ack(counts) => {
                space.put_u64_le(counts.frames);
                space.put_u64_le(counts.pieces);
            }
            Self::Sender { in_place } => space.put_u8(in_place.into()),
        }
        (self.kind(), room - space.len())
    }

    pub(crate) fn kind(self) -> u8 {
        match self {
            Self::Begin(_) => 4,
            Self::Begun(..) => 5,
            Self::Join { .. } => 6,
            Self::Unknown => 7,
            Self::Resume(_) => 8,
            Self::Ack(_) => 9,
            Self::Sender { .. } => 10,
            Self::Place => 11,
        }
    }

    /// Ignores what follows the known fields.
    pub(crate) fn decode(kind: u8, content: &[u8]) -> Result<Self, Error> {
        match Self::read(kind, content) {
            Ok(Some(frame)) => Ok(frame),
            Ok(None) => Err(out_of_turn(kind)),
            Err(_) => Err(Error::protocol(format_args!(
                "a transport frame of kind {kind} is cut short"
            ))),
        }
    }

    fn read(kind: u8, mut content: &[u8]) -> Result<Option<Self>, TryGetError> {
        let content = &mut content;
        Ok(Some(match kind {
            4 => Self::Begin(read_terms(content)?),
            5 => Self::Begun(read_terms(content)?, read_secret(content)?),
            6 => Self::Join {
                attempt: content.try_get_u64_le()?,
                secret: read_secret(content)?,
            },
            7 => Self::Unknown,
            8 => Self::Resume(read_counts(content)?),
            9 => Self::Ack(read_counts(content)?),
            10 => Self::Sender {
                in_place: content.try_get_u8()? != 0,
            },
            11 => Self::Place,
            _ => return Ok(None),
        }))
    }
}

fn read_terms(content: &mut &[u8]) -> Result<Terms, TryGetError> {
    Ok(Terms {
        max_frame: content.try_get_u32_le()? as usize,
        hold: Duration::from_millis(content.try_get_u32_le()?.into()),
    })
}

fn read_secret(content: &mut &[u8]) -> Result<Token, TryGetError> {
    let mut secret = Token::default();
    content.try_copy_to_slice(&mut secret).map(|()| secret)
}

fn read_counts(content: &mut &[u8]) -> Result<Counts, TryGetError> {
    Ok(Counts {
        frames: content.try_get_u64_le()?,
        pieces: content.try_get_u64_le()?,
    })
}

#[cold]
pub(crate) fn out_of_turn(kind: u8) -> Error {
    Error::protocol(format_args!("a transport frame of kind {kind}"))
}

#[cfg(test)]
mod tests {
    use super::{SessionFrame::*, *};

    #[test]
    fn golden_bytes_and_every_cut() {
        let secret = *b"0123456789abcdef";
        let terms = Terms {
            max_frame: 8184,
            hold: Duration::from_secs(60),
        };
        let counts = Counts {
            frames: 0x0102,
            pieces: 3,
        };
        let golden: [(SessionFrame, u8, &[u8]); 8] = [
            (Begin(terms), 4, b"\xf8\x1f\0\0\x60\xea\0\0"),
            (
                Begun(terms, secret),
                5,
                b"\xf8\x1f\0\0\x60\xea\0\x000123456789abcdef",
            ),
            (
                Join { attempt: 2, secret },
                6,
                b"\x02\0\0\0\0\0\0\x000123456789abcdef",
            ),
            (Unknown, 7, b""),
            (Resume(counts), 8, b"\x02\x01\0\0\0\0\0\0\x03\0\0\0\0\0\0\0"),
            (Ack(counts), 9, b"\x02\x01\0\0\0\0\0\0\x03\0\0\0\0\0\0\0"),
            (Sender { in_place: true }, 10, b"\x01"),
            (Place, 11, b""),
        ];
        for (frame, kind, bytes) in golden {
            let mut space = [0; SessionFrame::LONGEST];
            assert_eq!(frame.encode(&mut space), (kind, bytes.len()));
            assert_eq!(&space[..bytes.len()], bytes);
            assert!(SessionFrame::decode(kind, &space).unwrap() == frame);
            for cut in 0..bytes.len() {
                assert!(SessionFrame::decode(kind, &bytes[..cut]).is_err());
            }
        }
    }
}
