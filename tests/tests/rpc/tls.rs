//! Channels and servers with TLS: bulk data, fallbacks, resumption and refusals.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::future::join_all;
use rdma_rpc::{
    Body, Channel, Code, ErrorKind, Request, Response, Scheme, Server, Status,
    channel::{ChannelBuilder, ChannelState, Endpoints},
    raw,
    tls::{
        ClientTlsConfig, ServerTlsConfig,
        rustls::{
            self,
            pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
            sign::CertifiedKey,
        },
    },
};
use rdma_rpc_test_certificates::read;
use rdma_rpc_tests::{
    Client, Probe, Rig, assert_fails, echoed, order,
    pb::{Order, probe_server::ProbeServer},
    settle, tls,
};
use rdma_transport::{
    on_every_fabric,
    testing::{Fabric, Incident, Side, Sim, eventually, pattern},
};
use tower::util::MapRequestLayer;

on_every_fabric!(conformance_of_bulk_data_with_tls);

fn server() -> Server {
    Server::builder().tls_config(tls::server("server")).unwrap()
}

fn builder(rig: &Rig, name: &str) -> ChannelBuilder {
    rig.builder().tls_config(tls::client(name)).unwrap()
}

async fn attachment_is_echoed(client: &Client, id: u64, len: usize) {
    let request = Request::new(order(id, 10)).with_attachment(pattern(id, len));
    let attachment = client
        .run(request)
        .await
        .unwrap()
        .take_attachment()
        .unwrap();
    assert!(
        attachment.receive().await.unwrap()[..] == pattern(id, len),
        "{len} B"
    );
}

async fn conformance_of_bulk_data_with_tls(fabric: Fabric) {
    let rig = Rig::start_with(&fabric.address(), server()).await;
    let channel = builder(&rig, "client").lazy();
    let client = Client::new(channel.clone());
    let sizes = [1, 16_384, 16_385, 70_000, (1 << 20) + 1];
    join_all((1..).zip(sizes).map(async |(id, len)| {
        tokio::join!(
            attachment_is_echoed(&client, id, len),
            echoed(&client, id, len)
        )
    }))
    .await;
    rig.assert_idle(&channel).await;
    for stats in [channel.stats(), rig.handle.stats()] {
        assert!(
            stats.transport.direct_bytes == 0 && stats.copies.no_queue_pair > 0,
            "{stats:?}"
        );
    }

    let strict = Client::new(builder(&rig, "client").require_zero_copy().lazy());
    let request = Request::new(order(9, 0)).with_attachment(pattern(9, 70_000));
    assert_fails(
        strict.run(request).await,
        Code::FailedPrecondition,
        "without TLS",
    );
}

#[tokio::test]
async fn layers_and_handlers_see_the_callers_certificate() {
    fn names<T>(request: &Request<T>, name: &str) -> bool {
        let certs = request.peer_certs().unwrap();
        certs[0]
            .windows(name.len())
            .any(|part| part == name.as_bytes())
    }
    let note = MapRequestLayer::new(|mut request: Request<Body>| {
        let is_colleague = names(&request, "colleague");
        request.extensions_mut().insert(is_colleague);
        request
    });
    let tell = tower::service_fn(async |request: Request<Bytes>| {
        let seen = (
            request.extensions().get::<bool>(),
            names(&request, "colleague"),
        );
        Ok::<_, Status>(Response::new(Bytes::from(format!("{seen:?}"))))
    });
    let server = server().layer(note).fallback_service(raw::Unary::new(tell));
    let rig = Rig::serve(
        server.bind(Sim::new().address()).await.unwrap(),
        &Probe::default(),
    );
    for (name, seen) in [
        ("client", "(Some(false), false)"),
        ("colleague", "(Some(true), true)"),
    ] {
        let client = raw::Client::new(builder(&rig, name).lazy());
        assert_eq!(
            client
                .unary("/a/B", Bytes::new())
                .await
                .unwrap()
                .into_inner(),
            seen
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_channel_says_why_at_once_and_tries_again_slowly() {
    for (server, name, part) in [
        (server(), Some("stranger"), "unknown authority"),
        (server(), Some("expired"), "has expired"),
        (server(), None, "it requires TLS"),
        (Server::builder(), Some("client"), "does not use TLS"),
    ] {
        let sim = Sim::new();
        let rig = Rig::start_with(&sim.address(), server).await;
        let builder = name.map_or(rig.builder(), |name| builder(&rig, name));
        let (client, began) = (Client::new(builder.lazy()), tokio::time::Instant::now());
        let status = assert_fails(client.run(order(1, 0)).await, Code::Unavailable, part);
        assert!(!status.may_have_run() && began.elapsed() < Duration::from_secs(1));
        tokio::time::sleep(Duration::from_secs(20)).await;
        assert!(
            (2..=6).contains(&sim.attempts()),
            "{} attempts",
            sim.attempts()
        );
        assert_eq!(rig.record.runs(1), 0);
    }
}

#[tokio::test]
async fn a_resolver_cannot_choose_the_name_that_is_verified() {
    let rig = Rig::start_with(&Fabric::Tcp.address(), server()).await;
    let servers = || Endpoints::new([format!("tcp://localhost:{}", rig.address.port())]).unwrap();
    let connect = |builder: ChannelBuilder| {
        builder
            .tls_config(tls::unnamed("client"))
            .unwrap()
            .connect()
    };
    connect(Channel::balance(servers())).await.unwrap();
    let named = |target| Channel::builder(target).resolver(servers());
    connect(named("tcp://server.test:1")).await.unwrap();
    for builder in [
        named("tcp://bank.test:1"),
        named("tcp://bank.test:1").balance(),
    ] {
        let error = connect(builder).await.unwrap_err();
        assert!(error.to_string().contains(r#"name "bank.test""#), "{error}");
    }
}

#[tokio::test]
async fn a_fallback_in_the_clear_is_not_used() {
    let plain = Rig::start(&Fabric::Tcp.address()).await;
    let builder = Channel::builder(Sim::new().address()).fallback(&plain.address);
    let builder = builder.tls_config(tls::client("client")).unwrap();
    assert_ne!(
        builder.connect().await.unwrap_err().kind(),
        ErrorKind::Closed
    );
    eventually("it was tried", || {
        plain.handle.stats().connections_failed > 0
    })
    .await;
    assert_eq!(plain.handle.stats().connections_made, 0);
}

#[tokio::test]
async fn a_session_carries_its_calls_to_the_fallback_and_back() {
    let (sim, probe) = (Sim::new(), Probe::default());
    let server = server().add_service(ProbeServer::new(probe.clone()));
    let server = server
        .bind_all([sim.address(), Fabric::Tcp.address()])
        .await
        .unwrap();
    let fallback = server.local_addresses()[1].clone();
    let rig = Rig::serve(server, &probe);
    let builder = builder(&rig, "client")
        .fallback(fallback)
        .resume(Duration::from_secs(60));
    let channel = builder.connect().await.unwrap();
    let client = Client::new(channel.clone());
    let is_on = |scheme| {
        let is_there = move |state: &ChannelState| matches!(state, ChannelState::Ready(peer) if peer.address().scheme() == scheme && peer.is_encrypted());
        let channel = &channel;
        eventually("the session has moved", move || is_there(&channel.state()))
    };
    let slow = Order {
        delay_ms: 300,
        ..order(1, 100_000)
    };
    let faults = async {
        settle().await;
        sim.unplug();
        sim.inflict(Side::Active, Incident::Disconnected);
        is_on(Scheme::Tcp).await;
        attachment_is_echoed(&client, 3, 300_000).await;
        sim.plug_in();
        is_on(Scheme::Mem).await;
    };
    let (reply, ..) = tokio::join!(
        client.run(slow.clone()),
        attachment_is_echoed(&client, 2, 8 << 20),
        faults
    );
    assert!(reply.unwrap().into_inner() == slow);
    echoed(&client, 4, 20_000).await;
    assert_eq!([1, 2, 3].map(|id| rig.record.runs(id)), [1; 3]);
    assert_eq!(rig.handle.stats().connections_made, 1);
}

#[tokio::test(start_paused = true)]
async fn a_path_that_loses_large_packets_is_named_as_such() {
    for side in [Side::Active, Side::Passive] {
        let sim = Sim::new();
        let chained = Server::builder()
            .tls_config(tls::server("chained"))
            .unwrap();
        let rig = Rig::start_with(&sim.address(), chained).await;
        sim.faults(|faults| faults.mtu = Some((side, 1024)));
        let builder = builder(&rig, "client").fallback(Sim::new().address());
        let error = builder.connect().await.unwrap_err();
        assert!(error.to_string().contains("MTU"), "{error}");
    }
}

/// Gives its keys in turn, and then the last for good. Each use takes `delay`, as with a key service.
#[derive(Debug)]
struct Keys {
    keys: Vec<Arc<CertifiedKey>>,
    uses: AtomicUsize,
    delay: Duration,
}

impl Keys {
    fn new(names: &[&str], delay: Duration) -> Arc<Self> {
        let key = |name| {
            let chain = CertificateDer::from_pem_slice(&read(&format!("{name}.pem"))).unwrap();
            let key = PrivateKeyDer::from_pem_slice(&read(&format!("{name}.key"))).unwrap();
            Arc::new(CertifiedKey::from_der(vec![chain], key, &provider()).unwrap())
        };
        let (keys, uses) = (names.iter().map(key).collect(), AtomicUsize::new(0));
        Arc::new(Self { keys, uses, delay })
    }

    fn next(&self) -> Option<Arc<CertifiedKey>> {
        std::thread::sleep(self.delay);
        self.keys
            .get(self.uses.fetch_add(1, SeqCst))
            .or(self.keys.last())
            .cloned()
    }
}

impl rustls::client::ResolvesClientCert for Keys {
    fn resolve(&self, _: &[&[u8]], _: &[rustls::SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.next()
    }

    fn has_certs(&self) -> bool {
        true
    }
}

impl rustls::server::ResolvesServerCert for Keys {
    fn resolve(&self, _: rustls::server::ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.next()
    }
}

#[expect(deprecated, reason = "it is the provider that the library uses")]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

#[tokio::test(start_paused = true)]
async fn a_renewed_certificate_resumes_its_session_and_no_other_does() {
    for (second, resumes) in [
        ("client+renewed", true),
        ("client+renamed", false),
        ("colleague", false),
        ("stranger", false),
    ] {
        let sim = Sim::new();
        let rig = Rig::start_with(&sim.address(), server()).await;
        let mut roots = rustls::RootCertStore::empty();
        roots
            .add(CertificateDer::from_pem_slice(&read("ca.pem")).unwrap())
            .unwrap();
        let config = rustls::ClientConfig::builder_with_provider(provider());
        let config = config
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots);
        let config =
            config.with_client_cert_resolver(Keys::new(&["client", second], Duration::ZERO));
        let config = ClientTlsConfig::from_rustls(config).domain_name("server.test");
        let builder = rig
            .builder()
            .tls_config(config)
            .unwrap()
            .resume(Duration::from_secs(60));
        let client = Client::new(builder.connect().await.unwrap());
        let (reply, ()) = tokio::join!(
            client.run(Order {
                delay_ms: 100,
                ..order(1, 0)
            }),
            async {
                settle().await;
                sim.inflict(Side::Active, Incident::Disconnected);
            }
        );
        assert_eq!(reply.is_ok(), resumes, "{second}: {reply:?}");
    }
}

/// The handshakes together take four times as long as one may wait.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_storm_of_handshakes_does_not_collapse() {
    let keys = Keys::new(&["server"], Duration::from_millis(50));
    let config = rustls::ServerConfig::builder_with_provider(provider());
    let config = config
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let config = ServerTlsConfig::from_rustls(config.with_cert_resolver(keys.clone()));
    let patience = Duration::from_millis(500);
    let server = Server::builder()
        .handshake_timeout(patience)
        .tls_config(config)
        .unwrap();
    let rig = Rig::start_with(&Fabric::Tcp.address(), server).await;
    let count = 40 * (std::thread::available_parallelism().unwrap().get() / 2).clamp(2, 8);
    let builder = builder(&rig, "client")
        .handshake_timeout(patience)
        .backoff(patience / 25, patience / 25);
    let channel = builder.connections(count).lazy();
    channel.wait_for(|_| true).await;
    eventually("all are connected", || {
        channel.stats().connections.len() == count
    })
    .await;
    let uses = keys.uses.load(SeqCst);
    assert!(
        uses < 2 * count,
        "{uses} uses of the key for {count} connections"
    );
}
