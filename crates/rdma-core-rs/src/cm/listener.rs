//! The passive side.

use std::ffi::c_int;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::event::RawEvent;
use super::id::Id;
use super::{AckTimeout, Address, Request, follow};
use crate::blocking::{self, BlockingPool};
use crate::error::in_range;
use crate::sys::{self, rdma_cm_event_type::*};
use crate::{Device, Error, Result, device};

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

    /// The type of service (traffic class) of accepted connections, in place of the client's, on
    /// RoCE and iWARP.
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

type Step<T> = Pin<Box<dyn Future<Output = T> + Send + Sync>>;

/// A listening id. The kernel gives it only the requests that arrive on its own device.
struct Bound {
    id: Id,
    /// `None` for a wildcard, which is on every device.
    device: Option<Device>,
    /// Ready once the address belongs to another device.
    moved: Step<()>,
    removed: bool,
}

impl Bound {
    fn new(address: Address, options: &ListenOptions) -> Result<Self> {
        let mut id = Id::for_listening(address)?;
        address.check_fabric()?;
        address.check_namespace()?;
        device::open_cm_contexts()?;
        // Before the bind, so that no move falls between the two.
        let changes = device::address_changes();
        if options.reuse_address {
            id.set_option::<c_int>(sys::OPTION_REUSEADDR, 1)?;
        }
        if let Some(only) = options.ipv6_only {
            id.set_option::<c_int>(sys::OPTION_AFONLY, only.into())?;
        }
        // Only iWARP reads it here. RoCE gets it when a request is accepted.
        if let Some(tos) = options.tos {
            id.set_option(sys::OPTION_TOS, tos)?;
        }
        id.bind(address)?;
        let device = id.device()?;
        let moved: Step<()> = match device.clone() {
            Some(device) => Box::pin(follow::until_moved(address, device, changes)),
            None => {
                // The kernel takes a wildcard even when no device could ever bring a request.
                Device::need_one()?;
                Box::pin(std::future::pending())
            }
        };
        id.listen(address, options.backlog)?;
        Ok(Self {
            id,
            device,
            moved,
            removed: false,
        })
    }
}

enum State {
    Listening(Bound),
    /// The old id has been destroyed, since two cannot share the port.
    Moving(Step<Bound>),
}

/// Waits for connection requests. Dropping it frees the port at once.
///
/// A wildcard listener serves every device, even one added later. On InfiniBand and RoCE the kernel
/// treats a loopback address as a wildcard, so such a listener is open to the whole fabric.
///
/// A listener on one address follows it to another device, as in a bond's failover, for as long as
/// it is being polled.
pub struct Listener {
    state: State,
    address: Address,
    options: ListenOptions,
    /// The request that is being taken in, off the runtime.
    arriving: Option<Step<Result<Request>>>,
}

impl Listener {
    /// Listens on `address`. Port 0 chooses a free port. The first call opens the devices.
    pub fn bind(address: impl Into<Address>, options: &ListenOptions) -> Result<Self> {
        let address = address.into();
        in_range(
            "the backlog",
            options.backlog.into(),
            1..=MAX_BACKLOG.into(),
        )?;
        let bound = Bound::new(address, options)?;
        Ok(Self {
            address: bound.id.local_address().unwrap_or(address),
            state: State::Listening(bound),
            options: options.clone(),
            arriving: None,
        })
    }

    /// The address, with the port that was chosen.
    pub fn local_address(&self) -> Address {
        self.address
    }

    /// The device that it is bound to. `None` for a wildcard, and while it moves to another.
    pub fn device(&self) -> Option<&Device> {
        match &self.state {
            State::Listening(bound) => bound.device.as_ref(),
            State::Moving(_) => None,
        }
    }

    /// Polls for the next request.
    ///
    /// [`Error::DeviceRemoved`] is final: bind again once the device has returned. A request that
    /// cannot be taken in, for want of descriptors say, is refused and logged.
    pub fn poll_request(&mut self, cx: &mut Context<'_>) -> Poll<Result<Request>> {
        loop {
            if let Some(arriving) = &mut self.arriving {
                let request = ready!(arriving.as_mut().poll(cx));
                self.arriving = None;
                match request {
                    Ok(request) => return Poll::Ready(Ok(request)),
                    Err(error) => tracing::warn!(%error, "dropped a connection request"),
                }
            }
            match &mut self.state {
                State::Listening(bound) if bound.removed => {
                    let device = bound.device.as_ref();
                    return Poll::Ready(Err(device.map_or(Error::NoDevice, Device::removed)));
                }
                State::Listening(bound) => match bound.moved.as_mut().poll(cx) {
                    Poll::Ready(()) => self.listen_again(),
                    Poll::Pending => {
                        let event = ready!(bound.id.poll_event(cx))?;
                        self.handle(event);
                    }
                },
                State::Moving(binding) => {
                    let bound = ready!(binding.as_mut().poll(cx));
                    tracing::info!(address = %self.address, device = ?bound.device, "listening again");
                    self.state = State::Listening(bound);
                }
            }
        }
    }

    /// Waits for the next request, as [`poll_request`](Self::poll_request). Cancelling loses nothing.
    pub async fn request(&mut self) -> Result<Request> {
        poll_fn(|cx| self.poll_request(cx)).await
    }

    fn handle(&mut self, event: RawEvent) {
        match (event.kind, event.child, &mut self.state) {
            (_, Some(child), _) => {
                let (tos, timeout) = (self.options.tos, self.options.ack_timeout);
                let take_in = move || {
                    Request::new(*child?, event.private_data, event.max_reads, tos, timeout)
                };
                self.arriving = Some(Box::pin(blocking::run(BlockingPool::Setup, take_in)));
            }
            // A bond has failed over. The device may be the same, and its port or interface not.
            (RDMA_CM_EVENT_ADDR_CHANGE, ..) => self.listen_again(),
            (RDMA_CM_EVENT_DEVICE_REMOVAL, _, State::Listening(bound)) => bound.removed = true,
            _ => {}
        }
    }

    fn listen_again(&mut self) {
        let (address, options) = (self.address, self.options.clone());
        tracing::warn!(%address, "the listener's address has moved, and it follows");
        let binding = follow::until_it_works(move || Bound::new(address, &options));
        self.state = State::Moving(Box::pin(binding));
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener")
            .field("address", &self.address)
            .field("device", &self.device())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;
    use std::time::Duration;

    use super::*;
    use crate::{
        Chunk, ConnectParams, ProtectionDomain, QueueConfig, QueuePair, ResolveOptions, Route,
    };

    /// No software device raises ADDR_CHANGE, so the event is made here.
    #[tokio::test]
    #[ignore = "needs an RDMA device: run scripts/test"]
    async fn addr_change_makes_a_new_id_on_the_same_port() {
        let host = std::env::var("RDMA_TEST_HOST").unwrap().parse().unwrap();
        let mut listener = Listener::bind(SocketAddr::new(host, 0), &ListenOptions::new()).unwrap();
        let address = listener.local_address();
        listener.handle(RawEvent {
            kind: RDMA_CM_EVENT_ADDR_CHANGE,
            status: 0,
            private_data: Vec::new(),
            max_reads: 0,
            child: None,
        });
        assert!(listener.device().is_none());
        while listener.device().is_none() {
            let nothing = tokio::time::timeout(Duration::from_millis(10), listener.request());
            assert!(nothing.await.is_err());
        }

        let route = Route::resolve(address, &ResolveOptions::new())
            .await
            .unwrap();
        let domain = ProtectionDomain::new(route.device()).unwrap();
        let queue = QueuePair::<Chunk, Chunk>::new(&domain, &QueueConfig::new()).unwrap();
        let _client = route
            .connect(queue, &ConnectParams::new(), b"again")
            .await
            .unwrap();
        let request = tokio::time::timeout(Duration::from_secs(20), listener.request()).await;
        assert!(
            request
                .unwrap()
                .unwrap()
                .private_data()
                .starts_with(b"again")
        );
    }
}
