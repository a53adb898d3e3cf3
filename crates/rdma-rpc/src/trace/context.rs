//! W3C trace context in a call's headers.

use opentelemetry::{
    Context,
    propagation::{Extractor, Injector, TextMapPropagator},
};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::{Span, field::Empty};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::{Body, Code, Request, metadata::MetadataMap, proto::Side};

struct Headers<'a>(&'a mut MetadataMap);

impl Extractor for Headers<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.iter().map(|(key, _)| key).collect()
    }
}

impl Injector for Headers<'_> {
    /// A request that a proxy passes on has its own caller's already.
    fn set(&mut self, key: &str, value: String) {
        match value.is_empty() {
            true => self.0.remove(key),
            false => self.0.insert(key, value.into()),
        };
    }
}

pub(super) fn span_of(side: Side, request: &mut Request<Body>) -> Span {
    // Not the span that a server is in, which is its connection's and would join unrelated calls in one trace.
    let parent = (side == Side::Client)
        .then(Span::current)
        .and_then(|it| it.id());
    let method = request.method().path().trim_start_matches('/');
    let span = tracing::info_span!(
        target: "rdma_rpc::trace",
        parent: parent,
        "rpc",
        otel.name = method,
        otel.kind = side.name(),
        otel.status_code = Empty,
        rpc.system.name = "rdma-rpc",
        rpc.method = method,
        rpc.response.status_code = Empty,
    );
    let (format, headers) = (
        TraceContextPropagator::new(),
        &mut Headers(request.metadata_mut()),
    );
    match side {
        // Where a filter has turned this span off, the caller's still links the two sides.
        Side::Client => format.inject_context(&span.clone().or_current().context(), headers),
        // It fails only if nothing records the span.
        Side::Server => _ = span.set_parent(format.extract_with_context(&Context::new(), headers)),
    }
    span
}

pub(super) fn record_end(span: &Span, code: Code, is_error: bool) {
    span.record("rpc.response.status_code", tracing::field::display(code));
    if is_error {
        span.record("otel.status_code", "error");
    }
}
