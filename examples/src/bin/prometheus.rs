//! `prometheus ADDRESS` causes a fallback, a reconnect and some load, and prints the metrics.
//!
//! A real service returns `render()` from its `/metrics` route, or turns on the exporter's
//! `http-listener` feature.

use futures::future::try_join_all;
use metrics_exporter_prometheus::PrometheusBuilder;
use rdma_rpc::{Channel, Server, channel::ChannelState};
use rdma_rpc_examples::{
    Hello, Outcome, address, hello,
    pb::{greeter_client::GreeterClient, greeter_server::GreeterServer},
    run,
};

async fn measure() -> Outcome {
    // This, and rdma-rpc's `metrics` feature, are all that it takes.
    let prometheus = PrometheusBuilder::new().install_recorder()?;

    let server = || {
        Server::builder()
            .slots(3)
            .add_service(GreeterServer::new(Hello))
    };
    let (main, spare) = (
        server().bind(address()).await?,
        server().bind("mem://spare").await?,
    );
    let (address, handle) = (main.local_address().clone(), main.handle());
    let serving = tokio::spawn(main.serve());
    tokio::spawn(spare.serve());

    let channel = Channel::builder(address)
        .fallback("mem://spare")
        .connect()
        .await?;
    let client = GreeterClient::new(channel.clone());
    // With only three slots at the server, these have to wait for credits.
    try_join_all((0..64).map(|_| client.say_hello(hello("x".repeat(30_000))))).await?;

    handle.shutdown();
    serving.await??;
    let on_spare =
        |state: &_| matches!(state, ChannelState::Ready(peer) if peer.address().host() == "spare");
    channel.wait_for(on_spare).await;
    client.say_hello(hello("spare")).await?;

    print!("{}", prometheus.render());
    Ok(())
}

fn main() -> std::process::ExitCode {
    run(measure())
}
