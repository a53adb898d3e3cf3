//! The bytes that two transports exchange. `docs/wire.md` describes them.

pub(crate) mod greeting;
pub(crate) mod packet;
pub(crate) mod private_data;
pub(crate) mod session;
pub(crate) mod transfer;

/// A random value that ties a second queue pair to its connection, or a new link to its session.
pub(crate) type Token = [u8; 16];

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "testing"), allow(unreachable_pub))]
pub enum Side {
    /// The one that connects.
    Active,
    /// The one that accepts.
    Passive,
}
