"""Runs every .mlir file under test/ with the built tools and LLVM's testing tools on the PATH."""

import os
import subprocess
from pathlib import Path

import lit.formats

source = Path(__file__).absolute().parent
build = Path(os.environ.get("MESHATTN_BUILD_DIR", source.parent / "build")).absolute()
llvm_tools = subprocess.check_output(["llvm-config-22", "--bindir"], text=True).strip()

config.name = "meshattn"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.excludes = ["Inputs"]
config.test_source_root = str(source)
config.test_exec_root = str(build / "lit")
config.environment["PATH"] = os.pathsep.join(
    [str(build / "bin"), llvm_tools, config.environment["PATH"]]
)
config.environment["MESHATTN_CACHE_DIR"] = str(build / "kernel-cache")
config.substitutions.append(("%examples", str(source.parent / "examples")))
config.substitutions.append(("%plugin", str(build / "lib" / "libmeshattn_plugin.so")))
