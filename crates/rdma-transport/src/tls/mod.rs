//! TLS 1.3 on every fabric, with certificates on one side or on both.
//!
//! The settings have tonic's names. A side that has them never speaks in the clear.
//!
//! ```no_run
//! use std::fs::read;
//!
//! # use rdma_transport::tls::{Certificate, ClientTlsConfig, Identity, ServerTlsConfig};
//! # fn main() -> std::io::Result<()> {
//! let authority = Certificate::from_pem(read("ca.pem")?);
//! let server = ServerTlsConfig::new()
//!     .identity(Identity::from_pem(read("server.pem")?, read("server.key")?))
//!     .client_ca_root(authority.clone());
//! let client = ClientTlsConfig::new()
//!     .ca_certificate(authority)
//!     .identity(Identity::from_pem(read("client.pem")?, read("client.key")?));
//! # Ok(()) }
//! ```
//!
//! For anything more, such as revocation lists, another cryptography provider or certificates that
//! change while the program runs, start from a [`rustls`] configuration.

mod blocks;
mod config;
pub(crate) mod errors;
mod holder;
mod keys;
mod pem;
mod records;
pub(crate) mod sides;
#[cfg(feature = "grpc")]
mod stream;
pub(crate) mod workers;

use std::sync::Arc;

pub use rustls;

pub use self::{
    config::{ClientTlsConfig, ServerTlsConfig},
    pem::{Certificate, Identity},
};
pub(crate) use self::{
    holder::is_same_holder,
    records::Records,
    sides::{Client, Server},
};

/// A peer's certificates, its own first.
pub(crate) type Chain = Arc<Vec<rustls::pki_types::CertificateDer<'static>>>;

fn chain_of(connection: &rustls::CommonState) -> Chain {
    Arc::new(connection.peer_certificates().unwrap_or_default().to_vec())
}
