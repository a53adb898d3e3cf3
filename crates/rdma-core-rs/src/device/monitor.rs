//! The thread that sleeps until a device has an event or is removed, or an IP address changes.
//!
//! Cards report their removal as a fatal event. rxe and siw report it only to CM ids, and an idle
//! process has none, so the thread also listens to the kernel's hotplug messages.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType, bind, netlink, socket_with};
use tokio::sync::watch;

use super::{Device, DeviceEvent, event, registry};
use crate::{Error, Result};

const LOOK_AGAIN: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 250_000_000,
};

/// The group on which the kernel itself announces hotplug events.
const KERNEL_EVENTS: u32 = 1;
/// `NETLINK_ROUTE` is protocol 0.
const ROUTE: Option<Protocol> = None;

static ADDRESS_CHANGES: LazyLock<watch::Sender<()>> = LazyLock::new(|| watch::Sender::new(()));

/// Changes whenever an address may have come to a device or left one.
///
/// The CM says nothing when an address is moved by hand, so this comes from the routing socket.
/// RoCE's GID tables follow a little later, and their events count too.
pub(crate) fn address_changes() -> watch::Receiver<()> {
    ADDRESS_CHANGES.subscribe()
}

/// Ends when, after this call, a device comes or goes, or a port or an IP address changes.
///
/// It is only a reason to look again. Nothing is watched before the process has used a device.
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
        let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let wake = Arc::new(File::from(wake.map_err(failed("eventfd"))?));
        let hotplug = subscribe(Some(netlink::KOBJECT_UEVENT), KERNEL_EVENTS)
            .inspect_err(|error| tracing::debug!(%error, "no hotplug messages; only connections will notice a device's removal"))
            .ok();
        let groups = libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        let addresses = subscribe(ROUTE, groups as u32)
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

fn failed(call: &'static str) -> impl Fn(Errno) -> Error {
    move |errno| Error::os(call, errno.raw_os_error())
}

fn subscribe(protocol: Option<Protocol>, groups: u32) -> Result<File> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, protocol)
        .map_err(failed("socket"))?;
    bind(&socket, &netlink::SocketAddrNetlink::new(0, groups)).map_err(failed("bind"))?;
    Ok(socket.into())
}

fn run(mut wake: &File, hotplug: Option<&File>, addresses: Option<&File>) {
    // Devices whose event descriptor has failed, and would be ready for ever.
    let mut deaf: Vec<Device> = Vec::new();
    // The kernel announces that an address has gone before it removes the route by which the CM
    // still finds it. So each message is passed on at once, and again when all has been quiet.
    let mut is_settling = false;
    loop {
        deaf.retain(|device| !device.is_removed());
        let mut devices = registry::opened();
        devices.retain(|device| !deaf.contains(device));
        let sockets = [Some(wake), hotplug, addresses].into_iter().flatten();
        let mut fds: Vec<_> = (devices.iter().map(|device| device.0.events()))
            .chain(sockets.map(File::as_fd))
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        let mut suspect = registry::sweep_is_due();
        let is_quiet = match poll(&mut fds, (suspect || is_settling).then_some(&LOOK_AGAIN)) {
            Ok(ready) => ready == 0,
            Err(Errno::INTR) => continue,
            Err(_) => {
                std::thread::sleep(Duration::from_millis(100));
                continue;
            }
        };
        let _ = wake.read(&mut [0; 8]);
        let came_or_went = hotplug.is_some_and(|socket| saw(socket, is_rdma_hotplug));
        suspect |= came_or_went;
        let readdressed = addresses.is_some_and(|socket| saw(socket, |_| true));
        let mut changed = came_or_went || readdressed || (is_settling && is_quiet);
        is_settling = readdressed || (is_settling && !is_quiet);
        for (device, _) in devices
            .iter()
            .zip(&fds)
            .filter(|(_, fd)| !fd.revents().is_empty())
        {
            match event::fetch(device) {
                Ok(None) => {}
                Ok(Some(event)) => {
                    tracing::debug!(device = device.name(), ?event, "device event");
                    suspect |= event == DeviceEvent::Fatal;
                    changed |= matches!(
                        event,
                        DeviceEvent::PortChanged(_)
                            | DeviceEvent::PortActive(_)
                            | DeviceEvent::PortDown(_)
                            | DeviceEvent::Fatal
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
