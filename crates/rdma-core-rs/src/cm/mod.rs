//! The connection manager: addresses, listening, resolving and connecting.

mod address;
mod channel;
mod connection;
mod event;
mod failure;
mod follow;
mod id;
mod interfaces;
// They need the C headers, as `verbs` does.
#[cfg(all(test, feature = "verbs"))]
mod layout_tests;
mod listener;
mod params;
mod request;
mod route;
mod source;

pub use address::{Address, IbAddress};
pub use connection::{Connection, Event};
pub use failure::{Cause, Failure, FailureEvent};
pub use interfaces::local_addresses;
pub use listener::{ListenOptions, Listener};
pub use params::{AckTimeout, ConnectParams, RetryCount};
pub use request::Request;
pub use route::{ResolveOptions, Route};
