//! Queue pairs that share completion queues.

use std::future::poll_fn;
use std::sync::Arc;

use rdma_core_rs::*;

use crate::support::*;

struct Members {
    group: Arc<CompletionGroup>,
    domain: ProtectionDomain,
    listener: Listener,
}

impl Members {
    /// With a task that polls the group.
    fn new() -> Self {
        let group = Arc::new(CompletionGroup::new(&device()).unwrap());
        let polled = group.clone();
        tokio::spawn(async move {
            while poll_fn(|cx| polled.poll_ready(cx)).await.is_ok() {
                tokio::task::yield_now().await;
            }
        });
        Self {
            group,
            domain: ProtectionDomain::new(&device()).unwrap(),
            listener: listen(),
        }
    }

    /// Each end reserves 120 completions.
    async fn pair(&mut self) -> (Link, Link) {
        let config = QueueConfig::new().send_depth(20).recv_depth(100);
        let [client, server] =
            [(); 2].map(|()| Queue::in_group(&self.domain, &config, &self.group).unwrap());
        let route = route(self.listener.local_address()).await;
        join(&mut self.listener, route, client, server).await
    }

    #[track_caller]
    fn assert_counts(&self, queue_pairs: usize, queues: usize) {
        let counts = format!("queue_pairs: {queue_pairs}, completion_queues: {queues} ");
        let group = format!("{:?}", self.group);
        assert!(group.contains(&counts), "{group}");
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn queues_are_added_as_they_fill_and_go_when_they_empty() {
    run(async {
        let (mut members, mut pairs) = (Members::new(), Vec::new());
        for queues in [1, 2, 3, 3, 4] {
            pairs.push(members.pair().await);
            members.assert_counts(2 * pairs.len(), queues);
            for (client, server) in &mut pairs {
                ping(client, server).await;
            }
        }
        for (client, server) in pairs {
            tokio::join!(client.close(), server.close());
        }
        members.assert_counts(0, 0);
    });
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn completions_that_a_destroyed_queue_pair_left_reach_no_successor() {
    run(async {
        // Nothing polls this group but the joining of new members, until the end.
        let group = CompletionGroup::new(&device()).unwrap();
        let (domain, mut listener) = (ProtectionDomain::new(&device()).unwrap(), listen());
        let member = || {
            let mut member =
                Queue::in_group(&domain, &QueueConfig::new().send_depth(1), &group).unwrap();
            let (region, chunks) = domain.allocate(64, 8).unwrap();
            for chunk in chunks {
                member.push_recv(0, [(chunk, &region)]).unwrap();
            }
            member
        };
        let _keeps_the_queue = member();
        for _ in 0..8 {
            let route = route(listener.local_address()).await;
            let (mut client, mut server) =
                join(&mut listener, route, queue(&device()), member()).await;
            assert!(server.queue_pair().poll().unwrap().is_none());
            client
                .queue_pair()
                .push_inline(0, b"ping", Signal::Yes)
                .unwrap();
            client.queue_pair().post().unwrap();
            poll_fn(|cx| group.poll_ready(cx)).await.unwrap();
            assert_eq!(receive(&mut server).await, b"ping");
            client.disconnect();
            assert_eq!(server.event().await.unwrap(), Event::Disconnected);
            server.close().await;
        }
    });
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn closing_a_group_ends_its_members_waits() {
    run(async {
        let mut members = Members::new();
        let (mut client, _server) = members.pair().await;
        let waiting = async { client.queue_pair().completion().await.map(drop) };
        let (outcome, ()) = tokio::join!(waiting, async { members.group.close() });
        assert_error(outcome, "closed");
        assert_error(client.queue_pair().poll(), "closed");
    });
}
