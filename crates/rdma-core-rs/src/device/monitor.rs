//! The thread that sleeps until a device has an event or is removed, or an IP address changes.
//!
//! Cards report their removal as a fatal event. rxe and siw report it only to CM ids, and an idle
//! process has none, so the thread also listens to the kernel's hotplug messages.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::sync::watch;

use super::{Device, DeviceEvent, event, registry};
use crate::error::check;
use crate::sys::{self, Plain};
use crate::{Error, Result};

const SWEEP_RETRY_MILLIS: i32 = 250;

/// The group on which the kernel itself announces hotplug events.
const KERNEL_EVENTS: i32 = 1;

static ADDRESS_CHANGES: LazyLock<watch::Sender<()>> = LazyLock::new(|| watch::Sender::new(()));

/// Changes whenever an address may have come to a device or left one.
///
/// The CM says nothing when an address is moved by hand, so this comes from the routing socket.
/// RoCE's GID tables follow a little later, and their events count too.
pub(crate) fn address_changes() -> watch::Receiver<()> {
    ADDRESS_CHANGES.subscribe()
}

/// Ends when, after this call, a device comes, a port comes up or changes, or an IP address does.
///
/// It is only a reason to look again. Nothing is watched before the process has used a device.
#[doc(hidden)]
pub fn next_network_change() -> impl Future<Output = ()> + Send {
    let mut changes = address_changes();
    // The sender is a static, so this never fails.
    async move { drop(changes.changed().await) }
}

pub(super) struct Monitor {
    wake: Arc<File>,
}

impl Monitor {
    pub(super) fn start() -> Result<Self> {
        // SAFETY: the call takes integers and returns a new descriptor.
        let wake = Arc::new(unsafe {
            own(
                "eventfd",
                libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK),
            )
        }?);
        let hotplug = subscribe(libc::NETLINK_KOBJECT_UEVENT, KERNEL_EVENTS)
            .inspect_err(|error| tracing::debug!(%error, "no hotplug messages; only connections will notice a device's removal"))
            .ok();
        let groups = libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        let addresses = subscribe(libc::NETLINK_ROUTE, groups)
            .inspect_err(|error| tracing::debug!(%error, "no address messages; a listener may not follow its address"))
            .ok();
        let woken = wake.clone();
        std::thread::Builder::new()
            .name("rdma-monitor".into())
            .spawn(move || run(&woken, hotplug.as_ref(), addresses.as_ref()))
            .map_err(|error| Error::io("pthread_create", &error))?;
        Ok(Self { wake })
    }

    /// Has the thread look at the set of open devices again.
    pub(super) fn wake(&self) {
        let _ = (&*self.wake).write(&1u64.to_ne_bytes());
    }
}

/// # Safety
///
/// `fd` is negative, or a descriptor that nothing else owns.
unsafe fn own(call: &'static str, fd: RawFd) -> Result<File> {
    if fd < 0 {
        return Err(Error::last(call));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { File::from_raw_fd(fd) })
}

fn subscribe(protocol: i32, groups: i32) -> Result<File> {
    let kind = libc::SOCK_DGRAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
    // SAFETY: the call takes integers and returns a new descriptor.
    let socket = unsafe { own("socket", libc::socket(libc::AF_NETLINK, kind, protocol)) }?;
    let mut address = libc::sockaddr_nl::zeroed();
    address.nl_family = libc::AF_NETLINK as _;
    address.nl_groups = groups as u32;
    let len = size_of_val(&address) as libc::socklen_t;
    // SAFETY: `address` is `len` bytes long.
    check("bind", unsafe {
        libc::bind(socket.as_raw_fd(), (&raw const address).cast(), len)
    })?;
    Ok(socket)
}

fn run(mut wake: &File, hotplug: Option<&File>, addresses: Option<&File>) {
    // Devices whose event descriptor has failed, and would be ready for ever.
    let mut deaf: Vec<Device> = Vec::new();
    loop {
        deaf.retain(|device| !device.is_removed());
        let mut devices = registry::opened();
        devices.retain(|device| !deaf.contains(device));
        let mut fds: Vec<_> = [Some(wake), hotplug, addresses]
            .into_iter()
            .map(|file| file.map_or(-1, File::as_raw_fd))
            .chain(devices.iter().map(|device| device.0.event_fd()))
            .map(|fd| libc::pollfd {
                fd,
                events: libc::POLLIN,
                revents: 0,
            })
            .collect();
        let mut suspect = registry::sweep_is_due();
        let timeout = if suspect { SWEEP_RETRY_MILLIS } else { -1 };
        // SAFETY: the pointer and length describe `fds`.
        if unsafe { libc::poll(fds.as_mut_ptr(), fds.len() as _, timeout) } < 0 {
            if sys::errno() != libc::EINTR {
                std::thread::sleep(Duration::from_millis(100));
            }
            continue;
        }
        let _ = wake.read(&mut [0; 8]);
        let came_or_went = hotplug.is_some_and(|socket| saw(socket, is_rdma_hotplug));
        suspect |= came_or_went;
        let mut changed = came_or_went | addresses.is_some_and(|socket| saw(socket, |_| true));
        for (device, _) in devices
            .iter()
            .zip(&fds[3..])
            .filter(|(_, fd)| fd.revents != 0)
        {
            match event::fetch(device) {
                Ok(None) => {}
                Ok(Some(event)) => {
                    tracing::debug!(device = device.name(), ?event, "device event");
                    suspect |= event == DeviceEvent::Fatal;
                    changed |= matches!(
                        event,
                        DeviceEvent::PortChanged(_) | DeviceEvent::PortActive(_)
                    );
                    device.0.publish(event);
                }
                Err(_) => {
                    suspect = true;
                    deaf.push(device.clone());
                }
            }
        }
        if suspect {
            registry::sweep();
        }
        if changed {
            ADDRESS_CHANGES.send_replace(());
        }
    }
}

/// Reads the waiting messages. They are only a reason to look, so need no trust.
fn saw(mut socket: &File, matters: fn(&[u8]) -> bool) -> bool {
    let mut message = [0; 1024];
    let mut seen = false;
    loop {
        match socket.read(&mut message) {
            Ok(len) => seen |= matters(&message[..len]),
            // Any other error means that messages were lost.
            Err(error) => return seen || error.kind() != ErrorKind::WouldBlock,
        }
    }
}

fn is_rdma_hotplug(message: &[u8]) -> bool {
    const CLASS: &[u8] = b"/infiniband";
    (message.starts_with(b"remove@") || message.starts_with(b"add@"))
        && message.windows(CLASS.len()).any(|part| part == CLASS)
}
