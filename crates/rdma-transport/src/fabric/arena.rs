//! Registering an arena, which takes the list of devices.

use std::future::ready;

use crate::{
    Error,
    memory::{Arena, DeviceArena, DeviceMemory},
};

impl Arena {
    /// Takes over `memory`, such as a `Vec<u8>`, an mmap or huge pages, and registers it with every
    /// RDMA device that the host has. A host without any is no error: see [`devices`](Self::devices).
    ///
    /// It fails if a device refuses, or if the locked-memory limit does, against which it counts
    /// once for each device. The registrations never give way to others, so leave room for
    /// connections. A device that appears later registers it on first use.
    ///
    /// On any host it refuses a shared mapping of a file on disk, to which no card may write.
    pub async fn register(memory: impl AsMut<[u8]> + Send + 'static) -> Result<Self, Error> {
        Self::writable(memory, super::devices()).await
    }

    /// The same for memory that is only sent from, such as a shared, read-only mapping of a file. A card
    /// then reads the page cache itself, which stays pinned. The file must not change meanwhile.
    ///
    /// A large private mapping of a file is refused, since Linux would copy all of it.
    pub async fn register_read_only(
        memory: impl AsRef<[u8]> + Send + 'static,
    ) -> Result<Self, Error> {
        Self::read_only(memory, super::devices()).await
    }

    /// [`register`](Self::register), with only the cards that have these names, such as `mlx5_2`. A name that
    /// no card has is an error.
    ///
    /// A connection on another card can still use it. That card registers it on first use if the locked-memory
    /// limit allows, and otherwise the data is copied.
    pub async fn register_on(
        devices: impl IntoIterator<Item: Into<String>>,
        memory: impl AsMut<[u8]> + Send + 'static,
    ) -> Result<Self, Error> {
        let names = devices.into_iter().map(Into::into).collect();
        Self::writable(memory, ready(super::devices_named(names).await)).await
    }

    /// The same for [`register_read_only`](Self::register_read_only).
    pub async fn register_read_only_on(
        devices: impl IntoIterator<Item: Into<String>>,
        memory: impl AsRef<[u8]> + Send + 'static,
    ) -> Result<Self, Error> {
        let names = devices.into_iter().map(Into::into).collect();
        Self::read_only(memory, ready(super::devices_named(names).await)).await
    }
}

impl DeviceArena {
    /// Takes over `memory`, and offers its dma-buf to every RDMA device that the host has. A card that refuses it is
    /// no error, since the data can be copied: see [`devices`](Self::devices). It takes none of the locked-memory limit.
    pub async fn register(memory: impl DeviceMemory) -> Result<Self, Error> {
        Self::new(memory, super::devices()).await
    }

    /// The same with only the cards that have these names, as in [`Arena::register_on`].
    pub async fn register_on(
        devices: impl IntoIterator<Item: Into<String>>,
        memory: impl DeviceMemory,
    ) -> Result<Self, Error> {
        let names = devices.into_iter().map(Into::into).collect();
        Self::new(memory, ready(super::devices_named(names).await)).await
    }
}
