//! The content of HELLO and SETTINGS.

use bytes::{Buf, BufMut, Bytes};

use super::Token;
use crate::Error;

/// The sender can use a second queue pair. Unknown feature bits are ignored.
const BULK: u32 = 1;
/// HELLO asks for a PROBE frame.
const PROBE: u32 = 2;
/// In HELLO it asks for a session, and in SETTINGS it allows one.
const RESUME: u32 = 4;
/// HELLO asks for rails.
const RAILS: u32 = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Greeting {
    pub(crate) bulk: bool,
    pub(crate) probe: bool,
    pub(crate) resume: bool,
    pub(crate) rails: bool,
    /// Zero in HELLO.
    pub(crate) token: Token,
    pub(crate) application: Bytes,
}

impl Greeting {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        let bit = |is_set: bool, bit| u32::from(is_set) * bit;
        out.put_u32_le(
            bit(self.bulk, BULK)
                | bit(self.probe, PROBE)
                | bit(self.resume, RESUME)
                | bit(self.rails, RAILS),
        );
        out.put_slice(&self.token);
        out.put_slice(&self.application);
        out
    }

    pub(crate) fn decode(mut bytes: &[u8]) -> Result<Self, Error> {
        let short = |_| Error::protocol("its greeting is cut short");
        let features = bytes.try_get_u32_le().map_err(short)?;
        let mut token = Token::default();
        bytes.try_copy_to_slice(&mut token).map_err(short)?;
        Ok(Self {
            bulk: features & BULK != 0,
            probe: features & PROBE != 0,
            resume: features & RESUME != 0,
            rails: features & RAILS != 0,
            token,
            application: Bytes::copy_from_slice(bytes),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn golden_bytes_and_unknown_features() {
        let mut greeting = Greeting {
            bulk: true,
            probe: false,
            resume: false,
            rails: false,
            token: *b"0123456789abcdef",
            application: Bytes::from_static(b"hi"),
        };
        assert_eq!(greeting.encode(), b"\x01\0\0\x000123456789abcdefhi");
        greeting.probe = true;
        assert_eq!(greeting.encode()[..4], [3, 0, 0, 0]);
        greeting.resume = true;
        assert_eq!(greeting.encode()[..4], [7, 0, 0, 0]);
        greeting.rails = true;
        assert_eq!(greeting.encode()[..4], [15, 0, 0, 0]);
        let later = Greeting::decode(b"\xff\xff\xff\xff0123456789abcdefhi");
        assert_eq!(later.unwrap(), greeting);
    }
}
