"""What a ring sends, and when, as its trace shows."""

import math
from collections import Counter
from dataclasses import replace

import pytest

from harness.program import ORDERS, Attention, Program, sharded

DEVICES, SHARD = 4, 32
# A shard of K and one of V: two heads, however many the queries have.
ROUND_BYTES = 2 * math.prod([SHARD, 2, 64]) * 2


def ring(order="contiguous", devices=DEVICES, **features):
    op = Attention(
        queries=SHARD * devices,
        heads=8,
        kv_heads=2,
        dtype="f16",
        strategy="ring",
        shardings=sharded(tokens="cp", order=order),
        **features,
    )
    return Program([op], {"cp": devices})


def issued(run, rank):
    """A rank's transfers and attention kernels, in the order of issue."""
    names = ("spmd.permute", "attn.partial_attention")
    return [event for event in run.events if event["pid"] == rank and event["name"] in names]


@pytest.mark.parametrize(
    ("order", "causal"), [("contiguous", False), ("zigzag", True), ("striped", True)]
)
def test_each_shard_goes_round_once_under_compute(machine, order, causal):
    run = machine.check(ring(order, causal=causal), trace=True)
    assert run.bytes_sent() == dict.fromkeys(range(DEVICES), (DEVICES - 1) * ROUND_BYTES)
    for rank in range(DEVICES):
        sent, sent_before_kernels = 0, []
        for event in issued(run, rank):
            assert event["tid"] == (event["cat"] == "collective")
            if event["cat"] == "collective":
                sent += event["args"]["bytes_sent"]
            else:
                sent_before_kernels.append(sent / ROUND_BYTES)
        # The next shard is on its way before each kernel but the last.
        assert sent_before_kernels == [1, 2, 3, 3]


def groups_in_a_run(machine, program):
    """The emulator's NCCL groups, on each rank. A second run adds none that only connects."""
    artifact, inputs = machine.compile(program), program.random_inputs()
    once, twice = (
        Counter(
            machine.run(artifact, inputs, 0, "--communicator=nccl", repeat=n).emulator["groups"]
        )
        for n in (1, 2)
    )
    return {
        group: count / math.prod(program.mesh.values()) for group, count in (twice - once).items()
    }


def messages(count, stream=", priority"):
    """On the one multiprocessor that the tests' kernels leave, and from the rank's own thread."""
    return f"{count} ncclRecv + {count} ncclSend, 1 blocks{stream}"


@pytest.mark.parametrize(("devices", "segments"), [(3, False), (4, True), (7, False)])
def test_a_step_is_one_urgent_nccl_group(sm_80, devices, segments):
    """Keys travel with their values and tags, and backward with the gradients of the last keys."""
    forward = ring("zigzag", devices, causal=True, segments=segments)
    keys, steps = 2 + segments, devices - 1
    assert groups_in_a_run(sm_80, forward) == {messages(keys): steps}

    backward = Counter()  # The keys go out, as they do forward, and come back.
    for step in range(1, devices + 1):
        if count := keys * (step < steps) + 2 * (step > 1):
            backward[messages(count)] += 1
    both = groups_in_a_run(sm_80, replace(forward, grad=True))
    assert both == backward + Counter({messages(keys): 2 * steps})


def test_a_causal_ring_sends_no_more(machine):
    run = machine.check(ring(causal=True), trace=True)
    assert 0 < max(run.bytes_sent("spmd.permute").values()) <= (DEVICES - 1) * ROUND_BYTES


@pytest.mark.parametrize(
    ("left", "steps"), [(0, 0), (1, 1), (SHARD - 1, 1), (SHARD, 1), (SHARD + 1, 2)]
)
def test_a_window_takes_only_the_steps_that_it_reaches(machine, left, steps):
    run = machine.check(ring(devices=6, causal=True, window=(left, 0)), trace=True)
    assert max(run.bytes_sent().values()) == steps * ROUND_BYTES
    for rank in range(6):
        assert sum(event["cat"] == "kernel" for event in issued(run, rank)) <= steps + 1


@pytest.mark.parametrize(
    ("devices", "grad"), [(2, False), (3, False), (5, False), (2, True), (3, True)]
)
def test_the_schedule_changes_no_bit(sm_80, devices, grad):
    features = {"causal": True, "segments": True, "deterministic": grad}
    ops = [ring(order, devices, **features).ops[0] for order in ORDERS]
    program = Program(ops, {"cp": devices}, grad=grad)
    artifact, inputs = sm_80.compile(program), program.random_inputs()
    first = sm_80.check(program, inputs, artifact)
    for seed, communicator in enumerate(["nccl", "in-process"] * 2, start=1):
        option = f"--communicator={communicator}"
        again = sm_80.run(artifact, inputs, program.result_count, option, schedule_seed=seed)
        assert again.equals(first)
