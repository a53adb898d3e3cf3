//! The cost of pushing, posting, polling and waking.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use rdma_core_rs::*;

use crate::support::*;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Bounces a counter, sleeping on the completion channel whenever the queue is empty.
async fn bounce(link: &mut Link, region: &MemoryRegion, first: bool, rounds: u32) {
    let queue = link.queue_pair();
    if first {
        queue
            .push_inline(0, &0u32.to_le_bytes(), Signal::No)
            .unwrap();
        queue.post().unwrap();
    }
    let mut round = 0;
    while round < rounds {
        let chunk = match queue.completion().await.unwrap() {
            Completion::Received(mut done) => done.next().unwrap(),
            _ => continue,
        };
        assert_eq!(chunk[..4], round.to_le_bytes());
        queue.push_recv(0, [(chunk, region)]).unwrap();
        let reply = round + u32::from(first);
        if reply < rounds {
            let signal = if round % 8 == 0 {
                Signal::Yes
            } else {
                Signal::No
            };
            queue.push_inline(0, &reply.to_le_bytes(), signal).unwrap();
        }
        queue.post().unwrap();
        round += 1;
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn ping_pong_loses_no_wake_up_and_allocates_nothing() {
    run(async {
        let domain = ProtectionDomain::new(&device()).unwrap();
        let (mut client, mut server) = pair(&domain, &QueueConfig::new()).await;
        let (region, chunks) = domain.allocate(2, 64).unwrap();
        for (link, chunk) in [&mut client, &mut server].into_iter().zip(chunks) {
            link.queue_pair().push_recv(0, [(chunk, &region)]).unwrap();
            link.queue_pair().post().unwrap();
        }
        let mut allocations = 0;
        // The first pass joins the runtime, which allocates.
        for rounds in [200, 2000] {
            let before = ALLOCATIONS.get();
            tokio::join!(
                bounce(&mut client, &region, true, rounds),
                bounce(&mut server, &region, false, rounds)
            );
            allocations = ALLOCATIONS.get() - before;
        }
        assert_eq!(allocations, 0);
        // This would hang on an event that was never acknowledged.
        client.close().await;
        server.close().await;
    });
}
