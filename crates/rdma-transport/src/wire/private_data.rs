//! What rides on the CM's connect, accept and reject.

use bytes::{Buf, BufMut};

use super::Token;
use crate::{
    Error, ErrorKind, RejectReason,
    config::{ACK_EXPONENTS, SLOT_SIZES, SLOTS},
};

/// AF_IB overwrites the first byte and reads the second, so both stay zero.
const PREFIX: &[u8; 6] = b"\0\0RRPC";
/// The one version that is spoken. It stands at the same place in every version, so that peers which
/// differ can refuse each other by name.
const VERSION: u8 = 2;
const LEN: usize = 32;

const QUEUE: u8 = 1;
const BULK: u8 = 2;
const REJECT: u8 = 3;

const JOIN: u8 = 1;
const TLS: u8 = 2;

const REASONS: [RejectReason; 6] = [
    RejectReason::Unspecified,
    RejectReason::Busy,
    RejectReason::Draining,
    RejectReason::Version,
    RejectReason::NotAllowed,
    RejectReason::TlsRequired,
];

/// One side's receives, which are the other's credits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Receives {
    /// The most that it posts.
    pub(crate) slots: usize,
    pub(crate) slot_size: usize,
    /// It uses TLS, and each receive has room for what that adds to `slot_size`.
    pub(crate) tls: bool,
    /// Its `ack_timeout`, which the CM does not deliver as it was set.
    pub(crate) ack_exponent: Option<u8>,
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
                out.put_slice(&[QUEUE, receives.ack_exponent.unwrap_or(0)]);
                out.put_u16_le(receives.slots as u16);
                out.put_u32_le(receives.slot_size as u32);
                let is_join = matches!(self, Self::Join(_));
                out.put_u8((u8::from(is_join) * JOIN) | (u8::from(receives.tls) * TLS));
            }
            Self::Bulk(token) => {
                out.put_u64_le(BULK.into());
                out.put_slice(&token);
            }
            Self::Reject(reason) => {
                let code = REASONS.iter().position(|known| *known == reason);
                out.put_slice(&[REJECT, code.unwrap_or(0) as u8]);
            }
        }
        out.resize(LEN, 0);
        out
    }

    /// Ignores what follows the known fields, since the CM pads them.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let Some(mut fields) = bytes.get(..LEN).and_then(|all| all.strip_prefix(PREFIX)) else {
            let text = "the peer speaks another protocol: its handshake lacks our magic number";
            return Err(Error::new(ErrorKind::Protocol, text));
        };
        let versions = [fields.get_u8(), fields.get_u8()];
        if let Some(theirs) = versions.into_iter().find(|version| *version != VERSION) {
            let text = format!(
                "the peer speaks wire version {theirs}, and this side version {VERSION}: \
                 upgrade the older of the two"
            );
            return Err(Error::new(ErrorKind::Rejected(RejectReason::Version), text));
        }
        let (kind, detail) = (fields.get_u8(), fields.get_u8());
        let (slots, slot_size) = (fields.get_u16_le().into(), fields.get_u32_le() as usize);
        match kind {
            REJECT => Ok(Self::Reject(
                *REASONS.get(usize::from(detail)).unwrap_or(&REASONS[0]),
            )),
            QUEUE if !SLOTS.contains(&slots) || !SLOT_SIZES.contains(&slot_size) => Err(
                Error::protocol(format_args!("it offers {slots} slots of {slot_size} B")),
            ),
            QUEUE => {
                let flags = fields.get_u8();
                let receives = Receives {
                    slots,
                    slot_size,
                    tls: flags & TLS != 0,
                    ack_exponent: Some(detail).filter(|it| ACK_EXPONENTS.contains(it)),
                };
                Ok(match flags & JOIN {
                    0 => Self::Queue(receives),
                    _ => Self::Join(receives),
                })
            }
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

    const DEFAULTS: Receives = Receives {
        slots: 16,
        slot_size: 8192,
        tls: false,
        ack_exponent: None,
    };

    #[test]
    fn golden_bytes() {
        let secure = Receives {
            tls: true,
            ack_exponent: Some(12),
            ..DEFAULTS
        };
        let golden: [(PrivateData, &[u8]); 10] = [
            (PrivateData::Queue(DEFAULTS), b"\x01\0\x10\0\0\x20\0\0"),
            (PrivateData::Join(DEFAULTS), b"\x01\0\x10\0\0\x20\0\0\x01"),
            (PrivateData::Queue(secure), b"\x01\x0c\x10\0\0\x20\0\0\x02"),
            (
                PrivateData::Bulk(*b"0123456789abcdef"),
                b"\x02\0\0\0\0\0\0\x000123456789abcdef",
            ),
            (PrivateData::Reject(RejectReason::Unspecified), b"\x03\0"),
            (PrivateData::Reject(RejectReason::Busy), b"\x03\x01"),
            (PrivateData::Reject(RejectReason::Draining), b"\x03\x02"),
            (PrivateData::Reject(RejectReason::Version), b"\x03\x03"),
            (PrivateData::Reject(RejectReason::NotAllowed), b"\x03\x04"),
            (PrivateData::Reject(RejectReason::TlsRequired), b"\x03\x05"),
        ];
        for (data, tail) in golden {
            let mut bytes = [b"\0\0RRPC\x02\x02", tail].concat();
            bytes.resize(32, 0);
            assert_eq!(data.encode(), bytes);
            assert_eq!(PrivateData::decode(&bytes).unwrap(), data);
        }
    }

    #[test]
    fn another_version_is_named_whatever_it_sends() {
        let reject = PrivateData::Reject(RejectReason::Version);
        for (data, theirs) in [(PrivateData::Queue(DEFAULTS), 1), (reject, 1), (reject, 3)] {
            let mut bytes = data.encode();
            bytes[6..8].fill(theirs);
            let error = PrivateData::decode(&bytes).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Rejected(RejectReason::Version));
            let both = format!("wire version {theirs}, and this side version 2");
            assert!(error.to_string().contains(&both), "{error}");
        }
    }
}
