"""The calls of `meshattn.torch` that a kit checks."""

from typing import Any, NamedTuple

FOLDER = "artifacts/torch"
RANK_COUNTS = (1, 2, 4)
EMULATED_RANKS = 2


class Case(NamedTuple):
    """Causal attention in bf16, with its tokens split over `ranks`, or with no mesh."""

    tokens: int
    ranks: int | None = None
    strategy: str = "auto"
    order: str = "contiguous"

    def shape(self, name: str) -> tuple[int, int, int, int]:
        return 1, self.tokens, 4 if name in "qo" else 2, 64

    @property
    def keywords(self) -> dict[str, Any]:
        return {"causal": True, "strategy": self.strategy, "order": self.order}


def alone(small: bool) -> Case:
    return Case(45 if small else 1001)


def sharded(small: bool, ranks: int) -> list[Case]:
    tokens = alone(small).tokens
    cases = [
        Case(tokens, ranks, "ring", "zigzag"),
        Case(tokens, ranks, "ulysses"),
        Case(tokens, ranks, "all_gather", "striped"),
        Case(tokens, ranks, "hybrid"),
        Case(tokens, ranks, "split_kv"),
    ]
    return cases[:1] if small else cases
