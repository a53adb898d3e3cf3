//! The commands on an RDMA device.

use std::{
    os::unix::process::CommandExt,
    process::{Command, Stdio},
};

use crate::{
    check::passing_report,
    serve::{ping_across_a_restart, ping_across_a_stop, ping_across_a_stop_of_both},
    support::{BINARY, Ended, LOOPBACK, Process, run, serve, start},
};

fn host() -> String {
    std::env::var("RDMA_TEST_HOST").expect("RDMA_TEST_HOST is not set")
}

fn any_port() -> String {
    format!("rdma://{}:0", host())
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn ping_shows_a_reconnect() {
    ping_across_a_restart(&any_port());
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_client_that_was_stopped_loses_no_call() {
    ping_across_a_stop(&any_port());
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_ping_from_during_a_stop_does_not_pass_for_an_answer() {
    ping_across_a_stop_of_both(&any_port());
}

fn shell(line: &str) {
    let status = Command::new("sh").args(["-ec", line]).status();
    assert!(
        status.unwrap().success() || std::thread::panicking(),
        "{line}"
    );
}

/// A second device in the lab's guest, until this is dropped.
struct Spare;

impl Spare {
    const ADDRESS: &str = "198.51.100.1/24 dev spare";

    fn add() -> Self {
        let driver = std::env::var("RDMA_TEST_DRIVER").expect("only the lab may be changed");
        shell(&format!(
            "ip link add spare up mtu 4200 type dummy; ip address add {}; rdma link add spare type {driver} netdev spare",
            Self::ADDRESS
        ));
        Self
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        shell("rdma link del spare; ip link del spare");
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_port_or_address_event_moves_an_idle_session_at_once() {
    let _spare = Spare::add();
    // With no traffic and no keepalive, nothing but the event can end the link.
    let quiet = "--keepalive 1h,1h";
    let server = start(&format!("serve rdma://0.0.0.0:0 {LOOPBACK} {quiet}"));
    let [main, fallback] = [(); 2].map(|()| server.until("listening").replace("listening on ", ""));
    let main = main.replace("0.0.0.0", "198.51.100.1");
    let ping = start(&format!(
        "ping {main} -c 0 -i 1h --timeout 60s --resume 1m --fallback {fallback} {quiet}"
    ));
    ping.until(" on spare");
    shell(&format!("ip address del {}", Spare::ADDRESS));
    ping.until(&format!("resumed with {fallback}"));
    shell(&format!("ip address add {}", Spare::ADDRESS));
    ping.until(&format!("resumed with {main} on spare"));
    // It does not come back from this: a send on a link that is down breaks rxe's CM for good.
    shell("ip link set spare down");
    ping.until(&format!("resumed with {fallback}"));
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_card_is_chosen_by_its_name() {
    let _spare = Spare::add();
    let (_server, address) = serve("rdma://0.0.0.0:0");
    for (card, own) in [("spare", "198.51.100.1"), ("rdma0", &host())] {
        let ping = format!(
            "ping {} -c 1 --device {card}",
            address.replace("0.0.0.0", own)
        );
        let output = run(&ping).success();
        assert!(output.contains(&format!(" on {card}")), "{output}");
    }
    let address = address.replace("0.0.0.0", &host());
    run(&format!("list {address} --device mlx5_9")).fails(1, "no RDMA device is named \"mlx5_9\"");
    run(&format!(
        "list {address} --device spare --source {}",
        host()
    ))
    .fails(1, "leaves by the card rdma0");
    shell(&format!("ip address del {}", Spare::ADDRESS));
    run(&format!("list {address} --device spare")).fails(1, "the card spare has no IPv4 address");
}

/// Waits until the health service at `address` says whether it `is_serving`.
fn until_health(address: &str, is_serving: bool) {
    let wanted = if is_serving { "SERVING" } else { "NOT_SERVING" };
    let says_so =
        |_| run(&format!("call {address} grpc.health.v1.Health/Check")).json()["status"] == wanted;
    assert!((0..100).any(says_so), "health never said {wanted}");
}

/// Starts a server on loopback and on `more`, and gives its first address.
fn serve_beside_loopback(more: &str) -> (Process, String) {
    let server = start(&format!("serve {LOOPBACK} {more}"));
    let probes = server.until("listening").replace("listening on ", "");
    (server, probes)
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn health_follows_the_last_card_and_an_optional_address_waits_for_one() {
    let driver = std::env::var("RDMA_TEST_DRIVER").expect("only the lab may be changed");
    let (_server, probes) = serve_beside_loopback("rdma://0.0.0.0:0");
    until_health(&probes, true);
    shell("rdma link del rdma0");
    let without_a_card = std::panic::catch_unwind(|| {
        until_health(&probes, false);
        let optional = serve_beside_loopback("--optional rdma://0.0.0.0:7499");
        until_health(&optional.1, true);
        optional
    });
    shell(&format!("rdma link add rdma0 type {driver} netdev eth0"));
    let _optional = without_a_card.unwrap();
    until_health(&probes, true);
    run(&format!("ping rdma://{}:7499 -c 1 --timeout 60s", host())).success();
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn health_follows_a_listeners_address_and_port() {
    let _spare = Spare::add();
    let (_server, probes) = serve_beside_loopback("rdma://198.51.100.1:0");
    let address = |verb| format!("ip address {verb} {}", Spare::ADDRESS);
    for (change, is_serving) in [
        (address("del"), false),
        (address("add"), true),
        ("ip link set spare down".into(), false),
    ] {
        shell(&change);
        until_health(&probes, is_serving);
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn call_works_and_the_server_drains() {
    let (server, address) = serve(&any_port());
    let reply = run(&format!("call {address} grpc.health.v1.Health/Check")).json();
    assert_eq!(reply["status"], "SERVING");
    server.signal("TERM");
    server.end().success();
    run(&format!("list {address}")).fails(1, "nothing is listening");
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn perf_names_the_device_and_moves_attachments_uncopied() {
    let perf = format!("perf {} --serve --json", any_port());
    let json = run(&format!("{perf} --calls 200 --in-flight 8 --connections 2")).json();
    assert_eq!(json["calls"], 200);
    assert_eq!(json["device"], "rdma0");
    assert!(json["registered_bytes"].as_u64().unwrap() > 0, "{json}");
    let json = run(&format!("{perf} --calls 4 --size 1MiB --attachment")).json();
    assert_eq!(json["client"]["direct_bytes"], 8 << 20, "{json}");
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn check_passes_and_describes_both_devices() {
    let report = passing_report(&any_port());
    let driver = std::env::var("RDMA_TEST_DRIVER").unwrap();
    for side in ["client", "server"] {
        let device = &report[side]["device"];
        assert_eq!(device["provider"], *driver, "{report:#}");
        assert_eq!(device["mtu"], 4096, "{report:#}");
        assert!(device["max_inline"].as_u64().unwrap() >= 64, "{report:#}");
    }
    assert!(
        report.to_string().contains("moved with no copy"),
        "{report:#}"
    );
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn doctor_passes_a_working_host() {
    let said = run("doctor").success();
    let proof = format!("rdma0 address {}: a call to itself works", host());
    assert!(said.contains(&proof) && !said.contains("FAULT"), "{said}");
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn doctor_fails_a_user_who_can_lock_no_memory() {
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"ulimit -l 16; exec "$0" doctor"#, BINARY]);
    let ended = Process::spawn(shell.uid(65_534).stdout(Stdio::piped())).end();
    ended.fails(1, "FAULT  locked memory is limited to 16.0 KiB");
}

/// The command, on a card with one of the layer's habits.
fn on_a_card(habit: &str, arguments: &str) -> Ended {
    let mut command = Command::new(BINARY);
    command.args(arguments.split(' ')).stdout(Stdio::piped());
    command.env("LD_PRELOAD", std::env::var("RDMA_TEST_CARD_LAYER").unwrap());
    Process::spawn(command.env("RDMA_TEST_CARD", "mlx5").env(habit, "1")).end()
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_missing_guid_is_named_by_a_client_and_by_doctor() {
    for arguments in [&format!("ping rdma://{}:7471", host()), "doctor"] {
        let ended = on_a_card("RDMA_TEST_CARD_NO_GUID", arguments);
        ended.fails(1, "node GUID is 0");
        assert!(!ended.stdout.contains("no IP address"), "{ended:?}");
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn doctor_lists_the_gids_of_infiniband_ports_and_of_no_others() {
    let said = on_a_card("RDMA_TEST_CARD_INFINIBAND", "doctor").stdout;
    let can_pass_for_native = std::env::var("RDMA_TEST_DRIVER").unwrap() == "rxe";
    assert_eq!(
        said.contains("rdma0 address ib://[fe80::"),
        can_pass_for_native,
        "{said}"
    );
}
