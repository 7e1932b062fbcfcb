"""Importing this registers `attn_implementation="meshattn"` with transformers."""

from typing import TYPE_CHECKING, Any

try:
    import torch  # noqa: F401
    from transformers import AttentionInterface, AttentionMaskInterface
except ModuleNotFoundError as error:
    if error.name not in ("torch", "transformers"):
        raise
    raise ImportError(
        f"meshattn.transformers needs {error.name}: pip install 'meshattn[transformers]'"
    ) from error

from meshattn.transformers import _batching
from meshattn.transformers._attention import attend
from meshattn.transformers._masks import make_mask
from meshattn.transformers._split import order_of, shard_batch

if TYPE_CHECKING:
    from meshattn.transformers._trainer import Trainer

__all__ = ["Trainer", "order_of", "shard_batch"]

AttentionInterface.register("meshattn", attend)
AttentionMaskInterface.register("meshattn", make_mask)
_batching.install()


def __getattr__(name: str) -> Any:
    # transformers' Trainer takes seconds to import.
    if name == "Trainer":
        from meshattn.transformers._trainer import Trainer

        return Trainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
