//! A simulated network that a test can break, to see how a program behaves when connections fail.
//!
//! It needs the `test-util` feature, and no device. Under tokio's paused clock, timeouts and
//! keepalives take no real time.

use std::time::Duration;

use crate::{
    Address,
    fabric::sim::{controls::Sim, faults::Incident},
    wire::Side,
};

/// The CM's status for a connection that the listening program refused.
const CONSUMER_REJECT: i32 = 28;

/// A `mem://` network of its own, with one server and any number of clients. Clones control the
/// same network.
///
/// ```
/// use futures::StreamExt;
/// use rdma_transport::{Config, Connector, Error, ErrorKind, Listener, test_util::Network};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), Error> {
/// let network = Network::new();
/// let mut listener = Listener::bind(network.address(), Config::new()).await?;
/// let (mut client, _server) = tokio::try_join!(
///     Connector::new(Config::new()).connect(network.address()),
///     async { listener.accept().await.accept().await },
/// )?;
/// network.partition();
/// assert_eq!(client.next().await.unwrap().unwrap_err().kind(), ErrorKind::PeerDead);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Network(Sim);

impl Network {
    /// A network that works, with an address that no other has.
    pub fn new() -> Self {
        let sim = Sim::new();
        sim.faults(|faults| faults.resend_requests = true);
        Self(sim)
    }

    /// The address to listen on and to connect to.
    pub fn address(&self) -> Address {
        self.0.address()
    }

    /// Lets nothing through until [`heal`](Self::heal), and tells neither side. Attempts to connect
    /// time out, and connections end when their keepalive does.
    pub fn partition(&self) {
        self.0.faults(|faults| faults.partition = true);
    }

    /// Ends a partition. What was sent meanwhile arrives, if its connection or its attempt to connect is still there.
    pub fn heal(&self) {
        self.0.faults(|faults| faults.partition = false);
    }

    /// Ends every connection, and tells both sides at once.
    pub fn disconnect(&self) {
        self.0.inflict(Side::Active, Incident::Disconnected);
        self.0.inflict(Side::Passive, Incident::Disconnected);
    }

    /// Ends every connection on the server's side alone. A client learns of it only when it next sends, which its
    /// keepalive makes it do. The server keeps its sessions, so to a channel that resumes, this is no restart.
    pub fn crash(&self) {
        self.0.inflict(Side::Passive, Incident::Crash);
    }

    /// Rejects the next `attempts` to connect.
    pub fn reject(&self, attempts: usize) {
        let reject = Some((CONSUMER_REJECT, attempts));
        self.0.faults(|faults| faults.reject = reject);
    }

    /// Has every packet that is sent from now on take this long, in either direction.
    pub fn delay(&self, one_way: Duration) {
        let delay = Some(one_way).filter(|delay| !delay.is_zero());
        self.0.faults(|faults| faults.delay = delay);
    }

    /// Removes the device that both sides use. Connections end, and none can be made.
    pub fn remove_device(&self) {
        self.0.unplug();
    }

    /// Brings the device back. The server listens again by itself.
    pub fn restore_device(&self) {
        self.0.plug_in();
    }
}

impl Default for Network {
    fn default() -> Self {
        Self::new()
    }
}
