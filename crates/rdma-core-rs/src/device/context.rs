//! Our own verbs context on a device, and letting go of it when the device is removed.
//!
//! librdmacm's context is not used for resources, because librdmacm decides when that one closes.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use tokio::sync::broadcast;

use super::vectors::Vectors;
use super::{Device, DeviceEvent, Fabric, Identity, Limits, Port, Provider};
use crate::error::{check, created};
use crate::readable::set_nonblocking;
use crate::sync::lock;
use crate::sys::{self, Plain};
use crate::{Error, Result};

/// siw's provider takes mmap offset 0x90000 for its invalid key, so creating a queue fails near
/// the 29th connection. A completion queue this long covers that offset.
const SIW_SPACER_ENTRIES: i32 = 32_768;

struct Handle(*mut sys::ibv_context);

// SAFETY: libibverbs contexts are thread-safe.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    fn port(&self, number: u8) -> Result<Port> {
        let mut attr = sys::ibv_port_attr::zeroed();
        // SAFETY: the context is open.
        check("ibv_query_port", unsafe {
            sys::query_port(self.0, number, &mut attr)
        })?;
        // SAFETY: an open context keeps its device alive.
        let transport = unsafe { (*(*self.0).device).transport_type };
        Ok(Port::new(
            number,
            &attr,
            transport == sys::ibv_transport_type::IBV_TRANSPORT_IWARP,
        ))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: everything made on the context holds it alive, so nothing is left.
        unsafe { sys::ibv_close_device(self.0) };
    }
}

struct Spacer(*mut sys::ibv_cq);

// SAFETY: a completion queue may be destroyed on any thread.
unsafe impl Send for Spacer {}

impl Drop for Spacer {
    fn drop(&mut self) {
        // SAFETY: the queue is ours, unused, and dropped before its context.
        unsafe { sys::ibv_destroy_cq(self.0) };
    }
}

struct Queues {
    live: usize,
    spacer: Option<Spacer>,
}

pub(super) struct Context {
    pub(super) name: String,
    pub(super) limits: Limits,
    pub(super) identity: Identity,
    pub(super) provider: Provider,
    /// The most inline data that is worth asking for. It falls once a refusal has shown the limit.
    pub(super) inline_limit: AtomicUsize,
    pub(super) siw: bool,
    pub(super) vectors: Vectors,
    pub(super) fabrics: Vec<Fabric>,
    pub(super) events: broadcast::Sender<DeviceEvent>,
    pub(super) fatal_events: broadcast::Sender<DeviceEvent>,
    removed: AtomicBool,
    queues: Mutex<Queues>,
    dead_end: Arc<DeadEnd>,
    // Last, so that it outlives the spacer.
    handle: Handle,
}

impl Context {
    /// # Safety
    ///
    /// `device` is alive.
    pub(super) unsafe fn open(
        device: *mut sys::ibv_device,
        dead_end: Arc<DeadEnd>,
    ) -> Result<Self> {
        use sys::ibv_transport_type::{IBV_TRANSPORT_IB, IBV_TRANSPORT_IWARP};
        // SAFETY: the caller's promise.
        let (name, transport) = unsafe { (device_name(device), (*device).transport_type) };
        if !matches!(transport, IBV_TRANSPORT_IB | IBV_TRANSPORT_IWARP) {
            return Err(Error::Unusable(format!(
                "RDMA device {name} has no reliable connections: like Amazon's EFA, it is not \
                 InfiniBand, RoCE or iWARP"
            )));
        }
        // SAFETY: the caller's promise.
        let raw = created("ibv_open_device", || unsafe {
            sys::ibv_open_device(device)
        });
        let opened = raw.and_then(|raw| Self::new(name.clone(), Handle(raw), dead_end));
        opened.map_err(|error| match error.is_lack_of_descriptors() {
            true => error,
            false => Error::Unusable(format!("RDMA device {name} cannot be opened: {error}")),
        })
    }

    fn new(name: String, handle: Handle, dead_end: Arc<DeadEnd>) -> Result<Self> {
        let raw = handle.0;
        let mut attr = sys::ibv_device_attr::zeroed();
        // SAFETY: the context is open and `attr` is writable.
        check("ibv_query_device", unsafe {
            sys::ibv_query_device(raw, &mut attr)
        })?;
        if attr.node_guid == 0 {
            return Err(Error::NoGuid);
        }
        let fabrics = (1..=attr.phys_port_cnt).map(|port| Ok(handle.port(port)?.fabric));
        let fabrics = fabrics.collect::<Result<Vec<_>>>()?;
        let mut spacer = None;
        let provider = Provider::of(attr.vendor_id, attr.vendor_part_id);
        if provider.name == "mlx5"
            && std::env::var_os("MLX5_SINGLE_THREADED").is_some_and(|it| it == "1")
        {
            return Err(Error::Invalid(
                "MLX5_SINGLE_THREADED=1 turns off the provider's locks, and this library uses several threads",
            ));
        }
        let siw = provider.software && fabrics.contains(&Fabric::Iwarp);
        if siw {
            // SAFETY: the context is open, and a channel is optional.
            let cq = created("ibv_create_cq", || unsafe {
                sys::ibv_create_cq(raw, SIW_SPACER_ENTRIES, null_mut(), null_mut(), 0)
            });
            spacer = Some(Spacer(cq?));
        }
        let context = Self {
            // SAFETY: the context is open.
            vectors: Vectors::new(&name, unsafe { (*raw).num_comp_vectors }),
            name,
            limits: Limits::new(&attr),
            identity: Identity::new(&attr, provider.name),
            provider,
            inline_limit: AtomicUsize::new(if provider.ignores_inline {
                0
            } else {
                usize::MAX
            }),
            siw,
            fabrics,
            events: broadcast::Sender::new(64),
            fatal_events: broadcast::Sender::new(4),
            removed: AtomicBool::new(false),
            queues: Mutex::new(Queues { live: 0, spacer }),
            dead_end,
            handle,
        };
        set_nonblocking(context.event_fd())?;
        Ok(context)
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_context {
        self.handle.0
    }

    /// libibverbs keeps one object for each device while it exists, so this identifies it.
    pub(super) fn device(&self) -> *mut sys::ibv_device {
        // SAFETY: the context is open and this field never changes.
        unsafe { (*self.raw()).device }
    }

    /// Readable when the device has an event.
    pub(super) fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: it was found open when the context was made, and is closed only with the context.
        unsafe { BorrowedFd::borrow_raw(self.event_fd()) }
    }

    fn event_fd(&self) -> RawFd {
        // SAFETY: the context is open and this field never changes.
        unsafe { (*self.raw()).async_fd }
    }

    pub(super) fn port(&self, number: u8) -> Result<Port> {
        self.handle.port(number)
    }

    pub(super) fn is_removed(&self) -> bool {
        self.removed.load(Ordering::Acquire)
    }

    pub(super) fn mark_removed(&self) {
        tracing::info!(device = self.name, "RDMA device removed");
        let mut queues = lock(&self.queues);
        self.removed.store(true, Ordering::Release);
        self.let_go_if_unused(&mut queues);
        self.publish(DeviceEvent::Removed);
    }

    pub(super) fn publish(&self, event: DeviceEvent) {
        let _ = self.events.send(event);
        if let DeviceEvent::Fatal | DeviceEvent::Removed = event {
            let _ = self.fatal_events.send(event);
        }
    }

    /// Queues are mapped into the process, and only destroying them properly unmaps them. All
    /// else goes with the descriptors.
    fn let_go_if_unused(&self, queues: &mut Queues) {
        if self.is_removed() && queues.live == 0 {
            queues.spacer = None;
            // SAFETY: the context stays open for as long as `self` lives.
            unsafe { self.dead_end.sever(self.raw()) };
        }
    }
}

/// # Safety
///
/// `device` is alive.
pub(super) unsafe fn device_name(device: *mut sys::ibv_device) -> String {
    // SAFETY: a live device has a terminated name.
    unsafe { CStr::from_ptr((*device).name.as_ptr()) }
        .to_string_lossy()
        .into_owned()
}

/// A descriptor on which every verb fails.
pub(super) struct DeadEnd(OwnedFd);

impl DeadEnd {
    pub(super) fn new() -> std::io::Result<Self> {
        // Read-only, or verbs that fall back to `write` would seem to succeed.
        Ok(Self(std::fs::File::open("/dev/null")?.into()))
    }

    /// Closes a context in the kernel but not in the library, so pointers into it stay valid.
    ///
    /// Removing rxe or siw waits until every context is closed, and ours may be held by memory
    /// that a user keeps.
    ///
    /// # Safety
    ///
    /// `context` stays open during the call.
    pub(super) unsafe fn sever(&self, context: *mut sys::ibv_context) {
        // SAFETY: the open context owns both numbers, and still does afterwards.
        unsafe {
            for fd in [(*context).cmd_fd, (*context).async_fd] {
                libc::dup3(self.0.as_raw_fd(), fd, libc::O_CLOEXEC);
            }
        }
    }
}

/// Keeps a removed device usable for destroying one set of queues.
#[derive(Debug)]
pub(crate) struct QueuePermit(Device);

impl QueuePermit {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        let mut queues = lock(&device.0.queues);
        device.present()?;
        queues.live += 1;
        Ok(Self(device.clone()))
    }
}

impl Drop for QueuePermit {
    fn drop(&mut self) {
        let context = &self.0.0;
        let mut queues = lock(&context.queues);
        queues.live -= 1;
        context.let_go_if_unused(&mut queues);
    }
}
