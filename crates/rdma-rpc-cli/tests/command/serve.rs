//! `serve` and `ping`.

use std::{thread::sleep, time::Duration};

use crate::{
    mock,
    support::{LOOPBACK, Process, run, serve, start},
};

#[test]
fn every_address_is_printed_and_answers() {
    let server = start(&format!("serve {LOOPBACK} {LOOPBACK}"));
    for _ in 0..2 {
        let address = server.until("listening").replace("listening on ", "");
        let options = "--count 3 --interval 1ms --wait sleep --keepalive 1s,9s";
        let said = run(&format!("ping {address} {options}")).success();
        assert_eq!(said.matches("reply in").count(), 3, "{said}");
        assert!(said.ends_with("3 ok, 0 failed"), "{said}");
        run(&format!("serve {address}")).fails(1, "in use");
    }
    server.signal("TERM");
    server.end().success();
}

#[test]
fn a_thread_for_each_core_serves_and_drains() {
    let server = start(&format!("serve {LOOPBACK} --thread-per-core --pin"));
    let address = server.until("listening").replace("listening on ", "");
    run(&format!("ping {address} --count 1")).success();
    server.signal("TERM");
    server.end().success();
    let too_many = format!("serve {LOOPBACK} --thread-per-core --pin --threads 1024");
    run(&too_many).fails(1, "the number of pinned cores is 1024");
    run(&format!("serve {LOOPBACK} --pin")).fails(2, "--thread-per-core");
}

#[test]
fn ping_shows_a_reconnect() {
    ping_across_a_restart(LOOPBACK);
}

pub(crate) fn ping_across_a_restart(address: &str) {
    let (server, address) = serve(address);
    let ping = start(&format!("ping {address} -c 0 -i 20ms --timeout 200ms"));
    ping.until("reply in");
    drop(server);
    ping.until("no connection");
    ping.until("(not run)");
    let _server = serve(&address);
    ping.until("reconnected to");
    ping.until("reply in");
    ping.signal("INT");
    ping.end().fails(1, " failed");
}

#[test]
fn ping_shows_a_suspension_and_loses_no_call() {
    let (server, address) = serve(LOOPBACK);
    let options = "-c 0 -i 20ms --timeout 60s --keepalive 500ms,500ms --resume 1m";
    let ping = start(&format!("ping {address} {options}"));
    ping.until("reply in");
    server.signal("STOP");
    ping.until("suspended: the peer is dead");
    server.signal("CONT");
    ping.until(&format!("resumed with {address}"));
    ping.until("reply in");
    ping.signal("INT");
    assert!(ping.end().success().ends_with(" 0 failed"));
}

#[test]
fn every_command_that_connects_takes_a_fallback_and_a_time_to_resume() {
    let (_server, address) = serve(LOOPBACK);
    for arguments in [
        "ping @ -c 1",
        "perf @ --calls 1",
        "list @",
        "health @",
        "call @ grpc.health.v1.Health/Check",
    ] {
        let target = format!("mem://nobody --fallback {address} --resume 5s");
        run(&arguments.replace('@', &target)).success();
    }
}

#[test]
fn a_client_that_was_stopped_loses_no_call() {
    ping_across_a_stop(LOOPBACK);
}

pub(crate) fn ping_across_a_stop(address: &str) {
    let server = start(&format!("serve {address} --keepalive 500ms,500ms -v"));
    let address = server.until("listening").replace("listening on ", "");
    let ping = start(&format!("ping {address} -c 2 -i 3s --timeout 60s"));
    ping.until("reply in");
    ping.signal("STOP");
    // The second call is due as soon as it goes on.
    sleep(Duration::from_secs(3));
    while !server.next_note().contains("the peer is dead") {}
    ping.signal("CONT");
    let said = ping.end().success();
    assert!(
        said.contains("reconnected") && said.ends_with("2 ok, 0 failed"),
        "{said}"
    );
}

#[test]
fn a_ping_from_during_a_stop_does_not_pass_for_an_answer() {
    ping_across_a_stop_of_both(LOOPBACK);
}

/// The client wakes to find packets from its server, which has since fallen silent.
pub(crate) fn ping_across_a_stop_of_both(address: &str) {
    let server = start(&format!("serve {address} --keepalive 500ms,1m"));
    let address = server.until("listening").replace("listening on ", "");
    let ping = start(&format!("ping {address} -c 2 -i 3s --timeout 60s"));
    ping.until("reply in");
    ping.signal("STOP");
    sleep(Duration::from_secs(3));
    server.signal("STOP");
    ping.signal("CONT");
    // A call that left in this time would be lost with the server.
    sleep(Duration::from_secs(1));
    drop(server);
    let _successor = serve(&address);
    let said = ping.end().success();
    assert!(said.ends_with("2 ok, 0 failed"), "{said}");
}

#[test]
fn ping_notices_a_wrong_reply() {
    let address = mock::start(mock::false_echo());
    run(&format!("ping {address} --count 1")).fails(1, "the reply differs");
}

/// A server that has been told to stop, and a stream that keeps it from doing so.
fn draining() -> (Process, Process) {
    let (server, address) = serve(LOOPBACK);
    let watch = start(&format!("call {address} grpc.health.v1.Health/Watch {{}}"));
    watch.until("SERVING");
    let mut stream = start(&format!("call {address} rdma_rpc.echo.v1.Echo/EchoStream"));
    stream.send(r#"{"payload":"AQ=="}"#);
    stream.until("AQ==");
    server.signal("INT");
    assert!(server.next_note().contains("draining"));
    assert_eq!(watch.end().success(), r#"{"status":"NOT_SERVING"}"#);
    (server, stream)
}

#[test]
fn a_signal_lets_running_calls_finish() {
    let (server, mut stream) = draining();
    stream.send(r#"{"payload":"Ag=="}"#);
    assert_eq!(stream.end().success(), r#"{"payload":"Ag=="}"#);
    server.end().success();
}

#[test]
fn a_second_signal_stops_at_once() {
    let (server, stream) = draining();
    server.signal("TERM");
    server.end().fails(1, "before the running calls had ended");
    stream.end().fails(1, "Unavailable");
}
