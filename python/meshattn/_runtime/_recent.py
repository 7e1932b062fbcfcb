"""A cache of what was used most recently."""

import math
import os
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

_Value = TypeVar("_Value")
# One for all caches, as it is held only briefly.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class Recent(Generic[_Value]):
    """Drops the least recently used to stay within both limits, but keeps `min_count`."""

    def __init__(self, max_count: int, max_bytes: float = math.inf, min_count: int = 1) -> None:
        self.max_count, self.max_bytes, self.min_count = max_count, max_bytes, min_count
        self.nbytes = 0
        self._entries: OrderedDict[Hashable, _Value] = OrderedDict()
        self._sizes: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, key: Hashable) -> _Value | None:
        with _lock:
            if (found := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
            return found

    def put(self, key: Hashable, value: _Value, nbytes: int = 0) -> None:
        with _lock:
            # These are freed outside the lock, as that can wait for another thread's run.
            dropped = [self._remove(key)]
            self._entries[key], self._sizes[key] = value, nbytes
            self.nbytes += nbytes
            while len(self) > self.max_count or (
                len(self) > self.min_count and self.nbytes > self.max_bytes
            ):
                dropped.append(self._remove(next(iter(self._entries))))

    def clear(self) -> None:
        with _lock:
            dropped = [self._remove(key) for key in list(self._entries)]
        del dropped

    def _remove(self, key: Hashable) -> _Value | None:
        self.nbytes -= self._sizes.pop(key, 0)
        return self._entries.pop(key, None)


class Kinds(dict[Hashable, _Value]):
    """What earlier calls have found, by their kind. It is quick, and forgets all at once."""

    def put(self, kind: Hashable, value: _Value) -> None:
        if len(self) >= 1024:
            self.clear()
        self[kind] = value
