"""Makes a folder that checks and times the GPU kernels on a host with no compiler on it."""

import argparse
import json
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import meshattn
from devtool.build import build_commands
from devtool.bundle import needed_libraries
from devtool.environment import BUILD, CORES, ROOT, announce
from gpu_kit import cases
from harness.commands import Commands

MOST_BYTES = 50_000_000


def _copy_runtime(kit: Path) -> None:
    runner, emulator = BUILD / "bin" / "meshattn-run", BUILD / "lib" / "libmeshattn_emulator.so"
    for folder in ("bin", "lib"):
        (kit / folder).mkdir()
    shutil.copy(runner, kit / "bin")
    libraries = needed_libraries(runner) | needed_libraries(emulator) | {emulator.name: emulator}
    for name, file in libraries.items():
        shutil.copy(file, kit / "lib" / name)


def _copy_script(kit: Path) -> None:
    shutil.copy(ROOT / "tools" / "gpu_kit" / "run", kit)
    unneeded = shutil.ignore_patterns("__pycache__", "assemble.py", "run")
    for package in ("gpu_kit", "harness"):
        shutil.copytree(ROOT / "tools" / package, kit / "python" / package, ignore=unneeded)


def _compile_programs(kit: Path, quick: bool) -> None:
    catalogues = [cases.Catalogue(small, quick) for small in ([True] if quick else [True, False])]
    programs = {
        kit / catalogue.artifact(name): program
        for catalogue in catalogues
        for name, program in catalogue.everything().items()
    }

    def compile_one(artifact: Path) -> None:
        artifact.parent.mkdir(parents=True, exist_ok=True)
        Commands(BUILD / "bin").compile(programs[artifact], cases.TARGET, artifact)

    announce(f"compiling {len(programs)} programs")
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(compile_one, programs))


def assemble(kit: Path, quick: bool) -> int:
    """Fills an empty folder from a finished build, and returns its size in bytes."""
    _copy_runtime(kit)
    _copy_script(kit)
    _compile_programs(kit, quick)
    manifest = {"version": meshattn.__version__, "target": cases.TARGET, "quick": quick}
    (kit / cases.MANIFEST).write_text(json.dumps(manifest) + "\n")
    return sum(file.stat().st_size for file in kit.rglob("*"))


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=BUILD / "gpu-kit")
    parser.add_argument("--quick", action="store_true", help="a few programs, for --emulate only")
    options = parser.parse_args(arguments)
    folder = options.folder.resolve()
    is_empty = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not is_empty and not (folder / cases.MANIFEST).exists():
        parser.error(f"{folder} exists and is not a kit, so it will not be replaced")

    build_commands()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
        kit = Path(staging, "kit")
        kit.mkdir()
        size = assemble(kit, options.quick)
        if size > MOST_BYTES:
            announce(f"the kit would take {size:,} bytes, and its limit is {MOST_BYTES:,}")
            return 1
        shutil.rmtree(folder, ignore_errors=True)
        kit.rename(folder)
    announce(f"{folder} takes {size / 1e6:.1f} MB. Copy it to the GPU host, and there call ./run")
    return 0
