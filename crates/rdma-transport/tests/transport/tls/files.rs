//! PEM files as people have them.

use std::{fs, path::Path, process::Command};

use rdma_rpc_test_certificates::read;
use rdma_transport::{
    Config, Connector, ErrorKind, Listener,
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

/// A server, and the settings of its client.
async fn set_up(identity: Identity, authorities: &[u8]) -> (Listener, Config) {
    let config = Config::new().server_tls(ServerTlsConfig::new().identity(identity));
    let listener = listen(Sim::new().address(), config.unwrap()).await;
    let trusting = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authorities));
    let config = Config::new().client_tls(trusting.domain_name("server.test"));
    (listener, config.unwrap())
}

async fn assert_works(identity: Identity, authorities: &[u8]) {
    let (mut listener, config) = set_up(identity, authorities).await;
    exchange_both_ways(&mut connect(&mut listener, config).await, &[10]).await;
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
        Identity::from_pem(&cert, key.replace('\n', " ")),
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
        ("server.pem", "bare.key"),
        ("sec1.pem", "bare-sec1.key"),
        ("server.pem", "compressed.key"),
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
        ("secp256k1.pem", "secp256k1.key", "on the curve secp256k1"),
        ("p521.pem", "p521.key", "on the curve P-521"),
        ("short.pem", "short.key", "RSA of 1024 bits"),
        ("ed448.pem", "ed448.key", "is Ed448"),
        ("server.pem", "explicit.key", "spells out its curve"),
        ("client.pem", "bare.key", "the private key does not match"),
        ("rsa.pem", "bare.key", "the private key does not match"),
    ] {
        assert_refused(read(cert), read(key), part, &read("server.key"));
    }
    let old = Identity::from_pem(read("sha1.pem"), read("server.key"));
    let (mut listener, config) = set_up(old, &read("ca.pem")).await;
    let client = Connector::new(config).connect(listener.local_address());
    let (client, _) = tokio::join!(client, async { listener.accept().await.accept().await });
    assert_says(&client.unwrap_err(), "such as SHA-1");
}

#[test]
fn a_file_that_cannot_be_used_names_the_cause_and_quotes_nothing() {
    let (cert, key) = (|| read("server.pem"), || read("server.key"));
    let one_line = text("server.key").replace('\n', "\\n").into_bytes();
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
        (
            cert(),
            [key(), read("client.key")].concat(),
            "two keys, at lines 1 and ",
        ),
        (b"\xff\xfe-\0-\0".into(), key(), "ASCII or UTF-8"),
    ] {
        assert_refused(cert, bad_key, part, &key());
    }
}

#[tokio::test]
async fn the_second_certificate_of_a_bundle_is_trusted_however_they_were_joined() {
    let (first, second) = (text("other-ca.pem"), text("ca.pem"));
    for bundle in [
        format!("{}{second}", first.trim_end()),
        format!("\u{feff}{first}\u{feff}{second}"),
        format!("{first}  {}", second.replace('\n', " \n  ")),
        format!("{first}{second}\0").replace('\n', "\r"),
        format!(
            "{first}{}",
            second.replace(" CERTIFICATE", " X509 CERTIFICATE")
        ),
        format!(
            "# {}\n{}{second}",
            first.replace('\n', "\n# "),
            text("client.key")
        ),
    ] {
        assert_works(identity("server"), bundle.as_bytes()).await;
    }
    assert_works(
        identity("server"),
        &[b"# M\xfcller\n", second.as_bytes()].concat(),
    )
    .await;
}

#[test]
fn a_bundle_with_anything_that_would_be_lost_is_refused() {
    let (first, second) = (text("other-ca.pem"), text("ca.pem"));
    let labelled = |label| second.replace("CERTIFICATE", label).into_bytes();
    let line = format!("line {}", first.lines().count() + 1);
    let without = |at| {
        Vec::from_iter(
            second
                .lines()
                .enumerate()
                .filter(|it| it.0 != at)
                .map(|it| it.1),
        )
        .join("\n")
        .into_bytes()
    };
    for (second, part) in [
        (
            labelled("TRUSTED CERTIFICATE"),
            &*format!("TRUSTED CERTIFICATE block at {line}"),
        ),
        (labelled("X509 CRL"), "revocation list"),
        (labelled("PKCS7"), "openssl pkcs7"),
        (
            second.replace("-----", "——-").into(),
            &format!("{line} has a BEGIN or END"),
        ),
        (
            format!("ca: {second}").into(),
            &format!("{line} has a BEGIN or END"),
        ),
        (format!("# {second}").into(), "has a BEGIN or END"),
        (without(0), "has a BEGIN or END"),
        (without(2), &format!("at {line} is malformed")),
        (second[..200].into(), "has no END"),
        ([&second[..200], "\n", &first].concat().into(), "has no END"),
        (der("ca").to_vec(), "not all ASCII or UTF-8"),
        (
            second.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            "not all ASCII or UTF-8",
        ),
    ] {
        let bundle = Certificate::from_pem([first.as_bytes(), &second].concat());
        let error = Config::new().client_tls(ClientTlsConfig::new().ca_certificate(bundle));
        assert_says(&error.unwrap_err(), part);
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
