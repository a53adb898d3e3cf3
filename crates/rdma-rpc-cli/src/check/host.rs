//! The facts about one end that a bug report needs.

use std::time::Duration;

use rdma_rpc::{Peer, memory};

use super::pb::{Device, Host};

/// Describes this host, and the device that reaches `peer`. This blocks.
pub(super) fn describe(peer: Option<&Peer>, keepalive: Duration) -> Host {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease");
    #[cfg(unix)]
    let open_files_limit = rlimit::Resource::NOFILE.get_soft().unwrap_or(0);
    #[cfg(not(unix))]
    let open_files_limit = 0;
    Host {
        version: env!("CARGO_PKG_VERSION").into(),
        kernel: format!(
            "{} {}",
            std::env::consts::OS,
            kernel.unwrap_or_default().trim()
        ),
        architecture: std::env::consts::ARCH.into(),
        locked_memory_limit: memory::usage().limit.map(|limit| limit as u64),
        open_files_limit,
        keepalive_millis: keepalive.as_millis() as u64,
        device: peer
            .filter(|peer| is_rdma(peer))
            .and_then(|peer| device(peer.device())),
    }
}

pub(super) fn is_rdma(peer: &Peer) -> bool {
    use rdma_rpc::Scheme;
    matches!(peer.address().scheme(), Scheme::Rdma | Scheme::Ib)
}

#[cfg(has_verbs)]
fn device(name: &str) -> Option<Device> {
    use rdma_core_rs::{Chunk, PortState, ProtectionDomain, QueueConfig, QueuePair};

    let device = rdma_core_rs::Device::open(name).ok()?;
    let mut ports = device.ports().ok()?.into_iter();
    let port = ports.find(|port| port.state == PortState::Active)?;
    let smallest = QueueConfig::new().send_depth(1).recv_depth(1).inline(1024);
    let probe = ProtectionDomain::new(&device)
        .and_then(|domain| QueuePair::<Chunk, Chunk>::new(&domain, &smallest));
    let (identity, limits) = (device.identity(), device.limits());
    Some(Device {
        name: name.into(),
        provider: identity.provider.into(),
        firmware: identity.firmware.clone(),
        vendor_id: identity.vendor_id,
        part_id: identity.part_id,
        fabric: port.fabric.to_string(),
        mtu: port.mtu as u32,
        max_inline: probe.ok().map(|probe| probe.max_inline() as u64),
        max_queue_pairs: limits.max_queue_pairs as u64,
        max_queue_depth: limits.max_queue_depth as u64,
        max_completions: limits.max_completions as u64,
        max_segments: limits.max_segments as u64,
        max_regions: limits.max_regions as u64,
    })
}

#[cfg(not(has_verbs))]
fn device(_: &str) -> Option<Device> {
    None
}
