//! Other providers' limits and habits, as the lab's card profiles model them.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    os::unix::fs::PermissionsExt,
    time::Duration,
};

use rdma_core_rs::{
    Chunk, Device, ProtectionDomain, QueueConfig, QueuePair, ResolveOptions, Route,
};
use rdma_transport::{Config, Connector, ErrorKind, Listener, memory, testing::Fabric};

use crate::{guest::*, support::*};

/// Each with its most inline data, and the KiB that one queue pair pins.
const CARDS: [(&str, usize, usize); 6] = [
    ("mlx5", 828, 20),
    ("irdma", 101, 28),
    ("bnxt_re", 96, 40),
    ("erdma", 96, 8),
    ("cxgb4", 280, 0),
    ("mana", 0, 20),
];

fn is_rxe() -> bool {
    variable("RDMA_TEST_DRIVER") == "rxe"
}

fn most_inline(device: &Device) -> usize {
    let domain = ProtectionDomain::new(device).unwrap();
    let queue = QueuePair::<Chunk, Chunk>::new(&domain, &QueueConfig::new().inline(1024));
    queue.unwrap().max_inline()
}

/// What the kernel counts against this process's locked-memory limit.
fn pinned_kib() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status
        .lines()
        .find(|line| line.starts_with("VmPin"))
        .unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn every_card_carries_frames_within_its_limits() {
    if !is_child() {
        for (card, ..) in CARDS {
            Child::new()
                .on_card(card)
                .run("cards::every_card_carries_frames_within_its_limits");
        }
        return;
    }
    let card = variable("RDMA_TEST_CARD");
    let (_, inline, queue_kib) = CARDS.into_iter().find(|it| it.0 == card).unwrap();
    let fabric = Fabric::Device;
    let test = async {
        let mut ends = pair(fabric.address(), Config::new()).await;
        let usage = memory::usage();
        let shared_kib = if queue_kib > 0 { 16 } else { 0 };
        assert_eq!(usage.queue_bytes >> 10, 2 * queue_kib + shared_kib);
        assert_eq!(
            (usage.registered_bytes + usage.queue_bytes) >> 10,
            pinned_kib()
        );
        for len in (0..=110).chain(240..=260) {
            exchange_both_ways(&mut ends, &[len]).await;
        }
        // More receives than mana's doorbell can count.
        for slots in [256, 600] {
            let config = Config::new().slots(slots).slot_size(512);
            exchange_both_ways(&mut pair(fabric.address(), config).await, &[500; 700]).await;
        }
    };
    fabric.run(test).await;

    let device = Device::open("rdma0").unwrap();
    assert_eq!(device.identity().provider, card);
    // The device beneath has a limit of its own.
    assert_eq!(
        most_inline(&device),
        inline.min(if is_rxe() { 512 } else { 80 })
    );
}

/// A call that the profile layer has recorded.
struct Call {
    thread: String,
    name: String,
    number: u32,
}

/// Runs `test` as the child, and returns what it called.
fn calls_of(child: Child, test: &str) -> Vec<Call> {
    let log = format!("{}/card-calls", variable("TMPDIR"));
    fs::write(&log, "").unwrap();
    child
        .on_card("mlx5")
        .with("RDMA_TEST_CARD_OWN_VENDOR", "1")
        .with("RDMA_TEST_CARD_LOG", &log)
        .run(test);
    let parse = |line: &str| {
        let [thread, name, number] = line.split(' ').collect::<Vec<_>>().try_into().unwrap();
        Call {
            thread: thread.into(),
            name: name.into(),
            number: number.parse().unwrap(),
        }
    };
    fs::read_to_string(log)
        .unwrap()
        .lines()
        .map(parse)
        .collect()
}

fn numbers(calls: &[Call], name: &str) -> Vec<u32> {
    calls
        .iter()
        .filter(|call| call.name == name)
        .map(|call| call.number)
        .collect()
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn calls_that_can_block_stay_off_the_runtime() {
    if is_child() {
        let mut ends = pair(Fabric::Device.address(), Config::new()).await;
        // Enough at once to borrow send slots, which have to be registered.
        exchange_both_ways(&mut ends, &[8000; 300]).await;
        let refused = Listener::bind("rdma://127.0.0.1:0", Config::new()).await;
        return assert_says(&refused.unwrap_err(), "(rdma0)");
    }
    let calls = calls_of(
        Child::new(),
        "cards::calls_that_can_block_stay_off_the_runtime",
    );
    for name in [
        "ibv_get_device_list",
        "rdma_get_devices",
        "ibv_open_device",
        "rdma_resolve_route",
        "ibv_create_cq",
        "ibv_create_qp",
        "ibv_reg_mr",
    ] {
        let threads = calls.iter().filter(|call| call.name == name);
        let threads = Vec::from_iter(threads.map(|call| &*call.thread));
        let ours = threads
            .iter()
            .all(|name| matches!(*name, "rdma-blocking" | "rdma-monitor"));
        assert!(ours && !threads.is_empty(), "{name} ran on {threads:?}");
    }
    assert!(
        numbers(&calls, "ibv_reg_mr").len() > 3,
        "nothing was borrowed"
    );
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn the_card_is_asked_for_what_was_set_and_what_the_kernel_needs() {
    const TEST: &str = "cards::the_card_is_asked_for_what_was_set_and_what_the_kernel_needs";
    if is_child() {
        let waiting = |millis| Config::new().ack_timeout(Duration::from_millis(millis));
        let mut listener = listen(Fabric::Device.address(), waiting(250)).await;
        return exchange_both_ways(&mut connect(&mut listener, waiting(1000)).await, &[1]).await;
    }
    let calls = calls_of(Child::new(), TEST);
    // The server's queue pair is made ready first. iWARP leaves this to TCP.
    assert_eq!(
        numbers(&calls, "ack_timeout"),
        if is_rxe() { &[16, 18][..] } else { &[] }
    );
    let local_write_in_any_order = 1 | 1 << 20;
    assert_eq!(numbers(&calls, "ibv_reg_mr"), [local_write_in_any_order; 3]);
    assert_eq!(numbers(&calls, "ibv_fork_init"), []);

    let calls = calls_of(Child::new().with("RDMA_TEST_CARD_OLD_KERNEL", "1"), TEST);
    assert_eq!(calls[0].name, "ibv_fork_init");
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn a_server_has_its_own_class_and_its_clients_timeout_on_both_queue_pairs() {
    const TEST: &str =
        "cards::a_server_has_its_own_class_and_its_clients_timeout_on_both_queue_pairs";
    if is_child() {
        let mut listener = listen(Fabric::Device.address(), Config::new().traffic_class(104)).await;
        let config = Config::new()
            .traffic_class(32)
            .ack_timeout(Duration::from_millis(67));
        let (client, server) = connect_links(&mut listener, config).await;
        return crate::link::transfer_once(listener, client, server).await;
    }
    let calls = calls_of(Child::new(), TEST);
    let on_rxe = |values: &[u32]| values.repeat(usize::from(is_rxe()));
    assert_eq!(
        numbers(&calls, "traffic_class"),
        on_rxe(&[104, 32, 104, 32])
    );
    // The CM alone would give the server 16.
    assert_eq!(numbers(&calls, "ack_timeout"), on_rxe(&[14; 4]));
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn processes_start_at_different_interrupts() {
    if is_child() {
        return assert!(most_inline(&Device::open("rdma0").unwrap()) > 0);
    }
    let first = || {
        *numbers(
            &calls_of(
                Child::new(),
                "cards::processes_start_at_different_interrupts",
            ),
            "vector",
        )
        .last()
        .unwrap()
    };
    let one = first();
    assert!((0..5).any(|_| first() != one), "each took vector {one}");
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn a_device_with_no_guid_is_an_error_for_clients_and_servers() {
    if !is_child() {
        let child = Child::new()
            .on_card("mlx5")
            .with("RDMA_TEST_CARD_NO_GUID", "1");
        return child.run("cards::a_device_with_no_guid_is_an_error_for_clients_and_servers");
    }
    let mut errors = Vec::new();
    for host in ["RDMA_TEST_HOST", "RDMA_TEST_HOST6"].map(variable) {
        let ip: IpAddr = host.parse().unwrap();
        let address = format!("rdma://{}", SocketAddr::new(ip, 7471));
        let any = if ip.is_ipv4() { "0.0.0.0" } else { "::" };
        for config in [
            Config::new(),
            Config::new().source(ip),
            Config::new().source(any.parse().unwrap()),
        ] {
            errors.push(Connector::new(config).connect(&address).await.unwrap_err());
        }
        errors.push(Listener::bind(&address, Config::new()).await.unwrap_err());
    }
    errors.push(
        Listener::bind("rdma://0.0.0.0:0", Config::new())
            .await
            .unwrap_err(),
    );
    for error in errors {
        assert_says(&error, "node GUID is 0");
        assert_eq!(error.kind(), ErrorKind::NoDevice);
    }
    let loopback = SocketAddr::from(([127, 0, 0, 1], 7471));
    let error = Route::resolve(loopback, &ResolveOptions::new())
        .await
        .unwrap_err();
    assert!(error.to_string().contains("node GUID is 0"), "{error}");
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn a_gid_is_refused_where_the_kernel_would_go_wrong_in_silence() {
    const TEST: &str = "cards::a_gid_is_refused_where_the_kernel_would_go_wrong_in_silence";
    if !is_rxe() {
        // An iWARP device cannot pass for InfiniBand.
        let by_gid = Listener::bind("ib://[::]:0", Config::new()).await;
        return assert_says(&by_gid.unwrap_err(), "native InfiniBand");
    } else if !is_child() {
        let spare = SpareDevice::add("second0").await;
        let native = |child: Child| child.on_card("mlx5").with("RDMA_TEST_CARD_INFINIBAND", "1");
        native(Child::new()).run(TEST);
        native(Child::new())
            .with("IN_POD", "1")
            .behind("unshare --net")
            .run(TEST);
        return spare.remove().await;
    }
    let listener = Listener::bind("ib://[::]:7471", Config::new()).await;
    if std::env::var_os("IN_POD").is_some() {
        return assert_says(&listener.unwrap_err(), "network namespace");
    }
    // The two families have their own ports.
    let _both = (
        listener.unwrap(),
        listen("rdma://0.0.0.0:7471".parse().unwrap(), Config::new()).await,
    );
    let unsure = Connector::new(Config::new())
        .connect("ib://[fe80::9]:7471")
        .await
        .unwrap_err();
    for part in [
        "several InfiniBand ports",
        "(rdma0 port 1)",
        "(second0 port 1)",
    ] {
        assert_says(&unsure, part);
    }
}

#[tokio::test]
#[ignore = "needs an RDMA device: run scripts/test"]
async fn devices_that_cannot_be_used_are_passed_over_with_their_reasons() {
    const TEST: &str = "cards::devices_that_cannot_be_used_are_passed_over_with_their_reasons";
    const NO_RC: &str = "efa0 has no reliable connections";
    if !is_child() {
        let spares = [
            SpareDevice::add("efa0").await,
            SpareDevice::add("shut0").await,
        ];
        for shut in [&["shut0"][..], &["shut0", "rdma0"]] {
            let child = Child::new().on_card("mlx5").unprivileged(8 << 20);
            shut.iter().for_each(|name| set_mode(name, 0o600));
            child.with("SHUT", &shut.join(" ")).run(TEST);
        }
        set_mode("rdma0", 0o666);
        for spare in spares {
            spare.remove().await;
        }
        return;
    }
    let reason = |name| Device::open(name).unwrap_err().to_string();
    assert!(reason("efa0").contains(NO_RC), "{}", reason("efa0"));
    assert!(
        reason("shut0").contains("shut0 cannot be opened"),
        "{}",
        reason("shut0")
    );
    let usable = Vec::from_iter(Device::all().unwrap().iter().map(|it| it.name().to_owned()));
    let wildcard = Listener::bind("rdma://0.0.0.0:0", Config::new()).await;
    if variable("SHUT").contains("rdma0") {
        let error = wildcard.unwrap_err();
        assert_eq!((usable.len(), error.kind()), (0, ErrorKind::NoDevice));
        for part in [NO_RC, "rdma0 cannot be opened", "check the permissions"] {
            assert_says(&error, part);
        }
    } else {
        assert_eq!((usable, wildcard.is_ok()), (vec!["rdma0".into()], true));
        let by_gid = Listener::bind("ib://[::]:0", Config::new()).await;
        assert_says(&by_gid.unwrap_err(), "native InfiniBand");
        exchange_both_ways(
            &mut pair(Fabric::Device.address(), Config::new()).await,
            &[100],
        )
        .await;
    }
}

/// Sets the permissions of a device's file.
fn set_mode(device: &str, mode: u32) {
    let is_its = |entry: &fs::DirEntry| {
        fs::read_to_string(entry.path().join("ibdev")).is_ok_and(|name| name.trim() == device)
    };
    let mut entries = fs::read_dir("/sys/class/infiniband_verbs")
        .unwrap()
        .flatten();
    let file = entries.find(is_its).unwrap().file_name();
    let path = std::path::Path::new("/dev/infiniband").join(file);
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}
