//! The bytes that two transports exchange. `docs/wire.md` describes them.

pub(crate) mod greeting;
pub(crate) mod packet;
pub(crate) mod private_data;
pub(crate) mod session;

/// A random value that ties a second queue pair to its connection, or a new link to its session.
pub(crate) type Token = [u8; 16];
