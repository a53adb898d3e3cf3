use std::net::{IpAddr, SocketAddr};
use std::process::Command;
use std::time::Duration;

use rdma_core_rs::*;

pub(crate) type Link = Connection<Chunk, Chunk>;
pub(crate) type Queue = QueuePair<Chunk, Chunk>;

pub(crate) fn host() -> IpAddr {
    let host =
        std::env::var("RDMA_TEST_HOST").expect("set RDMA_TEST_HOST to an RDMA device's IP address");
    host.parse().expect("RDMA_TEST_HOST is not an IP address")
}

pub(crate) fn device() -> Device {
    let found = local_addresses()
        .unwrap()
        .into_iter()
        .find(|(ip, _)| *ip == host());
    found.expect("no device has the address RDMA_TEST_HOST").1
}

pub(crate) fn is_iwarp() -> bool {
    device().ports().unwrap()[0].fabric == Fabric::Iwarp
}

/// Runs a test with a time limit.
pub(crate) fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    runtime
        .block_on(async { tokio::time::timeout(Duration::from_secs(60), test).await })
        .expect("timed out");
}

/// Runs a command while the test's other futures carry on.
pub(crate) async fn command(line: &str) -> String {
    let (line, (sender, receiver)) = (line.to_owned(), tokio::sync::oneshot::channel());
    std::thread::spawn(move || {
        let mut words = line.split(' ');
        let output = Command::new(words.next().unwrap())
            .args(words)
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "{line}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        let _ = sender.send(String::from_utf8(output.stdout).unwrap());
    });
    receiver.await.expect("the command failed")
}

pub(crate) fn listen() -> Listener {
    Listener::bind(SocketAddr::new(host(), 0), &ListenOptions::new()).unwrap()
}

pub(crate) async fn route(to: impl Into<Address>) -> Route {
    Route::resolve(to, &ResolveOptions::new()).await.unwrap()
}

pub(crate) fn queue(device: &Device) -> Queue {
    Queue::new(&ProtectionDomain::new(device).unwrap(), &QueueConfig::new()).unwrap()
}

/// Connects two queue pairs, and returns the client's end and the server's.
pub(crate) async fn join(
    listener: &mut Listener,
    route: Route,
    client: Queue,
    server: Queue,
) -> (Link, Link) {
    let params = ConnectParams::new();
    let mut client = route.connect(client, &params, b"").await.unwrap();
    let mut server = listener
        .request()
        .await
        .unwrap()
        .accept(server, &params, b"")
        .unwrap();
    client.established().await.unwrap();
    server.established().await.unwrap();
    (client, server)
}

pub(crate) async fn pair(domain: &ProtectionDomain, config: &QueueConfig) -> (Link, Link) {
    let mut listener = listen();
    let route = route(listener.local_address()).await;
    let queue = || Queue::new(domain, config).unwrap();
    join(&mut listener, route, queue(), queue()).await
}

/// Waits for a successful receive, and returns its bytes.
pub(crate) async fn receive(link: &mut Link) -> Vec<u8> {
    match link.queue_pair().completion().await.unwrap() {
        Completion::Received(done) => {
            let len = done.result().unwrap();
            done.flat_map(|chunk| chunk.to_vec()).take(len).collect()
        }
        other => panic!("expected a receive, got {other:?}"),
    }
}

/// Checks that a message gets from `client` to `server`.
pub(crate) async fn ping(client: &mut Link, server: &mut Link) {
    let (region, mut chunks) = server.queue_pair().domain().allocate(1, 64).unwrap();
    server
        .queue_pair()
        .push_recv(0, [(chunks.remove(0), &region)])
        .unwrap();
    server.queue_pair().post().unwrap();
    client
        .queue_pair()
        .push_inline(0, b"ping", Signal::No)
        .unwrap();
    client.queue_pair().post().unwrap();
    assert_eq!(receive(server).await, b"ping");
}

#[track_caller]
pub(crate) fn assert_error<T>(result: Result<T>, text: &str) {
    let Err(error) = result else {
        panic!("expected an error with {text:?}")
    };
    assert!(error.to_string().contains(text), "{error}");
}
