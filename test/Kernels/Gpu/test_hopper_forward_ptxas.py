"""What NVIDIA's assembler makes of Hopper's forward kernel."""

import os
import re

import pytest

from harness import sass
from harness.functions import TERMS
from harness.program import Attention, Program, sharded


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def forward_modules(mesh=None, tuning=None, **keywords):
    program = Program([Attention(queries=1024, **keywords)], mesh)
    return sass.compile_modules(program, "sm_90", "forward", tuning)


def assemble_cleanly(module):
    assembly = sass.assemble_hopper_cleanly(module)
    assert "USETMAXREG" in assembly.names
    assert ("UTMASTG" in assembly.names) == ("_partial" not in module)
    return assembly


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("dtype", [long("f16"), "bf16"])
def test_assembles_cleanly(dtype, head_size, causal):
    [module] = forward_modules(head_size=head_size, dtype=dtype, causal=causal)
    assemble_cleanly(module)


@pytest.mark.long
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("head_size", "value_size"), [(192, 128), (192, 192), (256, 256)])
def test_large_heads_assemble_cleanly(head_size, value_size, causal):
    sizes = {"head_size": head_size, "value_size": value_size}
    [module] = forward_modules(dtype="f16", causal=causal, **sizes)
    assemble_cleanly(module)


@pytest.mark.parametrize("causal", [long(False), True])
@pytest.mark.parametrize("head_size", [long(64), 128])
def test_ring_steps_assemble_cleanly(head_size, causal):
    ring = {"strategy": "ring", "shardings": sharded(tokens="cp", order="zigzag")}
    modules = forward_modules({"cp": 4}, head_size=head_size, dtype="bf16", causal=causal, **ring)
    steps = {("_resumed" in module, "_partial" in module) for module in modules}
    assert steps == {(False, True), (True, True), (True, False)}
    for module in modules:
        assemble_cleanly(module)


@pytest.mark.long
@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("head_size", [64, 128])
def test_one_more_term_assembles_cleanly(head_size, term):
    [module] = forward_modules(
        head_size=head_size, dtype="bf16", causal=True, **{term: TERMS[term]}
    )
    assemble_cleanly(module)


@pytest.mark.parametrize("overlap", [long(0), 1])
def test_exponentials_run_under_the_product_with_v(overlap):
    """ptxas is free to move them behind the wait for that product."""
    tuning = {"keys": 128, "overlap": overlap}
    [module] = forward_modules(tuning=tuning, head_size=128, dtype="bf16")
    in_flight, hidden = False, 0
    for instruction in assemble_cleanly(module).shortest_loop("HGMMA"):
        if instruction.name == "HGMMA":
            in_flight = True
        elif re.search(r"WARPGROUP\.DEPBAR.* 0x0$", instruction.text):
            in_flight = False
        hidden += in_flight and instruction.opcode == "MUFU.EX2"
    # Of a thread's 64, ptxas holds back the last few, to have work for after the wait.
    assert hidden >= 60 if overlap else hidden == 0


@pytest.mark.parametrize(
    ("tuning", "keywords", "opcode"),
    [
        long({"cluster": 2}, {}, "MULTICAST"),
        long({"heads": 4}, {"causal": True}, "R2P"),
        long({"tanh_cap": 8}, {"causal": True, "softcap": 8}, "MUFU.TANH"),
        long({"threshold": 0, "bit_masks": 0}, {"causal": True}, "VOTE"),
    ],
    ids=str,
)
def test_each_variant_assembles_cleanly(tuning, keywords, opcode):
    [module] = forward_modules(tuning=tuning, head_size=128, dtype="bf16", **keywords)
    assert any(opcode in each.opcode for each in assemble_cleanly(module).instructions)


def test_dropout_compiles_in_seconds(monkeypatch):
    """One of LLVM's passes can spend half a minute on its hashes."""
    monkeypatch.setenv("MESHATTN_CACHE_DIR", "")
    before = os.times().children_user
    forward_modules(head_size=128, dtype="bf16", dropout=0.1)
    assert os.times().children_user - before < 8


def test_a_serialised_product_is_noticed():
    [module] = forward_modules(head_size=128, dtype="bf16", causal=True)
    assert sass.assemble(module.replace("wgmma.wait_group.sync.aligned 1;", "")).complaints
