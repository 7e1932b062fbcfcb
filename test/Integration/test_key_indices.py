"""Queries that list their keys."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from harness import sweep
from harness.functions import MASK_FUNCTION, SCORE_FUNCTION
from harness.program import ALL_STRATEGIES, ORDERS, Attention, Program, sharded

OP = Attention(
    batch=2, queries=21, keys=70, heads=4, kv_heads=2, head_size=16, key_indices=(19, False)
)

# From 32 queries on a device, such lists become a mask.
each_way = pytest.mark.parametrize("queries", [21, 67], ids=["as lists", "as a mask"])


def test_under_every_strategy(both_passes):
    # With four heads in a group, the backward pass is on tiles.
    op = replace(OP, heads=8, dtype="f16", causal=True, kv_lengths=True)
    ops = [
        replace(
            op,
            strategy=strategy,
            key_indices=(19, number % 2 == 1),
            segments=number > 3,
            shardings=sharded(tokens="cp", order=order),
        )
        for number, (strategy, order) in enumerate(zip(ALL_STRATEGIES, itertools.cycle(ORDERS)))
    ]
    both_passes.check(Program(ops, {"cp": 7}), any_kernel=True)


@pytest.mark.long
def test_as_a_mask_under_every_strategy(both_passes):
    op = replace(OP, batch=1, queries=99, heads=6, kv_heads=3, dtype="bf16", kv_lengths=True)
    ops = [
        replace(
            op,
            strategy=strategy,
            key_indices=(19, number % 3 != 1),
            causal=number % 2 == 0,
            shardings=sharded(tokens="a", heads="b", order=order),
        )
        for number, (strategy, order) in enumerate(zip(ALL_STRATEGIES, itertools.cycle(ORDERS)))
    ]
    both_passes.check(Program(ops, {"a": 3, "b": 2}), any_kernel=True)


def test_as_a_mask(both_passes):
    op = replace(OP, queries=35, key_indices=(19, True), shardings=sharded(heads="tp"))
    both_passes.check(Program([op], {"tp": 2}), any_kernel=True)


@pytest.mark.long
@pytest.mark.parametrize("sizes", [{"mask": "bqk"}, {"queries": 99}], ids=["as lists", "as a mask"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_with_every_term(both_passes, deterministic, sizes):
    terms = dict.fromkeys(("positions", "segments", "alibi_slopes", "sinks"), True)
    functions = {"score_mod": SCORE_FUNCTION, "mask_mod": MASK_FUNCTION}
    op = replace(OP, bias="hk", dropout=0.2, softcap=5.0, **sizes, **terms, **functions)
    op = replace(op, deterministic=deterministic, key_indices=(45, True))
    ops = [op, replace(op, strategy="ring", shardings=sharded(tokens="a", heads="b"))]
    both_passes.check(Program(ops, {"a": 3, "b": 2}), any_kernel=True)


@pytest.mark.long
@pytest.mark.parametrize("ways", ["FIXED", "DATA"])
@pytest.mark.parametrize("seed", range(sweep.SEEDS))
def test_random_programs(machine, seed, ways):
    program = sweep.listing_program(seed, getattr(sweep, f"{ways}_WAYS"))
    if seed % 3 == 2:
        program = sweep.at_run_time_sizes(program, seed)
    # The emulator is slow at a pair at a time.
    ops = program.ops[seed % 3 :: 3] if machine.is_gpu else program.ops
    machine.check(replace(program, ops=ops, grad=True), any_kernel=True)


@pytest.mark.long
def test_long_lists_of_latent_keys(both_passes):
    sizes = {"queries": 3, "keys": 3000, "heads": 16, "head_size": 576, "value_size": 512}
    op = Attention(kv_heads=1, dtype="bf16", key_indices=(600, False), **sizes)
    both_passes.check(Program([op]), any_kernel=True)


@pytest.mark.parametrize("scale", [0.25, 40.0], ids=["small scores", "large ones"])
def test_gradients_over_several_batches_of_lists(cpu, scale):
    sizes = {"queries": 31, "keys": 900, "heads": 10, "head_size": 128, "key_indices": (500, True)}
    op = replace(OP, scale=scale, sinks=True, positions=True, window=(800, 0), **sizes)
    cpu.check(Program([op], grad=True))


@pytest.mark.parametrize("heads", [4, 8])
def test_one_program_takes_any_sizes(cpu, heads):
    op = replace(OP, heads=heads, causal=True, run_time={"batch": "?", "queries": "?", "keys": "?"})
    artifact = cpu.compile(Program([op], grad=True))
    few = (1, 1, 1), (3, 17, 5), (1, 0, 9), (2, 4, 0), (1, 2, 900)
    for batch, queries, keys in *few, (2, 40, 33), (1, 32, 0), (1, 33, 400):
        sized = replace(op, batch=batch, queries=queries, keys=keys)
        cpu.check(Program([sized], grad=True), artifact=artifact)


@each_way
def test_an_entry_out_of_range_spoils_its_query_alone(machine, queries):
    op = replace(OP, queries=queries, strategy="split_kv", shardings=sharded(tokens="cp"))
    program = Program([op], {"cp": 2})
    artifact, inputs = machine.compile(program), program.random_inputs()
    clean = machine.check(program, inputs, artifact, any_kernel=True).results[0]
    places = ([0, 1, 1], [3, 0, 20])
    inputs[-1][(*places, 0, 7)] = -2, 70, 2**31 - 1
    clean[places] = np.nan
    np.testing.assert_array_equal(machine.run(artifact, inputs, 2).results[0], clean)
