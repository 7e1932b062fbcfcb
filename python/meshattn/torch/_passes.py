"""Runs one pass of attention on torch's tensors, with torch's allocator and current stream."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from meshattn import _native
from meshattn._attention import _operands, _ranks
from meshattn._attention._general import (
    ROLES,
    ROWS,
    all_sizes_of,
    generalize,
    named_sizes,
    named_strides,
)
from meshattn._attention._layout import Layout
from meshattn._attention._shards import (
    DENSE,
    Options,
    Place,
    Request,
    check_equal,
    global_call,
)
from meshattn._ir import _call
from meshattn._ir._arguments import Array
from meshattn._ir._captures import is_capture
from meshattn._ir._mesh import Split
from meshattn._ir._sizes import Dim
from meshattn._ir._text import DenseOrder
from meshattn._native import Error
from meshattn._runtime import _rank, _sessions
from meshattn._runtime._compiler import build_artifact, tuning_stamp
from meshattn._runtime._recent import Kinds, Recent
from meshattn.torch._groups import Ranks
from meshattn.torch._layouts import layout_of, shards_of, take

# The kernels take these tensors' strides too.
_SCORES = "bias", "mask"
_PLAIN = torch.Tensor, torch.nn.Parameter
_SEGMENTS = {"q_segments", "kv_segments"}

INT32 = torch.iinfo(torch.int32)
_open_session = functools.cache(_rank.Session)
_passes: Recent["Pass"] = Recent(max_count=256)
_programs: Recent[_rank.Program] = Recent(max_count=256)
_bound: Kinds["Bound"] = Kinds()
for _forget in _bound.clear, _passes.clear, _programs.clear, _open_session.cache_clear:
    os.register_at_fork(after_in_child=_forget)


class Where(NamedTuple):
    device: torch.device
    session: _rank.Session
    target: str


class Compiled:
    """A call's program, on one rank. `names` are those of the sizes that `launch` gets."""

    def __init__(
        self, call: _call.Call, strides: Mapping[str, Any], names: Sequence[str], where: Where
    ) -> None:
        key = call, tuple(strides.items()), where, tuning_stamp()
        if (program := _programs.find(key)) is None:
            artifact = build_artifact(call.source(strides), None, where.target)
            _programs.put(key, program := _rank.Program(where.session, artifact))
        self._program, self._size_order = program, list(map(names.index, program.size_names))
        self.device, self._is_gpu = where.device, where.device.type == "cuda"

    def launch(
        self,
        sizes: Sequence[int],
        addresses: Sequence[int],
        workspace: torch.Tensor | None = None,
        communicate: Callable[[_rank.Collective], None] | None = None,
    ) -> None:
        sizes = [*map(sizes.__getitem__, self._size_order)]
        if workspace is None and not self._is_gpu:
            return self._program.run(sizes, addresses)

        def allocate(nbytes: int) -> int:
            nonlocal workspace
            if workspace is None:
                workspace = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
            return workspace.data_ptr()

        # `torch.cuda.current_stream` takes many times as long.
        stream = torch._C._cuda_getCurrentRawStream(self.device.index) if self._is_gpu else 0
        return self._program.run(sizes, addresses, allocate, stream, communicate)


class _Slot(NamedTuple):
    """This rank's shard of an argument or result."""

    name: str
    dtype: torch.dtype
    splits: Sequence[Split]
    whole: tuple[int, ...]
    # What the caller has, and with padding what the program has.
    held: tuple[int, ...]
    padded: tuple[int, ...]
    # The program takes its strides, in this many elements. With 0 it must be dense.
    unit: int = 0

    def takes(self, tensor: torch.Tensor, device: torch.device) -> bool:
        """Whether the program can have `tensor` itself, which is of the shape that is held."""
        if (self.held, self.dtype, device) != (self.padded, tensor.dtype, tensor.device):
            return False
        if tensor.data_ptr() % _rank.ALIGNMENT:
            return False
        if self.name not in ROWS or not self.unit:
            return self.unit > 0 or tensor.is_contiguous()
        batch, token, head, last = tensor.stride()
        return last == 1 and (batch | token | head) % self.unit == 0

    def unpadded(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.held == self.padded else tensor[tuple(map(slice, self.held))]


class Pass(Compiled):
    """A compiled pass, as one rank runs it on tensors of one `_Attempt.key`."""

    def __init__(
        self,
        requests: Sequence[Request],
        rank: int,
        where: Where,
        given: Mapping[str, torch.Tensor],
    ) -> None:
        exact = global_call(requests)
        call, wrt = generalize(exact), requests[rank].wrt
        self.options = Options.decode(requests[rank].options)
        self.place, self.device = Place(call.mesh, rank), where.device
        self.fingerprint = _ranks.fingerprint(call.source(), requests) if call.mesh else 1

        arguments = [self._slot(x, call.order) for x in exact.arguments]
        if call.order == "balanced":
            q, k = exact.arguments[:2]
            side = q if q.splits and q.splits[1] else k
            layout = _call.Tensor("layout", side.shape[:2], "int32", (side.splits or ())[:2], 1)
            arguments.append(self._slot(layout, call.order))
        self.arguments = [x._replace(unit=self._unit(x, given, wrt)) for x in arguments]
        self.results = [self._slot(x, call.order) for x in exact.returned]
        # The latest call's sizes and slots. Only on one device do they change.
        self._latest = all_sizes_of(exact), self.arguments + self.results
        # A size that a call chooses stands as its name.
        self._shapes: list[list[Any]] = [
            [repr(n) if isinstance(n, Dim) else n for n in x.shape]
            for x in (*call.arguments, *call.returned)
        ]

        # Strides change no collective, so each rank may have its own.
        names, strides = list(self._latest[0]), dict[str, Any]()
        for x, slot in zip(call.arguments, self.arguments, strict=False):
            if unit := slot.unit:
                own, strides[x.name] = named_strides(x, unit)
                names += own
        if (order := tuple(self.options.out_order)) != DENSE and not wrt:
            strides["out"] = DenseOrder(order)
        super().__init__(call, strides, names, where)

    def _slot(self, tensor: _call.Tensor, order: str) -> _Slot:
        splits = tensor.sharding(order) or (Split(),) * len(tensor.shape)
        dimensions = list(zip(tensor.shape, splits, strict=True))
        held = tuple(
            len(self.place.indices(n, split)) if split.axes else n for n, split in dimensions
        )
        padded = tuple(
            _ranks.shard_size(n, self.place.piece(split)[0], split.order) for n, split in dimensions
        )
        return _Slot(tensor.name, getattr(torch, tensor.dtype), splits, tensor.shape, held, padded)

    def _unit(self, slot: _Slot, given: Mapping[str, torch.Tensor], wrt: Sequence[str]) -> int:
        # A bias's gradient is written with its strides.
        if slot.name not in ROWS and (slot.name not in _SCORES or slot.name in wrt):
            return 0
        unit = _rank.ALIGNMENT // slot.dtype.itemsize
        unit = 1 if slot.name in _SCORES or slot.padded[3] % unit else unit
        if self.place.mesh is None:
            return unit
        # A program copies what has strides before it sends it, so that is only for views.
        x = given[slot.name]
        return unit * (not x.is_contiguous() and slot._replace(unit=unit).takes(x, self.device))

    def _resized(self, sizes: dict[str, int]) -> list[_Slot]:
        """The arguments and results on one device, for a call of other sizes."""
        slots = []
        for slot, names in zip(self.arguments + self.results, self._shapes, strict=True):
            shape: Any = tuple(map(sizes.get, names, names))
            slots.append(_Slot(*slot[:3], shape, shape, shape, slot.unit))
        return slots

    def _held(self, slot: _Slot, dimension: int, table: Array | None) -> Array:
        """The items of a dimension that this rank has. Under a layout, each row has its own."""
        if (split := slot.splits[dimension]).order == "balanced":
            assert table is not None
            return self.place.tokens(table, slot.splits[0], split)
        return self.place.indices(slot.whole[dimension], split)

    def _indices(
        self, slot: _Slot, dimension: int, table: Array | None, device: torch.device
    ) -> torch.Tensor:
        if not slot.splits[dimension].axes:
            return torch.arange(slot.whole[dimension], device=device)
        return torch.from_numpy(self._held(slot, dimension, table)).to(device, non_blocking=True)

    def _own_part(self, slot: _Slot, tensor: torch.Tensor, table: Array | None) -> torch.Tensor:
        """Of a tensor in which each dimension is that already, or whole, or broadcast."""
        if tensor.shape == slot.held:
            return tensor
        tensor = tensor[(None,) * (len(slot.held) - tensor.ndim)]
        for dimension, size in enumerate(tensor.shape):
            if size not in (slot.held[dimension], 1):
                indices = self._indices(slot, dimension, table, tensor.device)
                tensor = take(tensor, dimension, indices)
        return tensor.expand(slot.held)

    def _default_positions(
        self,
        name: str,
        slots: Mapping[str, _Slot],
        parts: Mapping[str, torch.Tensor],
        table: Array | None,
    ) -> torch.Tensor:
        slot = slots[name]
        positions = self._indices(slot, 1, table, self.device)
        if name == "q_positions" and not self.options.top_left:
            keys: Any = slots["k"].whole[1]
            if "kv_lengths" in parts:
                if slots["kv_lengths"].splits[0] != slot.splits[0]:
                    raise ValueError(
                        "kv_positions needs q_positions if q and k split the batch apart"
                    )
                keys = parts["kv_lengths"][:, None]
            positions = positions + keys - slot.whole[1]
        return positions.expand(slot.held)

    def _add_integers(
        self, slots: Mapping[str, _Slot], parts: dict[str, torch.Tensor], table: Array | None
    ) -> None:
        integers = {name: parts[name] for name in _operands.RANGED if name in parts}
        if self.device.type == "cpu":
            # There, reading them costs no wait.
            k, arrays = slots["k"], {name: x.numpy() for name, x in integers.items()}
            narrowed = _operands.narrow(arrays, k.whole[1], lambda _: self._held(k, 1, table))
            parts |= {n: torch.from_numpy(x) for n, x in narrowed.items() if x is not arrays[n]}
        elif (ids := parts.get("q_segments")) is not None and _is_wide(ids):
            # The keys' need no check: one that is saturated then matches no query's.
            fit = ids.long() < INT32.max
            torch._assert_async(fit.all(), "q_segments must be below 2**31 - 1")
        for name in integers:
            if _is_wide(parts[name]):
                # What is out of range stays so, and the program answers it with NaN.
                parts[name] = parts[name].long().clamp(INT32.min, INT32.max)
        for name in (slots.keys() - parts.keys()).intersection(_operands.RANGED):
            parts[name] = self._default_positions(name, slots, parts, table)

    def read(
        self,
        slots: Mapping[str, _Slot],
        names: Collection[str],
        given: Mapping[str, torch.Tensor],
        table: Array | None = None,
    ) -> dict[str, torch.Tensor]:
        """These arguments, as the program takes them. The integers come all together."""
        if "seed" in names:
            given = {**given, "seed": _seed_words(given["seed"], self.device)}
        parts = {n: self._own_part(slots[n], given[n], table) for n in names if n in given}
        if any(name in _operands.RANGED for name in names):
            self._add_integers(slots, parts, table)
        return {name: _readable(slots[name], parts[name], self.device) for name in names}

    def bind(
        self, given: Mapping[str, torch.Tensor], own: dict[str, int] | None, layout: Layout | None
    ) -> tuple[dict[str, _Slot], list[int], list[torch.Tensor]]:
        """The slots, the sizes and strides, and the arguments, results and a mesh's workspace."""
        device, count, (sizes, ports) = self.device, len(self.arguments), self._latest
        if own and own != sizes:
            sizes, ports = self._latest = own, self._resized(own)
        slots, table = {slot.name: slot for slot in ports[:count]}, None
        if layout:
            slot = slots["layout"]
            table = layout.fitted(slot.whole[0], slot.whole[1], self.place.piece(slot.splits[1])[0])
            given = {**given, "layout": torch.from_numpy(self._held(slot, 1, table))}
        values, memory = list(sizes.values()), list(self.read(slots, slots, given, table).values())
        for (name, slot), x in zip(slots.items(), memory, strict=True):
            if slot.unit:
                values += [n // slot.unit for n in x.stride()[: 3 if name in ROWS else 4]]
        for slot in ports[count:]:
            order = self.options.out_order if slot.name == "out" else range(len(slot.padded))
            memory.append(
                torch.empty_permuted(slot.padded, [*order], dtype=slot.dtype, device=device)
            )
        if self.place.mesh:
            # Now, since a failure must come before the ranks agree.
            bound = self._program.artifact.bind(None, [values[n] for n in self._size_order])
            memory.append(torch.empty(bound.workspace_bytes, dtype=torch.uint8, device=device))
        return slots, values, memory

    def run(
        self, sizes: list[int], memory: list[torch.Tensor], ranks: Ranks | None
    ) -> list[torch.Tensor]:
        addresses, count = [x.data_ptr() for x in memory], len(self.arguments)
        if ranks is None:
            self.launch(sizes, addresses)
            return memory[count:]
        self.launch(sizes, addresses[:-1], memory[-1], functools.partial(ranks.communicate, memory))
        return list(map(self._finish, self.results, memory[count:-1]))

    def _finish(self, slot: _Slot, result: torch.Tensor) -> torch.Tensor:
        if slot.held != slot.padded:
            result = slot.unpadded(result).clone(memory_format=torch.contiguous_format)
        if self.place.mesh is None or self.options.specs:
            return result
        # Ranks with different queries each get a share of the gradient of what they all hold.
        axes = {axis for split in self.arguments[0].splits[:3] for axis in split.axes}
        axes -= {axis for split in slot.splits for axis in split.axes}
        sharers = math.prod(self.place.mesh.shape[str(axis)] for axis in axes)
        return result if sharers == 1 else result.div_(sharers)


def _is_wide(integers: torch.Tensor) -> bool:
    return integers.dtype in (torch.int64, torch.uint32, torch.uint64)


@functools.lru_cache(64)
def _generalized(*shapes: tuple[str, torch.Size]) -> tuple[dict[str, int], Hashable]:
    """A call's sizes on one device, and all else of its shapes that the checks depend on."""
    named = named_sizes(dict(shapes))
    sizes = tuple(named.values())
    parts: list[Hashable] = [sizes[1] == sizes[2], 0 in sizes[:3]]
    for name, shape in shapes:
        pairs = zip(shape[::-1], ROLES.get(name, ())[::-1], strict=False)
        # An optional tensor's dimension of 1 may be broadcast.
        kept = [n if role is None or n != sizes[role] else -1 - (n == 1) for n, role in pairs]
        parts.append((len(shape), *kept))
    return named, tuple(parts)


def _readable(slot: _Slot, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor` itself, or if the program cannot read that, a copy."""
    if slot.takes(tensor, device):
        return tensor
    make = torch.empty if slot.held == slot.padded else torch.zeros
    dense = make(slot.padded, dtype=slot.dtype, device=device)
    slot.unpadded(dense).copy_(tensor, non_blocking=dense.is_cuda)
    return dense


def _seed_words(seed: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The low word, then the high. A CUDA graph could not hold a copy from the host."""
    if seed.device != device:
        seed = torch.full((), int(seed), device=device)
    return seed.view(1).view(torch.int32)


def find_where(device: torch.device, keywords: Mapping[str, Any], ranks: Ranks | None) -> Where:
    """The target follows the tensors."""
    wanted, emulate = keywords.get("target"), keywords.get("emulate", False)
    target = "cpu" if wanted is None and not emulate else _sessions.choose_target(wanted, emulate)
    kind = _sessions.device_for(target, emulate)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"q must be on the CPU or a CUDA device, not on {device}")
    if device.type == "cuda" and not emulate and wanted != "cpu":
        kind = _sessions.CUDA
    if (kind == _sessions.CUDA) != (device.type == "cuda"):
        raise ValueError(
            f"target={target!r} with emulate={emulate} cannot take tensors on {device}"
        )
    if kind == _sessions.EMULATED_CUDA and ranks:
        raise ValueError("emulate=True takes no DeviceMesh; meshattn.attention emulates a mesh")
    threads = torch.get_num_threads() if kind == _sessions.CPU else 0
    rank, count = (ranks.rank, ranks.count) if ranks else (0, 1)
    spare = ranks.transfer_blocks(device) if ranks and kind == _sessions.CUDA else 0
    session = _open_session(kind, device.index or 0, threads, rank, count, spare)
    if kind == _sessions.CUDA and wanted is None and (target := session.best_target) == "cpu":
        raise Error(f"{device} is too old: the kernels need compute capability 8.0")
    return Where(device, session, target)


class _Attempt:
    """One rank's side of a call. Making it does nothing that can fail."""

    def __init__(
        self, tensors: Sequence[torch.Tensor], options: str, mesh: str, wrt: tuple[str, ...]
    ) -> None:
        self.encoded, self.options = options, Options.decode(options)
        self.wrt, self.ranks = wrt, Ranks(mesh) if mesh else None
        self.layout: Layout | None = None
        dropout = self.options.keywords.get("dropout")
        names = *self.options.names, *["seed"] * (dropout is not None), "out", "lse", "dout", "dlse"
        self.given = given = dict(zip(names, tensors, strict=False))
        # The ranks compare a seed that is given, and take the first rank's of those that are drawn.
        seed = int(given["seed"]) if dropout and mesh else 0
        self.seed, self.drawn = (0, seed) if self.options.drawn else (seed % 2**64, 0)
        for name in () if mesh else ("bias", "mask"):
            if name in given and name not in wrt and 0 in (strides := given[name].stride()):
                # What the caller has broadcast is not expanded, even by a change of type.
                given[name] = given[name][tuple(slice(None if n else 1) for n in strides)]
        self.own_sizes, tensors = None, list(given.values())
        if mesh or "memory_budget" in self.options.keywords:
            shapes: Hashable = tuple(
                (x.shape, x.stride(), x.data_ptr() % _rank.ALIGNMENT == 0) for x in tensors
            )
        else:
            # The others' follow from these, so the backward pass finds the forward's answer.
            named = [(name, given[name].shape) for name in self.options.names]
            self.own_sizes, shapes = _generalized(*named)
        types = [(x.dtype, x.device) for x in tensors]
        # All that this rank's request, session and use of the tensors depend on.
        self.key = options, mesh, wrt, torch.get_num_threads(), tuning_stamp(), shapes, *types

    def request(self) -> Request:
        device = self.given["q"].device
        for name in self.options.names:
            # As elsewhere in torch, a number may stay on the CPU. So may a table.
            is_copied = not self.given[name].ndim or name == "layout" or is_capture(name)
            if self.given[name].device != device and not is_copied:
                raise ValueError(f"{name} is on {self.given[name].device}, but q is on {device}")
        self.where = find_where(device, self.options.keywords, self.ranks)
        shards = shards_of(self.given[name] for name in self.options.names)
        mesh = self.ranks.mesh if self.ranks else None
        return Request(self.encoded, self.wrt, mesh, self.where.target, shards)

    def bind(self, requests: Sequence[Request] | None) -> int:
        """To the pass for `requests`, or else this rank's latest for such a call, if it has one."""
        if requests is None:
            if (found := _passes.find(self.key)) is None:
                return 0
        else:
            found = Pass(requests, self.ranks.rank if self.ranks else 0, self.where, self.given)
            _passes.put(self.key, found)
        if self.options.devices:
            self.layout = layout_of(self.given["layout"], self.options.devices)
        self.found = found
        self.slots, self.sizes, self.memory = found.bind(self.given, self.own_sizes, self.layout)
        return _ranks.fingerprint(found.fingerprint, self.seed, self.layout) if self.ranks else 1

    def bind_anew(self, requests: Sequence[Request]) -> dict[str, object]:
        """Gives what the ranks must agree on, beyond their requests."""
        program = self.bind(requests)
        return {"seed": self.seed, "the layout": repr(self.layout), "the program": program}


class Bound(NamedTuple):
    """A pass on one device, for all the calls whose tensors are of one `kind_of`."""

    found: Pass
    names: Sequence[str]
    slots: Mapping[str, _Slot]
    sizes: list[int]
    # The arguments that each call must check, make or copy, and where the others' tensors are.
    copied: frozenset[str]
    places: Sequence[int]
    # Shapes, strides and types.
    results: Sequence[tuple[Sequence[int], Sequence[int], torch.dtype]]

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        found, memory = self.found, [*map(tensors.__getitem__, self.places)]
        if self.copied:
            read = found.read(self.slots, self.copied, dict(zip(self.names, tensors, strict=True)))
            memory = list(map(read.get, self.slots, memory))
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=found.device)
            for shape, strides, dtype in self.results
        ]
        found.launch(self.sizes, [*map(torch.Tensor.data_ptr, memory + results)])
        return results


def _remember(kind: Hashable, attempt: _Attempt, tensors: Sequence[torch.Tensor]) -> None:
    names, slots, memory = list(attempt.given), attempt.slots, attempt.memory
    places = [names.index(name) if name in names else 0 for name in slots]
    pairs = zip(slots, places, memory, strict=False)
    copied = {name for name, n, x in pairs if x.data_ptr() != tensors[n].data_ptr()}
    # Any int32 is a segment's id.
    ranged = slots.keys() & _operands.RANGED
    if ranged & copied or (attempt.found.device.type == "cpu" and ranged - _SEGMENTS):
        copied |= ranged
    # What is broadcast is cut before it is copied.
    is_cut = any(attempt.given[n] is not tensors[names.index(n)] for n in copied if n in names)
    if not is_cut:
        results = [(x.shape, x.stride(), x.dtype) for x in memory[len(slots) :]]
        bound = Bound(
            attempt.found, names, slots, attempt.sizes, frozenset(copied), places, results
        )
        _bound.put(kind, bound)


def kind_of(*values: Any) -> bytes | None:
    """All that a pass depends on but its options. None unless all tensors are plain ones."""
    return _native.kind_of((values, torch.get_num_threads(), tuning_stamp()), None, _PLAIN)


def find(tensors: Sequence[torch.Tensor], options: str) -> Bound | None:
    """The forward pass, if it has run on such tensors."""
    return _bound.get((kind_of(tensors), options, ()))


def run(
    tensors: Sequence[torch.Tensor],
    options: str,
    mesh: str,
    wrt: tuple[str, ...] = (),
    kind: bytes | None = None,
) -> list[torch.Tensor]:
    """The output and the log-sum-exp, or with `wrt` those gradients.

    The tensors are those that `options` names, then the seed if it has `dropout`, and for gradients
    out, lse, dout and, if it has `return_lse`, dlse. `kind` is theirs, if that is at hand.
    """
    kind = None if mesh else kind or kind_of(tensors)
    if bound := _bound.get((kind, options, wrt)):
        return bound.run(tensors)
    attempt = _Attempt(tensors, options, mesh, wrt)
    if (ranks := attempt.ranks) is None:
        if not attempt.bind(None):
            attempt.bind([attempt.request()])
        if kind:
            _remember((kind, options, wrt), attempt, tensors)
        return attempt.found.run(attempt.sizes, attempt.memory, None)

    # A repeated call takes one small exchange. An error here recurs below, where all learn of it.
    fingerprint = 0
    with contextlib.suppress(Exception):
        fingerprint = attempt.bind(None)
    if not ranks.all_hold(fingerprint, attempt.drawn):
        requests = ranks.share(attempt.request)
        check_equal(ranks.share(lambda: attempt.bind_anew(requests)))
    if attempt.drawn != ranks.first_seed:
        words = _seed_words(torch.tensor(ranks.first_seed, device="cpu"), attempt.found.device)
        attempt.memory[list(attempt.slots).index("seed")] = words
    return attempt.found.run(attempt.sizes, attempt.memory, ranks)
