"""A Llama-style block, forward and backward, beside PyTorch and JAX; and compiling deep models."""

import functools
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import llama
import numpy as np
import torch
import train

import meshattn as ma
from bench.session import Session, print_table, seconds
from harness import models, stacked
from harness.reference import Verdict

CONFIG = llama.Config(width=1024, heads=16, kv_heads=4, hidden=2816, layers=1)
TOKENS = 4096
# Both sides sum thousands of f32 terms, in different orders.
AGREEMENT = 1e-4


def _both_passes(weights: llama.Tree, x: ma.Tensor, dy: ma.Tensor) -> Any:
    return ma.vjp(llama.block, (weights, x), dy)


def _jax(rules: dict[str, str], devices: int) -> Any:
    """JAX fixes its number of devices when it starts, so it runs in a process of its own."""
    request = {
        "weights": CONFIG.weights(lambda shape, names: [shape, names])["blocks"][0],
        "x": [(1, TOKENS, CONFIG.width), llama.ACTIVATION],
        "rules": rules,
    }
    command = [sys.executable, "-P", str(Path(__file__).with_name("jax_block.py"))]
    return json.loads(
        subprocess.check_output(
            [*command, json.dumps(request)], env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
        )
    )


def run(session: Session) -> None:
    weights = CONFIG.initial_weights()["blocks"][0]
    x, dy = np.random.default_rng(0).standard_normal((2, 1, TOKENS, CONFIG.width), np.float32)
    tensors = models.parameters([weights, x], torch.float32)

    def in_pytorch() -> list[torch.Tensor]:
        y = models.llama_block(tensors[0], tensors[1], torch.arange(TOKENS))
        return [y.detach(), *torch.autograd.grad(y, models.leaves(tensors), torch.from_numpy(dy))]

    meshes = {
        "one device": {},
        "context": {"length": "axis"},
        "tensor": {"heads": "axis", "mlp": "axis"},
    }
    rows = []
    for name, rules in meshes.items():
        if not session.selects(f"block/{name}"):
            continue
        devices = session.threads if rules else 1
        specs = (CONFIG.names()["blocks"][0], llama.ACTIVATION, llama.ACTIVATION)
        jit = functools.partial(ma.jit, mesh=ma.Mesh(axis=devices), rules=rules, target="cpu")
        # Neither peer's time includes placing its inputs.
        placed = jit(lambda *trees: trees, in_specs=specs)(weights, x, dy)
        function = jit(_both_passes, in_specs=specs, out_specs=(specs[1], specs[:2]))
        y, (dweights, dx) = function(*placed)
        for ours, theirs in zip(
            [y, *(dweights[key] for key in weights), dx], in_pytorch(), strict=True
        ):
            error = float(abs(np.asarray(ours) - theirs.numpy()).max())
            session.check(f"block/{name}", Verdict(error, AGREEMENT * float(theirs.abs().max())))
        ours, pytorch = session.best([functools.partial(function, *placed), in_pytorch])
        jax = _jax(rules, devices)
        sent = function.lower(*placed).plan.bytes_sent
        rows.append(
            [
                name,
                *(f"{seconds:.2f}" for seconds in (ours, pytorch, jax["seconds"])),
                *(f"{seconds / ours:.2f}" for seconds in (pytorch, jax["seconds"])),
                *(f"{count / 2**20:.1f}" for count in (sent, jax["bytes_sent"])),
            ]
        )
    print_table(
        f"A block of width {CONFIG.width} on {TOKENS} tokens, forward and backward",
        [
            *("mesh", "meshattn, s", "PyTorch on one device, s", "JAX, s"),
            *("times PyTorch's speed", "times JAX's", "MiB sent", "JAX's"),
        ],
        rows,
    )


def _unrolled_step(layers: int) -> Any:
    config = llama.Config(layers=layers)
    arguments = (train.initial_state(config), next(train.batches(8, 256)), 0.0)
    return train.stepper(config, "mixed", target="cpu").lower(*arguments)


def depth(session: Session) -> None:
    """The whole of meshattn-compile on a training step, with no kernel cache."""
    rows = []
    steps = {"unrolled": _unrolled_step, "scan": stacked.large_step}
    for (name, step), layers in itertools.product(steps.items(), (32, 320)):
        if not session.selects(f"depth/{name}/{layers}"):
            continue
        source, artifact = session.folder / "model.mlir", session.folder / "model.mattn"
        source.write_text(step(layers).ir)
        call = functools.partial(session.uncached.compile, source, "cpu", artifact)
        taken = seconds(call)
        rows.append([f"{name}, {layers}", f"{taken:.1f}", artifact.stat().st_size // 1024])
    print_table("Compiling a training step", ["layers", "seconds", "artifact, KiB"], rows)
