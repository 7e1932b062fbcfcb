"""The SASS of Hopper's main loops: ours, Triton's and FlashAttention-4's. It needs no GPU."""

import site
import sysconfig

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


def our_ptx(head_size: int) -> str:
    program = Program([Attention(queries=1024, head_size=head_size, dtype="bf16")])
    tuning = TILE | {"overlap": 1, "pingpong": 1}
    [module] = sass.compile_modules(program, "sm_90", "forward", tuning)
    return module


def flash_attention_ptx(head_size: int) -> str:
    tile = (TILE["queries"], TILE["keys"])
    [module] = flash_attention.compile_kernels(
        lambda interface, x: interface._flash_attn_fwd(x, x, x, tile_mn=tile, return_lse=True),
        torch.empty(1, 1024, 1, head_size, dtype=torch.bfloat16),
    )
    return module


def backward_ptx(head_size: int, value_size: int) -> str:
    op = Attention(queries=1024, head_size=head_size, value_size=value_size, dtype="bf16")
    [module] = sass.compile_modules(Program([op], lse=False), "sm_90", "backward")
    return module


def count(ptx: str, kinds: Kinds) -> list[int]:
    """Of each kind, of none, and then in all."""
    loop = sass.assemble(ptx).shortest_loop("HGMMA")
    counts = [sum(each.opcode.startswith(starts) for each in loop) for starts in kinds.values()]
    return [*counts, len(loop) - sum(counts), len(loop)]


def print_counts(kernel: str, modules: dict[str, str], kinds: Kinds) -> None:
    if modules:
        columns = [count(ptx, kinds) for ptx in modules.values()]
        rows = [list(row) for row in zip([*kinds, OTHERS, "all"], *columns, strict=True)]
        title = f"{kernel} instructions for a warp and a tile with no mask"
        print_table(title, ["kind", *modules], rows)


def run(session: Session) -> None:
    prepare("flash-attention")
    # CuTe's compiler is found through a .pth file, which may be newer than this process.
    site.addsitedir(sysconfig.get_path("purelib"))
    forward = {}
    for size in HEAD_SIZES:
        if session.selects(f"d{size}"):
            forward[f"meshattn, size {size}"] = our_ptx(size)
            forward[f"Triton, size {size}"] = triton_forward.ptx(head_size=size, **TILE)
            forward[f"FlashAttention-4, size {size}"] = flash_attention_ptx(size)
    print_counts("Forward", forward, KINDS)
    backward = {
        f"sizes {head}, {value}": backward_ptx(head, value)
        for head, value in BACKWARD_SIZES
        if session.selects(f"backward-d{head}")
    }
    print_counts("Backward", backward, BACKWARD_KINDS)
