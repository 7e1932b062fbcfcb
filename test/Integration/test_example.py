"""examples/causal_gqa.mlir as it stands: the right result, reached the intended way."""

import math

import numpy as np

from devtool.environment import EXAMPLE
from harness.program import CAUSAL_GQA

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

        # A rank sends its K and V to its one peer along "cp", and nothing else moves.
        gathers = named("spmd.all_gather")
        assert sum(gather.get("bytes_sent", 0) for gather in gathers) == 2 * KV_BYTES
        (kernel,) = named("attn.partial_attention")
        # Its own queries and outputs, against all the tokens of its own KV head.
        assert kernel["buffer_bytes"][:3] == [Q_BYTES, 2 * KV_BYTES, 2 * KV_BYTES]
        assert max(kernel["buffer_bytes"]) == Q_BYTES

    collectives = run.spans("collective")
    assert {event["name"] for event in collectives} == {"spmd.all_gather"}
    communicator = "nccl" if machine.is_gpu else "in-process"
    assert {event["args"]["communicator"] for event in collectives} == {communicator}

    if machine.is_gpu:
        # Each rank makes one more call, to warm up.
        ranks = {event["pid"] for event in collectives}
        assert run.emulator["nccl"]["ncclAllGather"] == len(collectives) + len(ranks)
        assert run.executed("ldmatrix") > 0
        assert run.executed("cp.async.cg") > 0
        # An m16n8k16 product is 4,096 operations. Tensor cores did all the work, and only once.
        assert 1 <= run.executed("mma.sync") * 4096 / CAUSAL_GQA.flops < 1.1
