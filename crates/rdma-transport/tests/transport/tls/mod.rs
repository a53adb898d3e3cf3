//! TLS, beyond what the conformance tests show with it.

mod certificates;
mod files;
mod tampering;

use rdma_rpc_test_certificates::read;
use rdma_transport::{
    Config,
    tls::{
        Certificate, ClientTlsConfig, Identity, ServerTlsConfig,
        rustls::pki_types::{CertificateDer, pem::PemObject},
    },
};

fn identity(name: &str) -> Identity {
    Identity::from_pem(read(&format!("{name}.pem")), read(&format!("{name}.key")))
}

fn der(name: &str) -> CertificateDer<'static> {
    CertificateDer::from_pem_slice(&read(&format!("{name}.pem"))).unwrap()
}

fn authority() -> Certificate {
    Certificate::from_pem(read("ca.pem"))
}

fn anonymous() -> ClientTlsConfig {
    ClientTlsConfig::new()
        .ca_certificate(authority())
        .domain_name("server.test")
}

fn client(name: &str) -> ClientTlsConfig {
    anonymous().identity(identity(name))
}

fn server(name: &str) -> ServerTlsConfig {
    ServerTlsConfig::new()
        .identity(identity(name))
        .client_ca_root(authority())
}

pub(crate) fn mutual(config: Config) -> Config {
    let config = config.client_tls(client("client")).unwrap();
    config.server_tls(server("server")).unwrap()
}
