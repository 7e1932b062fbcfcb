"""`meshattn.jax` and `meshattn.flax` in one process. test_cuda_processes.py launches it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import test_jax
from hardware import REHEARSAL
from test_jax import both_passes, judge

import meshattn.jax as maj
from harness.floats import random_normal
from meshattn.flax import DotProductAttention

LENGTH = 300
TENSORS = [
    random_normal(np.random.default_rng(seed), "bf16", (2, LENGTH, heads, 64))
    for seed, heads in enumerate((4, 2, 2, 4))
]
*INPUTS, DOUT = (x.astype(jnp.bfloat16) for x in TENSORS)
CAUSAL = {"causal": True}
attend = functools.partial(maj.attention, **CAUSAL)


def check(function, meaning=CAUSAL, **options):
    """The second run finds the code loaded, and so keeps pace with XLA's own kernels."""
    run = jax.jit(functools.partial(both_passes, function), **options)
    for _ in range(2):
        out, gradients = run(INPUTS, DOUT)
    assert {device.platform for device in out.devices()} == {"cpu" if REHEARSAL else "gpu"}
    judge(*jax.device_get((out, gradients)), meaning, TENSORS, dtype="bf16")


@pytest.mark.parametrize("target", [None, "cpu" if REHEARSAL else "sm_80"])
def test_jit_and_grad(target):
    check(functools.partial(attend, target=target))


def test_outside_jit_under_checkpoint():
    results = both_passes(jax.checkpoint(attend), list(map(jnp.asarray, INPUTS)), DOUT)
    judge(*results, CAUSAL, TENSORS, dtype="bf16")


def test_vmap():
    check(lambda *arrays: jax.vmap(attend)(*(jnp.stack([-x, x]) for x in arrays))[1])


def test_shard_map():
    mesh, spec = jax.sharding.Mesh(jax.devices()[:2], ("cp",)), jax.P(None, "cp")
    local = functools.partial(attend, q_spec=spec, strategy="ring")
    check(jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec))


def test_optional_arrays():
    meaning = CAUSAL | {
        "kv_lengths": np.array([LENGTH, 177]),
        "mask": np.arange(LENGTH) != 5,
        "alibi_slopes": np.float32([0.5, 0.25, 0.125, 0]),
        "dropout": 0.25,
        "seed": 3,
    }
    check(functools.partial(maj.attention, **meaning), meaning)


def test_flax():
    ids = np.arange(LENGTH)[None].repeat(2, 0) // 130
    module = DotProductAttention(attn_mask_type="padding_causal")
    meaning = CAUSAL | {"q_segments": ids, "kv_segments": ids}
    check(lambda *arrays: module.apply({}, *arrays, jnp.asarray(ids)), meaning)


def test_no_tokens():
    test_jax.test_no_tokens(8, 0)
