//! Connection parameters, checked so that the kernel never truncates one.

use std::time::Duration;

use crate::error::in_range;
use crate::sys::{self, Plain};
use crate::{Error, Fabric, Result};

/// How often a card tries again, from 0 to 7.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetryCount(u8);

impl RetryCount {
    /// No retries.
    pub const NONE: Self = Self(0);
    /// Seven retries. For receiver-not-ready this means for ever.
    pub const MAX: Self = Self(7);

    /// Fails above 7, as the field has three bits.
    pub fn new(count: u8) -> Result<Self> {
        in_range("a retry count", count.into(), 0..=7).map(|()| Self(count))
    }

    /// The count.
    pub fn get(self) -> u8 {
        self.0
    }
}

/// How long a card waits for an acknowledgement: 4.096 µs × 2<sup>exponent</sup>.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AckTimeout(u8);

impl AckTimeout {
    /// Fails above 31, as the field has five bits. An exponent of 0 waits for ever.
    pub fn new(exponent: u8) -> Result<Self> {
        in_range("a timeout exponent", exponent.into(), 0..=31).map(|()| Self(exponent))
    }

    /// The exponent.
    pub fn exponent(self) -> u8 {
        self.0
    }

    /// The wait, or `None` if it has no end.
    pub fn duration(self) -> Option<Duration> {
        (self.0 > 0).then(|| Duration::from_nanos(4096 << self.0))
    }
}

/// What one side asks for when it connects or accepts.
#[derive(Clone, Debug)]
pub struct ConnectParams {
    retries: RetryCount,
    rnr_retries: RetryCount,
    pub(super) max_reads: u8,
}

impl ConnectParams {
    /// Seven retries, no receiver-not-ready retries, and one READ in flight each way.
    pub fn new() -> Self {
        Self {
            retries: RetryCount::MAX,
            rnr_retries: RetryCount::NONE,
            max_reads: 1,
        }
    }

    /// Retries of an unacknowledged packet. The connecting side's value serves both; iWARP leaves
    /// this to TCP.
    #[must_use]
    pub fn retries(self, retries: RetryCount) -> Self {
        Self { retries, ..self }
    }

    /// How often the **peer** retries a SEND that finds no receive here. iWARP never retries.
    #[must_use]
    pub fn rnr_retries(self, rnr_retries: RetryCount) -> Self {
        Self {
            rnr_retries,
            ..self
        }
    }

    /// READs in flight in each direction, up to [`Limits::max_reads`](crate::Limits::max_reads).
    /// The lower of the two sides' values applies, and 0 forbids READs.
    #[must_use]
    pub fn max_reads(self, max_reads: u8) -> Self {
        Self { max_reads, ..self }
    }

    /// The result borrows `private_data`, which has passed [`Message::check`].
    pub(super) fn to_c(&self, queue_pair: u32, private_data: &[u8]) -> sys::rdma_conn_param {
        let mut c = sys::rdma_conn_param::zeroed();
        c.private_data = private_data.as_ptr().cast();
        c.private_data_len = private_data.len() as u8;
        c.responder_resources = self.max_reads;
        c.initiator_depth = self.max_reads;
        c.retry_count = self.retries.0;
        c.rnr_retry_count = self.rnr_retries.0;
        c.qp_num = queue_pair;
        c
    }
}

impl Default for ConnectParams {
    fn default() -> Self {
        Self::new()
    }
}

/// A handshake message that carries private data.
#[derive(Clone, Copy)]
pub(super) enum Message {
    Connect,
    /// A connect to an `AF_IB` address, which has no IP header ahead of the private data.
    ConnectIb,
    Accept,
    Reject,
}

impl Message {
    pub(super) fn check(self, fabric: Fabric, private_data: &[u8]) -> Result<()> {
        let max = match self {
            _ if fabric == Fabric::Iwarp => 255,
            Self::Connect => 56,
            Self::ConnectIb => 92,
            Self::Accept => 196,
            Self::Reject => 148,
        };
        in_range(
            "the length of the private data",
            private_data.len(),
            0..=max,
        )?;
        // The kernel overwrites the first byte and reads the second as an IP version.
        if matches!(self, Self::ConnectIb) && private_data.iter().take(2).any(|&byte| byte != 0) {
            return Err(Error::Invalid(
                "with AF_IB, the first two bytes of the private data must be zero",
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_too_wide_for_their_field_name_the_range() {
        assert_eq!(RetryCount::new(7).unwrap(), RetryCount::MAX);
        assert_eq!(
            RetryCount::new(8).unwrap_err().to_string(),
            "a retry count is 8, but must be from 0 to 7"
        );
        assert_eq!(
            AckTimeout::new(254).unwrap_err().to_string(),
            "a timeout exponent is 254, but must be from 0 to 31"
        );
        assert!(AckTimeout::new(32).is_err());
        assert_eq!(
            AckTimeout::new(31).unwrap().duration().unwrap().as_secs(),
            8796
        );
        assert_eq!(AckTimeout::new(0).unwrap().duration(), None);
    }

    #[test]
    fn private_data_is_limited_by_message_and_fabric() {
        for (message, fabric, max) in [
            (Message::Connect, Fabric::Roce, 56),
            (Message::ConnectIb, Fabric::InfiniBand, 92),
            (Message::Accept, Fabric::InfiniBand, 196),
            (Message::Reject, Fabric::Roce, 148),
            (Message::Connect, Fabric::Iwarp, 255),
        ] {
            assert!(message.check(fabric, &vec![0; max]).is_ok());
            assert!(message.check(fabric, &vec![0; max + 1]).is_err());
        }
    }

    #[test]
    fn af_ib_reserves_two_bytes() {
        let check = |data: &[u8]| Message::ConnectIb.check(Fabric::InfiniBand, data).is_ok();
        assert!(check(&[]) && check(&[0, 0, 1]));
        assert!(!check(&[1, 0]) && !check(&[0, 0x40]));
    }
}
