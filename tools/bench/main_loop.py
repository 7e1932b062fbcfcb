"""The SASS of the Hopper forward kernel's main loop, beside that of Triton's. It needs no GPU."""

from collections import Counter

from bench import triton_forward
from bench.session import Session, print_table
from harness import sass
from harness.program import Attention, Program

# Triton's tiles are powers of two.
TILE = {"queries": 128, "keys": 128, "stages": 2}
HEAD_SIZES = (64, 128)
# By how their opcodes start.
KINDS = {
    "matrix products": ("HGMMA",),
    "exponentials": ("MUFU",),
    "f32 arithmetic": ("FADD", "FFMA", "FMUL", "FMNMX", "FSEL", "FSETP"),
    "rounding to bf16": ("F2FP",),
    "shuffles and votes": ("SHFL", "VOTE"),
    "barriers and waits": ("BAR", "SYNCS", "WARPGROUP", "WARPSYNC", "ELECT", "FENCE", "MEMBAR"),
    "TMA": ("UTMA",),
    "addresses, moves and branches": ("",),
}


def our_ptx(head_size: int) -> str:
    program = Program([Attention(queries=1024, head_size=head_size, dtype="bf16")])
    tuning = TILE | {"overlap": 1, "pingpong": 1}
    [module] = sass.compile_modules(program, "sm_90", "forward", tuning)
    return module


def count(ptx: str) -> list[int]:
    """Of each kind, and then in all."""
    loop = sass.assemble(ptx).shortest_loop("HGMMA")
    kinds = Counter(
        next(kind for kind, starts in KINDS.items() if instruction.opcode.startswith(starts))
        for instruction in loop
    )
    return [*(kinds[kind] for kind in KINDS), len(loop)]


def run(session: Session) -> None:
    columns = {}
    for size in HEAD_SIZES:
        if session.selects(f"d{size}"):
            columns[f"meshattn, size {size}"] = count(our_ptx(size))
            columns[f"Triton, size {size}"] = count(triton_forward.ptx(head_size=size, **TILE))
    if columns:
        rows = [list(row) for row in zip([*KINDS, "all"], *columns.values(), strict=True)]
        print_table("Instructions for a warp and a tile with no mask", ["kind", *columns], rows)
