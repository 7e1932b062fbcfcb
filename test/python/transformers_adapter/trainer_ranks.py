"""Trains and evaluates, and saves what came of it. Alone, it is transformers' eager Trainer.

Under torchrun with two or four processes it is ours, with the same global batches.
"""

import os
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, LlamaConfig, TrainingArguments

from meshattn.transformers import Trainer, shard_batch

FOLDER, CASES = Path(sys.argv[1]), sys.argv[2:]
PROCESSES = int(os.environ.get("WORLD_SIZE", "1"))
GROUPS = max(PROCESSES // 2, 1)

generator = torch.Generator().manual_seed(0)
ROWS = [torch.randint(1, 50, (5 + n * 7 % 23,), generator=generator) for n in range(16)]
DATA = [{"input_ids": row, "labels": row} for row in ROWS]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(DATA)


def padded(rows):
    def pad(value):
        return torch.nn.utils.rnn.pad_sequence([x["input_ids"] for x in rows], True, value)

    return {"input_ids": pad(0), "attention_mask": pad(0) != 0, "labels": pad(-100)}


def new_model(case):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=50, num_hidden_layers=2, initializer_range=0.2, **sizes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    if case == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    return model


def arguments(case, **others):
    settings = {
        "use_cpu": True,
        "per_device_train_batch_size": 2 // GROUPS,
        "per_device_eval_batch_size": 4 // GROUPS,
        "gradient_accumulation_steps": 2,
        "max_steps": 3,
        "optim": "sgd",
        "learning_rate": 0.1,
        "logging_steps": 1,
        "save_steps": 2,
        "include_num_input_tokens_seen": "non_padding",
        "average_tokens_across_devices": case != "own counts",
        "disable_tqdm": True,
    }
    return TrainingArguments(str(FOLDER / f"{case} on {PROCESSES}"), **settings | others)


def new_trainer(case):
    packs = case == "packed" and PROCESSES > 1
    keywords = {
        "model": new_model(case),
        "args": arguments(case),
        "train_dataset": Stream() if case == "stream" else DATA,
        "data_collator": transformers.DataCollatorWithFlattening() if packs else padded,
    }
    if case == "packed":
        keywords["model"].gradient_checkpointing_enable()
    if PROCESSES == 1:
        return transformers.Trainer(**keywords)
    return Trainer(**keywords, context_parallel=2)


def steps_of(trainer):
    steps = [x for x in trainer.state.log_history if "grad_norm" in x]
    names = ("loss", "grad_norm", "num_input_tokens_seen")
    return {name: torch.tensor([float(x[name]) for x in steps]) for name in names}


def outcome(case):
    trainer = new_trainer(case)
    trainer.train()
    found = steps_of(trainer) | {"eval_loss": torch.tensor(trainer.evaluate(DATA)["eval_loss"])}
    found |= {name: x.detach() for name, x in trainer.model.named_parameters()}
    if case == "plain":
        # The last batch is short.
        predicted = trainer.predict(DATA[:7])
        real = torch.tensor(predicted.label_ids) != -100
        found["logits"] = torch.tensor(predicted.predictions)[real]
        trainer.data_collator = lambda rows: {"input_ids": padded(rows)["input_ids"]}
        found["unlabelled"] = torch.tensor(trainer.predict(DATA[:7]).predictions)[real]
        resumed = new_trainer(case)
        resumed.train(f"{resumed.args.output_dir}/checkpoint-2")
        found["resumed"] = steps_of(resumed)["loss"]
    return found


def check_refusals():
    class ByHand(transformers.Trainer):
        def compute_loss(self, model, inputs, *rest, **keywords):
            share = shard_batch(inputs, init_device_mesh("cpu", (PROCESSES,)), model=model)
            return super().compute_loss(model, share, *rest, **keywords)

    model = new_model("plain")
    with pytest.raises(ValueError, match=r"use meshattn\.transformers\.Trainer"):
        ByHand(model, arguments("by hand"), padded, DATA).train()
    with pytest.raises(ValueError, match="=3 must divide the number of processes"):
        Trainer(model, arguments("three"), context_parallel=3)
    with pytest.raises(ValueError, match="cannot be used with label_smoothing_factor"):
        Trainer(model, arguments("smooth", label_smoothing_factor=0.1), context_parallel=2)


outcomes = {case: outcome(case) for case in CASES}
if os.environ.get("RANK", "0") == "0":
    torch.save(outcomes, FOLDER / f"{PROCESSES}.pt")
if PROCESSES > 1:
    check_refusals()
    torch.distributed.destroy_process_group()
