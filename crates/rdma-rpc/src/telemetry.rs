//! Reports to the `metrics` crate. Without that feature, none of this is on a call's path.

#![cfg_attr(not(feature = "metrics"), expect(unused_variables))]

use std::time::Duration;

use rdma_transport::link::Counters;

use crate::{
    Code, Error, Method,
    proto::{Report, Side},
};

#[cfg(feature = "metrics")]
fn label(side: Side) -> &'static str {
    match side {
        Side::Client => "client",
        Side::Server => "server",
    }
}

/// The recorder is the user's code, and no call or connection depends on it.
#[cfg(feature = "metrics")]
fn record(measure: impl FnOnce()) {
    let _ = crate::user_code::run("the metrics recorder", measure);
}

/// Times each call of one connection, from its start to its last frame.
#[derive(Default)]
pub(crate) struct CallMeters(Vec<Option<(Method, std::time::Instant)>>);

/// Something to tell the recorder, once no lock is held.
pub(crate) enum Measurement {
    Call(Method, Code, Duration),
    TurnedAway(Method, Code),
    AttachmentCopied,
}

impl CallMeters {
    pub(crate) fn on_report(&mut self, report: Report) -> Option<Measurement> {
        match report {
            Report::Began(key, method) => {
                self.0.resize(self.0.len().max(key.index() + 1), None);
                self.0[key.index()] = Some((method, std::time::Instant::now()));
                None
            }
            Report::Ended(key, code) => {
                let (method, began) = self.0.get_mut(key.index())?.take()?;
                Some(Measurement::Call(method, code, began.elapsed()))
            }
            Report::TurnedAway(method, code) => Some(Measurement::TurnedAway(method, code)),
            Report::AttachmentCopied => Some(Measurement::AttachmentCopied),
        }
    }
}

impl Measurement {
    pub(crate) fn record(self, side: Side) {
        match self {
            Self::Call(method, code, time) => {
                #[cfg(feature = "metrics")]
                record(|| {
                    let (side, method) = (label(side), count_call(side, &method, code));
                    metrics::histogram!("rdma_rpc_call_seconds", "side" => side, "method" => method)
                        .record(time);
                });
            }
            Self::TurnedAway(method, code) => call_turned_away(side, &method, code),
            Self::AttachmentCopied => fallback("attachment"),
        }
    }
}

/// A call has failed without ever having a place on a connection, so it has no time.
#[cold]
pub(crate) fn call_turned_away(side: Side, method: &Method, code: Code) {
    #[cfg(feature = "metrics")]
    record(|| drop(count_call(side, method, code)));
}

/// Returns the method's label.
#[cfg(feature = "metrics")]
fn count_call(side: Side, method: &Method, code: Code) -> std::sync::Arc<str> {
    let (side, name) = (label(side), method_label(side, method, code));
    let (method, code) = (name.clone(), code.to_string());
    metrics::counter!("rdma_rpc_calls_total", "side" => side, "method" => method, "code" => code)
        .increment(1);
    name
}

/// A client chooses the names that a server sees, so a server labels only methods that have
/// succeeded, and only so many.
#[cfg(feature = "metrics")]
fn method_label(side: Side, method: &Method, code: Code) -> std::sync::Arc<str> {
    use std::{
        cell::RefCell,
        collections::BTreeSet,
        sync::{Arc, Mutex},
    };
    static KNOWN: Mutex<BTreeSet<Arc<str>>> = Mutex::new(BTreeSet::new());
    thread_local! {
        /// This thread's own copies, so that a call takes no lock and shares no count of references.
        static SEEN: RefCell<BTreeSet<Arc<str>>> = const { RefCell::new(BTreeSet::new()) };
    }
    let path = method.path();
    if let Ok(Some(label)) = SEEN.try_with(|seen| seen.borrow().get(path).cloned()) {
        return label;
    }
    let mut known = crate::sync::lock(&KNOWN);
    if !known.contains(path) {
        if known.len() >= 1024 || side == Side::Server && code != Code::Ok {
            return "other".into();
        }
        known.insert(path.into());
    }
    let _ = SEEN.try_with(|seen| seen.borrow_mut().insert(path.into()));
    path.into()
}

/// Passes on the growth of one connection's counters.
#[derive(Default)]
pub(crate) struct ConnectionMeter(
    #[cfg(feature = "metrics")] Option<(crate::TransportStats, std::time::Instant)>,
);

impl ConnectionMeter {
    /// Called with each turn of the connection, which keepalive gives to an idle one too. What it
    /// returns tells the recorder.
    #[cfg(not(feature = "metrics"))]
    pub(crate) fn update(&mut self, counters: &Counters, last: bool) -> Option<fn()> {
        None
    }

    #[cfg(feature = "metrics")]
    pub(crate) fn update(
        &mut self,
        counters: &Counters,
        last: bool,
    ) -> Option<impl FnOnce() + use<>> {
        const PAUSE: Duration = Duration::from_millis(100);
        let now = counters.snapshot();
        let before = self.0.map(|(stats, _)| stats).unwrap_or_default();
        let (suspensions, resumptions) = (
            now.suspensions - before.suspensions,
            now.resumptions - before.resumptions,
        );
        let is_recent = self.0.is_some_and(|(_, at)| at.elapsed() < PAUSE);
        if is_recent && !last && suspensions + resumptions == 0 {
            return None;
        }
        self.0 = Some((now, std::time::Instant::now()));
        let measure = move || {
            let add = |name: &'static str, growth| metrics::counter!(name).increment(growth);
            add("rdma_rpc_suspensions_total", suspensions);
            add("rdma_rpc_resumptions_total", resumptions);
            let given_up = u64::from(last && now.suspensions > now.resumptions);
            metrics::gauge!("rdma_rpc_suspended_sessions")
                .increment(suspensions as f64 - (resumptions + given_up) as f64);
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
        };
        Some(move || record(measure))
    }
}

/// A channel is about to connect again because of `cause`.
pub(crate) fn reconnect(cause: &Error) {
    #[cfg(feature = "metrics")]
    record(|| {
        let cause = format!("{:?}", cause.kind());
        metrics::counter!("rdma_rpc_reconnects_total", "cause" => cause).increment(1);
    });
}

pub(crate) fn copied(reason: &'static str) {
    #[cfg(feature = "metrics")]
    record(|| metrics::counter!("rdma_rpc_copies_total", "reason" => reason).increment(1));
}

/// Something took the slower way: `"address"` for a channel, or `"attachment"`.
pub(crate) fn fallback(kind: &'static str) {
    #[cfg(feature = "metrics")]
    record(|| metrics::counter!("rdma_rpc_fallbacks_total", "kind" => kind).increment(1));
}
