"""`attn.moe` through the commands: results, gradients, drops, collectives and work."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from harness.experts import Layers, Moe
from harness.program import ORDERS, Split


def split(*dimensions, order="contiguous"):
    """Each dimension's axes, separated by spaces. The order is the second one's."""
    return tuple(
        Split(tuple(axes.split()), order if dim == 1 else "contiguous")
        for dim, axes in enumerate(dimensions)
    )


def placed(op, x=("", "", ""), experts=("", "", ""), order="contiguous", **changes):
    return replace(op, x_split=split(*x, order=order), expert_split=split(*experts), **changes)


def collectives(machine, program):
    return Counter(each["kind"] for each in machine.plan(program)["collectives"])


def sent(machine, op, mesh):
    return machine.plan(Layers([op], mesh, loss=False))["bytes_sent"]


# No size divides among 2, 3 or 4 devices.
RAGGED = Moe(batch=3, tokens=23, width=20, hidden=13, experts=7, top_k=3)
LIMITED = replace(RAGGED, capacity_factor=0.8, capacity_groups=3)
MESH = {"cp": 2, "ep": 2}
SHARED = {"x": ("", "ep", ""), "experts": ("ep", "", "")}


def test_one_device(machine):
    """The last has several chunks to sort, and several turns of a warp to admit."""
    ops = [
        RAGGED,
        LIMITED,
        replace(RAGGED, top_k=7),
        Moe(tokens=1, experts=1, top_k=1),
        Moe(tokens=400, capacity_factor=1, capacity_groups=2),
    ]
    machine.check(Layers(ops, grad=True))


@pytest.mark.parametrize("dtype", ["bf16", pytest.param("f16", marks=pytest.mark.long)])
def test_half_precision_and_int8(machine, dtype):
    op = Moe(tokens=46, width=32, hidden=48, dtype=dtype)
    ops = [
        placed(op, **SHARED, capacity_factor=1.0),
        placed(op, ("", "ep", ""), ("ep", "", "tp"), quantized=True, hidden=47),
    ]
    run = machine.check(Layers(ops, {"ep": 2, "tp": 2}, grad=True))
    assert not machine.is_gpu or run.executed("mma.sync") + run.executed("wgmma.mma_async")


def test_decode_reads_the_weights_in_place(machine):
    op = placed(Moe(batch=2, tokens=1, width=64, hidden=128), experts=("ep", "", "tp"))
    program = Layers([op, replace(op, quantized=True)], {"ep": 2, "tp": 2}, loss=False)
    run = machine.check(program, trace=True)
    grouped = {e["args"]["kernel"] for e in run.spans("kernel") if "grouped" in e["name"]}
    assert grouped == {"matmul_f32_f32_f32_few_grouped_m", "matmul_f32_i8_f32_few_grouped_m"}
    assert collectives(machine, program) == {"all_reduce": 2}


LAYOUTS = {
    "context and experts": ({"cp": 2, "ep": 2}, ("", "cp ep", ""), ("ep", "", "")),
    "experts partly apart": ({"a": 2, "b": 3}, ("b", "", ""), ("b a", "", "")),
    "fully sharded, with a tensor axis": (
        {"dp": 2, "ep": 2, "tp": 2},
        ("dp", "ep", ""),
        ("ep", "dp", "tp"),
    ),
    "experts on both token axes": ({"dp": 2, "cp": 3}, ("dp", "cp", ""), ("cp dp", "", "")),
    "experts wholly apart": ({"cp": 2, "ep": 3}, ("", "cp", ""), ("ep", "", "")),
    "more devices than experts": ({"ep": 8}, ("", "ep", ""), ("ep", "", "")),
    "tokens and hidden units on one axis": ({"tp": 3}, ("", "tp", ""), ("", "", "tp")),
    "a split width": ({"ep": 2, "tp": 3}, ("", "ep", "tp"), ("ep", "tp", "")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_and_gradients_on_a_mesh(machine, layout, request):
    ways = [
        (LIMITED, "all_to_all", "striped"),
        (RAGGED, "gather", "zigzag"),
        (RAGGED, "all_to_all", "contiguous"),
        (LIMITED, "gather", "contiguous"),
    ]
    if machine.is_gpu and not request.config.option.long:
        ways = [ways[list(LAYOUTS).index(layout) % len(ways)]]
    mesh, x, experts = LAYOUTS[layout]
    ops = [placed(op, x, experts, order, dispatch=way) for op, way, order in ways]
    machine.check(Layers(ops, mesh, grad=True))


@pytest.mark.parametrize("devices", [2, 3, 4])
def test_drops_do_not_depend_on_the_mesh(cpu, devices):
    """With one choice each, the tokens that drop are the output's rows of zeros."""
    base = Moe(batch=2, tokens=47, experts=4, top_k=1, capacity_factor=0.75)
    ops = [
        placed(base, **SHARED, order=order, capacity_groups=groups)
        for order in ORDERS
        for groups in (1, 4, 5, 8)
    ]
    program = Layers(ops, {"ep": devices}, loss=False)
    inputs = program.random_inputs()
    for number, (op, out) in enumerate(zip(ops, cpu.check(program).results, strict=True)):
        _, kept = op.route(*inputs[5 * number :][:2])
        assert 0 < kept.mean() < 1
        np.testing.assert_array_equal(out.any(-1), kept[..., 0])


def test_routing_sends_nothing_where_groups_are_shards(cpu):
    def gathers(groups, order="contiguous", tokens=64):
        op = Moe(tokens=tokens, capacity_factor=1.0, capacity_groups=groups)
        program = Layers([placed(op, ("", "cp ep", ""), order=order)], MESH, loss=False)
        return [(each["kind"], each["axes"]) for each in cpu.plan(program)["collectives"]]

    assert gathers(4) == gathers(8) == gathers(4, tokens=63) == gathers(8, "zigzag") == []
    assert gathers(2) == [("all_gather", ["ep"])]
    assert gathers(1) == gathers(3) == gathers(4, "striped") == [("all_gather", ["cp", "ep"])]


@pytest.mark.parametrize("dispatch", ["all_to_all", "gather"])
def test_every_token_picks_expert_0(machine, dispatch):
    op = placed(Moe(tokens=50, top_k=1), **SHARED, dispatch=dispatch)
    ops = [op, replace(op, top_k=2), replace(op, capacity_factor=1.0, capacity_groups=4)]
    program = Layers(ops, {"ep": 4}, grad=True)
    inputs = program.random_inputs()
    for number in range(len(ops)):
        # All logits tie.
        inputs[5 * number + 1][:] = 0
    assert not op.route(*inputs[:2])[0].any()
    run = machine.check(program, inputs)
    assert run.results[1] == pytest.approx(1)


def test_two_runs_are_bit_equal(machine):
    ops = [placed(LIMITED, **SHARED, dispatch=way, tokens=100) for way in ("gather", "all_to_all")]
    program = Layers(ops, {"ep": 4})
    artifact = machine.compile(program)
    first, second = (machine.check(program, artifact=artifact, schedule_seed=s) for s in (1, 2))
    assert first.equals(second)


def test_a_nan_stays_in_its_token_and_idle_experts_are_not_read(machine):
    op = placed(Moe(tokens=30), **SHARED)
    program = Layers([op], {"ep": 4}, loss=False)
    x, router, *matrices = inputs = program.random_inputs()
    x[..., 0], router[0, 5] = 1, -100
    artifact = machine.compile(program)
    (clean,) = machine.check(program, inputs, artifact).results
    x[0, 7, 3] = np.nan
    for matrix in matrices:
        matrix[5] = np.nan
    (out,) = machine.run(artifact, inputs, 1).results
    assert np.isnan(out[0, 7]).all()
    np.testing.assert_array_equal(np.delete(out, 7, 1), np.delete(clean, 7, 1))


def test_products_follow_the_tokens_routed(sm_80):
    """The buffers are the same whether an expert's capacity is used or not."""
    op = Moe(tokens=512, width=32, hidden=32, experts=4, top_k=1, dtype="bf16", capacity_factor=1)
    program = Layers([op], loss=False)
    artifact, inputs = sm_80.compile(program), program.random_inputs()
    inputs[1] = np.eye(32, 4, dtype=np.float32)

    def products(experts):
        inputs[0][0, :, :4] = np.eye(4)[np.arange(512) % experts]
        return sm_80.check(program, inputs, artifact).executed("mma.sync")

    one, two, four = map(products, (1, 2, 4))
    assert four - two == 2 * (two - one) > 0


def test_dispatch_takes_the_way_that_sends_less(cpu):
    dropless = placed(Moe(tokens=256), **SHARED)
    limited = replace(dropless, capacity_factor=1.25, capacity_groups=4)
    for op, better, worse in (dropless, "gather", "all_to_all"), (limited, "all_to_all", "gather"):
        least, most = (sent(cpu, replace(op, dispatch=way), {"ep": 4}) for way in (better, worse))
        assert sent(cpu, op, {"ep": 4}) == least < most
    # To each of 3 devices, 20 slots for each of 2 experts: a row each way, an id and a weight.
    assert sent(cpu, limited, {"ep": 4}) == 3 * 2 * 20 * (2 * 16 + 2) * 4


def test_the_backward_pass_repeats_only_the_gathers_of_weights(cpu):
    op = placed(Moe(batch=2, tokens=32), ("dp", "ep", ""), ("ep", "dp", ""), dispatch="all_to_all")
    program = Layers([op], {"dp": 2, "ep": 2}, grad=True, loss=False)
    kernels = cpu.check(program, trace=True).spans("kernel")
    launches = Counter(event["name"] for event in kernels if event["pid"] == 0)
    assert (launches["attn.grouped_matmul"], launches["attn.sort_choices"]) == (9, 4)
    expected = {"all_gather": 6, "all_to_all": 7, "reduce_scatter": 3, "all_reduce": 1}
    assert collectives(cpu, program) == expected


def test_nothing_to_do(cpu):
    ops = [
        Moe(tokens=0),
        Moe(tokens=5, hidden=0),
        Moe(tokens=5, width=0),
        Moe(tokens=4, capacity_factor=0.5),
    ]
    cpu.check(Layers([placed(op, **SHARED) for op in ops], {"ep": 2}, grad=True))
