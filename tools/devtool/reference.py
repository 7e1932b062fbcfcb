"""Writes docs/reference from the pages that TableGen generates, and docs/support.md."""

import argparse
import re
import textwrap
from pathlib import Path

from devtool.build import build
from devtool.environment import BUILD, ROOT
from harness.sweep import support_page

NOTICE = "<!-- Generated from TableGen by `tools/dev docs`; edit the .td files instead. -->\n\n"
PASSES = [
    "Compiler",
    "Dialect/Spmd/Transforms",
    "Dialect/Attn/Transforms",
    "Loops",
    "Autodiff",
    "Planner",
    "Conversion",
    "Dialect/Exec/Transforms",
    "Dialect/Tile/Transforms",
    "Target",
]


def tested_examples() -> dict[str, str]:
    """Each op's first use in the tests that parse and verify the kernels' dialects."""
    files = ("Kernel/ops", "Tile/ops", "Tile/grid-ops")
    text = "".join((ROOT / f"test/Dialect/{name}.mlir").read_text() for name in files)
    statement = r"^(?=(( *)(?:%\S+ = )?((?:kernel|tile)\.\w+).*\n(?:\2[ ^}].*\n)*))"
    found = re.findall(statement, re.sub(r"(?m)^ *//.*\n", "", text), flags=re.M)
    return {name: textwrap.dedent(example) for example, _, name in reversed(found)}


def add_examples(page: str) -> str:
    for name, example in tested_examples().items():
        section = re.search(rf"^### `{name}`.*?(?=^#)", page, flags=re.M | re.S)
        if section:
            page = f"{page[: section.end()]}```mlir\n{example}```\n\n{page[section.end() :]}"
    return page


def tidy(page: str) -> str:
    """Drops what matters only to someone reading the C++ classes."""
    page = re.sub(r"^(<!--.*-->|\[TOC\]|(Traits|Interfaces|Effects): .*)$", "", page, flags=re.M)
    page = re.sub(r" \(::meshattn::.*\)$", "", page, flags=re.M)
    page = re.sub(r"^<tr><td><code>sym_name</code>.*\n", "", page, flags=re.M)
    page = re.sub(r"^#### Attributes:\s*<table>\n.*\n</table>", "", page, flags=re.M)
    page = re.sub(r"^## Enums$.*", "", page, flags=re.M | re.S)
    return re.sub(r"\n{3,}", "\n\n", page).strip() + "\n"


def pages() -> dict[Path, str]:
    generated = BUILD / "include" / "meshattn"
    texts = {path.stem.lower(): path.read_text() for path in generated.glob("Dialect/*/IR/*.md")}
    passes = "".join((generated / folder / "Passes.md").read_text() for folder in PASSES)
    texts["passes"] = "# Passes\n\n" + passes.replace("### `-", "## `--")
    folder = ROOT / "docs" / "reference"
    tidied = {
        folder / f"{name}.md": NOTICE + tidy(add_examples(text)) for name, text in texts.items()
    }
    return tidied | {ROOT / "docs" / "support.md": support_page()}


def main(arguments: list[str]) -> int:
    argparse.ArgumentParser(description=__doc__).parse_args(arguments)
    build("MeshAttnTableGen")
    for path, text in pages().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    return 0
