//! What rides on the CM's connect, accept and reject.

use bytes::{Buf, BufMut};

use super::Token;
use crate::{
    Error, ErrorKind, RejectReason,
    config::{SLOT_SIZES, SLOTS},
};

/// AF_IB overwrites the first byte and reads the second, so both stay zero.
const PREFIX: &[u8; 6] = b"\0\0RRPC";
const VERSION: u8 = 1;
const LEN: usize = 32;

const QUEUE: u8 = 1;
const BULK: u8 = 2;
const REJECT: u8 = 3;

const JOIN: u8 = 1;
const TLS: u8 = 2;
/// "Not allowed", with a detail that a peer of the first release does not read.
const TLS_REQUIRED: [u8; 2] = [4, 1];

const REASONS: [RejectReason; 5] = [
    RejectReason::Unspecified,
    RejectReason::Busy,
    RejectReason::Draining,
    RejectReason::Version,
    RejectReason::NotAllowed,
];

/// One side's receives, which are the other's credits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Receives {
    /// The most that it posts.
    pub(crate) slots: usize,
    pub(crate) slot_size: usize,
    /// How many it starts with, if both sides give this. Otherwise each starts with all.
    pub(crate) first: Option<usize>,
    /// It uses TLS, and each receive has room for what that adds to `slot_size`.
    pub(crate) tls: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PrivateData {
    Queue(Receives),
    /// A queue whose client means to resume a session on it.
    Join(Receives),
    Bulk(Token),
    Reject(RejectReason),
}

impl PrivateData {
    pub(crate) fn encode(self) -> Vec<u8> {
        let mut out = PREFIX.to_vec();
        out.put_slice(&[VERSION, VERSION]);
        match self {
            Self::Queue(receives) | Self::Join(receives) => {
                out.put_slice(&[QUEUE, 0]);
                out.put_u16_le(receives.slots as u16);
                out.put_u32_le(receives.slot_size as u32);
                out.put_u16_le(receives.first.unwrap_or(0) as u16);
                let is_join = matches!(self, Self::Join(_));
                out.put_u8((u8::from(is_join) * JOIN) | (u8::from(receives.tls) * TLS));
            }
            Self::Bulk(token) => {
                out.put_u64_le(BULK.into());
                out.put_slice(&token);
            }
            Self::Reject(RejectReason::TlsRequired) => {
                out.put_u8(REJECT);
                out.put_slice(&TLS_REQUIRED);
            }
            Self::Reject(reason) => {
                let code = REASONS.iter().position(|known| *known == reason);
                out.put_slice(&[REJECT, code.unwrap_or(0) as u8]);
            }
        }
        out.resize(LEN, 0);
        out
    }

    /// Ignores what follows the known fields: padding, or a later version's additions.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let Some(mut fields) = bytes.get(..LEN).and_then(|all| all.strip_prefix(PREFIX)) else {
            let text = "the peer speaks another protocol: its handshake lacks our magic number";
            return Err(Error::new(ErrorKind::Protocol, text));
        };
        let (oldest, newest) = (fields.get_u8(), fields.get_u8());
        let (kind, reason) = (fields.get_u8(), fields.get_u8());
        let (slots, slot_size) = (fields.get_u16_le().into(), fields.get_u32_le() as usize);
        match kind {
            // A reject has the same layout in every version.
            REJECT if bytes[9..11] == TLS_REQUIRED => Ok(Self::Reject(RejectReason::TlsRequired)),
            REJECT => Ok(Self::Reject(
                *REASONS.get(usize::from(reason)).unwrap_or(&REASONS[0]),
            )),
            _ if !(oldest..=newest).contains(&VERSION) => Err(Error::new(
                ErrorKind::Rejected(RejectReason::Version),
                format!("the peer speaks versions {oldest} to {newest}, and this side {VERSION}"),
            )),
            QUEUE if !SLOTS.contains(&slots) || !SLOT_SIZES.contains(&slot_size) => Err(
                Error::protocol(format_args!("it offers {slots} slots of {slot_size} B")),
            ),
            QUEUE => match Some(fields.get_u16_le().into()).filter(|first| *first > 0) {
                Some(first) if !(*SLOTS.start()..=slots).contains(&first) => Err(Error::protocol(
                    format_args!("it starts with {first} of its {slots} slots"),
                )),
                first => {
                    let flags = fields.get_u8();
                    let receives = Receives {
                        slots,
                        slot_size,
                        first,
                        tls: flags & TLS != 0,
                    };
                    Ok(match flags & JOIN {
                        0 => Self::Queue(receives),
                        _ => Self::Join(receives),
                    })
                }
            },
            BULK => {
                let mut token = Token::default();
                fields.copy_to_slice(&mut token);
                Ok(Self::Bulk(token))
            }
            _ => Err(Error::protocol(format_args!("handshake kind {kind}"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEFAULTS: PrivateData = PrivateData::Queue(Receives {
        slots: 16,
        slot_size: 8192,
        first: None,
        tls: false,
    });

    fn receives(first: usize) -> Receives {
        Receives {
            slots: 16,
            slot_size: 8192,
            first: Some(first),
            tls: false,
        }
    }

    fn starting_with(first: usize) -> PrivateData {
        PrivateData::Queue(receives(first))
    }

    #[test]
    fn golden_bytes() {
        let golden: [(PrivateData, &[u8]); 11] = [
            (DEFAULTS, b"\x01\0\x10\0\0\x20\0\0"),
            (starting_with(3), b"\x01\0\x10\0\0\x20\0\0\x03\0"),
            (
                PrivateData::Join(receives(3)),
                b"\x01\0\x10\0\0\x20\0\0\x03\0\x01",
            ),
            (
                PrivateData::Bulk(*b"0123456789abcdef"),
                b"\x02\0\0\0\0\0\0\x000123456789abcdef",
            ),
            (PrivateData::Reject(RejectReason::Unspecified), b"\x03\0"),
            (PrivateData::Reject(RejectReason::Busy), b"\x03\x01"),
            (PrivateData::Reject(RejectReason::Draining), b"\x03\x02"),
            (PrivateData::Reject(RejectReason::Version), b"\x03\x03"),
            (PrivateData::Reject(RejectReason::NotAllowed), b"\x03\x04"),
            (
                PrivateData::Reject(RejectReason::TlsRequired),
                b"\x03\x04\x01",
            ),
            (
                PrivateData::Queue(Receives {
                    tls: true,
                    ..receives(3)
                }),
                b"\x01\0\x10\0\0\x20\0\0\x03\0\x02",
            ),
        ];
        for (data, tail) in golden {
            let mut bytes = [b"\0\0RRPC\x01\x01", tail].concat();
            bytes.resize(32, 0);
            assert_eq!(data.encode(), bytes);
            assert_eq!(PrivateData::decode(&bytes).unwrap(), data);
        }
    }

    #[test]
    fn a_start_outside_the_slots_is_refused() {
        for first in [2, 17] {
            let error = PrivateData::decode(&starting_with(first).encode()).unwrap_err();
            assert!(error.to_string().contains("of its 16 slots"), "{error}");
        }
    }

    #[test]
    fn a_later_peer_is_understood_while_it_still_offers_our_version() {
        let mut bytes = DEFAULTS.encode();
        bytes[7] = 9;
        bytes.extend([0xAA; 24]);
        assert_eq!(PrivateData::decode(&bytes).unwrap(), DEFAULTS);
        bytes[6] = 2;
        let error = PrivateData::decode(&bytes).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Rejected(RejectReason::Version));
    }
}
