//! PEM files as people have them.

use rdma_rpc_test_certificates::read;
use rdma_transport::{
    Config, ErrorKind,
    testing::Sim,
    tls::{Certificate, ClientTlsConfig, Identity, ServerTlsConfig},
};

use super::{anonymous, client, identity, server};
use crate::support::{assert_says, connect, exchange_both_ways, listen};

fn text(file: &str) -> String {
    String::from_utf8(read(file)).unwrap()
}

#[tokio::test]
async fn every_usual_form_works() {
    let (cert, key) = (text("server.pem"), text("server.key"));
    let both = format!("Bag Attributes\n    friendlyName: é\n{key}\nsubject=x\n{cert}the end");
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let bundle = windows(&(text("other-ca.pem") + "# ours\n" + &text("ca.pem")));
    assert!(
        text("pkcs1.key").contains("BEGIN RSA PRIVATE")
            && text("sec1.key").contains("BEGIN EC PRIVATE")
    );
    for identity in [
        identity("rsa"),
        identity("sec1"),
        identity("ed25519"),
        identity("chained"),
        Identity::from_pem(read("rsa.pem"), read("pkcs1.key")),
        Identity::from_pem(read("with-text.pem"), key.trim_end()),
        Identity::from_pem(&both, &both),
        Identity::from_pem(windows(&text("chained.pem")), windows(&text("chained.key"))),
    ] {
        let config = Config::new().server_tls(ServerTlsConfig::new().identity(identity));
        let mut listener = listen(Sim::new().address(), config.unwrap()).await;
        let trusting = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(&bundle));
        let config = Config::new().client_tls(trusting.domain_name("server.test"));
        exchange_both_ways(&mut connect(&mut listener, config.unwrap()).await, &[10]).await;
    }
}

#[test]
fn a_file_that_cannot_be_used_names_the_cause_and_quotes_nothing() {
    let (cert, key) = (|| read("server.pem"), || read("server.key"));
    let one_line = text("server.key").replace('\n', " ").into_bytes();
    let secret = text("server.key").lines().nth(2).unwrap()[..20].to_owned();
    let reversed = (text("intermediate.pem") + &text("chained.pem")).into_bytes();
    for (cert, key, part) in [
        (
            cert(),
            read("encrypted.key"),
            "the private key is in an encrypted file",
        ),
        (
            read("rsa.pem"),
            read("encrypted-pkcs1.key"),
            "the private key is in an encrypted file",
        ),
        (cert(), read("key.der"), "the private key is DER"),
        (read("certificate.der"), key(), "the certificate is DER"),
        (cert(), read("client.key"), "the private key does not match"),
        (cert(), read("rsa.key"), "the private key does not match"),
        (
            reversed,
            read("chained.key"),
            "must be the first in its file",
        ),
        (
            read("secp256k1.pem"),
            read("secp256k1.key"),
            "P-256 or P-384",
        ),
        (key(), cert(), "no PRIVATE KEY block"),
        (key(), key(), "no CERTIFICATE block"),
        (Vec::new(), key(), "no CERTIFICATE block"),
        (cert()[..300].into(), key(), "damaged"),
        (cert(), one_line, "damaged"),
        (b"\xff\xfe-\0-\0".into(), key(), "ASCII or UTF-8"),
    ] {
        let identity = Identity::from_pem(cert, key);
        for outcome in [
            Config::new().server_tls(ServerTlsConfig::new().identity(identity.clone())),
            Config::new().client_tls(anonymous().identity(identity)),
        ] {
            let error = outcome.unwrap_err();
            assert_says(&error, part);
            assert!(
                error.kind() == ErrorKind::InvalidInput && !error.to_string().contains(&secret)
            );
        }
    }
}

#[test]
fn settings_that_are_not_whole_are_refused() {
    let der = Certificate::from_pem(read("certificate.der"));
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
