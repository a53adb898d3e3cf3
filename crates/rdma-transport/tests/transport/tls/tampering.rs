//! A relay on `tcp://` that changes the packets between two ends.

use std::time::Duration;

use bytes::Bytes;
use futures::{SinkExt, TryStreamExt};
use rdma_transport::{
    Config, Connection, Connector, Error, ErrorKind,
    testing::{Fabric, pattern},
};
use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
};

use super::mutual;
use crate::support::{assert_says, listen};

type Packets = Vec<Vec<u8>>;

/// The frames that the tests send, of which no two fit one packet.
const FRAME: usize = 3000;
const SLOT: usize = 4096;

async fn pass(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    mut change: impl FnMut(Vec<u8>) -> Packets,
) -> io::Result<()> {
    loop {
        let mut packet = vec![0; from.read_u32_le().await? as usize];
        from.read_exact(&mut packet).await?;
        for packet in change(packet) {
            to.write_all(&[&(packet.len() as u32).to_le_bytes(), &packet[..]].concat())
                .await?;
        }
    }
}

/// Each end's packets, its private data first, go through a function.
async fn connect_through(
    from_client: impl FnMut(Vec<u8>) -> Packets + Send + 'static,
    from_server: impl FnMut(Vec<u8>) -> Packets + Send + 'static,
) -> Result<(Connection, Connection), Error> {
    let config = mutual(Config::new());
    let mut listener = listen(Fabric::Tcp.address(), config.clone()).await;
    let (relay, port) = (
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
        listener.local_address().port(),
    );
    let client = Connector::new(config.slot_size(SLOT))
        .connect(format!("tcp://{}", relay.local_addr().unwrap()));
    tokio::spawn(async move {
        let (client, server) = (
            relay.accept().await?.0,
            TcpStream::connect(("127.0.0.1", port)).await?,
        );
        let (client, server) = (client.into_split(), server.into_split());
        let both = tokio::join!(
            pass(client.0, server.1, from_client),
            pass(server.0, client.1, from_server)
        );
        both.0.and(both.1)
    });
    tokio::try_join!(client, async { listener.accept().await.accept().await })
}

fn unchanged(packet: Vec<u8>) -> Packets {
    vec![packet]
}

fn frames() -> Vec<Bytes> {
    (0..40).map(|seed| pattern(seed, FRAME)).collect()
}

/// Replaces the client's 30th and 31st full packets, by when it has credits for several.
async fn tamper(
    change: impl Fn(Vec<u8>, Vec<u8>) -> Packets + Send + 'static,
) -> (usize, Result<(), Error>) {
    let (mut count, mut held) = (0, None);
    let from_client = move |packet: Vec<u8>| {
        count += usize::from(packet.len() > FRAME);
        match held.take() {
            Some(first) => change(first, packet),
            None if count == 30 && packet.len() > FRAME => {
                held = Some(packet);
                Vec::new()
            }
            None => vec![packet],
        }
    };
    let (mut client, mut server) = connect_through(from_client, unchanged).await.unwrap();
    tokio::spawn(async move {
        for frame in frames() {
            client.send(frame).await?;
        }
        client.close().await
    });
    let read = async {
        for (count, expected) in frames().into_iter().enumerate() {
            match server.try_next().await {
                Ok(frame) => assert!(frame == Some(expected), "frame {count} is wrong"),
                Err(error) => return (count, Err(error)),
            }
        }
        (frames().len(), Ok(()))
    };
    tokio::time::timeout(Duration::from_secs(60), read)
        .await
        .unwrap()
}

#[tokio::test]
async fn altered_repeated_dropped_and_regrouped_packets_end_the_connection() {
    assert!(matches!(tamper(|a, b| vec![a, b]).await, (40, Ok(()))));
    type Change = fn(Vec<u8>, Vec<u8>) -> Packets;
    let changes: [(&str, usize, Change); 10] = [
        ("repeated", 30, |a, b| vec![a.clone(), a, b]),
        ("dropped", 29, |_, b| vec![b]),
        ("swapped", 29, |a, b| vec![b, a]),
        ("joined", 29, |a, b| vec![[a, b].concat()]),
        ("split", 29, |a, b| {
            vec![a[..100].into(), a[100..].into(), b]
        }),
        ("cut", 29, |a, b| vec![a[..a.len() - 1].into(), b]),
        ("empty", 29, |a, b| vec![Vec::new(), a, b]),
        ("a CLOSE in the clear", 29, |a, b| {
            vec![vec![0, 0, 2, 0], a, b]
        }),
        ("a frame in the clear", 29, |a, b| {
            vec![vec![0, 0, 0, 0, 1, 0, 0, 0, 7], a, b]
        }),
        ("an alert in the clear", 29, |a, b| {
            vec![vec![21, 3, 3, 0, 2, 1, 0], a, b]
        }),
    ];
    for (what, delivered, change) in changes {
        let (count, outcome) = tamper(change).await;
        assert_eq!(
            (count, outcome.map_err(|it| it.kind())),
            (delivered, Err(ErrorKind::Tls)),
            "{what}"
        );
    }
    // The record's type and length, the packet's credits and flags, a frame, and the tag.
    for at in [0, 4, 5, 7, 9, 1000, FRAME + 20] {
        let (count, outcome) = tamper(move |mut a, b| {
            a[at] ^= 2;
            vec![a, b]
        })
        .await;
        assert_eq!(count, 29, "byte {at}");
        assert_says(&outcome.unwrap_err(), "a packet is not authentic");
    }
}

/// Changes the first packet for which `is_it` holds.
fn once(
    is_it: fn(&[u8]) -> bool,
    change: fn(Vec<u8>) -> Vec<u8>,
) -> impl FnMut(Vec<u8>) -> Packets {
    let mut is_done = false;
    move |packet| match is_it(&packet) && !std::mem::replace(&mut is_done, true) {
        true => vec![change(packet)],
        false => vec![packet],
    }
}

#[tokio::test]
async fn a_tampered_handshake_gives_no_connection() {
    // The private data follows the verdict's byte.
    let without_tls = || {
        once(
            |_| true,
            |mut data| {
                data[1 + 16] = 0;
                data
            },
        )
    };
    let error = connect_through(without_tls(), unchanged).await.unwrap_err();
    assert_says(&error, "it requires TLS");
    let error = connect_through(unchanged, without_tls()).await.unwrap_err();
    assert_says(&error, "does not use TLS");

    // A greeting of the relay's own, behind the server's last frame in the clear.
    let is_last = |packet: &[u8]| packet[4..] == [0, 0, 0, 13];
    let forged = once(is_last, |packet| {
        [&packet[..], &[20, 0, 0, 2], &[0; 20]].concat()
    });
    let error = connect_through(unchanged, forged).await.unwrap_err();
    assert_says(&error, "clear text follows its TLS handshake");
}
