"""One rank of the runtime, on memory, a stream and a communicator of the caller's."""

from meshattn import _native
from meshattn._runtime._sessions import TARGETS, opening

ALIGNMENT = 16
# In the orders of MeshAttnCollectiveKind and MeshAttnReduction.
ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER, ALL_TO_ALL, PERMUTE = range(5)
SUM, MAX = range(2)
Collective = _native.Collective
Program = _native.RankProgram


class Session(_native.RankSession):
    """Rank `rank` of `rank_count`, on GPU `ordinal` or on `threads` threads of the CPU.

    `spare` is how many multiprocessors the caller's permutes take, or 0 if that is not known.
    """

    def __init__(
        self, device: int, ordinal: int, threads: int, rank: int, rank_count: int, spare: int
    ) -> None:
        with opening(device):
            super().__init__(device, ordinal, threads, rank, rank_count, spare)
        self.best_target = TARGETS[self.target]
