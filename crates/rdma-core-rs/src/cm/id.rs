//! A CM id with an event channel of its own.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::task::{Context, Poll, ready};

use super::{Address, Failure, FailureEvent};
use crate::error::check;
use crate::readable::{Readable, set_nonblocking};
use crate::sys::{self, Plain, rdma_cm_event_type::*};
use crate::{Device, Error, Fabric, Result, blocking, device};

#[derive(Debug)]
struct Channel {
    raw: *mut sys::rdma_event_channel,
    readable: Readable,
}

impl Channel {
    fn new() -> Result<Self> {
        sys::start()?;
        // SAFETY: the call has no arguments.
        let raw = unsafe { sys::rdma_create_event_channel() };
        if raw.is_null() {
            let error = Error::last("opening /dev/infiniband/rdma_cm (module rdma_ucm)");
            return Err(device::root_cause(error));
        }
        // SAFETY: the channel has just been created.
        let fd = unsafe { (*raw).fd };
        let channel = Self {
            raw,
            readable: Readable::new(fd),
        };
        set_nonblocking(fd)?;
        Ok(channel)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.readable.deregister();
        // SAFETY: the channel is ours, and its id has been destroyed.
        unsafe { sys::rdma_destroy_event_channel(self.raw) };
    }
}

/// A copy of an event that has been acknowledged.
#[derive(Debug)]
pub(super) struct RawEvent {
    pub(super) kind: sys::rdma_cm_event_type::Type,
    pub(super) status: i32,
    pub(super) private_data: Vec<u8>,
    /// The READs in flight that the peer allows, in both directions.
    pub(super) max_reads: u8,
    /// The new id of a connection request.
    pub(super) child: Option<Result<Id>>,
}

impl RawEvent {
    pub(super) fn into_failure(self, fabric: Option<Fabric>) -> Option<Failure> {
        let event = match self.kind {
            RDMA_CM_EVENT_ADDR_ERROR => FailureEvent::AddressError,
            RDMA_CM_EVENT_ROUTE_ERROR => FailureEvent::RouteError,
            RDMA_CM_EVENT_CONNECT_ERROR => FailureEvent::ConnectError,
            RDMA_CM_EVENT_UNREACHABLE => FailureEvent::Unreachable,
            RDMA_CM_EVENT_REJECTED => FailureEvent::Rejected,
            _ => return None,
        };
        Some(Failure::new(event, self.status, fabric, self.private_data))
    }
}

/// Destroying an id blocks only while an iWARP connect is under way.
#[derive(Debug)]
pub(super) struct Id {
    raw: *mut sys::rdma_cm_id,
    channel: Channel,
}

// SAFETY: an id may be used from any thread, one at a time.
unsafe impl Send for Id {}
// SAFETY: every call that changes the id takes `&mut self`.
unsafe impl Sync for Id {}

impl Id {
    pub(super) fn new() -> Result<Self> {
        let channel = Channel::new()?;
        let mut raw = null_mut();
        // SAFETY: the channel is live and `raw` is writable.
        check("rdma_create_id", unsafe {
            sys::rdma_create_id(
                channel.raw,
                &mut raw,
                null_mut(),
                sys::rdma_port_space::RDMA_PS_TCP,
            )
        })?;
        Ok(Self { raw, channel })
    }

    /// Moves a listener's new child to a channel of its own, or destroys it.
    ///
    /// # Safety
    ///
    /// `raw` is live, and nothing else owns it.
    unsafe fn adopt(raw: *mut sys::rdma_cm_id) -> Result<Self> {
        let adopted = Channel::new().and_then(|channel| {
            // SAFETY: both are live, and the child has no fetched event to wait for.
            check("rdma_migrate_id", unsafe {
                sys::rdma_migrate_id(raw, channel.raw)
            })?;
            Ok(Self { raw, channel })
        });
        if adopted.is_err() {
            // SAFETY: no `Id` was made, so it is still ours.
            unsafe { sys::rdma_destroy_id(raw) };
        }
        adopted
    }

    pub(super) fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<RawEvent>> {
        loop {
            let mut readiness = ready!(self.channel.readable.poll(cx))?;
            let mut event = null_mut();
            // SAFETY: the channel is live and `event` is writable.
            if unsafe { sys::rdma_get_cm_event(self.channel.raw, &mut event) } == 0 {
                // SAFETY: the event has just been fetched.
                return Poll::Ready(Ok(unsafe { consume(event) }));
            }
            match sys::errno() {
                libc::EAGAIN => readiness.clear_ready(),
                libc::EINTR => {}
                errno => return Poll::Ready(Err(Error::os("rdma_get_cm_event", errno))),
            }
        }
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
        self.device().map(drop)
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

    /// The device that the id is bound to, if any.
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
        let device = self.device()?.ok_or(Error::NoDevice)?;
        // SAFETY: the id is live.
        let fabric = device.fabric(unsafe { (*self.raw).port_num });
        match (self.local_address(), self.peer_address()) {
            (Some(local), Some(peer)) => Ok(Ends {
                device,
                fabric,
                local,
                peer,
            }),
            _ => Err(Error::os("rdma_get_peer_addr", libc::EAFNOSUPPORT)),
        }
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: the id is ours, and each of its events was acknowledged when it was fetched.
        unsafe { sys::rdma_destroy_id(self.raw) };
    }
}

/// Where a connection runs.
#[derive(Clone, Debug)]
pub(super) struct Ends {
    pub(super) device: Device,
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
    let another_port_works = || {
        address.port() != 0
            && Id::new()
                .and_then(|mut id| id.bind(address.any_port()))
                .is_ok()
    };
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

/// Copies an event and acknowledges it, so that no destroy ever waits for one.
///
/// # Safety
///
/// `raw` was fetched and has not been acknowledged.
unsafe fn consume(raw: *mut sys::rdma_cm_event) -> RawEvent {
    // SAFETY: the event and its private data are valid until the acknowledgement. Every id here is
    // of the connected kind, and librdmacm zeroes the parameters of events that have none.
    let (mut event, id) = unsafe {
        let (event, param) = (&*raw, &(*raw).param.conn);
        let private_data = match param.private_data.cast::<u8>() {
            data if data.is_null() => Vec::new(),
            data => std::slice::from_raw_parts(data, param.private_data_len.into()).to_vec(),
        };
        let max_reads = param.initiator_depth.min(param.responder_resources);
        let copy = RawEvent {
            kind: event.event,
            status: event.status,
            private_data,
            max_reads,
            child: None,
        };
        let id = event.id;
        sys::rdma_ack_cm_event(raw);
        (copy, id)
    };
    // SAFETY: the function returns a static string for any number.
    let name = || unsafe { std::ffi::CStr::from_ptr(sys::rdma_event_str(event.kind)) };
    tracing::debug!(event = %name().to_string_lossy(), status = event.status, ?id, "CM event");
    match event.kind {
        // SAFETY: a request's id is new, and ours.
        RDMA_CM_EVENT_CONNECT_REQUEST => event.child = Some(unsafe { Id::adopt(id) }),
        RDMA_CM_EVENT_DEVICE_REMOVAL => blocking::offload_setup(device::sweep),
        _ => {}
    }
    event
}
