"""What each process checks of `meshattn.jax`. test_cuda_processes.py launches them."""

import functools
import os

import jax
import jaxlib._jax as xla
import numpy as np
import pytest
from cuda_jax_alone import check
from hardware import GPUS, RANK, RANKS, STRATEGIES

import meshattn.jax as maj


@pytest.fixture(scope="module")
def mesh():
    # JAX starts gloo for its CPU devices too, and has no setting that keeps it on loopback.
    xla.make_gloo_tcp_collectives = functools.partial(
        xla.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.distributed.initialize(
        address := os.environ["COORDINATOR"],
        RANKS,
        RANK,
        local_device_ids=[RANK % GPUS],
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    return jax.sharding.Mesh(jax.devices(), ("cp",))


def check_split(mesh, **keywords):
    keywords = {"mesh": mesh, "q_spec": jax.P(None, "cp"), "causal": True} | keywords
    whole = jax.NamedSharding(mesh, jax.P())
    check(functools.partial(maj.attention, **keywords), out_shardings=whole)


def test_nccl_alone(mesh):
    """If this fails, the fault is the host's."""
    total = jax.shard_map(
        lambda: jax.lax.psum(jax.lax.axis_index("cp"), "cp"),
        mesh=mesh,
        in_specs=(),
        out_specs=jax.P(),
    )
    assert int(jax.jit(total)()) == sum(range(RANKS))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_strategy(mesh, strategy):
    check_split(mesh, strategy=strategy, order=STRATEGIES[strategy])


def test_processes_that_disagree_all_raise(mesh):
    x = np.zeros((1, 8 * RANKS, 2, 64), jax.numpy.bfloat16)
    how = {"mesh": mesh, "q_spec": jax.P(None, "cp"), "strategy": "ring", "causal": RANK != 1}
    with pytest.raises((ValueError, RuntimeError), match=r"ranks \[1\] differ from rank 0"):
        jax.jit(functools.partial(maj.attention, **how))(x, x, x).block_until_ready()
