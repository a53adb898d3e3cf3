//! Why memory cannot be used where it lies.

/// Why bytes of a [bulk transfer](crate::link#bulk-transfers) are copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CopyReason {
    /// Neighbouring segments are under 4 KiB each, and are quicker to gather.
    SmallSegments,
    /// The memory is not a [`Buffer`](crate::memory::Buffer)'s or an [`Arena`](crate::memory::Arena)'s.
    Unregistered,
    /// The locked-memory limit, or the device, did not allow the memory to be registered.
    RegistrationRefused,
    /// The connection has no second queue pair, as on `tcp://` or with TLS.
    NoQueuePair,
    /// The link resumed on a connection that could not take over what was under way.
    Resumed,
}
