"""`attn_implementation="meshattn"` on CUDA, against the same small model's eager attention."""

import pytest
import test_transformers
import torch
from hardware import DEVICE
from test_transformers import frameworks, same_generation, same_training  # noqa: F401

pytestmark = pytest.mark.slow


def models_and_batch(kind, **settings):
    ours, eager = (model.to(DEVICE) for model in test_transformers.pair(kind, **settings))
    return ours, eager, {name: x.to(DEVICE) for name, x in test_transformers.padded().items()}


def test_logits_gradients_and_greedy_text():
    for kind in "llama", "gpt2":
        ours, eager, batch = models_and_batch(kind)
        same_training(ours, eager, batch, batch["attention_mask"] == 1)
        prompts = {name: x[[0, 1, 3]] for name, x in batch.items()}
        same_generation(ours, eager, prompts, max_new_tokens=4)


def test_a_training_step_under_autocast():
    """Its logits and gradients are no further from those of f32 than eager attention's allow."""
    ours, eager, batch = models_and_batch("llama", head_dim=64)
    real = batch["attention_mask"] == 1
    labels = batch["input_ids"].masked_fill(~(real & real.roll(1, 1)), -100)

    def step(model, enabled):
        with torch.autocast(DEVICE, torch.bfloat16, enabled):
            result = model.train()(**batch, labels=labels, use_cache=False)
        gradients = torch.autograd.grad(result.loss, list(model.parameters()))
        return result.logits[real].float(), torch.cat([x.flatten() for x in gradients])

    steps = step(ours, True), step(eager, True), step(eager, False)
    for actual, theirs, exact in zip(*steps, strict=True):
        assert (actual - exact).norm() <= 2 * (theirs - exact).norm()
