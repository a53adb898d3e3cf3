//! The defaults, with little locked memory and with many connections.

use std::{
    env, fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    process::Command,
    time::Instant,
};

use rdma_transport::testing::Fabric;

use crate::{
    process::{Process, Report},
    site::{PROBE, Site},
};

on_tcp_and_device!(
    an_unprivileged_user_echoes_15_mib_within_8_mib_of_locked_memory,
    endurance_a_thousand_connections_carry_calls_and_all_return_after_a_restart,
);

fn an_unprivileged_user_echoes_15_mib_within_8_mib_of_locked_memory(site: &Site) {
    // The folders above the binary may be closed to other users.
    fs::copy(PROBE, site.folder.join("probe")).unwrap();
    for path in [site.folder.clone(), site.folder.join("probe")] {
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }
    // The lab has no udev to do this when an earlier test has added the device again.
    if matches!(site.fabric, Fabric::Device) && env::var_os("RDMA_TEST_DRIVER").is_some() {
        Process::spawn(Command::new("chmod").args(["-R", "a+rwX", "/dev/infiniband"])).finish();
    }
    let unprivileged = || {
        let mut command = Command::new("prlimit");
        command.arg(format!("--memlock={}", 8 << 20));
        if fs::metadata(&site.folder).unwrap().uid() == 0 {
            command.args("setpriv --reuid=65534 --regid=65534 --clear-groups".split(' '));
        }
        command.arg("./probe");
        command
    };

    let server = site.start(unprivileged(), "serve", "");
    let options = format!("--size {} --at-once 4", 15 << 20);
    let client = site.start(unprivileged(), "echo", &options).finish();
    assert_eq!(client["ok"], 8);
    let server = server.until("it has had a client", |now| now["connections_made"] > 0);
    assert_eq!(server["connections_made"], 1);
    for report in [client, server] {
        assert_eq!(report["lock_limit_kib"], 8192, "the limit did not apply");
    }
}

fn endurance_a_thousand_connections_carry_calls_and_all_return_after_a_restart(site: &Site) {
    // The usual soft limit is 1,024 descriptors.
    let roomy = || {
        let mut command = Command::new("prlimit");
        command.args(["--nofile=4096:", PROBE]);
        command
    };
    let server = site.start(roomy(), "serve", "");
    let crowd = site.start(roomy(), "crowd", "--channels 1000");
    let start = Instant::now();
    crowd.tell("call");
    let full = fill(&server);
    crowd.until("each channel has made a call", |now| now["ok"] == 1000);
    println!(
        "connected after {:?}; the server: {full:?}",
        start.elapsed()
    );

    server.kill();
    crowd.until("all have noticed", |now| now["ready"] == 0);
    let start = Instant::now();
    let server = site.start(roomy(), "serve", "");
    // No call prompts them.
    fill(&server);
    crowd.until("all have reconnected", |now| now["ready"] == 1000);
    println!("reconnected after {:?}", start.elapsed());
    crowd.tell("call");
    crowd.until("each has made another call", |now| now["ok"] == 2000);

    crowd.finish();
    server.until("it has let go of all", |now| {
        now["connections"] == 0 && now["descriptors"] < 50
    });
    site.until_only_the_listener_is_left();
}

/// Waits for a thousand connections, in steps so that a slow machine has time for them.
fn fill(server: &Process) -> Report {
    for goal in (100..=1000).step_by(100) {
        server.until("more are connected", |now| now["connections"] >= goal);
    }
    let full = server.report();
    assert_eq!(full["connections"], 1000);
    // Attempts that all start at once run out of time together, over and over.
    let wasted = full["connections_made"] - 1000 + full["connections_failed"];
    assert!(wasted < 100, "{wasted} attempts were wasted");
    full
}
