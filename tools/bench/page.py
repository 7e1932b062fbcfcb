"""Writes the figures of a run into the page, between its marks, and draws its plot."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure

from bench import summary
from bench.session import Table

# A mark names a suite, whose tables follow it, or the headline.
MARKED = re.compile(r"(<!-- ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
WORST_SHOWN = 15


def suites(page: Path) -> list[str]:
    names = [found[2] for found in MARKED.finditer(page.read_text()) if found[2] != "headline"]
    return ["forward", *names]


def _plot(file: Path, forward: Sequence[summary.Row], wide: Sequence[summary.Row]) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    *rates, scatter = figure.subplots(1, 3, width_ratios=(1, 1, 1.6))
    for axes, dtype in zip(rates, ("f32", "bf16"), strict=True):
        lines: dict[str, dict[int, list[float]]] = {}
        own = [row for row in forward if row.case.dtype == dtype]
        for row in sorted(own, key=lambda row: row.case.sizes["q"]):
            for side, ratio in ({"meshattn": 1.0} | row.ratios).items():
                point = lines.setdefault(side, {}).setdefault(row.case.sizes["q"] // 1024, [])
                point.append(row.flops / row.seconds / ratio / 1e9)
        for side, points in lines.items():
            means = list(map(geometric_mean, points.values()))
            axes.plot([f"{tokens}K" for tokens in points], means, "o-", label=side)
        axes.set(title=f"Dense forward, {dtype}", xlabel="tokens", ylabel="GFLOP/s", ylim=0)
    rates[1].sharey(rates[0])
    rates[0].set_ylim(0, 1.08 * max(axes.dataLim.ymax for axes in rates))
    rates[0].legend(frameon=False, loc="upper left")
    for label, grad, style in ("forward", False, "C0."), ("with gradients", True, "C4+"):
        own = [row for row in wide if row.case.grad == grad and "PyTorch" in row.ratios]
        times, ratios = [x.seconds * 1e3 for x in own], [x.ratios["PyTorch"] for x in own]
        scatter.loglog(times, ratios, style, label=label)
    scatter.axhline(1, color="black", linewidth=0.8)
    scatter.set(title="Every feature", xlabel="our time, ms", ylabel="times PyTorch's speed")
    scatter.set_yscale("log", base=2)
    for axis in scatter.xaxis, scatter.yaxis:
        axis.set_major_formatter("{x:g}")
    scatter.legend(loc="lower right")
    figure.savefig(file, dpi=100)


def write(page: Path, figures: Mapping[str, Any]) -> None:
    """`figures` has each suite's, as `--json` saves them."""
    needed = suites(page)
    if missing := [name for name in needed if name not in figures]:
        raise ValueError(f"run --page with --only {' --only '.join(missing)}")
    if len(machines := {figures[name]["machine"] for name in needed}) > 1:
        raise ValueError(f"the figures are from several machines: {'; '.join(sorted(machines))}")
    if wrong := [name for name in needed if figures[name]["wrong"]]:
        raise ValueError(f"cases failed or were out of tolerance in {', '.join(wrong)}")
    forward, decode, wide = (summary.rows(figures[x]) for x in ("forward", "decode", "wide"))
    limits = figures["forward"]["limits"] | {"bandwidth": figures["decode"]["limits"]["bandwidth"]}
    peak, pairs, bandwidth = (f"{limits[x] / 1e9:,.0f}" for x in ("f32", "bf16", "bandwidth"))
    parts: dict[str, Sequence[object]] = {
        name: [Table(*table) for table in figures[name]["tables"]] for name in needed
    }
    parts["headline"] = [
        f"Every figure here is from {machines.pop()}. Those cores peak at {peak} GFLOP/s in f32"
        f" and {pairs} in bf16, and read memory at {bandwidth} GB/s. The seed is"
        f" {figures['wide']['seed']}, and means are geometric.",
        "\n".join([summary.of_forward(forward), summary.of_wide(wide), summary.of_decode(decode)]),
        f"![Rates beside the peers, and each case's speed over PyTorch's]({page.stem}.png)",
    ]
    parts["wide"] = [summary.worst(wide, WORST_SHOWN), summary.by_feature(wide)]

    def filled(found: re.Match[str]) -> str:
        return "\n".join([found[1], *(f"{part}\n" for part in parts[found[2]]), found[3]])

    _plot(page.with_suffix(".png"), forward, wide)
    page.write_text(MARKED.sub(filled, page.read_text()))
