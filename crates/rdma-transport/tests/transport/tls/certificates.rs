//! Who is admitted, and what both sides are told when somebody is not.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    time::Duration,
};

use rdma_rpc_test_certificates::read;
use rdma_transport::{
    Config, Connection, Connector, Error, ErrorKind, Listener, RejectReason, on_every_fabric,
    session::{Session, Sessions},
    testing::{Fabric, RawPeer, Sim, eventually},
    tls::{
        ClientTlsConfig, ServerTlsConfig,
        rustls::{
            self, CipherSuiteCommon, ConnectionTrafficSecrets, SupportedCipherSuite,
            Tls13CipherSuite,
            crypto::{
                CryptoProvider,
                cipher::{
                    AeadKey, Iv, MessageDecrypter, MessageEncrypter, Tls13AeadAlgorithm,
                    UnsupportedOperationError,
                },
            },
            pki_types::{PrivateKeyDer, pem::PemObject},
            server::{ClientHello, ResolvesServerCert},
            sign::CertifiedKey,
        },
    },
};

use super::{anonymous, authority, client, der, mutual, server};
use crate::support::{assert_says, connect, exchange_both_ways, listen};

on_every_fabric!(
    each_refusal_is_named_on_both_sides,
    keys_are_renewed_in_mid_stream
);

type Outcome = Result<Connection, Error>;

fn serving(settings: ServerTlsConfig) -> Config {
    Config::new().server_tls(settings).unwrap()
}

fn dialling(settings: ClientTlsConfig) -> Config {
    Config::new().client_tls(settings).unwrap()
}

async fn attempt(listener: &mut Listener, config: Config) -> (Outcome, Outcome) {
    let client = Connector::new(config).connect(listener.local_address());
    tokio::join!(client, async { listener.accept().await.accept().await })
}

async fn each_refusal_is_named_on_both_sides(fabric: Fabric) {
    let unknown = "this side's certificate: it is from an unknown authority";
    let expired = "this side's certificate: it has expired";
    for (own, theirs, client_hears, server_hears) in [
        (
            client("client"),
            "elsewhere",
            "the server's certificate is for another name",
            "it is for another name",
        ),
        (
            client("client"),
            "expired",
            "the server's certificate has expired",
            expired,
        ),
        (
            client("client"),
            "impostor",
            "the server's certificate is from an unknown authority",
            unknown,
        ),
        (
            client("client"),
            "ca",
            "is an authority's own",
            "the client refused this side's certificate",
        ),
        (
            anonymous(),
            "server",
            "the server requires a certificate",
            "the client showed no certificate",
        ),
        (
            client("expired"),
            "server",
            expired,
            "the client's certificate has expired",
        ),
        (
            client("stranger"),
            "server",
            unknown,
            "the client's certificate is from an unknown authority",
        ),
        (
            client("server"),
            "server",
            "another purpose",
            "the client's certificate is for another purpose",
        ),
    ] {
        // Small slots, so that the refusal can come while the other side is still sending.
        let mut listener = listen(fabric.address(), serving(server(theirs)).slot_size(512)).await;
        let (client, server) = attempt(&mut listener, dialling(own)).await;
        for (error, part) in [
            (client.unwrap_err(), client_hears),
            (server.unwrap_err(), server_hears),
        ] {
            assert_says(&error, part);
            assert_eq!(error.kind(), ErrorKind::Tls);
        }
    }
}

#[tokio::test]
async fn each_side_sees_the_others_certificates_and_an_optional_one_must_be_good() {
    let optional = server("chained").client_auth_optional(true);
    let mut listener = listen(Sim::new().address(), serving(optional)).await;
    let (own, theirs) = connect(&mut listener, dialling(client("client"))).await;
    assert_eq!(
        *own.peer().certs().unwrap(),
        [der("chained"), der("intermediate")]
    );
    assert_eq!(*theirs.peer().certs().unwrap(), [der("client")]);

    let (_own, theirs) = connect(&mut listener, dialling(anonymous())).await;
    assert!(theirs.peer().is_encrypted() && theirs.peer().certs().is_none());
    let (own, _) = attempt(&mut listener, dialling(client("stranger"))).await;
    assert_says(&own.unwrap_err(), "unknown authority");
}

#[tokio::test]
async fn the_name_that_is_verified_is_the_one_in_the_address() {
    for (certificate, host, complaint) in [
        ("server", "localhost", None),
        ("server", "127.0.0.1", None),
        ("elsewhere", "localhost", Some("name \"localhost\"")),
        ("elsewhere", "127.0.0.1", Some("name \"127.0.0.1\"")),
    ] {
        let settings = server(certificate).client_auth_optional(true);
        let mut listener = listen(Fabric::Tcp.address(), serving(settings)).await;
        let address = format!("tcp://{host}:{}", listener.local_address().port());
        let connector =
            Connector::new(dialling(ClientTlsConfig::new().ca_certificate(authority())));
        let accept = async { listener.accept().await.accept().await };
        match (
            tokio::join!(connector.connect(address), accept).0,
            complaint,
        ) {
            (Err(error), Some(part)) => {
                assert_says(&error, part);
                assert_eq!(error.kind(), ErrorKind::Tls, "{error}");
            }
            (outcome, _) => assert!(outcome.is_ok() && complaint.is_none(), "{outcome:?}"),
        }
    }
}

#[tokio::test]
async fn neither_side_falls_back_to_clear_text() {
    let mut plain = listen(Sim::new().address(), Config::new()).await;
    let (own, theirs) = attempt(&mut plain, dialling(anonymous())).await;
    assert_says(&own.unwrap_err(), "the server does not use TLS");
    assert!(theirs.is_err());

    let mut listener = listen(Sim::new().address(), serving(server("server"))).await;
    let address = listener.local_address().clone();
    let refused = Connector::new(Config::new()).connect(&address);
    tokio::select! {
        outcome = refused => assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Rejected(RejectReason::TlsRequired)),
        incoming = listener.accept() => panic!("{incoming:?} was let in"),
    }

    let mistaken = Connector::new(serving(server("server"))).connect(plain.local_address());
    assert_says(&mistaken.await.unwrap_err(), "needs client_tls");
    let mistaken = Listener::bind(Sim::new().address(), dialling(anonymous()));
    assert_says(&mistaken.await.unwrap_err(), "needs server_tls");
}

#[tokio::test(start_paused = true)]
async fn a_client_that_claims_tls_cannot_greet_in_the_clear_or_stay_silent() {
    let mut listener = listen(Sim::new().address(), serving(server("server"))).await;
    let (address, mut claim) = (listener.local_address().clone(), RawPeer::HANDSHAKE);
    claim[16] = 2;
    let hello = [&b"\0\0\0\0\x14\0\0\x01"[..], &[0; 20]].concat();
    for (packet, kind) in [
        (&hello[..], ErrorKind::Protocol),
        (&[0; 4], ErrorKind::TimedOut),
    ] {
        let lie = async {
            let mut peer = RawPeer::connect(&address, &claim).await.unwrap();
            peer.send(packet).await.unwrap();
            peer
        };
        let (_peer, outcome) = tokio::join!(lie, async { listener.accept().await.accept().await });
        assert_eq!(outcome.unwrap_err().kind(), kind);
    }
}

#[allow(deprecated)]
fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Asks a closure for the name of the certificate to show.
struct Resolver<F>(F);

impl<F: Fn() -> &'static str + Send + Sync> ResolvesServerCert for Resolver<F> {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = self.0();
        let key = PrivateKeyDer::from_pem_slice(&read(&format!("{name}.key"))).unwrap();
        Some(
            CertifiedKey::from_der(vec![der(name)], key, &provider())
                .unwrap()
                .into(),
        )
    }
}

impl<F> std::fmt::Debug for Resolver<F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Resolver")
    }
}

fn resolving(
    provider: CryptoProvider,
    name: impl Fn() -> &'static str + Send + Sync + 'static,
) -> Config {
    let builder = rustls::ServerConfig::builder_with_provider(provider.into());
    let builder = builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    serving(ServerTlsConfig::from_rustls(
        builder.with_cert_resolver(Arc::new(Resolver(name))),
    ))
}

#[tokio::test]
async fn a_certificate_is_rotated_without_a_restart_and_a_panic_fails_one_handshake() {
    let turn = AtomicUsize::new(0);
    let next = move || match turn.fetch_add(1, SeqCst) {
        0 => "server",
        1 => std::panic::resume_unwind(Box::new("as planned")),
        _ => "renewed",
    };
    let mut listener = listen(Fabric::Tcp.address(), resolving(provider(), next)).await;
    let config = dialling(anonymous());
    let mut old = connect(&mut listener, config.clone()).await;
    assert_says(
        &attempt(&mut listener, config.clone()).await.1.unwrap_err(),
        "panicked",
    );
    let new = connect(&mut listener, config).await;
    assert_eq!(old.0.peer().certs().unwrap()[0], der("server"));
    assert_eq!(new.0.peer().certs().unwrap()[0], der("renewed"));
    exchange_both_ways(&mut old, &[100]).await;
}

#[tokio::test]
async fn slow_handshakes_take_few_threads_and_hold_up_no_open_connection() {
    let (entered, (release, released)) = (Arc::new(AtomicUsize::new(0)), mpsc::channel::<()>());
    let (count, released) = (entered.clone(), Mutex::new(released));
    let slow = move || {
        if count.fetch_add(1, SeqCst) > 0 {
            let _ = released.lock().unwrap().recv();
        }
        "server"
    };
    let mut listener = listen(Fabric::Tcp.address(), resolving(provider(), slow)).await;
    let config = dialling(anonymous());
    let mut open = connect(&mut listener, config.clone()).await;
    let most = (std::thread::available_parallelism().unwrap().get() / 2).max(2);
    let mut waiting = tokio::task::JoinSet::new();
    for _ in 0..most + 3 {
        waiting.spawn(Connector::new(config.clone()).connect(listener.local_address()));
        waiting.spawn(listener.accept().await.accept());
    }
    eventually("the workers are busy", || entered.load(SeqCst) > most).await;
    exchange_both_ways(&mut open, &[5000; 200]).await;
    assert_eq!(entered.load(SeqCst), 1 + most);
    drop(release);
    assert!(waiting.join_all().await.iter().all(Result::is_ok));
}

/// A cipher that counts the keys that it is given to encrypt with.
struct Counting(&'static dyn Tls13AeadAlgorithm, AtomicUsize);

impl Tls13AeadAlgorithm for Counting {
    fn encrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageEncrypter> {
        self.1.fetch_add(1, SeqCst);
        self.0.encrypter(key, iv)
    }

    fn decrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageDecrypter> {
        self.0.decrypter(key, iv)
    }

    fn key_len(&self) -> usize {
        self.0.key_len()
    }

    fn extract_keys(
        &self,
        key: AeadKey,
        iv: Iv,
    ) -> Result<ConnectionTrafficSecrets, UnsupportedOperationError> {
        self.0.extract_keys(key, iv)
    }
}

/// A key update makes a packet longer, whether that fills a slot or goes inline.
async fn keys_are_renewed_in_mid_stream(fabric: Fabric) {
    let usual = provider().cipher_suites[0].tls13().unwrap();
    let common = CipherSuiteCommon {
        confidentiality_limit: 10,
        ..usual.common
    };
    let cipher = &*Box::leak(Box::new(Counting(usual.aead_alg, AtomicUsize::new(0))));
    let brief = Box::leak(Box::new(Tls13CipherSuite {
        common,
        aead_alg: cipher,
        ..*usual
    }));
    let provider = CryptoProvider {
        cipher_suites: vec![SupportedCipherSuite::Tls13(brief)],
        ..provider()
    };
    let mut roots = rustls::RootCertStore::empty();
    roots.add(der("ca")).unwrap();
    let builder = rustls::ClientConfig::builder_with_provider(provider.clone().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap();
    let own =
        ClientTlsConfig::from_rustls(builder.with_root_certificates(roots).with_no_client_auth());

    let mut listener = listen(fabric.address(), resolving(provider, || "server")).await;
    let mut ends = connect(&mut listener, dialling(own.domain_name("server.test"))).await;
    let full = ends.0.max_frame_size();
    let assert_renewed = |records: usize| {
        let keys = cipher.1.swap(0, SeqCst);
        // Each side needs a key for every ten records, and may have begun with a fresh one.
        assert!(
            keys >= 2 * (records / 10 - 1),
            "{keys} keys for {records} records each way"
        );
    };
    cipher.1.store(0, SeqCst);
    for lengths in [Vec::from_iter(100..260), vec![full; 40]] {
        for &len in &lengths {
            exchange_both_ways(&mut ends, &[len]).await;
        }
        assert_renewed(lengths.len());
    }
    exchange_both_ways(&mut ends, &[full; 200]).await;
    assert_renewed(200);
}

#[tokio::test]
async fn a_session_goes_on_only_between_those_who_began_it() {
    let sessions = Sessions::new(Duration::from_secs(60), 10, 1 << 20);
    let mut tasks = tokio::task::JoinSet::new();
    let mut serve = async |config: Config| {
        let (mut listener, sessions) = (
            listen(Fabric::Tcp.address(), config).await,
            sessions.clone(),
        );
        let address = listener.local_address().clone();
        tasks.spawn(async move {
            let mut links = Vec::new();
            loop {
                links.push(sessions.accept(listener.accept().await).await);
            }
        });
        address
    };
    let (home, plain) = (
        serve(mutual(Config::new())).await,
        serve(Config::new()).await,
    );
    let elsewhere = serve(serving(server("elsewhere"))).await;

    let unnamed = |name| {
        let settings = ClientTlsConfig::new().ca_certificate(authority());
        Connector::new(dialling(settings.identity(super::identity(name))))
    };
    let by_name: rdma_transport::Address =
        format!("tcp://localhost:{}", home.port()).parse().unwrap();
    let lookup = async move { by_name.lookup().await };
    let link = Session::connect(&unnamed("client"), lookup, Duration::from_secs(60))
        .await
        .unwrap();
    for (connector, address, part) in [
        (
            unnamed("colleague"),
            &home,
            "another subject or other names",
        ),
        (
            unnamed("client+renamed"),
            &home,
            "another subject or other names",
        ),
        (unnamed("client"), &elsewhere, "name \"localhost\""),
        (unnamed("client"), &plain, "does not use TLS"),
        (
            Connector::new(Config::new()),
            &plain,
            "between TLS and clear text",
        ),
    ] {
        let resumed = link.session().unwrap().resume(&connector, address);
        let resumed = tokio::time::timeout(Duration::from_secs(60), resumed).await;
        assert_says(&resumed.unwrap().unwrap_err(), part);
    }
}

/// The client nudges a server that it has not heard from, and each nudge takes one of its few credits.
#[tokio::test(start_paused = true)]
async fn a_handshake_ends_however_slow_its_packets_are() {
    for tenths in 1..30 {
        let (sim, config) = (
            Sim::new(),
            mutual(Config::new().handshake_timeout(Duration::from_secs(100))),
        );
        sim.faults(|faults| faults.delay = Some(tenths * Duration::from_millis(101)));
        let config = config.no_keepalive();
        let mut listener = Listener::bind(sim.address(), config.clone()).await.unwrap();
        let (client, server) = attempt(&mut listener, config).await;
        assert!(
            client.is_ok() && server.is_ok(),
            "{tenths}: {client:?}, {server:?}"
        );
    }
}
