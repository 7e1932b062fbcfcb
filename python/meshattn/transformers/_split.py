"""Splits a batch's tokens over processes that agree on it."""

import functools
import sys
import traceback
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from meshattn._attention._keywords import ORDERS
from meshattn._attention._layout import Layout
from meshattn._attention._shards import check_equal
from meshattn._ir import _arguments
from meshattn.torch import positions
from meshattn.torch._groups import Ranks
from meshattn.torch._op import encode_mesh
from meshattn.transformers._call import OPTION, Call
from meshattn.transformers._guard import Guard, Verdict
from meshattn.transformers._masks import Mask
from meshattn.transformers._orders import padded_layout
from meshattn.transformers._share import PACKING, PADDING, inputs_of, segments_of, share_of


@torch.compiler.disable  # type: ignore[untyped-decorator]
def shard_batch(
    batch: Mapping[str, Any],
    mesh: DeviceMesh,
    *,
    model: torch.nn.Module | None = None,
    order: str | Layout = "zigzag",
    **keywords: Any,
) -> dict[str, Any]:
    """This process's share of every sequence in the batch, as the model's keyword arguments.

    All the processes of the one-dimensional `mesh` pass the same batch, or all raise. The mean of
    their losses is the model's loss on the whole batch, and likewise their gradients. The first
    call checks that, and raises ValueError with the name of a layer that breaks it.
    `keywords` go to `meshattn.torch.attention`, such as its `strategy`.

    order="balanced" solves a layout for the batch's documents and padding, and "auto" takes that
    if it is faster than "zigzag". `order_of` gives the outcome.
    """
    _refuse_other_trainers()
    ranks = Ranks(encode_mesh(mesh))
    if mesh.ndim != 1:
        raise ValueError(f"mesh must have one dimension, as mesh['cp'] has, but has {mesh.ndim}")
    ranks.all_hold(0)
    guard = verdict = None

    def describe() -> tuple[dict[str, object], bool]:
        nonlocal batch, guard, verdict
        if not isinstance(model, torch.nn.Module):
            raise TypeError(
                "shard_batch needs the torch.nn.Module that gets the batch, to check that it can be"
                " split: model(**shard_batch(batch, mesh, model=model))"
            )
        batch = _checked(batch)
        if not isinstance(order, Layout):
            _arguments.choice("order", order, ORDERS)
        guard = Guard(model, batch, mesh.size())
        verdict = guard.earlier_verdict()
        view = {"order": str(order), "the model's training mode": model.training}
        return _summarize(batch) | view, verdict is not None

    views, known = zip(*ranks.share(describe), strict=True)
    check_equal(views)
    assert guard is not None and model is not None
    if not all(known):
        verdict = ranks.share(guard.check)[ranks.rank]
    assert verdict is not None
    if verdict.skips_layers:
        state = f"{zlib.crc32(torch.get_rng_state().numpy().tobytes()):x}"
        ranks.agree("the random state, by which this model skips layers", lambda: state)

    # Every process gets as many tokens, and at least one, in any order.
    length = inputs_of(batch).shape[1]
    padded = length + -length % (2 * mesh.size())
    if isinstance(order, Layout) or order in ("auto", "balanced"):
        settle = functools.partial(_settled, order, batch, padded, verdict, mesh, keywords)
        order = ranks.agree("the order that suits the batch", settle)
    held = positions(padded, mesh, order=order)
    keywords |= {"mesh": mesh, "order": order}
    result = share_of(batch, verdict.conventions, held, mesh.size(), keywords)
    result["attention_mask"].share.call = Call(model, result, verdict.defaults, verdict.harmless)
    return result


def order_of(share: Mapping[str, Any]) -> str | Layout:
    """The order of a result of `shard_batch`, as `meshattn.torch.unshard` takes it."""
    mask = share.get("attention_mask") if isinstance(share, Mapping) else None
    if not isinstance(mask, Mask) or mask.share is None:
        raise _arguments.wrong_type("share", "a result of shard_batch", share)
    order: str | Layout = mask.keywords["order"]
    return order


def _refuse_other_trainers() -> None:
    """Those count every process's batch as another, and so scale a share's loss wrongly."""
    trainers = sys.modules.get("transformers.trainer")
    for frame, _ in traceback.walk_stack(None) if trainers else ():
        if frame.f_code.co_name in ("get_batch_samples", "training_step", "prediction_step"):
            caller = frame.f_locals.get("self")
            if isinstance(caller, trainers.Trainer) and getattr(caller, "context_parallel", 1) == 1:  # type: ignore[union-attr]
                raise ValueError(
                    "transformers' Trainer would scale the loss of a split batch wrongly; in place"
                    " of shard_batch, use meshattn.transformers.Trainer(..., context_parallel=N)"
                )


def _settled(
    order: str | Layout,
    batch: Mapping[str, Any],
    padded: int,
    verdict: Verdict,
    mesh: DeviceMesh,
    keywords: Mapping[str, Any],
) -> str | Layout:
    """A formula's name, or a layout of `padded` tokens."""
    rows, length = inputs_of(batch).shape[:2]
    if verdict.fault_by_row and (len(order.table) if isinstance(order, Layout) else rows) > 1:
        if order == "auto":
            return "zigzag"
        raise ValueError(
            f"a layout gives each row of a share other tokens, and then {verdict.fault_by_row};"
            " use order='zigzag', or batches of one row"
        )
    if isinstance(order, Layout):
        return padded_layout(order, rows, length, padded, mesh.size())
    if (layer := verdict.widest) is None:
        return "zigzag"
    segments = segments_of(batch, verdict.conventions, layer.causal, torch.arange(padded))
    return layer.order_for(order, segments, mesh, keywords)


def _summarize(batch: Mapping[str, Any]) -> dict[str, object]:
    """What the processes must agree on. Embeddings may differ by rounding, or by dropout."""
    summary: dict[str, object] = {}
    for name, x in batch.items():
        if isinstance(x, Tensor):
            values = b"" if x.is_floating_point() else x.long().numpy(force=True).tobytes()
            x = f"{list(x.shape)} with checksum {zlib.crc32(values):x}"
        summary[f"the batch's {name}"] = x
    return summary


def _checked(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that are not None."""
    batch = {name: x for name, x in batch.items() if x is not None}
    for name, x in batch.items():
        if name not in (*PADDING, *PACKING, "num_items_in_batch") and not isinstance(x, OPTION):
            raise ValueError(f"shard_batch cannot split {name!r}")
    if batch.get("logits_to_keep"):
        raise ValueError("shard_batch cannot split 'logits_to_keep': each share ends elsewhere")
    tokens = {name: x for name, x in batch.items() if name in PADDING}
    inputs = [name for name in ("input_ids", "inputs_embeds") if name in tokens]
    if len(inputs) != 1:
        raise ValueError("the batch must have either input_ids or inputs_embeds")
    for name, x in tokens.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    shape = tuple(tokens[inputs[0]].shape[:2])
    for name, x in tokens.items():
        found = tuple(x.shape[:-1] if name == "inputs_embeds" else x.shape)
        shared = name == "position_ids" and found == (1, *shape[1:])
        if len(found) != 2 or (found != shape and not shared):
            raise ValueError(
                f"{name} must be [batch, tokens], as {inputs[0]} is, but has shape {tuple(x.shape)}"
            )
    if 0 in shape:
        raise ValueError(f"the batch has no tokens: {inputs[0]} has shape {shape}")
    return batch
