"""Keeps what a kernel computes apart from how a machine runs it."""

import re
from collections.abc import Iterator
from pathlib import Path

TARGETS = r"Target/|mlir/Dialect/(GPU|NVGPU|X86Vector|LLVMIR/NVVM)"
# What the files in each folder may not include.
FORBIDDEN = {
    "include/meshattn/Dialect": TARGETS,
    "include/meshattn/Kernels": TARGETS,
    "lib/Dialect": TARGETS,
    "lib/Kernels": TARGETS,
    "lib/Target": "(?<!meshattn/)Kernels/",
}


def breaches(root: Path) -> Iterator[str]:
    for folder, headers in FORBIDDEN.items():
        for file in sorted((root / folder).rglob("*")):
            if file.suffix not in (".cpp", ".h"):
                continue
            for number, line in enumerate(file.read_text().splitlines(), 1):
                if re.match(rf'\s*#\s*include ["<](\.\./)*(meshattn/)?({headers})', line):
                    yield f"{file.relative_to(root)}:{number}: {folder} may not have {line.strip()}"


def check(root: Path) -> bool:
    found = list(breaches(root))
    for breach in found:
        print(breach)
    return not found
