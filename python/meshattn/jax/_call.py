"""Checks a call to `meshattn.jax.attention`, and describes it as a program on global tensors.

An axis of the mesh is *manual* inside a `shard_map` or `pmap` over it. A dimension that is split
over manual axes arrives as this device's shard, and any other arrives whole.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import AbstractMesh, PartitionSpec

from meshattn._attention import _operands
from meshattn._attention._keywords import describe, seed_words, separate
from meshattn._attention._layout import Layout, token_axes
from meshattn._attention._shards import Shard
from meshattn._ir import _arguments
from meshattn._ir._call import Call, Tensor
from meshattn._ir._captures import Captures
from meshattn._ir._mesh import Mesh, Spec, Splits, check_spec
from meshattn._native import Error
from meshattn._runtime._sessions import TARGETS
from meshattn.jax import _closures, _orders

AnyMesh: TypeAlias = jax.sharding.Mesh | AbstractMesh
AnySpec: TypeAlias = PartitionSpec | Spec


class Program(NamedTuple):
    """All that is static about a call. Every tensor of `call` has its splits."""

    call: Call
    target: str
    mesh: AnyMesh
    reordered: bool
    # Whether the devices first make sure that they all run this program.
    compares: bool
    # The table of a balanced call, split over the manual axes along which the caller has a part.
    table: Tensor | None = None

    def count(self, axes: Sequence[str]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def is_manual(self, axes: Sequence[str]) -> bool:
        return any(axis in self.mesh.manual_axes for axis in axes)

    def is_balanced(self, tensor: Tensor) -> bool:
        """Whether the program takes or gives it in the layout's order."""
        d = tensor.token_dimension
        return self.call.order == "balanced" and d is not None and bool(splits_of(tensor)[d])

    def is_dealt(self, tensor: Tensor) -> bool:
        """Whether the caller's array has its tokens in the program's order."""
        d = tensor.token_dimension
        return d is not None and (self.reordered or self.is_manual(splits_of(tensor)[d]))

    @property
    def layout(self) -> Tensor:
        """The last argument of a balanced program."""
        first = next(filter(self.is_balanced, self.call.ops[0].operands))
        return Tensor("layout", first.shape[:2], "int32", splits_of(first)[:2])

    def held_shape(self, tensor: Tensor) -> tuple[int, ...]:
        """That of the caller's array."""
        return tuple(
            size // self.count(axes) if self.is_manual(axes) else size
            for size, axes in zip(tensor.shape, splits_of(tensor), strict=True)
        )


def splits_of(tensor: Tensor) -> Splits:
    return tensor.splits or ((),) * len(tensor.shape)


def check_mesh(mesh: object) -> AnyMesh | None:
    if mesh is not None and not isinstance(mesh, (jax.sharding.Mesh, AbstractMesh)):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {mesh!r}")
    return mesh


def entries(name: str, spec: object) -> tuple[Any, ...]:
    """One for each of the four dimensions."""
    if not isinstance(spec, (PartitionSpec, tuple, list)):
        raise _arguments.wrong_type(name, "a PartitionSpec or a tuple", spec)
    given = (tuple(entry) if isinstance(entry, list) else entry for entry in spec)
    return (*given, *[None] * (4 - len(spec)))


def find_mesh(given: object, q: Any) -> AnyMesh:
    """It is empty if there is none."""
    mesh, current = check_mesh(given), jax.sharding.get_abstract_mesh()
    if current.empty:
        return mesh or (jax.typeof(q).sharding.mesh if isinstance(q, jax.Array) else current)
    if mesh is not None and mesh.shape_tuple != current.shape_tuple:
        raise ValueError(
            f"mesh is {dict(mesh.shape)}, but the mesh of the surrounding set_mesh, shard_map or"
            f" pmap is {dict(current.shape)}"
        )
    return current


def describe_call(
    q: Any, k: Any, v: Any, return_lse: bool, keywords: Any
) -> tuple[Program, dict[str, Any]]:
    """Checks every argument. The arrays are by the names of their operands."""
    for name, x in zip("qkv", (q, k, v), strict=True):
        if not isinstance(x, (jax.Array, np.ndarray)):
            raise _arguments.wrong_type(name, "an array of JAX or NumPy", x)
    numbers: Any = keywords.keys() & {"scale", "softcap", "dropout"}
    others, given = separate(keywords | {name: _number(name, keywords[name]) for name in numbers})
    arrays = {"q": q, "k": k, "v": v} | {
        name: x if isinstance(x, jax.Array) else _operands.as_array(name, x)
        for name, x in given.items()
    }
    mesh = find_mesh(others.pop("mesh", None), q)
    named = {axis: size for axis, size in mesh.shape.items() if isinstance(axis, str)}
    others["mesh"] = Mesh(**named) if named else None
    q_splits, kv_splits = _splits(others | given, mesh, q, k)
    others |= {"q_spec": q_splits, "kv_spec": kv_splits}
    if others.get("order") in (None, "auto"):
        others["order"] = "contiguous"
    if others.get("strategy") is None:
        others["strategy"] = "auto"
    others["target"] = _target(others, mesh)
    reordered = _arguments.flag("reordered", others.pop("reordered", None) or False)
    compares = _arguments.flag("check_processes", others.pop("check_processes", True))
    seed = _check_seed(others.pop("seed")) if isinstance(others.get("seed"), jax.Array) else None

    wholes, splits = _wholes(arrays, q_splits, kv_splits, mesh)
    tokens = [wholes.pop(name) for name in "qkv"]
    has_functions = any(others.get(name) is not None for name in ("score_mod", "mask_mod"))
    host = _closures.Host(mesh) if has_functions and _closures.is_staging() else None
    captures = Captures(_closures.is_wide(), watch=host)
    try:
        call, target, _ = describe(
            "attention",
            tokens[0],
            tokens[1],
            tokens[2],
            wholes,
            captures,
            return_lse=return_lse,
            **others,
        )
    except ValueError as error:
        if tokens[0].shape != q.shape or tokens[1].shape != k.shape:
            error.add_note("Shapes are global here: each shard's size times its devices.")
        raise
    if not q.shape[3] or not v.shape[3]:
        raise ValueError(f"q and v need a head size, but have shapes {q.shape} and {v.shape}")
    for name, x in captures.by_name().items():
        splits[name] = ((),) * len(x.shape)
        if isinstance(x, jax.Array):
            arrays[name] = x
        else:
            arrays[name] = host.for_jax(x) if host else _closures.checked(x, captures.wide)
    if host:
        arrays["q"] = host.guard(q, captures.arrays)
    program = Program(_place(call, splits), target, mesh, reordered, compares)
    _check_order(program, order := others["order"])
    if program.call.order == "balanced":
        table = program.layout._replace(splits=None)
        if isinstance(order, Layout):
            table, arrays["layout"] = _check_layout(program, order, arrays), order.table
        program = program._replace(table=table)
    # Only processes can run different programs, but devices too can hold different layouts.
    has_own_layout = program.table is not None and program.is_manual(sum(q_splits + kv_splits, ()))
    program = program._replace(compares=compares and (jax.process_count() > 1 or has_own_layout))

    arrays |= _constants(program, arrays)
    if program.call.ops[0].operands[-1].name == "seed":
        arrays["seed"] = seed_words(others["seed"]) if seed is None else seed
    return program, arrays


def _splits(keywords: Mapping[str, Any], mesh: AnyMesh, q: Any, k: Any) -> list[Splits]:
    """Of q, and of k and v, without the axes of one device."""
    q_spec, kv_spec = keywords.get("q_spec"), keywords.get("kv_spec")
    if kv_spec is None:
        kv_spec = _explicit_spec(k) if q_spec is None else q_spec
    specs = {"q_spec": _explicit_spec(q) if q_spec is None else q_spec, "kv_spec": kv_spec}
    found = []
    for name, spec in specs.items():
        splits = check_spec(name, entries(name, spec), keywords["mesh"], rank=4) or ()
        if keywords.get("reordered") and mesh.size > 1 and not splits[1]:
            _check_whole_tokens(name, keywords)
        splits = tuple(tuple(axis for axis in axes if mesh.shape[axis] > 1) for axes in splits)
        for axes in splits:
            if len({axis in mesh.manual_axes for axis in axes}) > 1:
                raise ValueError(
                    f"{name} splits a dimension over {axes}, but the surrounding shard_map is over"
                    " only some of them"
                )
        found.append(splits)
    return found


def _check_whole_tokens(spec: str, keywords: Mapping[str, Any]) -> None:
    """Of tokens that no axis splits, `reordered` cannot say whether they were reordered too."""
    positions = spec.replace("spec", "positions")
    readers = "window", "alibi_slopes", "score_mod", "mask_mod"
    is_read = keywords.get("causal") or any(keywords.get(name) is not None for name in readers)
    if is_read and keywords.get(positions) is None:
        raise ValueError(
            f"reordered is set, but {spec} does not split the tokens, so their order is unknown;"
            f" split them, or pass {positions}"
        )


def _number(name: str, value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is compiled in, so it cannot be traced, as the result of a jnp function is"
            " under jit; compute it with Python's operators or NumPy"
        )
    return value.item() if isinstance(value, jax.Array) and not value.shape else value


def _explicit_spec(x: Any) -> AnySpec:
    return jax.typeof(x).sharding.spec if isinstance(x, jax.Array) else ()


def _default_device() -> Any:
    """As `jax.default_device` sets it: to a device, or to a platform's name."""
    device = getattr(jax.config, "jax_default_device")  # noqa: B009
    return jax.devices(device)[0] if device is None or isinstance(device, str) else device


def _target(keywords: Mapping[str, Any], mesh: AnyMesh) -> str:
    if _arguments.flag("emulate", keywords.get("emulate", False)):
        raise ValueError("the emulator cannot read XLA's buffers; emulate with meshattn.attention")
    device = mesh.devices.flat[0] if isinstance(mesh, jax.sharding.Mesh) else _default_device()
    if (given := keywords.get("target")) is not None:
        if _arguments.choice("target", given, TARGETS) != "cpu" and device.platform != "gpu":
            raise ValueError(
                f"target is {given!r}, but JAX's devices are of kind {device.platform}"
            )
        return str(given)
    if device.platform == "cpu":
        return "cpu"
    if not hasattr(device, "compute_capability"):
        raise Error(f"meshattn runs on CPUs and NVIDIA GPUs, not on {device.device_kind}")
    return "sm_90" if device.compute_capability == "9.0" else "sm_80"


def _wholes(
    arrays: Mapping[str, Any], q_splits: Splits, kv_splits: Splits, mesh: AnyMesh
) -> tuple[dict[str, Shard], dict[str, Splits]]:
    """Each array's global shape, and its operand's splits.

    An optional array follows the dimensions of q or k. Along manual axes, it is split if it has the
    size of their shard, and otherwise whole.
    """

    leaders, follows = {"q": q_splits, "k": kv_splits}, _operands.FOLLOWS
    wholes, splits = {}, {}
    for name, x in arrays.items():
        shape, split = list(x.shape), [leaders[leader][d] for leader, d in follows[name]]
        if name in ("bias", "mask"):
            split[3] = ()
        for d in range(-x.ndim, 0) if x.ndim <= len(split) else ():
            (leader, its), axes = follows[name][d], split[d]
            if axes and axes[0] in mesh.manual_axes:
                if name == "v" or (shape[d],) == arrays[leader].shape[its : its + 1]:
                    shape[d] *= math.prod(mesh.shape[axis] for axis in axes)
                elif shape[d] != 1:
                    split[d] = ()
        unchanged = shape == list(x.shape)
        wholes[name], splits[name] = x if unchanged else Shard(tuple(shape), x.dtype), tuple(split)
    return wholes, splits


def _place(call: Call, splits: Mapping[str, Splits]) -> Call:
    """Gives every operand its splits, and keeps of the mesh only the axes that they name."""

    def place(operand: Tensor) -> Tensor:
        if operand.name in ("q", "k", "v"):
            return operand
        # Default positions are made whole, but for the batch of the lengths that shift them.
        batch = splits.get("kv_lengths", ((),))[0] if operand.name == "q_positions" else ()
        wanted, shape, tokens = splits.get(operand.name, (batch, ())), operand.shape, None
        if operand.group not in ("bias", "mask"):
            tokens = operand.token_dimension
        elif wanted[2] and shape[2] != 1:
            # A layout differs by row, so each row needs a copy of what they share.
            rows = op.operands[0].shape[0] if call.order == "balanced" else shape[0]
            shape, tokens = (rows, *shape[1:]), 2
        kept = tuple(() if size == 1 else axes for size, axes in zip(shape, wanted, strict=False))
        return operand._replace(shape=shape, splits=kept, token_dimension=tokens)

    (op,) = call.ops
    used = {axis for axes in (*splits["q"], *splits["k"]) for axis in axes}
    sizes = {axis: n for axis, n in (call.mesh.shape if call.mesh else {}).items() if axis in used}
    return call._replace(
        ops=(op._replace(operands=tuple(map(place, op.operands))),),
        mesh=Mesh(**sizes) if sizes else None,
        links=tuple((axis, link) for axis, link in call.links if axis in used),
    )


def _check_order(program: Program, given: str | Layout) -> None:
    order, sides = program.call.order, program.call.ops[0].operands[:2]
    if program.reordered and given in ("contiguous", "balanced"):
        raise ValueError(
            "reordered needs the order that the arrays are in: 'zigzag', 'striped' or their layout"
        )
    has_shards = any(program.is_manual(splits_of(x)[1]) for x in sides)
    if given == "balanced" and (has_shards or order == "balanced"):
        check_whole_batch(program.mesh)
    is_unused = isinstance(given, Layout) and order != "balanced" and _orders.moves(given)
    if is_unused and (program.reordered or has_shards):
        raise ValueError(
            f"the arrays are in the order of {given}, which deals out the queries and any keys that"
            " are as many, but the specs split neither"
        )
    for tensor in filter(program.is_dealt, sides):
        devices = program.count(splits_of(tensor)[1])
        _orders.check_even(tensor.name, tensor.shape[1], order, devices)


def check_whole_batch(mesh: AnyMesh) -> None:
    if mesh.manual_axes:
        raise ValueError(
            "order='balanced' needs the whole batch's ids, but a shard_map or pmap has only shards;"
            " call meshattn.balance outside it, and pass the layout as order"
        )


def _check_layout(program: Program, layout: Layout, arrays: Mapping[str, Any]) -> Tensor:
    """Gives `Program.table`. Each dimension is this device's part, or the whole."""
    port, shape = program.layout, _orders.table_shape(layout)
    part, devices = program.held_shape(port), program.count(token_axes(program.call))
    fits = shape[0] in (1, part[0], port.shape[0]) and shape[1] in (part[1], port.shape[1])
    if not fits or layout.devices != devices:
        raise ValueError(
            f"order is a layout of {shape[0]} x {shape[1]} tokens on {layout.devices} devices, but"
            f" there are {port.shape[0]} x {port.shape[1]} tokens on {devices} devices"
        )
    for operand in filter(program.is_balanced, program.call.ops[0].operands[3:]):
        x = arrays[operand.name]
        is_shared = x.ndim < len(operand.shape) or len(x) < program.held_shape(operand)[0]
        if is_shared and program.is_dealt(operand) and min(shape[0], part[0]) > 1:
            raise ValueError(
                f"{operand.name} has one row for the whole batch, but each row's tokens are in an"
                " order of their own; reorder it with the layout, which gives it all the rows"
            )
    dimensions = zip(shape, port.shape, splits_of(port), strict=True)
    return port._replace(
        splits=tuple(
            axes if program.is_manual(axes) and n < whole else () for n, whole, axes in dimensions
        )
    )


def _constants(program: Program, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The optional arrays of NumPy, whose values are checked as `meshattn.attention` does."""
    _, k, _, *optional = program.call.ops[0].operands
    constants = [
        operand._replace(shape=program.held_shape(operand))
        for operand in optional
        if isinstance(arrays.get(operand.name), np.ndarray)
    ]
    # Lengths count global keys, and so cannot say which of a shard's are padding.
    is_shard = program.held_shape(k)[:2] != k.shape[:2] or program.reordered
    bound: dict[str, Any] = {}
    for operands in ([each] for each in constants) if is_shard else [constants]:
        given = {operand.name: arrays[operand.name] for operand in operands}
        bound |= dict(zip(given, _operands.bind(given, operands, k.shape[1]), strict=True))
    return bound


def _check_seed(seed: jax.Array) -> jax.Array:
    kinds = jax.dtypes.prng_key, np.integer
    if seed.shape or not any(jax.numpy.issubdtype(seed.dtype, kind) for kind in kinds):
        raise TypeError(
            f"seed must be one integer or one key from jax.random.key, not {jax.typeof(seed)}"
        )
    return seed
