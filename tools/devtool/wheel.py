"""Builds the wheel, which runs on a machine with no LLVM."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from devtool.environment import CORES, ROOT


def build_wheel(folder: Path) -> None:
    # Without isolation the build's paths stay the same, so a second one is incremental.
    options = ["--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    variables = {
        "CMAKE_BUILD_PARALLEL_LEVEL": str(CORES),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", *options, "--wheel-dir", folder, ROOT],
        env=os.environ | variables,
        check=True,
    )


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "dist", help="default: dist")
    build_wheel(parser.parse_args(arguments).folder)
    return 0
