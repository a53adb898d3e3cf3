//! What all commands have in common.

use std::{io, net::TcpListener};

use crate::support::{LOOPBACK, Process, command, run, serve};

#[test]
fn limit_wrong_usage_is_status_2_and_names_the_cause() {
    for (arguments, text) in [
        ("serve", "<ADDR>"),
        ("ping http://localhost:1", "rdma://"),
        ("ping mem://a --interval 5", "200ms or 5s"),
        ("ping mem://a --timeout 0s", "the least is 1ms"),
        ("ping mem://a --keepalive 5s", "5s,10s"),
        ("ping mem://a --wait fast", "sleep, auto, spin"),
        ("ping mem://a --resume soon", "200ms or 5s"),
        ("ping mem://a --fallback node1", "rdma://"),
        (
            "serve mem://a --resume 5s",
            "--resume is for commands that connect",
        ),
        ("perf mem://a --size big", "64, 4KiB or 1MiB"),
        ("perf mem://a --size 1TiB", "the most is 1GiB"),
        ("perf mem://a --size 64MiB", "needs --attachment"),
        ("perf mem://a --size 1MiB --in-flight 2000", "over 1GiB"),
        ("perf mem://a --in-flight 0", "--in-flight"),
        (
            "perf mem://a --calls 1 --duration 1s",
            "cannot be used with",
        ),
        ("list mem://a --metadata token", "authorization=t0ken"),
    ] {
        run(arguments).fails(2, text);
    }
}

#[test]
fn an_unreachable_server_is_status_1() {
    for arguments in ["perf @", "list @", "call @ a/b {}"] {
        run(&arguments.replace('@', "mem://nobody")).fails(1, "cannot reach mem://nobody");
    }
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("tcp://{}", silent.local_addr().unwrap());
    run(&format!("list {address} --timeout 100ms")).fails(1, "within 100ms");
    run(&format!("ping {address} -c 2 -i 0s --timeout 50ms")).fails(1, "0 ok, 2 failed");
}

#[test]
fn a_closed_pipe_ends_the_command_quietly() {
    let (_server, address) = serve(LOOPBACK);
    for arguments in ["ping @ --count 0", "list @", "perf @ --calls 1"] {
        let (_, writer) = io::pipe().unwrap();
        let ended = Process::spawn(command(&arguments.replace('@', &address)).stdout(writer)).end();
        assert_eq!((ended.code, &*ended.stderr), (Some(1), ""));
    }
}

#[test]
fn logs_go_to_stderr_when_asked_for() {
    let arguments = "perf mem://a --serve --calls 1 --json";
    assert_eq!(run(arguments).stderr, "");
    let by_variable = Process::spawn(command(arguments).env("RUST_LOG", "rdma_rpc=info")).end();
    for ended in [run(&format!("{arguments} -v")), by_variable] {
        assert!(ended.stderr.contains("INFO"), "{ended:?}");
        assert_eq!(ended.json()["calls"], 1);
    }
}

#[test]
fn doctor_names_a_device_or_gives_a_remedy() {
    let devices = std::fs::read_dir("/sys/class/infiniband").into_iter();
    let ended = run("doctor");
    if let Some(device) = devices.flatten().flatten().find(|_| cfg!(has_verbs)) {
        assert!(ended.stdout.contains(device.file_name().to_str().unwrap()));
    } else {
        ended.fails(1, "remedy: ");
        ended.fails(1, "rdma:// cannot work");
    }
}
