"""The examples as they stand: the right result, reached the intended way."""

import math
from dataclasses import replace

import numpy as np

from devtool.environment import EXAMPLE
from harness.program import CAUSAL_GQA, Attention

RANKS = range(4)
Q_SHARD, KV_SHARD = [1, 2048, 4, 64], [1, 2048, 1, 64]
Q_BYTES, KV_BYTES = 2 * math.prod(Q_SHARD), 2 * math.prod(KV_SHARD)


def test_causal_gqa(machine):
    inputs = CAUSAL_GQA.random_inputs(np.random.default_rng(0))
    run = machine.run(machine.compile(EXAMPLE), inputs, 1, trace=True)
    verdict = CAUSAL_GQA.oracle(inputs).out(run.results[0])
    assert verdict.holds, str(verdict)

    assert {event["pid"] for event in run.spans("kernel")} == set(RANKS)
    for rank in RANKS:
        events = [event for event in run.events if event.get("pid") == rank]

        def named(name, events=events):
            return [event["args"] for event in events if event["name"] == name]

        (shards,) = named("shards")
        assert shards["argument_shapes"] == [Q_SHARD, KV_SHARD, KV_SHARD]
        assert shards["result_shapes"] == [Q_SHARD]

        # Its share of the queries, against no more than the tokens of its own KV head.
        kernels = named("attn.partial_attention")
        assert kernels
        for kernel in kernels:
            assert kernel["buffer_bytes"][0] == Q_BYTES
            assert max(kernel["buffer_bytes"][1:3]) <= 2 * KV_BYTES

    assert max(run.bytes_sent().values()) == machine.plan(EXAMPLE.read_text())["bytes_sent"]
    collectives = run.spans("collective")
    assert {event["args"]["members"] for event in collectives} == {2}
    communicator = "nccl" if machine.is_gpu else "in-process"
    assert {event["args"]["communicator"] for event in collectives} == {communicator}

    if machine.target == "sm_80":
        assert run.executed("ldmatrix") > 0
        assert run.executed("cp.async.cg") > 0
        # An m16n8k16 product is 4,096 operations. Tensor cores did all the work, and only once.
        assert 1 <= run.executed("mma.sync") * 4096 / CAUSAL_GQA.flops < 1.1
    elif machine.target == "sm_90":
        assert run.executed("cp.async.bulk.tensor") > 0
        # A warp has 16 of a product's rows. Tiles of 192 queries straddle the shards' chunks.
        columns = sum(
            n * run.executed(f"wgmma.mma_async.sync.aligned.m64n{n}k16") for n in range(8, 257, 8)
        )
        assert 1 <= columns * 2 * 16 * 16 / CAUSAL_GQA.flops < 1.2


def test_packed_ring(machine):
    # Three documents and some padding in one row, and in the other two that outgrow the window.
    lengths = [[200, 1, 650, 150], [600, 401]]
    ids = [[0, 1, 2, -1], [5, 3]]
    segments = np.array([np.repeat(*row) for row in zip(ids, lengths, strict=True)], np.int32)
    positions = np.array([np.concatenate([np.arange(n) for n in row]) for row in lengths], np.int32)
    sizes = {"batch": 2, "queries": 1001, "heads": 8, "kv_heads": 2, "head_size": 128}
    op = Attention(**sizes, dtype="f16", causal=True, window=(255, 0), scale=0.125)
    tensors = op.random_inputs(np.random.default_rng(0))
    op = replace(op, positions=True, segments=True)
    inputs = op.padded_with([*tensors, positions, positions, segments, segments], np.nan)

    artifact = machine.compile(EXAMPLE.with_name("packed_ring.mlir"))
    run = machine.run(artifact, [*inputs[:3], positions, segments], 1, trace=True)
    verdict = op.oracle(inputs).out(run.results[0])
    assert verdict.holds, str(verdict)
    assert {event["name"] for event in run.spans("collective")} == {"spmd.permute"}
    assert {event["pid"] for event in run.spans("kernel")} == set(range(8))
