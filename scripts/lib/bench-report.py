"""Turns the results of scripts/bench into the tables and the plot of docs/performance.md.

Usage: bench-report.py RESULTS PAGE OUT FABRIC
"""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

NAMES = {
    "rdma-rpc": "rdma-rpc",
    "bridge": "tonic stubs on rdma-rpc",
    "raw": "raw verbs",
    "ib_send_bw": "`ib_send_bw`",
    "ruapc-rdma": "ruapc on RDMA",
    "ruapc-tcp": "ruapc on TCP",
    "rdma-io-tonic": "rdma-io-tonic",
    "tonic": "tonic on TCP",
}
MIB = 1 << 20

results, page, out = map(Path, sys.argv[1:4])
fabric = sys.argv[4]
runs = defaultdict(lambda: defaultdict(list))
failures = defaultdict(int)
for line in (results / "runs").read_text().splitlines():
    load, who, settings, text = line.split("\t")
    if (result := json.loads(text)) is None:
        failures[f"{NAMES[who]} ({load}, {settings})"] += 1
        continue
    if load == "large":
        # An echo moves its payload twice.
        result["mib"] = result.get("bytes_per_sec", result.get("calls_per_sec", 0) * 2 * MIB) / MIB
    runs[load, who][settings].append(result)


class Figure(NamedTuple):
    value: float
    low: float
    high: float
    settings: str

    def __str__(self):
        return f"{self.value:,.0f} ({self.low:,.0f} to {self.high:,.0f})"


def figure(load, who, field, settings=None):
    """The median and range over the rounds, at the given settings or else at the best."""
    figures = []
    for name, rounds in runs[load, who].items():
        values = [each[field] for each in rounds]
        if settings in (None, name):
            figures.append(Figure(median(values), min(values), max(values), name))
    if not figures:
        sys.exit(f"bench: every run of {who} at {load} failed")
    return (min if field == "p50_us" else max)(figures)


def rate(load, who):
    return figure(load, who, "calls_per_sec").value


def trip(load, who, settings=None):
    return figure(load, who, "p50_us", settings).value


def own(load, field, settings=None):
    return figure(load, "rdma-rpc", field, settings).value


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, cells)) + " |" for cells in lines)


def target(where, measure, value, unit, relation, goal):
    met = value <= goal if relation == "at most" else value >= goal
    shown = f"{value:,.2f}".rstrip("0").rstrip(".") if value < 100 else f"{value:,.0f}"
    return [where, measure, f"{shown}{unit}", f"{relation} {goal:,}{unit}", "yes" if met else "**no**"]


def targets():
    serial, busy, ours = "calls-1", "calls-64", "rdma-rpc"
    over_raw = lambda settings: trip("floor", ours, settings) / trip("floor", "raw", settings)
    best_busy = figure(busy, ours, "calls_per_sec").settings
    rows = [
        ("RDMA", "Round trip over raw verbs, one thread", over_raw("1 thread"), "×", "at most", 1.3),
        ("RDMA", "The same, two threads", over_raw("2 thread"), "×", "at most", 1.3),
        ("RDMA", "The same, one thread, sleeping", trip("sleeping", ours) / trip("sleeping", "raw"), "×", "at most", 1.3),
        ("RDMA", "Round trip, faster than ruapc", trip(serial, "ruapc-rdma") / trip(serial, ours), "×", "at least", 2.5),
        ("RDMA", "Round trip, faster than tonic on TCP", trip(serial, "tonic") / trip(serial, ours), "×", "at least", 2),
        ("RDMA", "Calls/s at 64 in flight, over ruapc", rate(busy, ours) / rate(busy, "ruapc-rdma"), "×", "at least", 3),
        ("RDMA", "The same, over tonic on TCP", rate(busy, ours) / rate(busy, "tonic"), "×", "at least", 6),
        ("RDMA", "The same for the bridge, over rdma-io-tonic", rate(busy, "bridge") / rate(busy, "rdma-io-tonic"), "×", "at least", 2),
        ("RDMA", "1 MiB attachments, of `ib_send_bw`", 100 * own("large", "mib") / figure("large", "ib_send_bw", "mib").value, "%", "at least", 90),
        ("RDMA", "SENDs per call, serial", round(own(serial, "sends_per_call"), 2), "", "at most", 2),
        ("RDMA", "SENDs per call, 64 in flight", own(busy, "sends_per_call", best_busy), "", "at most", 0.25),
        ("RDMA", "Registered memory per idle connection", own("lifecycle", "idle_bytes") / 1024, " KiB", "at most", 160),
        ("RDMA", "Calls/s over 1,000 connections, of that over 100", 100 * rate("connections-1000", ours) / rate("connections-100", ours), "%", "at least", 70),
        ("RDMA", "First good call after a 100 ms outage, median of 21", own("lifecycle", "recovery_p50_ms"), " ms", "at most", 100),
        ("RDMA", "The same, the worst", own("lifecycle", "recovery_max_ms"), " ms", "at most", 100),
        ("`mem://`", "Instructions per call, 64 in flight", own("instructions", "each"), "", "at most", 8000),
        ("`mem://`", "Allocations per call, 64 in flight", own("allocations-64", "each"), "", "at most", 6),
        ("`mem://`", "Allocations per call, serial", own("allocations-1", "each"), "", "at most", 6),
        ("`tcp://`", "Calls/s at 64 in flight, over ruapc", rate("tcp", ours) / rate("tcp", "ruapc-tcp"), "×", "at least", 2),
        ("`tcp://`", "The same, over tonic", rate("tcp", ours) / rate("tcp", "tonic"), "×", "at least", 6),
    ]
    return table(["Where", "Measure", "Result", "Target", "Met"], [target(*row) for row in rows])


def comparison(title, load, field):
    entrants = [(figure(load, who, field), who) for (at, who), found in list(runs.items()) if at == load and found]
    entrants.sort(reverse=field != "p50_us")
    plain = lambda settings: re.sub(r"^2 thread\b", "2 threads", settings).replace(" --", ", --", 1)
    return table([title, "Median (range)", "Best settings"], [[NAMES[who], each, plain(each.settings)] for each, who in entrants])


def growth():
    ratio = lambda more, less, field: f"{own(more, field) / own(less, field):.1f}×"
    kinds = {"size": "Message size, from 1.5 MiB", "streams": "Streams, from 100",
             "channels": "Channels, from 100", "connections": "One channel's connections, from 100"}
    rows = [[name, ratio(f"{kind}-x10-counted", f"{kind}-x1-counted", "each"), ratio(f"{kind}-x10", f"{kind}-x1", "grown_kib"),
             ratio(f"{kind}-x10", f"{kind}-x1", "seconds"), ratio(f"{kind}-copies", f"{kind}-x1", "seconds")]
            for kind, name in kinds.items()]
    return table(["Ten times the load, on `mem://`", "Instructions", "Peak memory", "Time", "Time of ten separate copies"], rows)


def floor():
    cases = [("One thread", "floor", "1 thread"), ("Two threads", "floor", "2 thread"), ("One thread, sleeping", "sleeping", None)]
    rows = [[name, *(figure(load, who, "p50_us", settings) for who in ("rdma-rpc", "raw"))] for name, load, settings in cases]
    return table(["Round trip beside raw verbs, µs", "rdma-rpc", "Raw verbs"], rows)


def criterion():
    times = re.findall(r"^(\S.*?)\s+time:\s+\[\S+ \S+ (\S+ \S+) ", (results / "criterion.txt").read_text(), re.M)
    return table(["Criterion, where the RDMA rows ran", "Time"], times)


def plot():
    lines = ["rdma-rpc", "bridge", "ruapc-rdma", "tonic", "rdma-io-tonic"]
    script = f"""set terminal svg size 720,420 background "white"
        set output "{out / 'performance.svg'}"
        set title "64 B echo with 1, 8 and 64 in flight: {fabric}"
        set logscale xy; set grid; set key outside bottom center horizontal
        set xlabel "calls per second"; set ylabel "median round trip, µs"
        plot {', '.join(f'"-" with linespoints linewidth 2 pointtype 7 pointsize 0.6 title "{NAMES[who]}"' for who in lines)}\n"""
    for who in lines:
        for load in ("calls-1", "calls-8", "calls-64"):
            best = figure(load, who, "calls_per_sec")
            script += f"{best.value} {trip(load, who, best.settings)}\n"
        script += "e\n"
    subprocess.run(["gnuplot"], input=script, text=True, check=True)


processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
rounds = len(runs["calls-1", "rdma-rpc"]["1 thread"])
sections = [
    f"RDMA rows: {fabric}. Machine: {os.cpu_count()} cores, {processor[1] if processor else 'unknown'}. Rounds: {rounds}.",
    targets(),
    f"With 100 connection ends idle, the process used {own('lifecycle', 'idle_cpu_percent')}% of a CPU, on keepalives.",
    "![Round trip against throughput](performance.svg)",
    comparison("Round trip, one in flight, µs", "calls-1", "p50_us"),
    floor(),
    comparison("Calls/s, 64 in flight", "calls-64", "calls_per_sec"),
    comparison("1 MiB, MiB/s", "large", "mib"),
    comparison("Calls/s on the host's TCP, 64 in flight", "tcp", "calls_per_sec"),
    table(["Calls/s, one in flight on each connection", "Median (range)"],
          [[f"{count:,} connections", figure(f"connections-{count}", "rdma-rpc", "calls_per_sec")] for count in (100, 1000)]),
    growth(),
    criterion(),
]
if failures:
    sections.append("Runs that failed, and are left out: " + "; ".join(f"{count} of {what}" for what, count in failures.items()) + ".")
plot()
start, end = "<!-- scripts/bench writes from here -->", "<!-- to here -->"
before, rest = page.read_text().split(start)
body = "\n\n".join([start, *sections, end])
(out / page.name).write_text(before + body + rest.split(end)[1])
print(body)
