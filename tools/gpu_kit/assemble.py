"""Makes a folder that checks and times the GPU kernels on a host with no compiler on it."""

import argparse
import hashlib
import json
import shutil
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import meshattn
from devtool.build import build_commands
from devtool.bundle import needed_libraries
from devtool.environment import BUILD, CORES, ROOT, announce
from gpu_kit import cases, precompiled, torch_cases, tuning
from harness.commands import Commands, tuning_option
from meshattn import _ranks
from meshattn._shards import Options, Request, Shard, global_call

MOST_BYTES = 50_000_000
COMMANDS = Commands(BUILD / "bin")
# A kit times the defaults, whatever MESHATTN_TUNING says.
NO_TABLE = "--tuning="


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
    # Enough of the package for meshattn.torch, with no compiler.
    ours = kit / "python" / "meshattn"
    shutil.copytree(ROOT / "python" / "meshattn", ours, ignore=unneeded)
    (ours / "__init__.py").write_text("")
    shutil.copy(precompiled.__file__, ours / "_native.py")


def _torch_source(case: torch_cases.Case, target: str, wrt: tuple[str, ...]) -> bytes:
    """What meshattn.torch will ask the compiler for."""
    options, count = Options(list("qkv"), [], case.keywords).encode(), case.ranks or 1
    mesh, requests = None if case.ranks is None else (("cp", count),), []
    for rank in range(count):
        tokens = len(_ranks.indices(case.tokens, count, rank, case.order))
        shards = (Shard(case._replace(tokens=tokens).shape(name), "bfloat16") for name in "qkv")
        requests.append(Request(options, wrt, mesh, target, tuple(shards)))
    return global_call(requests).source()


def _compile_for_torch(folder: Path, target: str, quick: bool) -> None:
    calls = [(torch_cases.alone(True), target)]
    calls += [(case, "cpu") for case in torch_cases.sharded(True, torch_cases.EMULATED_RANKS)]
    if not quick:
        calls.append((torch_cases.alone(False), target))
        for ranks in torch_cases.RANK_COUNTS:
            calls += [(case, target) for case in torch_cases.sharded(False, ranks)]
    folder.mkdir()
    for case, its_target in calls:
        for wrt in (), ("q", "k", "v"):
            source = _torch_source(case, its_target, wrt)
            artifact = folder / precompiled.artifact_name(source, its_target)
            COMMANDS.compile(source.decode(), its_target, artifact, NO_TABLE)


def _list_variants(
    folder: Path, catalogue: cases.Catalogue, target: str
) -> dict[str, list[tuning.Variant]]:
    variants, source = {}, folder / "subject.mlir"
    for name, subject in tuning.subjects(catalogue).items():
        source.write_text(str(subject.check))
        listed = COMMANDS.tunings(source, target, NO_TABLE, *subject.check.compile_options)
        if own := [entry for entry in listed if entry["kernel"].startswith(subject.kind)]:
            variants[name] = [*own[: 2 if catalogue.quick else None], own[0] | {"tuning": None}]
    return variants


def _compile_programs(
    folder: Path, catalogue: cases.Catalogue, target: str
) -> dict[str, list[tuning.Variant]]:
    """Returns the variants that it compiled."""
    jobs = [(name, program, NO_TABLE) for name, program in catalogue.everything().items()]
    variants, subjects = _list_variants(folder, catalogue, target), tuning.subjects(catalogue)
    # Program by program, so that two threads seldom build the same kernel.
    for name, listed in variants.items():
        for label, program in subjects[name].programs.items():
            for number, variant in enumerate(listed):
                option = tuning_option(folder / f"{name}-{number}.json", variant)
                jobs.append((tuning.program_name(name, number, label), program, option))

    def compile_one(name: str, program: cases.Check | cases.Timed, option: str) -> None:
        artifact = folder / catalogue.artifact(name)
        artifact.parent.mkdir(parents=True, exist_ok=True)
        COMMANDS.compile(program, target, artifact, option)

    announce(f"compiling {len(jobs)} programs")
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(compile_one, *zip(*jobs, strict=True)))
    return variants


def assemble(kit: Path, target: str, quick: bool) -> int:
    """Fills an empty folder from a finished build, and returns its size in bytes."""
    _copy_runtime(kit)
    _copy_script(kit)
    variants = {}
    with tempfile.TemporaryDirectory(dir=kit) as folder:
        for size in ["small"] if quick else ["small", "full"]:
            catalogue = cases.Catalogue(size == "small", quick)
            variants[size] = _compile_programs(Path(folder), catalogue, target)
        _compile_for_torch(Path(folder, torch_cases.FOLDER), target, quick)
        with tarfile.open(kit / cases.ARCHIVE, "w:xz", preset=3) as archive:
            archive.add(Path(folder, "artifacts"), "artifacts")
    digest = hashlib.sha256((kit / cases.ARCHIVE).read_bytes()).hexdigest()
    manifest = {"version": meshattn.__version__, "target": target, "quick": quick, "sha256": digest}
    (kit / cases.MANIFEST).write_text(json.dumps(manifest | {"variants": variants}) + "\n")
    return sum(file.stat().st_size for file in kit.rglob("*"))


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=BUILD / "gpu-kit")
    parser.add_argument("--target", choices=["sm_80", "sm_90"], default="sm_90")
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
        size = assemble(kit, options.target, options.quick)
        if size > MOST_BYTES:
            announce(f"the kit would take {size:,} bytes, and its limit is {MOST_BYTES:,}")
            return 1
        shutil.rmtree(folder, ignore_errors=True)
        kit.rename(folder)
    announce(f"{folder} takes {size / 1e6:.1f} MB. Copy it to the GPU host, and there call ./run")
    return 0
