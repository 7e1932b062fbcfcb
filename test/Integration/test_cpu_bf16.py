"""bf16 held in pairs on the CPU: by the host's instructions if it has them, and emulated."""

import numpy as np
import pytest

from harness.contractions import BF16, FORMS, QUANTIZED, Einsum, Products, shaped
from harness.program import Attention, Program

pytestmark = pytest.mark.parametrize(
    "options", [(), ("--cpu=emulated-bf16",)], ids=["host", "emulated"]
)


def check_on_any_threads(cpu, program, options, inputs=None):
    artifact, inputs = cpu.compile(program, *options), inputs or program.random_inputs()
    checked = cpu.check(program, inputs, artifact)
    assert cpu.run(artifact, inputs, program.result_count, "--threads=1").equals(checked)


@pytest.mark.parametrize(("head_size", "value_size"), [(67, 33), (1, 128)])
def test_attention(cpu, options, head_size, value_size):
    sizes = {"head_size": head_size, "value_size": value_size, "dtype": "bf16"}
    ops = [
        # Odd counts of tokens, in several tiles, bands and phases.
        Attention(queries=301, keys=613, heads=2, kv_heads=1, window=(700, 0), **sizes),
        # Ranges that begin inside a tile.
        Attention(queries=333, heads=1, window=(37, 6), **sizes),
    ]
    check_on_any_threads(cpu, Program(ops, grad=True), options)


def test_padding_may_share_a_pair_with_a_key(cpu, options):
    op = Attention(queries=70, keys=90, batch=2, head_size=19, dtype="bf16", kv_lengths=True)
    program = Program([op], grad=True)
    inputs = program.random_inputs()
    inputs[3][:] = 33, 1
    for tensor in inputs[1:3]:
        tensor[0, 33:] = tensor[1, 1:] = np.nan
    check_on_any_threads(cpu, program, options, inputs)


@pytest.mark.parametrize("types", [BF16, QUANTIZED, ("i8", "bf16", "f32")], ids="-".join)
def test_products(cpu, options, types):
    """Odd depths, within one slab and over three, and operands with no stride of 1."""
    shapes = [(13, 70, 3), (55, 275, 1061)]
    products = [product for form in FORMS for product in shaped(form, shapes, types)]
    slices = {(0, "k"): (80, 1, 2), (1, "n"): (150, 0, 2)}
    products.append(Einsum(FORMS[0], {"m": 20, "n": 70, "k": 37}, types, slices))
    check_on_any_threads(cpu, Products(products), options)
