"""Programs of independent attention ops on one mesh: their IR, their inputs and their verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from harness.floats import Array, FloatType, random_normal
from harness.reference import Meaning, Oracle, Verdict

ORDERS = ("contiguous", "zigzag", "striped")


@dataclass(frozen=True)
class Split:
    """How one dimension is sharded."""

    axes: tuple[str, ...] = ()
    order: str = "contiguous"

    def __str__(self) -> str:
        order = f" {self.order}" if self.axes and self.order != "contiguous" else ""
        return "{" + ", ".join(f'"{axis}"' for axis in self.axes) + order + "}"


Sharding = tuple[Split, ...]


def sharded(
    *, batch: str = "", tokens: str = "", heads: str = "", order: str = "contiguous"
) -> dict[str, Sharding]:
    """Shards all of an op's tensors alike. Each argument lists its axes, separated by spaces."""
    b, h = Split(tuple(batch.split())), Split(tuple(heads.split()))
    s = Split(tuple(tokens.split()), order)
    return dict.fromkeys(("q", "k", "v", "out"), (b, s, h, Split())) | {"lse": (b, h, s)}


@dataclass(frozen=True, kw_only=True)
class Attention:
    """One op. `keys`, `kv_heads` and `value_size` default to the query's."""

    queries: int
    keys: int | None = None
    batch: int = 1
    heads: int = 2
    kv_heads: int | None = None
    head_size: int = 64
    value_size: int | None = None
    dtype: FloatType = "f32"
    causal: bool = False
    scale: float | None = None
    # By tensor name. A tensor with no entry has no annotation.
    shardings: dict[str, Sharding] = field(default_factory=dict)
    # The argument in whose buffer `out` is left.
    alias: str | None = None

    @property
    def meaning(self) -> Meaning:
        return Meaning(self.causal, self.scale)

    def shape(self, tensor: str) -> tuple[int, ...]:
        kv = (self.batch, self.keys or self.queries, self.kv_heads or self.heads)
        value_size = self.value_size or self.head_size
        return {
            "q": (self.batch, self.queries, self.heads, self.head_size),
            "k": (*kv, self.head_size),
            "v": (*kv, value_size),
            "out": (self.batch, self.queries, self.heads, value_size),
            "lse": (self.batch, self.heads, self.queries),
        }[tensor]

    def type(self, tensor: str) -> str:
        element = "f32" if tensor == "lse" else self.dtype
        return f"tensor<{'x'.join(map(str, self.shape(tensor)))}x{element}>"

    @property
    def flops(self) -> int:
        """Those of the two matrix products, over the visible pairs of query and key."""
        keys = self.shape("k")[1]
        rows = min(self.queries, keys)
        pairs = rows * (2 * keys - rows + 1) // 2 if self.causal else self.queries * keys
        return 2 * self.batch * self.heads * pairs * (self.head_size + self.shape("v")[3])

    def random_inputs(self, random: np.random.Generator) -> list[Array]:
        return [random_normal(random, self.dtype, self.shape(tensor)) for tensor in "qkv"]

    def oracle(self, inputs: Sequence[Array], sample: int | None = None) -> Oracle:
        q, k, v = inputs
        return Oracle(q, k, v, self.meaning, self.dtype, sample)


def _attributes(entries: list[str]) -> str:
    return f" {{{', '.join(entries)}}}" if entries else ""


@dataclass(frozen=True)
class Program:
    """`@main` takes q, k and v for each op, and returns out and lse for each."""

    ops: Sequence[Attention]
    # Axis sizes by name, or None for a program that declares no mesh.
    mesh: dict[str, int] | None = None

    @property
    def result_count(self) -> int:
        return 2 * len(self.ops)

    def __str__(self) -> str:
        arguments, results, body, returned, returned_types = [], [], [], [], []
        for i, op in enumerate(self.ops):
            arguments += [f"%{tensor}{i}: {self._annotated(i, tensor)}" for tensor in "qkv"]
            results += [self._annotated(i, "out"), self._annotated(i, "lse")]
            options = ["causal"] if op.causal else []
            if op.scale is not None:
                options.append(f"scale = {op.scale:.9e} : f32")
            returned.append(f"%out{i}, %lse{i}")
            returned_types.append(f"{op.type('out')}, {op.type('lse')}")
            body.append(
                f"  {returned[-1]} = attn.attention %q{i}, %k{i}, %v{i}{_attributes(options)}"
                f" : {', '.join(map(op.type, 'qkv'))} -> {returned_types[-1]}"
            )
        axes = ", ".join(f'"{name}"={size}' for name, size in (self.mesh or {}).items())
        lines = [
            *([] if self.mesh is None else [f"spmd.mesh @mesh = <[{axes}]>"]),
            "func.func @main(\n    " + ",\n    ".join(arguments),
            ") -> (\n    " + ",\n    ".join(results),
            ") {",
            *body,
            f"  return {', '.join(returned)} : {', '.join(returned_types)}",
            "}\n",
        ]
        return "\n".join(lines)

    def _annotated(self, index: int, tensor: str) -> str:
        op = self.ops[index]
        entries = []
        if tensor in op.shardings:
            splits = ", ".join(map(str, op.shardings[tensor]))
            entries.append(f"spmd.sharding = #spmd.sharding<@mesh, [{splits}]>")
        if tensor == "out" and op.alias:
            entries.append(f"spmd.alias = {3 * index + 'qkv'.index(op.alias)}")
        return op.type(tensor) + _attributes(entries)

    def random_inputs(self, seed: int = 0) -> list[Array]:
        random = np.random.default_rng(seed)
        return [tensor for op in self.ops for tensor in op.random_inputs(random)]

    def verdicts(self, inputs: Sequence[Array], results: Sequence[Array]) -> dict[str, Verdict]:
        """Judges every result, under its name in the IR."""
        verdicts = {}
        for i, op in enumerate(self.ops):
            oracle = op.oracle(inputs[3 * i : 3 * i + 3])
            verdicts[f"out{i}"] = oracle.out(results[2 * i])
            verdicts[f"lse{i}"] = oracle.lse(results[2 * i + 1])
        return verdicts


# The op of examples/causal_gqa.mlir, which returns only `out`.
CAUSAL_GQA = Attention(queries=4096, heads=8, kv_heads=2, dtype="bf16", causal=True)
