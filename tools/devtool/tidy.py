"""clang-tidy, run only on the files whose inputs it has not already passed.

A file's key covers clang-tidy's version and configuration, the compile command, and the content
of everything that the build saw it include. No key holds the checkout's path, so clones share the
cache. Only clean results are stored.
"""

import functools
import hashlib
import json
import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from devtool.build import build
from devtool.environment import BUILD, CORES, ROOT, announce

CLANG_TIDY = "clang-tidy-22"
PLUGIN = Path(__file__).with_name("TidyScope.cpp")


@functools.cache
def _digest(file: str) -> bytes:
    return hashlib.sha256((BUILD / file).read_bytes()).digest()


def _inputs_by_object() -> dict[str, list[str]]:
    """Reads Ninja's log of what each object file was compiled from."""
    log = subprocess.check_output(["ninja", "-C", BUILD, "-t", "deps"], text=True)
    records = (record.splitlines() for record in log.strip().split("\n\n"))
    return {
        heading.partition(": #deps")[0]: [line.strip() for line in lines]
        for heading, *lines in records
    }


def _key(settings: bytes, command: str, inputs: list[str]) -> str:
    portable = command.replace(str(BUILD), "<build>").replace(str(ROOT), "<root>")
    # A precompiled header holds the checkout's path; its sources are among the inputs.
    digests = sorted({_digest(file) for file in inputs if not file.endswith((".pch", "_pch.hxx"))})
    return hashlib.sha256(b"".join([settings, portable.encode(), *digests])).hexdigest()


def _build_plugin(library: Path) -> None:
    """Builds the plugin and checks it, unless that has been done."""
    if library.exists():
        return
    headers = subprocess.check_output(["llvm-config-22", "--includedir"], text=True).strip()
    flags = ["-std=c++20", "-fno-exceptions", "-isystem", headers]
    draft = library.with_suffix(f".{os.getpid()}")
    subprocess.run(["clang++-22", *flags, "-shared", "-fPIC", PLUGIN, "-o", draft], check=True)
    subprocess.run([CLANG_TIDY, "--quiet", f"--load={draft}", PLUGIN, "--", *flags], check=True)
    draft.replace(library)


def _run(plugin: Path, source: Path, stamp: Path) -> bool:
    command = [CLANG_TIDY, "--quiet", f"--load={plugin}", "-p", str(BUILD), str(source)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        stamp.touch()
    else:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def check(sources: list[Path], cache: Path) -> bool:
    # The build makes the generated headers, the precompiled header and Ninja's log.
    build()
    cache.mkdir(parents=True, exist_ok=True)
    settings = subprocess.check_output([CLANG_TIDY, "--version"])
    settings += (ROOT / ".clang-tidy").read_bytes() + PLUGIN.read_bytes()
    plugin = cache / f"{hashlib.sha256(settings).hexdigest()}.so"
    _build_plugin(plugin)
    sources = [source for source in sources if source != PLUGIN]
    database = json.loads((BUILD / "compile_commands.json").read_text())
    commands = {Path(entry["file"]): entry["command"] for entry in database}
    inputs = _inputs_by_object()

    unbuilt = [source for source in sources if source not in commands]
    for source in unbuilt:
        print(f"{source}: no target builds this file, so clang-tidy cannot check it")

    stamps = {}
    for source in set(sources) - set(unbuilt):
        words = shlex.split(commands[source])
        stamp = cache / _key(settings, commands[source], inputs[words[words.index("-o") + 1]])
        if not stamp.exists():
            stamps[source] = stamp
    announce(f"clang-tidy has {len(stamps)} of {len(sources)} files to check")
    with ThreadPoolExecutor(CORES) as pool:
        results = list(pool.map(functools.partial(_run, plugin), stamps, stamps.values()))
    return all(results) and not unbuilt
