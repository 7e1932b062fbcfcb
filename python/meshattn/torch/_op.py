"""A call's arguments as the custom ops take them: a list of tensors, and two strings.

What is here, torch.compile traces.
"""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.autograd import forward_ad
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.fx.experimental.symbolic_shapes import guard_scalar

from meshattn._attention import _operands
from meshattn._attention._keywords import USUAL_TOKENS
from meshattn._attention._layout import Layout
from meshattn._attention._shards import DENSE, Options
from meshattn._ir import _arguments
from meshattn.torch import _functions, _library
from meshattn.torch._groups import ERROR_KINDS, Ranks
from meshattn.torch._layouts import add_solved_layout, table_of
from meshattn.torch._seeds import draw_seed, seed_tensor


def _constant(value: Any) -> Any:
    """Has torch.compile specialise on the numbers in `value`."""
    if isinstance(value, (tuple, list)):
        return [_constant(each) for each in value]
    if isinstance(value, dict):
        return {key: _constant(each) for key, each in value.items()}
    return guard_scalar(value) if isinstance(value, (int, float)) else value


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _as_json(value: Any) -> str:
    return json.dumps(value)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _encode(fields: dict[str, Any]) -> str:
    return Options(**fields).encode()


def axis_names(mesh: DeviceMesh) -> Sequence[str]:
    return mesh.mesh_dim_names or [str(axis) for axis in range(mesh.ndim)]


def encode_mesh(mesh: DeviceMesh) -> str:
    """For `Ranks`."""
    if not isinstance(mesh, DeviceMesh):
        raise _arguments.wrong_type("mesh", "a DeviceMesh of torch.distributed", mesh)
    if (coordinate := mesh.get_coordinate()) is None:
        raise ValueError("this process is not a rank of the mesh")
    axes = [
        [name, mesh.size(axis), coordinate[axis], mesh._dim_group_names[axis]]
        for axis, name in enumerate(axis_names(mesh))
    ]
    return str(_as_json(axes))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _tell_ranks(mesh: str, kind: type[Exception], message: str) -> None:
    """Takes the part of a call that fails, so that the other ranks do not wait for this one."""

    def fail() -> None:
        raise kind(message)

    ranks = Ranks(mesh)
    ranks.all_hold(0)
    with contextlib.suppress(kind):
        ranks.share(fail)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _tell_ranks_while_tracing(mesh: str, kind: type[Exception]) -> None:
    """With `fullgraph` the error ends the call here. Without, the call is made again, eagerly."""
    if InstructionTranslator.current_tx().one_graph:
        _tell_ranks(mesh, kind, "torch.compile stopped at a bad argument")


def _kind_of(error: Exception) -> type[Exception]:
    """Apart, as an older Dynamo cannot trace a handler whose error a generator captures."""
    return next(each for each in ERROR_KINDS if isinstance(error, each))


@contextlib.contextmanager
def failing_together(mesh: DeviceMesh | None) -> Iterator[None]:
    """For the checks that come before the op."""
    encoded = "" if mesh is None else encode_mesh(mesh)
    try:
        yield
    except Exception as error:
        if encoded:
            kind = _kind_of(error)
            if torch.compiler.is_dynamo_compiling():
                _tell_ranks_while_tracing(encoded, kind)
            else:
                _tell_ranks(encoded, kind, str(error))
        raise


def find_mesh(keywords: Mapping[str, Any], *tensors: object) -> DeviceMesh | None:
    meshes = [tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor)]
    mesh: DeviceMesh | None = meshes[0] if meshes else keywords.get("mesh")
    return mesh


def check_tensor(name: str, value: object, layout: str = "", dimensions: int | None = None) -> None:
    if not isinstance(value, torch.Tensor) or value.is_nested or value.layout != torch.strided:
        raise _arguments.wrong_type(name, "a torch.Tensor that is neither sparse nor nested", value)
    if dimensions not in (None, value.ndim):
        raise ValueError(f"{name} must be {layout}, but has shape {tuple(value.shape)}")


def _spec(name: str, tensor: DTensor, mesh: DeviceMesh | None) -> list[list[str]]:
    if mesh is None:
        raise TypeError(f"{name} is a DTensor, so q, k and v must be too")
    if tensor.device_mesh != mesh:
        raise ValueError(f"{name} is on another mesh than q")
    spec: list[list[str]] = [[] for _ in range(tensor.ndim)]
    for axis, placement in zip(axis_names(mesh), tensor.placements, strict=True):
        if type(placement) is Shard:
            spec[placement.dim].append(axis)
        elif not isinstance(placement, Replicate):
            raise ValueError(f"{name} must be Shard or Replicate on axis {axis!r}; redistribute it")
    return spec


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    kind = tensor.device.type
    castable = kind in ("cpu", "cuda") and tensor.is_floating_point()
    if castable and tensor.dtype != torch.float64 and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


class Packed(NamedTuple):
    tensors: list[torch.Tensor]
    options: str
    mesh: DeviceMesh | None
    # q, if it is a DTensor.
    distributed: DTensor | None
    # Whether order="balanced" on a mesh has yet to become a layout.
    unsolved: bool
    # `score_mod`, `mask_mod` and the sizes to trace them for. The options lack them.
    functions: tuple[Any, Any, Sequence[Any]] | None

    def run(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The output and the log-sum-exp."""
        mesh = "" if self.mesh is None else encode_mesh(self.mesh)
        tensors, options = self.tensors, self.options
        if self.unsolved:
            mask = {"mask_mod": self.functions[1] if self.functions else None}
            tensors, options = add_solved_layout(tensors, options, mesh, mask)
        if self.functions is None:
            out, lse = _library.attend(tensors, options, mesh)[:2]
        elif torch.compiler.is_dynamo_compiling():
            with failing_together(self.mesh):
                out, lse = _functions.attend_in_graph(tensors, options, mesh, *self.functions)
        else:
            with failing_together(self.mesh):
                tensors, options = _functions.add(tensors, options, *self.functions)
            out, lse = _library.attend(tensors, options, mesh)[:2]
        if (q := self.distributed) is None:
            return out, lse
        batch, queries, heads, _ = q.shape
        swapped = [Shard((0, 2, 1)[p.dim]) if isinstance(p, Shard) else p for p in q.placements]
        shape = batch, queries, heads, out.shape[3]
        return (
            _distribute(out, q.device_mesh, q.placements, shape),
            _distribute(lse, q.device_mesh, swapped, (batch, heads, queries)),
        )


def _distribute(
    local: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Any], shape: Sequence[int]
) -> DTensor:
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * size)
    return DTensor.from_local(
        local, mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
    )


def pack(
    q: Any,
    k: Any,
    v: Any,
    keywords: Mapping[str, Any],
    top_left: bool = False,
    out_order: Sequence[int] = DENSE,
) -> Packed:
    """Checks what the op cannot take, or its stand-in for tracing cannot."""
    given = {"q": q, "k": k, "v": v}
    for name, value in given.items():
        check_tensor(name, value, "[batch, tokens, heads, dim]", 4)
        if isinstance(value, DTensor) != isinstance(q, DTensor):
            raise TypeError("q, k and v must all be DTensors, or none of them")
    if "block_mask" in keywords:
        raise TypeError("attention needs no block_mask; pass mask_mod=block_mask.mask_mod")
    others, mesh = dict(keywords), find_mesh(keywords, q)
    if (named := others.pop("mesh", None)) is not None and named != mesh:
        raise ValueError("mesh is not the one that the DTensors are on")
    for name in _operands.NAMES:
        if (value := others.pop(name, None)) is not None:
            if not isinstance(value, torch.Tensor):
                value = torch.tensor(_operands.as_array(name, value), device=q.device)
            check_tensor(name, value)
            given[name] = _operands.with_heads(value) if name == "key_indices" else value
    for name, value in given.items():
        # A custom op would drop the tangent without a word.
        if forward_ad.unpack_dual(value).tangent is not None:  # type: ignore[no-untyped-call]
            raise NotImplementedError(f"attention has no forward-mode derivative, as {name} needs")

    distributed = q if isinstance(q, DTensor) else None
    specs = {}
    for name, value in list(given.items()):
        if isinstance(value, DTensor):
            specs[name] = _spec(name, value, None if distributed is None else mesh)
            given[name] = value.to_local()
    if specs and (specs["q"][3] or specs["k"][3]):
        raise ValueError("the head size of DTensors cannot be split; redistribute them")
    if torch.is_autocast_enabled("cuda" if q.is_cuda else "cpu"):
        given |= {name: autocast(given[name]) for name in "qkv"}

    devices, order = 0, others.get("order")
    solves = mesh is not None and isinstance(order, str) and order == "balanced"
    if specs and (solves or isinstance(order, Layout)):
        raise TypeError("a DTensor's placements cannot describe a layout; pass local shards")
    if isinstance(order, Layout):
        if mesh is None:
            raise ValueError("order is a layout, so it needs a mesh")
        given["layout"], devices, others["order"] = table_of(order), order.devices, "balanced"

    tensors = list(given.values())
    if (seed := others.pop("seed", None)) is not None:
        seed = seed_tensor(seed)
    if isinstance(rate := others.get("dropout"), (int, float)) and not rate:
        # A seed on the CPU would keep a compiled call out of a CUDA graph.
        del others["dropout"]
    elif rate is not None:
        tensors.append(draw_seed(q, mesh) if seed is None else seed)
    if torch.are_deterministic_algorithms_enabled():
        others["deterministic"] = True
    score_mod, mask_mod = others.pop("score_mod", None), others.pop("mask_mod", None)
    functions = None
    if score_mod is not None or mask_mod is not None:
        scores = _score_shape(q, k, None if specs else mesh, others.get("q_spec"))
        positioned = top_left or "q_positions" in given or "kv_positions" in given
        functions = score_mod, mask_mod, [q.shape[0], *scores, positioned]
    needs_gradient = torch.is_grad_enabled()
    fields = {
        "names": list(given),
        "differentiated": [name for name in given if needs_gradient and given[name].requires_grad],
        "keywords": {name: _constant(value) for name, value in others.items() if value is not None},
        "top_left": top_left,
        "specs": specs,
        "out_order": list(out_order),
        "drawn": len(tensors) > len(given) and seed is None,
        "devices": _constant(devices),
    }
    return Packed(tensors, _encode(fields), mesh, distributed, solves, functions)


def order_in_memory(batch: int, heads: int, tokens: int) -> tuple[int, ...]:
    """For these strides, `attention`'s dimensions, major first. One that is broadcast stays put."""
    strides, order = (batch, tokens, heads), [0, 2, 1, 3]
    # torch.compile cannot sort by symbols, but can compare them.
    for first, second in (0, 1), (0, 2), (1, 2):
        if 0 < strides[order[first]] < strides[order[second]]:
            order[first], order[second] = order[second], order[first]
    return tuple(order)


def _score_shape(q: Any, k: Any, mesh: DeviceMesh | None, spec: Any) -> list[Any]:
    """The shard's heads, the pieces that its batch and heads are one of, and a bound on tokens."""

    def pieces(dimension: int) -> int:
        if mesh is None or not isinstance(spec, (tuple, list)) or len(spec) != 4:
            return 1
        entry = spec[dimension]
        axes = entry if isinstance(entry, (tuple, list)) else (entry,)
        return math.prod([mesh.size(n) for n, name in enumerate(axis_names(mesh)) if name in axes])

    # Of the tokens only this matters, so a compiled graph serves any length.
    tokens = max(q.shape[1], k.shape[1]) * (1 if mesh is None else mesh.size())
    reach = USUAL_TOKENS if tokens <= USUAL_TOKENS else USUAL_TOKENS + 1
    return [guard_scalar(q.shape[2]), [pieces(0), pieces(2)], reach]
