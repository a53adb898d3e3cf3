//! The figures of a run, for people and as JSON.

use std::{fmt, time::Duration};

use bytesize::ByteSize;
use rdma_rpc::{Address, Stats, TransportStats};
use serde_json::{Value, json};

use super::{Perf, phase::Outcome};

const PERCENTILES: [(&str, f64); 6] = [
    ("min", 0.0),
    ("p50", 0.5),
    ("p90", 0.9),
    ("p99", 0.99),
    ("p999", 0.999),
    ("max", 1.0),
];

/// One side's transport counters, by name.
pub(super) struct Counters([(&'static str, u64); 7]);

impl Counters {
    pub(super) fn sum(all: impl IntoIterator<Item = Stats>) -> Self {
        let mut total = TransportStats::default();
        all.into_iter().for_each(|stats| total += stats.transport);
        Self([
            ("sends", total.sends),
            ("doorbells", total.doorbells),
            ("completions", total.completions),
            ("wakeups", total.wakeups),
            ("credit_stalls", total.credit_stalls),
            ("copied_bytes", total.copied_bytes),
            ("direct_bytes", total.direct_bytes),
        ])
    }

    pub(super) fn since(mut self, earlier: &Self) -> Self {
        for ((_, now), (_, then)) in self.0.iter_mut().zip(earlier.0) {
            *now = now.saturating_sub(then);
        }
        self
    }

    fn sends(&self) -> u64 {
        let [(_, sends), ..] = self.0;
        sends
    }

    fn json(&self) -> Value {
        self.0.into_iter().collect()
    }
}

pub(super) struct Report<'a> {
    pub(super) options: &'a Perf,
    pub(super) address: Address,
    pub(super) device: Option<String>,
    pub(super) outcome: Outcome,
    pub(super) client: Counters,
    pub(super) server: Option<Counters>,
    pub(super) registered_bytes: usize,
}

impl Report<'_> {
    pub(super) fn json(&self) -> Value {
        let mut json = json!({
            "address": self.address.to_string(),
            "device": self.device,
            "size": self.options.size,
            "attachment": self.options.attachment,
            "pages": self.options.pages,
            "in_flight": self.options.callers(),
            "connections": self.options.connections,
            "threads": self.options.threads,
            "calls": self.calls(),
            "errors": self.outcome.errors,
            "seconds": self.outcome.elapsed.as_secs_f64(),
            "calls_per_sec": (self.calls_per_sec() * 1e3).round() / 1e3,
            "bytes_per_sec": self.bytes_per_sec(),
            "sends_per_call": (self.sends_per_call() * 1e4).round() / 1e4,
            "registered_bytes": self.registered_bytes,
            "client": self.client.json(),
            "server": self.server.as_ref().map(Counters::json),
        });
        for (name, quantile) in PERCENTILES {
            let nanos = self.outcome.nanos.value_at_quantile(quantile);
            json[format!("{name}_us")] = json!(nanos as f64 / 1e3);
        }
        json
    }

    fn calls(&self) -> u64 {
        self.outcome.nanos.len()
    }

    fn calls_per_sec(&self) -> f64 {
        self.calls() as f64 / self.outcome.elapsed.as_secs_f64()
    }

    fn bytes_per_sec(&self) -> u64 {
        (self.calls_per_sec() * 2.0 * self.options.payload() as f64) as u64
    }

    fn sends_per_call(&self) -> f64 {
        let sends = self.client.sends() + self.server.as_ref().map_or(0, Counters::sends);
        sends as f64 / self.calls().max(1) as f64
    }

    /// A bar for each doubling of the latency, from the first that has a call.
    fn histogram(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.outcome.nanos.iter_log(1000, 2.0);
        for row in rows.skip_while(|row| row.count_since_last_iteration() == 0) {
            let count = row.count_since_last_iteration();
            let bar = "#".repeat((count * 40).div_ceil(self.calls()) as usize);
            let bound = Duration::from_nanos(row.value_iterated_to() + 1);
            write!(f, "\n  < {bound:>9.1?} {bar:40} {count}")?;
        }
        Ok(())
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (options, outcome) = (self.options, &self.outcome);
        let kind = match (options.attachment, options.pages) {
            (_, Some(count)) => format!("pages, {count} to an attachment"),
            (true, None) => "attachments".into(),
            (false, None) => "messages".into(),
        };
        let sides = match self.server {
            Some(_) => "client and server",
            None => "client only",
        };
        let device = self.device.as_deref().unwrap_or("an unknown device");
        writeln!(f, "server      {} on {device}", self.address)?;
        writeln!(
            f,
            "load        {} {kind}; in flight {}, connections {}, threads {}",
            ByteSize(options.size as u64),
            options.callers(),
            options.connections,
            options.threads,
        )?;
        let (calls, elapsed, errors) = (self.calls(), outcome.elapsed, outcome.errors);
        writeln!(f, "calls       {calls} in {elapsed:.2?}, {errors} errors")?;
        let (rate, bytes) = (self.calls_per_sec(), ByteSize(self.bytes_per_sec()));
        writeln!(f, "rate        {rate:.0} calls/s, {bytes}/s both ways")?;
        let sends = self.sends_per_call();
        writeln!(f, "sends/call  {sends:.3} ({sides})")?;
        writeln!(f, "registered  {}", ByteSize(self.registered_bytes as u64))?;
        write!(f, "latency   ")?;
        for (name, quantile) in PERCENTILES {
            let latency = Duration::from_nanos(outcome.nanos.value_at_quantile(quantile));
            write!(f, "  {name} {latency:.1?}")?;
        }
        self.histogram(f)
    }
}
