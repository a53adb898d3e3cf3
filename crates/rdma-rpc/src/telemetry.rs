//! Reports to the `metrics` crate. Without that feature, all of this compiles to nothing.

#![cfg_attr(not(feature = "metrics"), expect(unused_variables))]

use rdma_transport::internal::Counters;

use crate::{Code, Error, Method, session::Role};

#[cfg(feature = "metrics")]
fn side(role: Role) -> &'static str {
    match role {
        Role::Client => "client",
        Role::Server => "server",
    }
}

/// Times one call on one connection, from its start to its last frame.
#[derive(Default)]
pub(crate) struct CallMeter(#[cfg(feature = "metrics")] Option<(Method, std::time::Instant)>);

impl CallMeter {
    #[inline]
    pub(crate) fn start(&mut self, method: &Method) {
        #[cfg(feature = "metrics")]
        self.0.replace((method.clone(), std::time::Instant::now()));
    }

    #[inline]
    pub(crate) fn finish(&mut self, role: Role, code: Code) {
        #[cfg(feature = "metrics")]
        if let Some((method, started)) = self.0.take() {
            let (side, method) = (side(role), count_call(role, &method, code));
            metrics::histogram!("rdma_rpc_call_seconds", "side" => side, "method" => method)
                .record(started.elapsed());
        }
    }
}

/// A call has failed without ever having a place on a connection, so it has no time.
#[cold]
pub(crate) fn call_turned_away(role: Role, method: &Method, code: Code) {
    #[cfg(feature = "metrics")]
    count_call(role, method, code);
}

/// Returns the method's label.
#[cfg(feature = "metrics")]
fn count_call(role: Role, method: &Method, code: Code) -> std::sync::Arc<str> {
    let (side, label) = (side(role), method_label(role, method, code));
    let (method, code) = (label.clone(), code.to_string());
    metrics::counter!("rdma_rpc_calls_total", "side" => side, "method" => method, "code" => code)
        .increment(1);
    label
}

/// A client chooses the names that a server sees, so a server labels only methods that have
/// succeeded, and only so many.
#[cfg(feature = "metrics")]
fn method_label(role: Role, method: &Method, code: Code) -> std::sync::Arc<str> {
    use std::{
        collections::BTreeSet,
        sync::{Arc, Mutex},
    };
    static KNOWN: Mutex<BTreeSet<Arc<str>>> = Mutex::new(BTreeSet::new());
    let mut known = rdma_transport::internal::lock(&KNOWN);
    if let Some(label) = known.get(method.path()) {
        return label.clone();
    }
    if known.len() >= 1024 || role == Role::Server && code != Code::Ok {
        return "other".into();
    }
    let label = Arc::<str>::from(method.path());
    known.insert(label.clone());
    label
}

/// Passes on the growth of one connection's counters.
#[derive(Default)]
pub(crate) struct ConnectionMeter(
    #[cfg(feature = "metrics")] Option<(crate::TransportStats, std::time::Instant)>,
);

impl ConnectionMeter {
    /// Called with each turn of the connection, which keepalive gives to an idle one too.
    #[inline]
    pub(crate) fn update(&mut self, counters: &Counters, last: bool) {
        #[cfg(feature = "metrics")]
        {
            const PAUSE: std::time::Duration = std::time::Duration::from_millis(100);
            if !last && self.0.is_some_and(|(_, at)| at.elapsed() < PAUSE) {
                return;
            }
            let now = counters.snapshot();
            let report = self.0.replace((now, std::time::Instant::now()));
            let before = report.map(|(stats, _)| stats).unwrap_or_default();
            let add = |name: &'static str, growth| metrics::counter!(name).increment(growth);
            add("rdma_rpc_sends_total", now.sends - before.sends);
            add(
                "rdma_rpc_credit_stalls_total",
                now.credit_stalls - before.credit_stalls,
            );
            add(
                "rdma_rpc_copied_bytes_total",
                now.copied_bytes - before.copied_bytes,
            );
            add(
                "rdma_rpc_direct_bytes_total",
                now.direct_bytes - before.direct_bytes,
            );
            let pool = crate::memory::BufferPool::global().stats();
            let set = |name: &'static str, bytes: usize| metrics::gauge!(name).set(bytes as f64);
            set(
                "rdma_rpc_registered_bytes",
                crate::memory::usage().registered_bytes,
            );
            set("rdma_rpc_pool_in_use_bytes", pool.bytes_in_use);
            set("rdma_rpc_pool_idle_bytes", pool.bytes_idle);
        }
    }
}

/// A channel is about to connect again because of `cause`.
pub(crate) fn reconnect(cause: &Error) {
    #[cfg(feature = "metrics")]
    metrics::counter!("rdma_rpc_reconnects_total", "cause" => format!("{:?}", cause.kind()))
        .increment(1);
}

/// Something took the slower way: `"address"` for a channel, or `"attachment"`.
pub(crate) fn fallback(kind: &'static str) {
    #[cfg(feature = "metrics")]
    metrics::counter!("rdma_rpc_fallbacks_total", "kind" => kind).increment(1);
}
