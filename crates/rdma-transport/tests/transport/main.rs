//! The transport as its users see it, on every fabric.

mod broken_peers;
#[cfg(has_verbs)]
mod cards;
mod conformance;
#[cfg(has_verbs)]
mod device;
#[cfg(has_verbs)]
mod guest;
mod link;
#[cfg(has_verbs)]
mod locked_memory;
mod simulation;
mod support;
