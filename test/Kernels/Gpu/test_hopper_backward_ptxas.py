"""What NVIDIA's assembler makes of Hopper's backward kernel."""

import pytest

from harness import sass
from harness.functions import LEARNED_SCORE_FUNCTION, TERMS
from harness.program import Attention, Program


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def assemble_cleanly(lse=False, **options):
    program = Program([Attention(queries=1024, **options)], lse=lse)
    [module] = sass.compile_modules(program, "sm_90", "backward")
    assembly = sass.assemble_hopper_cleanly(module)
    assert "UTMAREDG" in assembly.names
    return assembly


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("dtype", [long("f16"), "bf16"])
def test_assembles_cleanly(dtype, head_size, causal):
    assemble_cleanly(dtype=dtype, head_size=head_size, causal=causal)


@pytest.mark.long
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("option", ["lse", "deterministic"])
def test_each_option_assembles_cleanly(option, head_size, causal):
    assemble_cleanly(dtype="bf16", head_size=head_size, causal=causal, **{option: True})


@pytest.mark.parametrize("head_size", [long(64), 128])
def test_blocks_that_share_a_group_assemble_cleanly(head_size):
    assemble_cleanly(dtype="bf16", head_size=head_size, causal=True, kv_heads=1)


@pytest.mark.long
@pytest.mark.parametrize("term", [term for term in TERMS if term != "sinks"])
@pytest.mark.parametrize("head_size", [64, 128])
def test_one_more_term_assembles_cleanly(head_size, term):
    assemble_cleanly(dtype="bf16", head_size=head_size, causal=True, **{term: TERMS[term]})


@pytest.mark.parametrize("lse", [long(False), True])
@pytest.mark.parametrize("head_size", [long(64), 128])
def test_the_gradients_of_tables_assemble_cleanly(head_size, lse):
    options = {"dtype": "bf16", "causal": True, "score_mod": LEARNED_SCORE_FUNCTION}
    assemble_cleanly(lse, head_size=head_size, **options)


@pytest.mark.long
@pytest.mark.parametrize("causal", [False, True])
def test_three_consumers_assemble_cleanly(causal):
    assemble_cleanly(dtype="bf16", head_size=192, value_size=128, causal=causal)
