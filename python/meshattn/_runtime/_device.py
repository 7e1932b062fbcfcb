"""Arrays that stay on their devices between calls, and descriptions of arrays."""

import math
import os
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from meshattn import _native
from meshattn._ir import _arguments, _elements
from meshattn._ir._arguments import Array
from meshattn._ir._mesh import Mesh, Sharding, is_balanced
from meshattn._ir._specs import as_spec
from meshattn._native import Error
from meshattn._runtime._sessions import Session


class ShapeDtype:
    """Stands for an array where no values are needed, as in `lower`."""

    __slots__ = ("_dtype", "shape")

    def __init__(self, shape: Sequence[int], dtype: Any = "float32") -> None:
        self.shape = _arguments.sizes(shape)
        self._dtype = _elements.check_dtype("dtype", dtype)

    @property
    def dtype(self) -> np.dtype[Any]:
        return _arguments.numpy_dtype(self._dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShapeDtype) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"ShapeDtype({self.shape}, {self._dtype!r})"


class DeviceArray:
    """A global array whose shards stay on their devices. `np.asarray` and `float` fetch it."""

    __slots__ = (
        "__weakref__",
        "_buffer",
        "_dtype",
        "_session",
        "_sharding",
        "layout",
        "mesh",
        "shape",
    )

    def __init__(
        self,
        buffer: _native.Buffer,
        session: Session,
        shape: tuple[int, ...],
        dtype: str,
        mesh: Mesh | None,
        sharding: Sharding | None,
        layout: Any = None,
    ) -> None:
        self.shape = shape
        self.mesh = mesh
        # The Layout that its tokens lie in, if it is balanced.
        self.layout = layout if layout and is_balanced(sharding) else None
        # None once it has been donated.
        self._buffer: _native.Buffer | None = buffer
        self._session = session
        self._dtype = dtype
        self._sharding = sharding

    @property
    def dtype(self) -> np.dtype[Any]:
        return _arguments.numpy_dtype(self._dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def spec(self) -> tuple[Any, ...]:
        """The mesh axes that split each dimension."""
        return as_spec(self._sharding) if self._sharding else (None,) * self.ndim

    @property
    def donated(self) -> bool:
        return self._buffer is None

    def _live(self, name: str = "this DeviceArray") -> _native.Buffer:
        if (buffer := self._buffer) is None:
            raise ValueError(f"{name} was donated to an earlier call; use that call's result")
        if self._session.process != os.getpid():
            raise Error(f"{name} stayed in this process's parent; fetch it before the fork")
        return buffer

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a DeviceArray cannot be fetched without a copy")
        array = _arguments.allocate("a DeviceArray's values", self.shape, self.dtype)
        self._live()
        with self._session.turn:
            self._live().gather(array)
        return array if dtype is None else array.astype(dtype, copy=False)

    def _copy_within(
        self, source: Sequence[int], target: Sequence[int], extents: Sequence[int]
    ) -> None:
        with self._session.turn:
            self._live().copy_within(source, target, extents)

    def __dlpack__(self, *, copy: bool | None = None, **keywords: Any) -> Any:
        """Fetches it, as a later call may be given its shards to overwrite."""
        if copy is False:
            raise BufferError("a DeviceArray cannot be exported without a copy")
        array: Any = np.asarray(self)
        if self._dtype == "bfloat16":
            array = _native.as_bfloat16(array.view(np.uint16))
        elif self._dtype == _arguments.FP8:
            array = _native.as_float8_e4m3fn(array.view(np.uint8))
        return array.__dlpack__(**keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _arguments.DLPACK_CPU, 0

    def item(self) -> Any:
        """Its one element, as a Python number."""
        if self.size != 1:
            raise TypeError(f"a DeviceArray of shape {self.shape} is not one number")
        return np.asarray(self).item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __eq__(self, other: object) -> Any:
        return np.asarray(self) == other

    def __ne__(self, other: object) -> Any:
        return np.asarray(self) != other

    def __lt__(self, other: Any) -> Any:
        return np.asarray(self) < other

    def __le__(self, other: Any) -> Any:
        return np.asarray(self) <= other

    def __gt__(self, other: Any) -> Any:
        return np.asarray(self) > other

    def __ge__(self, other: Any) -> Any:
        return np.asarray(self) >= other

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a DeviceArray cannot be pickled or copied; use np.asarray or device_put")

    def __repr__(self) -> str:
        where = ", donated" if self.donated else f", spec={self.spec}" if self.mesh else ""
        return f"DeviceArray({self._dtype}{list(self.shape)}{where})"
