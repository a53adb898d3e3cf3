//! Runs each example, and checks what it prints.

mod manual;

use std::{
    env,
    ffi::OsStr,
    fs,
    io::{BufRead, BufReader, Read},
    path::Path,
    process::{self, Child, ChildStdout, Command, Stdio},
    thread::sleep,
    time::Duration,
};

macro_rules! start {
    ($name:literal $(, $argument:expr)*) => {
        Running::start(env!(concat!("CARGO_BIN_EXE_", $name)), &[$($argument.as_ref()),*])
    };
}

/// An example, which is killed when this is dropped.
struct Running(Child, BufReader<ChildStdout>);

impl Running {
    fn start(program: &str, arguments: &[&OsStr]) -> Self {
        let mut command = Command::new(program);
        command.args(arguments);
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        Self(child, output)
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        self.1.read_line(&mut line).unwrap();
        line.trim_end().to_owned()
    }

    /// Waits for it to end with `code`, and returns the rest of its output.
    fn ends_with(mut self, code: i32) -> String {
        for _ in 0..30_000 {
            if let Some(status) = self.0.try_wait().unwrap() {
                let mut output = String::new();
                self.1.read_to_string(&mut output).unwrap();
                assert_eq!(status.code(), Some(code), "{output}");
                return output;
            }
            sleep(Duration::from_millis(10));
        }
        panic!("the example hung");
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn the_greeter_client_outlives_its_server() {
    let mut server = start!("greeter-server", "tcp://127.0.0.1:0");
    let address = server.line().replace("listening on ", "");
    let mut client = start!("greeter-client", &address, "10");
    assert_eq!(client.line(), format!("connected to {address} through tcp"));
    assert!(client.line().starts_with("Hello, caller 1! in "));
    drop(server);
    let _server = start!("greeter-server", &address);
    let output = client.ends_with(0);
    assert_eq!(output.lines().count(), 9, "{output}");
    assert!(output.ends_with("on connection 2\n"), "{output}");
}

#[test]
fn the_greeter_restarts_in_one_process() {
    let output = start!("greeter-restart", "mem://demo").ends_with(0);
    assert_eq!(output.matches("on connection 1").count(), 3, "{output}");
    assert_eq!(output.matches("on connection 2").count(), 3, "{output}");
}

#[test]
fn a_missing_or_malformed_address_fails() {
    assert_eq!(start!("greeter-server").ends_with(2), "");
    assert_eq!(start!("greeter-client", "nonsense").ends_with(1), "");
}

#[test]
fn each_call_shape_gives_its_result() {
    assert_eq!(
        start!("call-shapes", "mem://demo").ends_with(0),
        "unary: 12 squared is 144\n\
         client streaming: 1 to 100 add up to 5050\n\
         server streaming: [1, 2, 3, 4, 5]\n\
         bidirectional: 2\nbidirectional: 4\nbidirectional: 8\n"
    );
}

#[test]
fn only_the_right_token_is_let_in() {
    assert_eq!(
        start!("token-auth", "mem://demo").ends_with(0),
        "Unauthenticated: a token is needed\nUnauthenticated: the token is wrong\nHello, friend!\n"
    );
}

#[test]
fn one_tonic_service_answers_both_ways() {
    assert_eq!(
        start!("tonic-both", "mem://demo").ends_with(0),
        "Hello, rack, through sim!\nHello, world, through HTTP/2!\n"
    );
}

fn device_address() -> String {
    format!("rdma://{}:0", env::var("RDMA_TEST_HOST").unwrap())
}

/// Checks the file that the block store leaves, and returns its output.
fn store_blocks(address: &str, folder: &Path) -> String {
    let path = folder.join(format!("blocks-{}", process::id()));
    let output = start!("block-store", address, &path).ends_with(0);
    // A file that exists is never written over.
    start!("block-store", address, &path).ends_with(1);
    let stored = fs::read(&path).unwrap();
    fs::remove_file(path).unwrap();
    assert!(stored == [1, 2, 3, 4].map(|fill| vec![fill; 1 << 20]).concat());
    assert!(
        output.starts_with("wrote 4194304 B and read them back"),
        "{output}"
    );
    assert!(output.contains("InvalidArgument: 4096 B at 1 "), "{output}");
    output
}

#[test]
fn the_block_store_keeps_its_blocks() {
    // The usual temporary folder may be a tmpfs, which has no O_DIRECT.
    store_blocks("tcp://127.0.0.1:0", env!("CARGO_TARGET_TMPDIR").as_ref());
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn the_block_store_copies_nothing_on_a_device() {
    let output = store_blocks(&device_address(), &env::temp_dir());
    assert!(
        output.contains("; 8388608 B moved with no copy"),
        "{output}"
    );
}

fn cache_pages(address: &str, rounds: &str) -> String {
    let output = start!("kv-cache", address, rounds).ends_with(0);
    assert!(output.ends_with(&format!("\n{rounds} rounds of get and put\n")));
    let summary = "stored and fetched 2048 pages; 16777216 B moved with no copy";
    assert!(output.contains(summary), "{output}");
    output
}

#[test]
fn the_cache_moves_its_pages_in_place() {
    cache_pages("mem://demo", "1000");
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn the_cache_registers_ahead_and_copies_nothing_on_a_device() {
    let output = cache_pages(&device_address(), "200");
    assert!(output.starts_with("registered with [\""), "{output}");
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn endurance_the_cache_passes_ten_thousand_rounds_on_a_device() {
    cache_pages(&device_address(), "10000");
}

#[test]
fn a_tensor_goes_from_gpu_to_gpu() {
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/modelled-gpu");
    let run = |from: &str| {
        let arguments = [env!("CARGO_BIN_EXE_gpu-tensor"), "mem://demo", from, "0"];
        Running::start(model, &arguments.map(OsStr::new))
    };
    assert!(
        run("0")
            .ends_with(0)
            .starts_with("a tensor of 1024 x 1024 floats has arrived")
    );
    assert_eq!(run("99").ends_with(1), "");
}

fn shard(address: &str) {
    assert_eq!(
        start!("sharded-cache", address).ends_with(0),
        "three servers: wrote 96 copies\nthree servers: read 48 values\n\
         one killed in mid-transfer: its replica filled the same pages\n\
         one killed: read 48 values\nthat one removed: read 48 values\ntwo servers: wrote 96 copies\n\
         one added: read 48 values\nthree servers again: wrote 96 copies\n"
    );
}

#[test]
fn the_sharded_cache_outlives_a_server() {
    shard("mem://demo");
    shard("tcp://127.0.0.1:0");
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn the_sharded_cache_outlives_a_server_on_a_device() {
    shard(&device_address());
}

#[cfg(feature = "opentelemetry")]
#[test]
fn a_trace_passes_through_a_client_a_proxy_and_a_server() {
    let output = start!("traced-proxy", "tcp://127.0.0.1:0").ends_with(0);
    let spans = Vec::from_iter(output.lines().map(|line| Vec::from_iter(line.split(' '))));
    let (trace, id, parent, kind) = (1, 3, 5, 6);
    let roots = Vec::from_iter(spans.iter().filter(|it| it[parent] == "0000000000000000"));
    assert!(
        spans.len() == 10 && roots.len() == 2 && roots[0][trace] != roots[1][trace],
        "{output}"
    );
    for mut span in roots {
        for wanted in ["Client", "Server", "Client", "Server"] {
            let child = spans
                .iter()
                .find(|it| it[parent] == span[id])
                .expect(&output);
            assert_eq!(
                [child[trace], child[kind]],
                [span[trace], wanted],
                "{output}"
            );
            span = child;
        }
    }
}

fn serve_a_file(address: &str, folder: &Path) {
    const LEN: usize = 48 << 20;
    let path = folder.join(format!("weights-{}", process::id()));
    fs::write(
        &path,
        Vec::from_iter(0..251).repeat(LEN / 251 + 1).split_at(LEN).0,
    )
    .unwrap();
    let output = start!("model-file", address, &path).ends_with(0);
    fs::remove_file(&path).unwrap();
    start!("model-file", address, &path).ends_with(1);
    let summary = format!("served {LEN} B; {LEN} B moved with no copy\nprivate memory grew by ");
    let grown = output
        .strip_prefix(&summary)
        .and_then(|it| it.strip_suffix(" KiB\n"));
    // The client's buffer, and the connection's own.
    assert!(
        grown.is_some_and(|kib| kib.parse::<usize>().unwrap() < 8 << 10),
        "{output}"
    );
}

#[test]
fn a_mapped_file_is_served_from_the_page_cache() {
    serve_a_file("mem://demo", env!("CARGO_TARGET_TMPDIR").as_ref());
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn a_mapped_file_is_served_from_the_page_cache_on_a_device() {
    serve_a_file(&device_address(), &env::temp_dir());
}

#[cfg(feature = "metrics")]
#[test]
fn prometheus_gets_every_kind_of_metric() {
    let output = start!("prometheus", "mem://demo").ends_with(0);
    let value = |series: &str| -> f64 {
        let line = output.lines().find(|line| line.starts_with(series));
        let line = line.unwrap_or_else(|| panic!("no {series} in:\n{output}"));
        line.rsplit(' ').next().unwrap().parse().unwrap()
    };
    let labels = r#"{side="client",method="/greeter.v1.Greeter/SayHello""#;
    assert_eq!(
        value(&format!(r#"rdma_rpc_calls_total{labels},code="Ok"}}"#)),
        65.0
    );
    assert!(value(r#"rdma_rpc_calls_total{side="server""#) >= 64.0);
    assert!(value(&format!("rdma_rpc_call_seconds_sum{labels}")) > 0.0);
    assert!(value("rdma_rpc_reconnects_total{cause=") >= 1.0);
    assert!(value("rdma_rpc_credit_stalls_total") >= 1.0);
    assert_eq!(value(r#"rdma_rpc_fallbacks_total{kind="address"}"#), 1.0);
    // No attachment was sent, so the pool is reported as unused.
    assert_eq!(value("rdma_rpc_pool_in_use_bytes"), 0.0);
    value("rdma_rpc_registered_bytes");
}

#[cfg(feature = "metrics")]
#[tokio::test(start_paused = true)]
async fn prometheus_shows_a_suspension() {
    use rdma_rpc::{Channel, Server, test_util::Network};
    use rdma_rpc_examples::{Hello, pb::greeter_server::GreeterServer};

    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _on_this_thread = metrics::set_default_local_recorder(&recorder);
    let shown_after = async |seconds| {
        tokio::time::sleep(std::time::Duration::from_secs(seconds)).await;
        let text = recorder.handle().render();
        [
            "suspended_sessions",
            "suspensions_total",
            "resumptions_total",
        ]
        .map(|name| {
            let prefix = format!("rdma_rpc_{name} ");
            let value = text.lines().find_map(|line| line.strip_prefix(&prefix));
            value.unwrap().parse::<u32>().unwrap()
        })
    };
    let network = Network::new();
    let server = Server::builder().add_service(GreeterServer::new(Hello));
    tokio::spawn(server.bind(network.address()).await.unwrap().serve());
    let builder = Channel::builder(network.address()).resume(std::time::Duration::from_secs(30));
    let _channel = builder.connect().await.unwrap();

    // Both sides count.
    network.partition();
    assert_eq!(shown_after(20).await, [2, 2, 0]);
    network.heal();
    assert_eq!(shown_after(20).await, [0, 2, 2]);
    network.partition();
    assert_eq!(shown_after(100).await, [0, 4, 2]);
}

#[cfg(feature = "metrics")]
#[tokio::test(start_paused = true)]
async fn prometheus_shows_what_became_of_each_transfer() {
    use bytes::Bytes;
    use rdma_rpc::{Channel, Request, Response, Server, Status, raw, test_util::Network};

    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _on_this_thread = metrics::set_default_local_recorder(&recorder);
    let network = Network::new();
    let read = tower::service_fn(async |_: Request<Bytes>| {
        Ok::<_, Status>(Response::new(Bytes::new()).with_attachment(Bytes::from(vec![0; 100_000])))
    });
    let server = Server::builder().fallback_service(raw::Unary::new(read));
    tokio::spawn(server.bind(network.address()).await.unwrap().serve());
    let client = raw::Client::new(Channel::connect(network.address()).await.unwrap());
    let offer = async |seconds| {
        let request = Request::new(Bytes::new()).with_timeout(Duration::from_secs(seconds));
        client
            .unary("/a/Read", request)
            .await
            .unwrap()
            .take_attachment()
            .unwrap()
    };
    offer(1).await.receive().await.unwrap();
    drop(offer(1).await);
    let (_late, lost) = (offer(1).await, offer(600).await);
    tokio::time::sleep(Duration::from_secs(2)).await;
    network.partition();
    lost.receive().await.unwrap_err();

    let text = recorder.handle().render();
    for outcome in ["completed", "declined", "timed_out", "lost"] {
        let labels = format!(
            r#"{{side="client",method="/a/Read",direction="received",outcome="{outcome}"}}"#
        );
        for (name, value) in [
            ("s_total", 1),
            ("_bytes_total", 100_000),
            ("_seconds_count", 1),
        ] {
            assert!(
                text.contains(&format!("rdma_rpc_transfer{name}{labels} {value}\n")),
                "{text}"
            );
        }
    }
    assert!(
        text.contains(r#"{side="server",method="/a/Read",direction="sent",outcome="completed"} 1"#)
    );
}

/// The recorder is a user's code, so it runs under no lock and its panics fail no call.
#[cfg(feature = "metrics")]
#[tokio::test(flavor = "multi_thread")]
async fn prometheus_or_any_recorder_may_call_back_and_panic() {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, SharedString, Unit};
    use rdma_rpc::{Channel, Server, server::ServerHandle};
    use rdma_rpc_examples::{
        Hello, hello,
        pb::{greeter_client::GreeterClient, greeter_server::GreeterServer},
    };

    static CALLS_COUNTED: AtomicUsize = AtomicUsize::new(0);
    struct Careless(Channel, ServerHandle);
    impl metrics::Recorder for Careless {
        fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
            drop((self.0.stats(), self.1.stats()));
            CALLS_COUNTED.fetch_add(usize::from(key.name() == "rdma_rpc_calls_total"), Relaxed);
            std::panic::resume_unwind(Box::new("a test"))
        }
        fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
            Gauge::noop()
        }
        fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
            Histogram::noop()
        }
    }

    let server = Server::builder().add_service(GreeterServer::new(Hello));
    let server = server.bind("mem://recorder").await.unwrap();
    let channel = Channel::builder("mem://recorder").lazy();
    assert!(metrics::set_global_recorder(Careless(channel.clone(), server.handle())).is_ok());
    tokio::spawn(server.serve());
    for _ in 0..10 {
        let client = GreeterClient::new(channel.clone());
        client.say_hello(hello("Ada")).await.unwrap();
    }
    assert_eq!(channel.stats().connections_made, 1);
    assert!(CALLS_COUNTED.load(Relaxed) >= 10);
}

#[cfg(feature = "metrics")]
#[tokio::test(start_paused = true)]
async fn prometheus_shows_waits_for_memory_and_evictions() {
    use std::time::Duration;

    use bytes::Bytes;
    use rdma_rpc::{Channel, Request, Response, Server, Status, raw, test_util::Network};

    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _on_this_thread = metrics::set_default_local_recorder(&recorder);
    let network = Network::new();
    let read = tower::service_fn(async |_: Request<Bytes>| {
        tokio::time::sleep(Duration::from_millis(1)).await;
        Ok::<_, Status>(Response::new(Bytes::new()).with_attachment(Bytes::from(vec![0; 100_000])))
    });
    let server = Server::builder()
        .memory_budget(300_000)
        .fallback_service(raw::Unary::new(read));
    tokio::spawn(server.bind(network.address()).await.unwrap().serve());
    let client = raw::Client::new(Channel::connect(network.address()).await.unwrap());
    let read = || client.unary("/a/Read", Bytes::new());
    let _unread = futures::future::join_all([(); 6].map(|()| read())).await;
    read().await.unwrap_err();

    let text = recorder.handle().render();
    for line in [
        r#"rdma_rpc_memory_wait_seconds_count{memory="replies",outcome="refused"} 1"#,
        r#"rdma_rpc_evictions_total{memory="replies"} 2"#,
    ] {
        assert!(text.contains(line), "{text}");
    }
}
