//! Settings for mutual TLS, with the certificate of a given name.

use rdma_rpc::tls::{Certificate, ClientTlsConfig, Identity, ServerTlsConfig};
use rdma_rpc_test_certificates::read;

fn identity(name: &str) -> Identity {
    Identity::from_pem(read(&format!("{name}.pem")), read(&format!("{name}.key")))
}

/// For a channel.
pub fn client(name: &str) -> ClientTlsConfig {
    unnamed(name).domain_name("server.test")
}

/// For a channel that verifies the host in its address.
pub fn unnamed(name: &str) -> ClientTlsConfig {
    let settings = ClientTlsConfig::new().identity(identity(name));
    settings.ca_certificate(Certificate::from_pem(read("ca.pem")))
}

/// For a server.
pub fn server(name: &str) -> ServerTlsConfig {
    let settings = ServerTlsConfig::new().identity(identity(name));
    settings.client_ca_root(Certificate::from_pem(read("ca.pem")))
}
