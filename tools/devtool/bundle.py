"""Makes a staged wheel self-contained: `python -m devtool.bundle PACKAGE LICENCES`.

Each library that the package's binaries need is copied into its `lib` under a name of our own. The
loader tells libraries apart by name alone, so a process that has another zlib or LLVM then keeps
it, and we keep ours.
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

# Every host has these, and they must match its own loader and drivers.
SYSTEM_LIBRARY = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+))\.so")


def needed_libraries(binary: Path) -> dict[str, Path]:
    """What `binary` loads, directly or not, besides the system's C and C++ libraries."""
    listing = subprocess.check_output(["ldd", binary], text=True)
    if missing := re.findall(r"(\S+) => not found", listing):
        raise SystemExit(f"{binary} needs {', '.join(missing)}, which the loader cannot find")
    found = re.findall(r"(\S+) => (/.*) \(0x", listing)
    return {name: Path(file) for name, file in found if not SYSTEM_LIBRARY.match(name)}


def _is_binary(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(4) == b"\x7fELF"


def _private_name(name: str) -> str:
    return name.replace(".so", "-meshattn.so", 1)


def _debian_notice(library: Path) -> Path | None:
    if not shutil.which("dpkg-query"):
        return None
    # dpkg knows a file under /lib or under /usr/lib, though they are one folder.
    path = str(library.resolve())
    query = ["dpkg-query", "--search", path, path.removeprefix("/usr")]
    owner = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    notice = Path("/usr/share/doc", owner.partition(":")[0], "copyright")
    return notice if owner and notice.exists() else None


def _copy_notices(files: dict[str, Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, file in files.items():
        if not (notice := _debian_notice(file)):
            print(f"no licence notice found for {file}: add it before you pass this wheel on")
            continue
        shutil.copy(notice, folder / f"{name}.txt")
        # Debian's notices point to one copy of each common licence.
        for text in re.findall(r"/usr/share/common-licenses/[\w.-]*\w", notice.read_text()):
            if Path(text).exists():
                shutil.copy(text, folder)


def _compiled_in() -> dict[str, Path]:
    """A header of each library that is in our binaries without being a file of its own."""
    headers = {
        "CLI11": "CLI/CLI.hpp",
        "FlatBuffers": "flatbuffers/flatbuffers.h",
        "LLD": "../lib/llvm-22/include/lld/Common/Driver.h",
        "LLVM": "llvm-22/llvm/IR/Module.h",
        "MLIR": "../lib/llvm-22/include/mlir/IR/Operation.h",
        "nlohmann-json": "nlohmann/json.hpp",
        "xxHash": "xxhash.h",
    }
    return {name: Path("/usr/include", header) for name, header in headers.items()}


def _copy_nanobind_notice(folder: Path) -> None:
    for file in importlib.metadata.files("nanobind") or []:
        if file.name == "LICENSE":
            with (folder / "nanobind.txt").open("a") as notices:
                notices.write(file.read_text())


def bundle(package: Path, licences: Path) -> None:
    lib = package / "lib"
    binaries = [file for file in package.rglob("*") if file.is_file() and _is_binary(file)]
    foreign = {
        name: file
        for binary in binaries
        for name, file in needed_libraries(binary).items()
        if not (lib / name).exists()
    }
    renames = [word for n in foreign for word in ("--replace-needed", n, _private_name(n))]
    copies = [Path(shutil.copy(file, lib / _private_name(n))) for n, file in foreign.items()]
    for binary in binaries + copies:
        path = Path("$ORIGIN", os.path.relpath(lib, binary.parent))
        soname = ["--set-soname", binary.name] if binary in copies else []
        subprocess.run(["patchelf", *renames, *soname, "--set-rpath", path, binary], check=True)
    _copy_notices(foreign | _compiled_in(), licences)
    _copy_nanobind_notice(licences)


if __name__ == "__main__":
    bundle(*map(Path, sys.argv[1:]))
