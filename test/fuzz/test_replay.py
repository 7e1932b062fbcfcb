"""Runs each fuzzer, with its sanitizers, on its seeds and on the inputs that once broke it."""

import os
import subprocess

import pytest

from devtool import fuzz


def replay(target, files, scratch):
    assert files, "with no file, libFuzzer would start fuzzing"
    command = [*fuzz.command(target, scratch), *files]
    variables = os.environ | {"MESHATTN_FUZZ_EXPLAIN": "1"}
    run = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
    assert run.returncode == 0, run.stderr
    return run.stderr


@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_seeds_are_accepted_and_past_findings_stay_fixed(target, tmp_path):
    assert "refused: " not in replay(target, fuzz.inputs(target, "seeds", tmp_path), tmp_path)
    if findings := fuzz.inputs(target, "regressions", tmp_path):
        replay(target, findings, tmp_path)


@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_garbage_is_refused(target, tmp_path):
    (tmp_path / "garbage").write_text("garbage")
    assert "refused: " in replay(target, [tmp_path / "garbage"], tmp_path)
