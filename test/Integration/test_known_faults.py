"""Inputs that have broken other implementations of distributed attention.

Every run is held to the reference. Where the right answer has a closed form, it is held to that
too, which does not depend on the reference.
"""

import numpy as np
import pytest

from harness.floats import EPSILON
from harness.program import ORDERS, Attention, Program, sharded


def by_token(op, tensor, values):
    """A tensor that holds one value, or one for each token."""
    column = np.asarray(values, np.float32).reshape(1, -1, 1, 1)
    return np.broadcast_to(column, op.shape(tensor)).copy()


def ramp(op):
    """With Q = 0 and V[j] = j, each output is the mean of the visible keys' positions."""
    _, k, v = op.random_inputs(np.random.default_rng(0))
    return [by_token(op, "q", 0), k, by_token(op, "v", range(v.shape[1]))]


def expect_rows(machine, program, make_inputs, expected_rows):
    run = machine.check(program, [tensor for op in program.ops for tensor in make_inputs(op)])
    for op, out in zip(program.ops, run.results[::2], strict=True):
        precision = max(EPSILON[op.dtype], 2e-6)
        np.testing.assert_allclose(out, by_token(op, "out", expected_rows), rtol=precision)


@pytest.mark.parametrize("devices", [1, 2])
def test_rows_that_see_no_key(machine, devices):
    ops = [
        Attention(queries=8, keys=4, causal=True, dtype=dtype, shardings=sharded(tokens="cp"))
        for dtype in machine.exact_types
    ]
    results = machine.check(Program(ops, {"cp": devices})).results
    for out, lse in zip(results[::2], results[1::2], strict=True):
        assert (out[:, :4] == 0).all()
        assert np.isneginf(lse[..., :4]).all()
        assert np.isfinite(lse[..., 4:]).all()


def test_tile_padding_does_not_leak(machine):
    lengths = [1, *(tile + offset for tile in (16, 32, 64, 128, 256, 512) for offset in (-1, 0, 1))]
    ops = [
        Attention(queries=3, keys=keys, dtype=dtype)
        for dtype in machine.exact_types
        for keys in lengths
    ]
    expect_rows(machine, Program(ops), lambda op: [*ramp(op)[:2], by_token(op, "v", 1)], 1)


def test_one_key_with_a_very_low_score(machine):
    op = Attention(queries=70, keys=1, dtype="f16")
    v = op.random_inputs(np.random.default_rng(0))[2]
    out, _ = machine.check(Program([op]), [by_token(op, "q", 4), by_token(op, "k", -4), v]).results
    np.testing.assert_array_equal(out, np.broadcast_to(v, out.shape))


def test_length_that_does_not_divide(machine):
    ops = [
        Attention(queries=26, causal=True, dtype=dtype, shardings=sharded(tokens="cp", order=order))
        for dtype in machine.exact_types
        for order in ORDERS
    ]
    expect_rows(machine, Program(ops, {"cp": 4}), ramp, np.arange(26) / 2)


def test_zigzag_with_empty_chunks(machine):
    zigzag = sharded(tokens="cp", order="zigzag")
    ops = [
        Attention(queries=tokens, head_size=4, causal=True, dtype=dtype, shardings=zigzag)
        for dtype in machine.exact_types
        for tokens in (2, 4, 6)
    ]
    machine.check(Program(ops, {"cp": 2}))


def test_shards_with_scores_far_apart(machine):
    ops = [
        Attention(queries=256, heads=1, dtype=dtype, shardings=sharded(tokens="cp"))
        for dtype in machine.exact_types
    ]
    for signs, mean in (([-1, 1], 191.5), ([1, -1], 63.5)):
        # Each score is 64 * 1 * 12.5 / 8 = 100, with its shard's sign.
        k = np.repeat(signs, 128) * 12.5

        def inputs(op, k=k):
            return [by_token(op, "q", 1), by_token(op, "k", k), ramp(op)[2]]

        expect_rows(machine, Program(ops, {"cp": 2}), inputs, mean)


def test_no_finite_stand_in_for_minus_infinity(machine):
    ops = [Attention(queries=70, causal=True, dtype=dtype) for dtype in machine.exact_types]

    def scores_of_minus_65536(op):
        return [by_token(op, "q", 64), by_token(op, "k", -128), ramp(op)[2]]

    expect_rows(machine, Program(ops), scores_of_minus_65536, np.arange(70) / 2)


def test_one_error_bound_for_every_device_count(machine):
    ops = [
        Attention(queries=512, heads=1, causal=True, dtype="bf16", shardings=sharded(tokens=axes))
        for axes in ("", "a", "a b", "a b c", "a b c d")
    ]
    inputs = ops[0].random_inputs(np.random.default_rng(0))
    machine.check(Program(ops, dict.fromkeys("abcd", 2)), inputs * len(ops))


def test_positions_are_global(machine):
    ops = [
        Attention(queries=4, keys=13, causal=True, dtype=dtype, shardings=sharded(tokens="cp"))
        for dtype in machine.exact_types
    ]
    expect_rows(machine, Program(ops, {"cp": 4}), ramp, [4.5, 5, 5.5, 6])


def test_heads_that_do_not_divide(machine):
    ops = [
        Attention(queries=20, dtype="f16", shardings=sharded(heads=axes), **sizes)
        for axes, sizes in [
            ("a", {"batch": 3, "heads": 4}),
            ("a", {"heads": 6, "kv_heads": 3}),
            ("a b", {"heads": 7}),
            ("a b", {"heads": 8, "kv_heads": 1}),
            ("b a", {"heads": 6, "kv_heads": 2}),
        ]
    ]
    machine.check(Program(ops, {"a": 2, "b": 2}))


@pytest.mark.parametrize("mesh", [{"dp": 2, "cp": 3}, {"cp": 3, "dp": 2}], ids=["dp-cp", "cp-dp"])
def test_groups_are_not_the_world(machine, mesh):
    shardings = sharded(batch="dp", tokens="cp")
    op = Attention(batch=2, queries=30, causal=True, dtype="f16", shardings=shardings)
    machine.check(Program([op], mesh))


def test_transposed_values(machine):
    program = Program([Attention(queries=20, dtype="f16")])
    artifact = machine.compile(program)
    q, k, v = program.random_inputs()
    dense = machine.check(program, [q, k, v], artifact)
    assert machine.run(artifact, [q, k, np.asfortranarray(v)], 2).equals(dense)


def test_batch_past_the_grid_limit(machine):
    op = Attention(batch=65536, queries=1, keys=2, heads=1, head_size=8, dtype="f16")
    machine.check(Program([op]))


def test_no_state_outlives_an_op(machine):
    shardings = sharded(tokens="cp")
    few, many = (Attention(queries=40, heads=h, dtype="f16", shardings=shardings) for h in (4, 12))
    inputs = Program([few, many]).random_inputs()
    together = machine.check(Program([few, many, few], {"cp": 2}), inputs + inputs[:3]).results
    alone = machine.check(Program([few], {"cp": 2}), inputs[:3]).results
    for result, first, last in zip(alone, together[:2], together[4:], strict=True):
        assert result.tobytes() == first.tobytes() == last.tobytes()
