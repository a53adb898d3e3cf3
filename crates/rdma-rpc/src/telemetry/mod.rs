//! Reports to the `metrics` crate. Without that feature, none of this is on a call's path.

#![cfg_attr(not(feature = "metrics"), expect(unused_variables))]

mod connection;
#[cfg(feature = "metrics")]
pub(crate) mod gauges;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

pub(crate) use self::connection::ConnectionMeter;
use crate::{
    Code, Error, Method,
    admission::Direction,
    proto::{Ending, Purpose, Report, Side, Transfer},
};

/// The recorder is the user's code, and no call or connection depends on it.
#[cfg(feature = "metrics")]
fn record(measure: impl FnOnce()) {
    let _ = crate::user_code::run("the metrics recorder", measure);
}

/// Times each call of one connection, from its start to its last frame, and each transfer from its offer
/// to its end. A transfer may outlive its call.
#[derive(Default)]
pub(crate) struct CallMeters {
    calls: Vec<Option<(Method, Instant)>>,
    transfers: BTreeMap<Transfer, Offered>,
}

#[cfg_attr(not(feature = "metrics"), expect(dead_code))]
pub(crate) struct Offered {
    method: Method,
    purpose: Purpose,
    len: usize,
    at: Instant,
}

/// Something to tell the recorder, once no lock is held.
pub(crate) enum Measurement {
    CallBegan,
    Call(Method, Code, Duration),
    TurnedAway(Method, Code),
    AttachmentCopied,
    Transfer(Transfer, Offered, Ending, Duration),
}

impl CallMeters {
    pub(crate) fn on_report(&mut self, report: Report, side: Side) -> Option<Measurement> {
        match report {
            Report::Began(key, method) => {
                self.calls
                    .resize(self.calls.len().max(key.index() + 1), None);
                self.calls[key.index()] = Some((method, Instant::now()));
                #[cfg(feature = "metrics")]
                gauges::calls(side).add(1);
                Some(Measurement::CallBegan)
            }
            Report::Ended(key, code) => {
                let (method, began) = self.calls.get_mut(key.index())?.take()?;
                #[cfg(feature = "metrics")]
                gauges::calls(side).add(-1);
                Some(Measurement::Call(method, code, began.elapsed()))
            }
            Report::TurnedAway(method, code) => Some(Measurement::TurnedAway(method, code)),
            Report::AttachmentCopied => Some(Measurement::AttachmentCopied),
            Report::Offered(transfer, key, purpose, len) => {
                let (method, at) = (
                    self.calls.get(key.index())?.as_ref()?.0.clone(),
                    Instant::now(),
                );
                self.transfers.insert(
                    transfer,
                    Offered {
                        method,
                        purpose,
                        len,
                        at,
                    },
                );
                None
            }
            Report::Resolved(transfer, ending) => {
                let offered = self.transfers.remove(&transfer)?;
                let time = offered.at.elapsed();
                Some(Measurement::Transfer(transfer, offered, ending, time))
            }
        }
    }
}

impl Measurement {
    pub(crate) fn record(self, side: Side) {
        #[cfg(feature = "metrics")]
        if let Self::CallBegan | Self::Call(..) = self {
            gauges::calls(side).publish();
        }
        match self {
            Self::CallBegan => {}
            Self::Call(method, code, time) => {
                #[cfg(feature = "metrics")]
                record(|| {
                    let (side, method) = (side.name(), count_call(side, &method, code));
                    metrics::histogram!("rdma_rpc_call_seconds", "side" => side, "method" => method)
                        .record(time);
                });
            }
            Self::TurnedAway(method, code) => call_turned_away(side, &method, code),
            Self::AttachmentCopied => fallback("attachment"),
            Self::Transfer(transfer, offered, ending, time) => {
                #[cfg(feature = "metrics")]
                record(|| record_transfer(side, transfer, &offered, ending, time));
            }
        }
    }
}

#[cfg(feature = "metrics")]
fn record_transfer(
    side: Side,
    transfer: Transfer,
    offered: &Offered,
    ending: Ending,
    time: Duration,
) {
    let Offered {
        method,
        purpose,
        len,
        ..
    } = offered;
    // Only a handler sends one, or takes an attachment.
    let (direction, is_served) = match transfer {
        Transfer::Sent(_) => ("sent", true),
        Transfer::Received(_) => (
            "received",
            ending == Ending::Completed && *purpose == Purpose::Attachment,
        ),
    };
    let outcome = match ending {
        Ending::Completed => "completed",
        Ending::Declined => "declined",
        Ending::Withdrawn => "withdrawn",
        Ending::TimedOut => "timed_out",
        Ending::Evicted => "evicted",
        Ending::Failed => "failed",
        Ending::Lost => "lost",
    };
    let labels = vec![
        metrics::Label::new("side", side.name()),
        metrics::Label::new("method", method_label(side, method, is_served)),
        metrics::Label::new("direction", direction),
        metrics::Label::new("outcome", outcome),
    ];
    metrics::counter!("rdma_rpc_transfers_total", labels.clone()).increment(1);
    metrics::counter!("rdma_rpc_transfer_bytes_total", labels.clone()).increment(*len as u64);
    metrics::histogram!("rdma_rpc_transfer_seconds", labels).record(time);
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
    let (side, name) = (side.name(), method_label(side, method, code == Code::Ok));
    let (method, code) = (name.clone(), code.to_string());
    metrics::counter!("rdma_rpc_calls_total", "side" => side, "method" => method, "code" => code)
        .increment(1);
    name
}

/// A client chooses the names that a server sees, so a server labels only methods that it has been
/// seen to serve, and only so many.
#[cfg(feature = "metrics")]
fn method_label(side: Side, method: &Method, is_served: bool) -> std::sync::Arc<str> {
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
        if known.len() >= 1024 || side == Side::Server && !is_served {
            return "other".into();
        }
        known.insert(path.into());
    }
    let _ = SEEN.try_with(|seen| seen.borrow_mut().insert(path.into()));
    path.into()
}

pub(crate) fn ejection(reason: &'static str) {
    #[cfg(feature = "metrics")]
    record(|| metrics::counter!("rdma_rpc_ejections_total", "reason" => reason).increment(1));
}

pub(crate) fn hedge() {
    #[cfg(feature = "metrics")]
    record(|| metrics::counter!("rdma_rpc_hedges_total").increment(1));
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

#[cfg(feature = "metrics")]
fn memory_label(direction: Direction) -> &'static str {
    match direction {
        Direction::Requests => "requests",
        Direction::Replies => "replies",
    }
}

/// A wait for room in a server's budget has ended.
pub(crate) fn memory_wait(direction: Direction, time: Duration, is_granted: bool) {
    #[cfg(feature = "metrics")]
    record(|| {
        let outcome = if is_granted { "granted" } else { "refused" };
        let labels = [("memory", memory_label(direction)), ("outcome", outcome)];
        metrics::histogram!("rdma_rpc_memory_wait_seconds", &labels).record(time);
    });
}

pub(crate) fn evicted(direction: Direction, calls: usize) {
    #[cfg(feature = "metrics")]
    record(|| {
        metrics::counter!("rdma_rpc_evictions_total", "memory" => memory_label(direction))
            .increment(calls as u64);
    });
}
