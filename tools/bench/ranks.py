"""What splitting the tokens costs: a rank for each thread, beside one rank with all of them."""

from dataclasses import replace

import numpy as np

from bench.session import Session, print_table
from harness.program import Attention, Program, sharded

TOKENS = 8192
# The strategy, and whether the compiler may choose the order of arguments and results.
WAYS = {
    "auto/contiguous": ("auto", False),
    "auto/any order": ("auto", True),
    "all_gather/any order": ("all_gather", True),
    "ring/any order": ("ring", True),
    "ulysses/contiguous": ("ulysses", False),
}


def run(session: Session) -> None:
    whole = Attention(queries=TOKENS, heads=2 * session.threads, dtype="bf16", causal=True)
    programs = {"one rank": Program([whole])}
    for name in filter(session.selects, WAYS):
        strategy, any_order = WAYS[name]
        op = replace(whole, strategy=strategy, shardings=sharded(tokens="cp"))
        programs[name] = Program([op], {"cp": session.threads}, any_order)
    if len(programs) == 1:
        return

    inputs = whole.random_inputs(np.random.default_rng(0))
    oracle = whole.oracle(inputs, sample=48)
    artifacts = {
        name: session.commands.compile(program, "cpu", session.folder / f"ranks{i}.mattn")
        for i, (name, program) in enumerate(programs.items())
    }
    best = dict.fromkeys(programs, float("inf"))
    for name in [*programs] * session.rounds:
        seconds, (out, _) = session.time(artifacts[name], inputs, repeat=3)
        best[name] = min(best[name], seconds)
        session.check(name, oracle.out(out))

    rows = []
    for name, seconds in best.items():
        (chosen,) = session.commands.plan(artifacts[name].with_suffix(".mlir"), "cpu")["attention"]
        plan = f"{chosen['strategy']}, {chosen['order']}" if name in WAYS else ""
        rows.append([name, plan, f"{seconds * 1e3:.0f}", f"{seconds / best['one rank']:.2f}"])
    title = f"Causal attention over {TOKENS} tokens, on {session.threads} ranks"
    print_table(title, ["case", "plan", "ms", "over one rank's time"], rows)
