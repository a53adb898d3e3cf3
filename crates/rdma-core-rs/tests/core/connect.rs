//! Handshakes, and the ways they fail.

use std::net::{Ipv6Addr, SocketAddr, TcpListener};
use std::time::Duration;

use rdma_core_rs::*;
use tokio::time::timeout;

use crate::support::*;

async fn dial(to: impl Into<Address>, private_data: &[u8]) -> Result<Link> {
    let route = route(to).await;
    let queue = queue(route.device());
    route
        .connect(queue, &ConnectParams::new(), private_data)
        .await
}

async fn failure(link: Result<Link>) -> Failure {
    match async { link?.established().await }.await {
        Err(Error::Connection(failure)) => failure,
        other => panic!("expected a failure, got {other:?}"),
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn private_data_travels_and_sends_wait_for_the_handshake() {
    run(async {
        let mut listener = listen();
        let mut client = dial(listener.local_address(), &[7; 56]).await.unwrap();
        let request = listener.request().await.unwrap();
        assert_eq!(request.private_data(), [7; 56]);
        assert_eq!(request.local_address(), client.peer_address());
        let mut server = request
            .accept(queue(&device()), &ConnectParams::new(), &[9; 196])
            .unwrap();
        for link in [&mut client, &mut server] {
            assert!(matches!(
                link.queue_pair().push_inline(0, b"early", Signal::Yes),
                Err(Error::NotEstablished)
            ));
        }
        assert_eq!(client.established().await.unwrap(), [9; 196]);
        server.established().await.unwrap();
        ping(&mut client, &mut server).await;
    });
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_message_ahead_of_the_event_is_kept() {
    run(async {
        let mut listener = listen();
        let mut client = dial(listener.local_address(), b"").await.unwrap();
        let mut queue = queue(&device());
        let (region, mut chunks) = queue.domain().allocate(1, 64).unwrap();
        queue.push_recv(0, [(chunks.remove(0), &region)]).unwrap();
        let mut server = listener
            .request()
            .await
            .unwrap()
            .accept(queue, &ConnectParams::new(), b"")
            .unwrap();
        client.established().await.unwrap();
        client
            .queue_pair()
            .push_inline(0, b"first", Signal::No)
            .unwrap();
        client.queue_pair().post().unwrap();
        assert_eq!(receive(&mut server).await, b"first");
        assert_eq!(server.notify_established(), !is_iwarp());
        server.established().await.unwrap();
    });
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn refusals_are_told_apart() {
    run(async {
        let mut listener = listen();
        let address = listener.local_address();

        let client = dial(address, b"").await;
        listener.request().await.unwrap().reject(b"busy").unwrap();
        let rejected = failure(client).await;
        assert_eq!(
            (rejected.cause(), &rejected.private_data()[..4]),
            (Cause::Refused, &b"busy"[..])
        );

        let client = dial(address, b"").await;
        drop(listener.request().await.unwrap());
        assert_eq!(failure(client).await.cause(), Cause::Refused);

        drop(listener);
        assert_eq!(
            failure(dial(address, b"").await).await.cause(),
            Cause::NothingListening
        );
    });
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn bad_addresses_and_parameters_are_explained() {
    run(async {
        let (listener, options) = (listen(), ListenOptions::new());
        let address = listener.local_address();
        assert_error(Listener::bind(address, &options), "already in use");
        let wildcard = SocketAddr::from(([0; 4], address.port()));
        for reuse in [false, true] {
            assert_error(
                Listener::bind(wildcard, &options.clone().reuse_address(reuse)),
                "already in use",
            );
        }
        let foreign = SocketAddr::from(([198, 51, 100, 1], 7471));
        assert_error(
            Listener::bind(foreign, &options),
            "not an address of an RDMA device",
        );

        let gid = IbAddress::new("fe80::1".parse().unwrap(), 7471);
        assert_error(Listener::bind(gid, &options), "native InfiniBand");
        assert_error(
            Route::resolve(gid, &ResolveOptions::new()).await,
            "native InfiniBand",
        );

        let mixed = ResolveOptions::new().source(SocketAddr::from((Ipv6Addr::LOCALHOST, 0)));
        assert_error(
            Route::resolve(address, &mixed).await,
            "different address families",
        );
        assert_error(dial(address, &[0; 256]).await, "private data is 256");
        let greedy = ConnectParams::new().max_reads(255);
        assert_error(
            route(address)
                .await
                .connect(queue(&device()), &greedy, b"")
                .await,
            "max_reads is 255",
        );

        drop(listener);
        assert_eq!(
            Listener::bind(address, &options).unwrap().local_address(),
            address
        );
    });
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn ipv6_with_every_option() {
    run(async {
        let device = device();
        let ip = std::env::var("RDMA_TEST_HOST6")
            .expect("set RDMA_TEST_HOST6 to an RDMA device's IPv6 address");
        let ip = ip.parse().unwrap();
        assert!(local_addresses().unwrap().contains(&(ip, device.clone())));
        let ack = AckTimeout::new(16).unwrap();
        let options = ListenOptions::new()
            .ipv6_only(true)
            .tos(0x68)
            .ack_timeout(ack)
            .backlog(8);
        let mut listener =
            Listener::bind(SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)), &options).unwrap();
        assert_eq!(listener.device(), None);

        let source = SocketAddr::new(ip, 20_471);
        let options = ResolveOptions::new()
            .source(source)
            .tos(0x68)
            .ack_timeout(ack);
        let to = SocketAddr::new(ip, listener.local_address().port());
        let route = Route::resolve(to, &options).await.unwrap();
        let (mut client, mut server) =
            join(&mut listener, route, queue(&device), queue(&device)).await;
        assert_eq!(server.peer_address(), source.into());
        ping(&mut client, &mut server).await;
    });
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn ending_a_connection_tells_the_peer_and_flushes_its_receives() {
    run(async {
        let domain = ProtectionDomain::new(&device()).unwrap();
        for by_drop in [false, true] {
            let (mut client, mut server) = pair(&domain, &QueueConfig::new()).await;
            let (region, mut chunks) = domain.allocate(1, 64).unwrap();
            server
                .queue_pair()
                .push_recv(5, [(chunks.remove(0), &region)])
                .unwrap();
            server.queue_pair().post().unwrap();
            if by_drop {
                drop(client)
            } else {
                client.disconnect()
            }

            assert_eq!(server.event().await.unwrap(), Event::Disconnected);
            let Completion::Received(done) = server.queue_pair().completion().await.unwrap() else {
                panic!()
            };
            assert!(done.result().unwrap_err().is_flushed());
            assert_eq!((done.id(), done.count()), (5, 1));
            assert!(matches!(
                server.queue_pair().push_inline(0, b"late", Signal::Yes),
                Err(Error::Closed)
            ));
        }
    });
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn abandoned_attempts_hold_up_nothing() {
    run(async {
        // On iWARP this takes the TCP connection and never answers, so destroys wait for seconds.
        let silent = TcpListener::bind((host(), 0)).unwrap();
        for _ in 0..12 {
            drop(dial(silent.local_addr().unwrap(), b"").await.unwrap());
        }
        let domain = ProtectionDomain::new(&device()).unwrap();
        let others = async {
            let (mut client, mut server) = pair(&domain, &QueueConfig::new()).await;
            ping(&mut client, &mut server).await;
            client.close().await;
        };
        timeout(Duration::from_secs(5), others)
            .await
            .expect("starved by abandoned attempts");
    });
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_disconnect_during_the_handshake_flushes_the_receives() {
    run(async {
        let (mut listener, params) = (listen(), ConnectParams::new());
        let route = route(listener.local_address()).await;
        let mut own = queue(route.device());
        let (region, mut chunks) = own.domain().allocate(1, 64).unwrap();
        own.push_recv(0, [(chunks.remove(0), &region)]).unwrap();
        let mut client = route.connect(own, &params, b"").await.unwrap();
        client.disconnect();
        let request = listener.request().await.unwrap();
        let _server = request.accept(queue(&device()), &params, b"");

        let flush = std::future::poll_fn(|cx| {
            while client.poll_event(cx).is_ready() {}
            client.queue_pair().poll_ready(cx)
        });
        flush.await.unwrap();
        let Some(Completion::Received(done)) = client.queue_pair().poll().unwrap() else {
            panic!("only a receive was posted");
        };
        assert!(done.result().unwrap_err().is_flushed());
    });
}
