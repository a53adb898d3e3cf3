//! What only real verbs can show.

use std::{net::IpAddr, process::Command, time::Duration};

use futures::TryStreamExt;
use rdma_transport::{
    Address, Config, Connection, Connector, ErrorKind, Listener, RejectReason,
    memory::{self, BufferPool},
    testing::{Fabric, eventually},
};

use crate::support::*;

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run scripts/test"))
}

fn at(text: impl AsRef<str>) -> Address {
    text.as_ref().parse().unwrap()
}

async fn bind_error(address: &str) -> rdma_transport::Error {
    Listener::bind(address, Config::new()).await.unwrap_err()
}

async fn connect_error(address: &str) -> rdma_transport::Error {
    Connector::new(Config::new())
        .connect(address)
        .await
        .unwrap_err()
}

/// Runs `rdma` while the test's tasks carry on.
async fn rdma(arguments: &str) -> String {
    let mut command = Command::new("rdma");
    command.args(arguments.split(' '));
    let (sender, output) = tokio::sync::oneshot::channel();
    // Not the runtime's blocking pool, whose shutdown would turn a failure into a hang.
    std::thread::spawn(move || sender.send(command.output().unwrap()));
    let output = tokio::time::timeout(Duration::from_secs(20), output).await;
    let output = output.expect("`rdma` did not return").unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Takes the device away for the duration of `meanwhile`.
async fn without_the_device(meanwhile: impl Future<Output = ()>) {
    let driver = variable("RDMA_TEST_DRIVER");
    rdma("link del rdma0").await;
    meanwhile.await;
    rdma(&format!("link add rdma0 type {driver} netdev eth0")).await;
}

async fn until_it_ends(connection: &mut Connection) -> ErrorKind {
    connection.try_next().await.unwrap_err().kind()
}

#[tokio::test]
async fn a_host_without_a_device_says_so() {
    let devices = std::fs::read_dir("/sys/class/infiniband").map_or(0, Iterator::count);
    for error in [
        bind_error("rdma://127.0.0.1:0").await,
        connect_error("rdma://127.0.0.1:1").await,
    ] {
        if devices == 0 {
            assert_eq!(error.kind(), ErrorKind::NoDevice, "{error}");
        } else {
            assert!(matches!(
                error.kind(),
                ErrorKind::InvalidAddress | ErrorKind::NoDevice
            ));
        }
    }
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn unusable_addresses_are_refused_naming_those_that_work() {
    let usable = format!("rdma://{}:7471 (rdma0)", variable("RDMA_TEST_HOST"));
    for (error, why) in [
        (bind_error("rdma://127.0.0.1:7471").await, "whole fabric"),
        (bind_error("rdma://[::1]:7471").await, "whole fabric"),
        (
            bind_error("rdma://[::ffff:127.0.0.1]:7471").await,
            "whole fabric",
        ),
        (
            bind_error("rdma://198.51.100.1:7471").await,
            "not an address of an RDMA device",
        ),
        (
            connect_error("rdma://127.0.0.1:7471").await,
            "address of a device",
        ),
        (
            connect_error("rdma://0.0.0.0:7471").await,
            "address of a device",
        ),
    ] {
        assert_eq!(error.kind(), ErrorKind::InvalidAddress, "{error}");
        assert_says(&error, why);
        assert_says(&error, &usable);
    }
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn a_port_in_use_and_a_closed_port_say_what_to_check() {
    let listener = listen(Fabric::Device.address(), Config::new()).await;
    let address = listener.local_address().to_string();
    let wildcard = format!("rdma://0.0.0.0:{}", listener.local_address().port());
    for error in [bind_error(&address).await, bind_error(&wildcard).await] {
        assert_eq!(error.kind(), ErrorKind::AddressInUse, "{error}");
        assert_says(&error, "rdma resource show cm_id");
    }
    drop(listener);
    let error = connect_error(&address).await;
    assert_eq!(error.kind(), ErrorKind::NotListening, "{error}");
    assert_says(&error, "check the port");
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn ib_addresses_need_infiniband() {
    let address = "ib://[fe80::1]:7471";
    for error in [bind_error(address).await, connect_error(address).await] {
        assert_eq!(error.kind(), ErrorKind::NoDevice, "{error}");
        assert_says(&error, "native InfiniBand");
    }
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn ipv6_with_a_source_and_a_traffic_class() {
    let ip: IpAddr = variable("RDMA_TEST_HOST6").parse().unwrap();
    let config = Config::new().source(ip).traffic_class(104);
    let test = async {
        let mut ends = pair(at(format!("rdma://[{ip}]:0")), config).await;
        assert_eq!(ends.1.peer().socket_addr().ip(), ip);
        assert_eq!(ends.1.peer().device(), "rdma0");
        exchange_both_ways(&mut ends, &[1, 5000]).await;
    };
    Fabric::Device.run(test).await;
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn listeners_and_connectors_recover_when_the_device_returns() {
    let host = variable("RDMA_TEST_HOST");
    let test = async {
        for local in [host.as_str(), "0.0.0.0"] {
            let mut listener = listen(at(format!("rdma://{local}:0")), Config::new()).await;
            let address = format!("rdma://{host}:{}", listener.local_address().port());
            let (accepted, mut servers) = tokio::sync::mpsc::unbounded_channel();
            let serving = tokio::spawn(async move {
                while accepted
                    .send(listener.accept().await.accept().await)
                    .is_ok()
                {}
            });
            let connector = Connector::new(Config::new());
            let client = connector.connect(&address).await.unwrap();
            let mut old = (client, servers.recv().await.unwrap().unwrap());
            exchange_both_ways(&mut old, &[100]).await;
            let mut held = BufferPool::global().get(1 << 20).unwrap();

            // Neither connection is polled or dropped until the removal has returned.
            without_the_device(async {
                for end in [&mut old.0, &mut old.1] {
                    let kind = until_it_ends(end).await;
                    assert!(
                        matches!(kind, ErrorKind::DeviceRemoved | ErrorKind::Disconnected),
                        "{kind:?}"
                    );
                }
                for error in [connect_error(&address).await, bind_error(&address).await] {
                    assert_eq!(error.kind(), ErrorKind::NoDevice, "{error}");
                }
                eventually("the budget is whole", || {
                    memory::usage().registered_bytes == 0
                })
                .await;
                held.fill(1);
            })
            .await;

            let client = loop {
                match connector.connect(&address).await {
                    Ok(client) => break client,
                    Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                }
            };
            let mut new = (client, servers.recv().await.unwrap().unwrap());
            exchange_both_ways(&mut new, &[100, 8000]).await;
            serving.abort();
        }
    };
    // Not `Fabric::run`: the counters that it compares start again with the device.
    tokio::time::timeout(Duration::from_secs(100), test)
        .await
        .expect("the test hung");
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn warm_registrations_do_not_hold_up_a_removal() {
    let fabric = Fabric::Device;
    exchange_both_ways(&mut pair(fabric.address(), Config::new()).await, &[100]).await;
    eventually("the connection is gone", || fabric.connections() == (0, 0)).await;
    assert!(memory::usage().registered_bytes > 0);
    without_the_device(async { assert_eq!(rdma("link show").await, "") }).await;
    let again = async {
        exchange_both_ways(&mut pair(fabric.address(), Config::new()).await, &[100]).await
    };
    fabric.run(again).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn two_hundred_connections_work_and_leave_nothing() {
    /// Everything but registrations, some of which are kept for reuse.
    async fn resources() -> String {
        let summary = rdma("resource show").await;
        let words: Vec<_> = summary.split_whitespace().skip(2).collect();
        let counts = words.chunks(2).filter(|count| count[0] != "mr");
        counts
            .map(|count| count.join(" "))
            .collect::<Vec<_>>()
            .join(", ")
    }
    let fabric = Fabric::Device;
    let test = async {
        let mut listener = listen(fabric.address(), Config::new()).await;
        drop(connect(&mut listener, Config::new()).await);
        eventually("only the listener is left", || {
            fabric.connections() == (0, 1)
        })
        .await;
        // A completion queue goes just after its queue pair.
        tokio::time::sleep(Duration::from_millis(200)).await;
        let baseline = resources().await;

        let mut pairs = Vec::new();
        for _ in 0..200 {
            pairs.push(connect(&mut listener, Config::new()).await);
        }
        assert_eq!(fabric.connections(), (400, 401));
        for ends in &mut pairs {
            exchange_both_ways(ends, &[64, 4000]).await;
        }
        drop(pairs);
        while resources().await != baseline {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        eventually("only the idle pool is registered", || {
            memory::usage().registered_bytes <= 2 << 20
        })
        .await;
    };
    fabric.run(test).await;
}

/// In the parent, runs the named test again as `nobody` under a locked-memory limit, and returns
/// false. In that child, returns true.
fn is_unprivileged_child(test: &str, limit: usize) -> bool {
    const MARK: &str = "RDMA_TEST_UNPRIVILEGED";
    if std::env::var_os(MARK).is_some() {
        assert_eq!(memory::usage().limit, Some(limit));
        return true;
    }
    // udev does this on a real host.
    let opened = Command::new("chmod")
        .args(["-R", "a+rwX", "/dev/infiniband"])
        .status();
    assert!(opened.unwrap().success());
    let output = Command::new("prlimit")
        .arg(format!("--memlock={limit}"))
        .args([
            "setpriv",
            "--reuid=65534",
            "--regid=65534",
            "--clear-groups",
        ])
        // The folders above the test binary may be closed to that user.
        .arg("/proc/self/fd/0")
        .stdin(std::fs::File::open(std::env::current_exe().unwrap()).unwrap())
        .args(["--ignored", "--exact", &format!("device::{test}")])
        .env(MARK, "1")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(text.contains("1 passed"), "{text}");
    false
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn a_64_kib_limit_is_explained_and_small_slots_fit_it() {
    if !is_unprivileged_child(
        "a_64_kib_limit_is_explained_and_small_slots_fit_it",
        64 << 10,
    ) {
        return;
    }
    let fabric = Fabric::Device;
    let test = async {
        let mut listener = listen(fabric.address(), Config::new()).await;
        // First our own budget refuses, and then, with that lifted, the kernel.
        for budget in [64 << 10, usize::MAX] {
            memory::set_limit(budget);
            let error = try_connect(&mut listener, Config::new()).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
            for part in ["155648", "65536", "ulimit -l"] {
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
    if !is_unprivileged_child("an_8_mib_limit_refuses_the_excess_and_recovers", 8 << 20) {
        return;
    }
    let fabric = Fabric::Device;
    let test = async {
        let mut listener = listen(fabric.address(), Config::new()).await;
        let mut pairs = Vec::new();
        let error = loop {
            match try_connect(&mut listener, Config::new()).await {
                Ok(ends) => pairs.push(ends),
                Err(error) => break error,
            }
            assert!(pairs.len() < 30, "the limit had no effect");
        };
        assert!(pairs.len() >= 25, "only {} pairs fit: {error}", pairs.len());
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
