"""Runs each test in test/gpu in a process of its own, as a CUDA error stays with its process."""

import contextlib
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile

from gpu_kit.steps import Entry, Unavailable
from gpu_kit.wheels import KIT

FOLDER = "test/gpu"
# What `--quick` keeps.
FEW = re.compile("test_a_ring_in_a_graph")
# By a part of a test's name, the modules and the commands that a host may lack.
NEEDS: dict[str, tuple[list[str], list[str]]] = {
    "test_jax": (["jax", "flax", "optax"], []),
    "test_cuda_transformers": (["transformers"], []),
    "test_a_model_is_served": (["matplotlib", "tqdm"], []),
    "test_inductor": ([], ["g++"]),
    "test_the_runtimes_own_communicator": ([], ["mpirun", "ompi_info"]),
}
NEEDS_ON_A_GPU = {
    "test_jax": (["jax", "jax_plugins", "flax", "optax"], []),
    "test_inductor": (["triton"], ["gcc"]),
}
# Of a test's output, for the report.
MOST_CHARACTERS = 12000


class Suite:
    def __init__(self, emulate: bool, step_seconds: float) -> None:
        self.variables = {
            # A test that hangs has time to print its stacks.
            "MESHATTN_GPU_TEST_SECONDS": str(step_seconds - 25),
            **{name: x for name, x in os.environ.items() if not name.startswith("PYTEST_")},
            "MESHATTN_REHEARSE": str(int(emulate)),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        self.needs = NEEDS | ({} if emulate else NEEDS_ON_A_GPU)

    def _pytest(self, timeout: float, *arguments: str) -> tuple[int, str]:
        with tempfile.TemporaryDirectory(prefix="meshattn-") as folder:
            options = "-q", "--tb=short", "-pno:cacheprovider", f"--basetemp={folder}"
            with subprocess.Popen(
                [sys.executable, "-m", "pytest", *options, *arguments],
                cwd=KIT,
                env=self.variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=True,
            ) as process:
                try:
                    output, _ = process.communicate(timeout=timeout)
                finally:
                    # A rank that outlived its test would share the GPU with the timings.
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
        return process.returncode, output

    def collect(self, timeout: float) -> Entry:
        """A file that cannot be imported fails this step, which still lists the others' tests."""
        status, output = self._pytest(timeout, "--collect-only", FOLDER)
        tests = re.findall(rf"^{FOLDER}/(\S+::.*)", output, re.MULTILINE)
        return _entry(status, output) | {"tests": tests}

    def run(self, test: str, timeout: float) -> Entry:
        for name, (modules, commands) in self.needs.items():
            if name in test:
                missing = [x for x in modules if not importlib.util.find_spec(x)]
                if missing := missing + [x for x in commands if not shutil.which(x)]:
                    raise Unavailable(f"{name} did not run: the host lacks {', '.join(missing)}.")
        return _entry(*self._pytest(timeout, f"{FOLDER}/{test}"))


def _entry(status: int, output: str) -> Entry:
    if status == 0 and not re.search(r"\d+ skipped", output):
        return {"ok": True}
    half = MOST_CHARACTERS // 2
    kept = output if len(output) <= MOST_CHARACTERS else f"{output[:half]}\n...\n{output[-half:]}"
    return {"ok": False, "failure": f"pytest ended with status {status}\n{kept}"}
