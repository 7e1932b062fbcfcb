"""The SASS of Hopper's main loops: ours, Triton's and FlashAttention-4's. It needs no GPU."""

import site
import sysconfig
from dataclasses import dataclass

import numpy as np
import torch

from bench import triton_forward
from bench.session import Session, print_table
from devtool.environment import prepare
from harness import flash_attention, sass
from harness.program import Attention, Program

Kinds = dict[str, tuple[str, ...]]

# Triton's tiles are powers of two.
TILE = {"queries": 128, "keys": 128, "stages": 2}
HEAD_SIZES = (64, 128)
# By how their opcodes start.
KINDS: Kinds = {
    "matrix products": ("HGMMA",),
    "exponentials": ("MUFU",),
    "f32 arithmetic": ("FADD", "FFMA", "FMUL", "FMNMX", "FSEL", "FSETP"),
    "rounding to bf16": ("F2FP",),
    "shuffles and votes": ("SHFL", "VOTE"),
    "barriers and waits": ("BAR", "SYNCS", "WARPGROUP", "WARPSYNC", "ELECT", "FENCE", "MEMBAR"),
    "TMA": ("UTMA",),
}
BACKWARD_KINDS = KINDS | {"shared memory": ("LDS", "STS")}
OTHERS = "addresses, moves and branches"
BACKWARD_SIZES = ((64, 64), (128, 128), (192, 128), (256, 256))
# The default `threshold`, and the keys of a row that the rate of rescaling is for.
THRESHOLD = 8
LENGTH = 4096
WARP_ROWS = 16
OURS, PEER = "meshattn", "FlashAttention-4"


@dataclass(frozen=True)
class Loop:
    """One warp's turn of a main loop."""

    instructions: list[sass.Instruction]
    scores: int
    """How many a thread has."""
    rescaling: float = 0
    """The further instructions of an average turn."""

    @property
    def total(self) -> float:
        return len(self.instructions) + self.rescaling

    def column(self, kinds: Kinds) -> list[object]:
        opcodes = [each.opcode for each in self.instructions]
        counts = [sum(each.startswith(starts) for each in opcodes) for starts in kinds.values()]
        totals = (f"{self.rescaling:.1f}", f"{self.total:.1f}", f"{self.total / self.scores:.2f}")
        return [*counts, len(opcodes) - sum(counts), *totals]


def rescale_rate(head_size: int, threshold: float, length: int = LENGTH) -> float:
    """The share of a warp's turns in which one of its rows raises its maximum.

    Q and K are standard normal, with the default scale. The first tile is not a turn.
    """
    generator = np.random.default_rng(0)
    q, k = (generator.standard_normal((n, head_size), np.float32) for n in (2048, length))
    scores = q @ k.T * (head_size**-0.5 / np.log(2))
    kept, *later = scores.reshape(len(q), -1, TILE["keys"]).max(axis=2).T
    votes = []
    for peaks in later:
        rises = peaks - kept > threshold
        kept = np.where(rises, peaks, kept)
        votes.append(rises.reshape(-1, WARP_ROWS).any(axis=1))
    return float(np.mean(votes))


def rescaling_of(assembly: sass.Assembly) -> int:
    """The two parts that our loop skips: finding the new maxima, and multiplying the output."""
    ways = [[each.name for each in way] for way in assembly.detours("HGMMA")]
    # The way out of the loop has products, and a mask has comparisons but no multiplication.
    raising, scaling = (way for way in ways if "FMUL" in way and "HGMMA" not in way)
    assert "SHFL" in raising
    return len(raising) + len(scaling)


def our_ptx(head_size: int, causal: bool) -> str:
    program = Program([Attention(queries=1024, head_size=head_size, dtype="bf16", causal=causal)])
    tuning = TILE | {"overlap": 1, "pingpong": 1}
    [module] = sass.compile_modules(program, "sm_90", "forward", tuning)
    assert f"_threshold{THRESHOLD}" in module
    return module


def flash_attention_ptx(head_size: int, causal: bool) -> str:
    options = {"tile_mn": (TILE["queries"], TILE["keys"]), "causal": causal, "return_lse": True}
    [module] = flash_attention.compile_kernels(
        lambda interface, x: interface._flash_attn_fwd(x, x, x, **options),
        torch.empty(1, 1024, 1, head_size, dtype=torch.bfloat16),
    )
    return module


def forward_loops(head_size: int, masked: bool) -> dict[str, Loop]:
    """A masked turn is that of a causal kernel on the diagonal, where bits become predicates."""
    scores, through = TILE["keys"] // 2, "R2P" if masked else "HGMMA"
    ours = sass.assemble(our_ptx(head_size, masked))
    rescaling = rescale_rate(head_size, THRESHOLD) * rescaling_of(ours)
    loops = {OURS: Loop(ours.shortest_loop(through), scores, rescaling)}
    peers = {} if masked else {"Triton": triton_forward.ptx(head_size=head_size, **TILE)}
    for name, ptx in (peers | {PEER: flash_attention_ptx(head_size, masked)}).items():
        loops[name] = Loop(sass.assemble(ptx).shortest_loop(through), scores)
    return loops


def backward_loops(head_size: int, value_size: int) -> dict[str, Loop]:
    """Each has its default tile, with no mask."""
    op = Attention(queries=1024, head_size=head_size, value_size=value_size, dtype="bf16")
    [ours] = sass.compile_modules(Program([op], lse=False), "sm_90", "backward")
    modules = {OURS: ours}
    if head_size in HEAD_SIZES:
        made = flash_attention.compile_kernels(
            lambda interface, x, lse: interface._flash_attn_bwd(x, x, x, x, x, lse),
            torch.empty(1, 1024, 1, head_size, dtype=torch.bfloat16),
            torch.empty(1, 1, 1024),
        )
        [modules[PEER]] = (module for module in made if "wgmma" in module)
    loops = {name: sass.assemble(ptx).shortest_loop("HGMMA") for name, ptx in modules.items()}
    # There is one exponential for each score.
    return {
        name: Loop(loop, sum(each.opcode == "MUFU.EX2" for each in loop))
        for name, loop in loops.items()
    }


def print_counts(title: str, loops: dict[str, Loop], kinds: Kinds) -> None:
    if loops:
        names = [*kinds, OTHERS, "rescaling that is skipped, at its rate", "all", "for each score"]
        rows = zip(names, *(loop.column(kinds) for loop in loops.values()), strict=True)
        print_table(f"{title}: instructions for a warp and a tile", ["kind", *loops], rows)


def run(session: Session) -> None:
    prepare("flash-attention")
    # CuTe's compiler is found through a .pth file, which may be newer than this process.
    site.addsitedir(sysconfig.get_path("purelib"))
    sizes = [size for size in HEAD_SIZES if session.selects(f"d{size}")]
    for title, masked in ("Forward, with no mask", False), ("Forward, on the diagonal", True):
        forward = {
            f"{name}, size {size}": loop
            for size in sizes
            for name, loop in forward_loops(size, masked).items()
        }
        print_counts(title, forward, KINDS)
    if sizes:
        print_table(
            f"Turns in which a warp rescales, over {LENGTH} random keys",
            ["threshold", *(f"size {size}" for size in sizes)],
            [[n, *(f"{rescale_rate(size, n):.2%}" for size in sizes)] for n in (0, THRESHOLD)],
        )
    backward = {
        f"{name}, sizes {head}, {value}": loop
        for head, value in BACKWARD_SIZES
        if session.selects(f"backward-d{head}")
        for name, loop in backward_loops(head, value).items()
    }
    print_counts("Backward, with no mask", backward, BACKWARD_KINDS)
