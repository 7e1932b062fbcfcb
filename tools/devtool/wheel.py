"""Builds the wheel, which runs on a machine with no LLVM."""

import argparse
import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from devtool.environment import CACHE, CORES, ROOT, announce, group_pins

VERSION = re.compile(r"3\.(\d+)")
OLDEST = 11


@contextlib.contextmanager
def _locked(name: str) -> Iterator[None]:
    """Makes processes that would write to one folder take turns."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _digest(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def interpreter(version: str) -> Path:
    """An interpreter of a version such as "3.12": this one, or else conda-forge's."""
    match = VERSION.fullmatch(version)
    if not match or int(match[1]) < OLDEST:
        raise SystemExit(f"tools/dev: '{version}' is not a Python version from 3.{OLDEST} on")
    if int(match[1]) == sys.version_info.minor:
        return Path(sys.executable)
    prefix = CACHE / f"python-{version}"
    finished = prefix / "finished"
    with _locked(prefix.name):
        if not finished.exists():
            if not shutil.which("micromamba"):
                raise SystemExit(
                    f"tools/dev: Python {version} comes from conda-forge, and there is no "
                    "micromamba here: install it, or give --python an interpreter's path"
                )
            announce(f"installing Python {version} from conda-forge into {prefix}")
            shutil.rmtree(prefix, ignore_errors=True)
            create = ["micromamba", "create", "--quiet", "--yes", "--prefix", str(prefix)]
            source = ["--override-channels", "--channel", "conda-forge"]
            subprocess.run([*create, *source, f"python={version}"], check=True)
            finished.touch()
    return prefix / "bin" / "python"


def _pip(python: Path, *arguments: str | Path) -> None:
    variables = {
        "CMAKE_BUILD_PARALLEL_LEVEL": str(CORES),
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
    }
    pip = [str(python), "-m", "pip", "--disable-pip-version-check"]
    subprocess.run([*pip, *arguments], env=os.environ | variables, check=True)


def _builder(python: str | None) -> Path:
    """`python` in an environment that has the packages of the wheel's build."""
    if python is None:
        return Path(sys.executable)
    found = interpreter(python) if VERSION.fullmatch(python) else shutil.which(python)
    if not found:
        raise SystemExit(f"tools/dev: '{python}' is neither a version, such as 3.12, nor a program")
    base = Path(found).absolute()
    if base == Path(sys.executable):
        return base
    environment = CACHE / f"wheel-builder-{_digest(base.resolve())}"
    builder = environment / "bin" / "python"
    with _locked(environment.name):
        if not (builder.exists() and builder.with_name("pip").exists()):
            subprocess.run([base, "-m", "venv", "--clear", environment], check=True)
        _pip(builder, "install", "--quiet", *group_pins("wheel"))
    return builder


def build_wheel(folder: Path, python: str | None = None) -> Path:
    """Returns the wheel's file. `python` is a version or an interpreter; by default, this one."""
    builder = _builder(python)
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(f"wheel-{_digest(ROOT)}"), tempfile.TemporaryDirectory(dir=folder) as fresh:
        # Without isolation the build's paths stay the same, so a second one is incremental.
        _pip(builder, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", fresh, ROOT)
        (wheel,) = Path(fresh).iterdir()
        return wheel.replace(folder / wheel.name)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "dist", help="default: dist")
    parser.add_argument(
        "--python", help="a version, such as 3.12, or an interpreter's path (default: .venv's)"
    )
    options = parser.parse_args(arguments)
    wheel = build_wheel(options.folder, options.python)
    announce(f"wrote {wheel}, {wheel.stat().st_size / 1e6:.1f} MB")
    return 0
