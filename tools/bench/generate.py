"""transformers' `generate` with `attn_implementation="meshattn"`, in turn with SDPA."""

import importlib
import itertools
import statistics
import time
from typing import Any

import torch
import transformers

from bench.session import Session, print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
PROMPTS = 20, 4096
NEW_TOKENS = 32
SIDES = ("sdpa", "meshattn")


def _generate(model: Any, side: str, prompt: torch.Tensor, tokens: int) -> tuple[float, Any]:
    model.set_attn_implementation(side)
    start = time.perf_counter()
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
    )
    return time.perf_counter() - start, output


def _measure(session: Session, case: str, model: Any, text: torch.Tensor, length: int) -> list[str]:
    for side in SIDES:
        _generate(model, side, text[:, :7], 2)
    seconds: dict[str, list[float]] = {side: [] for side in SIDES}
    for turn in range(session.rounds if length < 1000 else 1):
        outputs = []
        for side in SIDES[:: 1 if turn % 2 else -1]:
            taken, output = _generate(model, side, text[:, :length], NEW_TOKENS)
            seconds[side].append(taken)
            outputs.append(output)
        # In bf16, rounding decides between tokens.
        if model.dtype == torch.float32 and not torch.equal(*outputs):
            session.wrong.append(f"{case}: the tokens differ from SDPA's")
    ratio = statistics.median(a / b for a, b in zip(*seconds.values(), strict=True))
    return [case, *(f"{statistics.median(x):.3f}" for x in seconds.values()), f"{ratio:.2f}"]


def run(session: Session) -> None:
    importlib.import_module("meshattn.transformers")
    rows = []
    for dtype, length in itertools.product(DTYPES, PROMPTS):
        if session.selects(case := f"{dtype}/prompt{length}"):
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
            words = " ".join(f"The number after {n} is {n + 1}." for n in range(400))
            text = tokenizer(words, return_tensors="pt").input_ids
            model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPES[dtype])
            rows.append(_measure(session, case, model, text, length))
    columns = ["case", "SDPA, s", "meshattn, s", "times SDPA's speed"]
    print_table(f"{MODEL}: a prompt, and {NEW_TOKENS} new tokens", columns, rows)
