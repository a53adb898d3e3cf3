//! The transport as its users see it, on every fabric.

mod broken_peers;
#[cfg(has_verbs)]
mod cards;
mod conformance;
#[cfg(has_verbs)]
mod device;
mod elastic;
#[cfg(has_verbs)]
mod guest;
mod layers;
mod link;
#[cfg(has_verbs)]
mod locked_memory;
mod reactor;
mod sessions;
mod simulation;
mod support;
#[cfg(feature = "tls")]
mod tls;
