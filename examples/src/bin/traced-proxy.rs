//! `traced-proxy ADDRESS` sends two calls through a proxy, and prints the spans of their traces. Each side's log goes
//! to standard error.
//!
//! It needs rdma-rpc's `opentelemetry` feature. A real program would export its spans with opentelemetry-otlp.

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::{
    error::OTelSdkResult,
    trace::{SdkTracerProvider, SpanData, SpanExporter},
};
use rdma_rpc::{Channel, Server, trace::TraceLayer};
use rdma_rpc_examples::{
    Hello, Outcome, address, hello,
    pb::{greeter_client::GreeterClient, greeter_server::GreeterServer},
    run,
};
use tower::Layer;
use tracing::{Instrument, Level};
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

#[derive(Debug)]
struct Print;

impl SpanExporter for Print {
    async fn export(&self, spans: Vec<SpanData>) -> OTelSdkResult {
        for span in spans {
            let (trace, own) = (span.span_context.trace_id(), span.span_context.span_id());
            println!(
                "trace {trace} span {own} parent {} {:?} {}",
                span.parent_span_id, span.span_kind, span.name
            );
        }
        Ok(())
    }
}

async fn trace() -> Outcome {
    let provider = SdkTracerProvider::builder()
        .with_simple_exporter(Print)
        .build();
    let wanted = [
        ("rdma_rpc::trace", Level::INFO),
        (module_path!(), Level::INFO),
    ];
    tracing_subscriber::registry()
        .with(tracing_opentelemetry::layer().with_tracer(provider.tracer("example")))
        .with(tracing_subscriber::fmt::layer().with_writer(std::io::stderr))
        .with(Targets::from_iter(wanted))
        .init();
    let (on_client, on_server) = (
        TraceLayer::client().propagate_context(),
        TraceLayer::server().propagate_context(),
    );

    let server = Server::builder()
        .layer(on_server)
        .add_service(GreeterServer::new(Hello));
    let server = server.bind("mem://behind-the-proxy").await?;
    let backend = on_client.layer(Channel::builder(server.local_address()).lazy());
    tokio::spawn(server.serve());

    let proxy = Server::builder().layer(on_server).fallback_service(backend);
    let proxy = proxy.bind(address()).await?;
    let client =
        GreeterClient::new(on_client.layer(Channel::builder(proxy.local_address()).lazy()));
    tokio::spawn(proxy.serve());

    for name in ["first", "second"] {
        client
            .say_hello(hello(name))
            .instrument(tracing::info_span!("errand"))
            .await?;
    }
    Ok(provider.shutdown()?)
}

fn main() -> std::process::ExitCode {
    run(trace())
}
