"""Turns the results of scripts/bench into the tables and the plot of docs/performance.md, and prints the targets.

Usage: bench-report.py RESULTS PAGE OUT FABRIC
"""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from bench_results import MIB, NAMES, OURS, Results, Targets, number, table

folder, page, out = map(Path, sys.argv[1:4])
fabric = sys.argv[4]
results = Results(folder)
figure, rate, trip, own, count = results.figure, results.rate, results.trip, results.own, results.count
targets = Targets()
hold = targets.hold

SIZE_TICKS = "set xtics ('64 B' 64, '1 KiB' 2**10, '16 KiB' 2**14, '64 KiB' 2**16, '1 MiB' 2**20, '16 MiB' 2**24); set xrange [50:2e7]"


def null_card_comparison() -> str:
    def cells(who: str, prefix: str = "") -> list[str]:
        serial, busy = ([f"load-{prefix}{kind}-{threads}" for threads in (1, 2)] for kind in ("serial", "busy"))
        trips = [number(1e6 / rate(load, who)) if results.has(load, who) else "" for load in serial]
        return trips + [number(rate(load, who)) if results.has(load, who) else "" for load in busy]

    rows = [[NAMES[who], *cells(who)] for who in ("floor", OURS, "rdma-io-tonic", "ruapc-rdma")]
    rows.insert(2, [NAMES["bridge"], *cells(OURS, "bridge-")])
    return table(["", "Round trip, µs: one thread", "Two workers", "Calls/s, 64 in flight: one thread", "Two workers"], rows)


def null_card_loads() -> str:
    loads = {
        "main": "Serial calls from `main`, not a task",
        "headers": "64 in flight, with two headers of 50 B and a deadline",
        "crowd": "One in flight on each of 1,000 connections",
        "layers": "Serial, through tower layers on both sides",
        "proxy": "Serial, through a proxy",
        "4k": "Serial, 4 KiB",
        "wait": "Serial, with a handler that waits once",
        "compute": "64 in flight, with handlers that compute for 200 µs",
        "one-item": "Server streams of one item",
        "ping-pong": "Round trips inside one stream",
        "download": "Items of a server stream",
        "upload": "Items of a client stream",
    }
    rows = [[name, *(number(rate(f"load-{load}-{threads}")) for threads in (1, 2))] for load, name in loads.items()]
    return table(["A second", "One thread", "Two workers"], rows)


def null_card_costs() -> str:
    rows = [
        ("With a thread for each end: a round trip, µs", 1e6 / rate("null-apart")),
        ("The same for a bare echo in C", 1e6 / rate("null-apart", "floor")),
        ("With a thread for each end: calls/s, 64 in flight", rate("null-busy-apart")),
        ("Instructions a call, serial", count("null-serial-instructions")),
        ("Instructions a call, 64 in flight", count("null-busy-instructions")),
        ("The same, with two headers and a deadline", count("null-headers-instructions")),
        ("Instructions for an item of a server stream", count("null-download-instructions")),
        ("The same, of a client stream", count("null-upload-instructions")),
        ("System calls a serial call", count("null-system-calls")),
        ("Beside serial calls, the 99th percentile of a 1 ms timer's period, µs", own("null-neighbours", "tick_p99_us")),
        ("The same, of a TCP echo's round trip", own("null-neighbours", "echo_p99_us")),
    ]
    for load, goal in (("serial", 8000), ("busy", 4500), ("headers", 7000), ("download", 1600), ("upload", 1600)):
        hold(f"Instructions: {load}", count(f"null-{load}-instructions"), "", "at most", goal)
    return table(["Measure", "rdma-rpc"], [[name, number(value)] for name, value in rows])


def bulk() -> str:
    def row(name: str, size: int, who: str, goal: float) -> list[str]:
        ours, floor = (rate(f"size-{size}", each) for each in (who, "floor"))
        return [*hold(f"{name}: time over the floor's", floor / ours, "×", "at most", goal), number(1e6 / ours), number(1e6 / floor)]

    bridge, rival = (rate(f"size-{MIB}", who) for who in ("bridge", "rdma-io-tonic"))
    rows = [
        row("1 MiB message", MIB, OURS, 4),
        row("1 MiB attachment", MIB, "attachment", 1.25),
        row("64 KiB attachment", 64 << 10, "attachment", 6),
        [*hold("1 MiB through the bridge: rate over rdma-io-tonic's", bridge / rival, "×", "at least", 1.2), number(1e6 / bridge), number(1e6 / rival)],
    ]
    return table(["A serial echo on one thread", "Ratio", "Ours, µs", "The other, µs"], rows)


def gigabits(load: str, workers: int = 1) -> float:
    """The settings of a load on the wire are its workers, and the bytes of a call."""
    settings = next(each for each in results.runs[f"wire-{load}", OURS] if each.startswith(f"{workers} "))
    return own(f"wire-{load}", "calls_per_sec", settings) * int(settings.split()[1]) * 8 / 1e9


def wire() -> str:
    loads = {
        f"{way}-{kib << 10}": f"16 MiB a call in scattered pages of {kib} KiB, as {name}"
        for way, name in (("list", "a list"), ("slices", "slices")) for kib in (4, 16, 64)
    } | {
        "busy": "One attachment of 64 KiB a call, 16 in flight",
        "serial": "One of 1 MiB at a time",
        "named": "The same, when the request names its destination",
    } | {
        f"{way}-{kib << 10}": f"A {name} stream of {kib:,} KiB messages"
        for way, name in (("download", "server"), ("upload", "client")) for kib in (16, 32, 128, 1024)
    }

    def instructions(load: str) -> str:
        counted = f"wire-{load}-instructions"
        return f"{count(counted):,.0f} a {'call' if load == 'busy' else 'page'}" if results.has(counted) else ""

    rows = [[name, *(f"{gigabits(load, workers):.0f}" for workers in (1, 2)), instructions(load)] for load, name in loads.items()]
    for load, goal in (("list-4096", 200), ("list-16384", 340), ("slices-65536", 360), ("serial", 230), ("named", 280)):
        hold(loads[load], gigabits(load), " Gb/s", "at least", goal)
    for load, goal in (("list-4096", 300), ("slices-4096", 1800), ("busy", 15000)):
        hold(loads[load], count(f"wire-{load}-instructions"), " instructions", "at most", goal)
    return table(["Gb/s, of 400", "One thread", "Two workers", "Instructions, both ends"], rows)


def rails() -> str:
    # Each with the most Gb/s that its model allows, and the share of that which is its target.
    loads: dict[str, tuple[str, int, int | None]] = {
        "rails-100-100-100-100": ("Four rails of 100 Gb/s", 400, 90),
        "rails-100-100-100-10": ("The same, with one at 10 Gb/s", 310, 90),
        "rails-400-400-400-400": ("Four rails of 400 Gb/s", 1600, None),
        "rails-pages": ("Four of 100 Gb/s, and calls for scattered pages", 400, None),
        "gpu-direct": ("GPU to GPU in place, on one card of 400 Gb/s", 400, None),
        "gpu-direct-pages": ("The same, and calls for scattered pages", 400, None),
        "gpu-rails": ("GPU to GPU in place, on four rails of 100 Gb/s", 400, None),
    } | {
        f"gpu-{side}-{link}": (f"Staged {name}, on a card of {link} Gb/s", min(link, 200), 80)
        for link in (400, 100) for side, name in (("sender", "by the sender"), ("receiver", "by the receiver"), ("both", "by both"))
    }
    rows = []
    for load, (name, most, goal) in loads.items():
        rates = [gigabits(load, workers) for workers in (1, 2)]
        rows.append([name, f"{most:,}", *(f"{each:,.0f}" for each in rates)])
        if goal:
            hold(f"{name}, on the slower runtime", 100 * min(rates) / most, "%", "at least", goal)
    return table(["Gb/s", "The model's limit", "One thread", "Two workers"], rows)


def times(ratio: float) -> str:
    return f"{ratio:.2f}×"


def resumption() -> str:
    def ratio(load: str, field: str) -> float:
        return own(f"{load}--resume", field) / own(load, field)

    rows = []
    for name, load in (("Serial calls", "serial"), ("64 in flight", "busy")):
        instructions = ratio(f"{load}-instructions", "each")
        hold(f"Instructions with resumption: {name}", 100 * (instructions - 1), "% more", "at most", 10)
        rows.append([name, times(instructions), times(ratio(load, "calls_per_sec"))])
    hold("Of an attachment, copied with resumption", 100 * own("attachment--resume", "copied_per_call") / (2 * MIB), "%", "at most", 0.1)
    rows.append(["1 MiB attachments", "", times(ratio("attachment", "calls_per_sec"))])
    return table(["With resumption, over without", "Instructions", "Calls/s"], rows)


def failover() -> str:
    rows = []
    for name, load in (("Another device", "failover-rdma"), ("`tcp://`", "failover-tcp")):
        waits = figure(load, OURS, "longest_ms")
        hold(f"The longest move: {name}", waits.high, " ms", "at most", 1000)
        rows.append([name, waits])
    return table(["A session on rxe loses its device, and moves to", "Until the next reply, ms"], rows)


def routing() -> str:
    def cells(load: str) -> list[str]:
        rates = (rate(f"load-routed-{load}-{threads}") / rate(f"load-routed-plain-{threads}") for threads in (1, 2))
        return [times(instructions(load)), *map(times, rates)]

    def instructions(load: str) -> float:
        return count(f"routed-{load}-instructions") / count("routed-plain-instructions")

    loads = {"balanced": "Balanced over 100 servers", "keyed": "The same, with a key of 16 B", "raw": "With a key, through `raw`",
             "bridge": "With a key, through the bridge", "hedged": "Through `raw`, hedged and with no key"}
    hold("Instructions with a key, among 100 servers", 100 * (instructions("keyed") - 1), "% more", "at most", 15)
    return table(["Serial calls, over native stubs and one server", "Instructions", "Calls/s: one thread", "Two workers"],
                 [[name, *cells(load)] for load, name in loads.items()])


def tls() -> str:
    def cells(load: str) -> list[str]:
        ours = rate(load, "tls")
        return [number(ours), *(times(ours / rate(load, who)) if results.has(load, who) else "" for who in (OURS, "tonic-tls", "cipher"))]

    loads = {"serial": "64 B, serial", "busy": "64 B, 64 in flight", "message": "1 MiB messages", "attachment": "1 MiB attachments"}
    hold("With TLS: calls/s at 64 in flight, over tonic's", rate("tls-busy", "tls") / rate("tls-busy", "tonic-tls"), "×", "at least", 5)
    for kind in ("message", "attachment"):
        hold(f"With TLS: 1 MiB {kind}s, of what the cipher allows", 100 * rate(f"tls-{kind}", "tls") / rate("tls-message", "cipher"), "%", "at least", 50)
    return table(["With TLS", "Calls/s", "Over ours without TLS", "Over tonic's with TLS", "Over the cipher alone"],
                 [[name, *cells(f"tls-{load}")] for load, name in loads.items()])


def grpc() -> str:
    loads = {"serial": "Unary calls of 64 B, serial", "busy": "The same, 64 in flight", "download": "Items of 64 B from the server",
             "upload": "Items of 64 B to the server", "get": "Replies of 8 MiB", "put": "Requests of 8 MiB"}

    def cells(load: str) -> list[str]:
        hold(f"{load}, over tonic's server", results.paired_ratio(load, "native", "tonic"), "×", "at least", 0.9)
        return [number(rate(load, "tonic")), *(times(results.paired_ratio(load, who, "tonic")) for who in ("native", "bridge"))]

    rows = [[name, *cells(f"grpc-{load}-0"), *cells(f"grpc-{load}-20")] for load, name in loads.items()]
    return table(["A second", "Loopback: tonic's server", "Native stubs", "The bridge", "20 ms round trip: tonic's", "Native", "Bridge"], rows)


def crowds() -> str:
    rows = [
        ("Null card", "10,000 connections over 1,000: instructions",
         count("null-crowd-10000-counted") / count("null-crowd-1000-counted"), "×", "at most", 11),
        ("Null card", "The same: resident memory",
         own("null-crowd-10000", "risen_kib") / own("null-crowd-1000", "risen_kib"), "×", "at most", 11),
    ]
    for where, load, connections in (("Null card", "null-closed", "10,000"), ("RDMA", "closed", "3,000")):
        risen, kept = own(load, "risen_kib"), own(load, "kept_kib")
        registered = own(load, "registered_after") - own(load, "registered_before")
        rows += [
            (where, f"55 s after {connections} have closed: returned, of {risen / 1024:,.0f} MiB resident",
             100 * (1 - kept / risen), "%", "at least", 75),
            (where, "The same: registered, above the idle level", registered / 1024, " KiB", "at most", 0),
        ]
    rows.append(("RDMA", "Registered for an idle connection", own("lifecycle", "idle_bytes") / 1024, " KiB", "at most", 32))
    if results.has("capacity"):
        rows.append(("RDMA", "Connections in 8 MiB of locked memory and 1,024 descriptors", count("capacity"), "", "at least", 200))
    rows.append(("RDMA", "Calls/s over 1,000 connections, of that over 100",
                 100 * rate("connections-1000") / rate("connections-100"), "%", "at least", 70))
    return table(["Where", "Measure", "Result"], [[row[0], *hold(*row[1:])] for row in rows])


def hold_beside_peers() -> None:
    def over_raw(settings: str) -> float:
        return trip("floor", OURS, settings) / trip("floor", "raw", settings)

    serial, busy = "calls-1", "calls-64"
    for target in [
        ("Round trip over raw verbs, one thread", over_raw("1 thread"), "×", "at most", 1.3),
        ("The same, two threads", over_raw("2 thread"), "×", "at most", 1.3),
        ("The same, one thread, sleeping", trip("sleeping") / trip("sleeping", "raw"), "×", "at most", 1.3),
        ("Round trip, faster than ruapc", trip(serial, "ruapc-rdma") / trip(serial), "×", "at least", 2.5),
        ("The same, than tonic on TCP", trip(serial, "tonic") / trip(serial), "×", "at least", 2),
        ("Calls/s at 64 in flight, over ruapc", rate(busy) / rate(busy, "ruapc-rdma"), "×", "at least", 3),
        ("The same, over tonic on TCP", rate(busy) / rate(busy, "tonic"), "×", "at least", 6),
        ("The same for the bridge, over rdma-io-tonic", rate(busy, "bridge") / rate(busy, "rdma-io-tonic"), "×", "at least", 2),
        ("1 MiB attachments, of `ib_send_bw`", 100 * own("large", "mib") / figure("large", "ib_send_bw", "mib").value, "%", "at least", 90),
        ("1 MiB messages, over ruapc", rate("large", "message") / rate("large", "ruapc-rdma"), "×", "at least", 1),
        ("On `tcp://`, calls/s at 64 in flight, over ruapc", rate("tcp") / rate("tcp", "ruapc-tcp"), "×", "at least", 2),
        ("The same, over tonic", rate("tcp") / rate("tcp", "tonic"), "×", "at least", 6),
    ]:
        hold(*target)


def beside_peers() -> str:
    columns = {"Round trip, µs": ("calls-1", "p50_us"), "Calls/s, 64 in flight": ("calls-64", "calls_per_sec"),
               "1 MiB, MiB/s": ("large", "mib"), "Calls/s on the host's TCP, 64 in flight": ("tcp", "calls_per_sec")}

    def cell(who: str, load: str, field: str) -> object:
        who = "ruapc-tcp" if (who, load) == ("ruapc-rdma", "tcp") else who
        return figure(load, who, field) if results.has(load, who) else ""

    names = NAMES | {"ruapc-rdma": "ruapc"}
    entrants = (OURS, "message", "bridge", "ruapc-rdma", "rdma-io-tonic", "tonic", "ib_send_bw")
    return table(["Median (range)", *columns], [[names[who], *(cell(who, *each) for each in columns.values())] for who in entrants])


def counts_and_recovery() -> str:
    best_busy = figure("calls-64", OURS, "calls_per_sec").settings
    rows = [
        ("SENDs per call, serial", round(own("calls-1", "sends_per_call"), 2), "", "at most", 2),
        ("The same, 64 in flight", own("calls-64", "sends_per_call", best_busy), "", "at most", 0.25),
        ("Allocations per call on `mem://`, serial", count("allocations-1"), "", "at most", 6),
        ("The same, 64 in flight", count("allocations-64"), "", "at most", 6),
        ("First good call after a 100 ms outage, median of 21", own("lifecycle", "recovery_p50_ms"), " ms", "at most", 100),
        ("The same, the worst", own("lifecycle", "recovery_max_ms"), " ms", "at most", 100),
    ]
    return table(["Measure", "rdma-rpc"], [hold(*row) for row in rows])


def growth() -> str:
    def ratio(more: str, less: str, field: str) -> str:
        return f"{own(more, field) / own(less, field):.1f}×"

    kinds = {"size": "Message size, from 1.5 MiB", "segments": "An attachment's pages, from 4,096",
             "streams": "Streams, from 100", "channels": "Channels, from 100",
             "connections": "One channel's connections, from 100", "servers": "One channel's servers, from 100",
             "rails": "Rails, from one, with 16 MiB for each"}
    rows = [[name, ratio(f"{kind}-x10-counted", f"{kind}-x1-counted", "each"), ratio(f"{kind}-x10", f"{kind}-x1", "grown_kib"),
             ratio(f"{kind}-x10", f"{kind}-x1", "seconds"), ratio(f"{kind}-copies", f"{kind}-x1", "seconds")]
            for kind, name in kinds.items()]
    return table(["Ten times the load, on `mem://`", "Instructions", "Peak memory", "Time", "Time of ten separate copies"], rows)


def beside_raw_verbs() -> str:
    cases = [("One thread", "floor", "1 thread"), ("Two threads", "floor", "2 thread"), ("One thread, sleeping", "sleeping", None)]
    rows = [[name, *(figure(load, who, "p50_us", settings) for who in (OURS, "raw"))] for name, load, settings in cases]
    return table(["Round trip beside raw verbs, µs", "rdma-rpc", "Raw verbs"], rows)


def plot(file: str, title: str, x: str, y: str, lines: dict[str, list[tuple[float, float]]], settings: str = "") -> None:
    script = f"""set terminal svg size 720,440 background "white"
        set output "{out / file}"
        set title "{title}"
        set logscale xy; set grid; set key outside bottom center horizontal
        set xlabel "{x}"; set ylabel "{y}"; {settings}
        plot {', '.join(f'"-" with linespoints linewidth 2 pointtype 7 pointsize 0.6 title "{name}"' for name in lines)}\n"""
    for points in lines.values():
        script += "".join(f"{across} {up}\n" for across, up in points) + "e\n"
    subprocess.run(["gnuplot"], input=script, text=True, check=True)


def plot_small_calls() -> None:
    def point(who: str, load: str) -> tuple[float, float]:
        best = figure(load, who, "calls_per_sec")
        return best.value, trip(load, who, best.settings)

    entrants = [OURS, "bridge", "ruapc-rdma", "tonic", "rdma-io-tonic"]
    lines = {NAMES[who]: [point(who, f"calls-{count}") for count in (1, 8, 64)] for who in entrants}
    plot("performance.svg", f"64 B echo with 1, 8 and 64 in flight: {fabric}", "calls per second", "median round trip, µs", lines)


def plot_sizes() -> None:
    def line(entrant: str) -> list[tuple[float, float]]:
        loads = [load for load, who in results.runs if who == entrant and re.fullmatch(r"size-\d+", load)]
        return sorted((int(load.removeprefix("size-")), 1e6 / rate(load, entrant)) for load in loads)

    entrants = [OURS, "attachment", "bridge", "ruapc-rdma", "rdma-io-tonic", "floor"]
    lines = {NAMES["message" if who == OURS else who]: line(who) for who in entrants}
    plot("sizes.svg", "A serial echo on one thread, on the null card", "bytes each way", "round trip, µs", lines, SIZE_TICKS)


def plot_wire() -> None:
    def line(kind: str) -> list[tuple[float, float]]:
        sizes = (int(load.rsplit("-", 1)[1]) for load, _ in results.runs if load.startswith(f"wire-plot-{kind}-"))
        return [(size, gigabits(f"plot-{kind}-{size}")) for size in sorted(sizes)]

    kinds = {"busy": "attachments, 16 in flight", "serial": "one at a time, to a named destination", "stream": "a server stream of messages"}
    lines = {name: line(kind) for kind, name in kinds.items()}
    plot("wire.svg", "One thread, on the null card with a wire of 400 Gb/s and 2.5 µs", "bytes", "Gb/s", lines, SIZE_TICKS)


processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
rounds = len(next(iter(next(iter(results.runs.values())).values())))
machine = f"Machine: {os.cpu_count()} cores, {processor[1] if processor else 'unknown'}. Rounds: {rounds}."
sections: dict[str, list[str]] = {}
if results.has("serial"):
    sections["resumption"] = [resumption(), *([failover()] if results.has("failover-rdma") else [])]
if results.has("routed-plain-instructions"):
    sections["routing"] = [routing()]
if results.has("tls-serial"):
    sections["tls"] = [tls()]
if results.has("grpc-serial-0", "tonic"):
    sections["grpc"] = [grpc()]
if results.has("wire-serial"):
    sections["wire"] = [wire(), "![Throughput against size](wire.svg)"]
    plot_wire()
if results.has("wire-rails-pages"):
    sections["rails"] = [rails()]
if results.has("load-serial-1"):
    sections |= {
        "null card": [
            machine,
            null_card_comparison(),
            null_card_loads(),
            null_card_costs(),
        ],
        "sizes": ["![Round trip against size](sizes.svg)", bulk()],
        "connections": [
            f"RDMA rows: {fabric}.",
            crowds(),
            f"With 100 connection ends idle, the process used {own('lifecycle', 'idle_cpu_percent')}% of a CPU, on keepalives.",
            growth(),
        ],
        "peers": [
            f"RDMA rows: {fabric}.",
            beside_peers(),
            "![Round trip against throughput](performance.svg)",
            beside_raw_verbs(),
            counts_and_recovery(),
        ],
    }
    hold_beside_peers()
    plot_small_calls()
    plot_sizes()
if results.failures:
    failed = "; ".join(f"{runs} of {what}" for what, runs in results.failures.items())
    [*sections.values()][-1].append(f"Runs that failed, and are left out: {failed}.")
text = page.read_text()
for name, parts in sections.items():
    start, end = f"<!-- scripts/bench writes from here: {name} -->", "<!-- to here -->"
    before, rest = text.split(start)
    body = "\n\n".join([start, *parts, end])
    text = before + body + rest.split(end, 1)[1]
    print(body)
(out / page.name).write_text(text)
print(f"\n{targets}")
