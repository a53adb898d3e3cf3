//! Living within the locked-memory limit.

use rdma_transport::{
    Config, Connector, ErrorKind, RejectReason, memory,
    testing::{Fabric, eventually},
};

use crate::{guest::*, support::*};

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn a_64_kib_limit_is_explained_and_small_slots_fit_it() {
    if !is_child() {
        let test = "locked_memory::a_64_kib_limit_is_explained_and_small_slots_fit_it";
        return Child::new().unprivileged(64 << 10).run(test);
    }
    assert_eq!(memory::usage().limit, Some(64 << 10));
    let fabric = Fabric::Device;
    let test = async {
        let mut listener = listen(fabric.address(), Config::new()).await;
        // First our own budget refuses, and then, with that lifted, the kernel.
        for budget in [64 << 10, usize::MAX] {
            memory::set_limit(budget);
            // The server's end is the first thing that does not fit.
            let client = Connector::new(Config::new()).connect(listener.local_address());
            let (_, server) =
                tokio::join!(client, async { listener.accept().await.accept().await });
            let error = server.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
            for part in ["24576", "65536", "ulimit -l"] {
                assert_says(&error, part);
            }
        }
        let small = Config::new().slots(4).slot_size(2048);
        exchange_both_ways(&mut pair(fabric.address(), small).await, &[2000; 20]).await;
    };
    fabric.run(test).await;
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn an_8_mib_limit_refuses_the_excess_and_recovers() {
    if !is_child() {
        let test = "locked_memory::an_8_mib_limit_refuses_the_excess_and_recovers";
        let child = Child::new().behind("prlimit --nofile=1024");
        return child.unprivileged(8 << 20).run(test);
    }
    assert_eq!(memory::usage().limit, Some(8 << 20));
    let fabric = Fabric::Device;
    let test = async {
        let mut listener = listen(fabric.address(), Config::new()).await;
        let mut pairs = Vec::new();
        let error = loop {
            match try_connect(&mut listener, Config::new()).await {
                Ok(mut ends) => {
                    // Enough to deepen its receives, which must leave room for later connections.
                    exchange_both_ways(&mut ends, &[8000; 12]).await;
                    pairs.push(ends);
                }
                Err(error) => break error,
            }
            assert!(pairs.len() < 180, "the limit had no effect");
        };
        assert!(
            pairs.len() >= 100,
            "only {} pairs fit: {error}",
            pairs.len()
        );
        let busy = ErrorKind::Rejected(RejectReason::Busy);
        assert!(
            [ErrorKind::OutOfMemory, busy].contains(&error.kind()),
            "{error}"
        );
        for ends in &mut pairs {
            exchange_both_ways(ends, &[8000]).await;
        }
        drop(pairs);
        eventually("the memory is back", || {
            memory::usage().registered_bytes < 4 << 20
        })
        .await;
        exchange_both_ways(&mut connect(&mut listener, Config::new()).await, &[8000]).await;
    };
    fabric.run(test).await;
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_rootless_container_is_known_to_have_its_limit() {
    if is_child() {
        let expected = variable("EXPECTED_LIMIT").parse().ok();
        return assert_eq!(memory::usage().limit, expected);
    }
    let test = "locked_memory::a_rootless_container_is_known_to_have_its_limit";
    let limited = || Child::new().behind("prlimit --memlock=65536");
    limited().with("EXPECTED_LIMIT", "none").run(test);
    // It has every capability there, and the kernel honours none for this.
    let contained = limited().behind("unshare --user --map-root-user");
    contained.with("EXPECTED_LIMIT", "65536").run(test);
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn pinned_queues_count_so_the_budget_refuses_before_the_kernel() {
    if !is_child() {
        let test = "locked_memory::pinned_queues_count_so_the_budget_refuses_before_the_kernel";
        return Child::new()
            .on_card("bnxt_re")
            .unprivileged(760 << 10)
            .run(test);
    }
    let mut listener = listen(Fabric::Device.address(), Config::new()).await;
    let mut pairs = Vec::new();
    // An end takes 24 KiB of slots and 40 KiB of queues, and the reactor 72 KiB. So ten fit, where
    // slots alone allow 28.
    for _ in 0..5 {
        pairs.push(connect(&mut listener, Config::new()).await);
    }
    let error = try_connect(&mut listener, Config::new()).await.unwrap_err();
    assert_says(&error, &format!("{} B in queues", (10 * 40 + 32) << 10));
    drop(pairs);
    eventually("the queues' share is back", || {
        memory::usage().queue_bytes == 0
    })
    .await;
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn idle_registrations_give_way_when_the_kernel_refuses_a_queue() {
    if !is_child() {
        let test = "locked_memory::idle_registrations_give_way_when_the_kernel_refuses_a_queue";
        // erdma reports the refusal as EIO.
        for card in ["mlx5", "erdma"] {
            Child::new().on_card(card).unprivileged(1 << 20).run(test);
        }
        return;
    }
    // As if another library had locked memory that the budget knows nothing of.
    memory::set_limit(usize::MAX);
    let fabric = Fabric::Device;
    let test = async {
        // Each of the two ends and their reactor has a block of three.
        let wide = Config::new().slots(3).slot_size(106 << 10);
        drop(pair(fabric.address(), wide).await);
        eventually("the connection is gone", || fabric.connections() == (0, 0)).await;
        tokio::time::sleep(std::time::Duration::from_millis(800)).await;
        assert_eq!(memory::usage().registered_bytes, 960 << 10);
        // Of the 64 KiB that are left, these slots take 12, and their queues need more than the rest.
        let deep = Config::new().slots(200).slot_size(512);
        exchange_both_ways(&mut pair(fabric.address(), deep).await, &[400; 200]).await;
    };
    fabric.run(test).await;
}
