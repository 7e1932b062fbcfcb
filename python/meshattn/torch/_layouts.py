"""A layout is data: it reaches the op as a tensor, so no graph and no program depends on it."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshattn._attention._balance import balance
from meshattn._attention._layout import Layout, levels_of, solved
from meshattn._attention._operands import INTEGERS
from meshattn._attention._shards import Options, Request, Shard, global_call
from meshattn._ir import _arguments
from meshattn._ir._call import Call
from meshattn.torch._groups import Ranks

_latest: Layout | None = None


def table_of(layout: Layout) -> Tensor:
    """On the CPU, where the ranks compare it."""
    return torch.from_numpy(layout._memory)


def layout_of(table: Tensor, devices: int) -> Layout:
    """A model's layers share one, and to compare it is quicker than to take its digest again."""
    global _latest
    found, values = _latest, table.numpy(force=True)
    if found is None or found.devices != devices or not np.array_equal(found.table, values):
        found = _latest = solved(values.copy(), devices)
    return found


def take(tensor: Tensor, dim: int, indices: Tensor) -> Tensor:
    """Along `dim`. Indices of `[rows, items]` give each row of the batch its own."""
    indices = indices.to(tensor.device)
    if indices.ndim == 1 or len(indices) == 1:
        return tensor.index_select(dim, indices.flatten())
    rows = torch.arange(len(indices), device=tensor.device)[:, None]
    by_token = tensor.expand(len(indices), *tensor.shape[1:]).movedim(dim, 1)
    return by_token[rows, indices].movedim(1, dim).contiguous()


def solve(devices: int, length: int, mask: Mapping[str, Any]) -> Layout:
    """What order="balanced" stands for in every function, so that they all agree."""
    on_host: dict[str, Any] = {n: x.cpu() if isinstance(x, Tensor) else x for n, x in mask.items()}
    return balance(devices, length=length, **on_host)


def shards_of(tensors: Iterable[Tensor]) -> tuple[Shard, ...]:
    return tuple(Shard(tuple(x.shape), _arguments.dtype_name(x.dtype)) for x in tensors)


def _solve_call(call: Call, given: Mapping[str, Tensor], mask: dict[str, Any]) -> Layout:
    operands = call.ops[0].operands
    ids = {x.name: given[x.name] for x in operands if x.name in INTEGERS and x.name in given}
    for name, whole in ((x.name, x.shape) for x in operands if x.name in ids):
        if (shape := tuple(ids[name].shape)) not in (whole, whole[1:], (1, *whole[1:])):
            raise ValueError(
                f"order='balanced' needs the whole batch's {name}, {whole}, but it has shape"
                f" {shape}; with a rank's part, pass order=meshattn.balance(...)"
            )
    return solve(math.prod(levels_of(call)), operands[0].shape[1], mask | ids)


@torch.compiler.disable(  # type: ignore[no-untyped-call,untyped-decorator]
    reason="order='balanced' solves a layout on the host; pass order=meshattn.balance(...), made"
    " outside the compiled function"
)
def add_solved_layout(
    tensors: list[Tensor], encoded: str, mesh: str, mask: dict[str, Any]
) -> tuple[list[Tensor], str]:
    """The op's arguments for a call with order="balanced"."""
    options, ranks = Options.decode(encoded), Ranks(mesh)
    given = dict(zip(options.names, tensors, strict=False))
    mask = mask | {n: x for n, x in options.keywords.items() if n in ("causal", "window")}
    # As a list, which tells it from the op's own exchange.
    own = [Request(encoded, (), ranks.mesh, "cpu", shards_of(given.values()))]
    # torch.func would wrap the messages between the ranks.
    with torch._C._DisableFuncTorch():
        ranks.all_hold(0)
        call = global_call([request for (request,) in ranks.share(lambda: own)])
        if call.order != "balanced":
            # The tokens are not split.
            return tensors, encoded
        layout = ranks.agree("the layout", lambda: _solve_call(call, given, mask))
    options = options._replace(names=[*given, "layout"], devices=layout.devices)
    return [*given.values(), table_of(layout), *tensors[len(given) :]], options.encode()
