"""The variants of the tuned kernels that a kit times, and the table made from their times."""

import itertools
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gpu_kit.cases import HOPPER_KINDS, Catalogue
from harness.program import Program

# An entry of a tuning table. The first of a kernel's is its default, and the last its plain form.
Variant = dict[str, Any]
HEAD_SIZES = ((128, 128), (64, 64), (192, 128), (256, 256))
# Each timed length, and the numbers of keys that it stands for.
LENGTHS = {1024: (1, 4096), 16384: (4097, 2**31 - 1)}
# A variant must beat the default by this share, or noise would fill the table.
MARGIN = 0.02
# The subject for packed heads, and the sizes that it stands for.
GROUPED = "forward-d128-grouped"
GROUPED_SIZES = {"queries": (1, 32), "group": (4, 2**31 - 1)}


@dataclass(frozen=True)
class Subject:
    """One kernel to tune. Each variant is compiled into each of the programs."""

    kind: str
    check: Program
    timed: dict[int, Program]

    def suits(self, variant: Variant) -> bool:
        """Heads cannot share a tile where each has its own keys."""
        [op, *_] = next(iter(self.timed.values())).ops
        packs = variant["tuning"].get("heads", 1) > 1
        return variant["kernel"].startswith(self.kind) and (not packs or op.kv_heads is not None)


def subjects(catalogue: Catalogue) -> dict[str, Subject]:
    found = {}
    sizes = ((64, 64),) if catalogue.small else HEAD_SIZES
    masks = (True, False)[: 1 if catalogue.small else None]
    for (head_size, value_size), kind, causal in itertools.product(sizes, HOPPER_KINDS, masks):
        grad = kind == "backward"
        ops = {
            length: replace(catalogue.timed_op(length, head_size, causal), value_size=value_size)
            for length in LENGTHS
        }
        ragged = replace(ops[1024], batch=1, queries=catalogue.tokens, heads=2, kv_heads=1)
        found[f"{kind}-d{head_size}-{'causal' if causal else 'full'}"] = Subject(
            kind,
            Program([ragged] if grad else [ragged, catalogue.crowded(ragged)], grad=grad),
            {length: Program([op], grad=grad, lse=not grad) for length, op in ops.items()},
        )
    if not catalogue.small:
        ops = {length: catalogue.timed_op(length, 128, causal=True) for length in LENGTHS}
        for name, changed in {
            GROUPED: {
                n: replace(op, batch=64, queries=32, keys=n, kv_heads=op.heads // 4)
                for n, op in ops.items()
            },
            # The greatest cap for which the hardware's tanh is offered.
            "forward-d128-softcap": {n: replace(op, softcap=8) for n, op in ops.items()},
        }.items():
            found[name] = Subject(
                "forward",
                Program([catalogue.crowded(changed[1024])]),
                {length: Program([op]) for length, op in changed.items()},
            )
    return dict(itertools.islice(found.items(), 1 if catalogue.quick else None))


def table(
    variants: Mapping[str, list[Variant]], results: Mapping[str, dict[str, Any]], comment: str
) -> dict[str, Any]:
    """Picks among the variants that passed, for each kernel whose default did."""
    entries = []
    # The first entry that applies holds, so the narrower ones go first.
    for subject, listed in sorted(variants.items(), key=lambda item: item[0] != GROUPED):
        for length, keys in LENGTHS.items():
            tried = {n: results.get(f"{subject}/{n}/s{length}", {}) for n in range(len(listed))}
            times = {n: statistics.median(r["seconds"]) for n, r in tried.items() if r.get("ok")}
            if 0 not in times:
                continue
            best = min(times, key=lambda number: times[number])
            best = best if times[best] < (1 - MARGIN) * times[0] else 0
            # f16 and bf16 cost the same, but a cap that is safe in bf16 is not in f16.
            types = "_bf16_" if (listed[best]["tuning"] or {}).get("tanh_cap") else "_*f16_"
            entries.append(
                listed[best]
                | {
                    "kernel": listed[best]["kernel"].replace("_bf16_", types),
                    "sizes": {"keys": keys} | (GROUPED_SIZES if subject == GROUPED else {}),
                    "comment": f"{times[best] / times[0]:.3f} of the default's time at {length}",
                }
            )
    return {"comment": comment, "entries": entries}
