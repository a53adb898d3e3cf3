//! Connected pairs, and traffic that checks itself.

use futures::{SinkExt, StreamExt, TryStreamExt};
use rdma_transport::{
    Address, Config, Connection, Connector, Error, Listener,
    link::Link,
    testing::{RawPeer, is_with_tls, pattern},
};

/// With mutual TLS, if the test is being run so.
pub(crate) fn as_run(config: Config) -> Config {
    #[cfg(feature = "tls")]
    if is_with_tls() {
        return crate::tls::mutual(config);
    }
    config
}

pub(crate) async fn listen(address: Address, config: Config) -> Listener {
    Listener::bind(address, as_run(config)).await.unwrap()
}

pub(crate) async fn try_connect(
    listener: &mut Listener,
    config: Config,
) -> Result<(Connection, Connection), Error> {
    let client = Connector::new(as_run(config)).connect(listener.local_address());
    tokio::try_join!(client, async { listener.accept().await.accept().await })
}

pub(crate) async fn connect(listener: &mut Listener, config: Config) -> (Connection, Connection) {
    let ends = try_connect(listener, config).await.unwrap();
    assert!(ends.0.peer().is_encrypted() || !is_with_tls());
    ends
}

/// A client and a server with the same settings.
pub(crate) async fn pair(address: Address, config: Config) -> (Connection, Connection) {
    connect(&mut listen(address, config.clone()).await, config).await
}

/// A raw client that may speak at once. siw overlooks a SEND that races the server's accept, and this
/// client has no ping to follow it with, so it lets the accept finish.
pub(crate) async fn raw_client(address: &Address, private_data: &[u8]) -> RawPeer {
    let peer = RawPeer::connect(address, private_data).await.unwrap();
    if std::env::var("RDMA_TEST_DRIVER").is_ok_and(|driver| driver == "siw") {
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    }
    peer
}

/// Sends a frame of each size, while checking that the peer's are the same.
pub(crate) async fn exchange(connection: &mut Connection, sizes: &[usize]) {
    let frames = || (0..).zip(sizes).map(|(seed, len)| pattern(seed, *len));
    let (mut sink, mut stream) = connection.split();
    let send = async {
        for frame in frames() {
            sink.feed(frame).await.unwrap();
        }
        sink.flush().await.unwrap();
    };
    let check = async {
        for frame in frames() {
            assert!(stream.try_next().await.unwrap().unwrap() == frame);
        }
    };
    tokio::join!(send, check);
}

pub(crate) async fn exchange_both_ways(ends: &mut (Connection, Connection), sizes: &[usize]) {
    tokio::join!(exchange(&mut ends.0, sizes), exchange(&mut ends.1, sizes));
}

#[track_caller]
pub(crate) fn assert_says(error: &Error, part: &str) {
    assert!(error.to_string().contains(part), "{error:?} lacks {part:?}");
}

/// A client and a server that the test drives.
pub(crate) async fn connect_links(listener: &mut Listener, config: Config) -> (Link, Link) {
    let client = Connector::new(as_run(config)).connect(listener.local_address());
    let server = async { listener.accept().await.accept().link().await };
    tokio::try_join!(client.link(), server).unwrap()
}

/// Commits full frames while there is room, posts them, and returns how many.
pub(crate) fn fill(link: &mut Link) -> usize {
    let mut count = 0;
    while let Some(len) = link.reserve_frame(usize::MAX).map(|space| space.len()) {
        link.commit_frame(len);
        count += 1;
    }
    link.flush();
    count
}
