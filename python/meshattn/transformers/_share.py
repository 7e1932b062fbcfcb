"""One process's share of a batch, and what lets a model see the whole batch where it has to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from meshattn.torch import unshard
from meshattn.torch._layouts import take
from meshattn.transformers._attention import active_probe, documents_at, documents_of
from meshattn.transformers._masks import Mask, Share, runs, share_in
from meshattn.transformers._wrapping import Given, Original

IGNORED_LABEL = -100
# What each entry with a value for every token holds in the tokens that are added as padding.
PADDING = {
    "input_ids": 0,
    "inputs_embeds": 0,
    "token_type_ids": 0,
    "position_ids": 0,
    "attention_mask": 0,
    "labels": IGNORED_LABEL,
    "shift_labels": IGNORED_LABEL,
}
PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
# The ways in which a model that is given no positions counts them, from the tokens that count.
COUNTING: dict[str, Callable[[Tensor], Tensor]] = {
    "every token": lambda real: torch.arange(real.shape[1], device=real.device)[None],
    "real tokens": lambda real: real.cumsum(-1) * real - 1,
    "real tokens, which padding repeats": lambda real: (real.cumsum(-1) - 1).clamp(min=0),
}


@dataclass(frozen=True)
class Conventions:
    """What a model does with a whole batch, which its shares must be given ready-made."""

    counting: str = "every token"
    first_position: int = 0
    # If given, it tells which tokens count, and `attention_mask` does not.
    padding_id: int | None = None
    # Whether a token's label is the next one's entry in `labels`.
    shifts_labels: bool = True
    # Under which values of `causal` transformers starts a document at each jump in the positions.
    jumps_separate: tuple[bool, ...] = ()
    reads_greatest_position: bool = True
    # The ids of the model's modules, if attention is called with nothing else.
    modules: frozenset[int] | None = None

    def positions(self, batch: Mapping[str, Any], real: Tensor) -> Tensor:
        if self.padding_id is not None:
            real = batch["input_ids"] != self.padding_id
        return COUNTING[self.counting](real) + self.first_position


def _inputs_name(batch: Mapping[str, Any]) -> str:
    return "input_ids" if "input_ids" in batch else "inputs_embeds"


def inputs_of(batch: Mapping[str, Any]) -> Tensor:
    inputs: Tensor = batch[_inputs_name(batch)]
    return inputs


def share_of(
    batch: Mapping[str, Any],
    conventions: Conventions,
    held: Tensor,
    processes: int,
    keywords: dict[str, Any],
) -> dict[str, Any]:
    """A model's arguments for the tokens `held`, which may differ by row.

    Those past the batch's end are padding.
    """
    tokens = {name: x for name, x in batch.items() if name in PADDING and name != "attention_mask"}
    inputs = tokens.pop(_inputs_name(batch))
    rows, length = inputs.shape[:2]
    real = _real(batch)
    if "position_ids" not in tokens:
        tokens["position_ids"] = conventions.positions(batch, real)

    result = {name: x for name, x in batch.items() if name not in PADDING and name not in PACKING}
    result["use_cache"] = False
    if conventions.shifts_labels and "labels" in tokens and "shift_labels" not in tokens:
        # A share's last token is not followed by its next one, so the model cannot shift them.
        tokens["shift_labels"] = _padded(tokens["labels"][:, 1:], IGNORED_LABEL)
    if "shift_labels" in tokens:
        tokens.setdefault("labels", tokens["shift_labels"])
    if "labels" in tokens:
        labels = tokens["labels"]
        if conventions.shifts_labels:
            labels = tokens["shift_labels"]
        count = batch.get("num_items_in_batch", (labels != IGNORED_LABEL).sum())
        result["num_items_in_batch"] = count / processes

    held = held.clamp(max=length)
    result |= {name: take(_padded(x, PADDING[name]), 1, held) for name, x in tokens.items()}
    # Padding repeats a real token. An embedding of zeros can have a gradient of NaN.
    filler = inputs[torch.arange(rows), real.byte().argmax(1), None]
    result[_inputs_name(batch)] = take(torch.cat([inputs, filler], dim=1), 1, held)
    if conventions.reads_greatest_position:
        result["position_ids"] = Positions.of(result["position_ids"], tokens["position_ids"].max())
    segments = {causal: segments_of(batch, conventions, causal, held) for causal in (False, True)}
    share = Share(segments, real, conventions.modules, held, batch.get("cu_seq_lens_q"))
    shape = (rows, 1, held.shape[-1], held.shape[-1])
    result["attention_mask"] = Mask(shape, torch.float32, inputs.device, keywords, share=share)
    return result


def segments_of(
    batch: Mapping[str, Any], conventions: Conventions, causal: bool, held: Tensor
) -> tuple[Tensor, Tensor]:
    """The ids of the tokens `held`, as queries and as keys."""
    real = _real(batch)
    ids = _documents(batch, real, causal, causal in conventions.jumps_separate)
    held = held.clamp(max=real.shape[1])
    return take(_padded(ids, -1), 1, held), take(_padded(torch.where(real, ids, -1), -1), 1, held)


def _real(batch: Mapping[str, Any]) -> Tensor:
    inputs = inputs_of(batch)
    real: Tensor = batch.get("attention_mask", torch.ones(inputs.shape[:2], device=inputs.device))
    return real != 0


def _padded(x: Tensor, value: int) -> Tensor:
    return torch.cat([x, x.new_full((len(x), 1, *x.shape[2:]), value)], dim=1)


def _documents(batch: Mapping[str, Any], real: Tensor, causal: bool, at_jumps: bool) -> Tensor:
    """Each token's document, as attention would find it in the whole batch."""
    labels = [torch.zeros_like(real, dtype=torch.int64)]
    positions = batch.get("position_ids")
    if "cu_seq_lens_q" in batch:
        labels.append(documents_at(batch["cu_seq_lens_q"].to(real.device), *real.shape))
    elif causal and positions is not None:
        labels.append(documents_of(positions, real))
    if at_jumps and positions is not None and "attention_mask" not in batch:
        labels.append(positions - torch.arange(real.shape[1], device=real.device))
    return runs(*labels)


_MAXIMA = (torch.max, torch.amax, Tensor.max, Tensor.amax)
_KEEPING_VALUES = (
    *(Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.long, Tensor.int, Tensor.float),
    *(Tensor.clone, Tensor.detach, Tensor.contiguous, Tensor.pin_memory),
    *(Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.expand, Tensor.unsqueeze),
)


class Positions(Tensor):
    """A share's positions. Their `max()` is the whole batch's, as rotary scaling needs."""

    plain: Tensor
    greatest: Tensor

    @staticmethod
    def of(positions: Tensor, greatest: Tensor) -> "Positions":
        result = positions.as_subclass(Positions)
        result.plain, result.greatest = positions, greatest
        return result

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if isinstance(function, torch._ops.OpOverload):
            # In a compiled graph, where PyTorch 2.11 takes no subclass.
            args = tree_map_only(Positions, lambda x: x.plain, args)
        source = args[0] if args else None
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            if not isinstance(source, Positions):
                return result
            if function in _MAXIMA and len(args) == 1 and not kwargs:
                if probe := active_probe():
                    probe.read_greatest_position = True
                return source.greatest.to(result, copy=True)
            return Positions.of(result, source.greatest) if function in _KEEPING_VALUES else result


def balancing_loss(loss: Original, given: Given) -> Any:
    """Wraps the routers' loss, so that it is the whole batch's."""
    first, logits = next(iter(given.items()))
    share = share_in(given.get("attention_mask"))
    if not isinstance(logits, tuple) or not logits:
        return loss(**given)
    if (probe := active_probe()) and "attention_mask" in given and (share or probe.is_whole):
        return probe.balancing_loss(logits)
    if share is None:
        return loss(**given)
    real = share.real.to(logits[0].device)
    whole = _gather(logits, given["attention_mask"], real)
    return loss(**given | {first: whole, "attention_mask": real})


def _gather(layers: tuple[Tensor, ...], mask: Mask, real: Tensor) -> tuple[Tensor, ...]:
    """Each layer's `[batch * tokens, experts]`, for the whole batch."""
    mesh, (rows, length) = mask.keywords["mesh"], real.shape
    own = torch.cat([x.to(real.device).reshape(rows, mask.shape[2], -1) for x in layers], dim=-1)
    # Only this process has its tokens' gradient, and the mean over the processes will be taken.
    own = own.detach() + (own - own.detach()) * mesh.size()
    whole = unshard(own, mesh, order=mask.keywords["order"])[:, :length].flatten(0, 1)
    return tuple(whole.split([x.shape[-1] for x in layers], dim=-1))
