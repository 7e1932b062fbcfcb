"""Splits the models whose indexer chooses each query's keys, such as DeepSeek-V3.2.

An indexer scores this process's queries against its own small keys, which are gathered. Its lists
then count through the whole sequence, as `key_indices` does. Each such model's file calls the same
four functions by name, and those are wrapped there.
"""

from typing import Any

import torch
from torch import Tensor

from meshattn.torch import unshard
from meshattn.torch._layouts import take
from meshattn.transformers._attention import LISTED_UNDER, active_probe
from meshattn.transformers._masks import share_in
from meshattn.transformers._wrapping import Given, Original


def _count_tokens(original: Original, given: Given) -> Any:
    """A share's mask goes on to the layers, and keeps what the whole batch's would have been."""
    if (share := share_in(given.get("attention_mask"))) is None:
        return original(**given)
    whole = {"inputs_embeds": share.real, "attention_mask": share.real}
    share.counts = original(**given | whole | {"cu_seq_lens_q": share.offsets})
    return given["attention_mask"]


def _gather_keys(original: Original, given: Given) -> Any:
    if active_probe():
        return given["keys"]
    if (share := share_in(given.get("attention_mask"))) is None:
        return original(**given)
    split = given["attention_mask"].keywords
    keys = unshard(given["keys"], split["mesh"], order=split["order"])[:, : share.real.shape[1]]
    return original(**given | {"keys": keys, "attention_mask": share.counts})


def _select(original: Original, given: Given) -> Any:
    scores, share = given["scores"], share_in(given.get("attention_mask"))
    lists: Tensor
    if active_probe():
        lists = scores.new_zeros((*scores.shape[:2], 1), dtype=torch.int32)
    elif share is None:
        return original(**given)
    else:
        # It takes only consecutive queries. The last row is for the tokens added as padding.
        rows, length = share.real.shape
        held = share.held.to(scores.device)
        whole = scores.new_zeros((rows, length + 1, scores.shape[2]))
        whole[torch.arange(rows, device=scores.device)[:, None], held] = scores
        lists = original(**given | {"scores": whole[:, :-1], "attention_mask": share.counts})
        lists = take(torch.nn.functional.pad(lists, (0, 0, 0, 1), value=-1), 1, held)
    setattr(lists, LISTED_UNDER, given["attention_mask"] if share else None)
    return lists


def _leave_out_dense_mask(original: Original, given: Given) -> Any:
    lists = given["topk_indices"]
    return getattr(lists, LISTED_UNDER) if hasattr(lists, LISTED_UNDER) else original(**given)


INDEXER_WRAPPERS = {
    "create_compression_mask": _count_tokens,
    "prepare_indexer_keys": _gather_keys,
    "select_indexer_tokens": _select,
    "build_attention_mask_from_topk": _leave_out_dense_mask,
}
