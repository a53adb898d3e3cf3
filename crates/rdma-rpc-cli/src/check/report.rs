//! What `check` found, as lines for a bug report or as JSON.

use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use rdma_rpc::RailStats;
use serde_json::{Value, json};

use super::pb::{Device, Host};
use crate::output;

pub(super) enum Outcome {
    Passed(String),
    Fault(String),
    Skipped(String),
}

/// Lines are printed as they become known, and JSON at the end.
pub(super) struct Report {
    as_json: bool,
    json: Value,
    results: Vec<Value>,
    faults: usize,
}

impl Report {
    pub(super) fn start(address: &str, as_json: bool) -> Result<Self> {
        let report = Self {
            as_json,
            json: json!({ "address": address, "client": null, "server": null, "speed": null }),
            results: Vec::new(),
            faults: 0,
        };
        report.line(&format!("rdma-rpc check {address}"))?;
        Ok(report)
    }

    /// Much of the text comes from the server.
    fn line(&self, text: &str) -> Result<()> {
        match self.as_json {
            true => Ok(()),
            false => output::line(output::escaped(text)),
        }
    }

    pub(super) fn host(&mut self, role: &str, host: &Host) -> Result<()> {
        self.json[role] = json!({
            "version": host.version,
            "kernel": host.kernel,
            "architecture": host.architecture,
            "locked_memory_limit": host.locked_memory_limit,
            "open_files_limit": host.open_files_limit,
            "device": host.device.as_ref().map(device_json),
        });
        let Host {
            version,
            kernel,
            architecture,
            open_files_limit,
            ..
        } = host;
        let locked = host.locked_memory_limit;
        let locked = locked.map_or("unlimited".into(), |bytes| ByteSize(bytes).to_string());
        self.line(&format!(
            "{role}  rdma-rpc {version} on {kernel}, {architecture}"
        ))?;
        self.line(&format!(
            "        locked memory {locked}, open files {open_files_limit}"
        ))?;
        let lines = host.device.iter().flat_map(device_lines);
        lines
            .into_iter()
            .try_for_each(|text| self.line(&format!("        {text}")))
    }

    pub(super) fn rails(&mut self, rails: &[RailStats]) -> Result<()> {
        self.json["rails"] = rails.iter().map(rail_json).collect();
        rails
            .iter()
            .try_for_each(|it| self.line(&format!("        {}", rail_line(it))))
    }

    pub(super) fn speed(&mut self, figures: Value) {
        self.json["speed"] = figures;
    }

    /// Returns whether it was no fault.
    pub(super) fn result(&mut self, name: &str, outcome: Outcome, took: Duration) -> Result<bool> {
        let (mark, word, detail) = match &outcome {
            Outcome::Passed(detail) => ("ok", "passed", detail),
            Outcome::Fault(detail) => ("FAULT", "fault", detail),
            Outcome::Skipped(detail) => ("skipped", "skipped", detail),
        };
        let seconds = took.as_millis() as f64 / 1e3;
        self.line(&format!("{mark:7} {name:13} {seconds:5.1} s  {detail}"))?;
        self.results
            .push(json!({ "name": name, "outcome": word, "detail": detail, "seconds": seconds }));
        let is_fault = matches!(outcome, Outcome::Fault(_));
        self.faults += usize::from(is_fault);
        Ok(!is_fault)
    }

    /// Returns whether there was no fault at all.
    pub(super) fn finish(mut self) -> Result<bool> {
        let passed = self.faults == 0;
        self.line(&match self.faults {
            0 => "passed".into(),
            1 => "FAILED, with 1 fault".into(),
            faults => format!("FAILED, with {faults} faults"),
        })?;
        if self.as_json {
            self.json["passed"] = passed.into();
            self.json["results"] = self.results.into();
            output::line(output::escaped(&self.json.to_string()))?;
        }
        Ok(passed)
    }
}

fn rail_json(rail: &RailStats) -> Value {
    let (local, peer) = rail.addresses.unzip();
    json!({
        "device": &*rail.device,
        "local": local,
        "peer": peer,
        "queue_pairs": rail.queue_pairs,
        "sent_bytes": rail.sent_bytes,
        "received_bytes": rail.received_bytes,
        "failures": rail.failures,
        "last_error": rail.last_error.as_ref().map(ToString::to_string),
    })
}

fn rail_line(rail: &RailStats) -> String {
    let ends = rail
        .addresses
        .map(|(local, peer)| format!(", {local} to {peer}"));
    let state = match (rail.queue_pairs, &rail.last_error) {
        (0, Some(error)) => format!("not in use: {error}"),
        (0, None) => "not in use".into(),
        _ => format!(
            "sent {}, received {}",
            ByteSize(rail.sent_bytes),
            ByteSize(rail.received_bytes)
        ),
    };
    format!("{}{}: {state}", rail.device, ends.unwrap_or_default())
}

fn device_json(device: &Device) -> Value {
    json!({
        "name": device.name,
        "provider": device.provider,
        "firmware": device.firmware,
        "vendor_id": device.vendor_id,
        "part_id": device.part_id,
        "fabric": device.fabric,
        "mtu": device.mtu,
        "max_inline": device.max_inline,
        "max_queue_pairs": device.max_queue_pairs,
        "max_queue_depth": device.max_queue_depth,
        "max_completions": device.max_completions,
        "max_segments": device.max_segments,
        "max_regions": device.max_regions,
    })
}

fn device_lines(device: &Device) -> [String; 2] {
    let Device {
        name,
        provider,
        firmware,
        vendor_id,
        part_id,
        fabric,
        mtu,
        ..
    } = device;
    let inline = device
        .max_inline
        .map_or("unknown".into(), |bytes| format!("{bytes} B"));
    [
        format!(
            "{name}: provider {provider} ({vendor_id:04x}:{part_id:04x}), firmware {firmware}, {fabric}, MTU {mtu}"
        ),
        format!(
            "limits: inline {inline}, queue pairs {}, depth {}, completions {}, segments {}, regions {}",
            device.max_queue_pairs,
            device.max_queue_depth,
            device.max_completions,
            device.max_segments,
            device.max_regions,
        ),
    ]
}
