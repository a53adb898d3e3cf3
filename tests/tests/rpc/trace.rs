//! What the trace layer logs.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::TryStreamExt;
use rdma_rpc::{Request, Server, trace::TraceLayer};
use rdma_rpc_tests::{
    Probe, Rig, order,
    pb::{Fate, Order, probe_client::ProbeClient, probe_server::ProbeServer},
    settle,
};
use rdma_transport::testing::Sim;
use tower::Layer;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn each_call_is_logged_once_on_each_side_with_how_it_ended() {
    let log = Log::default();
    let (writer, filter) = (
        log.clone(),
        "rdma_rpc::trace=info".parse::<Targets>().unwrap(),
    );
    let format = fmt::layer()
        .with_ansi(false)
        .with_writer(move || writer.clone());
    let _on_this_thread = tracing_subscriber::registry()
        .with(format)
        .with(filter)
        .set_default();
    let server = Server::builder()
        .layer(TraceLayer::server())
        .add_service(ProbeServer::new(Probe::default()));
    let rig = Rig::serve(
        server.bind(Sim::new().address()).await.unwrap(),
        &Probe::default(),
    );
    let client = ProbeClient::new(TraceLayer::client().layer(rig.connect().await.1));
    let assert_logged = async |level: &str, parts: &[&str]| {
        settle().await;
        let text = String::from_utf8(std::mem::take(&mut *log.0.lock().unwrap())).unwrap();
        assert_eq!(text.lines().count(), 2, "{text}");
        for side in ["client", "server"] {
            let line = text
                .lines()
                .find(|it| it.contains(&format!("side=\"{side}\"")))
                .unwrap();
            assert!(
                parts.iter().chain([&level]).all(|it| line.contains(it)),
                "{line}"
            );
        }
    };
    let fated = |fate: Fate| Order {
        fate: fate.into(),
        count: 3,
        delay_ms: 7,
        ..order(0, 1)
    };

    client.run(fated(Fate::Succeed)).await.unwrap();
    let peer = format!("peer={}", rig.address);
    assert_logged(
        "INFO",
        &["method=/probe.v1.Probe/Run ", "code=Ok elapsed=7ms", &peer],
    )
    .await;
    client.run(fated(Fate::Panic)).await.unwrap_err();
    assert_logged("WARN", &["code=Internal"]).await;
    let hanging = || Request::new(fated(Fate::Hang));
    client
        .run(hanging().with_timeout(Duration::from_secs(1)))
        .await
        .unwrap_err();
    assert_logged("WARN", &["code=DeadlineExceeded elapsed=1s"]).await;
    tokio::time::timeout(Duration::from_secs(1), client.run(hanging()))
        .await
        .unwrap_err();
    assert_logged("INFO", &["code=Cancelled"]).await;

    let download = async |fate| {
        client
            .download(fated(fate))
            .await?
            .into_inner()
            .try_collect::<Vec<_>>()
            .await
    };
    assert_eq!(download(Fate::Succeed).await.unwrap().len(), 3);
    assert_logged("INFO", &["Download", "code=Ok"]).await;
    download(Fate::Fail).await.unwrap_err();
    assert_logged("INFO", &["code=Aborted", "error=Aborted: as ordered"]).await;
}
