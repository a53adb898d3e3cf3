//! Devices, their events and their removal.

use std::fs::File;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Command, Stdio};
use std::time::Duration;

use rdma_core_rs::*;
use tokio::time::timeout;

use crate::support::*;

/// Also keeps the tests that add and remove devices away from a real host.
fn lab_driver() -> String {
    std::env::var("RDMA_TEST_DRIVER").expect("this test changes devices, so it needs the lab")
}

async fn remove() {
    lab_driver();
    let removal = timeout(Duration::from_secs(20), command("rdma link del rdma0"));
    removal.await.expect("this process held on to the device");
}

async fn restore() {
    let driver = lab_driver();
    command(&format!("rdma link add rdma0 type {driver} netdev eth0")).await;
}

async fn connect_and_ping(listener: &mut Listener) {
    let route = route(SocketAddr::new(host(), listener.local_address().port())).await;
    let (client, server) = (queue(route.device()), queue(route.device()));
    let (mut client, mut server) = join(listener, route, client, server).await;
    ping(&mut client, &mut server).await;
    client.close().await;
    server.close().await;
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_device_describes_itself() {
    let device = device();
    assert_eq!(Device::open(device.name()).unwrap(), device);
    assert!(Device::all().unwrap().contains(&device));
    assert_eq!(
        device.is_software(),
        std::env::var_os("RDMA_TEST_DRIVER").is_some()
    );
    assert!(device.limits().max_queue_depth >= 64);
    let port = &device.ports().unwrap()[0];
    assert_eq!((port.number, port.state), (1, PortState::Active));
    assert!((256..=4096).contains(&port.mtu));
    assert!(device.gid(1, 0).unwrap().is_some());
    assert_error(device.gid(0, 0), "the port number is 0");
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn removal_of_a_second_device_which_reports_its_port_does_not_harm_the_first() {
    run(async {
        let domain = ProtectionDomain::new(&device()).unwrap();
        let (mut client, mut server) = pair(&domain, &QueueConfig::new()).await;
        let driver = lab_driver();
        // An interface of its own, as rxe connects no more once its interface has been down.
        command("ip link add spare0 up type dummy").await;
        command(&format!("rdma link add rdma1 type {driver} netdev spare0")).await;

        let spare = Device::open("rdma1").unwrap();
        let (mut events, mut fatal_events) = (spare.events(), spare.fatal_events());
        for (change, expected) in [
            ("down", DeviceEvent::PortDown(1)),
            ("up", DeviceEvent::PortActive(1)),
        ] {
            command(&format!("ip link set spare0 {change}")).await;
            while events.next().await != expected {}
        }
        let misplaced = route(server.local_address())
            .await
            .connect(queue(&spare), &ConnectParams::new(), b"")
            .await;
        assert_error(misplaced, "not on the connection's device");

        command("rdma link del rdma1").await;
        command("ip link del spare0").await;
        assert!(spare.is_removed());
        assert_eq!(fatal_events.next().await, DeviceEvent::Removed);
        ping(&mut client, &mut server).await;
        connect_and_ping(&mut listen()).await;
    });
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn removal_goes_through_with_idle_memory_and_a_wildcard_listener() {
    run(async {
        let wildcard = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
        let mut listener = Listener::bind(wildcard, &ListenOptions::new()).unwrap();
        for _ in 0..2 {
            connect_and_ping(&mut listener).await;
            let old = device();
            let domain = ProtectionDomain::new(&old).unwrap();
            let (_region, mut chunks) = domain.allocate(1, 64).unwrap();
            let mut events = old.events();

            remove().await;
            while events.next().await != DeviceEvent::Removed {}
            chunks[0].fill(1);
            assert_error(domain.allocate(1, 64), "rdma0 was removed");
            assert_error(
                Queue::new(&domain, &QueueConfig::new()),
                "rdma0 was removed",
            );
            assert_error(
                Route::resolve(SocketAddr::new(host(), 1), &ResolveOptions::new()).await,
                "no RDMA device found",
            );

            restore().await;
            assert_ne!(device(), old);
        }
        connect_and_ping(&mut listener).await;
    });
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn removal_reaches_connections_and_listeners() {
    run(async {
        let mut listener = listen();
        let domain = ProtectionDomain::new(&device()).unwrap();
        let (client, server) = pair(&domain, &QueueConfig::new()).await;
        let until_removed =
            async |mut link: Link| while link.event().await.unwrap() != Event::DeviceRemoved {};
        let (request, ..) = tokio::join!(
            listener.request(),
            until_removed(client),
            until_removed(server),
            remove()
        );
        assert_error(request, "rdma0 was removed");
        restore().await;
        connect_and_ping(&mut listen()).await;
    });
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn the_monitor_sleeps_while_nothing_happens() {
    let status = || {
        let tasks = std::fs::read_dir("/proc/self/task").unwrap();
        let mut all = tasks
            .filter_map(|task| std::fs::read_to_string(task.unwrap().path().join("status")).ok());
        let status = all.find(|status| status.contains("rdma-monitor")).unwrap();
        status
            .lines()
            .filter(|line| line.contains("ctxt_switches") || line.starts_with("State"))
            .collect::<String>()
    };
    let _domain = ProtectionDomain::new(&device()).unwrap();
    // Events of earlier tests may still be on their way.
    let quiet = (0..5).any(|_| {
        let before = status();
        std::thread::sleep(Duration::from_millis(1500));
        before.contains("sleeping") && status() == before
    });
    assert!(quiet);
}

/// Takes every free descriptor, under a lowered limit, until it is dropped.
struct NoDescriptors(libc::rlimit, #[expect(dead_code)] Vec<File>);

impl NoDescriptors {
    fn begin() -> Self {
        let mut limit = libc::rlimit {
            rlim_cur: 0,
            rlim_max: 0,
        };
        // SAFETY: `limit` is writable.
        assert!(unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) } == 0);
        Self::set(libc::rlimit {
            rlim_cur: 256,
            ..limit
        });
        let files = std::iter::from_fn(|| File::open("/dev/null").ok());
        Self(limit, files.collect())
    }

    fn set(limit: libc::rlimit) {
        // SAFETY: `limit` is readable.
        unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) };
    }
}

impl Drop for NoDescriptors {
    fn drop(&mut self) {
        Self::set(self.0);
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn running_out_of_descriptors_is_not_taken_for_a_removal_of_every_device() {
    run(async {
        let (driver, own) = (lab_driver(), device());
        let domain = ProtectionDomain::new(&own).unwrap();
        let (mut client, mut server) = pair(&domain, &QueueConfig::new()).await;
        command("ip link add spare1 up type dummy").await;
        command(&format!("rdma link add rdma2 type {driver} netdev spare1")).await;
        let spare = Device::open("rdma2").unwrap();
        // It is started now, since that takes descriptors too.
        let mut removal = Command::new("sh")
            .args(["-c", "read -r _; rdma link del rdma2; ip link del spare1"])
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();

        let shortage = NoDescriptors::begin();
        let somewhere = SocketAddr::new(host(), 0);
        assert_error(Device::all(), "ulimit -n");
        assert_error(
            Listener::bind(somewhere, &ListenOptions::new()),
            "ulimit -n",
        );
        writeln!(removal.stdin.as_mut().unwrap()).unwrap();
        tokio::time::sleep(Duration::from_secs(2)).await;
        drop(shortage);

        assert_eq!(spare.fatal_events().next().await, DeviceEvent::Removed);
        assert!(removal.wait().unwrap().success() && !own.is_removed());
        ping(&mut client, &mut server).await;
    });
}
