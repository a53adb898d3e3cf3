//! One channel under load, while its server, its own process or its device goes away.

use std::{
    env,
    process::Command,
    time::{Duration, Instant},
};

use rdma_transport::testing::Fabric;

use crate::{process::Process, site::Site};

on_tcp_and_device!(
    endurance_twenty_kills_of_the_server_repeat_no_call_and_leak_nothing,
    a_stopped_peer_is_released_by_keepalive_on_either_side,
    a_session_loses_no_call_when_either_side_is_stopped,
);

fn endurance_twenty_kills_of_the_server_repeat_no_call_and_leak_nothing(site: &Site) {
    let mut server = site.serve("");
    let load = site.load("--churn-ms 100");
    let baseline = site.warm_up(&load, &server);
    assert_eq!(load.report()["unavailable"], 0);

    for kill in 1..=20 {
        server.kill();
        // Some outages are as short as can be, and the others last until a call gives up.
        if kill % 4 == 0 {
            load.gains("not_run", 1);
        }
        server = site.serve("");
        load.until("it reconnects", |now| now["connections_made"] > kill);
        load.gains("ok", 10);
    }
    let last = load.gains("visitors_ok", 1);
    assert!(last["unavailable"] > 0, "no kill met a call: {last:?}");

    site.assert_back_to(&baseline, &load, &server);
    println!("{:?}", load.finish());
    assert!(site.audit()["not_run"] >= 5);
}

fn a_stopped_peer_is_released_by_keepalive_on_either_side(site: &Site) {
    // The kernel still acknowledges for a stopped process, so nothing else ends its connection.
    const KEEPALIVE: &str = "--keepalive-ms 1000";
    // Two seconds, and room for a busy machine; the default keepalive would take fifteen.
    const LIMIT: Duration = Duration::from_secs(12);
    let server = site.serve(KEEPALIVE);
    let load = site.load(KEEPALIVE);
    let baseline = site.warm_up(&load, &server);

    for (stopped, watcher) in [(&server, &load), (&load, &server)] {
        watcher.until("it is connected", |now| now["connections"] == 1);
        stopped.signal("STOP");
        let start = Instant::now();
        watcher.until("it lets go", |now| now["connections"] == 0);
        let took = start.elapsed();
        println!("released after {took:?}");
        assert!(took < LIMIT);
        stopped.signal("CONT");
        load.gains("ok", 20);
    }

    site.assert_back_to(&baseline, &load, &server);
    assert!(load.finish()["unavailable"] > 0);
    site.audit();
}

fn a_session_loses_no_call_when_either_side_is_stopped(site: &Site) {
    let server = site.serve("--keepalive-ms 1000");
    let load = site.load("--keepalive-ms 1000 --resume-ms 60000");
    let baseline = site.warm_up(&load, &server);

    for (stopped, watcher) in [(&server, &load), (&load, &server)] {
        let resumptions = load.report()["resumptions"];
        stopped.signal("STOP");
        watcher.until("it suspends the session", |now| now["suspended"] == 1);
        stopped.signal("CONT");
        load.until("it resumes", |now| now["resumptions"] > resumptions);
        load.gains("ok", 20);
    }

    site.assert_back_to(&baseline, &load, &server);
    assert_eq!(load.finish()["unavailable"], 0);
    site.audit();
}

/// The lab's device, removed until this is dropped: later tests need it even if this one fails.
struct Removal {
    driver: String,
}

impl Removal {
    fn begin() -> Self {
        let driver = env::var("RDMA_TEST_DRIVER").expect("only the lab's device may be removed");
        let removal = Self { driver };
        // This returns only when every process has let go of the device.
        Process::spawn(Command::new("rdma").args(["link", "del", "rdma0"])).finish();
        removal
    }
}

impl Drop for Removal {
    fn drop(&mut self) {
        let add = ["link", "add", "rdma0", "type", &self.driver];
        let mut rdma = Command::new("rdma");
        let added = rdma.args(add).args(["netdev", "eth0"]).status();
        assert!(added.is_ok_and(|status| status.success()) || std::thread::panicking());
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_channel_and_its_server_outlive_their_device() {
    let site = Site::new(Fabric::Device);
    let server = site.serve("");
    let load = site.load("--churn-ms 100");
    let baseline = site.warm_up(&load, &server);

    for _ in 0..2 {
        let removal = Removal::begin();
        for process in [&load, &server] {
            process.until("it holds nothing of the device", |now| {
                (now["connections"], now["locked_kib"]) == (0, 0)
            });
        }
        load.gains("not_run", 1);
        drop(removal);
        load.gains("ok", 50);
    }

    site.assert_back_to(&baseline, &load, &server);
    assert!(load.finish()["unavailable"] > 0);
    site.audit();
    server.kill();
}
