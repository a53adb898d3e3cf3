//! One protection domain for each device, and our buffers as `rdma-core-rs` sees them.

#![allow(unsafe_code)]

use std::{
    os::fd::AsFd,
    sync::{Arc, Mutex},
};

use rdma_core_rs::{self as rdma, MemoryRegion, ProtectionDomain};

use super::errors::convert;
use crate::{
    Error, ErrorKind,
    config::DEFAULT_SLOT_SIZE,
    fabric::{Payload, Receive},
    memory::{Budget, Device, Job, Key, Limits, Pinned, Registrar, layout::Segments},
    sync::{lock, offloaded},
};

/// As many as mlx5 has. More would only lock more memory.
const MAX_SEGMENTS: usize = 30;

/// Kept between connections, so that registrations stay warm.
static DOMAINS: Mutex<Vec<Domain>> = Mutex::new(Vec::new());

#[derive(Clone)]
pub(super) struct Domain {
    pub(super) protection: ProtectionDomain,
    pub(super) device: Arc<Device>,
}

impl Domain {
    pub(super) async fn of(card: &rdma::Device) -> Result<Self, Error> {
        retire_removed();
        if let Some(known) = Self::find(&lock(&DOMAINS), card) {
            return Ok(known);
        }
        let new = card.clone();
        let protection = offloaded(rdma::offload_setup, move || ProtectionDomain::new(&new));
        let protection = protection.await.map_err(convert)?;
        let mut domains = lock(&DOMAINS);
        // Another connection may have been quicker.
        if let Some(known) = Self::find(&domains, card) {
            return Ok(known);
        }
        let limits = Limits {
            max_queue_depth: card.limits().max_queue_depth,
            max_completions: card.limits().max_completions,
            default_slot_size: DEFAULT_SLOT_SIZE,
            segments: Some((
                card.max_send_list().min(MAX_SEGMENTS),
                card.limits().max_segments.min(MAX_SEGMENTS),
            )),
            page_size: rustix::param::page_size(),
            numa_node: card.numa_node(),
        };
        let registrar = Arc::new(protection.clone());
        let device = Device::new(card.name(), limits, Budget::process().clone(), registrar);
        let domain = Self { protection, device };
        domains.push(domain.clone());
        Ok(domain)
    }

    fn find(domains: &[Self], card: &rdma::Device) -> Option<Self> {
        let is_on_it = |known: &&Self| known.protection.device() == card;
        domains.iter().find(is_on_it).cloned()
    }
}

/// Gives the registrations of removed devices back to the budget.
///
/// The removal itself does not wait for this, so it can be left until a device is next needed.
pub(super) fn retire_removed() {
    let removed = |domain: &mut Domain| domain.protection.device().is_removed();
    let gone: Vec<_> = lock(&DOMAINS).extract_if(.., removed).collect();
    for domain in gone {
        domain.device.retire();
    }
}

impl Registrar for ProtectionDomain {
    fn register(&self, pinned: Pinned) -> Result<Key, Error> {
        let access = match pinned.is_writable() {
            true => rdma::LocalAccess::ReadWrite,
            false => rdma::LocalAccess::Read,
        };
        let region = match pinned.dma_buf().map(|it| (it.file.try_clone(), it.offset)) {
            None => ProtectionDomain::register(self, pinned, access),
            Some((file, offset)) => {
                let file = file.map_err(|it| {
                    Error::new(ErrorKind::Io, format!("cannot share a dma-buf: {it}"))
                })?;
                // SAFETY: only pieces name device memory. None is inline, and each that is received begins with padding.
                unsafe { self.register_dma_buf(pinned, file.as_fd(), offset, access) }
            }
        };
        Ok(Arc::new(region.map_err(convert)?))
    }

    fn offload(&self, job: Job) {
        rdma::offload(job);
    }

    fn offload_setup(&self, job: Job) {
        rdma::offload_setup(job);
    }
}

#[inline]
pub(super) fn region(key: &Key) -> Result<MemoryRegion, Error> {
    let foreign = || {
        Error::new(
            ErrorKind::InvalidInput,
            "the buffer was registered with another fabric",
        )
    };
    key.downcast_ref().cloned().ok_or_else(foreign)
}

// SAFETY: `Pinned` holds its memory allocated, at one address, for as long as it lives.
unsafe impl rdma::StableMemory for Pinned {
    fn range(&self) -> *const [u8] {
        Pinned::range(self).as_ptr()
    }
}

// SAFETY: a `Buffer` points to bytes outside itself, which nothing else can change.
unsafe impl rdma::SendBuffer for Payload {
    #[inline]
    fn bytes(&self) -> &[u8] {
        Payload::bytes(self)
    }
}

// SAFETY: a `Buffer` points to bytes outside itself, and is the only way to them.
unsafe impl rdma::RecvBuffer for Receive {
    #[inline]
    fn space(&mut self) -> *mut [u8] {
        match self {
            Self::Slot(slot) => slot.buffer.as_raw().as_ptr(),
            Self::Piece(_) => &mut [],
        }
    }
}

#[inline(always)]
fn add_to(list: &mut rdma::List<'_>, segments: Segments<'_>) -> rdma::Result<()> {
    segments.by_key().try_for_each(|(key, group)| {
        let region = key
            .downcast_ref()
            .expect("a piece's keys are of its device");
        list.add(region, group.ranges().map(|range| range.cast_const()))
    })
}

// SAFETY: `Gather::segments` promises that they stay allocated, unchanged and registered.
unsafe impl rdma::SendList for Payload {
    #[inline(always)]
    fn list(&self, list: &mut rdma::List<'_>) -> rdma::Result<()> {
        match self {
            Self::Piece(piece) => add_to(list, piece.segments()),
            Self::Slot { .. } => Ok(()),
        }
    }
}

// SAFETY: `Scatter::segments` promises that they stay allocated and registered, and are its alone. Only
// the sink of padding is shared, and nothing but cards and their providers ever touches that.
unsafe impl rdma::RecvList for Receive {
    #[inline(always)]
    fn list(&self, list: &mut rdma::List<'_>) -> rdma::Result<()> {
        match self {
            Self::Piece(piece) => add_to(list, piece.segments()),
            Self::Slot(_) => Ok(()),
        }
    }
}
