"""`attn_implementation="meshattn"` against the same model's eager attention."""

import copy
import json
from pathlib import Path

import pytest

from harness.manual import run_examples

HUB = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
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
    "bos_token_id": None,
    "eos_token_id": None,
}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 0.5},
    "gpt_oss": {"sliding_window": 5} | EXPERTS,
    "llama4_text": {"attention_chunk_size": 4, "intermediate_size_mlp": 32} | EXPERTS,
}


@pytest.fixture(scope="module", autouse=True)
def frameworks():
    """Imported only by the processes that run these tests."""
    global torch, transformers, masking_utils, attend, recorded_runs
    import torch
    import transformers
    from torch_ranks import recorded_runs
    from transformers import masking_utils

    import meshattn.transformers  # noqa: F401

    attend = transformers.AttentionInterface()["meshattn"]


@pytest.fixture
def calls(monkeypatch):
    """The names of the tensors that each call of attention was given, beside q, k and v."""
    from meshattn.transformers import _attention as module

    seen = []

    def spy(function):
        def spied(*arguments, **keywords):
            if (result := function(*arguments, **keywords)) is not None:
                given = arguments[3] if len(arguments) > 3 else keywords
                seen.append({name for name, x in given.items() if torch.is_tensor(x)})
            return result

        return spied

    monkeypatch.setattr(module, "attention", spy(module.attention))
    monkeypatch.setattr(module._shortcut, "attend", spy(module._shortcut.attend))
    return seen


def is_tags(calls):
    return calls and not any(names & {"bias", "mask"} for names in calls)


def pair(kind, auto="AutoModelForCausalLM", **settings):
    """A small random model under each attention."""
    settings = SMALL | DECODERS.get(kind, {}) | settings
    models = []
    for implementation in "meshattn", "eager":
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings))
        model = getattr(transformers, auto).from_config(config, attn_implementation=implementation)
        models.append(model.eval())
    return models


def padded(length=13):
    """Rows that are whole, padded on the left, on the right, and with a hole."""
    ids = torch.randint(1, 50, (4, length), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    mask[1, :3] = mask[2, -4:] = mask[3, 5:7] = 0
    return {"input_ids": ids, "attention_mask": mask}


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=3e-5 * expected.abs().max().item())


def same_training(ours, eager, batch, real):
    """The outputs of the real tokens, and all the gradients that those give."""
    outputs = [model(**batch)[0][real] for model in (ours, eager)]
    close(*outputs)
    for output in outputs:
        output.square().mean().backward()
    gradients = [
        torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
        for model in (ours, eager)
    ]
    close(*gradients)


def same_generation(ours, eager, batch, **settings):
    settings |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (model.generate(**batch, **settings) for model in (ours, eager))
    assert actual.sequences.tolist() == expected.sequences.tolist()
    close(torch.stack(actual.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("name", HUB)
def test_hub_model_gives_eager_logits_and_text(name, calls):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    ours, eager = (
        transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation=implementation, dtype=torch.float32
        )
        for implementation in ("meshattn", "eager")
    )
    texts = ["The capital of France is", "Once upon a time, in a house by the sea, there"]
    for side in "right", "left":
        batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        real = batch.attention_mask == 1
        with torch.no_grad():
            close(ours(**batch).logits[real], eager(**batch).logits[real])
    same_generation(ours, eager, batch, max_new_tokens=6, pad_token_id=tokenizer.pad_token_id)
    assert is_tags(calls)


@pytest.mark.parametrize("kind", DECODERS)
def test_padded_training(kind, calls):
    batch = padded()
    same_training(*pair(kind), batch, batch["attention_mask"] == 1)
    assert is_tags(calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", DECODERS)
def test_generation(kind, cache, calls):
    batch = {name: x[[0, 1, 3]] for name, x in padded(8).items()}
    same_generation(*pair(kind), batch, max_new_tokens=4, cache_implementation=cache)
    assert is_tags(calls)


def test_a_cache_is_read_where_it_lies():
    cache = torch.zeros(3, 2, 12, 16)[:, :, :9]
    with recorded_runs() as runs:
        attend(torch.nn.Module(), torch.zeros(3, 4, 1, 16), cache, cache, s_aux=torch.zeros(4))
    assert runs[0].addresses[1:3] == [cache.data_ptr()] * 2 and not runs[0].copies


def test_chunked_prefill_with_no_padding_passes_no_tensors(calls):
    batch = {"input_ids": padded()["input_ids"]}
    same_generation(*pair("llama"), batch, max_new_tokens=2, prefill_chunk_size=5)
    assert calls and not any(calls)


@pytest.mark.parametrize("told_by", ["positions", "positions and a cache", "a mask", "offsets"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "llama4_text"])
def test_packed_documents_do_not_see_each_other(kind, told_by, calls):
    ours, eager = pair(kind, attn_temperature_tuning=False)
    # Chunks count from a document's start only where transformers has found the documents.
    lengths = [7, 1, 9] if kind != "llama4_text" or told_by == "positions" else [8, 4, 5]
    ids = padded(17)["input_ids"][:1]
    batch = {"input_ids": ids, "position_ids": torch.cat([torch.arange(n) for n in lengths])[None]}
    if told_by == "a mask":
        batch["attention_mask"] = torch.ones_like(ids)
    if told_by == "offsets":
        offsets = torch.tensor([0, *lengths]).cumsum(0).int()
        batch |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        # Rotary embeddings see only differences.
        del batch["position_ids"]
    with torch.no_grad():
        apart = torch.cat([eager(part).logits for part in ids.split(lengths, dim=1)], dim=1)
        close(ours(**batch, use_cache=told_by != "positions").logits, apart)
    assert is_tags(calls)


def test_a_repeated_position_starts_a_document_only_at_the_least():
    ours, eager = pair("llama")
    batch = padded() | {"position_ids": torch.tensor([[0, 1, 2, 3, *[4] * 6, 7, 8, 9]])}
    same_training(ours, eager, batch, batch["attention_mask"] == 1)

    ids, lengths = batch["input_ids"][:1], [1, 1, 6, 1, 4]
    positions = torch.cat([torch.arange(n) for n in lengths])[None] + 2
    apart = torch.cat([eager(part).logits for part in ids.split(lengths, dim=1)], dim=1)
    close(ours(ids, position_ids=positions).logits, apart)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("bert", {}), ("modernbert", {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2})],
)
def test_encoder(kind, settings, calls):
    batch = padded()
    same_training(*pair(kind, "AutoModel", **settings), batch, batch["attention_mask"] == 1)
    assert is_tags(calls)


def test_cross_attention_and_position_bias(calls):
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_decoder_layers": 2}
    ours, eager = pair("t5", "AutoModelForSeq2SeqLM", decoder_start_token_id=0, **sizes)
    batch = padded()
    same_generation(ours, eager, batch, max_new_tokens=3)
    same_training(ours, eager, batch | {"decoder_input_ids": batch["input_ids"][:, :5]}, ...)
    assert all("bias" in names and "mask" not in names for names in calls)


def test_model_that_makes_no_mask(calls):
    ours, eager = pair("vit", "AutoModel", image_size=8, patch_size=2)
    same_training(ours, eager, {"pixel_values": torch.randn(2, 3, 8, 8)}, ...)
    assert calls and not any(calls)


def test_model_with_attention_of_its_own_gets_the_eager_mask(calls):
    batch = padded()
    ours, eager = pair("bloom")
    close(ours(**batch).logits, eager(**batch).logits)
    assert not calls


@pytest.mark.parametrize("additive", [False, True])
def test_callers_own_mask(additive):
    ours, eager = pair("llama")
    ids = padded()["input_ids"]
    visible = (torch.rand(4, 1, 13, 13) < 0.5) | torch.eye(13, dtype=torch.bool)
    bias = torch.where(visible, 0, torch.finfo(torch.float32).min)
    mask = bias if additive else visible
    close(ours(ids, attention_mask=mask).logits, eager(ids, attention_mask=bias).logits)


@pytest.mark.parametrize("rule", ["or", "and", "images", "no images"])
def test_other_rules_are_made_dense(rule, calls):
    batch = padded()
    blocks = torch.full((4, 13), -1)
    if rule == "images":
        blocks[:, 7:10] = 0
    overlay = {
        "or": {"or_mask_function": lambda b, h, q, k: k < 5},
        "and": {"and_mask_function": lambda b, h, q, k: (q - k) % 3 == 0},
    }.get(rule, {"block_sequence_ids": blocks})
    logits = []
    for model in pair("llama"):
        embeds = torch.empty(4, 13, 0)
        mask = masking_utils.create_causal_mask(
            model.config, embeds, batch["attention_mask"], None, **overlay
        )
        logits.append(model(batch["input_ids"], mask).logits[batch["attention_mask"] == 1])
    close(*logits)
    assert bool(is_tags(calls)) == (rule == "no images")


def test_chunks_that_do_not_restart_with_each_document():
    documents = torch.tensor([[0] * 6 + [1] * 7, [0] * 3 + [1] * 10])
    rule = masking_utils.and_masks(
        masking_utils.chunked_causal_mask_function(4, torch.tensor([0, 1])),
        masking_utils.packed_sequence_mask_function(documents),
    )
    arguments = {"batch_size": 2, "q_length": 13, "kv_length": 13, "mask_function": rule}
    mask = transformers.AttentionMaskInterface()["meshattn"](**arguments)
    assert not torch.is_tensor(mask)
    q, k, v = torch.randn(3, 2, 4, 13, 16)
    weights = (q @ k.mT / 4 + masking_utils.eager_mask(**arguments)).softmax(-1)
    close(attend(torch.nn.Module(), q, k, v, mask)[0], (weights @ v).transpose(1, 2))


def test_a_mask_that_the_model_writes_to():
    ours, eager = pair("llama")
    ids, logits = padded()["input_ids"], []
    for model in ours, eager:
        mask = masking_utils.create_causal_mask(model.config, torch.empty(4, 13, 0), None, None)
        mask = mask.clone() if model is eager else mask
        mask[..., 1:, 0] = -torch.inf
        logits.append(model(ids, mask).logits)
    close(*logits)


def test_a_sink_for_each_query():
    q, k, v = torch.randn(3, 2, 4, 9, 16)
    sinks = torch.randn(2, 4, 9, 1)
    weights = torch.cat([q @ k.mT / 4, sinks], dim=-1).softmax(-1)[..., :-1]
    close(attend(torch.nn.Module(), q, k, v, None, sinks=sinks)[0], (weights @ v).transpose(1, 2))


def test_dropout_follows_torchs_generator_through_checkpointing():
    model, _ = pair("llama", attention_dropout=0.5)
    batch = padded() | {"labels": padded()["input_ids"], "use_cache": False}

    def gradient(seed):
        torch.manual_seed(seed)
        model.train().zero_grad()
        model(**batch).loss.backward()
        return model.model.embed_tokens.weight.grad

    first = gradient(0)
    assert not torch.allclose(gradient(1), first, atol=1e-3)
    model.gradient_checkpointing_enable()
    close(gradient(0), first)


def test_autocast():
    ours, eager = pair("llama")
    batch = padded()
    real = batch["attention_mask"] == 1
    exact = eager(**batch).logits[real]
    with torch.autocast("cpu", torch.bfloat16):
        errors = [(model(**batch).logits[real] - exact).abs().max() for model in (ours, eager)]
    assert errors[0] <= 2 * errors[1]


@pytest.mark.long
def test_compiled_decode_from_a_static_cache():
    ours, eager = pair("gemma2")
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend="aot_eager")
    batch = {name: x[:2] for name, x in padded(8).items()}
    same_generation(ours, eager, batch, max_new_tokens=3, cache_implementation="static")


@pytest.mark.parametrize("graph", ["whole", pytest.param("may break", marks=pytest.mark.long)])
def test_training_compiles(graph):
    ours, eager = pair("mistral", num_hidden_layers=1)
    batch = padded() | {"use_cache": False}
    compiled = torch.compile(ours, fullgraph=graph == "whole", backend="aot_eager")
    same_training(compiled, eager, batch, batch["attention_mask"] == 1)


def test_refusals():
    q = torch.zeros(1, 4, 6, 16)
    for mask, others, message in [
        (None, {"output_attentions": True}, "stores no attention weights"),
        (None, {"block_indices": torch.zeros(1, 6, 2)}, "only with their mask"),
        (torch.ones(1, 7, dtype=torch.int64), {}, r"torch.int64 of shape \(1, 7\)"),
        (None, {"cu_seq_lens_q": torch.tensor([0, 2])}, "there are 2 and 6"),
    ]:
        with pytest.raises(ValueError, match=message):
            attend(torch.nn.Module(), q[:, :, :2], q, q, mask, **others)


def test_the_manuals_example(capsys):
    run_examples("transformers.md")
    assert "The capital of France is the" in capsys.readouterr().out


def test_transformers_is_optional(python):
    script = """
        sys.modules["torch"] = None
        try:
            import meshattn.transformers
        except ImportError as error:
            print(error)
    """
    assert "meshattn[transformers]" in python(script)


@pytest.mark.parametrize("kind", ["deepseek_v32", "gemma4_text"])
def test_sparse_attention_and_wide_heads(kind, calls):
    from transformers_models import RECENT

    ours, eager = pair(kind, **RECENT[kind])
    batch = padded()
    same_training(ours, eager, batch, batch["attention_mask"].bool())
    assert all(("key_indices" in names) == (kind == "deepseek_v32") for names in calls)
    same_generation(ours, eager, {name: x[:2] for name, x in batch.items()})


def test_sequence_split_over_two_processes(request, torchrun):
    options = ["--long"] if request.config.option.long else []
    output = torchrun(2, Path(__file__).with_name("transformers_ranks.py"), *options)
    assert output.count("all checked") == 2


@pytest.mark.long
def test_no_causal_model_type_is_split_wrongly(torchrun):
    output = torchrun(2, Path(__file__).with_name("transformers_sweep.py"))
    counts = json.loads(output.splitlines()[-1])
    assert "wrong" not in counts and counts["right"] >= 105, output
