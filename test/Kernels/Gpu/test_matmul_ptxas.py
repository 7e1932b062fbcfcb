"""What NVIDIA's assembler makes of the matrix product."""

import pytest

from harness import sass
from harness.contractions import BF16, F32, FORMS, QUANTIZED, Grouped, Products, shaped

TYPES = [BF16, F32, QUANTIZED, ("f32", "i8", "f32"), ("f16", "f16", "f32")]
USUAL = [(BF16, FORMS[0]), (F32, FORMS[1]), (QUANTIZED, FORMS[1])]


def module_of(product, target="sm_80"):
    [module] = sass.compile_modules(Products([product]), target, "matmul")
    return module


def cases(kinds):
    return [
        pytest.param(
            types,
            form,
            marks=() if (types, form) in USUAL else pytest.mark.long,
            id="-".join([*types, form]),
        )
        for types in kinds
        for form in FORMS
    ]


@pytest.mark.parametrize("rows", [256, 4])
@pytest.mark.parametrize(("types", "form"), cases(TYPES))
def test_does_not_spill(types, form, rows):
    assembly = sass.assemble(module_of(*shaped(form, [(rows, 256, 256)], types)), "sm_80")
    assert not assembly.spills, assembly.report
    assert "LDGSTS" in assembly.names
    assert ("HMMA" in assembly.names) == (types[0] != "f32")


@pytest.mark.parametrize(("along", "transposed"), [("m", ""), ("k", "a")])
def test_grouped_does_not_spill(along, transposed):
    module = module_of(Grouped(along, 256, 256, 256, [0, 9], BF16, transposed))
    assembly = sass.assemble(module, "sm_80")
    assert not assembly.spills, assembly.report


def test_hopper_grouped():
    module = module_of(Grouped("m", 256, 256, 256, [0, 9], BF16), "sm_90")
    assert len(sass.assemble_hopper_cleanly(module).shortest_loop("HGMMA")) < 80


@pytest.mark.parametrize(("types", "form"), cases([BF16, TYPES[-1]]))
def test_hopper(types, form):
    module = module_of(*shaped(form, [(256, 256, 256)], types), "sm_90")
    loop = sass.assemble_hopper_cleanly(module).shortest_loop("HGMMA")
    assert sum(instruction.name == "HGMMA" for instruction in loop) == 4
    # Moving the sums would take 128.
    assert len(loop) < 80
