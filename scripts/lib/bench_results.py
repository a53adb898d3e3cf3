"""The raw results of scripts/bench, and the figures that are drawn from them."""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

OURS = "rdma-rpc"
NAMES = {
    OURS: "rdma-rpc",
    "bridge": "tonic stubs on rdma-rpc",
    "message": "rdma-rpc, as a message",
    "attachment": "rdma-rpc, as an attachment",
    "floor": "a bare echo in C",
    "raw": "raw verbs",
    "ib_send_bw": "`ib_send_bw`",
    "ruapc-rdma": "ruapc on RDMA",
    "ruapc-tcp": "ruapc on TCP",
    "rdma-io-tonic": "rdma-io-tonic",
    "tonic": "tonic on TCP",
    "tls": "rdma-rpc with TLS",
    "tonic-tls": "tonic with TLS on TCP",
    "cipher": "the cipher alone",
}
MIB = 1 << 20


class Figure(NamedTuple):
    value: float
    low: float
    high: float
    settings: str

    def __str__(self) -> str:
        return f"{self.value:,.0f} ({self.low:,.0f} to {self.high:,.0f})"


class Results:
    def __init__(self, folder: Path) -> None:
        # By load and entrant, then by settings: one result for each round.
        self.runs: dict[tuple[str, str], dict[str, list[dict[str, float]]]] = defaultdict(lambda: defaultdict(list))
        self.failures: Counter[str] = Counter()
        for line in (folder / "runs").read_text().splitlines():
            load, who, settings, text = line.split("\t")
            if (result := json.loads(text)) is None:
                self.failures[f"{NAMES[who]} ({', '.join(filter(None, [load, settings]))})"] += 1
                continue
            if load == "large":
                # An echo moves its payload twice.
                result["mib"] = result.get("bytes_per_sec", result.get("calls_per_sec", 0) * 2 * MIB) / MIB
            self.runs[load, who][settings].append(result)

    def has(self, load: str, who: str = OURS) -> bool:
        return (load, who) in self.runs

    def figure(self, load: str, who: str, field: str, settings: str | None = None) -> Figure:
        """The median and range over the rounds, at the given settings or else at the best."""
        figures = []
        for name, rounds in self.runs.get((load, who), {}).items():
            values = [each[field] for each in rounds]
            if settings in (None, name):
                figures.append(Figure(median(values), min(values), max(values), name))
        if not figures:
            sys.exit(f"bench: every run of {who} at {load} failed")
        return min(figures) if field == "p50_us" else max(figures)

    def rate(self, load: str, who: str = OURS) -> float:
        return self.figure(load, who, "calls_per_sec").value

    def paired_ratio(self, load: str, who: str, other: str) -> float:
        """The median ratio of rates in neighbouring runs, which a host that changes speed affects alike."""
        pairs = zip(self.runs[load, who][""], self.runs[load, other][""])
        return median(one["calls_per_sec"] / two["calls_per_sec"] for one, two in pairs)

    def trip(self, load: str, who: str = OURS, settings: str | None = None) -> float:
        return self.figure(load, who, "p50_us", settings).value

    def own(self, load: str, field: str, settings: str | None = None) -> float:
        return self.figure(load, OURS, field, settings).value

    def count(self, load: str, who: str = OURS) -> float:
        return self.figure(load, who, "each").value


def number(value: float) -> str:
    return f"{value:,.2f}".rstrip("0").rstrip(".") if value < 100 else f"{value:,.0f}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, cells)) + " |" for cells in lines)


class Targets:
    """What the figures are held against. The page has the figures alone."""

    def __init__(self) -> None:
        self.rows: list[list[str]] = []

    def hold(self, name: str, value: float, unit: str, relation: str, goal: float) -> list[str]:
        """Notes a target, and gives the cells of its name and its result."""
        met = value <= goal if relation == "at most" else value >= goal
        cells = [name, f"{number(value)}{unit}"]
        self.rows.append([*cells, f"{relation} {goal:,}{unit}", "yes" if met else "**no**"])
        return cells

    def __str__(self) -> str:
        return table(["Measure", "Result", "Target", "Met"], self.rows)
