"""Checks the format, the layers and the faults of the C++ and the Python, and Python's types."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from devtool import layers, tidy
from devtool.environment import CACHE, ROOT, announce

SOURCE_FOLDERS = ("examples", "include", "lib", "python", "runtime", "test", "tools")


def _sources(*suffixes: str) -> list[Path]:
    files = (file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*"))
    return sorted(file for file in files if file.suffix in suffixes)


def _succeeds(*command: str | Path) -> bool:
    return subprocess.call(command, cwd=ROOT) == 0


def _clang_format(fix: bool) -> bool:
    mode = ["-i"] if fix else ["--dry-run", "--Werror"]
    return _succeeds("clang-format-22", *mode, *_sources(".c", ".cpp", ".cu", ".h"))


def _ruff(fix: bool) -> bool:
    ruff = [sys.executable, "-m", "ruff"]
    checked = _succeeds(*ruff, "check", *(["--fix"] if fix else []))
    return _succeeds(*ruff, "format", *([] if fix else ["--diff"])) and checked


def main(arguments: list[str]) -> int:
    linters: dict[str, Callable[[bool], bool]] = {
        "clang-format": _clang_format,
        "layers": lambda _: layers.check(ROOT),
        "ruff": _ruff,
        "mypy": lambda _: _succeeds(sys.executable, "-m", "mypy", "--cache-dir", CACHE / "mypy"),
        "clang-tidy": lambda _: tidy.check(_sources(".c", ".cpp"), CACHE / "clang-tidy"),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=linters, action="append", help="run only this linter")
    parser.add_argument("--fix", action="store_true", help="reformat, and apply ruff's fixes")
    options = parser.parse_args(arguments)

    names = options.only or list(linters)
    failed = []
    for name in names:
        announce(f"running {name}")
        if not linters[name](options.fix):
            failed.append(name)
    for name in failed:
        print(f"FAILED {name}")
    print(f"linters: {len(names) - len(failed)} passed, {len(failed)} failed")
    return 1 if failed else 0
