//! Devices, their ports and their limits.

mod context;
mod event;
mod info;
mod monitor;
mod provider;
mod registry;
mod vectors;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use context::Context;
pub(crate) use context::QueuePermit;
pub use event::{DeviceEvent, DeviceEvents};
pub use info::{Fabric, Gid, Identity, Limits, Port, PortState};
pub(crate) use monitor::address_changes;
pub use monitor::next_network_change;
use provider::Provider;
pub(crate) use registry::{for_cm_context, need_guids, open_cm_contexts, root_cause, sweep};

use crate::error::{check, in_range};
use crate::sys::{self, Plain};
use crate::{Error, Result};

/// An open RDMA device. Clones are cheap, and equal if they are the same device.
///
/// A device is opened once per process. If it is removed, the process lets go of it as soon as its
/// [`QueuePair`](crate::QueuePair)s are dropped: handles, protection domains and memory regions
/// may live on, but are useless. A device that returns is a new, unequal `Device`.
#[derive(Clone)]
pub struct Device(Arc<Context>);

impl Device {
    /// Opens every device that can be used. The list is empty on a host without RDMA.
    ///
    /// A device that cannot be opened, or lacks reliable connections or a GUID, is passed over and logged.
    /// [`open`](Self::open) gives its reason.
    pub fn all() -> Result<Vec<Self>> {
        let mut usable = Vec::new();
        for outcome in registry::open(|_| true)? {
            match outcome {
                Err(Error::Unusable(reason)) => tracing::info!(reason, "passing over a device"),
                outcome => usable.push(outcome?),
            }
        }
        Ok(usable)
    }

    /// Fails, with each device's reason, unless at least one can be used.
    pub fn need_one() -> Result<()> {
        registry::need_usable()
    }

    /// Opens the device with this name, such as `mlx5_0`.
    pub fn open(name: &str) -> Result<Self> {
        let found = registry::open(|found| found == name)?.pop();
        found.unwrap_or_else(|| Err(root_cause(Error::UnknownDevice(name.into()))))
    }

    /// The kernel's name for the device.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its provider, model and firmware.
    pub fn identity(&self) -> &Identity {
        &self.0.identity
    }

    /// What the device can do.
    pub fn limits(&self) -> &Limits {
        &self.0.limits
    }

    /// The most segments in a [SEND's list](crate::QueuePair::push_send_list). Some cards gather more
    /// than [`Limits::max_segments`], which also has to hold for receives.
    pub fn max_send_list(&self) -> usize {
        (self.limits().max_segments).max(self.provider().send_segments)
    }

    /// Whether this is rxe or siw, which do their work on the host's CPUs.
    pub fn is_software(&self) -> bool {
        self.0.provider.software
    }

    /// The NUMA node that the card is attached to. A software device has none, and nor has a host with one node.
    pub fn numa_node(&self) -> Option<u32> {
        let path = format!("/sys/class/infiniband/{}/device/numa_node", self.name());
        std::fs::read_to_string(path).ok()?.trim().parse().ok()
    }

    /// The current state of every port.
    pub fn ports(&self) -> Result<Vec<Port>> {
        self.present()?;
        (1..=self.limits().ports)
            .map(|number| self.0.port(number))
            .collect()
    }

    /// An entry of a port's GID table, or `None` if it is unused.
    pub fn gid(&self, port: u8, index: u16) -> Result<Option<Gid>> {
        self.present()?;
        in_range(
            "the port number",
            port.into(),
            1..=self.limits().ports.into(),
        )?;
        let last = self.0.port(port)?.gid_table_len.saturating_sub(1);
        in_range("the GID index", index.into(), 0..=last)?;
        let mut gid = sys::ibv_gid::zeroed();
        // SAFETY: the context is open and `gid` is writable.
        check("ibv_query_gid", unsafe {
            sys::ibv_query_gid(self.raw(), port, index.into(), &mut gid)
        })?;
        // SAFETY: every view of the union is plain bytes.
        let bytes = unsafe { gid.raw };
        Ok((bytes != [0; 16]).then(|| bytes.into()))
    }

    /// Subscribes to the device's asynchronous events, from now on.
    pub fn events(&self) -> DeviceEvents {
        DeviceEvents::new(self.clone(), &self.0.events)
    }

    /// Subscribes to [`Fatal`](DeviceEvent::Fatal) and [`Removed`](DeviceEvent::Removed) alone.
    ///
    /// It suits a subscriber for each connection, which the other events would wake by the
    /// thousand, and could push these two out.
    pub fn fatal_events(&self) -> DeviceEvents {
        DeviceEvents::new(self.clone(), &self.0.fatal_events)
    }

    /// Whether the device has been removed.
    pub fn is_removed(&self) -> bool {
        self.0.is_removed()
    }

    pub(crate) fn present(&self) -> Result<()> {
        if self.is_removed() {
            Err(self.removed())
        } else {
            Ok(())
        }
    }

    pub(crate) fn removed(&self) -> Error {
        Error::DeviceRemoved(self.name().into())
    }

    pub(crate) fn raw(&self) -> *mut sys::ibv_context {
        self.0.raw()
    }

    /// The fabric behind a port, or behind the first one if the number is not known.
    pub(crate) fn fabric(&self, port: u8) -> Fabric {
        let fabrics = &self.0.fabrics;
        let fabric = fabrics.get(usize::from(port).saturating_sub(1));
        fabric.copied().unwrap_or(Fabric::Roce)
    }

    pub(crate) fn provider(&self) -> &Provider {
        &self.0.provider
    }

    pub(crate) fn inline_limit(&self) -> &AtomicUsize {
        &self.0.inline_limit
    }

    /// Spreads completion queues over the device's interrupts.
    pub(crate) fn next_vector(&self) -> i32 {
        self.0.vectors.next()
    }

    /// The length from which a send must be signalled.
    ///
    /// siw lends TCP the pages of an unsignalled send of a page or more, and TCP may still read
    /// them after a later completion has given the buffer back. It copies a signalled one.
    pub(crate) fn signal_threshold(&self) -> u32 {
        if self.0.siw { 4096 } else { u32::MAX }
    }

    pub(crate) fn has_infiniband(&self) -> bool {
        self.0.fabrics.contains(&Fabric::InfiniBand)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}
