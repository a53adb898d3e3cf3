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


def resumption() -> str:
    def both(load: str, field: str) -> list[float]:
        return [own(load + switch, field) for switch in ("", "--resume")]

    rows = []
    for name, load in (("serial", "serial"), ("64 in flight", "busy")):
        off, on = both(f"{load}-instructions", "each")
        hold(f"Instructions with resumption, {name}", 100 * (on / off - 1), "% more", "at most", 10)
        rows += [
            ["Null card", f"Instructions a call, {name}", number(off), number(on)],
            ["Null card", f"Calls/s, {name}", *map(number, both(load, "calls_per_sec"))],
        ]
    copied = both("attachment", "copied_per_call")
    hold("Of an attachment, copied with resumption", 100 * copied[1] / (2 * MIB), "%", "at most", 0.1)
    rows += [
        ["Null card", "A 1 MiB attachment's echo, µs", *(number(1e6 / each) for each in both("attachment", "calls_per_sec"))],
        ["Null card", "The same: bytes that the client copies", *map(number, copied)],
    ]
    for name, load in (("another device", "failover-rdma"), ("`tcp://`", "failover-tcp")):
        if results.has(load):
            waits = figure(load, OURS, "longest_ms")
            hold(f"The longest move to {name}", waits.high, " ms", "at most", 1000)
            rows.append(["rxe in the lab", f"From a device's loss to a reply over {name}, ms", "", str(waits)])
    return table(["Where", "Measure", "Off", "On"], rows)


def routing() -> str:
    loads = {"plain": "A channel to one server", "balanced": "Balanced over 100 servers", "keyed": "The same, with a key of 16 B",
             "raw": "With a key, through `raw`", "bridge": "With a key, through the bridge", "hedged": "Through `raw`, hedged and with no key"}
    rows = [[name, number(count(f"routed-{load}-instructions")), *(number(rate(f"load-routed-{load}-{threads}")) for threads in (1, 2))]
            for load, name in loads.items()]
    keyed, plain = (count(f"routed-{load}-instructions") for load in ("keyed", "plain"))
    hold("Instructions with a key, among 100 servers", 100 * (keyed / plain - 1), "% more", "at most", 15)
    return table(["Serial calls of 64 B", "Instructions a call", "Calls/s: one thread", "Two workers"], rows)


def tls() -> str:
    entrants = (OURS, "tls", "tonic-tls", "cipher")

    def row(name: str, load: str, value: Callable[[str, str], float]) -> list[str]:
        return [name, *(number(value(load, who)) if results.has(load, who) else "" for who in entrants)]

    def micros(load: str, who: str) -> float:
        return 1e6 / rate(load, who)

    costs = [
        row("Round trip of 64 B, µs", "tls-serial", micros),
        row("Calls/s, 64 in flight", "tls-busy", rate),
        row("A 1 MiB message's echo, µs", "tls-message", micros),
        row("A 1 MiB attachment's echo, µs", "tls-attachment", micros),
        row("Instructions a call, serial", "tls-serial-instructions", count),
        row("Instructions a call, 64 in flight", "tls-busy-instructions", count),
    ]
    hold("With TLS: calls/s at 64 in flight, over tonic's", rate("tls-busy", "tls") / rate("tls-busy", "tonic-tls"), "×", "at least", 5)
    for kind in ("message", "attachment"):
        hold(f"With TLS: 1 MiB {kind}s, of what the cipher allows", 100 * rate(f"tls-{kind}", "tls") / rate("tls-message", "cipher"), "%", "at least", 50)
    return table(["", *(NAMES[who] for who in entrants)], costs)


def grpc() -> str:
    loads = {"serial": "Unary calls of 64 B, serial", "busy": "The same, 64 in flight", "download": "Items of 64 B from the server",
             "upload": "Items of 64 B to the server", "get": "Replies of 8 MiB", "put": "Requests of 8 MiB"}

    def cells(load: str) -> list[str]:
        hold(f"{load}, over tonic's server", results.paired_ratio(load, "native", "tonic"), "×", "at least", 0.9)
        return [number(rate(load, "tonic")), *(f"{results.paired_ratio(load, who, 'tonic'):.2f}×" for who in ("native", "bridge"))]

    rows = [[name, *cells(f"grpc-{load}-0"), *cells(f"grpc-{load}-20")] for load, name in loads.items()]
    return table(["A second", "Loopback: tonic's server", "Native stubs", "The bridge", "20 ms round trip: tonic's", "Native", "Bridge"], rows)


def neighbours() -> str:
    def spread(kind: str) -> str:
        return " / ".join(number(own("null-neighbours", f"{kind}_p{share}_us")) for share in (50, 99))

    rows = [[NAMES[OURS], spread("tick"), spread("echo")]]
    return table(["Beside serial calls, µs (median / 99th percentile)", "Between a 1 ms timer's ticks", "A TCP echo's round trip"], rows)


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


def beside_peers() -> str:
    def over_raw(settings: str) -> float:
        return trip("floor", OURS, settings) / trip("floor", "raw", settings)

    serial, busy = "calls-1", "calls-64"
    best_busy = figure(busy, OURS, "calls_per_sec").settings
    rows = [
        ("RDMA", "Round trip over raw verbs, one thread", over_raw("1 thread"), "×", "at most", 1.3),
        ("RDMA", "The same, two threads", over_raw("2 thread"), "×", "at most", 1.3),
        ("RDMA", "The same, one thread, sleeping", trip("sleeping") / trip("sleeping", "raw"), "×", "at most", 1.3),
        ("RDMA", "Round trip, faster than ruapc", trip(serial, "ruapc-rdma") / trip(serial), "×", "at least", 2.5),
        ("RDMA", "The same, than tonic on TCP", trip(serial, "tonic") / trip(serial), "×", "at least", 2),
        ("RDMA", "Calls/s at 64 in flight, over ruapc", rate(busy) / rate(busy, "ruapc-rdma"), "×", "at least", 3),
        ("RDMA", "The same, over tonic on TCP", rate(busy) / rate(busy, "tonic"), "×", "at least", 6),
        ("RDMA", "The same for the bridge, over rdma-io-tonic", rate(busy, "bridge") / rate(busy, "rdma-io-tonic"), "×", "at least", 2),
        ("RDMA", "1 MiB attachments, of `ib_send_bw`", 100 * own("large", "mib") / figure("large", "ib_send_bw", "mib").value, "%", "at least", 90),
        ("RDMA", "1 MiB messages, over ruapc", rate("large", "message") / rate("large", "ruapc-rdma"), "×", "at least", 1),
        ("RDMA", "SENDs per call, serial", round(own(serial, "sends_per_call"), 2), "", "at most", 2),
        ("RDMA", "SENDs per call, 64 in flight", own(busy, "sends_per_call", best_busy), "", "at most", 0.25),
        ("RDMA", "First good call after a 100 ms outage, median of 21", own("lifecycle", "recovery_p50_ms"), " ms", "at most", 100),
        ("RDMA", "The same, the worst", own("lifecycle", "recovery_max_ms"), " ms", "at most", 100),
        ("`mem://`", "Allocations per call, 64 in flight", count("allocations-64"), "", "at most", 6),
        ("`mem://`", "Allocations per call, serial", count("allocations-1"), "", "at most", 6),
        ("`tcp://`", "Calls/s at 64 in flight, over ruapc", rate("tcp") / rate("tcp", "ruapc-tcp"), "×", "at least", 2),
        ("`tcp://`", "The same, over tonic", rate("tcp") / rate("tcp", "tonic"), "×", "at least", 6),
    ]
    return table(["Where", "Measure", "Result"], [[row[0], *hold(*row[1:])] for row in rows])


def comparison(title: str, load: str, field: str) -> str:
    def plain(settings: str) -> str:
        return re.sub(r"^2 thread\b", "2 threads", settings).replace(" --", ", --", 1)

    entrants = sorted(((figure(load, who, field), who) for at, who in results.runs if at == load), reverse=field != "p50_us")
    return table([title, "Median (range)", "Best settings"], [[NAMES[who], each, plain(each.settings)] for each, who in entrants])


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


def criterion() -> str:
    times = re.findall(r"^(\S.*?)\s+time:\s+\[\S+ \S+ (\S+ \S+) ", (folder / "criterion.txt").read_text(), re.M)
    return table(["Criterion, where the RDMA rows ran", "Time"], times)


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
    sections["resumption"] = [machine, resumption()]
if results.has("routed-plain-instructions"):
    sections["routing"] = [machine, routing()]
if results.has("tls-serial"):
    sections["tls"] = [machine, tls()]
if results.has("grpc-serial-0", "tonic"):
    sections["grpc"] = [machine, grpc()]
if results.has("wire-serial"):
    sections["wire"] = [machine, wire(), "![Throughput against size](wire.svg)"]
    plot_wire()
if results.has("wire-rails-pages"):
    sections["rails"] = [machine, rails()]
if results.has("load-serial-1"):
    sections |= {
        "null card": [
            machine,
            null_card_comparison(),
            null_card_loads(),
            null_card_costs(),
            neighbours(),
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
            comparison("Round trip, one in flight, µs", "calls-1", "p50_us"),
            beside_raw_verbs(),
            comparison("Calls/s, 64 in flight", "calls-64", "calls_per_sec"),
            comparison("1 MiB, MiB/s", "large", "mib"),
            comparison("Calls/s on the host's TCP, 64 in flight", "tcp", "calls_per_sec"),
            criterion(),
        ],
    }
    plot_small_calls()
    plot_sizes()
if results.failures:
    failed = "; ".join(f"{times} of {what}" for what, times in results.failures.items())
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
