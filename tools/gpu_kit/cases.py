"""The programs in a kit. The kit carries no compiler, so each is compiled ahead, by this name."""

import itertools
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.collectives import Collectives
from harness.floats import FloatType
from harness.functions import MASK_FUNCTION, SCORE_FUNCTION
from harness.program import ORDERS, STRATEGIES, Attention, Program, Split, sharded

Check = Program | Collectives

MANIFEST = "kit.json"
TARGET = "sm_80"
# Every kind of kernel that the compiler launches. A kit fails unless its checks ran them all.
KERNEL_KINDS = (
    "forward",
    "tags",
    "bounds",
    "pack",
    "unpack",
    "combine",
    "merge",
    "spread",
    "scores",
    "mix",
)
MOST_NCCL_RANKS = 8
# What the stand-in for NCCL is given, having no GPUs to count.
EMULATED_RANKS = 2


@dataclass(frozen=True)
class Catalogue:
    """`small` has sizes that suit the emulator. `quick` keeps one program of each sort."""

    small: bool
    quick: bool

    @staticmethod
    def of_kit(kit: Path, small: bool) -> "Catalogue":
        return Catalogue(small, json.loads((kit / MANIFEST).read_text())["quick"])

    def artifact(self, name: str) -> str:
        return f"artifacts/{'small' if self.small else 'full'}/{name}.mattn"

    @property
    def _tokens(self) -> int:
        return 150 if self.small else 1100

    def kernels(self) -> dict[str, Check]:
        """One device: every type and tiling of the forward kernel, with ragged edges."""
        types: tuple[FloatType, ...] = ("bf16", "f16", "f32")
        sizes = [(64, 64), (128, 128), (256, 256), (192, 128), (96, 96), (32, 32), (5, 27)]
        programs = {}
        for dtype, (head_size, value_size) in itertools.product(types, sizes):
            ops = [
                Attention(
                    batch=2,
                    queries=queries,
                    keys=keys,
                    heads=4,
                    kv_heads=2,
                    head_size=head_size,
                    value_size=value_size,
                    dtype=dtype,
                    causal=causal,
                )
                for causal, queries, keys in [
                    (False, self._tokens // 3, self._tokens),
                    (True, self._tokens, self._tokens),
                    (True, 70, 19),
                ]
            ]
            programs[f"{dtype}-d{head_size}"] = Program(ops)
        return dict(itertools.islice(programs.items(), 1 if self.quick else None))

    def features(self) -> dict[str, Check]:
        """One device: each kind of mask and score, fused in each type, and all of them unfused."""
        plain = Attention(
            batch=2, queries=self._tokens // 2, keys=self._tokens, heads=4, kv_heads=2
        )
        sets: list[dict[str, Any]] = [
            {"causal": True, "window": (40, 0), "positions": True, "segments": True},
            {"kv_lengths": True, "softcap": 2.0, "alibi_slopes": True, "sinks": True},
            {"bias": "bhqk", "mask": "qk"},
            {"score_mod": SCORE_FUNCTION, "mask_mod": MASK_FUNCTION},
        ]
        together = {name: value for each in sets for name, value in each.items()}
        unfused = replace(plain, dtype="bf16", queries=20, head_size=264, value_size=16, **together)
        types: tuple[FloatType, ...] = ("bf16",) if self.quick else ("bf16", "f16", "f32")
        return {
            "unfused": Program([unfused]),
            **{
                f"features-{dtype}": Program(
                    [
                        replace(plain, dtype=dtype, **each)
                        for each in [together, *sets * (not self.quick)]
                    ]
                )
                for dtype in types
            },
        }

    def _sharded(self, mesh: dict[str, int]) -> Program:
        """Every strategy and order over "cp", and a result that moves from tokens to heads."""
        layouts = [sharded(tokens="cp", heads="tp", order=order) for order in ORDERS]
        layouts.append(layouts[1] | {"out": (Split(), Split(), Split(("tp", "cp")), Split())})
        op = Attention(queries=self._tokens, heads=4, kv_heads=2, dtype="bf16", causal=True)
        ways = itertools.product(STRATEGIES, layouts)
        # Five strategies and four layouts: every third pair still has each of both.
        kept = itertools.islice(ways, 0, None, 3 if self.quick else 1)
        return Program([replace(op, strategy=s, shardings=layout) for s, layout in kept], mesh)

    def on_one_gpu(self) -> dict[str, Check]:
        return {"cp3-tp2": self._sharded({"cp": 3, "tp": 2}), "x3": Collectives(3)}

    def over_nccl(self, ranks: int) -> dict[str, Check]:
        mesh = {"cp": ranks, "tp": 1}
        return {f"cp{ranks}": self._sharded(mesh), f"x{ranks}": Collectives(ranks)}

    def timed(self) -> dict[str, Program]:
        """FlashAttention's benchmark shapes: 16K tokens in a batch, and a model width of 2,048."""
        total, width = (128, 128) if self.small else (16384, 2048)
        lengths = [total] if self.small else [total, total // 4, total // 16]
        programs = {}
        for tokens, head_size, causal in itertools.product(lengths, (64, 128), (True, False)):
            op = Attention(
                batch=total // tokens,
                queries=tokens,
                heads=width // head_size,
                head_size=head_size,
                dtype="bf16",
                causal=causal,
            )
            name = f"bf16-d{head_size}-s{tokens}"
            programs[f"{name}-{'causal' if causal else 'full'}"] = Program([op])
            if causal and tokens == total:
                programs[f"{name}-packed"] = Program([replace(op, segments=True)])
        return dict(itertools.islice(programs.items(), 2 if self.quick else None))

    def timed_by(self, peer: str) -> dict[str, Program]:
        """Of the peers, only Flex skips the pairs between packed documents."""
        programs = self.timed().items()
        return {name: p for name, p in programs if peer == "flex" or not p.ops[0].segments}

    def everything(self) -> dict[str, Check]:
        programs = self.kernels() | self.features() | self.on_one_gpu() | self.timed()
        for ranks in [EMULATED_RANKS] if self.small else range(1, MOST_NCCL_RANKS + 1):
            programs |= self.over_nccl(ranks)
        return programs
