import os
import subprocess
import sys
import textwrap

import pytest

from devtool.environment import BUILD, PACKAGE_PARENT, ROOT

# This build's package, whichever one .venv points at.
sys.path.insert(0, str(PACKAGE_PARENT))
os.environ["MESHATTN_CACHE_DIR"] = str(BUILD / "kernel-cache")
# JAX reads these when it is imported. XLA's optimiser would take half of its tests' time.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
PATH = f"{PACKAGE_PARENT}:{ROOT / 'tools'}"

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import meshattn as ma

def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)

ONE = {"target": "cpu"}
FOUR = {"target": "cpu", "mesh": ma.Mesh(cp=4), "q_spec": (None, "cp", None, None)}
"""


@pytest.fixture
def python():
    """Runs a file, or a script after PRELUDE, in a new process, and returns its output."""

    def run(script, **variables):
        command = ["-c", PRELUDE + textwrap.dedent(script)] if isinstance(script, str) else [script]
        done = subprocess.run(
            [sys.executable, *command],
            env=os.environ | {"PYTHONPATH": PATH} | variables,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


@pytest.fixture
def torchrun():
    """Runs a file in some processes that talk over loopback, and returns their output."""

    def run(processes, *script):
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        done = subprocess.run(
            [*launcher, *address, *script],
            env=os.environ | {"PYTHONPATH": PATH, "GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
