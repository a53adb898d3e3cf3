//! The TLS handshake, in frames on a new link, ahead of the greetings.
//!
//! A client's part of TLS 1.3 is over before the server has seen its certificate. So the server ends
//! with an empty frame, or else with an alert, and a refusal reaches the client with its reason.

use std::{
    fmt,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::Arc,
};

use bytes::Bytes;
use rustls::{
    ClientConfig, ClientConnection, CommonState, Connection, ProtocolVersion, ServerConfig,
    ServerConnection, client::Resumption, pki_types::ServerName,
};
use tokio::time::timeout;

use super::{
    Records,
    errors::{failed, invalid, refused},
    workers::Workers,
};
use crate::{
    Error,
    link::Link,
    setup::{NUDGE, exchange},
    wire::packet::kind,
};

/// Keeps a peer that meant to speak another protocol from being taken for one of ours.
const ALPN: &[u8] = b"rdma-rpc";
/// Packets of this much pass a path that loses large ones, so that the proof of the path names that fault.
const LARGEST_FRAME: usize = 960;

pub(crate) struct Client {
    config: Arc<ClientConfig>,
    name: Option<ServerName<'static>>,
    workers: Workers,
}

pub(crate) struct Server {
    pub(super) config: Arc<ServerConfig>,
    pub(super) workers: Workers,
}

impl Client {
    /// Every handshake is a full one, so that certificates are checked each time.
    pub(super) fn new(mut config: ClientConfig, name: Option<ServerName<'static>>) -> Self {
        (config.resumption, config.enable_early_data) = (Resumption::disabled(), false);
        (config.alpn_protocols, config.max_fragment_size) = (vec![ALPN.into()], None);
        Self {
            config: Arc::new(config),
            name,
            workers: Workers::new(),
        }
    }

    pub(crate) async fn handshake(&self, link: &mut Link) -> Result<(), Error> {
        let (config, address) = (self.config.clone(), link.peer().address());
        let name = self
            .name
            .clone()
            .map_or_else(|| server_name(address.name()), Ok)?;
        let begin = self
            .workers
            .run(address.scheme(), || ClientConnection::new(config, name));
        let mut connection = Connection::from(begin.await?.map_err(failed)?);
        loop {
            send(link, &mut connection).await;
            let bytes = loop {
                match timeout(NUDGE, receive(link)).await {
                    Ok(bytes) => break bytes?,
                    Err(_) => link.ping(),
                }
            };
            if bytes.is_empty() && !connection.is_handshaking() {
                check_version(&connection)?;
                return link.begin_tls(Records::new(connection));
            }
            connection = take_in(link, connection, bytes, &self.workers).await?;
        }
    }
}

impl Server {
    pub(super) fn new(mut config: ServerConfig) -> Self {
        (config.send_tls13_tickets, config.max_early_data_size) = (0, 0);
        config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        (config.alpn_protocols, config.max_fragment_size) = (vec![ALPN.into()], None);
        Self {
            config: Arc::new(config),
            workers: Workers::new(),
        }
    }

    pub(crate) async fn handshake(&self, link: &mut Link) -> Result<(), Error> {
        let mut connection =
            Connection::from(ServerConnection::new(self.config.clone()).map_err(failed)?);
        let mut bytes = exchange::receive_first(link, |kind| kind == kind::TLS).await?;
        loop {
            connection = take_in(link, connection, bytes, &self.workers).await?;
            send(link, &mut connection).await;
            if !connection.is_handshaking() {
                break;
            }
            bytes = receive(link).await?;
        }
        check_version(&connection)?;
        exchange::send(link, kind::TLS, &[]).await?;
        link.begin_tls(Records::new(connection))
    }
}

/// An IPv6 address is verified without its zone.
pub(super) fn server_name(host: &str) -> Result<ServerName<'static>, Error> {
    let name = host.split_once('%').map_or(host, |(ip, _)| ip);
    let parsed = name.to_owned().try_into();
    parsed.map_err(|_| {
        invalid(format_args!(
            "{host:?} is not a host name or IP address to verify"
        ))
    })
}

pub(super) fn check_version(connection: &CommonState) -> Result<(), Error> {
    match connection.protocol_version() {
        Some(ProtocolVersion::TLSv1_3) => Ok(()),
        _ => Err(failed("the two sides did not agree on TLS 1.3")),
    }
}

async fn receive(link: &mut Link) -> Result<Bytes, Error> {
    Ok(exchange::receive(link, |kind| kind == kind::TLS).await?.1)
}

/// A failure is left for the next `receive`, which first gives any alert that explains it.
async fn send(link: &mut Link, connection: &mut Connection) {
    let mut bytes = Vec::new();
    while connection.wants_write() && connection.write_tls(&mut bytes).is_ok() {}
    for frame in bytes.chunks(LARGEST_FRAME.min(link.max_frame_size())) {
        let _ = exchange::send(link, kind::TLS, frame).await;
    }
}

/// On an error, it tells the peer before it returns.
async fn take_in(
    link: &mut Link,
    mut connection: Connection,
    bytes: Bytes,
    workers: &Workers,
) -> Result<Connection, Error> {
    let step = move || {
        let outcome = process(&mut connection, &bytes);
        (connection, outcome)
    };
    let (mut connection, outcome) = workers.run(link.peer().address().scheme(), step).await?;
    let Err(error) = outcome else {
        return Ok(connection);
    };
    if connection.wants_write() {
        let farewell = async {
            send(link, &mut connection).await;
            link.close("", exchange::FAREWELL).await
        };
        let _ = timeout(exchange::FAREWELL, farewell).await;
    }
    Err(match connection {
        Connection::Client(_) => refused("the server", &error),
        Connection::Server(_) => refused("the client", &error),
    })
}

/// Returns how much plaintext is then waiting.
#[inline]
pub(super) fn process(
    connection: &mut Connection,
    mut bytes: &[u8],
) -> Result<usize, rustls::Error> {
    loop {
        match connection.read_tls(&mut bytes) {
            Ok(0) => return Err(rustls::Error::General("the records ended".into())),
            Err(error) => return Err(rustls::Error::General(error.to_string())),
            Ok(_) => {}
        }
        let state = connection.process_new_packets()?;
        if bytes.is_empty() {
            return Ok(state.plaintext_bytes_to_read());
        }
    }
}

// A panic in a verifier or a resolver is caught. This keeps the types that hold these unwind-safe.
impl UnwindSafe for Client {}
impl RefUnwindSafe for Client {}
impl UnwindSafe for Server {}
impl RefUnwindSafe for Server {}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").finish_non_exhaustive()
    }
}
