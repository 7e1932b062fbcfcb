"""The custom ops, with their rules for autograd, torch.compile and torch.func.

They take a list of tensors, as `_passes.run` does, and two strings. They check the arguments and
have the ranks agree, so a compiled graph does both when it runs. They are not `custom_op`s, whose
wrappers are slow, and which torch.func cannot differentiate.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad

from meshattn._attention._shards import Options
from meshattn.torch import _pages_pass, _passes
from meshattn.torch._seeds import pin_seed

_library: Any = torch.library.Library("meshattn", "DEF")  # type: ignore[no-untyped-call]


def is_watched() -> bool:
    """Whether anything of PyTorch's but autograd would see the op."""
    return (
        torch.compiler.is_compiling()
        or _C._is_torch_function_mode_enabled()
        or _C._len_torch_dispatch_stack() > 0
        or _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _C._get_tracing_state() is not None
        or _C._autograd._profiler_enabled()
    )


def _call(op: Any, run: Any, tensors: Sequence[Tensor], *others: Any) -> Any:
    """Below autograd. The dispatcher takes longer than a small pass."""
    if not is_watched() and (kind := _passes.kind_of(tensors)):
        return run(tensors, *others, kind)
    with _C._AutoDispatchBelowAutograd():
        return op(tensors, *others)


def _runner(options: str) -> Callable[..., list[Tensor]]:
    return _pages_pass.run if "block_table" in Options.decode(options).names else _passes.run


def _seed_copy(tensors: list[Tensor], options: str) -> list[Tensor]:
    """A result too, so that a checkpoint that saves the output saves the seed that made it."""
    return [x.clone() for x in tensors[len(Options.decode(options).names) :]]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_forward(
    tensors: list[Tensor], options: str, mesh: str, kind: bytes | None = None
) -> Sequence[Tensor]:
    return _runner(options)(tensors, options, mesh, (), kind) + _seed_copy(tensors, options)


def _fake_forward(tensors: list[Tensor], options: str, mesh: str) -> Sequence[Tensor]:
    q, _, v = tensors[:3]
    batch, queries, heads, _ = q.shape
    shape, order = (batch, queries, heads, v.shape[3]), Options.decode(options).out_order
    out = torch.empty_permuted(shape, list(order), dtype=q.dtype, device=q.device)
    lse = q.new_empty((batch, heads, queries), dtype=torch.float32)
    return [out, lse, *_seed_copy(tensors, options)]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_backward(
    tensors: list[Tensor], options: str, mesh: str, wrt: list[int], kind: bytes | None = None
) -> list[Tensor]:
    names = Options.decode(options).names
    results = _runner(options)(tensors, options, mesh, tuple([names[n] for n in wrt]), kind)
    # Only q, k and v are sure to have the program's shape, type and device.
    return [x if n < 3 else _like(tensors[n], x) for n, x in zip(wrt, results, strict=True)]


def _like(tensor: Tensor, gradient: Tensor) -> Tensor:
    """Under a layout, the program gives a bias that the rows share a gradient for each."""
    shape = (1,) * (gradient.ndim - tensor.ndim) + tensor.shape
    return gradient.sum_to_size(shape).view(tensor.shape).to(tensor)


def _fake_backward(tensors: list[Tensor], options: str, mesh: str, wrt: list[int]) -> list[Tensor]:
    return [tensors[n].new_empty(tensors[n].shape) for n in wrt]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.options, ctx.mesh, *tensors = inputs
    out, lse, *seed = output
    ctx.save_for_backward(*tensors[: len(tensors) - len(seed)], *seed, out, lse)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: Any) -> tuple[Any, ...]:
    tensors, needed = list(ctx.saved_tensors), ctx.needs_input_grad
    out, lse = tensors[-2:]
    tensors.append(torch.zeros_like(out) if dout is None else dout)
    if Options.decode(ctx.options).keywords.get("return_lse"):
        tensors.append(torch.zeros_like(lse) if dlse is None else dlse)
    wrt = [n for n, is_needed in enumerate(needed[2:]) if is_needed]
    results = iter(_track_backward(tensors, ctx.options, ctx.mesh, wrt))
    return tuple(next(results) if is_needed else None for is_needed in needed)


class _Transformable(torch.autograd.Function):
    """In the form that torch.func needs, which is slow to apply."""

    generate_vmap_rule = True
    setup_context = staticmethod(_save)
    backward = staticmethod(_differentiate)

    @staticmethod
    def forward(options: str, mesh: str, *tensors: Tensor) -> Any:
        return tuple(attention_op(tensors, options, mesh))


class _Attention(torch.autograd.Function):
    backward = staticmethod(_differentiate)

    @staticmethod
    def forward(ctx: Any, options: str, mesh: str, *tensors: Tensor) -> Any:
        results = tuple(_call(attention_op, _run_forward, [*tensors], options, mesh))
        _save(ctx, (options, mesh, *tensors), results)
        return results


class _Gradients(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(run: Callable[[Sequence[Tensor]], Any], *tensors: Tensor) -> Any:
        return tuple(run(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: object, output: object) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> NoReturn:
        raise NotImplementedError("attention has no second derivative")


def is_tracked(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _track_forward(tensors: Sequence[Tensor], options: str, mesh: str) -> Any:
    if is_tracked(tensors):
        results = list(_Attention.apply(options, mesh, *tensors))
    else:
        results = _call(attention_op, _run_forward, tensors, options, mesh)
    # A call with no gradient may be recomputed too.
    if len(results) > 2:
        pin_seed(attention_op)
    return results


def _track_backward(tensors: Sequence[Tensor], options: str, mesh: str, wrt: list[int]) -> Any:
    if is_tracked(tensors) or torch._C._are_functorch_transforms_active():
        return list(_Gradients.apply(lambda each: _backward(each, options, mesh, wrt), *tensors))
    return _call(_backward, _run_backward, tensors, options, mesh, wrt)


def _define(name: str, schema: str, run: Any, fake: Any, track: Any) -> Any:
    # No result's strides depend on an argument's, so inductor may pass views as they are.
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, track, "Autograd")
    op = getattr(torch.ops.meshattn, name).default

    def one_by_one(info: Any, dimensions: Any, tensors: list[Tensor], *others: Any) -> Any:
        """Each item is a call of its own, with its own dropout, batch indices and gradients."""
        if not info.batch_size:
            raise ValueError("attention cannot be mapped over a dimension of size 0")
        mapped = list(zip(tensors, dimensions[0], strict=True))
        items = [
            op([x if d is None else x.select(d, n) for x, d in mapped], *others)
            for n in range(info.batch_size)
        ]
        return list(map(torch.stack, zip(*items, strict=True))), 0

    torch.library.register_fake(op, fake, lib=_library)
    torch.library.register_vmap(op, one_by_one, lib=_library)
    return op


# What a selective checkpoint saves to keep the output and the log-sum-exp.
attention_op: Any = _define(
    "attention",
    "(Tensor[] tensors, str options, str mesh) -> Tensor[]",
    _run_forward,
    _fake_forward,
    _track_forward,
)
_backward: Any = _define(
    "attention_grad",
    "(Tensor[] tensors, str options, str mesh, int[] wrt) -> Tensor[]",
    _run_backward,
    _fake_backward,
    _track_backward,
)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _transform(tensors: Sequence[Tensor], options: str, mesh: str) -> Any:
    return _Transformable.apply(options, mesh, *tensors)


def attend(tensors: Sequence[Tensor], options: str, mesh: str) -> Any:
    """The output, the log-sum-exp and any seed."""
    if torch._C._are_functorch_transforms_active():
        return _transform(tensors, options, mesh)
    if torch.compiler.is_compiling():
        return attention_op(tensors, options, mesh)
    return _track_forward(tensors, options, mesh)
