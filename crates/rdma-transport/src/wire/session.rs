//! The frames that begin a session, join a new link to it, and count what has arrived.

use std::time::Duration;

use bytes::{Buf, BufMut, TryGetError};

use super::{
    Token,
    packet::{judge, kind},
};
use crate::Error;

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
    /// With how many frames this side has read, over all its links.
    Resume(u64),
    /// With the same count.
    Ack(u64),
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
            Self::Begin(_) | Self::Unknown => {}
            Self::Begun(_, secret) => space.put_slice(&secret),
            Self::Join { attempt, secret } => {
                space.put_u64_le(attempt);
                space.put_slice(&secret);
            }
            Self::Resume(count) | Self::Ack(count) => space.put_u64_le(count),
        }
        (self.kind(), room - space.len())
    }

    pub(crate) fn kind(self) -> u8 {
        match self {
            Self::Begin(_) => kind::BEGIN,
            Self::Begun(..) => kind::BEGUN,
            Self::Join { .. } => kind::JOIN,
            Self::Unknown => kind::UNKNOWN,
            Self::Resume(_) => kind::RESUME,
            Self::Ack(_) => kind::ACK,
        }
    }

    /// Ignores what follows the known fields.
    pub(crate) fn decode(kind: u8, content: &[u8]) -> Result<Self, Error> {
        judge(kind, Self::read(kind, content))
    }

    fn read(kind: u8, mut content: &[u8]) -> Result<Option<Self>, TryGetError> {
        let content = &mut content;
        Ok(Some(match kind {
            kind::BEGIN => Self::Begin(read_terms(content)?),
            kind::BEGUN => Self::Begun(read_terms(content)?, read_token(content)?),
            kind::JOIN => Self::Join {
                attempt: content.try_get_u64_le()?,
                secret: read_token(content)?,
            },
            kind::UNKNOWN => Self::Unknown,
            kind::RESUME => Self::Resume(content.try_get_u64_le()?),
            kind::ACK => Self::Ack(content.try_get_u64_le()?),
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

pub(super) fn read_token(content: &mut &[u8]) -> Result<Token, TryGetError> {
    let mut token = Token::default();
    content.try_copy_to_slice(&mut token).map(|()| token)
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
        let golden: [(SessionFrame, u8, &[u8]); 6] = [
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
            (Resume(0x0102), 8, b"\x02\x01\0\0\0\0\0\0"),
            (Ack(3), 9, b"\x03\0\0\0\0\0\0\0"),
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
