//! Changes to the bytes on the wire, at the offsets that `docs/wire.md` gives.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use rdma_transport::testing::Sim;

/// A client from here and its server each take the other for version 0.1.0.
pub(crate) const RELEASED: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 1, 0));

/// Counts down to the TLS record that is altered.
#[derive(Clone, Default)]
pub(crate) struct Meddler(Arc<AtomicUsize>);

impl Meddler {
    pub(crate) fn watch(&self, sim: &Sim) {
        let records = self.0.clone();
        sim.meddle(move |client, bytes| {
            let count_down = || records.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
            if client == RELEASED {
                hide_new_features(bytes);
            } else if bytes.starts_with(&[23, 3, 3]) && count_down() == Ok(1) {
                bytes[bytes.len() / 2] ^= 1;
            }
        });
    }

    /// Alters the record that has this many before it. `None` calls that off.
    pub(crate) fn alter_record(&self, after: Option<usize>) {
        self.0.store(after.map_or(0, |after| after + 1), Relaxed);
    }
}

fn hide_new_features(bytes: &mut [u8]) {
    if bytes.starts_with(b"\0\0RRPC\x01\x01\x01") {
        // Elastic receives.
        bytes[16..18].fill(0);
    } else if bytes.get(28..32) == Some(b"CALL") {
        // PROBE and RESUME, then BULK.
        bytes[8] &= 1;
        bytes[32] = 0;
    }
}
