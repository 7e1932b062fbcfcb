"""`KVCache`: a tree of variables, and the two ops on them.

Its methods write those ops into the function that is being traced. Outside one, they jit
themselves.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Unpack

import numpy as np

from meshattn._attention import _operands
from meshattn._attention._general import with_any_size
from meshattn._attention._keywords import Keywords, describe_again, seed_words, separate
from meshattn._ir import _arguments, _call, _tree
from meshattn._ir._captures import is_capture
from meshattn._ir._elements import INTEGERS
from meshattn._ir._mesh import Mesh, Sharding, Split
from meshattn._ir._sizes import Dim, Shape, Size
from meshattn._ir._specs import Partitioning
from meshattn._runtime._device import DeviceArray, ShapeDtype
from meshattn._runtime._sessions import choose_target
from meshattn._serving._cache_layout import (
    BATCH,
    DIM,
    HEADS,
    QUANTIZED,
    TOKENS,
    Layout,
    check_layout,
    refuse_balance,
)
from meshattn._serving._occupancy import NO_PAGE, Occupancy, latest_append
from meshattn._trace import _tracer
from meshattn._trace._array_ops import arange, broadcast_to, concatenate
from meshattn._trace._jit import Jitted
from meshattn._trace._tensor import (
    Tensor,
    as_int32,
    as_tensor,
    constrain,
    dtype_of,
    emit_all,
    filled,
    listed,
    typed,
)
from meshattn._trace._traced_attention import emit_attention, returned, trace_call
from meshattn._trace._tracer import Options
from meshattn._trace._variable import Note, Variable

# The number of new tokens or queries, in the programs of the methods.
_NEW = Dim("tokens")


class KVCache:
    """The keys and values of `batch` requests, which stay on their devices.

    A jitted function that takes it as an argument updates it in place.

    Args:
        dtype: That of the new keys and values, and of the queries.
        quantize: "int8" or "fp8" (e4m3) stores each token's head so, with a float32 scale.
        page_size: Makes it paged, with so many tokens of each page on each device.
        pool_pages: The pages that the requests of one batch shard share; by default all they need.
        spec: The mesh axes that split `[batch, tokens, heads, dim]`.
        order: Which tokens a device holds. "striped" keeps devices even at every length.
        axis_order: How those four dimensions lie in memory, major first.
        layers: Stacks so many caches, which share their lengths and pages, for the xs of a `scan`.
        latent: A token's value is so many of its key's first features. Only keys are appended.
    """

    __slots__ = ("_layout", "_variables")

    def __init__(
        self,
        batch: int,
        max_length: int,
        kv_heads: int,
        head_dim: int,
        dtype: Any = "float32",
        quantize: str | None = None,
        page_size: int | None = None,
        mesh: Mesh | None = None,
        spec: Sequence[str | Sequence[str] | Split | None] | None = None,
        target: str | None = None,
        emulate: bool = False,
        *,
        order: str = "striped",
        axis_order: Sequence[int] = (0, 1, 2, 3),
        pool_pages: int | None = None,
        layers: int | None = None,
        latent: int | None = None,
    ) -> None:
        if _tracer.is_tracing():
            raise TypeError(
                "make a KVCache outside the jitted function, and pass it as an argument"
            )
        options = Options(Partitioning.check(mesh, None), choose_target(target, emulate), emulate)
        sizes = {"batch": batch, "max_length": max_length, "kv_heads": kv_heads}
        self._layout = layout = check_layout(
            sizes | {"head_dim": head_dim},
            *(dtype, quantize, page_size, pool_pages, mesh, spec, order, axis_order, layers),
            latent,
        )

        def variable(value: Any, sharding: Sharding | None = None) -> Variable:
            stacking: Any = layers and ("stacked" if sharding else "shared")
            sharding = sharding or (Split(),) * len(value.shape)
            return Variable(value, sharding if mesh else None, options, stacking)

        def stored(name: str, dtype: str) -> Variable:
            shape, sharding = layout.stored(name)
            return variable(ShapeDtype(shape, dtype), sharding)

        element = QUANTIZED[layout.quantize] if layout.quantize else layout.dtype
        self._variables = own = {name: stored(name, element) for name in "kv"}
        if layout.quantize:
            own |= {name: stored(name, "float32") for name in ("k_scales", "v_scales")}
        own["lengths"] = lengths = variable(np.zeros(batch, np.int32))
        if layout.paging:
            shape = (batch, layout.page_count)
            table = _arguments.allocate("the page table", shape, np.dtype(np.int32))
            table.fill(NO_PAGE)
            own["pages"] = variable(table)
        lengths.keeper = Occupancy(layout, own)

    @property
    def shape(self) -> Shape:
        """`(batch, max_length, kv_heads, head_dim)`."""
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return _arguments.numpy_dtype(self._layout.dtype)

    @property
    def lengths(self) -> Any:
        """How many tokens each request holds, in int32. In a jitted function it is a Tensor."""
        if _tracer.is_tracing():
            return self._tensors()["lengths"]
        return self._occupancy("lengths").lengths.copy()

    @property
    def free_pages(self) -> int | None:
        """Of all pools together, or None if it is not paged."""
        return self._occupancy("free_pages").free_pages

    def reset(self, request: int | Sequence[int] | None = None) -> None:
        """Empties one request's slot, or several, or all, and frees their pages."""
        batch = self.shape[BATCH]
        given: Any = range(batch) if request is None else request if np.ndim(request) else [request]
        requests = [self._check_request("request", each) for each in given]
        occupancy = self._occupancy("reset")
        occupancy.truncate(np.where(np.isin(np.arange(batch), requests), 0, occupancy.lengths))

    def truncate(self, lengths: Any) -> None:
        """Request b keeps its first `lengths[b]` tokens, and frees the pages of the others."""
        occupancy = self._occupancy("truncate")
        held = occupancy.lengths
        kept = np.broadcast_to(_check_counts(lengths, len(held)), held.shape)
        for request in np.flatnonzero((kept < 0) | (kept > held)):
            raise ValueError(
                f"request {request} holds {held[request]} tokens, so it cannot be truncated to"
                f" {kept[request]}"
            )
        occupancy.truncate(kept)

    def fork(self, source: int, target: int) -> None:
        """Gives request `target` the tokens of `source`, in place of its own.

        Two requests of one pool share their pages, until one writes. Otherwise tokens are copied,
        and if the target's pool has no room, it raises `CacheFullError` and changes nothing.
        """
        occupancy = self._occupancy("fork")
        requests = self._check_request("source", source), self._check_request("target", target)
        if requests[0] != requests[1]:
            occupancy.fork(*requests)

    def append(self, k: Any, v: Any = None, lengths: Any = None) -> None:
        """Adds `[batch, tokens, kv_heads, head_dim]`. Request b keeps its first `lengths[b]`.

        If any request would not fit, it raises `CacheFullError` and adds nothing.
        """
        self._write(k, v, lengths, restarts=False)

    def prefill(self, k: Any, v: Any = None, lengths: Any = None) -> None:
        """As `append`, but every request starts anew. Tokens split as the cache's do not move."""
        self._write(k, v, lengths, restarts=True)

    def attend(self, q: Any, *, return_lse: bool = False, **keywords: Unpack[Keywords]) -> Any:
        """`attention` over what it holds.

        As many queries as the latest append had tokens are at those tokens' places, kept or not.
        Any other number are each request's last tokens. Arrays that have an entry for each key
        span `max_length`.
        """
        for name in "kv_lengths", "kv_spec":
            if keywords.get(name) is not None:
                raise ValueError(f"attend() takes no {name}; the cache has its own")
        refuse_balance(keywords.get("order"))
        if (strategy := keywords.get("strategy", "auto")) not in ("auto", "split_kv"):
            raise ValueError(
                f"a cache never moves, so strategy must be 'auto' or 'split_kv', not {strategy!r}"
            )
        keys, values = _keys_and_values(self._layout)
        if _tracer.is_tracing():
            self._check_new("q", q := as_tensor("q", q))
            call, tensors = trace_call("attend", q, keys, values, return_lse, keywords)
            return self._attend(tensors, call)

        self._check_new("q", q := _host_array("q", q))
        others, given = separate(keywords)
        options = self._variables["k"].options
        machine: dict[str, Any] = {"mesh": options.partitioning.mesh, "target": options.target}
        for name, own in (machine | {"emulate": options.emulate}).items():
            if others.pop(name, None) not in (None, own):
                raise ValueError(f"{name} differs from the cache's; give it to KVCache alone")
        given = {name: _operands.as_array(name, value) for name, value in given.items()}
        call, _, _ = describe_again(
            "attend", q, keys, values, given, return_lse=return_lse, **machine, **others
        )
        operands = [operand for operand in call.ops[0].operands if operand.name in given]
        lengths = {"kv_lengths": self.lengths} if given else {}
        bound = _operands.bind(given | lengths, operands, self.shape[TOKENS])
        arrays = {"q": q} | {x.name: array for x, array in zip(operands, bound, strict=True)}
        if call.ops[0].operands[-1].name == "seed":
            arrays["seed"] = seed_words(others.get("seed", 0))
        options = Options(
            options.partitioning, options.target, options.emulate, call.links, call.memory_budget
        )
        results = _jitted(options, self._layout, _for_any_queries(call), tuple(arrays))(
            self, arrays
        )
        return tuple(map(np.asarray, results)) if return_lse else np.asarray(results)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a KVCache stays on its devices, so it cannot be pickled or copied")

    def __repr__(self) -> str:
        stored = f" as {self._layout.quantize}" if self._layout.quantize else ""
        paged = ", paged" if self._layout.paging else ""
        layers = f", {self._layout.layers} layers" if self._layout.layers else ""
        return f"KVCache({self._layout.dtype}{list(self.shape)}{stored}{paged}{layers})"

    def _occupancy(self, member: str) -> Occupancy:
        occupancy = self._variables["lengths"].keeper
        if _tracer.is_tracing() or not isinstance(occupancy, Occupancy):
            raise TypeError(f"use {member} outside the jitted function, on the cache passed to it")
        return occupancy

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {name: variable.value for name, variable in self._variables.items()}
        if not isinstance(tensors["lengths"], Tensor):
            raise TypeError("a jitted function must take a KVCache as an argument, not capture it")
        return tensors

    def _check_request(self, name: str, value: Any) -> int:
        if not 0 <= (request := _arguments.integer(name, value)) < self.shape[BATCH]:
            raise ValueError(f"{name} must be from 0 to {self.shape[BATCH] - 1}, but is {request}")
        return request

    def _check_new(self, name: str, x: Any) -> None:
        if self._variables["k"].stacking:
            raise TypeError("a KVCache with layers is used one at a time, among the xs of ma.scan")
        _arguments.dtype(name, x, (self._layout.dtype,))
        batch, _, heads, size = self.shape
        fits = len(x.shape) == 4 and (x.shape[BATCH], x.shape[DIM]) == (batch, size)
        if not fits or (x.shape[HEADS] % heads if name == "q" else x.shape[HEADS] != heads):
            wanted = f"a multiple of {heads}" if name == "q" else heads
            raise ValueError(
                f"{name} must be [{batch}, tokens, {wanted}, {size}] for this cache, but has shape"
                f" {x.shape}"
            )

    def _write(self, k: Any, v: Any, lengths: Any, restarts: bool) -> None:
        convert = as_tensor if _tracer.is_tracing() else _host_array
        self._check_new("k", k := convert("k", k))
        if self._layout.latent:
            if v is not None:
                raise TypeError("a latent cache takes no v; pass any lengths by name")
        else:
            self._check_new("v", v := convert("v", v))
            if k.shape != v.shape:
                raise ValueError(f"v must have k's shape, {k.shape}, not {v.shape}")
        if lengths is not None:
            lengths = _check_counts(lengths, self.shape[BATCH])
        if _tracer.is_tracing():
            self._append(k, v, lengths, restarts)
        else:
            _jitted(self._variables["k"].options, self._layout, restarts)(self, k, v, lengths)

    def _append(self, k: Tensor, v: Tensor | None, lengths: Any, restarts: bool) -> None:
        own, layout, tokens = self._tensors(), self._layout, k.shape[TOKENS]
        every = tokens if isinstance(tokens, Dim) else np.array(tokens)
        note = Note(tokens, restarts, every if lengths is None else lengths)
        self._variables["lengths"].notes.append(note)
        v = k[..., :1] if v is None else v
        new = [_padded(x, {HEADS: layout.stored_heads}) for x in (k, v)]
        clauses = self._groups()
        if lengths is not None:
            counts = as_int32(as_tensor("lengths", lengths))
            clauses["counts"] = [broadcast_to(counts, self.shape[:TOKENS])]
        stored = [own["k"], own["v"]]
        (new_names, new_types), (names, types) = listed(new), listed(stored)
        updated = [name for name in own if name != "pages"]
        *results, _ = emit_all(
            f"attn.cache_append {new_names} into {names}"
            + "".join(f"\n      {name}({typed(each)})" for name, each in clauses.items())
            + f"\n      {{axis_order = array<i64: {', '.join(map(str, layout.axis_order))}>"
            + f"{', restart' if restarts else ''}}} : {new_types} into {types}",
            [*((own[name].shape, dtype_of(own[name])) for name in updated), ((), "bool")],
        )
        for name, result in zip(updated, results, strict=True):
            self._variables[name].value = result

    def _groups(self) -> dict[str, list[Tensor]]:
        """The clauses that both ops take."""
        own = self._tensors()
        groups = {"lengths": ["lengths"], "scales": ["k_scales", "v_scales"], "pages": ["pages"]}
        return {
            group: [own[x] for x in names] for group, names in groups.items() if names[0] in own
        }

    def _attend(self, given: Mapping[str, Tensor], call: _call.Call) -> Any:
        """`call` is the attention over k and v of this cache's `shape`."""
        (op,), own, layout = call.ops, self._tensors(), self._layout
        batch, queries, heads, _ = given["q"].shape
        if not (notes := self._variables["lengths"].notes):
            # The pages that this reads must stay until it has run.
            notes.append(Note(0, restarts=False, value=np.array(0)))

        if "q_positions" not in given and (positions := self._positions(op, queries)) is not None:
            given = {**given, "q_positions": positions}
            places = _call.Tensor("q_positions", (batch, queries), "int32", group="positions")
            operands = [x for x in op.operands if x.name != places.name]
            op = op._replace(operands=(*operands, places))

        def grown(x: _call.Tensor) -> dict[int, int]:
            stored_heads = heads // self.shape[HEADS] * layout.stored_heads
            sizes = {
                (("q", HEADS), heads): stored_heads,
                (("k", HEADS), self.shape[HEADS]): layout.stored_heads,
                (("k", TOKENS), self.shape[TOKENS]): layout.capacity,
            }
            keys = enumerate(zip(_operands.leaders(x.name, len(x.shape)), x.shape, strict=True))
            return {axis: sizes[key] for axis, key in keys if key in sizes}

        def stored(x: _call.Tensor) -> _call.Tensor:
            shape = tuple(grown(x).get(n, size) for n, size in enumerate(x.shape))
            group = x.name if x.group == "positions" else x.group
            splits = None if x.name.startswith("kv_") else x.splits
            return x._replace(shape=shape, group=group, splits=splits)

        q, *others = (
            (stored(x), _padded(broadcast_to(given[x.name], x.shape), grown(x)))
            for x in op.operands
            if x.name in given
        )
        groups = {"": [own["k"], own["v"]], **self._groups()}
        if layout.latent:
            ends = (layout.latent if axis == DIM else None for axis in layout.axis_order)
            groups[""][1] = own["k"][..., *map(slice, ends)]
            groups |= {"scales": [own["k_scales"]] * 2} if layout.quantize else {}
        cache = [
            (_call.Tensor("", x.shape, dtype_of(x), group=group), x)
            for group, tensors in groups.items()
            for x in tensors
        ]
        attributes = [x for x in op.attributes if x[0] not in ("strategy", "deterministic")]
        op = op._replace(
            name="attn.cache_attend",
            attributes=(("axis_order", layout.axis_order), *attributes),
            results=tuple(map(stored, op.results)),
        )
        out, lse = emit_attention(op, [q, *cache, *others], call.order)
        if out.shape[HEADS] != heads:
            # Heads are gathered to drop the padded ones, as a split dimension cannot be sliced.
            rows, whole = layout.splits[BATCH], Split()
            out = constrain(out, (rows, whole, whole, whole))[:, :, :heads]
            lse = constrain(lse, (rows, whole, whole))[:, :heads]
        return returned(call, [out, lse])

    def _positions(self, op: _call.Op, queries: Size) -> Tensor | None:
        """Those of the queries, or None where the op's own, each request's last, will do."""
        attributes = dict(op.attributes)
        has_slopes = any(x.name == "alibi_slopes" for x in op.operands)
        if not (attributes["causal"] or attributes["window"] or op.regions or has_slopes):
            return None
        lengths = self._variables["lengths"]
        if (latest := latest_append(lengths.notes)) is None:
            if lengths.is_carried:
                raise TypeError(
                    "a step must append to a carried KVCache before it attends, or give"
                    " q_positions; if it only reads the cache, let it capture that"
                )
            kept = queries - lengths.ask(queries, self.shape[:TOKENS], "int32")
        else:
            gap, counts = latest.tokens - queries, latest.value
            keeps_all = isinstance(counts, Dim) or (
                isinstance(counts, np.ndarray) and set(counts.ravel().tolist()) == {latest.tokens}
            )
            if keeps_all or (isinstance(gap, int) and gap != 0):
                return None
            kept = as_int32(as_tensor("lengths", counts))
            kept = kept if gap == 0 else np.where(np.equal(gap, 0), kept, queries)
        positions: Tensor = (lengths.value - kept)[:, None] + arange(queries, "int32")
        return positions


@functools.lru_cache(maxsize=64)
def _keys_and_values(layout: Layout) -> tuple[ShapeDtype, ShapeDtype]:
    values = *layout.shape[:DIM], layout.latent or layout.shape[DIM]
    return ShapeDtype(layout.shape, layout.dtype), ShapeDtype(values, layout.dtype)


def _host_array(name: str, value: Any) -> Any:
    return value if isinstance(value, DeviceArray) else _arguments.array(name, value)


def _check_counts(lengths: Any, batch: int) -> Any:
    """A Tensor, or else int64."""
    if isinstance(lengths, Tensor):
        counts: Any = as_tensor("lengths", lengths, INTEGERS)
    else:
        counts = _operands.as_array("lengths", lengths)
        if counts.dtype.kind not in "iu":
            raise TypeError(f"lengths must be of an integer type, not {counts.dtype}")
        counts = counts.astype(np.int64)
    if counts.shape not in ((batch,), ()):
        raise ValueError(
            f"lengths must be [batch], which is {(batch,)}, but has shape {counts.shape}"
        )
    return counts


def _padded(x: Tensor, sizes: Mapping[int, int]) -> Tensor:
    """With zeros after it, up to a size for each of some dimensions."""
    for axis, size in sizes.items():
        if size != x.shape[axis]:
            rest = (*x.shape[:axis], size - x.shape[axis], *x.shape[axis + 1 :])
            x = concatenate([x, filled(rest, 0, x._element)], axis)
    return x


@functools.lru_cache(maxsize=64)
def _for_any_queries(call: _call.Call) -> _call.Call:
    (op,) = call.ops
    queries = ("q", TOKENS), op.operands[0].shape[TOKENS]

    def named(x: _call.Tensor) -> _call.Tensor:
        if is_capture(x.name):
            return with_any_size(x)
        sizes = zip(_operands.FOLLOWS[x.name], x.shape, strict=True)
        return x._replace(shape=tuple(_NEW if each == queries else each[1] for each in sizes))

    op = op._replace(operands=tuple(map(named, op.operands)), results=tuple(map(named, op.results)))
    return call._replace(ops=(op,), returned=op.results[: len(call.returned)])


@functools.lru_cache(maxsize=64)
def _jitted(
    options: Options, layout: Layout, call: _call.Call | bool, names: Sequence[str] = ()
) -> Jitted:
    """`_attend` with arrays of these names, or else `_append`, which restarts if `call` is true."""
    new = layout.shape[BATCH], _NEW, *layout.shape[HEADS:]
    function: Any = functools.partial(KVCache._append, restarts=call is True)
    shapes: dict[str, Any] = dict.fromkeys("k" if layout.latent else "kv", new)
    if not isinstance(call, bool):
        function = functools.partial(KVCache._attend, call=call)
        shapes = {"given": {x.name: x.shape for x in call.ops[0].operands if x.name in names}}
    return Jitted(
        function,
        mesh=options.partitioning.mesh,
        in_shapes=shapes,
        links=dict(options.links),
        memory_budget=options.memory_budget,
        target=options.target,
        emulate=options.emulate,
    )


def _unflatten(variables: dict[str, Any], layout: Layout) -> KVCache:
    if not all(isinstance(each, Variable) for each in variables.values()):
        raise TypeError("a KVCache's leaves are its own, so tree_map cannot replace them")
    cache = object.__new__(KVCache)
    cache._layout, cache._variables = layout, variables
    return cache


_tree.register_node(KVCache, lambda cache: (cache._variables, cache._layout), _unflatten)
