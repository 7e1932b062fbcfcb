"""Our Trainer on several processes, against transformers' own on one with eager attention."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).with_name("trainer_ranks.py")


@pytest.mark.parametrize(
    ("processes", "cases"),
    [
        (2, ["plain"]),
        pytest.param(2, ["packed", "lora", "stream", "own counts"], marks=pytest.mark.long),
        pytest.param(4, ["plain", "packed", "lora", "stream"], marks=pytest.mark.long),
    ],
)
def test_it_follows_one_process(torchrun, tmp_path, processes, cases):
    subprocess.run([sys.executable, SCRIPT, tmp_path, *cases], check=True)
    torchrun(processes, SCRIPT, tmp_path, *cases)
    alone, split = (torch.load(tmp_path / f"{n}.pt") for n in (1, processes))
    assert all(len(each["grad_norm"]) == 3 for each in alone.values())
    torch.testing.assert_close(split, alone, rtol=1e-4, atol=1e-4)
