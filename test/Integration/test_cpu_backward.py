"""Sizes that reach each part of the CPU's backward schedule, which the sweep's are too small to."""

from dataclasses import replace

import pytest

from harness.program import Attention, Program

# Neither is a whole number of vectors.
SIZES = {"head_size": 19, "value_size": 5}


def _backward_launches(run):
    return [span for span in run.spans("kernel") if span["name"] == "attn.partial_grad"]


@pytest.mark.parametrize("options", [(), ("--cpu=x86-64",)], ids=["host", "sse"])
def test_stripes_bands_and_tiles(cpu, options):
    ops = [
        # Several phases, with chunks of unequal lengths.
        Attention(queries=700, keys=1100, heads=2, kv_heads=1, causal=True, **SIZES),
        # More keys in a stripe than a task holds at once.
        Attention(queries=50, keys=1200, heads=1, causal=True, **SIZES),
        # More tiles than dK and dV take in before they are flushed, many of them hidden.
        Attention(queries=430, keys=70, heads=9, kv_heads=1, window=(20, 0), **SIZES),
        # Bands that come into view late, leave it early, or never do.
        Attention(queries=900, batch=2, heads=1, window=(90, 7), **SIZES),
    ]
    program = Program(ops, grad=True)
    cpu.check(program, artifact=cpu.compile(program, *options))


def test_rounded_gradients_are_written_whole(cpu):
    """Every buffer starts as NaN, so a row that no turn writes shows."""
    same = {"dtype": "bf16", "causal": True, "window": (200, 0), "kv_lengths": True, **SIZES}
    ops = [
        # Sums that pass through phases, some of which see nothing.
        Attention(queries=700, keys=1100, heads=2, kv_heads=1, **same),
        # Several parts of the keys, of which the first is hidden.
        Attention(queries=20, keys=1200, heads=1, **same),
        # More tiles than dK and dV take in at once, of queries that mostly see no key.
        Attention(queries=210, keys=70, heads=17, kv_heads=1, **same),
        # Short tasks, several to a block, and fewer in the last.
        Attention(queries=5, keys=7, batch=67, heads=3, **same),
    ]
    cpu.check(Program(ops, grad=True))


@pytest.mark.long
def test_gradients_with_no_pairs_are_zero(cpu):
    sizes = {"queries": "queries:64", "keys": "keys:64"}
    op = Attention(queries=3, keys=5, dtype="bf16", run_time=sizes, **SIZES)
    artifact = cpu.compile(Program([op], grad=True))
    for empty in sizes:
        cpu.check(Program([replace(op, **{empty: 0})], grad=True), None, artifact, any_kernel=True)


def test_bias_and_mask_move_as_vectors(cpu):
    terms = {"mask": "bqk", "batch": 2, "kv_lengths": True, "head_size": 40, "value_size": 8}
    ops = [Attention(queries=21, keys=77, bias=bias, **terms) for bias in ("bhqk", "hqk", "bhq")]
    cpu.check(Program(ops, grad=True))


def test_gradients_are_bit_equal_on_any_number_of_threads(cpu):
    op = Attention(queries=1100, heads=2, kv_heads=1, causal=True, alibi_slopes=True, **SIZES)
    program = Program([op], grad=True)
    artifact, inputs = cpu.compile(program), program.random_inputs()
    checked = cpu.check(program, inputs, artifact, trace=True)
    assert len(_backward_launches(checked)) > 1
    for threads in (1, 5):
        run = cpu.run(artifact, inputs, program.result_count, f"--threads={threads}")
        assert run.equals(checked)
