//! The options of TLS.

use crate::support::{LOOPBACK, run, serve};

const SERVER: &str = "--tls-cert server.pem --tls-key server.key";
const CLIENT: &str = "--tls-ca ca.pem --tls-cert client.pem --tls-key client.key";

fn only_the_right_client_is_served(address: &str) {
    let (_server, address) = serve(&format!("{address} {SERVER} --tls-ca ca.pem"));
    for (options, complaint) in [
        ("", "it requires TLS"),
        ("--tls-ca ca.pem", "the server requires a certificate"),
        (
            "--tls-ca ca.pem --tls-cert stranger.pem --tls-key stranger.key",
            "it is from an unknown authority",
        ),
        (
            "--tls-ca other-ca.pem",
            "the server's certificate is from an unknown authority",
        ),
        (
            "--tls-ca ca.pem --tls-name other.test",
            "is for another name",
        ),
    ] {
        run(&format!("health {address} {options}")).fails(1, complaint);
    }
    assert_eq!(
        run(&format!("health {address} {CLIENT}")).success(),
        "SERVING"
    );
    run(&format!(
        "ping {address} --count 1 {CLIENT} --tls-name server.test --resume 5s"
    ))
    .success();
}

#[test]
fn only_the_right_client_is_served_on_tcp() {
    only_the_right_client_is_served(LOOPBACK);
}

#[cfg(has_verbs)]
#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn only_the_right_client_is_served_on_a_device() {
    let host = std::env::var("RDMA_TEST_HOST").unwrap();
    only_the_right_client_is_served(&format!("rdma://{host}:0"));
}

#[test]
fn a_server_without_an_authority_asks_for_no_certificate() {
    let (_server, address) = serve(&format!("{LOOPBACK} {SERVER}"));
    assert!(
        run(&format!("list {address} --tls-ca ca.pem"))
            .success()
            .contains("Echo")
    );
}

#[test]
fn options_that_would_mean_clear_text_and_bad_files_are_refused() {
    for (arguments, code, complaint) in [
        ("serve mem://a --tls-ca ca.pem", 2, "--tls-cert is needed"),
        (
            "serve mem://a --tls-key server.key",
            2,
            "--tls-cert is needed",
        ),
        (
            "serve mem://a --tls-cert server.pem --tls-name a",
            2,
            "--tls-name is for commands that connect",
        ),
        ("ping mem://a --tls-name a", 2, "--tls-ca is needed"),
        (
            "list mem://a --tls-cert client.pem",
            2,
            "--tls-ca is needed",
        ),
        (
            "perf mem://a --serve --tls-ca ca.pem",
            2,
            "--tls-cert is needed",
        ),
        (
            "ping mem://a --tls-ca absent.pem",
            1,
            "cannot read absent.pem",
        ),
        ("ping mem://a --tls-ca /dev/zero", 1, "over 16 MiB"),
        (
            "serve mem://a --tls-cert server.pem",
            1,
            "no PRIVATE KEY block",
        ),
        (
            "serve mem://a --tls-cert server.pem --tls-key encrypted.key",
            1,
            "encrypted",
        ),
        (
            "serve mem://a --tls-cert server.pem --tls-key client.key",
            1,
            "does not match",
        ),
    ] {
        run(arguments).fails(code, complaint);
    }
}
