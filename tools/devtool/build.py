"""Configures and builds the C++ code."""

import argparse
import subprocess

from devtool.environment import BUILD, CORES, ROOT, announce


def build(*targets: str) -> None:
    """Builds `targets`, or everything."""
    if not (BUILD / "build.ninja").exists():
        announce(f"configuring {BUILD}")
        compilers = ["-DCMAKE_C_COMPILER=clang-22", "-DCMAKE_CXX_COMPILER=clang++-22"]
        subprocess.run(
            ["cmake", "-S", ROOT, "-B", BUILD, "-G", "Ninja", "--log-level=WARNING", *compilers],
            check=True,
        )
    subprocess.run(["ninja", "-C", BUILD, f"-j{CORES}", *targets], check=True)


def build_commands(*targets: str) -> None:
    """Builds what it takes to compile and run a program, and `targets`, but no tests."""
    build("meshattn-compile", "meshattn-run", "runtime/all", *targets)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help="Ninja targets (default: all)")
    build(*parser.parse_args(arguments).targets)
    return 0
