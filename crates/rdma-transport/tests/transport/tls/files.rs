//! PEM files as people have them.

use std::{fs, path::Path, process::Command};

use rdma_rpc_test_certificates::read;
use rdma_transport::{
    Config, ErrorKind,
    testing::Sim,
    tls::{
        Certificate, ClientTlsConfig, Identity, ServerTlsConfig,
        rustls::pki_types::{PrivateKeyDer, pem::PemObject},
    },
};

use super::{anonymous, client, der, identity, server};
use crate::support::{assert_says, connect, exchange_both_ways, listen};

fn text(file: &str) -> String {
    String::from_utf8(read(file)).unwrap()
}

async fn assert_works(identity: Identity, authorities: &[u8]) {
    let config = Config::new().server_tls(ServerTlsConfig::new().identity(identity));
    let mut listener = listen(Sim::new().address(), config.unwrap()).await;
    let trusting = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authorities));
    let config = Config::new().client_tls(trusting.domain_name("server.test"));
    exchange_both_ways(&mut connect(&mut listener, config.unwrap()).await, &[10]).await;
}

#[track_caller]
fn assert_refused(cert: Vec<u8>, key: Vec<u8>, part: &str, own_key: &[u8]) {
    let secret = &str::from_utf8(own_key).unwrap().lines().nth(2).unwrap()[..20];
    let identity = Identity::from_pem(cert, key);
    for outcome in [
        Config::new().server_tls(ServerTlsConfig::new().identity(identity.clone())),
        Config::new().client_tls(anonymous().identity(identity)),
    ] {
        let error = outcome.unwrap_err();
        assert_says(&error, part);
        assert!(error.kind() == ErrorKind::InvalidInput && !error.to_string().contains(secret));
    }
}

#[tokio::test]
async fn every_usual_form_works() {
    let (cert, key) = (text("server.pem"), text("server.key"));
    let both = format!("Bag Attributes\n    friendlyName: é\n{key}\nsubject=x\n{cert}the end");
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let bundle = windows(&(text("other-ca.pem") + "# ours\n" + &text("ca.pem")));
    for identity in [
        identity("ed25519"),
        identity("chained"),
        Identity::from_pem(&cert, key.trim_end()),
        Identity::from_pem(&both, &both),
        Identity::from_pem(windows(&text("chained.pem")), windows(&text("chained.key"))),
    ] {
        assert_works(identity, bundle.as_bytes()).await;
    }
}

#[tokio::test]
#[ignore = "needs the openssl command: run scripts/test"]
async fn each_form_from_openssl_works_or_names_the_cause() {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("openssl");
    let mut script = Command::new("../../scripts/lib/make-certificates");
    assert!(script.arg(&folder).status().unwrap().success());
    let read = |file| fs::read(folder.join(file)).unwrap();
    let has = |file, label| String::from_utf8(read(file)).unwrap().contains(label);
    assert!(has("pkcs1.key", "BEGIN RSA PRIVATE") && has("sec1.key", "BEGIN EC PRIVATE"));
    for (cert, key) in [
        ("rsa.pem", "rsa.key"),
        ("rsa.pem", "pkcs1.key"),
        ("sec1.pem", "sec1.key"),
        ("ed25519.pem", "ed25519.key"),
        ("with-text.pem", "server.key"),
    ] {
        assert_works(Identity::from_pem(read(cert), read(key)), &read("ca.pem")).await;
    }
    let encrypted = "the private key is in an encrypted file";
    for (cert, key, part) in [
        ("server.pem", "encrypted.key", encrypted),
        ("rsa.pem", "encrypted-pkcs1.key", encrypted),
        ("server.pem", "key.der", "the private key is DER"),
        ("certificate.der", "server.key", "the certificate is DER"),
        ("server.pem", "rsa.key", "the private key does not match"),
        ("secp256k1.pem", "secp256k1.key", "P-256 or P-384"),
    ] {
        assert_refused(read(cert), read(key), part, &read("server.key"));
    }
}

#[test]
fn a_file_that_cannot_be_used_names_the_cause_and_quotes_nothing() {
    let (cert, key) = (|| read("server.pem"), || read("server.key"));
    let one_line = text("server.key").replace('\n', " ").into_bytes();
    let key_der = PrivateKeyDer::from_pem_slice(&key()).unwrap();
    let reversed = (text("intermediate.pem") + &text("chained.pem")).into_bytes();
    for (cert, bad_key, part) in [
        (
            cert(),
            read("encrypted.key"),
            "the private key is in an encrypted file",
        ),
        (
            cert(),
            key_der.secret_der().into(),
            "the private key is DER",
        ),
        (der("server").to_vec(), key(), "the certificate is DER"),
        (cert(), read("client.key"), "the private key does not match"),
        (
            cert(),
            read("ed25519.key"),
            "the private key does not match",
        ),
        (
            reversed,
            read("chained.key"),
            "must be the first in its file",
        ),
        (key(), cert(), "no PRIVATE KEY block"),
        (key(), key(), "no CERTIFICATE block"),
        (Vec::new(), key(), "no CERTIFICATE block"),
        (cert()[..300].into(), key(), "damaged"),
        (cert(), one_line, "damaged"),
        (b"\xff\xfe-\0-\0".into(), key(), "ASCII or UTF-8"),
    ] {
        assert_refused(cert, bad_key, part, &key());
    }
}

#[test]
fn settings_that_are_not_whole_are_refused() {
    let der = Certificate::from_pem(der("server"));
    for (outcome, part) in [
        (
            Config::new().client_tls(ClientTlsConfig::new()),
            "needs the ca_certificate",
        ),
        (
            Config::new().server_tls(ServerTlsConfig::new()),
            "needs an identity",
        ),
        (
            Config::new().client_tls(anonymous().domain_name("a b")),
            "\"a b\" is not a host name",
        ),
        (
            Config::new().server_tls(server("server").client_ca_root(der)),
            "authority's certificate is DER",
        ),
    ] {
        assert_says(&outcome.unwrap_err(), part);
    }
}

#[test]
fn debug_shows_no_key() {
    let config = super::mutual(Config::new());
    let shown = format!(
        "{:?} {:?} {:?}",
        identity("client"),
        client("client"),
        server("server")
    );
    assert_eq!(
        shown,
        r#"Identity { .. } ClientTlsConfig { domain_name: Some("server.test"), .. } ServerTlsConfig { .. }"#
    );
    assert!(
        format!("{config:?}")
            .contains("tls_client: Some(Client { .. }), tls_server: Some(Server { .. })")
    );
}
