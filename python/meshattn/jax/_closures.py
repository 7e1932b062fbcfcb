"""The host's arrays that score and mask functions close over, read when a staged program runs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from meshattn._attention import _operands
from meshattn._ir import _arguments, _captures
from meshattn._ir._arguments import Array
from meshattn._ir._watch import Watch, Watched

# Gives what its parameter `read` does, which has the type `like`.
_read: Any = core.Primitive("meshattn_read")
_read.def_impl(lambda *, read, like: read())
_read.def_abstract_eval(lambda *, read, like: jax.core.ShapedArray(like.shape, like.dtype))


def _lower(context: Any, *, read: Callable[[], Array], like: jax.ShapeDtypeStruct) -> Any:
    def value() -> Any:
        # An export stands alone, so it has the values of this moment.
        if context.module_context.lowering_parameters.for_export:
            return jnp.array(read())
        if like.dtype.itemsize < 8:
            return jax.pure_callback(read, like)
        # The callback's thread may not have jax_enable_x64.
        words = jax.pure_callback(
            lambda: np.ascontiguousarray(read()[..., None]).view(np.uint32),
            jax.ShapeDtypeStruct((*like.shape, 2), np.uint32),  # type: ignore[no-untyped-call]
        )
        return jax.lax.bitcast_convert_type(words, like.dtype)

    return mlir.lower_fun(value, multiple_results=False)(context)


mlir.register_lowering(_read, _lower, cacheable=False)


def _bind(read: Callable[[], Array]) -> Any:
    now = read()
    return _read.bind(read=read, like=jax.ShapeDtypeStruct(now.shape, now.dtype))  # type: ignore[no-untyped-call]


def is_staging() -> bool:
    """Whether ops are recorded, as under `jit` or `scan`, to be run later and maybe often."""
    return isinstance(_bind(lambda: np.array(True)), jax.core.Tracer)


def is_wide() -> bool:
    return bool(jax.dtypes.canonicalize_dtype(np.int64) == np.int64)


def checked(array: Any, wide: bool) -> Array:
    x = _operands.as_array("a captured array", array)
    if not wide and x.dtype.name in ("int64", "uint64") and (x != x.astype(np.int32)).any():
        raise ValueError("a captured array has integers beyond 32 bits, which need jax_enable_x64")
    return x


class Host(Watch):
    """For one call, which is being staged."""

    def __init__(self, mesh: Any) -> None:
        super().__init__()
        current = jax.sharding.get_abstract_mesh()
        self._mesh = mesh if current.empty else mesh.update(axis_types=current.axis_types)
        # The arrays that are read in each run, and the ids of those given as JAX's.
        self._sources: list[Any] = []
        self._converted: set[int] = set()
        with core.take_current_trace() as self._trace:
            pass

    def view(self, array: Array, kind: type[Watched]) -> Any:
        return self.for_jax(array) if id(array) in self._converted else super().view(array, kind)

    def again_with_jaxs(self, run: Callable[[], None]) -> None:
        """Or `jnp.asarray(table)` would be a constant. What NumPy computes from stays NumPy's."""
        self._converted = {key for key, users in self._users.items() if "numpy" not in users}
        count = len(self._sources)
        try:
            if self._converted:
                run()
        except Exception:
            # The function needs NumPy's. The first run stands, and `guard` watches them.
            del self._sources[count:]
        else:
            for key in self._converted:
                self._users[key].clear()
        self._converted = set()

    def for_jax(self, array: Any) -> Any:
        self._sources.append(array)
        wide, name = is_wide(), _arguments.dtype_name(array.dtype)
        stored = name if name.startswith("uint") else _captures.element(name, wide)
        dtype = jax.dtypes.canonicalize_dtype(_arguments.numpy_dtype(stored))
        # XLA may keep the memory that it is given.
        return self._when_run(lambda: np.array(checked(array, wide), dtype))

    def guard(self, q: Any, operands: Sequence[Any]) -> Any:
        """q, in a program that fails if what the functions have computed from has changed."""
        if not (snapshots := self.snapshots([*operands, *self._sources])):
            return q

        def check() -> Array:
            if changed := [each.values for each in snapshots if each.has_changed()]:
                raise ValueError(
                    f"an array of {changed[0].dtype}{list(changed[0].shape)} has changed since jit"
                    " traced a score_mod or mask_mod that computes from it; have the function only"
                    " index it by its arguments, or pass it as an argument of the jitted function"
                )
            return np.array(True)

        return jnp.where(self._when_run(check), q, 0)

    def _when_run(self, read: Callable[[], Array]) -> Any:
        # It belongs to the caller's program, even while a score or mask function is traced.
        with core.set_current_trace(self._trace):  # type: ignore[no-untyped-call]
            if not (axes := set(self._mesh.axis_names) - set(self._mesh.manual_axes)):
                return _bind(read)
            # A callback needs all of a mesh's axes to be manual, or none.
            return jax.shard_map(
                lambda: _bind(read),
                mesh=self._mesh,
                in_specs=(),
                out_specs=PartitionSpec(),  # type: ignore[no-untyped-call]
                axis_names=axes,
                check_vma=False,
            )()
