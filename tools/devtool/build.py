"""Configures and builds the C++ code."""

import argparse
import subprocess
from pathlib import Path

from devtool.environment import BUILD, CORES, ROOT, announce


def _build(folder: Path, options: list[str], targets: tuple[str, ...]) -> None:
    if not (folder / "build.ninja").exists():
        announce(f"configuring {folder}")
        options = ["-DCMAKE_C_COMPILER=clang-22", "-DCMAKE_CXX_COMPILER=clang++-22", *options]
        subprocess.run(
            ["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", "--log-level=WARNING", *options],
            check=True,
        )
    subprocess.run(["ninja", "-C", folder, f"-j{CORES}", *targets], check=True)


def build(*targets: str) -> None:
    """Builds `targets`, or everything."""
    _build(BUILD, [], targets)


def build_with_thread_sanitizer() -> Path:
    """Builds the runtime's and the emulator's GoogleTests, and returns their build folder."""
    folder = BUILD / "tsan"
    options = ["-DMESHATTN_THREAD_SANITIZER=ON", "-DMESHATTN_BUILD_COMPILER=OFF"]
    _build(folder, options, ("unit-tests",))
    return folder


def build_commands(*targets: str) -> None:
    """Builds what it takes to compile and run a program, and `targets`, but no tests."""
    build("meshattn-compile", "meshattn-run", "runtime/all", *targets)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help="Ninja targets (default: all)")
    build(*parser.parse_args(arguments).targets)
    return 0
