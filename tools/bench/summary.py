"""Ratios, tables and headline figures from the recorded times of cases."""

from collections.abc import Callable, Mapping, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

from bench import cases
from bench.session import Table

# Below this the host's own costs decide.
SHORT_SECONDS = 100e-6
LONG_TOKENS = 8192


class Row(NamedTuple):
    """A ratio is our speed over a peer's. A share is of what the machine could do in our time."""

    case: cases.Case
    seconds: float
    ratios: dict[str, float]
    flops: float
    compute_share: float
    memory_share: float

    @property
    def ratio(self) -> float:
        """Over the best peer."""
        return min(self.ratios.values(), default=float("inf"))


def rows(figures: Mapping[str, Any]) -> list[Row]:
    found, limits = [], figures["limits"]
    for record in figures["cases"]:
        case, theirs = cases.parse(record["name"]), dict(record["seconds"])
        ours = theirs.pop("meshattn")
        compute = record["flops"] / ours / limits["bf16" if case.dtype == "bf16" else "f32"]
        memory = record["traffic"] / ours / limits["bandwidth"]
        ratios = {peer: seconds / ours for peer, seconds in theirs.items()}
        found.append(Row(case, ours, ratios, record["flops"], compute, memory))
    return found


def worst(rows: Sequence[Row], count: int) -> Table:
    peers = ["PyTorch", "OpenVINO", "ONNX Runtime"]
    cells = [
        [
            f"`{row.case}`",
            f"{row.seconds * 1e6:,.0f}",
            *(f"{row.ratios[peer]:.2f}" if peer in row.ratios else "" for peer in peers),
            f"{max(row.compute_share, row.memory_share):.0%} of "
            + ("compute" if row.compute_share > row.memory_share else "memory"),
        ]
        for row in sorted(rows, key=lambda row: row.ratio)[:count]
    ]
    return Table("Worst first: our speed over each peer's", ["case", "µs", *peers, "limit"], cells)


def _over_pytorch(rows: Sequence[Row]) -> list[float]:
    return [row.ratios["PyTorch"] for row in rows if "PyTorch" in row.ratios]


def by_feature(rows: Sequence[Row]) -> Table:
    keys: list[Callable[[cases.Case], str]] = [
        lambda case: case.feature.partition("-")[0].replace("rms", "norm").replace("layer", "norm"),
        lambda case: case.dtype,
        lambda case: "with gradients" if case.grad else "forward",
        lambda case: f"through {case.interface}",
    ]
    groups: dict[str, list[Row]] = {}
    for key in keys:
        for row in filter(lambda row: "PyTorch" in row.ratios, rows):
            groups.setdefault(key(row.case), []).append(row)
    cells = [
        [name, len(own), *(f"{f(x):.2f}" for x in ratios for f in (geometric_mean, min))]
        for name, own in groups.items()
        for ratios in [(_over_pytorch(own), [row.ratio for row in own])]
    ]
    columns = ["", "cases", "over PyTorch", "least", "over the best peer", "least"]
    return Table("By kind: our speed, in geometric mean", columns, cells)


def of_wide(rows: Sequence[Row]) -> str:
    long = [row for row in rows if row.seconds > SHORT_SECONDS]
    return (
        f"- **{len(rows)} cases of every feature:** {geometric_mean(_over_pytorch(rows)):.2f} times"
        f" PyTorch's speed and {geometric_mean(row.ratio for row in rows if row.ratios):.2f} times"
        f" the best peer's. Of the {len(long)} that take over 100 µs,"
        f" {sum(x < 1 for x in _over_pytorch(long))} are slower than PyTorch and"
        f" {sum(row.ratio < 1 for row in long)} than the best peer."
    )


def of_forward(rows: Sequence[Row]) -> str:
    lines = []
    for dtype in dict.fromkeys(row.case.dtype for row in rows):
        own = [row for row in rows if row.case.dtype == dtype]
        peers = dict.fromkeys(peer for row in own for peer in row.ratios)
        means = {x: geometric_mean(row.ratios[x] for row in own if x in row.ratios) for x in peers}
        line = (
            f"- **Dense forward, {dtype}:** {geometric_mean(row.ratio for row in own):.2f} times"
            f" the speed of each case's best peer, and at least {min(row.ratio for row in own):.2f}"
            f" ({', '.join(f'{peer} {mean:.2f}' for peer, mean in means.items())})."
        )
        if long := [row.compute_share for row in own if row.case.sizes["q"] >= LONG_TOKENS]:
            peak = "FMA" if dtype == "f32" else dtype
            line += f" From 8K tokens on, {geometric_mean(long):.0%} of the {peak} peak."
        lines.append(line)
    return "\n".join(lines)


def of_decode(rows: Sequence[Row]) -> str:
    shares: dict[str, list[float]] = {}
    for row in rows:
        shares.setdefault("int8" if "int8" in row.case.feature else "bf16", []).append(
            row.memory_share
        )
    parts = (f"{min(x):.0%} to {max(x):.0%} in {name}" for name, x in shares.items())
    return f"- **Decode over 128K tokens,** as a share of the bandwidth: {', and '.join(parts)}."
