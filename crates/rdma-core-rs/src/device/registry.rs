//! The devices that this process has open, in our contexts and in librdmacm's.

use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex};

use super::Device;
use super::context::{Context, DeadEnd, device_name};
use super::monitor::Monitor;
use crate::sync::lock;
use crate::sys::{self, Plain};
use crate::{Error, Result};

static REGISTRY: Mutex<Option<Registry>> = Mutex::new(None);

struct Registry {
    devices: Vec<Device>,
    pinned: Option<CmContexts>,
    dead_end: Arc<DeadEnd>,
    monitor: Monitor,
    /// The last sweep could not list the devices, so the monitor is to try again.
    sweep_is_due: bool,
}

/// Tries to open each device whose name is `wanted`.
pub(super) fn open(wanted: impl Fn(&str) -> bool) -> Result<Vec<Result<Device>>> {
    let list = DeviceList::new()?;
    let devices = list.devices().iter().copied();
    // SAFETY: the list keeps its devices alive.
    let devices = devices.filter(|&device| wanted(&unsafe { device_name(device) }));
    // SAFETY: as above.
    let open = |device| with_registry(|registry| unsafe { registry.open(device) });
    Ok(devices.map(open).collect())
}

/// Fails, with each device's reason, unless one can be used. It opens no more than it must.
pub(super) fn need_usable() -> Result<()> {
    let list = DeviceList::new()?;
    let mut reasons = Vec::new();
    for &device in list.devices() {
        // SAFETY: the list keeps its devices alive.
        match with_registry(|registry| unsafe { registry.open(device) }) {
            Err(Error::Unusable(reason)) => reasons.push(reason),
            outcome => return outcome.map(drop),
        }
    }
    Err(match reasons.is_empty() {
        true => Error::NoDevice,
        false => Error::Unusable(reasons.join("; ")),
    })
}

/// Fails if any of the devices that librdmacm has opened has no GUID. It takes no descriptor.
pub(crate) fn need_guids() -> Result<()> {
    let lacks_guid = |&context: &*mut sys::ibv_context| {
        let mut attr = sys::ibv_device_attr::zeroed();
        // SAFETY: a pinned context stays open, and `attr` is writable.
        unsafe { sys::ibv_query_device(context, &mut attr) == 0 && attr.node_guid == 0 }
    };
    with_registry(|registry| {
        match registry
            .pinned
            .iter()
            .flat_map(CmContexts::contexts)
            .any(lacks_guid)
        {
            true => Err(Error::NoGuid),
            false => Ok(()),
        }
    })
}

/// Has librdmacm open its devices, the first time. Left alone, it opens one while it hands over the
/// first event on it, which is on a runtime's thread.
pub(crate) fn open_cm_contexts() -> Result<()> {
    with_registry(|registry| {
        if registry.pinned.is_none() {
            registry.pinned = CmContexts::new();
        }
        Ok(())
    })
}

/// Our handle on the device behind one of librdmacm's contexts.
///
/// # Safety
///
/// `context` belongs to a CM id that lives through the call.
pub(crate) unsafe fn for_cm_context(context: *mut sys::ibv_context) -> Result<Device> {
    // SAFETY: the id keeps the context open.
    let device = unsafe { (*context).device };
    with_registry(|registry| {
        if !registry.pins(context) {
            let old = CmContexts::new().and_then(|new| registry.pinned.replace(new));
            let list = DeviceList::new()?;
            registry.sever_missing(old.as_ref(), &list);
            if !list.devices().contains(&device) {
                // SAFETY: the id keeps the context, and so its device, alive.
                return Err(Error::DeviceRemoved(unsafe {
                    registry.dead_end.sever(context);
                    device_name(device)
                }));
            }
        }
        // SAFETY: the context keeps its device alive.
        unsafe { registry.open(device) }
    })
}

/// Lets go of every device that has been removed.
pub(crate) fn sweep() {
    let mut registry = lock(&REGISTRY);
    let Some(registry) = registry.as_mut() else {
        return;
    };
    let list = DeviceList::new();
    if list.is_err() && !registry.sweep_is_due {
        registry.monitor.wake();
    }
    registry.sweep_is_due = list.is_err();
    let Ok(list) = list else { return };
    registry.sever_missing(registry.pinned.as_ref(), &list);
    let missing = |device: &mut Device| !list.devices().contains(&device.0.device());
    for device in registry.devices.extract_if(.., missing) {
        device.0.mark_removed();
        registry.monitor.wake();
    }
}

pub(super) fn sweep_is_due() -> bool {
    lock(&REGISTRY)
        .as_ref()
        .is_some_and(|registry| registry.sweep_is_due)
}

/// What lies behind `error`, if that is a host with no usable device or a process with no
/// descriptors.
pub(crate) fn root_cause(error: Error) -> Error {
    need_usable().err().unwrap_or(error)
}

pub(super) fn opened() -> Vec<Device> {
    lock(&REGISTRY)
        .as_ref()
        .map_or_else(Vec::new, |registry| registry.devices.clone())
}

fn with_registry<T>(action: impl FnOnce(&mut Registry) -> Result<T>) -> Result<T> {
    match &mut *lock(&REGISTRY) {
        Some(registry) => action(registry),
        slot @ None => action(slot.insert(Registry {
            devices: Vec::new(),
            pinned: None,
            dead_end: Arc::new(
                DeadEnd::new().map_err(|error| Error::io("open(/dev/null)", &error))?,
            ),
            monitor: Monitor::start()?,
            sweep_is_due: false,
        })),
    }
}

impl Registry {
    /// # Safety
    ///
    /// `device` is alive.
    unsafe fn open(&mut self, device: *mut sys::ibv_device) -> Result<Device> {
        if let Some(open) = self.devices.iter().find(|open| open.0.device() == device) {
            return Ok(open.clone());
        }
        // SAFETY: the caller's promise.
        let open = Device(Arc::new(unsafe {
            Context::open(device, self.dead_end.clone())
        }?));
        self.devices.push(open.clone());
        self.monitor.wake();
        Ok(open)
    }

    fn pins(&self, context: *mut sys::ibv_context) -> bool {
        self.pinned
            .as_ref()
            .is_some_and(|pinned| pinned.contexts().contains(&context))
    }

    /// librdmacm closes a removed device's context when it next lists devices, but not if the list
    /// is then empty, which would make removing a host's only device wait for our exit.
    fn sever_missing(&self, pinned: Option<&CmContexts>, list: &DeviceList) {
        for &context in pinned.map_or(&[][..], CmContexts::contexts) {
            // SAFETY: a pinned context stays open.
            unsafe {
                if !list.devices().contains(&(*context).device) {
                    self.dead_end.sever(context);
                }
            }
        }
    }
}

/// libibverbs leaves out the devices that it has no descriptors to examine, as if they were gone.
fn need_descriptors() -> Result<()> {
    const ENOUGH_TO_LIST: usize = 4;
    let spare = (0..ENOUGH_TO_LIST).map(|_| File::open("/dev/null"));
    let outcome = spare.collect::<io::Result<Vec<_>>>();
    match outcome.err().and_then(|error| error.raw_os_error()) {
        Some(errno @ (libc::EMFILE | libc::ENFILE)) => Err(Error::os("opening a file", errno)),
        _ => Ok(()),
    }
}

/// The devices that exist now.
struct DeviceList {
    list: *mut *mut sys::ibv_device,
    len: usize,
}

impl DeviceList {
    fn new() -> Result<Self> {
        need_descriptors()?;
        sys::start()?;
        let mut len = 0;
        // SAFETY: `len` is writable.
        let list = unsafe { sys::ibv_get_device_list(&mut len) };
        match sys::errno() {
            _ if !list.is_null() => Ok(Self {
                list,
                len: len.max(0) as usize,
            }),
            // A kernel without RDMA.
            libc::ENOSYS | libc::ENOENT | libc::ENODEV => {
                need_descriptors().map(|()| Self { list, len: 0 })
            }
            errno => Err(Error::os("ibv_get_device_list", errno)),
        }
    }

    fn devices(&self) -> &[*mut sys::ibv_device] {
        if self.list.is_null() {
            return &[];
        }
        // SAFETY: the library returned `len` entries.
        unsafe { std::slice::from_raw_parts(self.list, self.len) }
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        if !self.list.is_null() {
            // SAFETY: the list is ours, and open contexts hold their own references.
            unsafe { sys::ibv_free_device_list(self.list) };
        }
    }
}

/// librdmacm's contexts, which it does not close while this list lives.
struct CmContexts {
    list: *mut *mut sys::ibv_context,
    len: usize,
}

// SAFETY: librdmacm guards its device list with a lock.
unsafe impl Send for CmContexts {}

impl CmContexts {
    fn new() -> Option<Self> {
        let mut len = 0;
        // SAFETY: `len` is writable.
        let list = unsafe { sys::rdma_get_devices(&mut len) };
        (!list.is_null()).then(|| Self {
            list,
            len: len.max(0) as usize,
        })
    }

    fn contexts(&self) -> &[*mut sys::ibv_context] {
        // SAFETY: the library returned `len` entries.
        unsafe { std::slice::from_raw_parts(self.list, self.len) }
    }
}

impl Drop for CmContexts {
    fn drop(&mut self) {
        // SAFETY: the list is ours.
        unsafe { sys::rdma_free_devices(self.list) };
    }
}
