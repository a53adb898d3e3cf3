//! The transport as its users see it, on every fabric.

mod broken_peers;
mod conformance;
#[cfg(has_verbs)]
mod device;
mod simulation;
mod support;
