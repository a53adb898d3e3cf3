//! Devices, ports and addresses, and a call through each address to prove it.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use rdma_core_rs::{Device, Error, Fabric, Gid, PortState, QueueConfig, local_addresses};

use super::{fault, fine, system};
use crate::{
    echo::{Echo, EchoClient, EchoMessage, EchoServer},
    options::Link,
};

const TIMEOUT: Duration = Duration::from_secs(10);

/// Prints every finding, and returns whether a call got through on some address.
pub(super) async fn examine(link: &Link) -> Result<bool> {
    let sizes = QueueConfig::new().send_depth(32).recv_depth(16);
    let devices = Device::all().unwrap_or_default();
    let queue_bytes = devices
        .iter()
        .map(|device| sizes.locked_bytes(device))
        .max();
    system::check_locked_memory(queue_bytes.unwrap_or(0))?;
    let in_kernel = system::kernel_devices();
    if in_kernel.is_empty() {
        fault(
            "the kernel has no RDMA device",
            "load the card's driver, such as `modprobe mlx5_ib`; \
             with no card, `rdma link add rxe0 type rxe netdev eth0` makes a software one",
        )?;
        return Ok(false);
    }
    let permitted = system::check_permissions()?;
    let addresses = match local_addresses() {
        Ok(addresses) => addresses,
        Err(error) => {
            let remedy = match error {
                Error::LibraryMissing | Error::LibraryTooOld(_) => "install those libraries",
                Error::NoGuid => "give the device a GUID",
                _ if !permitted => "mend the device files first",
                _ => "see what `ibv_devinfo` and `dmesg` say",
            };
            fault(format_args!("cannot use the devices: {error}"), remedy)?;
            return Ok(false);
        }
    };

    let mut works = false;
    for name in &in_kernel {
        let device = match Device::open(name) {
            Ok(device) => device,
            Err(Error::Unusable(reason)) => {
                let remedy =
                    "it is passed over; mend any fault above, or use another device or tcp://";
                fault(reason, remedy)?;
                continue;
            }
            Err(_) => {
                let remedy = match permitted {
                    true => "install its provider (on Debian: ibverbs-providers)",
                    false => "mend the device files first",
                };
                fault(format_args!("libibverbs cannot open {name}"), remedy)?;
                continue;
            }
        };
        let device = &device;
        if !check_ports(device)? {
            continue;
        }
        let ips = addresses.iter().filter(|(_, owner)| owner == device);
        let ips = ips.map(|(ip, _)| {
            (
                ip.to_string(),
                format!("rdma://{}", SocketAddr::new(*ip, 0)),
            )
        });
        let gids =
            infiniband_gids(device).map(|gid| (format!("ib://[{gid}]"), format!("ib://[{gid}]:0")));
        let own = Vec::from_iter(ips.chain(gids));
        if own.is_empty() && permitted {
            fault(
                format_args!("{name} has no IP address that can be used"),
                "give one to the interface that `rdma link show` names, with `ip address add`",
            )?;
        }
        for (shown, address) in own {
            let call = tokio::time::timeout(TIMEOUT, call_self(link, &address));
            match call.await.context("no answer").flatten() {
                Ok(()) => {
                    fine(format_args!(
                        "{name} address {shown}: a call to itself works"
                    ))?;
                    works = true;
                }
                Err(error) => fault(
                    format_args!("{name} address {shown}: a call to itself failed: {error:#}"),
                    "mend any fault above; then try `rping` on that address, and see `dmesg`",
                )?,
            }
        }
    }
    Ok(works)
}

/// Those of its active ports, which need no IP address.
fn infiniband_gids(device: &Device) -> impl Iterator<Item = Gid> {
    let ports = device.ports().unwrap_or_default().into_iter();
    let ports = ports.filter(|it| (it.fabric, it.state) == (Fabric::InfiniBand, PortState::Active));
    ports.filter_map(|port| device.gid(port.number, 0).ok().flatten())
}

/// Returns whether any port is active.
fn check_ports(device: &Device) -> Result<bool> {
    let name = device.name();
    let ports = match device.ports() {
        Ok(ports) => ports,
        Err(error) => {
            let finding = format!("cannot query the ports of {name}: {error}");
            fault(finding, "see what `dmesg` says about its driver")?;
            return Ok(false);
        }
    };
    let kind = match device.is_software() {
        true => "software ",
        false => "",
    };
    for port in &ports {
        let title = format!("{name} port {} ({kind}{})", port.number, port.fabric);
        match port.state {
            PortState::Active => fine(format_args!("{title} is active, MTU {}", port.mtu))?,
            PortState::Initializing => fault(
                format_args!("{title} has a link, but is not active"),
                "start a subnet manager, such as opensm",
            )?,
            _ => fault(
                format_args!("{title} is down"),
                "check the cable, and run `ip link set INTERFACE up`",
            )?,
        }
    }
    Ok(ports.iter().any(|port| port.state == PortState::Active))
}

async fn call_self(link: &Link, address: &str) -> Result<()> {
    let server = link.server()?.add_service(EchoServer::new(Echo));
    let server = server.bind(address).await?;
    let address = server.local_address().clone();
    let call = async {
        let client = EchoClient::new(link.connect(&address).await?);
        let payload = "doctor".into();
        let reply = client.echo(EchoMessage { payload }).await?.into_inner();
        ensure!(reply.payload == "doctor", "the reply differs");
        Ok(())
    };
    tokio::select! {
        called = call => called,
        Err(error) = server.serve() => Err(error.into()),
    }
}
