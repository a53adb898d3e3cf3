//! The bytes that two RPC peers exchange inside the transport's frames. `docs/wire.md`
//! describes them.

pub(crate) mod brief;
pub(crate) mod frame;
#[cfg(any(test, feature = "fuzzing"))]
#[cfg_attr(not(feature = "fuzzing"), allow(dead_code, unreachable_pub))]
pub mod fuzzing;
#[cfg(test)]
mod golden;
pub(crate) mod limits;
#[cfg(test)]
mod properties;
pub(crate) mod sections;

use crate::{Error, ErrorKind};

/// The peer's fault, which ends the connection.
#[cold]
pub(crate) fn violation(what: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Protocol,
        format!("the peer broke the protocol: {what}"),
    )
}
