"""Times cases beside the peers and the machine's limits."""

import math
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from bench import attention, cases, layers, summary
from bench.session import Session, print_table
from bench.sides import OURS
from devtool.environment import BUILD

PROBLEMS = {
    **dict.fromkeys(cases.PRODUCTS, layers.product),
    **dict.fromkeys(cases.EXPERTS, layers.experts),
    **dict.fromkeys(cases.NORMS, layers.norm),
}
# A peer may round more coarsely than we allow ourselves, and still count.
PEER_ALLOWANCE = 8


def _measure(session: Session, case: cases.Case) -> dict[str, Any]:
    problem = PROBLEMS.get(case.feature, attention.problem)(session, case)
    forms, refused = [], []
    for form in problem.forms:
        verdicts = problem.check(form.side, form.results())
        if form.side == OURS:
            for number, verdict in enumerate(verdicts):
                session.check(f"result {number} of {case}", verdict)
        elif wrong := [x for x in verdicts if x.error > PEER_ALLOWANCE * x.tolerance]:
            refused.append(f"{form.side}: {wrong[0]}")
            continue
        forms.append(form)
    best: dict[str, float] = {}
    for _ in range(session.rounds):
        turns = [(form, form.turn()) for form in forms]
        for form, seconds in turns:
            best[form.side] = min(seconds, best.get(form.side, math.inf))
        # A side's forms that are well behind its best take no more turns.
        forms = [x for x, s in turns if s <= 1.2 * min(t for y, t in turns if y.side == x.side)]
    work = {"flops": problem.flops, "traffic": problem.traffic}
    return {"name": str(case), "seconds": best, "refused": refused, **work}


def _probe(session: Session, name: str, *options: str) -> float:
    return float(subprocess.check_output([BUILD / "bench" / name, str(session.threads), *options]))


def _run(session: Session, listed: Sequence[cases.Case]) -> list[summary.Row]:
    chosen, records = [case for case in listed if session.selects(str(case))], []
    limits = dict.fromkeys(("f32", "bf16", "bandwidth"), 0.0)
    for number, case in enumerate(chosen):
        # The machine's speed drifts, so its limits are the best of up to four times.
        if number % max(2, math.ceil(len(chosen) / 4)) == 0:
            found = [_probe(session, "fma-peak", dtype) for dtype in ("f32", "bf16")]
            found = [found[0], max(found), _probe(session, "read-peak")]
            limits = {name: max(x, y) for (name, x), y in zip(limits.items(), found, strict=True)}
        records.append(record := _measure(session, case))
        times = ", ".join(f"{side} {s * 1e3:.3g} ms" for side, s in record["seconds"].items())
        print(f"{case}: {times}", *record["refused"], sep="\n  WRONG in ", file=sys.stderr)
    session.figures.update(cases=records, limits=limits)
    return summary.rows(session.figures)


def wide(session: Session) -> None:
    session.figures["seed"] = session.seed
    if rows := _run(session, session.cases or cases.draw(session.seed, session.count)):
        print_table(*summary.worst(rows, len(rows)))
        print_table(*summary.by_feature(rows))
        print(f"\n{summary.of_wide(rows)}")


def forward(session: Session) -> None:
    if rows := _run(session, cases.forward_grid(session.threads)):
        print_table(*summary.worst(rows, len(rows)))
        print(f"\n{summary.of_forward(rows)}")


def decode(session: Session) -> None:
    if rows := _run(session, cases.decode_grid()):
        print_table(*summary.worst(rows, len(rows)))
        print(f"\n{summary.of_decode(rows)}")
