"""Under torchrun with two processes: a split sequence against one process's eager attention."""

import sys

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

import meshattn.torch as mt
from harness.manual import run_examples
from meshattn.transformers import shard_batch

SMALL = {
    "vocab_size": 50,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}


def small(kind, implementation="meshattn", auto=AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SMALL, **settings)
    return auto.from_config(config, attn_implementation=implementation)


def mean(x):
    x = x.detach().clone()
    dist.all_reduce(x)
    return x / dist.get_world_size()


def check(model, loss, eager, batch):
    expected = eager(**batch, use_cache=False).loss
    expected.backward()
    torch.testing.assert_close(mean(loss), expected, rtol=1e-5, atol=0)
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        bound = 1e-4 * theirs.grad.abs().max().item()
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=bound)


def check_step(model, eager, batch, **keywords):
    loss = model(**shard_batch(batch, mesh, **keywords)).loss
    loss.backward()
    for parameter in model.parameters():
        parameter.grad = mean(parameter.grad)
    check(model, loss, eager, batch)


names = run_examples("transformers.md", "One sequence over several processes")
mesh, text, ids = names["mesh"], names["text"], names["ids"]
eager = AutoModelForCausalLM.from_pretrained(names["name"], attn_implementation="eager")
check(names["model"], names["loss"], eager, {"input_ids": ids, "labels": ids})
del names, eager

# Any further models from the hub.
for name in sys.argv[1:]:
    model, eager = (
        AutoModelForCausalLM.from_pretrained(name, attn_implementation=each, dtype=torch.float32)
        for each in ("meshattn", "eager")
    )
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    check_step(model, eager, {"input_ids": tokens, "labels": tokens})

torch.manual_seed(1)
ids = torch.randint(1, 50, (2, 21))
real = torch.ones_like(ids)
real[0, :3] = real[1, -6:] = 0
labels = ids.masked_fill((real == 0) | (real.roll(1, 1) == 0), -100)
padded = {"input_ids": ids, "attention_mask": real, "labels": labels}
positions = torch.cat([torch.arange(n) for n in (9, 2, 10)])[None]
packed = {"input_ids": ids, "position_ids": positions, "labels": ids}

check_step(small("llama"), small("llama", "eager"), padded, strategy="ring")
model, eager = (small("gemma2", each, sliding_window=4) for each in ("meshattn", "eager"))
model.gradient_checkpointing_enable()
check_step(model, eager, packed, order="striped", strategy="ulysses")

encoder, eager = (small("bert", each, AutoModel).eval() for each in ("meshattn", "eager"))
batch = {"input_ids": ids, "attention_mask": real}
hidden = encoder(**shard_batch(batch, mesh, order="contiguous")).last_hidden_state
torch.testing.assert_close(mt.unshard(hidden, mesh)[:, :21], eager(**batch)[0], rtol=0, atol=1e-4)

# The processes' generators differ, and attention needs one seed.
model = small("llama", attention_dropout=0.5)
torch.manual_seed(dist.get_rank())
assert model(**shard_batch(padded, mesh)).loss.isfinite()
with pytest.raises(ValueError, match="disagree on dropout"):
    model.train(dist.get_rank() == 0)(**shard_batch(padded, mesh))

for batch, error, message in [
    ({"labels": ids}, ValueError, "either input_ids or inputs_embeds"),
    ({"input_ids": ids, "pixel_values": ids}, ValueError, "cannot split 'pixel_values'"),
    ({"input_ids": ids, "labels": ids[:, 1:]}, ValueError, r"labels must be .* \(2, 20\)"),
    ({"input_ids": ids + dist.get_rank()}, ValueError, "disagree on the batch's input_ids"),
    ({"input_ids": ids[:, dist.get_rank() :]}, ValueError, r"\[2, 21\] .* \[2, 20\]"),
    ({"input_ids": ids if dist.get_rank() else None}, ValueError, "either input_ids"),
    ({"input_ids": ids.tolist()}, TypeError, "input_ids must be a tensor"),
]:
    with pytest.raises(error, match=message):
        shard_batch(batch, mesh)
with pytest.raises(TypeError, match="must be a DeviceMesh"):
    shard_batch(padded, None)
for model, message in [
    (small("llama", "eager"), "needs a model with attn_implementation='meshattn'"),
    (small("llama", "sdpa"), "needs a model with attn_implementation='meshattn'"),
    (small("gpt_neox_japanese"), "computes with the mask"),
    (small("lfm2", layer_types=["conv", "full_attention"]), "with conv layers"),
    (small("t5", auto=AutoModel, num_decoder_layers=1).encoder, "position bias"),
]:
    with pytest.raises(ValueError, match=message):
        model(**shard_batch({"input_ids": ids}, mesh))
model = small("llama")
cache = model(ids).past_key_values
with pytest.raises(ValueError, match="takes no cache"):
    model(**shard_batch(padded, mesh), past_key_values=cache)

print("all checked")
dist.destroy_process_group()
