"""Where things are in the checkout, and keeping .venv in step with pyproject.toml."""

import importlib
import importlib.metadata
import os
import subprocess
import sys
import sysconfig
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).absolute().parents[2]
BUILD = Path(os.environ.get("MESHATTN_BUILD_DIR", ROOT / "build")).absolute()
# The build puts the package `meshattn` together here.
PACKAGE_PARENT = BUILD / "python"
EXAMPLE = ROOT / "examples" / "causal_gqa.mlir"
# Shared by all clones, and safe to delete.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "meshattn-dev"
CORES = len(os.sched_getaffinity(0))


def announce(message: str) -> None:
    print(f"tools/dev: {message}", flush=True)


def _pins(groups: dict[str, Any], name: str) -> Iterator[str]:
    for entry in groups[name]:
        if isinstance(entry, str):
            yield entry
        else:
            yield from _pins(groups, entry["include-group"])


def group_pins(group: str) -> list[str]:
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]
    return sorted(set(_pins(groups, group)))


def _is_installed(pin: str) -> bool:
    name, version = pin.split("==")
    try:
        # A local version, such as torch's "+cpu", satisfies the pin.
        return importlib.metadata.version(name).partition("+")[0] == version
    except importlib.metadata.PackageNotFoundError:
        return False


def prepare(group: str) -> None:
    """Installs what is missing of a dependency group, and makes `meshattn` importable."""
    pins = group_pins(group)
    if missing := [pin for pin in pins if not _is_installed(pin)]:
        announce(f"installing with pip into .venv, with what they need: {' '.join(missing)}")
        # pip gets every pin, so that it moves none of them to suit a new package.
        install = ["install", "--quiet", "--disable-pip-version-check", *pins]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        importlib.invalidate_caches()

    # The path is relative, so that the checkout can move.
    packages = Path(sysconfig.get_path("purelib"))
    link = packages / "meshattn-checkout.pth"
    line = os.path.relpath(PACKAGE_PARENT, packages) + "\n"
    if not link.exists() or link.read_text() != line:
        link.write_text(line)
