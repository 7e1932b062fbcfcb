"""transformers' masks, said as attention's keywords.

A model describes its mask as a function of a query and a key, which transformers puts together
from a few pieces: causal, a window, chunks, packed documents. `make_mask` takes that function
apart again. If it meets a piece that it does not know, the mask is made dense, as for `eager`.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

if TYPE_CHECKING:
    from meshattn.transformers._call import Call

MaskFunction = Callable[..., Any]


@dataclass(eq=False)
class Share:
    """What attention and the routers need to know of a batch that is split over processes."""

    # The ids of this process's queries and keys, under each value of `causal`.
    segments: dict[bool, tuple[Tensor, Tensor]]
    # Which of the whole batch's tokens are not padding.
    real: Tensor
    # The ids of the modules that may attend, where they are known.
    modules: frozenset[int] | None
    # This process's tokens, where the batch's length stands for padding, and any `cu_seq_lens_q`.
    held: Tensor
    offsets: Tensor | None
    call: "Call | None" = None
    # What an indexer takes for the whole batch's mask.
    counts: Tensor | None = None


@dataclass(eq=False)
class Mask:
    """Stands for eager attention's additive `[batch, 1, queries, keys]` mask.

    Most models only hand it to attention, which reads its fields. For a model that computes with
    it, it turns into that tensor.
    """

    shape: tuple[int, int, int, int]
    dtype: torch.dtype
    device: torch.device
    # Causal, the window and the queries' positions; under a split, the mesh and the order.
    keywords: dict[str, Any]
    # Ids of the queries and of the keys, `[batch, tokens]`. A negative one is padding.
    segments: tuple[Tensor, Tensor] | None = None
    # Makes the tensor. There is none for a sequence that is split over processes.
    expand: Callable[[], Tensor] | None = None
    # What attention has worked out for the first layer, with the tensors that it read.
    derived: list[tuple[tuple[object, ...], dict[str, Any]]] = field(default_factory=list)
    tensor: Tensor | None = None
    ndim: int = 4
    share: Share | None = None

    def dense(self) -> Tensor:
        if self.expand is None:
            raise ValueError(
                "a batch from shard_batch needs a model with attn_implementation='meshattn' that"
                " leaves its mask to attention, but this one computes with the mask"
            )
        if self.tensor is None:
            self.tensor = self.expand()
        return self.tensor

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        """A move to another device is left to attention."""
        if any(isinstance(x, (torch.dtype, Tensor)) for x in (*arguments, *keywords.values())):
            return self.dense().to(*arguments, **keywords)
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return function(*args, **kwargs)


def share_in(mask: object) -> Share | None:
    return mask.share if isinstance(mask, Mask) else None


def _forward_operators() -> None:
    def forward(name: str) -> None:
        setattr(Mask, name, lambda self, *others: getattr(self.dense(), name)(*others))

    arithmetic = ("add", "sub", "mul", "truediv", "and", "or")
    others = ("getitem", "setitem", "neg", "invert", "bool", "eq", "ne", "lt", "le", "gt", "ge")
    for name in (*arithmetic, *(f"r{name}" for name in arithmetic), *others):
        forward(f"__{name}__")


_forward_operators()


def _piece(function: MaskFunction) -> tuple[str, dict[str, Any]]:
    """The name of what made one of transformers' own mask functions, and its arguments."""
    if not inspect.isfunction(function) or function.__module__ != masking_utils.__name__:
        return "", {}
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    name = function.__code__.co_qualname.partition(".")[0]
    return name, dict(zip(function.__code__.co_freevars, values, strict=True))


def _conjuncts(function: MaskFunction) -> Iterator[tuple[str, dict[str, Any]]]:
    """The pieces that must all hold."""
    name, arguments = _piece(function)
    if name == "and_masks":
        for each in arguments["mask_functions"]:
            yield from _conjuncts(each)
    elif name == "or_masks" and all(map(_has_no_blocks, arguments["mask_functions"][1:])):
        yield from _conjuncts(arguments["mask_functions"][0])
    elif name == "remap_positions_for_packed_sequence":
        # Within a document positions count up by one, so only chunks can tell them from indices.
        for inner, values in _conjuncts(arguments["mask_function"]):
            yield inner, values | {"position_ids": arguments["position_ids"]}
    else:
        yield name, arguments


def _has_no_blocks(function: MaskFunction) -> bool:
    """Whether it is a multimodal model's rule for images, on a batch of text."""
    name, arguments = _piece(function)
    if name != "blockwise_overlay" or torch.compiler.is_compiling():
        return False
    return bool((arguments["block_sequence_ids"] < 0).all())


def _translate(
    function: MaskFunction, queries: Tensor, keys: Tensor
) -> tuple[dict[str, Any], tuple[Tensor, Tensor] | None] | None:
    """Keywords and segments that say what the function does of these tokens, if any can."""
    causal = False
    lefts, rights = [], []
    documents = chunks = None
    for name, arguments in _conjuncts(function):
        if name == "causal_mask_function":
            causal = True
        elif name == "sliding_window_overlay":
            lefts.append(arguments["sliding_window"] - 1)
        elif name == "sliding_window_bidirectional_overlay" and arguments["sliding_window"] >= 0:
            lefts.append(arguments["sliding_window"])
            rights.append(arguments["sliding_window"])
        elif name == "packed_sequence_mask_function" and documents is None:
            documents = arguments["packed_sequence_mask"]
        elif name == "chunked_overlay" and chunks is None:
            chunks = arguments
        elif name != "bidirectional_mask_function":
            return None

    segments = None
    if chunks and "position_ids" in chunks and documents is not None:
        documents = runs(documents, chunks["position_ids"] // chunks["chunk_size"])
    elif chunks:
        first, size = chunks["left_padding"][:, None], chunks["chunk_size"]
        segments = (queries - first) // size, (keys - first) // size
        if documents is not None:
            tokens = torch.arange(documents.shape[1], device=documents.device)
            documents = runs(documents, (tokens - first) // size)
    if documents is not None:
        segments = documents[:, queries], documents[:, keys]
    window = (min(lefts), min(rights) if rights else None) if lefts else None
    return {"causal": causal, "window": window}, segments


def runs(*labels: Tensor) -> Tensor:
    """Numbers the runs of tokens along which none of the labels changes."""
    changes = [x.diff(dim=-1, prepend=x[..., :1]) != 0 for x in labels]
    total: Tensor = functools.reduce(operator.or_, changes).cumsum(-1)
    return total


def make_mask(**arguments: Any) -> Mask | Tensor | None:
    """The mask function that transformers calls, once for each kind of layer."""
    batch, q_length, kv_length = (arguments[x] for x in ("batch_size", "q_length", "kv_length"))
    q_offset, kv_offset = arguments.get("q_offset", 0), arguments.get("kv_offset", 0)
    real, device = arguments.get("attention_mask"), arguments.get("device", "cpu")
    if isinstance(real, Mask) and real.share is None:
        # `generate` has made it already.
        return real
    if isinstance(q_offset, Tensor):
        # A static cache's own counter, which each layer advances.
        arguments["q_offset"] = q_offset = q_offset.clone()
    queries = torch.arange(q_length, device=device) + q_offset
    keys = torch.arange(kv_length, device=device) + kv_offset
    function = arguments.get("mask_function", masking_utils.causal_mask_function)
    translated = _translate(function, queries, keys)
    if isinstance(real, Mask):
        return _split_mask(real, translated, arguments)

    # Given no mask at all, attention would take the module's word for whether it is causal.
    arguments["allow_is_bidirectional_skip"] = False
    if translated is None or (real is not None and real.ndim != 2):
        return masking_utils.eager_mask(**arguments)
    keywords, segments = translated
    at_the_end = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
    if not at_the_end and (keywords["causal"] or keywords["window"]):
        keywords["q_positions"] = queries - kv_offset
    if real is not None:
        # A static cache has slots past the mask's end.
        real = torch.nn.functional.pad(real, (0, kv_offset + kv_length - real.shape[1]))
        real = real[:, keys].bool()
        if torch.compiler.is_compiling() or not real.all():
            # As in eager attention, only keys are hidden: a padded query still sees real ones.
            q_ids, kv_ids = segments or (torch.zeros_like(queries), torch.zeros_like(keys))
            segments = q_ids, torch.where(real, kv_ids, -1)
    return Mask(
        (batch, 1, q_length, kv_length),
        arguments.get("dtype", torch.float32),
        queries.device,
        keywords,
        segments and (segments[0].expand(batch, -1), segments[1].expand(batch, -1)),
        functools.partial(masking_utils.eager_mask, **arguments),
    )


def _split_mask(
    shard: Mask,
    translated: tuple[dict[str, Any], tuple[Tensor, Tensor] | None] | None,
    arguments: dict[str, Any],
) -> Mask:
    """A layer's rule, on the tokens that `shard_batch` gave this process."""
    if arguments["kv_length"] != shard.shape[3] or arguments["q_length"] != shard.shape[2]:
        raise ValueError(
            f"shard_batch gave this process {shard.shape[2]} tokens, but attention has"
            f" {arguments['q_length']} queries and {arguments['kv_length']} keys; a split sequence"
            " takes no cache and no other tokens"
        )
    keywords = {name: x for name, x in shard.keywords.items() if name not in ("causal", "window")}
    # Attention refuses a mask with no rule. A model may make one that no layer uses.
    if translated is not None and translated[1] is None:
        keywords |= translated[0]
    return Mask(shard.shape, shard.dtype, shard.device, keywords, share=shard.share)
