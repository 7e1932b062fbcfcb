"""Dealing a batch's tokens to the ranks of a mesh of one axis, and putting them together again."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from meshattn._attention import _ranks
from meshattn._attention._keywords import ORDERS
from meshattn._attention._layout import Layout, check_mask
from meshattn._attention._shards import check_equal, global_size
from meshattn._ir import _arguments
from meshattn._ir._arguments import Array
from meshattn._ir._mesh import Mesh, Split
from meshattn.torch._groups import Ranks
from meshattn.torch._layouts import solve, take
from meshattn.torch._op import check_tensor, encode_mesh


@torch.compiler.disable  # type: ignore[untyped-decorator]
def positions(
    length: int, mesh: DeviceMesh, *, order: str | Layout = "contiguous", **mask: Any
) -> Tensor:
    """Which of `length` tokens this rank of a mesh of one axis holds, on the mesh's device.

    Under a layout they are `[batch, tokens]`. order="balanced" stands for the one that
    `meshattn.balance` gives for the keywords `mask`.
    """
    _check_order(mesh, order, mask)
    if _arguments.integer("length", length) < 0:
        raise ValueError(f"length must not be negative, but is {length}")
    order = solve(mesh.size(), length, mask) if order == "balanced" else order
    held = _held(length, mesh.size(), (mesh.get_coordinate() or [0])[0], order)
    return torch.from_numpy(held).to(mesh.device_type)


def shard(
    tensor: Tensor,
    mesh: DeviceMesh,
    *,
    dim: int = 1,
    order: str | Layout = "contiguous",
    **mask: Any,
) -> Tensor:
    """This rank's tokens of a whole batch. If they do not divide, some ranks get fewer."""
    check_tensor("tensor", tensor)
    dim = _dimension(dim, tensor)
    held = positions(tensor.shape[dim], mesh, order=order, **mask)
    _check_rows(tensor, dim, held, broadcasts=True)
    return take(tensor, dim, held)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def unshard(
    tensor: Tensor,
    mesh: DeviceMesh,
    *,
    dim: int = 1,
    order: str | Layout = "contiguous",
    **mask: Any,
) -> Tensor:
    """The whole batch, in natural order, on every rank. Its gradient reaches this rank's tokens."""
    ranks = Ranks(encode_mesh(mesh))

    def describe() -> tuple[int, dict[str, object]]:
        check_tensor("tensor", tensor)
        _check_order(mesh, order, mask)
        shape = list(tensor.shape)
        size = shape.pop(axis := _dimension(dim, tensor))
        view = {"dim": axis, "the other sizes": shape, "the type": str(tensor.dtype)}
        return size, view | {"order": str(order)}

    ranks.all_hold(0)
    sizes, views = zip(*ranks.share(describe), strict=True)
    check_equal(views)
    split = Split(("axis",), order if isinstance(order, str) else "balanced")
    length = global_size(f"dimension {dim}", sizes, Mesh(axis=ranks.count), split)
    if order == "balanced":
        order = ranks.agree("the layout", lambda: solve(ranks.count, length, mask))
    held = [_held(length, ranks.count, rank, order) for rank in range(ranks.count)]
    natural = torch.from_numpy(np.concatenate(held, -1)).argsort()
    _check_rows(tensor, dim := _dimension(dim, tensor), natural, broadcasts=False)

    tokens = tensor.movedim(dim, 0)
    padded = tokens.new_zeros((max(sizes), *tokens.shape[1:]))
    padded[: len(tokens)] = tokens.detach()
    parts = [tokens] * ranks.count
    for group in ranks.groups:
        gathered = ranks.gather(padded, group)
        for rank, process in enumerate(mesh.mesh.tolist()):
            if rank != ranks.rank:
                parts[rank] = gathered[dist.get_group_rank(group, process), : sizes[rank]]
    return take(torch.cat([part.movedim(0, dim) for part in parts], dim), dim, natural)


def _check_order(mesh: DeviceMesh, order: str | Layout, mask: Mapping[str, Any]) -> None:
    encode_mesh(mesh)
    if mesh.ndim != 1:
        raise ValueError(f"mesh must have one axis, as mesh['cp'] does, but has {mesh.ndim}")
    if not isinstance(order, Layout):
        _arguments.choice("order", order, ORDERS[1:])
    check_mask(order, mask)


def _held(length: int, count: int, rank: int, order: str | Layout) -> Array:
    if not isinstance(order, Layout):
        return _ranks.indices(length, count, rank, order)
    table = order.fitted(len(order.table), length, count)
    return table[:, _ranks.indices(length, count, rank, "balanced")].astype(np.int64, order="C")


def _check_rows(tensor: Tensor, dim: int, indices: Tensor, broadcasts: bool) -> None:
    rows = len(indices) if indices.ndim == 2 else 1
    if rows != 1 and (dim == 0 or len(tensor) not in (rows, 1 if broadcasts else rows)):
        raise ValueError(
            f"the layout has {rows} rows, so the tensor must start with a batch of {rows}, but it"
            f" has shape {tuple(tensor.shape)} with its tokens in dimension {dim}"
        )


def _dimension(dim: int, tensor: Tensor) -> int:
    if not -tensor.ndim <= _arguments.integer("dim", dim) < tensor.ndim:
        raise ValueError(f"dim is {dim}, but the tensor has shape {tuple(tensor.shape)}")
    return dim % tensor.ndim
