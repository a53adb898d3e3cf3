//! A connection request, to be accepted or rejected.

use super::id::{Ends, Id, ends_accessors};
use super::params::Message;
use super::{AckTimeout, ConnectParams, Connection};
use crate::error::check;
use crate::{QueuePair, RecvBuffer, Result, SendBuffer, sys};

/// A peer that wants to connect. Dropping the request refuses it.
#[derive(Debug)]
pub struct Request {
    id: Id,
    ends: Ends,
    private_data: Vec<u8>,
    max_reads: u8,
    tos: Option<u8>,
}

impl Request {
    /// Blocks if this is the first use of the request's device, which it opens.
    pub(super) fn new(
        id: Id,
        private_data: Vec<u8>,
        max_reads: u8,
        tos: Option<u8>,
        ack_timeout: Option<AckTimeout>,
    ) -> Result<Self> {
        let mut request = Self {
            ends: id.ends()?,
            id,
            private_data,
            max_reads,
            tos,
        };
        ack_timeout.map_or(Ok(()), |timeout| request.set_ack_timeout(timeout))?;
        Ok(request)
    }

    /// Sets this side's acknowledgement timeout, in place of the listener's.
    ///
    /// With neither, the kernel takes one from the request. That is not what the client set, but
    /// that merged with its card's delay: 134 ms for 16 ms on rxe. To get the client's, have it sent
    /// in the private data.
    pub fn set_ack_timeout(&mut self, timeout: AckTimeout) -> Result<()> {
        self.id
            .set_option(sys::OPTION_ACK_TIMEOUT, timeout.exponent())
    }

    ends_accessors!();

    /// What the peer sent along. InfiniBand and RoCE pad it with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Posts the receives pushed on `queue_pair` and accepts. The connection's first event says
    /// whether the handshake finished.
    ///
    /// `private_data` may have 196 bytes, or 255 on iWARP.
    pub fn accept<S: SendBuffer, R: RecvBuffer>(
        self,
        queue_pair: QueuePair<S, R>,
        params: &ConnectParams,
        private_data: &[u8],
    ) -> Result<Connection<S, R>> {
        Message::Accept.check(self.ends.fabric, private_data)?;
        let mut connection = Connection::new(self.id, self.ends, queue_pair, params, self.tos)?;
        connection.accept(
            &params
                .clone()
                .max_reads(params.max_reads.min(self.max_reads)),
            private_data,
        )?;
        Ok(connection)
    }

    /// Refuses, with up to 148 bytes of `private_data`, or 255 on iWARP.
    pub fn reject(mut self, private_data: &[u8]) -> Result<()> {
        Message::Reject.check(self.ends.fabric, private_data)?;
        // SAFETY: the id is live, and the pointer and checked length describe `private_data`.
        check("rdma_reject", unsafe {
            sys::rdma_reject(
                self.id.raw(),
                private_data.as_ptr().cast(),
                private_data.len() as u8,
            )
        })
    }
}
