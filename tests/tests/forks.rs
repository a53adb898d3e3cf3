//! Forked children, which also let a test change its limits. The tests take turns, so that none
//! holds a lock as another forks.

use std::{
    io::Write,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use rdma_rpc::{Code, Server};
use rdma_rpc_tests::{Probe, Rig, assert_fails, echoed, order};
use rdma_transport::testing::Fabric;
use tokio::runtime::{Builder, Runtime};

fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Runs `test` in a child, and fails if that panics or takes a minute.
fn in_child(test: impl FnOnce()) {
    // The library's short-lived threads have then let go of their locks.
    std::thread::sleep(Duration::from_millis(300));
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    // SAFETY: no other thread is at work, and the child never returns from this block.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            let panic = catch_unwind(AssertUnwindSafe(test)).err();
            let text = panic.map(|it| it.downcast::<String>().map_or("a panic".into(), |it| *it));
            let _ = writer.write_all(text.unwrap_or("passed".into()).as_bytes());
            libc::_exit(0);
        }
        drop(writer);
        libc::waitpid(child, &mut 0, 0);
    }
    assert_eq!(std::io::read_to_string(&mut reader).unwrap(), "passed");
}

fn fork_after_a_call(fabric: Fabric, then: impl AsyncFnOnce()) {
    let (_turn, parent) = (take_turn(), runtime());
    let rig = parent.block_on(Rig::start(&fabric.address()));
    let (client, channel) = parent.block_on(rig.connect());
    parent.block_on(echoed(&client, 1, 100_000));
    in_child(|| {
        runtime().block_on(async {
            let status = assert_fails(client.run(order(2, 1)).await, Code::Unavailable, "forked");
            assert!(!status.may_have_run());
            then().await;
        })
    });
    parent.block_on(echoed(&client, 3, 100_000));
    assert_eq!(channel.stats().connections_made, 1);
}

#[test]
fn a_child_makes_its_own_tcp_connections_and_is_refused_its_parents() {
    fork_after_a_call(Fabric::Tcp, async || {
        let rig = Rig::start(&Fabric::Tcp.address()).await;
        echoed(&rig.connect().await.0, 1, 100_000).await;
    });
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_child_is_told_that_the_fork_keeps_it_from_the_device() {
    let address = Fabric::Device.address();
    fork_after_a_call(Fabric::Device, async || {
        let service = rdma_rpc_tests::pb::probe_server::ProbeServer::new(Probe::default());
        let bound = Server::builder().add_service(service).bind(&address).await;
        let peer = address.to_string().replace(":0", ":7471");
        let connected = rdma_rpc::Channel::connect(peer).await;
        for error in [bound.unwrap_err(), connected.unwrap_err()] {
            assert!(error.to_string().contains("fork"), "{error}");
        }
    });
}

#[test]
#[cfg(feature = "tls")]
fn a_tls_channel_connects_once_a_shortage_of_threads_is_over() {
    use rdma_rpc_tests::{Client, tls};

    fn limit_threads(count: libc::rlim_t) -> libc::rlim_t {
        let mut limit = libc::rlimit {
            rlim_cur: 0,
            rlim_max: 0,
        };
        // SAFETY: the calls take integers and a valid struct. Root is exempt from the limit.
        unsafe {
            libc::setuid(65534);
            libc::getrlimit(libc::RLIMIT_NPROC, &mut limit);
            let old = std::mem::replace(&mut limit.rlim_cur, count);
            assert_eq!(libc::setrlimit(libc::RLIMIT_NPROC, &limit), 0);
            old
        }
    }

    let _turn = take_turn();
    let server = Server::builder().tls_config(tls::server("server")).unwrap();
    let settings = tls::client("client");
    let test = async {
        let rig = Rig::start_with(&Fabric::Tcp.address(), server).await;
        let channel = rig
            .builder()
            .tls_config(settings)
            .unwrap()
            .connections(2)
            .lazy();
        let (client, old) = (Client::new(channel.clone()), limit_threads(1));
        let request = rdma_rpc::Request::new(order(1, 1)).with_timeout(Duration::from_secs(3));
        assert_fails(
            client.run(request).await,
            Code::DeadlineExceeded,
            "no thread",
        );
        limit_threads(old);
        echoed(&client, 2, 10).await;
    };
    in_child(|| runtime().block_on(test));
}
