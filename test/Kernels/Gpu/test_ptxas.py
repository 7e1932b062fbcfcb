"""What NVIDIA's assembler makes of the forward, backward and append kernels."""

import re
from dataclasses import replace

import pytest

from harness import sass
from harness.caches import Step, Steps
from harness.functions import LEARNED_SCORE_FUNCTION, TERMS
from harness.program import Attention, Program, sharded


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def without_lse(op):
    """A program whose gradient has no cotangent for the log-sum-exp, as most have none."""
    arguments = ", ".join(f"%{name}0: {op.type(name)}" for name in op.inputs)
    out = op.type("out")
    return f"func.func @main({arguments}) -> {out} {{ {op.text(0)} return %out0 : {out} }}"


def assemble_without_spills(
    op, mesh=None, architectures=("sm_80", "sm_90"), kind="forward", lse=True
):
    """Returns the names of the op's kernels of one kind."""
    modules = sass.compile_modules(Program([op], mesh) if lse else without_lse(op), "sm_80", kind)
    assert modules
    for module in modules:
        assert ("mma.sync" in module) == (op.dtype != "f32")
        for architecture in architectures:
            assembly = sass.assemble(module, architecture)
            assert not assembly.spills, assembly.report
    return re.findall(r"\.entry (\w+)", "".join(modules))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
def test_forward_does_not_spill(dtype, head_size, causal):
    op = Attention(queries=1024, head_size=head_size, dtype=dtype, causal=causal)
    assemble_without_spills(op)


@pytest.mark.parametrize("head_size", [long(64), 128])
def test_untagged_kernels_do_not_spill(head_size):
    op = Attention(queries=1, head_size=head_size, dtype="bf16", causal=True)
    op = replace(op, run_time={"queries": "queries:64", "keys": "keys:64"})
    assert "untagged" in assemble_without_spills(op)[0]
    [decode] = sass.compile_modules(Program([op]), "sm_80", "decode")
    assert not sass.assemble(decode, "sm_80").spills
    [tuned] = (m for m in sass.compile_modules(Program([op]), "sm_90", "forward") if "wgmma" in m)
    sass.assemble_hopper_cleanly(tuned)


@pytest.mark.parametrize("causal", [long(False), True])
@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("dtype", [long("f16"), "bf16", long("f32")])
def test_ring_steps_do_not_spill(dtype, head_size, causal):
    ring = {"strategy": "ring", "shardings": sharded(tokens="cp", order="zigzag")}
    op = Attention(queries=1024, head_size=head_size, dtype=dtype, causal=causal, **ring)
    names = assemble_without_spills(op, {"cp": 4})
    steps = {("_resumed" in name, "_partial" in name) for name in names}
    assert steps == {(False, True), (True, True), (True, False)}


@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("head_size", [long(64), 128])
def test_one_more_term_does_not_spill(head_size, term):
    op = Attention(
        queries=1024, head_size=head_size, dtype="bf16", causal=True, **{term: TERMS[term]}
    )
    assemble_without_spills(op, architectures=["sm_80"])


@pytest.mark.parametrize(
    ("causal", "deterministic", "lse"),
    [
        (True, False, False),
        long(False, False, False),
        long(True, False, True),
        long(True, True, False),
    ],
)
@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("dtype", [long("f16"), "bf16", "f32"])
def test_backward_does_not_spill(dtype, head_size, causal, deterministic, lse):
    options = {"dtype": dtype, "causal": causal, "deterministic": deterministic}
    op = Attention(queries=1024, head_size=head_size, **options)
    assemble_without_spills(op, kind="backward", lse=lse)


@pytest.mark.parametrize(
    "term", [term if term == "dropout" else long(term) for term in TERMS if term != "sinks"]
)
@pytest.mark.parametrize("head_size", [64, 128])
def test_backward_with_one_more_term_does_not_spill(head_size, term):
    op = Attention(
        queries=1024, head_size=head_size, dtype="bf16", causal=True, **{term: TERMS[term]}
    )
    assemble_without_spills(op, architectures=["sm_80"], kind="backward", lse=False)


@pytest.mark.parametrize("kind", ["advance", "append"])
def test_appends_do_not_spill(kind):
    op = Attention(queries=1, keys=64, dtype="bf16", kv_lengths=True)
    program = Steps([Step(op, quantized=True, page_slots=16, has_counts=True)])
    (module,) = sass.compile_modules(program, "sm_80", kind)
    assembly = sass.assemble(module, "sm_80")
    assert not assembly.spills, assembly.report


@pytest.mark.parametrize("kind", ["forward", "backward"])
@pytest.mark.parametrize("causal", [long(False), True])
@pytest.mark.parametrize("head_size", [long(512), 576])
@pytest.mark.parametrize("dtype", [long("f16"), "bf16", long("f32")])
def test_wide_heads_do_not_spill(dtype, head_size, causal, kind):
    op = Attention(queries=1024, head_size=head_size, value_size=512, dtype=dtype, causal=causal)
    assemble_without_spills(op, kind=kind)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["forward", "backward"])
@pytest.mark.parametrize("head_size", [512, 576])
def test_wide_heads_do_not_spill_in_a_deterministic_ring(head_size, kind):
    ring = {"strategy": "ring", "shardings": sharded(tokens="cp", order="zigzag")}
    op = Attention(queries=1024, head_size=head_size, value_size=512, dtype="bf16", **ring)
    assemble_without_spills(replace(op, causal=True, deterministic=True), {"cp": 4}, kind=kind)


@pytest.mark.parametrize("lse", [long(False), True])
@pytest.mark.parametrize("head_size", [long(64), long(128), long(512), 576])
def test_the_gradients_of_tables_do_not_spill(head_size, lse):
    sizes = {"queries": 1024, "head_size": head_size, "value_size": min(head_size, 512)}
    op = Attention(dtype="bf16", causal=True, score_mod=LEARNED_SCORE_FUNCTION, **sizes)
    # Hopper runs this kernel only for the sizes that are too wide for its own.
    architectures = ["sm_80", "sm_90"] if head_size > 256 else ["sm_80"]
    assemble_without_spills(op, architectures=architectures, kind="backward", lse=lse)
