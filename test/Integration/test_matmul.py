"""Contractions and the grouped matrix product, against NumPy."""

import itertools
import random
from dataclasses import replace

import pytest

from harness.commands import CommandError, tuning_option
from harness.contractions import BF16, F32, FORMS, QUANTIZED, Einsum, Grouped, Products, shaped


def check(machine, products, *options):
    program = Products(products)
    return machine.check(program, artifact=machine.compile(program, *options))


def tuned(folder, tuning):
    entry = {"target": "sm_90", "kernel": "matmul_*", "tuning": tuning}
    return tuning_option(folder / "tuning.json", entry)


def launched(machine, products):
    program = Products(products)
    run = machine.check(program, trace=True)
    return [event["args"]["kernel"] for event in run.spans("kernel")]


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_every_transposition(machine, dtype):
    """Whole and ragged tiles, with rows that are aligned and rows that are not."""
    shapes = [(136, 136, 168), (19, 45, 37)]
    if not machine.is_gpu:
        shapes += [(401, 290, 531), (1100, 20, 300)]
    run = check(machine, [p for spec in FORMS for p in shaped(spec, shapes, (dtype,) * 3)])
    if machine.target == "sm_80":
        # Four tiles of 128 x 128 take six slabs of 32, and one takes two.
        products = len(FORMS) * (4 * 6 + 2) * 128 * 128 * 32 // (16 * 8 * 16)
        assert run.executed("mma.sync") == (0 if dtype == "f32" else products)
        assert run.executed("cp.async.cg")


@pytest.mark.parametrize(
    "types",
    [
        ("f16", "f16", "f32"),
        QUANTIZED,
        ("f32", "i8", "f32"),
        ("bf16", "f32", "f16"),
        pytest.param(("i8", "f16", "f32"), marks=pytest.mark.long),
        pytest.param(("i8", "i8", "f32"), marks=pytest.mark.long),
        pytest.param(("f16", "bf16", "f32"), marks=pytest.mark.long),
    ],
    ids="-".join,
)
def test_types(machine, types):
    shapes = [(128, 144, 176), (9, 35, 21), (3, 48, 1296), (1, 35, 21)]
    run = check(machine, [p for spec in FORMS[:2] for p in shaped(spec, shapes, types)])
    if machine.is_gpu:
        floats = set(types[:2]) - {"i8"}
        assert bool(run.executed("mma.sync")) == (len(floats) < 2 and "f32" not in floats)


def test_few_rows(machine):
    shapes = [(m, 40, 70) for m in range(1, 9)] + [(7, 300, 2100), (50, 2, 33)]
    kernels = launched(machine, [p for spec in FORMS[:2] for p in shaped(spec, shapes, BF16)])
    assert len(kernels) == 2 * len(shapes) and all("_few" in kernel for kernel in kernels)


def test_a_long_depth_is_cut(machine):
    """The last group is short, and a sum in bf16 is still rounded once."""
    products = shaped(FORMS[2], [(40, 50, 4601)], BF16) + shaped(FORMS[1], [(3, 200, 4300)])
    kernels = launched(machine, products)
    assert sum("grouped_k" in kernel for kernel in kernels) == len(products)


@pytest.mark.parametrize("types", [BF16, pytest.param(F32, marks=pytest.mark.long)], ids="-".join)
def test_every_edge_of_a_register_block(cpu, types):
    """With depths that end within a word, a turn and a slab, and in tiles that are wide."""
    shapes = [(9 + i, 70 + 9 * i, k) for i, k in enumerate([2, 3, 6, 31, 130, 513, 516])]
    shapes += [(50, 2100, 7), (20, 700, 200)]
    check(cpu, [p for spec in FORMS for p in shaped(spec, shapes, types)])


def test_empty_and_single_dimensions(machine):
    check(machine, shaped(FORMS[0], [(0, 9, 9), (9, 0, 9), (9, 9, 0), (9, 9, 1), (1, 1, 1)]))


def check_resized(machine, products, **sizes):
    """Products whose `typical` letters are given each of these sizes in turn, and their runs."""
    artifact, runs = machine.compile(Products(products)), []
    for values in zip(*sizes.values(), strict=True):
        given = dict(zip(sizes, values, strict=True))
        program = Products([replace(each, sizes=each.sizes | given) for each in products])
        runs.append(machine.check(program, artifact=artifact, trace=True))
    return runs


@pytest.mark.parametrize("typical", [1, 4096])
def test_the_run_chooses_the_kernel_for_its_rows(machine, typical):
    products = [
        Einsum(spec, {"m": 0, "n": 72, "k": 40}, BF16, typical={"m": typical})
        for spec in (*FORMS[:2], "nk,mk->nm")
    ]
    rows = [0, 1, 8, 9, 150]
    for m, run in zip(rows, check_resized(machine, products, m=rows), strict=True):
        kernels = [event["args"]["kernel"] for event in run.spans("kernel")]
        assert m == 0 or ["_few" in kernel for kernel in kernels] == [m <= 8] * len(products)
        if machine.target == "sm_90":
            assert bool(run.executed("wgmma.mma_async")) == (m > 8)


def test_run_time_sizes_in_every_role(machine):
    """As rows, as the summed dimension, in a batch, and as the stride of the others."""
    specs = ["bse,ehd->bshd", "bse,bshd->ehd", "bshd,bthd->bhst", "bhst,bthd->bshd", "sbe,bsd->ed"]
    sizes = {"e": 24, "h": 2, "d": 16, "b": 0, "s": 0, "t": 0}
    products = [Einsum(x, sizes, BF16, typical={"b": 1, "s": 4096, "t": 4096}) for x in specs]
    check_resized(machine, products, b=[2, 1, 0, 1, 3], s=[37, 1, 5, 24, 0], t=[21, 9, 5, 16, 2])


SIZES = {"b": 2, "s": 10, "t": 11, "h": 3, "d": 12, "e": 9}


def test_strides_need_no_copy(machine):
    products = [
        Einsum(spec, SIZES, BF16)
        for spec in [
            "bse,ehd->bshd",
            "bshd,hde->bse",
            "bse,bshd->ehd",
            "bshd,bthd->bhst",
            "bse,hed->bhsd",
            "se,ed->ds",
            "sdb,dtb->stb",
            "sdd,dt->st",
            "s,t->st",
        ]
    ]
    slices = {(0, "s"): (30, 3, 2), (0, "e"): (20, 5, 1), (1, "d"): (40, 1, 3)}
    products.append(Einsum("se,ed->sd", SIZES, BF16, slices))
    kernels = launched(machine, products)
    # The outer product sums nothing, so it is an elementwise nest.
    assert len(kernels) == len(products)
    assert sum(kernel.startswith("matmul") for kernel in kernels) == len(products) - 1


@pytest.mark.parametrize(("spec", "copies"), [("bshd,hed->bse", 1), ("hsd,deh->se", 2)])
def test_summed_dimensions_that_do_not_line_up(machine, spec, copies):
    assert len(launched(machine, [Einsum(spec, SIZES)])) == copies + 1


@pytest.mark.long
@pytest.mark.parametrize("seed", range(10))
def test_random_einsums(machine, seed):
    choose = random.Random(seed)

    def draw():
        batch, m, n, k = (x[: choose.randint(x != "ab", 2)] for x in ("ab", "cd", "ef", "gh"))
        a, b, out = (
            "".join(choose.sample(x, len(x))) for x in (batch + m + k, batch + k + n, batch + m + n)
        )
        sizes = {x: choose.choice([1, 2, 3] if x in "abdfh" else [1, 5, 16, 41]) for x in a + b}
        slices = {
            (number, x): (2 * sizes[x] + 2, choose.randint(0, 3), choose.randint(1, 2))
            for number, letters in enumerate((a, b))
            for x in letters
            if choose.random() < 0.2
        }
        types = choose.choice([BF16, F32, ("f16", "i8", "f32")])
        return Einsum(f"{a},{b}->{out}", sizes, types, slices)

    check(machine, [draw() for _ in range(12)])


@pytest.mark.parametrize("processor", ["x86-64", pytest.param("x86-64-v3", marks=pytest.mark.long)])
def test_other_vector_widths(cpu, processor):
    shapes, types = [(50, 70, 300), (5, 70, 300)], ("f16", "i8", "bf16")
    products = [p for spec in FORMS[::3] for p in shaped(spec, shapes, types)]
    check(cpu, products, f"--cpu={processor}")


def test_runs_are_bit_equal_on_any_number_of_threads(cpu):
    program = Products(shaped(FORMS[0], [(700, 600, 600), (2, 600, 600), (30, 40, 9000)]))
    artifact, inputs = cpu.compile(program), program.random_inputs()
    one, three = (cpu.run(artifact, inputs, 3, f"--threads={count}") for count in (1, 3))
    assert one.equals(three)


# Empty groups, rows that no group owns, and offsets outside the rows.
OFFSETS = [[0, 0, 131, 131, 140, 141], [7, 150], [0, 0], [-5, 20, 1000]]


@pytest.mark.parametrize(
    ("types", "transposed", "few_rows"),
    [(BF16, "", False), (F32, "b", False), (("bf16", "i8", "f32"), "b", True)],
)
def test_grouped_rows(machine, types, transposed, few_rows):
    check(machine, [Grouped("m", 150, 40, 48, x, types, transposed, few_rows) for x in OFFSETS])


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_grouped_weight_gradient(machine, dtype):
    check(machine, [Grouped("k", 24, 40, 150, x, (dtype, dtype, "f32"), "a") for x in OFFSETS])


def test_grouped_work_follows_the_rows(sm_80):
    counts = [
        check(sm_80, [Grouped("m", 1024, 16, 32, offsets, BF16)]).executed("mma.sync")
        for offsets in ([0, 0, 0, 0], [0, 0, 100, 100], [0, 200, 200, 328])
    ]
    assert counts[0] == 0 and counts[2] == 3 * counts[1] > 0


def test_offsets_out_of_order_stay_inside_the_buffers(sm_80):
    """The emulator refuses any access outside an allocation."""
    for along, offsets in itertools.product("mk", ([90, 10, 200, -7], [2**31 - 1, 0, 5])):
        program = Products([Grouped(along, 100, 16, 100, offsets, BF16)])
        sm_80.run(sm_80.compile(program), program.random_inputs(), 1)


@pytest.mark.parametrize(
    ("types", "tuning"),
    [(BF16, {}), (("f16", "f16", "f32"), {"columns": 128, "stages": 3})],
    ids=["default", "narrow"],
)
def test_hopper(sm_90, tmp_path, types, tuning):
    """A block takes several tiles, and the ring goes round."""
    products = [p for spec in FORMS for p in shaped(spec, [(136, 264, 136)], types)]
    products.append(Einsum("bshd,bthd->bhst", {"b": 2, "h": 2, "s": 10, "t": 24, "d": 8}, types))
    option = tuned(tmp_path, tuning)
    run = check(sm_90, products, option)
    assert run.executed("wgmma.mma_async") and not run.executed("mma.sync")


@pytest.mark.parametrize(("types", "transposed"), [(BF16, ""), (("f16", "f16", "f32"), "b")])
def test_hopper_grouped(sm_90, types, transposed):
    """Groups end within each consumer's rows, and the second tile of columns is ragged."""
    cuts = [*OFFSETS, [3, 133, 133, 290, 300]]
    run = check(sm_90, [Grouped("m", 300, 264, 72, x, types, transposed) for x in cuts])
    assert run.executed("wgmma.mma_async") and not run.executed("mma.sync")


def test_hopper_leaves_what_no_tensor_map_describes(sm_90):
    sizes = {"m": 16, "n": 16, "k": 16}
    products = [
        *shaped(FORMS[0], [(16, 20, 16)], BF16),
        Einsum(FORMS[0], sizes, BF16, {(0, "k"): (32, 8, 1)}),
        Einsum(FORMS[0], sizes, BF16, {(1, "n"): (32, 0, 2)}),
    ]
    assert not check(sm_90, products).executed("wgmma.mma_async")


@pytest.mark.parametrize(
    ("tuning", "message"),
    [
        ({"columns": 64}, "'columns' must be 128 or 256"),
        ({"stages": 0}, "'stages' must be at least 1"),
        ({"stages": 5}, "fit in 232448 bytes of shared memory"),
    ],
)
def test_bad_tunings(sm_90, tmp_path, tuning, message):
    option = tuned(tmp_path, tuning)
    with pytest.raises(CommandError, match=message):
        sm_90.compile(Products(shaped(FORMS[0], [(16, 16, 16)], BF16)), option)
