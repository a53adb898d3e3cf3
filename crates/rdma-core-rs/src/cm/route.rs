//! The active side.

use std::future::poll_fn;
use std::time::Duration;

use super::id::{Ends, Id, ends_accessors};
use super::params::Message;
use super::{AckTimeout, Address, ConnectParams, Connection, Failure, FailureEvent, source};
use crate::blocking::{self, BlockingPool};
use crate::error::in_range;
use crate::sys::{self, rdma_cm_event_type::*};
use crate::{Error, Fabric, QueuePair, RecvBuffer, Result, SendBuffer, device};

/// Settings for [`Route::resolve`].
#[derive(Clone, Debug)]
pub struct ResolveOptions {
    timeout: Duration,
    source: Option<Address>,
    tos: Option<u8>,
    ack_timeout: Option<AckTimeout>,
}

impl ResolveOptions {
    /// A timeout of two seconds, and the system's defaults for the rest.
    pub fn new() -> Self {
        Self {
            timeout: Duration::from_secs(2),
            source: None,
            tos: None,
            ack_timeout: None,
        }
    }

    /// How long each of the two steps, address and route, may take: at least a millisecond.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The local address to connect from, which chooses the device. Its port is usually 0. A GID
    /// needs one if several InfiniBand ports have its subnet prefix.
    #[must_use]
    pub fn source(self, source: impl Into<Address>) -> Self {
        Self {
            source: Some(source.into()),
            ..self
        }
    }

    /// The type of service (traffic class).
    #[must_use]
    pub fn tos(self, tos: u8) -> Self {
        Self {
            tos: Some(tos),
            ..self
        }
    }

    /// This side's acknowledgement timeout, which iWARP ignores. The peer's queue pair gets another,
    /// which on RoCE is no shorter than this card's own delay: see [`Request::set_ack_timeout`](super::Request::set_ack_timeout).
    #[must_use]
    pub fn ack_timeout(self, timeout: AckTimeout) -> Self {
        Self {
            ack_timeout: Some(timeout),
            ..self
        }
    }

    /// An id with these settings, for reaching `address`. This blocks.
    fn make_id(&self, address: Address) -> Result<Id> {
        let mut id = Id::new(address)?;
        address.check_fabric()?;
        address.check_scope()?;
        device::open_cm_contexts()?;
        if let Some(tos) = self.tos {
            id.set_option(sys::OPTION_TOS, tos)?;
        }
        if let Some(timeout) = self.ack_timeout {
            id.set_option(sys::OPTION_ACK_TIMEOUT, timeout.exponent())?;
        }
        if let Some(source) = source::choose(self.source, address)? {
            id.bind(source)?;
        }
        Ok(id)
    }
}

impl Default for ResolveOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// A resolved path to a listener, good for one attempt to connect.
///
/// ```compile_fail,E0382
/// # use rdma_core_rs::{Chunk, ConnectParams, QueuePair, Route};
/// async fn retry(route: Route, first: QueuePair<Chunk, Chunk>, second: QueuePair<Chunk, Chunk>) {
///     if route.connect(first, &ConnectParams::new(), b"").await.is_err() {
///         route.connect(second, &ConnectParams::new(), b"").await;
///     }
/// }
/// ```
#[derive(Debug)]
pub struct Route {
    id: Id,
    ends: Ends,
}

impl Route {
    /// Finds the device and the path that lead to `address`. Cancelling releases everything.
    pub async fn resolve(address: impl Into<Address>, options: &ResolveOptions) -> Result<Self> {
        let address = address.into();
        let millis = usize::try_from(options.timeout.as_millis()).unwrap_or(usize::MAX);
        in_range(
            "the resolve timeout in milliseconds",
            millis,
            1..=i32::MAX as usize,
        )?;
        let (options, millis) = (options.clone(), millis as i32);
        let begin = move || {
            let mut id = options.make_id(address)?;
            let started = id.resolve_address(address, millis);
            Ok::<_, Error>((id, started))
        };
        let (mut id, started) = blocking::run(BlockingPool::Setup, begin).await?;
        finish(&mut id, started, FailureEvent::AddressError, None).await?;

        let go_on = move || {
            let ends = id.ends()?;
            let started = id.resolve_route(millis);
            Ok::<_, Error>((Self { id, ends }, started))
        };
        let (mut route, started) = blocking::run(BlockingPool::Resolve, go_on).await?;
        let ends = Some(&route.ends);
        finish(&mut route.id, started, FailureEvent::RouteError, ends).await?;
        if let (Address::Ib(peer), Some(partition)) = (address, route.id.partition_of_path()) {
            peer.check_partition(partition)?;
        }
        Ok(route)
    }

    ends_accessors!();

    /// Posts the receives pushed on `queue_pair` and sends the request. The connection's first
    /// event is the answer, which can take minutes if the peer is silent: set a timeout.
    ///
    /// `private_data` may have 56 bytes, or 255 on iWARP. With an [`IbAddress`](crate::IbAddress)
    /// it may have 92, of which the first two are zero.
    ///
    /// Cancelling abandons the attempt. On siw the kernel cannot be interrupted, so the queue pair
    /// and its buffers are released when its TCP connect ends. Eight attempts on one address run at
    /// a time, and never delay those on another.
    pub async fn connect<S: SendBuffer, R: RecvBuffer>(
        self,
        queue_pair: QueuePair<S, R>,
        params: &ConnectParams,
        private_data: &[u8],
    ) -> Result<Connection<S, R>> {
        let (fabric, peer) = (self.ends.fabric, self.ends.peer);
        let message = if peer.is_ib() {
            Message::ConnectIb
        } else {
            Message::Connect
        };
        message.check(fabric, private_data)?;
        let pool = match (fabric, peer) {
            (Fabric::Iwarp, Address::Ip(peer)) => BlockingPool::Connect(peer),
            _ => BlockingPool::Setup,
        };
        let (params, private_data) = (params.clone(), private_data.to_vec());
        blocking::run(pool, move || {
            Connection::new(self.id, self.ends, queue_pair, &params, None)?
                .connect(&params, &private_data)
        })
        .await
    }
}

/// Waits for the end of one step of resolving.
async fn finish(
    id: &mut Id,
    started: Result<()>,
    step: FailureEvent,
    ends: Option<&Ends>,
) -> Result<()> {
    let fabric = ends.map(|ends| ends.fabric);
    let failure = match started {
        Err(Error::Os { errno, .. }) => Failure::new(step, -errno, fabric, Vec::new()),
        Err(error) => return Err(error),
        Ok(()) => loop {
            let event = poll_fn(|cx| id.poll_event(cx)).await?;
            match event.kind {
                RDMA_CM_EVENT_ADDR_RESOLVED | RDMA_CM_EVENT_ROUTE_RESOLVED => return Ok(()),
                RDMA_CM_EVENT_DEVICE_REMOVAL => {
                    return Err(ends.map_or(Error::NoDevice, |ends| ends.device.removed()));
                }
                _ => {}
            }
            if let Some(failure) = event.into_failure(fabric) {
                break failure;
            }
        },
    };
    Err(blocking::run(BlockingPool::Setup, || device::root_cause(failure.into())).await)
}
