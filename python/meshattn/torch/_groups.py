"""The ranks of a DeviceMesh, which agree on each call and talk through its process groups."""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from meshattn._attention._shards import check_equal
from meshattn._ir._arguments import ELEMENTS
from meshattn._native import Error
from meshattn._runtime import _rank
from meshattn._runtime._rank import Collective

_Value = TypeVar("_Value")
# Keeps our messages apart from the caller's, where the backend has tags.
_FIRST_TAG = 0x6D61
ERROR_KINDS = (TypeError, ValueError, Exception)
# Each has had two names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@functools.cache
def _side_stream(device: int) -> Any:
    return torch.Stream(torch.device("cuda", device))


class Ranks:
    """This process among those of a mesh. Ranks are numbered row-major, as the compiler's are."""

    def __init__(self, encoded: str) -> None:
        """Takes each axis's name and size, this process's coordinate and its group's name."""
        axes = json.loads(encoded)
        self.mesh: tuple[tuple[str, int], ...] = tuple((name, size) for name, size, _, _ in axes)
        self.rank, self.count = 0, 1
        for _, size, coordinate, _ in axes:
            self.rank, self.count = self.rank * size + coordinate, self.count * size
        resolve = dist.distributed_c10d._resolve_process_group  # type: ignore[attr-defined]
        self.groups = [resolve(group) for _, size, _, group in axes if size > 1]
        # Each rank's number in the world. `all_hold` finds them.
        self._processes: list[int] = []
        # The seed that the first rank gave to `all_hold`.
        self.first_seed = 0
        # By stream: the messages of a batch whose last collective is still to come.
        self._unsent: tuple[list[dist.P2POp], ...] = ([], [])

    def transfer_blocks(self, device: torch.device) -> int:
        """The most that the groups' options let a kernel of NCCL's have, or 0 if none says."""
        options = (getattr(group._get_backend(device), "options", None) for group in self.groups)
        limits = [each.config.max_ctas for each in options if each and hasattr(each, "config")]
        # NCCL rounds a message's up to a power of two.
        return max((1 << (limit - 1).bit_length() for limit in limits if limit > 0), default=0)

    def all_hold(self, fingerprint: int, seed: int = 0) -> bool:
        """Whether every rank has this fingerprint. 0 is none. Each call starts with this."""
        rows = torch.tensor([[self.rank, dist.get_rank(), fingerprint, seed]], device="cpu")
        for group in self.groups:
            if "cpu" in dist.get_backend_config(group):
                rows = self.gather(rows, group).flatten(0, 1)
                continue
            # On a stream of its own, the host need not wait for the caller's kernels.
            with _side_stream(torch.cuda.current_device()):
                rows = self.gather(rows.cuda(), group).flatten(0, 1).cpu()
        table = sorted(rows.tolist())
        self._processes = [process for _, process, _, _ in table]
        self.first_seed = table[0][3]
        return bool(fingerprint) and all(other == fingerprint for _, _, other, _ in table)

    def share(self, attempt: Callable[[], _Value]) -> list[_Value]:
        """What `attempt` gives on each rank. If it raises on any, all raise."""
        failure = None
        try:
            outcomes: list[Any] = [(self.rank, attempt(), None)]
        except Exception as error:
            failure = error
            kind = next(n for n, each in enumerate(ERROR_KINDS) if isinstance(error, each))
            outcomes = [(self.rank, None, (kind, str(error)))]
        for group in self.groups:
            parts: list[Any] = [None] * group.size()
            dist.all_gather_object(parts, outcomes, group)
            outcomes = [outcome for part in parts for outcome in part]
        if failure:
            raise failure
        outcomes.sort(key=lambda outcome: outcome[0])
        for rank, _, problem in outcomes:
            if problem:
                raise (*ERROR_KINDS[:-1], Error)[problem[0]](f"on rank {rank}: {problem[1]}")
        if len({type(value) for _, value, _ in outcomes}) > 1:
            raise ValueError("the ranks disagree on which function to call")
        return [value for _, value, _ in outcomes]

    def agree(self, name: str, attempt: Callable[[], _Value]) -> _Value:
        """What `attempt` gives here. All raise unless it prints alike on every rank."""
        found: list[_Value] = []

        def view() -> dict[str, str]:
            found.append(attempt())
            return {name: str(found[0])}

        check_equal(self.share(view))
        return found[0]

    @staticmethod
    def gather(tensor: torch.Tensor, group: Any) -> torch.Tensor:
        """Each member's tensor, along a new first dimension."""
        gathered = tensor.new_empty((group.size(), *tensor.shape))
        _all_gather(as_bytes(gathered), as_bytes(tensor), group=group)
        return gathered

    def communicate(self, memory: Sequence[torch.Tensor], collective: Collective) -> None:
        """Does this rank's part. The buffers lie in the tensors `memory`."""
        with torch.inference_mode(), contextlib.ExitStack() as stack:
            source = _find(memory, collective.source, collective.source_bytes)
            target = _find(memory, collective.target, collective.target_bytes)
            if source.is_cuda and collective.stream_index:
                stream = torch.cuda.get_stream_from_external(collective.stream, source.device)
                stack.enter_context(torch.cuda.stream(stream))
            if collective.kind in (_rank.ALL_REDUCE, _rank.REDUCE_SCATTER):
                dtype = getattr(torch, list(ELEMENTS)[collective.type])
                source, target = source.view(dtype), target.view(dtype)
            members = [self._processes[n] for n in collective.members[: collective.member_count]]
            group, its_members = self._group_around(members)
            # A group's collectives are matched by their order, which the CPU's two threads lack.
            ordered = source.is_cuda or not collective.stream_index
            is_uniform = collective.kind != _rank.PERMUTE and collective.send_bytes is None
            if is_uniform and members == its_members and ordered:
                _on_group(collective, source, target, group)
            else:
                self._by_messages(collective, source, target, members, group)

    def _group_around(self, members: list[int]) -> tuple[Any, list[int]]:
        """That of one axis if it holds the members, or else the world."""
        for group in self.groups:
            if set(members) <= set(processes := dist.get_process_group_ranks(group)):
                return group, processes
        return dist.group.WORLD, list(range(dist.get_world_size()))

    def _by_messages(
        self,
        collective: Collective,
        source: torch.Tensor,
        target: torch.Tensor,
        members: list[int],
        group: Any,
    ) -> None:
        """For any ranks, such as a factor of an axis, with no process group made for them."""
        kind, count, arrivals = collective.kind, len(members), None
        if kind == _rank.PERMUTE:
            sent, received = (
                {self._processes[peer]: tensor} if peer >= 0 else {}
                for peer, tensor in (
                    (collective.send_to, source),
                    (collective.receive_from, target),
                )
            )
        else:
            if kind in (_rank.ALL_REDUCE, _rank.REDUCE_SCATTER):
                arrivals = target.new_empty((count, len(target)))
            whole = kind in (_rank.ALL_GATHER, _rank.ALL_REDUCE)
            pieces = source.expand(count, -1) if whole else source.view(count, -1)
            sent = dict(zip(members, pieces, strict=True))
            slots = target.view(count, -1) if arrivals is None else arrivals
            received = dict(zip(members, slots, strict=True))
        if (sizes := collective.send_bytes) is not None:
            sent, received = _starts(sent, sizes), _starts(received, collective.receive_bytes or ())
        if (own := dist.get_rank()) in sent:
            received.pop(own).copy_(sent.pop(own))
        tag = _FIRST_TAG + collective.stream_index
        unsent = self._unsent[collective.stream_index]
        unsent += [
            dist.P2POp(operation, tensor, peer, group, tag)
            for operation, tensors in ((dist.irecv, received), (dist.isend, sent))
            for peer, tensor in tensors.items()
        ]
        if collective.followers:
            return
        # NCCL makes one kernel of each call.
        for _, batch in itertools.groupby(unsent, lambda message: message.group):
            for work in dist.batch_isend_irecv(list(batch)):
                work.wait()
        unsent.clear()
        if arrivals is not None:
            reduce = torch.sum if collective.reduction == _rank.SUM else torch.amax
            reduce(arrivals, 0, out=target)


def _starts(pieces: dict[int, torch.Tensor], sizes: Sequence[int]) -> dict[int, torch.Tensor]:
    """Both ends of a message know its size, so neither posts an empty one."""
    return {peer: x[:size] for (peer, x), size in zip(pieces.items(), sizes, strict=True) if size}


def _on_group(
    collective: Collective, source: torch.Tensor, target: torch.Tensor, group: Any
) -> None:
    reduction = dist.ReduceOp.SUM if collective.reduction == _rank.SUM else dist.ReduceOp.MAX
    if collective.kind == _rank.ALL_GATHER:
        _all_gather(target, source, group=group)
    elif collective.kind == _rank.ALL_TO_ALL:
        dist.all_to_all_single(target, source, group=group)
    elif collective.kind == _rank.REDUCE_SCATTER:
        _reduce_scatter(target, source, reduction, group=group)
    else:
        dist.all_reduce(target.copy_(source), reduction, group=group)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Of a contiguous tensor, whose strides may be anything where its size is 1 or 0."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _find(memory: Sequence[torch.Tensor], address: int | None, size: int) -> torch.Tensor:
    for tensor in memory:
        start = (address or 0) - tensor.data_ptr()
        # A view is copied before it is sent.
        if 0 <= start <= tensor.nbytes - size and tensor.is_contiguous():
            return as_bytes(tensor)[start : start + size]
    raise Error("a collective's buffer lies in none of the call's tensors")
