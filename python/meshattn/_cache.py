"""The executables of recent calls. The compiler keeps their kernels, so a miss is cheap."""

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable

from meshattn._compiler import build_artifact, tuning_stamp
from meshattn._executable import Executable
from meshattn._ir import Call


class ExecutableCache:
    """Drops the least recently used to stay within both limits, but never the newest."""

    def __init__(self, max_count: int, max_bytes: int) -> None:
        self.max_count = max_count
        self.max_bytes = max_bytes
        self._entries: OrderedDict[tuple[Call, str, bool, Hashable], Executable] = OrderedDict()
        self.renew_lock()

    def renew_lock(self) -> None:
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(executable.nbytes for executable in self._entries.values())

    def get(self, call: Call, target: str, emulate: bool) -> Executable:
        key = call, target, emulate, tuning_stamp()
        with self._lock:
            if found := self._entries.get(key):
                self._entries.move_to_end(key)
                return found
        executable = Executable(build_artifact(call.source(), None, target), emulate)
        # These are freed outside the lock, as that can wait for another thread's run, and before
        # the new one is loaded, which would otherwise share and so keep a large workspace.
        dropped = []
        with self._lock:
            self._entries[key] = executable
            while len(self) > self.max_count or (len(self) > 1 and self.nbytes > self.max_bytes):
                dropped.append(self._entries.popitem(last=False))
        return executable


executables = ExecutableCache(max_count=64, max_bytes=256 << 20)
os.register_at_fork(after_in_child=executables.renew_lock)
