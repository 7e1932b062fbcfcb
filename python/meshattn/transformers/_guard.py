"""Finds how a model's batches are to be split, or why they cannot be.

Which batches it tries depends on the model, and hardly on the caller's batch. So a first batch that
is short or plain hides nothing, and processes that FSDP joins call the model equally often.
"""

import contextlib
import inspect
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshattn.transformers._call import HARMLESS
from meshattn.transformers._indexers import INDEXER_WRAPPERS
from meshattn.transformers._orders import Layer
from meshattn.transformers._probe import (
    Comparison,
    Contagion,
    Probe,
    Recording,
    RefusalError,
    Steps,
)
from meshattn.transformers._share import (
    COUNTING,
    IGNORED_LABEL,
    PACKING,
    PADDING,
    Conventions,
    balancing_loss,
    inputs_of,
    share_of,
)
from meshattn.transformers._wrapping import wrap

# The short batch, and its two shares, which end in padding. No layer is likely to have these sizes.
ROWS, LENGTH = 3, 29
_FIRST = (0, 1, 4, 6, 7, 8, 12, 15, 16, 19, 21, 22, 25, 26, 27, 29, 30)
SHARES = _FIRST, tuple(n for n in range(2 * len(_FIRST)) if n not in _FIRST)
# The long row has at least this many tokens, and its positions reach at least this far.
LONG, FAR = 2053, 2**18
# With no gradients, a row of this many shares takes about the memory of a training step.
MOST_SHARES = 8


@dataclass
class Verdict:
    conventions: Conventions
    # The most tokens in a batch that it holds for.
    tokens: float
    # Whether a random number decides which layers run.
    skips_layers: bool
    # Of the model's parameters, and the options that a call may set freely.
    defaults: dict[str, Any]
    harmless: tuple[str, ...]
    # The attention that sees furthest, if there is any.
    widest: Layer | None
    # Why the rows of a share cannot each have other tokens, if they cannot.
    fault_by_row: str | None


_verdicts: weakref.WeakKeyDictionary[torch.nn.Module, dict[object, Verdict]]
_verdicts = weakref.WeakKeyDictionary()


class Guard:
    """For one model, and batches of the same kind as this one."""

    def __init__(self, model: torch.nn.Module, batch: Mapping[str, Any], processes: int) -> None:
        # DistributedDataParallel would expect a backward pass.
        while isinstance(model, torch.nn.parallel.DistributedDataParallel) or (
            "_orig_mod" in model._modules
        ):
            (model,) = model.children()
        self.model, self.batch, self.processes = model, batch, processes
        self.tokens = inputs_of(batch).shape[:2].numel()
        known = (*PADDING, *PACKING, "num_items_in_batch")
        self.options = {name: x for name, x in batch.items() if name not in known}
        self.entries = (batch.keys() & PADDING.keys()) - {"attention_mask", "position_ids"}
        layers = [model]
        for layer in layers:
            layers += [each for each in layer._modules.values() if each is not None]
        self.modules = frozenset(map(id, layers))
        modes = tuple((type(layer), layer.training) for layer in layers)
        # A number, such as a temperature, may change at every step.
        flags = {n: x if isinstance(x, (bool, str)) else bool(x) for n, x in self.options.items()}
        self.kind = self.modules, modes, frozenset(self.entries), frozenset(flags.items())

    def earlier_verdict(self) -> Verdict | None:
        verdict = _verdicts.get(self.model, {}).get(self.kind)
        return verdict if verdict and self.tokens <= verdict.tokens else None

    def check(self) -> Verdict:
        wrap(self.model, {"load_balancing_loss_func": balancing_loss})
        wrap(self.model, INDEXER_WRAPPERS)
        try:
            verdict = _Check(self).run()
        except RefusalError as error:
            message = f"a sequence cannot be split over this model: {error}"
            raise ValueError(message) from error.__cause__
        _verdicts.setdefault(self.model, {})[self.kind] = verdict
        return verdict


class _Check:
    def __init__(self, guard: Guard) -> None:
        self.guard, self.model = guard, guard.model
        self.inputs = inputs_of(guard.batch)
        self.device = self.inputs.device
        if self.device.type == "cpu":
            # A wrapper may be what moves the batch.
            self.device = next(self.model.parameters(), self.inputs).device
        inner = getattr(self.model, "_fsdp_wrapped_module", self.model)
        self.parameters = inspect.signature(inner.forward).parameters
        self.generator = torch.Generator().manual_seed(0)
        self.read_greatest_position = False
        self.steps = Steps()

    def run(self) -> Verdict:
        conventions = self._first_that_holds(self._conventions())
        self._compare_packed(conventions)
        self._compare_long(conventions)
        harmless = self._harmless_options(conventions)
        fault_by_row = self._compare_by_row(conventions)
        self._compare_second_step(conventions)

        # Forward jumps, and no mask.
        batch = self._short_batch() | {"position_ids": self._range(LENGTH) * 8 // 7}
        whole = Probe(self.model, self._arguments(batch, conventions))
        whole.run()
        is_own = all(id(module) in self.guard.modules for _, module, _ in whole.calls)
        separating = {given["causal"] for _, _, given in whole.calls if "q_segments" in given}
        conventions = replace(
            conventions,
            jumps_separate=tuple(sorted(separating)),
            reads_greatest_position=self.read_greatest_position,
            modules=self.guard.modules if is_own else None,
        )
        unlucky = whole
        if whole.operators.drew_one_number:
            unlucky = Probe(self.model, whole.arguments)
            unlucky.draw = 0.0
            unlucky.run()
        # Processes with other batches would not join a second check's collectives.
        is_last = whole.operators.communicated and dist.get_world_size() > self.guard.processes
        tokens = float("inf") if is_last else max(LONG, 2 * self.guard.tokens)
        defaults = {
            n: None if x.default is x.empty else x.default for n, x in self.parameters.items()
        }
        skips_layers = len(unlucky.calls) != len(whole.calls)
        widest = max(whole.attention_layers, key=Layer.reach, default=None)
        return Verdict(conventions, tokens, skips_layers, defaults, harmless, widest, fault_by_row)

    def _conventions(self) -> Iterator[Conventions]:
        """The ways to count positions, the usual first."""
        for counting in COUNTING:
            yield Conventions(counting)
        yield from (Conventions(first_position=first) for first in (1, 2))
        if "input_ids" in self.guard.entries:
            for padding in self._settings("pad_token_id"):
                yield Conventions("real tokens", padding + 1, padding)

    def _first_that_holds(self, candidates: Iterator[Conventions]) -> Conventions:
        batch = self._short_batch()
        real = torch.ones(ROWS, LENGTH, dtype=torch.int64, device=self.device)
        real[0, :5] = real[1, -7:] = real[2, 9:12] = 0
        padded = batch | {"attention_mask": real}
        faults = []
        for conventions in candidates:
            if not (whole := self._compare(padded, conventions)).fault:
                break
            faults.append(whole.fault)
        else:
            # One that differs even with given positions is the better one to name.
            given = padded | {"position_ids": self._range(LENGTH)}
            raise RefusalError(self._compare(given, Conventions()).fault or faults[0])

        self._require_no_mixing(whole)
        if (fault := whole.other_total()) and self.guard.entries & {"labels", "shift_labels"}:
            conventions = replace(conventions, shifts_labels=False)
            if not self._compare(padded, conventions).other_total():
                fault = None
        if fault:
            raise RefusalError(fault)
        self._require(batch, conventions)
        return conventions

    def _compare_packed(self, conventions: Conventions, **options: Any) -> None:
        """Documents that start at an offset, and shares that are most unlike each other."""
        batch = self._short_batch(alike=list(SHARES[1][:-3])) | options
        batch["position_ids"] = (self._range(LENGTH) % 11 + 2).repeat(ROWS, 1)
        for name in batch.keys() & {"labels", "shift_labels"}:
            # A new model's loss is about the same for every token, however they are weighted or
            # shifted. So only one token has a label, and it is the first of its share.
            batch[name] = batch[name].where(self._range(LENGTH) == SHARES[1][0], IGNORED_LABEL)
            # The tokens' own losses vanish, which leaves any smaller term to be seen.
            batch["num_items_in_batch"] = torch.tensor(2**40, device=self.device)
        self._require(batch, conventions)

    def _compare_by_row(self, conventions: Conventions) -> str | None:
        """As under a layout. A model may read one row's positions, and use them for all."""
        held = torch.outer(torch.arange(ROWS) + 2, torch.arange(len(_FIRST))) % LENGTH
        try:
            return self._compare(self._short_batch(), conventions, [held]).fault
        except RefusalError as error:
            return str(error)

    def _harmless_options(self, conventions: Conventions) -> tuple[str, ...]:
        """The routers' loss is often asked for in the call, so it is tried beforehand."""
        name = "output_router_logits"
        if not self.guard.options.get(name) and 0 in self._settings(name):
            with contextlib.suppress(RefusalError):
                self._compare_packed(conventions, **{name: True})
                return *HARMLESS, name
        return HARMLESS

    def _compare_second_step(self, conventions: Conventions) -> None:
        """State that one step leaves for the next, and what happens only with gradients."""
        # These would wait for their parameters' gradients.
        wrappers = {"FullyShardedDataParallel", "DistributedDataParallel"}
        is_wrapped = any(type(module).__name__ in wrappers for module in self.model.modules())
        for with_gradients in (False,) if is_wrapped else (True, False):
            self.steps = Steps(2, with_gradients)
            try:
                with torch.inference_mode(False):
                    batch = self._short_batch()
                    if "inputs_embeds" in batch:
                        batch["inputs_embeds"].requires_grad_(with_gradients)
                    self._require_no_mixing(self._require(batch, conventions))
                return
            except RefusalError as error:
                # A model for inference may fail with gradients.
                if error.__cause__ is None or not with_gradients:
                    when = "with gradients or in a second step"
                    raise RefusalError(f"{error} ({when})") from error.__cause__

    def _compare_long(self, conventions: Conventions) -> None:
        """A few tokens against a long row, half of which is one token, to fill any expert."""
        tokens = self.guard.tokens
        longest = max(LONG, min(2 * tokens, MOST_SHARES * tokens // self.guard.processes))
        given = self.guard.batch.get("position_ids")
        reached = self.inputs.shape[1] if given is None else int(given.max())
        far = max(FAR, *(2 * n for n in (reached, *self._settings("max_position_embeddings"))))
        # A model may refuse what is longer than it was built for.
        halves = (longest >> n for n in range(longest.bit_length()))
        lengths = sorted({n for n in (*halves, self.inputs.shape[1]) if n > LENGTH}, reverse=True)
        for length, last in (longest, far), *((n, n - 1) for n in lengths):
            batch = self._batch(1, length, alike=list(range(length // 2, length)))
            positions = self._range(length).clamp(max=length // 2) * last // length
            positions[0, -1] = last
            batch |= {"position_ids": positions, "attention_mask": torch.ones_like(positions)}
            if "logits_to_keep" in self.parameters:
                batch = {name: x for name, x in batch.items() if "labels" not in name}
                batch["logits_to_keep"] = 1
            held = torch.linspace(1, length - 2, len(_FIRST)).long()
            with contextlib.suppress(RefusalError):
                fault = self._compare(batch, conventions, [held]).fault
                break
        else:
            return
        if fault:
            raise RefusalError(f"{fault}, with {length} tokens at positions up to {last}")

    def _require(self, batch: dict[str, Any], conventions: Conventions) -> Comparison:
        whole = self._compare(batch, conventions)
        if fault := whole.fault or whole.other_total():
            raise RefusalError(fault)
        return whole

    def _require_no_mixing(self, whole: Comparison) -> None:
        contagion = Contagion(whole.shares[0])
        contagion.run()
        if contagion.fault:
            raise RefusalError(contagion.fault)

    def _compare(
        self, batch: dict[str, Any], conventions: Conventions, split: list[Tensor] | None = None
    ) -> Comparison:
        shares = []
        for held in split or map(torch.tensor, SHARES):
            arguments = share_of(batch, conventions, held, len(SHARES), {"mesh": None})
            share = Recording(self.model, arguments, held)
            share.steps = self.steps
            share.run()
            if share.fault:
                raise RefusalError(share.fault)
            self.read_greatest_position |= share.read_greatest_position
            shares.append(share)
        whole = Comparison(self.model, self._arguments(batch, conventions), shares)
        whole.run()
        return whole

    def _arguments(self, batch: dict[str, Any], conventions: Conventions) -> dict[str, Any]:
        """The whole batch, with whatever else of a share's the model cannot do without."""
        inputs = inputs_of(batch)
        rest = share_of(batch, conventions, torch.arange(inputs.shape[1]), 1, {})
        rest["attention_mask"] = None
        needed = {name for name, x in self.parameters.items() if x.default is x.empty}
        needed |= {"use_cache", *({"labels", "shift_labels"} & self.parameters.keys())}
        if "shift_labels" in self.parameters and "num_items_in_batch" in self.parameters:
            needed.add("num_items_in_batch")
        if "shift_labels" in batch:
            needed.add("labels")
        return {name: x for name, x in rest.items() if name in needed} | batch

    def _short_batch(self, alike: list[int] | None = None) -> dict[str, Any]:
        return self._batch(ROWS, LENGTH, alike or [])

    def _batch(self, rows: int, length: int, alike: list[int]) -> dict[str, Any]:
        """Random tokens in the caller's kinds of entry. Those at `alike` are all one token."""

        def integers(limit: int) -> Tensor:
            return torch.randint(limit, (rows, length), generator=self.generator, device="cpu")

        batch = {name: integers(2) for name in sorted(self.guard.entries)}
        if "input_ids" in batch:
            tables = (m for m in self.model.modules() if isinstance(m, torch.nn.Embedding))
            smallest = min((table.num_embeddings for table in tables), default=2)
            size = min(self._settings("vocab_size"), default=smallest)
            ids = batch["input_ids"] = integers(max(size, int(self.inputs.max()) + 1))
            special = self._settings("pad_token_id", "bos_token_id", "eos_token_id")
            for n, token in enumerate([0, *(each for each in special if 0 <= each < size)][:7]):
                ids[:, 2 + 3 * n] = token
        else:
            shape = rows, length, self.inputs.shape[2]
            embeds = torch.randn(shape, generator=self.generator, device="cpu")
            batch["inputs_embeds"] = embeds.to(self.inputs.dtype)
        if "token_type_ids" in batch and 1 in self._settings("type_vocab_size"):
            batch["token_type_ids"].zero_()
        inputs_of(batch)[:, alike] = inputs_of(batch)[0, 1].clone()
        for name in batch.keys() & {"labels", "shift_labels"}:
            # The shares have unequal numbers of labels, and the first token has one.
            batch[name][:, [3, 5, 6, 10, 11, 14, 18]] = IGNORED_LABEL
        return {name: x.to(self.device) for name, x in batch.items()} | self.guard.options

    def _range(self, length: int) -> Tensor:
        return torch.arange(length, device=self.device)[None]

    def _settings(self, *names: str) -> list[int]:
        """The values in the configurations of the model and of its parts."""
        configs = {id(c): c for m in self.model.modules() if (c := vars(m).get("config"))}
        values = (getattr(config, name, None) for config in configs.values() for name in names)
        return sorted({x for x in values if isinstance(x, int)})
