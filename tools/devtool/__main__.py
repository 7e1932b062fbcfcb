"""Installs a command's Python packages, then runs it."""

import importlib
import signal
import subprocess
import sys

from devtool import environment

# Each command's module, which has a `main(arguments) -> status`, and its dependency group. A
# module is imported only once the packages that it imports are there.
COMMANDS = {
    "build": ("devtool.build", "test"),
    "test": ("devtool.suites", "test"),
    "fuzz": ("devtool.fuzz", "demo"),
    "lint": ("devtool.lint", "lint"),
    "demo": ("devtool.demo", "demo"),
    "docs": ("devtool.reference", "demo"),
    "bench": ("bench.main", "bench"),
    "wheel": ("devtool.wheel", "wheel"),
    "gpu-kit": ("gpu_kit.assemble", "wheel"),
}


def main() -> int:
    command, *arguments = sys.argv[1:]
    module, group = COMMANDS[command]
    sys.argv[0] = f"tools/dev {command}"
    try:
        environment.prepare(group)
        status: int = importlib.import_module(module).main(arguments)
    except subprocess.SubprocessError as error:
        print(f"tools/dev: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


sys.exit(main())
