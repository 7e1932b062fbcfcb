"""In a kit this file is `meshattn._native`. Its compiler looks up what `assemble` has compiled."""

import hashlib
import os
from pathlib import Path

FOLDER_VARIABLE = "MESHATTN_KIT_ARTIFACTS"
RUNTIME = str(Path(__file__).resolve().parents[2] / "lib" / "libmeshattn_runtime.so")


class Error(Exception):
    pass


def artifact_name(source: bytes, target: str) -> str:
    return f"{target}-{hashlib.sha256(source).hexdigest()[:16]}.mattn"


class Compiler:
    def compile(
        self, source: bytes, name: str, target: str, *_: object
    ) -> tuple[tuple[bytes, str, str], list[object]]:
        file = Path(os.environ[FOLDER_VARIABLE], artifact_name(source, target))
        if not file.exists():
            raise Error(f"the kit has no {target} artifact for\n{source.decode()}")
        return (file.read_bytes(), "", ""), []
