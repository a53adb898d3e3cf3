//! Changes to TLS records on the wire.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use rdma_transport::testing::Sim;

/// Counts down to the TLS record that is altered.
#[derive(Clone, Default)]
pub(crate) struct Meddler(Arc<AtomicUsize>);

impl Meddler {
    pub(crate) fn watch(&self, sim: &Sim) {
        let records = self.0.clone();
        sim.meddle(move |bytes| {
            let count_down = || records.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
            if bytes.starts_with(&[23, 3, 3]) && count_down() == Ok(1) {
                bytes[bytes.len() / 2] ^= 1;
            }
        });
    }

    /// Alters the record that has this many before it. `None` calls that off.
    pub(crate) fn alter_record(&self, after: Option<usize>) {
        self.0.store(after.map_or(0, |after| after + 1), Relaxed);
    }
}
