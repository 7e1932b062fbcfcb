"""meshattn-run under launchers other than Open MPI's: the processes make one job, or refuse."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from test_job import RUN, _folder, write  # noqa: F401

from devtool.environment import BUILD, ROOT
from harness.commands import MPIRUN

MPICH = ["mpiexec.mpich", "-launcher", "fork", "-localhost", "127.0.0.1"]
MPICH += ["-genv", "UCX_TLS", "self,sm"]
# For an Open MPI that no mpirun of its own has started.
ALONE = {
    "OMPI_MCA_ess_singleton_isolated": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "UCX_TLS": "self,sm",
}
COPY = [RUN, "p.mattn", "--emulate", "-i", "in.npy", "-o", "a.npy", "b.npy", "--trace", "t.json"]
INPUT = np.arange(21.0).reshape(7, 3)

BATCH_SHELL = {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_NTASKS": 2}


def step(tasks, rank=0):
    return BATCH_SHELL | {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_PROCID": rank}


def run(*command, target="cpu", **variables):
    """The program copies its input, on a mesh of two ranks."""
    write(target, "f32", *INPUT.shape)
    np.save("in.npy", INPUT)
    variables = os.environ | {name: str(value) for name, value in variables.items()}
    command = list(map(str, command))
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)


def communicators(done):
    assert done.returncode == 0, done.stdout + done.stderr
    assert np.array_equal(np.load("a.npy"), INPUT)
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    return [e["args"]["communicator"] for e in events if e.get("cat") == "collective"]


def refusal(done):
    assert done.returncode != 0 and not Path("a.npy").exists()
    return done.stderr


@pytest.mark.parametrize("options", [[], ["-pmi-port"]], ids=["by descriptor", "by port"])
def test_mpichs_processes_make_one_job(options):
    done = run(*MPICH, *options, "-n", 2, *COPY, "--plan", **step(1))
    assert communicators(done) == ["mpi", "mpi"]
    assert done.stdout.count("ranks: 2") == 1


def test_emulated_gpus_under_mpich_talk_over_nccl():
    done = run(*MPICH, "-n", 2, *COPY, "--timeout", 5, target="sm_80", TMPDIR=Path.cwd())
    assert communicators(done) == ["nccl", "nccl"]


@pytest.mark.parametrize(
    ("launcher", "variables"),
    [
        ([*MPICH, "-n", 1], {}),
        ([*MPIRUN, "-n", 1], {}),
        ([], BATCH_SHELL),
        ([], step(1)),
        ([], step(1) | {"SLURM_PMIX_MAPPING_SERV": "(vector,(0,1,1))", "PMIX_RANK": 0}),
        ([], {"TORCHELASTIC_RUN_ID": "none", "RANK": 0, "WORLD_SIZE": 1}),
        ([], {"RANK": 0, "WORLD_SIZE": 2}),
    ],
    ids=["MPICH", "Open MPI", "sbatch", "srun", "srun with PMIx", "torchrun", "no launcher"],
)
def test_a_single_process_runs_all_the_ranks(launcher, variables):
    assert communicators(run(*launcher, *COPY, **variables)) == ["in-process"] * 2


@pytest.mark.parametrize("rank", [0, 1])
def test_srun_without_mpi_is_refused(rank):
    message = refusal(run(*COPY, **step(2, rank)))
    assert "srun started several processes without MPI" in message and "--mpi=pmix" in message
    done = run(*COPY, "--communicator", "in-process", **step(2, rank))
    assert communicators(done) == ["in-process"] * 2


def test_torchrun_is_refused():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    message = refusal(run(*torchrun, *address, *COPY))
    assert "torchrun started several processes without MPI" in message


@pytest.mark.parametrize(
    ("launcher", "library", "name"),
    [(MPICH, "libmpi.so.40", "a PMI launcher"), (MPIRUN, "libmpich.so.12", "Open MPI's mpirun")],
)
def test_a_library_that_is_not_the_launchers_is_refused(launcher, library, name):
    done = run(*launcher, "-n", 2, *COPY, MESHATTN_MPI_LIBRARY=library, **ALONE)
    assert f"{name} started several processes, but {library} sees only this one" in refusal(done)


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({"MV2_COMM_WORLD_RANK": 0, "MV2_COMM_WORLD_SIZE": 2}, "MVAPICH's launcher"),
        ({"PALS_RANKID": 1}, "Cray's PALS"),
    ],
)
def test_mpichs_kin_get_a_library_with_its_interface(variables, name):
    message = refusal(run(*COPY, **variables, **ALONE))
    assert f"{name} started several processes, but libmpich.so.12 sees only" in message


EMBEDDER = r"""
#include <meshattn-c/Runtime.h>
#include <mpi.h>
#include <stdio.h>

int main(void) {
  int level, rank;
  MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm reversed[2] = {0, -1};
  MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, reversed);
  MeshAttnSessionOptions options = {
      .size = sizeof options, .rankCount = 2, .mpiCommunicator = reversed};
  MeshAttnSession *session;
  MeshAttnSessionInfo info = {.size = sizeof info};
  if (meshattnSessionCreate(&options, &session) || meshattnSessionGetInfo(session, &info))
    return 1;
  printf("%d:%d\n", rank, info.firstRank);
  meshattnSessionDestroy(session);
  return MPI_Finalize();
}
"""


def test_an_embedder_brings_mpich_and_a_communicator():
    Path("embedder.c").write_text(EMBEDDER)
    flags = [f"-I{ROOT}/include", f"-L{BUILD}/lib", f"-Wl,-rpath,{BUILD}/lib", "-lmeshattn_runtime"]
    subprocess.run(["mpicc.mpich", "-cc=clang-22", "embedder.c", *flags], check=True)
    done = run(*MPICH, "-n", 2, "./a.out")
    assert (done.returncode, sorted(done.stdout.split())) == (0, ["0:1", "1:0"]), done.stderr
