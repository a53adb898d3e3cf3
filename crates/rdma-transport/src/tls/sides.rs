//! A client's and a server's settings as rustls takes them, and the steps that both share.

use std::{
    fmt,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::Arc,
};

use rustls::{
    ClientConfig, CommonState, Connection, ProtocolVersion, ServerConfig, client::Resumption,
    pki_types::ServerName,
};

use super::{
    errors::{failed, invalid},
    workers::Workers,
};
use crate::Error;

/// Keeps a peer that meant to speak another protocol from being taken for one of ours.
const ALPN: &[u8] = b"rdma-rpc";

pub(crate) struct Client {
    pub(crate) config: Arc<ClientConfig>,
    pub(crate) name: Option<ServerName<'static>>,
    pub(crate) workers: Workers,
}

pub(crate) struct Server {
    pub(crate) config: Arc<ServerConfig>,
    pub(crate) workers: Workers,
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
}

/// An IPv6 address is verified without its zone.
pub(crate) fn server_name(host: &str) -> Result<ServerName<'static>, Error> {
    let name = host.split_once('%').map_or(host, |(ip, _)| ip);
    let parsed = name.to_owned().try_into();
    parsed.map_err(|_| {
        invalid(format_args!(
            "{host:?} is not a host name or IP address to verify"
        ))
    })
}

pub(crate) fn check_version(connection: &CommonState) -> Result<(), Error> {
    match connection.protocol_version() {
        Some(ProtocolVersion::TLSv1_3) => Ok(()),
        _ => Err(failed("the two sides did not agree on TLS 1.3")),
    }
}

/// Returns how much plaintext is then waiting.
pub(crate) fn process(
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
