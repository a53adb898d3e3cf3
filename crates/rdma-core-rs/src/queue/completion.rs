//! Finished requests.

use std::fmt;

use super::outstanding::Held;
use crate::sys::ibv_wc_status::*;

/// A finished request of a [`QueuePair<S, R>`](crate::QueuePair), with its buffers.
#[derive(Debug)]
#[non_exhaustive]
pub enum Completion<'a, S, R> {
    /// A SEND. An inline one has no buffers.
    Sent(Done<'a, S>),
    /// A WRITE.
    Written(Done<'a, S>),
    /// A READ.
    Read(Done<'a, R>),
    /// A receive.
    Received(Done<'a, R>),
}

/// The outcome of a request, and an iterator over its buffers in the order they were given.
///
/// Buffers that are not taken are dropped with it.
pub struct Done<'a, B> {
    pub(super) id: u64,
    pub(super) result: Result<u32, WorkError>,
    pub(super) held: &'a mut Held<B>,
}

impl<B> Done<'_, B> {
    /// The number that the request was pushed with.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// How many bytes were moved. After an error the queue pair is of no more use.
    pub fn result(&self) -> Result<usize, WorkError> {
        self.result.map(|len| len as usize)
    }
}

impl<B> Iterator for Done<'_, B> {
    type Item = B;

    fn next(&mut self) -> Option<B> {
        self.held.take_released()
    }
}

impl<B> Drop for Done<'_, B> {
    #[inline]
    fn drop(&mut self) {
        self.held.drop_released();
    }
}

impl<B> fmt::Debug for Done<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Done")
            .field("id", &self.id)
            .field("result", &self.result)
            .finish()
    }
}

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} (completion status {status}, vendor code {vendor:#x})", self.meaning())]
pub struct WorkError {
    pub(super) status: u32,
    pub(super) vendor: u32,
}

impl WorkError {
    /// The `ibv_wc_status`.
    pub fn status(self) -> u32 {
        self.status
    }

    /// Whether the request was only discarded, because the connection had already ended.
    pub fn is_flushed(self) -> bool {
        self.status == IBV_WC_WR_FLUSH_ERR
    }

    /// Whether the peer's card stopped answering.
    pub fn is_timeout(self) -> bool {
        matches!(self.status, IBV_WC_RETRY_EXC_ERR | IBV_WC_RESP_TIMEOUT_ERR)
    }

    fn meaning(self) -> &'static str {
        match self.status {
            IBV_WC_WR_FLUSH_ERR => "the request was flushed because the connection has ended",
            IBV_WC_LOC_LEN_ERR => "the message does not fit its buffer or the port's limit",
            IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_ACCESS_ERR => {
                "the card refused access to a local buffer"
            }
            IBV_WC_LOC_QP_OP_ERR => "the request does not fit this queue pair",
            IBV_WC_REM_INV_REQ_ERR => {
                "the peer refused the request: its receive is too short, or it allows no READs"
            }
            IBV_WC_REM_ACCESS_ERR => {
                "the peer refused access: check the remote key, range and rights"
            }
            IBV_WC_REM_OP_ERR => "the peer could not complete the request",
            IBV_WC_RETRY_EXC_ERR | IBV_WC_RESP_TIMEOUT_ERR => {
                "the peer stopped answering: check that its host is up, the link, and the MTU on both sides"
            }
            IBV_WC_RNR_RETRY_EXC_ERR => "the peer had no receive posted",
            IBV_WC_BAD_RESP_ERR => "the peer's response was malformed",
            IBV_WC_FATAL_ERR => "the device failed",
            _ => "the request failed",
        }
    }
}
