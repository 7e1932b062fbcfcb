"""Hopper's kernels say in upstream's ops everything but wgmma."""

import re

import pytest

from devtool.environment import BUILD
from harness.commands import Commands
from harness.contractions import BF16, FORMS, Products, shaped
from harness.program import Attention, Program

ATTENTION = Program([Attention(queries=1024, head_size=128, dtype="bf16", causal=True)], lse=False)


@pytest.mark.parametrize(
    ("kind", "program", "options"),
    [
        ("forward", ATTENTION, []),
        ("backward", ATTENTION, ["--grad"]),
        ("matmul", Products(shaped(FORMS[0], [(256, 256, 256)], BF16)), []),
    ],
    ids=["forward", "backward", "matmul"],
)
def test_only_wgmma_is_inline(kind, program, options, tmp_path):
    source = tmp_path / "program.mlir"
    source.write_text(str(program))
    text = Commands(BUILD / "bin").call(
        "meshattn-compile", source, "--target=sm_90", "--emit=llvm", *options
    )
    [kernel] = [each for each in text.split("llvm.func @") if each.startswith(f"{kind}_")]
    statements = re.findall(r'llvm\.inline_asm[^"]*"([^"]*)"', kernel)
    assert statements
    assert [each for each in statements if not each.startswith("wgmma.")] == []
