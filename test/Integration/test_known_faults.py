"""Inputs that have broken other implementations of distributed attention.

Every run is held to the reference. Where the right answer has a closed form, it is held to that
too, which does not depend on the reference. `both_passes` runs a case again with its gradients.
"""

import numpy as np
import pytest

from harness.floats import EPSILON
from harness.functions import MASK_FUNCTION, SCORE_FUNCTION
from harness.program import ORDERS, STRATEGIES, Attention, Program, sharded


def by_token(op, tensor, values):
    """A tensor that holds one value, or one for each token."""
    column = np.asarray(values, np.float32).reshape(1, -1, 1, 1)
    return np.broadcast_to(column, op.shape(tensor)).copy()


def ramp(op):
    """With Q = 0 and V[j] = j, each output is the mean of the visible keys' positions."""
    _, k, v, *_ = op.random_inputs(np.random.default_rng(0))
    return [by_token(op, "q", 0), k, by_token(op, "v", range(v.shape[1]))]


def every_way(machine, strategies=STRATEGIES, orders=ORDERS, **sizes):
    """An op in each exact type, strategy and order, with its tokens split over "cp"."""
    return [
        Attention(dtype=dtype, strategy=way, shardings=sharded(tokens="cp", order=order), **sizes)
        for dtype, way, order in machine.ways(strategies, orders)
    ]


def decoding(machine, orders=ORDERS, **sizes):
    """One query on every device, and a cache that is split over "cp"."""
    ops = every_way(machine, (*STRATEGIES, "auto"), orders, queries=1, kv_lengths=True, **sizes)
    for op in ops:
        op.shardings.update({name: sharded()[name] for name in ("q", "out", "lse")})
    return ops


def expect_rows(machine, program, make_inputs, expected_rows):
    """`expected_rows` may be a function of the op."""
    run = machine.check(program, [tensor for op in program.ops for tensor in make_inputs(op)])
    for op, out in zip(program.ops, run.results[::2], strict=True):
        precision = max(EPSILON[op.dtype], 2e-6)
        rows = expected_rows(op) if callable(expected_rows) else expected_rows
        np.testing.assert_allclose(out, by_token(op, "out", rows), rtol=precision, err_msg=str(op))


@pytest.mark.parametrize("devices", [1, 2])
def test_rows_that_see_no_key(both_passes, devices):
    ops = every_way(both_passes, queries=8, keys=4, causal=True)
    results = both_passes.check(Program(ops, {"cp": devices})).results
    for out, lse in zip(results[::2], results[1::2], strict=True):
        assert (out[:, :4] == 0).all()
        assert np.isneginf(lse[..., :4]).all()
        assert np.isfinite(lse[..., 4:]).all()


def test_devices_that_hold_no_key(both_passes):
    program = Program(decoding(both_passes, batch=3, keys=64, causal=True), {"cp": 8})
    # Values of f16 are values of f32 too.
    q, k, v = Attention(batch=3, queries=1, keys=64, dtype="f16").random_inputs(
        np.random.default_rng(0)
    )
    inputs = [q, k, v, np.array([1, 3, 0], np.int32)]
    for out in both_passes.check(program, inputs * len(program.ops)).results[::2]:
        np.testing.assert_allclose(out[0, 0], v[0, 0], rtol=2e-6)
        assert (out[2] == 0).all()


@pytest.mark.parametrize("devices", [1, 4])
def test_unused_cache_slots_do_not_leak(machine, devices):
    program = Program(decoding(machine, batch=3, keys=128, causal=True), {"cp": devices})
    artifact = machine.compile(program)
    q, k, v = Attention(batch=3, queries=1, keys=128, dtype="f16").random_inputs(
        np.random.default_rng(0)
    )
    inputs = [q, k, v, np.array([1, 33, 127], np.int32)]
    zeros, nans, infinities = (
        machine.check(program, program.ops[0].padded_with(inputs, x) * len(program.ops), artifact)
        for x in (0, np.nan, np.inf)
    )
    assert nans.equals(zeros)
    assert infinities.equals(zeros)


def test_tile_padding_does_not_leak(both_passes):
    lengths = [1, *(tile + offset for tile in (16, 32, 64, 128, 256, 512) for offset in (-1, 0, 1))]
    ops = [
        Attention(queries=3, keys=keys, dtype=dtype)
        for dtype in both_passes.exact_types
        for keys in lengths
    ]
    expect_rows(both_passes, Program(ops), lambda op: [*ramp(op)[:2], by_token(op, "v", 1)], 1)


def test_one_key_with_a_very_low_score(machine):
    op = Attention(queries=70, keys=1, dtype="f16")
    v = op.random_inputs(np.random.default_rng(0))[2]
    out, _ = machine.check(Program([op]), [by_token(op, "q", 4), by_token(op, "k", -4), v]).results
    np.testing.assert_array_equal(out, np.broadcast_to(v, out.shape))


def test_length_that_does_not_divide(both_passes):
    ops = every_way(both_passes, (*STRATEGIES, "auto"), queries=26, causal=True)
    expect_rows(both_passes, Program(ops, {"cp": 4}), ramp, np.arange(26) / 2)


def test_zigzag_with_empty_chunks(both_passes):
    ops = [
        op
        for tokens in (2, 4, 6)
        for op in every_way(
            both_passes, orders=["zigzag"], queries=tokens, head_size=4, causal=True
        )
    ]
    both_passes.check(Program(ops, {"cp": 2}))


def test_shards_with_scores_far_apart(both_passes):
    ops = every_way(both_passes, ["ring", "split_kv", "all_gather"], ["contiguous"], queries=256)
    for signs, mean in (([-1, 1], 191.5), ([1, -1], 63.5)):
        # Each score is 64 * 1 * 12.5 / 8 = 100, with its shard's sign.
        k = np.repeat(signs, 128) * 12.5

        def inputs(op, k=k):
            return [by_token(op, "q", 1), by_token(op, "k", k), ramp(op)[2]]

        expect_rows(both_passes, Program(ops, {"cp": 2}), inputs, mean)


def test_no_finite_stand_in_for_minus_infinity(machine):
    ops = [Attention(queries=70, causal=True, dtype=dtype) for dtype in machine.exact_types]
    ops += every_way(machine, ["ring", "split_kv"], queries=70, causal=True)

    def scores_of_minus_65536(op):
        return [by_token(op, "q", 64), by_token(op, "k", -128), ramp(op)[2]]

    expect_rows(machine, Program(ops, {"cp": 3}), scores_of_minus_65536, np.arange(70) / 2)


def test_partials_merge_in_the_right_base(both_passes):
    def inputs(op):
        # Random inputs for `op` itself would hold NaN past a length of their own.
        q, k, _ = ramp(Attention(queries=1, keys=192, dtype=op.dtype))
        return [q, k, by_token(op, "v", np.repeat([0, 1], 96)), np.array([128], np.int32)]

    expect_rows(both_passes, Program(decoding(both_passes, keys=192), {"cp": 2}), inputs, 0.25)


@pytest.mark.parametrize("devices", [1, 2, 4, 8, 16])
def test_one_error_bound_for_every_device_count(both_passes, devices):
    sizes = {"queries": 512, "heads": 1, "causal": True, "dtype": "bf16"}
    ops = [
        Attention(strategy=strategy, shardings=sharded(tokens="cp", order=order), **sizes)
        for strategy, order in [("ring", "contiguous"), ("ring", "zigzag"), ("split_kv", "striped")]
    ]
    # The same inputs, and so the same bound, for every count.
    inputs = ops[0].random_inputs(np.random.default_rng(0))
    both_passes.check(Program(ops, {"cp": devices}), inputs * len(ops))


def test_positions_are_global(both_passes):
    ops = every_way(both_passes, queries=4, keys=13, causal=True)
    expect_rows(both_passes, Program(ops, {"cp": 4}), ramp, [4.5, 5, 5.5, 6])


@pytest.mark.parametrize(
    "feature",
    [{"alibi_slopes": True}, {"score_mod": SCORE_FUNCTION, "mask_mod": MASK_FUNCTION}],
    ids=["alibi", "functions"],
)
def test_scores_see_the_global_batch_head_and_position(both_passes, feature):
    sizes = {"batch": 2, "queries": 21, "heads": 4, "dtype": "f16", **feature}
    ops = [
        Attention(strategy=way, shardings=sharded(tokens="cp", order=order, **other), **sizes)
        for dtype, way, order in both_passes.ways(STRATEGIES, ORDERS)
        if dtype == both_passes.exact_types[-1]
        for other in ({"batch": "x"}, {"heads": "x"})
    ]
    both_passes.check(Program(ops, {"x": 2, "cp": 2}))


def test_a_sink_counts_once(both_passes):
    def inputs(op):
        return [*ramp(op)[:2], by_token(op, "v", 1), np.zeros(op.heads, np.float32)]

    ops = every_way(both_passes, queries=7, sinks=True)
    expect_rows(both_passes, Program(ops, {"cp": 4}), inputs, 7 / 8)


def test_window_across_shards(both_passes):
    ops = [
        op
        for keys in (1, 8, 9, 40)
        for op in every_way(
            both_passes, ["ring", "hybrid"], queries=32, causal=True, window=(keys - 1, 0)
        )
    ]
    rows = np.arange(32)

    def means(op):
        return (np.maximum(0, rows - op.window[0]) + rows) / 2

    expect_rows(both_passes, Program(ops, {"cp": 4}), ramp, means)


@pytest.mark.parametrize(
    ("strategy", "dimension"), [("auto", "heads"), ("ulysses", "tokens"), ("hybrid", "tokens")]
)
def test_heads_that_do_not_divide(both_passes, strategy, dimension):
    ops = [
        Attention(
            queries=20,
            dtype="f16",
            strategy=strategy,
            shardings=sharded(**{dimension: axes}),
            **sizes,
        )
        for axes, sizes in [
            ("a", {"batch": 3, "heads": 4}),
            ("a", {"heads": 6, "kv_heads": 3}),
            ("a b", {"heads": 7}),
            ("a b", {"heads": 8, "kv_heads": 1}),
            ("b a", {"heads": 6, "kv_heads": 2}),
        ]
    ]
    both_passes.check(Program(ops, {"a": 2, "b": 2}))


@pytest.mark.parametrize("mesh", [{"dp": 2, "cp": 3}, {"cp": 3, "dp": 2}], ids=["dp-cp", "cp-dp"])
def test_groups_are_not_the_world(both_passes, mesh):
    shardings = sharded(batch="dp", tokens="cp")
    ops = [
        Attention(batch=2, queries=30, causal=True, dtype="f16", strategy=way, shardings=shardings)
        for way in STRATEGIES
    ]
    both_passes.check(Program(ops, mesh))


def test_transposed_values(machine):
    program = Program([Attention(queries=20, dtype="f16")])
    artifact = machine.compile(program)
    q, k, v = program.random_inputs()
    dense = machine.check(program, [q, k, v], artifact)
    assert machine.run(artifact, [q, k, np.asfortranarray(v)], 2).equals(dense)


@pytest.mark.parametrize("grad", [False, pytest.param(True, marks=pytest.mark.long)])
def test_batch_past_the_grid_limit(machine, grad):
    op = Attention(batch=65536, queries=1, keys=2, heads=1, head_size=8, dtype="f16")
    machine.check(Program([op], grad=grad))


def test_no_state_outlives_an_op(both_passes):
    shardings = sharded(tokens="cp")
    few, many = (Attention(queries=40, heads=h, dtype="f16", shardings=shardings) for h in (4, 12))
    inputs = Program([few, many]).random_inputs()
    together = both_passes.check(Program([few, many, few], {"cp": 2}), inputs + inputs[:3]).results
    alone = both_passes.check(Program([few], {"cp": 2}), inputs[:3]).results
    for result, first, last in zip(alone, together[:2], together[4:], strict=True):
        assert result.tobytes() == first.tobytes() == last.tobytes()
