//! The connection manager: addresses, listening, resolving and connecting.

mod address;
mod connection;
mod failure;
mod id;
mod interfaces;
#[cfg(test)]
mod layout_tests;
mod listener;
mod params;
mod route;

pub use address::{Address, IbAddress};
pub use connection::{Connection, Event};
pub use failure::{Cause, Failure, FailureEvent};
pub use interfaces::local_addresses;
pub use listener::{ListenOptions, Listener, Request};
pub use params::{AckTimeout, ConnectParams, RetryCount};
pub use route::{ResolveOptions, Route};
