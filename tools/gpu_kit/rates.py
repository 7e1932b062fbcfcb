"""The kit's times as tables of TFLOP/s and, for decode, of GB/s."""

import statistics
from collections.abc import Mapping
from typing import Any

PEERS = ("cudnn", "flash", "flex", "fa4", "cublas", "loop")
# By their keys in an entry and in the report.
UNITS = {"tflops": "TFLOP/s", "gbps": "GB/s"}
Entries = Mapping[str, dict[str, Any]]


def _rates(entries: Entries, unit: str) -> dict[str, float]:
    """Adds the backward pass alone: a training step's work and time, less the forward pass's."""
    rates = {name: entry[unit] for name, entry in entries.items() if entry["ok"] and unit in entry}
    for name in list(rates):
        if (step := f"{name}-train") in rates:
            forward, both = (statistics.median(entries[each]["seconds"]) for each in (name, step))
            if both > forward:
                work = rates[step] * both - rates[name] * forward
                rates[f"{name}-backward"] = work / (both - forward)
    return rates


def gather(timings: Entries, peers: Entries, unit: str = "tflops") -> dict[str, dict[str, float]]:
    """By program, then by side. What failed is left out."""
    sides = {"meshattn": timings} | {
        peer: {name.partition("/")[2]: e for name, e in peers.items() if name.startswith(peer)}
        for peer in PEERS
    }
    rows: dict[str, dict[str, float]] = {}
    for side, entries in sides.items():
        for name, rate in _rates(entries, unit).items():
            rows.setdefault(name, {})[side] = rate
    return dict(sorted(rows.items()))


def render(rows: Mapping[str, dict[str, float]], unit: str) -> str:
    """Each peer's rate is followed by ours over it."""
    peers = [peer for peer in PEERS if any(peer in row for row in rows.values())]
    lines = [f"{UNITS[unit]:36}{'meshattn':>10}" + "".join(f"{peer:>18}" for peer in peers)]
    for name, row in rows.items():
        ours = row.get("meshattn")
        cells = [
            f"{row[peer]:.4g}" + (f" ({ours / row[peer]:.2f}x)" if ours else "")
            if peer in row
            else "-"
            for peer in peers
        ]
        first = f"{ours:.4g}" if ours else "-"
        lines.append(f"{name:36}{first:>10}" + "".join(f"{cell:>18}" for cell in cells))
    return "\n".join(lines)
