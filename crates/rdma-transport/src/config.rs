//! Settings of a connection.

use std::{
    fmt::Debug,
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;

use crate::{
    Error, ErrorKind, Rails, tls,
    wire::Side,
    wire::packet::{TLS_EXPANSION, TLS_PACKET},
};

/// Fewer slots leave no credit beside the one that is kept for returning credits.
pub(crate) const SLOTS: RangeInclusive<usize> = 3..=4096;
/// What [`Config::ack_exponent`] can give.
pub(crate) const ACK_EXPONENTS: RangeInclusive<u8> = 1..=24;
/// No fabric's is smaller, so a session whose frames fit it can move to any.
pub(crate) const DEFAULT_SLOT_SIZE: usize = 8192;
pub(crate) const SLOT_SIZES: RangeInclusive<usize> = 512..=1 << 20;
const CACHE_LINE: usize = 64;
const MAX_GREETING: usize = 256;
pub(crate) const TIMES: RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_secs(86_400);
const ACK_TIMEOUTS: RangeInclusive<Duration> = Duration::from_micros(8)..=Duration::from_secs(60);
/// The top bit of a partition key only tells full members from limited ones.
const PARTITION_NUMBER: u16 = 0x7fff;

/// How a runtime's connections wait for the device.
///
/// One task spins for all of them, and lets other tasks run between polls. `tcp://` and `mem://` always sleep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wait {
    /// Sleep on the completion channel. Uses the least CPU.
    Sleep,
    /// Spin briefly after traffic, for as long as that keeps paying, and then sleep.
    #[default]
    SpinThenSleep,
    /// Never sleep. Keeps a core busy even when the connection is idle.
    Spin,
}

/// Settings for the connections of one connector or listener.
///
/// A value out of range is reported when connecting or binding.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) slots: usize,
    pub(crate) slot_size: Option<usize>,
    pub(crate) wait: Wait,
    pub(crate) connect_timeout: Duration,
    pub(crate) handshake_timeout: Duration,
    pub(crate) keepalive: Option<(Duration, Duration)>,
    /// Whether those two were set. `grpc://` has other defaults for them.
    pub(crate) has_own_handshake_timeout: bool,
    pub(crate) has_own_keepalive: bool,
    pub(crate) source: Option<IpAddr>,
    source_scope: Option<u32>,
    pub(crate) device: Option<Arc<str>>,
    pub(crate) rails: Option<Rails>,
    pub(crate) ack_timeout: Option<Duration>,
    pub(crate) partition_key: Option<u16>,
    pub(crate) traffic_class: Option<u8>,
    pub(crate) greeting: Bytes,
    pub(crate) proves_path: bool,
    pub(crate) tls_client: Option<Arc<tls::Client>>,
    pub(crate) tls_server: Option<Arc<tls::Server>>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            slots: 16,
            slot_size: None,
            wait: Wait::default(),
            connect_timeout: Duration::from_secs(10),
            handshake_timeout: Duration::from_secs(10),
            keepalive: Some((Duration::from_secs(5), Duration::from_secs(10))),
            has_own_handshake_timeout: false,
            has_own_keepalive: false,
            source: None,
            source_scope: None,
            device: None,
            rails: None,
            ack_timeout: None,
            partition_key: None,
            traffic_class: None,
            greeting: Bytes::new(),
            proves_path: false,
            tls_client: None,
            tls_server: None,
        }
    }
}

impl Config {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most receives that a connection keeps posted: 3 to 4096, default 16.
    ///
    /// An idle connection holds three slots of registered memory, and borrows the rest while its
    /// peer keeps it busy. A device with smaller queues gets fewer.
    #[must_use]
    pub fn slots(mut self, slots: usize) -> Self {
        self.slots = slots;
        self
    }

    /// The size of a slot: 512 B to 1 MiB, default 8 KiB (64 KiB on `tcp://`).
    ///
    /// A frame must fit the smaller of the two sides' slots. With TLS the default is 16 KiB, which is also the most.
    #[must_use]
    pub fn slot_size(mut self, bytes: usize) -> Self {
        self.slot_size = Some(bytes);
        self
    }

    /// How to wait for the device.
    #[must_use]
    pub fn wait(mut self, wait: Wait) -> Self {
        self.wait = wait;
        self
    }

    /// The time allowed for the name look-up, and again for reaching the peer. Default 10 s.
    #[must_use]
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// The time allowed for any TLS handshake, and for the exchange of greetings. Default 10 s.
    #[must_use]
    pub fn handshake_timeout(mut self, timeout: Duration) -> Self {
        (self.handshake_timeout, self.has_own_handshake_timeout) = (timeout, true);
        self
    }

    /// Pings after `interval` of silence, and gives the peer up after `timeout` more.
    /// Defaults 5 s and 10 s.
    #[must_use]
    pub fn keepalive(mut self, interval: Duration, timeout: Duration) -> Self {
        (self.keepalive, self.has_own_keepalive) = (Some((interval, timeout)), true);
        self
    }

    /// Sends no pings, so a peer that crashes while the connection is idle is never noticed.
    /// The peer's pings are still answered. Pings are also what frees an idle connection's borrowed
    /// slots, so it keeps them until the peer next sends.
    #[must_use]
    pub fn no_keepalive(mut self) -> Self {
        self.keepalive = None;
        self
    }

    /// The local address to connect from, which chooses the card. For `ib://`, a GID.
    #[must_use]
    pub fn source(mut self, address: IpAddr) -> Self {
        self.source = Some(address);
        self
    }

    /// The card to connect from, by a name such as `mlx5_2`. Of its addresses, the one nearest to the peer's is
    /// the [`source`](Self::source), unless that is set. `tcp://` and `mem://` ignore it.
    #[must_use]
    pub fn device(mut self, name: impl Into<Arc<str>>) -> Self {
        self.device = Some(name.into());
        self
    }

    /// Has a connector spread transfers over several cards. A listener needs no setting, but has to listen on each
    /// of its cards, as a wildcard does. `tcp://` ignores it, and with TLS it is an error.
    #[must_use]
    pub fn rails(mut self, rails: Rails) -> Self {
        self.rails = Some(rails);
        self
    }

    /// The index of the interface that a link-local [`source`](Self::source) is on. By default it
    /// is the interface in the peer's address, as in `rdma://[fe80::1%eth0]:7471`.
    #[must_use]
    pub fn source_scope(mut self, interface: u32) -> Self {
        self.source_scope = Some(interface);
        self
    }

    /// How long the card waits for an acknowledgement before it sends a packet again: 8 µs to
    /// 60 s, rounded up to 4.096 µs times a power of two. The kernel's default on RoCE is 0.5 to 2 s.
    ///
    /// After eight such waits in a row the connection ends, so leave room for congestion. A
    /// listener that sets none takes each client's. iWARP and `tcp://` ignore it.
    #[must_use]
    pub fn ack_timeout(mut self, timeout: Duration) -> Self {
        self.ack_timeout = Some(timeout);
        self
    }

    /// The InfiniBand partition of `ib://` addresses. Default `0xffff`.
    ///
    /// `rdma://` refuses it, since there the IP address's interface decides the partition.
    #[must_use]
    pub fn partition_key(mut self, key: u16) -> Self {
        self.partition_key = Some(key);
        self
    }

    /// The type-of-service byte (DSCP × 4), which chooses the priority on RoCE. A listener that sets
    /// none answers each client on RoCE in that client's class.
    #[must_use]
    pub fn traffic_class(mut self, class: u8) -> Self {
        self.traffic_class = Some(class);
        self
    }

    /// Up to 256 bytes for the peer to read as soon as the connection is made.
    #[must_use]
    pub fn greeting(mut self, greeting: Bytes) -> Self {
        self.greeting = greeting;
        self
    }

    /// Has a connector send a full-size packet each way before a connection counts as made. A path
    /// that loses them, as between unequal MTUs, fails with
    /// [`LargePacketsLost`](ErrorKind::LargePacketsLost). `tcp://` needs no proof.
    #[must_use]
    pub fn prove_path(mut self) -> Self {
        self.proves_path = true;
        self
    }

    /// Has a connector use TLS, and refuse a server that does not.
    ///
    /// It fails with [`InvalidInput`](ErrorKind::InvalidInput) if a certificate or a key cannot be used.
    #[cfg(feature = "tls")]
    pub fn client_tls(mut self, settings: tls::ClientTlsConfig) -> Result<Self, Error> {
        self.tls_client = Some(Arc::new(settings.build()?));
        Ok(self)
    }

    /// Has a listener use TLS, and reject a client that does not. It fails in the same way.
    #[cfg(feature = "tls")]
    pub fn server_tls(mut self, settings: tls::ServerTlsConfig) -> Result<Self, Error> {
        self.tls_server = Some(Arc::new(settings.build()?));
        Ok(self)
    }

    pub(crate) fn has_tls(&self) -> bool {
        self.tls_client.is_some() || self.tls_server.is_some()
    }

    /// Also refuses settings whose TLS is all for the other side, which would mean clear text.
    pub(crate) fn validate_for(&self, side: Side) -> Result<(), Error> {
        let text = match (side, &self.tls_client, &self.tls_server) {
            (Side::Active, None, Some(_)) => {
                "a connector needs client_tls, and has only server_tls"
            }
            (Side::Passive, Some(_), None) => {
                "a listener needs server_tls, and has only client_tls"
            }
            _ => return self.validate(),
        };
        Err(Error::new(ErrorKind::InvalidInput, text))
    }

    /// The largest packet, and the size of a slot that holds it as it travels.
    pub(crate) fn packet_and_slot(&self, default: usize) -> (usize, usize) {
        if !self.has_tls() {
            let size = self.slot_size.unwrap_or(default);
            return (size, size);
        }
        // Bulk data goes in packets too, and each record has a cost of its own.
        let packet = self.slot_size.unwrap_or(TLS_PACKET).min(TLS_PACKET);
        (
            packet,
            (packet + TLS_EXPANSION).next_multiple_of(CACHE_LINE),
        )
    }

    /// Checks every setting against its range.
    pub fn validate(&self) -> Result<(), Error> {
        check_range("slots", self.slots, SLOTS)?;
        if let Some(size) = self.slot_size {
            check_range("slot_size", size, SLOT_SIZES)?;
        }
        check_range("the greeting's size", self.greeting.len(), 0..=MAX_GREETING)?;
        check_range("connect_timeout", self.connect_timeout, TIMES)?;
        check_range("handshake_timeout", self.handshake_timeout, TIMES)?;
        if let Some((interval, timeout)) = self.keepalive {
            check_range("the keepalive interval", interval, TIMES)?;
            check_range("the keepalive timeout", timeout, TIMES)?;
        }
        if let Some(timeout) = self.ack_timeout {
            check_range("ack_timeout", timeout, ACK_TIMEOUTS)?;
        }
        if let Some(rails) = &self.rails {
            rails.validate(self.has_tls())?;
        }
        if let Some(key) = self.partition_key {
            let name = "partition_key without its membership bit";
            check_range(name, key & PARTITION_NUMBER, 1..=PARTITION_NUMBER)?;
        }
        Ok(())
    }

    /// The n of the shortest of a card's waits, 4.096 µs × 2ⁿ, that is not below `ack_timeout`.
    pub(crate) fn ack_exponent(&self) -> Option<u8> {
        let units = self.ack_timeout?.as_nanos().div_ceil(4096);
        Some(units.next_power_of_two().ilog2() as u8)
    }

    /// What to bind to before connecting to `peer`, if anything.
    pub(crate) fn source_for(&self, peer: SocketAddr) -> Option<SocketAddr> {
        let mut source = SocketAddr::new(self.source?, 0);
        if let (SocketAddr::V6(source), SocketAddr::V6(peer)) = (&mut source, peer)
            && source.ip().is_unicast_link_local()
        {
            source.set_scope_id(self.source_scope.unwrap_or(peer.scope_id()));
        }
        Some(source)
    }
}

/// Refuses a setting outside its range, naming both.
pub fn check_range<T: PartialOrd + Debug>(
    name: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), Error> {
    if range.contains(&value) {
        return Ok(());
    }
    let (low, high) = range.into_inner();
    let text = format!("{name} is {value:?}, but must be from {low:?} to {high:?}");
    Err(Error::new(ErrorKind::InvalidInput, text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_link_local_source_gets_a_scope() {
        let from = |source: &str| Config::new().source(source.parse().unwrap());
        let peer = "[fe80::2%3]:7471".parse().unwrap();
        let bound = |config: Config| config.source_for(peer).unwrap().to_string();
        assert_eq!(bound(from("fe80::1")), "[fe80::1%3]:0");
        assert_eq!(bound(from("fe80::1").source_scope(5)), "[fe80::1%5]:0");
        assert_eq!(
            bound(from("2001:db8::1").source_scope(5)),
            "[2001:db8::1]:0"
        );
    }

    #[test]
    fn an_ack_timeout_is_rounded_up_and_never_means_for_ever() {
        let exponent = |nanos| {
            Config::new()
                .ack_timeout(Duration::from_nanos(nanos))
                .ack_exponent()
                .unwrap()
        };
        let nanos = [8000, 8192, 8193, 67_000_000, 60_000_000_000];
        assert_eq!(nanos.map(exponent), [1, 1, 2, 14, 24]);
    }

    #[test]
    fn limit_card_settings_out_of_range_are_named() {
        let fault = |config: Config| config.validate().unwrap_err().to_string();
        assert!(fault(Config::new().ack_timeout(Duration::ZERO)).contains("from 8µs to 60s"));
        assert!(fault(Config::new().partition_key(0x8000)).contains("partition_key"));
        assert!(Config::new().partition_key(0x8001).validate().is_ok());
    }
}
