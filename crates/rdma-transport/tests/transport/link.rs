//! A protocol of a test's own, on the public `Link`.

use std::{
    future::poll_fn,
    task::{Poll, ready},
};

use bytes::Bytes;
use rdma_transport::{
    Config, ErrorKind, Listener,
    link::{BulkEvent, Link},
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
async fn next_event(wanted: &mut Link, other: &mut Link) -> BulkEvent {
    poll_fn(|cx| {
        loop {
            for link in [&mut *wanted, other] {
                link.receive(cx);
                assert_eq!(link.next_frame().unwrap(), None);
                link.flush();
            }
            if let Some(event) = wanted.next_bulk_event() {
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

async fn a_transfer_after_a_cancelled_one_gets_its_own_bytes(fabric: Fabric) {
    const LEN: usize = 3 << 19;
    let (mut sender, mut receiver) = links(&fabric).await;
    for id in [1, 2] {
        let data = registered(&pattern(id, LEN)).freeze();
        sender.prepare_send(id, vec![data]).unwrap();
        let event = next_event(&mut sender, &mut receiver).await;
        let BulkEvent::SendPrepared { sizes, .. } = event else {
            panic!("{event:?}");
        };
        assert_eq!(sizes.is_empty(), matches!(fabric, Fabric::Tcp));
    }
    let mut buffers = [(); 2].map(|()| registered(&vec![0; LEN]));
    let returned = buffers[1].on_return();
    let [first, second] = buffers;
    receiver.receive_into(1, vec![LEN], vec![first]).unwrap();
    let mut second = Some(second);
    loop {
        match next_event(&mut receiver, &mut sender).await {
            BulkEvent::Posted { id, len, .. } => {
                sender.send_piece(id, len).unwrap();
                if let Some(second) = second.take() {
                    receiver.cancel_receive(1);
                    receiver.receive_into(2, vec![LEN], vec![second]).unwrap();
                }
            }
            BulkEvent::ReceiveCancelled { id: 1, .. } => sender.cancel_send(1),
            BulkEvent::Received { id: 2, .. } => break,
            BulkEvent::NotInPlace { id: 1, buffers, .. } if matches!(fabric, Fabric::Tcp) => {
                return assert_eq!(buffers[0].len(), LEN);
            }
            event => panic!("{event:?}"),
        }
    }
    assert!(returned.await[..] == pattern(2, LEN));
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
    const LEN: usize = 100_000;
    tokio::spawn(async move { drop(listener.accept().await) });
    let data = registered(&pattern(1, LEN)).freeze();
    sender.prepare_send(1, vec![data.clone()]).unwrap();
    next_event(&mut sender, &mut receiver).await;
    let writer = BufferPool::global().writer(2 * LEN).unwrap();
    receiver.receive_with(1, vec![LEN], writer).unwrap();
    loop {
        match next_event(&mut receiver, &mut sender).await {
            BulkEvent::Posted { id, len, .. } => sender.send_piece(id, len).unwrap(),
            BulkEvent::Received { buffer, .. } => return assert!(buffer.unwrap()[..] == data),
            event => panic!("{event:?}"),
        }
    }
}

#[tokio::test]
async fn a_writer_comes_back_with_what_was_received_and_no_more() {
    let mut listener = listen(Sim::new().address(), Config::new()).await;
    let (client, server) = connect_links(&mut listener, Config::new()).await;
    transfer_once(listener, client, server).await;
}

#[tokio::test(start_paused = true)]
async fn a_short_piece_is_never_made_up_for_by_the_next() {
    const LEN: usize = 100_000;
    for seed in 0..20 {
        let sim = Sim::new();
        let (mut sender, mut receiver) = links(&Fabric::Sim(sim.clone())).await;
        for id in [1, 2] {
            let data = registered(&pattern(id, LEN)).freeze();
            sender.prepare_send(id, vec![data]).unwrap();
            next_event(&mut sender, &mut receiver).await;
            let writer = BufferPool::global().writer(LEN).unwrap();
            receiver.receive_with(id, vec![LEN], writer).unwrap();
            next_event(&mut receiver, &mut sender).await;
        }
        // The two completions may then be polled apart.
        sim.faults(|faults| faults.shuffle = Some(fastrand::Rng::with_seed(seed)));
        sender.send_piece(1, 1).unwrap();
        sender.send_piece(2, LEN).unwrap();
        sender.flush();
        let error = poll_fn(|cx| {
            loop {
                receiver.receive(cx);
                let event = receiver.next_bulk_event();
                assert!(event.is_none(), "{event:?}");
                match receiver.next_frame() {
                    Err(error) => return Poll::Ready(error),
                    Ok(_) => ready!(receiver.poll_wait(cx)),
                }
            }
        });
        assert_says(&error.await, "a piece of 1 B where 100000 B were asked for");
    }
}

#[tokio::test]
async fn misuse_gets_a_named_error() {
    let (mut link, _peer) = links(&Fabric::Sim(Sim::new())).await;
    let buffer = || vec![registered(&[0; 10])];
    link.prepare_send(1, vec![Bytes::from("x")]).unwrap();
    link.receive_into(1, vec![10], buffer()).unwrap();
    let refusals = [
        (link.prepare_send(1, vec![Bytes::from("x")]), "already"),
        (link.prepare_send(2, vec![Bytes::new()]), "empty"),
        (link.send_piece(1, usize::MAX), "does not have"),
        (link.send_piece(u64::MAX, 1), "does not have"),
        (link.receive_into(1, vec![10], buffer()), "already"),
        (link.receive_into(2, Vec::new(), buffer()), "no segment"),
        (
            link.receive_into(2, vec![usize::MAX; 2], buffer()),
            "does not fit",
        ),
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
