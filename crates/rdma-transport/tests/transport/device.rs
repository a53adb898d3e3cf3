//! What only real verbs can show.

use std::{net::IpAddr, time::Duration};

use futures::TryStreamExt;
use rdma_transport::{
    Address, Config, Connection, Connector, Error, ErrorKind, Listener, ToAddress,
    memory::{self, BufferPool},
    testing::{Fabric, eventually},
};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::{guest::*, support::*};

fn at(text: impl AsRef<str>) -> Address {
    text.as_ref().parse().unwrap()
}

async fn bind_error(address: &str) -> Error {
    Listener::bind(address, Config::new()).await.unwrap_err()
}

async fn connect_error(address: &str) -> Error {
    Connector::new(Config::new())
        .connect(address)
        .await
        .unwrap_err()
}

type Servers = UnboundedReceiver<Result<Connection, Error>>;

/// Accepts in a task, until the result is dropped.
fn serve(mut listener: Listener) -> Servers {
    let (accepted, servers) = unbounded_channel();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                incoming = listener.accept() => drop(accepted.send(incoming.accept().await)),
                () = accepted.closed() => break,
            }
        }
    });
    servers
}

async fn connect_in_the_end(address: impl ToAddress) -> Connection {
    loop {
        match Connector::new(Config::new()).connect(&address).await {
            Ok(client) => return client,
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

/// Takes the device away for the duration of `meanwhile`.
async fn without_the_device(meanwhile: impl Future<Output = ()>) {
    let driver = variable("RDMA_TEST_DRIVER");
    run("rdma link del rdma0").await;
    meanwhile.await;
    run(&format!("rdma link add rdma0 type {driver} netdev eth0")).await;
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
            let listener = listen(at(format!("rdma://{local}:0")), Config::new()).await;
            let address = format!("rdma://{host}:{}", listener.local_address().port());
            let mut servers = serve(listener);
            let client = Connector::new(Config::new())
                .connect(&address)
                .await
                .unwrap();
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

            let client = connect_in_the_end(&address).await;
            let mut new = (client, servers.recv().await.unwrap().unwrap());
            exchange_both_ways(&mut new, &[100, 8000]).await;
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
    without_the_device(async { assert_eq!(run("rdma link show").await, "") }).await;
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
        let summary = run("rdma resource show").await;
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
        tokio::time::sleep(Duration::from_secs(2)).await;
        let baseline = resources().await;

        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let (mut pairs, before) = (Vec::new(), descriptors());
        for _ in 0..200 {
            pairs.push(connect(&mut listener, Config::new()).await);
        }
        // A completion channel for each of the two reactors.
        assert!(descriptors() <= before + 2);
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

/// The device learns of an address a moment after it is added.
async fn bind_to_a_new_address(address: &str) -> Listener {
    loop {
        match Listener::bind(address, Config::new()).await {
            Ok(listener) => return listener,
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn a_listener_follows_its_address_to_another_device_and_back() {
    let spare = SpareDevice::add("moved0").await;
    let address_on = async |change: &str, interface: &str| {
        run(&format!(
            "ip address {change} 203.0.113.1/24 dev {interface}"
        ))
        .await
    };
    address_on("add", "eth0").await;
    let test = async {
        let listener = bind_to_a_new_address("rdma://203.0.113.1:0").await;
        let address = listener.local_address().clone();
        let mut servers = serve(listener);
        let reach = async |servers: &mut Servers, device: &str| {
            let client = connect_in_the_end(&address).await;
            // On iWARP an attempt that is ahead of the move arrives, and cannot be accepted.
            let mut ends = loop {
                if let Ok(server) = servers.recv().await.unwrap() {
                    break (client, server);
                }
            };
            assert_eq!(ends.1.peer().device(), device);
            exchange_both_ways(&mut ends, &[100, 8000]).await;
        };
        reach(&mut servers, "rdma0").await;

        address_on("del", "eth0").await;
        // Long enough for the listener to find its address on no device.
        tokio::time::sleep(Duration::from_secs(1)).await;
        address_on("add", &spare.interface).await;
        reach(&mut servers, "moved0").await;

        address_on("add", "eth0").await;
        address_on("del", &spare.interface).await;
        reach(&mut servers, "rdma0").await;
    };
    let outcome = tokio::time::timeout(Duration::from_secs(60), test).await;
    spare.remove().await;
    outcome.expect("no client could connect");
    address_on("del", "eth0").await;
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn link_local_addresses_work_with_a_scope_and_ask_for_one() {
    let ip: IpAddr = "fe80::7471".parse().unwrap();
    run(&format!("ip address add {ip}/64 dev eth0 nodad")).await;
    let index = std::fs::read_to_string("/sys/class/net/eth0/ifindex").unwrap();
    let test = async {
        bind_to_a_new_address(&format!("rdma://[{ip}%eth0]:0")).await;
        let from = Config::new().source(ip);
        for scheme in ["tcp", "rdma"] {
            for config in [
                from.clone(),
                from.clone().source_scope(index.trim().parse().unwrap()),
            ] {
                let mut ends = pair(at(format!("{scheme}://[{ip}%eth0]:0")), config).await;
                assert_eq!(ends.1.peer().socket_addr().ip(), ip);
                exchange_both_ways(&mut ends, &[1, 5000]).await;
            }
        }
        let bare = format!("rdma://[{ip}]:7471");
        for error in [bind_error(&bare).await, connect_error(&bare).await] {
            assert_says(&error, "needs its interface");
        }
    };
    Fabric::Device.run(test).await;
    run(&format!("ip address del {ip}/64 dev eth0")).await;
}

#[test]
#[ignore = "needs the lab's kernel, which has huge pages: run scripts/test"]
fn a_large_buffer_asks_for_huge_pages() {
    let buffer = BufferPool::new(0).get(8 << 20).unwrap();
    let middle = buffer[4 << 20..].as_ptr().addr();
    let covers_it = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let number = |text| usize::from_str_radix(text, 16).ok();
        Some((number(start)?..number(end)?).contains(&middle))
    };
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let mut mapping = maps
        .lines()
        .skip_while(|line| covers_it(line) != Some(true));
    let flags = mapping.find(|line| line.starts_with("VmFlags")).unwrap();
    assert!(flags.contains(" hg"), "{flags}");
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn an_arena_is_registered_with_only_the_cards_that_it_names() {
    use rdma_transport::memory::Arena;

    let spare = crate::guest::SpareDevice::add("named").await;
    let memory = || vec![0; 1 << 20];
    assert_eq!(Arena::register(memory()).await.unwrap().devices().len(), 2);
    let arena = Arena::register_on(["named", "named"], memory())
        .await
        .unwrap();
    assert_eq!(arena.devices(), ["named"]);
    let read_only = Arena::register_read_only_on(["rdma0"], memory())
        .await
        .unwrap();
    assert_eq!(read_only.devices(), ["rdma0"]);
    let error = Arena::register_on(["rdma0", "mlx5_9"], memory())
        .await
        .unwrap_err();
    assert!(error.to_string().contains("mlx5_9"), "{error}");
    spare.remove().await;
}
