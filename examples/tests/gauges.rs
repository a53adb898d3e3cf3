//! Every gauge is true when it is read. They are of the whole process, so this test has one to itself.

#![cfg(feature = "metrics")]

use std::time::Duration;

use bytes::Bytes;
use metrics_exporter_prometheus::PrometheusBuilder;
use rdma_rpc::{Channel, Request, Response, Server, Status, memory::BufferPool, raw};
use tokio::{sync::Semaphore, task::JoinSet};

#[tokio::test]
async fn prometheus_is_up_to_date_with_no_traffic_to_prompt_it() {
    static GO: Semaphore = Semaphore::const_new(0);
    let wait = tower::service_fn(async |_: Request<Bytes>| {
        GO.acquire().await.unwrap().forget();
        Ok::<_, Status>(Response::new(Bytes::new()))
    });
    let server = Server::builder()
        .no_keepalive()
        .fallback_service(raw::Unary::new(wait));
    let server = server.bind("mem://gauges").await.unwrap();
    let handle = server.handle();
    tokio::spawn(server.serve());
    let builder = Channel::builder("mem://gauges").no_keepalive();
    let early = builder.clone().connect().await.unwrap();

    let prometheus = PrometheusBuilder::new().install_recorder().unwrap();
    let value = |series: &str| {
        let (text, prefix) = (prometheus.render(), format!("rdma_rpc_{series} "));
        text.lines()
            .find_map(|line| line.strip_prefix(&prefix)?.parse::<u64>().ok())
    };
    let comes_to = async |series: &str, wanted: u64| {
        for _ in 0..1000 {
            if value(series) == Some(wanted) {
                return;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        panic!("{series} is {:?}, and not {wanted}", value(series));
    };
    let both_come_to = async |name: &str, wanted| {
        comes_to(&format!(r#"{name}{{side="server"}}"#), wanted).await;
        assert_eq!(value(&format!(r#"{name}{{side="client"}}"#)), Some(wanted));
    };

    let channel = builder.connect().await.unwrap();
    both_come_to("connections", 2).await;
    let mut calls = JoinSet::from_iter((0..5).map(|_| {
        let client = raw::Client::new(channel.clone());
        async move { client.unary("/a/Wait", Bytes::new()).await.map(drop) }
    }));
    both_come_to("calls_in_flight", 5).await;
    GO.add_permits(2);
    for _ in 0..2 {
        calls.join_next().await.unwrap().unwrap().unwrap();
    }
    both_come_to("calls_in_flight", 3).await;

    // What came before the recorder is lost, but each of the last SENDs is counted. After a stall, one long
    // sleep could end ahead of the meters' own timers.
    for _ in 0..30 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let sends = || channel.stats().transport.sends + handle.stats().transport.sends;
    let lost = sends() - value("sends_total").unwrap();
    for _ in 0..3 {
        GO.add_permits(1);
        calls.join_next().await.unwrap().unwrap().unwrap();
    }
    comes_to("sends_total", sends() - lost).await;

    drop((channel, early));
    comes_to(r#"connections{side="client"}"#, 0).await;
    both_come_to("connections", 0).await;
    both_come_to("calls_in_flight", 0).await;
    let buffer = BufferPool::global().get(8 << 20).unwrap();
    comes_to("pool_in_use_bytes", 8 << 20).await;
    drop(buffer);
    rdma_rpc::refresh_gauges();
    assert_eq!(
        [value("pool_in_use_bytes"), value("pool_idle_bytes")],
        [Some(0), Some(8 << 20)]
    );
}
