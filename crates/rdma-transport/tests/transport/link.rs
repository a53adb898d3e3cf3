//! A protocol of a test's own, on the public `Link`.

use std::{
    future::poll_fn,
    task::{Poll, ready},
};

use bytes::Bytes;
use rdma_transport::{
    Config, ErrorKind, Listener,
    link::{Accept, Link, Offer, TransferEvent},
    memory::{Buffer, BufferPool},
    on_every_fabric,
    testing::{Fabric, Sim, pattern},
};

use crate::support::{assert_says, connect, connect_links, exchange_both_ways, listen};

on_every_fabric!(
    a_transfer_after_a_cancelled_one_gets_its_own_bytes,
    a_frame_that_is_not_written_holds_nothing_of_another_connection
);

async fn links(fabric: &Fabric) -> (Link, Link) {
    let mut listener = listen(fabric.address(), Config::new()).await;
    let (client, server) = connect_links(&mut listener, Config::new()).await;
    // The second queue pair needs the listener.
    tokio::spawn(async move { drop(listener.accept().await) });
    (client, server)
}

/// Drives both links until `wanted` has an event.
async fn next_event(wanted: &mut Link, other: &mut Link) -> TransferEvent {
    poll_fn(|cx| {
        loop {
            for link in [&mut *wanted, other] {
                link.receive(cx);
                assert_eq!(link.next_frame().unwrap(), None);
                link.flush();
            }
            if let Some(event) = wanted.next_transfer_event() {
                return Poll::Ready(event);
            }
            if other.poll_wait(cx).is_pending() {
                ready!(wanted.poll_wait(cx));
            }
        }
    })
    .await
}

fn registered(data: &[u8]) -> Buffer {
    let mut buffer = BufferPool::global().get(data.len()).unwrap();
    buffer.copy_from_slice(data);
    buffer
}

async fn offer(sender: &mut Link, receiver: &mut Link, id: u32, len: usize) -> Offer {
    let data = registered(&pattern(id.into(), len));
    sender.prepare(id, data.into(), None).unwrap();
    match next_event(sender, receiver).await {
        TransferEvent::Prepared { offer, .. } => offer,
        event => panic!("{event:?}"),
    }
}

/// Receives into a writer with room to spare.
async fn receive(receiver: &mut Link, sender: &mut Link, offer: Offer) {
    let writer = BufferPool::global().writer(2 * offer.size()).unwrap();
    receiver
        .accept(offer, writer.into(), Accept::Anyhow)
        .unwrap();
    loop {
        match next_event(receiver, sender).await {
            TransferEvent::ReceiveCopied { .. } => {}
            TransferEvent::Received { id, outcome, .. } if id == offer.id() => {
                let buffer = Buffer::try_from(outcome.unwrap()).unwrap();
                return assert!(buffer[..] == pattern(id.into(), offer.size()));
            }
            event => panic!("{event:?}"),
        }
    }
}

async fn a_transfer_after_a_cancelled_one_gets_its_own_bytes(fabric: Fabric) {
    const LEN: usize = 3 << 19;
    let (mut sender, mut receiver) = links(&fabric).await;
    let mut offers = Vec::new();
    for id in 1..=3 {
        offers.push(offer(&mut sender, &mut receiver, id, LEN).await);
    }
    receive(&mut receiver, &mut sender, offers[0]).await;
    let mut buffer = registered(&vec![0; LEN]);
    let returned = buffer.on_return();
    receiver
        .accept(offers[1], vec![buffer].into(), Accept::Anyhow)
        .unwrap();
    receiver.flush();
    receiver.decline(2);
    receive(&mut receiver, &mut sender, offers[2]).await;
    returned.await;
}

async fn a_frame_that_is_not_written_holds_nothing_of_another_connection(fabric: Fabric) {
    let mut listener = listen(fabric.address(), Config::new()).await;
    let mut other = connect(&mut listener, Config::new()).await;
    let (mut careless, _peer) = connect_links(&mut listener, Config::new()).await;
    for min in [10, 4000] {
        exchange_both_ways(&mut other, &[8000; 50]).await;
        let space = careless.reserve_frame(min).unwrap();
        assert!(space.iter().all(|byte| *byte == 0));
        space[..min].fill(1);
        assert!(careless.reserve_frame(min).unwrap()[..min] == vec![1; min]);
        careless.commit_frame(min);
        careless.flush();
    }
}

/// Moves one transfer, which opens the second queue pair.
pub(crate) async fn transfer_once(mut listener: Listener, mut sender: Link, mut receiver: Link) {
    tokio::spawn(async move { drop(listener.accept().await) });
    let offer = offer(&mut sender, &mut receiver, 1, 100_000).await;
    receive(&mut receiver, &mut sender, offer).await;
    assert_eq!(receiver.counters().snapshot().direct_bytes, 100_000);
}

#[tokio::test]
async fn a_writer_comes_back_with_what_was_received_and_no_more() {
    let mut listener = listen(Sim::new().address(), Config::new()).await;
    let (client, server) = connect_links(&mut listener, Config::new()).await;
    transfer_once(listener, client, server).await;
}

#[tokio::test]
async fn misuse_gets_a_named_error() {
    let (mut link, mut peer) = links(&Fabric::Sim(Sim::new())).await;
    let first = offer(&mut peer, &mut link, 1, 10).await;
    let second = offer(&mut peer, &mut link, 2, 11).await;
    let target = || vec![registered(&[0; 10])].into();
    link.accept(first, target(), Accept::Anyhow).unwrap();
    let refusals = [
        (peer.prepare(1, Bytes::from("x").into(), None), "already"),
        (link.accept(first, target(), Accept::Anyhow), "already"),
        (
            link.accept(second, target(), Accept::Anyhow),
            "does not fit",
        ),
        (link.accept_expected(second), "not posted for it"),
    ];
    for (outcome, part) in refusals {
        assert_says(&outcome.unwrap_err(), part);
    }
    let largest = link.max_frame_size();
    assert_eq!(link.reserve_frame(usize::MAX).unwrap().len(), largest);
    link.commit_frame(usize::MAX);
    assert_eq!(
        link.next_frame().unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
}

#[tokio::test]
async fn a_frames_owner_may_panic_or_use_its_connection_when_it_is_dropped() {
    use futures::{FutureExt, SinkExt, TryStreamExt};
    use std::sync::{Arc, Mutex};

    struct Owner(Arc<Mutex<rdma_transport::Connection>>);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            b"first"
        }
    }
    impl Drop for Owner {
        fn drop(&mut self) {
            let _ = self.0.lock().unwrap().feed("second".into()).now_or_never();
            std::panic::resume_unwind(Box::new("a test"));
        }
    }
    let (client, mut server) = crate::support::pair(Sim::new().address(), Config::new()).await;
    let client = Arc::new(Mutex::new(client));
    let first = Bytes::from_owner(Owner(client.clone()));
    client.lock().unwrap().start_send_unpin(first).unwrap();
    for expected in ["first", "second"] {
        assert_eq!(server.try_next().await.unwrap().unwrap(), expected);
    }
}
