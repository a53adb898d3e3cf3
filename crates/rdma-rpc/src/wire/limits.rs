//! What each side will accept, announced in its greeting.

use bytes::{Buf, BufMut, Bytes};

use super::violation;
use crate::{Error, ErrorKind, settings::check_range};

const MAGIC: &[u8; 4] = b"CALL";
const LARGEST: usize = (u32::MAX >> 1) as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limits {
    /// A client's has no meaning.
    pub(crate) max_calls: usize,
    pub(crate) window: usize,
    /// What a call's window becomes when it is widened.
    pub(crate) wide_window: usize,
    pub(crate) max_message: usize,
    pub(crate) max_metadata: usize,
    pub(crate) max_attachment: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_calls: 1024,
            window: 128 << 10,
            wide_window: 128 << 10,
            max_message: 16 << 20,
            max_metadata: 64 << 10,
            max_attachment: 1 << 30,
        }
    }
}

impl Limits {
    pub(crate) fn validate(&self) -> Result<(), Error> {
        check_range("max_calls", self.max_calls, 1..=1 << 20)?;
        check_range("window", self.window, 64 << 10..=1 << 30)?;
        check_range("wide window", self.wide_window, self.window..=1 << 30)?;
        check_range("max_message", self.max_message, 0..=LARGEST)?;
        check_range("max_metadata", self.max_metadata, 1 << 10..=16 << 20)
    }

    pub(crate) fn encode(&self) -> Bytes {
        let mut out = MAGIC.to_vec();
        for limit in [
            self.max_calls,
            self.window,
            self.wide_window,
            self.max_message,
            self.max_metadata,
        ] {
            out.put_u32_le(limit as u32);
        }
        out.put_u64_le(self.max_attachment as u64);
        out.into()
    }

    /// Ignores what follows the known fields.
    pub(crate) fn decode(greeting: &[u8]) -> Result<Self, Error> {
        let Some(mut fields) = greeting.strip_prefix(MAGIC).filter(|rest| rest.len() >= 28) else {
            let text = "the peer speaks another protocol: it uses rdma-transport, but not rdma-rpc";
            return Err(Error::new(ErrorKind::Protocol, text));
        };
        let mut next = || fields.get_u32_le() as usize;
        let limits = Self {
            max_calls: next(),
            window: next(),
            wide_window: next(),
            max_message: next(),
            max_metadata: next(),
            max_attachment: fields.get_u64_le().try_into().unwrap_or(usize::MAX),
        };
        limits
            .validate()
            .map_err(|error| violation(format_args!("its {error}")))?;
        Ok(limits)
    }
}
