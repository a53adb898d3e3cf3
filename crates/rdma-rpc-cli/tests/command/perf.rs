use std::process::{Command, Stdio};

use crate::{
    mock,
    support::{BINARY, LOOPBACK, Process, run, serve},
};

#[test]
fn the_figures_cover_exactly_the_measured_calls() {
    let load = "--calls 1001 --in-flight 7 --connections 3 --threads 2 --size 1KiB";
    let json = run(&format!("perf {LOOPBACK} --serve --json {load}")).json();
    let number = |name: &str| json[name].as_f64().unwrap();
    assert_eq!((number("calls"), number("errors")), (1001.0, 0.0));
    assert!(0.0 < number("p50_us") && number("p50_us") <= number("p99_us"));
    assert!((number("bytes_per_sec") / number("calls_per_sec") - 2048.0).abs() < 1.0);
    assert_eq!(json["device"], "tcp");
    // A payload is copied into a slot and out of one, and the warm-up would add a tenth.
    let copied = json["server"]["copied_bytes"].as_f64().unwrap() / (1001.0 * 2048.0);
    assert!((1.0..1.08).contains(&copied), "{json}");
}

#[test]
fn the_servers_sends_count_only_when_it_is_in_the_process() {
    let (_server, address) = serve(LOOPBACK);
    for (target, sends) in [(address, 1.0), (format!("{LOOPBACK} --serve"), 2.0)] {
        let json = run(&format!("perf {target} --calls 200 --json")).json();
        let found = json["sends_per_call"].as_f64().unwrap();
        assert!((found - sends).abs() < 0.1, "{json}");
    }
}

#[test]
fn messages_and_attachments_of_any_size_come_back() {
    for size in ["0", "5", "4099", "1MiB"] {
        for kind in ["", "--attachment"] {
            let load = format!("--size {size} {kind} --calls 6 --in-flight 2");
            let json = run(&format!("perf {LOOPBACK} --serve --json {load}")).json();
            assert_eq!(json["calls"], 6);
        }
    }
}

#[test]
fn lists_of_pages_come_back_and_count_in_full() {
    for (size, pages) in [(4096, 300), (5000, 7), (1, 20_000)] {
        let load = format!("--attachment --size {size} --pages {pages} --calls 6 --in-flight 2");
        let json = run(&format!("perf mem://a --serve --json {load}")).json();
        assert_eq!([&json["calls"], &json["pages"]], [6, pages]);
        let each =
            json["bytes_per_sec"].as_f64().unwrap() / json["calls_per_sec"].as_f64().unwrap();
        assert!(
            (each / f64::from(2 * size * pages) - 1.0).abs() < 0.01,
            "{json}"
        );
        assert!(
            size < 4096 || json["client"]["direct_bytes"] == 12 * size * pages,
            "{json}"
        );
    }
    for (wrong, cause) in [
        ("--pages 2", "--attachment"),
        ("--attachment --pages 0", "--pages"),
        ("--attachment --pages 2 --size 0", "above 0"),
        ("--attachment --pages 1000000 --size 4KiB", "over 1GiB"),
    ] {
        run(&format!("perf mem://a --serve {wrong}")).fails(2, cause);
    }
}

#[test]
fn a_timed_run_prints_a_histogram() {
    let said = run("perf mem://a --serve --duration 50ms --warm-up 10ms").success();
    for text in ["0 errors", "calls/s", "p99", "#"] {
        assert!(said.contains(text), "{said}");
    }
}

#[test]
fn a_wrong_reply_voids_the_run() {
    let address = mock::start(mock::false_echo());
    for kind in [
        "",
        "--attachment --size 64KiB",
        "--attachment --size 4KiB --pages 16",
    ] {
        let ended = run(&format!("perf {address} --json --in-flight 2 {kind}"));
        ended.fails(1, "differs from the request");
        ended.fails(1, r#""errors":2"#);
    }
}

#[test]
fn connections_may_outnumber_the_soft_limit_on_descriptors() {
    let script = format!(r#"ulimit -Sn 32; "$0" perf {LOOPBACK} --serve --json "$@""#);
    let mut shell = Command::new("sh");
    shell.args(["-c", &script, BINARY, "--connections=40", "--calls=80"]);
    let json = Process::spawn(shell.stdout(Stdio::piped())).end().json();
    assert_eq!([&json["in_flight"], &json["calls"]], [40, 80]);
}
