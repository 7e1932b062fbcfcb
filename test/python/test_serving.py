"""The Mixtral-style example against PyTorch on one device, and what its plans say."""

import sys

import mixtral
import numpy as np
import plan_mixtral
import pytest
import serve
import torch
from mixtral import Config
from serve import LAYOUTS, Server
from test_models import assert_within_bound
from torch.nn import functional

import meshattn as ma
from devtool.environment import ROOT
from harness import models

CPU = {"target": "cpu"}
SM_80 = {"target": "sm_80", "emulate": True}
SM_90 = {"target": "sm_90", "emulate": True}
LONG = pytest.mark.long


def served(config, weights, layout, shape, steps, **options):
    """The tokens of a prompt and its greedy continuation, and the logits at each of them."""
    batch, length = shape
    server = Server(config, LAYOUTS[layout], batch, length + steps, **options)
    weights = server.place(weights)
    tokens = [np.random.default_rng(1).integers(config.vocabulary, size=shape, dtype=np.int32)]
    logits = [np.asarray(server.prefill(weights, server.caches, tokens[0], every_position=True))]
    for _ in range(steps):
        tokens.append(logits[-1][:, -1:].argmax(-1).astype(np.int32))
        logits.append(np.asarray(server.decode(weights, server.caches, tokens[-1])))
    assert all(cache.lengths.tolist() == [length + steps] * batch for cache in server.caches)
    return torch.tensor(np.concatenate(tokens, 1)).long(), np.concatenate(logits, 1)


@pytest.mark.parametrize(
    ("layout", "shape", "steps", "options"),
    [
        ("context_expert", (1, 2048), 32, CPU),
        ("context_expert", (1, 2047), 32, CPU),
        ("tensor", (2, 37), 3, CPU),
        ("expert", (2, 37), 3, CPU | {"page_size": 2}),
        ("context_expert", (1, 23), 2, SM_80),
        pytest.param("context_expert", (2, 130), 4, SM_90, marks=LONG),
    ],
)
def test_logits_match_pytorch(layout, shape, steps, options):
    config = Config(layers=1 if options is SM_80 else 2)
    weights = config.random_weights()
    tokens, logits = served(config, weights, layout, shape, steps, **options)
    with torch.no_grad():
        assert_within_bound([logits], lambda given: models.mixtral(given, tokens)[:1], weights)


@pytest.mark.parametrize(
    ("shape", "steps", "options"),
    [
        ((1, 2047), 32, CPU),
        pytest.param((1, 2048), 32, CPU, marks=LONG),
        pytest.param((1, 23), 32, SM_80, marks=LONG),
    ],
)
def test_logits_with_int8_cache_and_weights(shape, steps, options):
    config, length = Config(), shape[1]
    weights = config.random_weights()
    int8 = mixtral.quantized(weights)
    tokens, logits = served(
        config, int8, "context_expert", shape, steps, quantize="int8", **options
    )

    def compare(weights, **rounding):
        """Each token's relative error, and in each layer its three best experts."""
        routers, given = [], models.parameters(weights)
        with torch.no_grad():
            wanted = models.mixtral(given, tokens, router_logits=routers, **rounding)[0].numpy()[0]
        errors = np.linalg.norm(logits[0] - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
        scores, ids = (x.numpy() for x in torch.cat(routers).topk(3))
        return errors, np.sort(ids[..., :2]), scores[..., 1] - scores[..., 2]

    # PyTorch rounds the same numbers, though a key on the edge may go to the other integer.
    rounded = models.map_leaves(lambda w: w.dequantize() if hasattr(w, "axes") else w, int8)
    errors, experts, _ = compare(rounded, int8_from=length)
    assert errors.max() < 2e-4
    # The bounds of docs/serving.md.
    errors, exact_experts, margins = compare(weights)
    changes = (experts != exact_experts).any(-1)
    is_rerouted = changes.any(0)
    assert errors[~is_rerouted].max() < 0.03
    assert (margins[changes.argmax(0), np.arange(len(errors))][is_rerouted] < 0.05).all()
    for each in errors[:length], errors[length:]:
        assert np.median(each) < 0.015
        assert (each < 0.03).mean() > 0.9


def test_the_last_position_is_the_default():
    config = Config(layers=1)
    server = Server(config, LAYOUTS["context_expert"], 2, 40, **CPU)
    arguments = config.random_weights(), server.caches, np.arange(74, dtype=np.int32).reshape(2, 37)
    every = np.asarray(server.prefill(*arguments, every_position=True))
    np.testing.assert_allclose(server.prefill(*arguments), every[:, -1:], atol=1e-5)


@pytest.mark.parametrize(
    ("layers", "length", "device"), [(2, 61, CPU), pytest.param(1, 21, SM_80, marks=LONG)]
)
def test_a_training_step_gives_the_gradients_of_one_device(layers, length, device):
    config, routing = Config(layers=layers), {"capacity_factor": 1.0, "capacity_groups": 2}
    weights = config.random_weights()
    tokens, labels = np.random.default_rng(2).integers(256, size=(2, 2, length), dtype=np.int32)
    rules = [
        ("batch", "data"),
        ("length", "expert"),
        ("expert", "expert"),
        ("embed", ("data", "expert")),
        ("embed", "data"),
    ]
    value, gradients = ma.jit(
        lambda *arguments: ma.value_and_grad(mixtral.loss)(*arguments, **routing),
        mesh=ma.Mesh(data=2, expert=2),
        rules=rules,
        in_specs=(config.names(), ("batch", "length"), ("batch", "length")),
        **device,
    )(weights, tokens, labels)
    assert gradients["blocks"][0]["gate"].spec == ("expert", "data", None)
    assert gradients["blocks"][0]["query"].spec == (None, None, ("data", "expert"))

    def step(given, routing=routing):
        logits, losses = models.mixtral(given, torch.tensor(tokens).long(), **routing)
        loss = functional.cross_entropy(logits.flatten(0, 1), torch.tensor(labels).long().flatten())
        loss = loss + 0.02 * losses.sum()
        return [loss, *torch.autograd.grad(loss, models.leaves(given))]

    assert_within_bound([value, *ma.tree_leaves(gradients)], step, weights)
    # Tokens did drop.
    assert abs(step(models.parameters(weights), {})[0].item() - float(value)) > 1e-3


@pytest.mark.parametrize("options", [{}, {"quantize": "int8", "page_size": 16}])
def test_what_a_step_sends_does_not_depend_on_the_cache(options):
    config = Config(layers=1)

    def plan(max_length):
        server = Server(config, LAYOUTS["context_expert"], 2, max_length, **options, **CPU)
        tokens = ma.ShapeDtype((2, 1), "int32")
        return server.decode.lower(config.shapes(), server.caches, tokens).plan

    short, long = plan(2047), plan(1 << 20)
    assert short.collectives == long.collectives
    # One merges attention's partials, and one adds up the experts.
    assert short.count() == 2
    assert long.seconds.attention > 100 * short.seconds.attention


@LONG
def test_the_table_of_predictions_is_current():
    assert "\n".join(plan_mixtral.table()) in (ROOT / "docs/serving.md").read_text()


def test_the_demo_agrees_with_one_device(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["serve.py", "--prompt=37", "--steps=3"])
    serve.main()
    lines = capsys.readouterr().out.splitlines()
    assert lines[1] == lines[3]
    assert float(lines[-1].split()[-1]) < 1e-4
