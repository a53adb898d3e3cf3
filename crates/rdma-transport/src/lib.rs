//! A framed, flow-controlled queue over an RDMA reliable connection.
//!
//! A [`Connector`] and a [`Listener`] give a [`Connection`]: a [`Sink`](futures::Sink) and a
//! [`Stream`](futures::Stream) of frames, in order. The transport posts receives, counts credits
//! so that receiver-not-ready never occurs, finds dead peers, and keeps registered memory within
//! the locked-memory limit. It uses SEND and RECV only, so a peer never holds a key to our memory.
//!
//! The same code runs on every [`Address`]: `rdma://`, `ib://`, `tcp://` and `mem://`. To
//! build a protocol of your own without a task in between, or to move bulk data in place, drive
//! a [`Link`](link::Link).
//!
//! ```
//! use bytes::Bytes;
//! use futures::{SinkExt, TryStreamExt};
//! use rdma_transport::{Config, Connector, Error, Listener};
//!
//! # #[tokio::main] async fn main() -> Result<(), Error> {
//! let mut listener = Listener::bind("mem://example", Config::new()).await?;
//! let (mut client, mut server) = tokio::try_join!(
//!     Connector::new(Config::new()).connect("mem://example"),
//!     async { listener.accept().await.accept().await },
//! )?;
//! client.send(Bytes::from("hello")).await?;
//! assert_eq!(server.try_next().await?.unwrap(), "hello");
//! # Ok(()) }
//! ```

#![deny(unsafe_code)]

mod address;
mod config;
mod connection;
mod error;
mod fabric;
mod foreign;
mod fork;
#[cfg(feature = "grpc")]
pub mod grpc;
mod id_map;
pub mod link;
pub mod memory;
mod packet;
mod peer;
mod reactor;
pub mod session;
mod setup;
mod stats;
mod sync;
#[cfg(feature = "test-util")]
pub mod test_util;
#[cfg(feature = "testing")]
pub mod testing;
#[cfg(feature = "tls")]
pub mod tls;
#[cfg(not(feature = "tls"))]
#[path = "tls/absent.rs"]
mod tls;
mod transfer;
mod wake_flag;
mod wire;

pub use address::{Address, Scheme, ToAddress};
pub use config::check_range;
pub use config::{Config, Wait};
pub use connection::Connection;
pub use error::{Error, ErrorKind, RejectReason};
pub use fork::Process;
pub use peer::Peer;
pub use setup::{
    Connecting, Connector, Incoming, Listener, ListenerGroup, RailRequest, Rails, first_to_connect,
};
pub use stats::{RailStats, Stats};

/// Property tests draw from a fixed seed, so that a failure repeats.
#[cfg(test)]
fn seeded_cases(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases: if cfg!(miri) { 2 } else { cases },
        rng_seed: proptest::test_runner::RngSeed::Fixed(7471),
        failure_persistence: None,
        ..Default::default()
    }
}
