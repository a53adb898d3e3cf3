//! SEND, receive, READ and WRITE, and who owns the buffers meanwhile.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rdma_core_rs::*;

use crate::support::*;

async fn setup(config: &QueueConfig) -> (Link, Link, MemoryRegion, Vec<Chunk>) {
    let domain = ProtectionDomain::new(&device()).unwrap();
    let (client, server) = pair(&domain, config).await;
    let (region, mut chunks) = domain.allocate(16, 4096).unwrap();
    chunks
        .iter_mut()
        .zip(0..)
        .for_each(|(chunk, mark)| chunk.fill(mark));
    (client, server, region, chunks)
}

fn take<'a>(
    chunks: &mut Vec<Chunk>,
    count: usize,
    region: &'a MemoryRegion,
) -> Vec<(Chunk, &'a MemoryRegion)> {
    chunks.drain(..count).map(|chunk| (chunk, region)).collect()
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn gather_scatter_and_inline_in_one_batch() {
    run(async {
        let config = QueueConfig::new()
            .send_segments(3)
            .recv_segments(2)
            .inline(1024);
        let (mut client, mut server, region, mut chunks) = setup(&config).await;
        let sender = client.queue_pair();
        assert!((64..=1024).contains(&sender.max_inline()));
        let inline: Vec<u8> = (0..sender.max_inline()).map(|index| index as u8).collect();

        chunks[1].set_len(0).unwrap();
        chunks[2].set_len(5).unwrap();
        sender
            .push_send(0, take(&mut chunks, 3, &region), Signal::No)
            .unwrap();
        sender.push_inline(1, &inline, Signal::No).unwrap();
        sender.push_inline(2, b"", Signal::Yes).unwrap();
        for id in 0..3 {
            server
                .queue_pair()
                .push_recv(id, take(&mut chunks, 2, &region))
                .unwrap();
        }
        server.queue_pair().post().unwrap();
        sender.post().unwrap();

        assert_eq!(
            receive(&mut server).await,
            [vec![0; 4096], vec![2; 5]].concat()
        );
        assert_eq!(receive(&mut server).await, inline);
        assert_eq!(receive(&mut server).await, []);
        for expected in [(0, 4101, 3), (1, inline.len(), 0), (2, 0, 0)] {
            let Completion::Sent(done) = sender.completion().await.unwrap() else {
                panic!()
            };
            assert_eq!((done.id(), done.result().unwrap(), done.count()), expected);
        }
    });
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn inline_posts_follow_what_is_staged_and_are_reported_in_runs() {
    run(async {
        let config = QueueConfig::new().send_depth(5).inline(16);
        let (mut client, mut server, region, mut chunks) = setup(&config).await;
        let (sender, receiver) = (client.queue_pair(), server.queue_pair());
        for id in 0..5 {
            let buffers = take(&mut chunks, 1, &region);
            receiver.push_recv(id, buffers).unwrap();
        }
        receiver.post().unwrap();

        let too_long = sender.post_inline(&[0; 17], Signal::No);
        assert!(matches!(too_long, Err(Error::OutOfRange { .. })));
        sender.push_inline(9, b"staged", Signal::No).unwrap();
        // The last fills the queue, and so is signalled.
        let posts = [
            ("a", Signal::No),
            ("", Signal::No),
            ("c", Signal::Yes),
            ("d", Signal::No),
        ];
        for (text, signal) in posts {
            sender.post_inline(text.as_bytes(), signal).unwrap();
        }
        let refused = sender.post_inline(b"e", Signal::Yes);
        assert!(matches!(refused, Err(Error::QueueFull)));
        for text in ["staged", "a", "", "c", "d"] {
            assert_eq!(receive(&mut server).await, text.as_bytes());
        }
        for (id, space) in [(9, 1), (3, 4), (1, 5)] {
            match sender.completion().await.unwrap() {
                Completion::Sent(done) => assert_eq!(done.id(), id),
                other => panic!("{other:?}"),
            }
            assert_eq!(sender.send_space(), space);
        }
    });
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn unsignalled_sends_return_in_order_once_the_queue_fills() {
    run(async {
        let (mut client, mut server, region, mut chunks) =
            setup(&QueueConfig::new().send_depth(4)).await;
        let sender = client.queue_pair();
        for id in 0..4 {
            assert!(sender.poll().unwrap().is_none());
            server
                .queue_pair()
                .push_recv(0, [(chunks.pop().unwrap(), &region)])
                .unwrap();
            server.queue_pair().post().unwrap();
            chunks[0].set_len(64).unwrap();
            sender
                .push_send(id, take(&mut chunks, 1, &region), Signal::No)
                .unwrap();
            sender.post().unwrap();
            assert_eq!(receive(&mut server).await, [id as u8; 64]);
        }
        assert!(matches!(
            sender.push_inline(4, b"x", Signal::Yes),
            Err(Error::QueueFull)
        ));
        for id in 0..4 {
            let Completion::Sent(mut done) = sender.completion().await.unwrap() else {
                panic!()
            };
            assert_eq!((done.id(), done.next().unwrap()[0]), (id, id as u8));
        }
        assert_eq!(sender.send_space(), 4);
    });
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn write_then_read_back() {
    run(async {
        let (mut client, _server, region, mut chunks) =
            setup(&QueueConfig::new().send_segments(2)).await;
        let remote = region
            .domain()
            .allocate_remote(8192, RemoteAccess::ReadWrite)
            .unwrap();
        let second_half = RemoteAddress {
            address: remote.address().address + 4096,
            ..remote.address()
        };
        let queue = client.queue_pair();
        queue
            .push_write(
                1,
                take(&mut chunks, 2, &region),
                remote.address(),
                Signal::No,
            )
            .unwrap();
        queue
            .push_read(2, take(&mut chunks, 1, &region), second_half)
            .unwrap();
        queue.post().unwrap();

        let Completion::Written(done) = queue.completion().await.unwrap() else {
            panic!()
        };
        assert_eq!((done.result(), done.count()), (Ok(8192), 2));
        let Completion::Read(mut done) = queue.completion().await.unwrap() else {
            panic!()
        };
        assert_eq!(done.result(), Ok(4096));
        assert_eq!(*done.next().unwrap(), [1; 4096]);
        assert_eq!(
            [4095, 4096].map(|index| remote.bytes()[index].load(Relaxed)),
            [0, 1]
        );
    });
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_write_without_the_right_changes_nothing() {
    run(async {
        let (mut client, _server, region, mut chunks) = setup(&QueueConfig::new()).await;
        let remote = region
            .domain()
            .allocate_remote(4096, RemoteAccess::Read)
            .unwrap();
        let queue = client.queue_pair();
        queue
            .push_write(
                0,
                [(chunks.pop().unwrap(), &region)],
                remote.address(),
                Signal::Yes,
            )
            .unwrap();
        queue.post().unwrap();
        if is_iwarp() {
            // The WRITE completes once TCP has it, and the peer then ends the connection.
            assert_eq!(client.event().await.unwrap(), Event::Disconnected);
        } else {
            let Completion::Written(done) = queue.completion().await.unwrap() else {
                panic!()
            };
            assert!(
                done.result()
                    .unwrap_err()
                    .to_string()
                    .contains("peer refused access")
            );
        }
        assert!(remote.bytes().iter().all(|byte| byte.load(Relaxed) == 0));
    });
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn bad_requests_are_refused_and_leave_the_queue_usable() {
    run(async {
        let (mut client, mut server, region, mut chunks) = setup(&QueueConfig::new()).await;
        let (sibling, _) = region.domain().allocate(1, 64).unwrap();
        let (foreign, mut strangers) = ProtectionDomain::new(&device())
            .unwrap()
            .allocate(1, 64)
            .unwrap();
        let queue = client.queue_pair();
        assert_error(
            queue.push_recv(0, take(&mut chunks, 1, &sibling)),
            "does not lie within",
        );
        assert_error(
            queue.push_send(0, take(&mut strangers, 1, &foreign), Signal::Yes),
            "another protection domain",
        );
        assert_error(
            queue.push_send(0, take(&mut chunks, 2, &region), Signal::Yes),
            "buffers in a request is 2",
        );
        assert_error(queue.push_recv(0, []), "length of a request is 0");
        assert_error(
            queue.push_inline(0, &[0; 65], Signal::Yes),
            "is 65, but must be from 0 to 64",
        );
        assert_eq!((queue.send_space(), queue.recv_space()), (64, 64));
        assert_error(
            Queue::new(region.domain(), &QueueConfig::new().send_depth(usize::MAX)),
            "the send depth",
        );
        assert_error(
            region.domain().allocate(usize::MAX, 2),
            "length of a memory region",
        );
        ping(&mut client, &mut server).await;
    });
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_returned_buffer_may_be_overwritten_at_once() {
    run(async {
        let (mut client, mut server, region, mut chunks) = setup(&QueueConfig::new()).await;
        for signal in [Signal::No, Signal::Yes] {
            client
                .queue_pair()
                .push_send(0, take(&mut chunks, 1, &region), signal)
                .unwrap();
            server
                .queue_pair()
                .push_recv(0, [(chunks.pop().unwrap(), &region)])
                .unwrap();
        }
        server.queue_pair().post().unwrap();
        // siw completes a send once TCP has it, and this keeps it there for a while.
        command("tc qdisc add dev lo root netem delay 100ms").await;
        client.queue_pair().post().unwrap();
        for _ in 0..2 {
            let Completion::Sent(done) = client.queue_pair().completion().await.unwrap() else {
                panic!()
            };
            done.for_each(|mut chunk| chunk.fill(0xff));
        }
        let received = [receive(&mut server).await, receive(&mut server).await];
        command("tc qdisc del dev lo root").await;
        assert!(
            received == [[0; 4096], [1; 4096]],
            "the peer saw a later write"
        );
    });
}

/// Memory from another crate's allocator, whose life can be watched.
struct Owner(Vec<u8>);

// SAFETY: the vector is never resized.
unsafe impl StableMemory for Owner {
    fn range(&self) -> *const [u8] {
        self.0.as_slice()
    }
}

struct Shared(Arc<Owner>);

// SAFETY: nothing changes the shared vector.
unsafe impl SendBuffer for Shared {
    fn bytes(&self) -> &[u8] {
        &self.0.0
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_posted_request_keeps_its_buffer_and_region_until_the_queue_pair_is_gone() {
    run(async {
        let domain = ProtectionDomain::new(&device()).unwrap();
        let mut listener = listen();
        let (params, config) = (ConnectParams::new(), QueueConfig::new());
        let sender = QueuePair::<Shared, Chunk>::new(&domain, &config).unwrap();
        let mut client = route(listener.local_address())
            .await
            .connect(sender, &params, b"")
            .await
            .unwrap();
        let (region, mut chunks) = domain.allocate(1, 64).unwrap();
        let mut receiver = Queue::new(&domain, &config).unwrap();
        receiver
            .push_recv(0, take(&mut chunks, 1, &region))
            .unwrap();
        drop(region);
        let mut server = listener
            .request()
            .await
            .unwrap()
            .accept(receiver, &params, b"")
            .unwrap();
        client.established().await.unwrap();

        let owner = Arc::new(Owner(b"kept".into()));
        let region = domain
            .register_async(owner.clone(), LocalAccess::Read)
            .await
            .unwrap();
        client
            .queue_pair()
            .push_send(0, [(Shared(owner.clone()), &region)], Signal::No)
            .unwrap();
        drop(region);
        client.queue_pair().post().unwrap();
        assert_eq!(receive(&mut server).await, b"kept");
        tokio::time::sleep(Duration::from_millis(20)).await;
        assert_eq!(Arc::strong_count(&owner), 3);
        client.close().await;
        assert_eq!(Arc::strong_count(&owner), 1);
    });
}

/// Ranges of one chunk, as starts and lengths.
struct Ranges(Chunk, MemoryRegion, &'static [(usize, usize)]);

impl Ranges {
    fn add_to(&self, list: &mut List<'_>) -> Result<()> {
        let range = |(start, len): &(usize, usize)| {
            std::ptr::slice_from_raw_parts(self.0.as_ptr().wrapping_add(*start), *len)
        };
        list.add(&self.1, self.2.iter().map(range))
    }
}

#[allow(unsafe_code)]
mod promises {
    use super::*;

    // SAFETY: it gives no bytes.
    unsafe impl SendBuffer for Ranges {
        fn bytes(&self) -> &[u8] {
            &[]
        }
    }

    // SAFETY: it gives no space.
    unsafe impl RecvBuffer for Ranges {
        fn space(&mut self) -> *mut [u8] {
            &mut []
        }
    }

    // SAFETY: it owns the chunk and the region. A range outside the chunk is outside the region too, and refused.
    unsafe impl SendList for Ranges {
        fn list(&self, list: &mut List<'_>) -> Result<()> {
            self.add_to(list)
        }
    }

    // SAFETY: as for sending.
    unsafe impl RecvList for Ranges {
        fn list(&self, list: &mut List<'_>) -> Result<()> {
            self.add_to(list)
        }
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_list_is_gathered_and_scattered_and_a_wrong_one_is_refused_whole() {
    run(async {
        let domain = ProtectionDomain::new(&device()).unwrap();
        let (mut listener, params) = (listen(), ConnectParams::new());
        let queue =
            || QueuePair::<Ranges, Ranges>::new(&domain, &QueueConfig::new().lists(3, 2)).unwrap();
        let route = route(listener.local_address()).await;
        let mut client = route.connect(queue(), &params, b"").await.unwrap();
        let request = listener.request().await.unwrap();
        let mut server = request.accept(queue(), &params, b"").unwrap();
        client.established().await.unwrap();
        server.established().await.unwrap();
        let ranges = |ranges| {
            let (region, mut chunks) = domain.allocate(1, 4096).unwrap();
            chunks[0][..10].copy_from_slice(b"0123456789");
            Ranges(chunks.remove(0), region, ranges)
        };

        let sender = client.queue_pair();
        let wrong: [(&[_], _); 5] = [
            (&[], "is empty"),
            (&[(0, 1), (1, 0)], "is empty"),
            (&[(0, 1), (1, 1 << 32)], "over 2 GiB"),
            (&[(0, 1), (1 << 20, 1)], "does not lie within"),
            (&[(0, 1); 4], "the length of a list"),
        ];
        for (list, text) in wrong {
            assert_error(sender.push_send_list(0, ranges(list), Signal::Yes), text);
        }
        let receiver = server.queue_pair();
        receiver
            .push_recv_list(0, ranges(&[(7, 3), (0, 2)]))
            .unwrap();
        receiver.post().unwrap();
        sender
            .push_send_list(0, ranges(&[(4, 2), (9, 1), (0, 2)]), Signal::Yes)
            .unwrap();
        sender.post().unwrap();
        let Completion::Received(mut done) = receiver.completion().await.unwrap() else {
            panic!("it has sent nothing");
        };
        assert_eq!(done.result().unwrap(), 5);
        assert_eq!(done.next().unwrap().0[..10], *b"0123456459");
    });
}
