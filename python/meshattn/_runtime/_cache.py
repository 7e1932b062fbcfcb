"""The executables of recent calls. The compiler keeps their kernels, so a miss is cheap."""

import functools
from collections.abc import Hashable
from typing import Any

from meshattn._ir._call import Call
from meshattn._runtime._compiler import build_artifact, tuning_stamp
from meshattn._runtime._executable import Executable
from meshattn._runtime._recent import Recent


class ExecutableCache(Recent[Executable]):
    def get(self, call: Call, target: str, emulate: bool, strides: Any = ()) -> Executable:
        """`strides` pairs the names of the arguments that are not dense with theirs."""
        key = call, strides, target, emulate, tuning_stamp()
        if (executable := self.find(key)) is None:
            executable = Executable(
                build_artifact(call.source(dict(strides)), None, target), emulate
            )
            executable._on_resize = functools.partial(self._weigh_again, key)
            self.put(key, executable, executable.nbytes)
        return executable

    def _weigh_again(self, key: Hashable) -> None:
        if (executable := self.find(key)) is not None:
            self.put(key, executable, executable.nbytes)


executables = ExecutableCache(max_count=64, max_bytes=256 << 20)
