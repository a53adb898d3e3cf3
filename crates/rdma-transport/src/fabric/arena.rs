//! Registering an arena, which takes the list of devices.

use crate::{Error, memory::Arena};

impl Arena {
    /// Takes over `memory`, such as a `Vec<u8>`, an mmap or huge pages, and registers it with every
    /// RDMA device that the host has. A host without any is no error: see [`devices`](Self::devices).
    ///
    /// It fails if a device refuses, or if the locked-memory limit does, against which it counts
    /// once for each device. The registrations never give way to others, so leave room for
    /// connections. A device that appears later registers it on first use.
    pub async fn register(memory: impl AsMut<[u8]> + Send + 'static) -> Result<Self, Error> {
        Self::register_with(memory, super::devices()).await
    }
}
