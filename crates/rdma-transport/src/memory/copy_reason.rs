//! Why memory cannot be used where it lies.

/// Why bytes of a [transfer](crate::link#transfers) are copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CopyReason {
    /// Neighbouring segments are under 4 KiB each, and are quicker to gather.
    SmallSegments,
    /// The card gathers too few segments in one SEND.
    TooManySegments,
    /// The memory is not a [`Buffer`](crate::memory::Buffer)'s or an [`Arena`](crate::memory::Arena)'s.
    Unregistered,
    /// The locked-memory limit, or the device, did not allow the memory to be registered.
    RegistrationRefused,
    /// The memory is a mapping of a file, which no card may write to.
    FileMapping,
    /// It is [device memory](crate::memory::DeviceArena) that has no dma-buf, or whose dma-buf the card does not take.
    DeviceMemory,
    /// The connection has no second queue pair, as on `tcp://` or with TLS.
    NoQueuePair,
    /// The peer cannot move it in place.
    Peer,
    /// It lost its queue pair on the way, and no other could take it over.
    Resumed,
}
