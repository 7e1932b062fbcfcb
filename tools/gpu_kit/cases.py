"""The programs that a kit checks and times."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from harness import loops
from harness.caches import Step, Steps
from harness.collectives import Collectives
from harness.contractions import (
    BF16,
    F32,
    FORMS,
    QUANTIZED,
    Einsum,
    Grouped,
    Products,
    Types,
    shaped,
)
from harness.experts import Layers, Moe
from harness.floats import FloatType
from harness.functions import (
    CURVED_SCORE_FUNCTION,
    LEARNED_SCORE_FUNCTION,
    LISTED_MASK_FUNCTION,
    MASK_FUNCTION,
    SCORE_FUNCTION,
)
from harness.program import ORDERS, STRATEGIES, Attention, Program, Sharding, Split, sharded
from harness.timed import CacheRead

Check = Program | Steps | Collectives | loops.Cases | Products | Layers
Timed = Program | Products | Layers | CacheRead

# Every kind of kernel that the compiler launches. A kit fails unless its checks ran them all.
KERNEL_KINDS = (
    "forward",
    "tags",
    "bounds",
    "pack",
    "unpack",
    "combine",
    "merge",
    "partial_pack",
    "advance",
    "append",
    "decode",
    "spread",
    "backward",
    "delta",
    "map",
    "column_reduce",
    "row_reduce",
    "rows",
    "constant",
    "lookup",
    "add_rows",
    "matmul",
    "top_k",
    "admit",
    "count_choices",
    "place_choices",
    "sum_rows",
    "fold",
    "head_sums",
    "row_totals",
    "large_row_grads",
    "bias_grad",
    "capture_grad",
    "frame_cells",
    "mark_cells",
    "sum_cells",
    "list_keys",
    "find_slots",
    "list_mask",
    "check_lists",
    "listed_query_grads",
    "listed_key_grads",
    "gather_keys",
    "scatter_keys",
)
# The kinds that sm_90 has kernels of its own for.
HOPPER_KINDS = ("forward", "backward")
# In the order of their turns, should time run out.
LENGTHS = (16384, 1024, 4096, 65536)
CACHE_LENGTHS = (131072, 32768, 8192, 2048)
MOST_NCCL_RANKS = 8
# What the stand-in for NCCL is given, having no GPUs to count.
EMULATED_RANKS = 2


def _training(program: Program, **changes: Any) -> Program:
    return replace(program, ops=[replace(op, **changes) for op in program.ops], grad=True)


def is_repeatable(check: Check) -> bool:
    """Whether two runs must give the same bits."""
    return not (isinstance(check, Program) and check.grad) or all(
        op.deterministic for op in check.ops
    )


@dataclass(frozen=True)
class Catalogue:
    """`small` has sizes that suit the emulator. `quick` keeps one program of each sort."""

    small: bool
    quick: bool

    @property
    def tokens(self) -> int:
        return 150 if self.small else 1100

    def crowded(self, op: Attention) -> Attention:
        """Short rows, and so many that each of an H100's 132 persistent blocks takes several."""
        batch, tokens = (2, 40) if self.small else (70, 200)
        return replace(op, batch=batch, queries=tokens, keys=tokens, heads=4, kv_heads=2)

    def kernels(self) -> dict[str, Check]:
        """One device: every type and tiling of the two fused kernels, with ragged edges."""
        types: tuple[FloatType, ...] = ("bf16", "f16", "f32")
        sizes = [(64, 64), (128, 128), (256, 256), (192, 128), (96, 96), (32, 32), (5, 27)]
        sizes += [(576, 512), (320, 264)]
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
                    (False, self.tokens // 3, self.tokens),
                    (True, self.tokens, self.tokens),
                    (True, 70, 19),
                ]
            ]
            programs[f"{dtype}-d{head_size}"] = Program([*ops, self.crowded(ops[1])])
            # The causal square runs both with and without atomics.
            ops = [*ops, replace(ops[1], deterministic=True)]
            # With no groups, a block writes its dK and dV itself.
            ops.append(replace(ops[1], batch=1, queries=self.tokens // 2, heads=2))
            programs[f"{dtype}-d{head_size}-train"] = Program(ops, grad=True, lse=False)
        return dict(itertools.islice(programs.items(), 2 if self.quick else None))

    def features(self) -> dict[str, Check]:
        """One device: each kind of mask and score, fused in each type, and all of them unfused."""
        plain = Attention(batch=2, queries=self.tokens // 2, keys=self.tokens, heads=4, kv_heads=2)
        sets: list[dict[str, Any]] = [
            {"causal": True, "window": (40, 0), "positions": True, "segments": True},
            {"kv_lengths": True, "softcap": 2.0, "alibi_slopes": True, "sinks": True},
            {"bias": "bhqk", "mask": "qk", "dropout": 0.1},
            {"score_mod": SCORE_FUNCTION, "mask_mod": MASK_FUNCTION},
        ]
        together = {name: value for each in sets for name, value in each.items()}
        unfused = replace(plain, dtype="bf16", queries=20, head_size=584, value_size=16, **together)
        types: tuple[FloatType, ...] = ("bf16",) if self.quick else ("bf16", "f16", "f32")
        # Tiles are classed on the device only past 256 keys.
        capturing = replace(
            plain,
            dtype="bf16",
            keys=max(self.tokens, 300),
            score_mod=LEARNED_SCORE_FUNCTION,
            mask_mod=LISTED_MASK_FUNCTION,
        )
        listed = replace(plain, dtype="bf16", queries=9, key_indices=(40, True))
        programs = {
            "unfused": Program([unfused]),
            "captures": Program([capturing]),
            # The last has so many queries and so few keys that its lists become a mask.
            "lists": Program(
                [listed, replace(listed, heads=8), replace(listed, queries=33, keys=50)]
            ),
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
        # Deterministic gradients of a broadcast bias, and of captures, have kernels of their own.
        shared = replace(plain, dtype="bf16", bias="qk", score_mod=CURVED_SCORE_FUNCTION)
        few = replace(capturing, queries=self.tokens // 16)
        return {
            **programs,
            **{f"{name}-train": _training(program) for name, program in programs.items()},
            "deterministic-train": _training(Program([shared, few]), deterministic=True),
        }

    def _steps(self, dtype: FloatType, shardings: dict[str, Sharding]) -> list[Step]:
        """Decode and a chunk of a prompt, over each form of cache."""
        op = Attention(
            batch=3,
            queries=1,
            keys=96 if self.small else 2400,
            heads=8,
            kv_heads=2,
            head_size=64 if self.small else 128,
            dtype=dtype,
            causal=True,
            kv_lengths=True,
            shardings=shardings,
        )
        paged = Step(op, quantized=True, page_slots=12, pools=2, has_counts=True)
        prompt = replace(paged, op=replace(op, queries=19), new_tokens=50, restart=True)
        others = [Step(op), Step(op, axis_order=(0, 2, 3, 1)), Step(prompt.op)]
        return [paged, prompt, *others[: 1 if self.quick else None]]

    def caches(self) -> dict[str, Check]:
        """One device: an append and then attention, in each type."""
        types: tuple[FloatType, ...] = ("bf16",) if self.quick else ("bf16", "f16", "f32")
        paged = self._steps("bf16", {})[0]
        latent = replace(paged.op, heads=16, kv_heads=1, head_size=576, value_size=512)
        recent = [
            replace(paged, fp8=True, op=replace(paged.op, key_indices=(40, False))),
            replace(paged, quantized=False, op=latent),
        ]
        checks: dict[str, Check] = {f"cache-{x}": Steps(self._steps(x, {})) for x in types}
        return checks | {"cache-fp8-and-latent": Steps(recent)}

    def around_attention(self) -> dict[str, Check]:
        """One device: maps, reductions, tables and products, in every type and way of access."""
        groups = (loops.maps, loops.reductions, loops.tables)
        return {group.__name__: loops.Cases(group()) for group in groups} | self._products()

    def _products(self) -> dict[str, Check]:
        """Each form of matrix product: aligned or not, with few rows, and grouped."""
        size = 136 if self.small else 520
        shapes = [(size, size + 16, size + 40), (19, 45, 37), (3, size, size + 40)]
        offsets = [2, 2, size // 3, size - 5]
        kinds: list[Types] = [BF16, ("f16", "f16", "f32"), F32, QUANTIZED]
        programs: dict[str, Check] = {}
        for types in kinds[: 1 if self.quick else None]:
            products: list[Einsum | Grouped] = [
                *(
                    x
                    for form in FORMS[: 1 if self.quick else None]
                    for x in shaped(form, shapes, types)
                ),
                Grouped("m", size, 48, 64, offsets, types),
                Grouped("k", 64, 48, size, offsets, types, "a"),
            ]
            programs[f"matmul-{types[0]}-{types[1]}"] = Products(products)
        return programs

    def timed_products(self) -> dict[str, Products]:
        """A projection and its two gradients, and decode's products with one row."""
        width, hidden = (16, 32) if self.small else (4096, 14336)
        square, decode = [(width, width, width)], [(1, hidden, width)]
        products = {
            "bf16": shaped(FORMS[0], square, BF16),
            "bf16-dx": shaped(FORMS[1], square, BF16),
            "bf16-dw": shaped(FORMS[2], square, BF16),
            "f32": shaped(FORMS[0], square, F32),
            "i8": shaped(FORMS[1], square, QUANTIZED),
            "bf16-decode": shaped(FORMS[1], decode, BF16),
            "i8-decode": shaped(FORMS[1], decode, QUANTIZED),
        }
        kept = itertools.islice(products.items(), 1 if self.quick else None)
        return {f"product-{name}": Products(each) for name, each in kept}

    def _experts(self, mesh: dict[str, int]) -> Layers:
        """Tokens and experts over "cp": by each way of dispatch, and decode on int8 weights."""
        op = Moe(
            tokens=self.tokens,
            width=32 if self.small else 256,
            hidden=48 if self.small else 528,
            dtype="bf16",
            x_split=(Split(), Split(("cp",)), Split()),
            expert_split=(Split(("cp",)), Split(), Split(("tp",))),
        )
        ops = [
            replace(op, capacity_factor=1.0, capacity_groups=2, dispatch="all_to_all"),
            replace(op, dispatch="gather"),
            replace(op, batch=3, tokens=1, quantized=True, x_split=(Split(),) * 3),
        ]
        return Layers(ops[: 1 if self.quick else None], mesh, grad=not self.quick)

    def timed_experts(self) -> dict[str, Layers]:
        """Top-2 of 8 experts at half of Mixtral 8x7B's width, in prefill and in decode."""
        width, hidden, tokens = (16, 32, 40) if self.small else (2048, 7168, 8192)
        op = Moe(tokens=tokens, width=width, hidden=hidden, dtype="bf16")
        decode = replace(op, tokens=4)
        ops = {"bf16": op, "bf16-decode": decode, "i8-decode": replace(decode, quantized=True)}
        kept = itertools.islice(ops.items(), 1 if self.quick else None)
        return {f"experts-{name}": Layers([each], loss=False) for name, each in kept}

    def _sharded(self, mesh: dict[str, int]) -> Program:
        """Every strategy and order over "cp", and a result that moves from tokens to heads."""
        layouts = [sharded(tokens="cp", heads="tp", order=order) for order in ORDERS]
        layouts.append(layouts[1] | {"out": (Split(), Split(), Split(("tp", "cp")), Split())})
        op = Attention(queries=self.tokens, heads=4, kv_heads=2, dtype="bf16", causal=True)
        ways = itertools.product(STRATEGIES, layouts)
        # Five strategies and four layouts: every third pair still has each of both.
        kept = itertools.islice(ways, 0, None, 3 if self.quick else 1)
        ops = [replace(op, strategy=s, shardings=layout) for s, layout in kept]
        ring = replace(self.crowded(op), strategy="ring", shardings=layouts[1])
        return Program(ops if self.quick else [*ops, ring], mesh)

    def _distributed(self, name: str, mesh: dict[str, int]) -> dict[str, Check]:
        program, few = self._sharded(mesh), replace(self, quick=True)._sharded(mesh)
        training = _training(few, queries=self.tokens // 2, deterministic=True)
        cache = dict.fromkeys("kv", sharded(tokens="cp", heads="tp", order="striped")["k"])
        return {
            name: program,
            f"{name}-train": training,
            f"{name}-cache": Steps(self._steps("bf16", cache), mesh),
            f"{name}-experts": self._experts(mesh),
            f"x{mesh['cp']}": Collectives(mesh["cp"]),
        }

    def on_one_gpu(self) -> dict[str, Check]:
        return self._distributed("cp3-tp2", {"cp": 3, "tp": 2})

    def over_nccl(self, ranks: int) -> dict[str, Check]:
        return self._distributed(f"cp{ranks}", {"cp": ranks, "tp": 1})

    def timed_op(self, tokens: int, head_size: int, causal: bool) -> Attention:
        """FlashAttention's benchmark shapes: 16K tokens in a batch, and a model width of 2,048.

        A longer sequence has fewer heads, and so as many elements.
        """
        tokens, total, width = (128, 128, 128) if self.small else (tokens, 16384, 2048)
        batch = max(total // tokens, 1)
        return Attention(
            batch=batch,
            queries=tokens,
            heads=total * width // (batch * tokens * head_size),
            head_size=head_size,
            dtype="bf16",
            causal=causal,
        )

    def timed(self) -> dict[str, Program]:
        programs = {}
        for tokens, head_size, causal in itertools.product(LENGTHS, (64, 128), (True, False)):
            op = self.timed_op(tokens, head_size, causal)
            name = f"bf16-d{head_size}-s{op.queries}"
            programs[f"{name}-{'causal' if causal else 'full'}"] = Program([op])
            if causal:
                programs[f"{name}-packed"] = Program([replace(op, segments=True)])
        kept = list(programs.items())[: 2 if self.quick else None]
        return {
            f"{name}{suffix}": replace(program, grad=True, lse=False) if suffix else program
            for name, program in kept
            for suffix in ("", "-train")
        }

    def sanitized(self) -> dict[str, Check]:
        """Each tiling and feature in one type, as compute-sanitizer is slow."""
        programs = self.kernels() | self.features() | self.caches()
        kept = {name: program for name, program in programs.items() if "bf16" in name}
        return dict(itertools.islice(kept.items(), 1 if self.quick else None))

    def timed_decode(self) -> dict[str, CacheRead]:
        """Shorter requests come in larger batches, so that no cache fits in a GPU's L2."""
        programs = {}
        for keys in [256] if self.small else CACHE_LENGTHS:
            op = Attention(
                batch=2 if self.small else CACHE_LENGTHS[0] // keys,
                queries=1,
                keys=keys,
                heads=8 if self.small else 32,
                kv_heads=2 if self.small else 8,
                head_size=128,
                dtype="bf16",
                causal=True,
            )
            for name in ("bf16", "i8"):
                programs[f"decode-{name}-s{keys}"] = CacheRead(op, quantized=name == "i8")
        return programs

    def all_timed(self) -> dict[str, Timed]:
        return {
            **self.timed(),
            **self.timed_products(),
            **self.timed_experts(),
            **self.timed_decode(),
        }

    def timed_by(self, peer: str) -> Mapping[str, Timed]:
        """Of the peers, only Flex and FlashAttention-4 take packed documents. None reads int8."""
        if peer == "cublas":
            return self.timed_products()
        if peer == "loop":
            return self.timed_experts()
        programs = self.timed().items()
        if peer in ("flex", "fa4"):
            return dict(programs)
        reads = {name: p for name, p in self.timed_decode().items() if not p.quantized}
        return {**{name: p for name, p in programs if not p.ops[0].segments}, **reads}
