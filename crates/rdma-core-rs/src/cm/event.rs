//! CM events, copied out of librdmacm.

use super::id::Id;
use super::{Failure, FailureEvent};
use crate::sys::{self, rdma_cm_event_type::*};
use crate::{Fabric, Result, blocking, device};

/// A copy of an event that has been acknowledged.
#[derive(Debug)]
pub(super) struct RawEvent {
    pub(super) kind: sys::rdma_cm_event_type::Type,
    pub(super) status: i32,
    pub(super) private_data: Vec<u8>,
    /// The READs in flight that the peer allows, in both directions.
    pub(super) max_reads: u8,
    /// The new id of a connection request.
    pub(super) child: Option<Result<Box<Id>>>,
}

impl RawEvent {
    /// Copies an event and acknowledges it, so that no destroy ever waits for one.
    ///
    /// # Safety
    ///
    /// `raw` was fetched and has not been acknowledged.
    pub(super) unsafe fn consume(raw: *mut sys::rdma_cm_event) -> Self {
        // SAFETY: the event and its private data are valid until the acknowledgement. Every id here is
        // of the connected kind, and librdmacm zeroes the parameters of events that have none.
        let (mut event, id) = unsafe {
            let (event, param) = (&*raw, &(*raw).param.conn);
            let private_data = match param.private_data.cast::<u8>() {
                data if data.is_null() => Vec::new(),
                data => std::slice::from_raw_parts(data, param.private_data_len.into()).to_vec(),
            };
            let max_reads = param.initiator_depth.min(param.responder_resources);
            let copy = Self {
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
        match event.kind {
            RDMA_CM_EVENT_CONNECT_REQUEST => {
                // SAFETY: a request's id is new, and ours.
                event.child = Some(unsafe { Id::adopt(id) }.map(Box::new))
            }
            RDMA_CM_EVENT_DEVICE_REMOVAL => blocking::offload_setup(device::sweep),
            _ => {}
        }
        event
    }

    pub(super) fn log(&self, id: *mut sys::rdma_cm_id) {
        // SAFETY: the function returns a static string for any number.
        let name = || unsafe { std::ffi::CStr::from_ptr(sys::rdma_event_str(self.kind)) };
        tracing::debug!(event = %name().to_string_lossy(), status = self.status, ?id, "CM event");
    }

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
