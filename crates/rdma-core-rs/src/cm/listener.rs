//! The passive side.

use std::ffi::c_int;
use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use super::id::{Ends, Id, ends_accessors};
use super::params::Message;
use super::{AckTimeout, Address, ConnectParams, Connection};
use crate::error::{check, in_range};
use crate::sys::{self, rdma_cm_event_type::RDMA_CM_EVENT_DEVICE_REMOVAL};
use crate::{Device, Error, QueuePair, RecvBuffer, Result, SendBuffer};

/// The kernel lowers anything above this.
const MAX_BACKLOG: u16 = 1024;

/// Settings of a [`Listener`].
#[derive(Clone, Debug)]
pub struct ListenOptions {
    backlog: u16,
    reuse_address: bool,
    ipv6_only: Option<bool>,
    tos: Option<u8>,
    ack_timeout: Option<AckTimeout>,
}

impl ListenOptions {
    /// A backlog of 1,024, address reuse, and the system's defaults for the rest.
    pub fn new() -> Self {
        Self {
            backlog: MAX_BACKLOG,
            reuse_address: true,
            ipv6_only: None,
            tos: None,
            ack_timeout: None,
        }
    }

    /// How many requests may wait to be fetched, from 1 to 1,024.
    #[must_use]
    pub fn backlog(self, backlog: u16) -> Self {
        Self { backlog, ..self }
    }

    /// Whether the port may be bound while connections of an earlier listener remain. Two
    /// listeners never share a port.
    #[must_use]
    pub fn reuse_address(self, reuse_address: bool) -> Self {
        Self {
            reuse_address,
            ..self
        }
    }

    /// Whether an IPv6 wildcard leaves IPv4 alone.
    #[must_use]
    pub fn ipv6_only(self, only: bool) -> Self {
        Self {
            ipv6_only: Some(only),
            ..self
        }
    }

    /// The type of service (traffic class) of accepted connections.
    #[must_use]
    pub fn tos(self, tos: u8) -> Self {
        Self {
            tos: Some(tos),
            ..self
        }
    }

    /// The acknowledgement timeout of accepted connections, in place of the one the client asks for.
    #[must_use]
    pub fn ack_timeout(self, timeout: AckTimeout) -> Self {
        Self {
            ack_timeout: Some(timeout),
            ..self
        }
    }
}

impl Default for ListenOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// Waits for connection requests. Dropping it frees the port at once.
///
/// A wildcard listener serves every device, even one added later. On InfiniBand and RoCE the kernel
/// treats a loopback address as a wildcard, so such a listener is open to the whole fabric.
#[derive(Debug)]
pub struct Listener {
    id: Id,
    address: Address,
    device: Option<Device>,
    ack_timeout: Option<AckTimeout>,
    removed: bool,
}

impl Listener {
    /// Listens on `address`. Port 0 chooses a free port.
    pub fn bind(address: impl Into<Address>, options: &ListenOptions) -> Result<Self> {
        let address = address.into();
        in_range(
            "the backlog",
            options.backlog.into(),
            1..=MAX_BACKLOG.into(),
        )?;
        let mut id = Id::new()?;
        address.check_fabric()?;
        if options.reuse_address {
            id.set_option::<c_int>(sys::OPTION_REUSEADDR, 1)?;
        }
        if let Some(only) = options.ipv6_only {
            id.set_option::<c_int>(sys::OPTION_AFONLY, only.into())?;
        }
        if let Some(tos) = options.tos {
            id.set_option(sys::OPTION_TOS, tos)?;
        }
        id.bind(address)?;
        let device = id.device()?;
        id.listen(address, options.backlog)?;
        let address = id.local_address().unwrap_or(address);
        Ok(Self {
            id,
            address,
            device,
            ack_timeout: options.ack_timeout,
            removed: false,
        })
    }

    /// The address, with the port that was chosen.
    pub fn local_address(&self) -> Address {
        self.address
    }

    /// The device that it is bound to, or `None` for a wildcard.
    pub fn device(&self) -> Option<&Device> {
        self.device.as_ref()
    }

    /// Polls for the next request.
    ///
    /// [`Error::DeviceRemoved`] is final: bind again once the device has returned. A request that
    /// cannot be taken in, for want of descriptors say, is refused and logged.
    pub fn poll_request(&mut self, cx: &mut Context<'_>) -> Poll<Result<Request>> {
        while !self.removed {
            let event = ready!(self.id.poll_event(cx))?;
            self.removed = event.kind == RDMA_CM_EVENT_DEVICE_REMOVAL;
            let Some(child) = event.child else { continue };
            let request = child.and_then(|mut id| {
                let ends = id.ends()?;
                if let Some(timeout) = self.ack_timeout {
                    id.set_option(sys::OPTION_ACK_TIMEOUT, timeout.exponent())?;
                }
                Ok(Request {
                    id,
                    ends,
                    private_data: event.private_data,
                    max_reads: event.max_reads,
                })
            });
            match request {
                Ok(request) => return Poll::Ready(Ok(request)),
                Err(error) => tracing::warn!(%error, "dropped a connection request"),
            }
        }
        Poll::Ready(Err(self
            .device
            .as_ref()
            .map_or(Error::NoDevice, Device::removed)))
    }

    /// Waits for the next request, as [`poll_request`](Self::poll_request). Cancelling loses nothing.
    pub async fn request(&mut self) -> Result<Request> {
        poll_fn(|cx| self.poll_request(cx)).await
    }
}

/// A peer that wants to connect. Dropping the request refuses it.
#[derive(Debug)]
pub struct Request {
    id: Id,
    ends: Ends,
    private_data: Vec<u8>,
    max_reads: u8,
}

impl Request {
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
        let mut connection = Connection::new(self.id, self.ends, queue_pair, params)?;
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
