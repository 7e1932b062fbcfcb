"""Prints what the planner predicts for Mixtral 8x7B on four GPUs. It needs none, and no weights."""

import argparse
from collections.abc import Iterator

from mixtral import MIXTRAL_8X7B
from serve import LAYOUTS, Server

import meshattn as ma

HEADINGS = "phase", "layout", "sends", "weights and cache", "workspace", *ma.Forecast._fields


def size(count: float) -> str:
    for unit in "KiB", "MiB", "GiB":
        count /= 1024
        if count < 1024 or unit == "GiB":
            break
    return f"{count:,.1f} {unit}"


def table(prompt: int = 2048, batch: int = 32) -> Iterator[str]:
    """Markdown. Sizes are each device's, and times are in milliseconds."""
    yield f"| {' | '.join(HEADINGS)} |"
    yield "|---" * len(HEADINGS) + "|"
    for phase, requests in ("prefill", 1), ("decode", 1), ("decode", batch):
        for name, layout in LAYOUTS.items():
            server = Server(MIXTRAL_8X7B, layout, requests, prompt, target="sm_80")
            tokens = ma.ShapeDtype((requests, prompt if phase == "prefill" else 1), "int32")
            plan = getattr(server, phase).lower(MIXTRAL_8X7B.shapes(), server.caches, tokens).plan
            cells = [
                f"{phase}, batch {requests}",
                f"`{name}`",
                *map(size, (plan.bytes_sent, plan.argument_bytes, plan.workspace_bytes)),
                *(f"{seconds * 1e3:.1f}" for seconds in plan.seconds),
            ]
            yield f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", type=int, default=2048, help="the tokens in each request")
    parser.add_argument("--batch", type=int, default=32, help="the requests in the last rows")
    options = parser.parse_args()
    if min(options.prompt, options.batch) < 1:
        parser.error("--prompt and --batch must be at least 1")
    for line in table(options.prompt, options.batch):
        print(line)


if __name__ == "__main__":
    main()
