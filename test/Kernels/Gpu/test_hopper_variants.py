"""The emulator has no limit on registers, so only ptxas shows that a variant can load."""

from dataclasses import replace

import pytest

from devtool.environment import BUILD
from gpu_kit import cases, tuning
from harness import sass
from harness.commands import Commands

SUBJECTS = tuning.subjects(cases.Catalogue(small=False, quick=False))


@pytest.mark.long
@pytest.mark.parametrize("name", SUBJECTS)
def test_every_variant_in_the_kit_assembles(name, tmp_path):
    subject, source = SUBJECTS[name], tmp_path / "subject.mlir"
    source.write_text(str(subject.check))
    listed = Commands(BUILD / "bin").tunings(source, "sm_90", *subject.check.compile_options)
    variants = [entry["tuning"] for entry in listed if subject.suits(entry)]
    assert len(variants) > 1
    assert all(variants.count(variant) == 1 for variant in variants)
    for variant in variants:
        [module] = sass.compile_modules(
            replace(subject.check, grad=False), "sm_90", subject.kind, variant
        )
        sass.assemble_hopper(module)
