"""Times cases beside the peers and the machine's limits."""

import math
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from bench import attention, cases, layers, summary
from bench.session import Session, print_table
from bench.sides import LONG_SECONDS, OURS
from devtool.environment import BUILD

PROBLEMS = {
    **dict.fromkeys(cases.PRODUCTS, layers.product),
    **dict.fromkeys(cases.EXPERTS, layers.experts),
    **dict.fromkeys(cases.NORMS, layers.norm),
}
# A peer may round more coarsely than we allow ourselves, and still count.
PEER_ALLOWANCE = 8
# A case with more work takes two rounds.
LONG_FLOPS = 3e10


def _measure(session: Session, case: cases.Case) -> dict[str, Any]:
    problem = PROBLEMS.get(case.feature, attention.problem)(session, case)
    is_long = problem.flops > LONG_FLOPS
    turns, refused, rounds = [], [], min(session.rounds, 2) if is_long else session.rounds
    for form in problem.forms:
        first, results = form.first_call()
        verdicts = problem.check(form.side, results)
        if form.side == OURS:
            for number, verdict in enumerate(verdicts):
                session.check(f"result {number} of {case}", verdict)
        elif wrong := [x for x in verdicts if x.error > PEER_ALLOWANCE * x.tolerance]:
            refused.append(f"{form.side}: {wrong[0]}")
            continue
        # A peer's long call needs no warming up. Ours may have compiled.
        counts = form.side != OURS and is_long and rounds > 1
        turns.append((form, first if counts else form.turn()))
    best: dict[str, float] = {}
    for remaining in reversed(range(rounds)):
        for form, seconds in turns:
            best[form.side] = min(seconds, best.get(form.side, math.inf))
        # Only a side's best form takes more turns, and short ones that are close to it.
        turns = [
            (form, form.turn())
            for form, seconds in turns * bool(remaining)
            if seconds
            <= min(x for y, x in turns if y.side == form.side)
            * (1 if seconds > LONG_SECONDS else 1.25)
        ]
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
        try:
            records.append(record := _measure(session, case))
        except Exception as error:
            # It fails the run, but the other cases are still timed.
            session.wrong.append(f"{case}: {error!r}")
            continue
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
