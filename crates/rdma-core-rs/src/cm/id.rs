//! A CM id.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::task::{Context, Poll, ready};

use super::Address;
use super::channel::{Channel, Exclusive, Subscription};
use super::event::RawEvent;
use crate::error::check;
use crate::sys::{self, Plain};
use crate::{Device, Error, Fabric, Result, device};

#[derive(Debug)]
enum Events {
    Exclusive(Exclusive),
    Shared(Subscription),
}

/// Destroying an id blocks only while an iWARP connect is under way.
#[derive(Debug)]
pub(super) struct Id {
    raw: *mut sys::rdma_cm_id,
    events: ManuallyDrop<Events>,
}

// SAFETY: an id may be used from any thread, one at a time.
unsafe impl Send for Id {}
// SAFETY: our calls that change the id take `&mut self`. librdmacm also writes its route as it
// fetches an event, but that is read only after the event has come through the id's mailbox. That
// write may race with `rdma_resolve_addr`'s own, but both store the same destination.
unsafe impl Sync for Id {}

impl Id {
    /// An id on the shared channel, for addresses of the same family as `address`.
    pub(super) fn new(address: Address) -> Result<Self> {
        let raw = create(&*Channel::shared()?, address)?;
        Ok(Self::with(raw, Events::Shared(Subscription::new(raw))))
    }

    /// An id with a channel of its own.
    pub(super) fn for_listening(address: Address) -> Result<Self> {
        // Its requests will need the shared one, perhaps when no descriptor is left.
        Channel::shared()?;
        let own = Exclusive::new()?;
        Ok(Self::with(
            create(&own.channel, address)?,
            Events::Exclusive(own),
        ))
    }

    fn with(raw: *mut sys::rdma_cm_id, events: Events) -> Self {
        let events = ManuallyDrop::new(events);
        Self { raw, events }
    }

    /// Moves a listener's new child to the shared channel, or destroys it.
    ///
    /// # Safety
    ///
    /// `raw` is live, and nothing else owns it.
    pub(super) unsafe fn adopt(raw: *mut sys::rdma_cm_id) -> Result<Self> {
        let child = Self::with(raw, Events::Shared(Subscription::new(raw)));
        let shared = Channel::shared()?;
        // SAFETY: both are live, and the child has no fetched event to wait for.
        check("rdma_migrate_id", unsafe {
            sys::rdma_migrate_id(raw, shared.0)
        })?;
        Ok(child)
    }

    pub(super) fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<RawEvent>> {
        let event = match &mut *self.events {
            Events::Exclusive(own) => ready!(own.poll_event(cx))?,
            Events::Shared(subscription) => ready!(subscription.poll_event(cx)),
        };
        event.log(self.raw);
        Poll::Ready(Ok(event))
    }

    pub(super) fn set_option<T: Copy>(&mut self, name: c_int, mut value: T) -> Result<()> {
        // SAFETY: the id is live, and the pointer and length describe `value`.
        check("rdma_set_option", unsafe {
            sys::rdma_set_option(
                self.raw,
                sys::OPTION_LEVEL_ID,
                name,
                (&raw mut value).cast(),
                size_of::<T>(),
            )
        })
    }

    pub(super) fn bind(&mut self, address: Address) -> Result<()> {
        address.check_scope()?;
        let mut c = address.to_c();
        // SAFETY: the id is live and `c` is a whole address.
        let result = unsafe { sys::rdma_bind_addr(self.raw, (&raw mut c).cast()) };
        check("rdma_bind_addr", result).map_err(|error| explain_bind(error, address))?;
        // Binding may have opened a device in librdmacm, which must be watched from now on.
        match self.device()? {
            None if address.is_specific() => Err(Error::NoGuid),
            _ => Ok(()),
        }
    }

    /// The device that has this local address, unless it is a wildcard. This blocks.
    pub(super) fn owner_of(address: Address) -> Result<Option<Device>> {
        let mut id = Self::new(address)?;
        id.bind(address.any_port())?;
        id.device()
    }

    pub(super) fn listen(&mut self, address: Address, backlog: u16) -> Result<()> {
        // SAFETY: the id is live.
        let result = unsafe { sys::rdma_listen(self.raw, backlog.into()) };
        check("rdma_listen", result).map_err(|error| explain_bind(error, address))
    }

    pub(super) fn resolve_address(&mut self, to: Address, timeout_ms: i32) -> Result<()> {
        let mut c = to.to_c();
        // SAFETY: the id is live, `c` is a whole address, and the source is optional.
        check("rdma_resolve_addr", unsafe {
            sys::rdma_resolve_addr(self.raw, null_mut(), (&raw mut c).cast(), timeout_ms)
        })
    }

    pub(super) fn resolve_route(&mut self, timeout_ms: i32) -> Result<()> {
        if self.context().is_null() {
            return Err(Error::NoDevice);
        }
        // SAFETY: the id is live and has a device.
        check("rdma_resolve_route", unsafe {
            sys::rdma_resolve_route(self.raw, timeout_ms)
        })
    }

    /// The attributes, and their mask, that take a queue pair to `state` on this connection.
    pub(super) fn attributes(
        &mut self,
        state: sys::ibv_qp_state::Type,
    ) -> Result<(sys::ibv_qp_attr, c_int)> {
        let (mut attr, mut mask) = (sys::ibv_qp_attr::zeroed(), 0);
        attr.qp_state = state;
        // SAFETY: the id is live and both outputs are writable.
        check("rdma_init_qp_attr", unsafe {
            sys::rdma_init_qp_attr(self.raw, &mut attr, &mut mask)
        })?;
        Ok((attr, mask))
    }

    /// For the calls that need a device, which only routes, requests and connections make.
    pub(super) fn raw(&mut self) -> *mut sys::rdma_cm_id {
        self.raw
    }

    fn context(&self) -> *mut sys::ibv_context {
        // SAFETY: the id is live.
        unsafe { (*self.raw).verbs }
    }

    /// The partition of the route that has been resolved, on InfiniBand.
    pub(super) fn partition_of_path(&self) -> Option<u16> {
        // SAFETY: the id is live, and its route has `num_paths` records.
        unsafe {
            let route = &(*self.raw).route;
            (route.num_paths > 0).then(|| u16::from_be((*route.path_rec).pkey))
        }
    }

    /// The device that the id is bound to, if any. librdmacm gives it none if its GUID is 0.
    pub(super) fn device(&self) -> Result<Option<Device>> {
        let context = self.context();
        // SAFETY: the context is this id's.
        (!context.is_null())
            .then(|| unsafe { device::for_cm_context(context) })
            .transpose()
    }

    pub(super) fn local_address(&self) -> Option<Address> {
        // SAFETY: the id is live, and the union has room for an address of any family.
        unsafe { Address::from_c((&raw const (*self.raw).route.addr.src_addr_union).cast()) }
    }

    fn peer_address(&self) -> Option<Address> {
        // SAFETY: the id is live, and the union has room for an address of any family.
        unsafe { Address::from_c((&raw const (*self.raw).route.addr.dst_addr_union).cast()) }
    }

    /// Describes an id whose address is resolved, or that came with a request.
    pub(super) fn ends(&self) -> Result<Ends> {
        let device = self.device()?.ok_or(Error::NoGuid)?;
        // SAFETY: the id is live.
        let port = unsafe { (*self.raw).port_num };
        let fabric = device.fabric(port);
        match (self.local_address(), self.peer_address()) {
            (Some(local), Some(peer)) => Ok(Ends {
                device,
                port,
                fabric,
                local,
                peer,
            }),
            _ => Err(Error::os("rdma_get_peer_addr", libc::EAFNOSUPPORT)),
        }
    }
}

fn create(channel: &Channel, address: Address) -> Result<*mut sys::rdma_cm_id> {
    let (mut raw, space) = (null_mut(), address.port_space());
    // SAFETY: the channel is live and `raw` is writable.
    check("rdma_create_id", unsafe {
        sys::rdma_create_id(channel.0, &mut raw, null_mut(), space)
    })?;
    Ok(raw)
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let _outlives_the_id = match unsafe { ManuallyDrop::take(&mut self.events) } {
            Events::Exclusive(channel) => Some(channel),
            // This goes first, since the next id may get the same address.
            Events::Shared(subscription) => {
                drop(subscription);
                None
            }
        };
        // SAFETY: the id is ours, and each of its events is acknowledged as soon as it is fetched.
        unsafe { sys::rdma_destroy_id(self.raw) };
    }
}

/// Where a connection runs.
#[derive(Clone, Debug)]
pub(super) struct Ends {
    pub(super) device: Device,
    pub(super) port: u8,
    pub(super) fabric: Fabric,
    pub(super) local: Address,
    pub(super) peer: Address,
}

/// Defines the accessors of a type that has an `ends` field.
macro_rules! ends_accessors {
    () => {
        /// The device that carries the connection. Its queue pair must be made on this device.
        pub fn device(&self) -> &$crate::Device {
            &self.ends.device
        }

        /// The kind of network.
        pub fn fabric(&self) -> $crate::Fabric {
            self.ends.fabric
        }

        /// This side's address.
        pub fn local_address(&self) -> $crate::Address {
            self.ends.local
        }

        /// The other side's address.
        pub fn peer_address(&self) -> $crate::Address {
            self.ends.peer
        }
    };
}
pub(super) use ends_accessors;

fn explain_bind(error: Error, address: Address) -> Error {
    // The kernel also says "not available" when the port is taken and either side is a wildcard.
    let another_port_works = || address.port() != 0 && Id::owner_of(address).is_ok();
    let Error::Os { errno, .. } = error else {
        return error;
    };
    match errno {
        libc::EADDRINUSE => Error::AddressInUse(address),
        libc::EADDRNOTAVAIL if another_port_works() => Error::AddressInUse(address),
        libc::ENODEV | libc::EADDRNOTAVAIL => {
            device::root_cause(Error::AddressNotAvailable(address))
        }
        _ => error,
    }
}
