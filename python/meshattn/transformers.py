"""Importing this registers `attn_implementation="meshattn"` with transformers."""

import zlib
from collections.abc import Mapping
from typing import Any

try:
    import torch
    from transformers import AttentionInterface, AttentionMaskInterface
except ModuleNotFoundError as error:
    if error.name not in ("torch", "transformers"):
        raise
    raise ImportError(
        f"meshattn.transformers needs {error.name}: pip install 'meshattn[transformers]'"
    ) from error

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from meshattn._shards import check_equal
from meshattn._torch_groups import Ranks
from meshattn._torch_op import encode_mesh
from meshattn._transformers_attention import attend, documents_at, documents_of
from meshattn._transformers_masks import Mask, make_mask
from meshattn.torch import shard

__all__ = ["shard_batch"]

AttentionInterface.register("meshattn", attend)
AttentionMaskInterface.register("meshattn", make_mask)

IGNORED_LABEL = -100
# What each entry with a value for every token holds in the tokens that are added as padding.
_PADDING = {
    "input_ids": 0,
    "inputs_embeds": 0,
    "token_type_ids": 0,
    "position_ids": 0,
    "attention_mask": 0,
    "labels": IGNORED_LABEL,
    "shift_labels": IGNORED_LABEL,
}
_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def shard_batch(
    batch: Mapping[str, Any], mesh: DeviceMesh, *, order: str = "zigzag", **keywords: Any
) -> dict[str, Any]:
    """This process's share of every sequence in the batch, as a model's keyword arguments.

    All the processes of the one-dimensional `mesh` pass the same batch, or all raise. The mean of
    their losses is a causal language model's loss on the whole batch, and likewise their gradients.
    `keywords` go to `meshattn.torch.attention`, such as its `strategy`.
    """
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, not {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f"mesh must have one dimension, as mesh['cp'] has, but has {mesh.ndim}")
    ranks = Ranks(encode_mesh(mesh))
    ranks.all_hold(0)
    check_equal(ranks.share(lambda: _summarize(batch) | {"order": order}))
    tokens = _check_batch(batch)
    inputs = tokens.get("input_ids", tokens.get("inputs_embeds"))
    assert inputs is not None
    rows, length = inputs.shape[:2]
    real = tokens.pop("attention_mask", torch.ones(rows, length, device=inputs.device)) != 0
    positions = tokens.setdefault("position_ids", torch.arange(length, device=inputs.device)[None])
    offsets = batch.get("cu_seq_lens_q")
    ids = documents_of(positions, real) if offsets is None else documents_at(offsets, rows, length)

    result: dict[str, Any] = {"use_cache": False}
    if "labels" in tokens and "shift_labels" not in tokens:
        # A shard's last token is not followed by its next one, so the model cannot shift them.
        tokens["shift_labels"] = _pad(tokens["labels"][:, 1:], length, IGNORED_LABEL)
    if (labels := tokens.get("shift_labels")) is not None:
        tokens.setdefault("labels", labels)
        count = batch.get("num_items_in_batch", (labels != IGNORED_LABEL).sum())
        result["num_items_in_batch"] = count / mesh.size()

    def take(x: Tensor, padding: int) -> Tensor:
        # Every process gets as many tokens, and at least one, in any order.
        padded = _pad(x, length + -length % (2 * mesh.size()), padding)
        return shard(padded, mesh, order=order).contiguous()

    result |= {name: take(x, _PADDING[name]) for name, x in tokens.items()}
    q_ids, kv_ids = take(ids, -1), take(torch.where(real, ids, -1), -1)
    result["attention_mask"] = Mask(
        (rows, 1, q_ids.shape[1], q_ids.shape[1]),
        torch.float32,
        inputs.device,
        keywords | {"mesh": mesh, "order": order},
        (q_ids, kv_ids),
    )
    return result


def _summarize(batch: Mapping[str, Any]) -> dict[str, str]:
    """What the processes must agree on. Embeddings may differ by rounding, or by dropout."""
    summary = {}
    for name, x in (_check_batch(batch) | {"cu_seq_lens_q": batch.get("cu_seq_lens_q")}).items():
        if isinstance(x, Tensor):
            values = b"" if x.is_floating_point() else x.long().numpy(force=True).tobytes()
            summary[f"the batch's {name}"] = f"{list(x.shape)} with checksum {zlib.crc32(values):x}"
    return summary


def _check_batch(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    """The entries that have a value for every token."""
    for name in batch:
        if name not in (*_PADDING, *_PACKING, "num_items_in_batch"):
            raise ValueError(f"shard_batch cannot split {name!r}; pass it to the model separately")
    tokens = {name: x for name, x in batch.items() if name in _PADDING and x is not None}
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
    return tokens


def _pad(x: Tensor, length: int, value: int) -> Tensor:
    return torch.cat([x, x.new_full((len(x), length - x.shape[1], *x.shape[2:]), value)], dim=1)
