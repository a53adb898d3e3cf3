//! Events that belong to no work request.

use tokio::sync::broadcast::{self, error::RecvError};

use super::Device;
use crate::sys::{self, Plain, ibv_event_type::*};
use crate::{Error, Result};

/// Something that happened to a device, a port or a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceEvent {
    /// The port with this number can carry traffic.
    PortActive(u8),
    /// The port with this number lost its link.
    PortDown(u8),
    /// The addresses, partitions or subnet manager of the port with this number changed.
    PortChanged(u8),
    /// The queue pair with this number failed, and flushes its requests.
    QueuePairFailed(u32),
    /// The queue pair with this number got data before its connection was established.
    EarlyData(u32),
    /// A completion queue overflowed or failed.
    CompletionQueueFailed,
    /// The device failed.
    Fatal,
    /// The device was removed. No event follows.
    Removed,
    /// The subscriber was too slow, and lost this many events.
    Missed(u64),
    /// Another `ibv_event_type`. A later release may give it a variant of its own.
    Other(u32),
}

/// A subscription to one device's events. Each subscriber sees them all.
#[derive(Debug)]
pub struct DeviceEvents {
    device: Device,
    receiver: broadcast::Receiver<DeviceEvent>,
}

impl DeviceEvents {
    pub(super) fn new(device: Device, source: &broadcast::Sender<DeviceEvent>) -> Self {
        let receiver = source.subscribe();
        Self { device, receiver }
    }

    /// Waits for the next event. After a removal it is always [`DeviceEvent::Removed`].
    ///
    /// Cancelling loses nothing.
    pub async fn next(&mut self) -> DeviceEvent {
        if self.device.is_removed() && self.receiver.is_empty() {
            return DeviceEvent::Removed;
        }
        match self.receiver.recv().await {
            Ok(event) => event,
            Err(RecvError::Lagged(count)) => DeviceEvent::Missed(count),
            Err(RecvError::Closed) => DeviceEvent::Removed,
        }
    }
}

/// Copies and acknowledges one event, if one is waiting.
pub(super) fn fetch(device: &Device) -> Result<Option<DeviceEvent>> {
    let mut raw = sys::AsyncEvent::zeroed();
    // SAFETY: the context is open and `raw` has the layout of the C struct.
    if unsafe { sys::ibv_get_async_event(device.raw(), (&raw mut raw).cast()) } != 0 {
        return match sys::errno() {
            libc::EAGAIN | libc::EINTR => Ok(None),
            errno => Err(Error::os("ibv_get_async_event", errno)),
        };
    }
    let is = |kinds: &[sys::ibv_event_type]| kinds.iter().any(|&kind| kind as u32 == raw.kind);
    // SAFETY: any bits are a valid integer.
    let port = unsafe { raw.element.port_num } as u8;
    // SAFETY: called only for events about a queue pair, whose destruction waits for the
    // acknowledgement below, as a completion queue's does in `Channel::next_event`.
    let queue_pair = || unsafe { (*raw.element.qp).qp_num };
    let event = if is(&[
        IBV_EVENT_QP_FATAL,
        IBV_EVENT_QP_REQ_ERR,
        IBV_EVENT_QP_ACCESS_ERR,
    ]) {
        DeviceEvent::QueuePairFailed(queue_pair())
    } else if is(&[IBV_EVENT_COMM_EST]) {
        DeviceEvent::EarlyData(queue_pair())
    } else if is(&[IBV_EVENT_PORT_ACTIVE]) {
        DeviceEvent::PortActive(port)
    } else if is(&[IBV_EVENT_PORT_ERR]) {
        DeviceEvent::PortDown(port)
    } else if is(&[
        IBV_EVENT_LID_CHANGE,
        IBV_EVENT_PKEY_CHANGE,
        IBV_EVENT_GID_CHANGE,
        IBV_EVENT_SM_CHANGE,
        IBV_EVENT_CLIENT_REREGISTER,
    ]) {
        DeviceEvent::PortChanged(port)
    } else if is(&[IBV_EVENT_CQ_ERR]) {
        DeviceEvent::CompletionQueueFailed
    } else if is(&[IBV_EVENT_DEVICE_FATAL]) {
        DeviceEvent::Fatal
    } else {
        DeviceEvent::Other(raw.kind)
    };
    // SAFETY: this is the event just fetched, acknowledged once.
    unsafe { sys::ibv_ack_async_event((&raw mut raw).cast()) };
    Ok(Some(event))
}
