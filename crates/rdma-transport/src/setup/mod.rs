//! Making connections: from an address to a [`Link`] that has exchanged greetings.

mod connect_limit;
mod connector;
mod every_address;
pub(crate) mod exchange;
mod group;
mod handshake;
mod incoming;
mod lane;
mod listener;
mod race;
mod rails;
mod session;
#[cfg(feature = "tls")]
mod tls;

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

pub use connector::Connector;
#[cfg(feature = "grpc")]
pub(crate) use every_address::{listen_on_all, poll_in_turn};
use futures::future::BoxFuture;
pub use group::{ListenerGroup, RailRequest};
#[cfg(feature = "testing")]
pub(crate) use handshake::established;
pub use incoming::Incoming;
pub use listener::Listener;
pub use race::first_to_connect;
pub use rails::Rails;

use crate::{Connection, Error, ErrorKind, link::Link};

/// A connection being made. Await it for the [`Connection`]; drop it to give up.
///
/// It has no way to send, so nothing can be sent before this side has seen ESTABLISHED:
///
/// ```compile_fail,E0599
/// # use {bytes::Bytes, futures::SinkExt, rdma_transport::{Config, Connector, Error}};
/// # async fn early() -> Result<(), Error> {
/// let mut connection = Connector::new(Config::new()).connect("rdma://node1:7471");
/// connection.send(Bytes::from("hello")).await
/// # }
/// ```
///
/// The same lines compile once it is awaited:
///
/// ```
/// # use {bytes::Bytes, futures::SinkExt, rdma_transport::{Config, Connector, Error}};
/// # async fn in_time() -> Result<(), Error> {
/// let mut connection = Connector::new(Config::new()).connect("rdma://node1:7471").await?;
/// connection.send(Bytes::from("hello")).await
/// # }
/// ```
#[must_use = "nothing happens until this is awaited"]
pub struct Connecting {
    link: BoxFuture<'static, Result<Link, Error>>,
    close_timeout: Duration,
}

impl Connecting {
    /// Waits for the connection as a bare [`Link`], which the caller drives.
    pub async fn link(self) -> Result<Link, Error> {
        self.link.await
    }
}

impl Future for Connecting {
    type Output = Result<Connection, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let link = self.link.as_mut().poll(cx);
        link.map_ok(|link| Connection::spawn(link, self.close_timeout))
    }
}

impl fmt::Debug for Connecting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connecting").finish_non_exhaustive()
    }
}

/// Abandons `step` after `limit`, with `complaint` as the cause.
pub(crate) async fn within<T>(
    limit: Duration,
    complaint: &str,
    step: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let timed_out = |_| {
        let text = format!("timed out after {limit:?}: {complaint}");
        Err(Error::new(ErrorKind::TimedOut, text))
    };
    tokio::time::timeout(limit, step)
        .await
        .unwrap_or_else(timed_out)
}
